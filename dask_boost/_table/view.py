"""What a matrix stands for: some of a table's rows and columns, perhaps with other labels."""

from __future__ import annotations

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from dask_boost._blocks.block import Span
from dask_boost._blocks.checksum import Checksum
from dask_boost._blocks.row_set import RowSet
from dask_boost._input.catalog import Catalog
from dask_boost._input.row_column import Reading, RowColumn
from dask_boost._input.row_order import numbers_checksum
from dask_boost._planning.plan import Plan
from dask_boost._planning.spread import row_ranges
from dask_boost._table.dataset import Dataset
from dask_boost._table.table import Table
from dask_boost.errors import DataError

MaskedSpans = list[tuple[Span, RowSet | None]]
"""Parts of blocks, each with the selected ones among its rows unless that is all."""


@dataclass(frozen=True)
class _Found:
    """A view's rows, as one catalog numbers them."""

    catalog: Catalog
    in_source: RowSet
    in_catalog: RowSet
    """It differs from ``in_source`` only if the rows were sorted by query."""
    query_starts: np.ndarray | None


class Side(NamedTuple):
    """What replaces a table's labels, or another field. Its blocks are in the source's order."""

    column: RowColumn
    given_for: View
    """The view whose ``select`` was called. The column has a value for its rows, or for all."""

    @property
    def reading(self) -> Reading:
        assert self.column.reading is not None
        return self.column.reading

    def masked_spans(self, selected: RowSet | None, rows: range) -> MaskedSpans:
        """Return where the values are for the selected ones in a range of the source's rows."""
        blocks, own_rows = self.reading.blocks, self.given_for.source_rows
        chosen = selected and selected.within(rows)
        if chosen and own_rows and blocks.rows < own_rows.total:
            chosen = RowSet.from_mask(chosen.mask()[own_rows.mask(rows.start, rows.stop)])
            rows = range(*own_rows.ranks(np.array([rows.start, rows.stop])).tolist())
        return _masked(blocks.spans(rows), chosen)


