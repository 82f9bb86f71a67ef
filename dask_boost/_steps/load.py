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
from dask_boost._input.catalog import Catalog, LoadResult
from dask_boost._input.graph import (
    is_persisted,
    partition_graph,
)
from dask_boost._input.lineage import Lineage
from dask_boost._input.row_column import Reading, RowColumn
from dask_boost._input.row_order import check_may_pair
from dask_boost._planning.memory import WHOLE_SHARE
from dask_boost._protocol.events import Notice
from dask_boost._session.attempt import FitAttempt
from dask_boost._steps.context import FitContext
from dask_boost._steps.load_tasks import Source, load_partitions
from dask_boost._steps.pairing import trace
from dask_boost._steps.plan import make_room_to_load, provisional_plan
from dask_boost._table.dataset import Dataset
from dask_boost._table.table import SourceRun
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
        unread = [dataset for dataset in context.datasets if not dataset.is_read]
        if unread:
            provisional_plan(context)
            make_room_to_load(context)
        elif not pending:
            return
        with context.attempt.timed("loading"):
            _read(context.attempt, unread, pending)


def _choose_features(context: FitContext, columns: Sequence[RowColumn]) -> None:
    """Have each matrix read the features that the fit needs, or raise if it lacks some."""
    owner, model = context.cuts_owner, context.model.schema if context.model else None
    if context.resumed and owner.is_read:
        model = context.schema()
    for dataset in dict.fromkeys([owner, *context.datasets]):
        schema = model if dataset is owner else context.schema()
        if dataset.read_for(schema, as_version_1=context.as_version_1):
            for column in [*dataset.masks, *columns]:
                column.forget()
            if QID in dataset.table.fields:
                dataset.query_ids.forget()


def select_rows(context: FitContext, columns: Sequence[RowColumn] = ()) -> None:
    """Find the rows of the subsets, once ``load`` and ``group_queries`` have run."""
    for column, dataset in _needed_columns(context, columns).items():
        if column.reading and column.reading.features != dataset.table.catalog.checksums[FEATURES]:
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
        if QID in dataset.table.fields and (
            not dataset.is_read or dataset.table.catalog.source.is_scattered
        ):
            needed[dataset.query_ids] = dataset
    return needed


def _pending_columns(context: FitContext, columns: Sequence[RowColumn]) -> dict[RowColumn, Dataset]:
    """Return the columns to load now. Their matrix is marked unread if it must come with them."""

    def is_pending(column: RowColumn, dataset: Dataset) -> bool:
        if column.reading is None or not column.reading.is_tied:
            return column.reading is None
        return (
            not dataset.is_read
            or column.reading.features != dataset.table.catalog.checksums[FEATURES]
        )

    def needs_the_features(column: RowColumn, dataset: Dataset) -> bool:
        if not dataset.is_read:
            return False
        graph, (keys,) = partition_graph([column.source])
        return Lineage.trace(graph, keys).needs_one_run_with(dataset.table.catalog.order.lineage)

    needed = _needed_columns(context, columns)
    for column, dataset in needed.items():
        if is_pending(column, dataset) and needs_the_features(column, dataset):
            if dataset.table.catalog.order.lineage.reorderings:
                context.attempt.emit(Notice(_READING_AGAIN.format(column.name)))
            dataset.use(dataset.table.to_read_again())
    reading = {d for c, d in needed.items() if is_pending(c, d)}
    # Other subsets are likely to be used next, and their masks to have the same source.
    for dataset in reading | {dataset for dataset in context.datasets if not dataset.is_read}:
        for mask in list(dataset.masks):
            if not (mask in needed or mask.has_failed or needs_the_features(mask, dataset)):
                needed[mask] = dataset
    return {column: dataset for column, dataset in needed.items() if is_pending(column, dataset)}


