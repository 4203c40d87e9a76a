"""Seeded random programs: what is inferred is what runs, and the passes change no result."""

import os
import random

import numpy as np
import pytest
from numpy.testing import assert_allclose

from kernelserve.formats.steps import BoundStep, program_graph
from kernelserve.ir import sizes
from kernelserve.ir.types import TensorType
from kernelserve.passes.prune import prune
from runtime.support import constant, ok, spec, step

SIGNATURE = {
    "x": spec("batch", "seq", 6),
    "y": spec("seq", 6, dtype="bfloat16"),
    "z": spec("batch", 1),
}
FIRST, *LATER = [{"batch": 2, "seq": 5}, {"batch": 1, "seq": 1}, {"batch": 6, "seq": 3}]
WEIGHTS = {"square": (6, 6), "row": (6,), "gates": (6, 24), "table": (9, 6)}


def draw_step(rng, names):
    """Any step at all. Many do not fit their inputs, and are thrown away."""
    a, b, c = (rng.choice(names[-4:] if rng.random() < 0.5 else names) for _ in range(3))
    axis, bound = rng.randrange(-2, 2), rng.choice([-2, 1, 4, 2**62, "seq", "batch"])
    start, stride = rng.choice([(0, 1), (0, 1), (1, 2), (-1, -1)])
    shape = rng.choice([[-1], [-1, 3], ["batch", -1], ["seq", -1, 2], ["batch", "seq", -1]])
    return rng.choice(
        [
            (rng.choice(["add", "multiply", "maximum"]), {"x": a, "y": b}, {}),
            ("subtract", {"x": a, "y": 0.5}, {"activation": "relu"}),
            (rng.choice(["tanh", "gelu", "transpose"]), {"x": a}, {}),
            ("matmul", {"x": a, "y": b}, {"transpose_y": rng.random() < 0.5}),
            ("matmul", {"x": a, "y": b, "bias": c}, {"activation": "tanh"}),
            ("mul", {"x": a, "y": b}, {"x_num_col_dims": rng.choice([1, 2])}),
            (rng.choice(["softmax", "layer_norm"]), {"x": a}, {"axis": axis}),
            ("reduce_mean", {"x": a}, {"axis": axis, "keepdims": rng.random() < 0.5}),
            ("reshape", {"x": a}, {"shape": shape}),
            ("slice", {"x": a}, {"starts": [start], "ends": [bound], "steps": [stride]}),
            ("concat", {"xs": [a, b]}, {"axis": axis}),
            ("sum", {"xs": [a, b, c]}, {}),
            ("cast", {"x": a}, {"dtype": rng.choice(["float16", "float32", "int32"])}),
            ("embedding", {"table": a, "ids": [0, 0]}, {}),
            ("lstm", {"x": a, "weight_x": "gates", "weight_h": "gates"}, {}),
            ("multiply_grad", {"x": a, "y": b, "grad_out": a}, {}),
        ]
    )


def run_alone(server, values, dims, op, inputs, attrs):
    """One call, to which no pass applies. Its first output's name and value, or None."""

    def look_up(table, entry):
        if isinstance(entry, list):
            return [look_up(table, each) for each in entry]
        return table.get(entry, entry)

    body = {
        "inputs": {role: look_up(values, entry) for role, entry in inputs.items()},
        "attrs": {name: look_up(dims, entry) for name, entry in attrs.items()},
    }
    reply = server.request("POST", f"/v1/ops/{op}", body)
    assert reply.status in (200, 422), reply.body
    return next(iter(reply.body["outputs"].items()), None) if reply.status == 200 else None


def inputs_for(dims, rng):
    return {
        name: rng.standard_normal([dims.get(n, n) for n in each["shape"]]).astype(each["dtype"])
        for name, each in SIGNATURE.items()
    }


@pytest.mark.parametrize("seed", range(int(os.getenv("OPS_EXAMPLES") or 25)))
def test_a_program_is_inferred_and_computed_as_its_steps_are_alone(server, seed):
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    weights = {name: numbers.standard_normal(each, np.float32) for name, each in WEIGHTS.items()}
    values, steps = weights | inputs_for(FIRST, numbers), []
    while len(steps) < 20:
        op, inputs, attrs = draw_step(rng, list(values))
        if (found := run_alone(server, values, FIRST, op, inputs, attrs)) and found[1].size < 9999:
            values[f"v{len(steps)}"] = found[1]
            steps.append(step(op, {found[0]: f"v{len(steps)}"}, attrs, **inputs))
    program = {
        "signature": SIGNATURE,
        "inputs": {name: constant(server, weight) for name, weight in weights.items()},
        "steps": steps,
        "outputs": [f"v{index}" for index in rng.sample(range(20), 8)],
    }
    model = ok(server.request("POST", "/v1/models", program))

    for dims in FIRST, FIRST, *LATER:
        given = inputs_for(dims, numbers)
        values = weights | given
        reply = server.request("POST", f"/v1/models/{model['name']}", {"inputs": given})
        for index, each in enumerate(steps):
            found = run_alone(server, values, dims, each["op"], each["inputs"], each["attrs"])
            if not found:  # a step that fitted the first sizes only by chance
                assert reply.status == 422 or each["op"] == "embedding", reply.body
                break
            values[f"v{index}"] = found[1]
        else:
            for name, out in ok(reply)["outputs"].items():
                inferred = model["outputs"][name]
                assert (inferred["dtype"], len(inferred["shape"])) == (out.dtype.name, out.ndim)
                for size, real in zip(inferred["shape"], out.shape, strict=True):
                    assert dims.get(size, size) in (real, -1), (name, inferred, out.shape)
                assert out.dtype == values[name].dtype
                # A product may add in another order when its weight is packed.
                tolerance = {2: 2e-2, 4: 1e-4}[out.itemsize]
                wanted = values[name].astype(float)
                noise = tolerance * np.nan_to_num(abs(wanted)).max(initial=0)
                assert_allclose(out.astype(float), wanted, rtol=0, atol=noise)


def test_a_graph_prints_as_its_steps():
    steps = [
        BoundStep(
            "matmul", (("x", ("x",)), ("y", (1,))), (("activation", "relu"),), (("out", "h"),)
        ),
        BoundStep("concat", (("xs", ("h", "h")),), (), (("out", "twice"),)),
        BoundStep("reshape", (("x", ("twice",)),), (("shape", ("n", -1)),), (("out", "y"),)),
        BoundStep("exp", (("x", ("x",)),), (), (("out", "unused"),)),
    ]
    n = sizes.named("n")
    feeds = [TensorType("float32", (n, 4)), TensorType("int8", (4, 3))]
    assert str(prune(program_graph(steps, feeds, {"x": 0}, ["y"], {"n": n}))).splitlines() == [
        "input x: float32[n, 4]",
        "input %1: int8[4, 3]",
        "h: float32[n, 3] = matmul(x=x, y=%1, activation='relu')",
        "twice: float32[2*n, 3] = concat(xs=[h, h])",
        "y: float32[n, 6] = reshape(x=twice, shape=[n, -1])",
        "return y",
    ]
