"""What ONNX Runtime's 8-bit quantisers write, spelled out as ONNX's own operators would have it.

The passes then put the products on the integer kernels, as they do for any quantised file.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, TypedDict, Unpack

from ..builder import Builder
from ..errors import require
from ..terms import Term
from . import quantization, recurrent, windows
from .activations import LeakyRelu, Sigmoid
from .arithmetic import Add, Mul, Where
from .microsoft_layers import embedding_lookups, normalised_embedding
from .norms import Softmax
from .products import Gemm
from .reductions import ReduceMean

DOMAIN = "com.microsoft"


class _Steps(TypedDict, total=False):
    auto_pad: windows.AutoPad
    pads: list[int]
    strides: list[int]


def _check_bytes(*xs: Term) -> None:
    for x in xs:
        require(x.dtype in ("uint8", "int8"), "{} must be uint8 or int8", x)


def _check_terms(x: Term, scale: Term, zero: Term | None) -> None:
    require(scale.is_float, "the scale {} must be a float", scale)
    require(not zero or zero.dtype == x.dtype, "the zero point {} does not suit {}", zero, x)


def QuantizeLinear(
    b: Builder, x: Term, scale: Term, zero: Term | None = None, *, axis: int = 1
) -> Term:
    """To 8 bits."""
    require(x.is_float and scale.is_float, "{} and its scale {} must be floats", x, scale)
    return quantization.QuantizeLinear(b, x, scale, zero, axis=axis)


def DequantizeLinear(
    b: Builder, x: Term, scale: Term, zero: Term | None = None, *, axis: int = 1
) -> Term:
    require(not x.is_float, "{} must be integers", x)
    _check_terms(x, scale, zero)
    return quantization.DequantizeLinear(b, x, scale, zero, axis=axis)


def MatMulIntegerToFloat(
    b: Builder,
    x: Term,
    y: Term,
    x_scale: Term,
    y_scale: Term,
    x_zero: Term | None = None,
    y_zero: Term | None = None,
    bias: Term | None = None,
) -> Term:
    _check_bytes(x, y)
    _check_terms(x, x_scale, x_zero)
    _check_terms(y, y_scale, y_zero)
    sums = b.cast(quantization.MatMulInteger(b, x, y, x_zero, y_zero), "float32")
    out = Mul(b, sums, Mul(b, b.cast(x_scale, "float32"), y_scale))
    return b.cast(Add(b, out, bias) if bias else out, y_scale.dtype)


def DynamicQuantizeMatMul(
    b: Builder,
    x: Term,
    y: Term,
    y_scale: Term,
    y_zero: Term | None = None,
    bias: Term | None = None,
) -> Term:
    x, x_scale, x_zero = quantization.DynamicQuantizeLinear(b, x)
    return MatMulIntegerToFloat(b, x, y, x_scale, y_scale, x_zero, y_zero, bias)


def DynamicQuantizeLSTM(
    b: Builder,
    x: Term,
    weight_x: Term,
    weight_h: Term,
    bias: Term | None,
    lengths: Term | None,
    h0: Term | None,
    c0: Term | None,
    peepholes: Term | None,
    x_scale: Term,
    x_zero: Term,
    h_scale: Term,
    h_zero: Term,
    *,
    input_forget: Literal[0] = 0,
    **options: Unpack[recurrent.Options],
) -> list[Term]:
    """As `LSTM`, in float32: the weights are dequantised, and the activations never quantised."""

    def real(weight: Term, scale: Term, zero: Term) -> Term:
        """From [directions, inputs, gates], with terms for each direction or for each column."""
        _check_bytes(weight)
        _check_terms(weight, scale, zero)
        scale, zero = (b.reshape(each, (weight.shape[0], 1, -1)) for each in (scale, zero))
        return b.transpose(b.compute((weight - zero) * scale, "float32"), (0, 2, 1))

    weights = real(weight_x, x_scale, x_zero), real(weight_h, h_scale, h_zero)
    return recurrent.LSTM(b, x, *weights, bias, lengths, h0, c0, peepholes, **options)


def QEmbedLayerNormalization(
    b: Builder,
    input_ids: Term,
    segment_ids: Term | None,
    words: Term,
    positions: Term,
    segments: Term | None,
    gamma: Term,
    beta: Term,
    mask: Term | None,
    word_scale: Term,
    position_scale: Term,
    segment_scale: Term | None,
    gamma_scale: Term,
    beta_scale: Term,
    word_zero: Term,
    position_zero: Term,
    segment_zero: Term | None,
    gamma_zero: Term,
    beta_zero: Term,
    *,
    epsilon: float = 1e-12,
    mask_index_type: Literal[0, 1] = 1,
) -> list[Term]:
    tables = [(words, word_scale, word_zero), (positions, position_scale, position_zero)]
    if segments:
        require(segment_scale and segment_zero, "its segments need a scale and a zero point")
        assert segment_scale and segment_zero
        tables.append((segments, segment_scale, segment_zero))
    lookups = embedding_lookups(b, input_ids, segment_ids, segments, None)
    rows = [
        _real(b, b.emit("gather", table.dtype, x=table, indices=ids), scale, zero)
        for (table, scale, zero), ids in zip(tables, lookups, strict=True)
    ]
    gamma, beta = _real(b, gamma, gamma_scale, gamma_zero), _real(b, beta, beta_scale, beta_zero)
    return normalised_embedding(b, rows, gamma, beta, mask, epsilon)[:2]


def _real(b: Builder, x: Term, scale: Term, zero: Term | None) -> Term:
    """For one scale and one zero point."""
    _check_bytes(x)
    return DequantizeLinear(b, x, b.reshape(scale, ()), zero and b.reshape(zero, ()))


def _quantized(b: Builder, x: Term, scale: Term, zero: Term | None, like: Term) -> Term:
    zero = b.reshape(zero, ()) if zero else b.literal(0, like.dtype)
    return QuantizeLinear(b, x, b.reshape(scale, ()), zero)


def _unary(
    b: Builder,
    function: Callable[[Builder, Term], Term],
    x: Term,
    scale: Term,
    zero: Term | None,
    out_scale: Term,
    out_zero: Term | None,
) -> Term:
    return _quantized(b, function(b, _real(b, x, scale, zero)), out_scale, out_zero, x)


def _channels_first(b: Builder, x: Term, channels_last: int) -> Term:
    return b.transpose(x, (0, x.rank - 1, *range(1, x.rank - 1))) if channels_last else x


def _channels_back(b: Builder, x: Term, channels_last: int) -> Term:
    return b.transpose(x, (0, *range(2, x.rank), 1)) if channels_last else x


def QLinearAdd(
    b: Builder,
    x: Term,
    x_scale: Term,
    x_zero: Term | None,
    y: Term,
    y_scale: Term,
    y_zero: Term | None,
    out_scale: Term,
    out_zero: Term | None = None,
) -> Term:
    out = Add(b, _real(b, x, x_scale, x_zero), _real(b, y, y_scale, y_zero))
    return _quantized(b, out, out_scale, out_zero, x)


def QLinearMul(
    b: Builder,
    x: Term,
    x_scale: Term,
    x_zero: Term | None,
    y: Term,
    y_scale: Term,
    y_zero: Term | None,
    out_scale: Term,
    out_zero: Term | None = None,
) -> Term:
    out = Mul(b, _real(b, x, x_scale, x_zero), _real(b, y, y_scale, y_zero))
    return _quantized(b, out, out_scale, out_zero, x)


def QLinearWhere(
    b: Builder,
    condition: Term,
    x: Term,
    x_scale: Term,
    x_zero: Term,
    y: Term,
    y_scale: Term,
    y_zero: Term,
    out_scale: Term,
    out_zero: Term,
) -> Term:
    out = Where(b, condition, _real(b, x, x_scale, x_zero), _real(b, y, y_scale, y_zero))
    return _quantized(b, out, out_scale, out_zero, x)


def QLinearConcat(b: Builder, out_scale: Term, out_zero: Term, *xs: Term, axis: int) -> Term:
    require(len(xs) % 3 == 0, "each of its tensors needs a scale and a zero point")
    parts = [_real(b, *xs[at : at + 3]) for at in range(0, len(xs), 3)]
    return b.concat([_quantized(b, x, out_scale, out_zero, xs[0]) for x in parts], axis)


def QLinearSigmoid(
    b: Builder,
    x: Term,
    scale: Term,
    zero: Term | None,
    out_scale: Term,
    out_zero: Term | None = None,
) -> Term:
    return _unary(b, Sigmoid, x, scale, zero, out_scale, out_zero)


def QLinearLeakyRelu(
    b: Builder,
    x: Term,
    scale: Term,
    zero: Term | None,
    out_scale: Term,
    out_zero: Term | None = None,
    *,
    alpha: float = 0.01,
) -> Term:
    return _unary(b, partial(LeakyRelu, alpha=alpha), x, scale, zero, out_scale, out_zero)


def QLinearSoftmax(
    b: Builder,
    x: Term,
    scale: Term,
    zero: Term | None,
    out_scale: Term,
    out_zero: Term,
    *,
    opset: int,
    axis: int = -1,
) -> Term:
    b.opset = opset  # of the Softmax that it replaced, which decides what the axis means
    return _unary(b, partial(Softmax, axis=axis), x, scale, zero, out_scale, out_zero)


def QLinearReduceMean(
    b: Builder,
    x: Term,
    scale: Term,
    zero: Term | None,
    out_scale: Term,
    out_zero: Term | None = None,
    *,
    axes: list[int],
    keepdims: int,
) -> Term:
    mean = partial(ReduceMean, axes=axes, keepdims=keepdims)
    return _unary(b, mean, x, scale, zero, out_scale, out_zero)


def QLinearAveragePool(
    b: Builder,
    x: Term,
    scale: Term,
    zero: Term | None,
    out_scale: Term,
    out_zero: Term | None = None,
    *,
    kernel_shape: list[int],
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    **window: Unpack[_Steps],
) -> Term:
    """Not `ceil_mode` and `count_include_pad` at once."""
    # There ONNX Runtime counts what overhangs the padding, unlike the AveragePool that it replaced.
    is_ambiguous = ceil_mode and count_include_pad
    require(not is_ambiguous, "ceil_mode with count_include_pad is not supported")
    how: dict[str, Any] = {"ceil_mode": ceil_mode, "count_include_pad": count_include_pad}
    pool = partial(windows.AveragePool, kernel_shape=kernel_shape, **how, **window)
    out = _unary(b, pool, _channels_first(b, x, channels_last), scale, zero, out_scale, out_zero)
    return _channels_back(b, out, channels_last)


def QLinearGlobalAveragePool(
    b: Builder,
    x: Term,
    scale: Term,
    zero: Term,
    out_scale: Term,
    out_zero: Term,
    *,
    channels_last: int = 0,
) -> Term:
    x = _channels_first(b, x, channels_last)
    out = _unary(b, windows.GlobalAveragePool, x, scale, zero, out_scale, out_zero)
    return _channels_back(b, out, channels_last)


def QGemm(
    b: Builder,
    x: Term,
    x_scale: Term,
    x_zero: Term,
    y: Term,
    y_scale: Term,
    y_zero: Term,
    bias: Term | None = None,
    out_scale: Term | None = None,
    out_zero: Term | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Term:
    _check_bytes(y)
    x_scale = x_scale if alpha == 1 else b.compute(x_scale * alpha)
    left = _real(b, x, x_scale, x_zero)
    right = DequantizeLinear(b, y, y_scale, y_zero, axis=0 if transB else 1)
    bias = bias and b.compute(bias * (x_scale * y_scale), "float32")
    out = Gemm(b, left, right, bias, transA=transA, transB=transB)
    return _quantized(b, out, out_scale, out_zero, x) if out_scale else out
