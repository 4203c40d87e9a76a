"""ONNX Runtime's own attention and rotary embeddings."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, Literal

from kernelserve.ir import shapes
from kernelserve.ir.formula import apply
from kernelserve.ir.sizes import NeedsSizes, Size

from ..builder import Builder, is_concrete
from ..errors import require
from ..terms import Sizes, Term
from . import attention
from .attention import join_heads, split_heads, within
from .microsoft_quantization import MatMulIntegerToFloat
from .norms import SimplifiedLayerNormalization

DOMAIN = "com.microsoft"


def _refuse(**unsupported: Term | None) -> None:
    for name, given in unsupported.items():
        require(not given, f"the input {name} is not supported")


def _shown(b: Builder, mask: Term, batch: Size, keys: Size) -> Term:
    """Which keys a mask shows, to broadcast to [batch, heads, queries, keys]."""
    require(mask.dtype == "int32", "its mask must be int32, but is {}", mask)
    require(mask.rank in (1, 2, 3), "its mask must have 1 to 3 dimensions, but is {}", mask)
    if mask.rank > 1:
        rows = mask.shape[1] if mask.rank == 3 else 1
        return b.reshape(b.compute(mask > 0, "bool"), (mask.shape[0], 1, rows, mask.shape[-1]))

    # Where each sample's keys end. Twice as many also say where they start, and the longest form
    # goes on with offsets that only ONNX Runtime's GPU kernels read.
    is_known = mask.size in (batch, 2 * batch, 3 * batch + 2)
    if not is_known and not is_concrete([mask.size, batch]):
        raise NeedsSizes
    require(is_known, "its mask {} does not fit a batch of {}", mask, batch)
    key = b.positions(keys)
    shown = key < b.along(b.slice(mask, 0, 0, batch), 0, 4)
    if mask.size == 2 * batch:
        shown = apply("minimum", shown, b.along(b.slice(mask, 0, batch, 2 * batch), 0, 4) <= key)
    return b.compute(shown, "bool")


def _attend(
    b: Builder,
    heads: Sequence[Term],
    pasts: Sequence[Term],
    mask: Term | None,
    bias: Term | None,
    fill: float,
    scale: float,
    is_causal: int,
) -> list[Term]:
    """For the query, key and value as [batch, heads, length, size]. Also gives the last two after
    their pasts. A hidden key's score has `fill` added, so a row of padding is not NaN."""
    query, key, value = heads
    (batch, _, length, _), new = query.shape, key.shape[2]
    if pasts:
        key, value = b.concat([pasts[0], key], 2), b.concat([pasts[1], value], 2)
    keys = key.shape[2]
    if mask and mask.shape[1:] != (1,):  # a single column stands for no mask
        shown = _shown(b, mask, batch, keys)
        added = b.emit("where", "float32", condition=shown, x=_real(b, 0), y=_real(b, fill))
        bias = b.compute(added + bias) if bias else added
    if is_causal and (pasts or new != length):
        places = b.along(b.positions(length), 0, 2)
        visible = b.positions(keys) - places <= b.known(keys - new)
        if new != length:  # ONNX Runtime shows the last query every key
            visible = apply("maximum", visible, b.known(length - 1) <= places)
        bias, is_causal = within(b, bias, b.compute(visible, "bool")), 0
    how = {"mask": bias, "scale": scale or None, "is_causal": bool(is_causal)}
    out = b.emit("attention", query.dtype, query=query, key=key, value=value, **how)
    return [join_heads(b, out), key, value]


def _real(b: Builder, number: float) -> Term:
    return b.literal(number, "float32")


