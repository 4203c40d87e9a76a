"""Keeps the served models in step with --models. A model that fails leaves its last revision."""

from __future__ import annotations

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from kernelserve.errors import ServiceError, StartupError, unknown_name
from kernelserve.formats import layout
from kernelserve.formats.folder import unreadable
from kernelserve.lowering.cost import Limits
from kernelserve.messages import Caller

from .jobs import Task
from .models import Model
from .registry import Registry
from .scheduler import Scheduler

T = TypeVar("T")

_log = logging.getLogger(__name__)

# The timer takes up a change once the files have stood still for this long, or for its interval.
_STILL_SECONDS = 1.0
_LONGEST_MESSAGE = 30_000


@dataclass(slots=True)
class _Entry:
    """The last attempt to load a name."""

    files: list[Path] = field(default_factory=list)
    fingerprint: layout.Fingerprint | None = None
    was_read: bool = False  # if not, it may lack a file that is not among `files`
    problem: str | None = None
    unloaded: bool = False


class Repository:
    """Loads every model as it is made. After that, call it on the event loop.

    `warm` takes a new model, which is not served yet. `on_change` follows each reload that changed
    what is served.
    """

    def __init__(
        self,
        root: Path | None,
        registry: Registry,
        limits: Limits,
        loader: Scheduler,
        warm: Callable[[Model], Awaitable[None]],
        on_change: Callable[[], Awaitable[None]],
    ) -> None:
        self._root = root
        self._registry = registry
        self._limits = limits
        self._loader = loader
        self._warm = warm
        self._on_change = on_change
        self._entries: dict[str, _Entry] = {}
        self._is_one_model = False
        self._is_closed = False
        self._reloading = asyncio.Lock()
        self._load_at_start()

    @property
    def failing(self) -> int:
        return len(self.problems)

    @property
    def problems(self) -> dict[str, str]:
        """Why each name that failed its last load did."""
        return {name: each.problem for name, each in list(self._entries.items()) if each.problem}

    @property
    def served(self) -> Mapping[str, Model]:
        return self._registry.served

    def close(self) -> None:
        """A reload that is under way starts on no other model."""
        self._is_closed = True

    async def reload(self) -> dict[str, list[str]]:
        """The names that have a new revision, and those that have gone."""
        return await self._alone(self._reload, None)

    async def load(self, name: str) -> None:
        """Reloads one model, even if it was unloaded."""
        await self._alone(self._load, name)

    async def unload(self, name: str) -> None:
        """It stays away, whatever happens to its files, until `load`."""
        await self._alone(self._unload, name)

    async def index(self) -> dict[str, str | None]:
        """Every name, with what keeps its files from being served."""
        try:
            paths = await asyncio.to_thread(self._find)
        except ServiceError:
            paths = {}
        unseen = _Entry(problem="not loaded yet")
        entries = {name: self._entries.get(name, unseen) for name in {*paths, *self._entries}}
        return {n: "unloaded" if e.unloaded else e.problem for n, e in sorted(entries.items())}

    async def reload_every(self, seconds: float) -> None:
        last_problem = None
        while True:
            await asyncio.sleep(seconds)
            try:
                if changes := await asyncio.to_thread(self._changes):
                    await asyncio.sleep(min(seconds, _STILL_SECONDS))
                    now = await asyncio.to_thread(self._changes)
                    still = [name for name, seen in changes.items() if now.get(name) == seen]
                    await self._alone(self._reload, still)
                last_problem = None
            except ServiceError as error:  # each model's own problem is in the log already
                if not error.details and error.message != last_problem:
                    _log.error(last_problem := error.message)
            except Exception:
                _log.exception("the reload timer failed, and will try again")

    def _load_at_start(self) -> None:
        try:
            paths = self._find()
        except ServiceError as error:
            raise StartupError(error.message) from None
        for name, path in paths.items():
            if model := self._read(name, path):
                self._registry.serve(name, model)
        problems = self._problems(paths)
        # A file that is no model, such as one that a model was converted from, may lie beside them.
        if any(not layout.is_onnx_file(paths[name]) for name in self._registry.served):
            for name in [name for name in problems if layout.is_onnx_file(paths[name])]:
                _log.error("not serving %s: %s", paths[name], problems.pop(name))
        if problems:
            raise StartupError("\n".join(f"model {n!r}: {why}" for n, why in problems.items()))

    async def _alone(self, work: Callable[[Any], Awaitable[T]], argument: Any) -> T:
        """One at a time, and to the end even if whoever asked has left."""

        async def in_turn() -> T:
            async with self._reloading:
                return await work(argument)

        return await asyncio.shield(in_turn())

    async def _reload(self, only: Collection[str] | None) -> dict[str, list[str]]:
        paths = await asyncio.to_thread(self._find)
        changes = await asyncio.to_thread(self._changes)
        failing = self._problems(paths)  # its cause may have been a lack of memory
        names = [name for name in {**changes, **failing} if only is None or name in only]
        removed = [name for name in names if name not in paths and self._remove(name)]
        loaded = [
            name for name in names if name in paths and await self._replace(name, paths[name])
        ]
        if loaded or removed:
            await self._on_change()
        if problems := self._problems(names):
            raise _refusal(problems)
        return {"loaded": loaded, "removed": removed}

    async def _load(self, name: str) -> None:
        if name not in (paths := await asyncio.to_thread(self._find)):
            raise unknown_name("model_not_found", "model", name, paths)
        self._entries.setdefault(name, _Entry()).unloaded = False
        await self._reload([name])

    async def _unload(self, name: str) -> None:
        if name not in self._entries:
            raise unknown_name("model_not_found", "model", name, self._entries)
        self._remove(name)
        self._entries[name] = _Entry(unloaded=True)
        await self._on_change()

    def _remove(self, name: str) -> bool:
        """Whether it was served."""
        self._entries.pop(name, None)
        if was_served := name in self._registry.served:
            self._registry.serve(name, None)
            _log.info("model removed", extra={"fields": {"model": name}})
        return was_served

    async def _replace(self, name: str, path: Path) -> bool:
        """Whether the name now has another revision."""
        if self._is_closed:
            raise ServiceError("draining", "the server is shutting down")
        read = Task(partial(self._read, name, path), Caller(), math.inf)
        last_problem = self._entries.setdefault(name, _Entry()).problem
        model, entry = await self._loader.run(read, bounded=False), self._entries[name]
        try:
            if model:
                await self._warm(model)
        except ServiceError as error:
            model, entry.problem = None, f"warm-up failed: {error.message}"
        if model is None:
            if entry.problem != last_problem:
                fields = {"model": name, "error": entry.problem}
                _log.error("model not loaded", extra={"fields": fields})
            return False
        old = self._registry.served.get(name)
        self._registry.serve(name, model)
        if is_new := not old or old.content is not model.content:
            fields = {"model": name, "revision": model.content.revision}
            _log.info("model loaded", extra={"fields": fields})
        return is_new

    def _read(self, name: str, path: Path) -> Model | None:
        """Slow. It notes what it saw, and any problem, in the name's entry."""
        entry = self._entries.setdefault(name, _Entry())
        # A folder may be vast, so it is looked through only for a model that has failed.
        nearby = layout.nearby(path) if entry.problem else ()
        before = layout.fingerprint(path, [*entry.files, *nearby])
        try:
            layout.check_name(name, path)
            model, files = self._registry.read(name, path, self._limits)
            after = layout.fingerprint(path, files)
            if any(before.get(file, stamp) != stamp for file, stamp in after.items()):
                raise StartupError("its files changed while they were being read")
            entry.files, entry.fingerprint, entry.was_read, entry.problem = files, after, True, None
            return model
        except (ServiceError, StartupError) as error:
            entry.problem = str(error)
        except MemoryError:
            entry.problem = "the server lacks the memory to load it"
        except Exception:  # which must not keep the other models from loading
            _log.exception("loading a model failed", extra={"fields": {"model": name}})
            entry.problem = "a fault in the server; its log has the details"
        entry.fingerprint, entry.was_read = before, False
        return None

    def _find(self) -> dict[str, Path]:
        if self._root is None:
            return {}
        try:
            # Once one, always one: while its file is being replaced, it looks like an empty folder.
            self._is_one_model = self._is_one_model or layout.is_one_model(self._root)
            return layout.find_models(self._root, one=self._is_one_model)
        except OSError as error:
            problem = unreadable(error, self._root)
        except StartupError as error:
            problem = str(error)
        raise ServiceError("invalid_model", f"--models: {problem}")

    def _changes(self) -> dict[str, layout.Fingerprint]:
        """The names whose files are not as they were last read. One that has gone has none."""
        paths, entries = self._find(), self._entries.copy()
        changes: dict[str, layout.Fingerprint] = {name: {} for name in entries if name not in paths}
        for name, path in paths.items():
            entry = entries.get(name) or _Entry()
            watched = entry.files if entry.was_read else [*entry.files, *layout.nearby(path)]
            seen = layout.fingerprint(path, watched)
            if seen != entry.fingerprint and not entry.unloaded:
                changes[name] = seen
        return changes

    def _problems(self, names: Iterable[str]) -> dict[str, str]:
        entries = ((name, self._entries.get(name)) for name in names)
        return {name: entry.problem for name, entry in entries if entry and entry.problem}


def _refusal(problems: Mapping[str, str]) -> ServiceError:
    """One model's long story must not push another's name out of the message."""
    each = _LONGEST_MESSAGE // len(problems)
    message = "\n".join(f"model {name!r}: {why}"[:each] for name, why in problems.items())
    return ServiceError("invalid_model", message, models=problems)
