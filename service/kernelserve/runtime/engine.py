"""The one way in to the runtime. Every protocol ends here. Call it on the event loop."""

from __future__ import annotations

import asyncio
import gc
import math
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from time import perf_counter
from typing import Any, TypeVar

from kernelserve import _native
from kernelserve.errors import ServiceError, StartupError
from kernelserve.formats.layout import Root
from kernelserve.formats.program import Program, leaves
from kernelserve.formats.uploads import Upload
from kernelserve.generation.generation import Generation
from kernelserve.generation.generator import Generator
from kernelserve.lowering.cost import ELEMENT_WORK, Limits
from kernelserve.messages import Call, Caller, Extent, Generate, ModelRun, ModelShapes, Result, Rows
from kernelserve.models.binder import Bound, bind, bind_call
from kernelserve.models.importing import from_request
from kernelserve.models.padding.rows import Split
from kernelserve.models.registry import Registry
from kernelserve.models.repository import Repository
from kernelserve.models.served import ServedModel, pinned
from kernelserve.settings import Settings
from kernelserve.state.idempotency import AppliedWrites
from kernelserve.state.memory import StateMemory
from kernelserve.state.persistence import Persistence, copy_of
from kernelserve.state.store import Store, Variable, is_constant
from kernelserve.wire import Ref, Tensor

from .binding.binding import Binding
from .budget import Budget
from .machine import usable_cpus
from .parts import PartRunner
from .planning import Planning
from .plans import invocation
from .plans.cache import PlanCache
from .scheduling.batching import Batcher
from .scheduling.job import EVERY_VARIABLE, LockSet, Task
from .scheduling.plan_jobs import Execution, Shared, SplitExecution
from .scheduling.scheduler import Scheduler
from .sequences import Progress, Sequences
from .stateful import Stateful

# Anything larger takes long enough to bind or to hash that the event loop should not.
_MANY_STEPS = 256
_MANY_ROWS = 32
_MANY_BYTES = 1 << 20
_LONG_BODY = 64 << 10
_THREADS_A_LANE = 8
_PYTHON_THREADS = 4

T = TypeVar("T")
Request = Call | Program | ModelRun | ModelShapes


