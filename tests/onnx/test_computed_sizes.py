"""Sizes and branches that depend on data give what ONNX Runtime gives, from few graphs."""

import gc
import weakref

import numpy as np
import pytest

from kernelserve.errors import ServiceError
from kernelserve.formats.onnx.parts import Cut
from onnx_models import imported, load, parse, reference, run

# `k` is the sum of the first row, so that each case is run for several sizes, 0 among them.
COMPUTED = "row = Gather(x, zero)  total = ReduceSum(row)  k = Cast<to=7>(total)"
CONSTANTS = {
    "zero": 0, "one": 1, "first": [0], "second": [1], "all": [-1], "end": [(1 << 63) - 1],
    "nought": np.float32(0), "step": np.float32(0.75), "w": np.arange(12, dtype="f").reshape(6, 2),
}  # fmt: skip
CASES = {
    "NonZero": "a = NonZero(x)  y = Cast<to=1>(a)",
    "NonZero of NonZero": "a = NonZero(x)  b = NonZero(a)  y = Cast<to=1>(b)",
    "Compress": "c = Cast<to=9>(row)  y = Compress<axis=1>(x, c)",
    "Compress, flat": "c = Cast<to=9>(row)  y = Compress(x, c)",
    "Range": "n = Squeeze(k)  r = Range(zero, n, one)  y = Cast<to=1>(r)",
    "Range, backwards": "n = Squeeze(k)  d = Neg(one)  r = Range(n, one, d)  y = Cast<to=1>(r)",
    "Range of floats": "n = Squeeze(total)  y = Range(nought, n, step)",
    "Slice": "y = Slice(x, first, k, second)",
    "Slice from the end": "n = Neg(k)  y = Slice(x, n, end, second)",
    "Reshape": "to = Concat<axis=0>(k, all)  y = Reshape(x, to)",  # 0 copies a size
    "Expand": "to = Concat<axis=0>(k, second, second)  y = Expand(x, to)",
    "ConstantOfShape": "to = Concat<axis=0>(k, k)  y = ConstantOfShape<value=float[1] {2}>(to)",
    "Tile": "to = Concat<axis=0>(k, second)  a = Tile(x, to)  y = MatMul(a, w)",
    "TopK": "y, at = TopK(x, k)",
    "Pad": "n = Sub(second, k)  to = Concat<axis=0>(k, first, first, n)  y = Pad(x, to)",
    "Resize": 'n = Add(k, second)  to = Concat<axis=0>(n, n)  y = Resize(x, "", "", to)',
    "a computed axis": "n = Min(k, second)  y = Unsqueeze(x, n)",
    "Squeeze without axes": "a = Slice(x, first, k, second)  y = Squeeze(a)",
    "a slice of a slice": """a = Slice(x, first, k, second)  b = ReduceSum(a)  c = Cast<to=7>(b)
        d = Reshape(c, all)  y = Slice(w, first, d)""",
    "If": """c = Greater(k, second)  y = If(c) <
        then_branch = a () => (float[] p) { p = MatMul(x, w) },
        else_branch = b () => (float[] q) { q = Neg(row) }>""",
    "cuts inside branches": """c = Greater(k, first)  h = Exp(x)  z = If(c) <
        then_branch = a () => (float[] p) { f = NonZero(row)  d = Greater(k, second)  p = If(d) <
            then_branch = e () => (float[] r) { r = Gather<axis=1>(h, f) },
            else_branch = g () => (float[] s) { s = Cast<to=1>(f) }> },
        else_branch = b () => (float[] q) { f = NonZero(x)  q = Cast<to=1>(f) }>
        m = ReduceMax<keepdims=0>(h)  y = Add(z, m)""",
}


def model_of(body, opset=18):
    return parse(f"(float[n, 6] x) => (float[] y) {{ {COMPUTED}  {body} }}", opset, **CONSTANTS)


def data(size, rows=2):
    x = np.random.default_rng(size).integers(0, 4, (rows, 6)).astype("f")
    x[0] = np.arange(6)[::-1] < size
    return {"x": x}


@pytest.fixture
def conversions(monkeypatch):
    """The sizes that each part was converted for; None stands for any."""
    made, following = [], Cut.following

    def noted(cut, findings, dims=None):
        made.append(dims)
        return following(cut, findings, dims)

    monkeypatch.setattr(Cut, "following", noted)
    return made


@pytest.mark.parametrize("case", CASES)
def test_results_match_onnx_runtime(case):
    proto = model_of(CASES[case])
    model = load(proto)
    assert model.is_cut
    for size, rows in (3, 2), (0, 2), (1, 1), (6, 5), (2, 3), (3, 2):
        got, expected = run(model, data(size, rows))["y"], reference(proto, data(size, rows))["y"]
        np.testing.assert_allclose(got, expected, 1e-6, err_msg=f"{size}, {rows}", strict=True)


@pytest.mark.parametrize("case", ["NonZero", "Range", "Range of floats", "Tile", "TopK", "If"])
def test_a_new_size_converts_nothing(case, conversions):
    model = load(model_of(CASES[case]))
    run(model, data(2))
    at_first = len(conversions)
    for size in range(7):
        run(model, data(size, size + 1))
    assert conversions == [None] * at_first


