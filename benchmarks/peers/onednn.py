"""oneDNN's own primitives, for the operators that kernelserve does not give to it.

They are called through the C API of the very library that kernelserve has loaded. Weights are
reordered beforehand, and the result is allocated once.
"""

import ctypes
import functools
from collections.abc import Callable, Sequence
from ctypes import POINTER, byref, c_char_p, c_float, c_int, c_int64, c_void_p
from typing import Any

import numpy as np

from benchmarks.one_kernel import Job
from benchmarks.timing import stopwatch
from benchmarks.worker import Variants
from kernelserve import _native

# From dnnl_types.h.
CPU, IN_ORDER, ANY_LAYOUT, LEFT_TO_RIGHT = 1, 1, 1, 1
DTYPES = {"bfloat16": 2, "float32": 3, "uint8": 6}
TRAINING, INFERENCE, BACKWARD = 64, 96, 128
QUERY_NAME, QUERY_ARGUMENT = 8, 255
USE_SCALE, USE_SHIFT = 2, 4
SRC, SRC_1, DST, WEIGHTS, WEIGHTS_1, BIAS = 1, 2, 17, 33, 34, 41
MEAN, VARIANCE, SCALE, SHIFT = 49, 50, 51, 52
DIFF_SRC, DIFF_DST, DIFF_SCALE, DIFF_SHIFT, FIRST_OF_MANY = 129, 145, 255, 256, 1024
DIFF_WEIGHTS, DIFF_WEIGHTS_1, DIFF_BIAS, WORKSPACE, SCALE_OF = 161, 162, 169, 64, 4096
OVERWRITE_DIFF_WEIGHTS = 1
ALGORITHMS = {
    "conv_transpose": 0xA,
    "exp": 0x2A,
    "gelu": 0x31,
    "max_pool": 0x1FF,
    "avg_pool": 0x2FF,
    "add": 0x1FFF0,
    "multiply": 0x1FFF1,
    "maximum": 0x1FFF2,
    "nearest": 0x2FFF0,
    "linear": 0x2FFF1,
    "reduce_max": 0x2FFF2,
    "reduce_sum": 0x2FFF4,
    "softmax": 0x30000,
    "log_softmax": 0x30001,
}

LIBRARY = ctypes.CDLL(_native.__file__)  # symbols are also looked up in what it links
LIBRARY.dnnl_primitive_desc_query_md.restype = c_void_p


class _Argument(ctypes.Structure):
    _fields_ = (("number", c_int), ("memory", c_void_p))


def _call(function: str, *arguments: Any) -> None:
    if status := getattr(LIBRARY, f"dnnl_{function}")(*arguments):
        raise RuntimeError(f"dnnl_{function} failed with status {status}")


def _create(function: str, *arguments: Any) -> c_void_p:
    _call(function, byref(handle := c_void_p()), *arguments)
    return handle


ENGINE = _create("engine_create", CPU, ctypes.c_size_t(0))
STREAM = _create("stream_create", ENGINE, IN_ORDER)


def _dims(sizes: Sequence[int]) -> Any:
    return (c_int64 * 12)(*sizes)


