"""Fourier transforms, their windows, and mel filters."""

from __future__ import annotations

import math
from typing import TypedDict, Unpack

from kernelserve.ir.formula import apply, of

from ..builder import Builder
from ..errors import require
from ..terms import Floats, Ints, Sizes, Term

_TINY = 2.0**-120


def DFT(
    b: Builder,
    x: Term,
    dft_length: Sizes | None = None,
    axis: Ints | int | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Term:
    given = (-2 if b.opset >= 20 else 1) if axis is None else axis
    (along,) = x.axes([given] if isinstance(given, int) else given)
    size = x.shape[along]
    (length,) = dft_length or [2 * (size - 1) if inverse and onesided else size]
    flags = {"inverse": bool(inverse), "onesided": bool(onesided)}
    return b.emit("fft", x.dtype, x=x, length=[length], axis=along, **flags)


def STFT(
    b: Builder,
    signal: Term,
    frame_step: Ints,
    window: Term | None = None,
    frame_length: Sizes | None = None,
    *,
    onesided: int = 1,
) -> Term:
    if signal.rank == 2:  # as PyTorch exports it, and ONNX Runtime takes it
        signal = b.reshape(signal, (*signal.shape, 1))
    (_, samples, _), (step,) = signal.shape, frame_step
    (length,) = frame_length or (window.shape if window else [samples])
    require(step > 0, "its frame_step must be positive, but is {}", step)
    is_short = b.is_natural(length - samples - 1)
    require(not is_short, "a frame of {} does not fit the signal {}", length, signal)
    b.assume_natural(samples - length)
    starts = b.along(b.positions((samples - length) // step + 1), 0, 2)
    places = b.compute(starts * step + b.positions(length))
    frames = b.emit("gather", signal.dtype, x=signal, indices=places, axis=1)
    if window:
        frames = b.compute(frames * b.reshape(window, (length, 1)))
    bins = b.emit("fft", signal.dtype, x=frames, length=[length], onesided=bool(onesided))
    if signal.dtype != "float32":
        return bins
    # A vocoder takes the phase by atan2, as PyTorch exports it. For an imaginary part of exactly 0,
    # which a real signal's first and last bins have, that gives -π for π and NaN for 0. ONNX
    # Runtime escapes this by its rounding errors, and we by the least number that will do.
    least = b.literal([0, _TINY], "float32")
    return b.compute(apply("where", apply("equal", bins, 0), least, bins), "float32")


class _WindowOptions(TypedDict, total=False):
    output_datatype: str | None
    periodic: int


def _reals(b: Builder, count: Sizes) -> Term:
    (only,) = count
    return b.cast(b.positions(only), "float64")


def _cosine_sum(b: Builder, size: Sizes, factors: list[float], options: _WindowOptions) -> Term:
    period = b.cast(b.known(size[0] - (not options.get("periodic", 1))), "float64")
    angle, total = _reals(b, size) * math.tau / period, of(factors[0])
    for harmonic, factor in enumerate(factors[1:], 1):
        total += apply("cos", angle * harmonic) * factor
    return b.cast(b.compute(total, "float64"), options.get("output_datatype") or "float32")


def HannWindow(b: Builder, size: Sizes, **options: Unpack[_WindowOptions]) -> Term:
    return _cosine_sum(b, size, [0.5, -0.5], options)


def HammingWindow(
    b: Builder,
    size: Sizes,
    *,
    alpha: float = 0.54,
    beta: float = 0.46,
    **options: Unpack[_WindowOptions],
) -> Term:
    return _cosine_sum(b, size, [alpha, -beta] if b.opset >= 29 else [25 / 46, -21 / 46], options)


def BlackmanWindow(b: Builder, size: Sizes, **options: Unpack[_WindowOptions]) -> Term:
    return _cosine_sum(b, size, [0.42, -0.5, 0.08], options)


def MelWeightMatrix(
    b: Builder,
    num_mel_bins: Ints,
    dft_length: Ints,
    sample_rate: Ints,
    lower_edge_hertz: Floats,
    upper_edge_hertz: Floats,
    *,
    output_datatype: str | None = None,
) -> Term:
    (count,), (length,), (rate,) = num_mel_bins, dft_length, sample_rate
    (lowest,), (highest,) = lower_edge_hertz, upper_edge_hertz
    fits = 0 <= lowest <= highest < (length // 2 + 1) * rate / (length + 1)
    require(fits, "{} to {} Hz is not within the spectrum of {} Hz", lowest, highest, rate)
    # The corners of the triangles are evenly spaced in mels, and then moved down to whole bins.
    ratio = ((700 + highest) / (700 + lowest)) ** (1 / (count + 2))
    filters, bins = _reals(b, [count]), b.along(_reals(b, [length // 2 + 1]), 0, 2)
    hertz = (apply("pow", ratio, filters + corner) * (700 + lowest) - 700 for corner in range(3))
    left, peak, right = (b.compute(apply("floor", each * (length + 1) / rate)) for each in hertz)
    rising, falling = (bins - left) / (peak - left), (right - bins) / (right - peak)
    sides = apply("relu", apply("where", bins < peak, rising, falling))
    weights = b.compute(apply("where", apply("equal", bins, peak), 1, sides), "float64")
    return b.cast(weights, output_datatype or "float32")
