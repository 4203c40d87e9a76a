"""How a model is to be run: the options of model.json and of an upload."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias, get_args

from pydantic import Field

from kernelserve.errors import ServiceError, check_names
from kernelserve.wire import brief

from .program import Section

Precision: TypeAlias = Literal["float32", "bfloat16", "int8"]


class Options(Section):
    precision: Precision = "float32"
    skip_padding: str | None = Field(default=None, min_length=1)  # the name of the mask

    def revised(self, digest: str) -> str:
        """The hash of some content with these options. Without any, it is the content's own."""
        if (self.precision, self.skip_padding) == ("float32", None):
            return digest
        parts = digest, self.precision, self.skip_padding
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def with_precision(self, precision: Precision) -> Options:
        return Options(precision=precision, skip_padding=self.skip_padding)


def read_options(given: Mapping[str, Any]) -> Options:
    """Those of an upload. An empty one is absent, as a form or a template leaves it."""
    check_names("invalid_request", "option", given, Options.model_fields)
    given = {name: value for name, value in given.items() if value not in (None, "")}
    if (precision := given.get("precision", "float32")) not in get_args(Precision):
        message = f"precision must be float32, bfloat16 or int8, but is {brief(precision)}"
        raise ServiceError("invalid_request", message)
    if type(mask := given.get("skip_padding", "")) is not str:
        message = f"skip_padding must be the name of the mask input, but is {brief(mask)}"
        raise ServiceError("invalid_request", message)
    return Options(**given)
