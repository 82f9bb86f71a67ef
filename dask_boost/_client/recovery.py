"""Runs the attempts of a fit, and decides after each interruption whether another follows."""

from __future__ import annotations

import pickle
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TypeVar

import xgboost

from dask_boost import _config
from dask_boost._client.report import Recovery
from dask_boost._client.session import FitSession
from dask_boost._model.column_map import ColumnMap
from dask_boost._model.model_json import is_linear, joined
from dask_boost._protocol.events import Notice
from dask_boost._protocol.leases import Interrupted, LossReason, LostWorker, Unreachable, told
from dask_boost._steps.load import SourceChanged
from dask_boost._steps.plan import Preparation
from dask_boost._worker.boosting.metrics import History
from dask_boost._worker.boosting.snapshots import Resumption, Snapshot, State
from dask_boost.errors import BudgetError, DeviceError, TrainingError

T = TypeVar("T")
_WORTH_SPILLING = 0.1
"""After a kill for memory, bins must take this share of the allowance for disk to be a remedy."""


@dataclass
class SnapshotChain:
    pieces: list[bytes] = field(default_factory=list)
    """Models of consecutive rounds. They are joined only if something goes wrong."""
    state: State | None = None

    @property
    def rounds(self) -> int:
        return self.state.rounds if self.state else 0

    def add(self, snapshot: Snapshot) -> None:
        """One that does not follow on, because a message was lost or repeated, is ignored."""
        if snapshot.since == 0:
            self.pieces, self.state = [snapshot.trees], snapshot.state
        elif snapshot.since == self.rounds:
            self.pieces, self.state = [*self.pieces, snapshot.trees], snapshot.state

    def history(self) -> History:
        assert self.state is not None
        return pickle.loads(self.state.history)

    def booster(self, column_map: ColumnMap) -> xgboost.Booster:
        """With the columns that the ranks see."""
        assert self.state is not None
        models = (xgboost.Booster(model_file=bytearray(piece)) for piece in self.pieces)
        booster = next(models)
        # The XGBoost that wrote a checkpoint may have encoded the labels otherwise than this one.
        is_labelled = column_map.kept is None and column_map.schema.categories
        if len(self.pieces) > 1 or (is_labelled and not is_linear(booster)):
            booster = joined(booster, models, column_map.stored_categories if is_labelled else None)
        booster.set_attr(**dict.fromkeys(booster.attributes()) | self.state.attributes)
        return booster

    def resumption(self, column_map: ColumnMap) -> Resumption | None:
        if self.state is None:
            return None
        return Resumption(bytes(self.booster(column_map).save_raw()), self.state)


class Attempts:
    def __init__(self, lease: FitSession, max_restarts: int, progress: SnapshotChain) -> None:
        self.recoveries: list[Recovery] = []
        self.seconds: Counter[str] = Counter()
        """By phase, over all attempts."""
        self._lease, self._max_restarts, self._progress = lease, max_restarts, progress
        self._replacement_seconds = _config.seconds("wait-for-replacement")
        self._prefers_disk = False
        self._interrupted_at: float | None = None

    def run(self, prepare: Callable[[bool], Preparation], work: Callable[[Preparation], T]) -> T:
        """``prepare`` is told whether the shards should be on disk."""
        while True:
            preparation = prepare(self._prefers_disk)
            try:
                with self._lease.attempt(will_restart=len(self.recoveries) < self._max_restarts):
                    if self.recoveries:
                        preparation.drop_sketches()
                    result = work(preparation)
                self.caught_up()
                return result
            except Interrupted as error:
                cause, is_unreachable = str(error), isinstance(error, Unreachable)
            except (BudgetError, SourceChanged, DeviceError) as error:
                if not self.recoveries:
                    raise
                cause = self.recoveries[-1].cause
                raise TrainingError(f"{cause} The fit cannot go on. {error}") from error
            finally:
                self.seconds.update(preparation.seconds)
            self.caught_up()
            self._interrupted_at = time.monotonic()
            if self._lease.losses:
                cause = told(self._lease.losses)
            elif is_unreachable and not self.recoveries:
                raise TrainingError(cause)  # It never worked, so it is the set-up.
            self._restart(cause, preparation)

    def caught_up(self) -> None:
        """The latest recovery, if any, is over."""
        if self._interrupted_at is not None:
            seconds, self._interrupted_at = time.monotonic() - self._interrupted_at, None
            self.recoveries[-1] = replace(self.recoveries[-1], seconds=seconds)

    def _restart(self, cause: str, preparation: Preparation) -> None:
        if killed := [
            loss for loss in self._lease.losses if loss.reason is LossReason.OUT_OF_MEMORY
        ]:
            if not all(self._would_spill(loss, preparation) for loss in killed):
                raise TrainingError(
                    f"{cause} That was while {preparation.phase}, and would happen again. A "
                    "partition, a callback or other work on it takes more than was planned. Use "
                    "smaller partitions, lower boost.memory.fraction, or give the workers more "
                    "memory."
                )
            self._prefers_disk = True
        if len(self.recoveries) >= self._max_restarts:
            raise TrainingError(
                f"{cause} That was while {preparation.phase}, and max_restarts="
                f"{self._max_restarts} allows no further restart. The workers' logs tell why; "
                "raise it if they are expected to come and go."
            )
        self.recoveries.append(Recovery(cause, preparation.phase, self._progress.rounds, 0))
        self._lease.tell(
            Notice(
                f"{cause} Restart {len(self.recoveries)} of at most {self._max_restarts} goes on "
                f"from round {self._progress.rounds}{', with the shards on disk' * bool(killed)}."
            )
        )
        self._lease.wait_for_replacements(self._replacement_seconds)

    def _would_spill(self, loss: LostWorker, preparation: Preparation) -> bool:
        workers = preparation.followed.workers if preparation.followed else ()
        return any(
            worker.address == loss.address
            and preparation.datasets[0].storage == "auto"
            and not self._prefers_disk
            and worker.phases["boosting"].get("bins", 0) >= _WORTH_SPILLING * worker.allowed
            for worker in workers
        )
