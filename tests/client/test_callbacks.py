"""``client_callbacks``, and the state of ``callbacks``, against XGBoost in one process."""

import os
import pickle
import threading
import time

import numpy as np
import pytest
import xgboost
from sklearn.base import clone
from xgboost.callback import EarlyStopping, LearningRateScheduler, TrainingCallback

import dask_boost
from dask_boost import DaskDMatrix, DaskQuantileDMatrix, DaskXGBRegressor
from dask_boost._client import turns
from dask_boost._session import session
from tests.recovery.faults import At, Paced, die
from tests.support import (
    Tally,
    assert_close,
    assert_same_model,
    chunked,
    coarse_data,
    oracle,
    wait_until,
)

X, Y = coarse_data()
NOISE = np.random.default_rng(0).normal(size=len(Y)).astype(np.float32) * 9 + Y / 2


class Log(TrainingCallback):
    """Records every call, and stops or raises after some round."""

    def __init__(self, stop_after=None, error=None):
        self.calls, self.stop_after, self.error = [], stop_after, error

    def before_training(self, model):
        self.first = model.num_boosted_rounds()
        return model

    def before_iteration(self, model, epoch, evals_log):
        self.calls.append(("before", epoch, model.num_boosted_rounds()))

    def after_iteration(self, model, epoch, evals_log):
        lengths = [len(scores) for own in evals_log.values() for scores in own.values()]
        self.calls.append(("after", epoch, model.num_boosted_rounds(), *lengths))
        if epoch == self.stop_after and self.error:
            raise self.error
        return epoch == self.stop_after

    def after_training(self, model):
        self.calls.append(("end", model.num_boosted_rounds()))
        return model

    @property
    def epochs(self):
        return [call[1] for call in self.calls if call[0] == "after"]


@pytest.fixture
def dtrain(client):
    with DaskQuantileDMatrix(client, chunked(X), chunked(Y)) as matrix:
        yield matrix


def alone(params, rounds, labels=Y, **options):
    dtrain, history = xgboost.DMatrix(X, Y), {}
    options |= {"evals": [(xgboost.DMatrix(X, labels), "v")], "evals_result": history}
    return xgboost.train(params, dtrain, rounds, verbose_eval=False, **options), history


@pytest.mark.parametrize("argument", ["callbacks", "client_callbacks"])
@pytest.mark.parametrize("stop_after", [None, 3, 7])
def test_a_callback_ends_with_the_calls_of_one_process(
    client, dtrain, argument, stop_after, capsys
):
    ours, theirs, first = Log(stop_after), Log(stop_after), oracle(X, Y, rounds=2)
    options = {argument: [ours], "evals": [(dtrain, "v")], "xgb_model": first}
    out = dask_boost.train(client, {}, dtrain, 8, **options)
    expected, history = alone({}, 8, callbacks=[theirs], xgb_model=first)
    assert (ours.first, ours.calls) == (theirs.first, theirs.calls)
    assert_same_model(out["booster"], expected, X)
    assert_close(out["history"]["v"]["rmse"], history["v"]["rmse"])
    assert capsys.readouterr().out.count("v-rmse") == out["report"].rounds_done == len(ours.epochs)


@pytest.mark.faults
@pytest.mark.parametrize(
    "params", [{}, {"booster": "dart", "rate_drop": 0.5}, {"colsample_bytree": 0.5}], ids=str
)
@pytest.mark.filterwarnings("ignore:.*dart")
def test_a_stop_ends_the_fit_at_its_round_however_far_ahead_the_ranks_are(client, dtrain, params):
    def train(rounds, **options):
        options |= {"callbacks": [Paced(0.02), gathered := Log()], "early_stopping_rounds": 999}
        out = dask_boost.train(client, params, dtrain, rounds, evals=[(dtrain, "v")], **options)
        return out, gathered.calls

    (out, calls), (expected, expected_calls) = train(10**4, client_callbacks=[Log(34)]), train(35)
    assert_same_model(out["booster"], expected["booster"], X)
    assert (calls, out["booster"].best_iteration) == (
        expected_calls,
        expected["booster"].best_iteration,
    )
    report = out["report"]
    assert (report.rounds_asked, report.rounds_done, report.stopped_early) == (10**4, 35, True)
    assert report.recoveries == report.resizes == ()


def test_a_stop_before_a_round(client, dtrain):
    class Before(TrainingCallback):
        def before_iteration(self, model, epoch, evals_log):
            return epoch == self.epoch

    for Before.epoch in (0, 4):
        out = dask_boost.train(client, {}, dtrain, 5, client_callbacks=[Before()])
        assert out["booster"].num_boosted_rounds() == Before.epoch


