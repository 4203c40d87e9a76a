# Written by `make generate` from the operators' declarations. Do not edit.
"""The keywords that the operator methods take. `GET /v1/ops` has their defaults and meanings."""

from collections.abc import Sequence
from typing import Any, Literal, Required, TypeAlias, TypedDict

from numpy.typing import NDArray

from ._symbols import Symbol

DType: TypeAlias = Any  # a name, or NumPy's or PyTorch's dtype
Number: TypeAlias = float | Symbol  # in a program, a value may stand for the number
Scales: TypeAlias = Number | Sequence[float] | NDArray[Any]
Dims: TypeAlias = Sequence[int | str]  # a string names one of a program's dimensions


class Common(TypedDict, total=False):
    outputs: Sequence[str]
    out_dtype: DType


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


class SliceGradAttrs(Common, total=False):
    starts: Required[Dims]
    ends: Required[Dims]
    axes: int | Sequence[int] | None
    steps: int | Sequence[int] | None


class ConcatAttrs(Common, total=False):
    axis: int


class ConcatGradAttrs(Common, total=False):
    axis: int


class CastAttrs(Common, total=False):
    dtype: DType | None


class CastGradAttrs(Common, total=False):
    dtype: DType | None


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


class SoftmaxAttrs(Common, total=False):
    axis: int


class SoftmaxGradAttrs(Common, total=False):
    axis: int


class AxpyAttrs(Common, total=False):
    alpha: Number
    in_place: bool


class SgdAttrs(Common, total=False):
    learning_rate: Required[Number]
    in_place: bool
