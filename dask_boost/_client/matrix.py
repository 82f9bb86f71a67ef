"""The public ``DaskDMatrix`` and ``DaskQuantileDMatrix``, and the checks of their arguments."""

from __future__ import annotations

import copy
import weakref
from collections import Counter
from collections.abc import Generator, Iterable, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
from distributed import Client

from dask_boost import _views
from dask_boost._blocks.block import FEATURES
from dask_boost._input.source import Collection, Field, check_equal_rows, check_one_per_column
from dask_boost._positional import also_by_position
from dask_boost._session import connection
from dask_boost._table.dataset import Dataset
from dask_boost._table.table import Table
from dask_boost._table.view import View
from dask_boost.errors import DataError, check_at_least

Workers = str | int | Iterable[str | int]
_STORAGES = ("auto", "memory", "disk")
_FEATURE_TYPES = ("c", "q", "i", "int", "float")


class DaskDMatrix:
    """A training or evaluation set whose raw values XGBoost keeps.

    Use it for ``tree_method="approx"`` and ``booster="gblinear"``, which need raw values. For
    ``hist``, the default, a ``DaskQuantileDMatrix`` is faster and smaller.

    Making a matrix computes nothing. The first fit or ``plan`` computes the collections, and the
    result stays on the workers for later fits, until ``close()``, the end of a ``with`` block or
    garbage collection. Keep the source readable until then: it is read again if the workers' disks
    had no room for its rows, or a worker is lost.

    Parameters
    ----------
    client : distributed.Client or None
        The cluster's client. None is Dask's default one.
    data : Dask array or DataFrame
        The features.
    label, weight, base_margin, label_lower_bound, label_upper_bound : Dask collection, optional
        Values for the same rows, in the same order.
    qid : Dask Series or array, optional
        Each row's query, for ranking.
    missing : float, optional
        A value that marks a missing entry, beside NaN.
    feature_names, feature_types, feature_weights : sequence, optional
        An entry for each column, as in ``xgboost.DMatrix``.
    enable_categorical : bool
        Whether columns may be categorical.
    storage : {"auto", "memory", "disk"}
        Where workers keep their rows. ``"auto"`` is memory where they fit.
    workers : list of str, optional
        The names or addresses of the only workers that fits on this matrix may use.
    group, silent : optional
        The first is not supported, and the second has no effect.

    Examples
    --------
    >>> import dask.array as da
    >>> X = da.random.default_rng(0).random((1000, 4), chunks=(250, 4))
    >>> with dask_boost.DaskDMatrix(client, X, X[:, 0]) as dtrain:
    ...     out = dask_boost.train(client, {"tree_method": "approx"}, dtrain, 3)
    >>> out["booster"].num_features()
    4
    """

    @also_by_position
    def __init__(
        self,
        client: Client | None,
        data: Collection,
        label: Collection | None = None,
        *,
        weight: Collection | None = None,
        base_margin: Collection | None = None,
        missing: float | None = None,
        silent: bool = False,
        feature_names: Sequence[str] | None = None,
        feature_types: Sequence[str] | None = None,
        group: Collection | None = None,
        qid: Collection | None = None,
        label_lower_bound: Collection | None = None,
        label_upper_bound: Collection | None = None,
        feature_weights: Any = None,
        enable_categorical: bool = True,
        storage: str = "auto",
        workers: Workers | None = None,
    ) -> None:
        client = connection.client_or_default(client)
        if storage not in _STORAGES:
            raise ValueError(f"storage is {storage!r}. Choose one of {_STORAGES}.")
        if group is not None:
            raise NotImplementedError("group is not supported. Pass qid, with each row's query.")
        self.missing = np.nan if missing is None else float(missing)
        features = Field.from_collection(
            FEATURES, data, missing=self.missing, enable_categorical=enable_categorical
        )
        if feature_names is not None:
            features = replace(features, column_names=_names(feature_names, features.width))
        types = _types(feature_types, features.width)
        if types and features.is_frame:
            features = features.keeping_text(c for c, kind in enumerate(types) if kind == "c")
        others = {
            "label": label,
            "weight": weight,
            "base_margin": base_margin,
            "qid": qid,
            "label_lower_bound": label_lower_bound,
            "label_upper_bound": label_upper_bound,
        }
        sides = {
            name: Field.from_collection(name, given)
            for name, given in others.items()
            if given is not None
        }
        # The features are checked by a fit, which knows which of them it needs.
        for field in sides.values():
            field.check_columns()
        fields = {FEATURES: features} | sides
        lengths = {name: field.partition_rows for name, field in fields.items()}
        check_equal_rows({name: sum(rows) for name, rows in lengths.items() if rows})
        table = Table(fields, types)
        dataset = Dataset(client, table, features, storage, feature_weights, _workers(workers))
        self._view = View(dataset)
        self.feature_names = feature_names
        self.feature_types = feature_types
        self.enable_categorical = enable_categorical
        self._free_when_collected()

    @property
    def _dataset(self) -> Dataset:
        return self._view.dataset

    def subset(self, mask: Any) -> Self:
        """Return a matrix of the rows for which ``mask`` is true, without computing anything.

        ``mask`` is a boolean Series or array, of Dask or in memory, which is paired with the rows
        by position. The subset shares this matrix's rows on the workers and its cuts, and serves
        wherever a matrix does for as long as this one is open.

        Raises ``DataError``, at the latest when the subset is first used, if the mask has another
        length or dtype, has missing values, selects nothing, or splits a query.
        """
        return self._with_rows(view_of(self, "The matrix").subset(mask, "mask"))

    def _with_rows(self, view: View) -> Self:
        subset = object.__new__(type(self))
        # Referring to the parent keeps it from being collected.
        subset.__setstate__(vars(self) | {"_view": view, "_parent": self})
        return subset

    def num_col(self) -> int:
        """Return the number of columns in ``data``, without computing anything."""
        return self._dataset.source.width

    def close(self) -> None:
        """Free the memory and disk that this matrix takes on the workers.

        The matrix and its subsets cannot be used afterwards. Closing a subset leaves its parent as
        it is. A matrix that is garbage collected is freed as well.
        """
        self._view.close()

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {_summary(self._view)}>"

    def _repr_html_(self) -> str:
        dataset = self._dataset
        return _views.render(
            "matrix",
            kind=type(self).__name__,
            summary=_summary(self._view),
            names=dataset.source.names if dataset.closed else dataset.table.names,
            plan=self._view.is_known and self._view.plan,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __await__(self) -> Generator[Any, None, Self]:
        """Return the matrix at once, since making one computes nothing."""
        yield from ()
        return self

    def __copy__(self) -> Self:
        """Return a copy that shares the workers' data as a pickled one does, and closes apart."""
        duplicate = object.__new__(type(self))
        view = copy.copy(self._view)
        if not view.parent:
            view = replace(view, dataset=copy.copy(self._dataset))
        duplicate.__setstate__(vars(self) | {"_view": view})
        return duplicate

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._free_when_collected()

    def _free_when_collected(self) -> None:
        weakref.finalize(self, self._view.free, wait=False).atexit = False


class DaskQuantileDMatrix(DaskDMatrix):
    """A training or evaluation set that is kept only as bins: the fast, small choice for ``hist``.

    It takes the arguments of ``DaskDMatrix``, is computed and freed alike, and adds these.

    Parameters
    ----------
    max_bin : int, optional
        The most bins in a column. The default is the fit's ``max_bin``.
    ref : DaskQuantileDMatrix, optional
        Another matrix whose cuts (bin edges) to use. An eval set always takes the training matrix's
        cuts, so this matters only on a matrix that is trained on.
    min_values_per_bin : int, optional
        The fewest values that a bin of a numeric column may hold. The default is 16 in the sparse
        columns of a table of over 256 columns, and otherwise 1.
    max_quantile_batches : int, optional
        Accepted for compatibility with XGBoost, and has no effect.

    Examples
    --------
    >>> import dask.array as da
    >>> X = da.random.default_rng(0).random((1000, 4), chunks=(250, 4))
    >>> dtrain = dask_boost.DaskQuantileDMatrix(client, X, X[:, 0])
    >>> dvalid = dtrain.subset(X[:, 1] > 0.8)
    >>> dvalid.num_col()
    4
    """

    @also_by_position
    def __init__(
        self,
        client: Client | None,
        data: Collection,
        label: Collection | None = None,
        *,
        weight: Collection | None = None,
        base_margin: Collection | None = None,
        missing: float | None = None,
        silent: bool = False,
        feature_names: Sequence[str] | None = None,
        feature_types: Sequence[str] | None = None,
        max_bin: int | None = None,
        ref: DaskQuantileDMatrix | None = None,
        group: Collection | None = None,
        qid: Collection | None = None,
        label_lower_bound: Collection | None = None,
        label_upper_bound: Collection | None = None,
        feature_weights: Any = None,
        enable_categorical: bool = True,
        max_quantile_batches: int | None = None,
        storage: str = "auto",
        workers: Workers | None = None,
        min_values_per_bin: int | None = None,
    ) -> None:
        if ref is not None and not isinstance(ref, DaskQuantileDMatrix):
            raise TypeError(f"ref must be a DaskQuantileDMatrix, not {type(ref).__name__}.")
        if max_bin is not None:
            check_at_least("max_bin", max_bin, 2)
        if min_values_per_bin is not None:
            check_at_least("min_values_per_bin", min_values_per_bin, 1)
        if ref is not None and min_values_per_bin not in (None, ref._dataset.min_values_per_bin):
            raise ValueError("The cuts are those of ref. Give min_values_per_bin to that matrix.")
        super().__init__(
            client,
            data,
            label,
            weight=weight,
            base_margin=base_margin,
            missing=missing,
            feature_names=feature_names,
            feature_types=feature_types,
            group=group,
            qid=qid,
            label_lower_bound=label_lower_bound,
            label_upper_bound=label_upper_bound,
            feature_weights=feature_weights,
            enable_categorical=enable_categorical,
            storage=storage,
            workers=workers,
        )
        self.max_bin = max_bin
        self._ref = ref  # Keeps it from being collected.
        self._dataset.keep_only_bins(max_bin, min_values_per_bin, ref._dataset if ref else None)


def view_of(matrix: Any, role: str) -> View:
    """Return the rows that an open matrix stands for. ``role`` names the argument in errors."""
    if not isinstance(matrix, DaskDMatrix):
        kind = f"{type(matrix).__module__}.{type(matrix).__name__}"
        raise TypeError(
            f"{role} must be dask_boost's DaskQuantileDMatrix or DaskDMatrix, not {kind}."
        )
    if matrix._view.closed:
        raise DataError(f"{role} is closed. Make a new matrix.")
    if matrix._dataset.closed:
        raise DataError(f"{role} is a subset of a matrix that is closed. Make a new matrix.")
    return matrix._view


def _summary(view: View) -> str:
    """Describe a matrix's shape and state in one line, without computing anything."""
    dataset = view.dataset
    if dataset.closed:
        return f"{dataset.source.width:,} columns, closed"
    table, held = view.table, dataset.held
    declared_rows = 0 if view.parent else sum(table.features.partition_rows or ())
    rows = view.count if view.is_known else declared_rows
    shape = f"{rows:,} rows" if rows else "uncounted rows"
    kind = "sparse columns" if table.is_read and table.is_sparse else "columns"
    if view.closed:
        state = "closed"
    elif held:
        state = "on the workers" if held.has_shards else "read"
    else:
        state = "not read"
    parts = [
        f"subset of {shape}" if view.parent else shape,
        f"{table.features.width:,} {kind}",
        *(f"with {name}" for name in table.side_widths),
        state,
    ]
    return ", ".join(parts)


def _names(given: Sequence[str], width: int) -> tuple[str, ...]:
    """Return the given feature names, after checking them."""
    names = tuple(map(str, given))
    check_one_per_column("feature_names", names, width)
    for name, count in Counter(names).items():
        if count > 1:
            raise DataError(f"feature_names has {name!r} {count} times. Make the names unique.")
    return names


def _types(given: Sequence[str] | None, width: int) -> tuple[str, ...] | None:
    """Return the given feature types, checked and one for each column, or None."""
    # XGBoost's idiom for continued training passes the model's categories, which we apply anyway.
    if given is None or hasattr(given, "to_arrow"):
        return None
    types = (given,) * width if isinstance(given, str) else tuple(given)
    check_one_per_column("feature_types", types, width)
    unknown = set(types) - set(_FEATURE_TYPES)
    if unknown:
        raise DataError(f"feature_types has {unknown.pop()!r}. Choose from {_FEATURE_TYPES}.")
    return types


def _workers(given: Workers | None) -> tuple[str, ...] | None:
    if given is None:
        return None
    workers = (given,) if isinstance(given, str | int) else tuple(given)
    if not workers:
        raise ValueError("workers is empty. Name at least one, or leave it unset for all.")
    return tuple(map(str, workers))
