"""How memory and work are counted, and their limits."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from kernelserve.errors import ServiceError
from kernelserve.ir.sizes import LARGEST, Size

# Work is counted in the floating-point operations of a product, about 100 to the nanosecond.
ELEMENT_WORK = 16  # of one element in one pass over memory
ROW_WORK = 2_000  # of starting a loop along a row, however short that is
SCATTERED_ROW_WORK = 10_000  # of reaching a row that may lie anywhere in memory
STEP_WORK = 50_000  # of a recurrent layer's step, however narrow that is


class Cost(NamedTuple):
    """In terms of the ragged feeds' rows."""

    memory: Size
    work: Size


class Limits(NamedTuple):
    memory: int
    work: float
    rank: int

    def check(self, memory: int, work: float) -> None:
        if memory > self.memory:
            raise ServiceError(
                "too_large",
                f"this needs {memory:,} bytes of memory, and max_request_bytes is {self.memory:,}",
            )
        if work > self.work:
            raise ServiceError(
                "too_large",
                f"this needs {work:.3g} operations, and max_request_work is {self.work:.3g}",
            )

    def check_shape(self, shape: Sequence[int]) -> None:
        if len(shape) > self.rank:
            message = f"a result would have rank {len(shape)}, and max_rank is {self.rank}"
            raise ServiceError("too_large", message)
        if math.prod(filter(None, shape)) >= LARGEST:
            raise ServiceError("too_large", f"the shape {list(shape)} is too large to address")
