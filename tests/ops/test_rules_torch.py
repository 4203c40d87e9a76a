"""Each operator's rule against PyTorch's autograd in float64, private operators included."""

import zlib
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn import functional

from kernelserve.ir.graph import Graph, Value
from kernelserve.ir.types import TensorType
from kernelserve.ops import ALL_OPERATORS
from kernelserve.passes import planner_of
from kernelserve.passes.gradients import differentiate
from ops.graphs import LIMITS

RANDOM = np.random.default_rng(0)
LOWEST = np.finfo(np.float32).min


def normal(*shape):
    return np.asarray(RANDOM.standard_normal(shape), np.float32)


def few_values(*shape):
    """With ties and zeros."""
    return RANDOM.integers(-2, 3, shape).astype(np.float32)


def gradients(op, inputs, attrs, output, grad_out):
    """Of `sum(op(inputs) * grad_out)`, for each float array among the inputs."""
    arrays, graph = {}, Graph()

    def feed(array):
        value = Value(f"%{len(arrays)}", TensorType(array.dtype.name, array.shape))
        graph.inputs[value], arrays[value] = (len(arrays),), array
        return value

    def add(name, attrs={}, output="out", **reads):  # noqa: B006
        node = graph.add(ALL_OPERATORS[name], reads, attrs, {output: name}, name)
        return (node.outputs[output],)

    reads = {k: tuple(map(feed, v if isinstance(v, list) else [v])) for k, v in inputs.items()}
    floats = [value for value in arrays if value.dtype == "float32"]
    weighted = add("multiply", x=add(op, attrs, output, **reads), y=(feed(grad_out),))
    (loss,) = add("reduce_sum", x=weighted)
    graph.outputs = {str(n): v for n, v in enumerate(differentiate(graph, loss, floats, "all"))}
    plan = planner_of(graph.pruned(), source=graph).plan({}, {}, LIMITS)
    results, *_ = plan.executable.run(
        [*(x.tobytes() for x in arrays.values()), *plan.own_inputs], None
    )
    shapes = (slot.shape for slot in plan.outputs.values())
    return [np.frombuffer(x, np.float32).reshape(n) for x, n in zip(results, shapes, strict=True)]


def check(op, reference, inputs, attrs=None, output="out"):
    leaves = []

    def tensor(x):
        if isinstance(x, list):
            return list(map(tensor, x))
        if x.dtype != np.float32:
            return torch.tensor(x)
        leaves.append(torch.tensor(x, dtype=torch.float64, requires_grad=True))
        return leaves[-1]

    out = reference(*map(tensor, inputs.values()))
    grad_out = np.random.default_rng(zlib.crc32(op.encode())).standard_normal(out.shape)
    grad_out = np.asarray(grad_out, np.float32)
    wanted = torch.autograd.grad(out, leaves, torch.tensor(grad_out), materialize_grads=True)
    found = gradients(op, inputs, attrs or {}, output, grad_out)
    for got, want in zip(found, wanted, strict=True):
        want = want.numpy()
        assert got.shape == want.shape
        np.testing.assert_allclose(got, want, rtol=0, atol=2e-5 * abs(want).max(initial=0) + 1e-12)


def formula(function, operands=1):
    return {"code": ((function, *range(operands)),)}


def scattered(reduction, x, indices, updates):
    name = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}.get(reduction, reduction)
    return x.scatter_reduce(1, indices, updates, name)


def one_by_one(x, indices, updates):
    x = x.clone()
    for index, update in zip(indices, updates, strict=True):
        x[tuple(index)] = update
    return x


def attention(query, key, value, mask=None, is_causal=False, scale=None, **private):
    if heads := private.get("heads"):
        counts = heads, *[private.get("kv_heads", heads)] * 2
        query, key, value = (
            x.unflatten(-1, (count, -1)).transpose(-2, -3)
            for x, count in zip((query, key, value), counts, strict=True)
        )
    if key.ndim > 2 and 1 < key.shape[-3] < query.shape[-3]:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = query @ key.mT * (scale or max(key.shape[-1], 1) ** -0.5)
    if cap := private.get("softcap"):
        scores = cap * torch.tanh(scores / cap)
    if mask is not None and mask.dtype == torch.bool:
        scores = scores.masked_fill(~mask, -torch.inf)
    elif mask is not None:
        is_filled = (mask < -1e38) & (private.get("mask_mode") == "filled")
        scores = torch.where(is_filled, 0, scores) + mask
    if is_causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:]).triu(1) > 0, -torch.inf)
    is_blind = (scores == -torch.inf).all(-1, keepdim=True)
    out = (scores.masked_fill(is_blind, 0).softmax(-1) * ~is_blind) @ value
    return out.transpose(-2, -3).flatten(-2) if heads else out


