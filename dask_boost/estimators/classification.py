"""Turns what a classifier's model predicts into probabilities and labels."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import scipy.special

from dask_boost.data.classes import Classes
from dask_boost.data.model_json import learner_of
from dask_boost.prediction.request import Prediction


@dataclass(frozen=True)
class Reading:
    objective: str
    classes: Classes

    def probabilities(self, values: np.ndarray) -> np.ndarray:
        """A column a class. With several labels a row, a column for each label's chance of yes."""
        if self.objective == "multi:softmax":
            return scipy.special.softmax(values, axis=-1)
        values = scipy.special.expit(values) if self.objective == "binary:logitraw" else values
        return np.column_stack([1 - values, values]) if values.ndim == 1 else values

    def labels(self, values: np.ndarray) -> np.ndarray:
        if self.objective.startswith("multi:"):
            return self.classes.array[values.argmax(axis=-1)]
        threshold = 0 if self.objective == "binary:logitraw" else 0.5
        return self.classes.array[(values > threshold).astype(np.intp)]


def read_as(prediction: Prediction, *, labels: bool) -> Prediction:
    objective = learner_of(prediction.booster)["objective"]["name"]
    reading = Reading(objective, Classes.of(prediction.booster))
    return replace(
        prediction,
        options=prediction.options | {"output_margin": objective == "multi:softmax"},
        finish=reading.labels if labels else reading.probabilities,
    )
