"""Each kind of mistake gets a 422 that names the operator, the input and the shapes."""

import numpy as np
import pytest

from ops.refusals import refusal
from ops.values import ones


def rows(ids, height=5, width=3):
    return {"rows": np.array(ids, "int64"), "values": ones(len(ids), width), "height": height}


PAIR = {"x": ones(2, 3), "y": ones(2, 3)}
PRODUCT = {"x": ones(2, 3), "y": ones(3, 4)}
BYTES = {"x": ones(2, 3, dtype="uint8"), "y": ones(3, 4, dtype="int8")}
LSTM = {"x": ones(6, 3), "weight_x": ones(3, 8), "weight_h": ones(2, 8)}
INT8_LSTM = {name: x.astype("uint8" if name == "x" else "int8") for name, x in LSTM.items()}
X = {"x": ones(2, 3)}

# The operator, its inputs and attributes, and what the message must mention.
WRONG_SHAPES = [
    ("add", PRODUCT, {}, ["x", "y", "[2, 3]", "[3, 4]"]),
    ("divide", {"x": ones(2, 3, 4), "y": ones(4)}, {"axis": 1}, ["y", "[2, 3, 4]", "[4]"]),
    ("add_grad", {**PAIR, "grad_out": ones(3, 2)}, {}, ["grad_out", "[2, 3]", "[3, 2]"]),
    ("matmul", PAIR, {}, ["x", "y", "[2, 3]"]),
    ("matmul", {"x": ones(2, 1, 3), "y": ones(5, 3, 4)}, {}, ["[2, 1, 3]", "[5, 3, 4]"]),
    ("matmul", {"x": ones(), "y": ones(3)}, {}, ["x", "[]"]),
    ("matmul", {**PRODUCT, "bias": ones(5)}, {}, ["bias", "[5]", "[2, 4]"]),
    ("matmul", {**PRODUCT, "residual": ones(7, 2, 4)}, {}, ["residual", "[7, 2, 4]", "[2, 4]"]),
    ("matmul_grad", {**PRODUCT, "grad_out": ones(4)}, {}, ["grad_out", "[4]", "[2, 4]"]),
    ("mul", {"x": ones(2, 3, 2), "y": ones(3, 4)}, {}, ["[2, 3, 2]", "[3, 4]"]),
    ("mul_grad", {**PRODUCT, "grad_out": ones(4, 2)}, {}, ["grad_out", "[4, 2]", "[2, 4]"]),
    ("layer_norm", {**X, "scale": ones(2)}, {}, ["scale", "[2]", "[3]"]),
    ("layer_norm", {**X, "bias": ones(3, 2)}, {"axis": 0}, ["bias", "[3, 2]", "[2, 3]"]),
    ("layer_norm_grad", {**X, "grad_out": ones(6)}, {}, ["grad_out", "[6]", "[2, 3]"]),
    ("lstm", {**LSTM, "x": ones(3)}, {}, ["x", "[3]"]),
    ("lstm", {**LSTM, "x": ones(6, 4)}, {}, ["weight_x", "[3, 8]", "[6, 4]"]),
    ("lstm", {**LSTM, "weight_x": ones(3, 7)}, {}, ["weight_x", "[3, 7]"]),
    ("lstm", {**LSTM, "weight_h": ones(8, 2)}, {}, ["weight_h", "[2, 8]", "[8, 2]", "transposed"]),
    ("lstm", {**LSTM, "bias": ones(14)}, {}, ["bias", "[14]", "[8]"]),
    ("lstm", {**LSTM, "peepholes": ones(8)}, {}, ["peepholes", "[8]", "[6]"]),
    ("lstm", {**LSTM, "h0": ones(2, 2)}, {}, ["h0", "[2, 2]", "[1, 2]"]),
    ("lstm", {**LSTM, "c0": ones(1, 2), "lengths": [4, 2]}, {}, ["c0", "[1, 2]", "[2, 2]"]),
    ("lstm", {**LSTM, "x": ones(6, 2, 3), "lengths": [1]}, {}, ["lengths", "[1]", "[2]"]),
    ("lstm", {**LSTM, "lengths": [[6]]}, {}, ["lengths", "[1, 1]"]),
    ("axpy", PRODUCT, {}, ["x", "y", "[2, 3]", "[3, 4]"]),
    ("axpy", {"x": rows([1]), "y": ones(4, 3)}, {}, ["x", "5", "[4, 3]"]),
    ("sgd", {"param": ones(5, 4), "grad": rows([1])}, {"learning_rate": 1}, ["grad", "[5, 4]"]),
    ("sum", {"xs": [ones(2, 3), ones(3)]}, {}, ["xs", "[2, 3]", "[3]"]),
    ("sum", {"xs": [rows([1]), rows([1], height=6)]}, {}, ["xs", "5", "6"]),
    ("sum", {"xs": [{**rows([1]), "values": ones(2, 3)}]}, {}, ["rows", "[2, 3]"]),
    ("embedding", {"table": ones(), "ids": [0]}, {}, ["table", "[]"]),
    ("embedding_grad", {"table": ones(5, 3), "ids": [0], "grad_out": ones(3)}, {}, ["[1, 3]"]),
    ("softmax_cross_entropy", {"logits": ones(2, 3), "labels": [0] * 3}, {}, ["labels", "[3]"]),
    ("sigmoid_cross_entropy", {"logits": ones(2, 3), "labels": ones(2)}, {}, ["labels", "[2]"]),
    ("reshape", X, {"shape": [4, -1]}, ["[2, 3]", "4"]),
    ("concat", {"xs": [ones(2, 3), ones(2, 4)]}, {}, ["xs", "[2, 3]", "[2, 4]"]),
    ("concat", {"xs": [ones(2, 3), ones(2)]}, {}, ["xs", "[2, 3]", "[2]"]),
]

