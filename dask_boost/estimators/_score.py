"""Computes the estimators' ``score``. For Dask collections, no row comes to the client."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import dask
import numpy as np
import pandas as pd
import xgboost
from distributed import Client

from dask_boost._blocks import gpu
from dask_boost._blocks.block import FEATURES
from dask_boost._blocks.queries import QID, hashes_in, query_sizes
from dask_boost._client.matrix import DaskDMatrix, view_of
from dask_boost._client.scoring import Scoring
from dask_boost._input import in_memory
from dask_boost._input.convert import Converter, row_slice
from dask_boost._input.graph import partition_graph
from dask_boost._input.source import Collection, Field, check_equal_rows
from dask_boost._model.model_json import NO_CONSTRAINTS, without_rounds
from dask_boost._planning.devices import read_device
from dask_boost._steps.scoring.ranks import SCORED, score
from dask_boost._worker.boosting.metrics import Metrics
from dask_boost._worker.boosting.scorer import Scorer
from dask_boost.errors import DataError


class Measure(abc.ABC):
    """A score of predictions, given the labels and one further column, which may be None."""

    @abc.abstractmethod
    def locally(self, found: Any, y: Any, other: Any) -> float:
        """Return the score for data in the client's memory."""

    @abc.abstractmethod
    def on_cluster(
        self, client: Client, found: Collection, y: Collection, other: Collection | None
    ) -> float:
        """Return the score for Dask collections, which are computed in one graph."""


class R2(Measure):
    """scikit-learn's coefficient of determination, averaged over the targets."""

    def locally(self, found: Any, y: Any, other: Any) -> float:
        from sklearn.metrics import r2_score

        return r2_score(y, found, sample_weight=other)

    def on_cluster(
        self, client: Client, found: Collection, y: Collection, other: Collection | None
    ) -> float:
        masses, means, spreads, errors = map(
            np.array, zip(*_by_partition(client, _moments, found, y, other), strict=True)
        )
        mean = np.average(means, axis=0, weights=masses)
        spread, error = spreads.sum(axis=0) + masses @ (means - mean) ** 2, errors.sum(axis=0)
        # As in scikit-learn, a constant target scores 1 if it is predicted exactly, and else 0.
        unexplained = np.divide(error, spread, out=(error > 0).astype(float), where=spread > 0)
        return float(np.mean(1 - unexplained))


class Accuracy(Measure):
    """scikit-learn's accuracy. With several labels in a row, all must be right."""

    def locally(self, found: Any, y: Any, other: Any) -> float:
        from sklearn.metrics import accuracy_score

        return accuracy_score(y, found, sample_weight=other)

    def on_cluster(
        self, client: Client, found: Collection, y: Collection, other: Collection | None
    ) -> float:
        right, total = np.sum(_by_partition(client, _hits, found, y, other), axis=0)
        return float(right / total)


@dataclass(frozen=True)
class Ranking(Measure):
    """The last of a ranker's metrics, whose further column is ``qid``.

    XGBoost computes metrics only through a booster, so the predictions are given to one without
    trees as its base margins.
    """

    booster: xgboost.Booster
    params: dict[str, Any]
    names: list[str]
    custom: Callable[..., Any] | None

    def locally(self, found: Any, y: Any, other: Any) -> float:
        check_equal_rows({FEATURES: len(found), "y": len(y), QID: len(other)})
        words = Converter(QID).convert(in_memory.table(other, QID), "X").values
        order = np.argsort(hashes_in(words), kind="stable")
        scored = xgboost.DMatrix(
            np.zeros((len(words), 1), np.float32),
            np.asarray(y)[order],
            base_margin=np.asarray(found)[order],
            group=query_sizes(words[order]),
        )
        metrics = Metrics(
            self.names, frozenset({SCORED}), self.custom, output_margin=False, settings={}
        )
        booster = xgboost.Booster(metrics.for_ranks(self._settings), model_file=self._treeless)
        named, custom = Scorer(metrics, SCORED).score_shard(booster, scored)
        return list((named | custom).values())[-1]

    def on_cluster(
        self, client: Client, found: Collection, y: Collection, other: Collection | None
    ) -> float:
        with DaskDMatrix(client, found, y, base_margin=found, qid=other) as matrix:
            rows = view_of(matrix, "X")
            scoring = Scoring(
                self._treeless, rows, self.names, self.custom, settings=self._settings
            )
            scores = scoring.run(client, "evaluate", score)
        return list(scores.values())[-1]

    @property
    def _treeless(self) -> xgboost.Booster:
        return without_rounds(self.booster, width=1)

    @property
    def _settings(self) -> dict[str, Any]:
        given = {
            n: value
            for n, value in self.params.items()
            if value is not None and n not in NO_CONSTRAINTS
        }
        return read_device(given)[1]


