"""Sizes that are written as arithmetic on names, such as "batch*seq" or "width//2"."""

from __future__ import annotations

import ast
from collections.abc import Mapping

from kernelserve.errors import unknown_name
from kernelserve.wire import brief

from . import sizes
from .inference import invalid_attribute
from .sizes import Size

_LONGEST = 200


def parse_size(text: str, dims: Mapping[str, Size]) -> Size:
    """The size that the text stands for. A declared name stays a name, whatever it looks like."""
    if text in dims:
        return dims[text]
    if len(text) > _LONGEST:
        raise invalid_attribute(f"{brief(text)} is longer than {_LONGEST} characters")
    try:
        tree = ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError):
        raise unknown_name("invalid_attribute", "dimension", text, dims) from None

    def size_of(node: ast.expr) -> Size:
        match node:
            case ast.Constant(int(number)) if not isinstance(number, bool):
                return number
            case ast.Name(name) if name in dims:
                return dims[name]
            case ast.Name(name):
                raise unknown_name("invalid_attribute", "dimension", name, dims)
            case ast.UnaryOp(ast.USub(), operand):
                return -size_of(operand)
            case ast.BinOp(left, ast.Add(), right):
                return size_of(left) + size_of(right)
            case ast.BinOp(left, ast.Sub(), right):
                return size_of(left) - size_of(right)
            case ast.BinOp(left, ast.Mult(), right):
                return size_of(left) * size_of(right)
            case ast.BinOp(left, ast.FloorDiv(), right):
                return _quotient(size_of(left), size_of(right))
        raise invalid_attribute(
            f"{brief(text)} may have only dimensions, integers, parentheses, +, -, * and //"
        )

    if not sizes.can_evaluate(size := size_of(tree)):
        raise invalid_attribute(f"{brief(text)} has too many terms once it is multiplied out")
    return size


def _quotient(dividend: Size, divisor: Size) -> Size:
    """Floor division that cancels nothing against a name, which may turn out to be 0."""
    if isinstance(divisor, int):
        return dividend // _divisor(divisor)
    return sizes.deferred(_divide, dividend, divisor)


def _divide(dividend: int, divisor: int) -> int:
    return dividend // _divisor(divisor)


def _divisor(size: int) -> int:
    if size == 0:
        raise invalid_attribute("a size divides by zero")
    return size
