"""Seeded random programs: what is inferred is what runs, and the passes change no result."""

import os
import random
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose

from kernelserve.formats.steps import BoundStep, Reader
from kernelserve.ir import sizes
from kernelserve.ir.graph import Graph
from kernelserve.ir.types import TensorType
from runtime.support import constant, ok, spec, step

SIGNATURE = {
    "x": spec("batch", "seq", 6),
    "y": spec("seq", 6, dtype="bfloat16"),
    "z": spec("batch", 1),
    "added": spec("seq", "seq"),
    "shown": spec("seq", "seq", dtype="bool"),
}
FIRST, *LATER = [{"batch": 2, "seq": 5}, {"batch": 1, "seq": 1}, {"batch": 6, "seq": 3}]
WEIGHTS = {"square": (6, 6), "row": (6,), "gates": (6, 24), "table": (9, 6), "one": ()}
WEIGHTS |= {"kernel": (6, 6, 1), "channels": (6, 1)}
STEPS = 30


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


def draw_pattern(rng, names):
    """Steps that a rule looks for. A number in place of a name is the result of that step here."""
    a, b = (rng.choice(["x", rng.choice(names[-4:]), rng.choice(names)]) for _ in range(2))
    number = rng.choice([0.5, -2, 0, 1, "one"])
    activation = rng.choice(["relu", "gelu", "sigmoid", "tanh"])
    other = rng.choice(["row", "row", "one", "z", number, b])
    heads = [
        ("reshape", {"x": a}, {"shape": ["batch", "seq", 2, 3]}),
        ("transpose", {"x": 0}, {"axes": [0, 2, 1, 3]}),
    ]
    joined = [
        ("transpose", {"x": -1}, {"axes": [0, 2, 1, 3]}),
        ("reshape", {"x": -1}, {"shape": ["batch", "seq", 6]}),
    ]
    return rng.choice(
        [
            draw_attention(rng, a, b, [0, 2, 1], number),
            [*heads, *draw_attention(rng, 1, 1, [0, 1, 3, 2], number), *joined],
            [
                ("matmul", {"x": a, "y": "square"}, {}),
                (rng.choice(["add", "subtract", "multiply"]), {"x": -1, "y": Given(other)}, {}),
                (activation, {"x": -1}, {}),
                ("add", {"x": b, "y": -1}, {}),
            ],
            [
                ("transpose", {"x": a}, {"axes": [0, 2, 1]}),
                ("conv", {"x": -1, "weight": "kernel"}, {}),
                ("add", {"x": -1, "y": "channels"}, {}),
                (activation, {"x": -1}, {}),
                rng.choice(
                    [
                        ("reduce_max", {"x": -1}, {"axis": rng.choice([1, -1, [0, 2]])}),
                        ("pad", {"x": -1}, {"pad": [1, 0, 0, 2]}),
                        ("slice", {"x": -1}, {"starts": [0, 1], "ends": [1, 4]}),
                        ("max_pool", {"x": -1}, {"kernel_size": 1}),
                    ]
                ),
            ],
            [
                ("layer_norm", {"x": a}, {}),
                ("multiply", {"x": -1, "y": Given(other)}, {}),
                ("add", {"x": -1, "y": "row"}, {}),
            ],
            [
                ("sigmoid", {"x": a}, {}),
                ("multiply", {"x": -1, "y": rng.choice([a, -1])}, {}),
                ("cast", {"x": -1}, {"dtype": rng.choice(["float32", "bfloat16", "bool"])}),
                ("clip", {"x": -1, "min": Given(other), "max": Given(3)}, {}),
                ("dropout", {"x": -1}, {"seed": 3}),
            ],
            [
                ("transpose", {"x": Given(number)}, {}),
                (rng.choice(["add", "maximum"]), {"x": -1, "y": rng.choice(["y", a])}, {}),
            ],
        ]
    )


