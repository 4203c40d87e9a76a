"""A request with its data taken out: a key, which decides all that its plan is built from."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple, TypeAlias

from kernelserve.formats.steps import Fed, Name

# The dtype of a bare number, which follows the other operands.
BARE = "number"
# Starts the dtype of a feed that has the one before it again, without its rounding to float32.
UNROUNDED = "unrounded "
# In place of a first dimension that may change from call to call.
RAGGED = -1

Feed: TypeAlias = tuple[str, tuple[int, ...]]  # the dtype and shape of one input buffer


class PlanKey(NamedTuple):
    steps: Hashable  # a lone call's step, or a digest of a model's steps and of its own feeds
    feeds: tuple[Feed, ...]  # bar a model's own
    inputs: tuple[tuple[Name, Fed], ...] = ()
    outputs: tuple[str, ...] = ()
    constants: tuple[int, ...] = ()  # the feeds that are resident constants, if that matters
    revisions: tuple[str, ...] = ()  # of the models whose weights the plan may hold
    # The feeds whose contents decide the graph, each with its bytes, or their digest if it is long.
    contents: tuple[tuple[int, bytes], ...] = ()
