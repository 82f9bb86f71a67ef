"""The step of ``evaluate``: scores a model on a matrix's raw rows, and builds no shard.

Each rank predicts its rows' margins block by block. A model without trees then takes those as its
base margins, which has XGBoost compute the metrics as it does after a round.
"""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import Any

import xgboost
from xgboost.collective import Config

from dask_boost._blocks.block import FEATURES
from dask_boost._collective.communicator import CommunicatorSpec
from dask_boost._config import Limits
from dask_boost._steps.boost import choose_ranks
from dask_boost._steps.context import FitContext
from dask_boost._steps.margins import MarginModel
from dask_boost._steps.transfer import finish_with_blocks, rows_by_worker
from dask_boost._worker.boosting.allreduce import allreduce_max
from dask_boost._worker.boosting.custom_metric import CustomMetric
from dask_boost._worker.boosting.fields_only import FieldsOnly
from dask_boost._worker.boosting.metrics import Evaluator, Metrics
from dask_boost._worker.plugin import BoostWorkerPlugin
from dask_boost._worker.rows import Rows

SCORED = "data"
"""The name of the eval set in ``Metrics``."""


@dataclass(frozen=True)
class ScoreSpec:
    """What all ranks are asked to compute."""

    model: MarginModel
    scorer: bytes
    """The saved model without its trees, for one column."""
    params: dict[str, Any]
    metrics: Metrics


@dataclass(frozen=True)
class _RankSpec:
    """What one rank is asked to do."""

    score: ScoreSpec
    rows: Rows
    total_rows: int
    limits: Limits
    communicator: CommunicatorSpec | None


def score(context: FitContext, spec: ScoreSpec) -> dict[str, float]:
    """Return the metrics over all rows of ``context.train``."""
    session = context.session
    workers = session.workers[: 1 if context.model_spec.one_rank else None]
    shares = {w: rows for w, rows in rows_by_worker(context, workers).items() if rows.count}
    with context.timed("scoring"), session.progress("scoring", context.train.count, "rows"):
        communicator = choose_ranks(context, list(shares), Config())
        ranks = {
            worker: _RankSpec(spec, rows, context.train.count, context.limits, communicator)
            for worker, rows in shares.items()
        }
        scores = session.run("scoring", _score_task, ranks)[0]
    finish_with_blocks(context, None)
    return scores


# On the workers


def _score_task(plugin: BoostWorkerPlugin, rank: _RankSpec) -> dict[str, float]:
    spec, rows = rank.score, rank.rows
    attempt = plugin.check_attempt(rows.attempt_id)
    side_values = sum(width for name, width in rows.widths.items() if name != FEATURES)
    gathered = rank.total_rows if spec.metrics.custom else 0
    plugin.memory(rank.limits).check_scoring(rows.count, gathered, spec.model.outputs, side_values)
    params = spec.params | {"nthread": attempt.spec.nthread, "validate_parameters": False}
    scorer = xgboost.Booster(params, model_file=bytearray(spec.scorer))
    matrix = FieldsOnly(rows.count, {})
    rows.set_info(plugin, matrix)

    def as_given(metric: CustomMetric) -> CustomMetric:
        has_margins = "base_margin" in rows.pieces
        matrix.set_info(base_margin=rows.whole(plugin, "base_margin") if has_margins else [])
        return metric

    with contextlib.ExitStack() as stack:
        # The ranks join first, as they would time out while one is still predicting.
        if rank.communicator:
            stack.enter_context(plugin.joined(rank.communicator, on_gpu=False))
        matrix.set_info(base_margin=spec.model.margins(plugin, rows, "scoring"))
        evaluator = Evaluator(spec.metrics, as_given)
        built_in, custom = evaluator.scores(scorer, matrix, SCORED)
        allreduce_max(0)  # XGBoost may report a failed exchange only at the next one.
    return built_in | custom
