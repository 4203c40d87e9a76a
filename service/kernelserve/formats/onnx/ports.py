"""The shapes that a model declares for its inputs and outputs, which need not be true."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

from kernelserve.ir import sizes
from kernelserve.ir.shapes import Shape

from .reader import Port


def shapes_of(
    ports: Mapping[str, Port], size_of: Callable[[str], sizes.Size] = sizes.named
) -> dict[str, Shape | None]:
    return {
        name: None
        if shape is None
        else tuple(size_of(size) if isinstance(size, str) else size for size in shape)
        for name, (_, shape) in ports.items()
    }


def named_apart(ports: Mapping[str, Port], names: Iterable[str]) -> dict[str, Port]:
    """Each size with one of these names is named for its place, as an unnamed one is."""
    apart, renamed = set(names), {}
    for name, (dtype, shape) in ports.items():
        own = shape and [f"{name}[{i}]" if size in apart else size for i, size in enumerate(shape)]
        renamed[name] = Port(dtype, own)
    return renamed


def confirmed(declared: Sequence[int | str], tried: Shape | None) -> Shape:
    """The declared numbers that a trial gave too. Every other size is unknown."""
    if tried is None or len(tried) != len(declared):
        return tuple(sizes.unknown() for _ in (declared if tried is None else tried))
    return tuple(a if a == b else sizes.unknown() for a, b in zip(tried, declared, strict=True))
