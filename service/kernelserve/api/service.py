"""The state that all requests share: the engine, the lifecycle's phase and the counters."""

from __future__ import annotations

import enum
from typing import Any

from kernelserve.errors import ServiceError
from kernelserve.in_flight import InFlight
from kernelserve.models.served import ServedModel
from kernelserve.runtime.engine import Engine

from .metrics.prometheus import Metrics
from .metrics.usage import Usage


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
        self.usage = Usage(engine.registry)

    @property
    def models(self) -> dict[str, dict[str, Any]]:
        return {name: self.describe(each) for name, each in self.engine.registry.served.items()}

    def describe(self, model: ServedModel) -> dict[str, Any]:
        if "version" not in model.description:
            return model.description
        return model.description | {"versions": self.engine.registry.version_numbers(model.name)}

    def require_ready(self) -> None:
        if self.phase is Phase.STARTING:
            raise ServiceError("starting", "the server is still warming up")
        if self.phase is not Phase.READY:
            raise ServiceError("draining", "the server is shutting down")
