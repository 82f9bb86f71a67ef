"""Which columns of a data set have values, and what an absent entry stands for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from dask_boost.data.blocks import Block
from dask_boost.data.column_set import ColumnSet


def _no_columns() -> np.ndarray:
    return np.empty(0, np.int32)


def is_well_filled(counts: np.ndarray, rows: int) -> np.ndarray:
    """XGBoost keeps an entry for every row of a column that is 20% full.

    Its pages are not our blocks, hence the margin. A few rows say nothing either way.
    """
    return counts >= max(4, 0.15 * rows)


@dataclass(frozen=True)
class Occupancy:
    sparse_columns: ColumnSet = field(default_factory=ColumnSet)
    absent_zeros: ColumnSet = field(default_factory=ColumnSet)
    filled: np.ndarray = field(default_factory=_no_columns)
    well_filled: np.ndarray = field(default_factory=_no_columns)
    """In at least one block."""

    @classmethod
    def of(cls, block: Block, columns: np.ndarray, counts: np.ndarray) -> Occupancy:
        columns = columns.astype(np.int32)
        well_filled = columns[is_well_filled(counts, block.rows)]
        return cls(block.sparse_columns, block.absent_zeros, columns, well_filled)

    @classmethod
    def union(cls, parts: Sequence[Occupancy]) -> Occupancy:
        return cls(
            ColumnSet.union(part.sparse_columns for part in parts),
            ColumnSet.union(part.absent_zeros for part in parts),
            np.unique(np.concatenate([_no_columns(), *(part.filled for part in parts)])),
            np.unique(np.concatenate([_no_columns(), *(part.well_filled for part in parts)])),
        )
