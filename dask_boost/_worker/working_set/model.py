"""A model that trains on a working set: a sample of the rows that is drawn every few rounds.

Before each draw, the rounds are taken out of the booster, and added to the stored margins of
all rows. The sample then starts from its margins, so a draw costs the same however many trees there
are. A resumed fit draws its current sample again, from the rounds that came before it.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import xgboost

from dask_boost._blocks import sparse
from dask_boost._model.model_json import learner_config, without_rounds
from dask_boost._model.rounds import Rounds
from dask_boost._protocol.events import Draw
from dask_boost._worker import process
from dask_boost._worker.attempt import WorkerAttempt
from dask_boost._worker.boosting.allreduce import outside_communicator
from dask_boost._worker.boosting.model import Model
from dask_boost._worker.boosting.scorer import EvalScores
from dask_boost._worker.boosting.spec import RankSpec
from dask_boost._worker.store import Shard
from dask_boost._worker.working_set.draw import Drawer
from dask_boost._worker.working_set.importance import Gradients
from dask_boost._worker.working_set.intercept import intercept_of_stream
from dask_boost._worker.working_set.scores import IdleBoosters, ScoredStream, treeless_copies
from dask_boost._worker.working_set.spec import WorkingSetSpec
from dask_boost._worker.working_set.stream import Scratch, Stream


class SampledModel(Model):
    """The model of ``train`` with a working set. Every rank must make the same calls on it."""

    def __init__(self, attempt: WorkerAttempt, rank: RankSpec, spec: WorkingSetSpec) -> None:
        self._working_set, scratch = spec, Scratch(attempt, spec, rank.number)
        self._train, *evals = (Stream(attempt, spec, scratch, n) for n in range(len(spec.streams)))
        self._evals = {
            name: ScoredStream(stream, rank.boost.metrics, name, rank.boost.outputs)
            for name, stream in zip(rank.boost.evals, evals, strict=True)
        }
        self._treeless: IdleBoosters | None = None
        self._factors: np.ndarray | None = None
        """The inverse of the chance of each row in the sample, once there is one."""
        super().__init__(attempt, rank, number=0)

    @property
    def may_be_split(self) -> bool:
        return True

    def update(self, epoch: int) -> None:
        number, rounds_since = divmod(epoch, self._working_set.rounds_per_draw)
        if not rounds_since or self._factors is None:
            self._draw(number, rounds_since)
        super().update(epoch)

    def evaluate(self) -> dict[str, EvalScores]:
        scores, threads = {}, self._working_set.threads
        for name, rows in self._evals.items():
            self.apply_settings()
            self._treeless = self._treeless or outside_communicator(
                lambda: treeless_copies(self.booster, threads)
            )
            scores[name] = rows.scores(self._treeless, self._rounds_since(rows.stream.rounds))
        return scores

    def _first_shards(self) -> list[Shard]:
        """Return one empty row, which tells the booster its columns and outputs."""
        row = np.full((1, self._spec.column_map.width), np.nan, np.float32)
        row = sparse.from_dense(row) if self._train.chunks[0].as_sparse else row
        labels = np.zeros((1, self._train.widths.get("label", 1)))
        arguments = self._spec.column_map.for_xgboost(row) | {"label": labels}
        self._empty_row = outside_communicator(
            lambda: xgboost.DMatrix(**arguments, enable_categorical=True)
        )
        return [Shard(self._empty_row, "", "", False, None, 0, None, "cpu", 0)]

    def _intercept(self, params: dict[str, Any]) -> dict[str, str]:
        return intercept_of_stream(params, self._train)

    def _prepare_rows(self, has_margins: bool) -> None:
        """Get ready to draw. The booster may have rounds by now, from a snapshot or a model."""
        bare = self.booster
        if bare.num_boosted_rounds():
            bare = outside_communicator(lambda: without_rounds(self.booster))
        intercept = bare.predict(self._empty_row, output_margin=True, training=True).ravel()
        settings = learner_config(self.booster)["objective"]
        gradients = Gradients(settings, self._spec.objective and self._at_draw, self._train.columns)
        self._drawer = Drawer(self._working_set, self._train, gradients, intercept)

    def _at_draw(self, margins: np.ndarray, fields: xgboost.DMatrix) -> Any:
        """Call the user's function as of the round with which the current sample starts."""
        function = super()._objective(self.rounds - self.rounds % self._working_set.rounds_per_draw)
        return function and function(margins, fields)

    def _objective(self, epoch: int) -> Callable[..., Any] | None:
        """Return the user's function with its results weighted. It sees the user's own weights."""
        function, factors = super()._objective(epoch), self._factors
        if function is None or factors is None:
            return function

        def weighted(margins: np.ndarray, shard: xgboost.DMatrix) -> tuple[np.ndarray, ...]:
            pair = (np.asarray(part).reshape(len(factors), -1) for part in function(margins, shard))
            return tuple(part * factors[:, None] for part in pair)

        return weighted

    def _draw(self, number: int, rounds_since: int) -> None:
        """Replace the shard by the sample of this number, which has had so many rounds already."""
        spec, start = self._working_set, time.monotonic()
        rounds = self.booster.num_boosted_rounds() - rounds_since
        if rounds:
            self._split(rounds)
        if self._is_seeded_by_round:  # The booster counts its rounds from 0 again.
            self.booster.set_param({"seed": spec.seed + number})
        self._use([])
        trees = outside_communicator(lambda: self.grown.earlier.since(self._train.rounds))
        sample = self._drawer.draw(number, trees)
        dmatrix, self._factors = sample.shard.dmatrix, sample.factors
        if self._spec.objective is None:
            weights = dmatrix.get_weight() if "weight" in self._train.widths else 1
            dmatrix.set_info(weight=weights * sample.factors)
        self._use([sample.shard])
        self._margins.start_from_model_margins()
        if self._rank.number == 0:
            first_round, seconds = number * spec.rounds_per_draw, time.monotonic() - start
            self._attempt.emit(Draw(first_round, sample.total_rows, sample.certain_rows, seconds))

    def _use(self, shards: list[Shard]) -> None:
        key = self._working_set.shard
        held = self._attempt.store[key.matrix]
        held.keep_shards(lambda token, shard: False)
        for shard in shards:
            held.add_shard(key.token, shard)
        self._dmatrices = [shard.dmatrix for shard in shards]
        self._margins.use(shards)
        process.trim()

    def _rounds_since(self, start: int) -> Rounds:
        return outside_communicator(lambda: self.grown.since(start))
