"""Gathers values, and computes sums, quantiles and the intercept, over the rows of all ranks.

These use XGBoost's allreduce, so every rank must make the same calls in the same order.
``outside_communicator`` is for the opposite case: work that one rank does by itself.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
import xgboost
from xgboost import collective

from dask_boost import _xgboost_version
from dask_boost._blocks import gpu
from dask_boost._blocks.block import BLOCK_WORDS
from dask_boost._worker import process

T = TypeVar("T")
KEYS = 2**32
"""The number of possible sort keys: one for each bit pattern of a float32."""
_SIGN = np.uint32(2**31)


def allreduce_sum(values: Any) -> np.ndarray:
    """Return the elementwise sum of ``values`` over all ranks, as float64."""
    return _reduced(np.array(values, np.float64), collective.Op.SUM)


def allreduce_max(values: Any) -> np.ndarray:
    """Return the elementwise maximum of ``values`` over all ranks, as int64."""
    return _reduced(np.array(values, np.int64), collective.Op.MAX)


def allgather(values: np.ndarray) -> np.ndarray:
    """Return the float32 values of all ranks end to end, in rank order."""
    sizes = np.zeros(collective.get_world_size(), np.int64)
    rank = collective.get_rank()
    sizes[rank] = values.size
    ends = allreduce_max(sizes).cumsum()
    joined = np.zeros(ends[-1], np.float32)
    joined[ends[rank] - values.size : ends[rank]] = values.ravel()
    # In parts, because XGBoost copies what it is given.
    for start in range(0, len(joined), BLOCK_WORDS):
        part = joined[start : start + BLOCK_WORDS]
        part[:] = _reduced(part, collective.Op.SUM)
    return joined


def mean_over_ranks(values: Mapping[str, float], mass: float) -> dict[str, float]:
    """Return the ranks' values averaged by their ``mass``. A rank that has none may give none."""
    names = list(values)
    if collective.is_distributed():
        rank_with_values = int(allreduce_max(collective.get_rank() if mass else 0))
        names = collective.broadcast(names, rank_with_values)
    total, *sums = allreduce_sum([mass, *(mass * values.get(name, 0) for name in names)]).tolist()
    return {name: value / total for name, value in zip(names, sums, strict=True)}


def _reduced(values: np.ndarray, operation: collective.Op) -> np.ndarray:
    if not collective.is_distributed():
        return values
    return collective.allreduce(values.ravel(), operation).reshape(values.shape)


def outside_communicator(function: Callable[[], T]) -> T:
    """Call ``function`` on a new thread, which has no communicator, and return its result.

    On the communicator's thread, copying or loading a model would wait for the other ranks.
    """
    threads = process.allowed_openmp_threads()  # A new thread would go by OMP_NUM_THREADS.

    def quietly() -> T:
        with process.openmp_threads(threads), xgboost.config_context(verbosity=0):
            return function()

    with ThreadPoolExecutor(1, "dask-boost-alone", gpu.thread_initializer()) as thread:
        return thread.submit(quietly).result()


def sorted_keys(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sort float32 values, and return their integer keys in order and the row of each.

    The keys are below ``KEYS`` and are ordered as the values are, so they can be bisected exactly.
    """
    bits = (values + np.float32(0)).view(np.uint32)  # Adding turns -0.0 into 0.0.
    packed = np.where(bits >= _SIGN, ~bits, bits | _SIGN).astype(np.uint64)
    packed <<= 32
    packed |= np.arange(len(packed), dtype=np.uint32)
    packed.sort()  # Several times as fast as `argsort`.
    rows = packed.astype(np.uint32)
    packed >>= 32
    return packed.view(np.int64), rows


def running_total(masses: np.ndarray) -> np.ndarray:
    """Return the cumulative sums as float64, with a leading 0."""
    totals = np.zeros(len(masses) + 1)
    totals[1:] = masses
    return np.cumsum(totals, out=totals)


def quantiles(values: np.ndarray, weights: np.ndarray | None, levels: np.ndarray) -> np.ndarray:
    """Return the exact quantiles at ``levels`` of the values of all ranks together.

    They follow XGBoost's definition: interpolated if the rows have no weights, and otherwise not.
    """
    keys, rows = sorted_keys(values)
    totals = running_total(np.ones(len(rows), bool) if weights is None else weights[rows])
    whole = float(allreduce_sum(totals[-1]))

    def reaching(targets: np.ndarray) -> np.ndarray:
        """Find the least values at which the running total of all ranks reaches each target."""
        found = np.zeros(len(targets), np.int64)
        for bit in reversed(range(32)):
            below = allreduce_sum(totals[keys.searchsorted(found + 2**bit)])
            found += 2**bit * ((below < targets) | (below == 0))
        bits = found.astype(np.uint32)
        return np.where(bits >= _SIGN, bits ^ _SIGN, ~bits).view(np.float32).astype(float)

    if weights is not None:
        return reaching(levels * whole)
    places = np.clip(levels * (whole + 1), 1, whole)
    lower, upper = reaching(np.append(np.floor(places), np.ceil(places))).reshape(2, -1)
    return lower + places % 1 * (upper - lower)


def parse_alphas(alphas: Any) -> np.ndarray:
    """Return ``quantile_alpha`` as an array, from a number, a sequence or the text of either."""
    numbers = re.findall(r"[^\s,()\[\]]+", alphas) if isinstance(alphas, str) else alphas
    return np.array(numbers, np.float32).ravel().astype(float)


def intercept(params: Mapping[str, Any], shard: xgboost.DMatrix) -> dict[str, str]:
    """Return a ``base_score`` parameter with the labels' quantiles over all ranks, if needed.

    For quantile error, XGBoost before 3.5 averages each rank's own quantile. The result is empty
    where XGBoost gets the intercept right, or the user has set it.
    """
    is_quantile_error = params.get("objective") == "reg:quantileerror"
    is_averaged = is_quantile_error and not _xgboost_version.HAS_EXACT_QUANTILE_INTERCEPT
    is_estimated = "base_score" not in params and int(params.get("boost_from_average", 1))
    levels = parse_alphas(params.get("quantile_alpha", ()))
    if not (is_averaged and is_estimated and len(levels) and collective.is_distributed()):
        return {}
    rows, labels, weights = shard.num_row(), shard.get_label(), shard.get_weight()
    targets, is_weighted = allreduce_max([labels.size // max(1, rows), weights.size > 0])
    columns = labels.reshape(rows, targets).T
    found = [quantiles(column, weights if is_weighted else None, levels) for column in columns]
    return {"base_score": str(np.concatenate(found).tolist())}