def test_only_the_cuts_that_the_outputs_need_are_made(conversions):
    model = load(model_of(f"other = Relu(x)  {CASES['NonZero']}"))
    run(model, data(2))
    conversions.clear()
    np.testing.assert_array_equal(run(model, data(2), ["other"])["other"], data(2)["x"])
    assert len(conversions) == 1


def test_a_computed_size_is_open_in_the_signature():
    types = load(model_of(CASES["Compress"])).output_types()
    assert str(types["y"].shape[0]) == "n" and str(types["y"].shape[1]).startswith("?")


@pytest.mark.parametrize(
    ("case", "words"),
    [("Reshape", "[2, 6]"), ("TopK", "k must lie in [0, 6]")],
)
def test_a_size_that_does_not_fit_is_refused_with_the_calls_own_numbers(case, words):
    with pytest.raises(ServiceError) as caught:
        run(load(model_of(CASES[case])), {"x": np.float32([[7, 0, 0, 0, 0, 0]] * 2)})
    assert caught.value.status == 422 and words in caught.value.message


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (10, """ones = ConstantOfShape<value=int64[1] {1}>(s)  found = NonZero(ones)
             row = Squeeze<axes=[0]>(found)  y = Cast<to=1>(row)"""),
        (18, "n = Gather(s, zero)  f = Cast<to=1>(n)  y = Range(nought, f, unit)"),
    ],
)  # fmt: skip
def test_a_size_that_only_looks_computed_stays_symbolic(opset, body):
    text = f"(float[n] x) => (float[] y) {{ s = Shape(x)  {body} }}"
    model = load(parse(text, opset, zero=0, nought=np.float32(0), unit=np.float32(1)))
    assert str(model.graph(["y"]).outputs["y"].shape) == "(n,)"
    assert run(model, {"x": np.zeros(4, "f")})["y"].tolist() == [0, 1, 2, 3]


def test_what_is_found_in_a_constant_is_folded():
    model = load(parse("(float[n] x) => (int64[] y) { y = NonZero(c) }", c=np.eye(9, 9, 7)))
    assert not model.is_cut
    assert run(model, {"x": np.zeros(1, "f")})["y"].tolist() == [[0, 1], [7, 8]]


def test_random_numbers_are_drawn_once_for_all_the_parts():
    text = """(float[n] x) => (float[] u, float[] y) {
        u = RandomUniformLike(x)  high = Greater(u, half)  y = Compress(u, high) }"""
    got = run(load(parse(text, half=np.float32(0.5))), {"x": np.zeros(100, "f")})
    np.testing.assert_array_equal(got["y"], got["u"][got["u"] > 0.5])


def test_inputs_of_any_rank_and_unequal_sizes_under_one_name():
    text = """(float[] x, float[n] a, float[n] b) => (int64[] y, int64[] z) {
        y = NonZero(x)  c = Concat<axis=0>(a, b)  z = NonZero(c) }"""
    model = load(parse(text))
    for shape in (3,), (2, 3), (4, 1, 2):
        x = np.arange(np.prod(shape), dtype="f").reshape(shape) % 3
        got = run(model, {"x": x, "a": np.float32([0, np.nan]), "b": np.float32([-0.0, 1, 0])})
        assert (got["y"].tolist(), got["z"].tolist()) == (np.argwhere(x).T.tolist(), [[1, 3]])


@pytest.mark.parametrize("centred", [0, 1])
@pytest.mark.parametrize(("most", "least"), [(5, 0.3), ((1 << 63) - 1, -1), (0, 0), (3, 2)])
def test_suppression_keeps_the_boxes_that_onnx_runtime_keeps(centred, most, least):
    text = f"""(float[b, n, 4] boxes, float[b, c, n] scores) => (int64[] y) {{
        y = NonMaxSuppression<center_point_box={centred}>(boxes, scores, most, iou, least) }}"""
    proto = parse(text, most=[most], iou=np.float32([0.3]), least=np.float32([least]))
    model, rng = load(proto), np.random.default_rng(0)
    for batch, classes, count in (2, 3, 200), (1, 1, 1), (1, 80, 33):
        scores = rng.integers(0, 50, (batch, classes, count)).astype("f") / 50  # with many ties
        inputs = {"boxes": rng.random((batch, count, 4), "f"), "scores": scores}
        expected = reference(proto, inputs)["y"]
        np.testing.assert_array_equal(run(model, inputs)["y"], expected, strict=True)


def test_what_need_not_wait_runs_before_the_cut():
    model = load(model_of("h = MatMul(x, w)  y = Tile(h, to)  to = Concat<axis=0>(k, second)"))
    first, cut = model.first_cut(["y"], {}).following(())
    last, _ = cut.following(["+"])
    operators = [{node.operator.name for node in each.nodes} for each in (first, last)]
    assert "matmul" in operators[0] - operators[1]


def test_a_model_goes_without_waiting_for_the_garbage_collector():
    model = load(model_of(CASES["If"]))
    run(model, data(3))
    alive = weakref.ref(model)
    gc.disable()
    try:
        imported.cache_clear()
        del model
        assert alive() is None
    finally:
        gc.enable()
