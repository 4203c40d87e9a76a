"""A suite measures the selected rows, and returns its section of the report if there were any."""

from collections.abc import Callable

from benchmarks.bench import Bench
from benchmarks.report import Section
from benchmarks.suites import (
    backends,
    batching,
    bfloat16,
    broadcast,
    callers,
    cold,
    computed_sizes,
    embeddings,
    generation,
    kernels,
    memory,
    models,
    padding,
    planning,
    precision,
    preemption,
    ragged,
    regression,
    roundtrip,
    sparse,
    training,
)

SUITES: dict[str, Callable[[Bench], Section | None]] = {
    "generation": generation.run,
    "models": models.run,
    "computed_sizes": computed_sizes.run,
    "callers": callers.run,
    "embeddings": embeddings.run,
    "preemption": preemption.run,
    "padding": padding.run,
    "training": training.run,
    "roundtrip": roundtrip.run,
    "regression": regression.run,
    "kernels": kernels.run,
    "backends": backends.run,
    "ragged": ragged.run,
    "batching": batching.run,
    "sparse": sparse.run,
    "memory": memory.run,
    "broadcast": broadcast.run,
    "bfloat16": bfloat16.run,
    "precision": precision.run,
    "planning": planning.run,
    "cold": cold.run,
}
CHARTED = "generation", "models", "callers", "padding", "roundtrip"
