"""Every gradient against PyTorch's autograd in float64."""

import math

import numpy as np
import pytest
from hypothesis import strategies as st

from ops.autograd import check_gradients
from ops.strategies import (
    activations,
    axes_of,
    broadcastable_to,
    examples,
    float_dtypes,
    matmul_shapes,
    mostly,
    mul_shapes,
    number_dtypes,
    operand_shapes,
    out_dtypes,
    outputs_among,
    reduction_axes,
    shapes,
    short_sizes,
    slices_of,
    some_of,
)
from ops.values import (
    ACTIVATIONS,
    BINARY,
    BROADCASTS,
    REDUCTIONS,
    ROWS,
    UNARY,
    Normal,
    Uniform,
    positive,
)

DTYPES = ["float32", "bfloat16"]


def check_drawn(ops, data, op, inputs, attrs=None, **options):
    """Asks for any subset of the gradients, in any dtype."""
    attrs = {**(attrs or {}), "out_dtype": data.draw(out_dtypes)}
    check_gradients(
        ops, op, inputs, attrs, lambda names: data.draw(outputs_among(names)), **options
    )


@pytest.mark.parametrize("op", BINARY)
@examples(25)
def test_binary_gradients_sum_over_broadcasts_and_pass_through_activations(ops, op, data):
    x_shape, y_shape, axis = data.draw(operand_shapes())
    dtype = data.draw(float_dtypes)
    y = (positive if op == "divide" else Normal)(y_shape, data.draw(mostly(dtype, number_dtypes)))
    attrs = {"axis": axis, "activation": data.draw(activations)}
    attrs["out_scale"] = data.draw(mostly(None, st.sampled_from([0.5, 3])))
    check_drawn(ops, data, op, {"x": Normal(x_shape, dtype), "y": y}, attrs)


@pytest.mark.parametrize(("x", "y"), BROADCASTS, ids=str)
def test_broadcast_gradients_are_right_across_blocks_and_threads(everywhere, x, y):
    check_gradients(everywhere, "divide", {"x": Normal(x), "y": positive(y)}, calls=1)
    swapped = {"x": Normal(y, "bfloat16"), "y": Normal(x, "bfloat16")}
    check_gradients(everywhere, "subtract", swapped, calls=1)


@pytest.mark.parametrize("op", UNARY)
@examples(8)
def test_unary_gradient(ops, op, data):
    make = positive if op in ("log", "sqrt") else Normal
    check_drawn(ops, data, op, {"x": make(data.draw(shapes()), data.draw(float_dtypes))})


@pytest.mark.parametrize("op", UNARY)
def test_unary_gradient_is_accurate_over_its_range(everywhere, op):
    x = np.concatenate([np.linspace(-80, 80, 8001), np.geomspace(1e-30, 1e30, 601)])
    x = np.concatenate([x, -x]) if op in ACTIVATIONS else x[x > 0]
    x = x[x < 80] if op == "exp" else x
    check_gradients(everywhere, op, {"x": x.astype("float32")}, calls=1)


@examples(90)
def test_matmul_gradients(ops, data):
    x_shape, y_shape, shape, attrs = data.draw(matmul_shapes())
    dtype = data.draw(float_dtypes)
    dtypes = mostly(dtype, number_dtypes)
    inputs = {"x": Normal(x_shape, dtype), "y": Normal(y_shape, data.draw(dtypes), spread=0.2)}
    for name in data.draw(some_of(["bias", "residual"])):
        inputs[name] = Normal(data.draw(broadcastable_to(shape)), data.draw(dtypes))
    attrs["activation"] = data.draw(activations)
    resident = data.draw(some_of(["x", "y"]))
    check_drawn(ops, data, "matmul", inputs, attrs, resident=resident, terms=math.prod(shape))


@examples(40)
def test_mul_gradients(ops, data):
    x_shape, y_shape, attrs = data.draw(mul_shapes())
    dtype = data.draw(float_dtypes)
    y = Normal(y_shape, data.draw(mostly(dtype, float_dtypes)), spread=0.1)
    inputs, resident = {"x": Normal(x_shape, dtype), "y": y}, data.draw(some_of(["x", "y"]))
    check_drawn(ops, data, "mul", inputs, attrs, resident=resident, terms=math.prod(x_shape))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("x", "y"),
    [((129, 97), (97, 193)), ((3, 700, 17), (17, 65)), ((3, 1, 40, 33), (5, 33, 70))],
    ids=str,
)
def test_product_gradients_are_right_across_tiles(everywhere, x, y, dtype):
    inputs = {"x": Normal(x, dtype), "y": Normal(y, dtype, spread=0.1), "bias": Normal(y[-1:])}
    for attrs in {}, {"activation": "gelu"}:
        check_gradients(everywhere, "matmul", inputs, attrs, resident=["y"], calls=1)