def test_it_runs_in_the_callers_thread_and_sees_each_rounds_model(client, dtrain):
    class Predicts(TrainingCallback):
        lock = threading.Lock()  # It cannot be pickled.

        def after_iteration(self, model, epoch, evals_log):
            seen.append((os.getpid(), threading.get_ident()))
            assert_same_model(pickle.loads(pickle.dumps(model)), oracle(X, Y, rounds=epoch + 1), X)

    seen = []
    dask_boost.train(client, {}, dtrain, 4, client_callbacks=[Predicts()])
    assert seen == [(os.getpid(), threading.get_ident())] * 4
    with pytest.raises(NotImplementedError, match=r"set_param.*Give this callback in callbacks"):
        dask_boost.train(client, {}, dtrain, 4, client_callbacks=[LearningRateScheduler([1] * 4)])


@pytest.mark.parametrize("kind", [KeyError, dask_boost.DeviceError, KeyboardInterrupt])
def test_an_error_reaches_the_caller_as_itself(client, dtrain, kind):
    log = Log(3, kind("mine"))
    with pytest.raises(kind) as caught:
        dask_boost.train(client, {}, dtrain, 10**5, client_callbacks=[log], callbacks=[Paced(0.01)])
    assert (caught.value, log.epochs) == (log.error, [0, 1, 2, 3])
    assert caught.value.booster.num_boosted_rounds()
    assert "binning" not in dask_boost.train(client, {}, dtrain, 1)["report"].seconds


class OwnStopping(EarlyStopping):
    """Unlike XGBoost's own, it stays on the client."""


@pytest.mark.parametrize("kind", [EarlyStopping, OwnStopping])
def test_early_stopping_among_the_client_callbacks(client, dtrain, kind):
    dvalid = DaskQuantileDMatrix(client, chunked(X), chunked(NOISE))
    ours, theirs = (kind(rounds=3, save_best=True) for _ in range(2))
    out = dask_boost.train(client, {}, dtrain, 99, evals=[(dvalid, "v")], client_callbacks=[ours])
    expected, history = alone({}, 99, NOISE, callbacks=[theirs])
    assert_same_model(out["booster"], expected, X)
    assert out["report"].best_iteration == out["booster"].best_iteration == expected.best_iteration
    assert out["report"].rounds_done == len(history["v"]["rmse"]) < 99


class Patient(TrainingCallback):
    def __init__(self):
        self.left = 3

    def after_iteration(self, model, epoch, evals_log):
        self.left -= 1
        return self.left <= 0


@pytest.mark.parametrize("make", [lambda: EarlyStopping(rounds=3), Patient])
def test_a_callback_that_stops_fits_can_be_used_again(client, make):
    model = DaskXGBRegressor(callbacks=[stopper := make()])
    options = {"eval_set": [(X, NOISE)], "verbose": False}
    rounds = model.fit(X, Y, **options).report_.rounds_done
    assert vars(stopper) != vars(make())
    model.set_params(n_estimators=2).fit(X, Y, **options).set_params(n_estimators=100)
    for other in (clone(model), pickle.loads(pickle.dumps(model)), model):
        assert other.fit(X, Y, **options).report_.rounds_done == rounds


def test_a_callback_gathers_over_all_its_fits_and_keeps_the_users_changes(client, dtrain):
    log, patient = Log(), Patient()
    dask_boost.train(client, {}, dtrain, 9, callbacks=[log, patient])
    patient.left = 5
    dask_boost.train(client, {}, dtrain, 9, callbacks=[log, patient])
    assert log.epochs == [0, 1, 2, 0, 1, 2, 3, 4]


def test_early_stopping_on_the_client_ends_a_resumed_fit_at_the_same_round(
    client, dtrain, tmp_path
):
    dvalid = DaskQuantileDMatrix(client, chunked(X), chunked(NOISE))
    options = {"evals": [(dvalid, "v")], "checkpoint": tmp_path}
    options["client_callbacks"] = [EarlyStopping(rounds=3)]
    one, other = (dask_boost.train(client, {}, dtrain, 99, **options)["report"] for _ in range(2))
    assert (one.rounds_done, one.best_iteration) == (other.rounds_done, other.best_iteration)


