"""The HTML of notebooks and of the dashboard, short of a browser."""

import json
import math
import pickle
import re
import time
import urllib.request
from dataclasses import replace

import dask
import dask.dataframe as dd
import numpy as np
import pytest
import xgboost
from dask.utils import format_bytes, key_split
from distributed import Client, LocalCluster, get_task_stream

import dask_boost
from dask_boost import DaskQuantileDMatrix
from dask_boost._client.display import bars
from dask_boost._views.charts import chart
from tests.support import (
    chunked,
    coarse_data,
    coarse_frame,
    documented_code,
    in_background,
    wait_until,
)

X, Y = coarse_data()
MARKUP, ESCAPED = '"><img src=x onerror=alert(1)>', "&#34;&gt;&lt;img src=x onerror=alert(1)&gt;"


def fetch(client, path):
    url = client.dashboard_link.replace("status", path)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as reply:
        return reply.read().decode()


def test_the_views_of_a_matrix_a_plan_and_a_report(client):
    table = dd.from_pandas(coarse_frame().rename(columns={"a": 'a" onclick="&'}), 3)
    dtrain = DaskQuantileDMatrix(client, table.drop(columns="y"), table.y)
    assert repr(dtrain) == "<DaskQuantileDMatrix: uncounted rows, 6 columns, with label, not read>"
    assert "a&#34; onclick=&#34;&amp;, b" in dtrain._repr_html_()
    plan = dask_boost.plan(client, {}, dtrain)
    assert format_bytes(plan.workers[1].projected) in plan._repr_html_()
    assert ESCAPED in replace(plan, refusal=MARKUP)._repr_html_()
    many = replace(plan, workers=plan.workers * 150)._repr_html_()
    assert (many.count("<tr>"), "And 100 more workers" in many) == (201, True)
    params = {"eval_metric": ["rmse", "mae"]}
    report = dask_boost.train(client, params, dtrain, 3, evals=[(dtrain, MARKUP)])["report"]
    page = report._repr_html_()
    assert (page.count("<polyline"), page.count(ESCAPED), page.count("<img")) == (2, 2, 0)
    assert all(format_bytes(max(peaks.values())) in page for peaks in report.measured.values())
    assert "3,000 rows, 6 columns, with label, on the workers" in dtrain._repr_html_()
    assert dtrain._repr_html_().count(">1,500</td>") == 2
    dtrain.close()
    assert "closed" in dtrain._repr_html_()


def test_a_report_as_json(client):
    dtrain = DaskQuantileDMatrix(client, chunked(X), chunked(Y))
    report = dask_boost.train(client, {}, dtrain, 1)["report"]
    report = replace(report, history={"a": {"auc": [np.float32(0.5), math.nan]}})
    record = json.loads(report.to_json(), parse_constant=pytest.fail)
    assert (record["version"], record["history"]) == (1, {"a": {"auc": [0.5, None]}})
    assert record["seconds"] == report.seconds
    for worker, planned in zip(record["workers"], report.plan.workers, strict=True):
        assert (worker["rows"], worker["projected"]) == (1500, planned.projected)
        assert worker["measured"] == report.measured[planned.address]


@pytest.mark.parametrize("seed", range(30))
def test_any_curve_stays_inside_its_chart(seed):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=rng.choice([1, 2, 5000])) * rng.choice([0, 1e-30, 1, 1e30])
    values += rng.choice([0, -7, 1e9])
    values[rng.random(len(values)) < 0.2] = rng.choice([np.nan, np.inf])
    drawn = chart({"a": dict(enumerate(values.tolist()))})
    assert len(drawn.lines[0].points) <= 301
    assert all(-1e-6 <= at <= 1 + 1e-6 for point in drawn.lines[0].points for at in point)
    for ticks in (drawn.x_ticks, drawn.y_ticks):
        assert 2 <= len({label for _, label in ticks}) == len(ticks) <= 8


def test_the_dashboard_follows_a_fit(client, tmp_path):
    class UntilTold(xgboost.callback.TrainingCallback):
        def after_iteration(self, model, epoch, evals_log):
            time.sleep(0.1)
            if (tmp_path / "stop").exists():
                raise KeyError("a secret")

    dtrain = DaskQuantileDMatrix(client, chunked(X), chunked(Y), storage="disk")
    options = {"evals": [(dtrain, MARKUP)], "callbacks": [UntilTold()]}
    fit = in_background(dask_boost.train, client, {}, dtrain, 999, **options)
    try:
        wait_until(lambda: "XGBoost" in fetch(client, "individual-plots.json"))
        wait_until(lambda: "<polyline" in fetch(client, "xgboost-fits").split("</section>")[0])
        page = fetch(client, "individual-xgboost").split("</section>")[0]
    finally:
        (tmp_path / "stop").touch()
    assert "Boosting" in page
    assert (ESCAPED in page, "<img" in page) == (True, False)
    assert (page.count(">1,500</td>"), page.count(">disk</td>")) == (2, 2)
    assert ">0 B</td>" not in page
    with pytest.raises(KeyError):
        fit.result()
    wait_until(lambda: "It ended with KeyError" in fetch(client, "xgboost-fits"))
    assert "secret" not in fetch(client, "xgboost-fits")
    dtrain.close()


def newest_card(client, words):
    wait_until(lambda: words in fetch(client, "xgboost-fits").split("</section>")[0])
    return " ".join(fetch(client, "xgboost-fits").split("</section>")[0].split())


