"""What one run of a matrix's source has given: its columns, and the blocks that hold its rows."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd

from dask_boost._blocks.block import FEATURES, KEEP, BlockKey
from dask_boost._blocks.checksum import Checksum
from dask_boost._blocks.column_set import ColumnSet
from dask_boost._blocks.queries import QID, QID_WORDS
from dask_boost._input.catalog import Catalog, ColumnStats, LoadResult
from dask_boost._input.graph import is_persisted
from dask_boost._input.keep import empty_keep_field, joined_meta
from dask_boost._input.kinds import ColumnKinds, Decision
from dask_boost._input.outline import Outline
from dask_boost._input.source import Field
from dask_boost._input.source_run import SourceRun
from dask_boost._model.categories import Categories
from dask_boost._model.column_map import ColumnMap
from dask_boost._model.encoder import Encoder
from dask_boost._model.schema import CATEGORICAL, Schema
from dask_boost._table.saved_file import SavedFile


@dataclass(frozen=True, eq=False)
class Table:
    """Fields that are read together, and what reading them has found. It never changes.

    Before it is read, it knows only what the collections declare, which does for a provisional
    plan. Reading gives another table, and so do sorting by query, reading other columns, saving
    and appending. A view has a table of its own, which shares the blocks of this.
    """

    fields: Mapping[str, Field]
    """What XGBoost is given."""
    feature_types: tuple[str, ...] | None = None
    """XGBoost's type for each of the user's columns, if the user has given them."""
    keep: Field | None = None
    has_source: bool = True
    """False if the fields are mere outlines, as after opening or appending."""
    first_partition: int = 0
    """The number to give the first partition, if these rows are to follow others."""
    is_for_a_model: bool = False
    """Whether the features are read as some model needs them, and not just as they are."""
    expected: Mapping[str, Checksum] = field(default_factory=dict)
    """Each field's checksum, if this is to have the rows of a table whose blocks were lost."""
    runs: tuple[SourceRun, ...] = ()
    """What can make lost blocks again."""
    files: Mapping[BlockKey, SavedFile] = field(default_factory=dict)
    """The blocks that have been saved."""
    columns: tuple[int, ...] | None = None
    """The numbers of those of the user's columns that a view has, or None for all."""
    _id: str | None = None
    _catalog: Catalog | None = None

    @classmethod
    def from_outlines(
        cls,
        outlines: Mapping[str, Outline],
        feature_types: tuple[str, ...] | None,
        kept_columns: pd.DataFrame | None,
        result: LoadResult,
        *,
        is_shuffled: bool,
    ) -> Table:
        """Return a table without a source, whose blocks are known. No worker holds it yet."""
        fields = {name: outline.field(name) for name, outline in outlines.items()}
        keep = None if kept_columns is None else empty_keep_field(kept_columns)
        table = cls(fields, feature_types, keep, has_source=False)
        names = list(table.stored_fields)
        return replace(
            table, _catalog=Catalog.without_source(names, result, is_shuffled=is_shuffled)
        )

    # Other tables

    def as_read(self, matrix: str, run: SourceRun, catalog: Catalog) -> Table:
        return replace(self, _id=matrix, runs=(run,), _catalog=catalog)

    def held_as(self, matrix: str) -> Table:
        """Return this fixed table as read. Its blocks are fetched when a step needs them."""
        return replace(self, _id=matrix)

    def with_catalog(self, catalog: Catalog) -> Table:
        return replace(self, _catalog=catalog)

    def from_source(self) -> Table:
        """Return an unread table of the same fields, whose rows may come out otherwise."""
        assert self.has_source
        return replace(self, expected={}, runs=(), files={}, _id=None, _catalog=None)

    def unread(self) -> Table:
        """Return this table as it is when the workers hold nothing of it."""
        if self.is_fixed:
            return replace(self, _id=None, _catalog=self.catalog.source)
        return self.from_source()

    def to_read_again(self) -> Table:
        """Return a table that gets all its blocks anew, and must turn out to have the same rows."""
        if self.is_fixed:
            return self.with_catalog(self.catalog.source)
        return replace(self.from_source(), expected=self.catalog.checksums)

    def with_field(self, name: str, new: Field) -> Table:
        """Return this unread table with another way to read one field."""
        assert self._catalog is None
        return replace(self, fields={**self.fields, name: new})

    def without_needless_files(self) -> Table:
        """Return this table with only the files of blocks that no source can make."""
        files = {key: file for key, file in self.files.items() if not self.run_of(key)}
        return replace(self, files=files)

    def followed_by(self, later: Table) -> Table:
        """Return the table of both tables' rows, under the id of the later."""
        outlines = {
            name: Outline.of(field).followed_by(Outline.of(later.fields[name]))
            for name, field in self.fields.items()
        }
        catalogs = [table.catalog.source for table in (self, later)]
        joined = Table.from_outlines(
            outlines,
            self.feature_types,
            joined_meta(self.keep, later.keep) if self.keep and later.keep else None,
            LoadResult.join(*(catalog.result for catalog in catalogs)),
            is_shuffled=any(catalog.order.lineage.is_shuffled for catalog in catalogs),
        )
        return replace(joined, runs=self.runs + later.runs, files=self.files, _id=later.id)

    # Rows

    @property
    def is_read(self) -> bool:
        return self._id is not None

    @property
    def is_fixed(self) -> bool:
        """Whether the rows and their order are known for good, so that it is never read whole."""
        return bool(self.files) or not self.has_source

    @property
    def is_numbered(self) -> bool:
        """Whether frames of its rows have their numbers as index, and not that of the source."""
        return self.keep is not None or not self.has_source

    @property
    def id(self) -> str:
        """What the workers hold the blocks and shards under."""
        assert self._id is not None
        return self._id

    @property
    def catalog(self) -> Catalog:
        assert self._catalog is not None
        return self._catalog

    @property
    def known_partitions(self) -> int:
        """Their number, or 0 for an unread frame, which Dask may compute to tell that."""
        if self._catalog:
            return len(self._catalog.partition_rows)
        return len(self.features.partition_rows or ())

    @cached_property
    def known_bytes(self) -> int:
        """The size of the features as blocks, or 0 if only reading would tell."""
        if self._catalog:
            return 4 * sum(block.words for block in self._catalog.blocks[FEATURES])
        return 4 * sum(self.features.partition_rows or ()) * self.features.width

    def run_of(self, block: BlockKey) -> SourceRun | None:
        return next((run for run in self.runs if run.has_made(block)), None)

    @cached_property
    def is_persisted(self) -> bool:
        """Whether Dask holds the rows as the blocks have them, so that those need not be kept."""
        if not self.is_read or self.is_fixed or self.catalog.is_regrouped:
            return False
        return is_persisted(self.runs[0].graph, self.runs[0].keys[FEATURES])

    # Columns

    @property
    def stored_fields(self) -> dict[str, Field]:
        """All that is read: ``fields``, and any kept columns."""
        return {**self.fields, KEEP: self.keep} if self.keep else dict(self.fields)

    @property
    def features(self) -> Field:
        """The features that the blocks have, of which a view may have fewer."""
        return self.fields[FEATURES]

    @cached_property
    def positions(self) -> Sequence[int]:
        """The position in the blocks of each of this table's features."""
        if self.columns is None:
            return range(self.features.width)
        by_column = defaultdict(list)
        for position, column in enumerate(self.features.origins_in_source):
            by_column[column].append(position)
        return [position for column in self.columns for position in by_column[column]]

    @property
    def width(self) -> int:
        return len(self.positions)

    @cached_property
    def names(self) -> tuple[str, ...] | None:
        names = self.features.names
        return tuple(names[position] for position in self.positions) if names else None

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
        return self._catalog.column_stats if self._catalog else ColumnStats()

    @property
    def is_sparse(self) -> bool:
        """Whether any column is sparse, or before the table is read whether any may be."""
        if self._catalog:
            return bool(self.column_stats.sparse_columns)
        return self.features.may_be_sparse

    @property
    def kinds(self) -> ColumnKinds:
        """What the columns were found to hold."""
        return self._catalog.kinds if self._catalog else ColumnKinds()

    @property
    def labels(self) -> dict[int, Categories]:
        """``ColumnKinds.labels``, by the positions of ``schema``."""
        labels = self.kinds.labels
        if self.columns is None:
            return labels
        return {new: labels[old] for new, old in enumerate(self.positions) if old in labels}

    def check_for_a_new_model(self) -> None:
        """Raise if some text would be misread as categories, and warn of ids."""
        positions = self.kinds.contents.keys() if self.columns is None else self.positions
        self.kinds.check_for_a_new_model(self._decision, self._said_to_be_categorical, positions)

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
            features.names,
            types,
            decision.categories,
            self.column_stats.absent_zeros - ColumnSet.from_positions(decision.categories),
            decision.times,
            decision.origins,
        )
        schema = schema.trained_with_missing(features.converter.missing)
        return schema if self.columns is None else schema.select(self.positions)

    def suits(self, wanted: Field) -> bool:
        """Whether what has been read will do where the features are needed as ``wanted``."""
        if not (self._catalog or self.expected):
            return False
        return not wanted.is_frame or self.features.gives(wanted, self.kinds.held_as_values)

    @property
    def suits_a_new_model(self) -> bool:
        """Whether what has been read is what a new model would find: all columns, as they are."""
        if not self.is_for_a_model:
            return True
        return self.features.selected is None and self.kinds.are_unbiased(self.features)

    def positions_of(self, schema: Schema, *, by_name: bool = True) -> list[int] | None:
        """Do as ``Schema.positions_in``, with the positions that the columns have in the blocks."""
        found = schema.positions_in(self.names if by_name else None, self.width)
        if self.columns is None:
            return found
        return [self.positions[position] for position in found or range(self.width)]

    def encoder(self, column_map: ColumnMap) -> Encoder:
        """Return what brings this table's blocks into line with a model's columns."""
        features = self.features
        positions = self.positions_of(column_map.schema)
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
