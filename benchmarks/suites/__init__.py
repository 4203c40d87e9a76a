"""A suite measures the selected rows, and returns its section of the report if there were any."""

from collections.abc import Callable

from benchmarks.bench import Bench
from benchmarks.report import Section
from benchmarks.suites import (
    batching,
    bfloat16,
    broadcast,
    callers,
    cold,
    kernels,
    memory,
    models,
    overtaking,
    padding,
    precision,
    ragged,
    regression,
    roundtrip,
    sparse,
    training,
)

SUITES: dict[str, Callable[[Bench], Section | None]] = {
    "models": models.run,
    "callers": callers.run,
    "overtaking": overtaking.run,
    "padding": padding.run,
    "training": training.run,
    "roundtrip": roundtrip.run,
    "regression": regression.run,
    "kernels": kernels.run,
    "ragged": ragged.run,
    "batching": batching.run,
    "sparse": sparse.run,
    "memory": memory.run,
    "broadcast": broadcast.run,
    "bfloat16": bfloat16.run,
    "precision": precision.run,
    "cold": cold.run,
}
CHARTED = "models", "callers", "padding", "roundtrip"
