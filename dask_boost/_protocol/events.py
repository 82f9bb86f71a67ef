"""The events of a fit.

A worker's events take one road: ``EventSender`` batches them to the scheduler plugin, where the
client polls for them. The client adds events of its own, and passes all to its listeners.
"""

from __future__ import annotations

import pickle
from dataclasses import dataclass, replace
from typing import Any

import xgboost

from dask_boost._model.column_map import ColumnMap
from dask_boost._model.rounds import Rounds
from dask_boost._model.unseen import Unseen
from dask_boost._planning.plan import Plan
from dask_boost._views import counted

Scores = dict[str, dict[str, Any]]
"""A round's scores, by eval set and metric: numbers, or in ``cv`` pairs of mean and deviation."""
History = dict[str, dict[str, list[Any]]]
"""The score after each round, by eval set and metric."""
CallbackChanges = dict[str, dict[str, bytes]]
"""What callbacks have changed in themselves, by callback and attribute.

Each entry is a pickled pair: whether the attribute was changed in place, and its value.
"""


@dataclass(frozen=True)
class PhaseStarted:
    """A phase has started, which has ``total`` rows, partitions or rounds to get through."""

    phase: str
    total: int
    unit: str
    done: int = 0
    """How much of the total earlier attempts have done."""


@dataclass(frozen=True)
class Advanced:
    """A worker has got through ``amount`` more of a phase's total."""

    worker: str
    phase: str
    amount: int


@dataclass(frozen=True)
class PhaseFinished:
    """The current phase has finished. ``Advanced`` events for it may still arrive."""


@dataclass(frozen=True)
class Planned:
    """The attempt has chosen the plan that it will follow."""

    plan: Plan


@dataclass(frozen=True)
class Subject:
    """What the rounds that follow train, such as "fold 2 of 5", and a note on their scores."""

    label: str
    note: str | None = None


@dataclass(frozen=True)
class Spilled:
    """A worker has started to write its blocks to disk, because they have outgrown its RAM."""

    worker: str


@dataclass(frozen=True)
class DiskUsed:
    """The size of a worker's spill files has changed."""

    worker: str
    nbytes: int


@dataclass(frozen=True)
class Round:
    """A round of boosting has finished. The first has the number 0."""

    number: int
    scores: Scores


@dataclass(frozen=True)
class Draw:
    """A sample that a fit with a working set has drawn."""

    round: int
    """The first round that is trained on it."""
    rows: int
    certain_rows: int
    """Those of the rows that mattered so much that their chance was 1."""
    seconds: float
    """The time that drawing and binning took."""


@dataclass(frozen=True)
class Encoded:
    """The rows of a matrix that a worker has encoded so far, and their unseen categories."""

    worker: str
    matrix: str
    unseen: Unseen


@dataclass(frozen=True)
class Warned:
    """A worker has a warning for the user, such as one that XGBoost has logged."""

    text: str


@dataclass(frozen=True)
class Notice:
    """Something, such as a restart, that the user is told even with progress turned off."""

    text: str


@dataclass(frozen=True)
class Waiting:
    """What the fit is waiting for, or None once it goes on. ``logged`` is for the log, if any."""

    text: str | None
    logged: str | None = None


@dataclass(frozen=True)
class Polled:
    """The client has polled the scheduler. This comes a few times a second, as a cue to redraw."""


@dataclass(frozen=True)
class Refused:
    """The job does not fit. The text has the numbers and the remedy."""

    text: str
    plan: Plan | None


@dataclass(frozen=True)
class Best:
    """The round that early stopping has chosen."""

    iteration: int
    """Its number in the model, which counts the rounds of any ``xgb_model`` too."""
    round: int
    """Its number in this fit's history."""
    score: float
    eval_set: str
    metric: str


@dataclass(frozen=True)
class Outcome:
    """The rounds are over."""

    asked: int
    done: int
    best: Best | None
    is_best_used: bool = False
    """Whether what the user gets leaves out the rounds after the best."""

    @property
    def stopped_early(self) -> bool:
        return self.done < self.asked

    def __str__(self) -> str:
        if not self.stopped_early:
            return f"Trained all {counted(self.asked, 'round')}.{self.best_text}"
        return f"Stopped early, after {self.done:,} of {self.asked:,} rounds.{self.best_text}"

    @property
    def best_text(self) -> str:
        """A sentence about the best round, with a space before it, or nothing."""
        best = self.best
        if best is None:
            return ""
        score = f"{best.eval_set}-{best.metric} {best.score:.5g}"
        in_model = f" ({best.iteration:,} of the model)" if best.iteration != best.round else ""
        return f" The best is round {best.round:,}{in_model}, with {score}."


@dataclass(frozen=True)
class Ended:
    """The fit has ended, with a description of its error if it failed."""

    error: str | None


Event = (
    PhaseStarted
    | Advanced
    | PhaseFinished
    | Planned
    | Subject
    | Spilled
    | DiskUsed
    | Round
    | Draw
    | Encoded
    | Warned
    | Notice
    | Waiting
    | Polled
    | Refused
    | Outcome
    | Ended
)
"""Anything that the listeners are given."""


@dataclass(frozen=True)
class TrainingState:
    """All that the next round depends on, apart from the trees."""

    rounds: int
    attributes: dict[str, str]
    config: str
    """XGBoost's configuration, with any scheduled learning rate and the random generator."""
    history: bytes
    """The scores so far, pickled."""
    callbacks: CallbackChanges


@dataclass(frozen=True)
class Snapshot:
    """Rank 0's trees and state, from which another attempt can resume.

    It travels with the events, but the client keeps it from the listeners, which may fail.
    """

    since: int
    """The rounds of the fit that earlier snapshots hold. If 0, ``trees`` is the whole model."""
    trees: Rounds
    state: TrainingState
    model: int = 0
    """In ``cv``, the number of the fold."""

    @property
    def rounds(self) -> int:
        """How many rounds the fit had done."""
        return self.state.rounds

    def after(self, earlier: Snapshot) -> Snapshot:
        """Return one snapshot that stands for an earlier one and this one."""
        if self.since == 0:
            return self
        return replace(self, since=earlier.since, trees=earlier.trees + self.trees)

    def history(self) -> History:
        return pickle.loads(self.state.history)

    def booster(self, column_map: ColumnMap) -> xgboost.Booster:
        """Return the whole model, with the columns of the encoded rows."""
        # The XGBoost that wrote a checkpoint may encode category names otherwise than this one.
        has_names = column_map.kept is None and column_map.schema.categories
        booster = self.trees.joined(column_map.stored_categories if has_names else None)
        booster.set_attr(**dict.fromkeys(booster.attributes()) | self.state.attributes)
        return booster

    def in_one_piece(self, column_map: ColumnMap) -> Snapshot:
        """Return this for the ranks to resume from, which may lack the memory to join it."""
        booster = column_map.for_shards(self.booster(column_map))
        return replace(self, trees=Rounds.from_booster(booster))


@dataclass(frozen=True)
class Batch:
    """Some of a worker's events, on their way to the scheduler. They may be sent more than once."""

    worker: str
    start: int
    """How many events the worker has sent in this attempt before these."""
    events: list[Event | Snapshot]


@dataclass(frozen=True)
class Title:
    """What tells a call from others on the dashboard: the function, and its numeric parameters."""

    function: str
    parameters: str = ""


@dataclass(eq=False)
class PhaseProgress:
    """How far a phase has got, as the events so far add up."""

    phase: str
    total: int
    unit: str
    done: int
    is_open: bool = True
