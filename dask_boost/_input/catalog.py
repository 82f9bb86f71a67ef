"""The client's record of a loaded data set: which block holds which rows."""

from __future__ import annotations

import copy
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import pandas as pd

from dask_boost._blocks.block import FEATURES, Block, BlockKey, Span, words_in
from dask_boost._blocks.checksum import Checksum
from dask_boost._blocks.column_set import ColumnSet
from dask_boost._blocks.queries import Queries
from dask_boost._input.convert import Table
from dask_boost._input.row_order import RowOrder
from dask_boost._input.source import check_equal_rows
from dask_boost._model.classes import check_class_count
from dask_boost._model.schema import Categories


def _no_columns() -> np.ndarray:
    return np.empty(0, np.int32)


def is_well_filled(counts: np.ndarray, rows: int) -> np.ndarray:
    """XGBoost keeps an entry for every row of a column that is 20% full.

    Its pages are not our blocks, hence the margin. A few rows say nothing either way.
    """
    return counts >= max(4, 0.15 * rows)


@dataclass(frozen=True)
class ColumnStats:
    sparse_columns: ColumnSet = field(default_factory=ColumnSet)
    absent_zeros: ColumnSet = field(default_factory=ColumnSet)
    filled: np.ndarray = field(default_factory=_no_columns)
    well_filled: np.ndarray = field(default_factory=_no_columns)
    """In at least one block."""

    @classmethod
    def from_block(cls, block: Block, columns: np.ndarray, counts: np.ndarray) -> ColumnStats:
        columns = columns.astype(np.int32)
        well_filled = columns[is_well_filled(counts, block.rows)]
        return cls(block.sparse_columns, block.absent_zeros, columns, well_filled)

    @classmethod
    def union(cls, parts: Sequence[ColumnStats]) -> ColumnStats:
        return cls(
            ColumnSet.union(part.sparse_columns for part in parts),
            ColumnSet.union(part.absent_zeros for part in parts),
            np.unique(np.concatenate([_no_columns(), *(part.filled for part in parts)])),
            np.unique(np.concatenate([_no_columns(), *(part.well_filled for part in parts)])),
        )


class BlockInfo(NamedTuple):
    key: BlockKey
    rows: int
    words: int
    stored: int
    """Values that are not missing."""
    rare: int
    """Those of them that are in columns which the block does not fill well."""
    emptiest: float
    """The share of rows that have a value, in the column that has fewest."""
    longest_row: int
    checksum: Checksum

    @classmethod
    def from_block(cls, place: BlockKey, block: Block, counts: np.ndarray) -> BlockInfo:
        """``counts`` are those of the columns that have any value."""
        (rows, width), checksum = block.values.shape, Checksum.from_block(block)
        return cls(
            place._replace(content=checksum.unordered ^ checksum.ordered),
            rows,
            words_in(block.values),
            int(counts.sum()),
            int(counts[~is_well_filled(counts, rows)].sum()),
            float(counts.min() / rows) if len(counts) == width else 0,
            int(np.diff(block.values.indptr).max()) if block.is_sparse else width,
            checksum,
        )


@dataclass(frozen=True)
class LoadResult:
    """What loading some consecutive partitions found."""

    blocks: list[BlockInfo] = field(default_factory=list)
    kinds: ColumnKinds = field(default_factory=lambda: ColumnKinds({}, frozenset()))
    orders: dict[str, RowOrder] = field(default_factory=dict)
    largest_partition: int = 0
    column_stats: ColumnStats = field(default_factory=ColumnStats)
    classes: frozenset[str] = frozenset()
    queries: Queries | None = None

    @classmethod
    def join(cls, *parts: LoadResult) -> LoadResult:
        orders: dict[str, RowOrder] = {}
        for part in parts:
            for name, order in part.orders.items():
                orders[name] = orders.get(name, RowOrder()) + order
        blocks = [block for part in parts for block in part.blocks]
        kinds = ColumnKinds.union([part.kinds for part in parts])
        largest = max(part.largest_partition for part in parts)
        column_stats = ColumnStats.union([part.column_stats for part in parts])
        classes = frozenset[str]().union(*(part.classes for part in parts))
        check_class_count(len(classes))
        runs = [part.queries for part in parts if part.queries]
        queries = Queries.join(runs) if runs else None
        return cls(blocks, kinds, orders, largest, column_stats, classes, queries)


