"""What the steps of one attempt share. This runs on the client."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import xgboost

from dask_boost._binning.cuts import NO_THRESHOLDS, Thresholds
from dask_boost._blocks.block import FEATURES
from dask_boost._config import Limits
from dask_boost._model.classes import Classes
from dask_boost._model.column_map import ColumnMap, thresholds
from dask_boost._model.schema import Schema
from dask_boost._planning.budget import Budget
from dask_boost._planning.job import Job, ModelSpec
from dask_boost._planning.plan import Plan
from dask_boost._planning.working_set import WorkingSet
from dask_boost._session.session import FitSession
from dask_boost._steps.margins import MarginModel
from dask_boost._table.dataset import Dataset, FeatureEncoding, ShardFormat
from dask_boost._table.selection import Selection


class Fold(NamedTuple):
    """The rows that one model of ``cv`` trains on, and those that it is tested on."""

    train: Selection
    test: Selection


class Resumed(NamedTuple):
    """How the fit that wrote a checkpoint read its columns, which resuming must keep to."""

    attributes: dict[str, str]
    """Those of its model, which has a record of the columns."""
    as_version_1: bool
    """Whether it read all columns and all text as categories, and merged thin sparse bins."""


@dataclass
class FitContext:
    """The matrices of an attempt, what is to be trained on them, and how far it has got."""

    session: FitSession
    train: Selection
    evals: Sequence[Selection]
    model_spec: ModelSpec
    model: xgboost.Booster | None
    """The ``xgb_model`` that the fit continues."""
    ref: Dataset | None = None
    """The matrix to take the columns and cuts from, if that is not the training matrix."""
    working_set: WorkingSet = None
    prefers_disk: bool = False
    """Whether ``storage="auto"`` is to mean disk."""
    seconds: dict[str, float] = field(default_factory=dict)
    """The wall time of each phase, to which every attempt of the fit adds."""
    resumed: Resumed | None = None
    limits: Limits = field(default_factory=Limits.from_config)

    folds: Sequence[Fold] = field(default=(), init=False)
    """The folds of ``train`` that the attempt trains side by side, once ``cv`` has chosen them."""
    margin_models: dict[Selection, MarginModel] = field(default_factory=dict, init=False)
    """The model so far, for each matrix whose margins must be predicted from its raw rows."""
    label_classes: Classes | None = field(default=None, init=False)
    """The classes to number the labels by, if they are not found from the matrix."""
    phase: str = field(default="loading", init=False)
    """The latest phase that has started."""
    has_summarised: bool = field(default=False, init=False)
    plan: Plan | None = field(default=None, init=False)
    """The plan that the attempt follows, once it has one."""
    planned_for: tuple[Job, list[Budget]] | None = field(default=None, init=False)
    """What the planner was told for ``plan``."""
    _suits_model: dict[str, bool] = field(default_factory=dict, init=False)

    @property
    def trained(self) -> list[Selection]:
        """The rows that each model trains on."""
        return [fold.train for fold in self.folds] or [self.train]

    @property
    def matrices(self) -> list[Selection]:
        """All that gets a shard, once: ``trained``, and then what is only evaluated."""
        return list(dict.fromkeys([*self.trained, *(f.test for f in self.folds), *self.evals]))

    @property
    def datasets(self) -> list[Dataset]:
        """The data sets that the matrices select from, starting with that of ``train``."""
        return list(dict.fromkeys(matrix.dataset for matrix in self.matrices))

    def is_binned(self, matrix: Selection, encoding: FeatureEncoding) -> bool:
        """Whether a matrix's shards hold bins, and not raw values."""
        train = self.train.dataset
        return (
            train.binned
            if matrix in self.trained
            else matrix.dataset.is_binned_with(train, encoding)
        )

    def needs_extra_bins(self, matrix: Selection, encoding: FeatureEncoding) -> bool:
        """Whether an eval set may have values that a split tells from all those in the cuts.

        Those are new categories, and values above the split that parts present from missing.
        """
        owner = self.cuts_owner
        if matrix in self.trained or matrix.dataset is owner or not owner.is_read:
            return False
        blocks, schema = owner.catalog.blocks[FEATURES], encoding.column_map.schema
        has_missing = (
            schema.missing_zeros or schema.missing or any(block.emptiest < 1 for block in blocks)
        )
        return self.is_binned(matrix, encoding) and bool(
            has_missing or schema.categorical_positions
        )

    @property
    def loaded_ids(self) -> list[str]:
        """The ids under which the workers hold those of ``datasets`` that they know of."""
        return [dataset.loaded.id for dataset in self.datasets if dataset.loaded]

    @property
    def cuts_owner(self) -> Dataset:
        """The matrix whose columns and cuts the fit uses: ``ref``, or else the training matrix."""
        return self.ref or self.train.dataset

    @property
    def shard_format(self) -> ShardFormat:
        """The cuts and the encoding, once ``find_cuts`` has run."""
        known = self.cuts_owner.state.shard_format
        assert known is not None
        return known

    @contextlib.contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        """Count the time inside towards a phase of the report."""
        self.phase, start = phase, time.monotonic()
        try:
            yield
        finally:
            self.seconds[phase] = self.seconds.get(phase, 0) + time.monotonic() - start

    def reference_without_cuts(self) -> FitContext | None:
        """Return a context for finding the cuts of ``ref``, if there is one that lacks them."""
        if self.ref is None or self.has_shard_format():
            return None
        rows, spec = Selection(self.ref), self.model_spec
        return FitContext(
            self.session, rows, [], spec, self.model, None, self.working_set, resumed=self.resumed
        )

    def has_shard_format(self) -> bool:
        """Whether an earlier fit or attempt has left the cuts and encoding that this one needs."""
        if not self.cuts_owner.is_read or (known := self.cuts_owner.state.shard_format) is None:
            return False
        encoding, cuts = self.encoding(), known.cuts
        same_bins = (
            cuts.max_bin == self.model_spec.max_bin if cuts else not self.needs_cuts(encoding)
        )
        if not (same_bins and known.encoding == encoding):
            return False
        if known.cuts_for and known.token not in self._suits_model:
            self._suits_model[known.token] = known.suits(self.model_thresholds())
        return self._suits_model.get(known.token, True)

    def needs_cuts(self, encoding: FeatureEncoding) -> bool:
        """Whether we must find cuts ourselves.

        XGBoost finds its own for a ``DaskDMatrix``, unless only samples of it are binned. If it
        is sparse, the planner still needs ours, to learn how many bins there will be.
        """
        is_binned = self.train.dataset.binned or self.working_set is not None
        return is_binned or (encoding.is_sparse and not self.model_spec.linear)

    def schema(self) -> Schema:
        """Return the columns of the model that is to be trained, as far as they are known."""
        schema = data = self.cuts_owner.schema()
        is_training = self.model_spec.rounds > 0
        if self.model:
            schema = Schema.from_booster(self.model).continued_on(data)
        if self.model and is_training:
            schema = schema.with_new_categories(data, self.cuts_owner.labels())
        if self.resumed and self.cuts_owner.is_read:
            schema = schema.as_recorded(self.resumed.attributes)
        missing = self.train.dataset.features.converter.missing
        return schema.trained_with_missing(missing) if is_training else schema

    @property
    def as_version_1(self) -> bool:
        return self.resumed is not None and self.resumed.as_version_1

    def encoding(self) -> FeatureEncoding:
        """Work out how the rows are handed to XGBoost, from what is known of the data so far."""
        owner, schema = self.cuts_owner, self.schema()
        column_map, on_gpu = ColumnMap(schema), self.session.has_gpus
        # A linear model has a weight for every column, and no histograms to save on.
        if owner.is_sparse and not self.model_spec.linear:
            column_map = ColumnMap.keeping(schema, owner.filled_positions(schema), self._splits[0])
        elif on_gpu and schema.categories:
            # A GPU is given bare codes, and `ColumnMap.widen` puts their names into the model.
            column_map = ColumnMap.keeping(schema, column_map.columns)
        return FeatureEncoding(
            column_map, owner.is_sparse, self.classes(), on_gpu, self.as_version_1
        )

    def classes(self) -> Classes | None:
        """Return a classifier's classes once its labels are read, and otherwise None."""
        train = self.train.dataset
        if not (train.has_classes and train.is_read):
            return self.label_classes
        if self.model:
            return Classes.from_booster(self.model)
        return Classes.from_labels(train.catalog.classes)

    def model_thresholds(self) -> Thresholds:
        """Return the splits of ``model``, in the columns that XGBoost sees."""
        positions, values = self._splits
        return self.encoding().column_map.columns.searchsorted(positions), values

    @cached_property
    def _splits(self) -> Thresholds:
        return NO_THRESHOLDS if self.model is None else thresholds(self.model)
