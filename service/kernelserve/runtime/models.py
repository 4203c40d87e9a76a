"""What is called by name with its inputs alone: an ONNX model, or a program that is held here."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from kernelserve.formats.options import Options
from kernelserve.messages import ModelRun, ModelShapes
from kernelserve.passes.precision import layers

from . import ports
from .binding import Bound
from .held_programs import HeldProgram
from .key import PlanKey
from .padding import Split, Unpadded

if TYPE_CHECKING:
    from .networks import Network

Content: TypeAlias = "Network | HeldProgram | Unpadded"


class Model:
    """Some content under a name. `warmup` lists sizes of the named dimensions."""

    def __init__(
        self,
        name: str,
        content: Content,
        options: Options,
        warmup: Sequence[dict[str, int]] = (),
        version: str | None = None,
    ) -> None:
        self.name = name
        self.content = content
        self.warmup = content.with_rows(warmup) if isinstance(content, Unpadded) else warmup
        self.description: dict[str, Any] = {
            "name": name,
            "revision": content.revision,
            **({"version": version} if version else {}),
            **options.model_dump(include=set(Options.model_fields), exclude_defaults=True),
            "inputs": content.inputs,
            "outputs": content.outputs,
        }
        if options.precision != "float32":
            graph = content.graph()
            self.description["layers"] = graph and layers(graph)

    def likely_requests(self, keys: Sequence[PlanKey]) -> list[ModelRun | ModelShapes]:
        """What is worth warming, given the keys that another revision has served. An ONNX model
        gets its smallest shapes if nothing else, so that its weights are packed."""
        requests = [each for key in keys if (each := self.content.request_for(key, self.name))]
        inner = self.content.inner if isinstance(self.content, Unpadded) else self.content
        if requests or self.warmup or isinstance(inner, HeldProgram):
            return requests
        return [ModelShapes(self.name, dict.fromkeys(ports.dimensions(self.content.inputs), 1))]

    def bind(self, request: ModelRun | ModelShapes) -> Bound:
        if isinstance(request, ModelShapes):
            bound = self.content.bind(ports.specs(self.content.inputs, request.dims), None)
        else:
            bound = self.content.bind(request.inputs, request.outputs)
        return bound._replace(content=self.content)

    def bind_rows(self, call: ModelRun) -> Bound | Split:
        """As `bind`, but with `skip_padding` a padded batch is cut into its rows."""
        bound = self.bind(call)
        return (isinstance(self.content, Unpadded) and self.content.split(call, bound)) or bound
