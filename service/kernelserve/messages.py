"""What the engine is asked, and what it answers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, NamedTuple, TypedDict, cast

from kernelserve.in_flight import Share
from kernelserve.wire import Sparse, Tensor, Value


@dataclass(slots=True)
class Call:
    """One operator. `outputs` of None asks for its usual ones."""

    op: str
    inputs: dict[str, Value]
    attrs: dict[str, Any] = field(default_factory=dict)
    outputs: list[str] | None = None


class SequenceStep(NamedTuple):
    """A call's place in a sequence. With `step`, it is safe to repeat."""

    id: str | int
    start: bool = False
    end: bool = False
    step: int | None = None


@dataclass(slots=True)
class ModelRun:
    """A loaded model and its inputs. `outputs` of None asks for all of them."""

    name: str
    inputs: dict[str, Value]
    outputs: list[str] | None = None
    sequence: SequenceStep | None = None


class Rows(NamedTuple):
    """Several calls of one model, of any sizes, that are run and answered as one.

    `join` runs on the lane, and reduces each call's `output` to one vector along its last axis.
    """

    inputs: Sequence[dict[str, Value]]
    output: str
    join: Callable[[Sequence[dict[str, Tensor | Sparse]]], dict[str, Tensor | Sparse]]


@dataclass(slots=True)
class Generate:
    """A loaded model, and the sequence that it is to continue."""

    name: str
    inputs: dict[str, Value]
    max_new_tokens: int = 128
    temperature: float = 0
    top_k: int = 0  # which is no limit
    top_p: float = 1
    seed: int | None = None
    stop_tokens: list[int] | None = None  # by default the model's
    stream: bool = False


@dataclass(slots=True)
class ModelShapes:
    """For a warm-up: a loaded model, with its dimensions' sizes and its shape tensors' values."""

    name: str
    dims: dict[str, int]


class Extent(NamedTuple):
    """The size of a tensor that is yet to be computed. Sparse rows are two, under one name."""

    name: str
    dtype: str
    elements: int


@dataclass(slots=True)
class Notes:
    """What the engine tells the transport about a call, even one that fails or is abandoned."""

    version: str = ""  # of the model that took it
    first_token_ns: int = 0  # on the clock of time.perf_counter_ns


@dataclass(slots=True)
class Caller:
    """What the transport knows about whoever waits for an answer."""

    deadline: float | None = None  # on the clock of time.perf_counter
    gone: Callable[[], bool] | None = None  # any thread may call it
    idempotency_key: str | None = None
    fingerprint: str = ""  # of the request, to notice a key that is used for two
    body_bytes: int = 0
    priority: int = 0  # 1 is the most urgent, and 0 is the usual
    profile: bool | None = None  # whether to report each step in full, or each kind of operator
    # The memory that a reply with these tensors takes. It raises if they cannot be encoded.
    # Call it on the event loop.
    reply_bytes: Callable[[Sequence[Extent]], int] = lambda _: 0
    share: Share | None = None  # this request's part of max_in_flight_bytes
    notes: Notes = field(default_factory=Notes)

    @property
    def is_late(self) -> bool:
        return self.deadline is not None and perf_counter() > self.deadline

    def reserve(self, reply_bytes: int) -> None:
        """Counts the reply as in flight. Call it once, from any thread, before computing it."""
        if self.share:
            self.share.reserve_reply(reply_bytes)


class Stamp(TypedDict):
    epoch: int
    version: int


class Reports(NamedTuple):
    """What ran for each step. In columns, since a long program has thousands."""

    ops: tuple[str, ...]
    impls: str  # a line for each step
    cache: str
    compute_us: Sequence[float]
    # In a profile, each step's name and its outputs' shapes.
    names: Sequence[str] = ()
    shapes: Sequence[list[tuple[int, ...]]] = ()


@dataclass(slots=True)
class Result:
    outputs: dict[str, Tensor | Sparse]
    kernels: Reports
    variables: dict[str, Stamp]
    prepare_us: float
    compute_us: float
    batch_size: int = 1
    wrote: bool = False
    revision: str | None = None  # of the model that ran

    def extents(self) -> list[Extent]:
        return [
            Extent(name, part.dtype, math.prod(part.shape))
            for name, output in self.outputs.items()
            for part in dense_parts(output)
        ]


def dense_parts(output: Tensor | Sparse) -> tuple[Tensor, ...]:
    """The tensors that an output consists of: itself, or its sparse rows' ids and values."""
    parts = (output.rows, output.values) if isinstance(output, Sparse) else (output,)
    return cast("tuple[Tensor, ...]", parts)
