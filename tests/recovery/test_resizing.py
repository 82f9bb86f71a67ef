"""Workers that join a running fit, are retired from it, or are waited for."""

import asyncio
import json
import os
import time
from collections import Counter

import dask
import numpy as np
import pytest
import scipy.sparse
import xgboost
from distributed import get_worker
from xgboost.callback import TrainingCallback

import dask_boost
from dask_boost import BudgetError, DaskDMatrix, DaskQuantileDMatrix, TrainingError
from dask_boost._client import newcomers
from dask_boost._prediction.request import cluster_workers
from dask_boost._worker.boosting.margins import Margins
from tests.recovery.faults import (
    NO_REPLACEMENT,
    At,
    Paced,
    Trap,
    close,
    die,
    in_rank_order,
    kill,
    kill_for_good,
    refill,
    retire,
)
from tests.support import (
    Tally,
    assert_close,
    assert_same_model,
    chunked,
    coarse_data,
    counted,
    in_background,
    on_workers,
    oracle,
    wait_until,
)

X, Y = coarse_data()
PARTITIONS, ROUNDS = 5, 60
PARAMS = {"eta": 0.1, "max_depth": 3}


class SlowOn(TrainingCallback):
    """Makes the rounds slow on so many ranks, and tallies those of rank 0."""

    def __init__(self, ranks, tally, seconds=0.4):
        self.ranks, self.tally, self.seconds = ranks, tally, seconds

    def before_iteration(self, model, epoch, evals_log):
        if xgboost.collective.get_rank() == 0:
            self.tally.add(epoch)
        time.sleep(self.seconds * (xgboost.collective.get_world_size() == self.ranks))
        return False


@pytest.fixture
def lone(mortal, monkeypatch):
    """The cluster with one worker, which takes in others without much of a wait."""
    monkeypatch.setattr(newcomers, "_QUIET_SECONDS", 0.3)
    refill(mortal, 1)
    return mortal


@pytest.fixture
def reads(tmp_path):
    return Tally(tmp_path / "reads")


@pytest.fixture
def rounds(tmp_path):
    return Tally(tmp_path / "rounds")


def while_growing(client, rounds, count, function, *args, seconds=0.4, callbacks=(), **options):
    """Call ``train`` or ``cv``, and add workers once it is boosting on one."""
    callbacks = [SlowOn(1, rounds, seconds), *callbacks]
    fitting = in_background(function, client, *args, callbacks=callbacks, **options)
    wait_until(lambda: rounds.items() or fitting.done())
    refill(client, count)
    return fitting.result()


def assert_each_round_ran_once(rounds, count):
    assert sorted(map(int, rounds.items())) == list(range(count))


@pytest.mark.cluster
def test_workers_that_join_together_make_one_change(lone, reads, rounds, caplog):
    dtrain = DaskQuantileDMatrix(lone, counted(X, reads), chunked(Y))
    out = while_growing(
        lone,
        rounds,
        3,
        dask_boost.train,
        PARAMS,
        dtrain,
        ROUNDS,
        evals=[(dtrain, "t")],
        max_restarts=0,
    )
    assert_same_model(out["booster"], oracle(X, Y, PARAMS, ROUNDS), X)
    report = out["report"]
    (resize,) = report.resizes
    assert (len(resize.joined), resize.left, resize.workers) == (2, (), 3)
    assert resize.round > 0 < resize.seconds
    assert [worker.rows for worker in report.plan.workers] == pytest.approx([1000] * 3, abs=1)
    assert not report.recoveries
    assert len(out["history"]["t"]["rmse"]) == ROUNDS
    assert len(reads.items()) == PARTITIONS
    assert_each_round_ran_once(rounds, ROUNDS)
    assert f"joined. The fit goes on from round {resize.round} with 3 workers" in caplog.text
    assert str(resize) in repr(report)
    assert str(resize) in report._repr_html_()
    assert json.loads(report.to_json())["resizes"][0]["joined"] == list(resize.joined)


def test_a_newcomer_that_dies_before_its_first_round_costs_no_restart(lone, rounds, tmp_path):
    dtrain, (first,) = DaskQuantileDMatrix(lone, chunked(X), chunked(Y)), lone.nthreads()
    options = {"callbacks": [SlowOn(1, rounds)], "max_restarts": 0}
    fitting = in_background(dask_boost.train, lone, PARAMS, dtrain, ROUNDS, **options)
    wait_until(rounds.items)
    refill(lone, 2)
    trap = Trap(lone, tmp_path, "binning", address=(lone.nthreads().keys() - {first}).pop())
    trap.wait_until_held()
    kill(trap)
    out = fitting.result()
    assert_same_model(out["booster"], oracle(X, Y, PARAMS, ROUNDS), X)
    assert len(out["report"].plan.workers) == 2  # With its Nanny's next worker.
    assert not out["report"].recoveries
    assert_each_round_ran_once(rounds, ROUNDS)


