"""Drives one fit from the client."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypedDict

import xgboost
from distributed import Client
from xgboost.callback import TrainingCallback
from xgboost.collective import Config

from dask_boost.cluster.lease import Lease
from dask_boost.data.narrowing import NO_CONSTRAINTS, Narrowing, constraints_in
from dask_boost.matrix.dataset import Dataset
from dask_boost.matrix.loading import forget
from dask_boost.matrix.preparation import Preparation
from dask_boost.planning.job import Trees
from dask_boost.planning.plan import Plan
from dask_boost.training.constraints import narrowed
from dask_boost.training.params import Params
from dask_boost.training.printing import RoundPrinter
from dask_boost.training.rank import Boosting, History, Rank, boost
from dask_boost.training.report import Report

_VARYING = ("model", "Dask's data")


class TrainResult(TypedDict):
    booster: xgboost.Booster
    history: History
    report: Report


@dataclass(frozen=True)
class Fit:
    client: Client
    params: Params
    train: Dataset
    evals: Sequence[tuple[Dataset, str]]
    rounds: int
    objective: Callable[..., Any] | None = None
    model: xgboost.Booster | None = None
    custom_metric: Callable[..., Any] | None = None
    callbacks: list[TrainingCallback] = field(default_factory=list)
    print_period: int = 0
    collective_config: Config = field(default_factory=Config)

    def plan(self) -> Plan:
        with self._prepare() as (_, preparation):
            return preparation.plan()

    def run(self) -> TrainResult:
        with self._prepare() as (lease, preparation):
            plan = preparation.build()
            narrowing = preparation.binning.form.narrowing
            printer = lease.on_event = RoundPrinter(self.print_period)
            with preparation.timed("boosting"):
                ranks = self._ranks(lease, plan, narrowing)
                booster, history = lease.run("boosting", boost, ranks)[0]
            printer.finish()
            report = Report(plan, lease.ask("peaks", lease.id), dict(preparation.seconds))
        booster = narrowing.widen(booster, self._constraints)
        # What suited the workers should not follow the model to wherever it is used next.
        booster.set_param({"nthread": self.params.nthread or 0})
        if plan.max_cached_hist_node != self._trees.cached_nodes:
            booster.set_param({"max_cached_hist_node": self._trees.cached_nodes})
        return {"booster": booster, "history": history, "report": report}

    @contextlib.contextmanager
    def _prepare(self) -> Iterator[tuple[Lease, Preparation]]:
        evals = [dataset for dataset, _ in self.evals]
        with Lease(self.client, self.params.nthread) as lease:
            self._warn_if_capped(lease)
            # After a failure only the binned shards of earlier fits are worth their room.
            disposable = [
                dataset
                for dataset in {self.train, self.train.ref or self.train, *evals}
                if not (dataset.loaded and dataset.loaded.has_shards and self.train.binned)
            ]
            try:
                yield lease, Preparation(lease, self.train, evals, self._trees, self.model)
            except BaseException:
                for dataset in disposable:
                    with contextlib.suppress(Exception):
                        forget(dataset, wait=True)
                raise

    @cached_property
    def _trees(self) -> Trees:
        return self.params.trees(
            self.train,
            self.rounds,
            python_objective=self.objective is not None,
            model_bytes=len(self.model.save_raw()) if self.model else 0,
        )

    @cached_property
    def _constraints(self) -> dict[str, Any]:
        """As in XGBoost, those of ``xgb_model`` hold unless the parameters give others."""
        given = {n: value for n, value in self.params.values.items() if n in NO_CONSTRAINTS}
        return (constraints_in(self.model) if self.model else {}) | given

    def _ranks(self, lease: Lease, plan: Plan, narrowing: Narrowing) -> dict[str, Rank]:
        params = narrowed(self.params.values | self._constraints, narrowing)
        if plan.max_cached_hist_node != self._trees.cached_nodes:
            params["max_cached_hist_node"] = plan.max_cached_hist_node
        boosting = Boosting(
            params,
            self.rounds,
            self.train.state.id,
            [(dataset.state.id, name) for dataset, name in self.evals],
            self.objective,
            self.custom_metric,
            self.callbacks,
            self.model and narrowing.narrow(self.model),
            narrowing,
            self._constraints,
            {name: value for name, value in xgboost.get_config().items() if name != "nthread"},
        )
        addresses = [worker.address for worker in plan.workers]
        communicator = None
        if len(addresses) > 1:
            communicator = lease.call("start_tracker", lease.id, addresses, self.collective_config)
        limits = {worker.address: worker.memory_limit for worker in lease.workers}
        return {
            worker.address: Rank(
                boosting,
                lease.id,
                lease.topic,
                number,
                worker.nthread,
                # Halfway from what is allowed to the limit is still short of being killed.
                (worker.allowed + limits[worker.address]) // 2,
                sum(n for term, n in worker.phases["boosting"].items() if term not in _VARYING),
                communicator,
                self.collective_config,
            )
            for number, worker in enumerate(plan.workers)
        }

    def _warn_if_capped(self, lease: Lease) -> None:
        fewest = min(worker.nthread for worker in lease.workers)
        if self.params.nthread and self.params.nthread > fewest:
            warnings.warn(
                f"nthread={self.params.nthread} is capped at each worker's share of its host's "
                f"cores, which is as low as {fewest}. Leave nthread unset, or start workers with "
                "more threads.",
                stacklevel=6,
            )