def test_every_view_says_that_a_fit_stopped_early(client, capsys, monkeypatch):
    monkeypatch.setattr(bars, "QUICK_SECONDS", 0)
    dtrain, dvalid = (DaskQuantileDMatrix(client, chunked(X), chunked(y)) for y in (Y, Y * 0.8))
    options = {"evals": [(dvalid, "valid")], "early_stopping_rounds": 5, "verbose_eval": False}
    out = dask_boost.train(client, {"max_depth": 4}, dtrain, 500, **options)
    report, best = out["report"], out["booster"].best_iteration
    score = out["history"]["valid"]["rmse"][best]
    sentence = f"The best is round {best}, with valid-rmse {score:.5g}"
    expected = {"rounds_asked": 500, "rounds_done": best + 6, "stopped_early": True}
    expected |= {"best_iteration": best, "best_score": score}
    assert json.loads(report.to_json()).items() >= expected.items()
    for text in (repr(report), report._repr_html_()):
        assert f"Stopped early, after {best + 6} of 500 rounds. {sentence}" in text
        assert f"iteration_range=(0, {best + 1})" in text
    assert re.search(rf"{best + 6}/500 .*stopped early. {sentence}", capsys.readouterr().err)
    card = newest_card(client, "Stopped early")
    assert re.search(rf"{best + 6} of 500 rounds.*#\d+ train, started <time.*max_depth=4", card)
    assert sentence in card
    assert card.count("<circle") == report._repr_html_().count("<circle") == 1


@pytest.mark.in_process
def test_no_report_advises_the_best_round_where_that_is_already_used(client):
    dtrain, dvalid = (DaskQuantileDMatrix(client, chunked(X), chunked(y)) for y in (Y, -Y))
    keeps_best = [xgboost.callback.EarlyStopping(rounds=2, save_best=True)]
    model = dask_boost.DaskXGBRegressor(early_stopping_rounds=2)
    reports = [
        dask_boost.train(client, {}, dtrain, evals=[(dvalid, "v")], callbacks=keeps_best)["report"],
        model.fit(X, Y, eval_set=[(X, -Y)]).report_,
        dask_boost.cv(
            client, {}, dtrain, early_stopping_rounds=2, maximize=True, return_details=True
        )["report"],
    ]
    for report in reports:
        for text in (repr(report), repr(pickle.loads(pickle.dumps(report)))):
            assert "The best is round 0" in text
            assert "iteration_range" not in text


@pytest.mark.in_process
@pytest.mark.parametrize("error", [KeyboardInterrupt, xgboost.core.XGBoostError])
def test_ctrl_c_and_a_misspelt_objective_show_few_frames(client, error):
    class Interrupt(xgboost.callback.TrainingCallback):
        def after_iteration(self, model, epoch, evals_log):
            raise KeyboardInterrupt

    params = {} if error is KeyboardInterrupt else {"objective": "reg:squarederorr"}
    dtrain = DaskQuantileDMatrix(client, chunked(X), chunked(Y))
    with pytest.raises(error) as caught:
        dask_boost.train(client, params, dtrain, client_callbacks=[Interrupt()])
    names = [entry.name for entry in caught.traceback]
    assert len(names) <= 5
    assert ("after_iteration" in names) == (error is KeyboardInterrupt)


@pytest.mark.faults
@pytest.mark.parametrize("function", ["plan", "train"])
def test_a_refusal_gets_a_card_and_a_short_error(client, function):
    dtrain = DaskQuantileDMatrix(client, chunked(X), chunked(Y))
    params = {"max_depth": 20, "num_parallel_tree": 9_999_999}
    try:
        dask_boost.plan(client, params, dtrain) if function == "plan" else dask_boost.train(
            client, params, dtrain
        )
    except dask_boost.BudgetError as error:
        *frames, message = error._render_traceback_()
        assert [__file__ in frame for frame in frames] == [True]
        assert "What would work" in message
    card = newest_card(client, f" {function}, started")
    assert re.search("Does not fit.*is projected to need.*What would work", card)
    dask_boost.plan(client, {}, dtrain)
    assert "What would work" not in newest_card(client, "Fits")


@pytest.mark.cluster
def test_a_call_lists_the_page_on_a_running_cluster():
    with (
        LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0") as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        for _ in range(2):
            exec(
                documented_code("monitoring.md", "dask_setup"),
                {"client": client, "dask_boost": dask_boost},
            )
        assert "Individual XGBoost" in fetch(client, "individual-plots.json")
        assert fetch(client, "status").count('href="individual-xgboost"') == 1


@pytest.mark.cluster
def test_a_preload_lists_the_page_before_any_fit_and_under_a_prefix():
    options = {"scheduler_kwargs": {"http_prefix": "/a/b"}, "dashboard_address": "127.0.0.1:0"}
    with (
        dask.config.set({"distributed.scheduler.preload": ["dask_boost"]}),
        LocalCluster(n_workers=0, host="127.0.0.1", **options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        plots = json.loads(fetch(client, "a/b/individual-plots.json"))
        assert plots["Individual XGBoost"] == "/individual-xgboost"
        assert "Individual Task Stream" in plots
        assert "No fit has run" in fetch(client, "a/b/individual-xgboost")
        assert "individual-xgboost" in fetch(client, "a/b/status")


def test_tasks_have_readable_names(client):
    with get_task_stream(client) as stream:
        dtrain = DaskQuantileDMatrix(client, chunked(X), chunked(Y))
        dask_boost.predict(client, dask_boost.train(client, {}, dtrain, 1), chunked(X)).compute()
    names = {key_split(task["key"]) for task in stream.data}
    steps = ("loading", "tallying", "summarising", "binning", "training", "model", "predict")
    assert {name for name in names if "boost" in name} == {f"boost-{step}" for step in steps}
