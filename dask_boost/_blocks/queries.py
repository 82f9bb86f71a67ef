"""The query ids of ranking data: how blocks store them, and which rows belong to each query."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from pandas.api import types

from dask_boost._blocks.block import mix, run_starts
from dask_boost.errors import DataError

QID = "qid"
QID_WORDS = 2
"""The width of a block of query ids. Each is a 64-bit hash, as float32 would merge large ids."""
QueryRuns = tuple[np.ndarray, np.ndarray]
"""The hash and the length of each run of equal ids in some consecutive rows."""


def hash_query_ids(column: pd.Series, subject: str) -> np.ndarray:
    """Hash a column of query ids into the values of a block: two uint32 words a row.

    ``subject`` names the column in errors.
    """
    if column.isna().any():
        raise DataError(f"{subject} has a missing value. Drop those rows or give them a query.")
    return hash_ids(column)[:, None].view(np.uint32)


def hash_ids(column: pd.Series) -> np.ndarray:
    """Return a uint64 hash of each id in a column that has no missing value.

    Integers and times never collide. Among a million strings, the chance that any two do is 3e-8.
    """
    codes, ids = pd.factorize(column)
    return mix(_as_uint64(pd.Index(np.asarray(ids)).infer_objects()))[codes]


def query_runs(words: np.ndarray) -> QueryRuns:
    """Return the runs of equal ids, given the values of a block of query ids."""
    hashes = hashes_in(words)
    starts = np.flatnonzero(run_starts(hashes))
    return hashes[starts], np.diff(starts, append=len(hashes)).astype(np.uint32)


def _as_uint64(ids: pd.Index) -> np.ndarray:
    """Return 64 bits for each id, which are the same in every partition."""
    if isinstance(ids, pd.DatetimeIndex):
        return ids.as_unit("ns").asi8.view(np.uint64)
    if types.is_integer_dtype(ids):
        return ids.to_numpy().astype(np.uint64)
    if types.is_float_dtype(ids):
        # One partition may hold as 3.0 what another holds as 3.
        values = ids.to_numpy(np.float64)
        whole = (np.abs(values) < 2**63) & (values == np.floor(values))
        integers = np.where(whole, values, 0).astype(np.int64)
        return np.where(whole, integers, values.view(np.int64)).view(np.uint64)
    return pd.util.hash_array(np.array(list(map(str, ids)), object), categorize=False)


def hashes_in(words: np.ndarray) -> np.ndarray:
    """Return the uint64 hash of each row, given the values of a block of query ids."""
    return np.ascontiguousarray(words).view(np.uint64)[:, 0]


def query_sizes(words: np.ndarray) -> np.ndarray:
    """Return the length of each run of equal ids, given the values of a block of query ids."""
    return np.diff(np.flatnonzero(run_starts(hashes_in(words))), append=len(words))


def query_weights(weights: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Reduce row weights to one weight a query. Raise ``DataError`` if a query's rows differ."""
    firsts = weights[np.cumsum(sizes) - sizes]
    if (np.repeat(firsts, sizes) != weights).any():
        raise DataError(
            "weight differs within a query, and XGBoost weighs whole queries. Give all rows of a "
            "query the same weight."
        )
    return firsts


@dataclass(frozen=True, eq=False)
class Queries:
    """The hash and the number of rows of each query in some consecutive rows, in row order."""

    hashes: np.ndarray
    sizes: np.ndarray
    is_scattered: bool = False
    """Whether some query's rows are not consecutive.

    The arrays are then left empty, because they could be as long as the data.
    """

    @classmethod
    def from_values(cls, words: np.ndarray) -> Queries:
        """Find the queries in the values of a block of query ids."""
        return cls._from_runs(hashes_in(words), np.ones(len(words), np.int32))

    @classmethod
    def join(cls, parts: Sequence[Queries]) -> Queries:
        """Concatenate the queries of consecutive parts, merging any that crosses a boundary."""
        if any(part.is_scattered for part in parts):
            return _SCATTERED
        return cls._from_runs(
            np.concatenate([part.hashes for part in parts]),
            np.concatenate([part.sizes for part in parts]),
        )

    @classmethod
    def _from_runs(cls, hashes: np.ndarray, sizes: np.ndarray) -> Queries:
        """Merge neighbours with equal hashes. A hash that still occurs twice is scattered."""
        starts = np.flatnonzero(run_starts(hashes))
        if len(pd.unique(hashes[starts])) < len(starts):
            return _SCATTERED
        return cls(hashes[starts], np.add.reduceat(sizes, starts))


_SCATTERED = Queries(np.empty(0, np.uint64), np.empty(0, np.int64), is_scattered=True)
