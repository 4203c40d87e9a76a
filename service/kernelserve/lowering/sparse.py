"""What the operators that take sparse rows share."""

from __future__ import annotations

import math
from functools import partial

from kernelserve import _native

from .blocks import cast
from .builder import PlanBuilder
from .cost import ELEMENT_WORK, SCATTERED_ROW_WORK
from .slots import Slot, Slots, SparseSlots

# Sparse rows are sorted, or found in a hash table, through this much bookkeeping for each.
SORTED_ROW_BYTES = 64
SORTED_ROW_WORK = 2 * SCATTERED_ROW_WORK


def width_of(operand: Slots) -> int:
    return math.prod(operand.shape[1:])


def checked(builder: PlanBuilder, name: str, operand: Slots) -> Slots:
    """Sparse rows with int64 indices that are known to be in range."""
    if isinstance(operand, Slot):
        return operand
    rows = cast(builder, operand.rows, "int64")
    check = partial(_native.check_rows, f"the rows of {name}", operand.height)
    builder.emit(check, [rows], [], work=rows.elements * ELEMENT_WORK)
    return SparseSlots(rows, operand.values, operand.height)
