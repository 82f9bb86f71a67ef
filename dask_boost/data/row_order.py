"""Notices when two frames hold the same rows in different orders.

Fields are paired by position, so that would silently give rows the wrong labels.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

_MODULUS = 2**64


@dataclass(frozen=True)
class RowOrder:
    """Two checksums of an index, which do not depend on how it is partitioned."""

    rows: int = 0
    unordered: int = 0
    ordered: int = 0
    meaningful: bool = False
    """False while every partition merely counts its own rows from zero."""

    @classmethod
    def of(cls, partition: Any) -> RowOrder:
        if not isinstance(partition, pd.DataFrame | pd.Series):
            return cls()
        index = partition.index
        hashes = pd.util.hash_pandas_object(index, categorize=False).to_numpy()
        ordered = hashes @ np.arange(len(index), dtype=np.uint64)
        meaningful = not index.equals(pd.RangeIndex(len(index)))
        return cls(len(index), int(hashes.sum()), int(ordered), meaningful)

    def __add__(self, later: RowOrder) -> RowOrder:
        return RowOrder(
            self.rows + later.rows,
            (self.unordered + later.unordered) % _MODULUS,
            (self.ordered + later.ordered + self.rows * later.unordered) % _MODULUS,
            self.meaningful or later.meaningful,
        )

    def is_permutation_of(self, other: RowOrder) -> bool:
        return (
            (self.meaningful or other.meaningful)
            and (self.rows, self.unordered) == (other.rows, other.unordered)
            and self.ordered != other.ordered
        )
