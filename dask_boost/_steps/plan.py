"""The planning step: asks the workers what room they have, and has the planner decide.

The planner runs several times in a fit, each time with more facts, so that no step starts unless
the job may still fit. This module runs on the client.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from dask.tokenize import tokenize

from dask_boost._blocks.block import FEATURES
from dask_boost._model.kernel.loading import repays_loading
from dask_boost._model.twins import Twins
from dask_boost._planning.budget import Budget, budgets
from dask_boost._planning.job import Job, MatrixStats, NnzProfile
from dask_boost._planning.memory import names_bytes
from dask_boost._planning.plan import Plan
from dask_boost._planning.planner import keeps_shards_while_loading, make_plan, would_fit
from dask_boost._planning.refusal import plan_or_refuse
from dask_boost._planning.resources import largest_share
from dask_boost._planning.working_set import on_least_sample, with_working_set
from dask_boost._protocol.events import Planned, Warned
from dask_boost._protocol.rpc import Call
from dask_boost._steps.context import FitContext
from dask_boost._steps.rows import window_rows
from dask_boost._table.cache import FeatureEncoding, ShardFormat
from dask_boost._table.dataset import Dataset
from dask_boost._table.table import Table
from dask_boost._table.view import View
from dask_boost._worker.plugin import BoostWorkerPlugin
from dask_boost.errors import BudgetError

_SPILL_MARGIN = 0.1
"""Dask's sizes are estimates, so this share of a worker's allowance is spilled on top."""
_LEAST_SUBSET = 10_000
"""A provisional plan gives a subset at least these rows, so that all workers share the reading."""
_SPARSE_COLUMN = 0.25
"""XGBoost stores a column sparsely below 0.2. Its pages are not our blocks, hence the margin."""


def final_plan(context: FitContext) -> Plan:
    """Return the plan for binning and boosting once the cuts are known, or raise its refusal."""
    cluster = worker_budgets(context)
    job = with_working_set(describe_job(context), context.working_set, cluster)
    return _with_reason(context, _planned(job, cluster))


def plan_and_make_room(context: FitContext, *, predicts_margins: bool) -> Plan:
    """Do as ``final_plan`` for an attempt that is to follow it, and spill what Dask has to.

    ``predicts_margins`` says that the raw rows are needed even where the shards are there.
    """
    cluster = worker_budgets(context, predicts_margins=predicts_margins)
    job = with_working_set(describe_job(context), context.working_set, cluster)
    plan = _planned(job, cluster)
    if spill_dask_data(context, plan):
        plan = _planned(
            job, worker_budgets(context, spillable=False, predicts_margins=predicts_margins)
        )
    plan = _with_reason(context, plan)
    context.attempt.emit(Planned(plan))
    if plan._warning:
        context.attempt.emit(Warned(plan._warning))
    return plan


def may_fit(context: FitContext) -> bool:
    """Return whether ``final_plan`` would find a plan."""
    return would_fit(describe_job(context), worker_budgets(context))


def provisional_plan(context: FitContext) -> Plan:
    """Return a plan for the steps before the cuts are known.

    It refuses only a job that would not fit even with a single bin in each column, and no gaps
    that twins could hide.
    """
    job, cluster = describe_job(context, is_provisional=True), worker_budgets(context)
    if context.working_set is not None:
        is_sized = context.working_set != "auto" and context.train.is_known
        job = (
            with_working_set(job, context.working_set, cluster)
            if is_sized
            else on_least_sample(job)
        )
    likely = make_plan(job, cluster)
    if likely.fits:
        return likely
    train = job.matrices[0]
    fewest = replace(job, bins=train.width, widest_column=1, summary_points=train.width)
    if context.may_have_twins:
        fewest = fewest.with_matrices(lambda matrix: replace(matrix, has_missing=False))
    if not train.nnz:
        least = make_plan(fewest, cluster)
        return least if least.fits else _planned(job, cluster)
    # Sparse columns may well have one bin, or hundreds. Only counting them gives a remedy.
    shallow = make_plan(replace(fewest, model_spec=replace(job.model_spec, max_depth=1)), cluster)
    return shallow if shallow.fits else _planned(fewest, cluster)


def make_room_to_load(context: FitContext) -> None:
    """Drop an earlier fit's shards on the workers that have no room to read beside them."""
    if context.held_ids:
        job = describe_job(context, is_provisional=True)
        tight = [b for b in worker_budgets(context) if not keeps_shards_while_loading(job, b)]
        drop_shards(context, [budget.worker.address for budget in tight])


