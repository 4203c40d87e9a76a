"""The operators that the server declares."""

import json

import pytest

from kernelserve.ops import OPERATORS
from ops.reference import REFERENCES

WITHOUT_GRADIENT = {"lstm", "axpy", "sgd", "sum", "quantize", "dequantize"}


def test_the_server_has_the_operators_that_are_tested_here_and_no_others(server):
    forward = (REFERENCES.keys() - {"identity"}) | {"cast"}
    gradients = {f"{op}_grad" for op in forward - WITHOUT_GRADIENT}
    assert server.request("GET", "/v1/ops").body["ops"].keys() == forward | gradients


@pytest.mark.parametrize("op", OPERATORS)
def test_example_runs(ops, op):
    example = json.loads(json.dumps(OPERATORS[op].example))
    for where, outputs in ops.call(op, **example).items():
        assert outputs, f"{where}: no output"
