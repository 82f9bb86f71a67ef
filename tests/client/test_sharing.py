"""Fits that choose their workers, and that share a cluster and a matrix."""

import contextlib
import pickle
import uuid
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import dask
import dask.dataframe as dd
import numpy as np
import optuna
import pandas as pd
import pytest
import xgboost
from distributed import Client, Event
from optuna_integration import XGBoostPruningCallback
from sklearn.model_selection import KFold

import dask_boost
from dask_boost import BudgetError, DaskDMatrix, DaskQuantileDMatrix, DaskXGBRegressor
from dask_boost._client.matrix import view_of
from dask_boost._planning import cost
from dask_boost._steps.choose import demand_to_train
from tests.client.display.test_pages import fetch
from tests.client.test_concurrency import Meet
from tests.support import (
    Tally,
    assert_close,
    assert_same_model,
    chunked,
    coarse_data,
    coarse_frame,
    counted,
    documented_code,
    in_background,
    on_scheduler,
    oracle,
    wait_until,
)

pytestmark = pytest.mark.usefixtures("choosing")
X, Y = coarse_data()
PARTITIONS = 5


@pytest.fixture
def reads(tmp_path):
    return Tally(tmp_path)


@pytest.fixture
def dtrain(client, reads):
    with DaskQuantileDMatrix(client, counted(X, reads), chunked(Y)) as matrix:
        yield matrix


def names(out):
    return [worker.name for worker in out["report"].plan.workers]


def at_once(client, *fits):
    """Run two fits, each of which waits in its first round for the other to get there."""
    meetings = [Meet("first", "second"), Meet("second", "first")]
    running = [in_background(fit, [meet]) for fit, meet in zip(fits, meetings, strict=True)]
    results = [fit.result() for fit in running]
    for name in ("first", "second"):
        Event(name, client).clear()
    return results


def test_a_small_fit_takes_one_worker_and_says_why(client, dtrain, reads, caplog):
    plan = dask_boost.plan(client, {}, dtrain, 5)
    first, again = (dask_boost.train(client, {}, dtrain, 5) for _ in range(2))
    report = first["report"]
    assert_same_model(first["booster"], oracle(X, Y), X)
    assert len(plan.workers) == len(names(first)) == 1
    assert plan.reason == report.plan.reason == pickle.loads(pickle.dumps(report)).plan.reason
    assert plan.reason.startswith("The fit takes 1 of 2 workers, as all would take about")
    assert all(plan.reason in text for text in (repr(plan), plan._repr_html_(), repr(report)))
    assert (names(again), list(again["report"].seconds)) == (names(first), ["boosting"])
    assert (report.resizes, report.recoveries, len(reads.items())) == ((), (), PARTITIONS)
    assert not [record for record in caplog.records if record.name.startswith("dask_boost")]


def test_a_fit_with_much_work_for_each_row_takes_both(client, dtrain, monkeypatch):
    dask_boost.train(client, {}, dtrain, 5)
    monkeypatch.setattr(cost, "_ROW_AND_LEVEL", 1)
    monkeypatch.setattr(cost, "crowding", lambda ranks: 1)
    out = dask_boost.train(client, {}, dtrain, 5)
    assert out["report"].plan.reason == "The fit takes all 2 workers, as fewer would be slower."
    assert_same_model(out["booster"], oracle(X, Y), X)


def test_a_number_can_be_given(client, dtrain):
    assert len(names(dask_boost.train(client, {}, dtrain, 1, workers=2))) == 2
    details = dask_boost.cv(client, {}, dtrain, 1, workers=2, return_details=True)
    assert details["report"].plan.reason == "The fit takes all 2 workers, as it was asked for 2."
    assert len(DaskXGBRegressor(n_estimators=1, workers=2).fit(X, Y).report_.plan.workers) == 2
    with dask.config.set({"boost.use-all-workers": True}):
        assert len(dask_boost.plan(client, {}, dtrain).workers) == 2
        assert len(dask_boost.plan(client, {}, dtrain, workers=1).workers) == 1
    with pytest.warns(UserWarning, match="workers=3 is more than the 2"):
        assert len(dask_boost.plan(client, {}, dtrain, workers=3).workers) == 2
    with DaskQuantileDMatrix(client, chunked(X), chunked(Y), workers=[1]) as named:
        assert names(dask_boost.train(client, {}, named, 1, workers=1)) == ["1"]


