"""The loading step: computes each partition once, and keeps its rows on a worker as blocks.

A task returns only a description of its blocks, so Dask never holds raw rows for us.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from dask.typing import Key

from dask_boost._blocks.block import FEATURES, BlockKey
from dask_boost._blocks.checksum import Checksum
from dask_boost._blocks.queries import QID
from dask_boost._config import Limits
from dask_boost._input.catalog import Catalog
from dask_boost._input.graph import (
    is_persisted,
    partition_graph,
)
from dask_boost._input.lineage import Lineage
from dask_boost._input.row_column import Reading, RowColumn
from dask_boost._input.row_order import check_may_pair
from dask_boost._model.schema import Schema
from dask_boost._planning.memory import WHOLE_SHARE
from dask_boost._protocol.events import Notice
from dask_boost._protocol.rpc import Call
from dask_boost._scheduler.plugin import BoostSchedulerPlugin
from dask_boost._scheduler.retirement import HandoverTerms
from dask_boost._session.session import FitSession
from dask_boost._steps.context import FitContext
from dask_boost._steps.load_tasks import Source, load_partitions
from dask_boost._steps.pairing import trace
from dask_boost._steps.plan import make_room_to_load, provisional_plan
from dask_boost._table.dataset import Dataset, Loaded
from dask_boost.errors import DataError

_READING_AGAIN = (
    "The data is read again, because it and {} come from a merge, sort or shuffle, and have the "
    "same row order only if they are computed together. To avoid that, make all subsets before the "
    "first fit, or write the data to Parquet."
)
_Columns = Mapping[RowColumn, Dataset]
"""Columns to load, each with the matrix whose rows it chooses."""


class SourceChanged(DataError):
    """A partition was computed a second time, and came out differently."""

    @classmethod
    def in_field(cls, field: str) -> SourceChanged:
        return cls(
            f"Some of {field} had to be computed again, and came out differently. Seed what is "
            "random in it or write it to Parquet, and make a new matrix."
        )


class ReloadNeeded(Exception):
    """Blocks that were sorted by query are gone, so their matrix has to be read whole."""


def load(context: FitContext, columns: Sequence[RowColumn] = ()) -> None:
    """Read what no earlier fit has read, unless the matrices' shape rules the job out.

    That is the matrices, the masks of subsets, and any ``columns`` for the training matrix.
    """
    for matrix in context.matrices:
        matrix.check_open()
    # An eval set is read along with the training matrix, whose columns may turn out to need it
    # read otherwise. A matrix that is read as it was asked to be suits, so this ends.
    while True:
        _choose_features(context, columns)
        pending = _pending_columns(context, columns)
        if unread := [dataset for dataset in context.datasets if not dataset.is_read]:
            provisional_plan(context)
            make_room_to_load(context)
        elif not pending:
            return
        with context.timed("loading"):
            _read(context.session, unread, pending, context.limits)


def _choose_features(context: FitContext, columns: Sequence[RowColumn]) -> None:
    """Have each matrix read the features that the fit needs, or raise if it lacks some."""
    owner, model = context.cuts_owner, Schema.from_booster(context.model) if context.model else None
    if context.resumed and owner.is_read:
        model = context.schema()
    for dataset in dict.fromkeys([owner, *context.datasets]):
        schema = model if dataset is owner else context.schema()
        if dataset.read_for(schema, as_version_1=context.as_version_1):
            for column in [*dataset.masks, *columns]:
                column.reading = None
            if QID in dataset.fields:
                dataset.query_ids.reading = None


def select_rows(context: FitContext, columns: Sequence[RowColumn] = ()) -> None:
    """Find the rows of the subsets, once ``load`` and ``group_queries`` have run."""
    for column, dataset in _needed_columns(context, columns).items():
        if column.reading and column.reading.features != dataset.catalog.checksums[FEATURES]:
            raise DataError(
                f"The data had to be computed again and came in another order, which {column.name} "
                "does not follow. Write the data to Parquet, and make a new matrix."
            )
    for matrix in context.matrices:
        matrix.find_rows()


def _needed_columns(context: FitContext, columns: Sequence[RowColumn]) -> dict[RowColumn, Dataset]:
    needed = dict.fromkeys(columns, context.train.dataset)
    for matrix in context.matrices:
        needed |= dict.fromkeys(matrix.masks, matrix.dataset)
    for dataset in set(needed.values()):
        if QID in dataset.fields and (not dataset.is_read or dataset.catalog.source.is_scattered):
            needed[dataset.query_ids] = dataset
    return needed


def _pending_columns(context: FitContext, columns: Sequence[RowColumn]) -> dict[RowColumn, Dataset]:
    """Return the columns to load now. Their matrix is marked unread if it must come with them."""

    def is_pending(column: RowColumn, dataset: Dataset) -> bool:
        if column.reading is None or not column.reading.is_tied:
            return column.reading is None
        return not dataset.is_read or column.reading.features != dataset.catalog.checksums[FEATURES]

    def needs_the_features(column: RowColumn, dataset: Dataset) -> bool:
        if not dataset.is_read:
            return False
        graph, (keys,) = partition_graph([column.source])
        return Lineage.trace(graph, keys).needs_one_run_with(dataset.catalog.order.lineage)

    needed = _needed_columns(context, columns)
    for column, dataset in needed.items():
        if is_pending(column, dataset) and needs_the_features(column, dataset):
            if dataset.catalog.order.lineage.reorderings:
                context.session.emit(Notice(_READING_AGAIN.format(column.name)))
            _mark_unread(dataset)
    reading = {d for c, d in needed.items() if is_pending(c, d)}
    # Other subsets are likely to be used next, and their masks to have the same source.
    for dataset in reading | {dataset for dataset in context.datasets if not dataset.is_read}:
        for mask in list(dataset.masks):
            if not (mask in needed or mask.has_failed or needs_the_features(mask, dataset)):
                needed[mask] = dataset
    return {column: dataset for column, dataset in needed.items() if is_pending(column, dataset)}


def _read(
    session: FitSession, datasets: Sequence[Dataset], columns: _Columns, limits: Limits
) -> None:
    """Load whole matrices and columns, in one graph because they often come from one source."""
    owners = [(dataset, field, None) for dataset in datasets for field in dataset.fields.values()]
    wanted = [*owners, *((dataset, column.source, column) for column, dataset in columns.items())]
    graph, keys = partition_graph([field for _, field, _ in wanted])
    sources = [
        Source(dataset, field, own, range(len(own)), column)
        for (dataset, field, column), own in zip(wanted, keys, strict=True)
    ]
    for dataset in datasets:
        own_keys = {s.name: s.keys for s in sources if s.dataset is dataset and not s.column}
        _start_loading(session, dataset, graph, own_keys, limits)
    lineages: dict[str, dict[str, Lineage]] = defaultdict(dict)
    for source in sources:
        lineage = trace(session.client, graph, source.keys, source.field)
        lineages[source.result_id][source.name] = lineage
        if not source.column:  # What is wrong with a column is said only if a fit uses it.
            check_may_pair(lineages[source.result_id][FEATURES], lineage, source.name)
    for column in columns:
        column.has_failed = True
    results = load_partitions(session, graph, sources, limits)
    results = {owner: result.with_lineages(lineages[owner]) for owner, result in results.items()}
    are_usable = [dataset.adopt(results[dataset.state.id].kinds) for dataset in datasets]
    if not all(are_usable):  # Each time settles some column for good.
        return _read(session, datasets, columns, limits)
    for dataset in datasets:
        catalog = Catalog(list(dataset.fields), results[dataset.state.id])
        if earlier_checksums := dataset.state.earlier_checksums:
            _check_same_rows(earlier_checksums, catalog)
        dataset.state.catalog = catalog
    for column, dataset in columns.items():
        result, catalog = results[column.id], dataset.catalog
        order = result.orders[column.name]
        is_tied = order.lineage.needs_one_run_with(catalog.order.lineage)
        column.reading = Reading(result.pieces, order, is_tied, catalog.checksums[FEATURES])
        column.has_failed = False


def _start_loading(
    session: FitSession,
    dataset: Dataset,
    graph: dict[Key, Any],
    keys: dict[str, list[Key]],
    limits: Limits,
) -> None:
    """Free what the workers hold of a matrix, and give it a new id to be loaded under."""
    earlier = dataset.loaded or Loaded()
    dataset.free(wait=True)
    least_limit = min(worker.memory_limit for worker in session.workers)
    loaded = dataset.loaded = Loaded(
        graph=graph,
        keys=keys,
        is_persisted=is_persisted(graph, keys[FEATURES]),
        largest_whole=int(WHOLE_SHARE * limits.memory_fraction * least_limit),
        shard_format=earlier.shard_format,
        earlier_checksums=earlier.earlier_checksums,
    )
    dataset.client = dataset.client or session.client
    assert loaded.owner is not None
    terms = HandoverTerms(session.claim, limits, session.timeout)
    session.call(
        Call(BoostSchedulerPlugin.own_matrix, dataset.client.id, loaded.owner, loaded.id, terms)
    )


def _check_same_rows(earlier: Mapping[str, Checksum], catalog: Catalog) -> None:
    """Raise unless a matrix that was read again has the same rows, in any order."""
    has_moved = {name: catalog.checksums[name] != earlier[name] for name in earlier}
    for name in earlier:
        if not catalog.checksums[name].has_rows_of(earlier[name]):
            raise SourceChanged.in_field(name)
        moves_with_features = catalog.orders[name].lineage.needs_one_run_with(catalog.order.lineage)
        if has_moved[name] != has_moved[FEATURES] and not moves_with_features:
            raise SourceChanged.in_field(name if has_moved[name] else FEATURES)


def read_again(
    session: FitSession, blocks: Mapping[Dataset, Collection[BlockKey]], limits: Limits
) -> None:
    """Recompute the partitions behind blocks that were lost, or not kept.

    If the blocks differ, their matrix counts as unread again and ``SourceChanged`` is raised.
    Reading it whole then shows whether a shuffle has only reordered its rows.
    """
    if regrouped := [dataset for dataset in blocks if dataset.catalog.is_regrouped]:
        for dataset in regrouped:
            _mark_unread(dataset)
        raise ReloadNeeded
    graph: dict[Key, Any] = {}
    for source in {id(dataset.state.graph): dataset.state.graph for dataset in blocks}.values():
        graph |= source
    sources = [
        Source(dataset, dataset.fields[name], own, {k.partition for k in keys if k.field == name})
        for dataset, keys in blocks.items()
        for name, own in dataset.state.keys.items()
    ]
    changed, results = [], load_partitions(session, graph, sources, limits)
    for dataset, keys in blocks.items():
        if missing := set(keys) - {block.key for block in results[dataset.state.id].blocks}:
            _mark_unread(dataset)
            changed.append(min(missing).field)
    if changed:
        raise SourceChanged.in_field(changed[0])


def _mark_unread(dataset: Dataset) -> None:
    dataset.state.earlier_checksums, dataset.state.catalog = dataset.catalog.checksums, None
