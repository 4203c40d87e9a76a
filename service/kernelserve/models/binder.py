"""Binds a call to an operator or a model: its values become feeds, and the rest a plan's key.

This runs on every call, so it builds no graph. It leaves a function that can.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

from kernelserve.errors import ServiceError, within
from kernelserve.formats.program import RUN_MODEL
from kernelserve.formats.steps import Fed, Inline, Name, Reader, step_name
from kernelserve.ir.graph import Value
from kernelserve.ir.sizes import Size
from kernelserve.messages import Call
from kernelserve.runtime.binding import literals
from kernelserve.runtime.binding.binding import Binding
from kernelserve.runtime.binding.composition import LONGEST_CONTENTS, Composition
from kernelserve.runtime.binding.key import PlanKey
from kernelserve.wire import ITEM_SIZES, Ref, Sparse, Tensor, TensorSpec, brief

from .definition import Site
from .model import Model


class Bound(NamedTuple):
    """A call that is ready to look for its plan. A lone operator has only the first two."""

    binding: Binding
    key: PlanKey
    model: Model | None = None  # which so stays until the call ends
    dims: Mapping[str, int] | None = {}  # None if the shapes do not fit the named dimensions
    whole: Composition | None = None
    inline: Inline | None = None  # which adds the model's nodes to a graph
    is_fleeting: bool = False  # its shapes will not come again, so its plan is not kept

    @property
    def has_onnx(self) -> bool:
        return self.whole is not None and self.whole.has_onnx


def bind_call(call: Call, binding: Binding) -> Bound:
    return Bound(binding, PlanKey(binding.call(call), tuple(binding.feeds)))


def bind(model: Model, inputs: Mapping[str, Any], outputs: Sequence[str] | None) -> Bound:
    """With `outputs` of None, the call is for all the usual ones."""
    definition = model.definition
    whole = Composition(binding := definition.feeds.copy())
    model.signature.check_names(inputs)
    fed, dims, inline = _enter(model, whole, inputs, {}, 0)
    binding.check_found()
    has_constants = definition.model_steps or definition.reads_constants(fed, binding)
    key = PlanKey(
        definition.digest,
        tuple(binding.feeds[len(definition.feeds.feeds) :]),
        tuple(fed.items()),
        model.signature.known_outputs(outputs),
        tuple(binding.constants) if has_constants else (),
        (cast(str, model.revision), *whole.revisions) if model.footprints else (*whole.revisions,),
        tuple(whole.contents.items()),
    )
    return Bound(binding, key, model, cast("dict[str, int] | None", dims), whole, inline)


def inputs_of(model: Model, key: PlanKey) -> dict[str, Tensor | TensorSpec]:
    """Inputs that have this key, which is one of the model's. Only shape tensors have data."""
    first, contents, inputs = len(model.definition.feeds.feeds), dict(key.contents), {}
    for name, feed in key.inputs:
        if isinstance(name, str) and name in model.signature.inputs and isinstance(feed, int):
            dtype, shape = key.feeds[feed - first]
            inputs[name] = _recalled(dtype, shape, contents.get(feed))
    return inputs


def _recalled(dtype: str, shape: tuple[int, ...], contents: bytes | None) -> Tensor | TensorSpec:
    if contents is None or math.prod(shape) * ITEM_SIZES[dtype] > LONGEST_CONTENTS:
        return TensorSpec(dtype, shape)
    return Tensor(dtype, shape, memoryview(contents))


def _enter(
    model: Model,
    whole: Composition,
    values: Mapping[Name, Any] | Mapping[str, Any],
    given: Mapping[str, Fed | None],
    offset: int,
) -> tuple[dict[Name, Fed], dict[str, Size] | None, Inline]:
    """Binds one use of a model, whose own feeds start at `offset`. A call gives `values`. A step
    has its inputs `given` as feeds, or as None if they are computed.

    Returns the feeds that it adds by their names, its dimensions, and a way to add its nodes.
    """
    definition, binding = model.definition, whole.binding
    whole.steps += definition.step_count
    whole.has_onnx |= definition.is_onnx
    inner = _inner_models(model) if definition.model_steps else {}
    defaults = {name: value for name, value in definition.defaults.items() if name not in given}
    fed: dict[Name, Fed] = {name: offset + feed for name, feed in definition.weights.items()}
    fed |= _feed_all(model, inner, whole, {**defaults, **values})
    definition.check_call(whole, fed)

    inputs: dict[Any, Fed | None] = {**fed, **given}
    if definition.shape_tensors or not given:
        binding.check_found()
    # A graph may be for any size, so what can be checked is, on each call.
    known = (n for n in model.signature.inputs if inputs.get(n) is not None and binding.is_found)
    dims = model.signature.match({name: binding.form(cast(Fed, inputs[name])) for name in known})
    tensors = {
        name: _shape_tensor(model, whole, name, inputs[name]) for name in definition.shape_tensors
    }

    models = {}
    for index, each in inner.items():
        passed = {role: inputs.get(name) for role, (name,) in definition.model_steps[index].inputs}
        with within(step_name(index, RUN_MODEL)):
            models[index] = _enter_as_step(each, whole, passed)
    return fed, dims, partial(_inline, model, offset, fed, models, tensors)


