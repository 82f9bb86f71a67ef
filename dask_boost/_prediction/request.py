"""Matches a model with the data that it is to predict, on the cluster or in this process."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import dask.dataframe as dd
import numpy as np
import pandas as pd
import scipy.special
import xgboost
from dask.utils import format_bytes
from distributed import Client, Future

from dask_boost import _config, _xgboost_version
from dask_boost._blocks import gpu, sparse
from dask_boost._blocks.block import FEATURES, Values
from dask_boost._client import given_model
from dask_boost._client.matrix import DaskDMatrix, view_of
from dask_boost._client.reading import read_to_predict
from dask_boost._config import Limits
from dask_boost._input import in_memory
from dask_boost._input.row_order import unplaceable_predictions
from dask_boost._input.source import Collection, Field
from dask_boost._model.categories import Categories
from dask_boost._model.classes import Classes
from dask_boost._model.column_map import ColumnMap, split_positions
from dask_boost._model.encoder import Encoder
from dask_boost._model.model_json import count_trees, is_linear, learner_config, predicts_in_place
from dask_boost._model.schema import Schema
from dask_boost._model.unseen import Unseen
from dask_boost._planning.devices import DeviceRequest, is_cuda, normalize_device
from dask_boost._planning.resources import WorkerResources
from dask_boost._prediction.drift import DriftReporter
from dask_boost._prediction.from_blocks import PREDICTED, Part, can_be_placed, predict_blocks
from dask_boost._prediction.graph import map_predictor, with_partition_lengths
from dask_boost._prediction.names import column_names
from dask_boost._prediction.predictor import Mode, Model, Predictor
from dask_boost._protocol.leases import Claim
from dask_boost._protocol.rpc import Call
from dask_boost._scheduler.plugin import BoostSchedulerPlugin
from dask_boost._session import connection
from dask_boost._steps.pairing import check_paired
from dask_boost._table.lazy import LazyRows
from dask_boost._table.table import Table
from dask_boost._table.view import View
from dask_boost.errors import BudgetError, DataError, DeviceError, warn

_MOST_INTERACTING_COLUMNS = 8000


@dataclass(frozen=True)
class Prediction:
    """A model and the user's options for predicting with it."""

    booster: xgboost.Booster
    options: dict[str, Any]
    """The arguments for ``Booster.predict``."""
    missing: float | None
    validate_features: bool
    device: str | None
    finish: Callable[[np.ndarray], np.ndarray] | None = None
    """Turns XGBoost's result into the user's, such as probabilities into labels."""
    frame_dimensions: int = 2
    """A Dask frame gives a Series or a frame if the result has at most so many dimensions."""
    as_frame: bool = False
    """Whether any result is to be a Series or a frame with named columns."""
    keeps_partitions: bool = False
    """Whether the result must have the data's partitions, however little memory there is."""

    def lazily(
        self, client: Client, data: Any, base_margin: Collection | None, known_chunks: bool = False
    ) -> Collection:
        """Return a collection that predicts on the cluster when it is computed.

        With ``known_chunks`` the partitions are counted first, so that the result has a shape.
        """
        margin = None if base_margin is None else Field.from_collection("base_margin", base_margin)
        if isinstance(data, DaskDMatrix):
            matrix = view_of(data, "data")
            held = self._held_blocks(client, matrix, margin)
            if held is not None:
                return predict_blocks(held, [self.part(client, matrix, as_frame=self.as_frame)])
            dataset = matrix.dataset
            features, known_chunks = dataset.source, not self.as_frame
            if dataset.is_read:
                rows, count = dataset.table.catalog.partition_rows, features.collection.npartitions
                features = replace(features, counted_rows=tuple(rows[i] for i in range(count)))
            margin = margin or dataset.table.fields.get("base_margin")
        else:
            features = self._field(data)
        if margin:
            check_paired(client, features, margin)
        workers = cluster_workers(client)
        predictor, model, features = self._send(client, workers, features)
        is_small = len(predictor.row_shape) < self.frame_dimensions
        as_frame = self.as_frame or (is_small and isinstance(data, dd.DataFrame | dd.Series))
        predictor = replace(predictor, as_frame=as_frame)
        features = with_partition_lengths(client, features) if known_chunks else features
        return map_predictor(
            client, workers, predictor, model, features, margin, self.keeps_partitions
        )

    def part(self, client: Client, rows: View, *, as_frame: bool = False) -> Part:
        """Return what ``predict_blocks`` needs in order to predict some rows with this model."""
        predictor, model, _ = self._send(
            client, cluster_workers(client), rows.dataset.source, rows.table
        )
        return Part(replace(predictor, as_frame=as_frame), model, rows)

    def locally(self, data: Any, base_margin: Any, unseen: Unseen) -> Any:
        """Predict data that is in this process's memory, and add its rows to the tally."""
        table = in_memory.table(data, "X")
        features = self._field(in_memory.empty_collection(table))
        predictor, booster, _ = self._match(self.booster, features)
        margin = None if base_margin is None else in_memory.table(base_margin, "base_margin")
        result = predictor.predict_locally(table, booster, margin, unseen)
        return predictor.wrap(result, table.index) if self.as_frame else result

    def encoded(self, data: Any, unseen: Unseen) -> Values:
        """Do as ``locally``, and return the rows with all of the model's columns instead."""
        table = in_memory.table(data, "rows")
        features, schema, positions = self._columns_in(
            self._field(in_memory.empty_collection(table))
        )
        converter = features.converter
        encoder = Encoder(ColumnMap(schema), positions, features.is_frame, converter.missing)
        table = converter.table(table, "rows")
        is_sparse = converter.is_sparse(table)
        parts = [
            values
            for piece in converter.pieces(table, "rows")
            for values in encoder.encode(piece(), unseen, as_sparse=is_sparse)
        ]
        return sparse.stacked(parts) if parts else np.empty((0, schema.width), np.float32)

    def mode_for(self, booster: xgboost.Booster) -> Mode:
        """Return how XGBoost is to be asked."""
        needs_dmatrix = self._needs_every_column(booster) or self.options.get("pred_leaf")
        return Mode(
            self.options, bool(needs_dmatrix or not predicts_in_place(booster)), self.finish
        )

    def _needs_every_column(self, booster: xgboost.Booster) -> bool:
        explains = any(map(self.options.get, ("pred_contribs", "pred_interactions")))
        return explains or is_linear(booster)

    def _held_blocks(self, client: Client, matrix: View, margin: Field | None) -> LazyRows | None:
        """Return the blocks to predict a matrix from, or None if its source will do as well."""
        dataset, table = matrix.dataset, matrix.table
        if matrix.columns is None:
            needed = dataset.source.for_model(self._schema, by_name=self.validate_features)
            suits = table.suits(needed)
        else:
            needed, suits = dataset.source, table.suits_a_new_model
        is_ready = suits and matrix.has_read(*PREDICTED)
        if matrix.parent or table.is_numbered:
            if margin:
                raise DataError("The matrix takes its base_margin from itself. Give it to a view.")
            # A shuffle may come out otherwise, which only a call that holds the workers can mend.
            fields = PREDICTED if table.is_numbered and not table.is_persisted else ()
            if not is_ready or (fields and not LazyRows(client, matrix, fields).are_complete):
                is_by_position = dataset.source.names and not needed.names
                read_to_predict(client, matrix, None if is_by_position else self.booster, fields)
            if not can_be_placed(matrix, self.as_frame):
                raise unplaceable_predictions()
            return LazyRows(client, matrix, PREDICTED)
        if margin or not is_ready or table.is_persisted:
            return None
        if self.as_frame and table.catalog.order.lineage.user_calls:
            return None  # The source's next run, to which this is assigned, may differ in order.
        connection.register_plugin(client)
        held = LazyRows(client, matrix, PREDICTED)
        return held if held.are_complete and can_be_placed(matrix, self.as_frame) else None

    @cached_property
    def _schema(self) -> Schema:
        return Schema.from_booster(self.booster)

    def _field(self, data: Any) -> Field:
        missing = self._schema.missing_or(self.missing)
        return Field.from_collection(FEATURES, data, missing=missing)

    def _send(
        self,
        client: Client,
        workers: list[WorkerResources],
        features: Field,
        held: Table | None = None,
    ) -> tuple[Predictor, Future, Field]:
        """Do as ``_match``, choose the device, and send the model to the cluster."""
        partitions = len(held.catalog.partition_rows) if held else features.collection.npartitions
        serialised = bytes(self.booster.save_raw())
        copy = Model(serialised).on()
        predictor, booster, features = self._match(copy, features, held)
        request = predictor.device_request
        request = replace(request, device=request.for_prediction(workers))
        own_device = learner_config(self.booster)["generic_param"]["device"]
        if is_cuda(own_device) and not (self.device or is_cuda(request.device)):
            warn("The model's own device is not used. To predict on a GPU, pass device='cuda'.")
        serialised = serialised if booster is copy else bytes(booster.save_raw())
        key = f"boost-model-{hashlib.blake2b(serialised, digest_size=16).hexdigest()}"
        model = client.submit(Model, serialised, key=key)
        predictor = replace(
            predictor,
            device_request=request,
            trees=0
            if predictor.mode.needs_dmatrix
            else count_trees(booster, self.options["iteration_range"]),
            partitions_a_worker=max(1, partitions / max(1, len(workers))),
            drift=DriftReporter.for_client(client) if self._schema.categories else None,
        )
        return predictor, model, features

    def _match(
        self,
        booster: xgboost.Booster,
        features: Field,
        held: Table | None = None,
    ) -> tuple[Predictor, xgboost.Booster, Field]:
        """Match the data's columns with the model's, and return a predictor for them.

        The model and the features come back too, without the columns that are not needed. If the
        workers' blocks are to be predicted, ``held`` is their table.
        """
        if self.as_frame and not (features.is_frame or (held and held.is_numbered)):
            raise TypeError("as_frame needs a DataFrame, for its index, and the data is an array.")
        features, schema, positions = self._columns_in(features, held)
        options = self.options
        if options.get("pred_interactions"):
            _check_interactions(schema)
        mode = self.mode_for(booster)
        column_map = ColumnMap(schema)
        if features.may_be_sparse and not self._needs_every_column(booster):
            column_map = ColumnMap.keeping(schema, split_positions(booster))
            booster = column_map.narrow(booster)
        # Two rows, because XGBoost drops the first dimension of some results for one.
        probe = mode.run(
            booster, column_map.types, np.zeros((2, column_map.width), np.float32), None
        )
        predictor = Predictor(
            mode,
            features.converter,
            Encoder(column_map, positions, features.is_frame, features.converter.missing),
            probe.shape[1:],
            probe.dtype,
            Limits.from_config(),
            DeviceRequest(_device(self.device, booster, options), features.is_on_gpu),
            names=column_names(self.booster, options, probe.shape[1:]) if self.as_frame else None,
        )
        return predictor, booster, features

    def _columns_in(
        self, features: Field, held: Table | None = None
    ) -> tuple[Field, Schema, list[int] | None]:
        """Return the features to read, the model's columns, and the positions of those in them."""
        schema = self._schema
        if held and held.columns:
            has_the_names = set(schema.names or ()) <= set(held.names or ())
            by_name = self.validate_features or has_the_names
            return held.features, schema, held.positions_of(schema, by_name=by_name)
        needed = features.for_model(schema, by_name=self.validate_features)
        needed.check_columns()
        features = held.features if held else needed
        positions = schema.positions_in(needed.names and features.names, features.width)
        return features, _with_declared_categories(schema, needed), positions


