"""Loads a model and builds its declared plans, with no server around it."""

from __future__ import annotations

import asyncio
import sys
from collections import Counter
from pathlib import Path

from pydantic import ByteSize

from kernelserve import _native
from kernelserve.commands import printable
from kernelserve.errors import ServiceError, StartupError
from kernelserve.formats import hub, layout
from kernelserve.formats.layout import Source, unreadable
from kernelserve.formats.options import Precision
from kernelserve.formats.tensor_files import TensorFileError, read_tensors
from kernelserve.lowering.cost import Limits
from kernelserve.models.compiler import Compiler, graph_for_any_size
from kernelserve.models.registry import Registry
from kernelserve.models.served import ServedModel
from kernelserve.models.signature import text
from kernelserve.runtime.machine import usable_cpus
from kernelserve.settings import Settings
from kernelserve.state.store import Store
from kernelserve.wire import Tensor

from .comparison import compare
from .parts import lone_runner
from .random_inputs import random_inputs

_IDLE_BYTES = 160 << 20  # as a server's pool keeps, or page faults would dominate the timing


class Inspector:
    """Finds and describes models. Every failure is a StartupError."""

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

    def find(self, root: Path) -> dict[str, Source]:
        if root.name == layout.PROGRAM_FILE:
            root = root.parent
        if not (found := hub.root_of(root).models()):
            raise StartupError(f"there is no model in {root}")
        return found

    def versions(self, name: str, found: Source) -> list[Source]:
        """Those that a server would load: all of a version_policy's, or else the highest."""
        layout.check_name(name, found.path)
        allowed = layout.allowed_versions(found)
        return allowed if allowed[0].in_policy else allowed[:1]

    def describe(
        self,
        name: str,
        source: Source,
        precision: Precision | None = None,
        inputs: Path | None = None,
    ) -> str:
        """The model as text. A `precision` replaces its own, and adds a comparison with float32."""
        try:
            served, _ = self._registry.read(name, source, self._limits, precision)
            for dims in served.warmup:
                if served.model.definition.parts:
                    asyncio.run(lone_runner(self._limits).warm(served.bind_sizes(dims), None))
                else:
                    Compiler().compile(served.bind_sizes(dims), self._limits)
            changes = self._changes(served, source, inputs) if precision else []
        except ServiceError as error:
            raise StartupError(error.message) from None
        return "\n".join(map(printable, [*_lines(served), *changes]))

    def _changes(self, served: ServedModel, source: Source, inputs: Path | None) -> list[str]:
        exact, _ = self._registry.read(served.name, source, self._limits, "float32")
        try:
            choices = [_read_inputs(inputs)] if inputs else random_inputs(exact)
            lines = compare(exact, served, choices, self._limits)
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


def _lines(served: ServedModel) -> list[str]:
    model = served.model
    weights = ByteSize(model.weight_bytes).human_readable()
    version = f"version {number}, " if (number := served.description.get("version")) else ""
    lines = [f"{served.name}: {version}revision {model.revision}, about {weights} in memory"]
    for side, named in ("inputs", model.signature.inputs), ("outputs", model.signature.outputs):
        lines += [f"{side}:", *(f"  {n}: {text(**p)}" for n, p in named.items())]
    if parts := model.definition.parts:
        lines.append("it runs in parts, since a size or a branch depends on data")
    if config := model.text:
        longest = f"up to {config.longest} tokens" if config.longest else "of any length"
        pooling = f", {config.pooling} pooling" if config.pooling else ""
        lines.append(f"text: {longest}{pooling}{', a chat template' if config.chat else ''}")
        problems = {"embeddings": config.pooling_problem, "chat": config.chat_problem}
        lines += (f"no {route}: {why}" for route, why in problems.items() if why)
    elif model.text_problem:
        lines.append(f"no text: {model.text_problem}")
    if (graph := parts.joined() if parts else graph_for_any_size(model)) is None:
        return [*lines, "operators: they depend on each call's sizes or values"]
    counts = Counter(node.operator.name for node in graph.nodes)
    lines.append(f"operators after fusion: {len(graph.nodes)}")
    lines += (f"  {op}: {count}" for op, count in counts.most_common())
    for precision, names in (served.description.get("layers") or {}).items():
        lines.append(f"layers in {precision}: {len(names)}")
        if precision != served.description["precision"]:
            lines += (f"  {name}" for name in names)
    return lines
