"""What the operators make of sizes that are only names, and arithmetic on those in a program."""

import numpy as np
import pytest

from kernelserve.errors import ServiceError
from kernelserve.ir import sizes
from kernelserve.ir.arithmetic import parse_size
from kernelserve.ir.attributes import parse
from kernelserve.ir.types import TensorType
from kernelserve.ops import OPERATORS
from ops.graphs import graph_of

N, H, W = map(sizes.named, "nhw")
IMAGES = {"x": (N, 4, H, W)}
CONV = {**IMAGES, "weight": (8, 4, 3, 3)}


def shape_of(op, shapes, attrs):
    types = {
        name: TensorType("int64" if name == "indices" else "float32", shape)
        for name, shape in shapes.items()
    }
    return next(iter(graph_of(op, types, attrs).outputs.values())).type.shape


def heads(query, key):
    return {"query": query, "key": key, "value": key}


@pytest.mark.parametrize(
    ("op", "shapes", "attrs", "want"),
    [
        ("conv", CONV, {"padding": 1}, (N, 8, H, W)),
        ("conv", CONV, {"padding": "same"}, (N, 8, H, W)),
        ("conv_transpose", {**IMAGES, "weight": (4, 1, 2, 2)}, {"stride": 2}, (N, 1, 2 * H, 2 * W)),
        ("max_pool", {"x": (N, 4, 2 * H)}, {"kernel_size": 2}, (N, 4, H)),
        ("avg_pool", IMAGES, {}, (N, 4, 1, 1)),
        ("resize", IMAGES, {"scales": [2.0, 0.5]}, (N, 4, 2 * H, W // 2)),
        ("attention", heads((N, 8, H, 16), (N, 2, W, 16)), {}, (N, 8, H, 16)),
        ("attention", heads((N, H, 64), (N, W, 64)), {"heads": 4}, (N, H, 64)),
        ("gru", {"x": (H, N, 3), "weight_x": (3, 6), "weight_h": (2, 6)}, {}, (H, N, 2)),
        ("group_norm", {"x": (N, H, W), "scale": (6,)}, {"groups": 3}, (N, H, W)),
        ("gather", {"x": (9, 4), "indices": (N, H)}, {}, (N, H, 4)),
        ("gather_elements", {"x": (N, 9), "indices": (H, W)}, {"axis": 1}, (H, W)),
        ("top_k", IMAGES, {"k": H}, (N, 4, H, H)),
        ("pad", IMAGES, {"pad": [1, H], "mode": "reflect"}, (N, 4, H, W + H + 1)),
        ("broadcast_to", {"x": (W, 1)}, {"shape": [N, H, 3]}, (N, H, 3)),
        ("range", {"start": (), "step": ()}, {"count": H - 1}, (H - 1,)),
        ("where", {"condition": (H, 1), "x": (N, 1, W), "y": ()}, {}, (N, H, W)),
        ("sizes", {}, {"values": [N * H], "shape": []}, ()),
    ],
)
def test_sizes_stay_simple(op, shapes, attrs, want):
    assert shape_of(op, shapes, attrs) == want


@pytest.mark.parametrize(
    ("op", "shapes", "attrs"),
    [
        ("attention", heads((N, H, 8), (2, W, 8)), {}),
        ("attention", heads((N, 3, 8), (H, 3, 8)), {}),
        ("max_pool", IMAGES, {"kernel_size": 3, "stride": 2, "ceil_mode": True}),
        ("resize", IMAGES, {"sizes": [7, 7], "keep_aspect_ratio_policy": "not_larger"}),
    ],
)
@pytest.mark.parametrize("values", [{"n": 12, "h": 4, "w": 9}, {"n": 1, "h": 6, "w": 3}])
def test_sizes_that_must_wait_come_out_as_the_real_ones_do(op, shapes, attrs, values):
    def real(shape):
        return tuple(sizes.evaluate(size, values) for size in shape)

    want = shape_of(op, {name: real(shape) for name, shape in shapes.items()}, attrs)
    assert real(shape_of(op, shapes, attrs)) == want


@pytest.mark.parametrize("op", sorted(op for op in OPERATORS if not op.endswith("_grad")))
def test_an_example_is_accepted_when_none_of_its_sizes_is_known(op):
    operator = OPERATORS[op]

    def unknown(value, spec):
        rank = len(value.get("shape", [2, 2])) if isinstance(value, dict) else np.ndim(value)
        shape = tuple(sizes.unknown() for _ in range(rank))
        return TensorType("int64" if spec.indices else "float32", shape)

    inputs = {}
    for name, value in operator.example["inputs"].items():
        spec = operator.input_named[name]
        entries = value if spec.many else [value]
        dense = [e["values"] if isinstance(e, dict) and "rows" in e else e for e in entries]
        inputs[name] = [unknown(each, spec) for each in dense]
    attrs = {
        name: parse(operator.attr_named[name], value)
        for name, value in operator.example.get("attrs", {}).items()
    }
    for name in [name for name in attrs if operator.attr_named[name].runtime]:
        inputs[name] = [TensorType("float32", np.shape(attrs.pop(name)))]
    assert operator.output_types(inputs, attrs, None) or not operator.outputs


def test_what_is_wrong_at_any_size_is_refused():
    with pytest.raises(ServiceError, match="in / groups = 4"):
        shape_of("conv", {**IMAGES, "weight": (8, 3, 3, 3)}, {})


def run(server, op, attrs, x, dims=("batch", "seq")):
    program = {
        "signature": {"x": {"dtype": "float32", "shape": list(dims)}},
        "inputs": {"x": x},
        "steps": [{"op": op, "inputs": {"x": "x"}, "attrs": attrs, "outputs": {"out": "y"}}],
        "outputs": ["y"],
    }
    return server.request("POST", "/v1/run", program)


@pytest.mark.parametrize("shape", [(2, 6), (3, 4)])
def test_a_shape_attribute_takes_arithmetic(server, shape):
    x = np.random.default_rng(0).random(shape, "float32")
    for op, attrs, want in [
        ("reshape", {"shape": ["batch*seq"]}, x.ravel()),
        ("reshape", {"shape": [" 2 * batch", "(seq + 1)//2"]}, x.reshape(2 * len(x), -1)),
        ("reshape", {"shape": ["batch*seq//batch", -1]}, x.reshape(shape[::-1])),
        ("slice", {"starts": ["-batch", "seq-1"], "ends": ["batch", "seq"]}, x[:, -1:]),
        ("pad", {"pad": [0, "8-seq"]}, np.pad(x, [(0, 0), (0, 8 - shape[1])])),
    ]:
        np.testing.assert_array_equal(run(server, op, attrs, x).body["outputs"]["y"], want)


def test_a_declared_name_is_never_arithmetic(server):
    reply = run(
        server, "reshape", {"shape": ["n-1", "n"]}, np.ones((2, 5), "float32"), ["n", "n-1"]
    )
    assert reply.body["outputs"]["y"].shape == (5, 2)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("bach*seq", ["bach", "batch"]),
        ("batch*", ["batch*"]),
        ("seq\0", ["dimension"]),
        ("seq/2", ["seq/2", "//"]),
        ("seq**99", ["seq**99", "only"]),
        ("seq*1.5", ["integers"]),
        ("len(seq)", ["only"]),
        ("seq//0", ["by zero"]),
        ("seq//(batch-2)", ["by zero"]),
        ("-" * 999 + "1", ["200 characters"]),
    ],
)
def test_wrong_arithmetic_is_named(server, text, words):
    reply = run(server, "reshape", {"shape": [text, -1]}, np.ones((2, 6), "float32"))
    assert (reply.status, reply.body["error"]["code"]) == (422, "invalid_attribute")
    assert all(word in reply.body["error"]["message"] for word in ["step 0", *words]), reply.body


def test_arithmetic_that_is_too_long_to_keep_is_refused():
    with pytest.raises(ServiceError, match="too many terms"):
        parse_size("*".join(["(n+h+1)"] * 12), {"n": N, "h": H})


def test_sizes_become_a_tensor(ops):
    values = [2**62 + 1, -1, 0, 7]
    ops.gives("sizes", {}, {"values": values}, out=values)
    ops.gives("sizes", {}, {"values": values[:1], "shape": []}, out=values[0])
    ops.gives("sizes", {}, {"values": []}, out=np.int64([]))
