"""Functions that the C library computes, and bitwise logic."""

from __future__ import annotations

from typing import Literal

from ..builder import Builder
from ..terms import Term


def Tan(b: Builder, x: Term) -> Term:
    return b.emit("libm", x.dtype, x=x, function="tan")


def Asin(b: Builder, x: Term) -> Term:
    return b.emit("libm", x.dtype, x=x, function="asin")


def Acos(b: Builder, x: Term) -> Term:
    return b.emit("libm", x.dtype, x=x, function="acos")


def Atan(b: Builder, x: Term) -> Term:
    return b.emit("libm", x.dtype, x=x, function="atan")


def Sinh(b: Builder, x: Term) -> Term:
    return b.emit("libm", x.dtype, x=x, function="sinh")


def Cosh(b: Builder, x: Term) -> Term:
    return b.emit("libm", x.dtype, x=x, function="cosh")


def Asinh(b: Builder, x: Term) -> Term:
    return b.emit("libm", x.dtype, x=x, function="asinh")


def Acosh(b: Builder, x: Term) -> Term:
    return b.emit("libm", x.dtype, x=x, function="acosh")


def Atanh(b: Builder, x: Term) -> Term:
    return b.emit("libm", x.dtype, x=x, function="atanh")


def Expm1(b: Builder, x: Term) -> Term:
    return b.emit("libm", x.dtype, x=x, function="expm1")


def Log1p(b: Builder, x: Term) -> Term:
    return b.emit("libm", x.dtype, x=x, function="log1p")


def BitwiseAnd(b: Builder, x: Term, y: Term) -> Term:
    return b.emit("bitwise", x=x, y=y, function="and")


def BitwiseOr(b: Builder, x: Term, y: Term) -> Term:
    return b.emit("bitwise", x=x, y=y, function="or")


def BitwiseXor(b: Builder, x: Term, y: Term) -> Term:
    return b.emit("bitwise", x=x, y=y, function="xor")


def BitwiseNot(b: Builder, x: Term) -> Term:
    return BitwiseXor(b, x, b.literal(-1, x.dtype))


def BitShift(b: Builder, x: Term, y: Term, *, direction: Literal["LEFT", "RIGHT"]) -> Term:
    return b.emit("bitwise", x=x, y=y, function=f"shift_{direction.lower()}")
