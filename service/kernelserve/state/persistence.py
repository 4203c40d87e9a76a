"""When variables are checkpointed, and how they come back."""

from __future__ import annotations

import asyncio
import logging
import os
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from kernelserve.errors import ServiceError, StartupError
from kernelserve.wire import Tensor

from .checkpoints import CheckpointFolder, SavedAdam, SavedVariable, Snapshot
from .idempotency import AppliedWrites
from .store import Store, Stored, Variable

_log = logging.getLogger("kernelserve")

# Runs a function on another thread, at a time when no variable is being written.
_Runner: TypeAlias = Callable[[Callable[[], Any]], Awaitable[Any]]


def copy_of(stored: Stored) -> Tensor:
    """Call it in a job that holds the variable. NumPy copies without holding the GIL."""
    return Tensor(stored.dtype, stored.shape, np.frombuffer(stored.data, np.uint8).copy().data)


def _saved(variable: Variable) -> SavedVariable:
    adam = None
    if state := variable.adam:
        first, second = np.split(np.frombuffer(memoryview(state), np.uint8).copy(), 2)
        adam = SavedAdam(state.steps, first.data, second.data)
    return SavedVariable(copy_of(variable), variable.epoch, variable.version, adam)


def _no_folder(error: StartupError) -> ServiceError:
    return ServiceError(
        "no_data_dir",
        f"this server cannot keep variables: {str(error).rstrip('.')}. Start it with --data-dir "
        "and another folder, or with --no-data-dir to hold them in memory only.",
    )


@dataclass(eq=False)
class Persistence:
    """A `required` folder is opened now, or the server does not start. Any other is opened now only
    if it has variables, and otherwise by `open`, so that stateless use writes and locks nothing."""

    _path: Path
    required: bool
    _store: Store
    _applied: AppliedWrites
    _between_writes: _Runner

    def __post_init__(self) -> None:
        self._folder: CheckpointFolder | None = None
        self._writing = asyncio.Lock()
        self._saved_writes: int | None = self._store.writes
        self._saved_at = time.time()
        self._failures = 0
        if self.required or os.path.lexists(self._path):
            self._open_at_start()
        # Started now. A pool that cannot start a thread raises but keeps the job, which would
        # later write its stale snapshot over a newer one.
        self._writer = ThreadPoolExecutor(1, "checkpoint")
        self._writer.submit(int)

    async def open(self) -> None:
        """Call it before a variable is created. It restores what another server has left in the
        folder since the start, which the next checkpoint would otherwise overwrite."""
        if self._folder is None:
            await asyncio.shield(self._open())

    def stats(self) -> dict[str, float]:
        return {"age": max(time.time() - self._saved_at, 0), "failures": self._failures}

    async def save(self) -> dict[str, Any]:
        await self.open()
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
            if self._folder:
                self._folder.mark_clean()
        finally:
            self._writer.shutdown()
            if self._folder:
                self._folder.close()

    def _open_at_start(self) -> None:
        try:
            folder = CheckpointFolder(self._path)
        except StartupError as error:
            if self.required:
                raise StartupError(f"--data-dir {error}") from error
            _log.warning(_no_folder(error).message)
            return
        snapshot, clean = folder.restore()
        if self.required or snapshot.variables:
            self._restore(folder, snapshot, clean)
        else:
            folder.close()

    async def _open(self) -> None:
        in_thread = partial(asyncio.get_running_loop().run_in_executor, self._writer)
        async with self._writing:
            if self._folder:
                return
            try:
                with ExitStack() as undo:
                    folder = await in_thread(CheckpointFolder, self._path)
                    undo.callback(folder.close)
                    self._restore(folder, *await in_thread(folder.restore))
                    undo.pop_all()
            except StartupError as error:
                raise _no_folder(error) from None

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
        assert self._folder
        async with self._writing:
            snapshot, writes = await self._between_writes(self._snapshot)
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

    def _restore(self, folder: CheckpointFolder, snapshot: Snapshot, clean: bool) -> None:
        """Takes up the folder with all of its variables, or with a StartupError none of them."""
        for name, saved in snapshot.variables.items():
            epoch = saved.epoch if clean else self._store.new_epoch(after=saved.epoch)
            try:
                variable = self._store.add_variable(name, saved.tensor, epoch, saved.version)
                if saved.adam:
                    self._restore_adam(variable, saved.adam)
            except ServiceError as error:
                for each in self._store.variables():
                    self._store.delete(each.name)
                self._saved_writes = self._store.writes
                raise StartupError(f"cannot restore {name!r}: {error.message}") from None
        self._applied.restore(snapshot.applied)
        self._folder, self._saved_writes = folder, self._store.writes
        self._saved_at = folder.written_at() or time.time()
        _log.info("keeping variables in %s", self._path.absolute())
        if snapshot.variables and not clean:
            self._saved_writes = None  # the checkpoint lacks the new epochs
            _log.warning(
                "the last server did not shut down cleanly: %d variables are back at their "
                "checkpoint, each in a new epoch",
                len(snapshot.variables),
            )

    def _restore_adam(self, variable: Variable, saved: SavedAdam) -> None:
        self._store.add_moments([variable])
        assert variable.adam
        variable.adam.steps, moments = saved.steps, memoryview(variable.adam)
        moments[: len(saved.first)], moments[len(saved.first) :] = saved.first, saved.second
