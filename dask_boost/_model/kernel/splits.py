"""The nodes of a model's trees, as flat arrays."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import xgboost

from dask_boost._model.kernel.codes import MOST_CATEGORIES, Codebook
from dask_boost._model.kernel.layout import MOST_TOP_LEVELS
from dask_boost._model.model_json import Document, model_document, right_categories, tree_model

_ROUNDS_AT_ONCE = 16
"""Parsed JSON takes ten times the memory of the trees that it describes."""
_ARRAYS = {
    "left_children": np.int32,
    "split_indices": np.int32,
    "split_conditions": np.float32,
    "default_left": np.uint8,
}


@dataclass(frozen=True)
class Splits:
    """The nodes of some trees, numbered one tree after another."""

    roots: np.ndarray
    outputs: np.ndarray
    """The margin that each tree adds to."""
    lefts: np.ndarray
    """Each node's left child, or for a leaf itself."""
    columns: np.ndarray
    values: np.ndarray
    """Each node's threshold, or its leaf value."""
    default_left: np.ndarray
    rights: dict[int, np.ndarray]
    """The categories that go right, for the nodes that split by category."""

    @classmethod
    def from_booster(cls, booster: xgboost.Booster, rounds: range) -> Splits | None:
        """Read some rounds of ``gbtree``, or return None unless they are plain trees."""
        parts: dict[str, list[np.ndarray]] = {name: [] for name in _ARRAYS}
        roots, outputs, rights, root = [], [], {}, 0
        for model in in_slices(booster, rounds):
            if model.get("weight_drop") or not all(map(_is_plain, model["trees"])):
                return None
            outputs += model["tree_info"]
            for tree in model["trees"]:
                for name, dtype in _ARRAYS.items():
                    parts[name].append(np.array(tree[name], dtype))
                for node, codes in right_categories(tree).items():
                    if tree["left_children"][node] != -1:  # Pruning leaves categories behind.
                        rights[root + node] = np.array(codes, np.int32)
                roots.append(root)
                root += len(tree["left_children"])
        if not roots:
            return None
        lefts, columns, values, default_left = map(np.concatenate, parts.values())
        offsets = np.repeat(roots, np.diff([*roots, root]))
        lefts = np.where(lefts == -1, np.arange(root), offsets + lefts)
        return cls(np.array(roots), np.array(outputs), lefts, columns, values, default_left, rights)

    @cached_property
    def numeric_nodes(self) -> dict[int, np.ndarray]:
        """The nodes that compare each column with a threshold."""
        is_numeric = self.lefts != np.arange(len(self.lefts))
        is_numeric[list(self.rights)] = False
        nodes = np.flatnonzero(is_numeric)
        nodes = nodes[np.argsort(self.columns[nodes])]
        columns, starts = np.unique(self.columns[nodes], return_index=True)
        return dict(zip(columns.tolist(), np.split(nodes, starts)[1:], strict=True))

    def least_codebook(self) -> Codebook | None:
        """Return the fewest codes that these splits need, unless they have too many categories."""
        categories: dict[int, int] = {}
        for node, codes in self.rights.items():
            column = int(self.columns[node])
            categories[column] = max(categories.get(column, 0), int(codes.max(initial=0)) + 1)
        if max(categories.values(), default=0) > MOST_CATEGORIES:
            return None
        thresholds = {
            column: np.unique(self.values[nodes]) for column, nodes in self.numeric_nodes.items()
        }
        return Codebook(thresholds, categories)

    def levels(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each tree's number of top levels, and its depth."""
        top_levels = np.full(len(self.roots), MOST_TOP_LEVELS)
        depths = np.zeros(len(self.roots), int)
        is_by_category = np.zeros(len(self.lefts), bool)
        is_by_category[list(self.rights)] = True
        nodes, level = self.roots, 0
        while len(nodes):
            nodes = nodes[self.lefts[nodes] != nodes]
            trees = self.roots.searchsorted(nodes, "right") - 1
            np.minimum.at(top_levels, trees[is_by_category[nodes]], level)
            level += 1
            depths[trees] = level
            nodes = np.append(self.lefts[nodes], self.lefts[nodes] + 1)
        return np.minimum(top_levels, depths), depths


def in_slices(booster: xgboost.Booster, rounds: range) -> Iterator[Document]:
    """Yield the ``tree_model`` of a few rounds at a time, with the settings of its booster."""
    for start in rounds[::_ROUNDS_AT_ONCE]:
        document = model_document(booster[start : min(rounds.stop, start + _ROUNDS_AT_ONCE)])
        yield document["learner"]["gradient_booster"] | tree_model(document)


def _is_plain(tree: Document) -> bool:
    """Whether each leaf has one value, and each right child follows the left one."""
    if int(tree["tree_param"]["size_leaf_vector"]) > 1:
        return False
    lefts, rights = np.array(tree["left_children"]), np.array(tree["right_children"])
    return bool(((lefts == -1) | (rights == lefts + 1)).all())
