"""The loading step: computes each partition once, and keeps its rows on a worker as blocks.

A task returns only a description of its blocks, so Dask never holds raw rows for us.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from dask.typing import Key

from dask_boost._blocks.block import FEATURES
from dask_boost._blocks.checksum import Checksum
from dask_boost._input.catalog import Catalog, LoadResult
from dask_boost._input.graph import (
    partition_graph,
)
from dask_boost._input.lineage import Lineage
from dask_boost._input.row_column import Reading, RowColumn
from dask_boost._input.row_order import check_may_pair
from dask_boost._input.source import Field
from dask_boost._input.source_run import SourceChanged, SourceRun
from dask_boost._planning.memory import WHOLE_SHARE
from dask_boost._planning.resources import largest_share
from dask_boost._protocol.events import Notice
from dask_boost._session.attempt import FitAttempt
from dask_boost._steps.context import FitContext
from dask_boost._steps.find_blocks import Needs, find_or_read_blocks
from dask_boost._steps.load_tasks import Source, load_partitions
from dask_boost._steps.pairing import trace
from dask_boost._steps.plan import make_room_to_load, provisional_plan
from dask_boost._table.dataset import Dataset
from dask_boost._table.kept import renewed, views_behind
from dask_boost.errors import DataError

_READING_AGAIN = (
    "The data is read again, because it and {} come from a merge, sort or shuffle, and have the "
    "same row order only if they are computed together. To avoid that, make all subsets before the "
    "first fit, or keep their columns with keep= and take them from the matrix's `kept`."
)
_Columns = Mapping[RowColumn, Dataset]
"""Columns to load, each with the matrix whose rows it chooses."""


def load(context: FitContext, columns: Sequence[RowColumn] = ()) -> None:
    """Read what no earlier fit has read, unless the matrices' shape rules the job out.

    That is the matrices, what their views need, and any ``columns`` for the training matrix.
    """
    for matrix in context.matrices:
        matrix.check_open()
    for dataset in dict.fromkeys([context.cuts_owner, *context.datasets]):
        if dataset.table.is_fixed and not dataset.is_read:
            dataset.use(dataset.table.held_as(dataset.hold_anew(context.session)))
            dataset.number_rows(context.session)
    # An eval set is read along with the training matrix, whose columns may turn out to need it
    # read otherwise. A matrix that is read as it was asked to be suits, so this ends.
    while True:
        if context.reads_features or not context.train.dataset.is_read:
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
    views = [*context.matrices, context.columns_view]
    # The other views of a matrix need its other columns.
    read_whole = {view.dataset for view in views if view.columns is not None}
    for dataset in dict.fromkeys([owner, *context.datasets]):
        schema = model if dataset is owner else context.schema()
        schema = None if dataset in read_whole else schema
        if dataset.read_for(schema, as_version_1=context.as_version_1):
            for column in [*dataset.row_columns, *columns]:
                column.forget()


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
        matrix.check_sides()


def _needed_columns(context: FitContext, columns: Sequence[RowColumn]) -> dict[RowColumn, Dataset]:
    needed: dict[RowColumn, Dataset] = {}

    def add(column: RowColumn, dataset: Dataset) -> None:
        if column not in needed:
            needed[column] = dataset
            for earlier in _columns_behind(column, dataset):
                add(earlier, dataset)

    for column in columns:
        add(column, context.train.dataset)
    for matrix in context.matrices:
        for column in matrix.row_columns:
            add(column, matrix.dataset)
    return needed


def _columns_behind(column: RowColumn, dataset: Dataset) -> list[RowColumn]:
    """Return the masks of the subsets from whose kept columns a column is derived."""
    return [mask for view, _ in views_behind(column.source, dataset) for mask in view.masks]


def _pending_columns(context: FitContext, columns: Sequence[RowColumn]) -> dict[RowColumn, Dataset]:
    """Return the columns to load now. Their matrix is marked unread if it must come with them."""

    def is_pending(column: RowColumn, dataset: Dataset) -> bool:
        reading = column.reading
        if reading is None or not dataset.is_read:
            return reading is None or reading.is_tied or column.reducer is None
        if column.reducer is None and reading.matrix != dataset.table.id:
            return True  # Its blocks have gone with those of the matrix.
        return reading.is_tied and reading.features != dataset.table.catalog.checksums[FEATURES]

    def has_to_wait(column: RowColumn, dataset: Dataset) -> bool:
        if not dataset.is_read:
            return bool(views_behind(column.source, dataset))
        return any(is_pending(mask, dataset) for mask in _columns_behind(column, dataset))

    def needs_the_features(column: RowColumn, dataset: Dataset) -> bool:
        if not dataset.is_read or dataset.table.is_fixed or views_behind(column.source, dataset):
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
        for column in dataset.row_columns - needed.keys():
            is_derived = views_behind(column.source, dataset)
            if not (is_derived or column.has_failed or needs_the_features(column, dataset)):
                needed[column] = dataset
    return {
        column: dataset
        for column, dataset in needed.items()
        if is_pending(column, dataset) and not has_to_wait(column, dataset)
    }


def _read(attempt: FitAttempt, datasets: Sequence[Dataset], columns: _Columns) -> None:
    """Load whole matrices and columns, in one graph because they often come from one source."""
    wanted: dict[Dataset | RowColumn, Mapping[str, Field]] = {
        **{dataset: dataset.table.stored_fields for dataset in datasets},
        **{c: {c.stored_name: _as_of_now(attempt, c, dataset)} for c, dataset in columns.items()},
    }
    graph, runs = _source_runs(attempt, wanted)
    for dataset in datasets:
        dataset.hold_anew(attempt.session)
        dataset.cache.record_reading(largest_share(attempt.workers))
    sources = []
    for owner, run in runs.items():
        column = owner if isinstance(owner, RowColumn) else None
        dataset = columns[owner] if isinstance(owner, RowColumn) else owner
        for name, keys in run.keys.items():
            sources.append(Source(dataset, dataset.cache.id, run, name, range(len(keys)), column))

    lineages = _lineages(attempt, graph, sources)
    for column in columns:
        column.start_loading()
    results = load_partitions(attempt, graph, sources)
    results = {run: result.with_lineages(lineages[run]) for run, result in results.items()}

    are_usable = [_spread_lists(dataset, results[runs[dataset].id]) for dataset in datasets]
    if not all(are_usable):  # Each time settles some column for good.
        return _read(attempt, datasets, columns)
    for dataset in datasets:
        table, run = dataset.table, runs[dataset]
        catalog = Catalog(list(table.stored_fields), results[run.id])
        _check_same_rows(table.expected, catalog)
        run = replace(run, fields=table.stored_fields)  # With the lists that were found.
        dataset.use(table.as_read(dataset.cache.id, run, catalog))
        dataset.number_rows(attempt.session)
    for column, dataset in columns.items():
        table, run = dataset.table, runs[column]
        result, features = results[run.id], table.catalog.checksums[FEATURES]
        order = result.orders[column.name]
        is_derived = bool(views_behind(column.source, dataset))
        is_tied = is_derived or order.lineage.needs_one_run_with(table.catalog.order.lineage)
        column.keep(Reading(result, order, is_tied, features, table.id, run))


def _as_of_now(attempt: FitAttempt, column: RowColumn, dataset: Dataset) -> Field:
    """Return a column's source. If that is the matrix's own blocks, see to it that they exist."""
    for view, name in views_behind(column.source, dataset):
        find_or_read_blocks(attempt, Needs.unsaved(dataset, [name]))
        view.find_rows()
    return renewed(attempt.session.client, column.source, dataset)


def _source_runs(
    attempt: FitAttempt, wanted: Mapping[Dataset | RowColumn, Mapping[str, Field]]
) -> tuple[dict[Key, Any], dict[Dataset | RowColumn, SourceRun]]:
    """Return one graph for the fields of some matrices and columns, and the run of each."""
    graph, keys = partition_graph([f for fields in wanted.values() for f in fields.values()])
    least_limit = min(worker.memory_limit for worker in attempt.workers)
    allowed = attempt.session.settings.limits.memory_fraction * least_limit
    runs, remaining = {}, iter(keys)
    for owner, fields in wanted.items():
        first = owner.table.first_partition if isinstance(owner, Dataset) else 0
        by_name = {name: next(remaining) for name in fields}
        runs[owner] = SourceRun(graph, fields, by_name, int(WHOLE_SHARE * allowed), first)
    return graph, runs


def _lineages(
    attempt: FitAttempt, graph: dict[Key, Any], sources: Sequence[Source]
) -> dict[str, dict[str, Lineage]]:
    """Return each source's lineage, by its run's id and its name. Raises if fields cannot pair."""
    lineages: dict[str, dict[str, Lineage]] = defaultdict(dict)
    for source in sources:
        of_run, name = lineages[source.run.id], source.field.converter.field
        of_run[name] = trace(attempt.session.client, graph, source.keys, source.field)
        if not source.column:  # What is wrong with a column is said only if a fit uses it.
            check_may_pair(of_run[FEATURES], of_run[name], name)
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