X, CUBE, ROW = normal(3, 33), normal(2, 6, 5), normal(33)
POSITIVE, ONE = abs(X) + 0.5, np.array(0.7, np.float32)
COLUMNS = RANDOM.integers(0, 4, (3, 7))
PAIRS = np.array([[0, 5], [1, -1], [0, 5], [1, 2]])
# The operator, its reference, its inputs, and perhaps its attributes and the output.
CASES = [
    ("abs", torch.abs, {"x": few_values(9)}),
    ("erf", torch.erf, {"x": X}),
    ("pow", torch.pow, {"x": POSITIVE, "y": ROW}),
    ("pow", torch.pow, {"x": abs(few_values(20)), "y": abs(few_values(20))}),
    ("clip", torch.clamp, {"x": X, "min": -POSITIVE[0], "max": ONE}),
    ("clip", lambda x: x + 0, {"x": X}),
    ("where", torch.where, {"condition": X > 0, "x": ROW, "y": ONE}),
    ("log_softmax", lambda x: x.log_softmax(0), {"x": X}, {"axis": 0}),
    ("reduce_max", lambda x: x.amax(1), {"x": few_values(4, 5)}, {"axis": (1,)}),
    ("reduce_min", lambda x: x.amin(), {"x": CUBE}),
    ("reduce_product", lambda x: x.prod(1), {"x": few_values(20, 4)}, {"axis": (1,)}),
    ("cumsum", lambda x: x.cumsum(1) - x, {"x": X}, {"axis": 1, "exclusive": True}),
    ("sum_to", lambda x: x.sum(0), {"x": X}, {"shape": (33,)}),
    ("broadcast_to", lambda x: x.expand(2, 3, 33), {"x": ROW[None]}, {"shape": (2, 3, 33)}),
    ("range", lambda a, b: a + b * torch.arange(9), {"start": ONE, "step": ONE}, {"count": (9,)}),
    ("dequantize", lambda x: x + 0, {"x": X}),
    ("sum", lambda xs: sum(xs), {"xs": [X, POSITIVE, X]}),
    ("axpy", lambda x, y, a: a * x + y, {"x": X, "y": POSITIVE, "alpha": ONE}),
    ("sgd", lambda x, y, a: x - a * y, {"param": X, "grad": POSITIVE, "learning_rate": ONE}),
    (
        "unslice",
        lambda x: functional.pad(x, (2, 5)),
        {"x": ROW},
        {"starts": (2,), "ends": (35,), "shape": (40,)},
    ),
    ("layer_norm", lambda x: x.mean((1, 2)), {"x": CUBE}, {"axis": 1}, "mean"),
    ("layer_norm", lambda x: x.var(2, correction=0), {"x": CUBE}, {}, "variance"),
    ("rms_norm", lambda x: functional.rms_norm(x, (33,), eps=2**-23), {"x": X}),
    (
        "rms_norm",
        lambda x, scale: functional.rms_norm(x, (6, 5), scale.reshape(6, 5), 0.1),
        {"x": CUBE, "scale": normal(30)},
        {"axis": 1, "epsilon": 0.1},
    ),
    ("group_norm", lambda x: functional.group_norm(x, 3), {"x": X}, {"groups": 3}),
    (
        "group_norm",
        lambda x, scale, bias: functional.group_norm(x, 2, scale, bias, 0.1),
        {"x": normal(2, 6, 5, 3), "scale": normal(6), "bias": normal(6)},
        {"groups": 2, "epsilon": 0.1},
    ),
    (
        "softmax_cross_entropy",
        partial(functional.cross_entropy, reduction="none"),
        {"logits": X, "labels": np.array([32, -100, 0])},
        {"ignore_index": -100},
    ),
    *(
        ("formula", lambda xs, f=f: f(*xs), {"xs": [X]}, formula(name))
        for name, f in {"sin": torch.sin, "cos": torch.cos, "softplus": functional.softplus}.items()
    ),
    *(
        ("formula", lambda xs, f=f: f(*xs), {"xs": [3 * X, POSITIVE[0]]}, formula(name, 2))
        for name, f in {"fmod": torch.fmod, "mod": torch.remainder}.items()
    ),
    (
        "formula",
        lambda xs: (xs[0] * xs[1]).floor() * xs[0] + xs[0] * xs[1],
        {"xs": [X, ROW]},
        {"code": (("multiply", 0, 1), ("floor", 2), ("multiply", 3, 0), ("add", 4, 2))},
    ),
    *(
        (
            "pad",
            partial(functional.pad, pad=pad, mode=mode),
            {"x": CUBE},
            {"pad": pad, "mode": mode},
        )
        for mode in ("constant", "reflect", "replicate", "circular")
        for pad in ((3, 1), (0, 4, 2, 1))
    ),
    (
        "pad",
        lambda x, value: functional.pad(x - value, (-2, 3, 1, -1)) + value,
        {"x": CUBE, "value": ONE[None]},
        {"pad": (-2, 3, 1, -1)},
    ),
    ("top_k", lambda x: x.topk(2, 1).values, {"x": CUBE}, {"k": (2,), "axis": 1}, "values"),
    ("gather", lambda x, i: x[i], {"x": CUBE, "indices": np.array([1, -1, 1])}),
    ("gather", lambda x, i: x[:, i], {"x": CUBE, "indices": PAIRS}, {"axis": -2}),
    ("gather", lambda x, i: x[..., i], {"x": CUBE, "indices": np.array(2)}, {"axis": 2}),
    ("gather", lambda x, i: x[i], {"x": CUBE, "indices": np.zeros(0, np.int64)}),
    ("gather_elements", lambda x, i: x.gather(1, i), {"x": X, "indices": COLUMNS}, {"axis": 1}),
    ("gather_nd", lambda x, i: x[i[:, 0], i[:, 1]], {"x": CUBE, "indices": PAIRS}),
    (
        "gather_nd",
        lambda x, i: x[[0, 1], i[:, 0]],
        {"x": CUBE, "indices": np.array([[4], [1]])},
        {"batch_dims": 1},
    ),
    ("scatter_nd", one_by_one, {"x": CUBE, "indices": PAIRS, "updates": normal(4, 5)}),
    *(
        (
            "scatter_elements",
            partial(scattered, reduction),
            {"x": few_values(3, 5), "indices": COLUMNS, "updates": few_values(3, 7)},
            {"axis": 1, "reduction": reduction},
        )
        for reduction in ("add", "mean", "mul", "max", "min")
    ),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_rule(case):
    check(*case)


def blind(mask):
    mask[..., 1, :] = False
    return mask


# The shapes of query, key and value, a mask, and attributes.
ATTENTION = {
    "one matrix": ((5, 3), (7, 3), (7, 2), None, {"scale": 0.9}),
    "one query and one size": ((2, 1, 1), (2, 4, 1), (2, 4, 3), None, {}),
    "blocks": ((2, 3, 131, 33), (2, 3, 70, 33), (2, 3, 70, 31), None, {}),
    "causal, more queries": ((2, 150, 8), (2, 90, 8), (2, 90, 8), None, {"is_causal": True}),
    "causal, more keys": ((2, 70, 8), (2, 99, 8), (2, 99, 8), normal(70, 99), {"is_causal": True}),
    "several rounds": ((1500, 64), (1500, 64), (1500, 64), None, {"is_causal": True}),
    "grouped": ((2, 6, 5, 4), (2, 2, 7, 4), (2, 2, 7, 3), normal(6, 1, 7), {}),
    "broadcast": ((1, 3, 5, 4), (2, 1, 7, 4), (7, 3), normal(2, 1, 5, 7), {}),
    "a query sees nothing": ((2, 5, 4), (2, 7, 4), (2, 7, 4), blind(normal(2, 5, 7) > -1), {}),
    "a mask of queries": ((2, 5, 4), (2, 7, 4), (2, 7, 4), blind(np.ones((5, 1), bool)), {}),
    "side by side": ((2, 5, 24), (1, 7, 8), (2, 7, 6), None, {"heads": 6, "kv_heads": 2}),
    "softcap": ((2, 5, 4), (2, 7, 4), (2, 7, 4), normal(7), {"softcap": 1.5}),
    "filled": (
        *((2, 5, 4), (2, 7, 4), (2, 7, 4)),
        np.where(blind(normal(5, 7) > -1), 0, LOWEST).astype(np.float32),
        {"mask_mode": "filled"},
    ),
    "no keys": ((2, 5, 4), (2, 0, 4), (2, 0, 4), None, {}),
    "no size": ((2, 5, 0), (2, 7, 0), (2, 7, 4), normal(5, 7), {}),
}


@pytest.mark.parametrize("name", ATTENTION)
def test_attention(name):
    *shapes, mask, attrs = ATTENTION[name]
    inputs = dict(zip(("query", "key", "value"), (normal(*each) for each in shapes), strict=True))
    inputs |= {} if mask is None else {"mask": mask}
    check("attention", partial(attention, **attrs), inputs, attrs)
