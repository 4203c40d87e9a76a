"""When the benchmarks' report may call one contender faster."""

import pytest
from benchmarks.report import times
from benchmarks.timing import Series


@pytest.mark.parametrize(
    ("ours", "theirs", "reads"),
    [
        ([100, 100, 100], [102, 102, 102], "level"),
        ([100, 100, 100, 100, 100], [90, 130, 110, 80, 120], "level"),
        ([100, 200, 300, 150, 100], [110, 220, 330, 165, 110], "1.10x"),  # both slow down together
        ([100, 100, 900, 100, 100], [120, 121, 120, 119, 120], "1.20x"),  # one round is disturbed
        ([100, 100, 100], [40, 70, 130], "0.70x (noisy)"),
        ([100], [50], "0.50x"),
    ],
)
def test_a_ratio_within_the_noise_reads_level(ours, theirs, reads):
    ours, theirs = (Series([[each] for each in rounds]) for rounds in (ours, theirs))
    assert times(theirs.over(ours)) == reads
