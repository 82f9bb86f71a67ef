"""A classifier's class labels, their numbers in XGBoost, and how models store them."""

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
from dask_boost._model.categories import is_whole_number
from dask_boost._model.model_json import count_classes
from dask_boost.errors import DataError

MOST_CLASSES = 10_000
CLASSES_ATTRIBUTE = "dask_boost_classes"
_VERSION = 1
_REGRESSION_HINT = "If the label is a continuous quantity, train a regression."


def class_block(column: pd.Series, subject: str) -> Block:
    """Convert a column of class labels to a block with one categorical column.

    Its category names are the labels as JSON, which tells 1 from "1" and from True. ``subject``
    names the column in errors.
    """
    codes, found = pd.factorize(column)
    if (codes < 0).any():
        raise DataError(f"{subject} has a missing value. Drop those rows or fill them in.")
    texts = [json.dumps(_json_label(label, subject)) for label in found[: MOST_CLASSES + 1]]
    check_class_count(len(texts))
    return Block(codes.astype(np.float32)[:, None], {0: texts})


def check_class_count(count: int) -> None:
    """Raise ``DataError`` if there are more than ``MOST_CLASSES`` classes."""
    if count > MOST_CLASSES:
        raise DataError(f"label has over {MOST_CLASSES:,} classes. {_REGRESSION_HINT}")


def _json_label(label: Any, subject: str) -> bool | int | str:
    """Convert a class label to a built-in type that JSON can hold, or raise ``DataError``."""
    if types.is_bool(label):
        return bool(label)
    if isinstance(label, str):
        return str(label)
    if isinstance(label, bytes):
        return label.decode(errors="backslashreplace")
    if is_whole_number(label):
        return int(label)
    raise DataError(
        f"{subject} has the value {label!r}, and classes must be strings, booleans or whole "
        f"numbers. {_REGRESSION_HINT}"
    )


@dataclass(frozen=True)
class Classes:
    """The classes of a classifier. XGBoost sees each class as its index in ``labels``."""

    labels: tuple[Any, ...]
    """The class labels, sorted and all of one type."""

    @classmethod
    def from_labels(cls, texts: Collection[str]) -> Classes:
        """Return the classes for the labels found in the data, which are given as JSON texts."""
        labels = [json.loads(text) for text in texts]
        kinds = {type(label): label for label in labels}
        if len(kinds) > 1:
            examples = " and ".join(sorted(map(repr, kinds.values())))
            raise DataError(
                f"label mixes types, as in {examples}. Convert it to one with `astype`."
            )
        # A sample may have no row of a rare class, so a lone 0 or 1 implies the other.
        if labels in ([0], [1]):
            labels = [type(labels[0])(number) for number in (0, 1)]
        if len(labels) == 1:
            raise DataError(
                f"label has only the class {labels[0]!r}. Include rows of at least two classes."
            )
        return cls(tuple(sorted(labels)))

    @classmethod
    def from_booster(cls, booster: xgboost.Booster) -> Classes:
        """Return the classes recorded on a model, or 0, 1 and so on if it has no record."""
        recorded = cls.recorded_on(booster)
        if recorded:
            return recorded
        return cls(tuple(range(max(2, count_classes(booster)))))

    @classmethod
    def recorded_on(cls, booster: xgboost.Booster) -> Classes | None:
        """Return the classes that ``record_on`` stored on a model, or None if there are none."""
        text = booster.attr(CLASSES_ATTRIBUTE)
        if not text:
            return None
        record = json.loads(text)
        if record["version"] > _VERSION:
            raise DataError("The model was written by a newer dask_boost. Upgrade to read it.")
        return cls(tuple(record["labels"]))

    def record_on(self, booster: xgboost.Booster) -> None:
        """Store the classes in an attribute of the model, so that they are saved with it."""
        booster.set_attr(
            **{CLASSES_ATTRIBUTE: json.dumps({"version": _VERSION, "labels": self.labels})}
        )

    @cached_property
    def array(self) -> np.ndarray:
        """The labels as a NumPy array, to be indexed by class number."""
        kind = type(self.labels[0])
        is_huge = kind is int and self.labels[-1] >= 2**63
        return np.array(self.labels, object if kind is str else np.uint64 if is_huge else kind)

    def numbers(self, texts: Collection[str]) -> np.ndarray:
        """Return the class number, as float32, of each label given as JSON text.

        As in Python, the label True equals the label 1.
        """
        try:
            return np.array([self._numbers[json.loads(text)] for text in texts], np.float32)
        except KeyError as error:
            raise DataError(
                f"A label is {error.args[0]!r}, and the model's classes are "
                f"{list(self.labels[:20])}. Drop those rows, or train a model that has that class."
            ) from None

    def numbers_in(self, block: Block) -> np.ndarray:
        """Return the class number of each row in a block of labels, which may be plain numbers."""
        if block.category_names:
            return self.numbers(block.category_names[0])[block.values.astype(np.intp)]
        given = block.exact[0][:, None] if block.exact else block.values
        labels, codes = np.unique(given, return_inverse=True)
        return self.numbers(list(map(json.dumps, labels.tolist())))[codes]

    @cached_property
    def _numbers(self) -> dict[Any, int]:
        return {label: number for number, label in enumerate(self.labels)}
