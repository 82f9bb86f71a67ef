"""What XGBoost would get wrong on several ranks, mostly without a word. That runs on one."""

from __future__ import annotations

from collections.abc import Sequence

from dask_boost.data.folds import Folds
from dask_boost.data.queries import QID
from dask_boost.errors import DataError
from dask_boost.matrix.dataset import Dataset
from dask_boost.training.intercept import AVERAGED_BEFORE, XGBOOST
from dask_boost.training.params import Params

_OVER_ALL_ROWS = ("cox-nloglik", "ams@")


def reason_for_one_rank(
    params: Params, objective: str, train: Dataset, scored: Sequence[Dataset], folds: Folds | None
) -> str | None:
    """``objective`` is empty for a Python function."""
    if params.is_linear:
        return "gblinear does not add up its gradients across workers"
    if params.updates_trees:
        return "process_type='update' is not reliable on several workers"
    if objective == "survival:cox":
        return "survival:cox needs the risk sets of all rows"
    if objective in AVERAGED_BEFORE:
        if params.has_vector_leaves and XGBOOST < (3, 4):
            return f"before 3.4, {objective} with multi_output_tree gives NaN on several workers"
        if folds and (QID in train.fields or not folds.shuffle) and XGBOOST < (3, 5):
            return f"before 3.5, {objective} goes wrong if a fold leaves a worker no rows"
    if objective.startswith("rank:"):
        if QID not in train.fields:
            return f"{objective} without qid takes all rows for one query"
        if "weight" in train.fields:
            return f"{objective} would scale each worker's weights by their own mean"
        if params.learns_position_bias:
            return "lambdarank_unbiased would learn another position bias on each worker"
    for metric in params.all_metrics if scored else ():
        if metric.startswith(_OVER_ALL_ROWS):
            return f"the metric {metric} needs all rows in order"
    if params.query_metrics and any(QID not in dataset.fields for dataset in scored):
        return f"{params.query_metrics[0]} without qid takes all rows for one query"
    return None


def check_queries(params: Params, train: Dataset, scored: Sequence[tuple[Dataset, str]]) -> None:
    for dataset, name in scored:
        if params.query_metrics and QID in train.fields and QID not in dataset.fields:
            raise DataError(
                f"dtrain has qid and the eval set {name!r} has none, so "
                f"{params.query_metrics[0]} would take it for one query. Give it qid too."
            )
