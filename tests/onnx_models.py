"""Small ONNX models for tests, and a way to run them through the planner without a server."""

import numpy as np
import onnxruntime

import onnx
from kernelserve import _native
from kernelserve.errors import ServiceError
from kernelserve.formats.onnx import NeedsSizes, read_bytes
from kernelserve.ir import sizes
from kernelserve.lowering.cost import Limits
from kernelserve.lowering.planner import Sizes, build_plan
from kernelserve.lowering.slots import Slot
from kernelserve.passes import optimize, prepared
from kernelserve.wire import Tensor, from_array, to_array

LIMITS = Limits(memory=1 << 30, work=1e12, rank=12)


def parse(text, opset=18, functions="", **weights):
    """A model from a graph in ONNX's text format, with arrays as initializers."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]>'
    model = onnx.parser.parse_model(f"{header} model {text} {functions}")
    for name, array in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return model


def load(model, limits=LIMITS, **external):
    return read_bytes(model.SerializeToString(), limits, external)


def run(model, inputs, outputs=None, limits=LIMITS):
    """The outputs of a loaded model, by name."""
    tensors = {name: from_array(np.asarray(inputs[name])) for name in model.inputs}
    outputs = list(outputs or model.outputs)
    try:
        graph = model.graph(outputs)
    except NeedsSizes:
        shapes = {name: tensor.shape for name, tensor in tensors.items()}
        graph = model.graph(outputs, shapes, {name: tensors[name] for name in model.deciding})
    dims = {
        sizes.name_of(size): actual
        for value, tensor in zip(graph.inputs, tensors.values(), strict=True)
        for size, actual in zip(value.type.shape, tensor.shape, strict=True)
    }
    ready, slots, residents = prepared(optimize(graph, model.evaluator))
    feeds = [Slot(each.dtype, each.shape, feed) for feed, each in enumerate(tensors.values())]
    plan = build_plan(ready, Sizes([*feeds, *slots], dims, {}), limits)
    buffers = [*(each.data for each in tensors.values()), *residents, *plan.numbers]
    try:
        results = plan.executable.run(buffers, None)[0]
    except _native.StepFailed as failure:
        raise ServiceError("invalid_value", failure.args[1]) from None
    return {
        name: to_array(Tensor(slot.dtype, slot.shape, data))
        for (name, slot), data in zip(plan.outputs.items(), results, strict=True)
    }


def reference(model, inputs):
    """What ONNX Runtime gives, without its own rewriting."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    names = [each.name for each in session.get_outputs()]
    return dict(zip(names, session.run(names, inputs), strict=True))
