"""Runs a model on the state that its last step left. Call it on the event loop.

A key-value cache is written in place. Any other state is an ordinary input and output, and is
swapped once the step has succeeded. Either way, a step that fails changes nothing.
"""

from __future__ import annotations

import asyncio
import math
import struct
from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from typing import Any, cast

import numpy as np

from kernelserve.errors import ServiceError
from kernelserve.ir.shapes import Concrete
from kernelserve.lowering.plan import Plan
from kernelserve.messages import Caller, Extent, Result
from kernelserve.models.binder import Bound, bind
from kernelserve.models.model import Model
from kernelserve.models.stage import Stage
from kernelserve.models.state import BRANCH, MASKS, SUPPLIED, StatePorts
from kernelserve.models.stepping import Stepper, tokens_input
from kernelserve.passes.kv_cache import CACHE, PAST
from kernelserve.state.kv_cache import KvCache, position_bytes
from kernelserve.state.memory import Lease
from kernelserve.wire import ITEM_SIZES, Ref, Tensor, TensorSpec, brief, from_array, to_array

from .binding import literals
from .binding.binding import Binding, Buffer
from .parts import PartRunner, Progress
from .planning import Planning
from .plans import invocation
from .plans.invocation import Invocation
from .scheduling.plan_jobs import Execution, Shared
from .scheduling.scheduler import Scheduler, unwanted

_ENTRY_BYTES = 2048  # of a sequence, beside its tensors
_TENSOR_BYTES = 256
_LEAST_KEPT_BYTES = 2 << 20  # a smaller result may lie in a block of four times its size
_LEAST_CAPACITY = 64
# State that has grown for this many steps in a row is taken never to have a shape again.
_MOST_GROWTH = 16


class State:
    """What a model carries from one step to the next."""

    def __init__(self, model: Model, lease: Lease) -> None:
        self.model = model
        self.lease = lease
        self.tensors: dict[str, Tensor] = {}  # by input, bar those that are in the cache
        self.cache: KvCache | None = None
        self.positions = 0  # that a decoder has seen
        self.has_padding = False  # whether the caller has given a mask that is not all ones
        self.growth = 0  # steps in a row
        self.last_plan: Plan | None = None  # whose graph makes the next fleeting one quick

    @property
    def nbytes(self) -> int:
        held = sum(len(each.data) + _TENSOR_BYTES for each in self.tensors.values())
        return _ENTRY_BYTES + held + (len(self.cache.data) if self.cache else 0)

    def specs(self) -> dict[str, TensorSpec]:
        specs = {name: TensorSpec(each.dtype, each.shape) for name, each in self.tensors.items()}
        if cache := self.cache:
            for name, (count, size) in cache.heads.items():
                specs[name] = TensorSpec("float32", (cache.batch, count, cache.length, size))
        return specs


