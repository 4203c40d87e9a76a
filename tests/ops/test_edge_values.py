"""NaN, infinity, rounding, empty tensors: the values on which fast kernels part from NumPy."""

import numpy as np
import pytest

from kernelserve_client import Program
from ops.values import ACTIVATIONS, BINARY, FLOATS, UNARY, Normal, edge_values

HALVES = ["bfloat16", "float16"]


def poisoned(shape, *places, dtype="float32"):
    """Ordinary numbers, with NaN, infinity and minus infinity at the given places."""
    array = Normal(shape, dtype).sample(np.random.default_rng(0))
    for place, value in zip(places, [np.nan, np.inf, -np.inf], strict=False):
        array[place] = value
    return array


def around_ties(dtype):
    """The float32 midpoints of neighbouring normal numbers of `dtype`, and their own neighbours."""
    first, infinity = np.array([2.0**-14, np.inf], dtype).view("uint16")
    numbers = np.arange(first, infinity, dtype="uint16").view(dtype).astype("float64")
    ties = (numbers + np.diff(numbers, append=2 * numbers[-1] - numbers[-2]) / 2).astype("float32")
    near = [ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)]
    return np.concatenate([*near, -ties])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("op", BINARY)
def test_nan_and_infinity_pass_through_binary_operators(everywhere, op, dtype):
    x, y = np.meshgrid(edge_values(dtype), edge_values(dtype))
    everywhere.check(op, {"x": x, "y": y}, calls=1)
    everywhere.check(op, {"x": x[:1], "y": y[:, :1]}, calls=1)


@pytest.mark.parametrize("op", UNARY)
def test_nan_and_infinity_pass_through_unary_operators(everywhere, op):
    x = edge_values()[1:] if op == "relu" else edge_values()
    everywhere.check(op, {"x": np.tile(x, 5)}, calls=1)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("activation", [None, *ACTIVATIONS[1:]])
def test_nan_and_infinity_pass_through_fused_activations(everywhere, activation, dtype):
    """The inner size is odd because bfloat16 products read pairs, which could span two rows."""
    x = poisoned((19, 7), (1, 0), (7, 6), (18, 0), dtype=dtype)
    attrs = {"activation": activation}
    everywhere.check("add", {"x": x, "y": 1}, attrs, calls=1)
    everywhere.check("matmul", {"x": x, "y": Normal((7, 70), dtype)}, attrs, calls=1)


@pytest.mark.parametrize("depth", [7, 80, 100, 784])
def test_nan_does_not_reach_the_row_before_it_in_a_bfloat16_product(everywhere, depth):
    """AMX reads a row in groups of 32."""
    x = Normal((48, depth), "bfloat16").sample(np.random.default_rng(0))
    x[1::2] = np.nan
    for columns in 8, 64:
        y = Normal((depth, columns), "bfloat16", spread=depth**-0.5)
        everywhere.check("matmul", {"x": x, "y": y}, resident=["y"], calls=1)
    weights = {"weight_x": y, "weight_h": Normal((16, 64), "bfloat16", spread=0.2)}
    everywhere.check("lstm", {"x": x[None], **weights}, calls=1)


def test_exp_is_right_to_both_ends_of_the_normal_range(everywhere):
    x = np.concatenate([np.linspace(-110, -86, 2401), np.linspace(87, 90, 301)]).astype("float32")
    everywhere.check("exp", {"x": x}, calls=1)
    everywhere.check("sigmoid", {"x": x}, calls=1)
    low = x[(x > -87.3) & (x < 0)]
    everywhere.check("softmax", {"x": np.stack([low, 0 * low], axis=1)}, calls=1)
    everywhere.check("sigmoid_cross_entropy", {"logits": low, "labels": 0 * low}, calls=1)


@pytest.mark.parametrize("number", [65536, -1e9, 1e-8, 0.999])
@pytest.mark.parametrize("dtype", HALVES)
def test_a_bare_number_beside_halves_is_not_rounded_to_them(ops, dtype, number):
    x = np.array([0.02, 0, -1e-4, 3000, 1] * 7, dtype)
    wide, bare = x.astype("float32"), np.float32(number)
    with np.errstate(over="ignore"):
        product, quotient = (wide * bare).astype(dtype), (wide / bare).astype(dtype)
        shifted = (wide + bare).astype(dtype)[:, None]
    ops.gives("multiply", {"x": number, "y": x}, out=product)
    ops.gives("maximum", {"x": x, "y": number}, {"out_dtype": "float32"}, out=wide.clip(bare))
    ops.gives("divide_grad", {"x": x, "y": number, "grad_out": x}, grad_x=quotient)
    column = {"x": x[:, None], "y": np.ones((1, 1), dtype)}
    ops.gives("matmul", column | {"residual": number}, out=shifted)
    ops.gives("sum", {"xs": [x[:1].reshape(()), number]}, out=shifted[0, 0])


def test_a_bare_number_stays_float32_as_the_input_of_a_program(ks):
    p = Program()
    p.output(y=p.multiply(p.input("x", "float16", [1]), p.input("scale")))
    y = ks.run(p, {"x": np.array([0.02], "float16"), "scale": 65536.0}).y
    assert (y.dtype, y.tolist()) == ("float16", [1311])


def test_zero_times_infinity_is_nan(everywhere):
    edges, zeros = edge_values().reshape(3, 3), np.zeros((3, 3), "float32")
    everywhere.check("axpy", {"x": edges, "y": zeros}, {"alpha": 0}, calls=1)
    everywhere.check("matmul", {"x": zeros, "y": edges}, calls=1)


