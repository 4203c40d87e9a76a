import functools
import operator
import random

import pytest

from kernelserve.ir import sizes

A, B = sizes.named("a"), sizes.named("b")


@pytest.mark.parametrize(
    ("size", "text"),
    [
        (A * B * 12 // (4 * B), "3*a"),
        (A + B - A, "b"),
        ((A // 5 + 1) * B * 256 // ((A // 5 + 1) * B * 64), "4"),
        ((2 * A - 1) // 2 + 1, "a"),
        (sizes.minimum(A, A + B), "a"),
        (sizes.maximum(A // 4 - 2, 0, {"a": 8}), "(a // 4) - 2"),
        (sizes.maximum(A // 4 - 2, 0, {"a": 7}), "max((a // 4) - 2, 0)"),
        ((A + 1) * (A - 1), "a*a - 1"),
        (((A - 3) // 2 + 1 - 3) // 2 + 1, "((a + 1) // 4) - 1"),
        (sizes.broadcast(A, 1), "a"),
        (sizes.broadcast(A, 4), "4"),
        (sizes.broadcast(sizes.minimum(512, A), A), "a"),
        (sizes.broadcast(sizes.broadcast(B, A), A), "broadcast(a, b)"),
    ],
)
def test_easy_sizes_are_worked_out(size, text):
    assert str(size) == text


def test_only_what_holds_for_every_value_is_claimed():
    assert sizes.differ(A + 1, A) and sizes.differ(2, 3)
    assert not sizes.differ(A, B) and not sizes.differ(2 * A, A) and not sizes.differ(A, 3)
    assert sizes.broadcast(2, 3) is None and sizes.broadcast(A + 1, A) is not None


def test_a_symbolic_size_evaluates_as_its_arithmetic_would():
    rng = random.Random(0)
    for _ in range(300):
        values = {"a": rng.randrange(40), "b": rng.randrange(1, 40)}
        pairs = [(A, values["a"]), (B, values["b"]), (2, 2), (3, 3), (-1, -1)]
        for _ in range(4):
            function = rng.choice([operator.add, operator.sub, operator.mul, operator.floordiv])
            (x, x_value), (y, y_value) = rng.choices(pairs, k=2)
            if y_value:
                pairs.append((function(x, y), function(x_value, y_value)))
        assert all(sizes.evaluate(size, values) == value for size, value in pairs)
        assert all(value >= 0 for size, value in pairs if sizes.is_natural(size, values))


def test_a_limit_on_a_size_is_one_on_its_name():
    frames = (A - 400) // 320 + 1
    assert sizes.solve(frames, 10) == ("a", 3599) and sizes.solve(2 * A + 2, 9) == ("a", 3)
    assert [sizes.evaluate(frames, {"a": a}) for a in (3599, 3600)] == [10, 11]
    assert sizes.solve(A + B, 10) is sizes.solve(-A, 10) is None


def test_a_broadcast_is_the_same_in_any_order():
    names = [sizes.named(f"n{index}") for index in range(150)]
    forwards = functools.reduce(sizes.broadcast, names)
    assert forwards == functools.reduce(sizes.broadcast, names[::-1])
    assert forwards == sizes.substitute(forwards, {str(each): each for each in names})
    assert sizes.evaluate(forwards, dict.fromkeys(map(str, names), 1) | {"n70": 0}) == 0


def test_a_deeply_nested_size_can_be_written():
    size = A
    for _ in range(40):
        size = sizes.maximum(size // -3, B)
    assert str(size).count("max") == 40


def test_a_size_that_keeps_growing_gets_a_fresh_name():
    size = A
    for _ in range(2000):
        size = (size + B) * sizes.minimum(size, B)
    assert not sizes.can_evaluate(size)
    assert len(str(size)) < 5000 and sizes.name_of(sizes.unknown()) is None
