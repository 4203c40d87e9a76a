"""Loads a model and builds its declared plans, with no server around it."""

from __future__ import annotations

import sys
from collections import Counter
from pathlib import Path

from pydantic import ByteSize

from kernelserve import _native
from kernelserve.errors import ServiceError, StartupError
from kernelserve.formats import layout
from kernelserve.formats.folder import unreadable
from kernelserve.lowering.cost import Limits
from kernelserve.messages import ModelShapes
from kernelserve.settings import Settings
from kernelserve.state.store import Store

from . import ports
from .cache import PlanCache
from .machine import usable_cpus
from .models import Model
from .registry import Registry


class Inspector:
    """Every failure is a StartupError."""

    def __init__(self, settings: Settings) -> None:
        try:
            _native.configure(settings.threads or usable_cpus(), 0)
        except ValueError as error:
            raise StartupError(str(error)) from None
        store = Store(sys.maxsize, holds_variables=False)
        self._registry = Registry(settings, store, lambda *_: None)
        self._limits = Limits(
            settings.max_request_bytes, settings.max_request_work, settings.max_rank
        )

    def find(self, root: Path) -> dict[str, Path]:
        if root.name == layout.PROGRAM_FILE:
            root = root.parent
        try:
            paths = layout.find_models(root, one=layout.is_one_model(root))
        except OSError as error:
            raise StartupError(unreadable(error, root)) from None
        if not paths:
            raise StartupError(f"there is no model in {root}")
        return paths

    def describe(self, name: str, path: Path) -> str:
        layout.check_name(name, path)
        try:
            model, _ = self._registry.read(name, path, self._limits)
            for dims in model.warmup:
                cache = PlanCache(1, 0, self._limits)
                cache.build(model.bind(ModelShapes(name, dims)), self._limits)
        except ServiceError as error:
            raise StartupError(error.message) from None
        return _text(model)


def _text(model: Model) -> str:
    content = model.content
    weights = ByteSize(content.weight_bytes).human_readable()
    lines = [f"{_shown(model.name)}: revision {content.revision}, about {weights} in memory"]
    for side, named in ("inputs", content.inputs), ("outputs", content.outputs):
        lines += [f"{side}:", *(f"  {_shown(f'{n}: {ports.text(**p)}')}" for n, p in named.items())]
    if (graph := content.graph()) is None:
        return "\n".join([*lines, "operators: they depend on each call's sizes or values"])
    counts = Counter(node.operator.name for node in graph.nodes)
    lines.append(f"operators after fusion: {len(graph.nodes)}")
    return "\n".join([*lines, *(f"  {op}: {count}" for op, count in counts.most_common())])


def _shown(text: str) -> str:
    """A name from a file must not steer the terminal."""
    return text if text.isprintable() else repr(text)
