"""Seeded random programs, and models as steps: the gradients are those of PyTorch's autograd."""

import os
import random
import uuid
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn import functional

from kernelserve_client import Program, SparseRows
from onnx_models import parse

INPUTS = {"x": ["batch", "seq", 6], "y": ["seq", 6], "z": ["batch", 1, 1], "u": ["rows", 6]}
# `rows` broadcasts against `seq` in some calls only.
SIZES = [
    {"batch": 2, "seq": 5, "rows": 5},
    {"batch": 3, "seq": 4, "rows": 1},
    {"batch": 1, "seq": 1, "rows": 1},
]
WEIGHTS = {"square": (6, 6), "row": (6,), "table": (9, 6), "one": ()}
IDS = np.array([3, 0, 3, 8, 1, 0])
BINARY_LOSS = functional.binary_cross_entropy_with_logits


def named(name, theirs, operands=1, **attrs):
    return (
        lambda p, *xs: getattr(p, name)(*xs[:operands], **attrs),
        lambda *xs: theirs(*xs[:operands]),
    )


def flipped(x):
    return x.movedim(-2, -1)


def fused(activation, theirs):
    return (
        lambda p, a, b, c: p.matmul(a, b, c, a, activation=activation, transpose_y=True),
        lambda a, b, c: theirs((a @ flipped(b)).add_(c)).clone().add_(a),
    )


def last_rows(function):
    return lambda x, *affine: function(x, x.shape[-1:], *affine, eps=0.1)


# Each as a step of a program and in PyTorch, from three operands.
STEPS = [
    named("add", torch.add, 2),
    named("multiply", torch.mul, 2),
    named("subtract", lambda a, b: torch.tanh(a - b), 2, activation="tanh"),
    (lambda p, a, b, c: p.maximum(a, p.add(b, 0.1)), lambda a, b, c: torch.maximum(a, b + 0.1)),
    (lambda p, a, b, c: p.divide(a, p.exp(p.tanh(b))), lambda a, b, c: a / b.tanh().exp()),
    (lambda p, a, b, c: p.pow(p.sigmoid(a), p.tanh(b)), lambda a, b, c: a.sigmoid() ** b.tanh()),
    (
        lambda p, a, b, c: p.where(p.greater(a, 0.1), b, c),
        lambda a, b, c: torch.where(a > 0.1, b, c),
    ),
    (lambda p, a, b, c: p.clip(a, -0.7, 0.6), lambda a, b, c: a.clamp(-0.7, 0.6)),
    (lambda p, a, b, c: p.log(p.sqrt(p.abs(a) + 1)), lambda a, b, c: (a.abs() + 1).sqrt().log()),
    named("gelu", functional.gelu),
    named("swish", functional.silu),
    named("erf", torch.erf),
    named("matmul", torch.matmul, 2),
    named("matmul", lambda a, b: flipped(a) @ b, 2, transpose_x=True),
    named(
        "matmul", lambda a, b: torch.relu(a @ flipped(b)), 2, transpose_y=True, activation="relu"
    ),
    fused("gelu", functional.gelu),
    fused("relu", torch.relu),
    named("softmax", lambda a: a.softmax(a.ndim - 1 if a.ndim else 1)),
    named("log_softmax", lambda a: a.log_softmax(-2), axis=-2),
    named("layer_norm", last_rows(functional.layer_norm), 3, epsilon=0.1),
    named("rms_norm", last_rows(functional.rms_norm), 2, epsilon=0.1),
    named("group_norm", lambda a: functional.group_norm(a, 1, eps=0.1), groups=1, epsilon=0.1),
    named("attention", functional.scaled_dot_product_attention, 3),
    named("reduce_sum", lambda a: a.sum(-2), axis=-2),
    named("reduce_mean", lambda a: a.mean(1, keepdim=True), axis=1, keepdims=True),
    named("reduce_max", lambda a: a.amax(-2), axis=-2),
    named("transpose", lambda a: a.permute(1, 0, 2), axes=[1, 0, 2]),
    named("reshape", lambda a: a.reshape(-1, 6), shape=[-1, 6]),
    named("pad", lambda a: functional.pad(a, (2, -2)), pad=[2, -2]),
    (lambda p, a, b, c: p.slice(a, starts=-1, ends=-99, steps=-1), lambda a, b, c: a.flip(0)[:]),
    (lambda p, a, b, c: p.gather(a, IDS % 3, axis=-1), lambda a, b, c: a[..., IDS % 3]),
    (lambda p, a, b, c: p.embedding(a, IDS), lambda a, b, c: a[IDS]),
    (lambda p, a, b, c: p.concat([a, b, a], axis=-2), lambda a, b, c: torch.cat([a, b, a], -2)),
    (lambda p, a, b, c: p.sum([a, b, c]), lambda a, b, c: torch.stack([a, b, c]).sum(0)),
    named("sigmoid_cross_entropy", partial(BINARY_LOSS, reduction="none"), 2),
]


def is_tame(x):
    """What cancels to rounding noise could land on either side of a kink."""
    return x.numel() < 2000 and x.abs().max() < 50 and not ((x != 0) & (x.abs() < 1e-12)).any()


