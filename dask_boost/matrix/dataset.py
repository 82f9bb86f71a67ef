"""The client's side of a matrix: its source, and what is known about it so far."""

from __future__ import annotations

import uuid
from dataclasses import dataclass, field

import numpy as np
from dask.task_spec import GraphNode
from dask.typing import Key
from distributed import Client

from dask_boost.binning.cuts import Cuts
from dask_boost.data.blocks import FEATURES
from dask_boost.data.catalog import Catalog
from dask_boost.data.schema import CATEGORICAL, Encoder, Schema
from dask_boost.data.source import Field
from dask_boost.errors import DataError
from dask_boost.planning.job import Layout, Shape

_SPARSE_COLUMN = 0.25
"""XGBoost stores a column sparsely below 0.2. Its pages are not our blocks, hence the margin."""


@dataclass(frozen=True)
class Binning:
    """The columns and cuts that a training matrix imposes on the matrices used with it."""

    schema: Schema
    cuts: Cuts | None
    token: str = field(default_factory=lambda: uuid.uuid4().hex)


@dataclass(frozen=True)
class Built:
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
    built: dict[str, Built] = field(default_factory=dict)
    """How each worker held its rows when this was last trained on."""
    has_shards: bool = False


@dataclass(eq=False)
class Dataset:
    client: Client
    fields: dict[str, Field]
    binned: bool
    storage: str
    feature_names: tuple[str, ...] | None
    feature_types: tuple[str, ...] | None
    feature_weights: np.ndarray | None
    max_bin: int | None = None
    ref: Dataset | None = None
    loaded: Loaded | None = None
    closed: bool = False

    @property
    def features(self) -> Field:
        return self.fields[FEATURES]

    @property
    def names(self) -> tuple[str, ...] | None:
        return self.feature_names or self.features.names

    @property
    def state(self) -> Loaded:
        if self.loaded is None:
            raise DataError("The matrix was closed while it was in use. Make a new one.")
        return self.loaded

    @property
    def catalog(self) -> Catalog:
        catalog = self.state.catalog
        assert catalog is not None
        return catalog

    @property
    def is_read(self) -> bool:
        return self.loaded is not None and self.loaded.catalog is not None

    def is_binned_with(self, train: Dataset) -> bool:
        """An eval set can be binned only if the training matrix has cuts to lend."""
        return self.binned and train.binned

    def schema(self) -> Schema:
        """Until the matrix is read, this lacks the categories."""
        width = self.features.width
        categories = dict(self.catalog.kinds.categories) if self.is_read else {}
        for position in sorted(
            categories.keys() & self.catalog.kinds.numeric if categories else ()
        ):
            if categories.pop(position).labels:
                raise DataError(
                    f"{Schema(width, self.names).describe(position)} holds text or categories in "
                    "some partitions and numbers in others. Give it one dtype, with `astype`."
                )
        types = self.feature_types
        if types is None and (numeric := self.features.numeric_types):
            types = tuple(
                CATEGORICAL if p in categories else kind for p, kind in enumerate(numeric)
            )
        return Schema(width, self.names, types, categories)

    def encoder(self, schema: Schema) -> Encoder:
        positions = schema.positions_in(self.names, self.features.width)
        return Encoder(schema, positions, self.features.is_frame)

    def shape(self, *, binned: bool, evaluated: bool, may_blank: bool) -> Shape:
        """``may_blank`` says that recoding can turn values of this matrix into missing ones."""
        known_rows = [sum(f.partition_rows or ()) for f in self.fields.values()]
        width = self.features.width
        blocks = self.catalog.blocks[FEATURES] if self.is_read else []
        rows = self.catalog.rows if self.is_read else max(known_rows)
        absent = sum(block.rows * width - block.stored for block in blocks)
        return Shape(
            rows=rows,
            width=width,
            side_values=sum(f.width for name, f in self.fields.items() if name != FEATURES),
            storage=self.storage,
            binned=binned,
            filled=1 - absent / max(1, rows * width),
            has_missing=absent > 0 or may_blank,
            has_sparse_column=any(block.emptiest < _SPARSE_COLUMN for block in blocks),
            partition_bytes=(
                self.catalog.largest_partition if self.is_read else self.features.largest_partition
            ),
            is_frame=self.features.is_frame,
            evaluated=evaluated,
        )