def test_a_client_callback_that_needs_its_fits_workers_is_refused(client, dtrain, monkeypatch):
    class Evaluates(TrainingCallback):
        def after_iteration(self, model, epoch, evals_log):
            dask_boost.evaluate(client, model, dtrain)

    dask_boost.train(client, {}, dtrain, 2, client_callbacks=[Evaluates()])  # Its ranks are done.
    monkeypatch.setattr(session, "_FIRST_NOTICE_SECONDS", 0)
    with pytest.raises(dask_boost.TrainingError, match=r"its own fit holds\. Add the matrix"):
        dask_boost.train(client, {}, dtrain, 10**6, client_callbacks=[Evaluates()])


@pytest.mark.parametrize("in_turn", [False, True])
def test_cross_validation(client, dtrain, monkeypatch, in_turn):
    monkeypatch.setattr(turns, "may_fit", lambda context: not in_turn)
    log, stopper = Log(4), EarlyStopping(rounds=50)
    options = {"client_callbacks": [log], "callbacks": [stopper], "return_details": True}
    found = dask_boost.cv(client, {}, dtrain, 200, nfold=2, **options)
    assert log.calls[-3:] == [("before", 4, 4), ("after", 4, 5, 5, 5), ("end", 5)]
    assert_close(found["table"], dask_boost.cv(client, {}, dtrain, 5, nfold=2))
    assert [booster.num_boosted_rounds() for booster in found["boosters"]] == [5, 5]
    assert (found["report"].rounds_done, len(stopper.stopping_history["test"]["rmse"])) == (5, 5)


def test_a_checkpoint_has_no_round_after_a_stop_and_resumes_with_the_history(client, tmp_path):
    with DaskDMatrix(client, chunked(X), chunked(Y)) as dtrain:
        options = {"checkpoint": tmp_path, "evals": [(dtrain, "v")]}
        dask_boost.train(client, {}, dtrain, 50, client_callbacks=[Log(2)], **options)
        dask_boost.train(client, {}, dtrain, 5, client_callbacks=[log := Log()], **options)
    assert log.calls[:2] == [("before", 3, 3), ("after", 3, 4, 4)]


def test_an_estimator_shares_them_with_clones_and_leaves_them_out_of_pickles(client):
    model = DaskXGBRegressor(n_estimators=9, client_callbacks=[log := Log(1)])
    fitted = clone(model).fit(X, Y)
    assert (log.epochs, fitted.get_booster().num_boosted_rounds()) == ([0, 1], 2)
    loaded = pickle.loads(pickle.dumps(fitted))
    assert (loaded.client_callbacks, loaded.report_.rounds_done) == (None, 2)
    with pytest.warns(UserWarning, match="without its client_callbacks"):
        clone(loaded).fit(X, Y)


@pytest.mark.cluster
def test_a_slow_one_delays_no_recovery_and_has_each_round_once(mortal, tmp_path):
    class Tallies(Paced):
        def after_iteration(self, model, epoch, evals_log):
            rounds.add(epoch)

    class Slow(Log):
        def after_iteration(self, model, epoch, evals_log):
            wait_until(lambda: "11" in rounds.items(), seconds=60)
            time.sleep(0.01)
            return super().after_iteration(model, epoch, evals_log)

    rounds, log = Tally(tmp_path / "rounds"), Slow()
    dtrain = DaskQuantileDMatrix(mortal, chunked(X), chunked(Y))
    callbacks = [Tallies(0.1), At(tmp_path, [8], 0, die)]
    out = dask_boost.train(mortal, {}, dtrain, 12, callbacks=callbacks, client_callbacks=[log])
    assert (log.epochs, len(out["report"].recoveries)) == (list(range(12)), 1)
    assert_same_model(out["booster"], oracle(X, Y, rounds=12), X)


def test_a_stop_before_the_first_round_keeps_the_best_iteration(client, dtrain):
    class AtOnce(TrainingCallback):
        def before_iteration(self, model, epoch, evals_log):
            return True

    model = oracle(X, Y)
    model.set_attr(best_iteration="3")
    out = dask_boost.train(client, {}, dtrain, 5, xgb_model=model, client_callbacks=[AtOnce()])
    assert (out["booster"].num_boosted_rounds(), out["booster"].best_iteration) == (5, 3)


def test_the_folds_cannot_be_saved_as_if_they_were_one_model(client, dtrain):
    class Saves(TrainingCallback):
        def after_iteration(self, model, epoch, evals_log):
            pickle.dumps(model)

    with pytest.raises(NotImplementedError, match="in cv"):
        dask_boost.cv(client, {}, dtrain, 2, client_callbacks=[Saves()])
