"""Convolution, pooling and resizing in float64 NumPy, one tap at a time."""

import math
from fractions import Fraction

import numpy as np

from ops.reference import REFERENCES


def per_axis(value, count):
    return np.resize(value, count)


def pads_of(padding, totals):
    """The padding before and after each axis. `totals` are what "same" has to share out."""
    totals = np.maximum(totals, 0)
    if padding in ("same", "same_lower"):
        before = totals // 2 if padding == "same" else totals - totals // 2
        return before, totals - before
    return np.split(per_axis(0 if padding == "valid" else padding, 2 * len(totals)), 2)


def under(array, tap, counts, stride, dilation):
    """What one tap meets as the window slides."""
    steps = zip(np.multiply(tap, dilation), counts, stride, strict=True)
    return array[(..., *(slice(at, at + count * step, step) for at, count, step in steps))]


def taps_of(x, kernel, stride, padding, dilation, fill, ceil_mode=False, overhang=None):
    """[taps, batch, channels, *out], with `fill` for padding and `overhang` past that."""
    sizes = np.array(x.shape[2:])
    kernel, stride, dilation = (per_axis(each, len(sizes)) for each in (kernel, stride, dilation))
    extent = (kernel - 1) * dilation + 1
    before, after = pads_of(padding, (-(-sizes // stride) - 1) * stride + extent - sizes)
    counts = (sizes + before + after - extent) // stride + 1
    if ceil_mode and not isinstance(padding, str):
        counts = -(-(sizes + before + after - extent) // stride) + 1
        counts = np.minimum(counts, -(-(sizes + before) // stride))
    x = np.pad(x, [(0, 0), (0, 0), *zip(before, after, strict=True)], constant_values=fill)
    past = fill if overhang is None else overhang
    x = np.pad(x, [(0, 0), (0, 0), *((0, step) for step in stride)], constant_values=past)
    return np.stack([under(x, tap, counts, stride, dilation) for tap in np.ndindex(*kernel)])


def in_either_layout(reference):
    def wrapped(x, *weight, channels_last=False, **rest):
        if not channels_last:
            return reference(x, *weight, **rest)
        if "residual" in rest:
            rest["residual"] = np.moveaxis(rest["residual"], -1, 1)
        return np.moveaxis(reference(np.moveaxis(x, -1, 1), *weight, **rest), 1, -1)

    return wrapped


def by_channel(values, trailing):
    return np.reshape(values, (-1, *[1] * trailing))


def finish(
    sums,
    bias=0,
    residual=0,
    activation=None,
    clip_min=-np.inf,
    clip_max=np.inf,
    residual_first=False,
    out_scale=1,
    out_zero_point=0,
):
    y = sums + by_channel(bias, sums.ndim - 2) + (residual if residual_first else 0)
    if activation == "clip":
        y = np.clip(y, clip_min, clip_max)
    elif activation == "hard_swish":
        y = y * np.clip(y / 6 + 0.5, 0, 1)
    elif activation:
        y = REFERENCES[activation](y)
    return (y + (0 if residual_first else residual)) / out_scale + out_zero_point


@in_either_layout
def conv(x, weight, stride=1, padding=0, dilation=1, groups=1, **rest):
    x = (x - rest.pop("x_zero_point", 0)) * rest.pop("x_scale", 1)
    weight = weight - by_channel(rest.pop("weight_zero_point", 0), x.ndim - 1)
    weight = weight * by_channel(rest.pop("weight_scale", 1), x.ndim - 1)
    taps = taps_of(x, weight.shape[2:], stride, padding, dilation, 0)
    count, batch, _, *out = taps.shape
    outputs, inputs = weight.shape[:2]
    taps = taps.reshape(count, batch, groups, inputs, math.prod(out))
    filters = weight.reshape(groups, outputs // groups, inputs, count)
    sums = sum(np.ascontiguousarray(filters[..., tap]) @ taps[tap] for tap in range(count))
    return finish(sums.reshape(batch, outputs, *out), **rest)


@in_either_layout
def conv_transpose(
    x, weight, stride=1, padding=0, dilation=1, groups=1, output_padding=0, output_size=None, **rest
):
    batch, channels, *sizes = x.shape
    stride, dilation = per_axis(stride, len(sizes)), per_axis(dilation, len(sizes))
    full = (np.array(sizes) - 1) * stride + (np.array(weight.shape[2:]) - 1) * dilation + 1
    full += output_padding
    out = stride * sizes if output_size is None else np.array(output_size)
    before, after = pads_of(padding, full - out)
    if output_size is None and padding not in ("same", "same_lower"):
        out = full - before - after

    outputs, inputs = weight.shape[1], channels // groups
    sums = np.zeros((batch, groups * outputs, *np.maximum(full + stride, before + out)))
    pixels = x.reshape(batch, groups, inputs, math.prod(sizes))
    for tap in np.ndindex(*weight.shape[2:]):
        filters = weight[(..., *tap)].reshape(groups, inputs, outputs).swapaxes(1, 2)
        spread = (filters @ pixels).reshape(batch, groups * outputs, *sizes)
        under(sums, tap, sizes, stride, dilation)[...] += spread
    return finish(sums[(..., *map(slice, before, before + out))], **rest)


def pooled_taps(x, fill, overhang=None, kernel_size=None, stride=None, **rest):
    kernel = x.shape[2:] if kernel_size is None else kernel_size
    window = {"stride": stride or kernel, "padding": 0, "dilation": 1} | rest
    return taps_of(x, kernel, fill=fill, overhang=overhang, **window)


@in_either_layout
def max_pool(x, **window):
    return pooled_taps(x, -np.inf, **window).max(0)


@in_either_layout
def max_pool_indices(x, index_order="spatial", **window):
    sizes = x.shape[2:]
    order = "F" if index_order == "column_major" else "C"
    places = np.arange(math.prod(sizes)).reshape(sizes, order=order) + np.zeros(x.shape, "int64")
    if index_order != "spatial":
        planes = np.arange(math.prod(x.shape[:2])).reshape(*x.shape[:2], *[1] * len(sizes))
        places += planes * math.prod(sizes)
    best = pooled_taps(x, -np.inf, **window).argmax(0)
    return np.take_along_axis(pooled_taps(places, -1, **window), best[None], 0)[0]


@in_either_layout
def avg_pool(x, count_include_pad=True, **window):
    counted = pooled_taps(np.ones_like(x), int(count_include_pad), 0, **window)
    return pooled_taps(x, 0, **window).sum(0) / counted.sum(0)


def sample_at(index, size, out, scale, mode):
    half = Fraction(1, 2)
    centre = (index + half) / scale - half
    return {
        "half_pixel": centre,
        "half_pixel_symmetric": centre + size * half * (1 - out / (size * scale)),
        "pytorch_half_pixel": centre if out > 1 else 0,
        "align_corners": Fraction(index * (size - 1), max(out - 1, 1)),
        "asymmetric": index / scale,
        "tf_half_pixel_for_nn": centre + half,
    }[mode]


def shares_at(at, mode="nearest", nearest_mode="round_prefer_floor", cubic_coeff_a=-0.75):
    """The weight of each pixel near a sample."""
    low, a = math.floor(at), cubic_coeff_a
    if mode == "linear":
        return {low: 1 - (at - low), low + 1: at - low}
    if mode == "cubic":
        distances = {pixel: abs(at - pixel) for pixel in range(low - 1, low + 3)}
        inner, outer = [a + 2, -a - 3, 0, 1], [a, -5 * a, 8 * a, -4 * a]
        return {p: np.polyval(inner if d <= 1 else outer, float(d)) for p, d in distances.items()}
    rounds_up = {
        "round_prefer_floor": at - low > 0.5,
        "round_prefer_ceil": at - low >= 0.5,
        "floor": False,
        "ceil": at > low,
    }
    return {low + rounds_up[nearest_mode]: 1}


@in_either_layout
def resize(
    x,
    sizes=None,
    scales=None,
    axes=None,
    coordinate_transformation_mode="half_pixel",
    exclude_outside=False,
    **kind,
):
    axes = axes or range(2, x.ndim)
    for axis, target in zip(axes, per_axis(sizes or scales, len(axes)), strict=True):
        size = x.shape[axis]
        scale = Fraction(int(target), size) if sizes else Fraction(str(target))
        matrix = np.zeros((int(size * scale), size))
        for index, row in enumerate(matrix):
            at = sample_at(index, size, len(matrix), scale, coordinate_transformation_mode)
            shares = shares_at(at, **kind)
            if exclude_outside and len(shares) > 1:
                shares = {pixel: share for pixel, share in shares.items() if 0 <= pixel < size}
            for pixel, share in shares.items():
                row[np.clip(pixel, 0, size - 1)] += float(share / sum(shares.values()))
        x = np.moveaxis(np.tensordot(matrix, x, (1, axis)), 0, axis)
    return x
