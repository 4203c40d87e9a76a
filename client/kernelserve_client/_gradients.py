# Written by `make generate` from the operators' declarations. Do not edit.
"""A typed method for each gradient. Optional inputs are keywords, since `grad_out` comes last."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Unpack

from . import _attributes as attributes
from ._operands import Operand
from ._operators import Operators, R


class OperatorsWithGradients(Operators[R]):
    def add_grad(
        self, x: Operand, y: Operand, grad_out: Operand, **attrs: Unpack[attributes.AddGradAttrs]
    ) -> R:
        """The gradients of `add`. Gives grad_x, grad_y."""
        return self._apply("add_grad", attrs, x=x, y=y, grad_out=grad_out)

    def subtract_grad(
        self,
        x: Operand,
        y: Operand,
        grad_out: Operand,
        **attrs: Unpack[attributes.SubtractGradAttrs],
    ) -> R:
        """The gradients of `subtract`. Gives grad_x, grad_y."""
        return self._apply("subtract_grad", attrs, x=x, y=y, grad_out=grad_out)

    def multiply_grad(
        self,
        x: Operand,
        y: Operand,
        grad_out: Operand,
        **attrs: Unpack[attributes.MultiplyGradAttrs],
    ) -> R:
        """The gradients of `multiply`. Gives grad_x, grad_y."""
        return self._apply("multiply_grad", attrs, x=x, y=y, grad_out=grad_out)

    def divide_grad(
        self, x: Operand, y: Operand, grad_out: Operand, **attrs: Unpack[attributes.DivideGradAttrs]
    ) -> R:
        """The gradients of `divide`. Gives grad_x, grad_y."""
        return self._apply("divide_grad", attrs, x=x, y=y, grad_out=grad_out)

    def maximum_grad(
        self,
        x: Operand,
        y: Operand,
        grad_out: Operand,
        **attrs: Unpack[attributes.MaximumGradAttrs],
    ) -> R:
        """The gradients of `maximum`. Gives grad_x, grad_y."""
        return self._apply("maximum_grad", attrs, x=x, y=y, grad_out=grad_out)

    def minimum_grad(
        self,
        x: Operand,
        y: Operand,
        grad_out: Operand,
        **attrs: Unpack[attributes.MinimumGradAttrs],
    ) -> R:
        """The gradients of `minimum`. Gives grad_x, grad_y."""
        return self._apply("minimum_grad", attrs, x=x, y=y, grad_out=grad_out)

    def embedding_grad(
        self, table: Operand, ids: Operand, grad_out: Operand, **attrs: Unpack[attributes.Common]
    ) -> R:
        """The gradients of `embedding`. Gives grad_table."""
        return self._apply("embedding_grad", attrs, table=table, ids=ids, grad_out=grad_out)

    def layer_norm_grad(
        self,
        x: Operand,
        grad_out: Operand,
        *,
        scale: Operand | None = None,
        bias: Operand | None = None,
        **attrs: Unpack[attributes.LayerNormGradAttrs],
    ) -> R:
        """The gradients of `layer_norm`. Gives grad_x, grad_scale, grad_bias."""
        return self._apply("layer_norm_grad", attrs, x=x, scale=scale, bias=bias, grad_out=grad_out)

    def lstm_grad(
        self,
        x: Operand,
        weight_x: Operand,
        weight_h: Operand,
        *,
        bias: Operand | None = None,
        peepholes: Operand | None = None,
        h0: Operand | None = None,
        c0: Operand | None = None,
        lengths: Operand | None = None,
        grad_hidden: Operand | None = None,
        grad_h_n: Operand | None = None,
        grad_c_n: Operand | None = None,
        grad_cell: Operand | None = None,
        **attrs: Unpack[attributes.LstmGradAttrs],
    ) -> R:
        """The gradients of a float `lstm`, given those of one or more of its outputs. Gives
        grad_x, grad_weight_x, grad_weight_h, grad_bias, grad_peepholes, grad_h0, grad_c0.
        """
        return self._apply(
            "lstm_grad",
            attrs,
            x=x,
            weight_x=weight_x,
            weight_h=weight_h,
            bias=bias,
            peepholes=peepholes,
            h0=h0,
            c0=c0,
            lengths=lengths,
            grad_hidden=grad_hidden,
            grad_h_n=grad_h_n,
            grad_c_n=grad_c_n,
            grad_cell=grad_cell,
        )

    def reshape_grad(
        self, x: Operand, grad_out: Operand, **attrs: Unpack[attributes.ReshapeGradAttrs]
    ) -> R:
        """The gradients of `reshape`. Gives grad_x."""
        return self._apply("reshape_grad", attrs, x=x, grad_out=grad_out)

    def transpose_grad(
        self, x: Operand, grad_out: Operand, **attrs: Unpack[attributes.TransposeGradAttrs]
    ) -> R:
        """The gradients of `transpose`. Gives grad_x."""
        return self._apply("transpose_grad", attrs, x=x, grad_out=grad_out)

    def slice_grad(
        self, x: Operand, grad_out: Operand, **attrs: Unpack[attributes.SliceGradAttrs]
    ) -> R:
        """The gradients of `slice`. Gives grad_x."""
        return self._apply("slice_grad", attrs, x=x, grad_out=grad_out)

    def concat_grad(
        self, xs: Sequence[Operand], grad_out: Operand, **attrs: Unpack[attributes.ConcatGradAttrs]
    ) -> R:
        """The gradients of `concat`. Gives grad_xs_0, ...."""
        return self._apply("concat_grad", attrs, xs=xs, grad_out=grad_out)

    def cast_grad(
        self, x: Operand, grad_out: Operand, **attrs: Unpack[attributes.CastGradAttrs]
    ) -> R:
        """The gradients of `cast`. Gives grad_x."""
        return self._apply("cast_grad", attrs, x=x, grad_out=grad_out)

    def mul_grad(
        self, x: Operand, y: Operand, grad_out: Operand, **attrs: Unpack[attributes.MulGradAttrs]
    ) -> R:
        """The gradients of `mul`. Gives grad_x, grad_y."""
        return self._apply("mul_grad", attrs, x=x, y=y, grad_out=grad_out)

    def matmul_grad(
        self,
        x: Operand,
        y: Operand,
        grad_out: Operand,
        *,
        bias: Operand | None = None,
        residual: Operand | None = None,
        **attrs: Unpack[attributes.MatmulGradAttrs],
    ) -> R:
        """The gradients of `matmul`. Gives grad_x, grad_y, grad_bias, grad_residual."""
        return self._apply(
            "matmul_grad", attrs, x=x, y=y, bias=bias, residual=residual, grad_out=grad_out
        )

    def reduce_sum_grad(
        self, x: Operand, grad_out: Operand, **attrs: Unpack[attributes.ReduceSumGradAttrs]
    ) -> R:
        """The gradients of `reduce_sum`. Gives grad_x."""
        return self._apply("reduce_sum_grad", attrs, x=x, grad_out=grad_out)

    def reduce_mean_grad(
        self, x: Operand, grad_out: Operand, **attrs: Unpack[attributes.ReduceMeanGradAttrs]
    ) -> R:
        """The gradients of `reduce_mean`. Gives grad_x."""
        return self._apply("reduce_mean_grad", attrs, x=x, grad_out=grad_out)

    def softmax_grad(
        self, x: Operand, grad_out: Operand, **attrs: Unpack[attributes.SoftmaxGradAttrs]
    ) -> R:
        """The gradients of `softmax`. Gives grad_x."""
        return self._apply("softmax_grad", attrs, x=x, grad_out=grad_out)

    def softmax_cross_entropy_grad(
        self,
        logits: Operand,
        labels: Operand,
        grad_out: Operand,
        **attrs: Unpack[attributes.SoftmaxCrossEntropyGradAttrs],
    ) -> R:
        """The gradients of `softmax_cross_entropy`. Gives grad_logits, grad_labels."""
        return self._apply(
            "softmax_cross_entropy_grad", attrs, logits=logits, labels=labels, grad_out=grad_out
        )

    def sigmoid_cross_entropy_grad(
        self,
        logits: Operand,
        labels: Operand,
        grad_out: Operand,
        **attrs: Unpack[attributes.Common],
    ) -> R:
        """The gradients of `sigmoid_cross_entropy`. Gives grad_logits, grad_labels."""
        return self._apply(
            "sigmoid_cross_entropy_grad", attrs, logits=logits, labels=labels, grad_out=grad_out
        )

    def relu_grad(self, x: Operand, grad_out: Operand, **attrs: Unpack[attributes.Common]) -> R:
        """The gradients of `relu`. Gives grad_x."""
        return self._apply("relu_grad", attrs, x=x, grad_out=grad_out)

    def gelu_grad(self, x: Operand, grad_out: Operand, **attrs: Unpack[attributes.Common]) -> R:
        """The gradients of `gelu`. Gives grad_x."""
        return self._apply("gelu_grad", attrs, x=x, grad_out=grad_out)

    def gelu_tanh_grad(
        self, x: Operand, grad_out: Operand, **attrs: Unpack[attributes.Common]
    ) -> R:
        """The gradients of `gelu_tanh`. Gives grad_x."""
        return self._apply("gelu_tanh_grad", attrs, x=x, grad_out=grad_out)

    def tanh_grad(self, x: Operand, grad_out: Operand, **attrs: Unpack[attributes.Common]) -> R:
        """The gradients of `tanh`. Gives grad_x."""
        return self._apply("tanh_grad", attrs, x=x, grad_out=grad_out)

    def sigmoid_grad(self, x: Operand, grad_out: Operand, **attrs: Unpack[attributes.Common]) -> R:
        """The gradients of `sigmoid`. Gives grad_x."""
        return self._apply("sigmoid_grad", attrs, x=x, grad_out=grad_out)

    def swish_grad(self, x: Operand, grad_out: Operand, **attrs: Unpack[attributes.Common]) -> R:
        """The gradients of `swish`. Gives grad_x."""
        return self._apply("swish_grad", attrs, x=x, grad_out=grad_out)

    def exp_grad(self, x: Operand, grad_out: Operand, **attrs: Unpack[attributes.Common]) -> R:
        """The gradients of `exp`. Gives grad_x."""
        return self._apply("exp_grad", attrs, x=x, grad_out=grad_out)

    def log_grad(self, x: Operand, grad_out: Operand, **attrs: Unpack[attributes.Common]) -> R:
        """The gradients of `log`. Gives grad_x."""
        return self._apply("log_grad", attrs, x=x, grad_out=grad_out)

    def sqrt_grad(self, x: Operand, grad_out: Operand, **attrs: Unpack[attributes.Common]) -> R:
        """The gradients of `sqrt`. Gives grad_x."""
        return self._apply("sqrt_grad", attrs, x=x, grad_out=grad_out)