@dataclass(eq=False)
class View:
    """A selection from a matrix's table, or by default all. It shares the table's blocks and cuts.

    A whole matrix has no ``parent``. Any other view differs from its parent in one of three ways.
    A subset has a ``mask``, and finds its rows when a fit first needs them. A side of a fold knows
    its rows. The result of ``select`` has its parent's rows, and other ``columns`` or ``sides``.
    """

    dataset: Dataset
    parent: View | None = None
    mask: RowColumn | None = None
    columns: tuple[int, ...] | None = None
    """The numbers of the user's columns that it has, or None for all."""
    sides: Mapping[str, Side] = field(default_factory=dict)
    """The fields that it or its parents replace."""
    closed: bool = False
    plan: Plan | None = None
    """The plan of the latest fit on these rows."""
    latest_folds: Any = None
    """The folds that ``cv`` last made of these rows, for ``Folds`` to use again."""
    _own_key: str | None = None
    _own_blocks: frozenset[str] = frozenset()
    """The ``stored_name`` of each side that is to be freed with it."""
    _found: _Found | None = field(default=None, repr=False)
    _derived: tuple[object, Table] | None = field(default=None, repr=False)
    """``table``, and what it was made from."""

    def __getstate__(self) -> dict[str, Any]:
        # A copy frees its shards when it is closed, so they must be its own.
        key = self._own_key and uuid.uuid4().hex
        return vars(self) | {"_own_key": key, "_own_blocks": frozenset(), "latest_folds": None}

    # Other views

    def subset(self, mask: Any, name: str) -> View:
        """Return the rows for which a mask is true. They are found when a fit first needs them."""
        return self._child(mask=self._added(RowColumn.mask(name, mask)), _own_key=uuid.uuid4().hex)

    def part(self, mask: np.ndarray, name: str) -> View:
        """Return the rows for which a mask in memory is true. ``name`` is for errors."""
        found = self._find(mask, name)
        return self._child(_own_key=found.in_catalog.digest, _found=found)

    def select(self, columns: tuple[int, ...] | None, fields: Mapping[str, Any]) -> View:
        """Return the same rows with only some of the user's columns, or with other fields."""
        wrapped = {name: RowColumn.of_view(name, given) for name, given in fields.items()}
        return self.with_columns(columns, wrapped)

    def with_columns(
        self, columns: tuple[int, ...] | None, fields: Mapping[str, RowColumn]
    ) -> View:
        """Do as ``select``, with fields that have been checked."""
        sides = {name: Side(self._added(column), self) for name, column in fields.items()}
        has_other_columns = columns not in (None, self.columns)
        return self._child(
            columns=columns or self.columns,
            sides={**self.sides, **sides},
            _own_key=uuid.uuid4().hex if has_other_columns else None,
            _own_blocks=frozenset(side.column.stored_name for side in sides.values()),
        )

    @property
    def reference(self) -> View | None:
        """The columns of any ``ref`` whose cuts a fit on this view takes."""
        ref, columns = self.dataset.ref, self.dataset.ref_columns
        if ref is None:
            return None
        if self.columns is None:
            return View(ref, columns=columns)
        ours, theirs = self.dataset.source.column_names, ref.source.column_names
        if not (ours and theirs):
            return View(ref, columns=tuple(columns[c] if columns else c for c in self.columns))
        lacking = {ours[column] for column in self.columns} - set(theirs)
        if lacking:
            raise DataError(f"ref has no column {min(lacking)!r}. Leave it out of the view.")
        return View(ref, columns=tuple(theirs.index(ours[column]) for column in self.columns))

    def _child(self, **changes: Any) -> View:
        same = View(self.dataset, self, None, self.columns, self.sides, _derived=self._derived)
        return replace(same, **changes)

    def _added(self, column: RowColumn) -> RowColumn:
        lengths = column.source.partition_rows
        if lengths and self.is_known:
            self._check_length(column.name, sum(lengths))
        self.dataset.add_row_column(column)
        return column

    # Its life

    @property
    def key(self) -> str:
        """Equal for two views of a matrix only if they have the same rows and columns."""
        return self._own_key or (self.parent.key if self.parent else "all")

    def record_plan(self, plan: Plan) -> None:
        self.plan = plan

    def record_folds(self, token: object, folds: Any) -> None:
        self.latest_folds = token, folds

    def check_open(self) -> None:
        self.dataset.check_open()
        if self.closed:
            raise DataError("The subset or view was closed while it was in use. Make a new one.")

    def close(self) -> None:
        """Do as ``free``, for good."""
        self.closed = True
        if self.parent:
            self.free(wait=True)
        else:
            self.dataset.close()

    def free(self, *, wait: bool) -> None:
        """Free what the workers hold for this view, but nothing that its parent has too."""
        if self.parent:
            self.dataset.free_view(self._own_key, self._own_blocks, wait=wait)
        else:
            self.dataset.free(wait=wait)

    # Columns and fields

    @property
    def table(self) -> Table:
        """The matrix's table, with this view's columns and fields. Its catalog is the matrix's."""
        whole = self.dataset.table
        if self.columns is None and not self.sides:
            return whole
        columns = [side.column for side in self.sides.values()]
        runs = tuple(column.reading.run for column in columns if column.reading)
        made_from = whole, self.columns, runs, [(c, c.source.converter) for c in columns]
        if self._derived is None or self._derived[0] != made_from:
            fields = {**whole.fields, **{column.name: column.source for column in columns}}
            table = replace(whole, fields=fields, columns=self.columns, runs=whole.runs + runs)
            self._derived = made_from, table
        return self._derived[1]

    def check_columns_once(self) -> None:
        """Check the columns for a new model, unless an earlier fit has."""
        checked = self.dataset.cache.checked_columns
        if not checked & {None, self.columns}:
            self.table.check_for_a_new_model()
            checked.add(self.columns)

    def read_label_as_classes(self) -> None:
        """Have unread labels read as classes, unless they are several columns of 0 and 1."""
        label, side, whole = self.table.fields["label"], self.sides.get("label"), self.dataset.table
        if label.width > 1:
            return
        as_classes = replace(label, converter=replace(label.converter, as_classes=True))
        if side:
            side.column.read_as(as_classes)
        elif not (whole.is_read or whole.is_fixed):
            self.dataset.use(whole.with_field("label", as_classes))

    @property
    def class_labels(self) -> frozenset[str]:
        """``Catalog.classes``, for this view's labels."""
        side = self.sides.get("label")
        return side.reading.result.classes if side else self.table.catalog.classes

    @property
    def checksums(self) -> dict[str, Checksum]:
        """The checksum of each field that XGBoost is given, over all rows of the source."""
        of_table = self.table.catalog.checksums
        return {
            name: self.sides[name].reading.blocks.checksum if name in self.sides else of_table[name]
            for name in self.table.fields
        }

    def sides_token(self, *names: str) -> str:
        """Return what is equal for two views only if they have the same values in these fields."""
        replaced = sorted(self.sides.keys() & (names or self.sides))
        return ", ".join(f"{name}: {self.sides[name].reading.blocks.checksum}" for name in replaced)

    # Rows

    @property
    def is_subset(self) -> bool:
        """Whether it may have fewer rows than the table."""
        return self._selection.parent is not None

    @property
    def masks(self) -> list[RowColumn]:
        """The masks that decide the rows: this view's and its parents'."""
        inherited = self.parent.masks if self.parent else []
        return [*inherited, self.mask] if self.mask else inherited

    @property
    def row_columns(self) -> list[RowColumn]:
        """All that must be loaded besides the table."""
        return [*self.masks, *(side.column for side in self.sides.values())]

    def find_rows(self) -> None:
        """Work out a subset's rows, once the table and ``masks`` are read."""
        view = self._selection
        if view.parent and view.mask and not view.is_known:
            view.parent.find_rows()
            values = view.parent.booleans_of(view.mask)
            view._found = view.parent._find(values, view.mask.name)

    def has_read(self, *fields: str) -> bool:
        """Whether the rows are known, and where the blocks of these fields are to come from."""
        columns = [side.column for name, side in self.sides.items() if name in fields]
        is_read = self.is_known and all(column.reading for column in columns)
        if not is_read or any(c.reading and c.reading.matrix != self.table.id for c in columns):
            return False
        self.check_sides(*fields)
        return True

    def check_sides(self, *fields: str) -> None:
        """Raise unless what was loaded for these fields, or for all, goes with the rows."""
        for name in self.sides.keys() & (fields or self.sides):
            side = self.sides[name]
            side.given_for.pieces_of(side.column)
            side.given_for._check_length(name, side.reading.blocks.rows)

    @property
    def is_known(self) -> bool:
        """Whether the rows are known. Those of a subset are not, until ``find_rows`` has run."""
        if not (self.is_subset and self.dataset.is_read):
            return self.dataset.is_read
        found = self._selection._found
        return found is not None and found.catalog is self.dataset.table.catalog

    @property
    def rows(self) -> RowSet | None:
        """The rows as the catalog numbers them, or None for all."""
        found = self._selection._found
        return found.in_catalog if found else None

    @property
    def source_rows(self) -> RowSet | None:
        """The rows as the source numbers them, or None for all."""
        found = self._selection._found
        return found.in_source if found else None

    @property
    def count(self) -> int:
        return self.rows.count if self.rows else self.table.catalog.rows

    @property
    def known_count(self) -> int:
        """The number of rows, or 0 if only reading would tell."""
        table = self.table
        if self.is_known or (table.is_fixed and not self.is_subset):
            return self.count
        return 0 if self.is_subset else sum(table.features.partition_rows or ())

    @property
    def query_starts(self) -> np.ndarray | None:
        """``Catalog.query_starts``, counting only the selected rows."""
        found = self._selection._found
        return found.query_starts if found else self.table.catalog.query_starts

    def ranges(self, parts: Sequence[int]) -> list[range]:
        """Return ranges of the catalog's rows, which divide the selected ones in these shares."""
        ranges = row_ranges(self.count, parts, self.query_starts)
        if self.rows is None:
            return ranges
        edges = self.rows.rows_at([0, *(share.stop for share in ranges)])
        return list(map(range, edges, edges[1:]))

    def spans(self, name: str, rows: range) -> list[Span]:
        """Do as ``Catalog.spans``, and leave out the blocks that have no selected row."""
        if not (self.rows or name in self.sides):
            return self.dataset.table.catalog.spans(name, rows)
        return [span for span, _ in self.masked_spans(name, rows)]

    def masked_spans(self, name: str, rows: range) -> MaskedSpans:
        """Return where a field's values are, for the selected ones in a range of the catalog.

        Those of a side come in the order of the source, which ``order_of_sides`` undoes.
        """
        catalog = self.dataset.table.catalog
        if name not in self.sides:
            return _masked(catalog.spans(name, rows), self.rows and self.rows.within(rows))
        if not catalog.is_regrouped:
            return self.sides[name].masked_spans(self.source_rows, rows)
        mask = np.zeros(catalog.rows, bool)
        mask[self._numbers_in_source(rows)] = True
        return self.sides[name].masked_spans(RowSet.from_mask(mask), range(catalog.rows))

    def order_of_sides(self, rows: range) -> np.ndarray | None:
        """Return the order in which to take what ``masked_spans`` gives of a side, if not as is."""
        if not (self.sides and self.table.catalog.is_regrouped):
            return None
        return np.argsort(np.argsort(self._numbers_in_source(rows)))

    def source_spans(self, name: str, rows: range) -> MaskedSpans:
        """Do as ``masked_spans``, for a range of the source's rows."""
        if name in self.sides:
            return self.sides[name].masked_spans(self.source_rows, rows)
        chosen = self.source_rows and self.source_rows.within(rows)
        return _masked(self.dataset.table.catalog.source.spans(name, rows), chosen)

    def pieces_of(self, column: RowColumn) -> list[Any]:
        """Return a loaded column's pieces, or raise unless it is paired with these rows or all."""
        catalog, numbering = self.table.catalog, self.dataset.numbering
        pieces = column.pieces(catalog.order)
        assert column.reading is not None
        order = column.reading.order
        if numbering and catalog.order.is_numbered and order.index.rows:
            self._check_length(column.name, order.index.rows)
            selected = self.source_rows if order.index.rows < catalog.rows else None
            numbers = numbers_checksum(numbering.start, catalog.rows, selected)
            order.check_numbers(catalog.order, numbers, column.name)
        return pieces

    def booleans_of(self, mask: RowColumn) -> np.ndarray:
        """Do as ``pieces_of``, and return the values of a mask."""
        return np.concatenate([np.empty(0, bool), *(part.mask() for part in self.pieces_of(mask))])

    def values_of_rows(self, values: np.ndarray, name: str) -> np.ndarray:
        """Return a value for each selected row, from a column for those or for all of the rows."""
        self._check_length(name, len(values))
        if self.source_rows and len(values) != self.count:
            return values[self.source_rows.mask()]
        return values

    def in_source_order(self, values: np.ndarray) -> np.ndarray:
        """Reorder a value for each selected row from the catalog's order to the source's."""
        catalog = self.table.catalog
        if not catalog.is_regrouped:
            return values
        return values[np.argsort(self._numbers_in_source(range(catalog.rows)))]

    @property
    def _selection(self) -> View:
        """The nearest view that has chosen rows, or else the whole matrix."""
        has_parents_rows = self.parent and not (self.mask or self._found)
        return self.parent._selection if self.parent and has_parents_rows else self

    def _numbers_in_source(self, rows: range) -> np.ndarray:
        numbers = self.table.catalog.source_rows
        assert numbers is not None
        numbers = numbers[rows.start : rows.stop]
        return numbers[self.rows.mask(rows.start, rows.stop)] if self.rows else numbers

    def _check_length(self, name: str, length: int) -> None:
        total = self.table.catalog.rows
        if length not in (self.count, total):
            whole = f", of the {total:,} in its parent" if self.is_subset else ""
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
        if catalog.is_regrouped:
            in_catalog = RowSet.from_mask(mask[catalog.source_rows])
        if catalog.query_starts is None:
            return _Found(catalog, in_source, in_catalog, None)
        starts = in_catalog.ranks(catalog.query_starts)
        sizes = np.diff(starts)
        if (sizes % np.diff(catalog.query_starts)).any():
            raise DataError(
                f"{name} selects only some rows of a query, and XGBoost ranks whole queries. Give "
                "all rows of a query the same value."
            )
        return _Found(catalog, in_source, in_catalog, starts[np.append(sizes > 0, True)])


def _masked(spans: Sequence[Span], selected: RowSet | None) -> MaskedSpans:
    """Leave out the spans that have no selected row. ``selected`` starts where the first does."""
    if selected is None:
        return [(span, None) for span in spans]
    masked: MaskedSpans = []
    stop = 0
    for span in spans:
        start, stop = stop, stop + span.stop - span.start
        chosen = selected.within(range(start, stop))
        if chosen.count:
            masked.append((span, chosen if chosen.count < chosen.total else None))
    return masked
