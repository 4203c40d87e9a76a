"""Gathering, scattering, top_k, pad, broadcast_to and range, which are exact for every dtype."""

import numpy as np
import pytest
from hypothesis import strategies as st

from kernelserve.errors import ServiceError
from ops import graphs
from ops.refusals import refusal
from ops.strategies import axis_of, broadcastable_to, examples, shapes
from ops.values import DTYPES, FLOATS, edge_values, ones, tensor

dtypes = st.sampled_from(DTYPES)
index_dtypes = st.sampled_from(["int64", "int32"])
REDUCTIONS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}
reductions = st.sampled_from(["none", *REDUCTIONS])
PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def gives(ops, op, inputs, attrs, **wanted):
    """Unless it is asked for, float64 comes back as float32."""
    if inputs["x"].dtype == "float64":
        attrs = attrs | {"out_dtype": "float64"}
    ops.gives(op, inputs, attrs, **wanted)


def indices_into(size, shape, dtype="int64"):
    return np.asarray(np.random.default_rng(1).integers(-np.asarray(size), size, shape), dtype)


def scattered(x, places, updates, reduction):
    """`places` has an array of indices for each leading dimension of x."""
    wide = "float32" if x.dtype.name.endswith("16") else x.dtype
    out, updates = x.astype(wide), updates.astype(wide)
    if reduction == "none":
        for at in np.ndindex(places[0].shape):
            out[tuple(place[at] for place in places)] = updates[at]
    else:
        with np.errstate(all="ignore"):
            REDUCTIONS[reduction].at(out, places, updates)
    with np.errstate(over="ignore"):
        return out.astype(x.dtype)


def top_k(x, k, axis=-1, largest=True):
    comparable = x.astype("float64") if x.dtype.name in FLOATS else x
    ranks = np.unique(comparable, return_inverse=True)[1].reshape(x.shape)
    indices = np.argsort(-ranks if largest else ranks, axis, kind="stable").take(range(k), axis)
    return {"values": np.take_along_axis(x, indices, axis), "indices": indices}


def padded(x, pairs, mode, value=0):
    if mode == "constant":  # a pad may then crop what the other end has added
        x = np.pad(x, np.maximum(pairs, 0), constant_values=np.asarray(value, x.dtype))
    x = x[tuple(slice(max(-low, 0), high if high < 0 else None) for low, high in pairs)]
    return x if mode == "constant" else np.pad(x, np.maximum(pairs, 0), PAD_MODES[mode])


def last_axis_first(pairs):
    return [pad for pair in reversed(pairs) for pad in pair]


@examples(80)
def test_gather_is_numpys_take(ops, data):
    x = tensor(data.draw(shapes(min_rank=1)), data.draw(dtypes))
    axis = data.draw(axis_of(x.shape))
    shape = data.draw(shapes(max_rank=2)) if x.shape[axis] else (0,)
    indices = indices_into(x.shape[axis], shape, data.draw(index_dtypes))
    gives(ops, "gather", {"x": x, "indices": indices}, {"axis": axis}, out=x.take(indices, axis))


@pytest.mark.parametrize(
    ("shape", "count"), [((1, 500, 384), 301), ((7, 1000, 1), 9001), ((1, 3, 70_001), 2)]
)
def test_gather_is_right_across_threads(everywhere, shape, count):
    x, indices = tensor(shape), indices_into(shape[1], (count,))
    everywhere.gives("gather", {"x": x, "indices": indices}, {"axis": 1}, out=x[:, indices])


