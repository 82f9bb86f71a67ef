"""Takes the matrices of one fit from wherever they stand to one shard each on every rank."""

from __future__ import annotations

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import xgboost

from dask_boost._binning.cuts import NO_THRESHOLDS, Thresholds
from dask_boost._blocks.block import FEATURES
from dask_boost._client.dataset import Binning, Dataset, FeatureEncoding
from dask_boost._client.session import FitSession
from dask_boost._config import Limits
from dask_boost._model.classes import Classes
from dask_boost._model.column_map import ColumnMap, thresholds
from dask_boost._model.schema import Schema
from dask_boost._planning.budget import Budget, budgets
from dask_boost._planning.job import Job, MatrixStats, ModelSpec, NnzProfile
from dask_boost._planning.plan import Plan
from dask_boost._planning.planner import keeps_shards_while_loading, make_plan
from dask_boost._planning.refusal import decide
from dask_boost._protocol.events import Planned
from dask_boost._steps import load
from dask_boost._steps.cuts import find_binning, whole_windows, window_rows
from dask_boost._steps.folds import Folds
from dask_boost._steps.group_queries import regroup
from dask_boost._steps.shards import Builder
from dask_boost._steps.transfer import gather, planned_ranges
from dask_boost.errors import BudgetError

_SPILL_MARGIN = 0.1
"""Dask's sizes are estimates, so this share of a worker's allowance is spilled on top."""
_SPARSE_COLUMN = 0.25
"""XGBoost stores a column sparsely below 0.2. Its pages are not our blocks, hence the margin."""


