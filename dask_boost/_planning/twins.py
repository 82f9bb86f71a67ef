"""Decides whether a table's gaps are hidden from XGBoost. It goes by the data alone."""

from __future__ import annotations

import numpy as np

from dask_boost._binning.summary import Summary
from dask_boost._model.column_map import ColumnMap
from dask_boost._model.twins import Twins
from dask_boost._planning.job import MatrixStats
from dask_boost._planning.memory import MIB, bin_copies

_LEAST_MAX_BIN = 16
"""The gaps take one of a twin's bins, which fewer bins than this could not spare."""
_GREATEST_VALUE = 1e36
"""A twin's outer edges lie several times as far from zero as its values, and must be finite."""
_SPARSE_COLUMN = 0.2
"""XGBoost stores a column with a smaller share of values sparsely."""
_HISTOGRAM_BYTES_A_BIN = 16 * 63
"""At XGBoost's default depth. The fit's own is not used, so that fits can share their shards."""
_LEAST_SAVING = MIB
_LEAST_SHARE_SAVED = 1 / 3
"""Twins for nearly all columns would save a fifth, but take a third longer to bin and boost."""


def choose_twins(
    column_map: ColumnMap, summary: Summary, counts: np.ndarray, rows: int, max_bin: int
) -> Twins | None:
    """Return how to hide all gaps of some dense rows, if that can be done and saves enough memory.

    ``counts`` has the number of values in each column.
    """
    has_gaps, categorical = counts < rows, column_map.categorical_columns
    numeric = np.setdiff1d(np.flatnonzero(has_gaps), categorical)
    if not has_gaps.any() or not _have_room_for_gaps(summary.select(numeric), max_bin):
        return None

    bins, gap_codes = np.minimum(summary.sizes, max_bin), {}
    for column in categorical:
        categories = column_map.schema.categories.get(int(column_map.columns[column]))
        if categories:
            bins[column] = len(categories.names)
        if has_gaps[column] and not categories:
            return None  # Any code may yet turn up in an array, so none is free for the gaps.
        if has_gaps[column]:
            gap_codes[column] = int(bins[column])
    twins = Twins(column_map.width, tuple(numeric.tolist()), gap_codes)

    has_sparse_column = counts.min() < _SPARSE_COLUMN * rows
    as_it_is = MatrixStats(rows, twins.width, has_missing=True, has_sparse_column=has_sparse_column)
    before = sum(bin_copies(as_it_is, rows, int(counts.sum()), int(bins.max())))
    hidden = MatrixStats(rows, len(twins.sources))
    widest = max([int(bins.max()), *(code + 1 for code in gap_codes.values())])
    after = sum(bin_copies(hidden, rows, rows * hidden.width, widest))
    after += _HISTOGRAM_BYTES_A_BIN * int(bins[numeric].sum())
    return twins if before - after >= max(_LEAST_SAVING, _LEAST_SHARE_SAVED * before) else None


def _have_room_for_gaps(columns: Summary, max_bin: int) -> bool:
    """Whether these columns can give up a bin, and have edges beyond their values."""
    if len(columns.sizes) and max_bin < _LEAST_MAX_BIN:
        return False
    # With exactly as many values as bins, the model would no longer be that of XGBoost alone.
    needs_every_bin = (columns.sizes == max_bin).any()
    return not needs_every_bin and np.abs(columns.values).max(initial=0) <= _GREATEST_VALUE
