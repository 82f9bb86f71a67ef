"""Notices when two frames hold the same rows in different orders.

Fields are paired by position, so that would silently give rows the wrong labels.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from dask_boost.data.checksum import Checksum


@dataclass(frozen=True)
class RowOrder:
    index: Checksum = field(default_factory=Checksum)
    meaningful: bool = False
    """False while every partition merely counts its own rows from zero."""

    @classmethod
    def of(cls, partition: Any) -> RowOrder:
        if not isinstance(partition, pd.DataFrame | pd.Series):
            return cls()
        index = partition.index
        hashes = pd.util.hash_pandas_object(index, categorize=False).to_numpy()
        return cls(Checksum.of_hashes(hashes), not index.equals(pd.RangeIndex(len(index))))

    def __add__(self, later: RowOrder) -> RowOrder:
        return RowOrder(self.index + later.index, self.meaningful or later.meaningful)

    def is_permutation_of(self, other: RowOrder) -> bool:
        return (
            (self.meaningful or other.meaningful)
            and self.index.has_rows_of(other.index)
            and self.index != other.index
        )
