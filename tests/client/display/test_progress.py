import io
import re
import sys
import time
import warnings
from types import SimpleNamespace

import dask
import pytest
import xgboost

import dask_boost
from dask_boost import DaskQuantileDMatrix
from dask_boost._client.display import bars, notebook
from dask_boost._client.display.listeners import Listeners
from dask_boost._client.display.status import Status
from dask_boost._protocol import events
from tests.support import chunked, coarse_data, wait_until

X, Y = coarse_data()


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Slowly(xgboost.callback.TrainingCallback):
    def after_iteration(self, model, epoch, evals_log):
        time.sleep(0.2)


@pytest.fixture(autouse=True)
def every_phase_is_shown(monkeypatch):
    monkeypatch.setattr(bars, "QUICK_SECONDS", 0)


def train(client, params=None, rounds=5, features=None, storage="auto", **options):
    features = chunked(X) if features is None else features
    with DaskQuantileDMatrix(client, features, chunked(Y), storage=storage) as dtrain:
        return dask_boost.train(
            client, params or {}, dtrain, rounds, evals=[(dtrain, "a")], **options
        )


def test_a_terminal_gets_a_bar_for_each_phase(client, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    out = train(client, callbacks=[Slowly()])
    frames = re.split("[\r\n]", terminal.getvalue())
    for phase, count in [("loading", "5/5 .* partitions/s"), ("binning", "3000/3000 .* rows/s")]:
        assert any(re.match(rf"{phase} \|.*{count}", frame) for frame in frames)
    boosting = [frame for frame in frames if frame.startswith("boosting")]
    assert any(re.search(r"[1-4]/5 \[00:0\d<00:0\d, .*it/s, a-rmse", f) for f in boosting)
    assert f"a-rmse {out['history']['a']['rmse'][-1]:.5g}" in boosting[-1]
    assert re.findall(r"^\[(\d)\]\ta-rmse", capsys.readouterr().out, re.MULTILINE) == list("01234")


def test_a_log_gets_plain_lines_while_the_work_goes_on(client, monkeypatch, capsys):
    def slowly(block):
        time.sleep(0.4)
        return block

    monkeypatch.setattr(bars, "_LINE_SECONDS", 0)
    train(client, features=chunked(X).map_blocks(slowly, meta=X[:0]), storage="disk")
    log = capsys.readouterr().err
    assert "\r" not in log
    assert re.search(r"^loading: \d\d% [1-4]/5 .* partitions/s", log, re.MULTILINE)
    assert "boosting: 100% 5/5 [" in log
    assert log.count("is spilling the rows it reads") == 1
    assert log.count("Spilling: 2 of 2 workers keep bins on disk") == 1


def test_it_can_be_turned_off(client, capsys):
    with dask.config.set({"boost.progress": False}):
        train(client, storage="disk", verbose_eval=False)
    assert capsys.readouterr() == ("", "")
    with dask.config.set({"boost.progress": "no"}), pytest.raises(ValueError, match="True or"):
        train(client)


def test_the_workers_count_each_row_once(client, monkeypatch):
    told = []
    monkeypatch.setattr(Listeners, "emit", lambda self, event: told.append(event))
    train(client)
    train(client, storage="disk")
    with dask_boost.DaskDMatrix(client, chunked(X), chunked(Y)) as raw:
        dask_boost.cv(client, {}, raw, 1)
    for phase in ("loading", "summarising", "binning"):
        own = [event for event in told if getattr(event, "phase", None) == phase]
        total = sum(event.total for event in own if isinstance(event, events.PhaseStarted))
        assert sum(event.amount for event in own if isinstance(event, events.Advanced)) == total > 0


def test_a_stream_that_breaks_or_blocks_does_not_hold_up_the_ranks(client, monkeypatch, tmp_path):
    class Broken(io.StringIO):
        def write(self, text):
            wait_until((tmp_path / "done").exists)
            raise BrokenPipeError

    class Finish(Slowly):
        def after_training(self, model):
            (tmp_path / "done").touch()
            return model

    monkeypatch.setattr(sys, "stdout", Broken())
    assert train(client, callbacks=[Finish()])["booster"].num_boosted_rounds() == 5
    assert (tmp_path / "done").exists()


@pytest.mark.faults
def test_xgboost_warns_once_on_the_client_and_the_workers_say_nothing(new_cluster, capfd):
    with new_cluster(2, spawn=True) as client, dask.config.set({"boost.progress": False}):
        dtrain = DaskQuantileDMatrix(client, chunked(X), chunked(Y))
        tiny = DaskQuantileDMatrix(client, chunked(X[:1]), chunked(Y[:1]))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            dask_boost.train(client, {"dept": 1}, dtrain, evals=[(tiny, "t")], verbose_eval=False)
        assert capfd.readouterr() == ("", "")
    assert [(str(w.message), w.filename) for w in caught] == [
        ('XGBoost: Parameters: { "dept" } are not used.', __file__)
    ]


def test_rounds_that_are_redone_count_once():
    status = Status()
    for first, last, score in [(0, 3, 1.0), (2, 4, 0.5)]:
        status.add(events.PhaseStarted("boosting", 9, "rounds", first))
        status.add(events.Advanced("worker", "binning", 100))
        assert status.progress.done == first
        for number in range(first, last + 1):
            status.add(events.Round(number, {"a": {"rmse": score}}))
    assert status.curves == {"rmse": {"a": {0: 1, 1: 1, 2: 0.5, 3: 0.5, 4: 0.5}}}
    assert (status.progress.done, status.latest_scores) == (5, ["a-rmse 0.5"])


def test_a_notebook_keeps_one_bar_when_the_workers_change(monkeypatch):
    shown, status, progress = [], Status(), notebook.NotebookProgress()
    output = SimpleNamespace(update=lambda bundle, raw: shown.append(bundle["text/plain"]))
    stand_in = SimpleNamespace(display=lambda *args, **options: output)
    monkeypatch.setitem(sys.modules, "IPython.display", stand_in)
    monkeypatch.setattr(notebook, "QUICK_SECONDS", 0)
    for event in [
        events.PhaseStarted("boosting", 9, "rounds"),
        events.Round(3, {}),
        events.Notice("Worker 1 joined."),
        events.Waiting("It waits."),
        events.Waiting(None),
        events.Subject("fold 2 of 5"),
        events.PhaseStarted("boosting", 9, "rounds", 4),
        events.Round(8, {}),
        events.Ended(None),
    ]:
        status.add(event)
        progress(event, status)
    assert any(re.fullmatch(r"boosting: 4/9 .*\nIt waits.", text) for text in shown)
    assert re.fullmatch(r"boosting fold 2 of 5: 9/9 .*", shown[-1])
