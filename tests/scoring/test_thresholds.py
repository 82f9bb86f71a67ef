import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.calibration import calibration_curve

import dask_boost
from dask_boost import DaskQuantileDMatrix, DaskXGBClassifier, DataError
from tests.scoring.shops import FEATURES, TABLE, matrix, model_of, predicted
from tests.support import assert_close, chunked, coarse_data, oracle


def assert_counts(table, labels, scores, weights=None):
    assert table.threshold.is_monotonic_increasing
    assert table.threshold.is_unique
    above = scores >= table.threshold.to_numpy()[:, None]
    weights = np.ones(len(labels)) if weights is None else np.asarray(weights, float)
    positive, negative = weights * labels, weights * (1 - labels)
    expected = [above @ positive, above @ negative, ~above @ positive, ~above @ negative]
    np.testing.assert_allclose(table[["tp", "fp", "fn", "tn"]].T, expected, rtol=1e-12)


def test_the_counts_are_exact_and_the_curves_are_those_of_scikit_learn(client):
    table = dask_boost.thresholds(client, model_of("sold"), matrix(client, "sold"))
    scores, labels, weighted = predicted("sold"), TABLE.sold.to_numpy(), {"sample_weight": TABLE.w}
    assert_counts(table, labels, scores, TABLE.w)
    curves = table.set_index(table.threshold.astype(float))
    precision, recall, at = metrics.precision_recall_curve(labels, scores, **weighted)
    expected = pd.DataFrame({"precision": precision[:-1], "recall": recall[:-1]}, at.astype(float))
    fpr, _, at = metrics.roc_curve(labels, scores, drop_intermediate=False, **weighted)
    expected["fpr"] = pd.Series(fpr, at.astype(float))
    shared = expected.index.intersection(curves.index)
    assert len(shared) > 0.8 * len(expected)
    assert_close(curves.loc[shared, list(expected)], expected.loc[shared])
    assert_close(curves.f1[0.5], metrics.f1_score(labels, scores >= 0.5, **weighted))
    assert_close(table.weight.sum(), TABLE.w.sum())


def test_a_rare_class_on_one_worker_gets_its_share_of_a_thousand_thresholds(client):
    X = np.random.default_rng(0).normal(size=(20_000, 3)).astype(np.float32)
    X = X[np.argsort(X.sum(axis=1))]
    labels = X.sum(axis=1) + np.random.default_rng(1).normal(0, 0.5, len(X)) > 3.8
    model = oracle(X, labels, {"objective": "binary:logistic", "booster": "gblinear"})
    tables = []
    for workers in (None, list(client.nthreads())[:1]):
        data = DaskQuantileDMatrix(client, chunked(X, 7000), chunked(labels), workers=workers)
        tables.append(dask_boost.thresholds(client, model, data))
    pd.testing.assert_frame_equal(*tables)
    table = tables[0]
    assert 800 < len(table) <= 1000
    assert max(-table.recall.diff().min(), -table.fpr.diff().min()) < 0.01


def test_calibration_at_given_thresholds(client):
    data = matrix(client, "sold", TABLE.assign(w=1))
    table = dask_boost.thresholds(client, model_of("sold"), data, at=np.arange(10)[::-1] / 10)
    assert table.threshold.tolist() == pytest.approx(np.arange(10) / 10)
    expected = calibration_curve(TABLE.sold, predicted("sold"), n_bins=10)
    assert_close(table[["mean_label", "mean_prediction"]].dropna().T, expected)


@pytest.mark.parametrize("objective", ["multi:softprob", "multi:softmax"])
def test_each_class_against_the_rest(client, objective):
    names = np.array(["small", "medium", "large"])[TABLE["size"]]
    model = DaskXGBClassifier(n_estimators=3, objective=objective).fit(TABLE[FEATURES], names)
    lazy = dd.from_pandas(TABLE.assign(name=names), 3)
    data = DaskQuantileDMatrix(client, lazy[FEATURES], lazy["name"])
    table = dask_boost.thresholds(client, model, data)
    assert table["class"].unique().tolist() == ["large", "medium", "small"]
    for name, scores in zip(model.classes_, model.predict_proba(TABLE).T, strict=True):
        assert_counts(table[table["class"] == name], names == name, scores)


def test_several_labels_and_one_that_is_never_true(client):
    X, y = coarse_data()
    labels = np.column_stack([y > 0, y > 1000])
    model = oracle(X, labels, {"objective": "binary:logistic", "base_score": 0.5})
    data = DaskQuantileDMatrix(client, chunked(X), chunked(labels))
    table = dask_boost.thresholds(client, model, data)
    for number, scores in enumerate(model.inplace_predict(X).T):
        assert_counts(table[table["class"] == number], labels[:, number], scores)
    assert table[table["class"] == 1].recall.isna().all()


def test_what_is_refused(client):
    with pytest.raises(DataError, match="thresholds need labels from 0 to 1"):
        dask_boost.thresholds(client, model_of("y"), matrix(client, "y"))
    shifted = TABLE.assign(size=TABLE["size"] + 1)
    with pytest.raises(DataError, match="from 0 to 2, and the labels go from"):
        dask_boost.thresholds(client, model_of("size"), matrix(client, "size", shifted))
    params = {"objective": "reg:quantileerror", "quantile_alpha": [0.1, 0.9]}
    with pytest.raises(DataError, match="they are not classes"):
        dask_boost.thresholds(client, oracle(TABLE[FEATURES], TABLE.y, params), matrix(client, "y"))
    with pytest.raises(ValueError, match="Give one or more numbers"):
        dask_boost.thresholds(client, model_of("sold"), matrix(client, "sold"), at=[])
