"""The one way in to the runtime. Every protocol ends here. Call it on the event loop."""

from __future__ import annotations

import asyncio
import gc
import math
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from time import perf_counter
from typing import Any

from kernelserve import _native
from kernelserve.errors import ServiceError, StartupError
from kernelserve.formats.program import Program, leaves
from kernelserve.formats.uploads import Upload
from kernelserve.lowering.cost import ELEMENT_WORK, Limits
from kernelserve.messages import Call, Caller, Extent, ModelRun, ModelShapes, Result
from kernelserve.settings import Settings
from kernelserve.state.idempotency import AppliedWrites
from kernelserve.state.store import Store, Variable, is_constant
from kernelserve.wire import Ref, Tensor

from . import runs
from .binding import Binding, Bound
from .budget import Budget
from .cache import PlanCache
from .execution import Execution, Shared, SplitExecution
from .jobs import Holds, Task
from .machine import usable_cpus
from .merging import Merger
from .models import Model
from .padding import Split
from .persistence import Persistence, copy_of
from .planning import Planning
from .programs import BoundProgram
from .registry import Registry
from .repository import Repository
from .scheduler import Scheduler

# Anything larger takes long enough to bind or to hash that the event loop should not.
_MANY_STEPS = 256
_MANY_BYTES = 1 << 20
_LONG_BODY = 64 << 10
_THREADS_A_LANE = 8

Request = Call | Program | ModelRun | ModelShapes


