"""What is done to a graph once, whatever its sizes."""

from .pipeline import Runnable, optimize, prepared

__all__ = ["Runnable", "optimize", "prepared"]
