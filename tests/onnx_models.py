"""Small ONNX models for tests, and a way to run them without a server."""

import asyncio
import functools

import numpy as np
import onnxruntime

import onnx
from kernelserve.commands.check.parts import lone_runner
from kernelserve.formats.onnx import read_bytes
from kernelserve.formats.options import Options
from kernelserve.lowering.cost import Limits
from kernelserve.messages import Caller
from kernelserve.models.binder import bind
from kernelserve.models.compiler import Compiler
from kernelserve.models.importing import from_onnx
from kernelserve.runtime.binding.binding import Binding
from kernelserve.runtime.plans import invocation
from kernelserve.settings import Settings
from kernelserve.state.store import Store
from kernelserve.wire import from_array, to_array

LIMITS = Limits(memory=1 << 30, work=1e12, rank=12)
SETTINGS = Settings(max_rank=LIMITS.rank)


def parse(text, opset=18, functions="", **weights):
    """A model from a graph in ONNX's text format, with arrays as initializers."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1, "com.microsoft": 1]>'
    model = onnx.parser.parse_model(f"{header} model {text} {functions}")
    for name, array in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return model


def load(model, limits=LIMITS, **external):
    return read_bytes(model.SerializeToString(), limits, external)


@functools.lru_cache(1)
def imported(model):
    return from_onnx(model, Binding(Store(0, holds_variables=False), SETTINGS), "test", Options())


def run(model, inputs, outputs=None, limits=LIMITS):
    """The outputs of a loaded model, by name, by the same way as in a server."""
    tensors = {name: from_array(np.asarray(inputs[name])) for name in model.inputs}
    bound = bind(imported(model), tensors, outputs)
    if model.is_cut:
        result = asyncio.run(lone_runner(limits).run(bound, Caller()))
    else:
        call = invocation.admit(Compiler().compile(bound, limits), bound.binding, "miss", limits)
        result = invocation.run(call, None)
    return {name: to_array(each) for name, each in result.outputs.items()}


def reference(model, inputs):
    """What ONNX Runtime gives, without its own rewriting."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    names = [each.name for each in session.get_outputs()]
    return dict(zip(names, session.run(names, inputs), strict=True))
