"""Old opsets, dynamic sizes and what exporters do with them, against ONNX Runtime."""

import numpy as np
import pytest

from kernelserve.errors import ServiceError
from kernelserve.ir.sizes import NeedsSizes
from kernelserve.wire import NUMPY_DTYPES
from onnx_models import load, parse, reference, run

SIZES = [{"n": 1, "t": 4, "u": 5}, {"n": 3, "t": 7, "u": 2}]
MAX = 2**63 - 1


def floats(*shape):
    return np.random.default_rng(len(shape)).standard_normal(shape).astype("float32")


def integers(dtype, *shape, most=60):
    low = 0 if dtype == "uint8" else -most
    return np.random.default_rng(sum(shape)).integers(low, most, shape).astype(dtype)


def inputs_for(model, sizes):
    rng = np.random.default_rng(0)
    inputs = {}
    for name, (dtype, shape) in model.inputs.items():
        data = rng.standard_normal([sizes.get(size, size) for size in shape])
        scaled = (
            data if "float" in dtype else data > 0 if dtype == "bool" else (data * 50).astype(int)
        )
        inputs[name] = np.asarray(scaled).astype(NUMPY_DTYPES[dtype])
    return inputs


def compare(proto, model=None, **given):
    model = model or load(proto)
    for sizes in SIZES:
        inputs = inputs_for(model, sizes) | given
        got = run(model, inputs)
        for name, want in reference(proto, inputs).items():
            assert (got[name].dtype, got[name].shape) == (want.dtype, want.shape)
            error = 2e-5 * np.abs(want).max(initial=0) if want.dtype.kind == "f" else 0
            np.testing.assert_allclose(got[name], want, rtol=0, atol=error)
    return model


def of_x(body, opset=18, x="float[n, t, 6]", y="float", **weights):
    """A model with one input and one output, whose shape is not declared."""
    return parse(f"({x} x) => ({y}[] y) {{ {body} }}", opset, **weights)


IMAGE = {"x": "float[n, 4, t, u]"}
ASYMMETRIC = 'coordinate_transformation_mode="asymmetric"'
F32 = np.float32