@pytest.mark.parametrize("workers", [0, -1, 1.5, True, "0", [0, 1]])
def test_what_is_no_number_of_workers(client, dtrain, reads, workers):
    with pytest.raises((ValueError, TypeError), match=r"workers is .*Give a"):
        dask_boost.train(client, {}, dtrain, workers=workers)
    assert not reads.items()


def test_a_job_that_does_not_fit_is_refused_on_all_workers_or_on_those_given(client, dtrain):
    dask_boost.train(client, {}, dtrain, 1)
    params = {"max_depth": 20, "num_parallel_tree": 9_999_999}
    assert len(dask_boost.plan(client, params, dtrain).workers) == 2
    with pytest.raises(BudgetError, match="its 3,000 rows"):
        dask_boost.train(client, params, dtrain, workers=1)


def test_asking_for_workers_computes_nothing(client, reads):
    """Dask reads a sorted frame just to tell its number of partitions."""

    def read(partition):
        reads.add(len(partition))
        return partition

    frame = coarse_frame()
    table = dd.from_pandas(frame, 3).map_partitions(read, meta=frame[:0])
    with dask.config.set(scheduler=client):
        table = table.assign(key=table.a).set_index("key").repartition(npartitions=2)
        with DaskQuantileDMatrix(client, table[["b"]], table.y) as dtrain:
            before = len(reads.items())
            assert demand_to_train([view_of(dtrain, "")], None, has_cuts=False).enough is None
    assert len(reads.items()) == before == 0


def test_a_few_rows_take_one_worker_though_that_could_not_hold_the_table(client):
    X, y = coarse_data(100_000, 10)
    dtrain = DaskQuantileDMatrix(client, chunked(X, 10_000), chunked(y, 10_000))
    rows = np.arange(len(X)) % 100 == 0
    with dask.config.set({"boost.disk.limit": int(0.8 * (X.nbytes + y.nbytes))}):
        few = dask_boost.train(client, {}, dtrain.subset(chunked(rows, 10_000)), 1)
        whole = dask_boost.train(client, {"max_depth": 10}, dtrain, 1)
    assert [worker.rows for worker in few["report"].plan.workers] == [1000]
    assert "all 2 workers, as fewer lack the room" in whole["report"].plan.reason


def test_views_of_one_matrix_train_at_once(client, reads):
    dtrain = DaskQuantileDMatrix(client, counted(X, reads), chunked(Y))
    other, rows = dtrain.view(label=chunked(-Y)), X[:, 0] > 0
    subset = dtrain.subset(chunked(rows))
    for first, second in [(dtrain, other), (subset, dtrain)]:
        outs = at_once(
            client,
            lambda meet, m=first: dask_boost.train(client, {}, m, 5, callbacks=meet),
            lambda meet, m=second: dask_boost.train(client, {}, m, 5, callbacks=meet),
        )
        assert sorted(names(outs[0]) + names(outs[1])) == ["0", "1"]
        expected = {dtrain: (X, Y), other: (X, -Y), subset: (X[rows], Y[rows])}
        for matrix, out in zip((first, second), outs, strict=True):
            features, labels = expected[matrix]
            assert_same_model(out["booster"], oracle(features, labels), features)
    assert len(reads.items()) == PARTITIONS


@pytest.mark.parametrize("options", [{}, {"working_set": 0.3}])
def test_another_client_trains_at_once_and_a_sample_repeats(client, dtrain, reads, options):
    def train(own, matrix, callbacks=None):
        return dask_boost.train(own, {"subsample": 0.5}, matrix, 25, callbacks=callbacks, **options)

    alone = train(client, dtrain)["booster"]
    copy = cloudpickle.loads(cloudpickle.dumps(dtrain))
    with Client(client.cluster, set_as_default=False) as other:
        outs = at_once(
            client, lambda meet: train(client, dtrain, meet), lambda meet: train(other, copy, meet)
        )
    for out in outs:
        assert_same_model(out["booster"], alone, X)
        assert not out["report"].recoveries
    assert len(reads.items()) == PARTITIONS