def _by_partition(
    client: Client,
    function: Callable[..., Any],
    found: Collection,
    y: Collection,
    weights: Collection | None,
) -> list[Any]:
    """Return ``function(predictions, labels, weights)`` for consecutive ranges of the rows."""
    given = {FEATURES: found, "y": y} | ({} if weights is None else {"sample_weight": weights})
    graph, keys = partition_graph([Field.from_collection(*pair) for pair in given.items()])
    parts = dict(zip(given, client.get(graph, keys, sync=False), strict=True))
    (lengths,) = dask.compute(
        {name: list(map(dask.delayed(len), partitions)) for name, partitions in parts.items()},
        scheduler=client,
    )
    check_equal_rows({name: sum(counts) for name, counts in lengths.items()})
    starts = {name: np.cumsum([0, *counts]) for name, counts in lengths.items()}
    tasks = []
    for start, stop in pairwise(np.unique(np.concatenate(list(starts.values()))).tolist()):
        numbers = {
            name: int(edges.searchsorted(start, "right")) - 1 for name, edges in starts.items()
        }
        offsets = [start - int(starts[name][i]) for name, i in numbers.items()]
        partitions = [parts[name][i] for name, i in numbers.items()]
        tasks.append(dask.delayed(_on_rows)(function, offsets, stop - start, *partitions))
    results = [result for result in dask.compute(*tasks, scheduler=client) if result is not None]
    if not results:
        raise DataError("sample_weight is 0 for every row. Give some rows a weight.")
    return results


# On the workers


def _on_rows(
    function: Callable[..., Any], offsets: Sequence[int], count: int, *partitions: Any
) -> Any:
    found, y, *rest = (
        np.asarray(row_slice(gpu.to_host(partition), start, start + count)).reshape(count, -1)
        for start, partition in zip(offsets, partitions, strict=True)
    )
    weights = rest[0][:, 0].astype(float) if rest else np.ones(count)
    if found.shape != y.shape:
        raise DataError(f"y has {y.shape[1]} columns, and the model predicts {found.shape[1]}.")
    if pd.isna(y).any() or not np.isfinite(weights).all():
        raise DataError("y or sample_weight has a missing value. Drop those rows or fill them in.")
    return function(found, y, weights) if weights.any() else None


def _moments(found: np.ndarray, y: np.ndarray, weights: np.ndarray) -> tuple[Any, ...]:
    """Return the weight, and by target the mean, its sum of squares and that of the errors."""
    y = y.astype(float)
    mean = np.average(y, axis=0, weights=weights)
    return weights.sum(), mean, weights @ (y - mean) ** 2, weights @ (y - found) ** 2


def _hits(found: np.ndarray, y: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    """Return the weight of the rows that are predicted right, and that of all."""
    if isinstance(found.flat[0], str) != isinstance(y.flat[0], str):
        raise DataError(
            f"y has {y.flat[0]!r}, and the model predicts classes such as {found.flat[0]!r}. Give "
            "labels of the type that it was fitted on."
        )
    return weights @ (found == y).all(axis=1), weights.sum()
