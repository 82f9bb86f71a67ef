"""Reads and checks the user's XGBoost parameters, and renumbers the columns in constraints."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xgboost

from dask_boost._blocks.sparse import MOST_COLUMNS
from dask_boost._model.classes import Classes
from dask_boost._model.column_map import ColumnMap
from dask_boost._model.model_json import learner_config
from dask_boost._model.schema import Schema
from dask_boost._planning.devices import read_device
from dask_boost._planning.job import ModelSpec
from dask_boost._table.dataset import Dataset
from dask_boost._table.view import View
from dask_boost._worker.boosting.auc import MEASURES
from dask_boost.errors import DataError, warn

Parameters = Mapping[str, Any] | Iterable[tuple[str, Any]]
_GREATEST_HESSIANS = {
    "reg:squarederror": 1,
    "reg:logistic": 0.25,
    "binary:logistic": 0.25,
    "multi:softmax": 0.5,
    "multi:softprob": 0.5,
}
"""The largest hessian that one unweighted row can have, for objectives that bound it."""
_DEFAULT_METRICS = {
    "rank:map": "map",
    "rank:ndcg": "ndcg",
    "rank:pairwise": "ndcg",
    "survival:aft": "aft-nloglik",
    "survival:cox": "cox-nloglik",
}
"""XGBoost's default metric by objective, where that metric affects how a fit is run."""
_QUERY_METRICS = ("map", "ndcg", "pre")


