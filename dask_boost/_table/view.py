"""The rows of a table that a matrix stands for: all of them, a subset, or one side of a fold."""

from __future__ import annotations

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dask_boost._blocks.block import Span
from dask_boost._blocks.row_set import RowSet
from dask_boost._input.row_column import RowColumn
from dask_boost._planning.plan import Plan
from dask_boost._planning.spread import row_ranges
from dask_boost._table.dataset import Dataset
from dask_boost._table.table import Table
from dask_boost.errors import DataError

_ALL = "all"


@dataclass(frozen=True)
class _Found:
    """A view's rows, as one table numbers them."""

    table: Table
    in_source: RowSet
    in_catalog: RowSet
    """It differs from ``in_source`` only if the rows were sorted by query."""
    query_starts: np.ndarray | None


@dataclass(eq=False)
class View:
    """Some rows of a matrix's table, or by default all. It shares the table's blocks and cuts.

    There are three kinds. A whole matrix has no ``parent``. A subset has a ``mask`` too, and finds
    its rows when a fit first needs them. A side of a fold has no ``mask``, and knows its rows.
    """

    dataset: Dataset
    parent: View | None = None
    """The view that this one is a part of."""
    mask: RowColumn | None = None
    """The user's mask, if this is a subset."""
    key: str = _ALL
    """Equal for two views of a matrix only if they have the same rows."""
    closed: bool = False
    plan: Plan | None = None
    """The plan of the latest fit on these rows."""
    latest_folds: Any = None
    """The folds that ``cv`` last made of these rows, for ``Folds`` to use again."""
    _found: _Found | None = field(default=None, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        # A copy of a subset frees its shards when it is closed, so they must be its own.
        key = uuid.uuid4().hex if self.mask else self.key
        return vars(self) | {"key": key, "latest_folds": None}

    @property
    def table(self) -> Table:
        return self.dataset.table

    def subset(self, mask: Any, name: str) -> View:
        """Return the rows for which a mask is true. They are found when a fit first needs them."""
        column = RowColumn.mask(name, mask)
        lengths = column.source.partition_rows
        if lengths and self.is_known:
            self._check_length(name, sum(lengths))
        self.dataset.masks.add(column)
        return View(self.dataset, self, column, uuid.uuid4().hex)

    def part(self, mask: np.ndarray, name: str) -> View:
        """Return the rows for which a mask in memory is true. ``name`` is for errors."""
        found = self._find(mask, name)
        return View(self.dataset, self, key=found.in_catalog.digest, _found=found)

    def record_plan(self, plan: Plan) -> None:
        self.plan = plan

    def record_folds(self, token: object, folds: Any) -> None:
        self.latest_folds = token, folds

    def check_open(self) -> None:
        self.dataset.check_open()
        if self.closed:
            raise DataError("The subset was closed while it was in use. Make a new one.")

    def close(self) -> None:
        """Do as ``free``, for good."""
        self.closed = True
        if self.parent:
            self.free(wait=True)
        else:
            self.dataset.close()

    def free(self, *, wait: bool) -> None:
        """Free what the workers hold for these rows: for a subset, only its own shards."""
        if self.parent:
            self.dataset.free_subset(self.key, wait=wait)
        else:
            self.dataset.free(wait=wait)

    @property
    def masks(self) -> list[RowColumn]:
        """The masks that decide the rows: this subset's and its parents'."""
        return [*self.parent.masks, self.mask] if self.parent and self.mask else []

    def find_rows(self) -> None:
        """Work out a subset's rows, once the table and ``masks`` are read."""
        if self.parent and self.mask and not self.is_known:
            self.parent.find_rows()
            values = self.mask.booleans(self.table.catalog.order)
            self._found = self.parent._find(values, self.mask.name)

    @property
    def is_known(self) -> bool:
        """Whether the rows are known. Those of a subset are not, until ``find_rows`` has run."""
        if not (self.parent and self.dataset.is_read):
            return self.dataset.is_read
        return self._found is not None and self._found.table is self.table

    @property
    def rows(self) -> RowSet | None:
        """The rows as the catalog numbers them, or None for all."""
        return self._found.in_catalog if self._found else None

    @property
    def source_rows(self) -> RowSet | None:
        """The rows as the source numbers them, or None for all."""
        return self._found.in_source if self._found else None

    @property
    def count(self) -> int:
        return self.rows.count if self.rows else self.table.catalog.rows

    @property
    def query_starts(self) -> np.ndarray | None:
        """``Catalog.query_starts``, counting only the selected rows."""
        return self._found.query_starts if self._found else self.table.catalog.query_starts

    def ranges(self, parts: Sequence[int]) -> list[range]:
        """Return ranges of the catalog's rows, which divide the selected ones in these shares."""
        ranges = row_ranges(self.count, parts, self.query_starts)
        if self.rows is None:
            return ranges
        edges = self.rows.rows_at([0, *(share.stop for share in ranges)])
        return list(map(range, edges, edges[1:]))

    def spans(self, name: str, rows: range) -> list[Span]:
        """Do as ``Catalog.spans``, and leave out the blocks that have no selected row."""
        return [span for span, _ in self.masked_spans(name, rows)]

    def masked_spans(self, name: str, rows: range) -> list[tuple[Span, RowSet | None]]:
        """Return ``spans``, each with the selected ones among its rows unless that is all."""
        masked, stop = [], rows.start
        for span in self.table.catalog.spans(name, rows):
            start, stop = stop, stop + span.stop - span.start
            chosen = self.rows and self.rows.within(range(start, stop))
            if chosen is None or chosen.count:
                masked.append((span, chosen if chosen and chosen.count < chosen.total else None))
        return masked

    def values_of_rows(self, values: np.ndarray, name: str) -> np.ndarray:
        """Return a value for each selected row, from a column for those or for all of the rows."""
        self._check_length(name, len(values))
        if self.source_rows and len(values) != self.count:
            return values[self.source_rows.mask()]
        return values

    def in_source_order(self, values: np.ndarray) -> np.ndarray:
        """Reorder a value for each selected row from the catalog's order to the source's."""
        numbers = self.dataset.source_rows()
        if numbers is None:
            return values
        return values[np.argsort(numbers[self.rows.mask()] if self.rows else numbers)]

    def _check_length(self, name: str, length: int) -> None:
        total = self.table.catalog.rows
        if length not in (self.count, total):
            whole = f", of the {total:,} in its parent" if self.parent else ""
            raise DataError(
                f"{name} has {length:,} rows, and the matrix has {self.count:,}{whole}. Give one "
                "value for each row, with the same filters as the data."
            )

    def _find(self, mask: np.ndarray, name: str) -> _Found:
        """Return those of the rows for which a mask, in the order of the source, is true."""
        catalog, chosen = self.table.catalog, self.values_of_rows(mask, name)
        if not chosen.any():
            raise DataError(f"{name} selects no rows. Check the condition that it comes from.")
        if self.source_rows:
            mask = self.source_rows.mask()
            mask[mask.copy()] = chosen
        in_source = in_catalog = RowSet.from_mask(mask)
        numbers = self.dataset.source_rows()
        if numbers is not None:
            in_catalog = RowSet.from_mask(mask[numbers])
        if catalog.query_starts is None:
            return _Found(self.table, in_source, in_catalog, None)
        starts = in_catalog.ranks(catalog.query_starts)
        sizes = np.diff(starts)
        if (sizes % np.diff(catalog.query_starts)).any():
            raise DataError(
                f"{name} selects only some rows of a query, and XGBoost ranks whole queries. Give "
                "all rows of a query the same value."
            )
        return _Found(self.table, in_source, in_catalog, starts[np.append(sizes > 0, True)])
