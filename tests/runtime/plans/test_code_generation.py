"""Code is generated while a plan is prepared, so that no call reports that as compute."""

import itertools

import numpy as np

from harness import serve
from kernelserve.api.pages import examples
from kernelserve.ops import OPERATORS
from runtime.support import ok


def calls():
    shapes = [(1, 1, 1), (1, 300, 300), (2, 300, 1), (3, 5, 7), (200, 128, 128), (40, 300, 300)]
    for (m, k, n), flip_x, flip_y in itertools.product(shapes, *[(False, True)] * 2):
        x, y = np.ones((m, k), np.float32), np.ones((k, n), np.float32)
        inputs = {"x": x.T if flip_x else x, "y": y.T if flip_y else y}
        yield "matmul", {"inputs": inputs, "attrs": {"transpose_x": flip_x, "transpose_y": flip_y}}
    yield from ((op, operator.example) for op, operator in OPERATORS.items())


def test_a_prepared_plan_generates_no_more_code(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # where oneDNN writes each kernel that it generates
    with serve(env={"ONEDNN_JIT_DUMP": "1"}) as server:
        ok(server.request("PUT", "/v1/tensors/example", examples.TENSOR))
        for op, body in calls():
            ok(server.request("POST", "/v1/warmup", {"op": op, **body}))
            generated = set(tmp_path.iterdir())
            ok(server.request("POST", f"/v1/ops/{op}", body))
            assert generated and set(tmp_path.iterdir()) == generated, op
