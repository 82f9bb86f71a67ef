"""How much each row matters to the next trees, which decides its chance of being drawn.

A drawn row is weighted by the inverse of its chance. So the sums of gradients and hessians are
unbiased whatever is computed here, and a better importance only makes them less noisy.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import scipy.special

from dask_boost._worker.boosting.allreduce import parse_alphas
from dask_boost._worker.boosting.fields_only import FieldsOnly, as_xgboost_shapes
from dask_boost._worker.working_set.stream import Fields

HESSIAN_SHARE = 0.1
"""Keeps a row with a small gradient from getting a weight that would swamp its leaf's hessian."""
EVEN_SHARE = 0.01
"""Gives every row a chance, since one that is predicted well may not be a few rounds later."""
_GREATEST = 1e15
"""The sizes of a diverging model's gradients are capped here, so that their squares are finite."""
_Pair = tuple[np.ndarray, np.ndarray]
_Settings = Mapping[str, Any]


class Sizes(NamedTuple):
    """The lengths of each row's gradient and hessian over all outputs, and the row's weight."""

    gradients: np.ndarray
    hessians: np.ndarray
    weights: np.ndarray

    def totals(self) -> np.ndarray:
        return np.array([sizes.sum(dtype=float) for sizes in self])


class Scales(NamedTuple):
    """The average gradient per hessian and per weight, which make the three comparable.

    They are rounded to powers of two, so that they seldom change and no order of sums shows.
    """

    per_hessian: float = 1
    per_weight: float = 1

    @classmethod
    def from_totals(cls, gradients: float, hessians: float, weights: float) -> Scales:
        def rounded(whole: float) -> float:
            return 2.0 ** round(math.log2(gradients / whole)) if gradients and whole else 1

        return cls(rounded(hessians), rounded(weights))

    def importance(self, sizes: Sizes) -> np.ndarray:
        """Return each row's regularised gradient, as a multiple of about the average one."""
        gradients = sizes.gradients / np.float32(self.per_weight)
        hessians = sizes.hessians * np.float32(self.per_hessian / self.per_weight)
        return np.sqrt(gradients**2 + HESSIAN_SHARE * hessians**2 + EVEN_SHARE * sizes.weights**2)


class Gradients:
    """Computes the ``Sizes`` of rows, for one of XGBoost's objectives or for a function.

    ``settings`` is the objective's part of the booster's configuration.
    """

    def __init__(
        self, settings: _Settings, function: Callable[..., Any] | None, columns: int
    ) -> None:
        self._columns = columns
        sections = (section for section in settings.values() if isinstance(section, dict))
        self._settings = {name: value for section in sections for name, value in section.items()}
        self._built_in, self._function = _BUILT_IN.get(settings["name"]), function
        self._calling = threading.Lock()  # The user's function need not be safe for threads.

    def sizes(self, margins: np.ndarray, fields: Fields) -> Sizes:
        rows = len(margins)
        weights = fields["weight"][:, 0] if "weight" in fields else np.ones(rows, np.float32)
        if self._function:  # It applies any weights itself.
            matrix = FieldsOnly(rows, fields, self._columns)
            with self._calling:
                pair = self._function(as_xgboost_shapes(margins.copy()), matrix)
            gradients, hessians = (
                _lengths(np.asarray(part, np.float32).reshape(rows, -1)) for part in pair
            )
            return Sizes(gradients, hessians, weights)
        if self._built_in is None:
            return Sizes(weights, weights, weights)
        with np.errstate(all="ignore"):
            gradients, hessians = self._built_in(margins, fields["label"], self._settings)
            factor = float(self._settings.get("scale_pos_weight", 1))
            if factor != 1:
                factors = np.where(fields["label"] == 1, np.float32(factor), np.float32(1))
                gradients, hessians = gradients * factors, hessians * factors
            return Sizes(_lengths(gradients) * weights, _lengths(hessians) * weights, weights)


def _lengths(values: np.ndarray) -> np.ndarray:
    lengths = np.abs(values[:, 0]) if values.shape[1] == 1 else np.linalg.norm(values, axis=1)
    return np.fmin(lengths, np.float32(_GREATEST), dtype=np.float32)


def _squared_error(margins: np.ndarray, labels: np.ndarray, settings: _Settings) -> _Pair:
    return margins - labels, np.ones_like(margins)


def _pseudo_huber(margins: np.ndarray, labels: np.ndarray, settings: _Settings) -> _Pair:
    damping = (1 + ((margins - labels) / float(settings["huber_slope"])) ** 2) ** -0.5
    return (margins - labels) * damping, damping**3


def _quantile(margins: np.ndarray, labels: np.ndarray, settings: _Settings) -> _Pair:
    alphas = parse_alphas(settings["quantile_alpha"]).astype(np.float32)
    return (margins >= labels) - alphas, np.ones_like(margins)


def _logistic(margins: np.ndarray, labels: np.ndarray, settings: _Settings) -> _Pair:
    probabilities = 1 / (1 + np.exp(-margins))
    return probabilities - labels, probabilities * (1 - probabilities)


def _hinge(margins: np.ndarray, labels: np.ndarray, settings: _Settings) -> _Pair:
    is_active = (margins * (2 * labels - 1) < 1).astype(np.float32)
    return is_active, is_active


def _softmax(margins: np.ndarray, labels: np.ndarray, settings: _Settings) -> _Pair:
    probabilities = scipy.special.softmax(margins, axis=1)
    is_label = labels == np.arange(margins.shape[1], dtype=np.float32)
    return probabilities - is_label, 2 * probabilities * (1 - probabilities)


def _tweedie(margins: np.ndarray, labels: np.ndarray, settings: _Settings) -> _Pair:
    power = float(settings["tweedie_variance_power"])
    observed, expected = labels * np.exp((1 - power) * margins), np.exp((2 - power) * margins)
    return expected - observed, (power - 1) * observed + (2 - power) * expected


_BUILT_IN: dict[str, Callable[[np.ndarray, np.ndarray, _Settings], _Pair]] = {
    "binary:hinge": _hinge,
    "binary:logistic": _logistic,
    "binary:logitraw": _logistic,
    "count:poisson": lambda m, labels, _: _tweedie(m, labels, {"tweedie_variance_power": 1}),
    "multi:softmax": _softmax,
    "multi:softprob": _softmax,
    "reg:gamma": lambda m, labels, _: _tweedie(m, labels, {"tweedie_variance_power": 2}),
    "reg:logistic": _logistic,
    "reg:pseudohubererror": _pseudo_huber,
    "reg:quantileerror": _quantile,
    "reg:squarederror": _squared_error,
    "reg:tweedie": _tweedie,
}
"""The gradients and hessians by objective, which XGBoost has no call for.

The rows of any other objective are drawn by their weights alone.
"""
