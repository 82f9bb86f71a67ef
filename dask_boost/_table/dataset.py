"""The state behind a matrix: its options, its present table, and its hold on the workers' data."""

from __future__ import annotations

import contextlib
import uuid
import weakref
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import dask
import numpy as np
from distributed import Client

from dask_boost._blocks.block import FEATURES
from dask_boost._blocks.queries import QID, hash_runs
from dask_boost._input.row_column import RowColumn
from dask_boost._input.source import Field, check_one_per_column
from dask_boost._model.schema import Schema
from dask_boost._protocol.rpc import Call
from dask_boost._scheduler.plugin import BoostSchedulerPlugin
from dask_boost._scheduler.retirement import HandoverTerms
from dask_boost._session import connection
from dask_boost._session.session import FitSession
from dask_boost._table.cache import Cache, FeatureEncoding, ShardFormat
from dask_boost._table.table import Table
from dask_boost.errors import DataError


@dataclass(eq=False)
class Dataset:
    """What a ``DaskDMatrix`` and its subsets share."""

    client: Client | None
    """The client that owns the workers' data. None in a pickled copy, until its first fit."""
    _table: Table
    source: Field
    """The features as the user has given them. The table may have only those of some model."""
    storage: str
    feature_weights: Any = None
    """The argument as it was given, because a Dask collection is not computed before a fit."""
    workers: Collection[str] | None = None
    """A tuple of names or addresses as given, which the first fit turns into a set of names."""
    binned: bool = False
    """True for a ``DaskQuantileDMatrix``."""
    max_bin: int | None = None
    min_values_per_bin: int | None = None
    ref: Dataset | None = None
    held: Cache | None = None
    """What the workers hold, if anything."""
    closed: bool = False
    claim_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    """Names the matrix in a ``Claim``. Unlike a table's id, it outlasts a new read."""
    masks: weakref.WeakSet[RowColumn] = field(default_factory=weakref.WeakSet)
    """The masks of its subsets. They are all loaded together, whichever a fit needs."""

    def __post_init__(self) -> None:
        if not dask.is_dask_collection(self.feature_weights):
            self.feature_weights = self.column_weights  # This checks them at once.

    def __getstate__(self) -> dict[str, Any]:
        held = self.held and replace(self.held, owner=None)
        return vars(self) | {"client": None, "held": held, "masks": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, masks=weakref.WeakSet())

    # The table

    @property
    def table(self) -> Table:
        self.check_open()
        return self._table

    @property
    def is_read(self) -> bool:
        return self._table.is_read

    def use(self, table: Table) -> None:
        """Go on with another table. All views of the matrix then select from that."""
        self._table = table

    def read_for(self, model: Schema | None, *, as_version_1: bool = False) -> bool:
        """Choose how to read the features: as a model needs them, or else all as they are.

        The first release read all columns, and all text as categories. Returns True if what has
        been read will not do, and has been freed.
        """
        table, source = self.table, self.source
        wanted = source if model is None else source.for_model(model)
        if as_version_1:
            wanted = source.keeping_text(range(source.width if source.is_frame else 0))
            is_read_alike = table.features.selected is None and not table.features.converter.lists
        else:
            is_read_alike = model is not None or table.suits_a_new_model
        if table.suits(wanted) and is_read_alike:
            return False
        wanted.check_columns()
        was_read = table.is_read or bool(table.expected)
        if was_read:
            self.free(wait=True)
        other = table.unread().with_field(FEATURES, wanted)
        self.use(replace(other, is_for_a_model=model is not None or as_version_1))
        return was_read

    def check_columns_once(self) -> None:
        """Check the table's columns for a new model, unless an earlier fit has."""
        if not self.cache.has_checked_columns:
            self.table.check_for_a_new_model()
            self.cache.has_checked_columns = True

    def read_label_as_classes(self) -> None:
        """Have the labels read as classes, unless they are several columns of 0 and 1."""
        label = self.table.fields["label"]
        if label.width == 1:
            converter = replace(label.converter, as_classes=True)
            self.use(self.table.with_field("label", replace(label, converter=converter)))

    @cached_property
    def query_ids(self) -> RowColumn:
        """The hashes of ``qid``, which tell where sorting by query has put each row."""
        return RowColumn(self.table.fields[QID], hash_runs)

    def source_rows(self) -> np.ndarray | None:
        """Return each row's number in the source, or None if that is its number in the table."""
        catalog = self.table.catalog
        if not catalog.is_regrouped:
            return None
        runs = self.query_ids.pieces(catalog.order)
        return np.argsort(np.concatenate([np.repeat(*run) for run in runs]), kind="stable")

    # Options

    def keep_only_bins(
        self, max_bin: int | None, min_values_per_bin: int | None, ref: Dataset | None
    ) -> None:
        """Make this the state of a ``DaskQuantileDMatrix``, given that class's own arguments."""
        self.binned, self.max_bin, self.min_values_per_bin = True, max_bin, min_values_per_bin
        if ref is not None:
            self.ref, self.max_bin = ref.ref or ref, max_bin or ref.max_bin
            self.min_values_per_bin = ref.min_values_per_bin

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

    def worker_names(self, client: Client) -> frozenset[str] | None:
        """Return the names of the only workers that fits on this matrix may use, or None."""
        if isinstance(self.workers, tuple):
            names = Call(BoostSchedulerPlugin.worker_names, self.workers)
            self.workers = connection.call(client, names)
        return None if self.workers is None else frozenset(self.workers)

    def is_binned_with(self, train: Dataset, encoding: FeatureEncoding) -> bool:
        """Whether this matrix's shards hold bins, and not raw values, as an eval set of ``train``.

        An eval set can be binned only if the training matrix has cuts to lend. A sparse one is not
        binned on a CPU, where predicting from bins visits every column of every row.
        """
        return self.binned and train.binned and (encoding.on_gpu or not encoding.is_sparse)

    # The workers' data

    @property
    def cache(self) -> Cache:
        """``held``, for a step that runs after loading has begun."""
        self.check_open()
        assert self.held is not None
        return self.held

    def check_open(self) -> None:
        if self.closed:
            raise DataError("The matrix was closed while it was in use. Make a new one.")

    def hold_anew(self, session: FitSession) -> str:
        """Free what the workers hold, and return a new id under which they are to load."""
        table, shard_format = self.table, self.held.shard_format if self.held else None
        self.free(wait=True)
        self.use(table)
        self.client, owner = self.client or session.client, uuid.uuid4().hex
        self.held = Cache(owner=owner, shard_format=shard_format)
        terms = HandoverTerms(session.claim, session.settings)
        session.call(
            Call(BoostSchedulerPlugin.own_matrix, self.client.id, owner, self.held.id, terms)
        )
        return self.cache.id

    def share_original(self, session: FitSession) -> None:
        """Have a pickled copy use what the workers hold for its original, if that is still open."""
        if self.held and not self.held.owner:
            self.client, owner = session.client, uuid.uuid4().hex
            share = Call(BoostSchedulerPlugin.share_matrix, self.client.id, owner, self.held.id)
            if session.call(share):
                self.held = replace(self.held, owner=owner)
            else:
                self.free(wait=False)

    def keep_shard_format(self, shard_format: ShardFormat) -> ShardFormat:
        """Keep cuts and an encoding for later fits, and return them."""
        self.cache.shard_format = shard_format
        return shard_format

    def close(self) -> None:
        self.closed = True
        self.free(wait=True)

    def free(self, *, wait: bool) -> None:
        """Free all that the workers hold. The next fit would read the source again."""
        held, self.held = self.held, None
        self.use(self._table.unread())
        if held and held.owner:
            self._send(Call(BoostSchedulerPlugin.drop_matrix, held.owner, held.id), wait)

    def free_subset(self, key: str, *, wait: bool) -> None:
        """Free the shards of one subset."""
        if self.held and self.held.owner:
            self._send(Call(BoostSchedulerPlugin.drop_subset, self.held.id, key), wait)

    def _send(self, drop: Call[BoostSchedulerPlugin, None], wait: bool) -> None:
        client = self.client
        if client and client.status == "running":
            if wait and not client.asynchronous:
                with contextlib.suppress(OSError):
                    return connection.call(client, drop)
            connection.call_soon(client, drop, until_delivered=True)
