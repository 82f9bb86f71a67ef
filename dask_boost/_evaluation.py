"""The public ``evaluate``, ``thresholds`` and ``permutation_importance``."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xgboost
from distributed import Client

from dask_boost._blocks.block import BY
from dask_boost._blocks.queries import QID
from dask_boost._client.given_model import Model, load_booster
from dask_boost._client.matrix import DaskDMatrix, view_of
from dask_boost._client.scoring import Scoring
from dask_boost._input.groups import group_column
from dask_boost._model.classes import Classes
from dask_boost._model.model_json import count_classes, count_outputs
from dask_boost._model.schema import Schema
from dask_boost._prediction.request import check_same_missing, rounds_of
from dask_boost._session.connection import for_any_client
from dask_boost._steps.scoring.groups import score_groups
from dask_boost._steps.scoring.importance import permute
from dask_boost._steps.scoring.ranks import score
from dask_boost._steps.scoring.thresholds import count_at_thresholds
from dask_boost.errors import DataError, check_at_least
from dask_boost.estimators._metrics import split_metrics

_MAXIMIZED = ("ams", "auc", "aucpr", "interval-regression-accuracy", "map", "ndcg", "pre")
"""Those of XGBoost's metrics of which more is better."""
_Features = Iterable[Hashable] | Mapping[Hashable, Any]


@for_any_client
def evaluate(
    client: Client,
    model: Model,
    data: DaskDMatrix,
    *,
    metrics: str | Sequence[str] = (),
    custom_metric: Callable[..., Any] | None = None,
    output_margin: bool = False,
    iteration_range: tuple[int, int] | None = None,
    by: Any = None,
) -> Any:
    """Return a model's scores over all rows of a matrix or subset, or for each group of them.

    Parameters
    ----------
    client : distributed.Client or None
        The cluster's client. None is Dask's default one.
    model : Booster, dict, estimator, str or path
        As in ``predict``.
    data : DaskDMatrix
        The rows to score, with their labels.
    metrics : str or list of str
        XGBoost's metrics. By default they are the model's own.
    custom_metric : callable, optional
        As in ``train``.
    output_margin : bool
        Whether ``custom_metric`` is given margins, as it is in a fit whose objective is a function.
    iteration_range : (int, int), optional
        The rounds to use. By default they are those that the model predicts with: all of a
        booster's, and an estimator's up to its ``best_iteration``.
    by : Series, array, DataFrame, str or list of str, optional
        Each row's group, such as its month. A frame groups by all of its columns, and strings name
        kept columns.

    Returns
    -------
    dict or DataFrame
        The scores by the name of the metric. With ``by``, a frame with a row for each group, and a
        column for each metric and for its ``rows`` and ``weight``.

    Examples
    --------
    >>> import dask.array as da
    >>> X = da.random.default_rng(0).random((1000, 4), chunks=(250, 4))
    >>> dtrain = dask_boost.DaskQuantileDMatrix(client, X, X[:, 0])
    >>> out = dask_boost.train(client, {}, dtrain, 10)
    >>> dask_boost.evaluate(client, out, dtrain.subset(X[:, 1] > 0.5), metrics="mae")
    {'mae': 0.00...}
    >>> dask_boost.evaluate(client, out, dtrain, by=X[:, 1] > 0.5).round(2)
           rmse  rows  weight
    False  0.01   ...
    True   0.01   ...
    """
    scoring = _scoring(model, data, iteration_range, metrics, custom_metric, output_margin)
    if by is None:
        return scoring.run(client, "evaluate", score)
    scoring.label_classes()  # Before `kept` has the labels read as numbers.
    column = group_column(_from_kept(data, by))
    grouped = scoring.matrix.with_columns(None, {BY: column})
    try:
        return replace(scoring, matrix=grouped).run(client, "evaluate", score_groups)
    finally:
        grouped.free(wait=False)


