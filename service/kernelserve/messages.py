"""What the engine is asked, and what it answers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypedDict

from kernelserve.wire import Sparse, Tensor, Value


@dataclass(slots=True)
class Call:
    """One operator. `outputs` of None asks for its usual ones."""

    op: str
    inputs: dict[str, Value]
    attrs: dict[str, Any] = field(default_factory=dict)
    outputs: list[str] | None = None


@dataclass(slots=True)
class ModelRun:
    """A loaded model and its inputs. `outputs` of None asks for all of them."""

    name: str
    inputs: dict[str, Value]
    outputs: list[str] | None = None


@dataclass(slots=True)
class ModelShapes:
    """For a warm-up: a loaded model, and a size for each named dimension."""

    name: str
    dims: dict[str, int]


class Extent(NamedTuple):
    """The size of a tensor that is yet to be computed. Sparse rows have two under one name."""

    name: str
    dtype: str
    elements: int


@dataclass(slots=True)
class Caller:
    """What the transport knows about whoever waits for an answer."""

    deadline: float | None = None  # on the clock of time.perf_counter
    gone: Callable[[], bool] | None = None  # called from any thread
    idempotency_key: str | None = None
    fingerprint: str = ""  # of the request, to notice a key that is used for two
    body_bytes: int = 0
    priority: int = 0  # 1 is the most urgent, and 0 is the usual
    profile: bool | None = None  # whether to report each step in full, or each kind of operator
    # Called, from any thread, before the work starts. It raises if such a reply cannot be made.
    admit_reply: Callable[[Sequence[Extent]], None] | None = None


class Stamp(TypedDict):
    epoch: int
    version: int


class Reports(NamedTuple):
    """What ran for each step. In columns, since a long program has thousands."""

    ops: tuple[str, ...]
    impls: str  # a line for each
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
            for part in ((output.rows, output.values) if isinstance(output, Sparse) else (output,))
            if isinstance(part, Tensor)
        ]
