"""The cases in shapes.toml, and seeded data for them."""

import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]

SHAPES = tomllib.loads(Path(__file__).with_name("shapes.toml").read_text())


@dataclass(frozen=True)
class Case:
    name: str
    op: str
    inputs: dict[str, list[int]]
    weights: dict[str, list[int]] = field(default_factory=dict)
    attrs: dict[str, Any] = field(default_factory=dict)
    dtype: str = "float32"

    @property
    def output(self) -> str:
        return "hidden" if self.op == "lstm" else "out"

    @property
    def slug(self) -> str:
        """A name that suits a file or a URL."""
        return "".join(letter if letter.isalnum() else "_" for letter in self.name)

    def arrays(self, seed: int = 0) -> Arrays:
        """Inputs and weights. Matrices are scaled so that results stay near 1 at any width."""
        rng = np.random.default_rng(seed)
        arrays = {}
        for name, shape in (self.inputs | self.weights).items():
            array = rng.standard_normal(shape, np.float32)
            if name in self.weights and len(shape) == 2:
                array *= shape[0] ** -0.5
            arrays[name] = array.astype(self.dtype, copy=False)
        return arrays


def cases(suite: str) -> list[Case]:
    return [Case(name, **fields) for name, fields in SHAPES[suite].items()]
