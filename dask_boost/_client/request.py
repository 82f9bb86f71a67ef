"""What the user has asked of a fit, and what follows from that before any data is read."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import dask
import xgboost
from distributed import Client
from xgboost.callback import EarlyStopping, TrainingCallback
from xgboost.collective import Config

from dask_boost import _xgboost_version
from dask_boost._blocks.queries import QID
from dask_boost._client.callback_copies import Callbacks, split_callbacks
from dask_boost._client.dry_run import DryRun, Findings
from dask_boost._client.given_model import Model, load_booster
from dask_boost._client.matrix import DaskDMatrix, view_of
from dask_boost._client.params import Parameters, Params, check_constraints, needing_raw_values
from dask_boost._client.runner import DEFAULT_RESTARTS, Runner
from dask_boost._collective.communicator import check_nccl_is_private
from dask_boost._model.classes import Classes
from dask_boost._model.column_map import constraints_in
from dask_boost._model.model_json import NO_CONSTRAINTS
from dask_boost._model.schema import Schema
from dask_boost._planning.devices import DeviceRequest, is_cuda
from dask_boost._planning.job import ModelSpec
from dask_boost._planning.resources import WorkerResources
from dask_boost._planning.working_set import WorkingSet
from dask_boost._protocol.events import Title
from dask_boost._protocol.leases import ShardsName
from dask_boost._session.attempt import FitAttempt
from dask_boost._steps.choose import demand_to_train
from dask_boost._steps.context import FitContext, GivenModel
from dask_boost._steps.folds import Folds
from dask_boost._table.dataset import Dataset
from dask_boost._table.view import View
from dask_boost._worker.boosting.fold_scores import FOLD_SETS
from dask_boost._worker.boosting.metrics import Metrics
from dask_boost._worker.boosting.objective import has_split_gradients
from dask_boost._worker.boosting.scorer import is_exact_in_chunks
from dask_boost.errors import DataError, DeviceError, check_at_least, warn

Evals = Sequence[tuple[DaskDMatrix, str]]
_OVER_ALL_ROWS = ("cox-nloglik", "ams@")


@dataclass(frozen=True)
class Request:
    """The checked arguments of ``train``, ``cv``, ``plan`` or an estimator's ``fit``."""

    client: Client
    params: Params
    train: View
    evals: Sequence[tuple[View, str]]
    rounds: int
    objective: Callable[..., Any] | None = None
    model: xgboost.Booster | None = None
    custom_metric: Callable[..., Any] | None = None
    callbacks: list[TrainingCallback] = field(default_factory=list)
    """Those for the workers. They are the user's own objects, which get their state back."""
    client_callbacks: list[TrainingCallback] = field(default_factory=list)
    collective_config: Config | None = None
    checkpoint: str | os.PathLike[str] | None = None
    max_restarts: int = DEFAULT_RESTARTS
    working_set: WorkingSet = None
    workers: int | None = None
    workers_for_fold: int | None = None
    """How many workers it is to take as one of several folds that run apart."""
    folds: Folds | None = None
    classes: Classes | None = None
    """A classifier's classes, once its labels are read."""
    came_from_gpu: bool = False
    """Whether an estimator was given CuPy or cuDF data, which has since been copied to the host."""
    predicts_with_best: bool = False
    """Whether the caller's predictions will stop at the best round by themselves."""

    @classmethod
    def from_arguments(
        cls,
        client: Client,
        params: Parameters,
        dtrain: DaskDMatrix,
        rounds: int,
        evals: Evals | None,
        objective: Callable[..., Any] | None,
        model: Model | None,
    ) -> Request:
        """Check the arguments that all kinds of fit have. The others are set with ``replace``."""
        train = view_of(dtrain, "dtrain")
        if objective is None and not train.table.fields.keys() & {"label", "label_lower_bound"}:
            raise DataError("dtrain has no label. Pass one to the matrix.")
        booster = None if model is None else load_booster(model, "xgb_model")
        checked = _evals(evals or (), train)
        return cls(
            client,
            Params.from_arguments(params, train.dataset, booster),
            train,
            checked,
            rounds,
            objective,
            booster,
        )

    def __post_init__(self) -> None:
        check_at_least("max_restarts", self.max_restarts, 0)
        if isinstance(self.workers, str | Collection):
            raise TypeError(
                f"workers is {self.workers!r}. Give a number. To name workers, give workers= to "
                "a DaskQuantileDMatrix."
            )
        if self.workers is not None:
            check_at_least("workers", self.workers, 1)
        if not isinstance(self.collective_config, Config | None):
            raise TypeError(
                f"coll_cfg is {self.collective_config!r}. Give an xgboost.collective.Config."
            )
        obstacle = self.params.obstacle_to_snapshots
        if self.checkpoint is not None and obstacle:
            raise ValueError(
                f"XGBoost cannot save a model half way through {obstacle}. Leave checkpoint unset."
            )
        obstacle = self._obstacle_to_working_set if self.working_set is not None else None
        if obstacle:
            raise ValueError(
                f"working_set cannot be used here, because {obstacle}. Leave it unset."
            )
        _check_queries(self.params, self.train, self.scored_sets)

    def with_callbacks(
        self,
        callbacks: Callbacks,
        client_callbacks: Callbacks,
        early_stopping_rounds: int | None,
        maximize: bool | None = None,
    ) -> Request:
        """Return the request with these arguments of ``train``."""
        on_workers, on_client = split_callbacks(callbacks, client_callbacks)
        if early_stopping_rounds:
            on_workers.append(EarlyStopping(rounds=early_stopping_rounds, maximize=maximize))
        return replace(self, callbacks=on_workers, client_callbacks=on_client)

    def with_classes(self, classes: Classes) -> Request:
        """Return the request with the objective and ``num_class`` that these classes call for."""
        return replace(self, params=self.params.with_classes(classes), classes=classes)

    def context(self, attempt: FitAttempt) -> FitContext:
        """Return what the steps of an attempt are given."""
        return FitContext(
            attempt,
            self.train,
            self.eval_sets,
            self.model_spec,
            GivenModel(self.model) if self.model else None,
            self.train.reference,
            self.working_set,
            self.workers,
            self.workers_for_fold,
        )

    def runner(self, function: str, **options: Any) -> Runner:
        """Return a runner whose first attempt asks for the workers that are likely to be needed."""
        rows = f"{self.train.key} {self.folds.subject if self.folds else ''}"
        held, workers = self.train.dataset.held, self.workers or self.workers_for_fold
        shard_format = held.shard_format if held and not self.model else None
        has_cuts = shard_format is not None and shard_format.has_max_bin(self.params.max_bin)
        demand = demand_to_train([self.train, *self.eval_sets], workers, has_cuts=has_cuts)
        return Runner(
            self.client,
            self.datasets,
            Title(function, self.params.summary),
            self.device_request,
            self.params.nthread,
            demand=replace(demand, shards=ShardsName(self.train.dataset.claim_id, rows)),
            workers=self.workers,
            max_restarts=self.max_restarts,
            **options,
        )

    @property
    def earlier_rounds(self) -> int:
        """The rounds of any ``xgb_model``."""
        return self.model.num_boosted_rounds() if self.model else 0

    @property
    def eval_sets(self) -> list[View]:
        return [matrix for matrix, _ in self.evals]

    @property
    def scored_sets(self) -> Sequence[tuple[View, str]]:
        """The matrices that metrics are computed on, and the names of the eval sets."""
        return [(self.train, name) for name in FOLD_SETS] if self.folds else self.evals

    @property
    def datasets(self) -> list[Dataset]:
        """Every data set that the fit uses, including any ``ref``, with the training one first."""
        train = self.train.dataset
        return list(
            dict.fromkeys([train, train.ref or train, *(m.dataset for m in self.eval_sets)])
        )

    @property
    def device_request(self) -> DeviceRequest:
        """The device that the user has named, and whether the data is on a GPU."""
        device, fields = self.params.device, self.train.table.fields.values()
        if self.params.is_linear or self.params.updates_trees:
            if is_cuda(device):
                raise DeviceError(
                    "gblinear and process_type='update' run only on CPUs. Leave device unset."
                )
            device = device or "cpu"
        return DeviceRequest(device, self.came_from_gpu or any(field.is_on_gpu for field in fields))

    def check_early(self) -> None:
        """Raise for any mistake in the arguments that can be found without reading the data."""
        if self.train.dataset.ref and self.train.dataset.ref.closed:
            raise DataError("The ref of dtrain is closed. Keep it open while dtrain is trained on.")
        columns = (self.train.reference or self.train).table
        names = (self.model and Schema.from_booster(self.model).names) or columns.names
        width = self.model.num_features() if self.model else columns.width
        # Constraints may be on the positions of a list, whose length is not yet known.
        if self.model or columns.is_read or not columns.features.may_have_lists:
            check_constraints(self.constraints, Schema(width, tuple(names) if names else None))
        if self.params.updates_trees and self.rounds > self.earlier_rounds:
            raise ValueError(
                f"process_type='update' changes the rounds of xgb_model, which has "
                f"{self.earlier_rounds}, and num_boost_round is {self.rounds}. Pass a model with "
                "at least as many."
            )
        self._check_early_stopping(self._dry_run.metrics)
        if dask.config.get("xgboost.scheduler_address", None):
            warn(
                "The setting xgboost.scheduler_address is ignored. The workers find each other "
                "through Dask's connections, and need no tracker."
            )

    def check_for_gpus(self, workers: Sequence[WorkerResources], has_categories: bool) -> None:
        """Raise if the request cannot be trained on the GPUs of these workers."""
        ranks = workers[:1] if self.reason_for_one_rank else workers
        check_nccl_is_private(ranks)
        lacking = {}
        if not _xgboost_version.CONSTRAINS_VECTOR_LEAVES_ON_GPUS:
            lacking = {"categories": has_categories, "constraints": any(self.constraints.values())}
        if not _xgboost_version.SHARES_VECTOR_LEAVES_AMONG_GPUS:
            lacking["several workers"] = len(ranks) > 1
        for feature, is_used in lacking.items():
            if is_used and self.params.has_vector_leaves:
                raise DeviceError(
                    f"On GPUs, XGBoost {xgboost.__version__} cannot grow multi_output_tree with "
                    f"{feature}. Upgrade it to 3.4, unset multi_strategy, or set device='cpu'."
                )
        for dataset in (matrix.dataset for matrix in (self.train, *self.eval_sets)):
            if dataset.storage == "disk" and not (dataset.binned and self.train.dataset.binned):
                raise DeviceError(
                    "A GPU cannot page the raw values of a DaskDMatrix. Use a DaskQuantileDMatrix, "
                    "leave storage unset, or set device='cpu'."
                )

    def _check_early_stopping(self, metrics: list[str] | None) -> None:
        """Raise if an ``EarlyStopping`` watches a score that will not exist."""
        if any(
            type(callback).__module__ != EarlyStopping.__module__ for callback in self.callbacks
        ):
            return  # A callback of the user's may add any score to the history.
        sets = [name for _, name in self.scored_sets]
        known = None if metrics is None or self.metrics.custom else metrics + self.metrics.withheld
        for callback in (c for c in self.callbacks if isinstance(c, EarlyStopping)):
            if callback.data and callback.data not in sets:
                raise ValueError(
                    f"EarlyStopping has data_name={callback.data!r}. Choose from {sets}."
                )
            if known and callback.metric_name and callback.metric_name not in known:
                raise ValueError(
                    f"EarlyStopping has metric_name={callback.metric_name!r}. Choose from {known}, "
                    "or add it to eval_metric."
                )

    @property
    def metrics(self) -> Metrics:
        by_query = frozenset(
            name for matrix, name in self.scored_sets if QID in matrix.table.fields
        )
        return Metrics(
            self.params.metrics,
            by_query,
            self.custom_metric,
            bool(self.objective),
            self.params.metric_settings,
        )

    @property
    def reason_for_one_rank(self) -> str | None:
        """Why the fit must run on one worker, or None if it need not."""
        if has_split_gradients(self.objective):
            return "an objective with split_grad gives a wrong model on several workers"
        scored = [matrix for matrix, _ in self.scored_sets]
        objective = "" if self.objective else self.params.objective
        return _reason_for_one_rank(self.params, objective, self.train, scored, self.folds)

    @property
    def _obstacle_to_working_set(self) -> str | None:
        """Why the fit cannot boost on samples, or None if it can."""
        params, datasets = self.params, [matrix.dataset for matrix in (self.train, *self.eval_sets)]
        objective = "" if self.objective else params.objective
        if objective.startswith("rank:") or any(
            QID in dataset.table.fields for dataset in datasets
        ):
            return "it draws single rows, and ranking and qid need whole queries"
        if objective == "survival:cox":
            return "survival:cox needs the risk sets of all rows"
        if not params.only_adds_trees:
            return (
                "dart, gblinear and process_type='update' change the rounds that it has summed up"
            )
        if params.tree_method == "exact" or (needing_raw_values(params.inherited | params.values)):
            return "only tree_method='hist' trains on the bins of a sample"
        for metric in params.all_metrics if self.evals else ():
            if metric and not is_exact_in_chunks(metric):
                return f"the metric {metric!r} is unknown, or needs all rows of an eval set at once"
        return None

    @cached_property
    def model_spec(self) -> ModelSpec:
        """What the planner needs to know about the model."""
        return replace(
            self.params.model_spec(
                self.train,
                self._dry_run.outputs,
                python_objective=self.objective is not None,
            ),
            rounds=self.rounds,
            custom_metric=self.custom_metric is not None,
            one_rank=self.reason_for_one_rank is not None,
            may_sample=not (self.folds or self._obstacle_to_working_set),
            initial_model_bytes=len(self.model.save_raw()) if self.model else 0,
        )

    @cached_property
    def _dry_run(self) -> Findings:
        """What XGBoost makes of the parameters, on two rows. It raises if it refuses them."""
        params = self.metrics.for_ranks(self.params.values) | {"max_bin": self.params.max_bin}
        if self.params.device != "cpu":  # The dry run is on a CPU, which may lack these.
            params = {name: value for name, value in params.items() if not _needs_gpu(name, value)}
        widths, has_objective = self.train.table.side_widths, self.objective is not None
        scored = self.scored_sets[0][0].table.side_widths if self.scored_sets else None
        dry_run = DryRun(
            params, self.model, widths, self.train.dataset.binned, has_objective, scored
        )
        if self.train.table.has_classes and self.classes is None:
            # The objective and its outputs depend on the labels, which have yet to be read.
            is_multiclass = self.params.objective.startswith("multi:")
            count = int(params.get("num_class", self.params.inherited.get("num_class", 0))) or 2
            known = {"num_class": count} if is_multiclass else {}
            replace(dry_run, params=params | known | {"base_score": 0.5}).check_settings()
            return Findings(count if is_multiclass else 1)
        return dry_run.run()

    @cached_property
    def constraints(self) -> dict[str, Any]:
        """The constraints on columns. Those of ``xgb_model`` hold unless others are given."""
        given = {n: value for n, value in self.params.values.items() if n in NO_CONSTRAINTS}
        return (constraints_in(self.model) if self.model else {}) | given