@pytest.mark.parametrize(
    ("opset", "body", "options"),
    [
        (9, "y = Softmax(x)", {}),
        (11, "y = LogSoftmax<axis=0>(x)", {}),
        (12, "y = Softmax<axis=-1>(x)", {}),
        (13, "y = Softmax<axis=1>(x)", {}),
        (9, "y = Clip<min=-0.5>(x)", {}),
        (11, 'y = Clip(x, "", m)', {"m": F32(0.3)}),
        (9, f"y = Slice<starts=[1, -3], ends=[{MAX}, -1], axes=[1, 2]>(x)", {}),
        (10, "y = Slice(x, s, e, a, k)", {"s": [-1], "e": [-MAX], "a": [1], "k": [-2]}),
        (10, "y = Slice(x, s, e, a, k)", {"s": [-99], "e": [-MAX], "a": [1], "k": [-1]}),
        (13, "y = Slice(x, s, e)", {"s": [0, -5], "e": [2, 6]}),
        (9, "y = Pad<pads=[0, 1, 2, 0, 3, -1], value=1.5>(x)", {}),
        (9, 'y = Pad<pads=[0, 2, 0, 0, 1, 3], mode="reflect">(x)', {}),
        (11, "u = Unsqueeze<axes=[-1, 0]>(x)  y = Squeeze<axes=[0]>(u)", {}),
        (9, "a, y = Split<axis=2, split=[2, 4]>(x)", {}),
        (11, "a, y, c = Split<axis=-1>(x)", {}),
        (18, "a, y = Split<axis=1, num_outputs=2>(x)", {}),
        (9, "y, i = TopK<k=2, axis=1>(x)", {}),
        (9, "y, mask = Dropout<ratio=0.3>(x)", {}),
        (9, "y = Flatten<axis=2>(x)", {}),
        (9, "y = Reshape(x, s)", {"s": [0, -1, 3]}),
        (9, "y = ReduceSum<axes=[0, 2], keepdims=0>(x)", {}),
        (13, "y = ReduceL2<axes=[-1]>(x)", {}),
        (11, "y = ReduceLogSumExp<axes=[1], keepdims=0>(x)", {}),
        (11, "y = ReduceMean<axes=[1]>(x)", {"x": "int32[n, t]", "y": "int32"}),
        (14, "s = Shape(x)  y = Mul(s, k)", {"y": "int64", "k": 2**62 + 1}),
        (14, "y = Mul(x, x)", {"x": "int8[n, t]", "y": "int8"}),
        (14, "y = Div(x, k)", {"x": "int64[n, t]", "y": "int64", "k": -7}),
        (14, "y = Add(x, k)", {"x": "int64[n, t]", "y": "int64", "k": 2**60 + 1}),
        (9, "y = Tile(x, r)", {"r": [2, 3, 1]}),
        (9, "y = Scatter<axis=2>(x, i, v)", {"i": [[[5, 0]]], "v": floats(1, 1, 2)}),
        (9, "y = Upsample(x, s)", {**IMAGE, "s": F32([1, 1, 2, 1.5])}),
        (9, 'y = Upsample<mode="linear">(x, s)', {**IMAGE, "s": F32([1, 1, 2, 3])}),
        (10, "y = Resize(x, s)", {**IMAGE, "s": F32([1, 1, 0.6, 2.5])}),
        (10, 'y = Resize<mode="linear">(x, s)', {**IMAGE, "s": F32([1, 1, 0.6, 2.5])}),
        (11, f"y = Resize<{ASYMMETRIC}>(x, r, s)", {**IMAGE, "r": F32([]), "s": F32([1, 1, 2, 2])}),
        (9, "y = MaxPool<kernel_shape=[2, 2], pads=[1, 0, 1, 0]>(x)", IMAGE),
        (10, "y = AveragePool<kernel_shape=[3, 2], strides=[2, 2], ceil_mode=1>(x)", IMAGE),
        (
            9,
            'y = Conv<auto_pad="SAME_LOWER", strides=[2, 2], group=2>(x, w)',
            {**IMAGE, "w": floats(6, 2, 3, 2)},
        ),
        (
            11,
            "y = ConvTranspose<strides=[2, 3], pads=[1, 0, 0, 1], output_padding=[1, 2]>(x, w)",
            {**IMAGE, "w": floats(4, 3, 3, 3)},
        ),
        (
            11,
            "y = ConvTranspose<strides=[2], output_shape=[8]>(x, w)",
            {"x": "float[n, 4, 4]", "w": floats(4, 3, 3)},
        ),
        (
            9,
            "y = BatchNormalization(x, s, s, s, v)",
            {**IMAGE, "s": floats(4), "v": F32([1, 2, 3, 4])},
        ),
        (18, "y = GroupNormalization<num_groups=2>(x, s, s)", {**IMAGE, "s": floats(2)}),
        (17, "y = LayerNormalization(x, s, s)", {"s": floats(1, 1, 6)}),
        (
            9,
            "y = Gemm<transA=1, alpha=0.5, beta=2.0>(x, w, c)",
            {"x": "float[6, t]", "w": floats(6, 3), "c": floats(3)},
        ),
        (12, 'y = Einsum<equation="bid,bjd->bij">(x, x)', {}),
        (12, 'y = Einsum<equation="...d,de,ef">(x, v, w)', {"v": floats(6, 3), "w": floats(3, 2)}),
        (12, 'y = Einsum<equation="bid,bjd,bik->kb">(x, x, x)', {}),
        (12, 'y = Einsum<equation="iji->j">(x)', {"x": "float[t, n, t]"}),
        (14, "y = Trilu<upper=0>(x, k)", {"k": -1}),
        (9, "y = Shrink<lambd=0.7, bias=0.1>(x)", {}),
        (
            13,
            "y = MatMulInteger(x, w, z, v)",
            {
                "x": "uint8[n, t, 6]",
                "y": "int32",
                "w": integers("int8", 6, 3),
                "z": np.uint8(9),
                "v": integers("int8", 3),
            },
        ),
        (
            13,
            "y = DequantizeLinear<axis=0>(x, s, z)",
            {"x": "int8[2, t]", "s": F32([0.5, 2]), "z": integers("int8", 2)},
        ),
    ],
)
def test_an_operator_means_what_its_opset_says_at_any_size(opset, body, options):
    model = compare(of_x(body, opset, **options))
    assert model.graph(["y"]).outputs["y"]  # one graph serves every size


SHAPE = "s = Shape(x)  n = Gather(s, zero)  t = Gather(s, one)"
NUMBERS = {"zero": 0, "one": 1, "two": 2, "first": [0], "second": [1], "rest": [-1]}