def cluster_workers(client: Client) -> list[WorkerResources]:
    """Return the cluster's workers. This also checks their versions, and gives each its threads."""
    connection.register_plugin(client)
    claim, timeout = Claim(None, frozenset()), _config.seconds("worker-timeout", least=2)
    return connection.call(
        client, Call(BoostSchedulerPlugin.workers, claim, xgboost.__version__, timeout)
    )


def best_rounds(booster: xgboost.Booster) -> tuple[int, int]:
    """Return the ``iteration_range`` that early stopping chose, or else that of all rounds."""
    best = booster.attr("best_iteration")
    return 0, int(best) + 1 if best and not is_linear(booster) else 0


def rounds_of(model: given_model.Model) -> tuple[int, int]:
    """Return the rounds that a model predicts with: as in XGBoost, only an estimator's best."""
    return best_rounds(model.get_booster()) if isinstance(model, xgboost.XGBModel) else (0, 0)


def check_same_missing(model: given_model.Model, matrix: View) -> None:
    """Raise if an estimator has a ``missing`` that neither its model nor the matrix knows of."""
    if not isinstance(model, xgboost.XGBModel) or model.missing is None or np.isnan(model.missing):
        return
    of_matrix = matrix.table.features.converter.missing
    if model.missing not in (of_matrix, Schema.from_booster(model.get_booster()).missing):
        raise DataError(
            f"The estimator has missing={model.missing}, and the matrix has missing={of_matrix}. "
            "Give the matrix the estimator's value."
        )


