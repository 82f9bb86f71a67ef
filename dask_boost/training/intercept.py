"""Intercepts that are quantiles of all labels, where XGBoost would average each rank's own."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import xgboost
from packaging.version import Version
from xgboost import collective

from dask_boost.training.across_ranks import greatest, quantiles

XGBOOST = Version(xgboost.__version__).release[:2]
AVERAGED_BEFORE = {"reg:absoluteerror": (3, 4), "reg:quantileerror": (3, 5)}


def levels_in(alphas: Any) -> np.ndarray:
    """``quantile_alpha`` may be a number, a sequence, or the text of either."""
    numbers = re.findall(r"[^\s,()\[\]]+", alphas) if isinstance(alphas, str) else alphas
    return np.array(numbers, np.float32).ravel().astype(float)


def intercept(params: Mapping[str, Any], shard: xgboost.DMatrix) -> dict[str, str]:
    """The parameter that sets it, unless XGBoost or the user gets it right."""
    objective = params.get("objective", "")
    is_averaged = AVERAGED_BEFORE.get(objective, ()) > XGBOOST
    is_estimated = "base_score" not in params and int(params.get("boost_from_average", 1))
    levels = levels_in(params.get("quantile_alpha", ()) if "quantile" in objective else 0.5)
    if not (is_averaged and is_estimated and len(levels) and collective.is_distributed()):
        return {}
    rows, labels, weights = shard.num_row(), shard.get_label(), shard.get_weight()
    targets, is_weighted = greatest([labels.size // max(1, rows), weights.size > 0])
    columns = labels.reshape(rows, targets).T
    found = [quantiles(own, weights if is_weighted else None, levels) for own in columns]
    return {"base_score": str(np.concatenate(found).tolist())}
