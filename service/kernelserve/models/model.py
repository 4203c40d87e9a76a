"""The one form of all that is called with named inputs, whichever importer it came from."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from kernelserve.formats.generation import GenerationConfig
from kernelserve.formats.text import TextConfig
from kernelserve.passes.footprint import Footprint

from .definition import Definition
from .graphs import Graphs
from .padding.rows import Padding
from .signature import Signature
from .state import StatePorts
from .stepping import LOGITS, Stepper

_MOST_STEPPERS = 8  # each is for one set of outputs


@dataclass(eq=False)
class Model:
    """An ONNX file, a saved or uploaded program, or the program that is in a request."""

    signature: Signature
    definition: Definition
    revision: str | None = None  # a hash of its content and options, if the server holds it
    footprints: Collection[Footprint] = ()  # of its weights, and of its inner models'
    find: Callable[[str], Model] | None = None  # the models that its steps name
    padding: Padding | None = None  # with the option `skip_padding`
    state: StatePorts | None = None
    steppers: Graphs[Stepper | None] = field(default_factory=lambda: Graphs(_MOST_STEPPERS))
    # For `generate`. If there is a decoder, this model is its encoder.
    generation: GenerationConfig = field(default_factory=GenerationConfig)
    decoder: Model | None = None
    text: TextConfig | None = None  # if its folder has a tokenizer
    text_problem: str | None = None  # why that could not be read
    source: Model | None = None  # the file's own model, which equal files share while it lives

    @property
    def weight_bytes(self) -> int:
        return sum(each.nbytes for each in self.footprints)

    @property
    def any_text_problem(self) -> str | None:
        text = self.text
        return (text.pooling_problem or text.chat_problem) if text else self.text_problem

    @property
    def generates(self) -> bool:
        """Whether it, or its decoder, gives logits for ids and a key-value cache."""
        own = self.decoder or self
        has_ports = "input_ids" in own.signature.inputs and LOGITS in own.signature.outputs
        return has_ports and own.state is not None and own.state.is_kv_cache
