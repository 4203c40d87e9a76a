"""The operators that the server declares."""

import json

import pytest

from kernelserve.ops import ALL_OPERATORS, OPERATORS
from ops.checks import assert_close
from ops.reference import REFERENCES

WITHOUT_GRADIENT = {"axpy", "sgd", "sum", "quantize", "dequantize"}
# These have no `_grad` operator either, and their references are beside their own tests.
FOR_MODELS = {
    *("conv", "conv_transpose", "max_pool", "avg_pool", "gru", "attention", "rms_norm"),
    *("group_norm", "log_softmax", "where", "abs", "pow", "erf", "clip", "pad", "gather"),
    *("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"),
    *("reduce_max", "reduce_min", "argmax", "top_k", "dropout"),
}
WRITERS = {"adam", "assign"}  # which return nothing, and are tested in tests/state


def test_the_server_has_the_operators_that_are_tested_here_and_no_others(server):
    forward = (REFERENCES.keys() - {"identity"}) | {"cast"}
    gradients = {f"{op}_grad" for op in forward - WITHOUT_GRADIENT}
    served = server.request("GET", "/v1/ops").body["ops"].keys()
    assert served == forward | gradients | FOR_MODELS | WRITERS


def test_no_request_reaches_what_is_private(server):
    described = server.request("GET", "/v1/ops").body["ops"]
    for name, operator in ALL_OPERATORS.items():
        if operator.private:
            assert server.request("POST", f"/v1/ops/{name}", {"inputs": {}}).status == 404
            continue
        for attr in operator.attr_named.keys() - operator.public_attr_named.keys():
            body = {**operator.example, "attrs": {attr: 1}}
            reply = server.request("POST", f"/v1/ops/{name}", body)
            assert reply.body["error"]["code"] == "unknown_attribute"
            assert attr not in [each["name"] for each in described[name]["attrs"]]


@pytest.mark.parametrize("op", sorted(OPERATORS.keys() - WRITERS))
def test_example_runs(ops, op):
    example = json.loads(json.dumps(OPERATORS[op].example))
    for where, outputs in ops.call(op, **example).items():
        assert outputs, f"{where}: no output"


@pytest.mark.parametrize("op", sorted(OPERATORS.keys() - {"cast", "quantize", *WRITERS}))
def test_out_dtype_agrees_with_the_float32_result(server, op):
    def results(dtype):
        example = OPERATORS[op].example
        attrs = example.get("attrs", {}) | {"out_dtype": dtype}
        outputs = server.call(op, example["inputs"], attrs)["outputs"]
        outputs.pop("indices", None)
        return [out["values"] if isinstance(out, dict) else out for out in outputs.values()]

    wide = results("float32")
    for dtype in "bfloat16", "int8", "int64", *["float64"] * OPERATORS[op].has_float64:
        for got, want in zip(results(dtype), wide, strict=True):
            assert got.dtype == dtype
            # float64 lacks the noise that float32 leaves where terms of size 1 cancel.
            assert_close(
                got, want, term_size=1 if dtype == "float64" else None, where=f"{op} as {dtype}"
            )
