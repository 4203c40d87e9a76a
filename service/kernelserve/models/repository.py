"""Keeps the served models in step with --models.

Every version that a version_policy names is served. Without a policy one is, and if it fails it
gives way to the next lower one. Either way, a version that fails keeps its last revision.
"""

from __future__ import annotations

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TypeVar
from weakref import WeakKeyDictionary

from kernelserve.errors import ServiceError, StartupError, check_names
from kernelserve.formats import layout
from kernelserve.formats.layout import Source
from kernelserve.lowering.cost import Limits
from kernelserve.messages import Caller
from kernelserve.runtime.scheduling.job import Task
from kernelserve.runtime.scheduling.scheduler import Scheduler

from .registry import Registry
from .served import ServedModel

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
    problem: str | None = None
    failed_versions: dict[str, str] = field(default_factory=dict)  # its part for each in a policy
    unloaded: bool = False
    # What each version was read from, so that a change to one does not read the others again.
    origins: WeakKeyDictionary[ServedModel, tuple[Source, layout.Fingerprint]] = field(
        default_factory=WeakKeyDictionary
    )

    def watched(self, found: Source) -> list[Path]:
        """A folder may be vast, so it is looked through only for a model that has failed."""
        return [*self.files, *(layout.nearby(found.path) if self.problem else ())]


@dataclass(eq=False)
class _Attempt:
    """Reads one model's allowed versions in turn, and notes why each that fails does."""

    _name: str
    _found: Source
    _entry: _Entry
    _read: Callable[[str, Source], tuple[ServedModel, list[Path]]]
    served: Sequence[ServedModel]  # before this attempt

    def __post_init__(self) -> None:
        self.serves_all = False  # known once a version has been tried
        self._old = {each.description.get("version"): each for each in self.served}
        self._versions = self._each_version()
        self._tried: list[str | None] = []
        self._problems: dict[str | None, str] = {}  # by version
        self._deciding: layout.Fingerprint = {}  # of the files that decide what is read
        self._before: layout.Fingerprint = {}  # of those, and of the ones that are watched
        self._after: layout.Fingerprint = {}  # of the ones that were read

    def next_model(self) -> ServedModel | None:
        """Slow."""
        for source in self._versions:
            try:
                return self._unchanged(source) or self._read_version(source)
            except (ServiceError, StartupError) as error:
                self.fail(source.version, str(error))
            except MemoryError:
                self.fail(source.version, "the server lacks the memory to load it")
            except Exception:  # which must not keep the other models from loading
                _log.exception("loading a model failed", extra={"fields": {"model": self._name}})
                self.fail(source.version, "a fault in the server; its log has the details")
        return None

    def fail(self, version: str | None, problem: str) -> None:
        self._problems[version] = layout.encodable(problem)

    def finish(self, loaded: Sequence[ServedModel]) -> Sequence[ServedModel]:
        """What to serve: those, and the last revision of each version that failed. If that would
        leave the name with nothing, it keeps what it had."""
        models = self._old | {each.description.get("version"): each for each in loaded}
        chosen = [models[version] for version in self._tried if version in models] or self.served
        self.served, self._old = (), {}  # the loader's last task would keep their weights alive
        return chosen

    def record(self) -> None:
        """Puts the outcome so far in the name's entry."""
        entry, problems = self._entry, self._problems
        failed = [each for each in self._tried or [None] if each in problems]
        entry.failed_versions = {n: problems[n] for n in failed if n and self.serves_all}
        told = (f"version {n}: {problems[n]}" if n else problems[n] for n in failed)
        entry.problem = "; ".join(told) or None
        if entry.problem:
            entry.fingerprint = self._before
        else:
            entry.files, entry.fingerprint = list(self._after), self._after | self._deciding

    def log_problem(self) -> None:
        if problem := self._entry.problem:
            fields = {
                "model": self._name,
                "path": layout.encodable(str(self._found.path)),
                "error": problem,
            }
            _log.error("model not loaded", extra={"fields": fields})

    def _each_version(self) -> Iterator[Source]:
        self._deciding = layout.fingerprint(self._found)
        self._before = layout.stamps(self._entry.watched(self._found)) | self._deciding
        try:
            layout.check_name(self._name, self._found.path)
            versions = layout.allowed_versions(self._found)
        except StartupError as error:
            self.fail(None, str(error))
            return
        for source in versions:
            self.serves_all = source.in_policy
            self._tried.append(source.version)
            yield source
            if not self.serves_all and source.version in self._old:
                return

    def _unchanged(self, source: Source) -> ServedModel | None:
        if not self.serves_all or not (old := self._old.get(source.version)):
            return None
        origin, stamps = self._entry.origins[old]
        if origin != source or layout.fingerprint(source, stamps) != stamps:
            return None
        self._after |= stamps
        return old

    def _read_version(self, source: Source) -> ServedModel:
        deciding = layout.fingerprint(source)
        model, files = self._read(self._name, source)
        after = layout.stamps(files)
        if any(self._before.get(file, stamp) != stamp for file, stamp in after.items()):
            raise StartupError("its files changed while they were being read")
        self._after |= after
        self._entry.origins[model] = source, after | deciding
        return model