def _device(given: str | None, booster: xgboost.Booster, options: dict[str, Any]) -> str | None:
    device = None if given is None else normalize_device(given)
    explains = options.get("pred_contribs") or options.get("pred_interactions")
    if is_linear(booster):
        only_on_cpus = "gblinear"
    elif options.get("approx_contribs"):
        only_on_cpus = "approx_contribs"
    elif (
        explains
        and not _xgboost_version.EXPLAINS_DART_ON_GPUS
        and learner_config(booster)["gradient_booster"]["name"] == "dart"
    ):
        only_on_cpus = "dart's SHAP values"
    else:
        return device
    if is_cuda(device):
        raise DeviceError(f"XGBoost predicts with {only_on_cpus} only on CPUs. Set device='cpu'.")
    return "cpu"


def _check_interactions(schema: Schema) -> None:
    if schema.width > _MOST_INTERACTING_COLUMNS:
        raise BudgetError(
            f"The interactions of {schema.width:,} columns take "
            f"{format_bytes(4 * schema.width**2)} a row. Use pred_contribs, or a model of at most "
            f"{_MOST_INTERACTING_COLUMNS:,} columns."
        )


def _with_declared_categories(schema: Schema, features: Field) -> Schema:
    """Add the frame's own categories for the columns in which the model knows only codes."""
    if not isinstance(features.collection, dd.DataFrame):
        return schema
    declared = {}
    for position in set(schema.categorical_positions) - schema.categories.keys():
        column = gpu.to_host(features.meta).iloc[:, features.converter.origins[position]]
        if isinstance(column.dtype, pd.CategoricalDtype):
            if not dd.utils.has_known_categories(column):
                raise DataError(
                    f"{schema.describe(position)} has unknown categories, and the model stores "
                    "none. Cast it to the CategoricalDtype it had in training."
                )
            known = declared[position] = Categories.declared(column.dtype.categories)
            if known.integer and known.names != tuple(map(str, range(len(known.names)))):
                raise DataError(
                    f"{schema.describe(position)} has integer categories, and the model stores "
                    "none, so it may be trained on their values or on their codes. Pass whichever "
                    "it was, with astype(float) or .cat.codes."
                )
    return replace(schema, categories=schema.categories | declared)


