import inspect

import pytest
import xgboost.dask

import dask_boost
from tests.support import chunked, coarse_data

ESTIMATORS = [name for name in xgboost.dask.__all__ if name.startswith("DaskXGB")]
METHODS = ["fit", "predict", "apply", "predict_proba", "save_model", "load_model"]


def assert_extends(ours, theirs):
    ours, theirs = (inspect.signature(function).parameters for function in (ours, theirs))
    named = [name for name, p in theirs.items() if p.kind != p.VAR_KEYWORD]
    assert list(ours)[: len(named)] == named
    for name, expected in theirs.items():
        assert ours[name].kind == expected.kind
        if name != "enable_categorical":  # False until XGBoost 3.3.
            assert repr(ours[name].default) == repr(expected.default)


@pytest.mark.parametrize("name", xgboost.dask.__all__)
def test_every_public_name(name):
    assert name in dask_boost.__all__
    assert_extends(getattr(dask_boost, name), getattr(xgboost.dask, name))


@pytest.mark.filterwarnings("ignore:.*is deprecated")
@pytest.mark.parametrize("name", ESTIMATORS)
def test_estimators(name):
    ours, theirs = getattr(dask_boost, name), getattr(xgboost.dask, name)
    assert {n for n in dir(theirs) if not n.startswith("_")} <= set(dir(ours))
    for method in set(METHODS) & set(dir(theirs)):
        assert_extends(getattr(ours, method), getattr(theirs, method))
    defaults = ours().get_params()
    for parameter, value in theirs(enable_categorical=True).get_params().items():
        if value != "rank:pairwise":  # The ranker's objective until XGBoost 3.3.
            assert repr(defaults[parameter]) == repr(value), parameter


def test_keywords_by_position_still_work(client):
    X, y = map(chunked, coarse_data(100))
    dtrain = dask_boost.DaskDMatrix(client, X, y)
    with pytest.warns(FutureWarning, match="Pass evals by keyword") as caught:
        out = dask_boost.train(client, {}, dtrain, 1, [(dtrain, "x")])
    assert list(out["history"]) == ["x"]
    assert caught[0].filename == __file__