@contextlib.contextmanager
def occupied(client, workers):
    """Keep some workers busy with a fit on another matrix."""
    meet = Meet(f"busy {uuid.uuid4()}", f"free {uuid.uuid4()}")
    with DaskQuantileDMatrix(client, chunked(X), chunked(Y), workers=workers) as other:
        options = {"callbacks": [meet], "workers": len(workers)}
        running = in_background(dask_boost.train, client, {}, other, 1, **options)
        try:
            assert Event(meet.arrived, client).wait(60)
            yield
        finally:
            Event(meet.awaited, client).set()
            running.result()


def test_a_worker_with_outdated_shards_keeps_the_rows_that_it_takes_back(client, dtrain, reads):
    for max_bin, busy in [(256, 1), (128, 0), (128, 1), (128, 0), (256, 0)]:
        with occupied(client, [busy]):
            out = dask_boost.train(client, {"max_bin": max_bin}, dtrain, 5)
        assert names(out) == [str(1 - busy)]
        assert_same_model(out["booster"], oracle(X, Y), X)
    assert len(reads.items()) == PARTITIONS


@pytest.mark.faults
def test_raw_shards_that_were_sketched_in_different_fits_are_not_mixed(new_cluster):
    with new_cluster(4) as client, DaskDMatrix(client, chunked(X), chunked(Y)) as dtrain:
        for max_bin, busy in [(256, [2, 3]), (128, [0, 1]), (128, [1, 2])]:
            with occupied(client, busy):
                out = dask_boost.train(client, {"max_bin": max_bin}, dtrain, 5, workers=2)
            assert_same_model(out["booster"], oracle(X, Y), X)
            assert not out["report"].recoveries


def test_a_client_callback_scores_ahead_of_a_fit_that_waits_for_its_own(client, dtrain):
    class Scores(xgboost.callback.TrainingCallback):
        def after_iteration(self, model, epoch, evals_log):
            if epoch == 0:
                self.large = in_background(dask_boost.train, client, {}, dtrain, 1, workers=2)
                wait_until(lambda: list(on_scheduler(client)["leases"].values()) == [True, False])
                self.score = dask_boost.evaluate(client, oracle(X, Y), dtrain)["rmse"]
                Event("scored", client).set()

    class Waits(xgboost.callback.TrainingCallback):
        def after_training(self, model):
            assert Event("scored").wait(60)
            return model

    scores = Scores()
    dask_boost.train(client, {}, dtrain, 2, callbacks=[Waits()], client_callbacks=[scores])
    assert_close(scores.score, np.sqrt(np.mean((oracle(X, Y).inplace_predict(X) - Y) ** 2)))
    assert len(names(scores.large.result())) == 2


def test_estimators_with_their_own_data_train_at_once(client):
    def fit(labels):
        def run(callbacks):
            model = DaskXGBRegressor(n_estimators=5, callbacks=callbacks)
            model.client = client
            return model.fit(chunked(X), chunked(labels)).get_booster()

        return run

    for booster, labels in zip(at_once(client, fit(Y), fit(-Y)), (Y, -Y), strict=True):
        assert_same_model(booster, oracle(X, labels), X)


def test_a_fit_goes_on_while_another_frees_its_matrix(client):
    dtrain = DaskDMatrix(client, chunked(X), chunked(Y), storage="disk")
    held = in_background(dask_boost.train, client, {}, dtrain, 5, callbacks=[Meet("in", "closed")])
    assert Event("in", client).wait(60)
    dtrain.close()
    assert on_scheduler(client)["matrices"]
    Event("closed", client).set()
    assert_same_model(held.result()["booster"], oracle(X, Y), X)


def test_the_manuals_examples(client, dtrain):
    frame = coarse_frame().assign(segment=lambda rows: rows.index % 3)
    given = {"client": client, "dtrain": dtrain, "df": dd.from_pandas(frame, 2), "features": ["a"]}
    given |= {"dask_boost": dask_boost, "xgboost": xgboost}
    given["ThreadPoolExecutor"] = ThreadPoolExecutor
    exec(documented_code("sharing.md", "ThreadPoolExecutor"), given)
    assert_same_model(given["outs"][0]["booster"], oracle(X, Y, {"max_depth": 3}, 20), X)
    exec(documented_code("sharing.md", "groupby"), given)
    rows = frame[frame.segment == 2]
    model = xgboost.Booster(model_file=given["models"][2])
    assert_same_model(model, oracle(rows[["a"]], rows.y, rounds=10), rows[["a"]])


