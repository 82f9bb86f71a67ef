"""The client's record of what fits have made of a table, and left on the workers for the next."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from dask.tokenize import tokenize

from dask_boost._binning.cuts import NO_THRESHOLDS, Cuts, Thresholds, summary_size
from dask_boost._binning.summary import Summary
from dask_boost._model.classes import Classes
from dask_boost._model.column_map import ColumnMap
from dask_boost._model.kernel.codes import Codebook
from dask_boost._model.twins import Twins
from dask_boost._planning.job import Layout
from dask_boost._table.table import Table


@dataclass(frozen=True)
class FeatureEncoding:
    """How the rows of all of a fit's matrices are handed to XGBoost."""

    column_map: ColumnMap
    is_sparse: bool
    classes: Classes | None
    on_gpu: bool
    as_version_1: bool = False
    columns: tuple[int, ...] | None = None
    """Those of the view that is trained on. Two sets of an array's columns may look alike."""
    may_have_twins: bool = False

    @classmethod
    def of_schema(cls, table: Table) -> FeatureEncoding:
        """Return how a new model of trees gets a table on a CPU, with numbers as its labels."""
        schema, column_map = table.schema, ColumnMap(table.schema)
        if table.is_sparse:
            column_map = ColumnMap.keeping(schema, table.filled_positions(schema))
        return cls(column_map, table.is_sparse, None, on_gpu=False)

    def has_values_of(self, other: FeatureEncoding) -> bool:
        """Whether both give XGBoost the same features."""
        like_other = replace(
            self, classes=other.classes, on_gpu=other.on_gpu, may_have_twins=other.may_have_twins
        )
        return like_other == other


@dataclass(frozen=True)
class Summaries:
    """What summarising a table has found, from which the cuts of any of its columns are drawn."""

    encoding: FeatureEncoding
    max_bin: int
    summary: Summary
    counts: np.ndarray
    """The number of values in each column."""
    least_shares: np.ndarray
    """The share of each column's weight that a bin must hold."""

    def suit(self, encoding: FeatureEncoding, max_bin: int) -> bool:
        is_as_fine = summary_size(max_bin) == summary_size(self.max_bin)
        return is_as_fine and self.encoding.has_values_of(encoding)


@dataclass(frozen=True)
class ShardFormat:
    """A training matrix's encoding and cuts, which its eval sets take too."""

    encoding: FeatureEncoding
    cuts: Cuts | None
    """None if XGBoost finds its own, and the planner does not need them."""
    cuts_for: Callable[[Thresholds], Cuts] | None = None
    """Draws the cuts for a model that a fit continues. It is set only if thin bins are merged,
    because no bin may then be merged across one of the model's splits."""
    drawn_for: Thresholds = NO_THRESHOLDS
    """The splits that ``cuts`` was drawn for."""
    twins: Twins | None = None
    complete: frozenset[int] = frozenset()
    """The columns that have no gaps in the rows that the cuts come from."""
    token: str = field(default_factory=lambda: uuid.uuid4().hex)
    _suited: dict[str, bool] = field(default_factory=dict)
    """The answers of ``suits``, as drawing the cuts of wide data takes seconds."""

    @cached_property
    def column_map(self) -> ColumnMap:
        """That of the encoding, with any twins."""
        plain = self.encoding.column_map
        return ColumnMap(plain.schema, plain.columns, self.twins) if self.twins else plain

    @cached_property
    def as_reference(self) -> ShardFormat:
        """The format of a matrix that has this one's as its ``ref``."""
        if self.cuts is None:
            return self
        return replace(self, cuts=self.cuts.opened(self.column_map), token=f"{self.token} as ref")

    @cached_property
    def codebook(self) -> Codebook | None:
        """The codes that a working set can keep in place of the rows that the cuts come from."""
        return self.cuts.codebook(self.column_map, self.complete) if self.cuts else None

    @cached_property
    def codebook_for_others(self) -> Codebook | None:
        """The same for the rows of another matrix, which may have gaps anywhere."""
        return self.cuts.codebook(self.column_map, frozenset()) if self.cuts else None

    def has_max_bin(self, max_bin: int) -> bool:
        """Whether its cuts, if it has any, were drawn for so many bins."""
        return self.cuts is None or self.cuts.max_bin == max_bin

    def suits(self, thresholds: Thresholds) -> bool:
        """Whether a model with these splits would get the same cuts."""
        same_splits = all(map(np.array_equal, thresholds, self.drawn_for))
        if same_splits or self.cuts is None or self.cuts_for is None:
            return True
        token = tokenize(thresholds)
        if token not in self._suited:
            self._suited[token] = self.cuts.has_edges_of(self.cuts_for(thresholds))
        return self._suited[token]


@dataclass(frozen=True)
class ShardRecord:
    """The shards that one worker built for a fit."""

    layout: Layout
    views: list[str]
    """The keys of the rows that were trained on, and then those of the eval sets."""
    tokens: set[str]
    setting: tuple[object, ...]
    """All else that they depend on: the cuts, and the worker's place among the others."""


@dataclass
class Cache:
    """What the workers hold under one id, from when loading begins until the matrix is freed."""

    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    owner: str | None = field(default_factory=lambda: uuid.uuid4().hex)
    """This copy's id as an owner of the workers' data. None in a pickled copy until a fit."""
    shard_format: ShardFormat | None = None
    built: dict[str, ShardRecord] = field(default_factory=dict)
    """How each worker held its rows when this was last trained on."""
    has_shards: bool = False
    checked_columns: set[tuple[int, ...] | None] = field(default_factory=set)
    """The ``Table.columns`` that have passed ``check_for_a_new_model``."""
    binning_seconds: float = 0
    """The longest that building the shards has taken."""
    largest_share: float = 1
    """The share of the blocks that one worker is likely to have, from when they were read."""

    def record_reading(self, largest_share: float) -> None:
        self.largest_share = largest_share

    def record_layout(self, workers: Collection[str], built: dict[str, ShardRecord]) -> None:
        """Have later plans on these workers prefer this layout, to keep what gets built of it."""
        others = {worker: record for worker, record in self.built.items() if worker not in workers}
        self.built = others | built

    def record_shards(self, binning_seconds: float) -> None:
        """Note that the workers have shards. Building only some of them is quicker than all."""
        self.has_shards, self.binning_seconds = True, max(self.binning_seconds, binning_seconds)
