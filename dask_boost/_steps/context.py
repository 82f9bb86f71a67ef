"""What the steps of one attempt are given. This runs on the client."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import xgboost

from dask_boost._binning.cuts import NO_THRESHOLDS, Thresholds
from dask_boost._blocks.block import FEATURES
from dask_boost._config import Limits
from dask_boost._model.classes import Classes
from dask_boost._model.column_map import ColumnMap, thresholds
from dask_boost._model.kernel.codes import Codebook
from dask_boost._model.schema import Schema
from dask_boost._model.twins import Twins
from dask_boost._planning.job import ModelSpec
from dask_boost._planning.working_set import WorkingSet
from dask_boost._session.attempt import FitAttempt
from dask_boost._session.session import FitSession
from dask_boost._table.cache import FeatureEncoding, ShardFormat
from dask_boost._table.dataset import Dataset
from dask_boost._table.view import View


class Fold(NamedTuple):
    """The rows that one model of ``cv`` trains on, and those that it is tested on."""

    train: View
    test: View


class Resumed(NamedTuple):
    """How the fit that wrote a checkpoint read its columns, which resuming must keep to."""

    attributes: dict[str, str]
    """Those of its model, which has a record of the columns."""
    as_version_1: bool
    """Whether it read all columns and all text as categories, and merged thin sparse bins."""


@dataclass(frozen=True)
class GivenModel:
    """A model that is continued or scored, with what is slow to find out about it."""

    booster: xgboost.Booster

    @cached_property
    def schema(self) -> Schema:
        return Schema.from_booster(self.booster)

    @cached_property
    def splits(self) -> Thresholds:
        return thresholds(self.booster)


@dataclass(frozen=True)
class FitContext:
    """An attempt, its matrices, and what is to be trained on them."""

    attempt: FitAttempt
    train: View
    evals: Sequence[View]
    model_spec: ModelSpec
    model: GivenModel | None = None
    ref: View | None = None
    """The matrix to take the columns and cuts from, if that is not the training matrix."""
    working_set: WorkingSet = None
    workers: int | None = None
    """How many workers the user has asked for."""
    workers_for_fold: int | None = None
    """How many it is to take as one of several folds that run apart."""
    resumed: Resumed | None = None
    folds: Sequence[Fold] = ()
    """The folds of ``train`` that the attempt trains side by side."""
    label_classes: Classes | None = None
    """The classes to number the labels by, if they are not found from the matrix."""
    reads_features: bool = True
    """False if any table that has been read will do, whichever model it was read for."""

    @property
    def session(self) -> FitSession:
        return self.attempt.session

    @property
    def limits(self) -> Limits:
        return self.session.settings.limits

    # The matrices

    @property
    def trained(self) -> list[View]:
        """The rows that each model trains on."""
        return [fold.train for fold in self.folds] or [self.train]

    @property
    def matrices(self) -> list[View]:
        """All that gets a shard, once: ``trained``, and then what is only evaluated."""
        return list(dict.fromkeys([*self.trained, *(f.test for f in self.folds), *self.evals]))

    @property
    def datasets(self) -> list[Dataset]:
        """What the matrices select from, starting with that of ``train``."""
        return list(dict.fromkeys(matrix.dataset for matrix in self.matrices))

    @property
    def held_ids(self) -> list[str]:
        """The ids under which the workers hold those of ``datasets`` that they know of."""
        return [dataset.held.id for dataset in self.datasets if dataset.held]

    @property
    def columns_view(self) -> View:
        """The view whose columns the fit uses: ``ref``, or else the training matrix."""
        return self.ref or self.train

    @property
    def cuts_owner(self) -> Dataset:
        """The matrix whose rows the cuts come from."""
        return self.columns_view.dataset

    def for_reference(self) -> FitContext:
        """Return a context in which ``ref`` is read and summarised, as if it were trained on."""
        return replace(self, train=self.columns_view, evals=[], ref=None)

    def for_summarising(self) -> FitContext:
        """Return the context whose summaries this takes its cuts from.

        A view has those of all its parent's columns, unless a model reads the columns otherwise.
        """
        if self.train.columns is None:
            return self
        plain = replace(self, model=None, resumed=None)
        if not plain.encoding().has_values_of(self.encoding()):
            return self
        return replace(plain, train=View(self.train.dataset), evals=[])

    # The columns, as far as they are known

    def schema(self) -> Schema:
        """Return the columns of the model that is to be trained."""
        table, is_training = self.columns_view.table, self.model_spec.rounds > 0
        schema = self.model.schema.continued_on(table.schema) if self.model else table.schema
        if self.model and is_training:
            schema = schema.with_new_categories(table.schema, table.labels)
        if self.resumed and table.is_read:
            schema = schema.as_recorded(self.resumed.attributes)
        missing = self.train.table.features.converter.missing
        return schema.trained_with_missing(missing) if is_training else schema

    @property
    def as_version_1(self) -> bool:
        return self.resumed is not None and self.resumed.as_version_1

    def encoding(self) -> FeatureEncoding:
        """Work out how the rows are handed to XGBoost."""
        table, schema = self.columns_view.table, self.schema()
        column_map, on_gpu = ColumnMap(schema), self.attempt.has_gpus
        # A linear model has a weight for every column, and no histograms to save on.
        if table.is_sparse and not self.model_spec.linear:
            split_on, _ = self.model.splits if self.model else NO_THRESHOLDS
            column_map = ColumnMap.keeping(schema, table.filled_positions(schema), split_on)
        elif on_gpu and schema.categories:
            # A GPU is given bare codes, and `ColumnMap.widen` puts their names into the model.
            column_map = ColumnMap.keeping(schema, column_map.columns)
        return FeatureEncoding(
            column_map,
            table.is_sparse,
            self.classes(),
            on_gpu,
            self.as_version_1,
            table.columns,
            self.may_have_twins,
        )

    @property
    def may_have_twins(self) -> bool:
        """Whether the shards may hide their gaps, if the data gains by it."""
        owner = self.cuts_owner
        # XGBoost draws a share of all columns, so more twins would bring in some of no weight.
        has_feature_weights = self.train.dataset.column_weights is not None
        is_dense_on_cpus = not (self.columns_view.table.is_sparse or self.attempt.has_gpus)
        # Earlier rounds that the twins' bins misread must give way to their margins. Dart's cannot.
        suits_model = self.model_spec.only_adds_trees and not has_feature_weights
        return owner.binned and is_dense_on_cpus and suits_model

    def classes(self) -> Classes | None:
        """Return a classifier's classes once its labels are read, and otherwise None."""
        table, side = self.train.table, self.train.sides.get("label")
        is_read = table.is_read and (side is None or side.column.reading)
        if not (table.has_classes and is_read):
            return self.label_classes
        if self.model:
            return Classes.from_booster(self.model.booster)
        return Classes.from_labels(self.train.class_labels)

    # The bins

    def known_shard_format(self) -> ShardFormat | None:
        """Return the cuts and encoding that the matrix has already, if they suit this fit."""
        known = self.cuts_owner.cache.shard_format if self.cuts_owner.is_read else None
        if known is None:
            return None
        encoding = self.encoding()
        if known.cuts is None and self.needs_cuts(encoding):
            return None
        if not (known.has_max_bin(self.model_spec.max_bin) and known.encoding == encoding):
            return None
        if known.cuts_for and not known.suits(self.model_thresholds(encoding.column_map)):
            return None
        return known.as_reference if self.ref else known

    def keep_shard_format(self, shard_format: ShardFormat) -> ShardFormat:
        """Leave a format with the matrix that it comes from, and return the one for this fit."""
        self.cuts_owner.cache.shard_format = shard_format
        return shard_format.as_reference if self.ref else shard_format

    def codebook(self, matrix: View, shard_format: ShardFormat) -> Codebook | None:
        """Return the codes that a working set may keep of a matrix's rows, for the kernel."""
        encoding = shard_format.encoding
        if self.working_set is None or encoding.is_sparse or encoding.on_gpu:
            return None
        if matrix.dataset is self.cuts_owner:
            return shard_format.codebook
        # Samples are drawn from the codes, which cannot tell apart categories that a ref lacks.
        return None if matrix is self.train else shard_format.codebook_for_others

    def needs_cuts(self, encoding: FeatureEncoding) -> bool:
        """Whether we must find cuts ourselves.

        XGBoost finds its own for a ``DaskDMatrix``, unless only samples of it are binned. If it
        is sparse, the planner still needs ours, to learn how many bins there will be.
        """
        is_binned = self.train.dataset.binned or self.working_set is not None
        return is_binned or (encoding.is_sparse and not self.model_spec.linear)

    def model_thresholds(self, column_map: ColumnMap) -> Thresholds:
        """Return the splits of ``model``, in the columns that XGBoost sees."""
        positions, values = self.model.splits if self.model else NO_THRESHOLDS
        return column_map.columns.searchsorted(positions), values

    def is_binned(self, matrix: View, encoding: FeatureEncoding) -> bool:
        """Whether a matrix's shards hold bins, and not raw values."""
        if matrix in self.trained:
            return self.train.dataset.binned
        return matrix.dataset.is_binned_with(self.train.dataset, encoding)

    def needs_extra_bins(
        self, matrix: View, encoding: FeatureEncoding, twins: Twins | None
    ) -> bool:
        """Whether an eval set may have values that a split tells from all those in the cuts.

        Those are new categories, and values above the split that parts present from missing. A
        twin has a bin for the latter already.
        """
        owner = self.cuts_owner
        if matrix in self.trained or matrix.dataset is owner or not owner.is_read:
            return False
        schema = encoding.column_map.schema
        has_gaps = any(block.emptiest < 1 for block in owner.table.catalog.blocks[FEATURES])
        has_missing = not twins and (has_gaps or schema.missing_zeros or schema.missing)
        return self.is_binned(matrix, encoding) and bool(
            has_missing or schema.categorical_positions
        )