class Engine:
    def __init__(self, settings: Settings) -> None:
        loop = asyncio.get_running_loop()
        self._budget = budget = Budget(settings)
        threads = settings.threads or usable_cpus()
        lanes = settings.lanes or max(threads // _THREADS_A_LANE, 1)
        if lanes > threads:
            raise StartupError(f"--lanes is {lanes}, but there are only {threads} threads")
        try:
            _native.configure(threads, budget.idle_bytes, lanes)
            self._info = _native.info()
        except ValueError as error:
            raise StartupError(str(error)) from None
        # Start-up answers only to limits that were set by hand, and to the usual values of the
        # others. Whatever it loads is then taken out of the budget.
        self.settings = settings
        self._start_up_limits = _limits(settings)
        store_is_set = "max_store_bytes" in settings.model_fields_set
        self._store = Store(
            settings.max_store_bytes if store_is_set else sys.maxsize,
            holds_variables=settings.variables,
        )
        self._applied = AppliedWrites(budget.replay_bytes)
        self._scheduler = Scheduler(
            "variables", settings.max_queue, lanes=lanes, merges=settings.batching
        )
        # Python that takes seconds for a file, a second for a model's plan, and less for a
        # program's. None waits for a slower kind.
        self._loader = Scheduler("loader", settings.max_queue)
        self._builder = Scheduler("builder", settings.max_queue)
        self._planner = Scheduler("planner", settings.max_queue)
        self._models = Registry(settings, self._store, partial(_call_soon, loop, self._forget))
        self.repository = Repository(
            settings.models,
            self._models,
            self._start_up_limits,
            self._loader,
            self._warm_model,
            self._rebalance,
        )
        self._timers: list[asyncio.Task[None]] = []
        self._persistence = (
            Persistence(settings.data_dir, self._store, self._applied, self._scheduler)
            if settings.data_dir and settings.variables
            else None
        )

        self._settled_weights = weights = self._models.weight_bytes
        self.settings = settings = budget.settle(weights, self._store.stats()["bytes"])
        self._store.max_bytes = settings.max_store_bytes
        _native.set_pack_limit(settings.pack_bytes)
        self._cache = PlanCache(settings.cache_entries, settings.cache_bytes, _limits(settings))
        self._scheduler.limit_memory(settings.max_request_bytes)
        self._shared = Shared(Merger(), self._store, self._applied)
        self._planning = Planning(self._cache, self._scheduler, self._planner, self._builder)

    async def start(self, plans: Iterable[Call | Program | ModelShapes]) -> None:
        """Returns when the models' shapes and `plans` are warm."""
        if self._persistence and (seconds := self.settings.checkpoint_interval):
            self._timers.append(asyncio.create_task(self._persistence.save_every(seconds)))
        for model in self._models.served.values():
            try:
                await self._warm_model(model)
            except ServiceError as error:
                raise error.within(model.name) from None
        for request in plans:
            await self._planning.warm(await self._bind_anywhere(request), self._start_up_limits)
        if seconds := self.settings.reload_interval:
            self._timers.append(asyncio.create_task(self.repository.reload_every(seconds)))

    async def close(self) -> None:
        for timer in self._timers:
            timer.cancel()
        self.repository.close()
        await self._scheduler.idle()
        try:
            if self._persistence:
                await self._persistence.close()
        finally:  # A thread that is inside a kernel when the interpreter ends would crash it.
            for scheduler in (self._loader, self._builder, self._planner, self._scheduler):
                await scheduler.idle()

    async def execute(self, request: Call | Program | ModelRun, caller: Caller) -> Result:
        started = perf_counter()
        # First, so that a retry is answered even if its model or its constants have since gone.
        if replayed := self._applied.replay(caller):
            if caller.admit_reply:
                caller.admit_reply(replayed.extents())
            return replayed
        if caller.body_bytes > _LONG_BODY and self._is_slow_to_bind(request):
            bound = await asyncio.to_thread(self._bind, request)
        else:
            bound = self._bind(request)
        seconds, parts, limits = perf_counter() - started, [], self._cache.limits
        for each in bound.parts if isinstance(bound, Split) else (bound,):
            plan, cache = self._cache.find(each.key), "hit"
            if plan is None:
                plan, building = await self._planning.build(each, limits, caller)
                seconds, cache = seconds + building, "miss"
            parts.append(runs.admit(plan, each.binding, cache, limits))
        job: Execution
        if isinstance(bound, Split):
            job = SplitExecution(self._shared, bound, parts, caller)
            limits.check(job.memory, job.work)
        else:
            profile = bool(caller.profile) if bound.imported else caller.profile
            job = Execution(self._shared, parts[0], caller, profile)
        result = await self._scheduler.run(job)
        result.prepare_us += seconds * 1e6
        if bound.content:
            result.revision = bound.content.revision
        return result

    async def warm(self, request: Call | Program | ModelShapes, caller: Caller) -> bool:
        """Builds a plan, folds its constants and packs its weights. Says whether it is new."""
        bound = await self._bind_anywhere(request)
        return await self._planning.warm(bound, self._cache.limits, caller)

    async def upload(self, source: Upload, caller: Caller) -> dict[str, Any]:
        """Stores a program or an ONNX file as a model, and describes it."""
        upload = partial(self._models.upload, source, caller.body_bytes, self._cache.limits)
        # A program takes milliseconds, and must not wait for someone's file.
        scheduler = self._builder if isinstance(source.source, Program) else self._loader
        return (await scheduler.run(Task(upload, caller, math.inf))).description

    def model(self, name: str) -> dict[str, Any]:
        return self._models.find(name).description

    def delete_model(self, name: str) -> None:
        self._models.delete(name)

    async def put(
        self, name: str | None, tensor: Tensor, caller: Caller, if_absent: bool = False
    ) -> dict[str, Any]:
        if name is not None:
            self._store.check_name(name)
        if len(tensor.shape) > (most := self.settings.max_rank):
            raise ServiceError(
                "too_large", f"the tensor has rank {len(tensor.shape)}; max_rank is {most}"
            )
        if name is None or is_constant(name):
            add = partial(self._store.add_constant, tensor, name)
            stored, created = (
                await asyncio.to_thread(add) if len(tensor.data) > _MANY_BYTES else add()
            )
            return stored.describe() | {"created": created}

        def assign() -> dict[str, Any]:
            variable, created = self._store.assign(name, tensor, if_absent=if_absent)
            return variable.describe() | {"created": created}

        return await self._write_once(name, assign, caller, len(tensor.data) * ELEMENT_WORK)

    async def get(self, name: str, caller: Caller) -> tuple[Tensor, dict[str, Any]]:
        stored = self._store.get(name)
        if caller.admit_reply:
            caller.admit_reply([Extent(name, stored.dtype, math.prod(stored.shape))])
        if not isinstance(stored, Variable):
            return Tensor(stored.dtype, stored.shape, stored.data), stored.describe()
        work = len(stored.data) * ELEMENT_WORK
        caller = Caller(gone=caller.gone)
        return await self._scheduler.run(
            Task(lambda: (copy_of(stored), stored.describe()), caller, work, Holds({name}))
        )

    async def delete(self, name: str, caller: Caller) -> None:
        self._store.check_name(name)

        def remove() -> dict[str, Any]:
            self._store.delete(name)
            return {}

        await self._write_once(name, remove, caller, 0)

    async def checkpoint(self) -> dict[str, Any]:
        self._store.require_variables()
        if self._persistence is None:
            raise ServiceError(
                "no_data_dir", "start the server with --data-dir to keep checkpoints"
            )
        return await self._persistence.save()

    def tensors(self, name: str | None = None) -> list[dict[str, Any]]:
        return [stored.describe() for stored in self._store.listed(name)]

    def models(self) -> dict[str, dict[str, Any]]:
        return {name: model.description for name, model in self._models.served.items()}

    def cache_stats(self) -> dict[str, int]:
        return self._cache.stats()

    def clear_cache(self) -> None:
        self._cache.clear()

    def store_stats(self) -> dict[str, int]:
        return self._store.stats()

    def checkpoint_stats(self) -> dict[str, float] | None:
        return self._persistence.stats() if self._persistence else None

    def info(self) -> dict[str, object]:
        return self._info

    @property
    def queue_depth(self) -> int:
        return self._scheduler.depth

    @property
    def failed_merges(self) -> int:
        return self._shared.merger.failures

    def _bind(self, request: Request) -> Bound | Split:
        if isinstance(request, Call):
            return Binding(self._store, self.settings).call(request)
        if isinstance(request, Program):
            program = BoundProgram(
                request, Binding(self._store, self.settings), self._models.library
            )
            return program.bind({}, request.outputs)
        model = self._models.find(request.name)
        try:
            return (
                model.bind_rows(request) if isinstance(request, ModelRun) else model.bind(request)
            )
        except ServiceError as error:
            raise (error if is_constant(model.name) else error.within(model.name)) from None

    def _is_slow_to_bind(self, request: Request) -> bool:
        is_cut = isinstance(request, ModelRun) and self.model(request.name).get("skip_padding")
        return bool(is_cut) or _is_long(request)

    async def _bind_anywhere(self, request: Request) -> Bound:
        slow = _is_long(request)
        bound = await asyncio.to_thread(self._bind, request) if slow else self._bind(request)
        assert isinstance(bound, Bound)
        return bound

    async def _warm_model(self, model: Model) -> None:
        replaced = self._models.served.get(model.name)
        await self._planning.warm_model(model, self._start_up_limits, replaced)

    async def _rebalance(self) -> None:
        """Takes the models' weights out of the budget anew."""
        if (weights := self._models.weight_bytes) != self._settled_weights:
            self._settled_weights = weights
            self._resettle()
        await asyncio.to_thread(gc.collect)  # a refused call's traceback may hold an old revision

    def _resettle(self) -> None:
        stats = self._store.stats()
        variables = stats["max_bytes"] - stats["bytes_for_constants"]
        limits = self._budget.resettle(self.settings, self._settled_weights, variables)
        self._store.resize(limits.max_store_bytes)
        _native.set_pack_limit(limits.pack_bytes)
        self.settings.max_store_bytes = limits.max_store_bytes
        self.settings.pack_bytes = limits.pack_bytes

    def _forget(self, revision: str, weight_bytes: int) -> None:
        self._cache.drop(revision)
        self._models.graphs.drop(revision)
        if weight_bytes > _MANY_BYTES:
            _native.release_freed_memory()

    async def _write_once(
        self, name: str, write: Callable[[], dict[str, Any]], caller: Caller, work: int
    ) -> dict[str, Any]:
        def attempt() -> dict[str, Any]:
            if (summary := self._applied.summary(caller)) is None:
                self._applied.note(caller, summary := write())
            return dict(summary)

        holds = Holds.of_writer(caller, set(), {name})
        return await self._scheduler.run(Task(attempt, caller, work, holds))


def _call_soon(loop: asyncio.AbstractEventLoop, *call: Any) -> None:
    with suppress(RuntimeError):  # the loop has closed
        loop.call_soon_threadsafe(*call)


def _limits(settings: Settings) -> Limits:
    return Limits(settings.max_request_bytes, settings.max_request_work, settings.max_rank)


def _is_long(request: Request) -> bool:
    """Whether it has many steps, lists to convert, or tensors to hash."""
    if isinstance(request, ModelShapes):
        return False
    steps = request.steps if isinstance(request, Program) else []
    groups: list[Mapping[str, Any]] = [request.inputs, *(step.inputs for step in steps)]
    values = (leaf for group in groups for value in group.values() for leaf in leaves(value))
    return len(steps) > _MANY_STEPS or any(
        type(value) is list or (type(value) is Ref and value.tensor) for value in values
    )
