"""When variables are checkpointed, and how they come back."""

from __future__ import annotations

import asyncio
import logging
import math
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from kernelserve.errors import ServiceError, StartupError
from kernelserve.messages import Caller
from kernelserve.state.checkpoints import CheckpointFolder, SavedAdam, SavedVariable, Snapshot
from kernelserve.state.idempotency import AppliedWrites
from kernelserve.state.store import Store, Stored, Variable
from kernelserve.wire import Tensor

from .jobs import EVERY_VARIABLE, Holds, Task
from .scheduler import Scheduler

_log = logging.getLogger("kernelserve")


def copy_of(stored: Stored) -> Tensor:
    """Call it in a job that holds the variable. NumPy copies without holding the GIL."""
    return Tensor(stored.dtype, stored.shape, np.frombuffer(stored.data, np.uint8).copy().data)


def _saved(variable: Variable) -> SavedVariable:
    adam = None
    if state := variable.adam:
        first, second = np.split(np.frombuffer(memoryview(state), np.uint8).copy(), 2)
        adam = SavedAdam(state.steps, first.data, second.data)
    return SavedVariable(copy_of(variable), variable.epoch, variable.version, adam)


class Persistence:
    def __init__(
        self, path: Path, store: Store, applied: AppliedWrites, scheduler: Scheduler
    ) -> None:
        self._folder = CheckpointFolder(path)
        self._store = store
        self._applied = applied
        self._scheduler = scheduler
        self._writing = asyncio.Lock()
        self._saved_writes = self._restore()
        self._saved_at = self._folder.written_at() or time.time()
        self._failures = 0
        # Started now. A pool that cannot start a thread raises but keeps the job, which would
        # later write its stale snapshot over a newer one.
        self._writer = ThreadPoolExecutor(1, "checkpoint")
        self._writer.submit(int)

    def stats(self) -> dict[str, float]:
        return {"age": max(time.time() - self._saved_at, 0), "failures": self._failures}

    async def save(self) -> dict[str, Any]:
        # Shielded, since a write goes on in its thread even if whoever asked is cancelled.
        return await asyncio.shield(self._save())

    async def save_every(self, seconds: float) -> None:
        while True:
            try:
                await asyncio.sleep(seconds)
                if self._store.writes != self._saved_writes:
                    await self.save()
            except ServiceError as error:
                _log.error(error.message)
            except Exception:
                _log.exception("the checkpoint timer failed, and will try again")

    async def close(self) -> None:
        try:
            async with self._writing:
                is_saved = self._store.writes == self._saved_writes
            if not is_saved:
                await self.save()
            self._folder.mark_clean()
        finally:
            self._writer.shutdown()
            self._folder.close()

    async def _save(self) -> dict[str, Any]:
        try:
            return await self._write()
        except Exception as error:
            self._failures += 1
            if isinstance(error, ServiceError):
                raise
            _log.exception("a checkpoint failed")
            cause = "there is no memory for it" if isinstance(error, MemoryError) else repr(error)
            raise ServiceError("checkpoint_failed", f"cannot write a checkpoint: {cause}") from None

    async def _write(self) -> dict[str, Any]:
        async with self._writing:
            task = Task(self._snapshot, Caller(), math.inf, Holds({EVERY_VARIABLE}))
            snapshot, writes = await self._scheduler.run(task, bounded=False)
            self._saved_writes = None
            size = await asyncio.wrap_future(self._writer.submit(self._folder.write, snapshot))
            self._saved_writes, self._saved_at = writes, time.time()
        saved = snapshot.variables.items()
        stamps = {name: {"epoch": each.epoch, "version": each.version} for name, each in saved}
        return {"variables": stamps, "bytes": size}

    def _snapshot(self) -> tuple[Snapshot, int]:
        """A copy, so that updates go on while the disk is busy."""
        writes, applied = self._store.writes, self._applied.export()
        try:
            variables = {each.name: _saved(each) for each in self._store.variables()}
        except MemoryError:
            message = "cannot write a checkpoint: there is no memory for a copy of the variables"
            raise ServiceError("checkpoint_failed", message) from None
        return Snapshot(variables, applied), writes

    def _restore(self) -> int | None:
        """Returns the store's count of writes if the checkpoint holds all that must be kept."""
        snapshot, clean = self._folder.restore()
        for name, saved in snapshot.variables.items():
            epoch = saved.epoch if clean else self._store.new_epoch(after=saved.epoch)
            try:
                variable = self._store.add_variable(name, saved.tensor, epoch, saved.version)
                if saved.adam:
                    self._restore_adam(variable, saved.adam)
            except ServiceError as error:
                raise StartupError(f"cannot restore {name!r}: {error.message}") from None
        self._applied.restore(snapshot.applied)
        if clean or not snapshot.variables:
            return self._store.writes
        _log.warning(
            "the last server did not shut down cleanly: %d variables are back at their checkpoint, "
            "each in a new epoch",
            len(snapshot.variables),
        )
        return None

    def _restore_adam(self, variable: Variable, saved: SavedAdam) -> None:
        self._store.add_moments([variable])
        assert variable.adam
        variable.adam.steps, moments = saved.steps, memoryview(variable.adam)
        moments[: len(saved.first)], moments[len(saved.first) :] = saved.first, saved.second
