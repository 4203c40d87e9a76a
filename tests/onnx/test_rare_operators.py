"""Signals, image sampling and other rare operators, beyond ONNX's own cases for them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx.reference import ReferenceEvaluator

from kernelserve.errors import ServiceError
from onnx import helper
from onnx_models import LIMITS, load, parse, reference, run


def normal(*shape, dtype="float32"):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def model_of(node, inputs, opset=22, **weights):
    """One node, with every size of its inputs left open."""
    model = parse(f"() => (y) {{ y = {node} }}", opset, **weights)
    for name, x in inputs.items():
        code = helper.np_dtype_to_tensor_dtype(x.dtype)
        model.graph.input.append(helper.make_tensor_value_info(name, code, [None] * x.ndim))
    return model


def ours(node, inputs, opset=22, **weights):
    return run(load(model_of(node, inputs, opset, **weights)), inputs)["y"]


def check(node, inputs, opset=22, atol=1e-5, **weights):
    """Against ONNX Runtime."""
    want = reference(model_of(node, inputs, opset, **weights), inputs)["y"]
    assert_allclose(ours(node, inputs, opset, **weights), want, 1e-5, atol, strict=True)


# Elementwise functions

FUNCTIONS = {"Tan": np.tan, "Sinh": np.sinh, "Cosh": np.cosh, "Expm1": np.expm1, "Log1p": np.log1p}
for _name in ("sin", "cos", "tan", "sinh", "cosh", "tanh"):
    FUNCTIONS[f"A{_name}"] = getattr(np, f"arc{_name}")


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_is_right_to_its_dtype_s_last_digits(name, dtype):
    x = np.array([0, -0.0, 1e-7, 1, -1, 89, 1e4, np.inf, -np.inf, np.nan, *normal(999)], dtype)
    with np.errstate(all="ignore"):
        want = FUNCTIONS[name](x.astype("float64")).astype(dtype)
    assert_allclose(ours(f"{name}(x)", {"x": x}, 29), want, 4 * np.finfo(dtype).eps, strict=True)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64"])
@pytest.mark.parametrize(
    "node",
    [
        *("BitwiseAnd(x, z)", "BitwiseOr(z, x)", "BitwiseXor(x, z)", "BitwiseNot(x)"),
        *('BitShift<direction="LEFT">(x, z)', 'BitShift<direction="RIGHT">(x, z)'),
    ],
)
def test_bitwise_operators_broadcast_and_keep_every_bit(node, dtype):
    limits = np.iinfo(dtype)
    x = np.array([[limits.min], [limits.max], [0], [limits.max // 3]], dtype)
    inputs = {"x": x, "z": np.array([-1, 0, 1, 7, 8, 31, 32, 63, 64, 100]).astype(dtype)}
    (want,) = ReferenceEvaluator(model_of(node, inputs, 28)).run(None, inputs)
    assert_array_equal(ours(node, inputs, 28), want, strict=True)


# Signals


def as_complex(x):
    return x[..., 0] + 1j * (x[..., 1] if x.shape[-1] == 2 else 0)


# With small factors or a large prime one, and short or long enough to be done in parts.
@pytest.mark.parametrize("length", [1, 2, 7, 400, 29, 2 * 1009, 3 * 2**13, 23**4, 16411])
@pytest.mark.parametrize(
    ("flags", "parts", "transform"),
    [
        ("inverse=0", 1, np.fft.fft),
        ("inverse=0", 2, np.fft.fft),
        ("inverse=1", 2, np.fft.ifft),
        ("onesided=1", 1, np.fft.rfft),
        ("onesided=1, inverse=1", 2, np.fft.irfft),
    ],
)
def test_a_float64_dft_of_any_length_matches_numpy(length, flags, parts, transform):
    x = normal(1, min(length + 3, 20_000), 2, parts, dtype="float64")
    got = ours(f"DFT<{flags}>(x, n, axis)", {"x": x}, n=length, axis=1)
    want = transform(as_complex(x) if parts == 2 else x[..., 0], length, 1)
    assert_allclose(as_complex(got), want, 0, 1e-13 * np.abs(want).max())


@pytest.mark.parametrize("opset", [17, 20])
def test_the_default_axis_of_a_dft_follows_the_opset(opset):
    check("DFT(x)", {"x": normal(2, 4, 8, 2)}, opset)


def test_the_first_and_the_middle_bin_of_a_real_signal_are_exactly_real():
    assert not ours("DFT(x)", {"x": normal(9, 58, 1)})[:, [0, 29], 1].any()


@pytest.mark.parametrize("samples", [20, 24, 25, 333])
@pytest.mark.parametrize("operands", ["x, step, window", 'x, step, "", n', "x, step, window, n"])
@pytest.mark.parametrize("shape", [(), (1,)])
def test_stft(samples, operands, shape):
    inputs = {"x": normal(2, samples, *shape)}
    check(f"STFT({operands})", inputs, atol=1e-4, step=5, window=normal(20), n=20)


def test_stft_of_a_complex_signal():
    x, window = normal(2, 30, 2), normal(8)
    frames = np.lib.stride_tricks.sliding_window_view(as_complex(x), 8, 1)[:, ::3]
    got = ours("STFT<onesided=0>(x, step, window)", {"x": x}, step=3, window=window)
    assert_allclose(as_complex(got), np.fft.fft(frames * window), atol=1e-5)


@pytest.mark.parametrize("name", ["Hann", "Hamming", "Blackman"])
@pytest.mark.parametrize("periodic", [0, 1])
def test_windows(name, periodic):
    check(f"{name}Window<periodic={periodic}>(n)", {}, n=33)


def test_a_float64_window_has_all_its_digits():
    got = ours("HannWindow<periodic=0, output_datatype=11>(n)", {}, n=33)
    assert_allclose(got, np.hanning(33), 0, 1e-15)


@pytest.mark.parametrize("given", [(80, 400, 16000, 0, 8000), (128, 2048, 44100, 20, 16000)])
def test_mel_filters(given):
    weights = dict(zip("abcde", [*given[:3], *np.float32(given[3:])], strict=True))
    check("MelWeightMatrix(a, b, c, d, e)", {}, **weights)


# Images

PADDINGS = ["zeros", "border", "reflection"]


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("corners", [0, 1])
def test_grid_sample_far_outside_the_image_and_across_tiles(mode, padding, corners):
    node = f'GridSample<mode="{mode}", padding_mode="{padding}", align_corners={corners}>(x, grid)'
    check(node, {"x": normal(2, 130, 5, 4), "grid": normal(2, 9, 15, 2) * 2}, atol=5e-5)
    if mode != "cubic":
        check(node, {"x": normal(1, 2, 3, 4, 2), "grid": normal(1, 2, 5, 7, 3) * 2})


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("padding", PADDINGS)
def test_grid_sample_at_wild_points(mode, padding):
    grid = np.float32([[1e30, 0], [0, -1e18], [np.inf, 0], [np.nan, 0]]).reshape(1, 1, 4, 2)
    node = f'GridSample<mode="{mode}", padding_mode="{padding}">(x, grid)'
    want = {"zeros": [0, 0, 0], "border": [1, 1, 1], "reflection": [1, 1, np.nan]}[padding]
    got = ours(node, {"x": np.ones((1, 1, 5, 5), "float32"), "grid": grid})
    assert_allclose(got.ravel(), [*want, np.nan], 1e-6)


def test_grid_sample_in_float64():
    x, places = normal(1, 1, 9, dtype="float64"), np.linspace(-1, 1, 50)
    got = ours("GridSample<align_corners=1>(x, grid)", {"x": x, "grid": places.reshape(1, -1, 1)})
    assert_allclose(got.ravel(), np.interp(places, np.linspace(-1, 1, 9), x.ravel()), 0, 1e-14)


@pytest.mark.parametrize("size", [[2, 1, 3, 5], [2, 1, 2, 3, 4]])
@pytest.mark.parametrize("corners", [0, 1])
def test_affine_grid(size, corners):
    theta = normal(2, len(size) - 2, len(size) - 1)
    check(f"AffineGrid<align_corners={corners}>(theta, size)", {"theta": theta}, size=size)


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("samples", [0, 1, 3])
@pytest.mark.parametrize("origin", ["half_pixel", "output_half_pixel"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_roi_align_of_boxes_that_are_tiny_or_overhang(mode, samples, origin, dtype):
    corner, extent = normal(40, 2) * 12 + 6, normal(20, 4).reshape(40, 2) ** 2 * 30
    boxes = np.hstack([corner, corner + extent]).astype(dtype)
    node = f"""RoiAlign<mode="{mode}", sampling_ratio={samples}, output_height=3, output_width=2,
        spatial_scale=0.5, coordinate_transformation_mode="{origin}">(x, boxes, images)"""
    x = normal(2, 3, 9, 11, dtype=dtype) - 1
    check(node, {"x": x, "boxes": boxes, "images": np.arange(40) % 2}, 16)


def test_roi_align_in_opset_10_has_no_half_pixel():
    inputs = {"x": normal(1, 1, 5, 5), "boxes": np.float32([[0, 1, 3, 4]]), "i": np.int64([0])}
    got = ours("RoiAlign(x, boxes, i)", inputs, 10)
    node = 'RoiAlign<coordinate_transformation_mode="output_half_pixel">(x, boxes, i)'
    assert_array_equal(got, ours(node, inputs))


def test_roi_align_of_wild_boxes_ends():
    boxes = np.float32([[-1e30, -1e30, 1e30, 1e30], [0, 0, 1e12, 1e12], [3, 3, 1, 1], [np.nan] * 4])
    inputs = {"x": np.ones((1, 1, 5, 5), "float32"), "boxes": boxes, "i": np.zeros(4, "int64")}
    assert_allclose(ours("RoiAlign(x, boxes, i)", inputs).ravel(), [0, 0, 0, np.nan], atol=1e-20)
    empty = {**inputs, "boxes": boxes[:0], "i": inputs["i"][:0]}
    assert ours("RoiAlign(x, boxes, i)", empty).shape == (0, 1, 1, 1)


# What is made of other operators

IMAGE = normal(2, 5, 7, 6)
COMPOSED = [
    *("GlobalLpPool(x)", "GlobalLpPool<p=3>(x)", "Hardmax<axis=1>(x)", "LRN<size=3, alpha=0.5>(x)"),
    "LpPool<kernel_shape=[3, 2], p=1, pads=[1, 0, 1, 1], dilations=[1, 2]>(x)",
    "LpPool<kernel_shape=[2, 3], strides=[2, 2], ceil_mode=1>(x)",
    'LpPool<kernel_shape=[2, 3], strides=[2, 2], auto_pad="SAME_LOWER">(x)',
]


@pytest.mark.parametrize("node", COMPOSED)
def test_pools_and_norms(node):
    check(node, {"x": IMAGE}, 18)


@pytest.mark.parametrize(
    "node", [*COMPOSED, "GridSample(x, z)", "DFT(z)", "HannWindow<output_datatype=10>(n)"]
)
def test_float16_rounds_once(node):
    halves = {"x": (IMAGE * 300).astype("float16"), "z": normal(2, 3, 4, 2, dtype="float16")}
    singles = {name: each.astype("float32") for name, each in halves.items()}
    want = ours(node.replace("=10", "=1"), singles, n=9).astype("float16")
    assert_array_equal(ours(node, halves, n=9), want, strict=True)


def test_lrn_of_an_even_size_in_float64():
    x = normal(1, 3, 2, dtype="float64")
    sums = x**2 + np.pad(x[:, 1:] ** 2, [(0, 0), (0, 1), (0, 0)])
    got = ours("LRN<size=2, alpha=0.5>(x)", {"x": x})
    assert_allclose(got, x / (1 + sums / 4) ** 0.75, 1e-14)


def test_hardmax_before_opset_13_takes_the_later_axes_too():
    check("Hardmax(x)", {"x": IMAGE}, 11)


@pytest.mark.parametrize("k", [-2, 0, 9])
def test_eye_like(k):
    check(f"EyeLike<k={k}, dtype=7>(x)", {"x": normal(4, 3)})


@pytest.mark.parametrize("axes", ["batch_axis=0, time_axis=1", "batch_axis=1, time_axis=0"])
def test_reverse_sequence(axes):
    x = normal(3, 4, 2) if axes.startswith("batch_axis=0") else normal(4, 3, 2)
    check(f"ReverseSequence<{axes}>(x, n)", {"x": x, "n": np.int64([4, 1, 3])})


@pytest.mark.parametrize(("mode", "starts"), [("linear", [0, 3]), ("circular", [4, 2**40])])
def test_tensor_scatter(mode, starts):
    inputs = {"x": normal(2, 3, 5, 4), "new": normal(2, 3, 2, 4), "at": np.int64(starts)}
    check(f'TensorScatter<mode="{mode}">(x, new, at)', inputs, 24)
    check(f'TensorScatter<mode="{mode}">(x, new)', inputs, 24)


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("activation", ["Tanh", "Relu", "Sigmoid"])
def test_rnn_with_lengths_and_a_state(direction, activation):
    count = 2 if direction == "bidirectional" else 1
    names = ", ".join([f'"{activation}"', '"Tanh"'][:count])
    node = f'RNN<hidden_size=5, direction="{direction}", activations=[{names}]>(x, w, r, b, n, h)'
    inputs = {"x": normal(4, 3, 2), "n": np.int32([4, 1, 3]), "h": normal(count, 3, 5)}
    check(node, inputs, w=normal(count, 5, 2), r=normal(count, 5, 5) / 2, b=normal(count, 10))


# Mistakes

X, BOX = normal(2, 4, 3, 2), np.float32([[0, 0, 1, 1]])


@pytest.mark.parametrize(
    ("node", "inputs", "message"),
    [
        ("DFT(x)", {"x": normal(1, 4, 3)}, "1 .real. or 2 .complex."),
        ("DFT<onesided=1>(x)", {"x": X}, "onesided"),
        ("DFT(x, zero)", {"x": X}, "must be positive"),
        ('DFT(x, "", last)', {"x": X}, "axis cannot be the last"),
        ('STFT(x, nine, "", nine)', {"x": normal(1, 8, 1)}, "a frame of 9 does not fit"),
        ("STFT(x, zero)", {"x": normal(1, 8, 1)}, "frame_step must be positive"),
        ("GridSample(x, z)", {"x": X, "z": normal(1, 2, 2, 2)}, r"grid must be \[2, 2, 2, 2\]"),
        ("GridSample(x, z)", {"x": X[:, :, :0], "z": X}, "have pixels"),
        ("GridSample(x, z)", {"x": X.astype("int32"), "z": X}, "sampling int32"),
        (
            "RoiAlign(x, z, i)",
            {"x": X, "z": BOX, "i": np.int64([2])},
            r"indices must lie in \[0, 2",
        ),
        ("RoiAlign(x, z, i)", {"x": X, "z": BOX, "i": np.int64([-1])}, "element 0 is -1"),
        ("RoiAlign(x, z, i)", {"x": X, "z": BOX, "i": np.int64([0, 0])}, r"boxes must be \[2, 4\]"),
        ("ReverseSequence(x, i)", {"x": X, "i": np.int64([0, 3, 0, 0])}, "sequence_lens must lie"),
        ("ReverseSequence(x, i)", {"x": X, "i": np.int64([0, -1, 0, 0])}, "sequence_lens must lie"),
        ("TensorScatter(x, x, i)", {"x": X, "i": np.int64([0, 1])}, "write_indices must lie"),
        ("TensorScatter(x, x, i)", {"x": X, "i": np.int64([-1, 0])}, "write_indices must lie"),
        ("TensorScatter(z, x)", {"x": X, "z": X[:, :, :2]}, "does not fit the cache"),
    ],
)
def test_a_mistake_is_named(node, inputs, message):
    with pytest.raises(ServiceError, match=message):
        ours(node, inputs, 24, zero=0, nine=9, last=-1)


@pytest.mark.parametrize(
    "node", ["DFT(x, n)", "RoiAlign<sampling_ratio=9999>(x, box, i)", "GridSample(x, grid)"]
)
def test_work_is_counted_before_it_is_done(node):
    inputs = {"x": X, "box": BOX, "i": np.int64([0]), "grid": normal(2, 100, 100, 2)}
    model = load(model_of(node, inputs, n=4096))
    with pytest.raises(ServiceError, match="max_request_work"):
        run(model, inputs, limits=LIMITS._replace(work=1e7))


def test_exported_atan2_gives_pytorchs_phase_for_a_bin_that_is_real():
    text = """(float[1, 4] x) => (float[] phase) {
        bins = STFT(x, four, "", four)  re = Gather<axis=3>(bins, zero)
        im = Gather<axis=3>(bins, one)  ratio = Div(im, re)  angle = Atan(ratio)
        up = Add(angle, pi)  down = Sub(angle, pi)  above = Greater(im, nought)
        turned = Where(above, up, down)  left = Less(re, nought)  phase = Where(left, turned, angle)
    }"""
    model = parse(text, four=4, zero=0, one=1, pi=np.float32(np.pi), nought=np.float32(0))
    phase = run(load(model), {"x": np.full((1, 4), -1, "f")})["phase"].ravel()
    assert phase[0] == np.float32(np.pi) and np.isfinite(phase).all()