@pytest.mark.parametrize(
    ("body", "operators", "shape"),
    [
        (
            "m = Mul(n, t)  v = Unsqueeze(m, first)  to = Concat<axis=0>(v, rest)"
            "  y = Reshape(x, to)",
            ["reshape"],
            "[n*t, 6]",
        ),
        (  # how PyTorch spells an expand with a -1
            """v = Unsqueeze(t, first)  to = Concat<axis=0>(v, rest, v, rest)  r = Shape(to)
            ones = ConstantOfShape<value=int64[1] {1}>(r)  less = Mul(ones, rest)
            open = Equal(to, less)  size = Where(open, ones, to)  y = Expand(x, size)""",
            ["broadcast_to"],
            "[t, n, t, 6]",
        ),
        (
            "h = Div(t, two)  e = Unsqueeze(h, first)  y = Slice(x, first, e, second)",
            ["slice"],
            "[n, min((t // 2), t), 6]",
        ),
        (
            "r = Range(zero, t, two)  y = Gather<axis=1>(x, r)",
            ["range", "gather"],
            "[n, ((t + 1) // 2), 6]",
        ),
        ("f = Cast<to=1>(t)  y = Div(x, f)", ["sizes", "cast", "divide"], "[n, t, 6]"),
        ("p = ReduceProd(s)  y = Reshape(x, p)", ["reshape"], "[6*n*t]"),
        (
            """c = Less(t, zero)  y = If(c) <then_branch = a () => (float[] p) { p = Neg(x) },
                                           else_branch = b () => (float[] q) { q = Relu(x) }>""",
            ["relu"],
            "[n, t, 6]",
        ),
    ],
)
def test_arithmetic_on_shapes_adds_no_nodes(body, operators, shape):
    graph = compare(of_x(f"{SHAPE} {body}", **NUMBERS)).graph(["y"])
    assert [node.operator.name for node in graph.nodes] == operators
    assert str(graph.outputs["y"].type) == shape


@pytest.mark.parametrize(
    "body",
    [
        "y = Squeeze(x)",
        """c = Equal(n, one)
        y = If(c) <then_branch = a () => (float[] p) { p = Squeeze(x, first) },
                   else_branch = b () => (float[] q) { q = Identity(x) }>""",
        """f = Cast<to=1>(t)  r = Sqrt(f)  i = Cast<to=7>(r)  e = Unsqueeze(i, first)
        y = Slice(x, first, e, second)""",
        # A size that outgrows what is worth writing down.
        " ".join(f"a{i + 1} = Mod(a{i}, t)  " for i in range(12)).replace("a0", "n")
        + "v = Unsqueeze(a12, first)  y = Slice(x, v, rest, second)",
    ],
)
def test_what_takes_real_sizes_is_converted_for_each(body):
    model = compare(of_x(f"{SHAPE} {body}", **NUMBERS))
    with pytest.raises(NeedsSizes):
        model.graph(["y"])
    assert model.shape_tensors == () and model.graph(["s"]).outputs["s"].type.shape == (3,)


def test_the_length_after_a_convolution_is_the_one_that_the_exporter_works_out():
    body = f"""{SHAPE}  l = Gather(s, two)  short = Sub(l, two)  half = Div(short, two)
    r = Range(zero, half, one)  ramp = Cast<to=1>(r)  c = Conv<strides=[2]>(x, w)
    y = Add(c, ramp)"""
    proto = of_x(body, x="float[n, 2, t]", w=floats(3, 2, 4), **NUMBERS)
    assert str(compare(proto).graph(["y"]).outputs["y"].type) == "[n, 3, (t // 2) - 1]"


def test_every_input_that_decides_a_shape_is_found():
    proto = parse(
        """(float[n, 6] x, int64[2] to, float gain, int64[n] lengths, bool flip)
        => (float[] y, int64[] r) {
            a = Reshape(x, to)
            b = Mul(a, gain)
            y = If(flip) <then_branch = p () => (float[] c) { c = Transpose(b) },
                          else_branch = q () => (float[] d) { d = Identity(b) }>
            most = ReduceMax<keepdims=0>(lengths)
            r = Range(zero, most, one)
        }""",
        zero=0,
        one=1,
    )
    for to, flip in ([-1, 2], True), ([3, -1], False):
        model = compare(proto, to=np.array(to), flip=np.array(flip))
    assert model.shape_tensors == ("to", "lengths", "flip")
    with pytest.raises(ServiceError, match=r"^a: .*do not determine and fill"):
        run(model, inputs_for(model, SIZES[0]) | {"to": np.array([5, 5])})


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(("operator", "gates"), [("LSTM", 4), ("GRU", 3)])
def test_recurrent_layers_take_lengths_and_states(operator, gates, direction):
    count, is_lstm = 1 + (direction == "bidirectional"), operator == "LSTM"
    proto = parse(
        f"""(float[t, 3, 6] x, float[{count}, 3, 5] h) => (float[] y, float[] last) {{
            y, last = {operator}<hidden_size=5, direction="{direction}">
                (x, w, r, b, lengths, h {", h, p" * is_lstm})
        }}""",
        opset=9,
        w=floats(count, 5 * gates, 6),
        r=floats(count, 5 * gates, 5),
        b=floats(count, 10 * gates),
        p=floats(count, 15),
        lengths=np.int32([4, 1, 3]),
    )
    compare(proto)


