"""Finds out whether float32 is too coarse for a column of dates, and from when to count instead.

Today's dates are 128 seconds apart as float32 seconds since 1970, and far closer as seconds since
a moment among them.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from dask_boost._blocks.block import mix

_SIZE = 4096
_FINEST_SHARE = 1 / 512
"""Rounding may merge this share of the distinct dates, which is half of a bin by default."""


@dataclass(frozen=True, eq=False)
class Moments:
    """A sample of a column's distinct dates, in seconds since 1970.

    It has those with the smallest hashes, and so does not depend on the partitions.
    """

    seconds: np.ndarray = field(default_factory=lambda: np.empty(0))

    @classmethod
    def sample(cls, seconds: np.ndarray) -> Moments:
        distinct = pd.unique(seconds[~np.isnan(seconds)])
        if len(distinct) > _SIZE:
            distinct = distinct[np.argpartition(mix(distinct.view(np.uint64)), _SIZE)[:_SIZE]]
        return cls(distinct)

    @classmethod
    def union(cls, parts: Iterable[Moments]) -> Moments:
        return cls.sample(np.concatenate([np.empty(0), *(part.seconds for part in parts)]))

    def origin(self) -> int | None:
        """Return the second to count from, or None if counting from 1970 loses no bins."""
        _, merged = np.unique(self.seconds.astype(np.float32), return_counts=True)
        if merged.max(initial=0) <= max(1, _FINEST_SHARE * len(self.seconds)):
            return None
        return int(np.sort(self.seconds)[len(self.seconds) // 2])