class Stateful:
    def __init__(
        self, planning: Planning, scheduler: Scheduler, shared: Shared, parts: PartRunner
    ) -> None:
        self._parts = parts
        self._planning = planning
        self._scheduler = scheduler
        self._shared = shared

    async def step(
        self,
        state: State,
        inputs: Mapping[str, Any],
        outputs: Sequence[str] | None,
        caller: Caller,
        *,
        keeps_reply: bool = False,
    ) -> Result:
        """Leaves the lease large enough for the new state, and with `keeps_reply` for that too."""
        started, model = perf_counter(), state.model
        ports = model.state or StatePorts(model.signature, {}, False)
        usual = [name for name in model.signature.outputs if name not in ports.outputs.values()]
        wanted = model.signature.known_outputs(usual if outputs is None else outputs)
        given = {name: typed(model, name, value) for name, value in inputs.items()}
        shapes = {name: _shape(model, value) for name, value in given.items()}
        specs = await self._specs(state, ports, given, shapes, caller)
        step = _Step(state, ports, wanted, caller, keeps_reply)
        if ports.is_kv_cache:
            given = step.completed(given, shapes)

        call = None
        keeps_cache = {*wanted, *given}.isdisjoint((*ports.outputs, *ports.outputs.values()))
        if ports.is_kv_cache and keeps_cache:
            call = await self._in_place(step, bind(model, {**specs, **given}, wanted))
        if not call:
            call = await self._swapped(step, given, specs)
        seconds = 0 if step.progress else perf_counter() - started
        result = await self.run(model, call, caller, step.extents(call.plan), step.progress)
        if caller.gone and caller.gone() and not result.wrote:
            raise cast(ServiceError, unwanted(caller))
        step.commit(result)
        result.prepare_us += seconds * 1e6
        return result

    async def admit(self, bound: Bound, caller: Caller) -> tuple[Invocation, Progress | None]:
        """The plan that gives a call's outputs. A model that has parts first runs the others."""
        if bound.model and bound.model.definition.parts:
            return await self._parts.admit_last(bound, caller)
        return (await self._planning.admit(bound, caller))[0], None

    async def run(
        self,
        model: Model,
        call: Invocation,
        caller: Caller,
        extents: Sequence[Extent] = (),
        progress: Progress | None = None,
    ) -> Result:
        """Runs a plan, of whose outputs the caller gets those in `extents`."""
        if progress:
            return await self._parts.finish(model, call, progress, extents)
        profile = bool(caller.profile) if model.definition.is_onnx else caller.profile
        result = await self._scheduler.run(Execution(self._shared, call, caller, profile, extents))
        result.revision = model.revision
        return result

    async def _specs(
        self,
        state: State,
        ports: StatePorts,
        given: Mapping[str, Any],
        shapes: Mapping[str, Concrete],
        caller: Caller,
    ) -> dict[str, TensorSpec]:
        """Of the state that the call leaves out: what is held, or else zeros."""
        if (held := state.specs()).keys() >= ports.outputs.keys():
            return {name: each for name, each in held.items() if name not in given}
        inputs, dims = ports.signature.inputs, named_sizes(ports, shapes)
        first = {name: ports.first_shape(name, dims) for name in ports.outputs if name not in given}
        first |= {name: list(held[name].shape) for name in first.keys() & held}

        def decided(grows: Callable[[str, int], bool]) -> dict[str, TensorSpec]:
            return {
                name: TensorSpec(
                    inputs[name]["dtype"],
                    tuple(
                        (0 if grows(name, axis) else dims.get(declared, 1)) if n is None else n
                        for axis, (n, declared) in enumerate(
                            zip(shape, inputs[name]["shape"], strict=True)
                        )
                    ),
                )
                for name, shape in first.items()
            }

        trial, empty = decided(lambda *_: False), decided(lambda *_: True)
        if trial == empty:
            return trial
        try:
            plan = await self._trial(state.model, {**trial, **given}, caller)
        except ServiceError as error:  # perhaps a mask is sized for an empty past
            try:
                await self._trial(state.model, {**empty, **given}, caller)
            except ServiceError:
                raise error from None
            return empty
        following = {name: plan.outputs[ports.outputs[name]].shape for name in first}
        return decided(
            lambda name, at: following[name][at : at + 1] != trial[name].shape[at : at + 1]
        )

    async def _trial(self, model: Model, inputs: Mapping[str, Any], caller: Caller) -> Plan:
        if model.definition.parts:  # whose outputs' shapes take a run
            inputs = {n: zeros(x) if type(x) is TensorSpec else x for n, x in inputs.items()}
        return (await self.admit(bind(model, inputs, None), caller))[0].plan

    async def _swapped(
        self, step: _Step, given: Mapping[str, Any], specs: Mapping[str, TensorSpec]
    ) -> Invocation:
        state, ports = step.state, step.ports
        held = state.tensors | (await asyncio.to_thread(state.cache.tensors) if state.cache else {})
        step.before = {name: held.get(name) or zeros(spec) for name, spec in specs.items()}
        outputs = [*step.wanted, *ports.outputs.values()]
        bound = bind(state.model, {**step.before, **given}, outputs)
        is_fleeting = state.growth > _MOST_GROWTH or (ports.is_kv_cache and state.positions > 0)
        call, step.progress = await self.admit(bound._replace(is_fleeting=is_fleeting), step.caller)
        state.last_plan = call.plan
        nbytes = _ENTRY_BYTES
        for name, output in ports.outputs.items():
            size = sum(each.nbytes for each in call.plan.outputs[output].parts)
            is_kept = ports.is_fixed(name) and name in step.before and not size
            nbytes += _TENSOR_BYTES + (len(step.before[name].data) if is_kept else size)
        step.reserve(nbytes, call.plan)
        return call

    async def _in_place(self, step: _Step, bound: Bound) -> Invocation | None:
        """None if this model, or this call, needs its cache as tensors."""
        state, binding, caller = step.state, bound.binding, step.caller
        if not state.model.definition.is_onnx or binding.variables:
            return None
        feeds = {str(name): feed for name, feed in bound.key.inputs if isinstance(feed, int)}
        if BRANCH in feeds and not any(bytes(cast(memoryview, binding.buffers[feeds[BRANCH]]))):
            return None
        if not (stepper := await self._planning.stepper(state.model, step.wanted, caller)):
            return None
        shapes = {name: binding.shape(feed) for name, feed in feeds.items()}
        batch, count = step.new_positions(shapes)
        past = shapes[next(iter(stepper.heads))][2]
        fits = all(
            shapes[name] == (batch, n, past, size) for name, (n, size) in stepper.heads.items()
        )
        if not fits or not batch * count or not (dims := stepper.dims(shapes, past)):
            return None

        buffers: dict[str, Buffer] = {PAST: struct.pack("<q", past)}
        for name in stepper.shapes.keys() & {*stepper.masks.inputs, *stepper.step.inputs}:
            buffers[name] = _as_declared(step.ports, name, binding, feeds[name], state.tensors)
        if stepper.masks.outputs:
            plan = stepper.masks.planner.plan(stepper.masks.dims(dims), {}, self._planning.limits)
            masks = self._call(state.model, stepper.masks, plan, buffers, "hit")
            made = await self.run(state.model, masks, caller)
            buffers |= {name: cast(Tensor, each).data for name, each in made.outputs.items()}
        plan, is_new = await self._planning.step_plan(state.model, stepper.step, dims, caller)
        await step.make_room(stepper, batch, past, past + count, plan)
        assert state.cache
        buffers[CACHE] = state.cache.data
        call = self._call(state.model, stepper.step, plan, buffers, "miss" if is_new else "hit")
        work = call.work + batch * count * past * stepper.pair_work
        self._planning.limits.check(0, work)
        return call._replace(work=work)

    def _call(
        self, model: Model, stage: Stage, plan: Plan, buffers: Mapping[str, Buffer], cache: str
    ) -> Invocation:
        binding = model.definition.feeds.copy()
        binding.buffers = [buffers[name] for name in stage.inputs]
        return invocation.admit(plan, binding, cache, self._planning.limits)


