"""The five public estimators. Pickles name this module, so they stay in it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import xgboost
from distributed import Client
from xgboost.collective import Config

from dask_boost._blocks.queries import QID
from dask_boost._client.matrix import DaskDMatrix, dataset_of
from dask_boost._client.request import Model, Request
from dask_boost._model.classes import Classes
from dask_boost._positional import also_by_position
from dask_boost._prediction.request import Prediction, read_as
from dask_boost._worker.boosting.metrics import Metrics
from dask_boost.errors import DataError
from dask_boost.estimators._base import Estimator, Rounds, Sample, eval_samples
from dask_boost.estimators._metrics import accuracy, r2, ranking, split_metrics


class DaskXGBRegressor(Estimator, xgboost.XGBRegressor):  # type: ignore[misc]
    """``XGBRegressor`` across a cluster. It also takes ``coll_cfg``, ``checkpoint`` and
    ``max_restarts`` as ``train`` does, and ``storage`` as a matrix does."""

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The coefficient of determination, R²."""
        return self._score(r2, X, y=y, sample_weight=sample_weight)


class DaskXGBClassifier(Estimator, xgboost.XGBClassifier):  # type: ignore[misc]
    """``XGBClassifier`` across a cluster, for labels that are strings, booleans or any integers.

    It takes the parameters of ``DaskXGBRegressor``. Unless an ``objective`` is given, the number of
    classes decides it.
    """

    @property
    def classes_(self) -> np.ndarray:
        return Classes.from_booster(self.get_booster()).array

    @property
    def n_classes_(self) -> int:
        return len(self.classes_)

    @n_classes_.setter
    def n_classes_(self, count: int) -> None:
        """``load_model`` sets it to what the model says anyway."""

    def predict_proba(
        self,
        X: Any,
        validate_features: bool = True,
        base_margin: Any = None,
        iteration_range: Rounds = None,
        *,
        device: str | None = None,
    ) -> Any:
        """An array with a column for each of ``classes_``."""
        prediction = read_as(
            self._prediction(X, device, iteration_range, validate_features), labels=False
        )
        return self._predict(prediction, X, base_margin)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy."""
        return self._score(accuracy, X, y=y, sample_weight=sample_weight)

    def _matrix(self, client: Client, sample: Sample, feature_weights: Any = None) -> DaskDMatrix:
        matrix = super()._matrix(client, sample, feature_weights)
        dataset_of(matrix, "X").read_label_as_classes()
        return matrix

    def _request(
        self, client: Client, dtrain: DaskDMatrix, evals: list[DaskDMatrix], model: Model | None
    ) -> Request:
        request = super()._request(client, dtrain, evals, model)
        return request if request.train.has_classes else request.with_classes(Classes((0, 1)))

    def _decided(self, prediction: Prediction) -> Prediction:
        return read_as(prediction, labels=True)


class DaskXGBRanker(Estimator, xgboost.XGBRanker):  # type: ignore[misc]
    """``XGBRanker`` across a cluster. No query is ever split, whatever ``allow_group_split`` says.

    It takes the parameters of ``DaskXGBRegressor``.
    """

    _ranks_queries = True

    @also_by_position
    def __init__(
        self,
        *,
        objective: str = "rank:ndcg",
        allow_group_split: bool = False,
        coll_cfg: Config | None = None,
        **kwargs: Any,
    ) -> None:
        if callable(objective):
            raise ValueError("A ranker takes no function as its objective. Pass it to train.")
        super().__init__(objective=objective, coll_cfg=coll_cfg, **kwargs)
        self.allow_group_split = allow_group_split

    @also_by_position
    def fit(  # type: ignore[override]
        self,
        X: Any,
        y: Any,
        *,
        group: Any = None,
        qid: Any = None,
        sample_weight: Any = None,
        base_margin: Any = None,
        eval_set: Sequence[tuple[Any, Any]] | None = None,
        eval_group: Sequence[Any] | None = None,
        eval_qid: Sequence[Any] | None = None,
        verbose: int | bool | None = False,
        xgb_model: Model | xgboost.XGBModel | None = None,
        sample_weight_eval_set: Sequence[Any] | None = None,
        base_margin_eval_set: Sequence[Any] | None = None,
        feature_weights: Any = None,
    ) -> Self:
        """``qid`` gives each row's query, in any order. A column of that name in X does too."""
        if group is not None or eval_group is not None:
            raise ValueError("group is not supported. Pass qid, with each row's query.")
        evals = eval_samples(
            eval_set,
            sample_weight_eval_set=sample_weight_eval_set,
            base_margin_eval_set=base_margin_eval_set,
            eval_qid=eval_qid,
        )
        train = Sample(X, y, sample_weight, base_margin, qid)
        return self._fit(train, evals, verbose, xgb_model, feature_weights)

    def score(self, X: Any, y: Any, *, qid: Any = None) -> float:
        """The last ``eval_metric``, or else the objective's own."""
        sample = _with_queries(Sample(X, y, qid=qid))
        names, custom = split_metrics(self.eval_metric, by_query=True)
        metrics = Metrics(names, frozenset({"X"}), custom, output_margin=False)
        measure = functools.partial(ranking, self.get_xgb_params(), metrics)
        return self._score(measure, sample.X, y=y, qid=sample.qid)

    def _matrix(self, client: Client, sample: Sample, feature_weights: Any = None) -> DaskDMatrix:
        return super()._matrix(client, _with_queries(sample), feature_weights)


def _with_queries(sample: Sample) -> Sample:
    if QID in getattr(sample.X, "columns", ()):
        qid = sample.X[QID] if sample.qid is None else sample.qid
        return replace(sample, X=sample.X.drop(columns=QID), qid=qid)
    if sample.qid is None:
        raise DataError(
            "Ranking needs each row's query. Pass qid, and eval_qid for eval_set, or give X a "
            "column named qid."
        )
    return sample


class _Forest(Estimator):
    @also_by_position
    def __init__(
        self,
        *,
        learning_rate: float | None = 1,
        subsample: float | None = 0.8,
        colsample_bynode: float | None = 0.8,
        reg_lambda: float | None = 1e-5,
        coll_cfg: Config | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            learning_rate=learning_rate,
            subsample=subsample,
            colsample_bynode=colsample_bynode,
            reg_lambda=reg_lambda,
            coll_cfg=coll_cfg,
            **kwargs,
        )

    def get_xgb_params(self) -> dict[str, Any]:
        return super().get_xgb_params() | {"num_parallel_tree": super().get_num_boosting_rounds()}

    def get_num_boosting_rounds(self) -> int:
        return 1

    def _request(
        self, client: Client, dtrain: DaskDMatrix, evals: list[DaskDMatrix], model: Model | None
    ) -> Request:
        if self.early_stopping_rounds is not None or self.callbacks is not None:
            raise NotImplementedError(
                "A forest is one round, so it takes no early_stopping_rounds or callbacks. Use a "
                "boosted estimator with num_parallel_tree."
            )
        return super()._request(client, dtrain, evals, model)


class DaskXGBRFRegressor(_Forest, DaskXGBRegressor):  # type: ignore[misc]
    """A random forest of ``n_estimators`` trees, with the parameters of ``DaskXGBRegressor``."""


class DaskXGBRFClassifier(_Forest, DaskXGBClassifier):  # type: ignore[misc]
    """A random forest of ``n_estimators`` trees, with the parameters of ``DaskXGBClassifier``."""
