"""The step of ``evaluate`` with ``by``: computes every metric for each group of rows.

The margins and labels of a group go to one rank, which scores it alone. So any metric is right, and
the ranks exchange rows once instead of sums for every group. A group that is too large for that
stays where it is, and all ranks score it together.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np
import pandas as pd

from dask_boost._blocks.block import BY, run_starts
from dask_boost._blocks.queries import QID, hashes_in
from dask_boost._input.groups import Group, check_group_count, group_index, number_groups
from dask_boost._steps.context import FitContext
from dask_boost._steps.scoring.ranks import (
    PHASE,
    MarginScorer,
    Rank,
    ScoreSpec,
    divide_rows,
    on_ranks,
)
from dask_boost._worker.attempt import WorkerAttempt
from dask_boost._worker.boosting.allreduce import allreduce_sum, outside_communicator
from dask_boost._worker.exchange import Parcel, exchange
from dask_boost._worker.rows import Rows
from dask_boost.errors import DataError

_MARGINS, _WEIGHT = "margins", "the weight of the group"
_COPIES = 4
"""How often a rank may hold margins and labels while it sorts, sends and receives them."""
_Scores = dict[int, dict[str, float]]
"""The weight and the metrics of some groups, by their numbers."""


def score_groups(context: FitContext, spec: ScoreSpec) -> pd.DataFrame:
    """Return the metrics, rows and weight of each group that the view's field ``BY`` has."""
    shares, sizes = divide_rows(context), Counter[Group]()
    with context.attempt.timed(PHASE):
        for counted in context.attempt.run(PHASE, _count_task, shares):
            sizes.update(counted)
    check_group_count(len(sizes))
    work = functools.partial(_score_groups, dict(sizes.most_common()))
    scores: _Scores = {}
    for of_rank in on_ranks(context, spec, shares, work):
        scores |= of_rank
    groups, rows = zip(*sizes.most_common(), strict=True)
    index = group_index(context.train.table.fields[BY], groups)
    table = pd.DataFrame([scores[number] for number in range(len(groups))], index)
    weights = table.pop(_WEIGHT)
    if not {"rows", "weight"}.isdisjoint(table.columns):
        raise ValueError("With by, the result has its own rows and weight. Rename the metric.")
    table[weights.to_numpy() == 0] = np.nan  # XGBoost would report an error of 0.
    return table.assign(rows=rows, weight=weights).sort_index()


def deal_out(sizes: np.ndarray, starts: Sequence[int]) -> np.ndarray:
    """Return the number of each rank's first group, followed by the number of groups.

    ``sizes`` are in falling order, and ``starts`` are those of ``Rank``. The groups before the
    first rank's are for all together. No rank gets much more than the rows that it has.
    """
    largest = np.diff(starts).min() // 2 if len(starts) > 2 else starts[-1]
    shared = np.count_nonzero(sizes > largest)
    ends = sizes[shared:].cumsum()
    edges = np.array(starts) / starts[-1] * sizes[shared:].sum()
    return shared + ends.searchsorted(edges, "right")


# On the workers


def _count_task(attempt: WorkerAttempt, rows: Rows) -> dict[Group, int]:
    groups, places = _groups_of(attempt, rows)
    if QID in rows.pieces:
        queries = hashes_in(rows.whole(attempt, QID))
        if (run_starts(queries, places) != run_starts(queries)).any():
            raise DataError(
                "by differs within a query, and XGBoost scores whole queries. Give all rows of a "
                "query the same value."
            )
    return dict(zip(groups, np.bincount(places).tolist(), strict=True))


def _groups_of(attempt: WorkerAttempt, rows: Rows) -> tuple[list[Group], np.ndarray]:
    groups, places = number_groups(rows.blocks(attempt, BY))
    return groups, places if rows.order is None else places[rows.order]


def _score_groups(sizes: dict[Group, int], rank: Rank) -> _Scores:
    """Score the groups, which are numbered in the order of ``sizes``, from the largest."""
    attempt, counts = rank.attempt, np.array(list(sizes.values()))
    margins = rank.margins(rank.check_memory(_COPIES, gathered=int(counts[0])))
    groups, places = _groups_of(attempt, rank.rows)
    number_of = {group: number for number, group in enumerate(sizes)}
    numbers = np.array([number_of[group] for group in groups], np.min_scalar_type(len(sizes)))
    rows = _by_group([{**rank.fields, _MARGINS: margins, BY: numbers[places]}])
    del margins, places

    firsts = deal_out(counts, rank.starts).tolist()
    scores = _score_each(attempt, rank.scorer, rows, range(firsts[0]))
    if len(rank.workers) > 1:
        parcels = [_of_groups(rows, *numbers) for numbers in pairwise(firsts)]
        rows = _by_group(exchange(attempt, rank.workers, parcels))
        del parcels

    def alone() -> _Scores:
        own = range(firsts[rank.number], firsts[rank.number + 1])
        return _score_each(attempt, MarginScorer(rank.spec, attempt.nthread), rows, own)

    return scores | outside_communicator(alone)


def _score_each(
    attempt: WorkerAttempt, scorer: MarginScorer, rows: Parcel, numbers: Iterable[int]
) -> _Scores:
    scores = {}
    for number in numbers:
        attempt.check()
        fields = _of_groups(rows, number, number + 1)
        margins, _ = fields.pop(_MARGINS), fields.pop(BY)
        weight = fields["weight"].sum(dtype=float) if "weight" in fields else len(margins)
        scores[number] = scorer.scores(fields, margins) | {_WEIGHT: float(allreduce_sum(weight))}
    return scores


def _by_group(parcels: Sequence[Parcel]) -> Parcel:
    """Join some rows, and sort them by group. Those of one group keep their order."""
    order = np.argsort(np.concatenate([parcel[BY] for parcel in parcels]), kind="stable")
    return {
        name: np.concatenate([parcel[name] for parcel in parcels]).take(order, axis=0)
        for name in parcels[0]
    }


def _of_groups(rows: Parcel, first: int, stop: int) -> Parcel:
    """Return the rows of the groups from ``first`` up to ``stop``, out of sorted ones."""
    start, end = rows[BY].searchsorted(np.array([first, stop], rows[BY].dtype))
    return {name: values[start:end] for name, values in rows.items()}
