"""Workers that die or join while fits share a cluster."""

import logging
import os
import signal
import time

import pytest
from distributed import Event
from xgboost.callback import TrainingCallback

import dask_boost
from dask_boost import DaskQuantileDMatrix
from tests.recovery.faults import refill
from tests.support import (
    Tally,
    assert_same_model,
    chunked,
    coarse_data,
    in_background,
    oracle,
    wait_until,
)

pytestmark = pytest.mark.usefixtures("choosing")
X, Y = coarse_data()


class Hold(TrainingCallback):
    """Notes its process in the third round, and waits there for a file."""

    def __init__(self, folder):
        self.pids, self.released = Tally(folder), folder / "released"

    def after_iteration(self, model, epoch, evals_log):
        if epoch == 2:
            self.pids.add(os.getpid())
            wait_until(self.released.exists, seconds=90)


@pytest.mark.parametrize("options", [{}, {"working_set": 0.5}])
def test_a_lost_worker_disturbs_only_the_fit_that_had_it(mortal, tmp_path, options):
    dtrain, fits = DaskQuantileDMatrix(mortal, chunked(X), chunked(Y)), []
    expected = dask_boost.train(mortal, {}, dtrain, 5, **options)["booster"]
    spared, hit = holds = Hold(tmp_path / "spared"), Hold(tmp_path / "hit")
    for hold in holds:
        fits.append(
            in_background(dask_boost.train, mortal, {}, dtrain, 5, callbacks=[hold], **options)
        )
        wait_until(hold.pids.items)
    os.kill(int(hit.pids.items()[0]), signal.SIGKILL)
    hit.released.touch()
    recovered = fits[1].result()
    spared.released.touch()
    outs = [fits[0].result(), recovered]
    assert [len(out["report"].recoveries) for out in outs] == [0, 1]
    for out in outs:
        assert_same_model(out["booster"], expected, X)


def test_a_small_fit_says_why_it_declines_a_newcomer_and_another_takes_that(mortal, caplog):
    class UntilTold(TrainingCallback):
        def after_iteration(self, model, epoch, evals_log):
            Event("boosting").set()
            time.sleep(0.05)
            return Event("enough").is_set()

    refill(mortal, 1)
    dtrain = DaskQuantileDMatrix(mortal, chunked(X), chunked(Y))
    with caplog.at_level(logging.WARNING, "dask_boost"):
        first = in_background(dask_boost.train, mortal, {}, dtrain, 10**4, callbacks=[UntilTold()])
        try:
            assert Event("boosting", mortal).wait(60)
            refill(mortal, 2)
            wait_until(lambda: "1 worker has joined, and the fit goes on without" in caplog.text)
            second = dask_boost.train(mortal, {}, dtrain, 5)
        finally:
            Event("enough", mortal).set()
    assert "The fit takes 1 of 2 workers" in caplog.text
    assert_same_model(second["booster"], oracle(X, Y), X)
    assert not first.result()["report"].resizes
