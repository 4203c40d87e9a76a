"""Writes a case as an ONNX model whose weights are initializers, so that a peer can pack them."""

import numpy as np

import onnx
from benchmarks.cases import Arrays
from benchmarks.peers import Job
from onnx import TensorProto, helper, numpy_helper

OPSET = 17  # the first with LayerNormalization
IR_VERSION = 8
BINARY = {"add": "Add", "subtract": "Sub", "multiply": "Mul", "matmul": "MatMul"}

Graph = tuple[list[onnx.NodeProto], Arrays]


def export(job: Job) -> None:
    nodes, weights = _graph(job)
    graph = helper.make_graph(
        nodes,
        job.case.slug,
        [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)
            for name, shape in job.case.inputs.items()
        ],
        [helper.make_tensor_value_info("out", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    opsets = [helper.make_opsetid("", OPSET)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)
    onnx.save(onnx.shape_inference.infer_shapes(model), job.model)


def _graph(job: Job) -> Graph:
    weights = {name: job.arrays[name] for name in job.case.weights}
    match job.case.op:
        case "lstm":
            return _lstm(weights)
        case "layer_norm":
            node = helper.make_node("LayerNormalization", ["x", "scale", "bias"], ["out"])
            return [node], weights
        case "axpy":
            nodes = [
                helper.make_node("Mul", ["x", "alpha"], ["scaled"]),
                helper.make_node("Add", ["scaled", "y"], ["out"]),
            ]
            return nodes, {"alpha": np.array(job.case.attrs["alpha"], np.float32)}
        case op:
            return [helper.make_node(BINARY[op], ["x", "y"], ["out"])], weights


def _lstm(ours: Arrays) -> Graph:
    bias = _reorder(ours["bias"], "ifco", "iofc")
    weights = {
        "W": _reorder(ours["weight_x"].T, "ifco", "iofc")[None],
        "R": _reorder(ours["weight_h"].T, "ifco", "iofc")[None],
        "B": np.concatenate([bias, np.zeros_like(bias)])[None],
        "directions": np.array([1]),
    }
    inputs = ["x", "W", "R", "B"]
    if "peepholes" in ours:
        weights["P"] = _reorder(ours["peepholes"], "ifo", "iof")[None]
        inputs += ["", "", "", "P"]
    nodes = [
        helper.make_node("LSTM", inputs, ["Y"], hidden_size=len(ours["weight_h"])),
        helper.make_node("Squeeze", ["Y", "directions"], ["out"]),
    ]
    return nodes, weights


def _reorder(array: np.ndarray, order: str, new_order: str) -> np.ndarray:
    blocks = dict(zip(order, np.split(array, len(order)), strict=True))
    return np.concatenate([blocks[gate] for gate in new_order])