def test_functions_are_written_out_with_their_attributes():
    header = '<domain: "local", opset_import: ["": 18, "local": 1]>'
    functions = f"""
        {header} Leak <slope: float = 0.5> (x, top) => (y) {{
            a = LeakyRelu<alpha: float = @slope>(x)  y = Clip(a, "", top)
        }}
        {header} Twice <by> (x) => (y) {{
            a = local.Leak<slope: float = @by>(x)  y = local.Leak(a)
        }}
    """
    body = "a = local.Twice<by=0.1>(x)  y = local.Leak(a, top)"
    model = load(parse(f"(float[n] x) => (float[n] y) {{ {body} }}", 18, functions, top=F32(2)))
    y = run(model, {"x": F32([-8, 1, 3])})["y"]
    np.testing.assert_allclose(y, [-8 * 0.1 * 0.5 * 0.5, 1, 2], rtol=1e-6)


def test_nodes_may_come_in_any_order():
    compare(of_x("y = Mul(b, a)  b = Neg(a)  a = Exp(x)"))


def test_an_initializer_that_is_also_an_input_is_a_weight():
    proto = parse("(float[n, 6] x, float[6] w) => (float[] y) { y = Mul(x, w) }", 9, w=floats(6))
    assert list(compare(proto).inputs) == ["x"]


def test_outputs_may_be_inputs_or_constants():
    compare(parse("(float[n] x) => (float[] y, float[] w) { y = Identity(x) }", w=floats(40)))


def test_only_the_inputs_names_for_dimensions_bind():
    proto = parse("(float[n, ?] x, float[t, ?] z) => (float[k, k] y) { y = Concat<axis=0>(x, z) }")
    model = load(proto)
    assert [port.shape for port in model.inputs.values()] == [["n", "x[1]"], ["t", "z[1]"]]
    assert run(model, {"x": floats(2, 3), "z": floats(5, 3)})["y"].shape == (7, 3)


def test_an_input_may_have_any_rank():
    model = load(of_x("y = Softmax(x)", x="float[]"))
    for shape in (3,), (2, 3, 4):
        np.testing.assert_allclose(run(model, {"x": floats(*shape)})["y"].sum(-1), 1, rtol=1e-5)


def test_any_inner_value_can_be_asked_for_and_weights_are_shared():
    model = load(of_x("a = MatMul(x, w)  s = Shape(a)  y = Relu(a)", w=floats(6, 9)))
    x = floats(2, 3, 6)
    got = run(model, {"x": x}, ["a", "s"])
    np.testing.assert_allclose(got["a"], x @ floats(6, 9), atol=1e-5)
    assert got["s"].tolist() == [2, 3, 9]
    graphs = model.graph(["a"]), model.graph(["y"], {"x": (2, 3, 6)})
    assert graphs[0].nodes[0].inputs["y"] == graphs[1].nodes[0].inputs["y"]


@pytest.mark.parametrize(
    ("positions", "longest"),
    [
        ("e = Unsqueeze(t, first)  p = Slice(table, first, e)", 20),
        ("r = Range(zero, t, one)  p = Gather(table, r)", 20),
        ("r = Range(zero, t, one)  i = Add(r, two)  p = Gather(table, i)", 18),
    ],
)
def test_a_table_of_positions_limits_the_length(positions, longest):
    model = compare(of_x(f"{SHAPE} {positions} y = Add(x, p)", table=floats(20, 6), **NUMBERS))
    assert model.longest(["y"]) == {"t": longest}
    assert run(model, {"x": floats(1, longest, 6)})["y"].shape == (1, longest, 6)


def test_a_slice_that_may_come_up_short_is_no_limit():
    body = f"{SHAPE} e = Unsqueeze(t, first)  y = Slice(table, first, e)"
    assert compare(of_x(body, table=floats(5, 6), **NUMBERS)).longest(["y"]) == {}