class FailsOnNewcomers(TrainingCallback):
    def __init__(self, pids):
        self.pids = pids

    def before_training(self, model):
        if os.getpid() not in self.pids:
            raise MemoryError("Not on this worker.")
        return model


def test_a_newcomer_that_raises_an_error_is_left_out(lone, rounds, caplog):
    dtrain = DaskQuantileDMatrix(lone, chunked(X), chunked(Y))
    options = {"callbacks": [FailsOnNewcomers(set(lone.run(os.getpid).values()))], "seconds": 0.25}
    out = while_growing(lone, rounds, 2, dask_boost.train, PARAMS, dtrain, 45, **options)
    assert "Not on this worker. The fit leaves out what has joined" in caplog.text
    assert (len(out["report"].plan.workers), out["report"].recoveries) == (1, ())
    assert_same_model(out["booster"], oracle(X, Y, PARAMS, 45), X)


def test_folds_grow(lone, reads, rounds):
    dtrain = DaskQuantileDMatrix(lone, counted(X, reads), chunked(Y))
    found = while_growing(
        lone, rounds, 2, dask_boost.cv, PARAMS, dtrain, ROUNDS, return_details=True
    )
    assert [resize.workers for resize in found["report"].resizes] == [2]
    assert_close(found["table"], dask_boost.cv(lone, PARAMS, dtrain, ROUNDS))
    assert len(reads.items()) == PARTITIONS
    assert_each_round_ran_once(rounds, ROUNDS)


def test_a_working_set_grows(lone, reads, rounds):
    dtrain = DaskQuantileDMatrix(lone, counted(X, reads), chunked(Y))
    out = while_growing(lone, rounds, 2, dask_boost.train, PARAMS, dtrain, ROUNDS, working_set=0.2)
    assert [resize.workers for resize in out["report"].resizes] == [2]
    expected = dask_boost.train(lone, PARAMS, dtrain, ROUNDS, working_set=0.2)
    assert_same_model(out["booster"], expected["booster"], X)
    assert len(reads.items()) == PARTITIONS


def test_persisted_input_grows(lone, rounds):
    with lone.as_current():
        dtrain = DaskQuantileDMatrix(lone, *lone.persist([chunked(X) + 0, chunked(Y) + 0]))
    out = while_growing(lone, rounds, 2, dask_boost.train, PARAMS, dtrain, ROUNDS)
    assert [resize.workers for resize in out["report"].resizes] == [2]
    assert_same_model(out["booster"], oracle(X, Y, PARAMS, ROUNDS), X)


def test_a_worker_that_joins_while_the_data_is_read_gets_rows_at_once(lone, reads, tmp_path):
    def grow(trap):
        refill(lone, 2)
        wait_until(lambda: all(on_workers(lone).values()))
        time.sleep(1.5)  # For the client to poll.

    dtrain = DaskQuantileDMatrix(lone, counted(X, reads), chunked(Y))
    out = Trap(lone, tmp_path, "summarising").train(grow, {}, dtrain, 5, max_restarts=0)
    assert [(resize.round, resize.workers) for resize in out["report"].resizes] == [(0, 2)]
    assert len(reads.items()) == PARTITIONS
    assert_same_model(out["booster"], oracle(X, Y), X)


class OnlyHere(TrainingCallback):
    """Stands for code whose module a new worker lacks."""

    def __init__(self, pids):
        self.pids = pids

    def __setstate__(self, state):
        if os.getpid() not in state["pids"]:
            raise ImportError("No module named 'mine'")
        vars(self).update(state)


@pytest.mark.parametrize(
    ("reason", "warning"),
    [
        ("setting", None),
        ("workers", None),
        ("disk", "have not kept its rows"),
        ("raw", "Use a DaskQuantileDMatrix"),
        ("import", "No module named 'mine'"),
    ],
)
def test_a_worker_is_left_alone(lone, rounds, caplog, reason, warning):
    settings = {"setting": {"boost.use-new-workers": False}, "disk": {"boost.disk.limit": 0}}
    kind = DaskDMatrix if reason == "raw" else DaskQuantileDMatrix
    dtrain = kind(
        lone, chunked(X), chunked(Y), workers=list(lone.nthreads()) if reason == "workers" else None
    )
    callbacks = [OnlyHere({os.getpid(), *lone.run(os.getpid).values()})] * (reason == "import")
    with dask.config.set(settings.get(reason, {})):
        out = while_growing(
            lone, rounds, 2, dask_boost.train, PARAMS, dtrain, 30, seconds=0.25, callbacks=callbacks
        )
    assert not out["report"].resizes
    assert not out["report"].recoveries
    assert warning in caplog.text if warning else not caplog.text.count("joined")


