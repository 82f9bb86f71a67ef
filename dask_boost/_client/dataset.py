"""The client's side of a matrix: its source, and what is known about it so far."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import dask
import numpy as np
from dask.task_spec import GraphNode
from dask.typing import Key
from distributed import Client

from dask_boost._binning.cuts import NO_THRESHOLDS, Cuts, Thresholds
from dask_boost._blocks.block import FEATURES
from dask_boost._blocks.checksum import Checksum
from dask_boost._blocks.column_set import ColumnSet
from dask_boost._blocks.queries import QID, QID_WORDS
from dask_boost._input.catalog import Catalog, ColumnStats
from dask_boost._input.source import Field, check_one_per_column
from dask_boost._model.classes import Classes
from dask_boost._model.column_map import ColumnMap
from dask_boost._model.encoder import Encoder
from dask_boost._model.schema import CATEGORICAL, Schema
from dask_boost._planning.job import Layout
from dask_boost._planning.plan import Plan
from dask_boost.errors import DataError


@dataclass(frozen=True)
class FeatureEncoding:
    """How the matrices of a fit are shown to XGBoost."""

    column_map: ColumnMap
    is_sparse: bool
    classes: Classes | None
    on_gpu: bool


@dataclass(frozen=True)
class Binning:
    """What a training matrix imposes on the matrices used with it."""

    encoding: FeatureEncoding
    cuts: Cuts | None
    cuts_for: Callable[[Thresholds], Cuts] | None = None
    """Where bins are merged, the cuts depend on the model that a fit continues."""
    drawn_for: Thresholds = NO_THRESHOLDS
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    def suits(self, thresholds: Thresholds) -> bool:
        """Whether a model with these splits would get the same cuts."""
        same_splits = all(map(np.array_equal, thresholds, self.drawn_for))
        if same_splits or self.cuts is None or self.cuts_for is None:
            return True
        return self.cuts.has_edges_of(self.cuts_for(thresholds))


@dataclass(frozen=True)
class ShardRecord:
    layout: Layout
    tokens: list[str]
    """Of the training shard and then the others."""


@dataclass
class Loaded:
    """What reading the source produced. The workers hold the rest under ``id``."""

    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    graph: dict[Key, GraphNode] = field(default_factory=dict)
    keys: dict[str, list[Key]] = field(default_factory=dict)
    catalog: Catalog | None = None
    binning: Binning | None = None
    built: dict[str, ShardRecord] = field(default_factory=dict)
    """How each worker held its rows when this was last trained on."""
    plan: Plan | None = None
    has_shards: bool = False
    holder: str | None = field(default_factory=lambda: uuid.uuid4().hex)
    """Tells apart the pickled copies that share this. None in one that has yet to own it."""
    earlier_checksums: dict[str, Checksum] = field(default_factory=dict)
    """By field, if the source is being read anew. It must give the same rows, in any order."""


@dataclass(eq=False)
class Dataset:
    client: Client | None
    """None in a pickled copy, until its first fit."""
    fields: dict[str, Field]
    binned: bool
    storage: str
    feature_names: tuple[str, ...] | None
    feature_types: tuple[str, ...] | None
    feature_weights: Any
    """As given, because computing a Dask collection has to wait for the first fit."""
    workers: Collection[str] | None = None
    """As given, and from the first fit on a frozenset of their names."""
    max_bin: int | None = None
    min_values_per_bin: int | None = None
    ref: Dataset | None = None
    loaded: Loaded | None = None
    closed: bool = False
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    def __getstate__(self) -> dict[str, Any]:
        loaded = self.loaded and replace(self.loaded, holder=None)
        return vars(self) | {"client": None, "loaded": loaded}

    @cached_property
    def column_weights(self) -> np.ndarray | None:
        if self.feature_weights is None:
            return None
        given = dask.compute(self.feature_weights, scheduler=self.client)[0]
        weights = np.asarray(given, np.float32).ravel()
        check_one_per_column("feature_weights", weights, self.features.width)
        if not (weights >= 0).all() or not weights.any():
            raise DataError("feature_weights must not be negative, NaN or all zero.")
        return weights

    @property
    def features(self) -> Field:
        return self.fields[FEATURES]

    @property
    def side_widths(self) -> dict[str, int]:
        """The words a row in the blocks of each field but the features."""
        sides = {name: field.width for name, field in self.fields.items() if name != FEATURES}
        return sides | ({QID: QID_WORDS} if QID in sides else {})

    @property
    def has_classes(self) -> bool:
        return "label" in self.fields and self.fields["label"].converter.as_classes

    def read_label_as_classes(self) -> None:
        """Several columns are left as they are: each answers a question of yes or no."""
        if (label := self.fields["label"]).width == 1:
            converter = replace(label.converter, as_classes=True)
            self.fields["label"] = replace(label, converter=converter)

    @property
    def names(self) -> tuple[str, ...] | None:
        return self.feature_names or self.features.names

    @property
    def state(self) -> Loaded:
        self.check_open()
        assert self.loaded is not None
        return self.loaded

    def check_open(self) -> None:
        if self.closed:
            raise DataError("The matrix was closed while it was in use. Make a new one.")

    @property
    def catalog(self) -> Catalog:
        catalog = self.state.catalog
        assert catalog is not None
        return catalog

    @property
    def is_read(self) -> bool:
        return self.loaded is not None and self.loaded.catalog is not None

    @property
    def column_stats(self) -> ColumnStats:
        return self.catalog.column_stats if self.is_read else ColumnStats()

    @property
    def is_sparse(self) -> bool:
        return (
            bool(self.column_stats.sparse_columns) if self.is_read else self.features.may_be_sparse
        )

    def is_binned_with(self, train: Dataset, encoding: FeatureEncoding) -> bool:
        """An eval set can be binned only if the training matrix has cuts to lend.

        Sparse ones are not on a CPU, where predicting from bins visits every column of every row.
        """
        return (
            self.binned
            and train.binned
            and (self is train or encoding.on_gpu or not encoding.is_sparse)
        )

    def schema(self) -> Schema:
        """Until the matrix is read, this lacks the categories and the zeros."""
        width = self.features.width
        categories = dict(self.catalog.kinds.categories) if self.is_read else {}
        for position in sorted(
            categories.keys() & self.catalog.kinds.numeric if categories else ()
        ):
            if categories.pop(position).names:
                raise DataError(
                    f"{Schema(width, self.names).describe(position)} holds text or categories in "
                    "some partitions and numbers in others. Give it one dtype, with `astype`."
                )
        types = self.feature_types
        if types is None and (numeric := self.features.numeric_types):
            types = tuple(
                CATEGORICAL if p in categories else kind for p, kind in enumerate(numeric)
            )
        says_missing = self.features.converter.missing == 0
        zeros = ColumnSet.first(width) if says_missing else self.column_stats.absent_zeros
        return Schema(
            width, self.names, types, categories, zeros - ColumnSet.from_positions(categories)
        )

    def encoder(self, column_map: ColumnMap) -> Encoder:
        positions = column_map.schema.positions_in(self.names, self.features.width)
        return Encoder(column_map, positions, self.features.is_frame)

    def filled_positions(self, schema: Schema) -> np.ndarray:
        """The schema's columns in which this matrix has any value."""
        encoder, filled = self.encoder(ColumnMap(schema)), self.column_stats.filled
        if encoder.positions is not None:
            filled = np.flatnonzero(np.isin(encoder.positions, filled))
        return np.append(filled, encoder.valued_zeros(self.column_stats.absent_zeros).positions)

    def written_zeros(self, column_map: ColumnMap) -> int:
        """How many zeros a row may gain when it is encoded."""
        absent = self.column_stats.absent_zeros
        return len(self.encoder(column_map).written_zeros(absent)) if absent else 0
