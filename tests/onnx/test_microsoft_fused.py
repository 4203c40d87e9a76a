"""The operators that ONNX Runtime's optimisers write, against ONNX Runtime."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from kernelserve.errors import ServiceError
from microsoft_nodes import check, model_of, normal
from onnx_models import load, parse, reference, run

BATCH, LENGTH, HEADS, SIZE = 3, 5, 2, 8
WIDTH = HEADS * SIZE
MASKS = ["none", "ends", "ends and starts", "offsets", "keys", "pairs"]


def mask_of(form, keys):
    """As the inputs that hold it. Every query sees a key, even under a causal mask."""
    ends = [keys, 2, keys - 1]
    pairs = np.random.default_rng(0).integers(0, 3, (BATCH, LENGTH, keys)) | (np.arange(keys) == 0)
    forms = {
        "ends": ends,
        "ends and starts": [*ends, 0, 0, int(keys > LENGTH + 2)],
        "offsets": [*ends, *range(2 * BATCH + 2)],
        "keys": pairs[:, 0],
        "pairs": pairs,
        "one column": np.zeros((BATCH, 1)),
    }
    return {} if form == "none" else {"mask": np.int32(forms[form])}


def named(inputs, *names):
    return ", ".join(name if name in inputs else '""' for name in names)


def projection(columns=3 * WIDTH):
    return {"w": normal(WIDTH, columns) / 4, "b": normal(columns)}


def attention(inputs, attrs="", outputs="y"):
    operands = named(inputs, "mask", "past", "added")
    return f"{outputs} = com.microsoft.Attention<num_heads={HEADS}{attrs}>(x, w, b, {operands})"


@pytest.mark.parametrize("mask", [*MASKS, "one column"])
@pytest.mark.parametrize("past", [None, 0, 3])
@pytest.mark.parametrize("unidirectional", [0, 1])
def test_attention(unidirectional, past, mask):
    inputs = {"x": normal(BATCH, LENGTH, WIDTH), **mask_of(mask, LENGTH + (past or 0))}
    if past is not None:
        inputs["past"] = normal(2, BATCH, HEADS, past, SIZE)
    node = attention(inputs, f", unidirectional={unidirectional}", "y, present")
    check(node, inputs, **projection())


@pytest.mark.parametrize("mask", ["none", "keys"])
@pytest.mark.parametrize("added", [(BATCH, HEADS), (1, HEADS), (BATCH, 1)])
def test_attention_with_a_bias_and_every_attribute(added, mask):
    inputs = {"x": normal(BATCH, LENGTH, WIDTH), **mask_of(mask, LENGTH)}
    inputs["added"] = normal(*added, LENGTH, LENGTH)
    attrs = ", scale=0.2, mask_filter_value=-2.0, qkv_hidden_sizes=[16, 16, 6], unidirectional=1"
    check(attention(inputs, attrs), inputs, **projection(38))


def test_keys_may_start_late():
    inputs = {"x": normal(BATCH, LENGTH, WIDTH), "mask": np.int32([5, 4, 9, 2, 0, 4])}
    check(attention(inputs), inputs, **projection())


def test_a_sample_that_is_all_padding_is_not_nan():
    inputs = {"x": normal(2, LENGTH, WIDTH), "mask": np.int32([0, 2])}
    # Beside a fill of -10000, a score keeps ten bits of its fraction.
    check(attention(inputs), inputs, 2e-3, **projection())


def test_a_masks_form_may_be_known_only_from_its_size():
    text = f"(float[n, 5, 16] x, int32[m] mask) => (float[] y) {{ {attention(['mask'])} }}"
    loaded = load(model := parse(text, **projection()))
    for form in "ends", "ends and starts":
        inputs = {"x": normal(BATCH, LENGTH, WIDTH), **mask_of(form, LENGTH)}
        assert_allclose(run(loaded, inputs)["y"], reference(model, inputs)["y"], 0, 1e-5)
    with pytest.raises(ServiceError, match="does not fit a batch of 3"):
        run(loaded, inputs | {"mask": np.int32([1, 2])})


def multi_head(inputs, attrs="", outputs="y"):
    operands = named(inputs, "q", "k", "v", "b", "mask", "added", "past_k", "past_v", "count")
    return f"{outputs} = com.microsoft.MultiHeadAttention<num_heads={HEADS}{attrs}>({operands})"


def operands(keys=LENGTH, queries=LENGTH, values=WIDTH):
    return {
        "q": normal(BATCH, queries, WIDTH),
        "k": normal(BATCH, keys, WIDTH)[::-1].copy(),
        "v": -normal(BATCH, keys, values),
        "b": normal(2 * WIDTH + values),
    }


@pytest.mark.parametrize("mask", [form for form in MASKS if "starts" not in form])
@pytest.mark.parametrize("past", [0, 3])
@pytest.mark.parametrize("unidirectional", [0, 1])
def test_multi_head_attention(unidirectional, past, mask):
    inputs = operands() | mask_of(mask, LENGTH + past)
    if past:
        inputs["past_k"], inputs["past_v"] = normal(2, BATCH, HEADS, past, SIZE)
    check(multi_head(inputs, f", unidirectional={unidirectional}", "y, keys, values"), inputs)


@pytest.mark.parametrize("unidirectional", [0, 1])
@pytest.mark.parametrize("queries", [1, 4])
@pytest.mark.parametrize("is_cached", [False, True])
def test_cross_attention(is_cached, queries, unidirectional):
    inputs = operands(7, queries, WIDTH if is_cached else 6) | mask_of("keys", 7)
    inputs["added"] = normal(1, HEADS, queries, 7)
    if is_cached:
        inputs["k"], inputs["v"] = normal(2, BATCH, HEADS, 7, SIZE)
    attrs = f", scale=0.5, mask_filter_value=-3.0, unidirectional={unidirectional}"
    check(multi_head(inputs, attrs), inputs)


@pytest.mark.parametrize(
    ("node", "name"),
    [
        (attention([], ", do_rotary=1"), "do_rotary"),
        (attention([], ", past_present_share_buffer=1"), "past_present_share_buffer"),
        (attention(["mask"]), "mask must have 1 to 3 dimensions"),
        (multi_head(["q"]), "packed"),
        (multi_head(["q", "k", "v", "count"]), "past_sequence_length"),
        (multi_head("qkv", outputs='y, "", "", qk'), "qk"),
        ('y = com.microsoft.FusedGemm<activation="ScaledTanh">(w, w)', "ScaledTanh"),
        ('y = com.microsoft.FusedGemm<activation="Relu", activation_beta=1.0>(w, w)', "_beta"),
        ('y = com.microsoft.FusedConv<activation="Clip">(x, x)', "2 activation_params"),
        ("y = com.microsoft.FusedConv<strides=1>(x, x)", "strides has the wrong type"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(node, name):
    inputs = dict.fromkeys("xqkv", normal(1, 2, WIDTH))
    inputs |= {"mask": np.ones((1, 1, 2, 2), np.int32), "count": np.int32([0])}
    with pytest.raises(ServiceError, match=name):
        load(model_of(node, inputs, **projection()))


@pytest.mark.parametrize("given", ["", "segments mask", "positions mask", "row"])
def test_embed_layer_normalization(given):
    ids = np.int32([[3, 0, 9, 9], [1, 2, 0, 5]])
    optional = {
        "segments": ids % 2,
        "mask": np.int32([[1, 1, 1, 1], [1, 1, 0, 0]]),
        "positions": ids // 2,
        "row": ids[:1] // 2,
    }
    inputs = {"ids": ids} | {name: optional[name] for name in given.split()}
    kinds = "kinds" if "segments" in inputs else '""'
    last = named(inputs, "mask", "row" if "row" in inputs else "positions")
    node = (
        "y, lengths, total = com.microsoft.EmbedLayerNormalization<epsilon=0.1>"
        f"(ids, {named(inputs, 'segments')}, words, places, {kinds}, gamma, beta, {last})"
    )
    tables = {"words": normal(10, 33), "places": normal(6, 33), "kinds": normal(2, 33)}
    check(node, inputs, **tables, gamma=normal(33), beta=normal(34)[1:])


@pytest.mark.parametrize(
    ("attrs", "x", "w"),
    [
        ("alpha=0.5", (2, 3, 4), (4, 5)),
        ("transA=1", (2, 4, 3), (4, 5)),
        ("transA=1, transB=1, alpha=-2.0", (4,), (2, 5, 4)),
        ("transB=1", (3, 4), (4,)),
        ("transBatchA=1", (3, 2, 6, 4), (2, 6, 4, 5)),
        ("transBatchA=1, transA=1, transBatchB=1, transB=1", (4, 2, 6, 3), (5, 2, 6, 4)),
    ],
)
def test_fused_matmul(attrs, x, w):
    check(f"y = com.microsoft.FusedMatMul<{attrs}>(x, w)", {"x": normal(*x), "w": normal(*w)})


@pytest.mark.parametrize(
    "attrs",
    [
        *(f'"{name}"' for name in ("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh")),
        *(f'"{name}", activation_alpha=0.3' for name in ("Elu", "LeakyRelu", "ThresholdedRelu")),
        '"HardSigmoid", activation_alpha=0.3, activation_beta=0.4',
        '"Selu", activation_alpha=0.3, activation_gamma=2.0',
    ],
)
def test_fused_gemm(attrs):
    attrs += ", alpha=0.5, beta=2.0, transA=1, transB=1"
    node = f"y = com.microsoft.FusedGemm<activation={attrs}>(x, w, b)"
    check(node, {"x": normal(4, 3)}, w=normal(5, 4), b=normal(5))


@pytest.mark.parametrize("more", ["", ", b", ", b, z"])
@pytest.mark.parametrize(
    "attrs",
    [
        *(f'"{name}"' for name in ("Relu", "Sigmoid", "Tanh")),
        '"LeakyRelu", activation_params=[0.2]',
        '"Clip", activation_params=[-0.5, 1.0]',
        '"HardSigmoid", activation_params=[0.3, 0.4]',
    ],
)
def test_fused_conv(attrs, more):
    attrs += ", group=2, pads=[1, 0, 1, 0], strides=[1, 2], dilations=[1, 2], kernel_shape=[3, 2]"
    inputs = {"x": normal(2, 4, 5, 7), "z": normal(2, 6, 5, 3)}
    node = f"y = com.microsoft.FusedConv<activation={attrs}>(x, w{more})"
    check(node, inputs, w=normal(6, 2, 3, 2), b=normal(6))


def test_layer_normalization_in_an_opset_that_lacks_it():
    text = "(float[2, 3, 5] x) => (float[] y) { y = LayerNormalization<axis=1>(x, gamma, gamma) }"
    model, inputs = parse(text, 11, gamma=normal(3, 5)), {"x": normal(2, 3, 5)}
    assert_allclose(run(load(model), inputs)["y"], reference(model, inputs)["y"], 0, 1e-5)


def test_gemm_fast_gelu():
    """ONNX Runtime has it only for GPUs."""
    inputs, weights = {"x": normal(2, 3, WIDTH)}, projection()
    fused = model_of("y = com.microsoft.GemmFastGelu(x, w, b)", inputs, **weights)
    apart = "y = com.microsoft.FastGelu(product, b)  product = MatMul(x, w)"
    wanted = reference(model_of(apart, inputs, **weights), inputs)
    assert_allclose(run(load(fused), inputs)["y"], wanted["y"], 0, 1e-5)