def test_a_client_callbacks_stop_is_redone_on_the_fits_own_workers(lone):
    class GrowAndStop(TrainingCallback):
        def after_iteration(self, model, epoch, evals_log):
            if epoch == 3:
                refill(lone, 2)
                wait_until(lambda: len(cluster_workers(lone)) == 2)
            return epoch == 3

    dtrain, options = DaskDMatrix(lone, chunked(X), chunked(Y)), {"callbacks": [Paced(0.05)]}
    with dask.config.set({"boost.use-new-workers": False}):
        out = dask_boost.train(lone, {}, dtrain, 10**4, client_callbacks=[GrowAndStop()], **options)
    assert (len(out["report"].plan.workers), out["report"].resizes) == (1, ())
    assert_same_model(out["booster"], oracle(X, Y, rounds=4), X)


def test_a_worker_is_not_taken_in_if_the_allreduce_would_cost_more(
    lone, rounds, caplog, monkeypatch
):
    """Few rows with many bins: the histograms are larger than the data."""
    wide = np.random.default_rng(0).normal(size=(300, 2000)).astype(np.float32)
    dtrain = DaskQuantileDMatrix(lone, chunked(wide), chunked(Y[:300]))

    class UntilDecided(TrainingCallback):
        def after_iteration(self, model, epoch, evals_log):
            rounds.add(epoch)
            return "decided" in rounds.items()

    params = {"eta": 0.001, "colsample_bynode": 0.01}
    fitting = in_background(
        dask_boost.train, lone, params, dtrain, 5000, callbacks=[UntilDecided()]
    )
    try:
        wait_until(rounds.items)
        refill(lone, 2)
        wait_until(lambda: "has joined, and the fit goes on without" in caplog.text)
    finally:
        rounds.add("decided")
    assert "A change would not pay for the" in caplog.text
    assert not fitting.result()["report"].resizes


def scale_down(trap):
    trap.client.cluster.scale(1)
    trap.wait_until_retiring()


@pytest.mark.parametrize(
    ("manner", "options"),
    [
        pytest.param(scale_down, {}, marks=pytest.mark.cluster),
        (retire, {}),
        (close, {}),
        (retire, {"working_set": 0.2}),
    ],
)
def test_a_retired_worker_hands_over_and_no_round_is_repeated(
    mortal, tmp_path, reads, rounds, manner, options
):
    last = str(list(mortal.cluster.worker_spec)[-1])  # The one that scaling down takes.
    names = mortal.run(lambda dask_worker: str(dask_worker.name))
    number = [names[address] for address in in_rank_order(mortal)].index(last)
    dtrain = DaskQuantileDMatrix(mortal, counted(X, reads), chunked(Y))
    with dask.config.set({} if manner is close else NO_REPLACEMENT):
        out = Trap(mortal, tmp_path, "boosting", number).train(
            manner,
            PARAMS,
            dtrain,
            12,
            callbacks=[SlowOn(0, rounds)],
            max_restarts=0,
            **options,
        )
    (resize,) = out["report"].resizes
    assert (resize.left, resize.round, resize.workers) == ((last,), 7, 2 if manner is close else 1)
    assert_each_round_ran_once(rounds, 12)
    assert len(reads.items()) == PARTITIONS
    expected = dask_boost.train(mortal, PARAMS, dtrain, 12, **options)["booster"]
    assert_same_model(out["booster"], expected if options else oracle(X, Y, PARAMS, 12), X)


def test_retirements_without_progress_end_the_fit(mortal, tmp_path):
    retired = Tally(tmp_path)

    class Retires(TrainingCallback):
        def after_iteration(self, model, epoch, evals_log):
            if xgboost.collective.get_rank() == 0:
                worker = get_worker()
                attempt = worker.plugins["dask-boost"]._attempt
                retired.add(worker.address)
                worker.loop.add_callback(worker.close_gracefully, True)
                wait_until(lambda: attempt.is_asked_to_stop)

    params, dtrain = (
        {"process_type": "update", "updater": "refresh"},
        DaskDMatrix(mortal, chunked(X), chunked(Y)),
    )
    options = {"xgb_model": oracle(X, Y), "callbacks": [Retires()], "max_restarts": 0}
    with pytest.raises(TrainingError, match=r"was retired.*max_restarts=0"):
        dask_boost.train(mortal, params, dtrain, 5, **options)
    assert len(retired.items()) == 2
    wait_until(lambda: mortal.nthreads().keys().isdisjoint(retired.items()))


