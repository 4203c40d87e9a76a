"""A function for each ONNX operator, under its name. A docstring says what is not supported."""

from __future__ import annotations

import importlib
import inspect
import pkgutil
from collections.abc import Callable
from typing import Any

_FAMILIES = [
    importlib.import_module(f".{m.name}", __name__) for m in pkgutil.iter_modules(__path__)
]
CONVERTERS: dict[str, Callable[..., Any]] = {
    name: function
    for family in _FAMILIES
    for name, function in inspect.getmembers(family, inspect.isfunction)
    if name[0].isupper() and function.__module__ == family.__name__
}
