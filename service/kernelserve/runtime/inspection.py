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
from kernelserve.formats.options import Precision
from kernelserve.formats.tensor_files import TensorFileError, read_tensors
from kernelserve.lowering.cost import Limits
from kernelserve.messages import ModelShapes
from kernelserve.settings import Settings
from kernelserve.state.store import Store
from kernelserve.wire import Tensor

from . import ports
from .cache import PlanCache
from .comparison import compare
from .machine import usable_cpus
from .models import Model
from .random_inputs import random_inputs
from .registry import Registry

_IDLE_BYTES = 160 << 20  # as a server keeps, or a timed run would be mostly page faults


class Inspector:
    """Every failure is a StartupError."""

    def __init__(self, settings: Settings) -> None:
        try:
            _native.configure(settings.threads or usable_cpus(), _IDLE_BYTES)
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

    def describe(
        self, name: str, path: Path, precision: Precision | None = None, inputs: Path | None = None
    ) -> str:
        """With a `precision`, which replaces the model's own, it is also compared with float32."""
        layout.check_name(name, path)
        try:
            model, _ = self._registry.read(name, path, self._limits, precision)
            for dims in model.warmup:
                cache = PlanCache(1, 0, self._limits)
                cache.build(model.bind(ModelShapes(name, dims)), self._limits)
            changes = self._changes(model, path, inputs) if precision else []
        except ServiceError as error:
            raise StartupError(error.message) from None
        return "\n".join(map(_shown, [*_lines(model), *changes]))

    def _changes(self, model: Model, path: Path, inputs: Path | None) -> list[str]:
        exact, _ = self._registry.read(model.name, path, self._limits, "float32")
        try:
            choices = [_read_inputs(inputs)] if inputs else random_inputs(exact)
            lines = compare(exact, model, choices, self._limits)
        except ServiceError as error:
            if inputs:
                raise
            message = f"inputs could not be made up, so give some with --inputs: {error.message}"
            raise StartupError(message) from None
        heading = f"against float32, on {'the given' if inputs else 'random'} inputs:"
        return [heading, *(f"  {line}" for line in lines)]


def _read_inputs(path: Path) -> dict[str, Tensor]:
    try:
        return read_tensors(path)[0]
    except OSError as error:
        raise StartupError(unreadable(error, path)) from None
    except TensorFileError as error:
        raise StartupError(f"{path}: {error}") from None


def _lines(model: Model) -> list[str]:
    content = model.content
    weights = ByteSize(content.weight_bytes).human_readable()
    lines = [f"{model.name}: revision {content.revision}, about {weights} in memory"]
    for side, named in ("inputs", content.inputs), ("outputs", content.outputs):
        lines += [f"{side}:", *(f"  {n}: {ports.text(**p)}" for n, p in named.items())]
    if (graph := content.graph()) is None:
        return [*lines, "operators: they depend on each call's sizes or values"]
    counts = Counter(node.operator.name for node in graph.nodes)
    lines.append(f"operators after fusion: {len(graph.nodes)}")
    lines += (f"  {op}: {count}" for op, count in counts.most_common())
    for precision, names in (model.description.get("layers") or {}).items():
        lines.append(f"layers in {precision}: {len(names)}")
        if precision != model.description["precision"]:
            lines += (f"  {name}" for name in names)
    return lines


def _shown(text: str) -> str:
    """A name from a file must not steer the terminal."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
