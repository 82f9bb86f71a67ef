"""What a recovery keeps, and when there is none."""

import os
import signal
import time

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pytest
import xgboost
from xgboost.callback import EarlyStopping, LearningRateScheduler, TrainingCallback

import dask_boost
from dask_boost import BudgetError, DaskDMatrix, DaskQuantileDMatrix, TrainingError
from tests.recovery.faults import (
    IMPATIENT,
    NO_REPLACEMENT,
    At,
    Paced,
    Trap,
    die,
    in_rank_order,
    kill,
    kill_all,
    kill_for_good,
    refill,
    retire,
    set_paused,
)
from tests.support import (
    Tally,
    assert_close,
    assert_same_model,
    chunked,
    coarse_data,
    coarse_frame,
    counted,
    on_workers,
    oracle,
    wait_until,
)

X, Y = coarse_data()
X_VALID, Y_VALID = coarse_data(600, seed=1)


def matrix(client, **options):
    return DaskQuantileDMatrix(client, chunked(X), chunked(Y), **options)


class Jitter(TrainingCallback):
    """Has state that only a pickle can carry."""

    def __init__(self):
        self.rng = np.random.default_rng(0)

    def before_iteration(self, model, epoch, evals_log):
        model.set_param("lambda", self.rng.uniform(0, 50))
        return False