def _read(attempt: FitAttempt, datasets: Sequence[Dataset], columns: _Columns) -> None:
    """Load whole matrices and columns, in one graph because they often come from one source."""
    fields = [(dataset, field) for dataset in datasets for field in dataset.table.fields.values()]
    graph, keys = partition_graph([*(field for _, field in fields), *(c.source for c in columns)])
    field_keys, column_keys = keys[: len(fields)], keys[len(fields) :]
    keys_by_name: dict[Dataset, dict[str, list[Key]]] = defaultdict(dict)
    for (dataset, field), partitions in zip(fields, field_keys, strict=True):
        keys_by_name[dataset][field.converter.field] = partitions
    runs = {
        dataset: _start_run(attempt, dataset, graph, keys_by_name[dataset]) for dataset in datasets
    }
    sources = [
        Source(dataset, runs[dataset], field, partitions, range(len(partitions)))
        for (dataset, field), partitions in zip(fields, field_keys, strict=True)
    ]
    for (column, dataset), partitions in zip(columns.items(), column_keys, strict=True):
        run = runs.get(dataset) or dataset.table.run
        sources.append(
            Source(dataset, run, column.source, partitions, range(len(partitions)), column)
        )

    lineages = _lineages(attempt, graph, sources)
    for column in columns:
        column.start_loading()
    results = load_partitions(attempt, graph, sources)
    results = {owner: result.with_lineages(lineages[owner]) for owner, result in results.items()}

    are_usable = [_spread_lists(dataset, results[run.id]) for dataset, run in runs.items()]
    if not all(are_usable):  # Each time settles some column for good.
        return _read(attempt, datasets, columns)
    for dataset, run in runs.items():
        catalog = Catalog(list(dataset.table.fields), results[run.id])
        _check_same_rows(dataset.table.expected, catalog)
        dataset.use(dataset.table.as_read(run, catalog))
    for column, dataset in columns.items():
        result, catalog = results[column.id], dataset.table.catalog
        order = result.orders[column.name]
        is_tied = order.lineage.needs_one_run_with(catalog.order.lineage)
        column.keep(Reading(result.pieces, order, is_tied, catalog.checksums[FEATURES]))


def _start_run(
    attempt: FitAttempt, dataset: Dataset, graph: dict[Key, Any], keys: dict[str, list[Key]]
) -> SourceRun:
    least_limit = min(worker.memory_limit for worker in attempt.workers)
    allowed = attempt.session.settings.limits.memory_fraction * least_limit
    return SourceRun(
        dataset.hold_anew(attempt.session),
        graph,
        keys,
        is_persisted(graph, keys[FEATURES]),
        largest_whole=int(WHOLE_SHARE * allowed),
    )


def _lineages(
    attempt: FitAttempt, graph: dict[Key, Any], sources: Sequence[Source]
) -> dict[str, dict[str, Lineage]]:
    """Return each source's lineage, by its ``result_id`` and name. Raises if fields cannot pair."""
    lineages: dict[str, dict[str, Lineage]] = defaultdict(dict)
    for source in sources:
        lineage = trace(attempt.session.client, graph, source.keys, source.field)
        lineages[source.result_id][source.name] = lineage
        if not source.column:  # What is wrong with a column is said only if a fit uses it.
            check_may_pair(lineages[source.result_id][FEATURES], lineage, source.name)
    return lineages


def _spread_lists(dataset: Dataset, result: LoadResult) -> bool:
    """Give an unread table the lists that were found. Returns whether the blocks have them so."""
    features, is_usable = result.kinds.with_lists_as_found(dataset.table.features)
    dataset.use(dataset.table.with_field(FEATURES, features))
    return is_usable


def _check_same_rows(earlier: Mapping[str, Checksum], catalog: Catalog) -> None:
    """Raise unless a matrix that was read again has the same rows, in any order."""
    has_moved = {name: catalog.checksums[name] != earlier[name] for name in earlier}
    for name in earlier:
        if not catalog.checksums[name].has_rows_of(earlier[name]):
            raise SourceChanged.in_field(name)
        moves_with_features = catalog.orders[name].lineage.needs_one_run_with(catalog.order.lineage)
        if has_moved[name] != has_moved[FEATURES] and not moves_with_features:
            raise SourceChanged.in_field(name if has_moved[name] else FEATURES)


def read_again(attempt: FitAttempt, blocks: Mapping[Dataset, Collection[BlockKey]]) -> None:
    """Recompute the partitions behind blocks that were lost, or not kept.

    If the blocks differ, their matrix counts as unread again and ``SourceChanged`` is raised.
    Reading it whole then shows whether a shuffle has only reordered its rows.
    """
    regrouped = [dataset for dataset in blocks if dataset.table.catalog.is_regrouped]
    for dataset in regrouped:
        dataset.use(dataset.table.to_read_again())
    if regrouped:
        raise ReloadNeeded
    graph: dict[Key, Any] = {}
    sources = []
    for dataset, keys in blocks.items():
        run = dataset.table.run
        graph |= run.graph
        for name, field in dataset.table.fields.items():
            partitions = {key.partition for key in keys if key.field == name}
            sources.append(Source(dataset, run, field, run.keys[name], partitions))
    changed, results = [], load_partitions(attempt, graph, sources)
    for dataset, keys in blocks.items():
        missing = set(keys) - {block.key for block in results[dataset.table.id].blocks}
        if missing:
            dataset.use(dataset.table.to_read_again())
            changed.append(min(missing).field)
    if changed:
        raise SourceChanged.in_field(changed[0])
