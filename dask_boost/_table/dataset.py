"""The state behind a matrix: its options, its present table, and its hold on the workers' data."""

from __future__ import annotations

import contextlib
import threading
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
from dask_boost._input.row_column import RowColumn
from dask_boost._input.source import Field, check_one_per_column
from dask_boost._model.schema import Schema
from dask_boost._protocol.events import Notice
from dask_boost._protocol.rpc import Call
from dask_boost._scheduler.matrices import Matrices
from dask_boost._scheduler.plugin import BoostSchedulerPlugin, SchedulerCall
from dask_boost._scheduler.retirement import HandoverTerms
from dask_boost._session import connection
from dask_boost._session.session import FitSession
from dask_boost._table.cache import Cache, FeatureEncoding, Summaries
from dask_boost._table.table import Table
from dask_boost.errors import DataError

_adding_a_column = threading.Lock()
"""Any thread may make a subset while a fit is loading."""
_NUMBERED_ANEW = (
    "The source was read again, and its rows came in another order. Take the matrix's kept columns "
    "and predictions anew. To fix the order for good, save the matrix."
)


@dataclass(frozen=True)
class Numbering:
    """The index that kept columns and predictions give the rows, while those have one order."""

    table: str | None
    """The ``table_token`` of that order."""
    start: int = 0
    id: str = field(default_factory=lambda: uuid.uuid4().hex)


@dataclass(eq=False)
class Dataset:
    """What a ``DaskDMatrix`` and its subsets and views share."""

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
    ref_columns: tuple[int, ...] | None = None
    """The ``View.columns`` of the matrix that was given as ``ref``."""
    summaries: Summaries | None = None
    numbering: Numbering | None = None
    held: Cache | None = None
    """What the workers hold, if anything."""
    closed: bool = False
    claim_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    """Names the matrix in a ``Claim``. Unlike a table's id, it outlasts a new read."""
    _row_columns: weakref.WeakSet[RowColumn] = field(default_factory=weakref.WeakSet)

    @classmethod
    def like(cls, other: Dataset, table: Table) -> Dataset:
        """Return the state of a new matrix that has the options of another."""
        return cls(
            other.client,
            table,
            table.features.without_lists(),
            other.storage,
            other.feature_weights,
            other.workers,
            other.binned,
            other.max_bin,
            other.min_values_per_bin,
            other.ref,
            other.ref_columns,
        )

    def __post_init__(self) -> None:
        if not dask.is_dask_collection(self.feature_weights):
            self.feature_weights = self.column_weights  # This checks them at once.

    def __getstate__(self) -> dict[str, Any]:
        held = self.held and replace(self.held, owner=None)
        return vars(self) | {"client": None, "held": held, "_row_columns": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _row_columns=weakref.WeakSet())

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

    def use_without_source(self, table: Table) -> None:
        """Go on with a table whose fields are outlines."""
        self._table, self.source = table, table.features.without_lists()
        self.numbering = None

    def follow(self, earlier: Table) -> None:
        """Have the rows read so that they can be appended to those of another table."""
        known = earlier.features.converter
        converter = replace(self.source.converter, lists=known.lists, categorical=known.categorical)
        self.source = replace(self.source, converter=converter)
        last = max(key.partition for key in earlier.catalog.source.block_keys())
        ends = [
            run.first_partition + len(keys) for run in earlier.runs for keys in run.keys.values()
        ]
        self._table = replace(self._table, first_partition=max(last + 1, *ends, 0))

    def number_rows(self, session: FitSession) -> None:
        """Give the rows that have been read a ``numbering``.

        If they have come in another order than before, it goes on after the earlier one. Frames
        that were taken from that can then not be paired with later ones by mistake.
        """
        catalog, earlier = self.table.catalog, self.numbering
        if earlier is None or not self.table.is_numbered:
            self.numbering = Numbering(catalog.order.table)
        elif earlier.table != catalog.order.table:
            session.call(Call(Matrices.end_numbering, earlier.id))
            session.emit(Notice(_NUMBERED_ANEW))
            self.numbering = Numbering(catalog.order.table, earlier.start + catalog.rows)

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
        if not table.has_source:
            raise DataError(
                "The matrix holds as numbers, dates or lists some column that the model has read "
                "otherwise, and after open_matrix or append there is no source to read again. Make "
                "the matrix with the model's dtypes, such as `astype('category')`."
            )
        wanted.check_columns()
        was_read = table.is_read or table.is_fixed or bool(table.expected)
        self.use(table.from_source())
        if was_read:
            self.free(wait=True)
        other = self.table.with_field(FEATURES, wanted)
        self.use(replace(other, is_for_a_model=model is not None or as_version_1))
        return was_read

    @property
    def row_columns(self) -> set[RowColumn]:
        """Those of its subsets and views. They are all loaded together, whichever a fit needs."""
        with _adding_a_column:
            return set(self._row_columns)

    def add_row_column(self, column: RowColumn) -> None:
        with _adding_a_column:
            self._row_columns.add(column)

    # Options

    def keep_only_bins(self, max_bin: int | None, min_values_per_bin: int | None) -> None:
        """Make this the state of a ``DaskQuantileDMatrix``, given that class's own arguments."""
        self.binned, self.max_bin, self.min_values_per_bin = True, max_bin, min_values_per_bin

    def take_cuts_of(self, ref: Dataset, columns: tuple[int, ...] | None) -> None:
        """Have this matrix, if it is trained on, use the cuts of some columns of another."""
        self.ref, self.ref_columns = ref, columns
        self.max_bin, self.min_values_per_bin = self.max_bin or ref.max_bin, ref.min_values_per_bin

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
        summaries = self.summaries
        self.free(wait=True)
        self._table, self.summaries = table, summaries
        self.client, owner = self.client or session.client, uuid.uuid4().hex
        self.held = Cache(owner=owner, shard_format=shard_format)
        terms = HandoverTerms(session.claim, session.settings)
        session.call(Call(Matrices.own_matrix, self.client.id, owner, self.held.id, terms))
        return self.cache.id

    def share_original(self, session: FitSession) -> None:
        """Have a pickled copy use what the workers hold for its original, if that is still open."""
        if self.held and not self.held.owner:
            self.client, owner = session.client, uuid.uuid4().hex
            share = Call(Matrices.share_matrix, self.client.id, owner, self.held.id)
            if session.call(share):
                self.held = replace(self.held, owner=owner)
            else:
                self.free(wait=False)

    def keep_summaries(self, summaries: Summaries) -> Summaries:
        """Keep summaries for other views and for saving, and return them."""
        self.summaries = summaries
        return summaries

    def close(self) -> None:
        self.closed = True
        self.free(wait=True)

    def free(self, *, wait: bool) -> None:
        """Free all that the workers hold. The next fit would read the source again."""
        held, self.held = self.held, None
        self.use(self._table.unread())
        if not self._table.is_fixed:
            self.summaries = None
        if held and held.owner:
            self._send(Call(Matrices.drop_matrix, held.owner, held.id), wait)

    def free_view(self, key: str | None, fields: frozenset[str], *, wait: bool) -> None:
        """Free the shards that have a view's key, and the blocks of its own fields."""
        if self.held and self.held.owner and (key or fields):
            self._send(Call(Matrices.drop_view, self.held.id, key, fields), wait)

    def _send(self, drop: SchedulerCall[None], wait: bool) -> None:
        client = self.client
        if client and client.status == "running":
            if wait and not client.asynchronous:
                with contextlib.suppress(OSError):
                    return connection.call(client, drop)
            connection.call_soon(client, drop, until_delivered=True)