def draw_attention(rng, query, key, swapped, number):
    scale = rng.choice(["multiply", "divide"]), {"x": -1, "y": Given(number or 3)}, {}
    shown = rng.choice(["shown", "shown", "added"])
    fill = Given(rng.choice([-1e9, -0.5, 0, 2, "one"]))
    masks = [
        ("add", {"x": -1, "y": "added"}, {}),
        ("where", {"condition": shown, "x": -1, "y": fill}, {}),
        ("where", {"condition": shown, "x": fill, "y": -1}, {}),
    ]
    scores = [
        [("matmul", {"x": query, "y": key}, {"transpose_y": True})],
        [("transpose", {"x": key}, {"axes": swapped}), ("matmul", {"x": query, "y": -1}, {})],
    ]
    return [
        *rng.choice(scores),
        *rng.sample([scale, scale, *masks], rng.randrange(4)),
        ("softmax", {"x": -1}, {}),
        ("matmul", {"x": -1, "y": key}, {}),
    ]


class Given(NamedTuple):
    """A pattern's operand that is not the number of a step."""

    value: object


def placed(inputs, first, index):
    """With names for a pattern's step numbers. A negative one counts back from step `index`."""

    def name(entry):
        if type(entry) is int:
            return f"v{entry + (index if entry < 0 else first)}"
        return entry.value if isinstance(entry, Given) else entry

    return {role: name(entry) for role, entry in inputs.items()}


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
    inputs = {
        name: rng.standard_normal([dims.get(n, n) for n in each["shape"]]).astype(each["dtype"])
        for name, each in SIGNATURE.items()
    }
    return inputs | {"shown": rng.random(inputs["shown"].shape) < 0.6}


@pytest.mark.parametrize("seed", range(int(os.getenv("OPS_EXAMPLES") or 25)))
def test_a_program_is_inferred_and_computed_as_its_steps_are_alone(server, seed):
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    weights = {name: numbers.standard_normal(each, np.float32) for name, each in WEIGHTS.items()}
    values, steps, ends = weights | inputs_for(FIRST, numbers), [], []
    while (first := len(steps)) < STEPS:
        names = list(values)
        drawn = draw_pattern(rng, names) if rng.random() < 0.3 else [draw_step(rng, names)]
        for op, inputs, attrs in drawn:
            inputs = placed(inputs, first, len(steps))
            found = run_alone(server, values, FIRST, op, inputs, attrs)
            if not found or found[1].size > 9999:
                break
            values[f"v{len(steps)}"] = found[1]
            steps.append(step(op, {found[0]: f"v{len(steps)}"}, attrs, **inputs))
        ends += range(first, len(steps))[-1:]
    program = {
        "signature": SIGNATURE,
        "inputs": {name: constant(server, weight) for name, weight in weights.items()},
        "steps": steps,
        "outputs": [f"v{index}" for index in {*ends[::2], *rng.sample(range(STEPS), 2)}],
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
            assert [each["op"] for each in ok(reply)["kernels"]] == [each["op"] for each in steps]
            for name, out in reply.body["outputs"].items():
                inferred = model["outputs"][name]
                assert (inferred["dtype"], len(inferred["shape"])) == (out.dtype.name, out.ndim)
                for size, real in zip(inferred["shape"], out.shape, strict=True):
                    assert dims.get(size, size) in (real, -1), (name, inferred, out.shape)
                assert out.dtype == values[name].dtype
                # A product may add in another order when its weight is packed.
                tolerance = {1: 0, 2: 2e-2, 4: 1e-4}[out.itemsize]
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
    reader = Reader(graph := Graph(), feeds, {"n": n}, {"x": 0})
    reader.add_all(steps, {})
    graph.outputs = {"y": reader.value("y")}
    assert str(graph.pruned()).splitlines() == [
        "input x: float32[n, 4]",
        "input %1: int8[4, 3]",
        "h: float32[n, 3] = matmul(x=x, y=%1, activation='relu')",
        "twice: float32[2*n, 3] = concat(xs=[h, h])",
        "y: float32[n, 6] = reshape(x=twice, shape=[n, -1])",
        "return y",
    ]
