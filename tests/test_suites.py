"""The table of suites follows the files, so that moving one cannot take it out of a suite."""

from fnmatch import filter as matching

import pytest

from suites import OPTIONAL, REPEATED, TESTS, is_in

FILES = [path.relative_to(TESTS).as_posix() for path in TESTS.rglob("test_*.py")]


@pytest.mark.parametrize("suite", OPTIONAL | REPEATED)
def test_each_pattern_matches_a_file(suite):
    patterns = (OPTIONAL | REPEATED)[suite]
    assert not [each for each in patterns if not matching(FILES, each.removeprefix("!"))]


def test_each_file_has_one_suite_of_its_own():
    for file in FILES:
        assert sum(is_in(file, suite) for suite in ["default", *OPTIONAL]) == 1, file
