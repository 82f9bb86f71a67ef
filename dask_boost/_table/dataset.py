"""The client's record of a matrix: its source, and what the fits so far have found out."""

from __future__ import annotations

import contextlib
import uuid
import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import dask
import numpy as np
from dask.task_spec import GraphNode
from dask.typing import Key
from distributed import Client

from dask_boost._binning.cuts import NO_THRESHOLDS, Cuts, Thresholds
from dask_boost._blocks.block import FEATURES, Kind
from dask_boost._blocks.checksum import Checksum
from dask_boost._blocks.column_set import ColumnSet
from dask_boost._blocks.queries import QID, QID_WORDS, hash_runs
from dask_boost._input.catalog import Catalog, ColumnStats
from dask_boost._input.columns import is_text
from dask_boost._input.kinds import ColumnKinds
from dask_boost._input.row_column import RowColumn
from dask_boost._input.source import Field, check_one_per_column
from dask_boost._model.categories import Categories
from dask_boost._model.classes import Classes
from dask_boost._model.column_map import ColumnMap
from dask_boost._model.encoder import Encoder
from dask_boost._model.schema import CATEGORICAL, Schema
from dask_boost._planning.job import Layout
from dask_boost._protocol.rpc import Call
from dask_boost._scheduler.plugin import BoostSchedulerPlugin
from dask_boost._session import connection
from dask_boost._session.session import FitSession
from dask_boost.errors import DataError, warn


@dataclass(frozen=True)
class FeatureEncoding:
    """How the rows of all of a fit's matrices are handed to XGBoost."""

    column_map: ColumnMap
    is_sparse: bool
    classes: Classes | None
    on_gpu: bool
    as_version_1: bool = False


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
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    def suits(self, thresholds: Thresholds) -> bool:
        """Whether a model with these splits would get the same cuts."""
        same_splits = all(map(np.array_equal, thresholds, self.drawn_for))
        if same_splits or self.cuts is None or self.cuts_for is None:
            return True
        return self.cuts.has_edges_of(self.cuts_for(thresholds))


@dataclass(frozen=True)
class ShardRecord:
    """The shards that one worker built for a fit."""

    layout: Layout
    selections: list[str]
    """The keys of the rows that were trained on, and then those of the eval sets."""
    tokens: set[str]


@dataclass
class Loaded:
    """What reading the source produced. The workers hold the rest under ``id``."""

    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    graph: dict[Key, GraphNode] = field(default_factory=dict)
    keys: dict[str, list[Key]] = field(default_factory=dict)
    """The keys in ``graph`` of each field's partitions."""
    is_persisted: bool = False
    largest_whole: int = 0
    """The size above which Parquet is read in batches. Reading again must give the same blocks."""
    catalog: Catalog | None = None
    shard_format: ShardFormat | None = None
    built: dict[str, ShardRecord] = field(default_factory=dict)
    """How each worker held its rows when this was last trained on."""
    has_shards: bool = False
    has_checked_columns: bool = False
    binning_seconds: float = 0
    """How long one thread would have taken to build the shards of all workers."""
    owner: str | None = field(default_factory=lambda: uuid.uuid4().hex)
    """This copy's id as an owner of the workers' data. None in a pickled copy until a fit."""
    earlier_checksums: dict[str, Checksum] = field(default_factory=dict)
    """Each field's checksum, if the source is being read anew and must give the same rows."""