def _alone(work: Callable[..., Awaitable[T]]) -> Callable[..., Awaitable[T]]:
    """Such methods run one at a time, and to the end even if whoever asked has left."""

    async def in_turn(self: Repository, *arguments: object) -> T:
        async with self._reloading:
            return await work(self, *arguments)

    return lambda *arguments: asyncio.shield(in_turn(*arguments))


@dataclass(eq=False)
class Repository:
    """Reads every model as it is made. After that, call it on the event loop, `start` first.

    `_warm` takes a new model, which is not served yet. `_on_change` follows each reload that
    changed what is served.
    """

    _root: layout.Root | None
    _registry: Registry
    _limits: Limits
    _loader: Scheduler
    _warm: Callable[[ServedModel], Awaitable[None]]
    _on_change: Callable[[], Awaitable[None]]

    def __post_init__(self) -> None:
        self._entries: dict[str, _Entry] = {}
        self._is_closed = False
        self._reloading = asyncio.Lock()
        self._starting = self._read_at_start()

    @property
    def problems(self) -> dict[str, str]:
        """Why each name that failed its last load did."""
        return {name: each.problem for name, each in list(self._entries.items()) if each.problem}

    def failed_versions(self, name: str) -> dict[str, str]:
        """Why each version that the name's policy asks for failed its last load."""
        return entry.failed_versions if (entry := self._entries.get(name)) else {}

    def absence(self, name: str) -> str | None:
        """Why a name that is not served is not, if it is a model's."""
        if (entry := self._entries.get(name)) is None:
            return None
        return "it was unloaded" if entry.unloaded else entry.problem or "it is still loading"

    async def start(self) -> None:
        """Warms the models. Raises StartupError if that leaves none to serve."""
        is_changed = False
        async with self._reloading:
            while self._starting:
                name, attempt = self._starting.pop(0)
                read = self._registry.versions.get(name, [])
                if (models := await self._warmed(attempt, read)) != read:
                    self._registry.serve(name, models)
                    is_changed = True
                attempt.log_problem()
            self._require_a_model()
            if is_changed:
                await self._on_change()

    def close(self) -> None:
        """Stops a reload that is under way."""
        self._is_closed = True

    @_alone
    async def reload(self, only: Collection[str] | None = None) -> dict[str, list[str]]:
        """The names that have a new revision, and those that have gone."""
        return await self._reload(only)

    @_alone
    async def load(self, name: str) -> None:
        """Reloads one model, even if it was unloaded."""
        check_names("model_not_found", "model", [name], await asyncio.to_thread(self._find))
        self._entries.setdefault(name, _Entry()).unloaded = False
        await self._reload([name])

    @_alone
    async def unload(self, name: str) -> None:
        """It stays away, whatever happens to its files, until `load`."""
        check_names("model_not_found", "model", [name], self._entries)
        self._remove(name)
        self._entries[name] = _Entry(unloaded=True)
        await self._on_change()

    async def index(self) -> dict[str, str | None]:
        """Every name, with what keeps its files from being served."""
        try:
            found = await asyncio.to_thread(self._find)
        except ServiceError:
            found = {}
        unseen = _Entry(problem="not loaded yet")
        entries = {name: self._entries.get(name, unseen) for name in {*found, *self._entries}}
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
                    await self.reload(still)
                last_problem = None
            except ServiceError as error:  # each model's own problem is in the log already
                if not error.details and error.message != last_problem:
                    _log.error(last_problem := error.message)
            except Exception:
                _log.exception("the reload timer failed, and will try again")

    def _read_at_start(self) -> list[tuple[str, _Attempt]]:
        try:
            found = self._find()
        except ServiceError as error:
            raise StartupError(error.message) from None
        attempts = [(name, self._attempt(name, each)) for name, each in found.items()]
        # One version of each comes first, so that old versions cannot take another model's memory.
        firsts = [attempt.next_model() for _, attempt in attempts]
        for (name, attempt), first in zip(attempts, firsts, strict=True):
            others = iter(attempt.next_model, None) if attempt.serves_all else ()
            self._registry.serve(name, [first, *others] if first else [])
            attempt.record()
        self._require_a_model()
        return attempts

    def _require_a_model(self) -> None:
        """One that fails must not keep the others offline, so only the failure of all is fatal."""
        if (problems := self.problems) and not self._registry.served:
            raise StartupError("\n".join(f"model {n!r}: {why}" for n, why in problems.items()))

    async def _reload(self, only: Collection[str] | None) -> dict[str, list[str]]:
        found = await asyncio.to_thread(self._find)
        changes = await asyncio.to_thread(self._changes)
        failing = sorted(found.keys() & self.problems)  # its cause may have been a lack of memory
        names = [
            name for name in dict.fromkeys((*changes, *failing)) if only is None or name in only
        ]
        removed = [name for name in names if name not in found and self._remove(name)]
        loaded = [
            name for name in names if name in found and await self._replace(name, found[name])
        ]
        if loaded or removed:
            await self._on_change()
        if problems := {name: self.problems[name] for name in names if name in self.problems}:
            raise _refusal(problems)
        return {"loaded": loaded, "removed": removed}

    def _remove(self, name: str) -> bool:
        """Whether it was served."""
        self._entries.pop(name, None)
        if was_served := name in self._registry.served:
            self._registry.serve(name, [])
            _log.info("model removed", extra={"fields": {"model": name}})
        return was_served

    async def _replace(self, name: str, found: Source) -> bool:
        """Whether the name now has other revisions or versions."""
        attempt = self._attempt(name, found)
        last_problem = self._entries[name].problem
        old = [*map(_identity, attempt.served)]
        models = attempt.finish(await self._warmed(attempt))
        if self._entries[name].problem != last_problem:
            attempt.log_problem()
        self._registry.serve(name, models)
        new = [*map(_identity, models)]
        for revision, version in new:
            if (revision, version) not in old:
                fields = {"model": name, "revision": revision}
                fields |= {"version": version} if version else {}
                _log.info("model loaded", extra={"fields": fields})
        for version in {version for _, version in old} - {version for _, version in new} - {None}:
            _log.info("version removed", extra={"fields": {"model": name, "version": version}})
        return new != old

    def _attempt(self, name: str, found: Source) -> _Attempt:
        entry = self._entries.setdefault(name, _Entry())
        read = partial(self._registry.read, limits=self._limits)
        return _Attempt(name, found, entry, read, self._registry.versions.get(name, []))

    async def _next_model(self, attempt: _Attempt) -> ServedModel | None:
        task = Task(attempt.next_model, Caller(gone=lambda: self._is_closed), math.inf)
        try:
            return await self._loader.run(task, bounded=False)
        except ServiceError:  # which can only say that the caller has gone
            raise ServiceError("draining", "the server is shutting down") from None

    async def _warmed(
        self, attempt: _Attempt, read: Sequence[ServedModel] = ()
    ) -> list[ServedModel]:
        """The versions whose warm-up succeeds: all of a policy's, or else the first. Those in
        `read` come before any that the attempt has yet to read."""
        waiting, warm = iter(read), list[ServedModel]()
        while attempt.serves_all or not warm:
            if not (model := next(waiting, None) or await self._next_model(attempt)):
                break
            try:
                if model not in attempt.served:
                    await self._warm(model)
                warm.append(model)
            except ServiceError as error:
                attempt.fail(model.description.get("version"), f"warm-up failed: {error.message}")
            del model  # one that failed must give its memory to the next
        attempt.record()
        return warm

    def _find(self) -> dict[str, Source]:
        try:
            return self._root.models() if self._root else {}
        except StartupError as error:
            raise ServiceError("invalid_model", f"--models: {error}") from None

    def _changes(self) -> dict[str, layout.Fingerprint]:
        """The names whose files are not as they were last read. One that has gone has none."""
        found, entries = self._find(), self._entries.copy()
        changes: dict[str, layout.Fingerprint] = {name: {} for name in entries if name not in found}
        for name, source in found.items():
            entry = entries.get(name) or _Entry()
            seen = layout.fingerprint(source, entry.watched(source))
            if seen != entry.fingerprint and not entry.unloaded:
                changes[name] = seen
        return changes


def _identity(model: ServedModel) -> tuple[str, str | None]:
    return model.description["revision"], model.description.get("version")


def _refusal(problems: Mapping[str, str]) -> ServiceError:
    """One model's long story must not push another's name out of the message."""
    each = _LONGEST_MESSAGE // len(problems)
    message = "\n".join(f"model {name!r}: {why}"[:each] for name, why in problems.items())
    return ServiceError("invalid_model", message, models=problems)
