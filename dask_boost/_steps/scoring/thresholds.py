"""The step of ``thresholds``: counts the rows on either side of many thresholds.

The ranks first agree on the thresholds, which are quantiles of the predictions. Each then adds up
its rows between those, so every count is exact.
"""

from __future__ import annotations

import functools

import numpy as np
import pandas as pd

from dask_boost._steps.context import FitContext
from dask_boost._steps.scoring.ranks import Rank, ScoreSpec, divide_rows, on_ranks, with_margins
from dask_boost._worker.boosting.allreduce import allreduce_sum, quantiles
from dask_boost._worker.boosting.auc import binary_labels, labels_of_output
from dask_boost._worker.boosting.scorer import comparable_predictions

_LEVELS = (1 - np.cos(np.linspace(0, np.pi, 450))) / 2
"""The quantiles to take, of the positive rows and of the negative ones.

They crowd towards both ends, where a rare class or a costly mistake has the threshold chosen.
"""
_ROUND_PROBABILITIES = (np.arange(1, 100) / 100).astype(np.float32)
"""Thresholds are float32 as predictions are, so the two compare alike in any precision."""
_Counts = tuple[np.ndarray, np.ndarray]
"""Some thresholds, and the sums of the rows below the first, between each two, and from the last.

The sums are the positive weight, the negative weight, and the weighted predictions.
"""


def count_at_thresholds(
    context: FitContext, spec: ScoreSpec, given: np.ndarray | None
) -> list[pd.DataFrame]:
    """Return a table for each of the model's outputs, at the ``given`` thresholds or at its own."""
    work = functools.partial(_count_outputs, given)
    return [_table(*counts) for counts in on_ranks(context, spec, divide_rows(context), work)[0]]


def _table(thresholds: np.ndarray, sums: np.ndarray) -> pd.DataFrame:
    positive, negative, predicted = sums[:, 1:]
    false_negatives, true_negatives = sums[:2, :-1].cumsum(axis=1)
    table = pd.DataFrame(
        {
            "threshold": thresholds,
            "tp": positive[::-1].cumsum()[::-1],
            "fp": negative[::-1].cumsum()[::-1],
            "fn": false_negatives,
            "tn": true_negatives,
        }
    )
    weight = pd.Series(positive + negative)
    return table.assign(
        precision=table.tp / (table.tp + table.fp),
        recall=table.tp / (table.tp + table.fn),
        fpr=table.fp / (table.fp + table.tn),
        f1=2 * table.tp / (2 * table.tp + table.fp + table.fn),
        weight=weight,
        mean_prediction=predicted / weight,
        mean_label=positive / weight,
    )


# On the workers


def _count_outputs(given: np.ndarray | None, rank: Rank) -> list[_Counts]:
    margins = rank.margins(rank.check_memory())
    predictions = comparable_predictions(rank.scorer.treeless, with_margins({}, margins))
    predictions = predictions.reshape(margins.shape)
    weights = rank.fields["weight"][:, 0] if "weight" in rank.fields else np.float32(1)
    counts = []
    for output, scores in enumerate(predictions.T):
        rank.attempt.check()
        labels = binary_labels(*labels_of_output(rank.fields["label"], output, margins.shape[1]))
        thresholds = _spread_over(scores, labels) if given is None else given
        places = thresholds.searchsorted(scores, "right")
        sums = [
            np.bincount(places, values.astype(float) * weights, len(thresholds) + 1)
            for values in (labels, 1 - labels, scores)
        ]
        counts.append((thresholds, allreduce_sum(sums)))
    return counts if rank.number == 0 else []


def _spread_over(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return thresholds from the least score to the greatest.

    They go by rows and not by weights, whose sums would be rounded otherwise on another cluster.
    """
    is_positive = labels > 0.5
    found = np.append(*(quantiles(scores, side, _LEVELS) for side in (is_positive, ~is_positive)))
    found = found[~np.isnan(found)]  # As are those of a side that has no rows.
    are_probabilities = 0 <= found.min() <= found.max() <= 1
    return np.union1d(found, _ROUND_PROBABILITIES if are_probabilities else []).astype(np.float32)
