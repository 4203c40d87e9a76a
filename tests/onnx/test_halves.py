"""Models of float16 and bfloat16 keep float32 between their nodes."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kernelserve_client
from kernelserve.passes import optimize
from onnx_models import load, parse, reference
from rewriting import operators

NUMBERS = {"one": 1, "two": 2, "three": 3, "half": 0.5, "tiny": 1e-5, "root": 2**0.5}
NUMBERS |= {"cubic": 0.044715, "slope": (2 / np.pi) ** 0.5, "big": 4096, "lowest": -65504}
SHAPES = {"w": (64, 64), "row": (64,), "kernel": (2, 2, 3), "pair": (2,)}
SPELLINGS = {
    "layer_norm": """mean = ReduceMean<axes=[-1]>(x)  centred = Sub(x, mean)
        squares = Pow(centred, two)  variance = ReduceMean<axes=[-1]>(squares)
        padded = Add(variance, tiny)  spread = Sqrt(padded)  normal = Div(centred, spread)
        y = Mul(normal, row)""",
    "attention": """keys = Transpose<perm=[0, 2, 1]>(x)  products = MatMul(x, keys)
        scores = Div(products, two)  weights = Softmax<axis=-1>(scores)  y = MatMul(weights, x)""",
    "filled_attention": """keys = Transpose<perm=[0, 2, 1]>(x)  scores = MatMul(x, keys)
        shown = Less(pair, tiny)  filled = Where(shown, scores, lowest)
        weights = Softmax<axis=-1>(filled)  y = MatMul(weights, x)""",
    "gelu": """a = MatMul(x, w)  b = Add(a, row)  c = Div(b, root)  d = Erf(c)  e = Add(d, one)
        f = Mul(b, e)  y = Mul(f, half)""",
    "gelu_tanh": """a = MatMul(x, w)  b = Pow(a, three)  c = Mul(b, cubic)  d = Add(a, c)
        e = Mul(d, slope)  f = Tanh(e)  g = Add(f, one)  h = Mul(a, half)  y = Mul(h, g)""",
    "batch_norm": """a = Conv(x, kernel)  spread = Abs(pair)
        b = BatchNormalization(a, pair, pair, pair, spread)  y = Relu(b)""",
}


@pytest.fixture(params=[np.float16, ml_dtypes.bfloat16])
def dtype(request):
    return np.dtype(request.param)


def _random(shape, dtype):
    return np.random.default_rng(0).standard_normal(shape).astype(dtype)


def _model(body, dtype, held=None, shape="n, 2, 64"):
    """Its constants are rounded to `dtype`, and its tensors are `held` as that or as another."""
    held = np.dtype(held or dtype)
    constants = {name: np.array(number).astype(dtype) for name, number in NUMBERS.items()}
    constants |= {name: _random(shape, dtype) for name, shape in SHAPES.items()}
    name = held.name.removesuffix("32")
    text = f"({name}[{shape}] x) => ({name}[] y) {{ {body} }}"
    opset = 22 if "Conv" in body else 17  # which is the first to convolve bfloat16
    return parse(text, opset, **{name: each.astype(held) for name, each in constants.items()})


def _optimized(model):
    loaded = load(model)
    return optimize(loaded.graph(["y"]), loaded.evaluator)


@pytest.mark.parametrize("body", SPELLINGS.values(), ids=SPELLINGS)
def test_a_square_or_a_score_may_pass_the_largest_float16(ks, dtype, body):
    x = _random((3, 2, 64), dtype)
    x[0, 0, 7] = 400
    expected = reference(_model(body, dtype, "float32"), {"x": x.astype("float32")})["y"]
    y = ks.run_model(ks.load(_model(body, dtype).SerializeToString()), {"x": x}).y
    step = float(ml_dtypes.finfo(dtype).eps)
    assert y.dtype == dtype
    assert_allclose(y.astype("float32"), expected, step, step / 4)


@pytest.mark.parametrize("body", SPELLINGS.values(), ids=SPELLINGS)
def test_the_fusions_are_those_of_float32(dtype, body):
    halves, singles = (operators(_optimized(_model(body, each))) for each in (dtype, "float32"))
    del halves["cast"]
    assert halves == singles


def test_a_float32_model_is_not_taken_for_gelu_by_a_rounded_constant():
    text = """(float[n] x) => (float[n] y) { r = Cast<to=1>(root)  c = Div(x, r)  d = Erf(c)
        e = Add(d, one)  f = Mul(x, e)  y = Mul(f, half) }"""
    model = parse(text, root=np.float16(2**0.5), one=np.float32(1), half=np.float32(0.5))
    assert "gelu" not in str(_optimized(model))


def test_a_cast_and_an_output_round_and_nothing_else_does(ks, dtype):
    code = 10 if dtype == np.float16 else 16
    body = f"""sum = Add(x, big)  y = Sub(sum, big)
        wide = Cast<to=1>(sum)  narrow = Cast<to={code}>(wide)  lost = Sub(narrow, big)"""
    model, x = ks.load(_model(body, dtype, shape="n").SerializeToString()), np.ones(3, dtype)
    assert_array_equal(ks.run_model(model, {"x": x}).y, x, strict=True)
    result = ks.run_model(model, {"x": x}, ["y", "sum", "lost"])
    assert_array_equal(result.y, x, strict=True)
    assert_array_equal(result["sum"], np.full(3, 4096, dtype), strict=True)
    assert_array_equal(result["lost"], np.zeros(3, dtype), strict=True)


def test_tables_and_weights_stay_in_16_bits():
    text = """(int64[n] ids) => (float16[n, 64] y) {
        rows = Gather(table, ids)  tied = Transpose(table)  y = MatMul(rows, tied) }"""
    graph = _optimized(parse(text, table=_random((64, 32), "float16")))
    constants = {value for node in graph.nodes for value in node.reads() if value.constant}
    assert [(each.dtype, each.shape) for each in constants] == [("float16", (64, 32))]


def test_gradients_pass_through_a_model_and_reach_its_inner_values(ks, dtype):
    body = "inner = MatMul(x, w)  squares = Mul(inner, inner)  y = Div(squares, big)"
    model = ks.load(_model(body, dtype, shape="n, 64").SerializeToString())
    program = kernelserve_client.Program()
    x = program.input("x", dtype=dtype.name, shape=["n", 64])
    step = program.run_model(model, {"x": x})
    loss = program.reduce_sum(step["y"], out_dtype="float32")
    for_x, for_inner = program.gradients(loss, [x, step["inner"]])
    program.output(for_x=for_x, for_inner=for_inner)

    given, w = _random((3, 64), dtype) * dtype.type(64), _random((64, 64), dtype).astype("float64")
    result = ks.run(program, {"x": given})
    slope = given.astype("float64") @ w / 2048
    for got, expected in (result.for_inner, slope), (result.for_x, slope @ w.T):
        assert got.dtype == dtype
        most = float(ml_dtypes.finfo(dtype).eps) * np.abs(expected).max()
        assert_allclose(got.astype("float64"), expected, 0, most)
