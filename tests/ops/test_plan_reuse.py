"""A plan or a packed weight must never bring one call's sizes or data into another."""

import numpy as np
import pytest

from ops.values import Normal, Shuffled, lstm_inputs, sample, sparse_rows


def fixed(value):
    return sample(value, np.random.default_rng(0))


@pytest.mark.parametrize("keep", [False, True], ids=["inline", "resident"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_batches_of_3_2_and_4_in_turn_share_weights(everywhere, dtype, keep):
    y, scale = fixed(Normal((12, 70), dtype)), fixed(Normal((12,), dtype))
    cell = fixed(lstm_inputs((6, 12), 1, 9, dtype, dtype))
    weights = {name: cell[name] for name in ("weight_x", "weight_h", "bias", "peepholes")}
    resident = ["y", "scale", *weights] if keep else []
    for batch in 3, 2, 4:
        x = Normal((batch, 12), dtype)
        everywhere.check("matmul", {"x": x, "y": y}, resident=resident)
        everywhere.check("layer_norm", {"x": x, "scale": scale}, resident=resident)
        # The same 12 packed steps each time: only the number of sequences tells the calls apart.
        inputs = lstm_inputs((12, 12), batch, 9, dtype, dtype) | weights
        everywhere.check("lstm", inputs | {"lengths": [12 // batch] * batch}, resident=resident)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
def test_one_resident_tensor_serves_in_every_layout(everywhere, dtype):
    y = fixed(Normal((40, 40), dtype, spread=0.2))
    for x_dtype in dtype, "float32":
        for rows in 1, 130:
            for transpose_y in False, True:
                inputs = {"x": Normal((rows, 40), x_dtype), "y": y}
                attrs = {"transpose_y": transpose_y}
                everywhere.check("matmul", inputs, attrs, resident=["y"], calls=1)


def test_one_resident_tensor_serves_every_split_of_mul(ops):
    y = fixed(Normal((6, 5, 4)))
    for split, inner in (1, 6), (2, 30):
        ops.check(
            "mul", {"x": Normal((3, inner)), "y": y}, {"y_num_col_dims": split}, resident=["y"]
        )


def test_one_resident_tensor_serves_both_lstm_weights_in_every_gate_order(everywhere):
    weight = fixed(Normal((20, 80), spread=0.2))
    inputs = {"x": Normal((7, 20)), "weight_x": weight, "weight_h": weight}
    everywhere.check("matmul", {"x": inputs["x"], "y": weight}, resident=["y"], calls=1)
    for order in "ifco", "cifo", "iofc":
        ragged = inputs | {"lengths": Shuffled((4, 3))}
        everywhere.check("lstm", ragged, {"gate_order": order}, resident=["weight_x", "weight_h"])


BYTE_MATRICES = {"x": Normal((5, 5), "int8"), "y": Normal((5, 5), "int8")}
RUN_TIME_VALUES = {
    "alpha": lambda n: ("axpy", {"x": Normal((9,)), "y": Normal((9,))}, {"alpha": n / 2}),
    "learning rate and row count": lambda n: (
        "sgd",
        {"param": Normal((9, 4)), "grad": sparse_rows(11 * (n - 1), (9, 4))},
        {"learning_rate": 0.1 * n},
    ),
    "row counts of sum": lambda n: (
        "sum",
        {"xs": [sparse_rows(n - 1, (99, 4)), sparse_rows(20 * n, (99, 4))]},
        {},
    ),
    "bare number": lambda n: ("multiply", {"x": Normal((9,)), "y": n / 2}, {}),
    "elementwise scales": lambda n: (
        "add",
        BYTE_MATRICES,
        {"x_scale": n, "y_zero_point": n - 1, "out_scale": 1 / n, "out_zero_point": 1 - n},
    ),
    "product scales": lambda n: (
        "matmul",
        BYTE_MATRICES,
        {"x_scale": n, "x_zero_point": n - 1, "y_scale": [n, 2, 3, 4, 5], "y_zero_point": 1 - n},
    ),
}


@pytest.mark.parametrize("name", RUN_TIME_VALUES)
def test_a_new_run_time_value_needs_no_new_plan_and_takes_effect(ops, name):
    for n in 1, 2, 3:
        op, inputs, attrs = RUN_TIME_VALUES[name](n)
        ops.call(op, fixed(inputs), attrs, warm=n > 1)
        ops.check(op, inputs, attrs, calls=1)
