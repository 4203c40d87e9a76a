"""Makes a Model of a program or of an ONNX file, with its options."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from kernelserve.errors import ServiceError
from kernelserve.formats.options import Options
from kernelserve.formats.program import Program
from kernelserve.ir.graph import Graph, Value
from kernelserve.passes.footprint import Footprint
from kernelserve.runtime.binding.binding import Binding
from kernelserve.wire import Tensor, TensorSpec

from .compiler import graph_for_any_size
from .model import Model
from .padding.rows import Padding
from .program import ProgramDefinition
from .signature import UNKNOWN, Signature, concrete, described, inferred
from .state import state_ports

if TYPE_CHECKING:
    from kernelserve.formats.onnx import OnnxModel


def from_request(program: Program, feeds: Binding, find: Callable[[str], Model]) -> Model:
    """For one call, which gives no inputs of its own."""
    return Model(_signature(program), ProgramDefinition(program, feeds), find=find)


def from_program(
    program: Program,
    feeds: Binding,
    find: Callable[[str], Model],
    revision: str,
    options: Options,
    weights: Mapping[str, Tensor] | None = None,
    footprints: Collection[Footprint] = (),
) -> Model:
    """One that the server holds: from a folder if it has `weights`, and else an upload.

    Raises ServiceError if it does not check.
    """
    named = {name: feeds.weight(tensor) for name, tensor in (weights or {}).items()}
    definition, signature = (
        ProgramDefinition(program, feeds, named, options.precision),
        _signature(program),
    )
    undeclared = (name for name in definition.free_names() if name not in signature.inputs)
    signature = replace(
        signature,
        inputs={**signature.inputs, **dict.fromkeys(undeclared, UNKNOWN)},
        # An upload's own inputs may be replaced, which is how a missing constant gets attached.
        replaceable=program.inputs.keys() if weights is None else (),
    )
    model = Model(signature, definition, revision, footprints, find)
    if graph := graph_for_any_size(model):
        outputs = {name: inferred(graph.outputs[name].type) for name in signature.outputs}
        model = replace(model, signature=replace(signature, outputs=outputs))
    return _with_options(model, options, has_shapes=graph is not None)


def from_onnx(imported: OnnxModel, feeds: Binding, revision: str, options: Options) -> Model:
    from .onnx import OnnxDefinition, onnx_signature  # `onnx` is slow to import

    definition = OnnxDefinition(imported, feeds, revision, options.precision)
    model = Model(onnx_signature(imported), definition, revision, [imported.footprint])
    return _with_options(model, options, has_shapes=True)


def _signature(program: Program) -> Signature:
    inputs = {name: described(each.dtype, each.shape) for name, each in program.signature.items()}
    return Signature(
        inputs, dict.fromkeys(program.outputs, UNKNOWN), optional=program.inputs.keys()
    )


def _with_options(model: Model, options: Options, *, has_shapes: bool) -> Model:
    """`has_shapes` says whether its outputs' shapes are known without a call."""
    model = replace(model, state=state_ports(model.signature, options.state))
    if not options.skip_padding:
        return model
    if model.definition.parts:
        message = "skip_padding cannot serve a model whose sizes or branches depend on data"
        raise ServiceError("invalid_model", message)
    outline, writes = partial(_outline, model), model.definition.writes
    padding = Padding(options.skip_padding, model.signature, outline, has_shapes, writes)
    return replace(model, padding=padding)


def _outline(model: Model, inputs: Mapping[str, Any] | None, outputs: Sequence[str]) -> Graph:
    if graph := model.definition.outline(outputs):
        return graph
    given = inputs and {
        name: TensorSpec(each.dtype, concrete(each.shape)) if type(each) is Value else each
        for name, each in inputs.items()
    }
    if graph := graph_for_any_size(model, given):
        return graph
    raise ServiceError("invalid_model", "the outputs' shapes depend on each call's own sizes")