WRONG_VALUES = [
    ("lstm", {**LSTM, "lengths": [2, 3]}, {}, ["lengths", "5", "6"]),
    ("lstm", {**LSTM, "lengths": [7, -1]}, {}, ["lengths"]),
    ("lstm", {**LSTM, "lengths": [2**63 - 1, 2**63 - 1, 8]}, {}, ["lengths"]),
    ("lstm", {**LSTM, "x": ones(6, 2, 3), "lengths": [1, 7]}, {}, ["lengths", "7", "6"]),
    ("lstm", {**LSTM, "x": ones(0, 3), "lengths": [1]}, {}, ["lengths"]),
    ("sgd", {"param": ones(5, 3), "grad": rows([-1])}, {"learning_rate": 1}, ["-1", "5"]),
    ("sgd", {"param": rows([0, 2]), "grad": rows([4])}, {"learning_rate": 1}, ["4", "param"]),
    ("sgd", {"param": rows([]), "grad": rows([4])}, {"learning_rate": 1}, ["4", "param"]),
    ("sgd", {"param": rows([0, 9]), "grad": rows([0])}, {"learning_rate": 1}, ["9", "5"]),
    ("axpy", {"x": rows([2**32]), "y": ones(5, 3)}, {}, [str(2**32), "5"]),
    ("axpy", {"x": rows([5], width=0), "y": ones(5, 0)}, {}, ["5"]),
    ("sum", {"xs": [rows([0]), rows([7])]}, {}, ["7", "5"]),
    ("sum", {"xs": [ones(5, 3), rows([7])]}, {}, ["7", "5"]),
    ("embedding", {"table": ones(5, 3), "ids": [0, -1]}, {}, ["-1", "5"]),
    ("embedding", {"table": ones(0, 3), "ids": [0]}, {}, ["0"]),
    ("embedding_grad", {"table": ones(5, 3), "ids": [7], "grad_out": ones(1, 3)}, {}, ["7", "5"]),
    ("softmax_cross_entropy", {"logits": ones(2, 3), "labels": [0, 9]}, {}, ["label", "9", "3"]),
    ("softmax_cross_entropy_grad", {"logits": ones(3), "labels": -1, "grad_out": 1}, {}, ["-1"]),
]

WRONG_KINDS = [
    ("embedding", {"table": ones(5, 3), "ids": ones(2)}, {}, ["ids", "float32"]),
    ("embedding", {"table": ones(5, 3), "ids": [0.5]}, {}, ["ids"]),
    ("lstm", {**LSTM, "lengths": ones(6)}, {}, ["lengths", "float32"]),
    ("sum", {"xs": [{**rows([1]), "rows": ones(1)}]}, {}, ["rows", "float32"]),
    ("add", {"x": rows([1]), "y": 1}, {}, ["x", "sparse"]),
    ("add", {"x": [[1, 2], [3]], "y": 1}, {}, ["x"]),
    ("sum", {"xs": []}, {}, ["xs"]),
    ("sum", {"xs": ones(2)}, {}, ["xs", "list"]),
    ("add", X, {}, ["y"]),
    ("relu_grad", X, {}, ["grad_out"]),
    ("lstm", {**LSTM, "weights_h": ones(1)}, {}, ["'weights_h'", "'weight_h'"]),
]

