"""What the boosting loop trains: one model for ``train``, or one for each fold for ``cv``."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import xgboost
from xgboost.callback import TrainingCallback

from dask_boost._protocol.events import Scores, Snapshot
from dask_boost._worker import device
from dask_boost._worker.boosting.allreduce import intercept
from dask_boost._worker.boosting.full_width import FullWidthBooster
from dask_boost._worker.boosting.metrics import History, merged
from dask_boost._worker.boosting.snapshots import RoundSeeding, Snapshots
from dask_boost._worker.boosting.spec import BoostResult, RankSpec
from dask_boost._worker.plugin import BoostWorkerPlugin

FOLD_SETS = ("train", "test")
"""The names of a fold's two matrices, as in the table of ``xgboost.cv``."""


class Models(abc.ABC):
    """The boosters that one rank trains in step, and the shards that it trains them on."""

    def __init__(self, plugin: BoostWorkerPlugin, rank: RankSpec) -> None:
        self.history: History = {}
        self._plugin, self._rank, self._spec = plugin, rank, rank.boost

    @abc.abstractmethod
    def before_training(self) -> int:
        """Call that hook of the callbacks, restore any snapshot, and return the next round."""

    @abc.abstractmethod
    def for_callbacks(self) -> Any:
        """Return what a callback is given as the model."""

    @abc.abstractmethod
    def update(self, epoch: int) -> None:
        """Add a round to each booster."""

    @abc.abstractmethod
    def evaluate(self) -> Scores:
        """Return the latest round's scores, which are the same on every rank."""

    @abc.abstractmethod
    def apply_settings(self) -> None:
        """Make the parameters that callbacks have set take effect now, on all ranks together."""

    @abc.abstractmethod
    def snapshot_if_due(self, rounds: int, has_room: Callable[[int], bool]) -> Snapshot | None:
        """Return a snapshot after so many rounds, if it is time for one. Only rank 0 calls this."""

    @abc.abstractmethod
    def after_training(self) -> None:
        """Call that hook of the callbacks."""

    @abc.abstractmethod
    def result(self, stopped_early: bool) -> BoostResult:
        """Return what the client needs. This runs after the rank has left the communicator."""

    def most_bytes(self, rounds: int) -> float:
        """Return a bound on the memory that the boosters take after so many rounds."""
        return math.inf

    def _dmatrices(self, matrix: str) -> list[xgboost.DMatrix]:
        shard = self._plugin.store[matrix].shard
        assert shard is not None
        return shard.dmatrices

    def _new_booster(
        self, shards: Sequence[xgboost.DMatrix], model: xgboost.Booster | None
    ) -> xgboost.Booster:
        """Make a booster that trains on the first shard, and caches predictions for them all."""
        params = self._spec.params | {"nthread": self._rank.nthread, "device": self._rank.device}
        if model is None and self._spec.objective is None:
            params |= intercept(params, shards[0])
        booster = xgboost.Booster(params, list(shards), model_file=model)
        device.check_device_used(booster, self._rank.device, self._plugin.title)
        return booster

    def _update(self, booster: xgboost.Booster, shard: xgboost.DMatrix, epoch: int) -> None:
        """Add a round. A Python objective never sees an empty shard, which a fold can leave."""
        objective, nothing = self._spec.objective, np.empty((0, self._spec.outputs), np.float32)
        is_skipped = objective and not shard.num_row()
        booster.update(
            shard, epoch, fobj=(lambda *_: (nothing, nothing)) if is_skipped else objective
        )


class SingleModel(Models):
    """The model of ``train``, with its eval sets and its snapshots."""

    def __init__(self, plugin: BoostWorkerPlugin, rank: RankSpec) -> None:
        super().__init__(plugin, rank)
        (self._train,) = self._dmatrices(self._spec.train)
        self._evals = [(self._dmatrices(matrix)[0], name) for matrix, name in self._spec.evals]
        self._shards = [self._train, *(shard for shard, _ in self._evals)]
        self._booster = self._new_booster(self._shards, self._spec.model)
        self._spec.column_map.schema.record_on(self._booster)

    def before_training(self) -> int:
        spec, rank = self._spec, self._rank
        for callback in spec.callbacks:
            self._call_hook(callback, "before_training")
        self.apply_settings()
        self._snapshots = Snapshots(self._booster, spec.callbacks)
        if spec.resumption:
            self.history = self._snapshots.restore(spec.resumption, rank.device)
            settings = {"nthread": rank.nthread, "max_cached_hist_node": spec.cached_nodes}
            self._booster.set_param(settings)
        self._seeding = RoundSeeding(self._booster) if spec.takes_snapshots else None
        return spec.resumption.state.rounds if spec.resumption else 0

    def for_callbacks(self) -> xgboost.Booster:
        column_map, constraints = self._spec.column_map, self._spec.constraints
        if column_map.kept is None:
            return self._booster
        return FullWidthBooster(self._booster, lambda narrow: column_map.widen(narrow, constraints))

    def update(self, epoch: int) -> None:
        if self._seeding:
            self._seeding.before_round()
        self._update(self._booster, self._train, epoch)

    def evaluate(self) -> Scores:
        return self._spec.metrics.evaluate(self._booster, self._evals)

    def apply_settings(self) -> None:
        # XGBoost does this lazily and with all ranks, so it must not fall to one rank's snapshot.
        self._booster.num_boosted_rounds()

    def snapshot_if_due(self, rounds: int, has_room: Callable[[int], bool]) -> Snapshot | None:
        is_required = self._spec.snapshots_last_round and rounds == self._spec.rounds
        is_due = self._spec.takes_snapshots and (self._snapshots.is_due or is_required)
        if is_due and has_room(self._snapshots.callback_bytes):
            return self._snapshots.take(rounds, self.history)
        return None

    def most_bytes(self, rounds: int) -> float:
        return self._snapshots.most_model_bytes(rounds)

    def after_training(self) -> None:
        for callback in self._spec.callbacks:
            self._call_hook(callback, "after_training")
        # A callback may have set another device.
        device.check_device_used(self._booster, self._rank.device, self._plugin.title)

    def result(self, stopped_early: bool) -> BoostResult:
        # Opening a model of a GPU starts CUDA, which the client may lack and should be spared.
        self._booster.set_param({"device": "cpu"})
        return BoostResult(self._booster.reset(), self.history)

    def _call_hook(self, callback: TrainingCallback, hook: str) -> None:
        """Call a hook that returns the model, and go on with whichever model it returns."""
        model = getattr(callback, hook)(model=self.for_callbacks())
        if not isinstance(model, xgboost.Booster):
            raise TypeError(f"{type(callback).__name__}.{hook} must return the model.")
        if isinstance(model, FullWidthBooster):
            self._booster = model.narrow
        elif self._spec.column_map.kept is None:
            self._booster = model
        else:
            self._booster = self._new_booster(self._shards, self._spec.column_map.narrow(model))


