"""A request with its data taken out: a plan's key, and all that the plan is built from."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple, TypeAlias

# The dtype of a bare number, which follows the other operands.
BARE = "number"
# In place of a first dimension that may change from call to call.
RAGGED = -1

Feed: TypeAlias = tuple[str, tuple[int, ...]]  # the dtype and shape of one input buffer


class SparseFeeds(NamedTuple):
    rows: int
    values: int
    height: int


# A feed's number, sparse rows, or the name of a program input or an earlier result.
Source: TypeAlias = int | SparseFeeds | str


class KeyStep(NamedTuple):
    op: str
    inputs: tuple[tuple[str, tuple[Source, ...]], ...]
    attrs: tuple[tuple[str, Hashable], ...]  # those that shape the plan, bar defaults
    runtime_attrs: tuple[tuple[str, Source], ...]
    # Each output and the name that it gets. None keeps the usual ones under their own names.
    outputs: tuple[tuple[str, str], ...] | None


class Steps(tuple[KeyStep, ...]):
    """A model's steps are looked up on every call, so they are hashed only once."""

    _hash: int | None = None

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = super().__hash__()
        return self._hash


class PlanKey(NamedTuple):
    feeds: tuple[Feed, ...]
    steps: tuple[KeyStep, ...]
    # The rest is for a program. A lone call has no `outputs`, and returns what its step gives.
    inputs: tuple[tuple[str, Source], ...] = ()
    outputs: tuple[str, ...] | None = None
    dims: tuple[tuple[str, int], ...] = ()


def place_of(op: str, index: int | None) -> str:
    """How an error names a lone call, or a program's step."""
    return op if index is None else f"step {index} ({op})"


def rows_name(feed: int) -> str:
    """What a plan calls a ragged feed's first dimension."""
    return f"rows of feed {feed}"
