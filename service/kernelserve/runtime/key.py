"""A request with its data taken out: a key, which decides all that its plan is built from."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

from kernelserve.formats.steps import BoundStep, Fed, Name

# The dtype of a bare number, which follows the other operands.
BARE = "number"
# In place of a first dimension that may change from call to call.
RAGGED = -1

Feed: TypeAlias = tuple[str, tuple[int, ...]]  # the dtype and shape of one input buffer


class CallKey(NamedTuple):
    step: BoundStep
    feeds: tuple[Feed, ...]

    @property
    def revisions(self) -> tuple[str, ...]:
        return ()


class ProgramKey(NamedTuple):
    steps: bytes  # a digest of them and their own feeds, so that a call need not walk them
    feeds: tuple[Feed, ...]  # the others
    inputs: tuple[tuple[Name, Fed], ...]
    outputs: tuple[str, ...]
    dims: tuple[tuple[str, int], ...]
    constants: tuple[int, ...]  # the feeds that are resident constants, if any step can fold
    revisions: tuple[str, ...]  # its own if it is saved, and those of the models that it runs
    values: tuple[bytes, ...]  # digests of the inputs that decide those models' shapes


class ModelKey(NamedTuple):
    """An ONNX model's revision stands for all its nodes and weights."""

    revisions: tuple[str]
    feeds: tuple[Feed, ...]
    outputs: tuple[str, ...]
    values: tuple[bytes, ...]


PlanKey: TypeAlias = CallKey | ProgramKey | ModelKey
