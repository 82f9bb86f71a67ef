"""The data of an estimator's ``fit``, gathered from its arguments into one sample a matrix."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import dask

from dask_boost.data import in_memory
from dask_boost.errors import DataError


@dataclass(frozen=True, eq=False)
class Sample:
    X: Any
    y: Any
    sample_weight: Any = None
    base_margin: Any = None
    qid: Any = None

    def is_same_as(self, other: Sample) -> bool:
        return all(value is vars(other)[name] for name, value in vars(self).items())

    def for_matrix(self) -> dict[str, Any]:
        if self.y is None:
            raise DataError("fit requires y to be passed, but the target y is None.")
        # Dask sorts a frame by its index, and only the index can show that y was not sorted too.
        keep_index = any(map(dask.is_dask_collection, vars(self).values()))
        names = ("data", "label", "weight", "base_margin", "qid")
        return {
            name: in_memory.collection(value, argument, keep_index=keep_index)
            for name, (argument, value) in zip(names, vars(self).items(), strict=True)
        }


def eval_samples(eval_set: Sequence[Any] | None, **columns: Sequence[Any] | None) -> list[Sample]:
    """``columns`` are the lists of weights, margins and queries, in that order."""
    pairs = list(eval_set or ())
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise TypeError("eval_set must be a list of (X, y) pairs, as in eval_set=[(X, y)].")
    for argument, given in columns.items():
        if given is not None and not (isinstance(given, Sequence) and len(given) == len(pairs)):
            raise ValueError(
                f"{argument} must be a list with one entry for each of {len(pairs)} eval sets."
            )
    return [
        Sample(X, y, *(given and given[i] for given in columns.values()))
        for i, (X, y) in enumerate(pairs)
    ]
