"""Whether a fit stops for more workers, at the paces that were measured on 50 columns."""

import pytest

from dask_boost._planning.growth import Pace, histogram_bytes, seconds_saved

DEPTH_6 = histogram_bytes(50 * 256, [127])


def test_the_histograms_are_of_the_size_that_was_captured_on_the_wire():
    """Each of two ranks sends 10 MB in a round on 50 columns, at a depth of 6."""
    assert 9e6 < 1.5 * DEPTH_6 < 11e6


def test_a_second_worker_pays_on_a_million_rows():
    """A round fell from 0.13 s to 0.11 s, and the change took 4 s."""
    pace = Pace(100, 500, round_seconds=0.13, binning_seconds=5, histogram_bytes=DEPTH_6)
    assert seconds_saved(pace, [1], [1, 1]) > 0


def test_it_does_not_pay_for_the_last_hundred_rounds():
    pace = Pace(500, 100, round_seconds=0.13, binning_seconds=5, histogram_bytes=DEPTH_6)
    assert seconds_saved(pace, [1], [1, 1]) < 0


@pytest.mark.parametrize("workers", [2, 6])
def test_more_workers_never_pay_on_40_000_rows(workers):
    """A round rose from 0.016 s on one worker to 0.033 s on two."""
    pace = Pace(100, 50_000, round_seconds=0.016, binning_seconds=0.25, histogram_bytes=DEPTH_6)
    assert seconds_saved(pace, [1], [1] * workers) < 0


def test_more_workers_do_not_pay_without_more_threads():
    pace = Pace(100, 500, round_seconds=0.13, binning_seconds=5, histogram_bytes=DEPTH_6)
    assert seconds_saved(pace, [2], [1, 1]) < 0