class Catalog:
    """Numbers each field's rows from zero. Fields meet by row number, never by partition."""

    def __init__(self, fields: Sequence[str], result: LoadResult) -> None:
        self.kinds = result.kinds
        self.column_stats = result.column_stats
        self.largest_partition = result.largest_partition
        self.classes = result.classes
        self.is_regrouped = False
        self._number(fields, result)
        # These two describe the source, and so outlast a regrouping.
        self.checksums = {
            name: sum((block.checksum for block in blocks), Checksum())
            for name, blocks in self.blocks.items()
        }
        self.partition_rows = Counter[int]()
        for block in self.blocks[FEATURES]:
            self.partition_rows[block.key.partition] += block.rows
        for name, order in result.orders.items():
            order.check_against(result.orders[FEATURES], name)

    def regrouped(self, result: LoadResult) -> Catalog:
        """The same rows in other blocks, which no one partition can give back."""
        catalog = copy.copy(self)
        catalog.is_regrouped = True
        catalog._number(list(self.blocks), result)
        return catalog

    def spans(self, name: str, rows: range) -> list[Span]:
        if not rows:
            return []
        offsets = self._offsets[name]
        spans = []
        for i in range(bisect_right(offsets, rows.start) - 1, bisect_left(offsets, rows.stop)):
            block = self.blocks[name][i]
            start, stop = max(0, rows.start - offsets[i]), min(block.rows, rows.stop - offsets[i])
            spans.append(Span(block.key, start, stop))
        return spans

    def _number(self, fields: Sequence[str], result: LoadResult) -> None:
        self.blocks: dict[str, list[BlockInfo]] = {name: [] for name in fields}
        for block in result.blocks:
            self.blocks[block.key.field].append(block)
        self._offsets = {
            name: [0, *accumulate(block.rows for block in blocks)]
            for name, blocks in self.blocks.items()
        }
        check_equal_rows({name: offsets[-1] for name, offsets in self._offsets.items()})
        self.rows = self._offsets[FEATURES][-1]
        self.is_scattered = bool(result.queries and result.queries.is_scattered)
        self.query_starts: np.ndarray | None = None
        """And the end of the last."""
        if result.queries and not self.is_scattered:
            self.query_starts = np.append(0, np.cumsum(result.queries.sizes))


@dataclass(frozen=True)
class ColumnKinds:
    """Which of a frame's columns held categories, and which held numbers, in some partitions."""

    categories: dict[int, Categories]
    numeric: frozenset[int]

    @classmethod
    def from_table(cls, table: Table, blocks: Sequence[tuple[dict, np.ndarray]]) -> ColumnKinds:
        """``blocks`` gives each block's labels, and the columns in which it has any value."""
        if not isinstance(table, pd.DataFrame):
            return cls({}, frozenset())
        found: dict[int, list[list[str]]] = {}
        numeric: set[int] = set()
        for labels, filled in blocks:
            numeric |= set(filled.tolist()) - labels.keys()
            for position, used in labels.items():
                found.setdefault(position, []).append(used)
        categories = {
            p: Categories.from_column(table.iloc[:, p], used) for p, used in found.items()
        }
        return cls(categories, frozenset(numeric))

    @classmethod
    def union(cls, parts: Sequence[ColumnKinds]) -> ColumnKinds:
        positions = sorted(set().union(*(part.categories for part in parts)))
        return cls(
            {
                p: Categories.union([part.categories[p] for part in parts if p in part.categories])
                for p in positions
            },
            frozenset().union(*(part.numeric for part in parts)),
        )