def _layout(x: np.ndarray) -> c_void_p:
    strides = _dims([stride // x.itemsize for stride in x.strides])
    return _create(
        "memory_desc_create_with_strides", x.ndim, _dims(x.shape), DTYPES[x.dtype.name], strides
    )


def _any_layout(x: np.ndarray) -> c_void_p:
    return _create(
        "memory_desc_create_with_tag", x.ndim, _dims(x.shape), DTYPES[x.dtype.name], ANY_LAYOUT
    )


def _memory(x: np.ndarray) -> c_void_p:
    return _create("memory_create", _layout(x), ENGINE, c_void_p(x.ctypes.data))


def _describe(primitive: str, *arguments: Any) -> c_void_p:
    """An array stands for its layout."""
    layouts = (_layout(each) if isinstance(each, np.ndarray) else each for each in arguments)
    return _create(f"{primitive}_primitive_desc_create", ENGINE, *layouts, None)


def _describe_reorder(source: c_void_p, target: c_void_p, scaled: int | None = None) -> c_void_p:
    """`scaled` is the number of the argument that has a scale."""
    attributes = _create("primitive_attr_create")
    if scaled:
        _call("primitive_attr_set_scales_mask", attributes, scaled, 0)
    return _create("reorder_primitive_desc_create", source, ENGINE, target, ENGINE, attributes)


def _bind(descriptor: c_void_p, memories: dict[int, c_void_p]) -> Callable[[], None]:
    arguments = (_Argument * len(memories))(*memories.items())
    primitive, pointer = _create("primitive_create", descriptor), POINTER(_Argument)
    listed = ctypes.cast(arguments, pointer)
    return functools.partial(_call, "primitive_execute", primitive, STREAM, len(memories), listed)


def _allocated(descriptor: c_void_p, number: int) -> tuple[c_void_p, c_void_p]:
    """An argument's layout, and new memory that has it."""
    layout = c_void_p(LIBRARY.dnnl_primitive_desc_query_md(descriptor, QUERY_ARGUMENT, number))
    return layout, _create("memory_create", layout, ENGINE, c_void_p(-1))


def _memories(descriptor: c_void_p, given: dict[int, np.ndarray]) -> dict[int, c_void_p]:
    memories = {number: _memory(x) for number, x in given.items()}
    for number in given.keys() & {WEIGHTS, WEIGHTS_1}:
        layout, packed = _allocated(descriptor, number)
        reorder = _describe_reorder(_layout(given[number]), layout)
        _bind(reorder, {SRC: memories[number], DST: packed})()
        memories[number] = packed
    return memories


def _aligned(x: np.ndarray) -> np.ndarray:
    """A copy that starts on a cache line, as kernelserve's tensors do."""
    spare = np.empty(x.size + 64, x.dtype)
    copy = spare[-spare.ctypes.data % 64 // x.itemsize :][: x.size].reshape(x.shape)
    copy[...] = x
    return copy


def _primitive(job: Job, out: np.ndarray) -> tuple[c_void_p, dict[int, np.ndarray]]:
    """Its descriptor and its arguments."""
    arrays = {name: _aligned(each) for name, each in job.arrays().items()}
    x, attrs, algorithm = arrays["x"], job.attrs, ALGORITHMS.get(job.op)
    if attrs.get("channels_last"):
        x, out = np.moveaxis(x, -1, 1), np.moveaxis(out, -1, 1)
    given, zero, epsilon = {SRC: x, DST: out}, c_float(0), c_float(1e-5)
    stride, padding = (_dims(attrs.get(name, ()) * 2) for name in ("stride", "padding"))
    match job.op:
        case "exp" | "gelu":
            return _describe("eltwise_forward", INFERENCE, algorithm, x, out, zero, zero), given
        case "add" | "multiply" | "maximum":
            y = np.array(arrays["y"], ndmin=x.ndim, copy=None)
            return _describe("binary", algorithm, x, y, out), given | {SRC_1: y}
        case "axpy":
            sources = (c_void_p * 2)(_layout(x), _layout(arrays["y"]))
            given = {FIRST_OF_MANY: x, FIRST_OF_MANY + 1: arrays["y"], DST: out}
            return _describe("sum", out, 2, (c_float * 2)(1, 1), sources), given
        case "reduce_max" | "reduce_sum":
            return _describe("reduction", algorithm, x, out, zero, zero), given
        case "softmax" | "log_softmax":
            return _describe("softmax_forward", INFERENCE, algorithm, x, out, x.ndim - 1), given
        case "concat":
            sources = (c_void_p * 2)(_layout(x), _layout(arrays["y"]))
            given = {FIRST_OF_MANY: x, FIRST_OF_MANY + 1: arrays["y"], DST: out}
            return _describe("concat", out, 2, attrs["axis"], sources), given
        case "cast":
            return _describe_reorder(_layout(x), _layout(out)), given
        case "quantize" | "dequantize":
            scaled, name = (DST, "out_scale") if job.op == "quantize" else (SRC, "x_scale")
            given[SCALE_OF | scaled] = arrays[name].reshape(1)
            return _describe_reorder(_layout(x), _layout(out), scaled), given
        case "transpose":
            return _describe_reorder(_layout(x.T), _layout(out)), given | {SRC: x.T}
        case "max_pool" | "avg_pool":
            window = stride, _dims(attrs["kernel_size"] * 2), _dims([]), padding, padding
            return _describe("pooling_forward", INFERENCE, algorithm, x, out, *window), given
        case "resize":
            mode = ALGORITHMS[attrs["mode"]]
            return _describe("resampling_forward", INFERENCE, mode, None, x, out), given
        case "conv_transpose":
            weight = arrays["weight"].swapaxes(0, 1)
            rest = x, _any_layout(weight), None, out, stride, _dims([]), padding, padding
            descriptor = _describe("deconvolution_forward", INFERENCE, algorithm, *rest)
            return descriptor, given | {WEIGHTS: weight}
        case "layer_norm":
            rest = x, out, None, epsilon, 0
            return _describe("layer_normalization_forward", INFERENCE, *rest), given
        case "layer_norm_grad":
            scale, mean = arrays["scale"], x.mean(-1)
            rest = mean, epsilon, USE_SCALE | USE_SHIFT
            forward = _describe("layer_normalization_forward", TRAINING, x, x, *rest)
            given = {SRC: x, SCALE: scale, SHIFT: scale, MEAN: mean, VARIANCE: x.var(-1)}
            given |= {DIFF_DST: arrays["grad_out"], DIFF_SRC: out}
            given |= {DIFF_SCALE: scale.copy(), DIFF_SHIFT: scale.copy()}
            backward = BACKWARD, out, x, x, *rest, forward
            return _describe("layer_normalization_backward", *backward), given
    units = out.shape[-1]
    of_x, of_h = (
        arrays[name].reshape(1, 1, len(arrays[name]), -1, units)
        for name in ("weight_x", "weight_h")
    )
    bias, weights = np.zeros((1, 1, 4, units), np.float32), map(_any_layout, (of_x, of_h))
    given |= {WEIGHTS: of_x, WEIGHTS_1: of_h, BIAS: bias}
    start = TRAINING if job.op == "lstm_grad" else INFERENCE, LEFT_TO_RIGHT, x, None
    if job.op == "gru":
        return _describe("lbr_gru_forward", *start, *weights, bias, out, None, 0), given
    rest = None, *weights, None, None, bias, out, None, None, 0
    return _describe("lstm_forward", *start, *rest), given


def _lstm_gradient(job: Job, grad_x: np.ndarray) -> tuple[c_void_p, Callable[[], None]]:
    """A forward pass and then a backward one, as `lstm_grad` takes."""
    grad_hidden = _aligned(job.arrays()["grad_hidden"])
    forward, given = _primitive(job, _aligned(grad_hidden))

    def tensors(x: np.ndarray, bias: np.ndarray, hidden: np.ndarray) -> tuple[Any, ...]:
        weights = _any_layout(given[WEIGHTS]), _any_layout(given[WEIGHTS_1])
        return x, None, None, *weights, None, None, bias, hidden, None, None

    grads = {DIFF_SRC: grad_x, DIFF_BIAS: given[BIAS].copy(), DIFF_DST: grad_hidden}
    both = *tensors(given[SRC], given[BIAS], given[DST]), *tensors(*grads.values())
    rest = OVERWRITE_DIFF_WEIGHTS, forward
    backward = _describe("lstm_backward", BACKWARD, LEFT_TO_RIGHT, *both, *rest)
    shared = {WORKSPACE: _allocated(forward, WORKSPACE)[1]}
    results = {each: _allocated(backward, each)[1] for each in (DIFF_WEIGHTS, DIFF_WEIGHTS_1)}
    run_forward = _bind(forward, _memories(forward, given) | shared)
    run_backward = _bind(backward, _memories(backward, given | grads) | shared | results)

    def run(_kept: object = (given, grads)) -> None:
        run_forward()
        run_backward()

    return backward, run


def variants(job_and_result: tuple[Job, np.ndarray]) -> Variants:
    """The one variant is named for oneDNN's implementation. The array gives the result's type."""
    job, like = job_and_result
    out = _aligned(np.zeros_like(like))
    given: dict[int, np.ndarray] = {}
    if job.op == "lstm_grad":
        descriptor, run = _lstm_gradient(job, out)
    else:
        descriptor, given = _primitive(job, out)
        run = _bind(descriptor, _memories(descriptor, given))
    _call("primitive_desc_query", descriptor, QUERY_NAME, 0, byref(name := c_char_p()))

    def call(_kept: object = given) -> np.ndarray:  # oneDNN has only the arrays' addresses
        run()
        return out

    return {(name.value or b"").decode(): lambda: stopwatch(call)}


def answer(job: Job, like: np.ndarray) -> np.ndarray:
    (make,) = variants((job, like)).values()
    return np.array(make()()[1])
