"""Shares one budget of memory among the limits that have not been set."""

from __future__ import annotations

import logging

from pydantic import ByteSize

from kernelserve.settings import DERIVED, MIB, Settings

from .machine import usable_memory

_log = logging.getLogger(__name__)

_PROCESS_BYTES = 192 * MIB  # the interpreter, the libraries and the idempotency keys
_ENTRY_BYTES = 64  # of the Python object that one entry of a list becomes
# What the others leave of a large budget goes to these.
_GROWING = ("max_store_bytes", "pack_bytes")


class Budget:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.total: int = settings.max_memory or usable_memory()
        self.idle_bytes = min(160 * MIB, self.total // 32)  # of freed blocks, kept for reuse
        self.replay_bytes = min(64 * MIB, self.total // 64)  # of outputs, kept for retries
        # For models and resident tensors together.
        self.resident_bytes = max(self.total - _PROCESS_BYTES, self.total // 4)

    def resettle(self, settled: Settings, weights: int, variables: int) -> Settings:
        """For when the models have changed. Callers were told the other limits, so only the store
        and the packs give way."""
        kept = {name: getattr(settled, name) for name in DERIVED.difference(_GROWING)}
        return Budget(self._settings.model_copy(update=kept)).settle(weights, variables)

    def settle(self, weights: int, restored: int) -> Settings:
        """The settings with every limit decided, given the bytes that have been loaded."""
        settings = self._settings
        limits = {name: getattr(settings, name) for name in settings.model_fields_set}
        limits.setdefault("max_list_entries", min(settings.max_list_entries, self.total // 1024))
        fixed = _PROCESS_BYTES + self.idle_bytes + self.replay_bytes + weights
        room = self.total - fixed - limits["max_list_entries"] * _ENTRY_BYTES

        shares = self._shares(room, limits)
        if restored > shares.get("max_store_bytes", restored) * 3 // 4:
            # The variables are here already, and their callers need room for constants too.
            limits["max_store_bytes"] = restored + shares["max_store_bytes"] // 4
            shares = self._shares(room, limits)
        if "max_in_flight_bytes" in shares:
            body = min(settings.max_body_bytes, shares["max_in_flight_bytes"])
            limits.setdefault("max_body_bytes", body)
        limits |= shares | {"max_memory": self.total}

        if (excess := self._cost(limits) - room) > 0:
            _log.warning(
                "the models, the variables and the limits may together take %s more than "
                "max_memory, which is %s",
                *(ByteSize(each).human_readable() for each in (excess, self.total)),
            )
        return settings.model_copy(update=limits)

    def _copies(self) -> dict[str, int]:
        """How many times each limit can be reached at once."""
        checkpoints = self._settings.data_dir is not None and self._settings.variables
        return {
            "max_store_bytes": 2 if checkpoints else 1,
            "max_request_bytes": 2,  # the request that runs, and the one oversized reply
            "max_in_flight_bytes": 1,
            "max_state_bytes": 1,
            "pack_bytes": 1,
            "cache_bytes": 1,
        }

    def _cost(self, limits: dict[str, int]) -> int:
        return sum(copies * limits.get(name, 0) for name, copies in self._copies().items())

    def _shares(self, room: int, given: dict[str, int]) -> dict[str, int]:
        """The other limits, in the proportions of their usual values."""
        usual = {name: getattr(self._settings, name) for name in self._copies().keys() - given}
        # Generous limits that were set by hand must not shrink the others to nothing.
        room = max(room - self._cost(given), min(room, self.total // 4), self.total // 16)
        if room > self._cost(usual):
            growing = {name: usual[name] for name in _GROWING if name in usual}
            room -= self._cost(usual) - self._cost(growing)
            return usual | self._scaled(growing, room)
        return self._scaled(usual, room)

    def _scaled(self, limits: dict[str, int], room: int) -> dict[str, int]:
        return {name: size * room // self._cost(limits) for name, size in limits.items()}
