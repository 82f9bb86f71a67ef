"""The step of ``evaluate``: scores a model on a matrix's raw rows, and builds no shard.

Each rank predicts its rows' margins block by block. A model without trees then takes those as its
base margins, which has XGBoost compute the metrics as it does after a round.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import xgboost
from xgboost.collective import Config

from dask_boost._blocks.block import FEATURES
from dask_boost._collective.communicator import CommunicatorSpec
from dask_boost._steps.boost import choose_ranks
from dask_boost._steps.context import FitContext
from dask_boost._steps.margins import MarginModel
from dask_boost._steps.transfer import finish_with_blocks, rows_by_worker
from dask_boost._worker.attempt import WorkerAttempt
from dask_boost._worker.boosting.allreduce import allreduce_max
from dask_boost._worker.boosting.fields_only import FieldsOnly
from dask_boost._worker.boosting.metrics import Metrics
from dask_boost._worker.boosting.scorer import Scorer
from dask_boost._worker.rows import Rows

SCORED = "data"
"""The name of the eval set in ``Metrics``."""


@dataclass(frozen=True)
class ScoreSpec:
    """What all ranks are asked to compute."""

    model: MarginModel
    treeless: bytes
    """The saved model without its trees, for one column."""
    params: dict[str, Any]
    metrics: Metrics


@dataclass(frozen=True)
class _RankSpec:
    """What one rank is asked to do."""

    score: ScoreSpec
    rows: Rows
    total_rows: int
    communicator: CommunicatorSpec | None


def score(context: FitContext, spec: ScoreSpec) -> dict[str, float]:
    """Return the metrics over all rows of ``context.train``."""
    attempt = context.attempt
    workers = attempt.workers[:1] if context.model_spec.one_rank else attempt.workers
    shares = {w: rows for w, rows in rows_by_worker(context, workers).items() if rows.count}
    with attempt.timed("scoring"), attempt.progress("scoring", context.train.count, "rows"):
        communicator = choose_ranks(attempt, list(shares), Config())
        ranks = {
            worker: _RankSpec(spec, rows, context.train.count, communicator)
            for worker, rows in shares.items()
        }
        scores = attempt.run("scoring", _score_task, ranks)[0]
    finish_with_blocks(context, None)
    return scores


# On the workers


def _score_task(attempt: WorkerAttempt, rank: _RankSpec) -> dict[str, float]:
    spec, rows = rank.score, rank.rows
    side_values = sum(width for name, width in rows.widths.items() if name != FEATURES)
    gathered = rank.total_rows if spec.metrics.custom else 0
    needed = attempt.memory.check_scoring(rows.count, gathered, spec.model.outputs, side_values)
    params = spec.params | {"nthread": attempt.nthread, "validate_parameters": False}
    treeless = xgboost.Booster(params, model_file=bytearray(spec.treeless))
    matrix = FieldsOnly(rows.count, {})
    rows.set_info(attempt, matrix)

    @contextlib.contextmanager
    def as_given() -> Iterator[None]:
        has_margins = "base_margin" in rows.pieces
        matrix.set_info(base_margin=rows.whole(attempt, "base_margin") if has_margins else [])
        yield

    with contextlib.ExitStack() as stack:
        # The ranks join first, as they would time out while one is still predicting.
        if rank.communicator:
            stack.enter_context(attempt.joined(rank.communicator, on_gpu=False))
        matrix.set_info(base_margin=spec.model.margins(attempt, rows, needed, "scoring"))
        named, custom = Scorer(spec.metrics, SCORED).score_shard(treeless, matrix, as_given())
        allreduce_max(0)  # XGBoost may report a failed exchange only at the next one.
    return named | custom