class Preparation:
    """A step is skipped if an earlier fit has done it, and none starts unless the job may fit."""

    def __init__(
        self,
        session: FitSession,
        train: Dataset,
        evals: Sequence[Dataset],
        model_spec: ModelSpec,
        model: xgboost.Booster | None,
        *,
        prefers_disk: bool = False,
        folds: Folds | None = None,
        on_read: Callable[[Classes | None], ModelSpec] | None = None,
    ) -> None:
        """``prefers_disk`` is for ``storage="auto"``.

        ``on_read`` may refuse the data, and returns the trees now that the classes are known.
        """
        self.datasets = list(dict.fromkeys([train, *evals]))
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self.phase = "loading"
        self.followed: Plan | None = None
        self._session = session
        self._prefers_disk = prefers_disk
        self._folds = folds
        self._on_read = on_read
        self._train = train
        self._evals = evals
        self._model_spec = model_spec
        self._model = model
        self._limits = Limits.from_config()
        self._owner = train.ref or train
        """The matrix whose columns and cuts the fit uses."""
        self._suits_model: dict[str, bool] = {}
        """By a binning's token."""

    def plan(self) -> Plan:
        return _again_if_changed(self._plan)

    def build(self) -> Plan:
        """Returns the plan that was followed."""
        return _again_if_changed(self._build)

    def drop_sketches(self) -> None:
        """XGBoost may have sketched raw shards on only some ranks when they were interrupted."""
        if not self._train.binned and self._train.loaded:
            self._session.ask("keep_shards", [self._train.loaded.id], ())

    def _plan(self) -> Plan:
        for dataset in self.datasets:
            dataset.check_open()
            dataset.encoder(self._encoding().column_map)  # Columns are matched before any is read.
        if unread := [dataset for dataset in self.datasets if not dataset.is_read]:
            if not (plan := self._provisional_plan()).fits:
                return plan
            self._make_room_to_load()
            with self.timed("loading"):
                load.read(self._session, unread, self._limits)
        for dataset in self.datasets:
            if dataset.catalog.is_scattered:
                if not (plan := self._provisional_plan()).fits:
                    return plan
                self._make_room_to_load()
                with self.timed("loading"):
                    regroup(self._session, plan, dataset, self._limits)
        if self._owner is not self._train and not self._has_binning():
            owner = Preparation(self._session, self._owner, [], self._model_spec, self._model)
            if not (plan := owner.plan()).fits:
                return plan
        if classes := self._classes():
            for dataset in self.datasets:
                classes.numbers(dataset.catalog.classes)  # Refuses any others.
        if self._on_read:
            self._model_spec = self._on_read(classes)
        if not self._has_binning():
            if not (plan := self._provisional_plan()).fits:
                return plan
            self._owner.state.binning = self._find_binning(plan)
        return decide(self._job(), self._budgets())

    def _build(self) -> Plan:
        plan = _unless_refused(self._plan())
        if self._spill_dask_data(plan):
            plan = _unless_refused(decide(self._job(), self._budgets(spillable=False)))
        self.followed = plan
        self._session.tell(Planned(plan))
        builder = Builder(
            self._session, self.datasets, self.binning, plan, self._limits, self._folds
        )
        if builder.has_work:
            with self.timed("loading"):
                builder.fetch_blocks()
            with self.timed("binning"):
                builder.bin()
        builder.remember()
        return plan

    @property
    def binning(self) -> Binning:
        binning = self._owner.state.binning
        assert binning is not None
        return binning

    @contextlib.contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        self.phase, start = phase, time.monotonic()
        try:
            yield
        finally:
            self.seconds[phase] += time.monotonic() - start

    def _encoding(self) -> FeatureEncoding:
        owner, schema = self._owner, self._owner.schema()
        if self._model is not None:
            schema = Schema.from_booster(self._model).continued_on(schema)
        column_map, on_gpu = ColumnMap(schema), self._session.has_gpus
        # A linear model has a weight for every column, and no histograms to save on.
        if owner.is_sparse and not self._model_spec.linear:
            column_map = ColumnMap.keeping(schema, owner.filled_positions(schema), self._splits[0])
        elif on_gpu and schema.categories:
            # A GPU is given bare codes, and widening is what puts the labels into a model.
            column_map = ColumnMap.keeping(schema, column_map.columns)
        return FeatureEncoding(column_map, owner.is_sparse, self._classes(), on_gpu)

    def _classes(self) -> Classes | None:
        if not (self._train.has_classes and self._train.is_read):
            return None
        return (
            Classes.from_booster(self._model)
            if self._model
            else Classes.found(self._train.catalog.classes)
        )

    @cached_property
    def _splits(self) -> Thresholds:
        return NO_THRESHOLDS if self._model is None else thresholds(self._model)

    def _thresholds(self) -> Thresholds:
        positions, values = self._splits
        return self._encoding().column_map.columns.searchsorted(positions), values

    def _has_binning(self) -> bool:
        if not self._owner.is_read or (known := self._owner.state.binning) is None:
            return False
        same_bins = known.cuts is None or known.cuts.max_bin == self._model_spec.max_bin
        if not (same_bins and known.encoding == self._encoding()):
            return False
        if known.cuts_for and known.token not in self._suits_model:
            self._suits_model[known.token] = known.suits(self._thresholds())
        return self._suits_model.get(known.token, True)

    def _find_binning(self, plan: Plan) -> Binning:
        train, encoding = self._train, self._encoding()
        if not self._needs_cuts(encoding):
            return Binning(encoding, None)
        # New cuts make the shards useless.
        self._drop_shards([worker.address for worker in self._session.workers])
        self._spill_dask_data(plan)
        ranges, window = planned_ranges(plan, train), window_rows(train, encoding)
        windows = {
            worker: whole_windows(rows, train.catalog.rows, window)
            for worker, rows in ranges.items()
        }
        # Fetch the rows the worker is to train on as well, so that blocks travel only once.
        wanted = {
            w: range(rows.start, max(rows.stop, windows[w].stop)) for w, rows in ranges.items()
        }
        with self.timed("loading"):
            gather(self._session, plan, {train: wanted}, self._limits)
        with self.timed("summarising"):
            return find_binning(
                self._session,
                plan,
                train,
                encoding,
                self._model_spec.max_bin,
                windows,
                self._thresholds,
            )

    def _needs_cuts(self, encoding: FeatureEncoding) -> bool:
        """XGBoost finds its own for raw values, but only ours tell how many sparse data gets."""
        return self._train.binned or (encoding.is_sparse and not self._model_spec.linear)

    def _make_room_to_load(self) -> None:
        if self._ids:
            job = self._job()
            tight = [b for b in self._budgets() if not keeps_shards_while_loading(job, b)]
            self._drop_shards([budget.worker.address for budget in tight])

    def _drop_shards(self, workers: Sequence[str]) -> None:
        self._session.ask_each(dict.fromkeys(workers, ("keep_shards", self._ids, ())))

    @property
    def _ids(self) -> list[str]:
        return [dataset.loaded.id for dataset in self.datasets if dataset.loaded]

    def _spill_dask_data(self, plan: Plan) -> bool:
        calls = {
            w.address: ("spill_dask_data", w._dask_bytes_to_spill + int(_SPILL_MARGIN * w.allowed))
            for w in plan.workers
            if w._dask_bytes_to_spill
        }
        return bool(self._session.ask_each(calls))

    def _provisional_plan(self) -> Plan:
        """Before the bins are known, refuse only what would not fit with a single bin a column."""
        job, cluster = self._job(), self._budgets()
        if (likely := make_plan(job, cluster)).fits:
            return likely
        train = job.matrices[0]
        fewest = replace(job, bins=train.width, widest_column=1, summary_points=train.width)
        if not train.nnz:
            return least if (least := make_plan(fewest, cluster)).fits else decide(job, cluster)
        # Sparse columns may well have one bin, or hundreds. Only counting them gives a remedy.
        shallow = make_plan(
            replace(fewest, model_spec=replace(job.model_spec, max_depth=1)), cluster
        )
        return shallow if shallow.fits else decide(fewest, cluster)

    def _job(self) -> Job:
        encoding, max_bin = self._encoding(), self._model_spec.max_bin
        column_map, categories = encoding.column_map, encoding.column_map.schema.categories
        shapes = tuple(
            shape_of(
                dataset,
                encoding,
                binned=dataset.is_binned_with(self._train, encoding),
                evaluated=dataset in self._evals or self._folds is not None,
                may_lose_categories=bool(categories)
                and (dataset is not self._owner or self._model is not None),
            )
            for dataset in self.datasets
        )
        if self._prefers_disk:
            shapes = tuple(replace(s, storage="disk") if s.storage == "auto" else s for s in shapes)
        cuts = self.binning.cuts if self._has_binning() else None
        if cuts:
            bins = cuts.bins(column_map.categorical_columns)
        else:
            most = 1 if self._model_spec.linear else max(1, min(max_bin, shapes[0].rows))
            bins = np.full(column_map.width, most)
            for position, column in categories.items():
                bins[column_map.column_of(position)] = len(column.names)
        sorts = self._needs_cuts(encoding) and (not cuts or "summarising" in self.seconds)
        window = window_rows(self._train, encoding) if sorts else 0
        points = cuts.summary_points if cuts else None
        return Job(shapes, self._model_spec, int(bins.sum()), int(bins.max()), window, points)

    def _budgets(self, *, spillable: bool = True) -> list[Budget]:
        ids = self._ids
        built = self._train.loaded.built if self._train.loaded else {}
        tokens = self._session.ask("shard_tokens", ids) if built and self._has_binning() else {}
        usages, uses_rmm = [], xgboost.get_config()["use_rmm"]
        for address, usage in self._session.ask("usage", ids, self._limits, uses_rmm).items():
            if not spillable:
                usage = replace(usage, held=usage.held + usage.spillable, spillable=0)
            if earlier := built.get(address):
                complete = len(ids) == len(self.datasets) and earlier.tokens == tokens.get(address)
                usage = replace(usage, layout=earlier.layout, has_all_shards=complete)
            usages.append(usage)
        return budgets(
            self._session.workers, usages, self._limits.memory_fraction, self._limits.gpu_fraction
        )


