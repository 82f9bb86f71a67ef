"""Results that are ready to use: named, aligned with their frame, and of the declared dtype."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xgboost

import dask_boost
from dask_boost import DaskQuantileDMatrix, DaskXGBClassifier, DaskXGBRegressor
from tests.support import assert_close, assert_same_model, coarse_frame, oracle

TABLE = coarse_frame(600).assign(key=np.arange(600) % 37)
FEATURES = TABLE[list("abcdef")]
SPECIES = np.array(["ant", "bee", "cat"])[np.digitize(TABLE.y, [-3, 3])]


@pytest.fixture(scope="module")
def classifier(shared_client):
    model = DaskXGBClassifier(n_estimators=3)
    model.client = shared_client
    return model.fit(FEATURES, SPECIES)


@pytest.mark.parametrize("method", ["p2p", "tasks"])
def test_results_assign_back_after_a_merge(client, classifier, tmp_path, method):
    dd.from_pandas(TABLE, 4).to_parquet(tmp_path / "in")
    keys = dd.from_pandas(pd.DataFrame({"key": range(37), "other": range(37)}), 3)
    table = dd.read_parquet(tmp_path / "in").merge(keys, shuffle_method=method, broadcast=False)
    booster = classifier.get_booster()
    shap = dask_boost.predict(client, booster, table, pred_contribs=True, as_frame=True)
    table["p"] = classifier.predict_proba(table, as_frame=True)["bee"]
    table.assign(guess=classifier.predict(table), shap=shap["cat_f"]).to_parquet(tmp_path / "out")
    found = pd.read_parquet(tmp_path / "out")
    assert len(found) == 600
    assert_close(found.p, classifier.predict_proba(found)[:, 1])
    assert found.guess.tolist() == classifier.predict(found).tolist()
    expected = booster.predict(xgboost.DMatrix(found[list(FEATURES)]), pred_contribs=True)
    assert_close(found.shap, expected[:, 2, 5])


def test_names_and_dtypes_are_declared_truly(client, classifier):
    table = dd.from_pandas(FEATURES.set_axis(FEATURES.index + 7), 3)
    quantiles = DaskXGBRegressor(
        n_estimators=2, objective="reg:quantileerror", quantile_alpha=[0.1, 0.9]
    )
    booster = quantiles.fit(FEATURES, TABLE.y).get_booster()
    flags, single = (
        DaskXGBClassifier(n_estimators=1).fit(FEATURES, TABLE.y > 0),
        oracle(FEATURES, TABLE.y, rounds=2),
    )
    matrix = DaskQuantileDMatrix(client, table, dd.from_pandas(TABLE.y, 3).to_dask_array())
    terms = [*FEATURES, "bias"]

    def predict(model, data=table, **options):
        return dask_boost.predict(client, model, data, as_frame=True, **options)

    named = [
        (classifier.predict_proba(table, as_frame=True), ["ant", "bee", "cat"]),
        (flags.predict_proba(table, as_frame=True), [False, True]),
        (quantiles.predict(table, as_frame=True), ["prediction_0", "prediction_1"]),
        (
            dask_boost.inplace_predict(client, booster, table, as_frame=True),
            ["prediction_0", "prediction_1"],
        ),
        (predict(single, pred_contribs=True), terms),
        (predict(single, matrix, pred_contribs=True), terms),
        (predict(single, matrix.subset(table.a > -99), pred_contribs=True), terms),
        (predict(booster, pred_contribs=True), [f"{i}_{term}" for i in "01" for term in terms]),
        (predict(single, pred_interactions=True), [f"{a}:{b}" for a in terms for b in terms]),
        (predict(single, pred_leaf=True), ["tree_0", "tree_1"]),
    ]
    for lazy, names in named:
        result = lazy.compute()
        assert list(lazy.columns) == list(result.columns) == names
        assert lazy.dtypes.equals(result.dtypes)
        assert result.index.tolist() == list(range(7, 607))
    for model in (classifier, flags, quantiles):
        for data in (table, table.to_dask_array(), matrix):
            for lazy in (model.predict(data), model.apply(data)):
                assert lazy.dtype == lazy.compute().dtype
    assert classifier.predict_proba(FEATURES[5:], as_frame=True).index[0] == 5
    with pytest.raises(TypeError, match="as_frame needs a DataFrame"):
        predict(single, table.values)


def test_the_result_of_train_serves_wherever_a_model_does(client):
    table = dd.from_pandas(TABLE, 2)
    dtrain = DaskQuantileDMatrix(client, table[list(FEATURES)], table.y)
    out, expected = dask_boost.train(client, {}, dtrain, 2), oracle(FEATURES, TABLE.y, rounds=3)
    assert dask_boost.plan(client, {}, dtrain, xgb_model=out).fits
    assert_same_model(
        dask_boost.train(client, {}, dtrain, 1, xgb_model=out)["booster"], expected, FEATURES
    )
    model = DaskXGBRegressor(n_estimators=1).fit(FEATURES, TABLE.y, xgb_model=out)
    assert_same_model(model.get_booster(), expected, FEATURES)
    model.load_model(out)
    assert_same_model(model.get_booster(), out["booster"], FEATURES)
    assert not hasattr(model, "report_")
