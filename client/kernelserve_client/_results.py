"""What a call returns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from ._buffers import POOLED_FROM
from ._wire import NUMPY_DTYPES

# An output below this share of a large reply is copied, or keeping it would keep the whole reply.
_SMALL_SHARE = 1 / 16


@dataclass(frozen=True, slots=True, eq=False)
class SparseRows:
    """Some rows of a tensor with `height` rows: `values[i]` belongs at `rows[i]`.

    Rows come in any order, and duplicates add up.
    """

    rows: Any
    values: Any
    height: int


class Timing(msgspec.Struct, frozen=True):
    """The server's time in microseconds. The phases add up to `total_us`."""

    receive_us: float
    decode_us: float
    queue_us: float
    prepare_us: float
    compute_us: float
    encode_us: float
    total_us: float


class Kernel(msgspec.Struct, frozen=True, repr_omit_defaults=True):
    """What ran for a step. `cache` is "hit" if its plan was warm, else "miss".

    A profile adds the step's `name`, and the `shapes` of its outputs.
    """

    op: str
    impl: str
    cache: str
    compute_us: float
    name: str | None = None
    shapes: list[tuple[int, ...]] | None = None


class Stamp(msgspec.Struct, frozen=True):
    """A variable's epoch and version."""

    epoch: int
    version: int


@dataclass(slots=True, eq=False, repr=False)
class Result:
    """An output is `result.name` or `result["name"]`: a writable array, or `SparseRows`."""

    outputs: dict[str, Any]
    timing: Timing
    kernels: list[Kernel]
    variables: dict[str, Stamp]
    _revision: str | None = None

    @property
    def revision(self) -> Any:
        """The revision of the model that ran, unless an output has this name."""
        return self.outputs.get("revision", self._revision)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in Result.__slots__:
            raise AttributeError(name)
        try:
            return self.outputs[name]
        except KeyError:
            raise AttributeError(
                f"the result has no output {name!r}, only {list(self.outputs)}. "
                "An optional output must be named in outputs=[...]."
            ) from None

    def __getitem__(self, name: str) -> Any:
        return self.outputs[name]

    __iter__ = None  # or Python would try result[0], result[1], ...

    def __contains__(self, name: str) -> bool:
        return name in self.outputs

    def __dir__(self) -> list[str]:
        return ["outputs", "timing", "kernels", "variables", "revision", *self.outputs]

    def __repr__(self) -> str:
        outputs = "".join(f"{name}={_summary(value)} " for name, value in self.outputs.items())
        return f"<Result {outputs}in {self.timing.total_us:.0f} us>"


class GenerationTiming(Timing, frozen=True):
    """`first_token_us` is counted from the same start as `total_us`."""

    first_token_us: float


@dataclass(slots=True, eq=False, repr=False)
class Generated(Result):
    """Its output is `tokens`, the new ones. `finish_reason` is "stop" or "length".

    `cached_tokens` of the prompt were found in the cache of an earlier one.
    """

    timing: GenerationTiming
    finish_reason: str = ""
    cached_tokens: int = 0


def _summary(value: Any) -> str:
    if isinstance(value, SparseRows):
        return f"rows of {_summary(value.values)}"
    return f"{value.dtype}{list(value.shape)}"


# A reply comes in one known form. So it needs none of the codec's tolerance for other spellings,
# and a typed decoder reads it in one pass, with each tensor's data left in place.
class _Output(msgspec.Struct):
    dtype: str = ""
    shape: tuple[int, ...] = ()
    data: memoryview | None = None
    rows: _Output | None = None
    values: _Output | None = None
    height: int = 0
    variables: dict[str, Stamp] = {}


class _Reply(msgspec.Struct):
    outputs: dict[str, _Output]
    timing: Timing
    kernels: list[Kernel]
    variables: dict[str, Stamp] = {}
    revision: str | None = None


class _Generated(_Reply, kw_only=True):
    timing: GenerationTiming
    finish_reason: str
    cached_tokens: int


_decode_generated = msgspec.msgpack.Decoder(_Generated).decode
_decode_reply = msgspec.msgpack.Decoder(_Reply).decode
_decode_tensor = msgspec.msgpack.Decoder(_Output).decode


def read_result(body: memoryview) -> Result:
    reply = _decode_reply(body)
    size = len(body)
    outputs = {name: _value(output, size) for name, output in reply.outputs.items()}
    return Result(outputs, reply.timing, reply.kernels, reply.variables, reply.revision)


def read_generated(body: memoryview) -> Generated:
    reply = _decode_generated(body)
    outputs = {name: _value(output, len(body)) for name, output in reply.outputs.items()}
    about = reply.revision, reply.finish_reason, reply.cached_tokens
    return Generated(outputs, reply.timing, reply.kernels, {}, *about)


def read_resident(body: memoryview) -> tuple[NDArray[Any], dict[str, Stamp]]:
    tensor = _decode_tensor(body)
    return _array(tensor, len(body)), tensor.variables


def _value(output: _Output, reply_size: int) -> NDArray[Any] | SparseRows:
    if output.rows is None or output.values is None:
        return _array(output, reply_size)
    rows, values = _array(output.rows, reply_size), _array(output.values, reply_size)
    return SparseRows(rows, values, output.height)


def _array(output: _Output, reply_size: int) -> NDArray[Any]:
    if output.data is None:
        raise ValueError("a tensor has no data")
    array = np.frombuffer(output.data, NUMPY_DTYPES[output.dtype]).reshape(output.shape)
    small = reply_size < POOLED_FROM or array.nbytes < reply_size * _SMALL_SHARE
    return array.copy() if small or not array.flags.aligned else array
