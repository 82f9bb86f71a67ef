"""Lets a fit outlive a failed attempt: the model so far, and the decision to go on or give up."""

from __future__ import annotations

import pickle
import time
from collections import defaultdict
from dataclasses import dataclass, field, replace

import xgboost

from dask_boost import _config
from dask_boost._client.report import Recovery
from dask_boost._model.column_map import ColumnMap
from dask_boost._model.model_json import concatenate_models, is_linear, last_round_sizes
from dask_boost._protocol.events import Notice, Snapshot, TrainingState
from dask_boost._protocol.leases import Interrupted, LossReason, LostWorker, Unreachable, describe
from dask_boost._session.session import FitSession
from dask_boost._steps.context import FitContext
from dask_boost._steps.load import ReloadNeeded, SourceChanged
from dask_boost._worker.boosting.metrics import History
from dask_boost._worker.boosting.snapshots import Resumption
from dask_boost.errors import BudgetError, DeviceError, TrainingError

RECOVERABLE = (Interrupted, ReloadNeeded, SourceChanged, BudgetError, DeviceError)
"""The errors that ``Restarts`` decides on. Any other, such as a callback's, ends the fit."""
_WORTH_SPILLING = 0.1
"""After a kill for memory, bins must take this share of the allowance for disk to be a remedy."""


@dataclass
class SnapshotChain:
    """The client's copy of the model so far, put together from rank 0's snapshots."""

    pieces: list[bytes] = field(default_factory=list)
    """Models of consecutive rounds. They are joined only if something goes wrong."""
    state: TrainingState | None = None

    @property
    def rounds(self) -> int:
        """How many rounds of this fit the chain holds."""
        return self.state.rounds if self.state else 0

    def add(self, snapshot: Snapshot) -> None:
        """Append a snapshot, or ignore it if a message was lost or repeated before it."""
        if snapshot.since == 0:
            self.pieces, self.state = snapshot.pieces, snapshot.state
        elif snapshot.since == self.rounds:
            self.pieces, self.state = self.pieces + snapshot.pieces, snapshot.state

    def history(self) -> History:
        """Return the scores of the rounds so far."""
        assert self.state is not None
        return pickle.loads(self.state.history)

    def booster(self, column_map: ColumnMap) -> xgboost.Booster:
        """Return the model so far, with the columns that the ranks see."""
        assert self.state is not None
        models = (xgboost.Booster(model_file=bytearray(piece)) for piece in self.pieces)
        booster = next(models)
        # The XGBoost that wrote a checkpoint may encode category names otherwise than this one.
        has_names = column_map.kept is None and column_map.schema.categories
        if len(self.pieces) > 1 or (has_names and not is_linear(booster)):
            booster = concatenate_models(
                booster, models, column_map.stored_categories if has_names else None
            )
        booster.set_attr(**dict.fromkeys(booster.attributes()) | self.state.attributes)
        return booster

    def tree_nodes(self) -> list[int]:
        """Return the size of each tree in the latest round."""
        return last_round_sizes(xgboost.Booster(model_file=bytearray(self.pieces[-1])))

    def resumption(self, column_map: ColumnMap) -> Resumption | None:
        """Return what the ranks need in order to go on, or None to start from round 0."""
        if self.state is None:
            return None
        return Resumption(bytes(self.booster(column_map).save_raw()), self.state)


@dataclass
class SnapshotChains:
    """The chain of each model by its number, which is 0 in ``train`` and the fold's in ``cv``."""

    by_model: defaultdict[int, SnapshotChain] = field(
        default_factory=lambda: defaultdict(SnapshotChain)
    )
    _latest: int = 0
    _earlier: dict[int, list[SnapshotChain]] | None = None
    """What each chain has been since ``keep_earlier``, oldest first."""

    @property
    def rounds(self) -> int:
        """The rounds of the model that grew last."""
        return self.by_model[self._latest].rounds

    @property
    def total_rounds(self) -> int:
        """The rounds of all models together, which measure the fit's progress."""
        return sum(chain.rounds for chain in self.by_model.values())

    @property
    def most_rounds(self) -> int:
        return max((chain.rounds for chain in self.by_model.values()), default=0)

    def add(self, snapshot: Snapshot) -> None:
        self.by_model[snapshot.model].add(snapshot)
        self._latest = snapshot.model
        if self._earlier is not None:
            chains = self._earlier.setdefault(snapshot.model, [])
            chains.append(replace(self.by_model[snapshot.model]))

    def keep_earlier(self) -> None:
        """Remember from now on what each chain has been, for ``as_of``."""
        self._earlier = {number: [replace(chain)] for number, chain in self.by_model.items()}

    def as_of(self, rounds: int) -> SnapshotChains:
        """Return the latest chains of at most so many rounds."""
        if self._earlier is None:
            return self
        found = SnapshotChains(_latest=self._latest)
        for number, chains in self._earlier.items():
            if within := [i for i, chain in enumerate(chains) if chain.rounds <= rounds]:
                found.by_model[number] = replace(chains[within[-1]])
        return found

    def forget_before(self, rounds: int) -> None:
        """Drop the earlier chains that ``as_of`` needs only for fewer rounds than these."""
        for chains in (self._earlier or {}).values():
            while len(chains) > 1 and chains[1].rounds <= rounds:
                del chains[0]

    def go_back(self, rounds: int) -> None:
        """Become ``as_of(rounds)``, for good."""
        self.by_model, self._earlier = self.as_of(rounds).by_model, None


