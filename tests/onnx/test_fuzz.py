"""Damaged files: each is refused or loads, and what loads is refused or runs. Nothing else."""

import math
import random
from collections import Counter

import numpy as np
import pytest

import onnx
from kernelserve.errors import ServiceError
from kernelserve.formats.onnx import read_bytes, supported_operators
from kernelserve.wire import NUMPY_DTYPES
from onnx_models import LIMITS, parse, run

ROUNDS = 400
SMALL = LIMITS._replace(memory=1 << 24, work=1e9)
OPERATORS = [row.name for row in supported_operators()]
INTEGERS = [0, 1, -1, 2, -2, 3, 5, 64, 1 << 20, (1 << 31) - 1, 1 << 32, (1 << 63) - 1, -(1 << 63)]
REALS = [0.0, -1.0, 0.5, 3.0, 1e-30, 1e30, math.inf, math.nan]


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


MODELS = {
    "encoder": parse(
        """(int64[n, t] ids, bool[n, 1, 1, t] mask) => (float[] y, int64[] best) {
            s = Shape(ids)  t = Gather(s, one)  r = Range(zero, t, one)
            words = Gather(table, ids)  places = Gather(table, r)  e = Add(words, places)
            h = LayerNormalization<epsilon=0.001, axis=-1>(e, row, row)
            to = Concat<axis=0>(s, heads)  split = Reshape(h, to)
            q = Transpose<perm=[0, 2, 1, 3]>(split)
            a = Attention<is_causal=1, scale=0.5, softcap=9.0>(q, q, q, mask)
            scores = Einsum<equation="bhid,bhjd->bij">(a, q)  low = Trilu<upper=0>(scores, one)
            p = Softmax<axis=2>(low)  m = MatMul(p, h)  g = local.Act<slope=0.1>(m)
            top, best = TopK<axis=-1>(g, two)  y = ReduceMean<keepdims=0>(top, first)
        }""",
        23,
        """<domain: "local", opset_import: ["": 23]>
        Act <slope> (x) => (y) { a = Gelu(x)  y = LeakyRelu<alpha: float = @slope>(a) }""",
        table=ones(12, 8), row=ones(8), heads=[2, 4], zero=0, one=1, two=[2], first=[0],
    ),
    "vision": parse(
        """(float[n, 2, 6, t] x) => (float[] y) {
            c = Conv<pads=[1, 1, 1, 1], strides=[1, 1], dilations=[1, 1], group=1>(x, w, b)
            d = BatchNormalization<epsilon=0.1>(c, b, b, b, b)  e = Clip(d, low)
            f = MaxPool<kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1>(e)
            g = Resize<mode="cubic", cubic_coeff_a=-0.5>(f, "", scales)
            h = ConvTranspose<strides=[2, 1], output_padding=[1, 0]>(g, w)
            i = Pad<mode="reflect">(h, pads)
            j = AveragePool<kernel_shape=[2, 1], pads=[1, 0, 0, 0]>(i)
            k = Tile(j, repeats)  l = InstanceNormalization(k, b, b)
            m = DepthToSpace<blocksize=2>(l)
            o = GlobalAveragePool(m)  p = Flatten<axis=1>(o)  y = Gemm<transB=1, alpha=2.0>(p, v, b)
        }""",
        w=ones(4, 2, 3, 3), b=ones(4), v=ones(4, 1), low=np.float32(0), repeats=[1, 2, 1, 1],
        scales=np.float32([1, 1, 2, 1.5]), pads=[0, 0, 1, 1, 0, 0, 1, 1],
    ),
    "recurrent": parse(
        """(float[t, n, 3] x, bool flag) => (float[] y) {
            a, h = LSTM<hidden_size=2, direction="bidirectional">(x, w, r, b)
            c, d = Split<axis=1, split=[1, 1]>(a)  e = Squeeze<axes=[1]>(c)
            f, g = GRU<hidden_size=2, linear_before_reset=1>(e, v, v)
            i = Slice(f, start, end, axis, step)  j = CumSum<reverse=1>(i, zero)
            k = ArgMax<axis=3>(j)  l = GatherElements<axis=3>(j, k)
            m = ScatterElements<axis=3>(j, k, l)
            y = If(flag) <then_branch = p () => (float[] u) { u = Expand(m, shape) },
                          else_branch = q () => (float[] z) { z = OneHot<axis=0>(k, depth, pair) }>
        }""",
        11,
        w=ones(2, 8, 3), r=ones(2, 8, 2), b=ones(2, 16), v=ones(1, 6, 2), pair=ones(2), depth=3,
        start=[-1], end=[0], axis=[0], step=[-2], zero=0, shape=[2, 1, 1],
    ),
    "quantised": parse(
        """(float[n, 2, t] x) => (float[] y, int32[] z) {
            a = QuantizeLinear(x, s, u)
            b = QLinearConv<pads=[1, 1]>(a, s, u, w, each, o, s, u, bias)
            c = DequantizeLinear<axis=1>(b, each)  d, scale, zero = DynamicQuantizeLinear(c)
            e = MatMulInteger(m, d, u, zero)  f = Cast<to=1>(e)  y = Mul(f, scale)
            g = QLinearMatMul(m, s, u, b, s, u, s, u)  z = ConvInteger<strides=[2]>(g, w, u)
        }""",
        s=np.float32(0.1), u=np.uint8(3), o=np.int8(0), each=ones(2), bias=ones(2, dtype="int32"),
        w=ones(2, 2, 3, dtype="int8"), m=ones(2, 2, dtype="uint8"),
    ),
}  # fmt: skip


