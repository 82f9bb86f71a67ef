"""What one run of a matrix's source has given: its columns, and the blocks that hold its rows."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from dask.task_spec import GraphNode
from dask.typing import Key

from dask_boost._blocks.block import FEATURES
from dask_boost._blocks.checksum import Checksum
from dask_boost._blocks.column_set import ColumnSet
from dask_boost._blocks.queries import QID, QID_WORDS
from dask_boost._input.catalog import Catalog, ColumnStats
from dask_boost._input.kinds import ColumnKinds, Decision
from dask_boost._input.source import Field
from dask_boost._model.column_map import ColumnMap
from dask_boost._model.encoder import Encoder
from dask_boost._model.schema import CATEGORICAL, Schema


@dataclass(frozen=True)
class SourceRun:
    """How a source is computed, so that a lost partition can be computed alike."""

    id: str
    """What the workers hold the blocks and shards under."""
    graph: dict[Key, GraphNode]
    keys: dict[str, list[Key]]
    """The keys in ``graph`` of each field's partitions."""
    is_persisted: bool
    largest_whole: int
    """The size above which Parquet is read in batches."""


@dataclass(frozen=True, eq=False)
class Table:
    """Fields that are read together, and what reading them has found. It never changes.

    Before it is read, it knows only what the collections declare, which does for a provisional
    plan. Reading gives another table, and so do sorting by query and reading other columns.
    """

    fields: Mapping[str, Field]
    feature_types: tuple[str, ...] | None = None
    """XGBoost's type for each of the user's columns, if the user has given them."""
    is_for_a_model: bool = False
    """Whether the features are read as some model needs them, and not just as they are."""
    expected: Mapping[str, Checksum] = field(default_factory=dict)
    """Each field's checksum, if this is to have the rows of a table whose blocks were lost."""
    _run: SourceRun | None = None
    _catalog: Catalog | None = None

    # Other tables

    def as_read(self, run: SourceRun, catalog: Catalog) -> Table:
        return replace(self, _run=run, _catalog=catalog)

    def unread(self) -> Table:
        """Return a table of the same fields, whose rows may come out otherwise."""
        return Table(self.fields, self.feature_types, self.is_for_a_model)

    def to_read_again(self) -> Table:
        """Return an unread table that must turn out to have the same rows."""
        return replace(self.unread(), expected=self.catalog.checksums)

    def with_field(self, name: str, new: Field) -> Table:
        """Return this unread table with another way to read one field."""
        assert not self.is_read
        return replace(self, fields={**self.fields, name: new})

    # Rows

    @property
    def is_read(self) -> bool:
        return self._catalog is not None

    @property
    def run(self) -> SourceRun:
        assert self._run is not None
        return self._run

    @property
    def id(self) -> str:
        return self.run.id

    @property
    def catalog(self) -> Catalog:
        assert self._catalog is not None
        return self._catalog

    @property
    def is_persisted(self) -> bool:
        """Whether Dask holds the rows as the blocks have them, so that those need not be kept."""
        return self.is_read and self.run.is_persisted and not self.catalog.is_regrouped

    # Columns

    @property
    def features(self) -> Field:
        return self.fields[FEATURES]

    @property
    def names(self) -> tuple[str, ...] | None:
        return self.features.names

    @property
    def side_widths(self) -> dict[str, int]:
        """For each field but the features, the words that one row takes in its blocks."""
        sides = {name: field.width for name, field in self.fields.items() if name != FEATURES}
        return sides | ({QID: QID_WORDS} if QID in sides else {})

    @property
    def has_classes(self) -> bool:
        """Whether the labels are a classifier's, which need not be numbers."""
        return "label" in self.fields and self.fields["label"].converter.as_classes

    @property
    def column_stats(self) -> ColumnStats:
        return self.catalog.column_stats if self.is_read else ColumnStats()

    @property
    def is_sparse(self) -> bool:
        """Whether any column is sparse, or before the table is read whether any may be."""
        if self.is_read:
            return bool(self.column_stats.sparse_columns)
        return self.features.may_be_sparse

    @property
    def kinds(self) -> ColumnKinds:
        """What the columns were found to hold."""
        return self.catalog.kinds if self.is_read else ColumnKinds()

    def check_for_a_new_model(self) -> None:
        """Raise if some text would be misread as categories, and warn of ids."""
        self.kinds.check_for_a_new_model(self._decision, self._said_to_be_categorical)

    @cached_property
    def _decision(self) -> Decision:
        return self.kinds.decide(self._said_to_be_categorical)

    @property
    def _said_to_be_categorical(self) -> set[int]:
        types = self.features.per_feature(self.feature_types) if self.feature_types else ()
        return {position for position, kind in enumerate(types) if kind == CATEGORICAL}

    @cached_property
    def schema(self) -> Schema:
        """The columns of a new model. Their kinds and meaning of zero are known only once read."""
        features, decision = self.features, self._decision
        types = self.feature_types and tuple(features.per_feature(self.feature_types))
        if types is None and features.numeric_types:
            types = tuple(
                CATEGORICAL if position in decision.categories else kind
                for position, kind in enumerate(features.numeric_types)
            )
        schema = Schema(
            features.width,
            self.names,
            types,
            decision.categories,
            self.column_stats.absent_zeros - ColumnSet.from_positions(decision.categories),
            decision.times,
            decision.origins,
        )
        return schema.trained_with_missing(features.converter.missing)

    def suits(self, wanted: Field) -> bool:
        """Whether what has been read will do where the features are needed as ``wanted``."""
        if not (self.is_read or self.expected):
            return False
        return not wanted.is_frame or self.features.gives(wanted, self.kinds.held_as_values)

    @property
    def suits_a_new_model(self) -> bool:
        """Whether what has been read is what a new model would find: all columns, as they are."""
        if not self.is_for_a_model:
            return True
        return self.features.selected is None and self.kinds.are_unbiased(self.features)

    def encoder(self, column_map: ColumnMap) -> Encoder:
        """Return what brings this table's blocks into line with a model's columns."""
        features = self.features
        positions = column_map.schema.positions_in(self.names, features.width)
        return Encoder(column_map, positions, features.is_frame, features.converter.missing)

    def filled_positions(self, schema: Schema) -> np.ndarray:
        """Return the schema's positions at which this table has any value."""
        encoder, filled = self.encoder(ColumnMap(schema)), self.column_stats.filled
        if encoder.positions is not None:
            filled = np.flatnonzero(np.isin(encoder.positions, filled))
        return np.append(filled, encoder.valued_zeros(self.column_stats.absent_zeros).positions)

    def written_zeros(self, column_map: ColumnMap) -> int:
        """Return how many stored zeros a sparse row may gain when it is encoded."""
        absent = self.column_stats.absent_zeros
        return len(self.encoder(column_map).written_zeros(absent)) if absent else 0
