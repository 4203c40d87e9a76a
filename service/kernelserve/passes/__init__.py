"""What is done to a graph once, whatever its sizes."""

from .pipeline import Runnable, optimize, prepared
from .weights import release_originals

__all__ = ["Runnable", "optimize", "prepared", "release_originals"]
