"""What a failed or interrupted fit leaves: its data, its model so far, and no lease."""

import copy
import logging
import os
import random
import shutil
import sys
import threading
from pathlib import Path

import dask
import numpy as np
import pytest
from distributed import Event
from xgboost import collective
from xgboost.callback import TrainingCallback

import dask_boost
from dask_boost import BudgetError, DaskDMatrix, DaskQuantileDMatrix, TrainingError
from dask_boost._protocol import rpc
from dask_boost._session import session
from tests.recovery.faults import IMPATIENT, At, Paced, Trap, die, kill
from tests.support import (
    Tally,
    assert_same_model,
    chunked,
    coarse_data,
    counted,
    in_background,
    on_scheduler,
    on_workers,
    oracle,
    spill_files,
    wait_until,
)

X, Y = coarse_data()
PARTITIONS = 5


@pytest.fixture
def reads(tmp_path):
    return Tally(tmp_path / "reads")


def assert_trains(client, dtrain):
    out = dask_boost.train(client, {}, dtrain, 5)
    assert_same_model(out["booster"], oracle(X, Y), X)
    return out["report"]


class Raise(TrainingCallback):
    def __init__(self, error):
        self.error = error

    def after_iteration(self, model, epoch, evals_log):
        if epoch == 3 and collective.get_rank() == 1:
            raise self.error


@pytest.mark.parametrize("kind", [DaskQuantileDMatrix, DaskDMatrix])
def test_after_an_error_nothing_is_read_or_binned_again(client, reads, kind):
    dtrain = kind(client, counted(X, reads), chunked(Y), storage="disk")
    with pytest.raises(KeyError) as caught:
        dask_boost.train(
            client, {}, dtrain, 9, evals=[(dtrain, "t")], callbacks=[Raise(KeyError())]
        )
    rounds = caught.value.booster.num_boosted_rounds()
    assert 1 <= rounds == len(caught.value.history["t"]["rmse"]) <= 3
    assert_same_model(caught.value.booster, oracle(X, Y, rounds=rounds), X)
    assert list(assert_trains(client, dtrain).seconds) == ["boosting"]
    assert len(reads.items()) == PARTITIONS


def test_a_lack_of_memory_frees_the_shards_but_not_the_model(client, reads):
    dtrain = DaskQuantileDMatrix(client, counted(X, reads), chunked(Y))
    with pytest.raises(BudgetError) as caught:
        dask_boost.train(client, {}, dtrain, 9, callbacks=[Raise(BudgetError())])
    assert caught.value.booster.num_boosted_rounds() >= 1
    assert not any(held["shards"] for held in on_workers(client).values())
    assert_trains(client, dtrain)
    assert len(reads.items()) == PARTITIONS


def interrupted_at(line, function):
    """Call a function, and raise as Ctrl-C does when it has run so many of our lines.

    Returns the name of the function that each line was in.
    """
    package, lines = str(Path(dask_boost.__file__).parent), []

    def trace(frame, event, argument):
        if not frame.f_code.co_filename.startswith(package):
            return None
        if event == "line":
            lines.append(frame.f_code.co_qualname)
            if len(lines) == line:
                raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        function()
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(None)
    return lines


@pytest.mark.faults
def test_ctrl_c_at_any_line_blocks_no_later_fit_and_wastes_no_read(client, tmp_path):
    def run(line):
        reads = Tally(tmp_path / str(line))
        with DaskQuantileDMatrix(client, counted(X, reads), chunked(Y)) as dtrain:
            lines = interrupted_at(line, lambda: dask_boost.train(client, {}, dtrain, 2))
            wait_until(lambda: not on_scheduler(client).get("leases"))
            assert_trains(client, dtrain)
        if "find_cuts" in lines:
            assert len(reads.items()) == PARTITIONS, lines[-1]
        return lines

    lines, rng = run(0), random.Random(0)
    by_function = {}
    for number, function in enumerate(lines, 1):
        by_function.setdefault(function, []).append(number)
    critical = [name for name in by_function if name.startswith(("Runner.", "FitSession."))]
    for function in [*critical, *rng.sample(sorted(by_function), 5)]:
        run(rng.choice(by_function[function]))


