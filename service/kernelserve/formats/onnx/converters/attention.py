"""Attention and rotary embeddings."""

from __future__ import annotations

import math
from functools import partial, reduce
from typing import Literal

from kernelserve.ir import sizes
from kernelserve.ir.formula import Formula, apply
from kernelserve.ir.sizes import Size

from ..builder import Builder
from ..errors import require
from ..terms import Term


def split_heads(b: Builder, x: Term, heads: Size) -> Term:
    """From [batch, length, heads * size] to [batch, heads, length, size]."""
    batch, length, width = x.shape
    return b.transpose(b.reshape(x, (batch, length, heads, width // heads)), (0, 2, 1, 3))


def join_heads(b: Builder, x: Term) -> Term:
    batch, heads, length, size = x.shape
    return b.reshape(b.transpose(x, (0, 2, 1, 3)), (batch, length, heads * size))


def Attention(
    b: Builder,
    query: Term,
    key: Term,
    value: Term,
    mask: Term | None = None,
    past_key: Term | None = None,
    past_value: Term | None = None,
    lengths: Term | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: Literal[0, 1, 2, 3] = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
) -> list[Term | None]:
    """No float64."""
    is_joined = query.rank == 3
    require(query.rank == key.rank == value.rank in (3, 4), "its inputs must all be 3D or all 4D")
    require(bool(past_key) == bool(past_value), "it needs both past_key and past_value, or neither")
    if is_joined:
        require(min(q_num_heads, kv_num_heads) > 0, "3D inputs need q_num_heads and kv_num_heads")
        query = split_heads(b, query, q_num_heads)
        key, value = (split_heads(b, each, kv_num_heads) for each in (key, value))
    if past_key and past_value:
        key, value = b.concat([past_key, key], 2), b.concat([past_value, value], 2)

    queries, keys = query.shape[2], key.shape[2]
    mask = mask and _whole_mask(b, mask, keys)
    behind, ahead = left_window_size, 0 if is_causal else right_window_size
    is_plain = not (past_key or lengths or b.wants(3)) and behind < 0 and ahead <= 0
    if not is_plain:
        past = past_key.shape[2] if past_key else None
        mask = within(b, mask, _visible(b, queries, keys, past, lengths, behind, ahead))
    operands = {"query": query, "key": key, "value": value, "mask": mask}
    attrs = {"scale": scale, "softcap": max(softcap, 0), "is_causal": is_plain and ahead == 0}
    out = b.emit("attention", query.dtype, **operands, **attrs)
    scores = None
    if b.wants(3):
        stage = _scores(b, query, key, mask, scale, softcap)[qk_matmul_output_mode]
        scores = b.cast(stage, query.dtype)
    return [join_heads(b, out) if is_joined else out, key, value, scores]


def _whole_mask(b: Builder, mask: Term, keys: Size) -> Term:
    """Since opset 24, a mask that is too short hides the last keys."""
    if mask.dtype != "bool" and not mask.is_float:
        mask = b.cast(mask, "float32")
    if b.opset < 24 or not mask.rank or mask.shape[-1] == keys:
        return mask
    missing = keys - mask.shape[-1]
    require(not sizes.exceeds(-missing, 0), "its mask {} is longer than its {} keys", mask, keys)
    hidden = b.literal(-math.inf if mask.is_float else 0, mask.dtype)
    return b.emit("pad", mask.dtype, x=mask, value=hidden, pad=[0, missing])


def _visible(
    b: Builder,
    queries: Size,
    keys: Size,
    past: Size | None,
    lengths: Term | None,
    behind: int,
    ahead: int,
) -> Term | None:
    """Which keys a query may see by their positions. A negative bound is no bound."""
    key, conditions = b.positions(keys), []
    query: Term | Formula = b.along(b.positions(queries), 0, 2)
    if lengths:
        lengths = b.along(lengths, 0, 4)
        conditions.append(key < lengths)
    if past is not None:
        query += b.known(past)
    elif lengths:
        query += lengths - b.known(queries)
    if behind >= 0:
        conditions.append(query - key <= behind)
    if ahead >= 0:
        conditions.append(key - query <= ahead)
    return b.compute(reduce(partial(apply, "minimum"), conditions), "bool") if conditions else None


def within(b: Builder, mask: Term | None, visible: Term | None) -> Term | None:
    if not mask or not visible:
        return mask or visible
    return b.compute(apply("where", visible, mask, -math.inf if mask.is_float else 0), mask.dtype)


def _scores(
    b: Builder, query: Term, key: Term, mask: Term | None, scale: float | None, softcap: float
) -> list[Term]:
    """The stages that the fused operator never holds: raw, capped, masked, and after softmax."""
    batch, heads, queries, size = query.shape
    grouped = b.reshape(query, (batch, key.shape[1], heads // key.shape[1] * queries, size))
    product = b.emit("matmul", "float32", x=grouped, y=key, transpose_y=True)
    product = b.reshape(product, (batch, heads, queries, key.shape[2]))
    raw = b.compute(product / apply("sqrt", b.known(size)) if scale is None else product * scale)
    capped = masked = b.compute(apply("tanh", raw / softcap) * softcap) if softcap > 0 else raw
    if mask:
        added = mask if mask.is_float else apply("where", mask, 0, -math.inf)
        masked = b.compute(capped + added)
    largest = b.emit("reduce_max", x=masked, axis=[3], keepdims=True)
    sees_none = apply("equal", largest, -math.inf)
    weights = b.compute(apply("where", sees_none, 0, b.emit("softmax", x=masked)))
    return [raw, capped, masked, weights]


def RotaryEmbedding(
    b: Builder,
    x: Term,
    cos: Term,
    sin: Term,
    positions: Term | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Term:
    require(
        x.rank == 4 or (x.rank == 3 and num_heads > 0), "{} must be 4D, or 3D with num_heads", x
    )
    heads = x if x.rank == 4 else b.reshape(x, (*x.shape[:2], num_heads, x.shape[2] // num_heads))
    *outer, size = heads.shape
    turned = rotary_embedding_dim or size
    half = turned // 2

    def spread(table: Term) -> Term:
        if positions:
            table = b.emit("gather", table.dtype, x=table, indices=positions)
        batch, length, _ = table.shape
        rows = (batch, 1, length) if x.rank == 4 else (batch, length, 1)
        return b.reshape(table, (*rows, half, 1) if interleaved else (*rows, 1, half))

    axis, cos, sin = 4 if interleaved else 3, spread(cos), spread(sin)
    pairs = b.reshape(
        b.slice(heads, 3, 0, turned), (*outer, *((half, 2) if interleaved else (2, half)))
    )
    real, imaginary = (b.slice(pairs, axis, index, index + 1) for index in (0, 1))
    parts = [b.compute(real * cos - imaginary * sin), b.compute(real * sin + imaginary * cos)]
    out = b.reshape(b.concat(parts, axis), (*outer, turned))
    if turned != size:
        out = b.concat([out, b.slice(heads, 3, turned, size)], 3)
    return b.reshape(out, x.shape)
