# Written by `make generate` from the operators' declarations. Do not edit.
"""The keywords that the operator methods take. `GET /v1/ops` has their defaults and meanings."""

from collections.abc import Sequence
from typing import Any, Literal, Required, TypeAlias, TypedDict

from numpy.typing import NDArray

from ._symbols import Symbol

DType: TypeAlias = Any  # a name, or NumPy's or PyTorch's dtype
Number: TypeAlias = float | Symbol  # in a program, a value may stand for the number
Scales: TypeAlias = Number | Sequence[float] | NDArray[Any]
Dims: TypeAlias = int | str | Sequence[int | str]  # a string is arithmetic on named dimensions


class Common(TypedDict, total=False):
    outputs: Sequence[str]
    out_dtype: DType


class AttentionAttrs(Common, total=False):
    is_causal: bool
    scale: Number | None


class ConvAttrs(Common, total=False):
    stride: int | Sequence[int]
    padding: int | Sequence[int] | Literal["same", "same_lower", "valid"]
    dilation: int | Sequence[int]
    groups: int
    activation: Literal["relu", "gelu", "gelu_tanh", "tanh", "sigmoid", "swish"] | None


class ConvTransposeAttrs(Common, total=False):
    stride: int | Sequence[int]
    padding: int | Sequence[int] | Literal["same", "same_lower", "valid"]
    dilation: int | Sequence[int]
    groups: int
    activation: Literal["relu", "gelu", "gelu_tanh", "tanh", "sigmoid", "swish"] | None
    output_padding: int | Sequence[int]


class DropoutAttrs(Common, total=False):
    p: Number
    seed: Required[Number]


class AddAttrs(Common, total=False):
    axis: int
    activation: Literal["relu", "gelu", "gelu_tanh", "tanh", "sigmoid", "swish"] | None
    x_scale: Scales
    x_zero_point: Number
    y_scale: Scales
    y_zero_point: Number
    out_scale: Scales
    out_zero_point: Number


class AddGradAttrs(Common, total=False):
    axis: int
    activation: Literal["relu", "gelu", "gelu_tanh", "tanh", "sigmoid", "swish"] | None
    out_scale: Scales


class SubtractAttrs(Common, total=False):
    axis: int
    activation: Literal["relu", "gelu", "gelu_tanh", "tanh", "sigmoid", "swish"] | None
    x_scale: Scales
    x_zero_point: Number
    y_scale: Scales
    y_zero_point: Number
    out_scale: Scales
    out_zero_point: Number


class SubtractGradAttrs(Common, total=False):
    axis: int
    activation: Literal["relu", "gelu", "gelu_tanh", "tanh", "sigmoid", "swish"] | None
    out_scale: Scales


class MultiplyAttrs(Common, total=False):
    axis: int
    activation: Literal["relu", "gelu", "gelu_tanh", "tanh", "sigmoid", "swish"] | None
    x_scale: Scales
    x_zero_point: Number
    y_scale: Scales
    y_zero_point: Number
    out_scale: Scales
    out_zero_point: Number


class MultiplyGradAttrs(Common, total=False):
    axis: int
    activation: Literal["relu", "gelu", "gelu_tanh", "tanh", "sigmoid", "swish"] | None
    out_scale: Scales


class DivideAttrs(Common, total=False):
    axis: int
    activation: Literal["relu", "gelu", "gelu_tanh", "tanh", "sigmoid", "swish"] | None
    x_scale: Scales
    x_zero_point: Number
    y_scale: Scales
    y_zero_point: Number
    out_scale: Scales
    out_zero_point: Number


class DivideGradAttrs(Common, total=False):
    axis: int
    activation: Literal["relu", "gelu", "gelu_tanh", "tanh", "sigmoid", "swish"] | None
    out_scale: Scales


class MaximumAttrs(Common, total=False):
    axis: int
    activation: Literal["relu", "gelu", "gelu_tanh", "tanh", "sigmoid", "swish"] | None
    x_scale: Scales
    x_zero_point: Number
    y_scale: Scales
    y_zero_point: Number
    out_scale: Scales
    out_zero_point: Number


class MaximumGradAttrs(Common, total=False):
    axis: int
    activation: Literal["relu", "gelu", "gelu_tanh", "tanh", "sigmoid", "swish"] | None
    out_scale: Scales


class MinimumAttrs(Common, total=False):
    axis: int
    activation: Literal["relu", "gelu", "gelu_tanh", "tanh", "sigmoid", "swish"] | None
    x_scale: Scales
    x_zero_point: Number
    y_scale: Scales
    y_zero_point: Number
    out_scale: Scales
    out_zero_point: Number


class MinimumGradAttrs(Common, total=False):
    axis: int
    activation: Literal["relu", "gelu", "gelu_tanh", "tanh", "sigmoid", "swish"] | None
    out_scale: Scales


class PadAttrs(Common, total=False):
    pad: Required[Dims]
    mode: Literal["constant", "reflect", "replicate", "circular"]


class GruAttrs(Common, total=False):
    gate_order: Literal["rzn", "rnz", "zrn", "znr", "nrz", "nzr"]
    linear_before_reset: bool
    reverse: bool
    batch_first: bool
    gate_activation: Literal["sigmoid", "tanh", "relu", "identity"]
    candidate_activation: Literal["sigmoid", "tanh", "relu", "identity"]


class GatherAttrs(Common, total=False):
    axis: int


class LayerNormAttrs(Common, total=False):
    axis: int
    epsilon: Number


class LayerNormGradAttrs(Common, total=False):
    axis: int
    epsilon: Number