def flaky(send, seed):
    """Two in five calls to the scheduler fail: on their way there, or on their way back."""
    rng = random.Random(seed)

    async def unreliable(caller, address, call):
        fate = rng.random() if address is None else 1
        if fate < 0.2:
            raise OSError("The call was lost.")
        reply = await send(caller, address, call)
        if fate < 0.4:
            raise OSError("The reply was lost.")
        return reply

    return unreliable


class Epochs(TrainingCallback):
    def __init__(self):
        self.seen = []

    def after_iteration(self, model, epoch, evals_log):
        self.seen.append(epoch)


@pytest.mark.faults
@pytest.mark.parametrize("seed", range(2))
def test_calls_that_fail_cost_no_event_and_no_restart(new_cluster, monkeypatch, tmp_path, seed):
    monkeypatch.setattr(rpc, "send", flaky(rpc.send, seed))
    epochs, options = Epochs(), {"callbacks": [Paced(0.05)], "checkpoint": tmp_path}
    # The workers are threads, so that their calls fail too.
    with new_cluster(n_workers=2, processes=False, protocol="tcp") as client:
        dtrain = DaskQuantileDMatrix(client, chunked(X), chunked(Y))
        out = dask_boost.train(client, {}, dtrain, 30, client_callbacks=[epochs], **options)
        assert not on_scheduler(client)["leases"]
        # The checkpoint is made of the snapshots, so it has no round after one that was lost.
        again = dask_boost.train(
            client, {}, dtrain, 30, callbacks=[At(tmp_path, range(30), 0, int)], checkpoint=tmp_path
        )
    assert epochs.seen == list(range(30))
    assert not out["report"].recoveries
    assert not list(tmp_path.glob("at-*"))
    for result in (out, again):
        assert_same_model(result["booster"], oracle(X, Y, rounds=30), X)


@pytest.mark.faults
def test_a_client_that_stays_cut_off_says_so_and_leaves_no_lease(client, monkeypatch):
    send, cut = rpc.send, threading.Event()

    async def cut_off(caller, address, call):
        if cut.is_set():
            raise OSError("The network is down.")
        return await send(caller, address, call)

    class Cut(TrainingCallback):
        def after_iteration(self, model, epoch, evals_log):
            cut.set()

    monkeypatch.setattr(rpc, "send", cut_off)
    dtrain = DaskQuantileDMatrix(client, chunked(X), chunked(Y))
    with dask.config.set(IMPATIENT), pytest.raises(TrainingError, match="lost its connection"):
        dask_boost.train(client, {}, dtrain, 99, callbacks=[Paced(0.1)], client_callbacks=[Cut()])
    cut.clear()
    assert_trains(client, dtrain)


def test_a_fit_that_waits_says_for_whom(client, monkeypatch, caplog):
    class Hold(TrainingCallback):
        def after_training(self, model):
            assert Event("said").wait(60)
            return model

    monkeypatch.setattr(session, "_FIRST_NOTICE_SECONDS", 0)
    dtrain = DaskQuantileDMatrix(client, chunked(X), chunked(Y))
    first = in_background(dask_boost.train, client, {}, dtrain, 1, callbacks=[Hold()])
    wait_until(lambda: on_scheduler(client).get("leases"))
    with caplog.at_level(logging.WARNING, "dask_boost"):
        second = in_background(assert_trains, client, dtrain)
        wait_until(lambda: "is waiting for all of its workers" in caplog.text)
    Event("said", client).set()
    assert "behind one that this process began" in caplog.text
    assert first.result()["booster"].num_boosted_rounds() == 1
    assert second.result().plan.fits


def test_a_copy_of_a_matrix_shares_its_bins_and_closes_apart(client, reads):
    dtrain = DaskQuantileDMatrix(client, counted(X, reads), chunked(Y))
    assert_trains(client, dtrain)
    with copy.copy(dtrain) as duplicate:
        assert_trains(client, duplicate)
    copy.copy(dtrain)
    assert_trains(client, dtrain)
    assert len(reads.items()) == PARTITIONS


def spill_paths(client):
    paths = [path for path in map(Path, spill_files(client)) if path.is_file()]
    assert paths
    return paths


def delete(client):
    for folders in client.run(lambda dask_worker: dask_worker.local_directory).values():
        for folder in Path(folders).glob("dask-boost-*"):
            shutil.rmtree(folder, ignore_errors=True)  # A worker may be writing to it.


def truncate(client):
    for path in spill_paths(client):
        os.truncate(path, 10)


