"""The one way in to the runtime. Every protocol ends here. Call it on the event loop."""

from __future__ import annotations

import asyncio
import math
import sys
from collections.abc import Callable, Iterable
from functools import partial
from time import perf_counter
from typing import Any

from kernelserve import _native
from kernelserve.errors import ServiceError, StartupError, unknown_name
from kernelserve.formats.folder import load_models
from kernelserve.lowering.builder import ELEMENT_WORK, Limits
from kernelserve.messages import Call, Caller, Extent, ModelRun, ModelShapes, Result, Run
from kernelserve.settings import Settings
from kernelserve.state.idempotency import AppliedWrites
from kernelserve.state.store import Store, Variable, is_constant
from kernelserve.wire import Tensor

from .binding import Binding, is_slow_to_bind
from .budget import Budget
from .cache import PlanCache
from .execution import Execution, Shared, read_variables
from .key import PlanKey
from .machine import usable_cpus
from .models import ServedModel
from .persistence import Persistence, copy_of
from .plan import Plan
from .programs import BoundProgram
from .scheduler import Scheduler, Task

# Anything larger takes long enough to plan, or to hash, that the event loop should not do it.
_MANY_STEPS = 256
_MANY_BYTES = 1 << 20
_LONG_BODY = 64 << 10


class Engine:
    def __init__(self, settings: Settings) -> None:
        budget = Budget(settings)
        try:
            _native.configure(settings.threads or usable_cpus(), budget.idle_bytes)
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
        self._scheduler = Scheduler(settings.max_queue, batching=settings.batching)
        self._models = self._load_models()
        self._timer: asyncio.Task[None] | None = None
        self._persistence = (
            Persistence(settings.data_dir, self._store, self._applied, self._scheduler)
            if settings.data_dir and settings.variables
            else None
        )

        weights = sum(model.weight_bytes for model in self._models.values())
        self.settings = settings = budget.settle(weights, self._store.stats()["bytes"])
        self._store.max_bytes = settings.max_store_bytes
        _native.set_pack_limit(settings.pack_bytes)
        self._cache = PlanCache(settings.cache_entries, settings.cache_bytes, _limits(settings))
        self._shared = Shared(self._cache, self._store, self._applied)

    async def start(self, plans: Iterable[Call | Run | ModelShapes]) -> None:
        """Returns when the models' shapes and `plans` are warm."""
        if self._persistence and (seconds := self.settings.checkpoint_interval):
            self._timer = asyncio.create_task(self._persistence.save_every(seconds))
        declared = [ModelShapes(m.name, dims) for m in self._models.values() for dims in m.warmup]
        for request in (*declared, *plans):
            await self.warm(request, self._start_up_limits)

    async def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        await self._scheduler.run(Task(lambda: None, Caller(), math.inf), bounded=False)
        if self._persistence:
            await self._persistence.close()

    async def execute(self, request: Call | Run | ModelRun, caller: Caller) -> Result:
        started = perf_counter()
        if replayed := self._applied.replay(caller):
            if caller.admit_reply:
                caller.admit_reply(replayed.extents())
            return replayed
        if caller.body_bytes > _LONG_BODY and is_slow_to_bind(request):
            binding, plan_key = await asyncio.to_thread(self._bind, request)
        else:
            binding, plan_key = self._bind(request)
        plan, cache = self._cache.find(plan_key), "hit"
        if plan is None:
            plan, cache = await self._build(plan_key, binding, self._cache.limits), "miss"
        execution = Execution(self._shared, plan, binding, cache, caller)
        planned = perf_counter()

        result = await self._scheduler.run(execution)
        result.prepare_us += (planned - started) * 1e6
        return result

    async def warm(self, request: Call | Run | ModelShapes, limits: Limits | None = None) -> bool:
        """Builds a plan and packs its resident weights. Returns whether the plan is new."""
        if is_slow_to_bind(request):
            binding, plan_key = await asyncio.to_thread(self._bind, request)
        else:
            binding, plan_key = self._bind(request)
        known = self._cache.find(plan_key)
        plan = known or await self._build(plan_key, binding, limits or self._cache.limits)

        def pack() -> None:
            read_variables(binding)
            plan.prepare(binding)

        await self._scheduler.run(Task(pack, Caller(), math.inf), bounded=False)
        return known is None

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

        return await self._write_once(assign, caller, len(tensor.data) * ELEMENT_WORK)

    async def get(self, name: str, caller: Caller) -> tuple[Tensor, dict[str, Any]]:
        stored = self._store.get(name)
        if caller.admit_reply:
            caller.admit_reply([Extent(name, stored.dtype, math.prod(stored.shape))])
        if not isinstance(stored, Variable):
            return Tensor(stored.dtype, stored.shape, stored.data), stored.describe()
        work = len(stored.data) * ELEMENT_WORK
        return await self._scheduler.run(
            Task(lambda: (copy_of(stored), stored.describe()), Caller(gone=caller.gone), work)
        )

    async def delete(self, name: str, caller: Caller) -> None:
        self._store.check_name(name)

        def remove() -> dict[str, Any]:
            self._store.delete(name)
            return {}

        await self._write_once(remove, caller, 0)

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
        return {name: model.description for name, model in self._models.items()}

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
        return self._scheduler.failed_merges

    def _bind(self, request: Call | Run | ModelRun | ModelShapes) -> tuple[Binding, PlanKey]:
        if isinstance(request, Call):
            binding = Binding(self._store, self.settings)
            return binding, binding.call(request)
        if isinstance(request, Run):
            binding = Binding(self._store, self.settings)
            program = BoundProgram(request.program, binding, self.settings.max_steps)
            return program.bind(request.inputs, request.program.outputs)
        if request.name not in self._models:
            raise unknown_name("model_not_found", "model", request.name, self._models)
        try:
            return self._models[request.name].bind(request)
        except ServiceError as error:
            raise error.within(request.name) from None

    async def _build(self, plan_key: PlanKey, binding: Binding, limits: Limits) -> Plan:
        if len(plan_key.steps) > _MANY_STEPS:
            return await asyncio.to_thread(self._cache.build, plan_key, binding, limits)
        return self._cache.build(plan_key, binding, limits)

    async def _write_once(
        self, write: Callable[[], dict[str, Any]], caller: Caller, work: int
    ) -> dict[str, Any]:
        def attempt() -> dict[str, Any]:
            if (summary := self._applied.summary(caller)) is None:
                self._applied.note(caller, summary := write())
            return dict(summary)

        return await self._scheduler.run(Task(attempt, caller, work))

    def _load_models(self) -> dict[str, ServedModel]:
        settings, served = self.settings, {}
        for model in load_models(settings.models) if settings.models else ():
            binding = Binding(self._store, settings)
            try:
                served[model.name] = ServedModel(
                    model, binding, settings.max_steps, self._start_up_limits
                )
            except ServiceError as error:
                raise StartupError(f"model {model.name!r}: {error.message}") from None
        return served


def _limits(settings: Settings) -> Limits:
    return Limits(settings.max_request_bytes, settings.max_request_work, settings.max_rank)