def test_the_result_is_that_of_an_undisturbed_fit(mortal, tmp_path, capsys):
    params = {"colsample_bytree": 0.9, "colsample_bynode": 0.7, "subsample": 0.8}
    dtrain, dvalid = matrix(mortal), DaskQuantileDMatrix(mortal, chunked(X_VALID), chunked(Y_VALID))

    def train(*more):
        schedule = LearningRateScheduler(lambda epoch: 0.9 - epoch / 200)
        callbacks = [*more, schedule, Jitter(), EarlyStopping(rounds=20, save_best=True)]
        out = dask_boost.train(
            mortal, params, dtrain, 100, evals=[(dvalid, "valid")], callbacks=callbacks
        )
        return out, capsys.readouterr().out

    expected, lines = train()
    best, rounds = expected["booster"].best_iteration, len(expected["history"]["valid"]["rmse"])
    assert rounds == best + 21 < 100
    # The second death comes while early stopping is counting down.
    deaths = At(tmp_path, [best // 2], 1, die), At(tmp_path, [rounds - 2], 0, die)
    out, printed = train(Paced(0.06), *deaths)

    first, second = out["report"].recoveries
    assert 0 < first.round <= best // 2
    assert best < second.round < rounds
    assert out["booster"].best_iteration == best
    assert_same_model(out["booster"], expected["booster"], X)
    assert_close(out["history"]["valid"]["rmse"], expected["history"]["valid"]["rmse"])
    numbers = [[line.split()[0] for line in text.splitlines()] for text in (printed, lines)]
    assert numbers[0] == numbers[1]


@pytest.mark.cluster
def test_survivors_keep_their_shards_when_a_stranger_replaces_rank_zero(mortal, tmp_path):
    def replace(trap):
        before.update(on_workers(mortal))
        kill_for_good(trap)
        refill(mortal, 2)

    before, tally = {}, Tally(tmp_path / "reads")

    def counted(block, block_id):
        tally.add(block_id[0])
        return block

    features = chunked(X, 750).map_blocks(counted, meta=X[:0])
    dtrain = DaskQuantileDMatrix(mortal, features, chunked(Y, 750))
    survivor = in_rank_order(mortal)[1]
    out = Trap(mortal, tmp_path, "boosting").train(replace, {}, dtrain, 9)
    assert_same_model(out["booster"], oracle(X, Y, rounds=9), X)
    assert out["report"].plan.workers[1].address == survivor
    assert on_workers(mortal)[survivor]["shards"] == before[survivor]["shards"] != []
    assert tally.items() == ["0", "0", "1", "1", "2", "3"]


def test_max_restarts_ends_it_with_the_model_so_far(mortal):
    class AlwaysDies(TrainingCallback):
        def before_iteration(self, model, epoch, evals_log):
            return epoch == 2 and xgboost.collective.get_rank() == 1 and die()

    dtrain = matrix(mortal)
    callbacks = [Paced(0.6), AlwaysDies()]
    with pytest.raises(TrainingError, match=r"left the cluster.*max_restarts=1") as caught:
        dask_boost.train(
            mortal, {}, dtrain, 20, evals=[(dtrain, "t")], callbacks=callbacks, max_restarts=1
        )
    rounds = caught.value.booster.num_boosted_rounds()
    assert rounds == 2
    assert len(caught.value.history["t"]["rmse"]) == rounds
    assert_same_model(caught.value.booster, oracle(X, Y, rounds=rounds), X)


def test_a_worker_that_restarted_between_fits(mortal):
    dtrain = matrix(mortal)
    dask_boost.plan(mortal, {}, dtrain)
    mortal.restart_workers([in_rank_order(mortal)[0]])
    out = dask_boost.train(mortal, {}, dtrain, 5, max_restarts=0)
    assert_same_model(out["booster"], oracle(X, Y), X)


def test_raw_shards_and_persisted_input(mortal, tmp_path):
    features, labels = dask.persist(chunked(X) + 0, chunked(Y) + 0)
    dtrain = DaskDMatrix(mortal, features, labels)
    out = dask_boost.train(mortal, {}, dtrain, 9, callbacks=[At(tmp_path, [3], 0, die)])
    assert len(out["report"].recoveries) == 1
    assert_same_model(out["booster"], oracle(X, Y, rounds=9), X)


def test_scattered_data_that_is_lost(mortal, tmp_path):
    features = da.from_delayed(mortal.scatter(X), X.shape, X.dtype)
    dtrain = DaskQuantileDMatrix(mortal, features, chunked(Y))
    with pytest.raises(TrainingError, match=r"cannot be computed again.*scattered") as caught:
        Trap(mortal, tmp_path, "boosting").train(kill_all, {}, dtrain, 9)
    assert caught.value.booster.num_boosted_rounds() >= 1


def test_a_source_that_comes_out_in_another_order(mortal, tmp_path):
    """As the partitions of a merge do."""
    frame = dd.from_pandas(coarse_frame(), 3).map_partitions(
        lambda part: part.sample(frac=1, random_state=np.random.default_rng())
    )
    dtrain = DaskQuantileDMatrix(mortal, frame.drop(columns="y"), frame["y"])
    out = dask_boost.train(mortal, {}, dtrain, 9, callbacks=[At(tmp_path, [3], 1, die)])
    assert len(out["report"].recoveries) == 1
    assert_same_model(out["booster"], oracle(X, Y, rounds=9), X)


def test_a_source_that_comes_out_with_other_rows(mortal, tmp_path):
    def spoil_one(block):
        return np.append(block[:-1], np.random.default_rng().random()).astype(block.dtype)

    dtrain = DaskQuantileDMatrix(mortal, chunked(X), chunked(Y).map_blocks(spoil_one, meta=Y[:0]))
    with pytest.raises(TrainingError, match=r"label had to be computed again.*differently"):
        dask_boost.train(mortal, {}, dtrain, 9, callbacks=[At(tmp_path, [3], 1, die)])


def test_labels_that_come_out_in_another_order_than_their_rows(mortal, tmp_path):
    labels = chunked(Y).map_blocks(
        lambda part: np.random.default_rng().permutation(part), meta=Y[:0]
    )
    dtrain = DaskQuantileDMatrix(mortal, chunked(X), labels)
    with pytest.raises(TrainingError, match="label had to be computed again"):
        dask_boost.train(mortal, {}, dtrain, 9, callbacks=[At(tmp_path, [3], 1, die)])


def test_survivors_that_cannot_hold_the_job(mortal, tmp_path):
    features, labels = (chunked(array, 10**4) for array in coarse_data(200_000))
    dtrain = DaskQuantileDMatrix(mortal, features, labels, storage="disk")
    half = max(worker.disk for worker in dask_boost.plan(mortal, {}, dtrain).workers)
    with (
        dask.config.set(NO_REPLACEMENT | {"boost.disk.limit": 1.1 * half}),
        pytest.raises(TrainingError, match=r"left.*cannot go on.*disk") as caught,
    ):
        Trap(mortal, tmp_path, "boosting", 1).train(retire, {}, dtrain, 9)
    assert isinstance(caught.value.__cause__, BudgetError)
    assert caught.value.booster.num_boosted_rounds() >= 1


def exceed_the_limit():
    hoard = np.ones(2**27)
    time.sleep(30)
    return hoard


def test_a_kill_for_memory_is_named_and_not_retried(mortal, tmp_path):
    with pytest.raises(TrainingError, match=r"Worker .* exceeding its memory limit") as caught:
        dask_boost.train(
            mortal, {}, matrix(mortal), 9, callbacks=[At(tmp_path, [3], 1, exceed_the_limit)]
        )
    assert caught.value.booster.num_boosted_rounds() >= 1


def test_a_kill_for_memory_is_retried_on_disk_if_that_frees_much(mortal, tmp_path):
    features = da.random.default_rng(0).integers(
        0, 4, (2_000_000, 50), chunks=(10**5, 50), dtype="u1"
    )
    dtrain = DaskQuantileDMatrix(mortal, features, features[:, 0])
    assert {worker.storage for worker in dask_boost.plan(mortal, {}, dtrain, 4).workers} == {
        "memory"
    }
    out = dask_boost.train(
        mortal, {}, dtrain, 4, callbacks=[At(tmp_path, [1], 1, exceed_the_limit)]
    )
    assert "memory limit" in out["report"].recoveries[0].cause
    assert out["report"].plan.workers[1].storage == "disk"
    assert out["booster"].num_boosted_rounds() == 4


def test_a_paused_worker_is_left_out(mortal, tmp_path):
    dtrain = matrix(mortal)
    trap = Trap(mortal, tmp_path, "binning", 1)
    try:
        with dask.config.set(IMPATIENT | NO_REPLACEMENT):
            out = trap.train(lambda trap: trap.run(set_paused, True), {}, dtrain, 5)
    finally:
        trap.run(set_paused, False)
    assert "paused" in out["report"].recoveries[0].cause
    assert len(out["report"].plan.workers) == 1
    assert_same_model(out["booster"], oracle(X, Y), X)
    assert len(dask_boost.train(mortal, {}, dtrain, 1)["report"].plan.workers) == 2


def test_a_pause_does_not_stop_a_rank_that_has_started(mortal, tmp_path):
    def pause(trap):
        trap.run(set_paused, True)
        time.sleep(3)

    trap = Trap(mortal, tmp_path, "boosting", 1)
    try:
        with dask.config.set(IMPATIENT):
            out = trap.train(pause, {}, matrix(mortal), 9, max_restarts=0)
    finally:
        trap.run(set_paused, False)
    assert_same_model(out["booster"], oracle(X, Y, rounds=9), X)


def test_every_worker_paused_is_an_error(mortal):
    mortal.run(set_paused, True)
    try:
        with (
            dask.config.set(IMPATIENT | NO_REPLACEMENT),
            pytest.raises(TrainingError, match="Every worker is paused"),
        ):
            dask_boost.train(mortal, {}, matrix(mortal))
    finally:
        mortal.run(set_paused, False)


def test_a_worker_that_froze_before_the_fit_is_left_out_but_not_killed(mortal):
    worker, pids = in_rank_order(mortal)[0], mortal.run(os.getpid)
    os.kill(pids[worker], signal.SIGSTOP)
    try:
        with dask.config.set(IMPATIENT):
            out = dask_boost.train(mortal, {}, matrix(mortal), 5)
    finally:
        os.kill(pids[worker], signal.SIGCONT)
    assert_same_model(out["booster"], oracle(X, Y), X)
    assert mortal.run(os.getpid) == pids


@pytest.mark.parametrize("is_in_xgboost", [True, False], ids=["in xgboost", "in the objective"])
def test_a_survivor_is_replaced_only_if_it_is_stuck_inside_xgboost(mortal, tmp_path, is_in_xgboost):
    """XGBoost's own deadlock is a race. Saving to a pipe that nobody reads sleeps in it too."""
    survivor = in_rank_order(mortal)[0]
    os.mkfifo(pipe := tmp_path / "model.json")
    model = oracle(X, Y)

    def objective(predicted, dtrain):
        rank = xgboost.collective.get_rank()
        if not (mark := tmp_path / f"rank {rank}").exists():
            mark.touch()
            if rank == 1:
                wait_until((tmp_path / "rank 0").exists)
                die()
            model.save_model(pipe) if is_in_xgboost else time.sleep(3)
        return predicted - dtrain.get_label(), np.ones_like(predicted)

    with dask.config.set({"boost.worker-timeout": "3s"}):
        out = dask_boost.train(mortal, {"base_score": 0}, matrix(mortal), 5, obj=objective)
    assert (survivor in mortal.nthreads()) != is_in_xgboost
    assert len(out["report"].plan.workers) == 2
    assert_same_model(out["booster"], oracle(X, Y, {"base_score": 0}), X)


def test_all_workers_die_and_their_files_are_removed(mortal, tmp_path):
    def kill_spillers(trap):
        assert len(list(spill.iterdir())) == 2
        kill_all(trap)

    spill = tmp_path / "spill"
    with dask.config.set({"boost.disk.directory": spill}), matrix(mortal, storage="disk") as dtrain:
        out = Trap(mortal, tmp_path, "boosting").train(kill_spillers, {}, dtrain, 9)
    assert_same_model(out["booster"], oracle(X, Y, rounds=9), X)
    assert not list(spill.iterdir())


def test_adapt_spares_the_workers_of_a_fit_and_of_its_shards(mortal, tmp_path):
    def target():
        return mortal.sync(mortal.scheduler.adaptive_target)

    def check(trap):
        assert target() == 2

    dtrain = matrix(mortal)
    Trap(mortal, tmp_path, "boosting").train(check, {}, dtrain, 9)
    assert target() == 2
    dtrain.close()
    wait_until(lambda: target() == 0)


def test_scaling_down_by_number_retires_a_worker_that_holds_a_matrix(mortal, tmp_path):
    """That is how dask-kubernetes and dask-gateway scale down."""
    reads = Tally(tmp_path)
    dtrain = DaskQuantileDMatrix(mortal, counted(X, reads), chunked(Y))
    dask_boost.train(mortal, {}, dtrain, 1)
    before = reads.items()
    assert len(mortal.sync(mortal.scheduler.workers_to_close, target=1, attribute="name")) == 1
    assert len(mortal.retire_workers(n=1)) == 1
    out = dask_boost.train(mortal, {}, dtrain, 9)
    assert (len(out["report"].plan.workers), reads.items()) == (1, before)
    assert_same_model(out["booster"], oracle(X, Y, rounds=9), X)


def test_cross_validation_after_a_death(mortal, tmp_path):
    dtrain = matrix(mortal)
    expected = dask_boost.cv(mortal, {}, dtrain, 4)
    table = dask_boost.cv(mortal, {}, dtrain, 4, callbacks=[At(tmp_path, [2], 1, die)])
    assert (tmp_path / "at-2").exists()
    assert_close(table, expected)


def test_folds_resume_from_their_snapshots(mortal, tmp_path):
    dtrain, options = matrix(mortal), {"groups": np.arange(len(Y)) % 50, "return_details": True}
    expected = dask_boost.cv(mortal, {}, dtrain, 8, **options)
    deaths = [Paced(0.15), At(tmp_path, [6], 1, die)]
    found = dask_boost.cv(mortal, {}, dtrain, 8, callbacks=deaths, **options)
    assert found["report"].recoveries[0].round > 0
    assert_close(found["table"], expected["table"])
    # The blocks that the first predictions were to come from have gone with the worker.
    assert_close(*dask.compute(found["predictions"], expected["predictions"]))


def test_scores_are_true_after_a_death_while_continuing_on_a_subset(mortal, tmp_path):
    old, offsets, mask = oracle(X + 0.1, Y), X[:, 2] / 9, X[:, 0] > 0
    data = matrix(mortal, base_margin=chunked(offsets))
    options = {"xgb_model": old, "evals": [(data, "all")], "verbose_eval": False}
    out = Trap(mortal, tmp_path, "boosting", 1).train(kill, {}, data.subset(mask), 9, **options)
    assert out["report"].recoveries[0].round > 0
    local = xgboost.DMatrix(X[mask], Y[mask], base_margin=offsets[mask])
    assert_same_model(out["booster"], xgboost.train({}, local, 9, xgb_model=old), X[mask])
    real = np.sqrt(np.mean((dask_boost.predict(mortal, out, data).compute() - Y) ** 2))
    assert_close(out["history"]["all"]["rmse"][-1], real)


def test_evaluate_goes_on_after_a_death(mortal, tmp_path):
    def dies_once(predicted, shard):
        if xgboost.collective.get_rank() == 1 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            die()
        return "rows", len(predicted)

    model = oracle(X, Y)
    scores = dask_boost.evaluate(mortal, model, matrix(mortal), custom_metric=dies_once)
    real = np.sqrt(np.mean((model.inplace_predict(X) - Y) ** 2))
    assert scores == pytest.approx({"rmse": real, "rows": len(Y)})
    assert (tmp_path / "died").exists()


@pytest.mark.parametrize("function", ["evaluate", "permutation_importance"])
def test_groups_and_permutations_are_the_same_after_a_death(mortal, tmp_path, function):
    def dies_once(predicted, shard):
        if not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            die()
        return "error", abs(predicted - shard.get_label()).mean()

    options = {"by": chunked(X[:, 2].round())} if function == "evaluate" else {"maximize": False}
    call, model, data = getattr(dask_boost, function), oracle(X, Y), matrix(mortal)
    first, second = (call(mortal, model, data, custom_metric=dies_once, **options) for _ in "12")
    assert_close(first, second)
    assert (tmp_path / "died").exists()


def test_a_worker_that_joins_gets_its_rows_from_the_others(mortal, tmp_path):
    dtrain = DaskQuantileDMatrix(mortal, counted(X, reads := Tally(tmp_path)), chunked(Y))
    dask_boost.train(mortal, {}, dtrain, 1)
    refill(mortal, 3)
    out = dask_boost.train(mortal, {}, dtrain, 5)
    assert (len(out["report"].plan.workers), len(reads.items())) == (3, 5)
    assert_same_model(out["booster"], oracle(X, Y), X)
    dtrain.close()


@pytest.mark.parametrize(("point", "number"), [("drawing", 1), ("boosting", 0)])
def test_a_working_set_gives_the_same_model_on_the_worker_that_is_left(
    mortal, tmp_path, point, number
):
    dtrain, params = matrix(mortal), {"eta": 0.75, "max_depth": 3}
    options = {"working_set": 300, "evals": [(dtrain, "x")], "verbose_eval": False}
    expected = dask_boost.train(mortal, params, dtrain, 10, **options)
    with dask.config.set(NO_REPLACEMENT):
        trap = Trap(mortal, tmp_path, point, number)
        out = trap.train(kill, params, dtrain, 10, callbacks=[Paced(0.1)], **options)
    assert len(out["report"].recoveries) == 1
    assert [draw.round for draw in out["report"].draws] == [0, 4, 8]
    assert_same_model(out["booster"], expected["booster"], X)
    assert_close(out["history"]["x"]["rmse"], expected["history"]["x"]["rmse"])


@pytest.mark.parametrize("in_turn", [False, True])
@pytest.mark.parametrize("rounds", [12, 10**4], ids=["finished", "boosting"])
def test_a_worker_dies_as_a_client_callback_stops_cv(mortal, monkeypatch, in_turn, rounds):
    address, pid = min(mortal.run(os.getpid).items())

    class KillsAndStops(TrainingCallback):
        def after_iteration(self, model, epoch, evals_log):
            if epoch == 7:
                time.sleep(0.5)  # For the ranks to get ahead.
                os.kill(pid, signal.SIGKILL)
                wait_until(lambda: address not in mortal.nthreads())
            return epoch == 7

    monkeypatch.setattr("dask_boost._client.turns.may_fit", lambda context: not in_turn)
    dtrain = DaskQuantileDMatrix(mortal, chunked(X), chunked(Y))
    expected = dask_boost.cv(mortal, {}, dtrain, 8, nfold=2)
    options = {"nfold": 2, "client_callbacks": [KillsAndStops()], "return_details": True}
    with dask.config.set({"boost.wait-for-replacement": "60s"}):
        found = dask_boost.cv(mortal, {}, dtrain, rounds, **options)
    assert_close(found["table"], expected)
    assert (len(found["report"].recoveries), len(found["report"].plan.workers)) == (1, 2)
