"""Damaged files: each is refused or loads, and what loads is refused or runs. Nothing else."""

import math
import random
from collections import Counter

import numpy as np
import pytest
from ml_dtypes import int4, uint4

import onnx
from kernelserve.errors import ServiceError
from kernelserve.formats.onnx import read_bytes
from kernelserve.formats.onnx.converters import CONVERTERS
from kernelserve.wire import NUMPY_DTYPES
from onnx_models import LIMITS, parse, run

ROUNDS = 400
SMALL = LIMITS._replace(memory=1 << 24, work=1e9)
OPERATORS = sorted(["If", *CONVERTERS])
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
    "audio": parse(
        """(float[n, t] x) => (float[] y, int32[] z) {
            noise = RandomNormalLike<scale=0.1, seed=1.0>(x)  a = Add(x, noise)
            b = Pad(a, pads)  window = HannWindow<periodic=0>(eight)
            c = STFT<onesided=1>(b, two, window, eight)
            d = DFT<inverse=1, onesided=1>(c, eight, two)  e = ReduceL2<keepdims=0>(c, last)
            mel = MelWeightMatrix(two, eight, rate, low, high)  f = MatMul(e, mel)  g = Atan(f)
            h = RNN<hidden_size=2>(g, w, w)  i = RandomUniform<shape=[2, 2], high=2.0>()
            j = EyeLike<k=1>(i)  k = MatMul(h, j)  l = ReduceSum<keepdims=0>(d)  y = Add(k, l)
            m = Multinomial<sample_size=3>(b)  o = BitwiseNot(m)  z = BitwiseXor(m, o)
        }""",
        22,
        pads=[0, 4, 0, 4], eight=8, two=2, last=[-1], rate=16, low=np.float32(0),
        high=np.float32(7), w=ones(1, 2, 2),
    ),
    "sampling": parse(
        """(float[2, 3, 4, t] x) => (float[] y) {
            grid = AffineGrid<align_corners=1>(theta, size)
            a = GridSample<mode="cubic", padding_mode="reflection", align_corners=0>(x, grid)
            b = LRN<size=3, beta=0.5>(a)  c = LpPool<kernel_shape=[2, 2], p=3, ceil_mode=1>(b)
            d = RoiAlign<output_height=2, output_width=3, sampling_ratio=0, spatial_scale=0.5>(
                c, boxes, places)
            e = ReverseSequence<batch_axis=0, time_axis=1>(d, places)  f = Hardmax<axis=1>(e)
            g = TensorScatter<axis=2>(cache, f, places)  y = GlobalLpPool<p=1>(g)
        }""",
        24,
        theta=ones(2, 2, 3), size=[2, 3, 4, 5], boxes=np.float32([[0, 0, 3, 4], [1, 1, 9, 2]]),
        places=[0, 1], cache=ones(2, 3, 4, 3),
    ),
    "selecting": parse(
        """(float[n, t, 4] boxes, float[n, 2, t] scores) => (float[] y, int64[] z) {
            kept = NonMaxSuppression<center_point_box=1>(boxes, scores, most, half, low)
            picks = Gather<axis=1>(kept, two)  chosen = Gather<axis=1>(boxes, picks)
            z = NonZero(chosen)  flat = Reshape(scores, all)  high = Greater(flat, low)
            c = Compress<axis=0>(flat, high)  total = ReduceSum(c)  k = Cast<to=7>(total)
            top, at = TopK<axis=0>(flat, k)  to = Concat<axis=0>(k, all)  r = Reshape(top, to)
            end = Squeeze(total)  ramp = Range(low, end, half)  s = Slice(ramp, all, k)
            any = Cast<to=9>(total)
            y = If(any) <then_branch = p () => (float[] u) { u = Tile(s, k) },
                         else_branch = q () => (float[] v) { v = Expand(r, k) }>
        }""",
        most=[3], half=np.float32(0.5), low=np.float32(0.1), two=2, all=[-1],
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
    "optimised": parse(
        """(int32[n, t] ids, float[2, n, 2, 1, 4] past) => (float[] y, float[] present) {
            a, ends = com.microsoft.EmbedLayerNormalization<epsilon=0.1>(
                ids, ids, table, table, table, row, row, ids)
            b, present = com.microsoft.Attention<num_heads=2, unidirectional=1,
                qkv_hidden_sizes=[8, 8, 8]>(a, w, bias, ends, past)
            c = com.microsoft.MultiHeadAttention<num_heads=2, scale=0.5>(b, a, a, bias, ids)
            d = com.microsoft.FusedMatMul<alpha=0.5, transBatchA=1, transB=1>(c, table)
            e = com.microsoft.FusedConv<activation="Clip", activation_params=[0.0, 6.0],
                pads=[1, 1]>(w3, w3)
            f = Flatten<axis=2>(d)  g = ReduceSum<keepdims=0>(e)
            y = com.microsoft.FusedGemm<activation="Elu", activation_alpha=0.5>(f, table, g)
        }""",
        table=ones(12, 8), row=ones(8), w=ones(8, 24), bias=ones(24), w3=ones(2, 2, 3),
    ),
    "qlinear": parse(
        """(float[n, t, 4] x) => (float[] y, float[] z) {
            a = com.microsoft.QuantizeLinear<axis=1>(x, s, u)
            b = com.microsoft.QLinearAdd(a, s, u, a, s, u, s, u)
            c = com.microsoft.QLinearConcat<axis=1>(s, u, a, s, u, b, s, u)
            d = com.microsoft.QLinearAveragePool<kernel_shape=[2], channels_last=1>(c, s, u, s, u)
            e = com.microsoft.QLinearSoftmax<opset=13, axis=-1>(d, s, u, s, u)
            f = com.microsoft.QAttention<num_heads=2>(e, w, bias, s, s, "", u, o)
            g = com.microsoft.DynamicQuantizeMatMul(f, w, s, o, bias)
            y = com.microsoft.DynamicQuantizeLSTM<hidden_size=1>(
                g, wx, wh, "", "", "", "", "", one, naught, one, naught)
            z = com.microsoft.QGemm<transA=1, alpha=2.0>(w, s, o, w, s, o)
        }""",
        s=np.float32(0.1), u=np.uint8(3), o=np.int8(0), w=ones(4, 12, dtype="int8"), bias=ones(12),
        wx=ones(1, 12, 4, dtype="int8"), wh=ones(1, 1, 4, dtype="int8"), one=ones(1),
        naught=np.int8([0]),
    ),
    "four bits": parse(
        """(int64[n, t] ids) => (float[] y) {
            a = com.microsoft.GatherBlockQuantized<block_size=16, gather_axis=0, quantize_axis=1>(
                table, ids, scales, zeros)
            w = DequantizeLinear<axis=0, block_size=16>(codes, steps)  b = MatMul(a, w)
            v = DequantizeLinear<axis=1>(zeros, pair)  y = MatMul(b, v)
        }""",
        21,
        table=ones(3, 20, dtype=uint4), scales=ones(3, 2), zeros=ones(3, 2, dtype=uint4),
        codes=ones(20, 3, dtype=int4), steps=ones(2, 3), pair=ones(2),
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
    node = rng.choice([each for each in graph.node if each.input])
    node.input[rng.randrange(len(node.input))] = rng.choice(names)


def change_operator(rng, graph):
    node = rng.choice(graph.node)
    node.domain, _, node.op_type = rng.choice(OPERATORS).rpartition(".")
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
