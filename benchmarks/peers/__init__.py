"""The peers. Each module runs in its peer's own environment, never in the project's."""

from dataclasses import dataclass
from pathlib import Path

from benchmarks.cases import Arrays, Case


@dataclass
class Job:
    """What a peer needs to run a case."""

    case: Case
    arrays: Arrays
    threads: int
    model: Path  # the case as an ONNX file
    port: int = 0  # of the server, for a peer that is called over HTTP

    @property
    def inputs(self) -> Arrays:
        return {name: self.arrays[name] for name in self.case.inputs}


@dataclass
class ModelJob:
    """What a peer needs to run a whole model."""

    name: str
    model: Path
    inputs: Arrays
    threads: int


@dataclass
class CrowdJob:
    """What a peer needs to answer many callers of a model, who each send a batch of one."""

    name: str
    model: Path
    requests: list[Arrays]
    shapes: list[tuple[int, ...]]  # of their answers
    threads: int
    callers: int
    batch_sizes: tuple[int, ...]
