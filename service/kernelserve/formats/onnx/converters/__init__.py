"""A function for each ONNX operator, under its name. A docstring says what is not supported.

A family with a DOMAIN has that domain's operators, which go by their full names.
"""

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
    f"{family.DOMAIN}.{name}" if hasattr(family, "DOMAIN") else name: function
    for family in _FAMILIES
    for name, function in inspect.getmembers(family, inspect.isfunction)
    if name[0].isupper() and function.__module__ == family.__name__
}
