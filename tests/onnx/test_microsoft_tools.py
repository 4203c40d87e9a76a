"""Files as ONNX Runtime's own tools write them, through a real server."""

from collections import Counter
from functools import partial
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

import onnx
from microsoft_nodes import normal
from onnx_models import parse, reference

WIDTH = 32
INPUTS = {"ids": np.random.default_rng(0).integers(0, 20, (3, 7))}
NETWORK = parse(
    """(int64[n, t] ids) => (float[n, 5] y) {
        [embed] e = Gather(table, ids)  [project] p = MatMul(e, w)  [residual] r = Add(p, e)
        [swap] k = Transpose<perm=[0, 2, 1]>(r)  [compare] s = MatMul(r, k)
        [scale] u = Mul(s, small)  [weigh] a = Softmax(u)  [mix] m = MatMul(a, r)
        [steps] z = Transpose<perm=[1, 0, 2]>(m)  [recur] l = LSTM<hidden_size=32>(z, wx, wx)
        [drop] o = Squeeze(l, second)  [channels] c = Transpose<perm=[1, 2, 0]>(o)
        [filter] f = Conv<pads=[1, 1]>(c, kernel)  [bend] g = LeakyRelu<alpha=0.2>(f)
        [pool] h = GlobalAveragePool(g)  [flatten] i = Flatten(h)
        [head] j = Gemm(i, head, bias)  [squash] y = Sigmoid(j)
    }""",
    21,
    table=normal(20, WIDTH),
    w=normal(WIDTH, WIDTH) / 6,
    wx=normal(1, 4 * WIDTH, WIDTH) / 6,
    kernel=normal(WIDTH, WIDTH, 3) / 6,
    head=normal(WIDTH, 5),
    bias=normal(5),
    small=np.float32(0.05),
    second=[1],
)


def optimised(source, path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(source, options)


# Weights of 7 bits, since ONNX Runtime's sums saturate on a CPU without VNNI.
def dynamic(source, path):
    quantization.quantize_dynamic(source, path, ["MatMul", "LSTM"], reduce_range=True)
    optimised(path.rename(source), path)


def static(source, path):
    data = SimpleNamespace(get_next=partial(next, iter([INPUTS]), None))
    how = {"activation_type": quantization.QuantType.QUInt8, "reduce_range": True}
    quantization.quantize_static(source, path, data, quantization.QuantFormat.QOperator, **how)


def four_bits(source, path, **how):
    quantiser = MatMulNBitsQuantizer(str(source), block_size=16, **how)
    quantiser.process()
    quantiser.model.save_model_to_file(str(path))


@pytest.mark.parametrize(
    ("tool", "written", "tolerance", "kernels"),
    [
        (optimised, "FusedMatMul FusedConv FusedGemm", 1e-5, {"attention": 1}),
        (dynamic, "DynamicQuantizeMatMul DynamicQuantizeLSTM", 0.02, {"dynamic_quantize": 2}),
        (static, "QLinearAdd QLinearMul QLinearSoftmax QLinearLeakyRelu QGemm", 0.02, {"conv": 1}),
        (
            partial(four_bits, op_types_to_quantize=("MatMul", "Gather")),
            "MatMulNBits GatherBlockQuantized",
            1e-5,
            {"weight_columns": 1, "block_matmul": 1},
        ),
        (
            partial(four_bits, quant_format=quantization.QuantFormat.QDQ, is_symmetric=True),
            "DequantizeLinear",
            1e-5,
            {"block_matmul": 1},
        ),
    ],
    ids=["optimised", "dynamic", "static", "four bits", "four bits as QDQ"],
)
def test_a_tools_file_gives_what_it_does_in_onnx_runtime(
    server, ks, tmp_path, tool, written, tolerance, kernels
):
    onnx.save(NETWORK, tmp_path / "plain.onnx")
    tool(tmp_path / "plain.onnx", path := tmp_path / "model.onnx")
    model = onnx.load(path)
    assert set(written.split()) <= {node.op_type for node in model.graph.node}

    body = {"inputs": INPUTS, "profile": True}
    reply = server.request("POST", f"/v1/models/{ks.load(path).name}", body).body
    np.testing.assert_allclose(reply["outputs"]["y"], reference(model, INPUTS)["y"], 0, tolerance)
    counts = Counter(kernel["op"] for kernel in reply["kernels"])
    assert {op: counts[op] for op in kernels} == kernels