@examples(50)
def test_layer_norm_gradients(ops, data):
    shape, dtype = data.draw(shapes(min_rank=1)), data.draw(float_dtypes)
    axis = data.draw(axes_of(shape))
    inputs = {"x": Normal(shape, dtype)}
    affine_shapes = st.sampled_from([shape[axis:], (math.prod(shape[axis:]),)])
    for name in data.draw(some_of(["scale", "bias"])):
        inputs[name] = Normal(data.draw(affine_shapes), data.draw(mostly(dtype, float_dtypes)))
    # Two or three numbers may lie close together, and dividing by their spread magnifies noise.
    epsilon = 0.1 if math.prod(shape[axis:]) < 4 else None
    check_drawn(ops, data, "layer_norm", inputs, {"axis": axis, "epsilon": epsilon})


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", ROWS, ids=str)
def test_row_gradients_are_right_across_blocks_and_threads(everywhere, shape, dtype):
    x, row = Normal(shape, dtype, spread=3), Normal(shape[1:], dtype)
    loss = {"logits": x, "labels": Uniform(shape[:1], "int64", 0, shape[1])}
    check_gradients(everywhere, "layer_norm", {"x": x, "scale": row, "bias": row}, calls=1)
    check_gradients(everywhere, "softmax", {"x": x}, {"axis": shape[1] % 3 % 2}, calls=1)
    check_gradients(everywhere, "softmax_cross_entropy", loss, calls=1)


@examples(30)
def test_softmax_gradient(ops, data):
    shape = data.draw(shapes(min_rank=1))
    x = Normal(shape, data.draw(float_dtypes), spread=3)
    check_drawn(ops, data, "softmax", {"x": x}, {"axis": data.draw(axes_of(shape))})


@pytest.mark.parametrize("op", ["softmax_cross_entropy", "sigmoid_cross_entropy"])
@examples(25)
def test_loss_gradients_include_those_of_float_labels(ops, op, data):
    shape = data.draw(shapes(min_rank=1).filter(lambda shape: shape[-1]))
    whole = (shape[:-1], "int32", 0, shape[-1]) if "softmax" in op else (shape, "bool", 0, 2)
    labels = data.draw(st.sampled_from([whole, (shape, data.draw(float_dtypes), 0, 1)]))
    inputs = {"logits": Normal(shape, data.draw(float_dtypes), 4), "labels": Uniform(*labels)}
    check_drawn(ops, data, op, inputs)


@pytest.mark.parametrize("op", ["reduce_sum", "reduce_mean"])
@examples(20)
def test_reduction_gradient(ops, op, data):
    shape = data.draw(shapes())
    attrs = {"axis": data.draw(reduction_axes(shape)), "keepdims": data.draw(st.booleans())}
    check_drawn(ops, data, op, {"x": Normal(shape, data.draw(float_dtypes))}, attrs)


@pytest.mark.parametrize(("shape", "axes"), REDUCTIONS[2::3], ids=str)
def test_reduction_gradient_is_right_across_blocks(everywhere, shape, axes):
    check_gradients(everywhere, "reduce_sum", {"x": Normal(shape)}, {"axis": axes}, calls=1)


@pytest.mark.parametrize("op", ["reshape", "transpose", "slice", "cast"])
@examples(20)
def test_gradient_of_a_movement_moves_back(ops, op, data):
    shape = data.draw(shapes(min_rank=1))
    attrs = {
        "reshape": st.fixed_dictionaries({"shape": st.permutations([*shape, 1])}),
        "transpose": st.fixed_dictionaries(
            {"axes": st.permutations(range(len(shape))) | st.none()}
        ),
        "slice": slices_of(shape),
        "cast": st.fixed_dictionaries({"dtype": float_dtypes}),
    }[op]
    check_drawn(ops, data, op, {"x": Normal(shape, data.draw(float_dtypes))}, data.draw(attrs))


@examples(25)
def test_concat_has_a_gradient_for_each_float_input(ops, data):
    shape, dtype = list(data.draw(shapes(min_rank=1))), data.draw(float_dtypes)
    axis, xs = data.draw(axes_of(shape)), []
    for size in data.draw(st.lists(short_sizes, min_size=1, max_size=4)):
        shape[axis] = size
        xs.append(Normal(tuple(shape), data.draw(mostly(dtype, number_dtypes)) if xs else dtype))
    check_drawn(ops, data, "concat", {"xs": xs}, {"axis": axis})