@for_any_client
def thresholds(
    client: Client,
    model: Model,
    data: DaskDMatrix,
    *,
    at: float | Sequence[float] | None = None,
    iteration_range: tuple[int, int] | None = None,
) -> pd.DataFrame:
    """Return a classifier's confusion matrix at many thresholds, with its curves and calibration.

    A row counts as positive if its prediction is at least the threshold. The counts are exact, and
    are sums of the rows' weights.

    Parameters
    ----------
    client : distributed.Client or None
        The cluster's client. None is Dask's default one.
    model : Booster, dict, estimator, str or path
        As in ``predict``.
    data : DaskDMatrix
        The rows, with labels that are the model's classes or go from 0 to 1.
    at : float or list of float, optional
        The thresholds. By default they are about a thousand, which are spread over the predictions.
    iteration_range : (int, int), optional
        As in ``evaluate``.

    Returns
    -------
    DataFrame
        A row for each ``threshold``, in rising order, with ``tp``, ``fp``, ``fn``, ``tn``,
        ``precision``, ``recall``, ``fpr`` and ``f1``. The ``weight``, ``mean_prediction`` and
        ``mean_label`` are those of the rows from that threshold up to the next. With several
        classes, there are such rows for each ``class`` against the rest.

    Examples
    --------
    >>> import dask.array as da
    >>> X = da.random.default_rng(0).random((1000, 4), chunks=(250, 4))
    >>> dtrain = dask_boost.DaskQuantileDMatrix(client, X, X[:, 0] > X[:, 1])
    >>> out = dask_boost.train(client, {"objective": "binary:logistic"}, dtrain, 10)
    >>> table = dask_boost.thresholds(client, out, dtrain)
    >>> table.loc[table.threshold == 0.5, ["precision", "recall"]].round(1).values
    array([[1., 1.]])
    """
    given = None if at is None else np.unique(np.asarray(at, np.float32))
    if given is not None and (not len(given) or np.isnan(given).any()):
        raise ValueError(f"at is {at!r}. Give one or more numbers, or leave it unset.")
    # No metric is computed, so none of the model's own may restrict the workers.
    scoring = _scoring(model, data, iteration_range, "rmse")
    if "label" not in scoring.matrix.table.fields:
        raise DataError("The matrix has only bounds, and thresholds need labels from 0 to 1.")
    has_classes = scoring.matrix.table.side_widths["label"] == 1
    classes = Classes.from_booster(scoring.model).labels
    if has_classes and count_outputs(scoring.model) > max(1, count_classes(scoring.model)):
        raise DataError(
            "The model has several outputs for one label, and they are not classes. Give a "
            "classifier."
        )
    step = functools.partial(count_at_thresholds, given=given)
    tables = scoring.run(client, "thresholds", step)
    if len(tables) == 1:
        return tables[0]
    labels = classes if has_classes else range(len(tables))
    by_class = pd.concat(tables, keys=labels, names=["class"])
    return by_class.reset_index("class").reset_index(drop=True)


@for_any_client
def permutation_importance(
    client: Client,
    model: Model,
    data: DaskDMatrix,
    *,
    features: _Features | None = None,
    metric: str | None = None,
    n_repeats: int = 5,
    seed: int = 0,
    custom_metric: Callable[..., Any] | None = None,
    maximize: bool | None = None,
    output_margin: bool = False,
    iteration_range: tuple[int, int] | None = None,
) -> pd.DataFrame:
    """Return how much worse a model scores when each feature is permuted across all rows.

    Parameters
    ----------
    client : distributed.Client or None
        The cluster's client. None is Dask's default one.
    model : Booster, dict, estimator, str or path
        As in ``predict``.
    data : DaskDMatrix
        The rows to score, with their labels. They should be ones that the model has not seen.
    features : list or dict, optional
        The model's columns to permute, by default all. A dict has names for lists of columns, which
        are permuted together. Columns without names go by their numbers.
    metric : str, optional
        One of XGBoost's metrics. By default it is the last of the model's own.
    n_repeats : int
        How often each feature is permuted.
    seed : int
        The seed for the permutations, which depend on nothing else but the number of rows.
    custom_metric : callable, optional
        A function as in ``train``, in place of ``metric``.
    maximize : bool, optional
        Whether a higher score is better. It must be given for a function.
    output_margin, iteration_range : optional
        As in ``evaluate``.

    Returns
    -------
    DataFrame
        A row for each feature, with the ``mean`` and the ``std`` of the loss of score.

    Examples
    --------
    >>> import dask.array as da
    >>> X = da.random.default_rng(0).random((1000, 4), chunks=(250, 4))
    >>> dtrain = dask_boost.DaskQuantileDMatrix(client, X, 2 * X[:, 0] + X[:, 1])
    >>> out = dask_boost.train(client, {}, dtrain, 20)
    >>> dask_boost.permutation_importance(client, out, dtrain)["mean"].round(1).tolist()
    [0.8, 0.4, 0.0, 0.0]
    """
    check_at_least("n_repeats", n_repeats, 1)
    check_at_least("seed", seed, 0)
    if not isinstance(metric, str | None) or (metric and custom_metric):
        raise TypeError("Give one metric: its name as metric, or a function as custom_metric.")
    scoring = _scoring(model, data, iteration_range, metric or (), custom_metric, output_margin)
    if scoring.custom and maximize is None:
        raise ValueError(
            "The metric is a function, so give maximize: True if a higher score is better, and "
            "False if a lower one is."
        )
    positions = _positions_of(features, Schema.from_booster(scoring.model))
    step = functools.partial(
        permute, features=list(positions.values()), repeats=int(n_repeats), seed=int(seed)
    )
    passes = len(positions) * n_repeats
    name, changes = scoring.run(client, "permutation_importance", step, passes)
    if maximize is None:
        maximize = name.partition("@")[0].rstrip("-") in _MAXIMIZED
    losses = 0 - changes if maximize else changes
    index = pd.Index(positions, name="feature", tupleize_cols=False)
    return pd.DataFrame({"mean": losses.mean(axis=1), "std": losses.std(axis=1)}, index)