def _again_if_changed(step: Callable[[], Plan]) -> Plan:
    has_changed = False
    while True:
        try:
            return step()
        except load.ReloadNeeded:
            pass
        except load.SourceChanged:
            # What changed is now unread. If it is read whole, only the order may differ.
            if has_changed:
                raise
            has_changed = True


def _unless_refused(plan: Plan) -> Plan:
    if not plan.fits:
        raise BudgetError(plan.refusal)
    return plan


def shape_of(
    dataset: Dataset,
    encoding: FeatureEncoding,
    *,
    binned: bool,
    evaluated: bool,
    may_lose_categories: bool,
) -> MatrixStats:
    features, width = dataset.features, encoding.column_map.width
    known_rows = [sum(field.partition_rows or ()) for field in dataset.fields.values()]
    rows = dataset.catalog.rows if dataset.is_read else max(known_rows)
    blocks = dataset.catalog.blocks[FEATURES] if dataset.is_read else []
    zeros = dataset.written_zeros(encoding.column_map)
    absent = max(0, sum(block.rows * (features.width - zeros) - block.stored for block in blocks))
    loses_zeros = bool(encoding.column_map.schema.missing_zeros) and features.converter.missing != 0
    uncounted = encoding.is_sparse or loses_zeros or (dataset.is_read and dataset.is_sparse)
    nnz = None
    if encoding.is_sparse:
        stored = [min(b.rows * width, b.stored + b.rows * zeros) for b in blocks]
        nnz = NnzProfile.from_blocks(
            [block.rows for block in blocks],
            stored,
            len(dataset.column_stats.well_filled) + zeros,
            sum(block.rare for block in blocks),
        )
    unread_words = 0 if dataset.is_sparse else rows * features.width
    return MatrixStats(
        rows=rows,
        width=width,
        side_values=sum(dataset.side_widths.values()),
        storage=dataset.storage,
        binned=binned,
        filled=1 - absent / max(1, rows * features.width),
        nnz=nnz,
        longest_row=max(
            (block.longest_row + zeros for block in blocks), default=1 if nnz else None
        ),
        has_missing=absent > 0 or may_lose_categories or uncounted,
        has_sparse_column=uncounted or any(block.emptiest < _SPARSE_COLUMN for block in blocks),
        block_words=sum(block.words for block in blocks) or unread_words,
        partition_bytes=(
            dataset.catalog.largest_partition if dataset.is_read else features.largest_partition
        ),
        is_frame=features.is_frame,
        converted_whole=dataset.is_sparse,
        evaluated=evaluated,
        query_starts=dataset.catalog.query_starts if dataset.is_read else None,
    )