class Restarts:
    """Decides whether another attempt follows one that failed, and records each restart."""

    def __init__(self, session: FitSession, max_restarts: int, snapshots: SnapshotChains) -> None:
        self.recoveries: list[Recovery] = []
        self.latest_loss = ""
        """What last cost the fit a restart or a worker, which may explain a later error."""
        self.prefers_disk = False
        """Whether shards are to be on disk from now on, because a worker was killed for memory."""
        self._session, self._max_restarts, self._snapshots = session, max_restarts, snapshots
        self._replacement_seconds = _config.seconds("wait-for-replacement")
        self._rounds_at_restart = 0
        self._without_progress = 0
        """The restarts since the last time that an attempt added rounds to the model."""
        self._left_out: set[str] = set()
        """The workers that were silent before the fit had used them."""
        self._source_has_changed = False
        self._interrupted_at: float | None = None

    @property
    def has_more(self) -> bool:
        """Whether ``max_restarts`` allows another restart."""
        return self._without_progress < self._max_restarts

    def retry_or_raise(self, error: Exception, context: FitContext) -> None:
        """Return once another attempt can start, or raise the error that ends the fit."""
        if isinstance(error, Interrupted):
            self._restart(error, context)
        elif isinstance(error, ReloadNeeded) or (
            isinstance(error, SourceChanged) and not self._source_has_changed
        ):
            # The matrix now counts as unread. The next attempt reads it whole, which also shows
            # whether only the order of its rows has changed.
            self._source_has_changed |= isinstance(error, SourceChanged)
            if self._session.lost:  # Loading goes on without a worker, but it is still a restart.
                self._restart(Interrupted(), context)
        elif self.latest_loss:
            raise TrainingError(f"{self.latest_loss} The fit cannot go on. {error}") from error
        else:
            raise error

    def finish_timing(self) -> None:
        """Record how long the latest recovery took, if it was still under way."""
        if self._interrupted_at is not None:
            seconds, self._interrupted_at = time.monotonic() - self._interrupted_at, None
            self.recoveries[-1] = replace(self.recoveries[-1], seconds=seconds)

    def _restart(self, error: Interrupted, context: FitContext) -> None:
        self.finish_timing()
        lost = self._session.lost
        cause = describe(lost) or str(error)
        if isinstance(error, Unreachable) and error.is_lasting and not (lost or self.recoveries):
            raise TrainingError(cause) from None  # It never worked, so the set-up is at fault.
        if killed := [worker for worker in lost if worker.reason is LossReason.OUT_OF_MEMORY]:
            if not all(self._would_spill(worker, context) for worker in killed):
                raise TrainingError(
                    f"{cause} That was while {context.phase}, and would happen again. A partition, "
                    "a callback or other work on it takes more than was planned. Use smaller "
                    "partitions, lower boost.memory.fraction, or give the workers more memory."
                ) from None
            self.prefers_disk = True
        rounds = self._snapshots.rounds
        if self._snapshots.total_rounds > self._rounds_at_restart:
            self._rounds_at_restart, self._without_progress = self._snapshots.total_rounds, 0
        # Leaving out a worker that was never used is no failure, unless it happens again.
        unused = {w.address for w in lost if w.reason is LossReason.UNRESPONSIVE} - self._left_out
        self._left_out |= unused
        is_failure = not lost or len(unused) < len(lost)
        if is_failure and not self.has_more:
            raise TrainingError(
                f"{cause} That was while {context.phase}, and max_restarts={self._max_restarts} "
                "allows no further restart without progress. The workers' logs tell why. Raise "
                "max_restarts if workers may be lost several times before a round is finished."
            ) from None
        self._without_progress += is_failure
        self.latest_loss = cause
        self.recoveries.append(Recovery(cause, context.phase, rounds, 0))
        self._interrupted_at, self._source_has_changed = time.monotonic(), False
        self._session.emit(
            Notice(
                f"{cause} Restart {len(self.recoveries)} goes on "
                f"from round {rounds}{', with the shards on disk' if killed else ''}."
            )
        )
        self._session.wait_for_replacements(self._replacement_seconds)

    def _would_spill(self, killed: LostWorker, context: FitContext) -> bool:
        """Whether putting the shards on disk would free much memory on a worker."""
        if self.prefers_disk or context.train.dataset.storage != "auto" or context.plan is None:
            return False
        return any(
            worker.address == killed.address
            and worker.phases["boosting"].get("bins", 0) >= _WORTH_SPILLING * worker.allowed
            for worker in context.plan.workers
        )
