"""Predicts and encodes rows in this process, quickly enough for a service's single rows.

Matching a model with its input takes far longer than predicting a row. So what follows from the
model alone is remembered between calls, for as long as its booster lives and stays the same.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import dask
import numpy as np
import xgboost

from dask_boost._blocks.block import Values
from dask_boost._client.given_model import Model, load_booster
from dask_boost._client.matrix import DaskDMatrix
from dask_boost._input import records
from dask_boost._input.records import RecordEncoder
from dask_boost._model.classes import CLASSES_ATTRIBUTE
from dask_boost._model.schema import RECORD_ATTRIBUTE, Schema
from dask_boost._model.unseen import Unseen
from dask_boost._prediction.predictor import Mode
from dask_boost._prediction.request import Prediction
from dask_boost.errors import warn

_WINDOW_ROWS = 1000
"""Calls of few rows are judged for drift together, until they have had this many."""
_MOST_MODES = 64


def encode(model: Model, rows: Any) -> Values:
    """Return rows as the numbers that a model's trees see. It needs no cluster.

    Text becomes the codes of its categories, and dates become seconds. Whatever is missing, or a
    category that the model has not seen, becomes NaN. Tools that take only numbers, such as SHAP's
    explainer and ONNX Runtime, give the model's own results on these.

    Parameters
    ----------
    model : Booster, dict, estimator, str or path
        As in ``predict``.
    rows : dict, list of dicts, DataFrame or array
        Rows in memory, as an estimator's ``predict`` takes them.

    Returns
    -------
    numpy.ndarray or scipy.sparse.csr_array
        float32, with the model's columns in its order. Sparse rows stay sparse, and their absent
        entries are the missing ones.

    Examples
    --------
    >>> import pandas as pd
    >>> table = pd.DataFrame({"city": ["Lima", "Oslo"] * 50, "size": range(100)})
    >>> model = dask_boost.DaskXGBRegressor(n_estimators=2).fit(table, table["size"])
    >>> dask_boost.encode(model, [{"size": 3, "city": "Oslo"}, {"size": None, "city": "Lima"}])
    array([[ 1.,  3.],
           [ 0., nan]], dtype=float32)
    """
    if dask.is_dask_collection(rows) or isinstance(rows, DaskDMatrix):
        raise TypeError(
            "encode takes rows in memory. Compute a sample, or call it on each partition."
        )
    booster = load_booster(model, "model")
    missing = model.missing if isinstance(model, xgboost.XGBModel) else None
    served, unseen = _served(booster, missing), Unseen()
    values = served.encoder.encode(rows, unseen)
    if values is None:
        prediction = Prediction(booster, {}, missing, validate_features=True, device=None)
        values = prediction.encoded(served.as_table(rows), unseen)
    served.watch(unseen)
    return values


def predict_in_memory(
    booster: xgboost.Booster,
    missing: float | None,
    rows: Any,
    base_margin: Any,
    asked: Hashable,
    describe: Callable[[], Prediction],
) -> Any:
    """Return the prediction that ``describe`` gives, which is the same whenever ``asked`` is."""
    served, unseen = _served(booster, missing), Unseen()
    mode = served.modes.get(asked)
    if mode is None:
        prediction = describe()
        is_plain = prediction.device in (None, "cpu") and not prediction.as_frame
        if is_plain and len(served.modes) < _MOST_MODES:
            mode = served.modes[asked] = prediction.mode_for(booster)
    values = served.encoder.encode(rows, unseen) if mode and base_margin is None else None
    if mode is None or values is None:
        result = describe().locally(served.as_table(rows), base_margin, unseen)
    else:
        result = served.run(mode, booster, values)
    served.watch(unseen)
    return result


class _Served:
    """What is remembered of a booster, to which it must not refer. Threads share it."""

    def __init__(self, booster: xgboost.Booster, missing: float | None, state: object) -> None:
        self.state = state
        self._schema = schema = Schema.from_booster(booster)
        self._types = schema.types and list(schema.types)
        self.encoder = RecordEncoder(schema, schema.missing_or(missing))
        self.modes: dict[Hashable, Mode] = {}
        self._lock = threading.Lock()
        self._recent, self._drifted = Unseen(), set[str]()

    def as_table(self, rows: Any) -> Any:
        found = records.as_records(rows)
        return rows if found is None else records.frame_of(found, self._schema)

    def run(self, mode: Mode, booster: xgboost.Booster, values: np.ndarray) -> np.ndarray:
        if len(values) > 1 or not mode.needs_dmatrix:
            return mode.run(booster, self._types or None, values, None)
        # XGBoost drops the first dimension of some results for one row.
        return mode.run(booster, self._types or None, values.repeat(2, axis=0), None)[:1]

    def watch(self, unseen: Unseen) -> None:
        """Warn of the columns that have drifted: in one call, or else once in a window of calls."""
        messages = unseen.warnings(f"{unseen.rows:,} rows") if unseen.columns else {}
        with self._lock:
            if self._recent.rows >= _WINDOW_ROWS:
                self._recent, self._drifted = Unseen(), set()
            if not messages:
                self._recent.add(unseen)
            if unseen.columns and not messages:
                found = self._recent.warnings(f"the last {self._recent.rows:,} rows")
                messages = {column: found[column] for column in found.keys() - self._drifted}
                self._drifted |= messages.keys()
        for message in messages.values():
            warn(message)


_remembered: weakref.WeakKeyDictionary[xgboost.Booster, _Served] = weakref.WeakKeyDictionary()


def _served(booster: xgboost.Booster, missing: float | None) -> _Served:
    """Return what is remembered of a booster, into which another model may have been loaded."""
    state = (
        *map(booster.attr, (RECORD_ATTRIBUTE, CLASSES_ATTRIBUTE, "best_iteration")),
        booster.feature_names,
        booster.num_features(),
        str(missing),
    )
    served = _remembered.get(booster)
    if served is None or served.state != state:
        served = _remembered[booster] = _Served(booster, missing, state)
    return served


def forget(booster: xgboost.Booster) -> None:
    """Drop what is remembered of a booster."""
    _remembered.pop(booster, None)