class LstmAttrs(Common, total=False):
    gate_order: str
    reverse: bool
    batch_first: bool
    gate_activation: Literal["sigmoid", "tanh", "relu", "identity"]
    candidate_activation: Literal["sigmoid", "tanh", "relu", "identity"]
    cell_activation: Literal["sigmoid", "tanh", "relu", "identity"]
    x_scale: Scales
    x_zero_point: Number
    weight_scale: Scales


class LstmGradAttrs(Common, total=False):
    gate_order: str
    reverse: bool
    batch_first: bool
    gate_activation: Literal["sigmoid", "tanh", "relu", "identity"]
    candidate_activation: Literal["sigmoid", "tanh", "relu", "identity"]
    cell_activation: Literal["sigmoid", "tanh", "relu", "identity"]


class ReshapeAttrs(Common, total=False):
    shape: Required[Dims]


class ReshapeGradAttrs(Common, total=False):
    shape: Required[Dims]


class TransposeAttrs(Common, total=False):
    axes: int | Sequence[int] | None


class TransposeGradAttrs(Common, total=False):
    axes: int | Sequence[int] | None


class SliceAttrs(Common, total=False):
    starts: Required[Dims]
    ends: Required[Dims]
    axes: int | Sequence[int] | None
    steps: int | Sequence[int] | None
    squeeze: int | Sequence[int] | None
    unsqueeze: int | Sequence[int] | None


class SliceGradAttrs(Common, total=False):
    starts: Required[Dims]
    ends: Required[Dims]
    axes: int | Sequence[int] | None
    steps: int | Sequence[int] | None
    squeeze: int | Sequence[int] | None
    unsqueeze: int | Sequence[int] | None


class ConcatAttrs(Common, total=False):
    axis: int


class ConcatGradAttrs(Common, total=False):
    axis: int


class CastAttrs(Common, total=False):
    dtype: DType | None


class CastGradAttrs(Common, total=False):
    dtype: DType | None


class RmsNormAttrs(Common, total=False):
    axis: int
    epsilon: Number


class GroupNormAttrs(Common, total=False):
    groups: Required[int]
    epsilon: Number


class MaxPoolAttrs(Common, total=False):
    kernel_size: int | Sequence[int] | None
    stride: int | Sequence[int] | None
    padding: int | Sequence[int] | Literal["same", "same_lower", "valid"]
    dilation: int | Sequence[int]
    ceil_mode: bool


class AvgPoolAttrs(Common, total=False):
    kernel_size: int | Sequence[int] | None
    stride: int | Sequence[int] | None
    padding: int | Sequence[int] | Literal["same", "same_lower", "valid"]
    dilation: int | Sequence[int]
    ceil_mode: bool
    count_include_pad: bool


class MulAttrs(Common, total=False):
    x_num_col_dims: int
    y_num_col_dims: int
    x_scale: Scales
    x_zero_point: Number
    y_scale: Scales
    y_zero_point: Number
    out_scale: Scales
    out_zero_point: Number


class MulGradAttrs(Common, total=False):
    x_num_col_dims: int
    y_num_col_dims: int


class MatmulAttrs(Common, total=False):
    transpose_x: bool
    transpose_y: bool
    activation: Literal["relu", "gelu", "gelu_tanh", "tanh", "sigmoid", "swish"] | None
    x_scale: Scales
    x_zero_point: Number
    y_scale: Scales
    y_zero_point: Number
    out_scale: Scales
    out_zero_point: Number


class MatmulGradAttrs(Common, total=False):
    transpose_x: bool
    transpose_y: bool
    activation: Literal["relu", "gelu", "gelu_tanh", "tanh", "sigmoid", "swish"] | None


class QuantizeAttrs(Common, total=False):
    out_scale: Scales
    out_zero_point: Number


class DequantizeAttrs(Common, total=False):
    x_scale: Scales
    x_zero_point: Number


class ReduceSumAttrs(Common, total=False):
    axis: int | Sequence[int] | None
    keepdims: bool


class ReduceSumGradAttrs(Common, total=False):
    axis: int | Sequence[int] | None
    keepdims: bool


class ReduceMeanAttrs(Common, total=False):
    axis: int | Sequence[int] | None
    keepdims: bool


class ReduceMeanGradAttrs(Common, total=False):
    axis: int | Sequence[int] | None
    keepdims: bool


class ReduceMaxAttrs(Common, total=False):
    axis: int | Sequence[int] | None
    keepdims: bool


class ReduceMinAttrs(Common, total=False):
    axis: int | Sequence[int] | None
    keepdims: bool


class ArgmaxAttrs(Common, total=False):
    axis: int | None
    keepdims: bool


class SoftmaxAttrs(Common, total=False):
    axis: int


class SoftmaxGradAttrs(Common, total=False):
    axis: int


class LogSoftmaxAttrs(Common, total=False):
    axis: int


class SoftmaxCrossEntropyAttrs(Common, total=False):
    ignore_index: int | None


class SoftmaxCrossEntropyGradAttrs(Common, total=False):
    ignore_index: int | None


class TopKAttrs(Common, total=False):
    k: Required[Dims]
    axis: int
    largest: bool


class AxpyAttrs(Common, total=False):
    alpha: Number
    in_place: bool


class SgdAttrs(Common, total=False):
    learning_rate: Required[Number]
    in_place: bool


class AdamAttrs(Common, total=False):
    learning_rate: Required[Number]
    beta1: Number
    beta2: Number
    epsilon: Number
    weight_decay: Number
