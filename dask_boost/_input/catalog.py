"""What loading finds out about the blocks, and the client's catalog of which holds which rows.

Each loading task returns a ``LoadResult``. These are joined in partition order, and the client
builds a ``Catalog`` from the whole.
"""

from __future__ import annotations

import copy
import hashlib
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from dask_boost._blocks.block import FEATURES, KEEP, Block, BlockKey, Span
from dask_boost._blocks.checksum import Checksum
from dask_boost._blocks.column_set import ColumnSet
from dask_boost._blocks.queries import Queries, QueryRuns
from dask_boost._input.kinds import ColumnKinds
from dask_boost._input.lineage import SAVED_SHUFFLE, Lineage, table_token
from dask_boost._input.row_order import RowOrder
from dask_boost._input.source import check_equal_rows
from dask_boost._model.classes import check_class_count

_FIRST_ROWS = 256


def _no_columns() -> np.ndarray:
    return np.empty(0, np.int32)


def is_well_filled(counts: np.ndarray, rows: int) -> np.ndarray:
    """Return a mask of the columns that XGBoost may store densely, given their value counts.

    XGBoost keeps an entry for every row of a column that is 20% full. The threshold here is lower
    because its pages are not our blocks. Fewer than four values say nothing either way.
    """
    return counts >= max(4, 0.15 * rows)


@dataclass(frozen=True)
class ColumnStats:
    """Which feature columns are sparse and which have values, over some blocks."""

    sparse_columns: ColumnSet = field(default_factory=ColumnSet)
    """The columns that the user's container held sparsely, in any block."""
    absent_zeros: ColumnSet = field(default_factory=ColumnSet)
    """The columns in which an absent entry is the number zero, in any block."""
    filled: np.ndarray = field(default_factory=_no_columns)
    """The positions of the columns that have any value."""
    well_filled: np.ndarray = field(default_factory=_no_columns)
    """The positions of the columns that pass ``is_well_filled`` in at least one block."""
    with_gaps: np.ndarray = field(default_factory=_no_columns)
    """The positions of the columns that lack a value in some dense block."""

    @classmethod
    def from_block(cls, block: Block, columns: np.ndarray, counts: np.ndarray) -> ColumnStats:
        """Return the statistics of one block, given the two results of ``block.value_counts()``."""
        columns = columns.astype(np.int32)
        well_filled = columns[is_well_filled(counts, block.rows)]
        dense = np.arange(0 if block.is_sparse else block.values.shape[1], dtype=np.int32)
        with_gaps = np.setdiff1d(dense, columns[counts == block.rows])
        return cls(block.sparse_columns, block.absent_zeros, columns, well_filled, with_gaps)

    @classmethod
    def union(cls, parts: Sequence[ColumnStats]) -> ColumnStats:
        """Combine statistics. A column is in a set if it is in that set of any part."""
        return cls(
            ColumnSet.union(part.sparse_columns for part in parts),
            ColumnSet.union(part.absent_zeros for part in parts),
            np.unique(np.concatenate([_no_columns(), *(part.filled for part in parts)])),
            np.unique(np.concatenate([_no_columns(), *(part.well_filled for part in parts)])),
            np.unique(np.concatenate([_no_columns(), *(part.with_gaps for part in parts)])),
        )


class BlockInfo(NamedTuple):
    """What the client knows about one block, which it never holds itself."""

    key: BlockKey
    rows: int
    words: int
    stored: int
    """The number of values that are not missing."""
    rare: int
    """How many of those values are in columns that fail ``is_well_filled`` in this block."""
    emptiest: float
    """The share of rows that have a value, in the column that has fewest."""
    longest_row: int
    """The most entries that any row stores. For a dense block this is the width."""
    checksum: Checksum
    has_complete_row: bool = False
    """Whether one of a dense block's first rows has no missing value."""

    @classmethod
    def from_block(cls, key: BlockKey, block: Block, counts: np.ndarray) -> BlockInfo:
        """Measure a block, and complete its ``key`` with a hash of its content.

        ``counts`` are the value counts that ``block.value_counts()`` returns.
        """
        (rows, width), checksum = block.values.shape, Checksum.from_block(block)
        return cls(
            key._replace(content=checksum.unordered ^ checksum.ordered),
            rows,
            block.nbytes // 4,
            int(counts.sum()),
            int(counts[~is_well_filled(counts, rows)].sum()),
            float(counts.min(initial=rows) / rows) if len(counts) == width else 0,
            int(np.diff(block.values.indptr).max()) if block.is_sparse else width,
            checksum,
            not block.is_sparse and not np.isnan(block.values[:_FIRST_ROWS]).any(axis=1).all(),
        )


@dataclass(frozen=True)
class LoadResult:
    """What was found while loading some consecutive partitions of a data set."""

    blocks: list[BlockInfo] = field(default_factory=list)
    kinds: ColumnKinds = field(default_factory=ColumnKinds)
    orders: dict[str, RowOrder] = field(default_factory=dict)
    """The row order of each field."""
    largest_partition: int = 0
    """The bytes of the largest partition, or of a larger intermediate result of computing one."""
    column_stats: ColumnStats = field(default_factory=ColumnStats)
    classes: frozenset[str] = frozenset()
    """The class labels that occur, as JSON texts."""
    queries: Queries | None = None
    pieces: list[Any] = field(default_factory=list)
    """What each partition was reduced to, if a ``RowColumn`` was loaded and not a data set."""

    @classmethod
    def join(cls, *parts: LoadResult) -> LoadResult:
        """Combine the results of consecutive partitions, which must be given in row order."""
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
        pieces = [piece for part in parts for piece in part.pieces]
        return cls(blocks, kinds, orders, largest, column_stats, classes, queries, pieces)

    def with_lineages(self, lineages: Mapping[str, Lineage]) -> LoadResult:
        """Return the result of all partitions, with the lineage of each field in its order."""
        orders = {
            name: replace(order, lineage=lineages[name]) for name, order in self.orders.items()
        }
        return replace(self, orders=orders)