def drop_shards(context: FitContext, workers: Sequence[str]) -> None:
    """Free the shards of the fit's matrices on these workers."""
    call = Call(BoostWorkerPlugin.drop_shards, context.held_ids)
    context.session.call_each(dict.fromkeys(workers, call))


def spill_dask_data(context: FitContext, plan: Plan) -> bool:
    """Move as many of Dask's results to disk as a plan needs. Returns whether it needs any."""
    sizes = {
        worker.address: worker._dask_bytes_to_spill + int(_SPILL_MARGIN * worker.allowed)
        for worker in plan.workers
        if worker._dask_bytes_to_spill
    }
    calls = {w: Call(BoostWorkerPlugin.spill_dask_data, size) for w, size in sizes.items()}
    context.session.call_each(calls)
    return bool(calls)


def view_keys(context: FitContext) -> list[str]:
    """Return keys that are equal for two fits if they need shards of the same rows."""
    return [f"{view.dataset.held and view.dataset.held.id} {view.key}" for view in context.matrices]


def shard_settings(context: FitContext, shard_format: ShardFormat) -> dict[str, tuple[object, ...]]:
    """Return each worker's ``ShardRecord.setting``."""
    addresses = context.attempt.addresses
    peers = len(addresses) if context.train.dataset.binned else sketching_group(context)
    return {worker: (shard_format.token, rank, peers) for rank, worker in enumerate(addresses)}


def sketching_group(context: FitContext) -> str:
    """Return a token of the workers, for a ``DaskDMatrix``.

    XGBoost's ranks sketch that together, and again for other parameters. Shards from different
    fits might not agree on whether that is due.
    """
    return tokenize(context.attempt.addresses)


def _with_reason(context: FitContext, plan: Plan) -> Plan:
    choice, count = context.attempt.choice, len(plan.workers)
    assert choice is not None
    if count == choice.count:
        return replace(plan, reason=str(choice))
    lack = "are busy" if count == len(context.attempt.workers) else "would get no rows"
    return replace(plan, reason=f"{choice} It trains on only {count:,}, as the others {lack}.")


def _planned(job: Job, cluster: Sequence[Budget]) -> Plan:
    plan = plan_or_refuse(job, cluster)
    if not plan.fits:
        raise BudgetError._for_plan(plan)
    return plan


def worker_budgets(
    context: FitContext, *, spillable: bool = True, predicts_margins: bool = False
) -> list[Budget]:
    """Ask each worker what it holds. Unless ``spillable``, Dask's results count as fixed in RAM."""
    attempt, ids, limits = context.attempt, context.held_ids, context.limits
    held = context.train.dataset.held
    built, views, tokens = held.built if held else {}, view_keys(context), {}
    shard_format = context.known_shard_format() if built else None
    if shard_format:
        tokens = attempt.call_workers(Call(BoostWorkerPlugin.shard_tokens, ids))
    settings = shard_settings(context, shard_format) if shard_format else {}
    complete = {
        address
        for address, setting in settings.items()
        if address in built and not predicts_margins
        if (built[address].views, built[address].setting) == (views, setting)
        if built[address].tokens <= tokens[address].keys()
    }
    if not context.train.dataset.binned and complete != settings.keys() & built.keys():
        complete = set()  # If one rank needs a new shard, all do.
    usages = []
    measuring = Call(BoostWorkerPlugin.usage, attempt.id, ids)
    for address, usage in attempt.call_workers(measuring).items():
        if not spillable:
            usage = replace(usage, held=usage.held + usage.spillable, spillable=0)
        earlier = built.get(address)
        if earlier and earlier.views[0] == views[0]:
            usage = replace(usage, layout=earlier.layout, has_all_shards=address in complete)
        usages.append(usage)
    return budgets(attempt.workers, usages, limits.memory_fraction, limits.gpu_fraction)


