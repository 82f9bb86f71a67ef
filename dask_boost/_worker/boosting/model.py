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
from dask_boost._model.rounds import GrowingModel
from dask_boost._protocol.events import History, Snapshot
from dask_boost._worker import device
from dask_boost._worker.attempt import WorkerAttempt
from dask_boost._worker.boosting.allreduce import intercept, outside_communicator
from dask_boost._worker.boosting.margins import Margins
from dask_boost._worker.boosting.objective import for_round, with_split_gradients
from dask_boost._worker.boosting.scorer import EvalScores, Scorer
from dask_boost._worker.boosting.snapshots import RoundSeeding, Snapshotter
from dask_boost._worker.boosting.spec import ModelResult, RankSpec
from dask_boost._worker.store import Shard


class Model:
    """The model of ``train``, or that of one fold. Every rank must make the same calls on it."""

    def __init__(self, attempt: WorkerAttempt, rank: RankSpec, number: int) -> None:
        self._attempt, self._rank, self._spec, self._number = attempt, rank, rank.boost, number
        self._resumed_from = self._spec.snapshots[number]
        shards = self._first_shards()
        self._dmatrices = [shard.dmatrix for shard in shards]
        self._margins = Margins(shards, only_adds_trees=self._spec.only_adds_trees)
        self.grown = GrowingModel(self.new_booster(self._spec.model), self._spec.column_map.twins)
        self._spec.column_map.schema.record_on(self.booster)
        self._continued = self.booster if self._spec.model else None
        self.history: History = {}
        self.rounds = 0
        """How many rounds of this fit it has."""
        self._scorers = {name: Scorer(self._spec.metrics, name) for name in self._spec.evals}

    @property
    def booster(self) -> xgboost.Booster:
        return self.grown.booster

    @property
    def may_be_split(self) -> bool:
        """Whether ``start`` may take rounds out of the booster."""
        return self._margins.may_absorb_rounds and bool(self._spec.model or self._resumed_from)

    def new_booster(self, model: xgboost.Booster | None) -> xgboost.Booster:
        """Make a booster that trains on the first shard, and caches predictions for them all."""
        attempt = self._attempt
        params = self._spec.params | {"nthread": attempt.nthread, "device": attempt.device}
        if model is None and self._spec.objective is None:
            params |= self._intercept(params)
        booster = xgboost.Booster(params, self._dmatrices, model_file=model)
        device.check_device_used(booster, attempt.device, attempt.title)
        return booster

    def replace(self, booster: xgboost.Booster) -> None:
        """Go on with the model that a callback has returned."""
        if booster is not self.booster:
            self.grown = GrowingModel(booster, self.grown.twins)

    def start(self, callbacks: Sequence[TrainingCallback], *, restores_callbacks: bool) -> None:
        """Restore any snapshot, after ``before_training``. ``callbacks`` are those to save."""
        spec, booster = self._spec, self.booster
        self.apply_settings()
        is_predicted = bool(self._resumed_from) or booster is self._continued
        self._seed = int(learner_config(booster)["generic_param"]["seed"])
        self.snapshots = Snapshotter(self.grown, callbacks, self._number)
        if self._resumed_from:
            width = spec.column_map.of_shards.width
            self.snapshots.restore(
                self._resumed_from, self._attempt.device, width, restores_callbacks
            )
            self.history, self.rounds = self._resumed_from.history(), self._resumed_from.rounds
            booster.set_param(
                {"nthread": self._attempt.nthread, "max_cached_hist_node": spec.cached_nodes}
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
            objective = with_split_gradients(self._as_given(objective), self._spec.objective)
        self.booster.update(shard, epoch, fobj=objective)
        self._margins.after_round(self.booster)
        self.rounds = epoch + 1

    def evaluate(self) -> dict[str, EvalScores]:
        """Return the scores of each eval set, by its name."""
        scores = {}
        for (name, scorer), shard in zip(self._scorers.items(), self._dmatrices[1:], strict=True):
            booster = self._margins.booster_for(self.booster, shard)
            scores[name] = scorer.score_shard(booster, shard, self._margins.as_given(shard))
        return scores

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
        device.check_device_used(self.booster, self._attempt.device, self._attempt.title)

    def close(self) -> None:
        self._margins.close()

    def result(self) -> ModelResult:
        """Return what the client needs. This runs after the rank has left the communicator."""
        # Opening a model of a GPU starts CUDA, which the client may lack and should be spared.
        self.booster.set_param({"device": "cpu"})
        if self._is_seeded_by_round:
            self.booster.set_param({"seed": self._seed})
        self.booster.reset()
        return ModelResult(self.grown, self.history, self.rounds)

    def _first_shards(self) -> list[Shard]:
        keys, attempt = self._rank.shards[self._number], self._attempt
        shards = {
            key: replace(attempt.store.shard(key), model_margins=attempt.margins.pop(key, None))
            for key in set(keys)
        }
        return [shards[key] for key in keys]

    def _intercept(self, params: dict[str, Any]) -> dict[str, str]:
        """Return ``base_score``, unless XGBoost finds the right one by itself."""
        return intercept(params, self._dmatrices[0])

    def _objective(self, epoch: int) -> Callable[..., Any] | None:
        return for_round(self._spec.objective, epoch)

    def _as_given(self, objective: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap the user's function, so that it finds their ``base_margin`` on the shard."""

        def wrapper(margins: np.ndarray, shard: xgboost.DMatrix) -> Any:
            with self._margins.as_given(shard):
                return objective(margins, shard)

        return wrapper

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
        """Take the first rounds out of the booster, and return them.

        The booster changes in place, because callbacks may have views of it.
        """
        booster = self.booster
        total, config = booster.num_boosted_rounds(), booster.save_config()

        def parts() -> tuple[xgboost.Booster, bytearray]:
            first = booster[:rounds]
            self.grown.set_aside(first)
            rest = booster[rounds:] if rounds < total else without_rounds(booster)
            rest.set_attr(**booster.attributes())
            return first, rest.save_raw()

        first, rest = outside_communicator(parts)
        booster.load_model(rest)
        booster.load_config(config)
        return first
