"""Hypothesis strategies for shapes, dtypes and attributes."""

import os

import numpy as np
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ops.values import ACTIVATIONS, FLOATS, WIDE_INTEGERS, Shuffled, lstm_inputs

# OPS_EXAMPLES=1000 makes a deep run: that many examples for each test, on every code path.
DEEP_EXAMPLES = int(os.environ.get("OPS_EXAMPLES", 0))


def examples(count):
    """Runs a test on `count` seeded examples, which it draws from its `data` argument."""
    seeded = settings(
        max_examples=DEEP_EXAMPLES or count,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=[HealthCheck.too_slow],
        report_multiple_bugs=False,
    )
    return lambda test: seeded(given(data=st.data())(test))


short_sizes = st.sampled_from([2, 3, 1, 4, 5, 2, 3, 1, 4, 7, 3, 0])
sizes = st.sampled_from([3, 1, 2, 31, 32, 33, 5, 8, 9, 15, 16, 17, 65, 0])
float_dtypes = st.sampled_from(FLOATS)
number_dtypes = st.sampled_from([*FLOATS, *FLOATS[:2], *WIDE_INTEGERS, "bool"])
out_dtypes = st.sampled_from([None] * 6 + FLOATS)
# For the operators that refuse to compute in float64.
narrow_out_dtypes = out_dtypes.filter(lambda dtype: dtype != "float64")
activations = st.none() | st.sampled_from(ACTIVATIONS)


@st.composite
def shapes(draw, min_rank=0, max_rank=4):
    """Short dimensions, of which one may be about as long as a vector register or two."""
    shape = draw(st.lists(short_sizes, min_size=min_rank, max_size=max_rank))
    if shape and draw(st.booleans()):
        shape[draw(st.integers(0, len(shape) - 1))] = draw(sizes)
    return tuple(shape)


def axis_of(shape):
    return st.integers(-len(shape), len(shape) - 1)


@st.composite
def broadcastable_to(draw, shape):
    kept = shape[draw(st.integers(0, len(shape))) :]
    return tuple(draw(st.sampled_from([size, size, 1])) for size in kept)


@st.composite
def operand_shapes(draw):
    """Shapes of x and y, either or both of which broadcast, and the `axis` that aligns them."""
    shape = draw(shapes(max_rank=5))
    longer = tuple(draw(st.sampled_from([size, size, 1])) for size in shape)
    start = draw(st.integers(0, len(shape)))
    end = draw(st.just(len(shape)) | st.integers(start, len(shape)))
    shorter = tuple(draw(st.sampled_from([size, size, 1])) for size in shape[start:end])
    axis = draw(st.sampled_from([None, -1, start])) if end == len(shape) else start
    return (*draw(st.permutations([longer, shorter])), axis)


@st.composite
def mostly(draw, usual, others):
    """`usual` three times in four, since inputs of one dtype take the fastest paths."""
    return draw(others) if draw(st.integers(0, 3)) == 3 else usual


def some_of(names):
    return st.lists(st.sampled_from(names), unique=True)


def outputs_among(names):
    return st.none() | st.lists(st.sampled_from(names), unique=True, min_size=1)


def axes_of(shape):
    return st.integers(-len(shape), len(shape) - 1)


@st.composite
def reduction_axes(draw, shape):
    if not shape or draw(st.integers(0, 4)) == 4:
        return None
    several = st.lists(axes_of(shape), min_size=1, unique_by=lambda axis: axis % len(shape))
    return draw(several | axes_of(shape))


@st.composite
def slices_of(draw, shape):
    axes = draw(st.lists(axes_of(shape), min_size=1, unique_by=lambda axis: axis % len(shape)))
    bounds = st.integers(-4, 4) | st.sampled_from([-40, 40, 17, 2**63 - 1, -(2**63)])
    steps = st.sampled_from([1, 1, -1, 2, -2, 3, 50])
    attrs = {"starts": [], "ends": [], "steps": []}
    for _ in axes:
        step = draw(steps)
        whole = (0, 99) if step > 0 else (-1, -99)
        attrs["starts"].append(draw(st.just(whole[0]) | bounds))
        attrs["ends"].append(draw(st.just(whole[1]) | bounds))
        attrs["steps"].append(step)
    if draw(st.integers(0, 3)) < 3:
        attrs["axes"] = axes
    if set(attrs["steps"]) == {1}:
        del attrs["steps"]
    return attrs


@st.composite
def matmul_shapes(draw):
    """Shapes of x, y and their product, and the transposing attributes."""
    m, k, n = draw(sizes), draw(sizes), draw(sizes)
    batch = tuple(draw(st.lists(short_sizes, max_size=2)))
    operands, attrs = [], {}
    for name, matrix in ("x", (m, k)), ("y", (k, n)):
        if draw(st.integers(0, 5)) == 5:
            operands.append((k,))
        else:
            operands.append((*draw(broadcastable_to(batch)), *matrix))
            attrs[f"transpose_{name}"] = draw(st.booleans())
    product = np.matmul(*(np.zeros(shape) for shape in operands)).shape
    for index, name in enumerate("xy"):
        if attrs.get(f"transpose_{name}"):
            *outer, rows, columns = operands[index]
            operands[index] = (*outer, columns, rows)
    return *operands, product, attrs


@st.composite
def mul_shapes(draw):
    """Shapes of x and y, which may factor the inner size differently, and the attributes."""
    rows, inner, columns = (draw(shapes(1, 2)) for _ in range(3))
    y_inner = draw(st.sampled_from([inner, inner[::-1], (int(np.prod(inner)),)]))
    attrs = {"x_num_col_dims": len(rows), "y_num_col_dims": len(y_inner)}
    return rows + inner, y_inner + columns, {key: n for key, n in attrs.items() if n > 1}


@st.composite
def lstm_problems(draw, dtype="float32", weight_dtype="float32"):
    """Inputs and attributes: packed or padded, ragged or even, with any of the optional inputs."""
    batch, steps, features = draw(short_sizes), draw(short_sizes), draw(sizes)
    lengths = draw(st.lists(st.integers(0, steps), min_size=batch, max_size=batch))
    layout, ragged = draw(st.sampled_from(["packed", "time", "batch"])), draw(st.booleans())
    outer = {"packed": (sum(lengths),), "time": (steps, batch), "batch": (batch, steps)}[layout]
    batch = 1 if layout == "packed" and not ragged else batch
    inputs = lstm_inputs((*outer, features), batch, draw(sizes), dtype, weight_dtype)
    for name in draw(some_of(["bias", "peepholes", "h0", "c0"])):
        del inputs[name]
    if ragged:
        inputs["lengths"] = Shuffled(tuple(lengths), draw(st.sampled_from(WIDE_INTEGERS)))
    attrs = {
        "batch_first": layout == "batch",
        "reverse": draw(st.booleans()),
        "gate_order": draw(st.sampled_from([None, "ifco", "cifo", "iofc"])),
    }
    return inputs, attrs
