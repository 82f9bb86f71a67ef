"""The compiled kernel gives the very margins of XGBoost's predictor."""

import sys

import numpy as np
import pytest
import xgboost

from dask_boost._model import predicting
from dask_boost._model.kernel import loading
from dask_boost._model.kernel.codes import Codebook
from dask_boost._model.kernel.forest import Forest
from dask_boost._model.model_json import count_trees
from dask_boost._model.predicting import Trees
from tests.support import load_kernel

TYPES = ["q"] * 5 + ["c"] * 2

# XGBoost warns of gblinear, of dart and of a given updater.
pytestmark = pytest.mark.filterwarnings("ignore:.*WARNING:UserWarning")


@pytest.fixture(autouse=True)
def always_by_kernel(monkeypatch):
    load_kernel()
    monkeypatch.setattr(predicting, "_LEAST_ROWS", 0)
    monkeypatch.setattr(Forest, "beats_xgboost", lambda *_: True)


def rows(rng, count, categories):
    X = rng.standard_normal((count, len(TYPES)), np.float32)
    X[:, 1] = X[:, 1].round()
    X[:, 2] *= 1e30
    X[:, 5:] = rng.integers(0, [3, categories], (count, 2))
    X[rng.random(X.shape) < rng.choice([0, 0.1, 0.8], len(TYPES))] = np.nan
    return X


def random_model(rng, **params):
    """It is fitted to noise, so that it splits anywhere."""
    X, classes = rows(rng, 1500, rng.choice([5, 600])), rng.choice([1, 3])
    params = {
        "max_depth": rng.choice([1, 3, 6, 7, 11]),
        "max_bin": rng.choice([16, 256, 2000]),
        "max_cat_to_onehot": rng.choice([1, 1000]),
        "num_parallel_tree": rng.choice([1, 2]),
        "gamma": rng.choice([0, 0, 3]),
        "subsample": 0.7,
        "nthread": 1,
        **({"objective": "multi:softprob", "num_class": 3} if classes > 1 else {}),
        **rng.choice([{}, {"grow_policy": "lossguide", "max_leaves": 30, "max_depth": 0}]),
        **params,
    }
    types = TYPES if rng.random() < 0.6 else None
    labels = rng.integers(0, 3, len(X))
    matrix = xgboost.DMatrix(X, labels, feature_types=types, enable_categorical=True)
    return xgboost.train(params, matrix, 18), X


def assert_same_margins(booster, X, start=None, rounds=(0, 0), threads=1):
    expected = booster.inplace_predict(
        X, predict_type="margin", base_margin=start, iteration_range=rounds
    )
    found = Trees(booster, rounds).by_kernel(start, X, threads)
    np.testing.assert_array_equal(found.reshape(expected.shape), expected)


@pytest.mark.parametrize("seed", range(30))
def test_random_models(seed):
    rng = np.random.default_rng(seed)
    booster, seen = random_model(rng)
    # The training rows lie on the thresholds, and the others have unknown categories.
    X = np.concatenate([seen, rows(rng, rng.integers(1, 1500), 700)])
    X[-1, 5:] = -1, 2**24
    assert_same_margins(booster, X)
    X.setflags(write=False)
    start = rng.normal(size=booster.inplace_predict(X).shape).astype(np.float32)
    assert_same_margins(booster, np.asfortranarray(X), start, (1, 17), threads=2)
    assert_same_margins(booster, X[::-2], rounds=(5, 6))