def _self_attention(
    b: Builder, packed: Term, sizes: Sequence[Size] | None, count: int, past: Term | None, *how: Any
) -> list[Term]:
    """For the query, key and value side by side. The past is the keys stacked on the values."""
    require(packed.rank == 3, "its input must be [batch, length, width]")
    require(count > 0, "num_heads must be positive, but is {}", count)
    widths = sizes or [packed.shape[2] // 3] * 3
    fits = len(widths) == 3 and not shapes.differ((sum(widths),), packed.shape[2:])
    require(fits, "its weights' {} columns are not those of query, key and value", packed.shape[2])
    is_stacked = not past or (past.rank == 5 and not shapes.differ(past.shape[:1], (2,)))
    require(is_stacked, "its past must be [2, batch, heads, length, size], but is {}", past)
    ends = pairwise(accumulate(widths, initial=0))
    heads = [split_heads(b, b.slice(packed, 2, start, end), count) for start, end in ends]
    out, *cache = _attend(b, heads, [b.pick(past, 0, at) for at in (0, 1)] if past else [], *how)
    if not b.wants(1):
        return [out]
    return [out, b.concat([b.reshape(each, (1, *each.shape)) for each in cache], 0)]


def Attention(
    b: Builder,
    x: Term,
    weights: Term,
    bias: Term | None = None,
    mask_index: Term | None = None,
    past: Term | None = None,
    attention_bias: Term | None = None,
    past_sequence_length: Term | None = None,
    *,
    num_heads: int,
    do_rotary: Literal[0] = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: Literal[0] = 0,
    qkv_hidden_sizes: list[int] | None = None,
    rotary_embedding_dim: Literal[0] = 0,
    scale: float = 0.0,
    unidirectional: Literal[0, 1] = 0,
) -> list[Term]:
    """No `do_rotary`, `past_present_share_buffer` or 4D mask."""
    _refuse(past_sequence_length=past_sequence_length)
    packed = b.emit("matmul", x.dtype, x=x, y=weights, bias=bias)
    how = mask_index, attention_bias, mask_filter_value, scale, unidirectional
    return _self_attention(b, packed, qkv_hidden_sizes, num_heads, past, *how)


def QAttention(
    b: Builder,
    x: Term,
    weights: Term,
    bias: Term,
    x_scale: Term,
    weight_scale: Term,
    mask_index: Term | None = None,
    x_zero: Term | None = None,
    weight_zero: Term | None = None,
    past: Term | None = None,
    *,
    num_heads: int,
    do_rotary: Literal[0] = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: Literal[0] = 0,
    qkv_hidden_sizes: list[int] | None = None,
    scale: float = 0.0,
    unidirectional: Literal[0, 1] = 0,
) -> list[Term]:
    """No `do_rotary`, `past_present_share_buffer` or 4D mask."""
    packed = MatMulIntegerToFloat(b, x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    how = mask_index, None, mask_filter_value, scale, unidirectional
    return _self_attention(b, packed, qkv_hidden_sizes, num_heads, past, *how)


def MultiHeadAttention(
    b: Builder,
    query: Term,
    key: Term | None = None,
    value: Term | None = None,
    bias: Term | None = None,
    key_padding_mask: Term | None = None,
    attention_bias: Term | None = None,
    past_key: Term | None = None,
    past_value: Term | None = None,
    past_sequence_length: Term | None = None,
    cache_indirection: Term | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: Literal[0, 1] = 0,
) -> list[Term]:
    """No packed query or key, `past_sequence_length`, `cache_indirection` or `qk`."""
    _refuse(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
    require(not b.wants(3), "the output qk is not supported")
    require(key and value, "a packed query or key is not supported")
    require(bool(past_key) == bool(past_value), "it needs both past_key and past_value, or neither")
    require(num_heads > 0, "num_heads must be positive, but is {}", num_heads)
    assert key and value
    heads: list[Term] = []
    start: Size = 0
    for x in query, key, value:
        if x is query or x.rank != 4:  # an encoder's cached heads have their bias already
            if bias:
                end = bias.size if len(heads) == 2 else start + x.shape[2]
                x, start = b.emit("add", x.dtype, x=x, y=b.slice(bias, 0, start, end)), end
            x = split_heads(b, x, num_heads)
        heads.append(x)
    pasts = [past_key, past_value] if past_key and past_value else []
    how = key_padding_mask, attention_bias, mask_filter_value, scale, unidirectional
    return _attend(b, heads, pasts, *how)


def _rotated(b: Builder, x: Term, cos: Term, sin: Term, positions: Term, interleaved: int) -> Term:
    """For x [batch, length, heads, size], and tables with a column for each pair."""
    require(
        cos.rank == 2 and cos.shape == sin.shape,
        "cos_cache {} and sin_cache {} must be matrices of one shape",
        cos,
        sin,
    )
    size, turned = x.shape[3], 2 * cos.shape[1]
    require(isinstance(turned, int), "cos_cache {} must have a fixed width", cos)
    if interleaved or turned != size:
        assert isinstance(turned, int)
        how = {"interleaved": interleaved, "rotary_embedding_dim": turned}
        out = attention.RotaryEmbedding(b, b.transpose(x, (0, 2, 1, 3)), cos, sin, positions, **how)
        return b.transpose(out, (0, 2, 1, 3))

    def spread(table: Term) -> Term:
        rows = b.emit("gather", table.dtype, x=table, indices=positions)
        return b.reshape(b.concat([rows, rows], 2), (*positions.shape, 1, size))

    return b.emit("rotary", x.dtype, x=x, cos=spread(cos), sin=spread(sin))


def GroupQueryAttention(
    b: Builder,
    query: Term,
    key: Term | None = None,
    value: Term | None = None,
    past_key: Term | None = None,
    past_value: Term | None = None,
    seqlens_k: Term | None = None,
    total_sequence_length: Sizes | None = None,
    cos_cache: Term | None = None,
    sin_cache: Term | None = None,
    position_ids: Term | None = None,
    attention_bias: Term | None = None,
    head_sink: Term | None = None,
    k_scale: Term | None = None,
    v_scale: Term | None = None,
    q_norm_weight: Term | None = None,
    k_norm_weight: Term | None = None,
    query_seqlens: Term | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: Literal[1] = 1,
    do_rotary: int = 0,
    k_quant_type: Literal["NONE"] = "NONE",
    local_window_size: int = -1,
    qk_norm_epsilon: float = 1e-6,
    qk_output: Literal[0] = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: Literal[0] = 0,
    smooth_softmax: Literal[-1, 0] = -1,
    softcap: float = 0.0,
    v_quant_type: Literal["NONE"] = "NONE",
) -> list[Term]:
    """Causal, with a float cache. No `head_sink`, `smooth_softmax` or `qk_output`."""
    _refuse(head_sink=head_sink, k_scale=k_scale, v_scale=v_scale, query_seqlens=query_seqlens)
    require(seqlens_k and total_sequence_length, "it needs seqlens_k and total_sequence_length")
    require(bool(key) == bool(value), "it needs both key and value, or neither")
    require(bool(past_key) == bool(past_value), "it needs both past_key and past_value, or neither")
    require(min(num_heads, kv_num_heads) > 0, "num_heads and kv_num_heads must be positive")
    assert seqlens_k and total_sequence_length
    (batch, length, width), (total,) = query.shape, total_sequence_length
    if key and value:
        size = width // num_heads
        query, key, value = (
            b.reshape(x, (batch, length, x.shape[2] // size, size)) for x in (query, key, value)
        )
    else:
        ends = 0, num_heads, num_heads + kv_num_heads, num_heads + 2 * kv_num_heads
        size = width // ends[-1]
        packed = b.reshape(query, (batch, length, ends[-1], size))
        query, key, value = (b.slice(packed, 2, *ends[at : at + 2]) for at in range(3))
    if q_norm_weight:
        query = SimplifiedLayerNormalization(b, query, q_norm_weight, epsilon=qk_norm_epsilon)
    if k_norm_weight:
        key = SimplifiedLayerNormalization(b, key, k_norm_weight, epsilon=qk_norm_epsilon)

    # A first prompt is padded on the right, and then its rows' lengths fall short of `length`.
    last = b.cast(b.reshape(seqlens_k, (batch,)), "int64")
    starts = b.compute(apply("maximum", last + b.known(1 - length), 0))
    positions = b.compute(b.along(starts, 0, 2) + b.positions(length))
    if do_rotary:
        require(cos_cache and sin_cache, "do_rotary needs cos_cache and sin_cache")
        assert cos_cache and sin_cache
        tables = cos_cache, sin_cache, position_ids or positions
        query, key = (_rotated(b, x, *tables, rotary_interleaved) for x in (query, key))
    query, key, value = (b.transpose(x, (0, 2, 1, 3)) for x in (query, key, value))
    if past_key and past_value:
        total = b.maximum(total, past_key.shape[2])
        key, value = (
            b.emit("append", past=past, new=new, starts=starts, length=(total,))
            for past, new in ((past_key, key), (past_value, value))
        )

    behind = b.reshape(positions, (batch, 1, length, 1)) - b.positions(key.shape[2])
    visible = behind > -1
    if local_window_size > 0:
        visible = apply("minimum", visible, behind < local_window_size)
    mask = within(b, attention_bias, b.compute(visible, "bool"))
    how = {"mask": mask, "scale": scale or None, "softcap": max(softcap, 0)}
    out = b.emit("attention", query.dtype, query=query, key=key, value=value, **how)
    return [join_heads(b, out), key, value]


def RotaryEmbedding(
    b: Builder,
    x: Term,
    position_ids: Term,
    cos_cache: Term,
    sin_cache: Term,
    *,
    interleaved: int = 0,
    is_packed_batching: Literal[0] = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,  # which ONNX Runtime ignores
) -> Term:
    """No `is_packed_batching`."""
    require(x.rank in (3, 4), "{} must be 3D or 4D", x)
    heads = x
    if x.rank == 3:
        count = num_heads if rotary_embedding_dim else x.shape[2] // (2 * cos_cache.shape[1])
        heads = split_heads(b, x, count)
    if position_ids.rank < 2:  # where each row starts
        first = b.reshape(position_ids, (1, 1))
        position_ids = b.compute(first + b.positions(heads.shape[2]))
    tables = cos_cache, sin_cache, position_ids
    out = _rotated(b, b.transpose(heads, (0, 2, 1, 3)), *tables, interleaved)
    return b.reshape(out, x.shape) if x.rank == 3 else b.transpose(out, (0, 2, 1, 3))
