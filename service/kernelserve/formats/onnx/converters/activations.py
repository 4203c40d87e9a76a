"""Functions of one tensor."""

from __future__ import annotations

from typing import Literal

from ..builder import Builder
from ..terms import Formula, Operand, Term, apply


def Sqrt(b: Builder, x: Term) -> Term:
    return b.emit("sqrt", x.dtype, x=x)


def Exp(b: Builder, x: Term) -> Term:
    return b.emit("exp", x.dtype, x=x)


def Log(b: Builder, x: Term) -> Term:
    return b.emit("log", x.dtype, x=x)


def Erf(b: Builder, x: Term) -> Term:
    return b.cast(b.emit("erf", x.dtype if x.is_float else "float32", x=x), x.dtype)


def Tanh(b: Builder, x: Term) -> Term:
    return b.emit("tanh", x.dtype, x=x)


def Sigmoid(b: Builder, x: Term) -> Term:
    return b.emit("sigmoid", x.dtype, x=x)


def Relu(b: Builder, x: Term) -> Term:
    return b.emit("relu", x.dtype, x=x)


def Sin(b: Builder, x: Term) -> Term:
    return b.compute(apply("sin", x))


def Cos(b: Builder, x: Term) -> Term:
    return b.compute(apply("cos", x))


def Floor(b: Builder, x: Term) -> Term:
    return b.compute(apply("floor", x))


def Ceil(b: Builder, x: Term) -> Term:
    return b.compute(apply("ceil", x))


def Round(b: Builder, x: Term) -> Term:
    return b.compute(apply("round", x))


def Softplus(b: Builder, x: Term) -> Term:
    return b.compute(apply("softplus", x))


def Gelu(b: Builder, x: Term, *, approximate: Literal["none", "tanh"] = "none") -> Term:
    return b.emit("gelu_tanh" if approximate == "tanh" else "gelu", x.dtype, x=x)


def Swish(b: Builder, x: Term, *, alpha: float = 1.0) -> Term:
    if alpha == 1:
        return b.emit("swish", x.dtype, x=x)
    return b.compute(x * apply("sigmoid", x * alpha))


def Mish(b: Builder, x: Term) -> Term:
    return b.compute(x * apply("tanh", apply("softplus", x)))


def Softsign(b: Builder, x: Term) -> Term:
    return b.compute(x / (apply("abs", x) + 1))


def _hard_sigmoid(x: Term, alpha: float, beta: float) -> Formula:
    return apply("minimum", apply("maximum", x * alpha + beta, 0), 1)


def HardSigmoid(b: Builder, x: Term, *, alpha: float = 0.2, beta: float = 0.5) -> Term:
    return b.compute(_hard_sigmoid(x, alpha, beta))


def HardSwish(b: Builder, x: Term) -> Term:
    return b.compute(x * _hard_sigmoid(x, 1 / 6, 0.5))


def _below_zero(x: Term, value: Operand) -> Formula:
    return apply("where", x < 0, value, x)


def LeakyRelu(b: Builder, x: Term, *, alpha: float = 0.01) -> Term:
    return b.compute(_below_zero(x, x * alpha))


def PRelu(b: Builder, x: Term, slope: Term) -> Term:
    return b.compute(_below_zero(x, x * slope))


def Elu(b: Builder, x: Term, *, alpha: float = 1.0) -> Term:
    return b.compute(_below_zero(x, (apply("exp", x) - 1) * alpha))


def Selu(b: Builder, x: Term, *, alpha: float = 1.67326319, gamma: float = 1.05070102) -> Term:
    return b.compute(_below_zero(x, (apply("exp", x) - 1) * alpha) * gamma)


def Celu(b: Builder, x: Term, *, alpha: float = 1.0) -> Term:
    return b.compute(_below_zero(x, (apply("exp", x / alpha) - 1) * alpha))


def ThresholdedRelu(b: Builder, x: Term, *, alpha: float = 1.0) -> Term:
    return b.compute(apply("keep", x, x > alpha))