def test_a_name_that_dask_does_not_retire_stays_in_use(mortal):
    dtrain = DaskQuantileDMatrix(mortal, chunked(X), chunked(Y))
    first, _ = dask_boost.plan(mortal, {}, dtrain).workers
    assert not mortal.retire_workers([first.name])
    assert len(dask_boost.plan(mortal, {}, dtrain).workers) == 2


def test_a_worker_that_is_retired_between_fits_hands_over(mortal, reads):
    dtrain = DaskQuantileDMatrix(mortal, counted(X, reads), chunked(Y))
    dask_boost.train(mortal, {}, dtrain.subset(chunked(Y) > 0), 1)
    assert mortal.retire_workers([min(mortal.nthreads())])
    assert_same_model(dask_boost.train(mortal, {}, dtrain, 5)["booster"], oracle(X, Y), X)
    assert len(reads.items()) == PARTITIONS


def test_a_loss_without_replacement_reads_only_the_lost_partitions(mortal, tmp_path):
    refill(mortal, 3)
    reads = Tally(tmp_path / "reads")

    def read(block, block_id):
        reads.add(block_id[0])
        return block

    dtrain = DaskQuantileDMatrix(
        mortal, chunked(X, 500).map_blocks(read, meta=X[:0]), chunked(Y, 500)
    )

    with dask.config.set(NO_REPLACEMENT):
        out = Trap(mortal, tmp_path, "boosting", 1).train(kill_for_good, {}, dtrain, 9)
    assert len(out["report"].plan.workers) == 2
    again = Counter(reads.items()) - Counter("012345")
    assert Counter() < again <= Counter("23")
    assert_same_model(out["booster"], oracle(X, Y, rounds=9), X)


@pytest.fixture
def too_large_for_one(lone):
    """A matrix, under a limit on disk that two workers meet."""
    features, labels = (chunked(array, 10**4) for array in coarse_data(200_000))
    dtrain = DaskQuantileDMatrix(lone, features, labels, storage="disk")
    with dask.config.set(
        {"boost.disk.limit": 0.8 * dask_boost.plan(lone, {}, dtrain).workers[0].disk}
    ):
        yield dtrain
    dtrain.close()


def test_a_job_waits_for_the_workers_that_are_asked_for(
    lone, too_large_for_one, caplog, monkeypatch
):
    cluster = lone.cluster
    with pytest.raises(BudgetError, match="2 such workers"):
        dask_boost.train(lone, {}, too_large_for_one, 2)
    assert "Waiting" not in caplog.text

    class Queued(cluster.new_spec["cls"]):
        async def start_unsafe(self):
            while caplog.text.count("The job needs about 2 workers, and has 1") < 2:
                await asyncio.sleep(0.05)
            return await super().start_unsafe()

    monkeypatch.setitem(cluster.new_spec, "cls", Queued)
    cluster.scale(2)
    with dask.config.set({"boost.wait-for-workers": "1s"}), pytest.raises(BudgetError):
        dask_boost.train(lone, {}, too_large_for_one, 2)
    out = dask_boost.train(lone, {}, too_large_for_one, 2, max_restarts=0)
    assert [resize.workers for resize in out["report"].resizes] == [2]


@pytest.mark.parametrize("function", ["train", "cv"])
def test_wide_sparse_rows_resume_without_predicting_from_bins(mortal, tmp_path, function):
    rng = np.random.default_rng(0)
    rare = scipy.sparse.random(len(X), 2000, 0.002, random_state=rng, data_rvs=np.ones)
    features = scipy.sparse.hstack([X + 11, rare], "csr", np.float32)
    dtrain = DaskQuantileDMatrix(
        mortal, chunked(features), chunked(Y), base_margin=chunked(X[:, 2])
    )
    params = {"colsample_bynode": 0.9}

    class NoBins(TrainingCallback):
        """Fails the fit if it has the earlier rounds predicted from the shards."""

        def before_training(self, model):
            self.absorb, Margins.absorb = Margins.absorb, None
            return model

        def before_iteration(self, model, epoch, evals_log):
            Margins.absorb = self.absorb

    def run(*callbacks):
        if function == "cv":
            return dask_boost.cv(mortal, params, dtrain, 9, callbacks=callbacks)
        out = dask_boost.train(mortal, params, dtrain, 9, callbacks=callbacks)
        return out["booster"].inplace_predict(features)

    assert_close(run(NoBins(), At(tmp_path, [4], 1, die)), run())
