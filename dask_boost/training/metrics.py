"""Evaluates a round. Every rank gets the same numbers, so all stop at the same round."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import xgboost
from xgboost import collective

Scores = dict[str, dict[str, float]]
"""By eval set, and then by metric."""
History = dict[str, dict[str, list[float]]]


def evaluate(
    booster: xgboost.Booster,
    evals: Sequence[tuple[xgboost.DMatrix, str]],
    custom_metric: Callable[..., Any] | None,
    output_margin: bool,
) -> Scores:
    scores = {}
    for shard, name in evals:
        # XGBoost answers "[0]\tx-rmse:0.5\tx-mae:0.4". The user's name could hold those signs.
        items = booster.eval_set([(shard, "x")]).split("\t")[1:]
        pairs = (item.removeprefix("x-").rpartition(":") for item in items)
        scores[name] = {metric: float(value) for metric, _, value in pairs}
        if custom_metric:
            scores[name] |= _custom(booster, shard, custom_metric, output_margin)
    return scores


def _custom(
    booster: xgboost.Booster,
    shard: xgboost.DMatrix,
    metric: Callable[..., Any],
    output_margin: bool,
) -> dict[str, float]:
    """The mean over ranks, by their rows. The metric never sees an empty shard."""
    rows, local = shard.num_row(), {}
    if rows:
        result = metric(booster.predict(shard, output_margin=output_margin), shard)
        local = dict(result if isinstance(result, list) else [result])
    if not collective.is_distributed():
        return {name: float(value) for name, value in local.items()}
    names = collective.broadcast(list(local), 0)  # Rank 0 always has rows.
    sums = np.array([rows, *(rows * float(local[name]) if rows else 0 for name in names)], float)
    total, *sums = collective.allreduce(sums, collective.Op.SUM).tolist()
    return {name: value / total for name, value in zip(names, sums, strict=True)}
