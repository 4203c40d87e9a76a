"""The passes that optimise a graph, once for all its sizes."""

from .pipeline import optimize, optimize_program, planner_of
from .weights import release_originals

__all__ = ["optimize", "optimize_program", "planner_of", "release_originals"]
