"""The base class of the five estimators, and the handling of their ``fit`` arguments."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import tempfile
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import dask
import numpy as np
import pandas as pd
import xgboost
from distributed import Client
from xgboost.callback import TrainingCallback
from xgboost.collective import Config

from dask_boost._blocks import gpu
from dask_boost._blocks.block import FEATURES
from dask_boost._client.callback_copies import reports_to_optuna
from dask_boost._client.given_model import Model, load_booster, loadable
from dask_boost._client.matrix import DaskDMatrix, DaskQuantileDMatrix, view_of
from dask_boost._client.params import may_be_binned
from dask_boost._client.request import Request
from dask_boost._client.runner import DEFAULT_RESTARTS
from dask_boost._client.training import train_model
from dask_boost._files import Location, is_url
from dask_boost._input import in_memory
from dask_boost._input.source import Field
from dask_boost._internals import xgboost_native
from dask_boost._model.schema import Schema
from dask_boost._planning.working_set import WorkingSet, checked_working_set
from dask_boost._positional import also_by_position
from dask_boost._prediction import serving
from dask_boost._prediction.request import Prediction, best_rounds
from dask_boost._session.connection import client_or_default, run_blocking
from dask_boost._steps.pairing import check_paired
from dask_boost.errors import DataError, warn
from dask_boost.estimators._metrics import as_objective, split_metrics
from dask_boost.estimators._score import Measure

Rounds = tuple[int | np.integer, int | np.integer] | None
"""An ``iteration_range``: the first round and the one after the last."""
_NOT_FOR_XGBOOST = {
    "allow_group_split",
    "checkpoint",
    "client_callbacks",
    "coll_cfg",
    "max_restarts",
    "storage",
    "workers",
    "working_set",
}
"""The estimators' parameters that are not passed on to the booster."""
_MISPLACED = {
    "client": "Set the estimator's client attribute.",
    "min_values_per_bin": "Give it to a DaskQuantileDMatrix, and call train.",
}
"""Names that users may mistake for an estimator's parameters, each with what to do instead."""


@dataclass(frozen=True, eq=False)
class Sample:
    """The features, labels and other per-row arguments of a training set or an eval set."""

    X: Any
    y: Any
    sample_weight: Any = None
    base_margin: Any = None
    qid: Any = None

    def is_same_as(self, other: Sample) -> bool:
        """Return whether both hold the very same objects, so that one matrix can serve both."""
        return all(value is vars(other)[name] for name, value in vars(self).items())

    def for_matrix(self) -> dict[str, Any]:
        """Return the keyword arguments for a matrix, with in-memory data as Dask collections."""
        if self.y is None:
            raise DataError("fit requires y to be passed, but the target y is None.")
        # Dask sorts a frame by its index, and only the index can show that y was not sorted too.
        keep_index = any(map(dask.is_dask_collection, vars(self).values()))
        names = ("data", "label", "weight", "base_margin", "qid")
        return {
            name: in_memory.collection(value, argument, keep_index=keep_index)
            for name, (argument, value) in zip(names, vars(self).items(), strict=True)
        }


class Asked(NamedTuple):
    """What a caller wants predicted. Calls that ask the same share the work that precedes it."""

    result: Literal["predictions", "probabilities", "margins", "contributions", "leaves"]
    rounds: Rounds = None
    validate_features: bool = True
    device: str | None = None
    as_frame: bool = False


def eval_samples(eval_set: Sequence[Any] | None, **columns: Sequence[Any] | None) -> list[Sample]:
    """Check ``eval_set`` and the lists that go with it, and return a ``Sample`` for each pair.

    ``columns`` are the lists of weights, margins and query ids, in that order. Their keywords are
    used only in error messages.
    """
    pairs = list(eval_set or ())
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise TypeError("eval_set must be a list of (X, y) pairs, as in eval_set=[(X, y)].")
    for argument, given in columns.items():
        if given is not None and not (isinstance(given, Sequence) and len(given) == len(pairs)):
            raise ValueError(
                f"{argument} must be a list with one entry for each of {len(pairs)} eval sets."
            )
    return [
        Sample(X, y, *(given and given[i] for given in columns.values()))
        for i, (X, y) in enumerate(pairs)
    ]


