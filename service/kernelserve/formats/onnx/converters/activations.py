"""Functions of one tensor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

from kernelserve.ir.formula import Formula, apply
from kernelserve.ops import OPERATORS

from ..builder import Builder
from ..terms import Term


def _unary(name: str) -> Callable[[Builder, Term], Term]:
    """Our operator of this name, or else the formulas' function."""

    def convert(b: Builder, x: Term) -> Term:
        return b.emit(name, x.dtype, x=x) if name in OPERATORS else b.compute(apply(name, x))

    return convert


Sqrt, Exp, Log, Sin, Cos = map(_unary, ("sqrt", "exp", "log", "sin", "cos"))
Tanh, Sigmoid, Relu, Softplus = map(_unary, ("tanh", "sigmoid", "relu", "softplus"))
Floor, Ceil, Round, Sign = map(_unary, ("floor", "ceil", "round", "sign"))


def Erf(b: Builder, x: Term) -> Term:
    return b.cast(b.emit("erf", x.dtype if x.is_float else "float32", x=x), x.dtype)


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


def _unless_positive(x: Term, function: Callable[[Formula], Formula]) -> Formula:
    """x where it is positive, and else `function(x)`, whose slope therefore holds at 0.

    The function never sees a positive x, where it could overflow and make the gradient NaN.
    """
    is_positive = x > 0
    return apply("where", is_positive, x, function(apply("where", is_positive, 0, x)))


def LeakyRelu(b: Builder, x: Term, *, alpha: float = 0.01) -> Term:
    return b.compute(apply("where", x > 0, x, x * alpha))


def PRelu(b: Builder, x: Term, slope: Term) -> Term:
    return b.compute(_unless_positive(x, lambda low: low * slope))


def Elu(b: Builder, x: Term, *, alpha: float = 1.0) -> Term:
    return b.compute(_unless_positive(x, lambda low: (apply("exp", low) - 1) * alpha))


def Selu(b: Builder, x: Term, *, alpha: float = 1.67326319, gamma: float = 1.05070102) -> Term:
    return b.compute(_unless_positive(x, lambda low: (apply("exp", low) - 1) * alpha) * gamma)


def Celu(b: Builder, x: Term, *, alpha: float = 1.0) -> Term:
    return b.compute(_unless_positive(x, lambda low: (apply("exp", low / alpha) - 1) * alpha))


def ThresholdedRelu(b: Builder, x: Term, *, alpha: float = 1.0) -> Term:
    return b.compute(apply("keep", x, x > alpha))
