"""A classifier's labels, their numbers in XGBoost, and the record of them on a model."""

from __future__ import annotations

import json
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xgboost
from pandas.api import types

from dask_boost._blocks.block import Block
from dask_boost._model.model_json import learner_config
from dask_boost._model.schema import is_whole_number
from dask_boost.errors import DataError

MOST_CLASSES = 10_000
_ATTRIBUTE = "dask_boost_classes"
_VERSION = 1
_IS_REGRESSION = "For a quantity, train a regression."


def class_block(column: pd.Series, subject: str) -> Block:
    """Its labels are JSON, which tells 1 from "1" and from True."""
    codes, found = pd.factorize(column)
    if (codes < 0).any():
        raise DataError(f"{subject} has a missing value. Drop those rows or fill them in.")
    texts = [json.dumps(_plain(label, subject)) for label in found[: MOST_CLASSES + 1]]
    check_class_count(len(texts))
    return Block(codes.astype(np.float32)[:, None], {0: texts})


def check_class_count(count: int) -> None:
    if count > MOST_CLASSES:
        raise DataError(f"label has over {MOST_CLASSES:,} classes. {_IS_REGRESSION}")


def _plain(label: Any, subject: str) -> bool | int | str:
    if types.is_bool(label):
        return bool(label)
    if isinstance(label, str):
        return str(label)
    if is_whole_number(label):
        return int(label)
    raise DataError(
        f"{subject} has the value {label!r}, and classes must be strings, booleans or whole "
        f"numbers. {_IS_REGRESSION}"
    )


@dataclass(frozen=True)
class Classes:
    labels: tuple[Any, ...]
    """Sorted, and all of one type."""

    @classmethod
    def found(cls, texts: Collection[str]) -> Classes:
        labels = [json.loads(text) for text in texts]
        if len(kinds := {type(label): label for label in labels}) > 1:
            examples = " and ".join(sorted(map(repr, kinds.values())))
            raise DataError(f"label mixes types, as in {examples}. Give it one, with `astype`.")
        if labels in ([0], [1]):  # A sample of a rare event may have none.
            labels = [type(labels[0])(number) for number in (0, 1)]
        if len(labels) == 1:
            raise DataError(f"label has only the class {labels[0]!r}. Give rows of another too.")
        return cls(tuple(sorted(labels)))

    @classmethod
    def from_booster(cls, booster: xgboost.Booster) -> Classes:
        """A model with no record has the classes 0, 1 and so on."""
        if recorded := cls.recorded_on(booster):
            return recorded
        config = learner_config(booster)["learner_model_param"]
        return cls(tuple(range(max(2, int(config["num_class"])))))

    @classmethod
    def recorded_on(cls, booster: xgboost.Booster) -> Classes | None:
        if not (text := booster.attr(_ATTRIBUTE)):
            return None
        if (record := json.loads(text))["version"] > _VERSION:
            raise DataError("The model was written by a newer dask_boost. Upgrade to read it.")
        return cls(tuple(record["labels"]))

    def record_on(self, booster: xgboost.Booster) -> None:
        booster.set_attr(**{_ATTRIBUTE: json.dumps({"version": _VERSION, "labels": self.labels})})

    @cached_property
    def array(self) -> np.ndarray:
        kind = type(self.labels[0])
        is_huge = kind is int and self.labels[-1] >= 2**63
        return np.array(self.labels, object if kind is str else np.uint64 if is_huge else kind)

    def numbers(self, texts: Collection[str]) -> np.ndarray:
        """As in Python, True is the class 1."""
        try:
            return np.array([self._numbers[json.loads(text)] for text in texts], np.float32)
        except KeyError as error:
            raise DataError(
                f"A label is {error.args[0]!r}, and the model's classes are "
                f"{list(self.labels[:20])}. Drop those rows, or train a model that has that class."
            ) from None

    @cached_property
    def _numbers(self) -> dict[Any, int]:
        return {label: number for number, label in enumerate(self.labels)}
