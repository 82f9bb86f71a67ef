"""The calls that use the compiled kernel give what they give without it."""

import dask.dataframe as dd
import numpy as np
import pytest
import xgboost

import dask_boost
from dask_boost._model.kernel import loading
from dask_boost._model.kernel.forest import Forest
from dask_boost._steps.context import FitContext
from dask_boost._worker.working_set.stream import Chunk
from tests.client.test_gaps import NUMBERS, OTHER, matrix, table
from tests.support import load_kernel, wait_until_clean

COLUMNS = [*NUMBERS, "city"]
TABLE = table(0, rows=40_000)
TABLE = TABLE.assign(x7=1.0, x8=np.nan, **{c: TABLE[c] + TABLE.index / 1e6 for c in ("x0", "x1")})


@pytest.fixture
def client(shared_in_process):
    """Its worker is always in this process, for the patches to reach it."""
    with shared_in_process.as_current():
        yield shared_in_process
    wait_until_clean(shared_in_process)


def count_calls(monkeypatch, owner, name):
    calls, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(name) or method(*args))
    return calls


def with_and_without(monkeypatch, work):
    """Return the two results of ``work``, of which only the first may use the kernel."""
    load_kernel()
    calls = count_calls(monkeypatch, Forest, "add_to")
    with monkeypatch.context() as patch:
        patch.setattr(loading, "_LEAST_TREE_ROWS", 1)
        first = work()
    assert calls
    calls.clear()
    with monkeypatch.context() as patch:
        patch.setattr(loading, "is_loaded", lambda: False)
        second = work()
    assert not calls
    return first, second


@pytest.mark.parametrize("objective", ["multi:softprob", "multi:softmax", "binary:logistic"])
def test_predictions_and_scores(client, monkeypatch, objective):
    classes = 2 if objective == "binary:logistic" else 3
    frame = TABLE.assign(y=TABLE.y.round() % classes)
    data, lazy = matrix(client, frame, COLUMNS), dd.from_pandas(frame, 1)
    params = {"objective": objective} | ({"num_class": 3} if classes == 3 else {})
    out = dask_boost.train(client, params, data, 12)
    offsets = lazy[["x5", "x6", "x9"]] if classes == 3 else lazy.x5

    def results():
        margins = dask_boost.inplace_predict(
            client, out, lazy, predict_type="margin", base_margin=offsets, iteration_range=(2, 11)
        )
        predictions = [dask_boost.predict(client, out, rows) for rows in (lazy, data)]
        scores = dask_boost.evaluate(client, out, data)
        return [np.asarray(part.compute()) for part in (margins, *predictions)], scores

    np.testing.assert_equal(*with_and_without(monkeypatch, results))


@pytest.mark.parametrize("has_twins", [True, False])
@pytest.mark.parametrize("continues", [True, False])
def test_a_working_set(client, monkeypatch, has_twins, continues):
    monkeypatch.setattr(FitContext, "may_have_twins", has_twins)
    data, other = matrix(client, TABLE, COLUMNS), matrix(client, OTHER, COLUMNS)
    first = dask_boost.train(client, {}, other, 2)["booster"] if continues else None
    reads = count_calls(monkeypatch, Chunk, "read")

    def fit():
        reads.clear()
        options = {"evals": [(other, "other")], "working_set": 4000, "xgb_model": first}
        out = dask_boost.train(client, {"eta": 1}, data, 10, verbose_eval=False, **options)
        return out["booster"].get_dump(with_stats=True), out["history"], len(reads)

    (*by_kernel, few_reads), (*by_xgboost, many_reads) = with_and_without(monkeypatch, fit)
    assert by_kernel == by_xgboost
    assert few_reads < many_reads / 3


@pytest.mark.parametrize("is_ours", [False, True])
def test_a_model_that_is_continued(client, monkeypatch, is_ours):
    rows, data = TABLE[NUMBERS], matrix(client, TABLE)
    first = xgboost.train({}, xgboost.DMatrix(rows[:2000] + 0.01, TABLE.y[:2000]), 20)
    first = dask_boost.train(client, {}, data, 20)["booster"] if is_ours else first

    def fit():
        return dask_boost.train(client, {}, data, 2, xgb_model=first)["booster"]

    by_kernel, by_xgboost = with_and_without(monkeypatch, fit)
    assert by_kernel.get_dump(with_stats=True) == by_xgboost.get_dump(with_stats=True)
