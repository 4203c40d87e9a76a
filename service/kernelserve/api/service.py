"""What all requests share."""

from __future__ import annotations

import enum
from typing import Any

from kernelserve.errors import ServiceError
from kernelserve.runtime.engine import Engine

from .in_flight import InFlight
from .metrics import Metrics
from .usage import Usage


class Phase(enum.Enum):
    STARTING = enum.auto()
    READY = enum.auto()
    LEAVING = enum.auto()  # no longer ready, but takes work until the proxies have noticed
    DRAINING = enum.auto()


class Service:
    def __init__(self, engine: Engine) -> None:
        self.settings = engine.settings
        self.engine = engine
        self.phase = Phase.STARTING
        self.active = 0  # requests that have been let in and not yet answered
        self.in_flight = InFlight(self.settings.max_in_flight_bytes)
        self.metrics = Metrics(engine, self.in_flight, lambda: self.active)
        self.usage = Usage()

    @property
    def models(self) -> dict[str, dict[str, Any]]:
        return self.engine.models()

    def require_ready(self) -> None:
        if self.phase is Phase.STARTING:
            raise ServiceError("starting", "the server is still warming up")
        if self.phase is not Phase.READY:
            raise ServiceError("draining", "the server is shutting down")

    def require_open(self) -> None:
        """Refuse new work, unless the server still takes it."""
        if self.phase is not Phase.LEAVING:
            self.require_ready()
