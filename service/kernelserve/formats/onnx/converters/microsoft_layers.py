"""ONNX Runtime's fused layers: norms, activations, embeddings and products."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Literal, Unpack

from kernelserve.ir.formula import apply

from ..builder import Builder
from ..errors import require
from ..terms import Term
from . import activations
from .arithmetic import Clip, Sum
from .norms import SimplifiedLayerNormalization
from .products import Gemm, MatMul
from .windows import Conv, Window

DOMAIN = "com.microsoft"

# What the optimiser fuses into a Conv or a Gemm, with the names of its parameters in their order.
_ACTIVATIONS: Mapping[str, tuple[Callable[..., Term], tuple[str, ...]]] = {
    "": (lambda _, x: x, ()),
    "Clip": (Clip, ("min", "max")),
    "Elu": (activations.Elu, ("alpha",)),
    "HardSigmoid": (activations.HardSigmoid, ("alpha", "beta")),
    "LeakyRelu": (activations.LeakyRelu, ("alpha",)),
    "Relu": (activations.Relu, ()),
    "Selu": (activations.Selu, ("alpha", "gamma")),
    "Sigmoid": (activations.Sigmoid, ()),
    "Softplus": (activations.Softplus, ()),
    "Softsign": (activations.Softsign, ()),
    "Tanh": (activations.Tanh, ()),
    "ThresholdedRelu": (activations.ThresholdedRelu, ("alpha",)),
}


def _plus(b: Builder, x: Term, term: Term | None) -> Term:
    return b.emit("add", x.dtype, x=x, y=term) if term else x


def SkipLayerNormalization(
    b: Builder,
    x: Term,
    skip: Term,
    gamma: Term,
    beta: Term | None = None,
    bias: Term | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Term | None]:
    """No mean or inverse deviation as outputs."""
    total = _plus(b, _plus(b, x, bias), skip)
    out = b.emit("layer_norm", x.dtype, x=total, scale=gamma, bias=beta, epsilon=epsilon)
    return [out, None, None, total]


def SkipSimplifiedLayerNormalization(
    b: Builder,
    x: Term,
    skip: Term,
    gamma: Term,
    bias: Term | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Term | None]:
    """No mean or inverse deviation as outputs."""
    total = _plus(b, _plus(b, x, bias), skip)
    return [SimplifiedLayerNormalization(b, total, gamma, epsilon=epsilon), None, None, total]


def EmbedLayerNormalization(
    b: Builder,
    input_ids: Term,
    segment_ids: Term | None,
    words: Term,
    positions: Term,
    segments: Term | None,
    gamma: Term,
    beta: Term,
    mask: Term | None = None,
    position_ids: Term | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: Literal[0, 1] = 1,  # whether the second output is read
) -> list[Term]:
    lookups = embedding_lookups(b, input_ids, segment_ids, segments, position_ids)
    tables = zip((words, positions, segments), lookups, strict=False)
    rows = [b.emit("gather", x.dtype, x=x, indices=ids) for x, ids in tables if x]
    return normalised_embedding(b, rows, gamma, beta, mask, epsilon)


def embedding_lookups(
    b: Builder,
    ids: Term,
    segment_ids: Term | None,
    segments: Term | None,
    position_ids: Term | None,
) -> list[Term]:
    """The rows to take from the tables of words, of positions and, if there is one, of segments."""
    require(ids.rank == 2, "its input_ids must be [batch, length], but are {}", ids)
    require(bool(segment_ids) == bool(segments), "it needs segment_ids and their table, or neither")
    return [ids, position_ids or b.positions(ids.shape[1]), *filter(None, [segment_ids])]


def normalised_embedding(
    b: Builder, rows: list[Term], gamma: Term, beta: Term, mask: Term | None, epsilon: float
) -> list[Term]:
    """The norm of the rows' sum, each sample's length by the mask, and that sum."""
    total = Sum(b, *rows)
    out = b.emit("layer_norm", total.dtype, x=total, scale=gamma, bias=beta, epsilon=epsilon)
    if not mask:
        return [out, b.broadcast(b.literal(0, "int32"), total.shape[:1]), total]
    counted = b.compute(apply("equal", mask, 1), "int32")
    lengths = b.emit("reduce_sum", "int32", x=counted, axis=[1])
    return [out, b.reshape(lengths, total.shape[:1]), total]


def Gelu(b: Builder, x: Term) -> Term:
    return b.emit("gelu", x.dtype, x=x)


def BiasGelu(b: Builder, x: Term, bias: Term) -> Term:
    return Gelu(b, _plus(b, x, bias))


def FastGelu(b: Builder, x: Term, bias: Term | None = None) -> Term:
    return b.emit("gelu_tanh", x.dtype, x=_plus(b, x, bias))


def QuickGelu(b: Builder, x: Term, *, alpha: float = 1.702) -> Term:
    if alpha == 1:
        return b.emit("swish", x.dtype, x=x)
    return b.compute(x * apply("sigmoid", x * alpha))


def GemmFastGelu(b: Builder, x: Term, y: Term, bias: Term | None = None) -> Term:
    return FastGelu(b, MatMul(b, x, y), bias)


def _factor(b: Builder, x: Term, is_transposed: int, batch_is_inside: int) -> Term:
    axes = list(range(x.rank))
    if batch_is_inside:  # as [rows, *batch, columns]
        require(x.rank > 2, "transBatchA and transBatchB need a batch, which {} lacks", x)
        axes.insert(-1, axes.pop(0))
    if is_transposed:
        axes[-2:] = reversed(axes[-2:])
    return b.transpose(x, axes)


def FusedMatMul(
    b: Builder,
    x: Term,
    y: Term,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Term:
    out = MatMul(b, _factor(b, x, transA, transBatchA), _factor(b, y, transB, transBatchB))
    return (
        out if alpha == 1 else b.emit("multiply", x.dtype, x=out, y=b.literal(alpha, x.real_dtype))
    )


def FusedGemm(
    b: Builder,
    x: Term,
    y: Term,
    bias: Term | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Term:
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    given = {name: value for name, value in given.items() if value is not None}
    function, names = _activation(activation)
    for name in given:
        require(name in names, f"activation={activation!r} has no activation_{name}")
    out = Gemm(b, x, y, bias, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return function(b, out, **given)


def FusedConv(
    b: Builder,
    x: Term,
    weight: Term,
    bias: Term | None = None,
    residual: Term | None = None,
    *,
    activation: str = "",
    activation_params: list[float] | None = None,
    group: int = 1,
    **window: Unpack[Window],
) -> Term:
    (function, names), given = _activation(activation), activation_params or []
    fits = len(given) == len(names)
    require(fits, "activation={!r} takes {} activation_params", activation, len(names))
    out = _plus(b, Conv(b, x, weight, bias, group=group, **window), residual)
    return function(b, out, **dict(zip(names, given, strict=True)))


def _activation(name: str) -> tuple[Callable[..., Term], tuple[str, ...]]:
    require(name in _ACTIVATIONS, "activation={!r} is not supported", name)
    return _ACTIVATIONS[name]
