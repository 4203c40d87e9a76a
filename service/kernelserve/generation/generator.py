"""Starts generations, and admits each when there is memory for its whole cache."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from functools import partial

from kernelserve import _native
from kernelserve.errors import ServiceError
from kernelserve.messages import Caller, Generate
from kernelserve.models.model import Model
from kernelserve.models.stepping import TOKEN
from kernelserve.runtime.planning import Planning
from kernelserve.runtime.scheduling.scheduler import Scheduler, unwanted
from kernelserve.runtime.stateful import Stateful
from kernelserve.settings import Settings
from kernelserve.state.memory import Lease, StateMemory

from .generation import Generation
from .prefixes import Prefixes
from .prompts import Prompt, read_prompt
from .run import Run, Shared

_MOST_RUNNING = 64  # for each lane
_POLL_SECONDS = 0.01  # how often the first that waits for memory looks again
_WATCH_SECONDS = 0.1  # and how often the others look whether their callers still wait


class Generator:
    """Call it on the event loop."""

    def __init__(
        self,
        settings: Settings,
        planning: Planning,
        scheduler: Scheduler,
        stateful: Stateful,
        memory: StateMemory,
    ) -> None:
        self.prefixes = Prefixes(memory, settings.sequence_timeout)
        self._shared = Shared(planning, scheduler, stateful, self.prefixes)
        self.new_tokens = 0  # of the generations that are over
        self._memory = memory
        self._max_queue = settings.max_queue
        self._tasks: dict[Generation, asyncio.Task[None]] = {}
        self._admitted: set[Generation] = set()
        # In the order in which they get their memory. The event is set on becoming the first.
        self._waiting: dict[Generation, asyncio.Event] = {}

    def __len__(self) -> int:
        return len(self._tasks)

    def under_way(self) -> list[tuple[Generation, bool]]:
        """Oldest first, each with whether it still waits for memory."""
        return [(each, each in self._waiting) for each in self._tasks]

    def start(self, model: Model, request: Generate, caller: Caller) -> Generation:
        """It goes on by itself, however slowly its tokens are read."""
        prompt = read_prompt(model, request)
        generation = Generation(request, prompt, model.generation, caller)
        generation.result.revision = model.revision
        self._tasks[generation] = asyncio.create_task(self._run(model, prompt, generation))
        return generation

    async def warm(self, model: Model) -> None:
        if model.generates:
            await self._shared.planning.stepper(model.decoder or model, (TOKEN,), None)

    async def close(self) -> None:
        for generation in self._tasks:
            generation.cancel()
        await asyncio.gather(*self._tasks.values())

    async def _admit(self, generation: Generation, lease: Lease, nbytes: int) -> None:
        """Reserves all that it can come to need, so that it cannot run short later. It waits only
        for other generations, since a sequence may never end."""
        if nbytes > self._memory.limit:
            message = self._memory.refusal(nbytes).message
            raise ServiceError("too_large", f"{message}. Lower max_new_tokens.")
        if (count := len(self._waiting)) >= self._max_queue:
            message = f"{count} generations are already waiting (max_queue). Try again."
            raise ServiceError("queue_full", message)
        most = _MOST_RUNNING * _native.lane_count()
        self._waiting[generation] = is_first = asyncio.Event()
        try:
            while generation.is_wanted:
                if error := unwanted(generation.caller):
                    raise error
                if generation is not next(iter(self._waiting)):
                    with suppress(TimeoutError):
                        await asyncio.wait_for(is_first.wait(), _WATCH_SECONDS)
                elif len(self._admitted) < most and lease.try_resize(nbytes):
                    lease.reserved = nbytes
                    return self._admitted.add(generation)
                elif self._admitted:
                    await asyncio.sleep(_POLL_SECONDS)
                else:
                    raise self._memory.refusal(nbytes)
            raise _gone()
        finally:
            del self._waiting[generation]
            if self._waiting:
                next(iter(self._waiting.values())).set()

    async def _run(self, model: Model, prompt: Prompt, generation: Generation) -> None:
        lease, prefix = Lease(self._memory), None
        try:
            if not generation.has_ended:
                admit = partial(self._admit, generation, lease)
                prefix = await Run(self._shared, admit, model, prompt, generation, lease).run()
            if not generation.has_ended:
                raise _gone()
        except Exception as error:
            generation.error = error
        finally:
            lease.release()
            if prefix and not generation.error:
                self.prefixes.keep(prefix)
            self._admitted.discard(generation)
            del self._tasks[generation]
            self.new_tokens += len(generation.new_tokens())
            generation.close()


def _gone() -> ServiceError:
    return ServiceError("caller_gone", "the caller left, so the generation was stopped")