class Estimator(xgboost.XGBModel):
    """The base class of the estimators, which moves fitting and prediction to the cluster.

    XGBoost's own classes supply the scikit-learn tags, the fitted attributes, saving and loading.
    """

    _client: Client | None = None
    _ranks_queries = _has_lost_callbacks = False
    working_set: WorkingSet = None
    client_callbacks: Sequence[TrainingCallback] | None = None
    workers: int | None = None
    """These defaults are for estimators that were pickled before there were such parameters."""

    def __init__(
        self,
        *,
        coll_cfg: Config | None = None,
        storage: str = "auto",
        checkpoint: str | os.PathLike[str] | None = None,
        max_restarts: int = DEFAULT_RESTARTS,
        working_set: WorkingSet = None,
        client_callbacks: Sequence[TrainingCallback] | None = None,
        workers: int | None = None,
        **kwargs: Any,
    ) -> None:
        # Skip XGBRegressor and XGBClassifier, which would set an objective before the labels are
        # known.
        xgboost.XGBModel.__init__(self, **{"enable_categorical": True} | kwargs)
        self.coll_cfg = coll_cfg
        self.storage = storage
        self.checkpoint = checkpoint
        self.max_restarts = max_restarts
        self.working_set = working_set
        self.client_callbacks = client_callbacks
        self.workers = workers

    @property
    def client(self) -> Client:
        """The Dask client that this estimator uses: the default one, unless another is assigned.

        A clone keeps an assigned client, and a pickle does not.
        """
        return client_or_default(self._client)

    @client.setter
    def client(self, client: Client | None) -> None:
        self._client = client

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The names of the features, including any that XGBoost knows by another name."""
        names, schema = super().feature_names_in_, Schema.from_booster(self.get_booster())
        return np.array(schema.names, object) if schema.renamed else names

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return all parameters by name: dask_boost's, XGBoost's and any extra keywords."""
        kinds = [kind for kind in type(self).__mro__ if issubclass(kind, xgboost.XGBModel)]
        arguments = [a for kind in kinds for a in inspect.signature(kind).parameters.values()]
        names = sorted(
            {a.name for a in arguments if a.kind not in (a.VAR_KEYWORD, a.VAR_POSITIONAL)}
        )
        return {name: getattr(self, name) for name in names} | getattr(self, "kwargs", {})

    def set_params(self, **params: Any) -> Self:
        """Set parameters, and return the estimator.

        Only ``n_jobs`` is passed on to a fitted booster. XGBoost's own method would pass on all of
        them, even a device that only the workers have.
        """
        for name, value in params.items():
            if hasattr(self, name):
                setattr(self, name, value)
            else:
                self.kwargs = getattr(self, "kwargs", {}) | {name: value}
        if "n_jobs" in params and self.__sklearn_is_fitted__():
            self.get_booster().set_param({"nthread": self.n_jobs or 0})
        return self

    def get_xgb_params(self) -> dict[str, Any]:
        """Return the parameters for the booster, without those that only dask_boost reads."""
        params = {n: v for n, v in super().get_xgb_params().items() if n not in _NOT_FOR_XGBOOST}
        state = self.random_state
        if isinstance(state, np.random.RandomState | np.random.Generator):
            params["random_state"] = int(state.choice(2**31 - 1))
        return params

    @also_by_position
    def fit(  # type: ignore[override]
        self,
        X: Any,
        y: Any,
        *,
        sample_weight: Any = None,
        base_margin: Any = None,
        eval_set: Sequence[tuple[Any, Any]] | None = None,
        verbose: int | bool | None = True,
        xgb_model: Model | None = None,
        sample_weight_eval_set: Sequence[Any] | None = None,
        base_margin_eval_set: Sequence[Any] | None = None,
        feature_weights: Any = None,
    ) -> Self:
        """Train across the cluster, and return the estimator.

        ``X``, ``y``, ``sample_weight`` and ``base_margin`` may be Dask collections, or data in
        memory, which is sent to the workers. The workers free the data when the fit ends.

        ``eval_set`` is a list of ``(X, y)`` pairs to evaluate after each round, and
        ``sample_weight_eval_set`` and ``base_margin_eval_set`` have one entry for each pair.
        ``verbose`` prints the scores, every so many rounds if it is a number. ``xgb_model`` is a
        model to continue training from.

        Raises ``BudgetError`` if the job does not fit on the workers, and ``DataError`` if the data
        cannot be used.
        """
        evals = eval_samples(
            eval_set,
            sample_weight_eval_set=sample_weight_eval_set,
            base_margin_eval_set=base_margin_eval_set,
        )
        train = Sample(X, y, sample_weight, base_margin)
        return self._fit(train, evals, verbose, xgb_model, feature_weights)

    @also_by_position
    def predict(
        self,
        X: Any,
        *,
        output_margin: bool = False,
        validate_features: bool = True,
        base_margin: Any = None,
        iteration_range: Rounds = None,
        device: str | None = None,
        as_frame: bool = False,
        pred_contribs: bool = False,
    ) -> Any:
        """Predict a value for each row of ``X``, or for a classifier a label.

        A Dask DataFrame gives a lazy Series with its index, or a lazy array if there are several
        outputs. A Dask array gives a lazy array. Data in memory gives a NumPy array, and needs no
        cluster. That may also be a dict for one row, or a list of dicts. With ``as_frame`` any
        frame or dicts give a Series, or a frame with a named column for each output.

        ``output_margin`` returns untransformed scores, and ``pred_contribs`` the SHAP value of each
        feature and then the bias. ``iteration_range`` selects the rounds to use: by default all, or
        after early stopping those up to ``best_iteration``. ``device`` defaults to the estimator's
        own for a Dask collection, and to the CPU for data in memory.
        """
        asked = Asked(
            "contributions" if pred_contribs else "margins" if output_margin else "predictions",
            iteration_range,
            validate_features,
            device,
            as_frame,
        )
        return self._predict(asked, X, base_margin)

    def apply(self, X: Any, iteration_range: Rounds = None, *, device: str | None = None) -> Any:
        """Return the index of the leaf that each row ends in, for each tree.

        The result is a lazy array for a Dask collection, and a NumPy array for data in memory.
        ``iteration_range`` and ``device`` are as in ``predict``.
        """
        return self._predict(Asked("leaves", iteration_range, device=device), X)

    def save_model(self, fname: str | os.PathLike[str]) -> None:
        """Save the model to a path or an fsspec URL, as JSON if the name ends in ``.json``.

        Raises ``DataError`` rather than replace a file that holds data.
        """
        target = Location.of(fname)
        target.check_replaceable()
        if not is_url(fname):
            return super().save_model(fname)
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, Path(target.path).name)
            super().save_model(file)
            target.write(file.read_bytes())

    def load_model(self, fname: Model) -> None:
        """Load a model from a path, an fsspec URL or bytes, or take that of ``train``."""
        super().load_model(loadable(fname))
        serving.forget(self.get_booster())
        if hasattr(self, "report_"):
            del self.report_

    def __await__(self) -> Generator[Any, None, Self]:
        yield from ()
        return self

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != "_client"}
        if self.client_callbacks:  # They may hold a study, which a served model must not need.
            state |= {"client_callbacks": None, "_has_lost_callbacks": True}
        return state

    def __sklearn_clone__(self) -> Self:
        clone = super().__sklearn_clone__()  # type: ignore[misc]
        if self._client is not None:
            clone.client = self._client
        # Copies would report to a copy of the user's trial or list.
        clone.client_callbacks = self.client_callbacks
        clone._has_lost_callbacks = self._has_lost_callbacks
        if self.callbacks and any(map(reports_to_optuna, self.callbacks)):
            pairs = zip(self.callbacks, clone.callbacks, strict=True)
            clone.callbacks = [
                given if reports_to_optuna(given) else copied for given, copied in pairs
            ]
        return clone

    def _fit(
        self,
        train: Sample,
        evals: list[Sample],
        verbose: int | bool | None,
        model: Model | None,
        feature_weights: Any,
    ) -> Self:
        """Build the matrices, train on them, close them, and store the model on the estimator."""
        for name in _MISPLACED.keys() & getattr(self, "kwargs", {}):
            raise TypeError(f"{name} is not a parameter of an estimator. {_MISPLACED[name]}")
        if self.early_stopping_rounds and not evals:
            raise ValueError("early_stopping_rounds needs data to evaluate on. Pass eval_set.")
        if self._has_lost_callbacks and not self.client_callbacks:
            warn(
                "This estimator was pickled or copied without its client_callbacks. Set them anew."
            )
        client = self.client
        weights = self.feature_weights if feature_weights is None else feature_weights

        def work() -> Estimator:
            booster = None if model is None else load_booster(model, "xgb_model")
            matrix = functools.partial(self._matrix, client, self._matrix_type(booster))
            with contextlib.ExitStack() as stack:
                dtrain = stack.enter_context(matrix(train, weights))
                matrices = [
                    dtrain if sample.is_same_as(train) else stack.enter_context(matrix(sample))
                    for sample in evals
                ]
                request = self._request(client, dtrain, matrices, booster)
                request = replace(request, came_from_gpu=gpu.is_on_gpu(train.X))
                result = train_model(request, verbose)
            xgboost_native.set_booster(self, result["booster"])
            self.evals_result_ = result["history"] or None  # type: ignore[assignment]
            self.report_ = result["report"]
            return self

        return run_blocking(client, work)

    def _matrix_type(self, model: xgboost.Booster | None) -> type[DaskDMatrix]:
        """Return the quantile matrix, unless the parameters or continuing dart need raw values."""
        given = {name: value for name, value in self.get_params().items() if value is not None}
        return DaskQuantileDMatrix if may_be_binned(given, model) else DaskDMatrix

    def _matrix(
        self, client: Client, kind: type[DaskDMatrix], sample: Sample, feature_weights: Any = None
    ) -> DaskDMatrix:
        return kind(
            client,
            **sample.for_matrix(),
            missing=self.missing,
            feature_types=self.feature_types,
            feature_weights=feature_weights,
            enable_categorical=self.enable_categorical,
            storage=self.storage,
        )

    def _request(
        self, client: Client, dtrain: DaskDMatrix, evals: list[DaskDMatrix], model: Model | None
    ) -> Request:
        """Translate the estimator's parameters into the request that ``train`` would make."""
        metrics, custom_metric = split_metrics(self.eval_metric, self._ranks_queries)
        params = self.get_xgb_params() | {"eval_metric": metrics or None}
        named = [(matrix, f"validation_{i}") for i, matrix in enumerate(evals)]
        rounds = self.get_num_boosting_rounds()
        request = Request.from_arguments(client, params, dtrain, rounds, named, None, model)
        objective: Any = self.objective
        is_weighted = "weight" in request.train.table.fields
        return replace(
            request,
            objective=as_objective(objective, is_weighted) if callable(objective) else None,
            custom_metric=custom_metric,
            collective_config=self.coll_cfg,
            checkpoint=self.checkpoint,
            max_restarts=self.max_restarts,
            working_set=checked_working_set(self.working_set),
            workers=self.workers,
            predicts_with_best=True,
        ).with_callbacks(self.callbacks, self.client_callbacks, self.early_stopping_rounds)

    def _prediction(self, asked: Asked, X: Any) -> Prediction:
        """Describe a prediction with the fitted model."""
        booster, (first, stop) = self.get_booster(), asked.rounds or (0, 0)
        options = {
            "output_margin": asked.result == "margins",
            "iteration_range": (first, stop or best_rounds(booster)[1]),
            "strict_shape": False,
            "pred_contribs": asked.result == "contributions",
            "pred_leaf": asked.result == "leaves",
        }
        return Prediction(
            booster,
            options,
            self.missing,
            asked.validate_features,
            # Data in memory is predicted here, where the device that trained need not be.
            asked.device or (self.device if _is_lazy(X) else None),
            frame_dimensions=0 if asked.result == "leaves" else 1,
            as_frame=asked.as_frame,
        )

    def _predict(self, asked: Asked, X: Any, base_margin: Any = None) -> Any:
        """Run a prediction: lazily for a Dask collection or a matrix, and otherwise right here."""
        if not _is_lazy(X):
            key: tuple[Any, ...] = type(self), *asked._replace(rounds=None), *(asked.rounds or ())
            describe = functools.partial(self._prediction, asked, X)
            booster = self.get_booster()
            return serving.predict_in_memory(booster, self.missing, X, base_margin, key, describe)
        client, prediction = self.client, self._prediction(asked, X)
        margin = in_memory.collection(base_margin, "base_margin", keep_index=True)
        known_chunks = asked.result == "leaves"
        return run_blocking(client, lambda: prediction.lazily(client, X, margin, known_chunks))

    def _score(self, measure: Measure, X: Any, **columns: Any) -> float:
        """Return a measure of the predictions for ``X``, on the cluster unless all is in memory."""
        if not any(map(_is_lazy, (X, *columns.values()))):
            return measure.locally(self.predict(X), *map(gpu.to_host, columns.values()))
        client = self.client

        def work() -> float:
            given: dict[str, Any] = {
                name: in_memory.collection(column, name, keep_index=True)
                for name, column in columns.items()
            }
            data = _source_of(X)
            found: Any
            if _is_lazy(X):
                # A frame's predictions are then computed in one run with its other columns.
                as_frame = data is None or data.is_frame
                prediction = self._prediction(Asked("predictions", as_frame=as_frame), X)
                found = prediction.lazily(client, X, None)
            else:
                found = in_memory.collection(self.predict(X), "X")
            for name, column in given.items():
                if column is not None:
                    rows = data or Field.from_collection(FEATURES, found)
                    check_paired(client, rows, Field.from_collection(name, column))
            return measure.on_cluster(client, found, *given.values())

        return run_blocking(client, work)


def _source_of(X: Any) -> Field | None:
    """Return what decides the order of the rows, or None if a matrix has numbered them itself."""
    if isinstance(X, DaskDMatrix):
        dataset = view_of(X, "X").dataset
        return None if dataset.table.is_numbered else dataset.source
    return Field.from_collection(FEATURES, in_memory.collection(X, "X", keep_index=True))


def _is_lazy(X: Any) -> bool:
    if type(X) is pd.DataFrame:  # Dask would have it search its columns for an attribute.
        return False
    return dask.is_dask_collection(X) or isinstance(X, DaskDMatrix)
