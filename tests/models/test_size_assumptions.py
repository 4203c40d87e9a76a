"""What a graph assumes about its sizes holds only for the calls that it was checked for."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from kernelserve_client import InvalidRequest, Program
from onnx_models import parse, reference
from runtime.support import integers

# The window makes the length at least 7, and so `capped` 5, but only where it is needed.
FILTER = "filtered = Conv(x, window)"
SCALE = """shape = Shape(x)  length = Gather(shape, two)  capped = Min(length, five)
    count = Cast<to=1>(capped)  scaled = Mul(x, count)"""
WINDOW = {"window": np.ones((1, 1, 7), np.float32), "two": 2, "five": 5}
POSITIONS = {"zero": 0, "one": 1, "table": integers(8, 4)}
PLACE = """shape = Shape(text)  count = Gather(shape, one)  places = Range(zero, count, one)
    placed = Gather(table, places)  query = Add(text, placed)"""


def load(ks, model):
    return ks.load(model.SerializeToString())


def ones(length):
    return np.ones((1, 1, length), np.float32)


def test_one_branch_does_not_simplify_another(ks):
    text = f"""(float[1, 1, t] x, bool smooth) => (float[] y) {{
        y = If(smooth) <then_branch = a () => (float[] filtered) {{ {FILTER} }},
                        else_branch = b () => (float[] scaled) {{ {SCALE} }}>
    }}"""
    model = load(ks, parse(text, **WINDOW))
    ks.run_model(model, {"x": ones(9), "smooth": True})
    assert_array_equal(ks.run_model(model, {"x": ones(2), "smooth": False}).y, 2 * ones(2))


def test_an_output_that_is_not_asked_for_simplifies_no_other(ks):
    text = f"(float[1, 1, t] x) => (float[] filtered, float[] scaled) {{ {FILTER} {SCALE} }}"
    model, p = load(ks, parse(text, **WINDOW)), Program()
    p.output(scaled=p.run_model(model, {"x": p.input("x", "float32", [1, 1, "n"])}).scaled)
    for length in 9, 2, 7, 3:
        x = ones(length)
        assert_array_equal(ks.run_model(model, {"x": x}, ["scaled"]).scaled, min(length, 5) * x)
        assert_array_equal(ks.run(p, {"x": x}).scaled, min(length, 5) * x)
    with pytest.raises(InvalidRequest, match="filtered"):
        ks.run_model(model, {"x": ones(2)})


def test_a_table_of_positions_limits_only_what_reads_it(ks):
    text = f"""(float[1, t, 4] text, float[1, t, 4] other) => (float[] y, float[] key) {{
        {PLACE}  key = Transpose<perm=[0, 2, 1]>(other)  y = MatMul(query, key)
    }}"""
    model, p = load(ks, proto := parse(text, **POSITIONS)), Program()
    declared = {name: p.input(name, "float32", [1, name, 4]) for name in model.inputs}
    p.output(y=p.run_model(model, declared).y)
    inputs = {"text": integers(1, 3, 4), "other": (long := integers(1, 20, 4))}
    for result in ks.run_model(model, inputs), ks.run(p, inputs):
        assert_array_equal(result.y, reference(proto, inputs)["y"])

    inputs["text"] = long
    assert ks.run_model(model, inputs, ["key"]).key.shape == (1, 4, 20)
    for run, what in (ks.run_model, model), (ks.run, p):
        with pytest.raises(InvalidRequest, match=r"'text' is too long.*at most 8"):
            run(what, inputs)


def test_a_table_may_be_empty(ks):
    text = """(float[n] x, float[m] table) => (int64[] y) {
        length = Shape(x)  cut = Slice(table, zero, length)  sum = Add(x, cut)  y = Shape(sum)
    }"""
    model = load(ks, proto := parse(text, zero=[0]))
    for rows in 3, 0:
        inputs = {"x": integers(1), "table": integers(rows)}
        assert_array_equal(ks.run_model(model, inputs).y, reference(proto, inputs)["y"])


def test_sizes_of_one_name_that_must_differ_are_named_apart(ks):
    text = """(float[n, t, 4] x, float[n, t, 4] other) => (float[] y) {
        longer = Pad(x, pads)  y = Concat<axis=2>(longer, other)
    }"""
    model = load(ks, proto := parse(text, pads=[0, 1, 0, 0, 0, 0]))
    assert model.inputs["other"]["shape"] == ["n", "other[1]", 4]
    inputs = {"x": integers(2, 3, 4), "other": integers(2, 4, 4)}
    assert_array_equal(ks.run_model(model, inputs).y, reference(proto, inputs)["y"])


def test_a_weight_is_kept_for_a_branch_that_only_unequal_sizes_take(ks):
    text = """(float[n, 64] x, float[n] other) => (float[] y) {
        a = Shape<end=1>(x)  b = Shape(other)  same = Equal(a, b)
        y = If(same) <then_branch = p () => (float[] c) { c = MatMul(x, w) },
                      else_branch = q () => (float[] d) { d = Add(x, w) }>
    }"""
    model = load(ks, proto := parse(text, w=integers(64, 64)))
    for length in 1, 2:
        inputs = {"x": integers(1, 64), "other": integers(length)}
        assert_array_equal(ks.run_model(model, inputs).y, reference(proto, inputs)["y"])


@pytest.mark.parametrize(
    ("declared", "body", "shape"),
    [
        ("[1, 3]", "y = Relu(x)", ["n", 3]),
        ("[m, k]", "y = Relu(x)", ["n", 3]),
        ("[3]", "y = Relu(x)", ["n", 3]),
        ("[n, 3]", "y = Concat<axis=0>(x, x)", [-1, 3]),
        ("[twice, 6]", "y = Concat<axis=0>(x, x)", ["twice", 3]),
        ("[2, 3]", "y = Squeeze(x)", [-1, 3]),
        ("[2, 3]", "y = Reshape(x, to)", [-1, -1]),
    ],
)
def test_an_outputs_shape_is_inferred_and_not_repeated(ks, declared, body, shape):
    model = load(ks, parse(f"(float[n, 3] x, int64[2] to) => (float{declared} y) {{ {body} }}"))
    assert model.outputs["y"]["shape"] == shape


@pytest.mark.parametrize("versions", [(11, 13), (13, 11)])
def test_the_highest_opset_counts(ks, versions):
    proto = parse("(float[1, 2, 4] x) => (float[] y) { y = Softmax(x) }", versions[0])
    proto.opset_import.add(domain="ai.onnx", version=versions[1])
    y = ks.run_model(load(ks, proto), {"x": np.zeros((1, 2, 4), np.float32)}).y
    assert_array_equal(y, 0.25)