@examples(100)
def test_elements_are_gathered_and_scattered_along_an_axis(ops, data):
    x = tensor(data.draw(shapes(min_rank=1)), data.draw(dtypes))
    axis, reduction = data.draw(axis_of(x.shape)), data.draw(reductions)
    shape = [data.draw(st.sampled_from([size, (size + 1) // 2])) for size in x.shape]
    shape[axis] = data.draw(st.sampled_from([3, 1, 9, 0])) if x.shape[axis] else 0
    indices = indices_into(x.shape[axis], shape, data.draw(index_dtypes))
    places = list(np.indices(shape))
    places[axis] = indices
    inputs = {"x": x, "indices": indices}
    gives(ops, "gather_elements", inputs, {"axis": axis}, out=x[tuple(places)])
    inputs["updates"] = tensor(shape, x.dtype.name, seed=2)
    want = scattered(x, tuple(places), inputs["updates"], reduction)
    gives(ops, "scatter_elements", inputs, {"axis": axis, "reduction": reduction}, out=want)


@examples(100)
def test_tuples_gather_and_scatter_rows(ops, data):
    batch, picks, row = (data.draw(shapes(max_rank=rank)) for rank in (2, 2, 1))
    sizes = tuple(data.draw(st.lists(st.integers(1, 4), min_size=1, max_size=3)))
    dtype, reduction = data.draw(dtypes), data.draw(reductions)
    indices = indices_into(sizes, (*batch, *picks, len(sizes)), data.draw(index_dtypes))
    places = tuple(np.moveaxis(indices, -1, 0))

    x = tensor((*batch, *sizes, *row), dtype)
    want = x[(*np.indices(batch + picks)[: len(batch)], *places)]
    gives(ops, "gather_nd", {"x": x, "indices": indices}, {"batch_dims": len(batch)}, out=want)

    x, updates = tensor(sizes + row, dtype), tensor(want.shape, dtype, seed=2)
    inputs = {"x": x, "indices": indices, "updates": updates}
    want = scattered(x, places, updates, reduction)
    gives(ops, "scatter_nd", inputs, {"reduction": reduction}, out=want)


@pytest.mark.parametrize("reduction", ["none", "add"])
def test_threads_keep_the_order_of_updates(everywhere, reduction):
    inputs = {"x": tensor((5, 600)), "indices": indices_into(5, (1100, 1))}
    inputs["updates"] = tensor((1100, 600), seed=2)
    want = scattered(inputs["x"], (inputs["indices"][:, 0],), inputs["updates"], reduction)
    everywhere.gives("scatter_nd", inputs, {"reduction": reduction}, out=want)


def test_many_elements_are_gathered_across_threads(everywhere):
    x, indices = tensor((7, 50, 301)), indices_into(50, (7, 33, 301))
    want = np.take_along_axis(x, indices, 1)
    everywhere.gives("gather_elements", {"x": x, "indices": indices}, {"axis": 1}, out=want)


@pytest.mark.parametrize("reduction", ["max", "min"])
def test_nan_wins_a_scatter_from_either_side(ops, reduction):
    inputs = {"x": np.float32([np.nan, 1]), "indices": [0, 1], "updates": np.float32([1, np.nan])}
    gives(ops, "scatter_elements", inputs, {"reduction": reduction}, out=np.float32([np.nan] * 2))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int64", "float16", "float32", "float64"])
def test_a_scattered_mean_includes_x_and_neither_overflows_nor_rounds_integers_up(ops, dtype):
    limits = np.iinfo(dtype) if "int" in dtype else np.finfo(dtype)
    sign = -1 if limits.min else 1
    x = np.array([[limits.max, 2 * sign], [5, 6], [limits.min, 1]], dtype)
    updates = np.array([[limits.max, 0], [limits.min, 2], [limits.max, 2 * sign]], dtype)
    want = x.copy()
    want[:, 1] = (4 * sign // 3, 6, 1) if "int" in dtype else (4 * sign / 3, 6, 1.5)
    inputs = {"x": x, "indices": [[0], [2], [-3]], "updates": updates}
    gives(ops, "scatter_nd", inputs, {"reduction": "mean"}, out=want)


@pytest.mark.parametrize("index", [3, -4, 2**62, -(2**63)])
@pytest.mark.parametrize("width", [1, 0])
@pytest.mark.parametrize("op", ["gather", "gather_nd", "scatter_nd"])
def test_an_index_out_of_range_is_refused_on_every_run(server, ops, op, width, index):
    inputs = {"x": ones(3, width), "indices": np.int64([[2], [-3]])}
    inputs |= {"updates": ones(2, width)} if op == "scatter_nd" else {}
    ops.call(op, inputs)
    inputs["indices"][1] = index
    refusal(server, op, ["indices", "[-3, 3)", f"element 1 is {index}"], inputs=inputs)


@examples(100)
def test_top_k_is_the_start_of_a_stable_sort(ops, data):
    shape, dtype = data.draw(shapes(min_rank=1)), data.draw(dtypes)
    x, axis = tensor(shape, dtype), data.draw(axis_of(shape))
    if x.size and data.draw(st.booleans()):  # many ties
        x = np.random.default_rng(0).choice(x.ravel()[:3], shape)
    k, largest = data.draw(st.integers(0, shape[axis])), data.draw(st.booleans())
    attrs = {"k": k, "axis": axis, "largest": largest}
    gives(ops, "top_k", {"x": x}, attrs, **top_k(x, **attrs))


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("dtype", FLOATS)
def test_top_k_puts_nan_highest_and_takes_both_zeros_as_equal(ops, dtype, largest):
    x = np.concatenate([edge_values(dtype), -edge_values(dtype)])
    gives(ops, "top_k", {"x": x}, {"k": 18, "largest": largest}, **top_k(x, 18, largest=largest))


def test_top_k_tells_neighbouring_integers_apart(ops):
    x = np.int64([2**62, 2**62 + 1, -(2**63), 2**62 - 1])
    gives(ops, "top_k", {"x": x}, {"k": 4}, indices=np.int64([1, 0, 3, 2]))


@pytest.mark.parametrize("k", [1, 50, 3000])
def test_top_k_is_right_for_long_rows_in_any_order(everywhere, k):
    noise = tensor((5003,))
    x = np.stack([noise, np.sort(noise), -np.sort(noise), np.rint(noise), 0 * noise])
    everywhere.gives("top_k", {"x": x}, {"k": k}, **top_k(x, k))


@examples(150)
def test_pad_crops_and_then_pads_as_numpy_does(ops, data):
    x = tensor(data.draw(shapes(min_rank=1)), data.draw(dtypes))
    mode = data.draw(st.sampled_from(list(PAD_MODES))) if x.size else "constant"
    untouched, pairs = data.draw(st.integers(0, x.ndim)), []
    for size in x.shape[untouched:]:
        spare = size if mode == "constant" else size - 1
        low = data.draw(st.just(0) | st.integers(-spare, 6))
        most_cropped = spare + (low if mode == "constant" else min(low, 0))
        pairs.append((low, data.draw(st.just(0) | st.integers(-most_cropped, 6))))
    inputs = {"x": x}
    if mode == "constant" and data.draw(st.booleans()):
        inputs["value"] = tensor((), x.dtype.name, seed=2)
    want = padded(x, [(0, 0)] * untouched + pairs, mode, inputs.get("value", 0))
    gives(ops, "pad", inputs, {"pad": last_axis_first(pairs), "mode": mode}, out=want)


@pytest.mark.parametrize("mode", PAD_MODES)
@pytest.mark.parametrize("pairs", [[(0, 0), (3, 2), (-1, 4)], [(2, 1), (0, 0), (0, 0)]])
def test_pad_is_right_across_threads(everywhere, pairs, mode):
    x, attrs = tensor((3, 101, 203)), {"pad": last_axis_first(pairs), "mode": mode}
    everywhere.gives("pad", {"x": x}, attrs, out=padded(x, pairs, mode))


def test_a_bare_pad_value_takes_the_dtype_of_x(ops):
    inputs = {"x": np.int8([1]), "value": -7}
    gives(ops, "pad", inputs, {"pad": [1, 0]}, out=np.int8([-7, 1]))


@examples(50)
def test_broadcast_to_is_numpys(ops, data):
    shape = data.draw(shapes())
    x = tensor(data.draw(broadcastable_to(shape)), data.draw(dtypes))
    gives(ops, "broadcast_to", {"x": x}, {"shape": list(shape)}, out=np.broadcast_to(x, shape))


@pytest.mark.parametrize("count", [0, 1, 30_001])
@pytest.mark.parametrize(
    ("dtype", "start", "step"),
    [("int64", 2**62 + 1, -3), ("int32", -5, 7), ("float32", 1, 0.1), ("float16", 2, -0.5)],
)
def test_range_rounds_each_element_once(ops, dtype, start, step, count):
    start, step = np.array(start, dtype), np.array(step, dtype)
    want = (start.item() + step.item() * np.arange(count)).astype(dtype)
    ops.gives("range", {"start": start, "step": step}, {"count": count}, out=want)


X = {"x": ones(2, 3)}
BOOLS = {"x": ones(2, dtype="bool"), "indices": [0], "updates": ones(dtype="bool")}


@pytest.mark.parametrize(
    ("op", "inputs", "attrs", "words"),
    [
        ("gather", {**X, "indices": [0.5]}, {}, ["indices", "integers"]),
        ("gather", {**X, "indices": [0]}, {"axis": 2}, ["axis", "[2, 3]"]),
        ("gather", {"x": ones(0, 3), "indices": [0]}, {}, ["indices", "[0, 0)"]),
        ("gather_elements", {**X, "indices": [0]}, {}, ["rank", "[2, 3]", "[1]"]),
        ("gather_elements", {**X, "indices": [[0] * 4]}, {}, ["[2, 3]", "[1, 4]"]),
        ("gather_elements", {**X, "indices": [[2]]}, {}, ["[-2, 2)", "is 2"]),
        ("gather_nd", {**X, "indices": 0}, {}, ["indices", "[]"]),
        ("gather_nd", {**X, "indices": [0, 0, 0]}, {}, ["tuples of 3", "[2, 3]"]),
        ("gather_nd", {**X, "indices": [[0]]}, {"batch_dims": 1}, ["[2, 3]", "[1, 1]"]),
        ("gather_nd", {**X, "indices": [[0]]}, {"batch_dims": 2}, ["batch_dims", "[0, 2)"]),
        ("scatter_nd", {**X, "indices": [[0]], "updates": ones(3)}, {}, ["updates", "[1, 3]"]),
        ("scatter_nd", {**X, "indices": [0], "updates": np.int8([1] * 3)}, {}, ["float32", "int8"]),
        ("scatter_elements", {**X, "indices": [[-3]], "updates": [[1]]}, {}, ["[-2, 2)", "-3"]),
        ("scatter_nd", BOOLS, {"reduction": "mean"}, ["mean", "bool"]),
        ("top_k", X, {"k": 4}, ["k", "[0, 3]", "4"]),
        ("top_k", X, {"k": -1}, ["k", "-1"]),
        ("pad", X, {"pad": [1]}, ["pad", "pair", "[1]"]),
        ("pad", X, {"pad": [1] * 6}, ["pad", "[2, 3]"]),
        ("pad", X, {"pad": [-2, -2]}, ["crops", "axis 1"]),
        ("pad", X, {"pad": [-3, 1], "mode": "reflect"}, ["reflect", "axis 1"]),
        ("pad", {**X, "value": [1, 2]}, {"pad": [1, 1]}, ["value", "[2]"]),
        ("pad", {**X, "value": 1}, {"pad": [1, 1], "mode": "circular"}, ["value", "circular"]),
        ("broadcast_to", X, {"shape": [2, 1]}, ["[2, 3]", "[2, 1]"]),
        ("broadcast_to", X, {"shape": [-1, 2, 3]}, ["shape", "negative"]),
        ("range", {"start": 0, "step": 1}, {"count": -1}, ["count", "-1"]),
        ("range", {"start": np.int64([0]), "step": 0.5}, {"count": 2}, ["int64", "float32"]),
    ],
)
def test_a_mistake_is_named(server, op, inputs, attrs, words):
    refusal(server, op, words, inputs=inputs, attrs=attrs)


@pytest.mark.parametrize("size", [2**40, 2**63])
def test_a_result_too_large_is_refused(size):
    for op, inputs, attrs in [
        ("pad", X, {"pad": [size, 0]}),
        ("broadcast_to", X, {"shape": [size, 2, 3]}),
        ("range", {"start": 0, "step": 1}, {"count": size}),
    ]:
        with pytest.raises(ServiceError) as caught:
            graphs.run(op, inputs, attrs)
        assert caught.value.code == "too_large"
