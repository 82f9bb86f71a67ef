"""Predicts rows again after some of their columns have changed, with only the trees on those."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse
import xgboost

from dask_boost._blocks.block import BLOCK_WORDS, Values, even_slices, rows_that_fit
from dask_boost._model.kernel.splits import Splits, in_slices
from dask_boost._model.model_json import (
    NO_CATEGORIES,
    compact_json,
    count_outputs,
    first_rounds,
    intercept_margins,
    model_document,
    predicts_in_place,
    tree_model,
    with_trees,
)
from dask_boost._model.predicting import Trees, predict_rows

_LEAVES_AT_ONCE = BLOCK_WORDS // 8


class Margins(NamedTuple):
    """What a model predicts for some rows as they are."""

    whole: np.ndarray
    rests: Sequence[np.ndarray | None]
    """Their margins without each part's trees, as ``Trees.added_to`` takes them."""


class Rerun:
    """A model that cannot be taken apart, such as dart, so that all of it runs again.

    A *part* is the numbers of the trees that have to run again for some columns.
    """

    def __init__(self, booster: xgboost.Booster) -> None:
        self._trees = Trees(booster)

    @staticmethod
    def of(booster: xgboost.Booster, feature_types: list[str] | None, nthread: int) -> Rerun:
        rounds = range(booster.num_boosted_rounds())
        splits = Splits.from_booster(booster, rounds) if predicts_in_place(booster) else None
        return _ByTree(booster, splits, feature_types, nthread) if splits else Rerun(booster)

    def part_on(self, columns: np.ndarray) -> np.ndarray:
        return np.zeros(1, int)

    def trees(self, part: np.ndarray) -> Trees:
        return self._trees

    def bytes_for(self, part: np.ndarray) -> int:
        """Return the memory that a part's ``trees`` take."""
        return 0

    def margins(
        self, offsets: np.ndarray | None, rows: Values, parts: Sequence[np.ndarray]
    ) -> Margins:
        """Predict some rows, which start from ``offsets`` or else from the intercept."""
        return Margins(self._trees.added_to(offsets, rows), [offsets] * len(parts))


class _ByTree(Rerun):
    """A model whose margins are sums of plain trees."""

    def __init__(
        self,
        booster: xgboost.Booster,
        splits: Splits,
        feature_types: list[str] | None,
        nthread: int,
    ) -> None:
        self._booster, self._splits = booster, splits
        self._feature_types, self._nthread = feature_types, nthread
        self._outputs, self._intercept = count_outputs(booster), intercept_margins(booster)
        self._document = model_document(first_rounds(booster, 1))
        tree_model(self._document)["cats"] = NO_CATEGORIES
        self._texts = [
            compact_json(tree | {"id": "ID"})
            for model in in_slices(booster, range(booster.num_boosted_rounds()))
            for tree in model["trees"]
        ]
        """Each tree as JSON, with a placeholder for the number that it has within a part."""
        inner = np.flatnonzero(splits.lefts != np.arange(len(splits.lefts)))
        self._split_columns = splits.columns[inner]
        self._split_trees = splits.roots.searchsorted(inner, "right") - 1

    def part_on(self, columns: np.ndarray) -> np.ndarray:
        return np.unique(self._split_trees[np.isin(self._split_columns, columns)])

    def trees(self, part: np.ndarray) -> Trees:
        tree_model(self._document).update(
            tree_info=self._splits.outputs[part].tolist(),
            iteration_indptr=list(range(len(part) + 1)),
        )
        texts = [self._texts[tree].replace('"ID"', str(i)) for i, tree in enumerate(part.tolist())]
        booster = with_trees(self._document, texts)
        booster.set_param({"nthread": self._nthread})
        return Trees(booster)

    def bytes_for(self, part: np.ndarray) -> int:
        return 3 * sum(len(self._texts[tree]) for tree in part.tolist())

    def margins(
        self, offsets: np.ndarray | None, rows: Values, parts: Sequence[np.ndarray]
    ) -> Margins:
        """Do as the base class, with sums in float64.

        In float32, taking a part away again would leave a trace of its leaves. Rows that end in the
        same leaves would then no longer tie, and AUC would see their original values in that.
        """
        splits, count = self._splits, rows.shape[0]
        sums = self._summing([np.arange(len(splits.roots)), *parts])
        margins = np.empty((1 + len(parts), count, self._outputs), np.float32)
        width = max(sums.shape)
        for start, stop in even_slices(count, rows_that_fit(_LEAVES_AT_ONCE, width)):
            leaves = predict_rows(
                self._booster,
                rows[start:stop],
                None,
                {"pred_leaf": True},
                in_place=False,
                feature_types=self._feature_types,
            )
            nodes = leaves.reshape(stop - start, -1).T.astype(np.intp, order="C")
            nodes += splits.roots[:, None]
            added = (sums @ splits.values[nodes]).reshape(-1, self._outputs, stop - start)
            added = added.swapaxes(1, 2)
            whole = added[0] + (self._intercept if offsets is None else offsets[start:stop])
            margins[0, start:stop], margins[1:, start:stop] = whole, whole - added[1:]
        return Margins(margins[0], list(margins[1:]))

    def _summing(self, parts: Sequence[np.ndarray]) -> scipy.sparse.csr_array:
        """Return a matrix that adds up the trees' values, with a row for each part and output."""
        trees, outputs = np.concatenate(parts), self._outputs
        owners = np.repeat(np.arange(len(parts)), list(map(len, parts)))
        places = owners * outputs + self._splits.outputs[trees], trees
        shape = len(parts) * outputs, len(self._splits.roots)
        return scipy.sparse.csr_array((np.ones(len(trees)), places), shape)
