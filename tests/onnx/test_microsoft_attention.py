"""GroupQueryAttention, RotaryEmbedding and the norms around them, against ONNX Runtime."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from kernelserve.errors import ServiceError
from microsoft_nodes import check, model_of, normal
from onnx_models import load, reference, run

HEADS, KV_HEADS, SIZE = 4, 2, 32


def tables(width=SIZE // 2):
    angles = normal(40, width)
    return {"cos": np.cos(angles), "sin": np.sin(angles)}


def step(batch, past, length):
    return {
        "q": normal(batch, length, HEADS * SIZE),
        "k": normal(batch, length, KV_HEADS * SIZE),
        "v": normal(batch, length, KV_HEADS * SIZE)[..., ::-1].copy(),
        "past_k": normal(batch, KV_HEADS, past, SIZE),
        "past_v": -normal(batch, KV_HEADS, past, SIZE),
        "last": np.full(batch, past + length - 1, np.int32),
    }


def grouped(attrs="", operands="q, k, v", more=""):
    attrs = f"num_heads={HEADS}, kv_num_heads={KV_HEADS}{attrs and ', '}{attrs}"
    operands += f", past_k, past_v, last, total{more}"
    return f"y, keys, values = com.microsoft.GroupQueryAttention<{attrs}>({operands})"


@pytest.mark.parametrize(("batch", "past", "length"), [(2, 0, 5), (3, 7, 1), (1, 4, 6)])
@pytest.mark.parametrize(
    "attrs",
    [
        "",
        "scale=0.3, softcap=2.0",
        "local_window_size=3",
        "do_rotary=1",
        "do_rotary=1, rotary_interleaved=1",
    ],
)
def test_group_query_attention(attrs, batch, past, length):
    weights = tables() if "rotary" in attrs else {}
    node = grouped(attrs, more="".join(f", {name}" for name in weights))
    check(node, step(batch, past, length), total=np.int32(past + length), **weights)


def test_query_key_and_value_may_come_in_one_tensor():
    inputs = step(2, 3, 1)
    inputs["qkv"] = np.concatenate([inputs.pop(name) for name in "qkv"], -1)
    node = grouped("do_rotary=1", 'qkv, "", ""', ", cos, sin")
    check(node, inputs, total=np.int32(4), **tables(SIZE // 4))


def test_each_sample_has_a_length_of_its_own():
    inputs = step(2, 6, 1) | {"last": np.int32([6, 2])}
    model = model_of(grouped(), inputs, total=np.int32(7))
    got, want = run(load(model), inputs), reference(model, inputs)
    assert_allclose(got["y"], want["y"], 0, 1e-5)
    assert_allclose(got["keys"][1, :, :3], want["keys"][1, :, :3])


@pytest.mark.parametrize(
    ("attrs", "more", "name"),
    [
        ("smooth_softmax=1", "", "smooth_softmax"),
        ("qk_output=1", "", "qk_output"),
        ("novelty=1", "", "novelty"),
        ("", ', "", "", "", "", sink', "head_sink"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(attrs, more, name):
    weights = {"total": np.int32(2), "sink": normal(HEADS)}
    with pytest.raises(ServiceError, match=name):
        load(model_of(grouped(attrs, more=more), step(1, 1, 1), **weights))


@pytest.mark.parametrize("shape", [(2, 5, HEADS * SIZE), (2, HEADS, 5, SIZE)])
@pytest.mark.parametrize("positions", [[3], [[0, 1, 2, 3, 4], [9, 7, 7, 39, 0]]])
@pytest.mark.parametrize(
    ("attrs", "width"),
    [("", 16), ("<interleaved=1>", 16), (f"<rotary_embedding_dim=16, num_heads={HEADS}>", 8)],
)
def test_rotary_embedding(attrs, width, positions, shape):
    node = f"y = com.microsoft.RotaryEmbedding{attrs}(x, at, cos, sin)"
    check(node, {"x": normal(*shape), "at": np.int64(positions)}, **tables(width))


@pytest.mark.parametrize(
    "node",
    [
        "y = SimplifiedLayerNormalization<epsilon=0.1, axis=-1, stash_type=1>(x, gamma)",
        'y, "", "", total = com.microsoft.SkipSimplifiedLayerNormalization(x, skip, gamma, bias)',
        'y, "", "", total = com.microsoft.SkipLayerNormalization(x, skip, gamma, bias, gamma)',
        "y = com.microsoft.SkipLayerNormalization<epsilon=0.1>(x, skip, gamma)",
        "y = com.microsoft.Gelu(x)",
        "y = com.microsoft.BiasGelu(x, bias)",
        "y = com.microsoft.FastGelu(x, bias)",
        "y = com.microsoft.QuickGelu(x)",
        "y = com.microsoft.QuickGelu<alpha=1.0>(x)",
    ],
)
def test_norms_and_activations(node):
    inputs = {"x": normal(2, 3, 33), "skip": normal(2, 3, 33)[::-1].copy()}
    check(node, inputs, gamma=normal(33), bias=normal(34)[1:])
