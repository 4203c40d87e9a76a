"""Scaled dot-product attention."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, Generic, NamedTuple

from kernelserve import _native
from kernelserve.errors import ServiceError
from kernelserve.ir import shapes, sizes
from kernelserve.ir.arguments import AnyArguments
from kernelserve.ir.backward import Backward
from kernelserve.ir.inference import InferenceContext, invalid_attribute, mismatch
from kernelserve.ir.operator import Operator, Types
from kernelserve.ir.schema import OUT_DTYPE, Attr, Input, Output
from kernelserve.ir.shapes import Concrete, S, Shape, padded, strides_of
from kernelserve.ir.types import TensorType
from kernelserve.lowering.blocks import cast, sum_to
from kernelserve.lowering.context import LoweringContext
from kernelserve.lowering.cost import ELEMENT_WORK
from kernelserve.lowering.formula import evaluate
from kernelserve.wire import FLOAT_DTYPES

_OPERANDS = ("query", "key", "value")
_MASK_MODES = (None, "added", "filled")  # as microkernels/attention_task.h has them
_LANES = 16  # the kernel takes queries a whole vector at a time
_HEAD_WORK = 20_000  # a head takes as long as this much work, however small it is


class _Heads(NamedTuple, Generic[S]):
    """A tensor seen as [*leading, rows, size], where the last leading dimension is the heads."""

    leading: tuple[S, ...]
    rows: S
    size: S


def _check_attributes(ctx: InferenceContext) -> None:
    heads, kv_heads, softcap = map(ctx.attr, ("heads", "kv_heads", "softcap"))
    for name, count in ("heads", heads), ("kv_heads", kv_heads):
        if count is not None and not 1 <= count < 1 << 31:
            raise invalid_attribute(f"{name} must be at least 1 and below 2**31, but is {count}")
    if kv_heads and not heads:
        raise invalid_attribute(
            "kv_heads needs heads; without them, the heads are the third dimension from last"
        )
    if kv_heads and heads % kv_heads:
        raise invalid_attribute(
            f"heads must be a multiple of kv_heads, but they are {heads} and {kv_heads}"
        )
    if softcap < 0:
        raise invalid_attribute(f"softcap must not be negative, but is {softcap}")


def _heads_of(ctx: AnyArguments, name: str) -> _Heads[Any]:
    x = ctx[name]
    count = ctx.attr("heads") if name == "query" else ctx.attr("kv_heads") or ctx.attr("heads")
    if x.rank < 2:
        form = "[..., length, heads * size]" if count else "[..., heads, length, size]"
        raise mismatch(f"{name} must be {form}, but is {x}")
    *leading, rows, columns = x.shape
    if not count:
        return _Heads(tuple(leading), rows, columns)
    if sizes.differ(columns // count * count, columns):
        raise mismatch(f"the last dimension of {name} {x} does not divide into {count} heads")
    return _Heads((*leading, count), rows, columns // count)


def _grouped(heads: int, kv_heads: int) -> int:
    """The heads that the key's stand for: the query's, if those share them out evenly."""
    return heads if 1 < kv_heads < heads and heads % kv_heads == 0 else kv_heads


def _leading(ctx: InferenceContext, query: Shape, key: Shape, value: Shape) -> Shape:
    shared = shapes.broadcast(key, value)
    if query and shared and shared[-1] != 1 and query[-1] not in (1, shared[-1]):
        shared = (*shared[:-1], sizes.deferred(_grouped, query[-1], shared[-1]))
    if shared is None or (leading := shapes.broadcast(query, shared)) is None:
        raise mismatch(
            f"query {ctx['query']}, key {ctx['key']} and value {ctx['value']} must have batch "
            "dimensions that broadcast, and the query's heads must be a multiple of the others'"
        )
    return leading


def _check_mask(mask: TensorType, scores: Shape) -> None:
    if mask.dtype != "bool" and mask.dtype not in FLOAT_DTYPES:
        raise ServiceError(
            "dtype_mismatch",
            f"mask must be bool, or floats to add to the scores, but is {mask.dtype} {mask}. "
            "Cast a mask of ones and zeros to bool.",
        )
    if not shapes.may_stretch(mask.shape, scores):
        raise mismatch(
            f"mask must broadcast to the scores, [..., heads, queries, keys] = {list(scores)}, "
            f"but is {mask}"
        )


def _infer(ctx: InferenceContext) -> Types:
    _check_attributes(ctx)
    query, key, value = (_heads_of(ctx, name) for name in _OPERANDS)
    if sizes.differ(query.size, key.size):
        raise mismatch(
            f"query {ctx['query']} and key {ctx['key']} must have heads of one size, "
            f"but have {query.size} and {key.size}"
        )
    if sizes.differ(key.rows, value.rows):
        raise mismatch(
            f"key {ctx['key']} and value {ctx['value']} must have one length, "
            f"but have {key.rows} and {value.rows}"
        )
    leading = _leading(ctx, query.leading, key.leading, value.leading)
    if mask := ctx.get("mask"):
        _check_mask(mask, (*leading, query.rows, key.rows))
    if ctx.attr("heads"):
        shape = (*leading[:-1], query.rows, leading[-1] * value.size)
    else:
        shape = (*leading, query.rows, value.size)
    return {"out": TensorType(ctx.dtype(), shape)}


class _Problem:
    """A use of attention as its kernels take it. `leading` are the result's heads, and a `group`
    of them shares a key. The heads of a joined tensor lie side by side in each row."""

    def __init__(self, ctx: LoweringContext, out: Concrete) -> None:
        self.ctx, self.joined = ctx, bool(ctx.attr("heads"))
        self.heads = {name: _heads_of(ctx, name) for name in _OPERANDS}
        self.operands = {name: ctx[name] for name in _OPERANDS}
        for name in _OPERANDS[:2] if self.heads["key"].size == 0 else ():
            x = self.heads[name] = self.heads[name]._replace(size=1)  # zeros give the same scores
            self.operands[name] = evaluate(ctx.builder, 0, (*x.leading, x.rows), "float32")
        self.leading = (*out[:-2], ctx.attr("heads")) if self.joined else padded(out[:-2], 1)
        _, key, value = self.heads.values()
        kv_heads = max((1, *key.leading[-1:], *value.leading[-1:]))
        self.group: int = self.leading[-1] // kv_heads if kv_heads > 1 else 1

    def shape(self, x: _Heads[int], *, joined: bool) -> Concrete:
        """x as it is stored, with the heads as [key heads, group]."""
        *batch, heads = padded(x.leading, len(self.leading))
        split = (heads // self.group, self.group) if heads == self.leading[-1] else (heads, 1)
        return (*batch, x.rows, *split, x.size) if joined else (*batch, *split, x.rows, x.size)

    def layout(self, dtype: str, x: _Heads[int], *, joined: bool) -> tuple[str, Concrete, int]:
        """The strides of x's matrices, and of their rows."""
        shape = self.shape(x, joined=joined)
        along = zip(shape[:-1], strides_of(shape), strict=False)
        strides = [0 if size == 1 else step for size, step in along]
        row = strides.pop(-3 if joined else -1)
        return dtype, tuple(strides), row

    def for_each_head(self, name: str) -> _Heads[int]:
        return self.heads[name]._replace(leading=self.leading)

    def kernel(self, out_dtype: str) -> partial[_native.Kernel]:
        ctx, (query, key, value) = self.ctx, self.heads.values()
        layout = partial(self.layout, joined=self.joined)
        mask_layout, mask_columns = None, 1
        if mask := ctx.get("mask"):
            *outer, rows, mask_columns = padded(mask.shape, 2)
            mask_layout = layout(mask.dtype, _Heads(tuple(outer), rows, mask_columns), joined=False)
        return partial(
            _native.attention,
            heads=(*self.leading[:-1], self.leading[-1] // self.group, self.group),
            queries=query.rows,
            keys=key.rows,
            key_size=key.size,
            value_size=value.size,
            query=layout(self.operands["query"].dtype, query),
            key=layout(self.operands["key"].dtype, key),
            value=layout(self.operands["value"].dtype, value),
            out=layout(out_dtype, _Heads(self.leading, query.rows, value.size)),
            mask=mask_layout,
            mask_has_columns=mask_columns > 1,
            scale=key.size**-0.5 if ctx.attr("scale") is None else ctx.attr("scale"),
            softcap=ctx.attr("softcap"),
            is_causal=ctx.attr("is_causal"),
            zero_masked_rows=ctx.attr("zero_masked_rows"),
            mask_mode=_MASK_MODES.index(ctx.attr("mask_mode")),
        )

    @property
    def work(self) -> int:
        query, key, value = self.heads.values()
        lanes, width = -(-query.rows // _LANES) * _LANES, key.size + value.size
        each: int = lanes * (2 * key.rows * (width + ELEMENT_WORK) + width * ELEMENT_WORK)
        return math.prod(self.leading) * (each + _HEAD_WORK)


def _lower(ctx: LoweringContext) -> None:
    dtype, shape = ctx.form()
    if 0 in shape or ctx["key"].shape[-2] == 0:
        ctx.compute(0)
        return
    out = ctx.results["out"] = ctx.builder.new(dtype, shape)
    problem = _Problem(ctx, shape)
    inputs = [*problem.operands.values(), ctx.get("mask")]
    ctx.builder.emit(problem.kernel(dtype), inputs, [out], work=problem.work)


def _infer_cached(ctx: InferenceContext) -> Types:
    """The key and the value are the new ones. The mask was checked before it lost its shape."""
    operands = {role: ctx.inputs[role] for role in _OPERANDS}
    return _infer(InferenceContext(_ATTENTION, operands, ctx.attrs, None))


def _lower_cached(ctx: LoweringContext) -> None:
    dtype, shape = ctx.form()
    out = ctx.results["out"] = ctx.builder.new(dtype, shape)
    problem, (batch, heads, *_) = _Problem(ctx, shape), ctx["key"].shape

    def for_one_position(dtype: str, shape: Concrete) -> tuple[str, Concrete, int]:
        return problem.layout(dtype, _Heads(shape[:-2], *shape[-2:]), joined=False)

    key, value = (
        for_one_position("float32", (batch, heads, 1, ctx[role].shape[3])) for role in _OPERANDS[1:]
    )
    mask = ctx.get("mask")
    kernel = partial(
        problem.kernel(dtype),
        key=key,
        value=value,
        mask=mask and for_one_position(mask.dtype, padded(ctx.attr("mask_shape"), 2)),
        cache=(batch * heads, *(batch * each for each in ctx.attr("place"))),
    )
    inputs = [ctx.get(each.name) for each in ctx.schema.inputs[:-1]]
    starts = ctx.indices("starts") if "starts" in ctx.inputs else None
    ctx.builder.emit(kernel, [*inputs, starts], [out], work=problem.work)


def _infer_gradient(ctx: InferenceContext) -> Types:
    ctx.grad_out(_infer(ctx)["out"].shape)
    return {f"grad_{name}": TensorType(ctx[name].dtype, ctx[name].shape) for name in ctx.inputs}


def _lower_gradient(ctx: LoweringContext) -> None:
    builder, out = ctx.builder, ctx["grad_out"].shape
    is_empty = 0 in out or ctx["key"].shape[-2] == 0
    for name in ctx.wanted:
        if is_empty or 0 in ctx.form(name)[1]:
            ctx.compute(0, name)
    if is_empty:
        return
    problem = _Problem(ctx, out)
    problem.operands = {name: cast(builder, x, "float32") for name, x in problem.operands.items()}
    joined, (query, key, _) = problem.joined, problem.heads.values()

    # Each head gets a gradient of its own, and those that share an operand are then summed.
    stored = partial(problem.shape, joined=joined)
    sums = {
        f"grad_{name}": (stored(problem.for_each_head(name)), stored(x))
        for name, x in problem.heads.items()
    }
    mask = ctx.get("mask")
    sums["grad_mask"] = (*problem.leading, query.rows, key.rows), mask.shape if mask else ()
    made = {
        name: builder.new("float32", shape) if ctx.wants(name) and name not in ctx.results else None
        for name, (shape, _) in sums.items()
    }
    grads = (problem.layout("float32", problem.for_each_head(n), joined=joined) for n in _OPERANDS)
    builder.emit(
        partial(problem.kernel("float32"), grads=tuple(grads)),
        [*problem.operands.values(), mask, ctx.floats("grad_out")],
        list(made.values()),
        work=3 * problem.work,
    )
    for name, slot in made.items():
        if slot:
            ctx.give(sum_to(builder, slot, slot.shape, sums[name][1], ctx.form(name)[0]), name)


_private = partial(Attr, private=True)

_ATTENTION = Operator(
    name="attention",
    has_float64=False,
    doc="`softmax(query @ key.T * scale + mask) @ value`, as PyTorch's "
    "`scaled_dot_product_attention`. Its memory is linear in the lengths. "
    "A query that may see no key gives zeros.",
    inputs=(
        Input("query", "[..., heads, L, E]"),
        Input("key", "[..., kv_heads, S, E], where `kv_heads` divides `heads`"),
        Input("value", "Like `key`, with any head size V"),
        Input(
            "mask",
            "Broadcasts to [..., heads, L, S]. Floats are added to the scores; "
            "a bool is true where the query may see the key",
            optional=True,
            data=False,
            flags=True,
        ),
    ),
    attrs=(
        Attr("is_causal", "flag", False, "Query `i` sees only keys 0 to `i`, within any mask"),
        Attr("scale", "number", None, "Multiplies the scores; `1 / sqrt(E)` if absent"),
        _private("heads", "int", None, "`query` and `out` are [..., L, heads * size]"),
        _private("kv_heads", "int", None, "The same for `key` and `value`; it divides `heads`"),
        _private("softcap", "number", 0, "Unless 0, `softcap * tanh(score / softcap)` is masked"),
        _private("mask_mode", "choice", None, "How the steps that this replaces hid a key"),
        _private(
            "zero_masked_rows",
            "flag",
            True,
            "A query that may see no key gives zeros, and not a plain softmax's NaN",
        ),
    ),
    outputs=(Output("out", "[..., heads, L, V]"),),
    infer=_infer,
    lower=_lower,
    vjp=Backward.by_grad_operator,
    example={
        "inputs": {
            "query": [[1, 0], [0, 1]],
            "key": [[1, 0], [0, 1], [1, 1]],
            "value": [[1, 2], [3, 4], [5, 6]],
        }
    },
)
_GRADIENT = Operator(
    name="attention_grad",
    has_float64=False,
    doc="The gradients of `attention`, whose memory is linear in the lengths too.",
    inputs=(*_ATTENTION.inputs, Input("grad_out", "Shaped like `out`", data=False)),
    attrs=tuple(each for each in _ATTENTION.attr_named.values() if each is not OUT_DTYPE),
    outputs=tuple(
        Output(f"grad_{x.name}", "Shaped like it", needs=x.name) for x in _ATTENTION.inputs
    ),
    infer=_infer_gradient,
    lower=_lower_gradient,
    private=True,
)
_CACHED = Operator(
    name="cached_attention",
    has_float64=False,
    doc="Writes `key` and `value` into a key-value cache, and attends to all that is there. "
    "The mask and the cache are planned as empty, so that no plan depends on the past's length.",
    inputs=(
        *_ATTENTION.inputs,
        Input("cache", "Each tensor's float32 [batch, kv_heads, capacity, size]", data=False),
        Input("past", "How many positions the cache has so far, as int64", data=False),
        Input("starts", "[batch], which must all be `past`", optional=True, data=False),
    ),
    attrs=(
        *_GRADIENT.attr_named.values(),
        Attr("mask_shape", "dims", None, "With a 1 for the keys"),
        Attr("place", "axes", None, "Where the keys and values start in a position, and its end"),
    ),
    outputs=_ATTENTION.outputs,
    infer=_infer_cached,
    lower=_lower_cached,
    private=True,
)

OPERATORS = (_ATTENTION, _GRADIENT, _CACHED)