def _needs_gpu(name: str, value: Any) -> bool:
    return (name == "sampling_method" and value == "gradient_based") or (
        name == "updater" and "gpu" in str(value)
    )


def _evals(evals: Evals, train: View) -> list[tuple[View, str]]:
    checked: dict[str, View] = {}
    for matrix, name in evals:
        if name in checked:
            raise ValueError(f"Two eval sets are named {name!r}. Give each its own name.")
        checked[name] = view_of(matrix, f"The eval set {name!r}")
        ours, theirs = (view.table.side_widths.get("label", 0) for view in (train, checked[name]))
        if ours and theirs != ours:
            raise DataError(
                f"The eval set {name!r} has {theirs} label columns and dtrain has {ours}. "
                "Give both the same labels."
            )
    return [(matrix, name) for name, matrix in checked.items()]


def _reason_for_one_rank(
    params: Params, objective: str, train: View, scored: Sequence[View], folds: Folds | None
) -> str | None:
    """Return what XGBoost would get wrong on several ranks, mostly without a word, if anything.

    ``objective`` is empty for a Python function.
    """
    if params.is_linear:
        return "gblinear does not add up its gradients across workers"
    if params.tree_method == "exact":
        return "tree_method='exact', which xgb_model has, cannot be distributed"
    if params.updates_trees:
        return "process_type='update' is not reliable on several workers"
    if objective == "survival:cox":
        return "survival:cox needs the risk sets of all rows"
    if objective in ("reg:absoluteerror", "reg:quantileerror"):
        if not _xgboost_version.HAS_EXACT_QUANTILE_LEAVES:
            return f"before 3.4, a leaf of {objective} is the mean of the workers' own quantiles"
        if (
            folds
            and QID in train.table.fields
            and not _xgboost_version.FITS_QUANTILES_WITH_AN_EMPTY_RANK
        ):
            return f"before 3.5, {objective} goes wrong if a fold leaves a worker no rows"
    if objective.startswith("rank:"):
        if QID not in train.table.fields:
            return f"{objective} without qid takes all rows for one query"
        if "weight" in train.table.fields:
            return f"{objective} would scale each worker's weights by their own mean"
        if params.learns_position_bias:
            return "lambdarank_unbiased would learn another position bias on each worker"
    return reason_to_score_on_one_rank(params, scored)


def reason_to_score_on_one_rank(params: Params, scored: Sequence[View]) -> str | None:
    """Return which metric XGBoost would get wrong on several ranks and why, if any."""
    for metric in params.all_metrics if scored else ():
        if metric.startswith(_OVER_ALL_ROWS):
            return f"the metric {metric} needs all rows in order"
    if params.query_metrics and any(QID not in matrix.table.fields for matrix in scored):
        return f"{params.query_metrics[0]} without qid takes all rows for one query"
    return None


def _check_queries(params: Params, train: View, scored: Sequence[tuple[View, str]]) -> None:
    for matrix, name in scored:
        if params.query_metrics and QID in train.table.fields and QID not in matrix.table.fields:
            raise DataError(
                f"dtrain has qid and the eval set {name!r} has none, so "
                f"{params.query_metrics[0]} would take it for one query. Give it qid too."
            )
