"""How an engine in process serves many callers: in several streams, and in padded batches."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from benchmarks.cases import Arrays
from benchmarks.peers import CrowdJob
from benchmarks.timing import Timed
from benchmarks.worker import Variants

Run = Callable[[Arrays], np.ndarray]
# Given the number of streams and the batches that will come, it opens one `Run` for each stream.
Open = Callable[[int, list[Arrays]], list[Run]]


def variants(job: CrowdJob, open_streams: Open, prefix: str = "") -> Variants:
    """One stream with all the threads, or one for each thread. A batch waits for no caller."""
    return {
        f"{prefix}{streams} by {size}": partial(_serving, job, open_streams, streams, size)
        for streams in sorted({1, job.threads})
        for size in job.batch_sizes
        if size == 1 or streams * size <= job.callers
    }


def _serving(job: CrowdJob, open_streams: Open, streams: int, size: int) -> Timed:
    """Every stream answers all the requests, so none is idle at the end. The time is for each
    answer, and leaves out padding the inputs and cutting the outputs."""
    groups = [job.requests[first : first + size] for first in range(0, len(job.requests), size)]
    batches = [_padded(group) for group in groups]
    runs, pool = open_streams(streams, batches), ThreadPoolExecutor(streams)

    def timed() -> tuple[float, np.ndarray]:
        start = time.perf_counter()
        outputs, *_ = pool.map(lambda run: [run(batch) for batch in batches], runs)
        each = (time.perf_counter() - start) * 1e6 / (streams * len(job.requests))
        rows = (row for output in outputs for row in output)
        cut = (row[: shape[1]].ravel() for row, shape in zip(rows, job.shapes, strict=True))
        return each, np.concatenate(list(cut))

    return timed


def _padded(requests: Sequence[Arrays]) -> Arrays:
    def stacked(arrays: list[np.ndarray]) -> np.ndarray:
        longest = max(arrays, key=np.size)
        batch = np.zeros((len(arrays), *longest.shape[1:]), longest.dtype)
        for row, (array,) in zip(batch, arrays, strict=True):
            row[: len(array)] = array
        return batch

    return {name: stacked([each[name] for each in requests]) for name in requests[0]}
