"""How a model is to be run: the options of model.json and of an upload."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias, get_args

import msgspec
from pydantic import Field

from kernelserve.errors import ServiceError, check_names
from kernelserve.wire import brief

from .program import Section

Precision: TypeAlias = Literal["float32", "bfloat16", "int8"]
Pooling: TypeAlias = Literal["mean", "cls", "last"]


class Options(Section):
    precision: Precision = "float32"
    skip_padding: str | None = Field(default=None, min_length=1)  # the name of the mask
    state: dict[str, str] | None = None  # for an input, the output that has its next value
    pooling: Pooling | None = None  # for /v1/embeddings

    def revised(self, digest: str) -> str:
        """A model's hash with these options mixed in. The defaults leave it unchanged.

        `pooling` changes no plan, so it is hashed with the tokenizer instead.
        """
        parts = digest, self.precision, self.skip_padding, *sorted((self.state or {}).items())
        if parts == (digest, "float32", None):
            return digest
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def given(self) -> dict[str, Any]:
        """The options that were set, even if to their defaults."""
        return self.model_dump(include=set(Options.model_fields), exclude_unset=True)

    def with_precision(self, precision: Precision) -> Options:
        return Options.model_validate(self.given() | {"precision": precision})


def read_options(given: Mapping[str, Any]) -> Options:
    """An upload's options. An empty one counts as absent, since forms send such values."""
    check_names("invalid_request", "option", given, Options.model_fields)
    given = {name: value for name, value in given.items() if value not in (None, "")}
    if (precision := given.get("precision", "float32")) not in get_args(Precision):
        message = f"precision must be float32, bfloat16 or int8, but is {brief(precision)}"
        raise ServiceError("invalid_request", message)
    if type(mask := given.get("skip_padding", "")) is not str:
        message = f"skip_padding must be the name of the mask input, but is {brief(mask)}"
        raise ServiceError("invalid_request", message)
    if "pooling" in given:
        message = "pooling is for a folder with a tokenizer.json. Serve that with --models."
        raise ServiceError("invalid_request", message)
    if "state" in given:
        given["state"] = _read_state(given["state"])
    return Options(**given)


def _read_state(given: Any) -> dict[str, str]:
    """It is JSON in a URL."""
    try:
        document = msgspec.json.decode(given) if isinstance(given, str) else given
        return msgspec.convert(document, dict[str, str])
    except (msgspec.MsgspecError, UnicodeError, RecursionError):
        rule = 'map inputs to the outputs that follow them, as {"h": "next_h"} does'
        raise ServiceError("invalid_request", f"state must {rule}, but is {brief(given)}") from None
