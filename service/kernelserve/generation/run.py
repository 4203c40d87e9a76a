"""Runs one generation: its encoder or its prefix, and then its steps."""

from __future__ import annotations

import asyncio
import math
import struct
from collections.abc import Awaitable, Callable, Mapping
from functools import cache
from time import perf_counter
from typing import NamedTuple, cast
from weakref import WeakKeyDictionary

import numpy as np

from kernelserve import _native
from kernelserve.errors import ServiceError
from kernelserve.ir.graph import Graph, Value
from kernelserve.ir.shapes import Concrete
from kernelserve.ir.types import TensorType
from kernelserve.lowering.cost import Limits
from kernelserve.lowering.plan import Plan
from kernelserve.messages import Caller, Reports, Result
from kernelserve.models.binder import bind
from kernelserve.models.model import Model
from kernelserve.models.state import BRANCH, MASKS, SUPPLIED, StatePorts
from kernelserve.models.stepping import LOGITS, TOKEN, Stepper, add_sampling
from kernelserve.passes import planner_of
from kernelserve.runtime.planning import Planning
from kernelserve.runtime.plans.invocation import refusal
from kernelserve.runtime.scheduling.scheduler import Scheduler
from kernelserve.runtime.stateful import State, Stateful, named_sizes, zeros
from kernelserve.state.kv_cache import KvCache
from kernelserve.state.memory import Lease
from kernelserve.wire import ITEM_SIZES, NUMPY_DTYPES, Tensor, TensorSpec, from_array, to_array

from .generation import Generation
from .loop import CHUNK, Loop, Masks, Member
from .prefixes import Prefix, Prefixes
from .prompts import ENCODED, ENCODER_MASK, IDS, Prompt

_RETRY_SECONDS = 0.01
_SLACK_BYTES = 64 << 10  # for what is counted beside a state's tensors
# A merged decoder takes up to this many prompt tokens after a prefix, one at a time.
_MOST_SINGLY = 16


class _Loops(NamedTuple):
    """What the generations of one decoder share."""

    masks: Masks
    each_lane: list[Loop]


class Shared:
    """What all generations share."""

    def __init__(
        self, planning: Planning, scheduler: Scheduler, stateful: Stateful, prefixes: Prefixes
    ) -> None:
        self.planning = planning
        self.stateful = stateful
        self.prefixes = prefixes
        self._scheduler = scheduler
        self._loops = WeakKeyDictionary[Stepper, _Loops]()

    def loops(self, stepper: Stepper) -> _Loops:
        if stepper not in self._loops:
            loops = [Loop(self._scheduler) for _ in range(_native.lane_count())]
            self._loops[stepper] = _Loops(Masks(stepper, self.planning.limits), loops)
        return self._loops[stepper]