def leaves(arrays):
    return {k: torch.tensor(x, dtype=torch.float64, requires_grad=True) for k, x in arrays.items()}


def normals(rng, shapes):
    return {name: np.asarray(rng.standard_normal(n), np.float32) for name, n in shapes.items()}


def assert_gradients(found, loss, values, tolerance=1e-4):
    wanted = torch.autograd.grad(loss, list(values.values()), materialize_grads=True)
    largest = max(each.abs().max().item() for each in wanted)
    for name, want in zip(values, wanted, strict=True):
        if isinstance(got := found[f"grad_{name}"], SparseRows):
            rows, got = got, np.zeros(want.shape)
            np.add.at(got, rows.rows, rows.values.astype(float))
        assert got.shape == want.shape, name
        noise = tolerance * want.abs().max().item() + 1e-5 * largest
        np.testing.assert_allclose(got.astype(float), want, rtol=0, atol=noise, err_msg=name)


def return_gradients(p, loss, values):
    gradients = p.gradients(loss, values.values())
    p.output(loss=loss, **{f"grad_{k}": grad for k, grad in zip(values, gradients, strict=True)})


@pytest.mark.parametrize("seed", range(int(os.getenv("OPS_EXAMPLES") or 60)))
def test_a_random_program_has_the_gradients_of_autograd_at_each_size(ks, seed):
    rng, numbers, p = random.Random(seed), np.random.default_rng(seed), Program()
    weights = normals(numbers, WEIGHTS)
    variables = {name: ks.variable(uuid.uuid4().hex, x) for name, x in weights.items()}
    ours = variables | {name: p.input(name, "float32", shape) for name, shape in INPUTS.items()}
    calls = [
        normals(numbers, {k: [dims.get(n, n) for n in shape] for k, shape in INPUTS.items()})
        for dims in SIZES
    ]
    runs = [leaves(weights | call) for call in calls]
    while len(ours) < 24:
        step, theirs = rng.choice(STEPS)
        # Most draws do not fit, so a step gets many before it is given up.
        for _ in range(30):
            names = [rng.choice(list(ours)[rng.choice([-4, 0]) :]) for _ in range(3)]
            try:
                results = [theirs(*(run[name] for name in names)) for run in runs]
            except (RuntimeError, IndexError, ValueError):
                continue
            if all(map(is_tame, results)):
                name = f"v{len(ours)}"
                ours[name] = step(p, *map(ours.get, names))
                for run, result in zip(runs, results, strict=True):
                    run[name] = result.clone()
                break

    ends = list(ours)[-6:]
    asked = [*rng.sample([*WEIGHTS, *INPUTS], 6), *rng.sample(list(ours)[8:], 2)]
    loss = p.sum([p.reduce_mean(p.gelu(ours[name])) for name in ends])
    return_gradients(p, loss, {name: ours[name] for name in asked})
    for call, run in zip(calls, runs, strict=True):
        found, loss = ks.run(p, call), sum(functional.gelu(run[name]).mean() for name in ends)
        np.testing.assert_allclose(found.loss, loss.item(), rtol=1e-4)
        assert_gradients(found, loss, {name: run[name] for name in asked})
    for variable in variables.values():
        variable.delete()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_gradients_keep_their_values_dtype(ks, dtype):
    shapes = {"table": (9, 32), "w": (32, 32), "b": (32,), "x": (2, 6, 32)}
    arrays = {
        k: (x / 4).astype(dtype) for k, x in normals(np.random.default_rng(0), shapes).items()
    }
    p, values = Program(), leaves({name: x.astype(float) for name, x in arrays.items()})
    table, w, b, x = (ours := {k: p.input(k, dtype, n) for k, n in shapes.items()}).values()
    h = p.rms_norm(p.embedding(table, IDS) + x, b)
    h = p.layer_norm(p.attention(h, x, p.matmul(h, w, b, activation="gelu"), is_causal=True), b)
    return_gradients(p, p.reduce_mean(p.softmax_cross_entropy(h[0] @ w, IDS)), ours)
    found = ks.run(p, arrays)

    table, w, b, x = values.values()
    h = functional.rms_norm(table[IDS] + x, (32,), b, 2**-23)
    h = functional.scaled_dot_product_attention(h, x, functional.gelu(h @ w + b), is_causal=True)
    loss = functional.cross_entropy(functional.layer_norm(h, (32,), b)[0] @ w, torch.tensor(IDS))
    assert {found[f"grad_{name}"].dtype.name for name in "wbx"} == {dtype}
    assert found.grad_table.values.dtype == dtype
    # Some twenty roundings lie between the inputs and a gradient.
    assert_gradients(found, loss, values, {"bfloat16": 2**-5, "float16": 2**-8}.get(dtype, 1e-4))