def _scoring(
    model: Model,
    data: DaskDMatrix,
    iteration_range: tuple[int, int] | None,
    metrics: str | Sequence[str],
    custom_metric: Callable[..., Any] | None = None,
    output_margin: bool = False,
) -> Scoring:
    """Check the arguments that all three have. An estimator gives its own for those not given."""
    matrix, booster = view_of(data, "data"), load_booster(model, "model")
    names = [metrics] if isinstance(metrics, str) else list(metrics)
    functions = [name for name in names if not isinstance(name, str)]
    if functions:
        raise TypeError(
            f"metrics has {functions[0]!r}. Give names, and a function as custom_metric."
        )
    check_same_missing(model, matrix)
    if isinstance(model, xgboost.XGBModel) and not (names or custom_metric):
        _, custom_metric = split_metrics(model.eval_metric, QID in matrix.table.fields)
        output_margin = callable(model.objective)
    start, stop = iteration_range or rounds_of(model)
    return Scoring(booster, matrix, names, custom_metric, (int(start), int(stop)), output_margin)


def _from_kept(data: DaskDMatrix, by: Any) -> Any:
    """Return the kept columns that ``by`` names, or else ``by`` itself."""
    keep = view_of(data, "data").table.keep
    kept = set(keep.meta.columns) if keep else set()
    if isinstance(by, str) and by not in kept:
        raise DataError(
            f"by is {by!r}, and the matrix has not kept such a column. Make it with that column in "
            "keep=, or give the column itself."
        )
    are_names = isinstance(by, list) and 0 < len(by) <= len(kept) and kept.issuperset(map(str, by))
    return data.kept[by] if isinstance(by, str) or are_names else by


def _positions_of(features: _Features | None, schema: Schema) -> dict[Hashable, np.ndarray]:
    """Return the positions of each feature's columns, by its name."""
    known: dict[Hashable, int] = {n: p for p, n in enumerate(schema.names or range(schema.width))}
    if features is None:
        return dict(zip(known, np.arange(schema.width)[:, None], strict=True))
    singles = ((name, [name]) for name in _as_list(features))
    positions = {}
    for name, columns in features.items() if isinstance(features, Mapping) else singles:
        for column in _as_list(columns):
            if not isinstance(column, Hashable) or column not in known:
                raise DataError(
                    f"features has {column!r}, and the model's columns are {list(known)[:20]}. "
                    "Give a list of those, or a dict that has a name for each list of them."
                )
        positions[name] = np.unique([known[column] for column in _as_list(columns)])
    if not (positions and all(map(len, positions.values()))):
        raise DataError("features or one of its lists is empty. Name at least one column in each.")
    return positions


def _as_list(columns: Any) -> list[Any]:
    return list(columns) if pd.api.types.is_list_like(columns) else [columns]
