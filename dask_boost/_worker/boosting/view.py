"""A rank's model as its callbacks are to see it, while the booster in training is only a part.

It may have other columns: a sparse fit trains on only those that have values, a column with gaps
may have become twins, and a GPU is given bare category codes. It may have fewer rounds: see
``margins``.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import xgboost

from dask_boost._model.model_json import NO_CONSTRAINTS
from dask_boost._model.rounds import GrowingModel
from dask_boost._model.views import CHANGING_METHODS, BoosterView
from dask_boost._worker.boosting.allreduce import outside_communicator

_ABOUT_COLUMNS = {"feature_names", "feature_types", *NO_CONSTRAINTS}
_WHEN_NARROW = "in a sparse fit, on twin columns, or with categories on a GPU"


@dataclass(frozen=True)
class ModelOnRank:
    """What a ``BoosterView`` shows on a worker."""

    model: GrowingModel
    widen: Callable[[xgboost.Booster], xgboost.Booster] | None
    """Adds the columns that the model lacks, if it lacks any."""

    @property
    def booster(self) -> xgboost.Booster:
        return self.model.booster

    def count_rounds(self) -> int:
        return self.model.count

    def whole(self) -> xgboost.Booster:
        widen = self.widen or (lambda booster: booster)
        return outside_communicator(lambda: widen(self.model.joined()))

    def part(self, rounds: Any) -> xgboost.Booster:
        self.count_rounds()  # XGBoost applies new settings with all ranks.
        return BoosterView(
            ModelOnRank(outside_communicator(lambda: self.model.part(rounds)), self.widen)
        )

    def check_change(self, name: str) -> None:
        if name in CHANGING_METHODS:
            raise NotImplementedError(
                f"A callback cannot call {name} on the model {_WHEN_NARROW}, with a working set, "
                "or in a fit that goes on from a model's margins. Call it on model.copy(), or "
                "pass a model to start from as xgb_model."
            )
        if self.widen and name in _ABOUT_COLUMNS:
            raise NotImplementedError(
                f"A callback cannot set {name} {_WHEN_NARROW}. Give constraints in the parameters, "
                "and names and types to the matrix."
            )