@dataclass(eq=False)
class Dataset:
    """The state behind a ``DaskDMatrix`` or ``DaskQuantileDMatrix``."""

    client: Client | None
    """The client that owns the workers' data. None in a pickled copy, until its first fit."""
    fields: dict[str, Field]
    """What is read. The features are those of ``source`` that were needed: see ``read_for``."""
    source: Field
    """The features as the user has given them."""
    binned: bool
    """True for a ``DaskQuantileDMatrix``."""
    storage: str
    feature_types: tuple[str, ...] | None
    """XGBoost's type for each of the user's columns, if the user has given them."""
    feature_weights: Any
    """The argument as it was given, because a Dask collection is not computed before a fit."""
    workers: Collection[str] | None = None
    """A tuple of names or addresses as given, which the first fit turns into a set of names."""
    max_bin: int | None = None
    min_values_per_bin: int | None = None
    ref: Dataset | None = None
    loaded: Loaded | None = None
    closed: bool = False
    is_read_for_a_model: bool = False
    """Whether the features are read as some model needs them, and not just as they are."""
    claim_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    """Names the matrix in a ``Claim``. Unlike ``loaded.id``, it outlasts a new read."""
    masks: weakref.WeakSet[RowColumn] = field(default_factory=weakref.WeakSet)
    """The masks of its subsets. They are all loaded together, whichever a fit needs."""

    def __getstate__(self) -> dict[str, Any]:
        loaded = self.loaded and replace(self.loaded, owner=None)
        return vars(self) | {"client": None, "loaded": loaded, "masks": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, masks=weakref.WeakSet())

    def share_original(self, session: FitSession) -> None:
        """Have a pickled copy use what the workers hold for its original, if that is still open."""
        if self.loaded and not self.loaded.owner:
            self.client, owner = session.client, uuid.uuid4().hex
            share = Call(BoostSchedulerPlugin.share_matrix, self.client.id, owner, self.loaded.id)
            self.loaded = replace(self.loaded, owner=owner) if session.call(share) else None

    def free(self, *, wait: bool) -> None:
        """Free all that the workers hold. The next fit would read the source again."""
        loaded, self.loaded = self.loaded, None
        if loaded and loaded.owner:
            self._send(Call(BoostSchedulerPlugin.drop_matrix, loaded.owner, loaded.id), wait)

    def free_subset(self, key: str, *, wait: bool) -> None:
        """Free the shards of one subset."""
        if self.loaded and self.loaded.owner:
            self._send(Call(BoostSchedulerPlugin.drop_subset, self.loaded.id, key), wait)

    def _send(self, drop: Call[BoostSchedulerPlugin, None], wait: bool) -> None:
        if (client := self.client) and client.status == "running":
            if wait and not client.asynchronous:
                with contextlib.suppress(OSError):
                    return connection.call(client, drop)
            connection.call_soon(client, drop, until_delivered=True)

    def suits(self, wanted: Field) -> bool:
        """Whether what has been read will do where the features are needed as ``wanted``."""
        if not self._was_read:
            return False
        if not wanted.is_frame:
            return True
        return self.features.gives(wanted, self._found.held_as_values)

    def read_for(self, model: Schema | None, *, as_version_1: bool = False) -> bool:
        """Choose how to read the features: as a model needs them, or else all as they are.

        The first release read all columns, and all text as categories. Returns True if what has
        been read will not do, and has been freed.
        """
        wanted = self.source if model is None else self.source.for_model(model)
        if as_version_1:
            wanted = self.source.keeping_text(range(self.source.width * self.source.is_frame))
        is_whole = self.features.selected is None and not self.features.converter.lists
        if self.suits(wanted) and (is_whole if as_version_1 else model or self._shows_own_kinds):
            return False
        wanted.check_columns()
        self.fields = self.fields | {FEATURES: wanted}
        self.is_read_for_a_model = model is not None or as_version_1
        if self._was_read:
            self.free(wait=True)
            return True
        return False

    @property
    def _shows_own_kinds(self) -> bool:
        """Whether what has been read is what a new model would find: all columns, as they are."""
        if not self.is_read_for_a_model:
            return True
        field = self.features
        for position, contents in self._found.contents.items():
            dtype = field.dtypes[field.converter.origins[position]]
            took_values_for_labels = not (contents.is_declared or is_text(dtype)) and (
                field.converter.origins[position] in field.converter.labelled
            )
            if took_values_for_labels or any(name.startswith("[") for name in contents.names):
                return False
        return field.selected is None

    @property
    def _found(self) -> ColumnKinds:
        return self.catalog.kinds if self.is_read else ColumnKinds()

    def adopt(self, kinds: ColumnKinds) -> bool:
        """Take on what loading has found of the columns. Returns False if it must be repeated."""
        features, is_usable = self.features.as_found(kinds)
        self.fields = self.fields | {FEATURES: features}
        return is_usable

    @cached_property
    def query_ids(self) -> RowColumn:
        """The hashes of ``qid``, which tell where sorting by query has put each row."""
        return RowColumn(self.fields[QID], hash_runs)

    def source_rows(self) -> np.ndarray | None:
        """Return each row's number in the source, or None if that is its number in the catalog."""
        if not self.catalog.is_regrouped:
            return None
        runs = self.query_ids.pieces(self.catalog.order)
        return np.argsort(np.concatenate([np.repeat(*run) for run in runs]), kind="stable")

    @cached_property
    def column_weights(self) -> np.ndarray | None:
        """``feature_weights``, computed and checked. It has one for each of the user's columns."""
        if self.feature_weights is None:
            return None
        given = dask.compute(self.feature_weights, scheduler=self.client)[0]
        weights = np.asarray(given, np.float32).ravel()
        check_one_per_column("feature_weights", weights, self.source.width)
        if not (weights >= 0).all() or not weights.any():
            raise DataError("feature_weights must not be negative, NaN or all zero.")
        return weights

    @property
    def features(self) -> Field:
        return self.fields[FEATURES]

    @property
    def side_widths(self) -> dict[str, int]:
        """For each field but the features, the words that one row takes in its blocks."""
        sides = {name: field.width for name, field in self.fields.items() if name != FEATURES}
        return sides | ({QID: QID_WORDS} if QID in sides else {})

    @property
    def has_classes(self) -> bool:
        """Whether the labels are a classifier's, which need not be numbers."""
        return "label" in self.fields and self.fields["label"].converter.as_classes

    def read_label_as_classes(self) -> None:
        """Have the labels read as classes, unless they are several columns of 0 and 1."""
        if (label := self.fields["label"]).width == 1:
            converter = replace(label.converter, as_classes=True)
            self.fields["label"] = replace(label, converter=converter)

    @property
    def names(self) -> tuple[str, ...] | None:
        return self.features.names

    @property
    def state(self) -> Loaded:
        """``loaded``, for a step that runs after loading has begun."""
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
    def _was_read(self) -> bool:
        """Whether the matrix is read, or is to be read again with the same result."""
        return self.is_read or bool(self.loaded and self.loaded.earlier_checksums)

    @property
    def is_persisted(self) -> bool:
        """Whether Dask holds the rows as the blocks have them, so that those need not be kept."""
        return self.is_read and self.state.is_persisted and not self.catalog.is_regrouped

    @property
    def column_stats(self) -> ColumnStats:
        return self.catalog.column_stats if self.is_read else ColumnStats()

    @property
    def is_sparse(self) -> bool:
        """Whether any column is sparse, or before the matrix is read whether any may be."""
        return (
            bool(self.column_stats.sparse_columns) if self.is_read else self.features.may_be_sparse
        )

    def is_binned_with(self, train: Dataset, encoding: FeatureEncoding) -> bool:
        """Whether this matrix's shards hold bins, and not raw values, as an eval set of ``train``.

        An eval set can be binned only if the training matrix has cuts to lend. A sparse one is not
        binned on a CPU, where predicting from bins visits every column of every row.
        """
        return self.binned and train.binned and (encoding.on_gpu or not encoding.is_sparse)

    def kinds(self) -> dict[int, Kind | None]:
        """Return what the columns are that are not plain numbers, with None for categories."""
        found, believed = self._found, self._believed_categorical
        return found.decided | {
            p: None for p in self.labels() if p in believed and p not in found.numeric
        }

    @property
    def _believed_categorical(self) -> Sequence[int]:
        """The positions whose text is categories, whatever it spells."""
        types = self.features.per_feature(self.feature_types) if self.feature_types else ()
        return [position for position, kind in enumerate(types) if kind == CATEGORICAL]

    def labels(self) -> dict[int, Categories]:
        """Return the categories that each column has if it is read as such, by position."""
        return {p: own.labels for p, own in self._found.contents.items() if own.categories}

    @property
    def has_empty_text(self) -> bool:
        """Whether some values that the blocks hold are missing to a model."""
        return any(own.has_empty_text for own in self._found.contents.values())

    def schema(self) -> Schema:
        """Return the columns. Their kinds and meaning of zero are known only once read."""
        width, kinds, labels = self.features.width, self.kinds(), self.labels()
        categories = {p: labels[p] for p, kind in kinds.items() if kind is None}
        times: dict[int, Kind] = {
            p: kind for p, kind in kinds.items() if kind and kind != "numbers"
        }
        types = self.feature_types and tuple(self.features.per_feature(self.feature_types))
        if types is None and (numeric := self.features.numeric_types):
            types = tuple(
                CATEGORICAL if p in categories else kind for p, kind in enumerate(numeric)
            )
        zeros = self.column_stats.absent_zeros - ColumnSet.from_positions(categories)
        schema = Schema(width, self.names, types, categories, zeros, times, self._found.origins)
        return schema.trained_with_missing(self.features.converter.missing)

    def check_columns_of_a_new_model(self) -> None:
        """Raise if some text would be misread as categories, and warn of ids. It is done once."""
        if self.state.has_checked_columns:
            return
        categories, contents = self.schema().categories, self._found.contents
        for position in sorted(categories.keys() - self._believed_categorical):
            contents[position].check_is_words()
        self.state.has_checked_columns = True
        for position, own in contents.items():
            if own.is_like_ids(position in categories):
                warn(
                    f"Column {own.label!r} has another value in nearly every row, as an id has. A "
                    "model can learn nothing from that which holds for new rows. Drop the column."
                )

    def encoder(self, column_map: ColumnMap) -> Encoder:
        """Return what brings this matrix's blocks into line with a model's columns."""
        positions = column_map.schema.positions_in(self.names, self.features.width)
        return Encoder(
            column_map, positions, self.features.is_frame, self.features.converter.missing
        )

    def filled_positions(self, schema: Schema) -> np.ndarray:
        """Return the schema's positions at which this matrix has any value."""
        encoder, filled = self.encoder(ColumnMap(schema)), self.column_stats.filled
        if encoder.positions is not None:
            filled = np.flatnonzero(np.isin(encoder.positions, filled))
        return np.append(filled, encoder.valued_zeros(self.column_stats.absent_zeros).positions)

    def written_zeros(self, column_map: ColumnMap) -> int:
        """Return how many stored zeros a sparse row may gain when it is encoded."""
        absent = self.column_stats.absent_zeros
        return len(self.encoder(column_map).written_zeros(absent)) if absent else 0
