"""axpy, sgd and sum, on dense tensors and on sparse rows."""

import numpy as np
import pytest
from hypothesis import strategies as st

from ops.strategies import (
    examples,
    float_dtypes,
    mostly,
    number_dtypes,
    out_dtypes,
    shapes,
    sizes,
    some_of,
)
from ops.values import WIDE_INTEGERS, Normal, Shuffled, Uniform, sparse_rows

NAMES = {"axpy": ("x", "y", "alpha"), "sgd": ("grad", "param", "learning_rate")}
rates = st.sampled_from([0.1, 1, -2.5, 0])
tables = shapes(min_rank=1, max_rank=3).filter(lambda shape: shape[0])


def check_update(ops, op, change, target, rate=0.3, out_dtype=None, **options):
    change_name, target_name, rate_name = NAMES[op]
    inputs = {change_name: change, target_name: target}
    ops.check(op, inputs, {rate_name: rate, "out_dtype": out_dtype}, **options)


def rows_of(shape, dtypes):
    return st.builds(sparse_rows, sizes, st.just(shape), dtypes, st.sampled_from(WIDE_INTEGERS))


@pytest.mark.parametrize("op", NAMES)
@examples(30)
def test_dense_update_matches_numpy(ops, op, data):
    shape, dtype = data.draw(shapes()), data.draw(number_dtypes)
    change, target = Normal(shape, data.draw(mostly(dtype, number_dtypes))), Normal(shape, dtype)
    resident = data.draw(some_of(NAMES[op][:2]))
    check_update(
        ops, op, change, target, data.draw(rates), data.draw(out_dtypes), resident=resident
    )


def test_alpha_defaults_to_one(ops):
    ops.check("axpy", {"x": [1, 2], "y": [0.5, 4]})


@pytest.mark.parametrize("op", NAMES)
@examples(40)
def test_sparse_rows_add_up_into_a_dense_tensor(ops, op, data):
    shape, dtype = data.draw(tables), data.draw(float_dtypes)
    change = data.draw(rows_of(shape, mostly(dtype, number_dtypes)))
    rate, out_dtype = data.draw(rates), data.draw(out_dtypes)
    check_update(ops, op, change, Normal(shape, dtype), rate, out_dtype, resident=NAMES[op][1:2])


@examples(40)
def test_sparse_param_has_its_rows_looked_up_and_keeps_its_order(ops, data):
    ids = tuple(data.draw(st.lists(st.integers(0, 999), unique=True, max_size=40)))
    touched = tuple(data.draw(st.lists(st.sampled_from(ids), max_size=40))) if ids else ()
    row, dtype = data.draw(shapes(max_rank=2)), data.draw(float_dtypes)
    param, grad = (
        {"rows": Shuffled(rows), "values": Normal((len(rows), *row), dtype), "height": 1000}
        for rows in (ids, touched)
    )
    check_update(ops, "sgd", grad, param, data.draw(rates), data.draw(out_dtypes))


@examples(30)
def test_sum_of_dense_tensors_matches_numpy(ops, data):
    shape, dtype = data.draw(shapes()), data.draw(number_dtypes)
    count = data.draw(st.sampled_from([2, 1, 3, 16, 17, 33]))
    xs = [Normal(shape, dtype)] * (count - 1) + [
        Normal(shape, data.draw(mostly(dtype, number_dtypes)))
    ]
    ops.check("sum", {"xs": xs}, {"out_dtype": data.draw(out_dtypes)})


@examples(70)
def test_sum_is_sparse_sorted_and_unique_unless_an_input_is_dense(ops, data):
    shape, dtypes = data.draw(tables), mostly(data.draw(float_dtypes), number_dtypes)
    xs = data.draw(st.lists(rows_of(shape, dtypes), min_size=1, max_size=4))
    xs += data.draw(st.lists(st.builds(Normal, st.just(shape), dtypes), max_size=2))
    ops.check("sum", {"xs": data.draw(st.permutations(xs))}, {"out_dtype": data.draw(out_dtypes)})


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("count", "shape"), [(1500, (700, 65)), (20, (9, 4099)), (30_000, (70_000,)), (3000, (2, 17))]
)
def test_updates_are_right_across_blocks_and_threads(everywhere, count, shape, dtype):
    rows, dense = sparse_rows(count, shape, dtype), Normal(shape, dtype)
    options = {"terms": count / shape[0], "calls": 1}
    check_update(everywhere, "sgd", rows, dense, **options)
    check_update(everywhere, "axpy", dense, dense, calls=1)
    everywhere.check("sum", {"xs": [rows, rows]}, **options)
    everywhere.check("sum", {"xs": [dense, rows, dense]}, **options)


@pytest.mark.parametrize("height", [2**31 + 5, 2**40, 2**62 - 1])
def test_sparse_rows_cost_nothing_for_their_height(ops, height):
    ids = Uniform((300,), "int64", 0, height).sample(np.random.default_rng(0))
    ids = np.append(ids, [height - 1, 0, height - 1])
    rows = {"rows": ids, "values": np.ones((303, 2), "float32"), "height": height}
    unique, counts = np.unique(ids, return_counts=True)
    for where, got in ops.call("sum", {"xs": [rows]}).items():
        assert got["out"]["rows"].tolist() == unique.tolist(), where
        assert got["out"]["values"].tolist() == [[count] * 2 for count in counts], where


def test_rows_may_be_a_bare_list(ops):
    grad = {"rows": [2, 0, 2], "values": Normal((3, 4)), "height": 3}
    check_update(ops, "sgd", grad, Normal((3, 4)))
