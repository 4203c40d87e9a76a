# Written by `make generate` from the operators' declarations. Do not edit.
"""A typed method for each operator, shared by both clients and by programs.

Inputs are parameters. Attributes are keywords, typed in `_attributes`; only those that the caller
gives are sent, so the defaults live in one place, the server.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Generic, TypeVar, Unpack

from . import _attributes as attributes
from ._operands import Operand

R = TypeVar("R")


class Operators(Generic[R]):
    def call(
        self,
        op: str,
        inputs: Mapping[str, Operand | None],
        attrs: Mapping[str, Any] | None = None,
        outputs: Sequence[str] | None = None,
    ) -> R:
        """Any operator by name. `outputs` lists exactly what to compute and return."""
        raise NotImplementedError

    def _apply(self, op: str, options: Any, /, **inputs: Operand | None) -> R:
        return self.call(op, inputs, options, options.pop("outputs", None))

    def attention(
        self,
        query: Operand,
        key: Operand,
        value: Operand,
        mask: Operand | None = None,
        **attrs: Unpack[attributes.AttentionAttrs],
    ) -> R:
        """`softmax(query @ key.T * scale + mask) @ value`, as PyTorch's
        `scaled_dot_product_attention`. Its memory is linear in the lengths. A query that may
        see no key gives zeros.
        """
        return self._apply("attention", attrs, query=query, key=key, value=value, mask=mask)

    def equal(self, x: Operand, y: Operand, **attrs: Unpack[attributes.Common]) -> R:
        """`x == y`."""
        return self._apply("equal", attrs, x=x, y=y)

    def not_equal(self, x: Operand, y: Operand, **attrs: Unpack[attributes.Common]) -> R:
        """`x != y`."""
        return self._apply("not_equal", attrs, x=x, y=y)

    def less(self, x: Operand, y: Operand, **attrs: Unpack[attributes.Common]) -> R:
        """`x < y`."""
        return self._apply("less", attrs, x=x, y=y)

    def less_equal(self, x: Operand, y: Operand, **attrs: Unpack[attributes.Common]) -> R:
        """`x <= y`."""
        return self._apply("less_equal", attrs, x=x, y=y)

    def greater(self, x: Operand, y: Operand, **attrs: Unpack[attributes.Common]) -> R:
        """`x > y`."""
        return self._apply("greater", attrs, x=x, y=y)

    def greater_equal(self, x: Operand, y: Operand, **attrs: Unpack[attributes.Common]) -> R:
        """`x >= y`."""
        return self._apply("greater_equal", attrs, x=x, y=y)

    def where(
        self, condition: Operand, x: Operand, y: Operand, **attrs: Unpack[attributes.Common]
    ) -> R:
        """`x` where `condition` holds and `y` elsewhere. All three may broadcast."""
        return self._apply("where", attrs, condition=condition, x=x, y=y)

    def clip(
        self,
        x: Operand,
        min: Operand | None = None,
        max: Operand | None = None,
        **attrs: Unpack[attributes.Common],
    ) -> R:
        """`minimum(maximum(x, min), max)`, where all three may broadcast."""
        return self._apply("clip", attrs, x=x, min=min, max=max)

    def conv(
        self,
        x: Operand,
        weight: Operand,
        bias: Operand | None = None,
        residual: Operand | None = None,
        **attrs: Unpack[attributes.ConvAttrs],
    ) -> R:
        """`activation(convolution(x, weight) + bias) + residual`, as PyTorch's `conv1d` to
        `conv3d`.
        """
        return self._apply("conv", attrs, x=x, weight=weight, bias=bias, residual=residual)

    def conv_transpose(
        self,
        x: Operand,
        weight: Operand,
        bias: Operand | None = None,
        residual: Operand | None = None,
        **attrs: Unpack[attributes.ConvTransposeAttrs],
    ) -> R:
        """The transpose of `conv`, as PyTorch's `conv_transpose1d` to `conv_transpose3d`.
        `padding` is taken off the result.
        """
        return self._apply(
            "conv_transpose", attrs, x=x, weight=weight, bias=bias, residual=residual
        )

    def dropout(self, x: Operand, **attrs: Unpack[attributes.DropoutAttrs]) -> R:
        """Multiplies each element by 0 with the chance `p`, and otherwise by `1 / (1 - p)`."""
        return self._apply("dropout", attrs, x=x)

    def add(self, x: Operand, y: Operand, **attrs: Unpack[attributes.AddAttrs]) -> R:
        """`activation(x + y)`, where either side may broadcast."""
        return self._apply("add", attrs, x=x, y=y)

    def subtract(self, x: Operand, y: Operand, **attrs: Unpack[attributes.SubtractAttrs]) -> R:
        """`activation(x - y)`, where either side may broadcast."""
        return self._apply("subtract", attrs, x=x, y=y)

    def multiply(self, x: Operand, y: Operand, **attrs: Unpack[attributes.MultiplyAttrs]) -> R:
        """`activation(x * y)`, where either side may broadcast."""
        return self._apply("multiply", attrs, x=x, y=y)

    def divide(self, x: Operand, y: Operand, **attrs: Unpack[attributes.DivideAttrs]) -> R:
        """`activation(x / y)`, where either side may broadcast."""
        return self._apply("divide", attrs, x=x, y=y)

    def maximum(self, x: Operand, y: Operand, **attrs: Unpack[attributes.MaximumAttrs]) -> R:
        """`activation(max(x, y))`, where either side may broadcast."""
        return self._apply("maximum", attrs, x=x, y=y)

    def minimum(self, x: Operand, y: Operand, **attrs: Unpack[attributes.MinimumAttrs]) -> R:
        """`activation(min(x, y))`, where either side may broadcast."""
        return self._apply("minimum", attrs, x=x, y=y)

    def pow(self, x: Operand, y: Operand, **attrs: Unpack[attributes.Common]) -> R:
        """`x ** y`, where either side may broadcast."""
        return self._apply("pow", attrs, x=x, y=y)

    def embedding(self, table: Operand, ids: Operand, **attrs: Unpack[attributes.Common]) -> R:
        """`table[ids]`. Its gradient is sparse rows, one for each id."""
        return self._apply("embedding", attrs, table=table, ids=ids)

    def pad(
        self, x: Operand, value: Operand | None = None, **attrs: Unpack[attributes.PadAttrs]
    ) -> R:
        """Adds elements at the ends of axes, as `torch.nn.functional.pad`."""
        return self._apply("pad", attrs, x=x, value=value)

    def gru(
        self,
        x: Operand,
        weight_x: Operand,
        weight_h: Operand,
        bias: Operand | None = None,
        bias_h: Operand | None = None,
        h0: Operand | None = None,
        lengths: Operand | None = None,
        **attrs: Unpack[attributes.GruAttrs],
    ) -> R:
        """One GRU layer over a packed or padded ragged batch: `h = (1 - z) * n + z * h`. Gives
        hidden, h_n.
        """
        return self._apply(
            "gru",
            attrs,
            x=x,
            weight_x=weight_x,
            weight_h=weight_h,
            bias=bias,
            bias_h=bias_h,
            h0=h0,
            lengths=lengths,
        )

    def gather(self, x: Operand, indices: Operand, **attrs: Unpack[attributes.GatherAttrs]) -> R:
        """`numpy.take(x, indices, axis)`."""
        return self._apply("gather", attrs, x=x, indices=indices)

    def layer_norm(
        self,
        x: Operand,
        scale: Operand | None = None,
        bias: Operand | None = None,
        **attrs: Unpack[attributes.LayerNormAttrs],
    ) -> R:
        """`(x - mean) / sqrt(variance + epsilon) * scale + bias`, over `axis` and all later
        ones. Gives out, mean on request, variance on request.
        """
        return self._apply("layer_norm", attrs, x=x, scale=scale, bias=bias)

    def lstm(
        self,
        x: Operand,
        weight_x: Operand,
        weight_h: Operand,
        bias: Operand | None = None,
        peepholes: Operand | None = None,
        h0: Operand | None = None,
        c0: Operand | None = None,
        lengths: Operand | None = None,
        **attrs: Unpack[attributes.LstmAttrs],
    ) -> R:
        """One LSTM layer, with optional peepholes, over a packed or padded ragged batch. Gives
        hidden, h_n, c_n, cell on request.
        """
        return self._apply(
            "lstm",
            attrs,
            x=x,
            weight_x=weight_x,
            weight_h=weight_h,
            bias=bias,
            peepholes=peepholes,
            h0=h0,
            c0=c0,
            lengths=lengths,
        )

    def reshape(self, x: Operand, **attrs: Unpack[attributes.ReshapeAttrs]) -> R:
        """The same elements in another shape. In a program it costs nothing."""
        return self._apply("reshape", attrs, x=x)

    def transpose(self, x: Operand, **attrs: Unpack[attributes.TransposeAttrs]) -> R:
        """Reorders the axes, as `numpy.transpose`."""
        return self._apply("transpose", attrs, x=x)

    def slice(self, x: Operand, **attrs: Unpack[attributes.SliceAttrs]) -> R:
        """`x[start:end:step]` along some axes, by Python's rules."""
        return self._apply("slice", attrs, x=x)

    def concat(self, xs: Sequence[Operand], **attrs: Unpack[attributes.ConcatAttrs]) -> R:
        """Joins tensors along an axis, as `numpy.concatenate`."""
        return self._apply("concat", attrs, xs=xs)

    def cast(self, x: Operand, **attrs: Unpack[attributes.CastAttrs]) -> R:
        """As `ndarray.astype`. To an integer, a float truncates and saturates, and NaN gives 0."""
        return self._apply("cast", attrs, x=x)

    def rms_norm(
        self, x: Operand, scale: Operand | None = None, **attrs: Unpack[attributes.RmsNormAttrs]
    ) -> R:
        """`x / sqrt(mean(x ** 2) + epsilon) * scale`, over `axis` and all later ones."""
        return self._apply("rms_norm", attrs, x=x, scale=scale)

    def group_norm(
        self,
        x: Operand,
        scale: Operand | None = None,
        bias: Operand | None = None,
        **attrs: Unpack[attributes.GroupNormAttrs],
    ) -> R:
        """`(x - mean) / sqrt(variance + epsilon) * scale + bias`, over each group of channels of
        each sample. With a group for each channel it is InstanceNorm.
        """
        return self._apply("group_norm", attrs, x=x, scale=scale, bias=bias)

    def max_pool(self, x: Operand, **attrs: Unpack[attributes.MaxPoolAttrs]) -> R:
        """The largest element of each window. 8-bit integers keep their dtype. Gives out,
        indices on request.
        """
        return self._apply("max_pool", attrs, x=x)

    def avg_pool(self, x: Operand, **attrs: Unpack[attributes.AvgPoolAttrs]) -> R:
        """The mean of each window."""
        return self._apply("avg_pool", attrs, x=x)

    def mul(self, x: Operand, y: Operand, **attrs: Unpack[attributes.MulAttrs]) -> R:
        """PaddlePaddle's product, which first flattens each factor to a matrix."""
        return self._apply("mul", attrs, x=x, y=y)

    def matmul(
        self,
        x: Operand,
        y: Operand,
        bias: Operand | None = None,
        residual: Operand | None = None,
        **attrs: Unpack[attributes.MatmulAttrs],
    ) -> R:
        """`activation(x @ y + bias) + residual`, with the shapes of `numpy.matmul`."""
        return self._apply("matmul", attrs, x=x, y=y, bias=bias, residual=residual)

    def quantize(self, x: Operand, **attrs: Unpack[attributes.QuantizeAttrs]) -> R:
        """`round(x / out_scale) + out_zero_point`, to nearest even and saturating."""
        return self._apply("quantize", attrs, x=x)

    def dequantize(self, x: Operand, **attrs: Unpack[attributes.DequantizeAttrs]) -> R:
        """`(x - x_zero_point) * x_scale`."""
        return self._apply("dequantize", attrs, x=x)

    def reduce_sum(self, x: Operand, **attrs: Unpack[attributes.ReduceSumAttrs]) -> R:
        """The sum over some axes, as `numpy.sum`."""
        return self._apply("reduce_sum", attrs, x=x)

    def reduce_mean(self, x: Operand, **attrs: Unpack[attributes.ReduceMeanAttrs]) -> R:
        """The mean over some axes, as `numpy.mean`."""
        return self._apply("reduce_mean", attrs, x=x)

    def reduce_max(self, x: Operand, **attrs: Unpack[attributes.ReduceMaxAttrs]) -> R:
        """The maximum over some axes, as `numpy.max`. That of no elements is `-inf`."""
        return self._apply("reduce_max", attrs, x=x)

    def reduce_min(self, x: Operand, **attrs: Unpack[attributes.ReduceMinAttrs]) -> R:
        """The minimum over some axes, as `numpy.min`. That of no elements is `inf`."""
        return self._apply("reduce_min", attrs, x=x)

    def argmax(self, x: Operand, **attrs: Unpack[attributes.ArgmaxAttrs]) -> R:
        """Where the first maximum, or else the first NaN, lies, as `numpy.argmax`."""
        return self._apply("argmax", attrs, x=x)

    def softmax(self, x: Operand, **attrs: Unpack[attributes.SoftmaxAttrs]) -> R:
        """`exp(x) / sum(exp(x))` along an axis."""
        return self._apply("softmax", attrs, x=x)

    def log_softmax(self, x: Operand, **attrs: Unpack[attributes.LogSoftmaxAttrs]) -> R:
        """`log(softmax(x))` along an axis, which stays finite where the softmax rounds to 0."""
        return self._apply("log_softmax", attrs, x=x)

    def softmax_cross_entropy(
        self, logits: Operand, labels: Operand, **attrs: Unpack[attributes.SoftmaxCrossEntropyAttrs]
    ) -> R:
        """The cross-entropy of `softmax(logits)` against labels, for each example."""
        return self._apply("softmax_cross_entropy", attrs, logits=logits, labels=labels)

    def sigmoid_cross_entropy(
        self, logits: Operand, labels: Operand, **attrs: Unpack[attributes.Common]
    ) -> R:
        """The binary cross-entropy of `sigmoid(logits)` against labels, for each element."""
        return self._apply("sigmoid_cross_entropy", attrs, logits=logits, labels=labels)

    def top_k(self, x: Operand, **attrs: Unpack[attributes.TopKAttrs]) -> R:
        """The `k` largest elements along an axis, in order. Of equal ones, the lower index comes
        first. NaN is larger than any number. Gives values, indices.
        """
        return self._apply("top_k", attrs, x=x)

    def relu(self, x: Operand, **attrs: Unpack[attributes.Common]) -> R:
        """`max(x, 0)`."""
        return self._apply("relu", attrs, x=x)

    def gelu(self, x: Operand, **attrs: Unpack[attributes.Common]) -> R:
        """`x * (1 + erf(x / sqrt(2))) / 2`."""
        return self._apply("gelu", attrs, x=x)

    def gelu_tanh(self, x: Operand, **attrs: Unpack[attributes.Common]) -> R:
        """GELU's approximation by `tanh`."""
        return self._apply("gelu_tanh", attrs, x=x)

    def tanh(self, x: Operand, **attrs: Unpack[attributes.Common]) -> R:
        """The hyperbolic tangent."""
        return self._apply("tanh", attrs, x=x)

    def sigmoid(self, x: Operand, **attrs: Unpack[attributes.Common]) -> R:
        """`1 / (1 + exp(-x))`."""
        return self._apply("sigmoid", attrs, x=x)

    def swish(self, x: Operand, **attrs: Unpack[attributes.Common]) -> R:
        """`x * sigmoid(x)`, also called SiLU."""
        return self._apply("swish", attrs, x=x)

    def exp(self, x: Operand, **attrs: Unpack[attributes.Common]) -> R:
        """The exponential."""
        return self._apply("exp", attrs, x=x)

    def log(self, x: Operand, **attrs: Unpack[attributes.Common]) -> R:
        """The natural logarithm."""
        return self._apply("log", attrs, x=x)

    def sqrt(self, x: Operand, **attrs: Unpack[attributes.Common]) -> R:
        """The square root."""
        return self._apply("sqrt", attrs, x=x)

    def abs(self, x: Operand, **attrs: Unpack[attributes.Common]) -> R:
        """The absolute value."""
        return self._apply("abs", attrs, x=x)

    def erf(self, x: Operand, **attrs: Unpack[attributes.Common]) -> R:
        """The error function."""
        return self._apply("erf", attrs, x=x)

    def axpy(self, x: Operand, y: Operand, **attrs: Unpack[attributes.AxpyAttrs]) -> R:
        """`alpha * x + y`."""
        return self._apply("axpy", attrs, x=x, y=y)

    def sgd(self, param: Operand, grad: Operand, **attrs: Unpack[attributes.SgdAttrs]) -> R:
        """`param - learning_rate * grad`."""
        return self._apply("sgd", attrs, param=param, grad=grad)

    def sum(self, xs: Sequence[Operand], **attrs: Unpack[attributes.Common]) -> R:
        """The sum of tensors of one shape."""
        return self._apply("sum", attrs, xs=xs)

    def adam(self, param: Operand, grad: Operand, **attrs: Unpack[attributes.AdamAttrs]) -> R:
        """One step of Adam, as PyTorch's `AdamW`. The server keeps the moments with `param`."""
        return self._apply("adam", attrs, param=param, grad=grad)

    def assign(self, variable: Operand, value: Operand, **attrs: Unpack[attributes.Common]) -> R:
        """Overwrites a variable, as `variable[...] = value`."""
        return self._apply("assign", attrs, variable=variable, value=value)
