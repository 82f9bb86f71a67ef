"""One-byte codes that tell as much of a row's values as some splits need to know."""

from __future__ import annotations

import math
from collections.abc import Mapping, Set
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np

TILE_ROWS = 1024
MISSING = 255
"""The code of a missing number."""
MOST_CATEGORIES = 2**16 - 2
_LEAST = np.finfo(np.float32).min


@dataclass(frozen=True)
class Codebook:
    """The columns of codes that stand for some columns of dense rows, which are their *sources*.

    A number's code is how many thresholds it reaches. A source with more thresholds than a byte can
    count has several columns, each for a part of them. After all those, each categorical source has
    a low and a high byte. The last column is all zero.
    """

    thresholds: Mapping[int, np.ndarray]
    """The distinct thresholds of each numeric source, in increasing order."""
    categories: Mapping[int, int]
    """The number of categories that are told apart, in each categorical source.

    That number is the code of any other category, and the next is that of a missing one.
    """
    complete: Set[int] = frozenset()
    """The numeric sources that are known to have no gaps, and so room for one more threshold."""

    @cached_property
    def low_bytes(self) -> dict[int, int]:
        """The first of each categorical source's two columns."""
        return {source: len(self._sources) + 2 * i for i, source in enumerate(self.categories)}

    @property
    def zero_column(self) -> int:
        return len(self._sources) + 2 * len(self.categories)

    @property
    def width(self) -> int:
        return self.zero_column + 1

    def locate(self, source: int, thresholds: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the column of each threshold, and the greatest code that does not reach it.

        Returns None if one of them is not in this codebook.
        """
        known = self.thresholds.get(source, np.empty(0))
        if not np.isin(thresholds, known).all():
            return None
        parts, codes = np.divmod(known.searchsorted(thresholds), self._part_size(source))
        return self._columns[source].start + parts, codes

    def tiles(self, rows: np.ndarray) -> np.ndarray:
        """Return the codes of dense rows, by tile, column and row. The last tile is filled up."""
        from dask_boost._model.kernel.compiled import find_codes

        count = -(-len(rows) // TILE_ROWS)
        tiles = np.zeros((count, self.width, TILE_ROWS), np.uint8)
        find_codes(rows, self._sources, self._steps, self._edges, tiles)
        codes = np.zeros(count * TILE_ROWS, np.uint16)
        for source, other in self.categories.items():
            values = rows[:, source]
            gaps_or_others = np.where(np.isnan(values), np.float32(other + 1), np.float32(other))
            codes[: len(rows)] = np.where((values >= 0) & (values < other), values, gaps_or_others)
            tiles[:, self.low_bytes[source]] = (codes % 256).reshape(count, TILE_ROWS)
            tiles[:, self.low_bytes[source] + 1] = (codes // 256).reshape(count, TILE_ROWS)
        return tiles

    def rows(self, tiles: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        """Return some of the rows, with the least value that gives each code.

        All columns of the rows must be sources.
        """
        tile_numbers, places = np.divmod(numbers, TILE_ROWS)
        in_first_column = tile_numbers * (self.width * TILE_ROWS) + places

        def codes(column: int) -> np.ndarray:
            return tiles.ravel()[column * TILE_ROWS :].take(in_first_column)

        values = np.empty((len(self.thresholds) + len(self.categories), len(numbers)), np.float32)
        for source, columns in self._columns.items():
            # Of a source's columns, the last one whose thresholds the value reaches gives the most.
            least = (self._least_values[column].take(codes(column)) for column in columns)
            values[source] = reduce(np.maximum, least)
        for source, low_byte in self.low_bytes.items():
            values[source] = codes(low_byte) + np.float32(256) * codes(low_byte + 1)
            values[source, values[source] > self.categories[source]] = np.nan
        return values.T

    def _part_size(self, source: int) -> int:
        return MISSING if source in self.complete else MISSING - 1

    @cached_property
    def _columns(self) -> dict[int, range]:
        """The columns of each numeric source."""
        columns, stop = {}, 0
        for source, thresholds in self.thresholds.items():
            start, stop = stop, stop + max(1, math.ceil(len(thresholds) / self._part_size(source)))
            columns[source] = range(start, stop)
        return columns

    @cached_property
    def _sources(self) -> np.ndarray:
        """The source of each numeric column."""
        return np.array([s for s, columns in self._columns.items() for _ in columns], np.int32)

    @cached_property
    def _edges(self) -> np.ndarray:
        """The thresholds of each numeric column, followed by NaN, which no value reaches."""
        edges = np.full((len(self._sources), MISSING), np.nan, np.float32)
        for source, thresholds in self.thresholds.items():
            parts, codes = np.divmod(np.arange(len(thresholds)), self._part_size(source))
            edges[self._columns[source].start + parts, codes] = thresholds
        return edges

    @cached_property
    def _least_values(self) -> np.ndarray:
        """The least value that has each code, for each numeric column."""
        values = np.full((len(self._sources), MISSING + 1), _LEAST)
        values[:, 1:] = np.fmax(_LEAST, self._edges)
        values[~np.isin(self._sources, list(self.complete)), MISSING] = np.nan
        return values

    @cached_property
    def _steps(self) -> np.ndarray:
        """How many steps a binary search in each row of ``_edges`` takes."""
        counts = np.count_nonzero(~np.isnan(self._edges), axis=1)
        return np.array([count.bit_length() for count in counts.tolist()], np.int32)