def _inner_models(model: Model) -> dict[int, Model]:
    """Found on each call, since a name may have passed to another revision."""
    assert model.find
    found = {}
    for index, step in model.definition.model_steps.items():
        with within(step_name(index, RUN_MODEL)):
            found[index] = model.find(str(dict(step.attrs)["model"]))
    return found


def _enter_as_step(model: Model, whole: Composition, given: Mapping[str, Fed | None]) -> Inline:
    with whole.inside(cast(str, model.revision)):
        model.signature.check_names(given)
        offset = whole.binding.extend(model.definition.feeds)
        whole.literals.update(offset + feed for feed in model.definition.literals)
        *_, inline = _enter(model, whole, {}, given, offset)
        return model.padding.as_step(inline, whole, given) if model.padding else inline


def _feed_all(
    model: Model, inner: Mapping[int, Model], whole: Composition, values: Mapping[Any, Any]
) -> dict[Name, Fed]:
    """Named values go in sorted order, so that the sender's order makes no new plan."""
    passed_as = {  # the dtypes that the inner models declare
        name: dtype
        for index, each in inner.items()
        for role, (name,) in model.definition.model_steps[index].inputs
        if (dtype := each.signature.dtype_of(role))
    }
    binding, definition, fed = whole.binding, model.definition, dict[Name, Fed]()
    exact = None  # found only if an input is a bare number
    named = sorted([name for name in values if type(name) is str])
    for name in (*named, *(name for name in values if type(name) is not str)):
        try:
            if type(value := values[name]) is Ref:
                fed[name] = whole.resident(value)
            elif type(value) in (Tensor, TensorSpec):
                fed[name] = binding.value(value)
            elif type(value) is Sparse and definition.is_onnx:
                raise ServiceError("invalid_tensor", "must be a dense tensor, but is sparse rows")
            elif type(value) is not Sparse and (
                dtype := model.signature.dtype_of(name) or passed_as.get(name)
            ):
                fed[name] = binding.value(literals.read_as(value, dtype))
            else:
                exact = (
                    definition.exact_operands(binding, values.values()) if exact is None else exact
                )
                fed[name] = binding.value(
                    value, definition.whole_dtype(name), may_be_exact=name in exact
                )
        except ServiceError as error:
            place = f"input {brief(name)}" if isinstance(name, str) else name.place
            raise error.within(place) from None
    return fed


def _shape_tensor(model: Model, whole: Composition, name: str, feed: Fed | None) -> Tensor:
    why, binding = f"the value of the input {brief(name)} decides a shape", whole.binding
    if not isinstance(feed, int) or feed in binding.variables:
        message = f"{why}, so it cannot be a variable or the result of a step"
        raise ServiceError("invalid_request", message)
    if (buffer := binding.buffers[feed]) is None:
        raise ServiceError("missing_input", f"{why}, so its size alone is not enough")
    tensor = Tensor(*binding.feeds[feed], memoryview(bytes(buffer)))
    whole.depends_on(feed, tensor.data)
    return literals.widened(tensor, model.signature.inputs[name]["dtype"])


def _inline(
    model: Model,
    offset: int,
    fed: Mapping[Name, Fed],
    models: Mapping[int, Inline],
    shape_tensors: Mapping[str, Tensor],
    caller: Reader,
    inputs: Mapping[str, Value],
    outputs: Sequence[str],
    place: str,
) -> Mapping[str, Value]:
    signature, dims = model.signature, dict[str, Size]()
    reader = Reader(caller.graph, caller.feeds, dims, fed, offset)
    reader.named.update(inputs.items())
    with within(place):
        signature.known_outputs(outputs)
        types = {name: reader.value(name).type for name in signature.declared}
        found = signature.match({name: (each.dtype, each.shape) for name, each in types.items()})
    dims.update(found or {})
    return model.definition.add_nodes(Site(reader, found, outputs, place, models, shape_tensors))