WRONG_ATTRIBUTES = [
    ("layer_norm", X, {"epsilom": 1}, ["'epsilom'", "'epsilon'"]),
    ("layer_norm", X, {"epsilon": -1}, ["epsilon"]),
    ("layer_norm", X, {"epsilon": "small"}, ["epsilon"]),
    ("layer_norm", X, {"axis": 2}, ["axis", "[2, 3]"]),
    ("layer_norm", X, {"axis": 0.5}, ["axis"]),
    ("softmax", X, {"axis": -3}, ["axis", "[2, 3]"]),
    ("add", {"x": ones(2, 3), "y": ones(3)}, {"axis": 2}, ["axis", "[2, 3]", "[3]"]),
    ("add", {"x": ones(2, 3), "y": ones(3)}, {"axis": -2}, ["axis"]),
    ("add", PAIR, {"activation": "gleu"}, ["activation", "gelu"]),
    ("add", PAIR, {"out_dtype": "complex64"}, ["out_dtype"]),
    ("add", PAIR, {"out_scale": 0}, ["out_scale"]),
    ("add", PAIR, {"x_scale": [1, 2]}, ["x_scale"]),
    ("mul", PRODUCT, {"x_num_col_dims": 3}, ["x_num_col_dims", "[2, 3]"]),
    ("matmul", PRODUCT, {"transpose_x": "yes"}, ["transpose_x"]),
    ("matmul", BYTES, {"y_scale": [1, 2, 3]}, ["y_scale", "3", "4"]),
    ("matmul", BYTES, {"x_zero_point": 0.5}, ["x_zero_point"]),
    ("matmul", BYTES, {"x_scale": float("nan")}, ["x_scale"]),
    ("lstm", LSTM, {"gate_order": "ifgo"}, ["gate_order", "'ifco' for PyTorch"]),
    ("lstm", LSTM, {"cell_activation": "gelu"}, ["cell_activation", "tanh"]),
    ("lstm", INT8_LSTM, {"weight_scale": [1, 2, 3]}, ["weight_scale", "3", "8"]),
    ("sgd", {"param": ones(2), "grad": ones(2)}, {}, ["learning_rate"]),
    ("axpy", PAIR, {"in_place": True}, ["in_place", "variable"]),
    ("reduce_sum", X, {"axis": [1, -1]}, ["axis"]),
    ("reshape", X, {"shape": [-1, -1]}, ["shape"]),
    ("reshape", X, {"shape": [-2, -3]}, ["shape"]),
    ("reshape", X, {"shape": ["batch", 3]}, ["batch"]),
    ("reshape", {"x": ones(0)}, {"shape": [0, -1]}, ["shape"]),
    ("transpose", X, {"axes": [0, 0]}, ["axes"]),
    ("transpose", X, {"axes": [0]}, ["axes", "[2, 3]"]),
    ("slice", X, {"starts": [0], "ends": [1, 2]}, ["starts", "ends"]),
    ("slice", X, {"starts": [0], "ends": [1], "steps": [0]}, ["step"]),
    ("slice", X, {"starts": [0] * 3, "ends": [1] * 3}, ["[2, 3]"]),
    ("cast", X, {}, ["dtype"]),
    ("quantize", X, {"out_scale": [1, 2]}, ["out_scale", "2", "3"]),
    ("quantize", X, {"out_dtype": "float32"}, ["out_dtype"]),
]


def each(mistakes):
    ids = [f"{op} {' '.join(words)}" for op, _, _, words in mistakes]
    return pytest.mark.parametrize(("op", "inputs", "attrs", "words"), mistakes, ids=ids)


@each(WRONG_SHAPES)
def test_wrong_shape_is_named(server, op, inputs, attrs, words):
    assert refusal(server, op, words, inputs=inputs, attrs=attrs) == "shape_mismatch"


@each(WRONG_VALUES)
def test_index_or_length_out_of_range_is_named(server, op, inputs, attrs, words):
    assert refusal(server, op, words, inputs=inputs, attrs=attrs) == "invalid_value"


@each(WRONG_KINDS + WRONG_ATTRIBUTES)
def test_wrong_input_or_attribute_is_named(server, op, inputs, attrs, words):
    refusal(server, op, words, inputs=inputs, attrs=attrs)


@pytest.mark.parametrize(
    ("op", "inputs", "output"),
    [
        ("lstm", LSTM, "hiden"),
        ("layer_norm_grad", {**X, "grad_out": ones(2, 3)}, "grad_scale"),
        ("add_grad", {**X, "y": ones(3, dtype="int32"), "grad_out": ones(2, 3)}, "grad_y"),
        ("concat_grad", {"xs": [ones(2)], "grad_out": ones(2)}, "grad_xs_1"),
    ],
)
def test_output_that_does_not_exist_is_named(server, op, inputs, output):
    refusal(server, op, [output], inputs=inputs, outputs=[output])


def test_values_are_checked_on_a_warm_plan_too(server):
    table = np.arange(15, dtype="float32").reshape(5, 3)
    for _ in range(2):
        out = server.call("embedding", {"table": table, "ids": [4, 0]})["outputs"]["out"]
        assert out.tolist() == table[[4, 0]].tolist()
        refusal(server, "embedding", ["5"], inputs={"table": table, "ids": [5, 0]})