@dataclass(frozen=True)
class Params:
    """The XGBoost parameters of one fit, and what follows from them for how it is run."""

    values: dict[str, Any]
    """The user's parameters, without the threads and the device, which are set for each rank."""
    nthread: int | None
    """The most threads to use on each worker, or None for all that it has."""
    device: str | None
    inherited: dict[str, Any]
    """All the settings of ``xgb_model``, which apply unless overridden."""
    replaces_logistic: bool = False
    """Whether ``binary:logistic`` gives way to more classes, as in XGBoost's classifier."""

    @classmethod
    def from_arguments(
        cls, given: Parameters, train: Dataset, model: xgboost.Booster | None
    ) -> Params:
        """Check the user's parameters against the training matrix and any ``xgb_model``."""
        values = as_dict(given)
        nthread = max(int(values.pop(name, 0)) for name in ("nthread", "n_jobs"))
        device, values, outdated = read_device(values)
        if outdated:
            instead = f"Set device={device!r}." if device else "Leave it out."
            warn(f"XGBoost no longer has {' or '.join(outdated)}. {instead}", FutureWarning)
        if values.get("tree_method") == "exact":
            raise ValueError("tree_method='exact' cannot be distributed. Use 'hist' or 'approx'.")
        inherited = settings_of(model) if model else {}
        if train.binned:
            _reconcile_with_quantile_matrix(values, inherited, train)
        return cls(values, nthread if nthread > 0 else None, device, inherited)

    def with_classes(self, classes: Classes) -> Params:
        """Return a copy with ``objective`` and ``num_class`` set to suit the classes, where unset.

        Raises ``DataError`` if the user's own values contradict the classes.
        """
        count, values = len(classes.labels), dict(self.values)
        usual = "multi:softprob" if count > 2 else "binary:logistic"
        if self.replaces_logistic and count > 2 and values.get("objective") == "binary:logistic":
            del values["objective"]
        objective = values.setdefault("objective", self.inherited.get("objective", usual))
        if objective.startswith("multi:"):
            if int(values.setdefault("num_class", count)) != count:
                raise DataError(
                    f"num_class is {values['num_class']}, and the labels have {count} classes. "
                    "Leave num_class unset."
                )
        elif count > 2:
            raise DataError(
                f"The labels have {count} classes, and the objective {objective} is for two "
                "classes. Leave objective unset, or choose multi:softprob."
            )
        return replace(self, values=values)

    @property
    def objective(self) -> str:
        """The objective's name: the user's, or else that of ``xgb_model``, or XGBoost's default."""
        return str(self._get("objective", "reg:squarederror"))

    @property
    def summary(self) -> str:
        """The parameters that are numbers, as text. The dashboard shows it to anyone."""
        numbers = {n: v for n, v in self.values.items() if isinstance(v, int | float | np.number)}
        return ", ".join(
            f"{name}={int(value)}" if float(value).is_integer() else f"{name}={value:.4g}"
            for name, value in numbers.items()
        )

    @property
    def is_linear(self) -> bool:
        return self._get("booster", "") == "gblinear"

    @property
    def tree_method(self) -> str:
        return str(self._get("tree_method", "auto"))

    @property
    def max_bin(self) -> int:
        return int(self._get("max_bin", ModelSpec.max_bin))

    @property
    def learning_rate(self) -> float:
        return float(self.values.get("learning_rate", self._get("eta", 0.3)))

    @property
    def seed(self) -> int:
        return int(self.values.get("random_state", self._get("seed", 0)))

    @property
    def has_vector_leaves(self) -> bool:
        return self._get("multi_strategy", "") == "multi_output_tree"

    @property
    def updates_trees(self) -> bool:
        """Whether the fit changes the trees of an existing model, instead of adding trees."""
        return self._get("process_type", "") == "update"

    @property
    def drops_trees(self) -> bool:
        """Whether this is dart, in which a round changes the weights of earlier trees."""
        drops_one = str(self._get("one_drop", 0)).lower() in ("1", "true")
        return (
            self._get("booster", "") == "dart" or drops_one or float(self._get("rate_drop", 0)) > 0
        )

    @property
    def only_adds_trees(self) -> bool:
        """Whether a round adds trees and leaves the earlier ones as they are."""
        return not (self.is_linear or self.updates_trees or self.drops_trees)

    @property
    def learns_position_bias(self) -> bool:
        """Whether ``lambdarank_unbiased`` is on."""
        return str(self._get("lambdarank_unbiased", 0)).lower() in ("1", "true")

    @property
    def obstacle_to_snapshots(self) -> str | None:
        """The setting that keeps this fit from resuming from a snapshot, or None."""
        if self.learns_position_bias:
            return "lambdarank_unbiased"
        return "process_type='update'" if self.updates_trees else None

    @property
    def metrics(self) -> list[str]:
        """The names in the user's ``eval_metric``, without repeats."""
        named = self.values.get("eval_metric", ())
        return [named] if isinstance(named, str) else list(dict.fromkeys(named))

    @property
    def all_metrics(self) -> list[str]:
        """The metrics that XGBoost will compute: ``xgb_model``'s and the user's, or the default.

        A default that is not in ``_DEFAULT_METRICS`` appears as an empty string.
        """
        named = [*self.inherited.get("eval_metric", ()), *self.metrics]
        if named or str(self.values.get("disable_default_eval_metric")).lower() in ("1", "true"):
            return named
        return [_DEFAULT_METRICS.get(self.objective, "")]

    @property
    def query_metrics(self) -> list[str]:
        """The metrics in ``all_metrics`` that are computed for each query, such as ``ndcg@10``."""
        return [m for m in self.all_metrics if m.rstrip("-").split("@")[0] in _QUERY_METRICS]

    @property
    def metric_settings(self) -> dict[str, Any]:
        """What ``aft-nloglik`` needs again, as setting any other parameter resets its scale."""
        if "aft-nloglik" not in self.all_metrics:
            return {}
        defaults = {"aft_loss_distribution": "normal", "aft_loss_distribution_scale": 1}
        return {"eval_metric": "aft-nloglik"} | {
            n: self._get(n, default) for n, default in defaults.items()
        }

    def model_spec(self, train: View, outputs: int, *, python_objective: bool) -> ModelSpec:
        """Return what the planner needs to know of these parameters, and of ``xgb_model``'s."""
        # A model that was never given this setting reports the largest integer.
        inherited_nodes = int(self.inherited.get("max_cached_hist_node", ModelSpec.cached_nodes))
        cached_nodes = min(inherited_nodes, ModelSpec.cached_nodes)
        return ModelSpec(
            max_bin=self.max_bin,
            matrix_has_max_bin=train.dataset.max_bin is not None,
            max_depth=int(self._get("max_depth", ModelSpec.max_depth)),
            max_leaves=int(self._get("max_leaves", 0)),
            least_leaf_rows=1 if python_objective else self._least_leaf_rows(train),
            lossguide=self._get("grow_policy", "") == "lossguide",
            outputs=outputs,
            vector_leaf=self.has_vector_leaves,
            parallel_trees=int(self._get("num_parallel_tree", 1)),
            samples_by_gradient=self._get("sampling_method", "") == "gradient_based",
            approx=self.tree_method == "approx",
            linear=self.is_linear,
            only_adds_trees=self.only_adds_trees,
            plain_objective=self.objective in _GREATEST_HESSIANS,
            python_objective=python_objective,
            cached_nodes=int(self.values.get("max_cached_hist_node", cached_nodes)),
            sorts_scores=bool(self.query_metrics or MEASURES.keys() & self.all_metrics),
            ranks_queries=self.objective.startswith("rank:"),
        )

    def _get(self, name: str, default: Any) -> Any:
        return self.values.get(name, self.inherited.get(name, default))

    def _least_leaf_rows(self, train: View) -> float:
        """Return the fewest rows that a leaf can have, which bounds the size of a tree.

        ``min_child_weight`` gives such a bound only where a row's hessian is bounded.
        """
        hessian = _GREATEST_HESSIANS.get(self.objective)
        if hessian is None or "weight" in train.table.fields:
            return 1
        hessian *= max(1, float(self._get("scale_pos_weight", 1)))
        return max(1, float(self._get("min_child_weight", 1)) / hessian)


def as_dict(given: Parameters) -> dict[str, Any]:
    """Return parameters, given as a mapping or as pairs, as a dict without those that are None.

    In a list of pairs ``eval_metric`` may come several times, and its values become a list.
    """
    pairs = list(given.items() if isinstance(given, Mapping) else given)
    values = {name: value for name, value in pairs if value is not None}
    metrics = [value for name, value in pairs if name == "eval_metric"]
    if len(metrics) > 1:
        values["eval_metric"] = metrics
    return values


