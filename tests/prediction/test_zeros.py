"""The same numbers give the same prediction in whichever container."""

import json
import pickle

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xgboost

import dask_boost
from tests.containers import held_in, nan_for_zero, sparse_data, sparse_frame
from tests.support import ROUNDS, assert_close, assert_same_model, chunked, fit, oracle

pytestmark = pytest.mark.in_process

X, y = sparse_data()
CSR = scipy.sparse.csr_matrix(X)
ZEROS_MISSING = oracle(CSR, y).inplace_predict(CSR)
ZEROS_VALUES = oracle(X, y).inplace_predict(X)
FORMS = (np.asarray, "untidy csr", "pydata COO", "frame", pd.DataFrame)


def predict(client, booster, data, **options):
    return np.asarray(dask_boost.predict(client, booster, data, **options).compute())


def test_the_two_meanings_differ():
    assert np.abs(oracle(CSR, y).inplace_predict(X) - ZEROS_MISSING).max() > 1
    assert np.abs(oracle(X, y).inplace_predict(CSR) - ZEROS_VALUES).max() > 1


@pytest.mark.parametrize(
    ("trained_on", "options", "expected"),
    [
        ("csr_array", {"min_values_per_bin": 1}, ZEROS_MISSING),
        (np.asarray, {"missing": 0}, ZEROS_MISSING),
        (np.asarray, {}, ZEROS_VALUES),
    ],
    ids=["sparse", "missing=0", "dense"],
)
def test_prediction_and_eval_sets_read_zeros_as_training_did(client, trained_on, options, expected):
    kind = dask_boost.DaskQuantileDMatrix
    dtrain = kind(client, held_in(trained_on, X), chunked(y), **options)
    evals = [(kind(client, held_in(form, X), chunked(y)), str(i)) for i, form in enumerate(FORMS)]
    out = dask_boost.train(client, {}, dtrain, ROUNDS, evals=evals, verbose_eval=False)
    for form, history in zip(FORMS, out["history"].values(), strict=True):
        assert_close(predict(client, out, held_in(form, X)), expected)
        assert_close(history["rmse"][-1], np.sqrt(np.mean((expected - y) ** 2)))


def test_the_record_survives_saving_pickling_and_slicing(client, tmp_path):
    booster = fit(client, held_in("csr_array", X), chunked(y), min_values_per_bin=1)
    copies = [pickle.loads(pickle.dumps(booster)), booster[:ROUNDS]]
    for name in ("model.json", "model.ubj"):
        booster.save_model(tmp_path / name)
        copies.append(xgboost.Booster(model_file=tmp_path / name))
    for copy in copies:
        assert json.loads(copy.attr("dask_boost"))["missing_zeros"] == [[0, 40]]
        assert_close(predict(client, copy, chunked(X)), ZEROS_MISSING)
    assert_close(copies[-1].inplace_predict(X, missing=0), ZEROS_MISSING)


@pytest.mark.filterwarnings("ignore:Sparse arrays from pandas")
def test_a_model_with_no_record_follows_xgboost(client):
    booster = oracle(X, y)
    stored_zeros = CSR.copy()
    stored_zeros.data[stored_zeros.data == 1] = 0
    for data in (X, CSR, stored_zeros, sparse_frame(X)):
        expected = booster.predict(xgboost.DMatrix(data), validate_features=False)
        assert_close(predict(client, booster, held_in(lambda _, data=data: data, X[:1])), expected)


def mixed_frame():
    """Its dense form, its sparse form, and the form that tells XGBoost what each zero means."""
    dense = pd.DataFrame(X).add_prefix("x")
    dense["x30"] = dense["x30"].where(np.arange(len(X)) % 3 > 0)
    dense["kind"] = pd.Categorical(np.where(y > 2, "é", np.where(y > 1, "b", "a")))
    zero_filled = [name for name in dense.columns[:-1] if name not in ("x4", "x30")]
    dtypes = dict.fromkeys(zero_filled, pd.SparseDtype("f4", 0)) | {"x30": pd.SparseDtype("f4")}
    explicit = dense.assign(**{name: nan_for_zero(dense[name]) for name in zero_filled})
    return dense, dense.astype(dtypes), explicit


@pytest.mark.parametrize("storage", ["memory", "disk"])
def test_a_mixed_frame_has_a_rule_for_each_column(client, storage):
    dense, mixed, explicit = mixed_frame()
    booster = fit(
        client, dd.from_pandas(mixed, 3), chunked(y), min_values_per_bin=1, storage=storage
    )
    expected = oracle(explicit, y)
    assert booster.feature_names == list(dense.columns)
    assert booster.get_score().keys() == expected.get_score().keys() >= {"kind", "x38"}
    assert_same_model(booster, expected, explicit)
    all_sparse = dense.astype(dict.fromkeys(dense.columns[:-1], pd.SparseDtype("f4", 0)))
    reordered = mixed.assign(kind=mixed["kind"].astype(str)).iloc[:, ::-1]
    for frame in (dense, all_sparse, reordered):
        predicted = predict(client, booster, dd.from_pandas(frame, 2))
        assert_close(predicted, expected.inplace_predict(explicit))


@pytest.mark.parametrize(
    ("first", "second", "meaning"),
    [("csr_array", np.asarray, CSR), (np.asarray, "csr_array", X)],
    ids=["sparse first", "dense first"],
)
def test_further_training_keeps_the_models_rule(client, first, second, meaning):
    model = fit(client, held_in(first, X), chunked(y), min_values_per_bin=1)
    data = held_in(second, X)
    with dask_boost.DaskQuantileDMatrix(client, data, chunked(y), min_values_per_bin=1) as dtrain:
        booster = dask_boost.train(client, {}, dtrain, 2, xgb_model=model)["booster"]
    assert_same_model(booster, oracle(meaning, y, rounds=ROUNDS + 2), meaning)
    assert booster.attr("dask_boost") == model.attr("dask_boost")


@pytest.mark.parametrize("mode", ["pred_leaf", "pred_contribs", "pred_interactions"])
def test_explanations_have_the_users_columns(client, mode):
    booster = fit(client, held_in("csr_array", X), chunked(y))
    expected = booster.predict(xgboost.DMatrix(CSR[:300]), **{mode: True})
    sparse_rows = held_in("csr_array", X[:300], 200).map_blocks(lambda x: x, meta=CSR[:0, :0])
    for data in (sparse_rows, chunked(X[:300])):
        assert_close(predict(client, booster, data, **{mode: True}), expected)
