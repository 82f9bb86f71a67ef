"""What the estimators' ``score`` measures. Only an estimator needs scikit-learn installed."""

from __future__ import annotations

from typing import Any

import numpy as np
import xgboost

from dask_boost.data import in_memory
from dask_boost.data.convert import Converter
from dask_boost.data.narrowing import NO_CONSTRAINTS
from dask_boost.data.queries import QID, hashes_in, query_sizes
from dask_boost.data.source import check_equal_rows
from dask_boost.planning.devices import read_device
from dask_boost.training.metrics import Metrics


def r2(found: Any, y: Any, weights: Any) -> float:
    from sklearn.metrics import r2_score

    return r2_score(y, found, sample_weight=weights)


def accuracy(found: Any, y: Any, weights: Any) -> float:
    from sklearn.metrics import accuracy_score

    return accuracy_score(y, found, sample_weight=weights)


def ranking(params: dict[str, Any], metrics: Metrics, found: Any, y: Any, qid: Any) -> float:
    """A model of one empty tree predicts the margins that it is given, and can then score them."""
    check_equal_rows({"data": len(found), "y": len(y), QID: len(qid)})
    words = Converter(QID).convert(in_memory.table(qid, QID), "X").values
    order, zeros = np.argsort(hashes_in(words), kind="stable"), np.zeros(len(words), np.float32)
    scored = xgboost.DMatrix(
        zeros[:, None],
        np.asarray(y)[order],
        base_margin=np.asarray(found)[order],
        group=query_sizes(words[order]),
    )
    _, params, _ = read_device(
        {n: v for n, v in params.items() if v is not None and n not in NO_CONSTRAINTS}
    )
    booster = xgboost.train(metrics.for_ranks(params), scored, 1, obj=lambda *_: (zeros, zeros + 1))
    return list(metrics.evaluate(booster, [(scored, "X")])["X"].values())[-1]