class Engine:
    def __init__(self, settings: Settings, root: Root | None = None) -> None:
        """`root` takes the place of `settings.models`, as once that has been downloaded."""
        loop = asyncio.get_running_loop()
        self._budget = budget = Budget(settings)
        threads = settings.threads or usable_cpus()
        lanes = settings.lanes or max(threads // _THREADS_A_LANE, 1)
        if lanes > threads:
            raise StartupError(f"--lanes is {lanes}, but there are only {threads} threads")
        try:
            _native.configure(threads, budget.idle_bytes, lanes)
            self.info = _native.info()
        except ValueError as error:
            raise StartupError(str(error)) from None
        # Start-up answers only to limits that were set by hand, and to the usual values of the
        # others. Whatever it loads is then taken out of the budget.
        self.settings = settings
        self._start_up_limits = _limits(settings)
        store_is_set = "max_store_bytes" in settings.model_fields_set
        self.store = Store(
            settings.max_store_bytes if store_is_set else sys.maxsize,
            holds_variables=settings.variables,
        )
        self._applied = AppliedWrites(budget.replay_bytes)
        self.scheduler = Scheduler(
            "variables", settings.max_queue, lanes=lanes, batches=settings.batching
        )
        # For work in Python. They share the GIL, so a short job gets its turns beside a long one.
        self._planner = Scheduler("planner", settings.max_queue, threads=_PYTHON_THREADS)
        self._loader = Scheduler("loader", settings.max_queue, threads=_PYTHON_THREADS)
        self._reloader = Scheduler("reloader", settings.max_queue)
        self.cache = PlanCache(settings.cache_entries, settings.cache_bytes)
        # A model that fails at start-up is forgotten before there is a generator.
        self._forgetters: list[Callable[[str], object]] = [self.cache.drop]
        self.registry = Registry(settings, self.store, partial(_call_soon, loop, self._forget))
        self.repository = Repository(
            root or (Root(settings.models) if settings.models else None),
            self.registry,
            self._start_up_limits,
            self._reloader,
            self._warm_model,
            self._rebalance,
        )
        self._timers: list[asyncio.Task[None]] = []
        self.persistence: Persistence | None = None
        if settings.data_dir and settings.variables:
            required = "data_dir" in settings.model_fields_set
            self.persistence = Persistence(
                settings.data_dir, required, self.store, self._applied, self._between_writes
            )

        self._settled_weights = weights = self.registry.weight_bytes
        self.settings = settings = budget.settle(weights, self.store.stats()["bytes"])
        self.store.max_bytes = settings.max_store_bytes
        _native.set_pack_limit(settings.pack_bytes)
        self.cache.max_bytes = settings.cache_bytes
        self.scheduler.limit_memory(settings.max_request_bytes)
        self.batcher = Batcher(settings.max_request_bytes)
        self._shared = Shared(self.batcher, self.store, self._applied)
        self._planning = Planning(self.cache, _limits(settings), self.scheduler, self._planner)
        self._state = memory = StateMemory(settings.max_state_bytes)
        self._parts = PartRunner(self._planning, self.scheduler, self._shared)
        stateful = Stateful(self._planning, self.scheduler, self._shared, self._parts)
        self._generator = Generator(settings, self._planning, self.scheduler, stateful, memory)
        self._forgetters.append(self._generator.prefixes.forget)
        self._sequences = Sequences(
            stateful,
            memory,
            self.registry.find,
            settings.sequence_timeout,
            budget.replay_bytes,
        )

    async def start(self, plans: Iterable[Call | Program | ModelShapes]) -> None:
        """Returns when the models' shapes and `plans` are warm."""
        if self.persistence and (seconds := self.settings.checkpoint_interval):
            self._timers.append(asyncio.create_task(self.persistence.save_every(seconds)))
        await self.repository.start()
        for request in plans:
            await self._warm(await self._bind_anywhere(request), self._start_up_limits, None)
        if seconds := self.settings.reload_interval:
            self._timers.append(asyncio.create_task(self.repository.reload_every(seconds)))

    async def close(self) -> None:
        for timer in self._timers:
            timer.cancel()
        self.repository.close()
        await self._generator.close()
        await self.scheduler.idle()
        try:
            if self.persistence:
                await self.persistence.close()
        finally:  # A thread that is inside a kernel when the interpreter ends would crash it.
            for scheduler in (self._reloader, self._loader, self._planner, self.scheduler):
                await scheduler.idle()

    async def execute(self, request: Call | Program | ModelRun, caller: Caller) -> Result:
        started = perf_counter()
        if type(request) is ModelRun and request.sequence:
            try:
                return await self._sequences.run(request, request.sequence, caller)
            except ServiceError as error:
                raise _named(error, request.name) from None
        # First, so that a retry is answered even if its model or its constants have since gone.
        if replayed := self._applied.replay(caller):
            caller.reserve(caller.reply_bytes(replayed.extents()))
            return replayed
        if type(request) is ModelRun and (served := self.registry.named.get(request.name)):
            caller.notes.version = served.version
        if caller.body_bytes > _LONG_BODY and self._is_slow_to_bind(request):
            bound, split, rows = await asyncio.to_thread(self._bind_rows, request)
        else:
            bound, split, rows = self._bind_rows(request)
        if bound.model and bound.model.definition.parts:
            return await self._parts.run(bound, caller)
        seconds, calls, limits = perf_counter() - started, [], self._planning.limits
        for each in rows:
            call, building = await self._planning.admit(each, caller)
            calls.append(call)
            seconds += building
            if split and building:  # its many lengths must not all be planned in one turn
                await asyncio.sleep(0)
        job: Execution
        if split:
            job = SplitExecution(self._shared, calls, split.extents, split.join, caller)
            if job.memory > limits.memory or job.work > limits.work:
                # Each row is charged for reading the weights, so the padded batch is the judge.
                plan, _ = await self._planning.find_or_build(bound, limits, caller)
                invocation.admit(plan, bound.binding, "hit", limits)
        else:
            profile = bool(caller.profile) if bound.has_onnx else caller.profile
            job = Execution(self._shared, calls[0], caller, profile)
        result = await self.scheduler.run(job)
        result.prepare_us += seconds * 1e6
        if bound.model:
            result.revision = bound.model.revision
        return result

    async def prepare(self, work: Callable[[], T], caller: Caller) -> T:
        """Does a request's work in Python off the event loop, within its deadline and the queue."""
        return await self._planner.run(Task(work, caller, math.inf))

    async def execute_rows(self, served: ServedModel, rows: Rows, caller: Caller) -> Result:
        """Runs on the revision that is given, even if a reload has since replaced it."""
        calls = (bind(served.model, inputs, [rows.output]) for inputs in rows.inputs)
        run = self._run_in_turn if served.model.definition.parts else self._run_together
        try:
            return await run(calls, rows, caller)
        except ServiceError as error:
            raise _named(error, served.name) from None

    def generate(self, request: Generate, caller: Caller) -> Generation:
        served = self.registry.find(request.name)
        caller.notes.version = served.version
        try:
            return self._generator.start(served.model, request, caller)
        except ServiceError as error:
            raise _named(error, request.name) from None

    async def warm(self, request: Call | Program | ModelShapes, caller: Caller) -> bool:
        """Builds a plan, folds its constants and packs its weights. Says whether it is new."""
        return await self._warm(await self._bind_anywhere(request), self._planning.limits, caller)

    async def upload(self, source: Upload, caller: Caller) -> dict[str, Any]:
        """Stores a program or an ONNX file as a model, and describes it."""
        upload = partial(self.registry.upload, source, caller.body_bytes, self._planning.limits)
        # A program takes milliseconds, and must not wait for someone's file. Equal files have one
        # size, so the lock leaves the second to find the first.
        is_program = isinstance(source.source, Program)
        locks = LockSet(writes={caller.body_bytes}, takes_turns=True)
        scheduler = self._planner if is_program else self._loader
        return (await scheduler.run(Task(upload, caller, math.inf, locks))).description

    def model(self, name: str) -> dict[str, Any]:
        return self.registry.find(name).description

    def has_sequences_of(self, name: str) -> bool:
        """Whether sequences still run a model that has lost this name."""
        return name not in self.registry.named and self._sequences.has_any_of(name)

    async def put(
        self, name: str | None, tensor: Tensor, caller: Caller, if_absent: bool = False
    ) -> dict[str, Any]:
        if name is not None:
            self.store.check_name(name)
        if len(tensor.shape) > (most := self.settings.max_rank):
            raise ServiceError(
                "too_large", f"the tensor has rank {len(tensor.shape)}; max_rank is {most}"
            )
        if name is None or is_constant(name):
            add = partial(self.store.add_constant, tensor, name)
            stored, created = (
                await asyncio.to_thread(add) if len(tensor.data) > _MANY_BYTES else add()
            )
            return stored.describe() | {"created": created}

        def assign() -> dict[str, Any]:
            variable, created = self.store.assign(name, tensor, if_absent=if_absent)
            return variable.describe() | {"created": created}

        if self.persistence:
            await self.persistence.open()
        return await self._write_once(name, assign, caller, len(tensor.data) * ELEMENT_WORK)

    async def get(self, name: str, caller: Caller) -> tuple[Tensor, dict[str, Any]]:
        stored = self.store.get(name)
        caller.reserve(caller.reply_bytes([Extent(name, stored.dtype, math.prod(stored.shape))]))
        if not isinstance(stored, Variable):
            return Tensor(stored.dtype, stored.shape, stored.data), stored.describe()
        work = len(stored.data) * ELEMENT_WORK
        caller = Caller(gone=caller.gone)
        return await self.scheduler.run(
            Task(lambda: (copy_of(stored), stored.describe()), caller, work, LockSet({name}))
        )

    async def delete(self, name: str, caller: Caller) -> None:
        self.store.check_name(name)

        def remove() -> dict[str, Any]:
            self.store.delete(name)
            return {}

        await self._write_once(name, remove, caller, 0)

    async def checkpoint(self) -> dict[str, Any]:
        self.store.require_variables()
        if self.persistence is None:
            message = "the server was started with --no-data-dir, so it keeps no checkpoints"
            raise ServiceError("no_data_dir", message)
        return await self.persistence.save()

    def state_stats(self) -> dict[str, int]:
        return {
            "sequences": len(self._sequences),
            "generations": len(self._generator),
            "bytes": self._state.leased,
            "spare_bytes": self._state.used - self._state.leased,
            "generated_tokens": self._generator.new_tokens,
        }

    def under_way(self) -> tuple[list[Progress], list[tuple[Generation, bool]]]:
        return self._sequences.under_way(), self._generator.under_way()

    async def _run_together(self, bounds: Iterable[Bound], rows: Rows, caller: Caller) -> Result:
        started, calls = perf_counter(), []
        for bound in bounds:
            call, building = await self._planning.admit(bound, caller)
            calls.append(call)
            if building or len(calls) % _MANY_ROWS == 0:
                await asyncio.sleep(0)
        width = math.prod(calls[0].plan.outputs[rows.output].shape[-1:])
        extents = [Extent(rows.output, "float32", len(calls) * width)]
        job = SplitExecution(self._shared, calls, extents, rows.join, caller)
        self._planning.limits.check(job.memory, job.work)
        seconds = perf_counter() - started
        result = await self.scheduler.run(job)
        result.prepare_us += seconds * 1e6
        return result

    async def _run_in_turn(self, bounds: Iterable[Bound], rows: Rows, caller: Caller) -> Result:
        """For a model that is planned part by part, as its data gives the sizes."""
        inner = Caller(deadline=caller.deadline, gone=caller.gone)  # a row has no reply of its own
        results = [await self._parts.run(bound, inner) for bound in bounds]
        last = results[-1]
        last.outputs = rows.join([each.outputs for each in results])
        last.compute_us = sum(each.compute_us for each in results)
        caller.reserve(caller.reply_bytes(last.extents()))
        return last

    def _bind(self, request: Request) -> Bound:
        if isinstance(request, Call):
            return bind_call(request, Binding(self.store, self.settings))
        if isinstance(request, Program):
            feeds = Binding(self.store, self.settings)
            return bind(from_request(request, feeds, self.registry.find_model), {}, None)
        served = self.registry.find(request.name)
        try:
            if isinstance(request, ModelShapes):
                return served.bind_sizes(request.dims)
            return bind(served.model, request.inputs, request.outputs)
        except ServiceError as error:
            raise _named(error, request.name) from None

    def _bind_rows(self, request: Request) -> tuple[Bound, Split | None, Sequence[Bound]]:
        """The call, and the runs that it takes: one, unless `skip_padding` cuts it into rows."""
        bound = self._bind(request)
        if (model := bound.model) and model.padding and isinstance(request, ModelRun):
            try:
                if split := model.padding.split(request.inputs, bound.binding, bound.key):
                    return bound, split, [bind(model, row, request.outputs) for row in split.rows]
            except ServiceError as error:
                raise _named(error, request.name) from None
        return bound, None, (bound,)

    def _is_slow_to_bind(self, request: Request) -> bool:
        is_cut = isinstance(request, ModelRun) and self.model(request.name).get("skip_padding")
        return bool(is_cut) or _is_long(request)

    async def _bind_anywhere(self, request: Request) -> Bound:
        slow = _is_long(request)
        return await asyncio.to_thread(self._bind, request) if slow else self._bind(request)

    async def _warm(self, bound: Bound, limits: Limits, caller: Caller | None) -> bool:
        if bound.model and bound.model.definition.parts:
            return await self._parts.warm(bound, caller)
        return await self._planning.warm([bound], limits, caller)

    async def _warm_model(self, served: ServedModel) -> None:
        if served.model.definition.parts:
            await self._parts.warm_model(served)
            return
        named = self.registry.named
        replaced = named.get(pinned(served.name, served.version)) or named.get(served.name)
        await self._planning.warm_model(
            served, self._start_up_limits, replaced.model if replaced else None
        )
        await self._generator.warm(served.model)

    async def _rebalance(self) -> None:
        """Takes the models' weights out of the budget anew."""
        if (weights := self.registry.weight_bytes) != self._settled_weights:
            self._settled_weights = weights
            self._resettle()
        await asyncio.to_thread(gc.collect)  # a refused call's traceback may hold an old revision

    def _resettle(self) -> None:
        stats = self.store.stats()
        variables = stats["max_bytes"] - stats["bytes_for_constants"]
        limits = self._budget.resettle(self.settings, self._settled_weights, variables)
        self.store.resize(limits.max_store_bytes)
        _native.set_pack_limit(limits.pack_bytes)
        self.settings.max_store_bytes = limits.max_store_bytes
        self.settings.pack_bytes = limits.pack_bytes

    def _forget(self, revision: str, weight_bytes: int) -> None:
        for forget in self._forgetters:
            forget(revision)
        if weight_bytes > _MANY_BYTES:
            _native.release_freed_memory()

    async def _between_writes(self, function: Callable[[], Any]) -> Any:
        task = Task(function, Caller(), math.inf, LockSet({EVERY_VARIABLE}))
        return await self.scheduler.run(task, bounded=False)

    async def _write_once(
        self, name: str, write: Callable[[], dict[str, Any]], caller: Caller, work: int
    ) -> dict[str, Any]:
        def attempt() -> dict[str, Any]:
            if (summary := self._applied.summary(caller)) is None:
                self._applied.note(caller, summary := write())
            return dict(summary)

        locks = LockSet.of_writer(caller, set(), {name})
        return await self.scheduler.run(Task(attempt, caller, work, locks))


def _named(error: ServiceError, model: str) -> ServiceError:
    """An upload's name is a hash, which would tell the reader nothing."""
    return error if is_constant(model) else error.within(model)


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