# An encoder layer as exporters spell it. Its weights are large enough to give way to their packs.
LAYER = """(float[batch, seq, 64] x, float[batch, 1, 1, seq] mask) => (float[batch, seq, 64] y) {
    mean = ReduceMean(x, last)
    centred = Sub(x, mean)
    squares = Mul(centred, centred)
    variance = ReduceMean(squares, last)
    padded = Add(variance, epsilon)
    deviation = Sqrt(padded)
    normal = Div(centred, deviation)
    q1 = MatMul(normal, wq)
    k1 = MatMul(normal, wk)
    v1 = MatMul(normal, wv)
    q2 = Reshape(q1, split)
    k2 = Reshape(k1, split)
    v2 = Reshape(v1, split)
    q = Transpose<perm = [0, 2, 1, 3]>(q2)
    k = Transpose<perm = [0, 2, 3, 1]>(k2)
    v = Transpose<perm = [0, 2, 1, 3]>(v2)
    products = MatMul(q, k)
    scores = Mul(products, quarter)
    masked = Add(scores, mask)
    shares = Softmax<axis = -1>(masked)
    heads = MatMul(shares, v)
    turned = Transpose<perm = [0, 2, 1, 3]>(heads)
    joined = Reshape(turned, join)
    up_t = Transpose(up)
    wide = MatMul(joined, up_t)
    biased = Add(wide, bias)
    active = Tanh(biased)
    narrow = MatMul(active, down)
    y = Add(narrow, x)
}"""
SHAPES = {**dict.fromkeys(("wq", "wk", "wv"), (64, 64)), "up": (96, 64), "down": (96, 64)}
HELD = {k: x / 8 for k, x in normals(np.random.default_rng(0), SHAPES | {"bias": (96,)}).items()}


def layer(x, mask):
    """All its values, by name."""
    w = leaves(HELD)
    centred = x - x.mean(-1, keepdim=True)
    normal = centred / (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt()
    q, k, v = ((normal @ w[n]).unflatten(-1, (4, 16)).transpose(1, 2) for n in ("wq", "wk", "wv"))
    shares = (q @ k.mT / 4 + mask).softmax(-1)
    wide = (shares @ v).transpose(1, 2).flatten(2) @ w["up"].T
    y = (wide + w["bias"]).tanh() @ w["down"] + x
    return {"centred": centred, "q": q, "shares": shares, "wide": wide, "y": y}


def load_layer(ks, **options):
    numbers = {"epsilon": np.float32(1e-5), "quarter": np.float32(0.25), "last": [-1]}
    model = parse(LAYER, **HELD, **numbers, split=[0, 0, 4, 16], join=[0, 0, 64])
    return ks.load(model.SerializeToString(), **options)


@pytest.mark.parametrize("inner", [[], ["centred"], ["q"], ["shares", "wide"]], ids=str)
def test_a_loss_reaches_a_models_inputs_and_the_values_inside_it(ks, inner):
    p = Program()
    inputs = {"x": p.input("x", "float32", ["batch", "seq", 64])}
    inputs["mask"] = p.input("mask", "float32", ["batch", 1, 1, "seq"])
    result = p.run_model(load_layer(ks), inputs)
    loss = p.reduce_sum(p.gelu(result.y))
    return_gradients(p, loss, inputs | {name: result[name] for name in inner})
    for batch, seq in (2, 7), (1, 33), (2, 7):
        shapes = {"x": (batch, seq, 64), "mask": (batch, 1, 1, seq)}
        call = normals(np.random.default_rng(seq), shapes)
        found, values = ks.run(p, call, profile=True), leaves(call)
        made = layer(**values)
        values |= {name: made[name] for name in inner}
        assert_gradients(found, functional.gelu(made["y"]).sum(), values)

    unpacking = [each for each in found.kernels if each.name.startswith("the weight of")]
    assert {each.impl for each in unpacking if each.op == "matmul"} == {"kernelserve:folded"}
    assert inner or "attention_grad" in {each.op for each in found.kernels}


@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
def test_a_loss_passes_through_a_models_rounded_weights(ks, precision):
    call = normals(np.random.default_rng(0), {"x": (2, 7, 64), "mask": (2, 1, 1, 7)})
    p, values = Program(), leaves(call)
    inputs = {name: p.input(name, "float32", x.shape) for name, x in call.items()}
    y = p.run_model(load_layer(ks, precision=precision), inputs).y
    return_gradients(p, p.reduce_sum(p.gelu(y)), inputs)
    assert_gradients(ks.run(p, call), functional.gelu(layer(**values)["y"]).sum(), values, 0.1)


def test_a_loss_reaches_the_variables_of_a_program_that_runs_as_a_step(ks):
    arrays = normals(np.random.default_rng(0), {"w": (6, 6), "x": (4, 6)})
    w, inner, p = ks.variable(uuid.uuid4().hex, arrays["w"]), Program(), Program()
    inner.output(y=inner.tanh(inner.input("x", "float32", ["n", 6]) @ w))
    model, x = ks.load(inner), p.input("x", "float32", ["rows", 6])
    twice = p.run_model(model, {"x": p.run_model(model, {"x": x})})
    return_gradients(p, p.reduce_mean(twice @ w), {"w": w, "x": x})
    found, values = ks.run(p, {"x": arrays["x"]}), leaves(arrays)
    theirs = ((values["x"] @ values["w"]).tanh() @ values["w"]).tanh() @ values["w"]
    assert_gradients(found, theirs.mean(), values)
    w.delete()
