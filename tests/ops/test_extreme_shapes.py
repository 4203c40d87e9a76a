"""Shapes cost nothing to send: a warm-up has no data, and neither has an empty tensor."""

import math
import random

import numpy as np
import pytest

from kernelserve.ops import OPERATORS
from kernelserve_client._values import ITEM_SIZES

EXTREMES = [0, 0, 1, 1, 2, 17, (1 << 16) + 1, 1 << 24, 1 << 31, 1 << 33, 1 << 45]
ROUNDS = 25


def stretched(example, sizes, dtype):
    """The example's value with each size replaced, so that sizes that must agree still do."""
    if isinstance(example, dict) and "rows" in example:
        values = stretched(example["values"], sizes, dtype)
        rows = {"dtype": "int64", "shape": values["shape"][:1]}
        return {"rows": rows, "values": values, "height": sizes[example["height"]]}
    shape = example.get("shape", [2, 2]) if isinstance(example, dict) else np.shape(example)
    return {"dtype": dtype, "shape": [sizes[size] for size in shape]}


def with_data(value):
    if isinstance(value, list):
        return list(map(with_data, value))
    if "rows" in value:
        return value | {"rows": with_data(value["rows"]), "values": with_data(value["values"])}
    size = math.prod(value["shape"]) * ITEM_SIZES[value["dtype"]]
    if size > 1 << 20:
        raise OverflowError
    return value | {"data": bytes(size)}


@pytest.mark.parametrize("name", OPERATORS)
def test_an_extreme_shape_is_served_or_refused(server, name):
    operator, rng = OPERATORS[name], random.Random(name)
    for _ in range(ROUNDS):
        sizes = [rng.choice(EXTREMES) for _ in range(4)]
        sizes.append(4 * sizes[1])  # the example LSTM has one unit, so 4 stands for 4D
        dtype = rng.choice(["float32", "bfloat16", "int8"])
        inputs = {}
        for key, example in operator.example["inputs"].items():
            spec = operator.input_named[key]
            if spec.many:
                inputs[key] = [stretched(each, sizes, dtype) for each in example]
            else:
                inputs[key] = stretched(example, sizes, "int64" if spec.indices else dtype)
        body = {"inputs": inputs, "attrs": operator.example.get("attrs")}
        try:
            body["inputs"] = given = {key: with_data(value) for key, value in inputs.items()}
            if write := operator.written(body["attrs"] or {}):
                server.request("DELETE", "/v1/tensors/extreme")
                if server.request("PUT", "/v1/tensors/extreme", given[write.input]).status != 200:
                    continue
                given[write.input] = {"ref": "extreme"}
            reply = server.request("POST", f"/v1/ops/{name}", body, {"Accept": "application/json"})
        except OverflowError:
            if not operator.outputs:  # it needs a real variable
                continue
            reply = server.request("POST", "/v1/warmup", {"plans": [{"op": name, **body}]})
        assert reply.status in (200, 413, 422), (inputs, reply.body)
