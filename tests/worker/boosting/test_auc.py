import numpy as np
import pytest
import xgboost

from dask_boost import DataError
from dask_boost._worker.boosting import auc as module
from dask_boost._worker.boosting.allreduce import quantiles
from dask_boost._worker.boosting.auc import TOLERANCE, curves_of, mean_areas


def auc_scores(names, scores, labels, weights):
    return mean_areas(names, curves_of(scores, labels, weights))


NAMES = ["auc", "aucpr"]
SCORES = {
    "normal": lambda z: z,
    "ties": np.round,
    "crowded": lambda z: 0.5 + z * 1e-5,
    "saturated": lambda z: 1 / (1 + np.exp(-12 * z)),
    "outliers": lambda z: np.sinh(8 * z),
    "constant": np.zeros_like,
    "signed zeros": lambda z: np.trunc(z),
}


def xgboosts(scores, labels, weights):
    """A model that learns nothing predicts the margins that it is given."""
    matrix = xgboost.DMatrix(np.zeros((len(labels), 1)), labels, weight=weights, base_margin=scores)
    booster = xgboost.train({"eval_metric": NAMES, "eta": 0}, matrix, 1)
    return [float(item.split(":")[1]) for item in booster.eval(matrix).split("\t")[1:]]


@pytest.mark.parametrize("rows", [30, 2000, 200_000])
@pytest.mark.parametrize("kind", SCORES)
def test_areas_equal_xgboosts(kind, rows):
    rng = np.random.default_rng([rows, len(kind)])
    labels = np.append([0, 1], rng.random(rows - 2) < rng.choice([0.01, 0.5])).astype(np.float32)
    scores = SCORES[kind](rng.normal(size=rows) + labels).astype(np.float32)
    soft = np.abs(labels - rng.random(rows) / 4).astype(np.float32)
    for y, weights in [(labels, None), (soft, rng.lognormal(0, 2, rows).astype(np.float32))]:
        found = list(auc_scores(NAMES, scores[:, None], y[:, None], weights).values())
        allowed = 1e-7 if rows <= 2000 else TOLERANCE
        np.testing.assert_allclose(found, xgboosts(scores, y, weights), rtol=0, atol=allowed)


def test_the_worst_order_within_ranges_and_what_is_exchanged(monkeypatch):
    """Positives and negatives take turns in runs, so that a range's mix says little."""
    exchanged = []
    monkeypatch.setattr(
        module, "allreduce_sum", lambda v: exchanged.append(np.size(v)) or np.array(v)
    )
    scores = np.linspace(1, 2, 10**6, dtype=np.float32)
    labels = (np.arange(10**6) % 61 < 30).astype(np.float32)
    found = list(auc_scores(NAMES, scores[:, None], labels[:, None], None).values())
    np.testing.assert_allclose(found, xgboosts(scores, labels, None), rtol=0, atol=TOLERANCE)
    assert max(exchanged) < 300_000


def test_labels_that_are_no_probabilities_and_a_lone_class():
    scores = np.float32([[1], [2]])
    with pytest.raises(DataError, match="from 0 to 1, and these go from -1 to 1"):
        auc_scores(NAMES, scores, np.float32([[-1], [1]]), None)
    assert np.isnan(list(auc_scores(NAMES, scores, np.float32([[1], [1]]), None).values())).all()


@pytest.mark.parametrize("seed", range(10))
def test_quantiles_equal_numpys(seed):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=rng.integers(1, 200)).round(seed % 3).astype(np.float32)
    levels, weights = np.append([0, 1], rng.random(5)), rng.integers(1, 4, len(values))
    expected = np.quantile(values.astype(float), levels, method="weibull")
    np.testing.assert_allclose(quantiles(values, None, levels), expected, atol=1e-9)
    expected = np.quantile(values, levels, weights=weights, method="inverted_cdf")
    np.testing.assert_array_equal(quantiles(values, weights, levels), expected)