def change_attribute(rng, graph):
    attribute = rng.choice([each for node in graph.node for each in node.attribute])
    attribute.i, attribute.f = rng.choice(INTEGERS), rng.choice(REALS)
    if attribute.ints:
        attribute.ints[rng.randrange(len(attribute.ints))] = rng.choice(INTEGERS)
        del attribute.ints[: rng.choice([0, 0, 0, 1])]
    attribute.s = attribute.s[rng.choice([0, 1]) :]


def change_weight(rng, graph):
    tensor = rng.choice(graph.initializer)
    array = onnx.numpy_helper.to_array(tensor).copy()
    if rng.random() < 0.4:
        array = np.resize(array, [rng.choice([0, 1, 2, 3, 8]) for _ in range(rng.randrange(5))])
    elif array.size:
        number = np.array(rng.choice(REALS if array.dtype.kind == "f" else INTEGERS))
        array.flat[rng.randrange(array.size)] = number.astype(array.dtype)
    tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))


def change_input(rng, graph):
    tensor = rng.choice(graph.input).type.tensor_type
    if rng.random() < 0.3:
        tensor.elem_type = rng.randrange(18)
    elif tensor.shape.dim and rng.random() < 0.8:
        rng.choice(tensor.shape.dim).dim_value = rng.choice([0, 1, 2, 3, -1])
    else:
        tensor.shape.dim.add(dim_param="t")


def rewire(rng, graph):
    names = ["", *(each.name for each in graph.initializer), *(n.output[0] for n in graph.node)]
    node = rng.choice(graph.node)
    node.input[rng.randrange(len(node.input))] = rng.choice(names)


def change_operator(rng, graph):
    node = rng.choice(graph.node)
    node.op_type = rng.choice(OPERATORS)
    del node.attribute[:], node.input[rng.randint(1, 3) :]


def damaged(rng, original):
    if rng.random() < 0.2:
        data = bytearray(original.SerializeToString())
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(len(data))] = rng.randrange(256)
        return bytes(data)
    model = onnx.ModelProto.FromString(original.SerializeToString())
    changes = [change_attribute, change_weight, change_input, rewire, change_operator]
    for change in rng.sample(changes, rng.choice([1, 1, 2])):
        change(rng, model.graph)
    if rng.random() < 0.3:  # so that the damage is not only seen by the checks of later nodes
        model.graph.ClearField("output")
        del model.graph.node[rng.randrange(len(model.graph.node)) + 1 :]
        model.graph.output.add(name=model.graph.node[-1].output[0])
    return model.SerializeToString()


def outcome(rng, data):
    try:
        model = read_bytes(data, SMALL)
    except ServiceError as error:
        assert error.code in ("invalid_model", "unreadable")
        return "refused"
    sizes, inputs = {"n": rng.choice([0, 1, 2, 2]), "t": rng.choice([1, 4, 5, 5])}, {}
    for name, (dtype, shape) in model.inputs.items():
        shape = [sizes.get(size, 2) if isinstance(size, str) else size for size in shape or ()]
        if math.prod(filter(None, shape)) > 10_000:
            return "loaded"
        inputs[name] = np.full(shape, rng.choice([0, 1])).astype(NUMPY_DTYPES[dtype])
    try:
        run(model, inputs, limits=SMALL)
    except ServiceError as error:
        assert error.status < 500
        return "loaded"
    return "ran"


@pytest.mark.parametrize("name", MODELS)
def test_no_damage_does_worse_than_a_refusal(name):
    assert "ran" in {outcome(random.Random(i), MODELS[name].SerializeToString()) for i in range(5)}
    counts = Counter()
    for seed in range(ROUNDS):
        rng = random.Random(f"{name} {seed}")
        try:
            counts[outcome(rng, damaged(rng, MODELS[name]))] += 1
        except Exception as error:
            error.add_note(f"with the seed {seed}")
            raise
    assert min(counts["refused"], counts["ran"]) > ROUNDS // 20
