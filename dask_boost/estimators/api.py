"""The five public estimators. Pickles name this module, so they stay in it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import dask
import numpy as np
import xgboost
from distributed import Client
from xgboost.collective import Config

from dask_boost._blocks.queries import QID
from dask_boost._client.given_model import Model
from dask_boost._client.matrix import DaskDMatrix, view_of
from dask_boost._client.request import Request
from dask_boost._input import in_memory
from dask_boost._model.classes import Classes
from dask_boost._positional import also_by_position
from dask_boost._prediction.request import Prediction, as_classifier
from dask_boost.errors import DataError
from dask_boost.estimators._base import Asked, Estimator, Rounds, Sample, eval_samples
from dask_boost.estimators._metrics import split_metrics
from dask_boost.estimators._score import R2, Accuracy, Ranking


class DaskXGBRegressor(Estimator, xgboost.XGBRegressor):  # type: ignore[misc]
    """A scikit-learn regressor that trains XGBoost across a Dask cluster, out of core.

    It takes the parameters of ``xgboost.XGBRegressor``, and adds these.

    Parameters
    ----------
    storage : {"auto", "memory", "disk"}
        Where workers keep their rows. ``"auto"`` is memory where they fit.
    checkpoint, max_restarts, working_set, workers, coll_cfg : optional
        As in ``train``.
    client_callbacks : list of TrainingCallback, optional
        Callbacks that run in this process, once for each round. A clone shares them, and a pickle
        leaves them out.

    Attributes
    ----------
    client : distributed.Client
        Dask's default client, unless another is assigned.
    report_ : Report
        The report of the latest fit.

    Examples
    --------
    >>> import dask.array as da
    >>> X = da.random.default_rng(0).random((1000, 4), chunks=(250, 4))
    >>> model = dask_boost.DaskXGBRegressor(n_estimators=10).fit(X, X[:, 0])
    >>> model.score(X, X[:, 0])
    0.99...
    """

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the coefficient of determination, R², of the predictions for ``X``.

        For Dask collections it is computed on the workers.
        """
        return self._score(R2(), X, y=y, sample_weight=sample_weight)


class DaskXGBClassifier(Estimator, xgboost.XGBClassifier):  # type: ignore[misc]
    """A scikit-learn classifier that trains XGBoost across a Dask cluster, out of core.

    Labels may be strings, booleans or any integers, and are saved with the model. Unless an
    ``objective`` is given, two classes get ``binary:logistic`` and more get ``multi:softprob``.

    Parameters
    ----------
    storage, checkpoint, max_restarts, working_set, workers, coll_cfg, client_callbacks : optional
        As in ``DaskXGBRegressor``.
    **params
        Those of ``xgboost.XGBClassifier``.

    Examples
    --------
    >>> import dask.array as da
    >>> X = da.random.default_rng(0).random((1000, 4), chunks=(250, 4))
    >>> model = dask_boost.DaskXGBClassifier(n_estimators=3).fit(X, X[:, 0] > 0.5)
    >>> model.predict_proba(X).compute().shape
    (1000, 2)
    """

    @property
    def classes_(self) -> np.ndarray:
        """The class labels in sorted order, which is the order of ``predict_proba``'s columns."""
        return Classes.from_booster(self.get_booster()).array

    @property
    def n_classes_(self) -> int:
        """The number of classes in the fitted model."""
        return len(self.classes_)

    @n_classes_.setter
    def n_classes_(self, count: int) -> None:
        """Ignore the value, which XGBoost's ``load_model`` assigns. The getter reads the model."""

    def predict_proba(
        self,
        X: Any,
        validate_features: bool = True,
        base_margin: Any = None,
        iteration_range: Rounds = None,
        *,
        device: str | None = None,
        as_frame: bool = False,
    ) -> Any:
        """Return the probability of each class for each row, with columns in ``classes_`` order.

        The result is a lazy array for a Dask collection, and a NumPy array for data in memory. With
        ``as_frame``, a frame gives a frame with its index, whose columns are ``classes_``. The
        other arguments are as in ``predict``.
        """
        asked = Asked("probabilities", iteration_range, validate_features, device, as_frame)
        return self._predict(asked, X, base_margin)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy of the predictions for ``X``: the weighted share that equal ``y``.

        For Dask collections it is computed on the workers.
        """
        return self._score(Accuracy(), X, y=y, sample_weight=sample_weight)

    def _matrix(
        self, client: Client, kind: type[DaskDMatrix], sample: Sample, feature_weights: Any = None
    ) -> DaskDMatrix:
        matrix = super()._matrix(client, kind, sample, feature_weights)
        view_of(matrix, "X").read_label_as_classes()
        return matrix

    def _request(
        self, client: Client, dtrain: DaskDMatrix, evals: list[DaskDMatrix], model: Model | None
    ) -> Request:
        request = super()._request(client, dtrain, evals, model)
        request = replace(request, params=replace(request.params, replaces_logistic=True))
        return request if request.train.table.has_classes else request.with_classes(Classes((0, 1)))

    def _prediction(self, asked: Asked, X: Any) -> Prediction:
        prediction = super()._prediction(asked, X)
        if asked.result not in ("predictions", "probabilities"):
            return prediction
        return as_classifier(prediction, labels=asked.result == "predictions")


class DaskXGBRanker(Estimator, xgboost.XGBRanker):  # type: ignore[misc]
    """A scikit-learn style ranker that trains XGBoost across a Dask cluster, out of core.

    No query is ever split between workers, so ``allow_group_split`` has no effect.

    Parameters
    ----------
    storage, checkpoint, max_restarts, coll_cfg, client_callbacks : optional
        As in ``DaskXGBRegressor``.
    **params
        Those of ``xgboost.XGBRanker``. ``objective`` must be a name, not a function.

    Examples
    --------
    >>> import dask.array as da
    >>> X = da.random.default_rng(0).random((1000, 4), chunks=(250, 4))
    >>> grades, queries = (3 * X[:, 0]).astype(int), da.arange(1000, chunks=250) // 10
    >>> model = dask_boost.DaskXGBRanker(n_estimators=3).fit(X, grades, qid=queries)
    >>> model.score(X, grades, qid=queries) > 0.99
    True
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
            raise ValueError(
                "A ranker takes no function as its objective. Pass it to train as obj instead."
            )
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
        xgb_model: Model | None = None,
        sample_weight_eval_set: Sequence[Any] | None = None,
        base_margin_eval_set: Sequence[Any] | None = None,
        feature_weights: Any = None,
    ) -> Self:
        """Train across the cluster to rank the rows within each query, and return the estimator.

        ``qid`` gives each row's query, and the rows may be in any order. A column of ``X`` named
        ``qid`` does the same, and is not used as a feature. ``eval_qid`` has the queries of each
        pair in ``eval_set``. ``group`` and ``eval_group`` are not supported.

        The other arguments are as in ``DaskXGBRegressor.fit``.
        """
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
        """Return the last ``eval_metric`` on this data, or else the objective's default metric.

        The queries come from ``qid``, or from a column of ``X`` with that name.
        """
        sample = _with_queries(Sample(X, y, qid=qid))
        names, custom = split_metrics(self.eval_metric, by_query=True)
        measure = Ranking(self.get_booster(), self.get_xgb_params(), names, custom)
        return self._score(measure, sample.X, y=y, qid=sample.qid)

    def _matrix(
        self, client: Client, kind: type[DaskDMatrix], sample: Sample, feature_weights: Any = None
    ) -> DaskDMatrix:
        return super()._matrix(client, kind, _with_queries(sample), feature_weights)