@dataclass(frozen=True)
class _ClassifierOutput:
    """Turns what a classifier's model predicts into probabilities and labels."""

    objective: str
    classes: Classes

    def probabilities(self, values: np.ndarray) -> np.ndarray:
        """Return a column for each class, or in multi-label classification one for each label."""
        if self.objective == "multi:softmax":
            return scipy.special.softmax(values, axis=-1)
        values = scipy.special.expit(values) if self.objective == "binary:logitraw" else values
        return np.column_stack([1 - values, values]) if values.ndim == 1 else values

    def labels(self, values: np.ndarray) -> np.ndarray:
        if self.objective.startswith("multi:"):
            return self.classes.array[values.argmax(axis=-1)]
        threshold = 0 if self.objective == "binary:logitraw" else 0.5
        return self.classes.array[(values > threshold).astype(np.intp)]


def as_classifier(prediction: Prediction, *, labels: bool) -> Prediction:
    """Return a prediction that gives class labels, or else the probability of each class."""
    objective = learner_config(prediction.booster)["objective"]["name"]
    output = _ClassifierOutput(objective, Classes.from_booster(prediction.booster))
    return replace(
        prediction,
        options=prediction.options | {"output_margin": objective == "multi:softmax"},
        finish=output.labels if labels else output.probabilities,
    )