class Run:
    """One generation's way. `admit` reserves its memory."""

    def __init__(
        self,
        shared: Shared,
        admit: Callable[[int], Awaitable[None]],
        model: Model,
        prompt: Prompt,
        generation: Generation,
        lease: Lease,
    ) -> None:
        self._shared, self._planning, self._admit = shared, shared.planning, admit
        self._model, self._decoder = model, model.decoder or model
        self._ports = cast(StatePorts, self._decoder.state)
        self._prompt, self._generation, self._lease = prompt, generation, lease
        # For its jobs, which send no reply of their own. The deadline is for getting started.
        self._caller = Caller(gone=lambda: not generation.is_wanted)
        self._encoded: dict[str, Tensor] = {}  # the decoder's inputs that come from the encoder
        self._is_warm = True

    async def run(self) -> Prefix | None:
        """Returns its cache, if another prompt could use that."""
        started = perf_counter()
        stepper = await self._planning.stepper(self._decoder, (TOKEN,), self._caller)
        self._note_planning(started)
        await self._encode(copies=1 if stepper else 2)
        prefix = None
        if stepper and self._dims(stepper, 1, self._prompt.longest - 2):
            prefix, impl = await self._in_place(stepper), "kernelserve:cached_attention"
        else:
            await self._swapped()
            impl = "kernelserve:swapped_state"
        result = self._generation.result
        result.kernels = Reports(
            ("generate",), impl, "hit" if self._is_warm else "miss", [result.compute_us]
        )
        return prefix

    async def _encode(self, copies: int) -> None:
        """Is admitted, for so many copies of its cache, and then runs the encoder if it has one."""
        call, shapes = None, dict[str, Concrete]()
        if self._model.decoder:
            hidden = next(iter(self._model.signature.outputs))
            bound = bind(self._model, self._prompt.encoder_inputs, [hidden])
            call, _ = await self._shared.stateful.admit(bound, self._caller)
            shapes[ENCODED] = call.plan.outputs[hidden].shape
        specs = self._state_specs(shapes, self._prompt.longest).values()
        nbytes = sum(math.prod(each.shape) * ITEM_SIZES[each.dtype] for each in specs)
        nbytes = copies * nbytes + 4 * math.prod(shapes.get(ENCODED, ())) + _SLACK_BYTES
        await self._admit(nbytes)
        if call:
            result = self._timed(await self._shared.stateful.run(self._model, call, self._caller))
            inputs, encoded = self._ports.signature.inputs, cast(Tensor, result.outputs[hidden])
            self._encoded = {ENCODED: encoded} if ENCODED in inputs else {}
            if ENCODER_MASK in inputs:
                given = self._prompt.encoder_inputs.get(MASKS[0])
                mask = to_array(given) if given else np.ones(encoded.shape[:2])
                dtype = NUMPY_DTYPES[inputs[ENCODER_MASK]["dtype"]]
                self._encoded[ENCODER_MASK] = from_array(mask.astype(dtype))

    async def _in_place(self, stepper: Stepper) -> Prefix | None:
        generation, shared, tokens = self._generation, self._shared, self._generation.tokens
        cache = KvCache(stepper.heads, 1, generation.longest)
        loops, revision = shared.loops(stepper), self._model.revision
        # A merged decoder's cached branch was exported for one token, and may be wrong for more.
        is_merged = BRANCH in self._ports.signature.inputs
        if self._model.decoder:
            fixed = self._ports.outputs.keys() - self._ports.growing.keys()
            self._encoded |= await self._first_branch([0], sorted(fixed))
        else:
            members = (each for loop in loops.each_lane for each in loop.members)
            running = [Prefix(revision, each.generation.tokens, each.cache) for each in members]
            found = shared.prefixes.longest(revision, tokens, running)
            if found and (not is_merged or len(tokens) - found[1] <= _MOST_SINGLY):
                await asyncio.to_thread(cache.fill, *found)
                generation.cached_tokens = cache.length
            elif is_merged and len(tokens) > 1:
                presents = await self._first_branch(tokens[:-1], list(stepper.heads))
                await asyncio.to_thread(cache.fill, presents, len(tokens) - 1)
        generation.seen = cache.length

        started, left = perf_counter(), len(tokens) - cache.length
        counts = (
            {1} if is_merged or self._model.decoder else {1, min(left, CHUNK), left % CHUNK or 1}
        )
        if not all(self._dims(stepper, count, cache.length) for count in counts):
            counts = {1}  # the model declares that it takes one token
        steps: dict[int, tuple[dict[str, int], Plan]] = {}
        for count in counts:
            dims = self._dims(stepper, count, generation.longest - count - 1) or {}
            plan, is_new = await self._planning.step_plan(
                self._decoder, stepper.step, dims, self._caller
            )
            steps[count], self._is_warm = (dims, plan), self._is_warm and not is_new
        self._note_planning(started)
        buffers = {name: each.data for name, each in self._encoded.items()}
        member = Member(generation, self._ports, stepper, loops.masks, cache, steps, buffers)
        await min(loops.each_lane, key=lambda loop: len(loop.members)).run(member)
        return None if self._model.decoder else Prefix(revision, tokens, cache)

    async def _first_branch(self, tokens: list[int | None], names: list[str]) -> dict[str, Tensor]:
        """These parts of the state after the first tokens, by an ordinary call with no past."""
        if not names:
            return {}
        ports, inputs = self._ports, self._inputs(tokens)
        shapes = {name: each.shape for name, each in inputs.items()}
        for name, spec in self._state_specs(shapes, 0).items():
            inputs[name] = zeros(spec)
        for name in ports.signature.inputs.keys() & SUPPLIED:
            inputs[name] = from_array(ports.supplied(name, 1, 0, len(tokens)))
        bound = bind(self._decoder, inputs, [ports.outputs[name] for name in names])
        call, _ = await self._shared.stateful.admit(bound, self._caller)
        result = self._timed(await self._shared.stateful.run(self._decoder, call, self._caller))
        return {name: cast(Tensor, result.outputs[ports.outputs[name]]) for name in names}

    async def _swapped(self) -> None:
        """For a cache that cannot stay in place: each step is a call with its own plan."""
        generation, state = self._generation, State(self._decoder, self._lease)
        is_merged = BRANCH in self._ports.signature.inputs
        while not generation.has_ended and generation.is_wanted:
            left = generation.tokens[generation.seen :]
            known = left[: left.index(None)] if None in left else left
            tokens = known[: CHUNK if not is_merged else 1 if generation.seen else None]
            step = self._shared.stateful.step(state, self._inputs(tokens), [LOGITS], self._caller)
            try:
                logits = cast(Tensor, self._timed(await step).outputs[LOGITS])
            except ServiceError as error:
                if error.code != "queue_full":  # nothing that is under way fails for want of room
                    raise
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            generation.advance(len(tokens), _sample(logits, *generation.sampling(len(tokens))))
            generation.wake()

    def _inputs(self, tokens: list[int | None]) -> dict[str, Tensor]:
        dtype = NUMPY_DTYPES[self._ports.signature.inputs[IDS]["dtype"]]
        return {**self._encoded, IDS: from_array(np.array([tokens], dtype))}

    def _state_specs(self, shapes: Mapping[str, Concrete], length: int) -> dict[str, TensorSpec]:
        """With this many positions, beside inputs of these shapes."""
        ports, specs = self._ports, {}
        dims = named_sizes(ports, {IDS: (1, 1), **shapes})
        for name in ports.outputs:
            shape = [size or 0 for size in ports.first_shape(name, dims)]
            shape[-2] = shapes.get(ENCODED, (0, 0))[1] if ports.is_fixed(name) else length
            specs[name] = TensorSpec(ports.signature.inputs[name]["dtype"], tuple(shape))
        return specs

    def _dims(self, stepper: Stepper, count: int, past: int) -> dict[str, int] | None:
        shapes = {IDS: (1, count), **{name: each.shape for name, each in self._encoded.items()}}
        shapes = {
            name: each.shape for name, each in self._state_specs(shapes, past).items()
        } | shapes
        for name in stepper.shapes.keys() & SUPPLIED:
            shapes[name] = self._ports.supplied(name, 1, past, count).shape
        return stepper.dims(shapes, past)

    def _timed(self, part: Result) -> Result:
        self._generation.result.prepare_us += part.prepare_us
        self._generation.result.compute_us += part.compute_us
        self._is_warm &= part.kernels.cache == "hit"
        return part

    def _note_planning(self, started: float) -> None:
        self._generation.result.prepare_us += (perf_counter() - started) * 1e6


def _sample(logits: Tensor, sampling: bytes, listed: bytes) -> int:
    plan, size = (
        _sampler(logits.dtype, logits.shape[-1]),
        logits.shape[-1] * ITEM_SIZES[logits.dtype],
    )
    try:
        (token,), *_ = plan.executable.run([logits.data[-size:], sampling, listed], None)
    except _native.StepFailed as failure:
        raise refusal(plan, failure) from None
    return int(*struct.unpack("<q", token))


@cache
def _sampler(dtype: str, vocabulary: int) -> Plan:
    logits = Value(LOGITS, TensorType(dtype, (vocabulary,)))
    graph = Graph({logits: (0,)})
    graph.outputs[TOKEN] = add_sampling(graph, logits)
    return planner_of(graph).plan({}, {}, Limits(1 << 40, math.inf, 1))