def _with_queries(sample: Sample) -> Sample:
    """Return the sample with ``qid`` set, moving it out of ``X`` if it is a column there."""
    if not dask.is_dask_collection(sample.X):
        sample = replace(sample, X=in_memory.table(sample.X, "X"))
    if QID in getattr(sample.X, "columns", ()):
        qid = sample.X[QID] if sample.qid is None else sample.qid
        return replace(sample, X=sample.X.drop(columns=QID), qid=qid)
    if sample.qid is None:
        raise DataError(
            "Ranking needs each row's query. Pass qid, and eval_qid for eval_set, or give X a "
            "column named qid."
        )
    return sample


class _RandomForest(Estimator):
    """The base class of the random forests, which grow all their trees in one boosting round."""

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
        """Return the booster's parameters, with ``n_estimators`` as ``num_parallel_tree``."""
        return super().get_xgb_params() | {"num_parallel_tree": super().get_num_boosting_rounds()}

    def get_num_boosting_rounds(self) -> int:
        """Return 1, as all trees are grown in a single round."""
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


class DaskXGBRFRegressor(_RandomForest, DaskXGBRegressor):  # type: ignore[misc]
    """A random forest regressor that trains across a Dask cluster, out of core.

    It grows ``n_estimators`` trees in one round, so it takes no ``early_stopping_rounds`` or
    ``callbacks``.

    Parameters
    ----------
    storage, checkpoint, max_restarts, working_set, workers, coll_cfg, client_callbacks : optional
        As in ``DaskXGBRegressor``.
    **params
        Those of ``xgboost.XGBRFRegressor``.

    Examples
    --------
    >>> import dask.array as da
    >>> X = da.random.default_rng(0).random((1000, 4), chunks=(250, 4))
    >>> forest = dask_boost.DaskXGBRFRegressor(n_estimators=5).fit(X, X[:, 0])
    >>> len(forest.get_booster().get_dump())
    5
    """


class DaskXGBRFClassifier(_RandomForest, DaskXGBClassifier):  # type: ignore[misc]
    """A random forest classifier that trains across a Dask cluster, out of core.

    It grows ``n_estimators`` trees in one round, so it takes no ``early_stopping_rounds`` or
    ``callbacks``. Its labels are as for ``DaskXGBClassifier``.

    Parameters
    ----------
    storage, checkpoint, max_restarts, working_set, workers, coll_cfg, client_callbacks : optional
        As in ``DaskXGBRegressor``.
    **params
        Those of ``xgboost.XGBRFClassifier``.

    Examples
    --------
    >>> import dask.array as da
    >>> X = da.random.default_rng(0).random((1000, 4), chunks=(250, 4))
    >>> forest = dask_boost.DaskXGBRFClassifier(n_estimators=5).fit(X, X[:, 0] > 0.5)
    >>> forest.classes_.tolist()
    [False, True]
    """
