"""Random graphs give the same results before and after the passes."""

import random

import numpy as np
import pytest

from kernelserve.errors import ServiceError
from rewriting import B, Builder, L

DIMS = [{"B": 2, "L": 3}, {"B": 1, "L": 1}, {"B": 3, "L": 4}]


class Grower:
    """Adds steps that the rules look for, and steps that nearly are, to the latest values."""

    def __init__(self, seed):
        self.g = Builder(seed)
        self.pick = random.Random(seed).choice
        shape = self.pick([(B, 4, 4, 4), (B, 4, L, 3), (4, 4, 4), (B, L, 4), (4, 4)])
        self.values = [self.g.input(*shape)]

    def grow(self):
        x = self.pick(self.values[-1:] * 6 + self.values[-3:])
        name = self.pick([name for name in dir(self) if name.startswith("add_")])
        try:
            result = getattr(self, name)(self.g, x)
        except ServiceError:
            return
        if 2 <= result.rank <= 4 and 0 not in result.shape:
            self.values.append(result)

    def order(self, x):
        axes = list(range(x.rank))
        return tuple(axes.pop(self.pick(range(len(axes)))) for _ in range(x.rank))

    def like(self, x):
        return self.pick([x, *(each for each in self.values if each.shape == x.shape)])

    def partner(self, x):
        axis = self.pick(range(x.rank))
        size = x.shape[axis] if isinstance(x.shape[axis], int) else 1
        along = self.g.weight(size, *[1] * (x.rank - 1 - axis))
        earlier = self.like(x)
        return self.pick([along, along, earlier, earlier, 1, 0.5, -2])

    def add_unary(self, g, x):
        return getattr(g, self.pick(["relu", "tanh", "sigmoid", "gelu", "abs"]))(x)

    def add_binary(self, g, x):
        name = self.pick(["add", "add", "subtract", "multiply", "multiply", "maximum"])
        return getattr(g, name)(*[x, self.partner(x)][:: self.pick([1, -1])])

    add_another_binary = add_a_third_binary = add_binary

    def add_clip(self, g, x):
        return g.clip(x, self.pick([-1, 0, 2]), self.pick([1, self.partner(x)]))

    def add_transpose(self, g, x):
        return g.transpose(x, axes=self.order(x))

    def add_reshape(self, g, x):
        first, second, *rest = x.shape
        shapes = [(first * second, *rest), (first, 1, second, *rest), (second, first, *rest)]
        return g.reshape(x, shape=self.pick(shapes))

    def add_broadcast(self, g, x):
        return g.broadcast_to(x, shape=tuple(4 if size == 1 else size for size in x.shape))

    def add_slice(self, g, x):
        start, end, step = self.pick([(0, 2, 1), (0, 9, 1), (-1, -9, -1), (0, 9, 2)])
        return g.slice(x, starts=(start,), ends=(end,), steps=(step,), axes=self.order(x)[:1])

    def add_concat(self, g, x):
        return g.concat([x, self.like(x)], axis=self.pick([1, -1]))

    def add_pad(self, g, x):
        return g.pad(x, pad=self.pick([(1, 0), (1, 1, 0, 2), (0, 0, 1, 1)]))

    def add_reduction(self, g, x):
        reduce = getattr(g, self.pick(["reduce_mean", "reduce_max"]))
        axis = self.order(x)[: self.pick([1, 2])]
        return reduce(x, axis=axis, keepdims=self.pick([False, True]))

    def add_norm(self, g, x):
        if self.pick([False, True]):
            x = g.subtract(x, g.reduce_mean(x, axis=(self.pick([-1, -1, 1]),), keepdims=True))
        mean = g.reduce_mean(g.pow(x, 2), axis=(self.pick([-1, -1, 1]),), keepdims=True)
        return g.divide(x, g.sqrt(g.add(mean, 0.1)))

    def add_product(self, g, x):
        if not isinstance(x.shape[-1], int):
            return x
        weight = g.divide(g.weight(4, x.shape[-1]), 2)
        return g.matmul(x, g.transpose(weight), *self.pick([(), (g.weight(4),)]))

    def add_window(self, g, x):
        if not isinstance(channels := x.shape[1], int) or x.rank < 3:
            return x
        weight = g.divide(g.weight(channels, channels, *[self.pick([1, 3])] * (x.rank - 2)), 4)
        pool = g.max_pool(x, kernel_size=(1,))
        return self.pick([pool, g.conv(x, weight, padding="same"), g.conv(x, weight, padding=(1,))])

    def add_attention(self, g, x):
        swapped = (*range(x.rank - 2), x.rank - 1, x.rank - 2)
        scores = g.multiply(g.matmul(g.tanh(x), g.transpose(g.tanh(x), axes=swapped)), 0.3)
        scores = self.pick([scores, g.add(scores, self.partner(scores))])
        return g.matmul(g.softmax(scores, axis=self.pick([-1, -1, -2])), x)


@pytest.mark.parametrize("first", range(0, 240, 30))
def test_results_do_not_change(first):
    for seed in range(first, first + 30):
        grower = Grower(seed)
        for _ in range(14):
            grower.grow()

        def spoil(x, seed=seed):
            x.flat[0] = np.nan if seed % 4 == 0 else x.flat[0]

        outputs = grower.values[-1], grower.pick(grower.values)
        # Centring a row of equal numbers leaves nothing but the rounding of those.
        grower.g.check(*outputs, spoil=spoil, tolerance=2e-4, least=0.01, dims=DIMS)