class FieldBlocks:
    """The blocks of one field in row order, with their rows numbered from zero."""

    def __init__(self, blocks: Sequence[BlockInfo]) -> None:
        self.blocks = blocks
        self._offsets = [0, *accumulate(block.rows for block in blocks)]
        self.rows = self._offsets[-1]

    @cached_property
    def checksum(self) -> Checksum:
        return sum((block.checksum for block in self.blocks), Checksum())

    def spans(self, rows: range) -> list[Span]:
        """Return the parts of blocks that hold ``rows``, in row order."""
        if not rows:
            return []
        offsets = self._offsets
        first, last = bisect_right(offsets, rows.start) - 1, bisect_left(offsets, rows.stop) - 1
        spans = self._whole_spans[first : last + 1]
        spans[0] = spans[0]._replace(start=rows.start - offsets[first])
        spans[-1] = spans[-1]._replace(stop=rows.stop - offsets[last])
        return spans

    @cached_property
    def _whole_spans(self) -> list[Span]:
        return [Span(block.key, 0, block.rows) for block in self.blocks]


class Catalog:
    """The client's record of a loaded data set: which block holds which rows.

    Each field's rows are numbered from zero. Fields are matched by row number, never by partition.
    Making a catalog raises ``DataError`` if the fields differ in length or in row order.
    """

    def __init__(self, fields: Sequence[str], result: LoadResult) -> None:
        self.result = result
        self.kinds = result.kinds
        self.column_stats = result.column_stats
        self.largest_partition = result.largest_partition
        self.classes = result.classes
        self.source = self
        """The catalog of the rows in the order of the source. See ``regrouped``."""
        self._query_runs: Sequence[QueryRuns] = ()
        self._number_rows(fields, result)
        # The checksums and partition lengths describe the source, so `regrouped` keeps them.
        self.checksums = {name: blocks.checksum for name, blocks in self._fields.items()}
        self.partition_rows = Counter[int]()
        for block in self.blocks[FEATURES]:
            self.partition_rows[block.key.partition] += block.rows
        self.orders = result.orders
        order = result.orders[FEATURES]
        for name, other in result.orders.items():
            other.check_against(order, name)
        token = table_token(self._digest(), is_shuffled=order.lineage.is_shuffled)
        self.order = replace(order, table=token, is_numbered=KEEP in fields)

    @classmethod
    def without_source(
        cls, fields: Sequence[str], result: LoadResult, *, is_shuffled: bool
    ) -> Catalog:
        """Return the catalog of rows that are known to be paired, and whose order is now fixed."""
        lineage = Lineage(past_reorderings=frozenset([SAVED_SHUFFLE] if is_shuffled else []))
        catalog = cls(fields, replace(result, orders={FEATURES: RowOrder(lineage=lineage)}))
        catalog.order = replace(catalog.order, is_numbered=True)
        return catalog

    @property
    def is_regrouped(self) -> bool:
        return self.source is not self

    def regrouped(self, result: LoadResult, query_runs: Sequence[QueryRuns]) -> Catalog:
        """Return a catalog of the same rows after they were sorted by query into new blocks.

        Such a block cannot be restored by recomputing one partition. ``query_runs`` are those of
        the source. The kept columns are not sorted, so only ``source`` has them.
        """
        catalog = copy.copy(self)
        catalog._number_rows([name for name in self.blocks if name != KEEP], result)
        catalog._query_runs = query_runs
        return catalog

    @property
    def source_rows(self) -> np.ndarray | None:
        """Each row's number in the source, or None if that is its number here."""
        return self._sorting_order if self.is_regrouped else None

    @cached_property
    def _sorting_order(self) -> np.ndarray:
        hashes = np.concatenate([np.repeat(*runs) for runs in self._query_runs])
        return np.argsort(hashes, kind="stable")

    def block_keys(self, names: Iterable[str] | None = None) -> set[BlockKey]:
        """Return the keys of the blocks of some fields, or of all."""
        return {block.key for name in names or self.blocks for block in self.blocks[name]}

    def spans(self, name: str, rows: range) -> list[Span]:
        """Return the parts of blocks that hold ``rows`` of the field ``name``, in row order."""
        return self._fields[name].spans(rows)

    def _digest(self) -> str:
        """Return a hash that differs for other rows, or for the same rows in another order."""
        # The features may be read again with other columns, while the kept ones stay as they are.
        names = self.checksums.keys() - ({FEATURES} if KEEP in self.checksums else set())
        sums = [astuple(self.checksums[name]) for name in sorted(names)]
        return hashlib.sha256(str(sums).encode()).hexdigest()

    def _number_rows(self, fields: Sequence[str], result: LoadResult) -> None:
        """Record each field's blocks, and the row at which each block and each query starts."""
        self.blocks: dict[str, list[BlockInfo]] = {name: [] for name in fields}
        for block in result.blocks:
            self.blocks[block.key.field].append(block)
        self._fields = {name: FieldBlocks(blocks) for name, blocks in self.blocks.items()}
        check_equal_rows({name: blocks.rows for name, blocks in self._fields.items()})
        self.rows = self._fields[FEATURES].rows
        self.is_scattered = bool(result.queries and result.queries.is_scattered)
        self.query_starts: np.ndarray | None = None
        """The first row of each query, followed by the total number of rows.

        It is None if there are no query ids, or if some query's rows are not consecutive.
        """
        if result.queries and not self.is_scattered:
            self.query_starts = np.append(0, np.cumsum(result.queries.sizes))
