"""Combines the scores of the folds of ``cv``, on the ranks or, for folds in turn, on the client."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from xgboost.callback import EarlyStopping, TrainingCallback

from dask_boost._protocol.events import History, Scores
from dask_boost._worker.boosting.metrics import record
from dask_boost._worker.boosting.scorer import EvalScores

FOLD_SETS = ("train", "test")
"""The names of a fold's two matrices, as in the table of ``xgboost.cv``."""
ScoreTable = dict[str, list[float]]
"""The columns of the table that ``cv`` returns, such as ``test-rmse-mean``."""
_CUSTOM = "custom "
"""Marks the custom metric's scores in a fold's history, as the table has them after the others."""


def record_fold(history: History, scores: dict[str, EvalScores]) -> None:
    """Append one round's scores to the history of one fold."""
    record(history, {name: named for name, (named, _) in scores.items()})
    record(history, {_CUSTOM + name: custom for name, (_, custom) in scores.items()})


def rounds_in(history: History) -> int:
    """Return the number of rounds that a fold has scores for."""
    lengths = (len(values) for metrics in history.values() for values in metrics.values())
    return max(lengths, default=0)


def of_one_fold(history: History, rounds: int) -> History:
    """Return the first rounds of a fold's history, in the form that ``train`` gives one."""
    found: History = {name: {} for name in FOLD_SETS}
    for name, metrics in history.items():
        found[name.removeprefix(_CUSTOM)] |= {
            metric: metrics[metric][:rounds] for metric in metrics
        }
    return found


def over_folds(histories: Sequence[History], epoch: int) -> Scores:
    """Return the mean and the standard deviation of each score of one round."""
    scores: Scores = {name: {} for name in FOLD_SETS}
    for name, metrics in histories[0].items():
        for metric in metrics:
            values = [history[name][metric][epoch] for history in histories]
            scores[name.removeprefix(_CUSTOM)][metric] = (
                float(np.mean(values)),
                float(np.std(values)),
            )
    return scores


def history(histories: Sequence[History], rounds: int) -> History:
    """Return the first rounds' scores over all folds, as callbacks are given them."""
    found: History = {}
    for epoch in range(rounds):
        record(found, over_folds(histories, epoch))
    return found


def table(histories: Sequence[History], rounds: int) -> ScoreTable:
    """Return the table of ``xgboost.cv`` for the first rounds."""
    by_round = [over_folds(histories, epoch) for epoch in range(rounds)]
    columns = [
        (name.removeprefix(_CUSTOM), metric)
        for name, metrics in histories[0].items()
        for metric in metrics
    ]
    return {
        f"{name}-{metric}-{statistic}": [scores[name][metric][i] for scores in by_round]
        for name, metric in columns
        for i, statistic in enumerate(("mean", "std"))
    }


def split_stoppers(
    callbacks: Sequence[TrainingCallback],
) -> tuple[list[TrainingCallback], list[TrainingCallback]]:
    """Return the callbacks for early stopping, which watch the mean of all folds, and the rest."""
    return (
        [callback for callback in callbacks if isinstance(callback, EarlyStopping)],
        [callback for callback in callbacks if not isinstance(callback, EarlyStopping)],
    )


class Replayed(NamedTuple):
    """The scores that ``replay`` has shown to the callbacks, and whether one of them stopped."""

    history: History
    stopped: bool


def replay(
    callbacks: Sequence[TrainingCallback], histories: Sequence[History], model: Any
) -> Replayed:
    """Call ``after_iteration`` for each round that all folds have, until a callback stops."""
    history: History = {}
    for epoch in range(min(map(rounds_in, histories))):
        record(history, over_folds(histories, epoch))
        if any(callback.after_iteration(model, epoch, history) for callback in callbacks):
            return Replayed(history, True)
    return Replayed(history, False)
