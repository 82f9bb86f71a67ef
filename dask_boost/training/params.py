"""Reads the user's XGBoost parameters."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from dask_boost.errors import DataError, DeviceError
from dask_boost.matrix.dataset import Dataset
from dask_boost.planning.job import Trees

Parameters = Mapping[str, Any] | Iterable[tuple[str, Any]]
_GREATEST_HESSIANS = {
    "reg:squarederror": 1,
    "reg:logistic": 0.25,
    "binary:logistic": 0.25,
    "multi:softmax": 0.5,
    "multi:softprob": 0.5,
}


@dataclass(frozen=True)
class Params:
    values: dict[str, Any]
    """Without those that are set for each rank."""
    nthread: int | None
    """None is all that a worker has."""

    @classmethod
    def of(cls, given: Parameters, train: Dataset) -> Params:
        values = _as_dict(given)
        nthread = max(int(values.pop(name, 0)) for name in ("nthread", "n_jobs"))
        if (device := values.get("device", "cpu")) != "cpu":
            raise DeviceError(f"device is {device!r}, and only 'cpu' is supported. Leave it unset.")
        if values.get("tree_method") == "exact":
            raise ValueError("tree_method='exact' cannot be distributed. Use 'hist' or 'approx'.")
        if str(values.get("objective")).startswith("rank:"):
            raise NotImplementedError("Ranking objectives are not supported.")
        if train.binned:
            _fit_to_bins(values, train)
        return cls(values, nthread if nthread > 0 else None)

    @property
    def updates_trees(self) -> bool:
        return self.values.get("process_type") == "update"

    def trees(
        self, train: Dataset, rounds: int, *, python_objective: bool, model_bytes: int
    ) -> Trees:
        values, label = self.values, train.fields.get("label")
        alphas = values.get("quantile_alpha", values.get("expectile_alpha", 0))
        outputs = max(
            int(values.get("num_class", 1)),
            int(values.get("num_target", 1)),
            label.width if label else 1,
            alphas.count(",") + 1 if isinstance(alphas, str) else np.size(alphas),
        )
        linear = values.get("booster") == "gblinear"
        return Trees(
            max_bin=int(values.get("max_bin", Trees.max_bin)),
            max_depth=int(values.get("max_depth", Trees.max_depth)),
            max_leaves=int(values.get("max_leaves", 0)),
            least_leaf_rows=1 if python_objective else _least_leaf_rows(values, train),
            lossguide=values.get("grow_policy") == "lossguide",
            outputs=outputs,
            vector_leaf=values.get("multi_strategy") == "multi_output_tree",
            parallel_trees=int(values.get("num_parallel_tree", 1)),
            rounds=rounds,
            samples_by_gradient=values.get("sampling_method") == "gradient_based",
            approx=values.get("tree_method") == "approx",
            linear=linear,
            one_rank=linear or self.updates_trees or values.get("objective") == "survival:cox",
            plain_objective=_objective(values) in _GREATEST_HESSIANS,
            python_objective=python_objective,
            cached_nodes=int(values.get("max_cached_hist_node", Trees.cached_nodes)),
            initial_model_bytes=model_bytes,
        )


def _objective(values: dict[str, Any]) -> str:
    return values.get("objective", "reg:squarederror")


def _least_leaf_rows(values: dict[str, Any], train: Dataset) -> float:
    """``min_child_weight`` bounds the size of a tree, where a row's hessian is bounded."""
    hessian = _GREATEST_HESSIANS.get(_objective(values))
    if hessian is None or "weight" in train.fields:
        return 1
    hessian *= max(1, float(values.get("scale_pos_weight", 1)))
    return max(1, float(values.get("min_child_weight", 1)) / hessian)


def _as_dict(given: Parameters) -> dict[str, Any]:
    """In a list of pairs, ``eval_metric`` may come several times."""
    pairs = list(given.items() if isinstance(given, Mapping) else given)
    values = {name: value for name, value in pairs if value is not None}
    if len(metrics := [value for name, value in pairs if name == "eval_metric"]) > 1:
        values["eval_metric"] = metrics
    return values


def _fit_to_bins(values: dict[str, Any], train: Dataset) -> None:
    for name, needs_raw in (("tree_method", "approx"), ("booster", "gblinear")):
        if values.get(name) == needs_raw:
            raise DataError(
                f"{name}={needs_raw!r} needs raw values, which a DaskQuantileDMatrix does not "
                "keep. Use a DaskDMatrix."
            )
    if (
        train.max_bin is not None
        and int(values.setdefault("max_bin", train.max_bin)) != train.max_bin
    ):
        raise DataError(
            f"The matrix has max_bin={train.max_bin} and the parameters have "
            f"max_bin={values['max_bin']}. Give it in one place, or make them equal."
        )
    if int(values.get("max_bin", 2)) < 2:
        raise ValueError(f"max_bin is {values['max_bin']!r}. Give an integer of at least 2.")
