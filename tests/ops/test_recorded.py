"""Each recorded case, on every code path."""

from pathlib import Path

import pytest

from ops import recorded


def test_every_family_has_recorded_cases():
    assert {Path(name).parent.name for name in recorded.CASES} == {"core", "grad", "int8"}


@pytest.mark.parametrize("name", recorded.CASES)
def test_recorded_case_matches_cold_and_warm(everywhere, name):
    recorded.assert_matches_cold_and_warm(everywhere, name)
