"""Traced sizes: wherever the guards hold, the compiled function gives what the code would."""

import itertools
import math
from fractions import Fraction

import pytest

from kernelserve.ir import shapes
from kernelserve.lowering.tracing import Trace

VALUES = list(itertools.product([0, 1, 2, 3, 7, 8, 16, 33], repeat=2))
GENERAL = {
    "arithmetic": lambda a, b: (a * b * 4 - 3, 5 - a, -(-a // 4), (a + 1) // 2 // 3, a % 3),
    "quotients": lambda a, b: b and (a * b // b, a // b, 100 // b, divmod(a, b), 9 % b, a // -2),
    "branches": lambda a, b: [min(a, b), max(a, 4), abs(a - b), a if a * b > 40 else b],
    "comparisons": lambda a, b: (a == b, a != 7, a <= b, a <= 8, bool(a - 3), 0 in (a, b)),
    "shapes": lambda a, b: (shapes.broadcast((a, 1), (7, b)), shapes.strides_of((2, a, b))),
    "containers": lambda a, b: {"x": [sorted([a, b, 5]), (math.prod([a, b]),)], "y": "text"},
}
PINNING = {
    "range": lambda a, b: len(range(a)) + b,
    "repeat": lambda a, b: (b,) * a,
    "set": lambda a, b: len({a, b, 8}),
    "float": lambda a, b: (math.ceil(a / 4), a**2, float(b), a < 2.5),
    "text": lambda a, b: f"{a:,} by {[b]}",
    "fraction": lambda a, b: Fraction(a, 6).denominator,
}


@pytest.mark.parametrize("name", [*GENERAL, *PINNING])
def test_the_function_gives_the_codes_own_result_or_none(name):
    code, served = (GENERAL | PINNING)[name], 0
    for values in VALUES:
        trace = Trace(values)
        function = trace.function([code(*trace.dimensions)])
        assert function(*values) == [code(*values)]
        assert not trace.is_pinned or name in PINNING
        for others in VALUES:
            result = function(*others)
            assert result in (None, [code(*others)]), (values, others)
            served += result is not None
    assert name in PINNING or served > 2 * len(VALUES)


def test_text_for_an_error_pins_nothing():
    trace = Trace([5])
    with trace.checking():
        assert f"{trace.dimensions}" == "[5]"
    assert trace.function(trace.dimensions)(9) == [9]
