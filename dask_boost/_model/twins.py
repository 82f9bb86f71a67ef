"""Hides the gaps in dense rows from XGBoost, which stores rows without any in far less memory.

For a numeric column with gaps, XGBoost tries each threshold with the gaps on the right, and again
with them on the left. It tries the same splits if it is given two columns without gaps, the
*twins*: one with the gaps above all values, and one with them below. The gaps of a categorical
column become one more category. Either way, a split can be written as one on the column itself,
with a default direction.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import xgboost

from dask_boost._model.model_json import (
    NO_CATEGORIES,
    Document,
    edit_right_categories,
    is_split,
    swap_children,
    with_other_columns,
)

_ABOVE_ALL = np.finfo(np.float32).max


@dataclass(frozen=True)
class Twins:
    """Which columns of some encoded rows have their gaps hidden.

    The columns keep their order. Of two twins, that with the gaps above comes first: XGBoost gives
    a tie to the earlier column, just as it gives one to the gaps on the right.
    """

    width: int
    """The number of columns in the encoded rows."""
    numeric: tuple[int, ...]
    """The columns that become twins, in increasing order."""
    gap_codes: Mapping[int, int]
    """The code that stands for a gap, by categorical column. It follows those of the categories."""

    @cached_property
    def sources(self) -> np.ndarray:
        """The column of the encoded rows that each column of a shard comes from."""
        return np.sort(np.append(np.arange(self.width), self.numeric)).astype(int)

    @cached_property
    def pairs(self) -> list[list[int]]:
        """The numbers in a shard of each two twins."""
        return [[above, above + 1] for above in self.sources.searchsorted(self.numeric).tolist()]

    def filled(self, rows: np.ndarray) -> np.ndarray:
        """Return encoded rows with the columns of a shard."""
        columns = rows.T[self.sources]
        # Of a number and NaN, `fmin` and `fmax` return the number.
        for above, below in self.pairs:
            np.fmin(columns[above], _ABOVE_ALL, out=columns[above])
            np.fmax(columns[below], -_ABOVE_ALL, out=columns[below])
        for column, code in self.gap_codes.items():
            codes = columns[self.sources.searchsorted(column)]
            np.fmin(codes, code, out=codes)
        return columns.T

    def for_shards(self, booster: xgboost.Booster) -> xgboost.Booster:
        """Return a model of encoded rows as one of the rows that ``filled`` gives."""
        return with_other_columns(booster, len(self.sources), self._hide_defaults, NO_CATEGORIES)

    def for_rows(self, booster: xgboost.Booster) -> xgboost.Booster:
        """Return the reverse of ``for_shards``."""
        return with_other_columns(booster, self.width, self._restore_defaults, NO_CATEGORIES)

    def _hide_defaults(self, tree: Document) -> None:
        def with_gap_code(node: int, codes: list[int]) -> list[int]:
            gap = self.gap_codes.get(tree["split_indices"][node])
            return codes if gap is None or tree["default_left"][node] else sorted({*codes, gap})

        edit_right_categories(tree, with_gap_code)
        columns, splits = np.array(tree["split_indices"]), is_split(tree)
        is_below = np.isin(columns, self.numeric) & np.array(tree["default_left"], bool)
        columns[splits] = (self.sources.searchsorted(columns) + is_below)[splits]
        tree["split_indices"] = columns.tolist()

    def _restore_defaults(self, tree: Document) -> None:
        def without_gap_code(node: int, codes: list[int]) -> list[int]:
            gap = self.gap_codes.get(tree["split_indices"][node])
            if gap is None:
                return codes
            tree["default_left"][node] = int(gap not in codes)
            if codes == [gap]:  # XGBoost cannot load an empty list, so the two sides change places.
                tree["default_left"][node] = 1
                to_swap.append(node)
                return list(range(gap))
            return [code for code in codes if code != gap]

        to_swap: list[int] = []
        splits = is_split(tree)
        columns, default_left = np.array(tree["split_indices"]), np.array(tree["default_left"])
        in_shard = columns[splits]
        columns[splits] = self.sources[in_shard]
        is_below = in_shard > self.sources.searchsorted(columns[splits])
        is_twin = np.isin(columns[splits], self.numeric)
        default_left[splits] = np.where(is_twin, is_below, default_left[splits])
        tree["split_indices"], tree["default_left"] = columns.tolist(), default_left.tolist()
        edit_right_categories(tree, without_gap_code)
        for node in reversed(to_swap):  # A swap gives the node's children other numbers.
            swap_children(tree, node)
