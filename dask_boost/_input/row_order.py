"""Detects two frames that hold the same rows in different orders.

Fields are matched by row number, so that would silently give rows the wrong labels.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import dask
import dask.dataframe as dd
import pandas as pd

from dask_boost import _internals
from dask_boost._blocks import gpu
from dask_boost._blocks.checksum import Checksum
from dask_boost.errors import DataError


@dataclass(frozen=True)
class RowOrder:
    """A checksum of a frame's index. Adding those of its partitions gives that of the frame."""

    index: Checksum = field(default_factory=Checksum)
    meaningful: bool = False
    """Whether the index identifies rows. It does not if every partition just counts from zero."""

    @classmethod
    def from_partition(cls, partition: Any) -> RowOrder:
        """Return the row order of a partition. An array has no index, and gives an empty one."""
        partition = gpu.to_host(partition)
        if not isinstance(partition, pd.DataFrame | pd.Series):
            return cls()
        index = partition.index
        hashes = pd.util.hash_pandas_object(index, categorize=False).to_numpy()
        return cls(Checksum.from_hashes(hashes), not index.equals(pd.RangeIndex(len(index))))

    def __add__(self, later: RowOrder) -> RowOrder:
        return RowOrder(self.index + later.index, self.meaningful or later.meaningful)

    def check_against(self, data: RowOrder, name: str) -> None:
        """Raise ``DataError`` if the field ``name`` has the index of ``data`` in another order."""
        if (
            (self.meaningful or data.meaningful)
            and self.index.has_rows_of(data.index)
            and self.index != data.index
        ):
            raise DataError(
                f"data and {name} have the same index in different orders, so their rows do "
                "not match. Select both from one frame, after any sort or shuffle."
            )


def check_same_order(client: Any, data: Any, other: Any, name: str) -> None:
    """Raise ``DataError`` if two frames have the same index in different orders.

    This is for frames that no fit loads, since loading makes the same check. It computes their
    indexes, unless Dask knows that they match. Anything but a pair of frames passes.
    """
    pair, lazy = (data, other), dd.DataFrame | dd.Series
    if not all(isinstance(frame, lazy | pd.DataFrame | pd.Series) for frame in pair):
        return
    if all(isinstance(frame, lazy) for frame in pair) and _internals.share_partitions(*pair):
        return
    ours, theirs = dask.compute(
        *(
            list(map(dask.delayed(RowOrder.from_partition), frame.index.to_series().to_delayed()))
            if isinstance(frame, lazy)
            else [RowOrder.from_partition(frame)]
            for frame in pair
        ),
        scheduler=client,
    )
    sum(theirs, RowOrder()).check_against(sum(ours, RowOrder()), name)
