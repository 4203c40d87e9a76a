"""A refusal suggests a name only if it is near, or a synonym."""

import re

import pytest

from api.support import ADD, message
from kernelserve.suggestions import closest_name


def suggested(reply):
    found = re.search(r"Did you mean '(\w+)'", message(reply))
    return found and found[1]


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        *[("linear", "matmul"), ("Gemm", "matmul"), ("conv2d", "conv"), ("SiLU", "swish")],
        *[("LayerNorm", "layer_norm"), ("topk", "top_k"), ("max", "reduce_max")],
        *[("sotfmax", "softmax"), ("matmull", "matmul"), ("sub", "subtract")],
        *[(name, None) for name in ("batch_norm", "argmin", "softplus", "reduce_prod", "fft")],
    ],
)
def test_an_operator(server, typed, expected):
    assert suggested(server.request("POST", f"/v1/ops/{typed}", ADD)) == expected


@pytest.mark.parametrize(("typed", "expected"), [("dim", "axis"), ("axes", "axis"), ("mask", None)])
def test_an_attribute(server, typed, expected):
    body = {"inputs": {"x": [1]}, "attrs": {typed: 0}}
    assert suggested(server.request("POST", "/v1/ops/softmax", body)) == expected


@pytest.mark.parametrize(
    ("typed", "known", "expected"),
    [
        ("adam", ["add", "sgd"], None),
        ("w", ["x", "y"], None),
        ("linear", ["encoder"], None),
        ("minilm", ["MiniLM"], "MiniLM"),
        ("", ["x"], None),
    ],
)
def test_only_a_known_name_is_offered(typed, known, expected):
    assert closest_name(typed, known) == expected
