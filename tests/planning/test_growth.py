"""Whether a fit stops for more workers, in cases whose outcome the benchmarks have measured."""

import pytest

from dask_boost._planning.growth import Pace, histogram_bytes, seconds_saved

DEPTH_6 = histogram_bytes(50 * 256, [127])


def test_the_histograms_are_of_the_size_that_was_captured_on_the_wire():
    """Each of two ranks sends 10 MB in a round on 50 columns, at a depth of 6."""
    assert 9e6 < 1.5 * DEPTH_6 < 11e6


def test_the_saving_is_that_of_the_growing_benchmark():
    """On a million rows, a round takes 0.29 s on one worker and 0.16 s on two. A change takes 4."""
    pace = Pace(80, 520, round_seconds=0.29, binning_seconds=3, histogram_bytes=DEPTH_6)
    assert seconds_saved(pace, [1], [1, 1]) == pytest.approx(520 * (0.29 - 0.16) - 4, rel=0.2)


@pytest.mark.parametrize(
    ("pace", "threads_now", "threads_then"),
    [
        pytest.param(Pace(570, 30, 0.29, 3, DEPTH_6), [1], [1, 1], id="near the end"),
        pytest.param(Pace(80, 520, 0.15, 3, DEPTH_6), [2], [1, 1], id="on the same cores"),
        pytest.param(Pace(80, 5000, 0.012, 0.1, DEPTH_6), [1], [1] * 6, id="40,000 rows"),
    ],
)
def test_more_workers_do_not_pay(pace, threads_now, threads_then):
    assert seconds_saved(pace, threads_now, threads_then) < 0