def test_the_page_says_who_waits_for_what_and_why_a_worker_is_idle(client, dtrain):
    def page_says(*texts):
        wait_until(lambda: all(text in fetch(client, "xgboost-fits") for text in texts))
        return fetch(client, "xgboost-fits")

    small = in_background(dask_boost.train, client, {}, dtrain, 5, callbacks=[Meet("on", "off")])
    try:
        page_says("Idle: 1 of 2 workers. No fit needs more", "The fit takes 1 of 2 workers")
        large = in_background(dask_boost.train, client, {"seed": 12345}, dtrain, 5, workers=2)
        page = page_says("waiting for 2 workers, behind #", "Workers are kept free for #", "=12345")
        assert "(process" not in page
        later = in_background(dask_boost.evaluate, client, oracle(X, Y), dtrain)
        wait_until(lambda: list(on_scheduler(client)["leases"].values()) == [True, False, False])
    finally:
        Event("off", client).set()
    assert (len(names(small.result())), len(names(large.result()))) == (1, 2)
    assert later.result()["rmse"] > 0
    wait_until(lambda: "waiting" not in fetch(client, "xgboost-fits").lower())


def test_optuna_with_threads_and_pruning(client, dtrain, reads):
    def objective(trial):
        params = {"max_depth": trial.suggest_int("depth", 1, 8)}
        pruning = XGBoostPruningCallback(trial, "all-rmse")
        options = {"evals": [(dtrain, "all")], "callbacks": [pruning], "verbose_eval": False}
        out = dask_boost.train(client, params, dtrain, 5, **options)
        assert_same_model(out["booster"], oracle(X, Y, params), X)
        return dask_boost.evaluate(client, out, dtrain)["rmse"]

    study = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=3, n_warmup_steps=3))
    for depth in range(1, 9):
        study.enqueue_trial({"depth": depth})
    study.optimize(objective, n_trials=8, n_jobs=8)
    assert {trial.state.name for trial in study.trials} == {"COMPLETE", "PRUNED"}
    assert len(reads.items()) == PARTITIONS


@pytest.fixture
def quicker_apart(monkeypatch):
    """Fits this small would not gain enough, or not on a machine with one core."""
    monkeypatch.setattr(cost, "_BIN_TO_SEARCH", 1)
    monkeypatch.setattr("dask_boost._planning.choice.crowding", lambda ranks: 1)


@pytest.mark.usefixtures("quicker_apart")
def test_folds_apart_give_what_folds_in_step_do(client, dtrain, reads, capsys):
    params, options = {"colsample_bynode": 0.7}, {"return_details": True, "verbose_eval": 2}
    apart = dask_boost.cv(client, params, dtrain, 5, **options)
    printed = capsys.readouterr().out
    in_step = dask_boost.cv(client, params, dtrain, 5, workers=1, **options)
    assert apart["report"].plan.reason == "The 3 folds ran apart, on 1 worker each."
    assert len(apart["report"].plan.workers) == 2
    pd.testing.assert_frame_equal(apart["table"], in_step["table"])
    assert apart["histories"] == in_step["histories"]
    assert_close(*client.gather(client.compute([apart["predictions"], in_step["predictions"]])))
    assert printed == capsys.readouterr().out != ""
    assert len(reads.items()) == PARTITIONS
    stopping = dask_boost.cv(client, {}, dtrain, 5, early_stopping_rounds=2, return_details=True)
    assert "apart" not in stopping["report"].plan.reason


@pytest.mark.usefixtures("quicker_apart")
def test_splitters_without_a_seed_test_each_row_once_even_at_once(client, dtrain):
    def predictions(_):
        folds = KFold(3, shuffle=True)
        found = dask_boost.cv(client, {}, dtrain, 2, folds=folds, return_details=True)
        return client.compute(found["predictions"]).result()

    with ThreadPoolExecutor(2) as pool:
        assert not np.isnan(list(pool.map(predictions, range(2)))).any()


@pytest.mark.usefixtures("quicker_apart")
def test_a_fold_that_fails_ends_the_others(client, dtrain, tmp_path):
    def objective(margins, matrix):
        try:
            (tmp_path / "first").touch(exist_ok=False)
        except FileExistsError:
            return margins - matrix.get_label(), np.ones_like(margins)
        raise KeyError("ours")

    with pytest.raises(KeyError, match="ours"):
        dask_boost.cv(client, {}, dtrain, 10**5, obj=objective)
    assert not on_scheduler(client)["leases"]