@pytest.mark.parametrize(
    "params",
    [
        {"objective": "binary:logistic"},
        {"objective": "binary:logitraw"},
        {"objective": "count:poisson"},
        {"objective": "reg:tweedie", "base_score": 0.3},
        {"objective": "rank:pairwise"},
        {"objective": "reg:quantileerror", "quantile_alpha": [0.1, 0.9]},
    ],
    ids=str,
)
def test_each_objectives_intercept_and_transform(params):
    X = np.random.default_rng(0).random((600, 2), np.float32)
    booster = xgboost.train(params | {"nthread": 1}, xgboost.DMatrix(X, X[:, 0] > 0.8), 3)
    assert_same_margins(booster, X)
    trees = Trees(booster)
    predicted = trees.treeless.inplace_predict(X[:, :1], base_margin=trees.by_kernel(None, X))
    np.testing.assert_array_equal(predicted, booster.inplace_predict(X))


def test_a_column_with_more_thresholds_than_a_byte_counts():
    rng = np.random.default_rng(0)
    X = rng.random((4000, 1), np.float32)
    X[::9] = np.nan
    params = {"max_bin": 4000, "max_depth": 12, "min_child_weight": 0, "nthread": 1}
    booster = xgboost.train(params, xgboost.DMatrix(X, rng.random(len(X))), 20)
    assert Trees(booster)._forest.codebook.width > 3
    assert_same_margins(booster, X)


@pytest.mark.parametrize("numeric", [[], [0, 1, 2, 3, 4]])
@pytest.mark.parametrize("seed", range(5))
def test_the_values_that_codes_stand_for_have_those_codes(seed, numeric):
    rng = np.random.default_rng(seed)
    X = rows(rng, 2500, 600)[:, [*numeric, 5, 6]]
    sizes = rng.permutation([0, 1, 254, 255, 700])
    thresholds = {c: np.unique(rng.standard_normal(sizes[c], np.float32)) for c in numeric}
    complete = {column for column in numeric if not np.isnan(X[:, column]).any()}
    codebook = Codebook(thresholds, {len(numeric): 3, len(numeric) + 1: 600}, complete)
    chosen = np.flatnonzero(rng.random(len(X)) < 0.5)
    values = codebook.rows(codebook.tiles(X), chosen)
    np.testing.assert_array_equal(codebook.tiles(values), codebook.tiles(X[chosen]))
    np.testing.assert_array_equal(np.isnan(values), np.isnan(X[chosen]))


def test_pruned_trees_and_bare_leaves():
    rng = np.random.default_rng(1)
    X = rows(rng, 1500, 5)
    matrix = xgboost.DMatrix(X, rng.normal(size=len(X)))
    for gamma in (4, 1e9):
        booster = xgboost.train({"tree_method": "exact", "gamma": gamma, "nthread": 1}, matrix, 3)
        assert b'"num_deleted":"0"' not in booster[:1].save_raw("json")
        assert_same_margins(booster, X)


def test_a_numba_that_cannot_be_imported_is_no_error(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "numba", None)
    loading.load()
    assert "Numba fails" in caplog.text


@pytest.mark.parametrize(
    "params",
    [
        {"booster": "gblinear"},
        {"booster": "dart", "rate_drop": 0.5},
        {"multi_strategy": "multi_output_tree"},
    ],
    ids=str,
)
def test_other_models_stay_with_xgboost(params):
    X = np.random.default_rng(0).random((1000, 3), np.float32)
    matrix = xgboost.DMatrix(X, X[:, :2])
    booster = xgboost.train(params | {"nthread": 1}, matrix, 4)
    assert Trees(booster).by_kernel(None, X) is None
    expected = booster.predict(matrix, output_margin=True)
    np.testing.assert_allclose(Trees(booster).added_to(None, X), expected, rtol=1e-5)


def test_trees_are_counted_without_reading_them():
    matrix = xgboost.DMatrix(np.eye(3), [0, 1, 2])
    params = {"objective": "multi:softprob", "num_class": 3, "num_parallel_tree": 2}
    booster = xgboost.Booster(model_file=xgboost.train(params, matrix, 5).save_raw())
    assert (count_trees(booster), count_trees(booster, (1, 3))) == (30, 12)
    assert count_trees(xgboost.train({"booster": "gblinear"}, matrix, 5)) == 0
