"""What the user has asked of a fit."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import xgboost
from distributed import Client
from xgboost.callback import TrainingCallback
from xgboost.collective import Config

from dask_boost.data.narrowing import NO_CONSTRAINTS, constraints_in
from dask_boost.matrix.dataset import Dataset
from dask_boost.planning.job import Trees
from dask_boost.training.params import Params

DEFAULT_RESTARTS = 3


@dataclass(frozen=True)
class Request:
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
    checkpoint: str | os.PathLike[str] | None = None
    max_restarts: int = DEFAULT_RESTARTS

    @property
    def eval_sets(self) -> list[Dataset]:
        return [dataset for dataset, _ in self.evals]

    @property
    def datasets(self) -> set[Dataset]:
        return {self.train, self.train.ref or self.train, *self.eval_sets}

    @cached_property
    def trees(self) -> Trees:
        return self.params.trees(
            self.train,
            self.rounds,
            python_objective=self.objective is not None,
            model_bytes=len(self.model.save_raw()) if self.model else 0,
        )

    @cached_property
    def constraints(self) -> dict[str, Any]:
        """As in XGBoost, those of ``xgb_model`` hold unless the parameters give others."""
        given = {n: value for n, value in self.params.values.items() if n in NO_CONSTRAINTS}
        return (constraints_in(self.model) if self.model else {}) | given