class _Step:
    """One step's changes to a state, which wait for `commit`."""

    def __init__(
        self,
        state: State,
        ports: StatePorts,
        wanted: tuple[str, ...],
        caller: Caller,
        keeps_reply: bool,
    ) -> None:
        self.state = state
        self.ports = ports
        self.wanted = wanted
        self.caller = caller
        self.before: dict[str, Tensor] = {}  # what a swapped step reads
        self.progress: Progress | None = None  # if the model has parts
        self._keeps_reply = keeps_reply
        self._length: int | None = None  # of the cache, after a step in place
        self._positions = state.positions
        self._has_padding = state.has_padding

    def new_positions(self, shapes: Mapping[str, Concrete]) -> tuple[int, int]:
        """The batch, and the positions that each of its rows adds."""
        batch, count, *_ = (*shapes.get(tokens_input(self.ports) or "", ()), 0, 0)
        return batch, count

    def completed(self, given: dict[str, Any], shapes: Mapping[str, Concrete]) -> dict[str, Any]:
        """With a decoder's mask and positions, unless the caller keeps those."""
        (batch, count), past = self.new_positions(shapes), self.state.positions
        if (first := next(iter(self.ports.growing), None)) in given and len(shapes[first]) > 2:
            past = shapes[first][-2]
        self._positions = past + count
        self._has_padding |= not all(_is_all_ones(given[n]) for n in given.keys() & MASKS)
        names = (BRANCH,) if self._has_padding else SUPPLIED
        absent = (self.ports.signature.inputs.keys() & names) - given.keys()
        supplied = {n: from_array(self.ports.supplied(n, batch, past, count)) for n in absent}
        return supplied | given

    def extents(self, plan: Plan) -> list[Extent]:
        return [each for each in plan.fixed_extents if each.name in self.wanted]

    def reserve(self, nbytes: int, plan: Plan) -> None:
        """For state of this size after the step. What is held now stays until then."""
        nbytes += extent_bytes(self.extents(plan)) if self._keeps_reply else 0
        self.state.lease.resize(max(nbytes, self.state.lease.nbytes))

    async def make_room(
        self, stepper: Stepper, batch: int, past: int, length: int, plan: Plan
    ) -> None:
        """Moves the past into a cache with room for `length` positions. Its meaning is the same."""
        state, self._length = self.state, length
        if not state.cache or state.cache.capacity < length or state.cache.batch != batch:
            each, lease = batch * position_bytes(stepper.heads), state.lease
            held = max(lease.nbytes, state.nbytes)
            # With no room to spare, every later step would copy the whole cache.
            for capacity in max(2 * length, _LEAST_CAPACITY), length + length // 8:
                if lease.try_resize(held + capacity * each):
                    break
            else:
                lease.resize(held + (capacity := length) * each)
            cache = KvCache(stepper.heads, batch, capacity)
            if past:
                await asyncio.to_thread(cache.fill, state.cache or state.tensors, past)
            state.tensors = {n: x for n, x in state.tensors.items() if n not in cache.heads}
            state.cache = cache
        self.reserve(state.nbytes, plan)

    def commit(self, result: Result) -> None:
        state = self.state
        if self._length is not None and state.cache:
            state.cache.length = self._length
        else:
            was, state.cache, state.tensors = state.nbytes, None, {}
            for name, output in self.ports.outputs.items():
                new = cast(Tensor, result.outputs[output])
                is_kept = self.ports.is_fixed(name) and name in self.before and not new.data
                state.tensors[name] = self.before[name] if is_kept else kept(new)
            state.growth = state.growth + 1 if state.nbytes > was else 0
        state.positions, state.has_padding = self._positions, self._has_padding
        result.outputs = {name: result.outputs[name] for name in self.wanted}


