"""The comparison that the other tests rely on."""

import numpy as np
import pytest

from ops.checks import assert_close


@pytest.mark.parametrize("size", [1e-30, 1e-6, 1, 1e6])
def test_the_tolerance_follows_the_size_of_the_result(size):
    want = size * np.linspace(-1, 1, 101)
    assert_close(want.astype("float32"), want)
    with pytest.raises(AssertionError, match="wrong"):
        assert_close((want * 1.0001).astype("float32"), want)
