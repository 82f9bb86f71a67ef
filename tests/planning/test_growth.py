"""When more workers are forecast to pay."""

from dataclasses import replace

import pytest

from dask_boost._planning.growth import Link, Pace, forecast
from dask_boost._planning.planner import make_plan
from tests.planning.test_planner import GIB, cluster, job

FAST, SLOW = Link(50e-6, 1e9), Link(50e-6, 1e6)
PACE = Pace(100, 900, round_seconds=2, start_seconds=1, binning_seconds=50, tree_nodes=[127])


def growing(before, after, link=FAST, rows=10**7, threads=(1, 1), **pace):
    whole = job(rows, 50)
    now, then = (
        make_plan(whole, cluster(*[64 * GIB] * count, threads=[own] * count))
        for count, own in zip((before, after), threads, strict=True)
    )
    return forecast(whole, now, then, replace(PACE, **pace), link)


def test_a_second_worker_saves_half_of_the_rounds_that_are_left_once_it_is_ready():
    found = growing(1, 2)
    assert found.saved == pytest.approx(900 - 26 / 2, rel=0.02)
    assert found.cost == pytest.approx(25 + 7.5 + 1.5)  # Binning, predicting and starting.


@pytest.mark.parametrize(
    "circumstances",
    [
        {"rounds_left": 30},
        {"link": SLOW},
        {"threads": (2, 1)},  # The newcomer has taken one of the host's two cores.
        {"rows": 10**4, "round_seconds": 0.002, "binning_seconds": 0.05},
    ],
)
def test_a_second_worker_does_not_pay(circumstances):
    assert growing(1, 2, **circumstances).gain < 0


def test_latency_limits_how_many_workers_pay():
    gains = [growing(4, after, round_seconds=0.5).gain for after in (8, 32, 1024)]
    assert gains[2] < 0 < gains[0] < gains[1]