def typed(model: Model, name: str, value: Any) -> Any:
    """A list or a number as the tensor that the model declares."""
    if not isinstance(value, list | int | float) or not (dtype := model.signature.dtype_of(name)):
        return value
    try:
        return literals.read_as(value, dtype)
    except ServiceError as error:
        raise error.within(f"input {brief(name)}") from None


def named_sizes(ports: StatePorts, shapes: Mapping[str, Concrete]) -> dict[str, int]:
    """What these inputs' shapes make of the model's named dimensions."""
    declared = {name: port["shape"] or () for name, port in ports.signature.inputs.items()}
    pairs = (zip(declared.get(name, ()), shape, strict=False) for name, shape in shapes.items())
    return {entry: size for each in pairs for entry, size in each if isinstance(entry, str)}


def zeros(spec: TensorSpec) -> Tensor:
    data = np.zeros(math.prod(spec.shape) * ITEM_SIZES[spec.dtype], np.uint8)
    return Tensor(spec.dtype, spec.shape, data.data)


def kept(tensor: Tensor) -> Tensor:
    """A result in no more memory than it needs."""
    if len(tensor.data) >= _LEAST_KEPT_BYTES:
        return tensor
    return Tensor(tensor.dtype, tensor.shape, memoryview(bytes(tensor.data)))


def extent_bytes(extents: Sequence[Extent]) -> int:
    return sum(each.elements * ITEM_SIZES[each.dtype] for each in extents)


def _is_all_ones(mask: Any) -> bool:
    return isinstance(mask, Tensor) and bool((to_array(mask) == 1).all())


def _shape(model: Model, value: Any) -> Concrete:
    if type(value) is not Ref:
        return cast(Concrete, getattr(value, "shape", ()))
    feed = (binding := model.definition.feeds.copy()).resident(value)
    return binding.shape(feed)


def _as_declared(
    ports: StatePorts, name: str, binding: Binding, feed: int, held: Mapping[str, Tensor]
) -> Buffer:
    """An input's data. An int64 one may have been given as int32."""
    (dtype, shape), buffer = binding.feeds[feed], binding.buffers[feed]
    if buffer is None:
        return (held.get(name) or zeros(TensorSpec(dtype, shape))).data
    if dtype == ports.signature.dtype_of(name):
        return buffer
    return to_array(Tensor(dtype, shape, memoryview(buffer))).astype(np.int64).tobytes()
