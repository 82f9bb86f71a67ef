"""One booster in training on a rank, with its shards, its scores and its snapshots."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xgboost
from xgboost.callback import TrainingCallback

from dask_boost._internals import xgboost_native
from dask_boost._model.model_json import learner_config, without_rounds
from dask_boost._protocol.events import Scores, Snapshot
from dask_boost._worker import device
from dask_boost._worker.boosting.allreduce import intercept, outside_communicator
from dask_boost._worker.boosting.earlier import EarlierRounds
from dask_boost._worker.boosting.margins import Margins
from dask_boost._worker.boosting.metrics import Evaluator, History
from dask_boost._worker.boosting.objective import for_round, with_split_gradients
from dask_boost._worker.boosting.snapshots import RoundSeeding, Snapshots
from dask_boost._worker.boosting.spec import ModelResult, RankSpec
from dask_boost._worker.plugin import BoostWorkerPlugin
from dask_boost._worker.store import Shard


class Model:
    """The model of ``train``, or that of one fold. Every rank must make the same calls on it."""

    def __init__(self, plugin: BoostWorkerPlugin, rank: RankSpec, number: int) -> None:
        self._plugin, self._rank, self._spec, self._number = plugin, rank, rank.boost, number
        self._resumption = self._spec.resumptions[number]
        shards = self._first_shards()
        self._dmatrices = [shard.dmatrix for shard in shards]
        self._margins = Margins(shards, only_adds_trees=self._spec.only_adds_trees)
        self.booster = self.new_booster(self._spec.model)
        self._spec.column_map.schema.record_on(self.booster)
        self.earlier = EarlierRounds()
        """The rounds before those of ``booster``, if their margins stand in for them."""
        self._continued = self.booster if self._spec.model else None
        self.history: History = {}
        self.rounds = 0
        """How many rounds of this fit it has."""
        self._evaluator = Evaluator(self._spec.metrics, self._margins.as_given)

    @property
    def may_be_split(self) -> bool:
        """Whether ``start`` may move rounds from ``booster`` to ``earlier``."""
        return self._margins.may_absorb_rounds and bool(self._spec.model or self._resumption)

    def new_booster(self, model: xgboost.Booster | None) -> xgboost.Booster:
        """Make a booster that trains on the first shard, and caches predictions for them all."""
        params = self._spec.params | {"nthread": self._rank.nthread, "device": self._rank.device}
        if model is None and self._spec.objective is None:
            params |= self._intercept(params)
        booster = xgboost.Booster(params, self._dmatrices, model_file=model)
        device.check_device_used(booster, self._rank.device, self._plugin.title)
        return booster

    def replace(self, booster: xgboost.Booster) -> None:
        """Go on with the model that a callback has returned."""
        if booster is not self.booster:
            self.booster = booster
            self.earlier.clear()

    def start(self, callbacks: Sequence[TrainingCallback], *, restores_callbacks: bool) -> None:
        """Restore any snapshot, after ``before_training``. ``callbacks`` are those to save."""
        spec, booster = self._spec, self.booster
        self.apply_settings()
        is_predicted = bool(self._resumption) or booster is self._continued
        self._seed = int(learner_config(booster)["generic_param"]["seed"])
        self.snapshots = Snapshots(booster, self.earlier, callbacks, self._number)
        if resumption := self._resumption:
            self.history = self.snapshots.restore(resumption, self._rank.device, restores_callbacks)
            self.rounds = resumption.state.rounds
            booster.set_param(
                {"nthread": self._rank.nthread, "max_cached_hist_node": spec.cached_nodes}
            )
        self._seeding = RoundSeeding(booster) if spec.takes_snapshots else None
        self._prepare_rows(is_predicted and self._margins.has_model_margins)

    def update(self, epoch: int) -> None:
        """Add a round. A Python objective never sees an empty shard, which a fold can leave."""
        shard, objective = self._dmatrices[0], self._objective(epoch)
        if objective and not shard.num_row():
            objective = self._no_gradients
        if self._seeding:
            self._seeding.before_round()
        if self._spec.callbacks:
            self._margins.before_round(self.booster)
        if objective:
            objective = with_split_gradients(
                self._margins.as_given(objective), self._spec.objective
            )
        self.booster.update(shard, epoch, fobj=objective)
        self._margins.after_round(self.booster)
        self.rounds = epoch + 1

    def evaluate(self) -> tuple[Scores, Scores]:
        """Return the scores of the named metrics and those of the custom metric, separately."""
        built_in, custom = {}, {}
        for name, shard in zip(self._spec.evals, self._dmatrices[1:], strict=True):
            booster = self._margins.scorer(self.booster, shard)
            built_in[name], custom[name] = self._evaluator.scores(booster, shard, name)
        return built_in, custom

    def apply_settings(self) -> None:
        """Make the parameters that callbacks have set take effect now, on all ranks together."""
        # XGBoost does this lazily and with all ranks, so it must not fall to one rank's snapshot.
        self.booster.num_boosted_rounds()

    def snapshot_if_due(self, has_room: Callable[[int], bool], is_leaving: bool) -> Snapshot | None:
        """Return a snapshot if it is time for one, or the attempt ends. Only rank 0 calls this."""
        spec, snapshots = self._spec, self.snapshots
        is_required = is_leaving or (spec.snapshots_last_round and self.rounds == spec.rounds)
        is_due = spec.takes_snapshots and (snapshots.is_due or is_required)
        if is_due and self.rounds > snapshots.rounds and has_room(snapshots.callback_bytes):
            return snapshots.take(self.rounds, self.history)
        return None

    def check_device(self) -> None:
        """Raise if a callback has set another device."""
        device.check_device_used(self.booster, self._rank.device, self._plugin.title)

    def close(self) -> None:
        self._margins.close()

    def result(self) -> ModelResult:
        """Return what the client needs. This runs after the rank has left the communicator."""
        # Opening a model of a GPU starts CUDA, which the client may lack and should be spared.
        self.booster.set_param({"device": "cpu"})
        if self._is_seeded_by_round:
            self.booster.set_param({"seed": self._seed})
        self.booster.reset()
        return ModelResult(self.earlier, self.booster, self.history, self.rounds)

    def _first_shards(self) -> list[Shard]:
        keys, plugin = self._rank.shards[self._number], self._plugin
        margins = plugin.check_attempt(self._rank.attempt_id).margins
        shards = {
            key: replace(plugin.store.shard(key), model_margins=margins.pop(key, None))
            for key in set(keys)
        }
        return [shards[key] for key in keys]

    def _intercept(self, params: dict[str, Any]) -> dict[str, str]:
        """Return ``base_score``, unless XGBoost finds the right one by itself."""
        return intercept(params, self._dmatrices[0])

    def _objective(self, epoch: int) -> Callable[..., Any] | None:
        return for_round(self._spec.objective, epoch)

    def _prepare_rows(self, has_margins: bool) -> None:
        """Replace the booster's rounds by their margins, which the shards may have come with."""
        rounds = self.booster.num_boosted_rounds() if self.may_be_split else 0
        if rounds and has_margins:
            self._split(rounds)
            self._margins.start_from_model_margins()
        elif rounds:
            self._margins.absorb(self._split(rounds))
        if self._is_seeded_by_round:  # The booster now counts its rounds from another start.
            self.booster.set_param({"seed": xgboost_native.seed_after_rounds(self._seed, rounds)})

    @property
    def _is_seeded_by_round(self) -> bool:
        return bool(int(learner_config(self.booster)["generic_param"]["seed_per_iteration"]))

    def _no_gradients(self, *_: object) -> tuple[np.ndarray, np.ndarray]:
        nothing = np.empty((0, self._spec.outputs), np.float32)
        return nothing, nothing

    def _split(self, rounds: int) -> xgboost.Booster:
        """Move the first rounds to ``earlier``, and return them.

        The booster changes in place, because callbacks may have views of it.
        """
        booster = self.booster
        total, config = booster.num_boosted_rounds(), booster.save_config()

        def parts() -> tuple[xgboost.Booster, bytearray]:
            self.earlier.add(first := booster[:rounds])
            rest = booster[rounds:] if rounds < total else without_rounds(booster)
            rest.set_attr(**booster.attributes())
            return first, rest.save_raw()

        first, rest = outside_communicator(parts)
        booster.load_model(rest)
        booster.load_config(config)
        return first
