"""Makes workers the ranks that score a model, and computes its metrics over all rows.

Each rank predicts its rows' margins block by block. A model without trees then takes those as its
base margins, which has XGBoost compute the metrics as it does after a round.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, Generic, TypeVar

import numpy as np
import xgboost
from xgboost import collective

from dask_boost._blocks.block import BY, FEATURES
from dask_boost._collective.communicator import CommunicatorSpec
from dask_boost._steps.boost import choose_ranks
from dask_boost._steps.context import FitContext
from dask_boost._steps.margins import MarginModel
from dask_boost._steps.transfer import finish_with_blocks, rows_by_worker
from dask_boost._worker.attempt import WorkerAttempt
from dask_boost._worker.boosting.allreduce import allreduce_max, outside_communicator
from dask_boost._worker.boosting.fields_only import FieldsOnly
from dask_boost._worker.boosting.metrics import Metrics
from dask_boost._worker.boosting.scorer import Scorer
from dask_boost._worker.rows import Rows

T = TypeVar("T")
Fields = Mapping[str, np.ndarray]
"""The labels, weights and so on of some rows, by the name of the field."""
SCORED = "data"
"""The name of the eval set in ``Metrics``."""
PHASE = "scoring"


@dataclass(frozen=True)
class ScoreSpec:
    """A model, and the metrics that all ranks are asked for."""

    model: MarginModel
    treeless: bytes
    """The saved model without its trees, for one column."""
    params: dict[str, Any]
    metrics: Metrics


@dataclass(frozen=True)
class _RankSpec(Generic[T]):
    """What one rank is asked to do."""

    score: ScoreSpec
    rows: Rows
    counts: dict[str, int]
    """The number of rows of each rank, by its address and in row order."""
    communicator: CommunicatorSpec | None
    work: Callable[[Rank], T]


def score(context: FitContext, spec: ScoreSpec) -> dict[str, float]:
    """Return the metrics over all rows of ``context.train``."""
    return on_ranks(context, spec, divide_rows(context), _score_all)[0]


def divide_rows(context: FitContext) -> dict[str, Rows]:
    """Return the rows of each worker that is to be a rank."""
    attempt = context.attempt
    workers = attempt.workers[:1] if context.model_spec.one_rank else attempt.workers
    return {worker: rows for worker, rows in rows_by_worker(context, workers).items() if rows.count}


def on_ranks(
    context: FitContext, spec: ScoreSpec, shares: Mapping[str, Rows], work: Callable[[Rank], T]
) -> list[T]:
    """Return what ``work`` gives on each rank, while they are joined in a communicator."""
    attempt, counts = context.attempt, {worker: rows.count for worker, rows in shares.items()}
    with attempt.timed(PHASE), attempt.progress(PHASE, context.train.count, "rows"):
        communicator = choose_ranks(attempt, list(shares), collective.Config())
        ranks = {
            worker: _RankSpec(spec, rows, counts, communicator, work)
            for worker, rows in shares.items()
        }
        results = attempt.run(PHASE, _rank_task, ranks)
    finish_with_blocks(context, None)
    return results


# On the workers


class MarginScorer:
    """Scores margins that have been computed already.

    On a rank's own thread, the scores are over the rows that all ranks give in the same call. On
    any other, they are over only the rows that are given.
    """

    def __init__(self, spec: ScoreSpec, nthread: int) -> None:
        params = spec.params | {"nthread": nthread, "validate_parameters": False}
        self.treeless = xgboost.Booster(params, model_file=bytearray(spec.treeless))
        self._metrics = spec.metrics

    def scores(self, fields: Fields, margins: np.ndarray) -> dict[str, float]:
        """Return the metrics by name, with those of any function last."""
        matrix = with_margins(fields, margins)

        @contextlib.contextmanager
        def as_given() -> Iterator[None]:
            matrix.set_info(base_margin=fields.get("base_margin", []))
            yield

        scorer = Scorer(self._metrics, SCORED)
        named, custom = scorer.score_shard(self.treeless, matrix, as_given())
        return named | custom


def with_margins(fields: Fields, margins: np.ndarray) -> xgboost.DMatrix:
    """Return a matrix for which a model without trees gives these margins."""

    def matrix() -> xgboost.DMatrix:
        return FieldsOnly(len(margins), {**fields, "base_margin": margins})

    return outside_communicator(matrix) if collective.is_distributed() else matrix()


class Rank:
    """A worker's share of the rows that are scored, and its place among the other ranks."""

    def __init__(self, attempt: WorkerAttempt, spec: _RankSpec[Any]) -> None:
        self.attempt, self.spec, self.rows = attempt, spec.score, spec.rows
        self.workers = list(spec.counts)
        self.number = self.workers.index(attempt.worker.address)
        self.starts = [0, *accumulate(spec.counts.values())]
        """The number of each rank's first row among the scored ones, followed by their count."""
        self.scorer = MarginScorer(spec.score, attempt.nthread)
        self._field_names = sorted(spec.rows.pieces.keys() - {FEATURES, BY})

    @cached_property
    def fields(self) -> Fields:
        return {name: self.rows.whole(self.attempt, name) for name in self._field_names}

    def check_memory(self, copies: int = 0, gathered: int | None = None) -> int:
        """Return the bytes that scoring the rows takes, or raise if the worker lacks them.

        The work holds so many further ``copies`` of the margins and fields. A custom metric is
        given ``gathered`` rows at once, or by default those of all ranks.
        """
        side_values = sum(self.rows.widths[name] for name in self._field_names)
        gathered = self.starts[-1] if gathered is None else gathered
        return self.attempt.memory.check_scoring(
            self.rows.count,
            gathered if self.spec.metrics.custom else 0,
            self.spec.model.outputs,
            side_values,
            copies,
        )

    def margins(self, still_needed: int) -> np.ndarray:
        """Predict the rows, given what ``check_memory`` has returned."""
        return self.spec.model.margins(self.attempt, self.rows, still_needed, PHASE)


def _rank_task(attempt: WorkerAttempt, spec: _RankSpec[T]) -> T:
    rank = Rank(attempt, spec)
    with contextlib.ExitStack() as stack:
        # The ranks join first, as they would time out while one is still predicting.
        if spec.communicator:
            stack.enter_context(attempt.joined(spec.communicator, on_gpu=False))
        result = spec.work(rank)
        allreduce_max(0)  # XGBoost may report a failed exchange only at the next one.
    return result


def _score_all(rank: Rank) -> dict[str, float]:
    margins = rank.margins(rank.check_memory())
    return rank.scorer.scores(rank.fields, margins)
