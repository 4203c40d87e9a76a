"""A model under its name: how it is described, and what is warmed before it takes calls."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from kernelserve.formats.options import Options
from kernelserve.passes.precision import layers
from kernelserve.runtime.binding.key import PlanKey

from .binder import Bound, bind, inputs_of
from .compiler import graph_for_any_size
from .model import Model

ONLY_VERSION = "1"  # of a model whose folder has no versions, as in Triton
PIN = "@"  # NAME@VERSION stands for one version, wherever a model is named


def pinned(name: str, version: str) -> str:
    return f"{name}{PIN}{version}"


class ServedModel:
    """Each entry of `warmup` gives the named dimensions their sizes."""

    def __init__(
        self,
        name: str,
        model: Model,
        options: Options,
        warmup: Sequence[dict[str, int]] = (),
        version: str | None = None,
    ) -> None:
        self.name = name
        self.version = version or ONLY_VERSION
        self.model = model
        self.options = options
        self.warmup = model.padding.with_rows(warmup) if model.padding else warmup
        self.description: dict[str, Any] = {
            "name": name,
            "revision": model.revision,
            **({"version": version} if version else {}),
            **options.model_dump(include=set(Options.model_fields), exclude_defaults=True),
            "inputs": model.signature.inputs,
            "outputs": model.signature.outputs,
        }
        if model.state:
            self.description["state"] = dict(model.state.outputs)
        if model.generates:
            self.description["generates"] = True
        if model.text:
            self.description["text"] = True
            if model.text.pooling:
                self.description["pooling"] = model.text.pooling
        if options.precision != "float32":
            parts = model.definition.parts
            graph = parts.joined() if parts else graph_for_any_size(model)
            self.description["layers"] = graph and layers(graph)

    def bind_sizes(self, dims: Mapping[str, int]) -> Bound:
        """A warm-up's call, which has no data."""
        return bind(
            self.model, self.model.signature.specs(dims, self.model.definition.shape_tensors), None
        )

    def likely_calls(
        self, replaced: Model | None, keys: Sequence[PlanKey]
    ) -> Iterator[tuple[Mapping[str, Any], Sequence[str] | None]]:
        """The inputs and outputs that are worth warming, given the keys that hold the revision
        that this replaces. An ONNX model gets its smallest shapes if nothing else, so that its
        weights are packed."""
        own = [key for key in keys if replaced and key.steps == replaced.definition.digest]
        for key in own:
            assert replaced
            is_usual = key.outputs == tuple(replaced.signature.outputs)
            yield inputs_of(replaced, key), None if is_usual else key.outputs
        if not own and not self.warmup and self.model.definition.is_onnx:
            yield self.model.signature.specs(), None