def overwrite(client):
    for path in spill_paths(client):
        with path.open("r+b") as file:
            file.seek(path.stat().st_size // 2)
            file.write(b"\xff" * 16)


@pytest.mark.parametrize("damage", [delete, truncate, overwrite])
@pytest.mark.parametrize("first", [dask_boost.plan, dask_boost.train], ids=["blocks", "pages"])
@pytest.mark.faults
def test_files_that_are_damaged_between_fits_are_made_again(client, first, damage):
    dtrain = DaskQuantileDMatrix(client, chunked(X), chunked(Y), storage="disk")
    first(client, {}, dtrain)
    damage(client)
    assert not assert_trains(client, dtrain).recoveries


@pytest.mark.parametrize(
    ("point", "damage", "kind"),
    [
        ("loading", delete, DaskQuantileDMatrix),
        ("summarising", truncate, DaskQuantileDMatrix),
        ("binning", delete, DaskQuantileDMatrix),
        ("boosting", delete, DaskQuantileDMatrix),
        ("boosting", delete, DaskDMatrix),
    ],
)
@pytest.mark.faults
def test_files_that_are_damaged_during_a_fit_are_made_again(
    client, tmp_path, reads, point, damage, kind
):
    dtrain = kind(client, counted(X, reads), chunked(Y), storage="disk")
    out = Trap(client, tmp_path, point).train(lambda trap: damage(client), {}, dtrain, 9)
    assert_same_model(out["booster"], oracle(X, Y, rounds=9), X)
    causes = [recovery.cause for recovery in out["report"].recoveries]
    assert all("deleted or damaged" in cause for cause in causes)
    # Blocks that are lost between two steps are read again within the attempt.
    assert causes or point == "loading"
    assert len(reads.items()) > PARTITIONS


def test_a_folder_that_is_deleted_just_as_xgboost_opens_a_page(client):
    def delete_the_next_folder():
        from dask_boost._worker.binning import _PageDirectory

        def deleting(self, nbytes):
            _PageDirectory.prepare_for_page = prepare
            prepare(self, nbytes)
            shutil.rmtree(self.claim.path)

        prepare, _PageDirectory.prepare_for_page = _PageDirectory.prepare_for_page, deleting

    client.run(delete_the_next_folder)
    dtrain = DaskDMatrix(client, chunked(X), chunked(Y), storage="disk")
    out = dask_boost.train(client, {}, dtrain, 5)
    assert_same_model(out["booster"], oracle(X, Y), X)
    assert "deleted or damaged" in out["report"].recoveries[0].cause


def test_files_that_are_only_touched_are_kept(client):
    dtrain = DaskQuantileDMatrix(client, chunked(X), chunked(Y), storage="disk")
    assert_trains(client, dtrain)
    for path in spill_paths(client):
        os.utime(path, (1, 1))
    assert list(assert_trains(client, dtrain).seconds) == ["boosting"]


def test_restarts_that_make_progress_do_not_run_out(mortal, tmp_path):
    dtrain = DaskQuantileDMatrix(mortal, chunked(X), chunked(Y))
    deaths = [Paced(0.05), At(tmp_path, [2, 6, 10], 1, die)]
    out = dask_boost.train(mortal, {}, dtrain, 12, callbacks=deaths, max_restarts=1)
    assert len(out["report"].recoveries) == 3
    assert_same_model(out["booster"], oracle(X, Y, rounds=12), X)


def test_a_loss_during_a_read_that_ends_in_a_reload_is_a_restart(mortal, tmp_path):
    def shuffled(block):
        return np.random.default_rng().permutation(block)

    table = chunked(np.column_stack([X, Y])).map_blocks(shuffled, meta=X[:0])
    dtrain = DaskQuantileDMatrix(mortal, table[:, :-1], table[:, -1])
    with dask.config.set({"boost.disk.limit": 0}):  # So that no blocks are kept.
        dask_boost.train(mortal, {"max_bin": 100}, dtrain, 1)
    with dask.config.set({"boost.wait-for-replacement": "60s"}):
        out = Trap(mortal, tmp_path, "loading").train(kill, {}, dtrain, 5)
    assert (len(out["report"].recoveries), len(out["report"].plan.workers)) == (1, 2)
    assert_same_model(out["booster"], oracle(X, Y), X)