def describe_job(context: FitContext, *, is_provisional: bool = False) -> Job:
    """Describe the fit to the planner. Until the cuts are known, each column has ``max_bin``."""
    encoding = context.encoding()
    model_spec = replace(context.model_spec, folds=len(context.trained))
    column_map, categories = encoding.column_map, encoding.column_map.schema.categories
    shard_format = context.known_shard_format()
    twins = shard_format.twins if shard_format else None
    tables = {matrix.table: matrix for matrix in context.matrices}
    stats = {table: _source_stats(context, matrix, encoding) for table, matrix in tables.items()}
    if twins:
        stats = {
            table: _with_twins(context, stats[table], matrix, encoding, twins)
            for table, matrix in tables.items()
        }
    sources: dict[Dataset, MatrixStats] = {}
    for table, matrix in tables.items():
        sources.setdefault(matrix.dataset, stats[table])
    matrices = tuple(
        replace(
            _selected(stats[matrix.table], matrix, is_provisional),
            binned=context.is_binned(matrix, encoding),
            evaluated=matrix in context.evals or bool(context.folds),
            extra_bins=int(context.needs_extra_bins(matrix, encoding, twins)),
            code_bytes=_code_bytes(context, matrix, shard_format),
        )
        for matrix in context.matrices
    )
    parents: tuple[MatrixStats, ...] = ()
    if any(matrix.is_subset for matrix in context.matrices):
        moving = [m.dataset for m in context.matrices if is_provisional or not m.is_subset]
        parents = tuple(
            replace(source, block_share=1 if dataset in moving else _block_share(context, dataset))
            for dataset, source in sources.items()
        )
    cuts = shard_format.cuts if shard_format else None
    if shard_format and cuts:
        bins = cuts.bins(shard_format.column_map.of_shards.categorical_columns)
    else:
        most = max(1, min(model_spec.max_bin, sources[context.train.dataset].rows))
        bins = np.full(column_map.width, 1 if model_spec.linear else most)
        for position, column in categories.items():
            bins[column_map.column_of(position)] = len(column.names)
    summarises = context.needs_cuts(encoding) and (
        not cuts or "summarising" in context.attempt.seconds
    )
    window = window_rows(context.train.table, encoding) if summarises else 0
    points = cuts.summary_points if cuts else None
    names = {column_map.schema.describe(p): names_bytes(c.names) for p, c in categories.items()}
    return Job(
        matrices, model_spec, int(bins.sum()), int(bins.max()), window, points, names, parents
    )


def _block_share(context: FitContext, dataset: Dataset) -> float:
    """Return the most of a table's blocks that a worker has. They may be on others' workers too."""
    attempt = context.attempt
    as_read = max(dataset.cache.largest_share, largest_share(attempt.possible_ranks))
    return min(as_read, largest_share(attempt.workers))


def _code_bytes(context: FitContext, matrix: View, shard_format: ShardFormat | None) -> int:
    """Return the size of a row's codes, if a working set has enough to do to repay the kernel."""
    spec = context.model_spec
    trees = spec.rounds * spec.outputs * spec.parallel_trees
    if shard_format is None or spec.vector_leaf or not context.train.is_known:
        return 0
    if not repays_loading(context.train.count / len(context.attempt.workers), trees):
        return 0
    codebook = context.codebook(matrix, shard_format)
    return codebook.width if codebook else 0


def _selected(source: MatrixStats, matrix: View, is_provisional: bool) -> MatrixStats:
    """Describe some of a table's rows, given the description of them all."""
    if not matrix.is_subset:
        return source
    rows = matrix.count if matrix.is_known else 0
    if is_provisional:
        return replace(source, rows=max(rows, min(source.rows, _LEAST_SUBSET)), query_starts=None)
    # The subset may have the fullest rows.
    blocks = matrix.table.catalog.blocks[FEATURES]
    fullest = max(block.stored / block.rows for block in blocks) / matrix.table.features.width
    filled = max(source.filled, fullest)
    return replace(source, rows=rows, filled=filled, query_starts=matrix.query_starts)


