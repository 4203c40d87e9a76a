"""Which of a model's inputs are state, and what a server can supply in the caller's place."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelserve.errors import ServiceError, unknown_name
from kernelserve.wire import NUMPY_DTYPES, brief

from .signature import Signature

BRANCH = "use_cache_branch"  # of a decoder that Optimum merged with its version without a past
MASKS = ("attention_mask", "decoder_attention_mask")
SUPPLIED = (*MASKS, "position_ids", "cache_position", BRANCH)
_PAST = re.compile(r"past(_key_values)?(?=[._])")


@dataclass(frozen=True, slots=True)
class StatePorts:
    signature: Signature
    outputs: Mapping[str, str]  # for each input that is state, the output with its next value
    is_kv_cache: bool

    def is_fixed(self, name: str) -> bool:
        """Whether it is an encoder's keys or values, which only the first step gives."""
        return self.is_kv_cache and ".encoder." in name

    @property
    def growing(self) -> dict[str, str]:
        return {name: out for name, out in self.outputs.items() if not self.is_fixed(name)}

    def first_shape(self, name: str, dims: Mapping[str, int]) -> list[int | None]:
        """Of the zeros that it starts as, beside inputs that have these `dims`. None where only a
        trial can tell whether the axis grows."""
        declared = self.signature.inputs[name]["shape"]
        following = self.signature.outputs[self.outputs[name]]["shape"] or ()
        if len(following) != len(declared):
            following = [-1] * len(declared)
        shape: list[int | None] = []
        for axis, (size, then) in enumerate(zip(declared, following, strict=True)):
            if isinstance(size, int) or (isinstance(then, int) and then >= 0):
                shape.append(size if isinstance(size, int) else then)
            elif size == then:
                shape.append(dims.get(size, 1))
            elif self.is_kv_cache:
                is_length = axis == len(declared) - 2 and not self.is_fixed(name)
                shape.append(0 if is_length else dims.get(size, 0))
            else:
                shape.append(None)
        return shape

    def supplied(self, name: str, batch: int, past: int, count: int) -> NDArray[Any]:
        """One of SUPPLIED, for `count` positions after `past` ones, none of them padding."""
        port = self.signature.inputs[name]
        dtype = NUMPY_DTYPES[port["dtype"]]
        if name == BRANCH:
            return np.full([1] * len(port["shape"]), past > 0)
        if name in MASKS:
            return np.ones((batch, past + count), dtype)
        positions = np.arange(past, past + count, dtype=dtype)
        return positions if name == "cache_position" else positions[None].repeat(batch, 0)


def state_ports(signature: Signature, option: Mapping[str, str] | None) -> StatePorts | None:
    """Those of the option `state`, and a key-value cache that has the usual names."""
    usual = {
        name: output
        for name, port in signature.inputs.items()
        for start in ("present", "present_key_values")
        if _PAST.match(name) and len(port["shape"] or ()) > 2
        if (output := _PAST.sub(start, name, 1)) in signature.outputs
    }
    for name, output in (option or {}).items():
        try:
            _check(signature, name, output)
        except ServiceError as error:
            raise error.within("state") from None
    outputs = usual | dict(option or {})
    return StatePorts(signature, outputs, outputs == usual) if outputs else None


def _check(signature: Signature, name: str, output: str) -> None:
    if name not in signature.inputs:
        raise unknown_name("invalid_model", "input", name, signature.inputs)
    if output not in signature.outputs:
        raise unknown_name("invalid_model", "output", output, signature.outputs)
    first, then = signature.inputs[name], signature.outputs[output]
    if first["shape"] is None:
        raise ServiceError("invalid_model", f"the input {brief(name)} must declare its shape")
    if then["dtype"] not in (None, first["dtype"]):
        message = f"{brief(name)} is {first['dtype']}, but {brief(output)} is {then['dtype']}"
        raise ServiceError("invalid_model", message)
    if then["shape"] is not None and not _may_be_equal(first["shape"], then["shape"]):
        message = f"{brief(name)} is {first['shape']}, but {brief(output)} is {then['shape']}"
        raise ServiceError("invalid_model", message)


def _may_be_equal(first: Sequence[Any], then: Sequence[Any]) -> bool:
    fixed = (pair for pair in zip(first, then, strict=False) if all(type(n) is int for n in pair))
    return len(first) == len(then) and all(a == b or min(a, b) < 0 for a, b in fixed)