def needing_raw_values(values: Mapping[str, Any]) -> str | None:
    """Return the setting that rules out a ``DaskQuantileDMatrix``, as text, or None."""
    if "refresh" in str(values.get("updater")):
        return f"updater={values['updater']!r}"
    settings = (("tree_method", "approx"), ("booster", "gblinear"))
    return next((f"{n}={value!r}" for n, value in settings if values.get(n) == value), None)


def may_be_binned(values: dict[str, Any], model: xgboost.Booster | None) -> bool:
    """Return whether a quantile matrix will do for these parameters, and to continue a model."""
    inherited = settings_of(model) if model else {}
    continues_dart = model and Params(values, None, None, inherited).drops_trees
    return not (continues_dart or needing_raw_values(inherited | values))


def settings_of(model: xgboost.Booster) -> dict[str, Any]:
    """Return a model's settings by the names of XGBoost's parameters."""

    def values_in(section: Any) -> Iterator[tuple[Any, str]]:
        for name, item in section.items() if isinstance(section, dict) else enumerate(section):
            yield from values_in(item) if isinstance(item, dict | list) else [(name, item)]

    learner = learner_config(model)
    return {
        **dict(values_in(learner)),
        "objective": learner["objective"]["name"],
        "booster": learner["gradient_booster"]["name"],
        "eval_metric": [metric["name"] for metric in learner["metrics"]],
    }


def _reconcile_with_quantile_matrix(
    values: dict[str, Any], inherited: dict[str, Any], train: Dataset
) -> None:
    """Check that the parameters suit a quantile matrix, and add its ``max_bin`` to ``values``."""
    setting = needing_raw_values(inherited | values)
    if setting:
        raise DataError(
            f"{setting} needs raw values, which a DaskQuantileDMatrix does not keep. "
            "Use a DaskDMatrix."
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


def check_constraints(constraints: Mapping[str, Any], schema: Schema) -> None:
    """Raise if the constraints cannot be parsed, or are about a column that the schema lacks."""
    for name, given in constraints.items():
        # XGBoost ignores a column number that is too high in an interaction constraint.
        widest = (
            replace(schema, width=MOST_COLUMNS) if name == "interaction_constraints" else schema
        )
        renumber_constraints({name: given}, ColumnMap(widest, np.zeros(1, np.int32)))


def renumber_constraints(params: Mapping[str, Any], column_map: ColumnMap) -> dict[str, Any]:
    """Return the parameters with constraints renumbered from positions to XGBoost's columns.

    The two differ when the fit leaves out columns of the user's table, or has twins.
    Names are turned into numbers too if XGBoost knows some columns by other names.
    """
    params = dict(params)
    if column_map.kept is None and not column_map.schema.renamed:
        return params
    renumbering = {"monotone_constraints": _monotone, "interaction_constraints": _groups}
    for name, renumber in renumbering.items():
        if len(params.get(name, "")):
            try:
                params[name] = renumber(params[name], column_map)
            except (ValueError, TypeError) as error:
                raise ValueError(f"{name} cannot be used: {error}") from error
    return params


def _monotone(given: Any, column_map: ColumnMap) -> str:
    """Return ``monotone_constraints`` as XGBoost's string, with a sign for each kept column."""
    if isinstance(given, str):
        given = [int(sign) for sign in given.strip("()[] ").split(",") if sign.strip()]
    if isinstance(given, Mapping):
        signs = dict(zip(_positions(given, column_map.schema), given.values(), strict=True))
    elif len(given) > column_map.schema.width:
        raise ValueError(f"it has {len(given)} entries for {column_map.schema.width} columns.")
    else:
        signs = dict(enumerate(given))
    return f"({','.join(str(int(signs.get(p, 0))) for p in column_map.shard_positions.tolist())})"


def _groups(given: Any, column_map: ColumnMap) -> str:
    """Return ``interaction_constraints`` as JSON, with only the kept columns in each group."""
    groups = json.loads(given) if isinstance(given, str) else given
    positions, schema = column_map.shard_positions, column_map.schema
    kept = [np.flatnonzero(np.isin(positions, _positions(g, schema))).tolist() for g in groups]
    # A column that is in no group may still follow itself, and so its twin.
    pairs = column_map.twins.pairs if column_map.twins and groups else []
    return json.dumps([group for group in kept if group] + pairs)


def _positions(columns: Any, schema: Schema) -> list[int]:
    """Return the positions of columns that are given by name or by position."""
    named = {name: position for position, name in enumerate(schema.names or ())}
    positions = [named.get(c, -1) if isinstance(c, str) else int(c) for c in columns]
    for column, position in zip(columns, positions, strict=True):
        if not 0 <= position < schema.width:
            raise ValueError(f"the data has no column {column!r}.")
    return positions
