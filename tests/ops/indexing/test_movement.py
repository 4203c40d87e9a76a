"""Operators that move or convert data, whose results are exact."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import strategies as st

from ops.strategies import (
    axes_of,
    examples,
    mostly,
    out_dtypes,
    shapes,
    short_sizes,
    slices_of,
    some_of,
)
from ops.values import BYTES, DTYPES, FLOATS, WIDE_INTEGERS, Normal, Uniform, full_range

dtypes = st.sampled_from(DTYPES)
ITEM_SIZES = ["uint8", "bfloat16", "float32", "int64"]


def numbered(shape, dtype):
    """Fills every bit of an integer, so that a detour through float32 would show."""
    item = Normal(shape, dtype) if dtype in FLOATS else full_range(shape, dtype)
    return item.sample(np.random.default_rng(0))


@examples(40)
def test_embedding_matches_numpy(ops, data):
    shape = data.draw(shapes(1, 3).filter(lambda shape: shape[0]))
    index_dtype = data.draw(st.sampled_from([*WIDE_INTEGERS, *BYTES]))
    ids = Uniform(data.draw(shapes(max_rank=2)), index_dtype, 0, shape[0])
    inputs = {"table": Normal(shape, data.draw(dtypes)), "ids": ids}
    attrs = {"out_dtype": data.draw(out_dtypes)}
    ops.check("embedding", inputs, attrs, resident=data.draw(some_of(list(inputs))))


def test_ids_may_be_a_bare_list_or_number(ops):
    for ids in [[4, 0], [4, 1]], 3, []:
        ops.check("embedding", {"table": Normal((5, 3)), "ids": ids})


@examples(25)
def test_reshape_matches_numpy(ops, data):
    shape = data.draw(shapes())
    target = list(data.draw(st.permutations([*shape, 1]) | st.just([math.prod(shape)])))
    if 0 not in shape and data.draw(st.booleans()):
        target[data.draw(axes_of(target))] = -1
    attrs = {"shape": target, "out_dtype": data.draw(out_dtypes)}
    ops.check("reshape", {"x": Normal(shape, data.draw(dtypes))}, attrs)


def test_reshape_to_rank_0(ops):
    ops.check("reshape", {"x": Normal((1, 1))}, {"shape": []})


@examples(50)
def test_transpose_matches_numpy(ops, data):
    shape = data.draw(shapes(max_rank=5))
    first = data.draw(st.sampled_from([0, -len(shape)]))
    axes = data.draw(st.permutations(range(first, first + len(shape))) | st.none())
    attrs = {"axes": axes, "out_dtype": data.draw(out_dtypes)}
    ops.check("transpose", {"x": Normal(shape, data.draw(dtypes))}, attrs)


@examples(80)
def test_slice_follows_pythons_rules(ops, data):
    shape = data.draw(shapes(min_rank=1))
    attrs = data.draw(slices_of(shape)) | {"out_dtype": data.draw(out_dtypes)}
    ops.check("slice", {"x": Normal(shape, data.draw(dtypes))}, attrs)


@examples(50)
def test_concat_matches_numpy(ops, data):
    shape, dtype = list(data.draw(shapes(min_rank=1))), data.draw(dtypes)
    axis, xs = data.draw(st.none() | axes_of(shape)), []
    for size in data.draw(st.lists(short_sizes, min_size=1, max_size=4)):
        shape[axis or 0] = size
        xs.append(Normal(tuple(shape), data.draw(mostly(dtype, dtypes))))
    ops.check("concat", {"xs": xs}, {"axis": axis, "out_dtype": data.draw(out_dtypes)})


@pytest.mark.parametrize("dtype", ITEM_SIZES)
@pytest.mark.parametrize("shape", [(1, 259, 263), (37, 41, 43), (3, 10_007, 2)], ids=str)
def test_data_moves_exactly_across_blocks_and_threads(everywhere, shape, dtype):
    x = numbered(shape, dtype)
    for axes in (0, 2, 1), (1, 0, 2), (2, 1, 0):
        everywhere.gives("transpose", {"x": x}, {"axes": list(axes)}, out=x.transpose(axes))
    backwards = {"starts": [1, -1], "ends": [-1, -999], "axes": [1, 2], "steps": [2, -1]}
    everywhere.gives("slice", {"x": x}, backwards, out=x[:, 1:-1:2, ::-1])
    xs = [x, x[..., :1]]
    everywhere.gives("concat", {"xs": xs}, {"axis": 2}, out=np.concatenate(xs, 2))
    ids = np.arange(shape[1] * 2) * 7 % shape[1]
    everywhere.gives("embedding", {"table": x[0], "ids": ids}, out=x[0][ids])


@pytest.mark.parametrize("source", DTYPES)
def test_cast_matches_astype(everywhere, source):
    rng = np.random.default_rng(0)
    for target in DTYPES:
        if source in FLOATS:
            x = Uniform((2100,), source, 0 if target == "uint8" else -120, 120).sample(rng)
            x[::7] = 0
        else:
            x = rng.random(2100) > 0.5 if source == "bool" else numbered((2100,), source)
        with np.errstate(over="ignore"):
            everywhere.gives("cast", {"x": x}, {"dtype": target}, out=x.astype(target))


def test_cast_to_an_integer_truncates_and_saturates(everywhere):
    for source, target in itertools.product(["float32", "float64"], BYTES + WIDE_INTEGERS):
        low, high = np.iinfo(target).min, np.iinfo(target).max
        x = np.array([np.nan, np.inf, -np.inf, 1e30, -1e30, high + 1.0, 2.9, -0.9] * 5, source)
        want = np.array([0, high, low, high, low, high, 2, 0] * 5, target)
        everywhere.gives("cast", {"x": x}, {"dtype": target}, out=want)


def test_cast_to_bool_is_true_for_all_but_zero(everywhere):
    x = np.array([np.nan, -np.inf, 1e-30, 0.5, 256, 0.0, -0.0] * 5, "float32")
    everywhere.gives("cast", {"x": x}, {"dtype": "bool"}, out=x != 0)
    x = np.array([2**40, 256, 0], "int64")
    everywhere.gives("cast", {"x": x}, {"dtype": "bool"}, out=x != 0)


@pytest.mark.parametrize("shape", [(), (0, 3)], ids=str)
def test_cast_keeps_rank_0_and_empty_shapes(ops, shape):
    ops.gives("cast", {"x": np.ones(shape)}, {"dtype": "int8"}, out=np.ones(shape, "int8"))