def _with_twins(
    context: FitContext, stats: MatrixStats, matrix: View, encoding: FeatureEncoding, twins: Twins
) -> MatrixStats:
    """Describe a table as it is once these twins hide its gaps. An eval set may have others."""
    stats = replace(stats, width=len(twins.sources), filled=1, has_twins=True)
    complete = replace(stats, has_missing=False, has_sparse_column=False)
    if matrix.dataset is context.cuts_owner:
        return complete
    table, hidden = matrix.table, [*twins.numeric, *twins.gap_codes]
    shown = np.delete(table.encoder(encoding.column_map).sources, hidden)
    if _has_uncounted_gaps(table, encoding) or np.isin(shown, table.column_stats.with_gaps).any():
        return stats
    may_lose_categories = set(encoding.column_map.categorical_columns) - set(hidden)
    return replace(complete, has_missing=bool(may_lose_categories))


def _has_uncounted_gaps(table: Table, encoding: FeatureEncoding) -> bool:
    """Whether the encoded rows may lack values that the blocks have."""
    schema, missing = encoding.column_map.schema, table.features.converter.missing
    loses_values = (
        (bool(schema.missing_zeros) and missing != 0)
        or schema.missing not in (None, missing)
        or table.kinds.has_empty_text
    )
    return encoding.is_sparse or loses_values or (table.is_read and table.is_sparse)


def _source_stats(context: FitContext, matrix: View, encoding: FeatureEncoding) -> MatrixStats:
    """Describe all rows of a table to the planner, from what is known about it so far."""
    dataset, table = matrix.dataset, matrix.table
    may_lose_categories = bool(encoding.column_map.schema.categories) and (
        dataset is not context.cuts_owner or context.model is not None
    )
    is_moved_to_disk = context.attempt.terms.prefers_disk and dataset.storage == "auto"
    features, width = table.features, encoding.column_map.width
    known_rows = [sum(field.partition_rows or ()) for field in dataset.table.fields.values()]
    rows = table.catalog.rows if table.is_read else max(known_rows)
    blocks = table.catalog.blocks[FEATURES] if table.is_read else []
    zeros = table.written_zeros(encoding.column_map)
    absent = max(0, sum(block.rows * (features.width - zeros) - block.stored for block in blocks))
    uncounted = _has_uncounted_gaps(table, encoding)
    nnz = None
    if encoding.is_sparse:
        stored = [min(b.rows * width, b.stored + b.rows * zeros) for b in blocks]
        nnz = NnzProfile.from_blocks(
            [block.rows for block in blocks],
            stored,
            len(table.column_stats.well_filled) + zeros,
            sum(block.rare for block in blocks),
        )
    unread_words = 0 if table.is_sparse else rows * features.width
    return MatrixStats(
        rows=rows,
        width=width,
        side_values=sum(table.side_widths.values()),
        storage="disk" if is_moved_to_disk else dataset.storage,
        # A view may have the fullest columns.
        filled=min(1, (rows * features.width - absent) / max(1, rows * table.width)) if rows else 1,
        nnz=nnz,
        longest_row=max(
            (block.longest_row + zeros for block in blocks), default=1 if nnz else None
        ),
        has_missing=absent > 0 or may_lose_categories or uncounted,
        may_lack_complete_rows=uncounted or not all(block.has_complete_row for block in blocks),
        has_sparse_column=uncounted or any(block.emptiest < _SPARSE_COLUMN for block in blocks),
        block_words=sum(block.words for block in blocks) or unread_words,
        partition_bytes=(
            table.catalog.largest_partition if table.is_read else features.largest_partition
        ),
        is_frame=features.is_frame,
        converted_whole=table.is_sparse,
        is_read=table.is_read,
        has_margins="base_margin" in table.fields or context.model is not None,
        is_persisted=table.is_persisted,
        query_starts=table.catalog.query_starts if table.is_read else None,
    )