class FoldModels(Models):
    """The models of ``cv``. They grow in step, so that they can stop together."""

    def __init__(self, plugin: BoostWorkerPlugin, rank: RankSpec) -> None:
        super().__init__(plugin, rank)
        shards = self._dmatrices(self._spec.train)
        self._pairs = list(zip(shards[::2], shards[1::2], strict=True))
        self._boosters = [self._new_booster(pair, None) for pair in self._pairs]
        self._packed = PackedBoosters(self._boosters)
        self._columns: list[tuple[str, str]] = []
        """The table's sets and metrics in the order of ``xgboost.cv``: built-in ones first."""

    def before_training(self) -> int:
        for callback in self._spec.callbacks:
            callback.before_training(self.for_callbacks())
        return 0

    def for_callbacks(self) -> Any:
        return self._packed

    def update(self, epoch: int) -> None:
        for booster, (train, _) in zip(self._boosters, self._pairs, strict=True):
            self._update(booster, train, epoch)

    def evaluate(self) -> Scores:
        by_fold = [
            self._spec.metrics.built_in_and_custom(booster, list(zip(pair, FOLD_SETS, strict=True)))
            for booster, pair in zip(self._boosters, self._pairs, strict=True)
        ]
        self._columns = [(name, m) for part in by_fold[0] for name in part for m in part[name]]
        return _mean_and_deviation([merged(*parts) for parts in by_fold])

    def apply_settings(self) -> None:
        """Do nothing: without snapshots, no rank uses a booster unless all do."""

    def snapshot_if_due(self, rounds: int, has_room: Callable[[int], bool]) -> None:
        """Take none, so that after an interruption ``cv`` starts again from round 0."""

    def after_training(self) -> None:
        for callback in self._spec.callbacks:
            callback.after_training(self.for_callbacks())

    def result(self, stopped_early: bool) -> BoostResult:
        has_best = stopped_early and self._packed.attr("best_iteration")
        rounds = self._packed.best_iteration + 1 if has_best else None
        table = {
            f"{name}-{metric}-{statistic}": [
                pair[i] for pair in self.history[name][metric][:rounds]
            ]
            for name, metric in self._columns
            for i, statistic in enumerate(("mean", "std"))
        }
        return BoostResult(table=table)


class PackedBoosters:
    """What a callback of ``cv`` is given as the model, as in ``xgboost.cv``.

    It sets attributes and parameters on every fold's booster, and reads them from the first.
    """

    def __init__(self, boosters: list[xgboost.Booster]) -> None:
        self._boosters = boosters

    def set_attr(self, **attributes: Any) -> None:
        for booster in self._boosters:
            booster.set_attr(**attributes)

    def set_param(self, params: Any, value: Any = None) -> None:
        for booster in self._boosters:
            booster.set_param(params, value)

    def attr(self, key: str) -> str | None:
        return self._boosters[0].attr(key)

    def num_boosted_rounds(self) -> int:
        return self._boosters[0].num_boosted_rounds()

    @property
    def best_iteration(self) -> int:
        return self._boosters[0].best_iteration

    @property
    def best_score(self) -> float:
        return self._boosters[0].best_score


def _mean_and_deviation(by_fold: list[Scores]) -> Scores:
    def over_folds(name: str, metric: str) -> tuple[float, float]:
        values = [scores[name][metric] for scores in by_fold]
        return float(np.mean(values)), float(np.std(values))

    return {name: {m: over_folds(name, m) for m in by_fold[0][name]} for name in FOLD_SETS}
