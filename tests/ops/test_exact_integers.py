"""int32 and int64 tensors keep every digit. With an integer out_dtype, so do any integers."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from kernelserve_client import Program, SparseRows

BIG = 2**60 + 1
LATE, EARLY = 1_700_000_000_123, 1_700_000_000_000

CASES = {
    "subtract": ({"x": [LATE], "y": [EARLY]}, {}, [123]),
    "add": ({"x": [BIG, -BIG], "y": LATE}, {"activation": "relu"}, [BIG + LATE, 0]),
    "multiply": (
        {"x": [3_000_000_001, BIG], "y": [3_000_000_001]},
        {},
        [3_000_000_001**2, 2**63 - 1],
    ),
    "divide": ({"x": [3 * BIG, 5, 7], "y": [3, 2, 2]}, {}, [BIG, 2, 4]),
    "maximum": ({"x": [BIG], "y": [BIG - 1]}, {}, [BIG]),
    "minimum": ({"x": [BIG + 1], "y": [BIG]}, {}, [BIG]),
    "relu": ({"x": [BIG, -BIG]}, {}, [BIG, 0]),
    "reduce_sum": ({"x": [[BIG, 2]]}, {"axis": 1}, [BIG + 2]),
    "reduce_mean": ({"x": [[BIG, BIG + 2]]}, {"axis": 1}, [BIG + 1]),
    "matmul": ({"x": [[BIG, 1]], "y": [2, 3], "bias": [1], "residual": [2]}, {}, [2 * BIG + 6]),
    "mul": ({"x": [[BIG, 1]], "y": [[2], [3]]}, {}, [[2 * BIG + 3]]),
    "axpy": ({"x": [1, BIG], "y": [BIG, 1]}, {"alpha": 3}, [BIG + 3, 3 * BIG + 1]),
    "sgd": ({"param": [BIG], "grad": [LATE]}, {"learning_rate": 2}, [BIG - 2 * LATE]),
    "sum": ({"xs": [[BIG], [1], [1]]}, {}, [BIG + 2]),
    "concat": ({"xs": [[BIG], [1]]}, {}, [BIG, 1]),
    "transpose": ({"x": [[BIG, 1]]}, {}, [[BIG], [1]]),
    "embedding": ({"table": [1, BIG], "ids": [1]}, {}, [BIG]),
    "cast": ({"x": [BIG]}, {}, [BIG]),
}


def as_arrays(inputs):
    return {k: list(map(np.array, v)) if k == "xs" else np.array(v) for k, v in inputs.items()}


@pytest.mark.parametrize("op", CASES)
def test_arrays_lists_and_numbers_are_exact_in_calls_and_programs(everywhere, ks, op):
    inputs, attrs, expected = CASES[op]
    attrs = attrs | {"out_dtype": "int64"}
    for sent in inputs, as_arrays(inputs):
        everywhere.gives(op, sent, attrs, out=np.array(expected))
        captured = Program()
        captured.output(out=captured.call(op, sent, attrs))
        assert ks.run(captured).out.tolist() == expected
    if "xs" not in inputs:
        named = Program()
        named.output(out=named.call(op, {name: named.input(name) for name in inputs}, attrs))
        assert ks.run(named, inputs).out.tolist() == expected


@pytest.mark.parametrize("op", sorted(CASES.keys() - {"divide", "reduce_mean", "cast"}))
def test_int64_is_exact_by_default(ops, ks, op):
    inputs, attrs, expected = CASES[op]
    ops.gives(op, as_arrays(inputs), attrs, out=np.array(expected))
    p = Program()
    p.output(out=p.call(op, as_arrays(inputs), attrs))
    assert ks.run(p).out.tolist() == expected


ODD = np.int32([2**24 + 1])
DEFAULTS = [
    ("add", {"x": ODD, "y": 2}, {}, np.int32([2**24 + 3])),
    ("add", {"x": 2.0, "y": ODD}, {}, np.int32([2**24 + 3])),
    ("add", {"x": ODD, "y": BIG}, {}, np.int64([BIG + 2**24 + 1])),
    ("add", {"x": ODD, "y": np.int64([2])}, {}, np.int64([2**24 + 3])),
    ("add", {"x": np.uint8([2]), "y": ODD}, {}, np.int32([2**24 + 3])),
    ("multiply", {"x": ODD, "y": np.array([True])}, {}, ODD),
    ("multiply", {"x": ODD, "y": ODD}, {}, np.int32([2**31 - 1])),
    ("clip", {"x": ODD, "min": 0, "max": 2**24 + 3}, {}, ODD),
    ("where", {"condition": [1, 0], "x": ODD, "y": -1}, {}, np.int32([2**24 + 1, -1])),
    ("concat", {"xs": [ODD, np.array([BIG])]}, {}, np.int64([2**24 + 1, BIG])),
    ("pad", {"x": ODD, "value": 2**24 + 3}, {"pad": [0, 1]}, np.int32([2**24 + 1, 2**24 + 3])),
    ("max_pool", {"x": ODD.reshape(1, 1, 1)}, {}, ODD.reshape(1, 1, 1)),
    # What stays float.
    ("add", {"x": ODD, "y": 2}, {"out_dtype": "float32"}, np.float32([2**24 + 2])),
    ("add", {"x": np.int64([1]), "y": 0.5}, {}, np.float32([1.5])),
    ("add", {"x": np.int64([1]), "y": [2]}, {}, np.float32([3])),
    ("add", {"x": np.int64([0]), "y": 0}, {"activation": "sigmoid"}, np.float32([0.5])),
    ("add", {"x": np.int64([1]), "y": 2}, {"x_scale": 0.5}, np.float32([2.5])),
    ("add", {"x": np.int8([1]), "y": 2}, {}, np.float32([3])),
    ("add", {"x": 1, "y": 2}, {}, np.float32(3)),
    ("divide", {"x": np.int64([1]), "y": 2}, {}, np.float32([0.5])),
    ("pow", {"x": np.int64([2]), "y": -1}, {}, np.float32([0.5])),
    ("reduce_mean", {"x": np.int64([1, 2])}, {}, np.float32(1.5)),
    ("reduce_sum", {"x": np.array([True, True])}, {}, np.float32(2)),
]


@pytest.mark.parametrize(("op", "inputs", "attrs", "expected"), DEFAULTS)
def test_the_default_dtype_is_the_same_in_calls_and_programs(ks, op, inputs, attrs, expected):
    p = Program()
    p.output(out=p.call(op, inputs, attrs))
    for result in ks.call(op, inputs, attrs), ks.run(p):
        assert_array_equal(result.out, expected, strict=True)


def test_a_counter_passes_what_float32_can_count(ks):
    seen, step = ks.variable("exact.counter", np.array(BIG)), Program()
    step.assign(seen, step.add(seen, step.input("by")) + 1)
    ks.run(step, {"by": 2**24 + 1})
    assert seen.read() == BIG + 2**24 + 2
    assert ks.subtract(seen, BIG).out == 2**24 + 2


def test_a_number_that_is_both_added_and_stored_keeps_its_digits(ks):
    last, p = ks.variable("exact.last", np.array(0)), Program()
    now = p.input("now")
    p.output(out=now - last)
    p.assign(last, now)
    assert (ks.run(p, {"now": BIG}).out, last.read()) == (BIG, BIG)


def test_a_whole_input_is_exact_beside_integers_that_a_step_made(ks):
    p = Program()
    p.output(out=p.argmax(p.input("x")) + p.input("offset"))
    assert ks.run(p, {"x": np.float32([0, 1]), "offset": BIG}).out == BIG + 1


def test_a_whole_number_still_gets_its_gradient(ks):
    p = Program()
    factor = p.input("factor")
    p.output(out=p.gradients(p.reduce_mean(factor * np.array([1, 2])), [factor])[0])
    assert ks.run(p, {"factor": 2}).out == 1.5


def test_narrow_integers_and_bools_add_up_exactly(everywhere):
    pixels = np.full(150_529, 201, np.uint8)
    everywhere.gives(
        "reduce_sum", {"x": pixels}, {"out_dtype": "int32"}, out=np.int32(150_529 * 201)
    )
    flags = np.ones(2**24 + 1, bool)
    everywhere.gives("reduce_sum", {"x": flags}, {"out_dtype": "int64"}, out=np.int64(2**24 + 1))
    x, y = np.full((1, 4097), 251, np.uint8), np.full((4097, 1), 253, np.uint8)
    total = np.int32([[4097 * 251 * 253]])
    everywhere.gives("matmul", {"x": x, "y": y}, {"out_dtype": "int32"}, out=total)


def test_sparse_rows_are_exact_too(ks):
    rows, exact = SparseRows([2, 0, 2], [[BIG], [1], [2]], 3), {"out_dtype": "int64"}
    merged = ks.sum([rows, rows], **exact).out
    assert (merged.rows.tolist(), merged.values.tolist()) == ([0, 2], [[2], [2 * BIG + 4]])
    assert ks.sum([[[BIG]] * 3, rows], **exact).out.tolist() == [[BIG + 1], [BIG], [2 * BIG + 2]]
    stepped = ks.sgd(merged, rows, learning_rate=3, **exact).out
    assert (stepped.rows.tolist(), stepped.values.tolist()) == ([0, 2], [[-1], [-BIG - 2]])
    assert ks.axpy(rows, [[7]] * 3, out_dtype="int8").out.tolist() == [[8], [7], [127]]


def test_floats_fractions_and_numbers_that_do_not_fit_go_as_before(ks):
    assert ks.multiply([3, 5], 0.5, out_dtype="int32").out.tolist() == [2, 2]
    assert ks.axpy([3], [0], alpha=0.5, out_dtype="int32").out.tolist() == [2]
    assert ks.cast([300, -2], dtype="uint8").out.tolist() == [255, 0]
    assert ks.cast([3e9], dtype="int32").out.tolist() == [2**31 - 1]