@pytest.mark.parametrize("width", [3, 33, 5000])
@pytest.mark.parametrize(
    ("op", "attrs"),
    [
        ("softmax", {}),
        ("softmax", {"axis": 0}),
        ("layer_norm", {}),
        ("reduce_sum", {"axis": 0}),
        ("reduce_mean", {"axis": 1}),
    ],
)
def test_nan_and_infinity_spoil_only_their_own_row(everywhere, op, attrs, width):
    x = poisoned((6, width), (0, -1), (2, 0), (4, 1))
    everywhere.check(op, {"x": x}, attrs, calls=1)


def test_softmax_of_a_fully_masked_row_is_nan(everywhere):
    x = np.array([[-np.inf] * 3, [-np.inf, 0, -np.inf], [-3e38, 3e38, 3e38]], "float32")
    everywhere.check("softmax", {"x": x}, calls=1)


def test_cross_entropy_ignores_masked_classes_and_keeps_nan(everywhere):
    logits = poisoned((5, 20), (0, 3), (1, 4), (2, 5))
    everywhere.check("softmax_cross_entropy", {"logits": logits, "labels": [0] * 5}, calls=1)
    logits = np.array([np.nan, 1e30, -1e30, 1e30, -1e30], "float32")
    everywhere.check("sigmoid_cross_entropy", {"logits": logits, "labels": [1, 0, 0, 1, 1]})


def test_nan_spoils_only_its_own_sequence_and_padding_is_never_read(everywhere):
    x = poisoned((4, 3, 5), (1, 0, 2))
    x[2:, 1] = np.nan
    weights = {"weight_x": Normal((5, 68), spread=0.4), "weight_h": Normal((17, 68), spread=0.2)}
    everywhere.check("lstm", {"x": x, **weights, "lengths": [3, 2, 4]})


@pytest.mark.parametrize("dtype", HALVES)
def test_results_round_to_nearest_even(everywhere, dtype):
    x = around_ties(dtype)
    with np.errstate(over="ignore"):
        rounded = x.astype(dtype)
    everywhere.gives("cast", {"x": x}, {"dtype": dtype}, out=rounded)
    everywhere.gives("multiply", {"x": x, "y": 1}, {"out_dtype": dtype}, out=rounded)
    column = {"x": x[::37, None], "y": [[1]]}
    everywhere.gives("matmul", column, {"out_dtype": dtype}, out=rounded[::37, None])


@pytest.mark.parametrize("dtype", HALVES)
def test_every_half_precision_number_widens_exactly(everywhere, dtype):
    x = np.arange(2**16, dtype="uint16").view(dtype)
    with np.errstate(invalid="ignore"):
        wide = x.astype("float32")
        kept = ~(abs(wide) < np.finfo("float32").tiny)
    everywhere.gives("cast", {"x": x[kept]}, {"dtype": "float32"}, out=wide[kept])


@pytest.mark.parametrize("dtype", HALVES)
def test_rounding_keeps_every_nan_a_nan(everywhere, dtype):
    x = np.array([0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF, 0xFF800001] * 9, "uint32").view("float32")
    everywhere.gives("cast", {"x": x}, {"dtype": dtype}, out=np.full(36, np.nan, dtype))


@pytest.mark.parametrize("dtype", HALVES)
def test_half_precision_sums_accumulate_in_float32(everywhere, dtype):
    ones, total = np.ones((3072, 2), dtype), np.full(2, 3072, dtype)
    rows = {"rows": np.zeros(3072, "int64"), "values": ones, "height": 1}
    zeros = np.zeros((1, 2), dtype)
    everywhere.gives("reduce_sum", {"x": ones}, {"axis": 0}, out=total)
    everywhere.gives("matmul", {"x": ones[:, 0], "y": ones}, out=total)
    everywhere.gives("add_grad", {"x": ones, "y": ones[0], "grad_out": ones}, grad_y=total)
    everywhere.gives("axpy", {"x": rows, "y": zeros}, out=total[None])
    everywhere.gives("sum", {"xs": [zeros, rows]}, out=total[None])
    everywhere.gives("sum", {"xs": [ones[0]] * 300}, out=np.full(2, 300, dtype))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
def test_an_empty_sum_is_zero_and_not_an_earlier_result(everywhere, dtype):
    for inner in 3, 0:
        inputs = {"x": Normal((33, inner), dtype), "y": Normal((inner, 70), dtype)}
        everywhere.check("mul", inputs)
        fused = {**inputs, "bias": Normal((70,)), "residual": Normal((33, 70))}
        everywhere.check("matmul", fused, {"activation": "sigmoid"}, resident=["y"])


@pytest.mark.parametrize(
    ("op", "others", "attrs"),
    [
        ("add", {"y": 1}, {}),
        ("exp", {}, {}),
        ("softmax", {}, {}),
        ("softmax", {}, {"axis": 0}),
        ("layer_norm", {}, {}),
        ("matmul", {"y": np.empty((0, 0), "float32")}, {}),
        ("axpy", {"y": np.empty((2**40, 0), "float32")}, {}),
        ("slice", {}, {"starts": [-1], "ends": [-(2**41)], "steps": [-1]}),
    ],
)
def test_a_huge_empty_tensor_is_ordinary(ops, op, others, attrs):
    x = np.empty((2**40, 0), "float32")
    ops.gives(op, {"x": x, **others}, attrs, out=x)
