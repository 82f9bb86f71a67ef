"""The public ``DaskDMatrix`` and ``DaskQuantileDMatrix``."""

from __future__ import annotations

import copy
import os
import weakref
from collections.abc import Callable, Generator, Hashable, Sequence
from dataclasses import replace
from typing import Any, Self

import dask.dataframe as dd
import numpy as np
from distributed import Client

from dask_boost import _views
from dask_boost._blocks.block import FEATURES, KEEP
from dask_boost._client.display.matrix_summary import summary_of
from dask_boost._client.matrix_arguments import (
    Workers,
    check_storage,
    checked_names,
    checked_types,
    checked_workers,
    column_numbers,
    described_columns,
    table_of,
)
from dask_boost._client.reading import append_rows, find_rows, save_matrix
from dask_boost._input.source import Collection, Field
from dask_boost._positional import also_by_position
from dask_boost._session import connection
from dask_boost._table.dataset import Dataset
from dask_boost._table.kept import frame_of
from dask_boost._table.lazy import LazyRows
from dask_boost._table.manifest import Saved
from dask_boost._table.view import View
from dask_boost.errors import DataError, check_at_least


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
    keep : Dask DataFrame or Series, optional
        Further columns of the same rows, such as ids, dates and other labels. They are read along
        with the features, and come back unchanged as ``kept``.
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
        keep: dd.DataFrame | dd.Series | None = None,
    ) -> None:
        client = connection.client_or_default(client)
        check_storage(storage)
        if group is not None:
            raise NotImplementedError("group is not supported. Pass qid, with each row's query.")
        missing = np.nan if missing is None else float(missing)
        features = Field.from_collection(
            FEATURES, data, missing=missing, enable_categorical=enable_categorical
        )
        if feature_names is not None:
            features = replace(features, column_names=checked_names(feature_names, features.width))
        types = checked_types(feature_types, features.width)
        if types and features.is_frame:
            features = features.keeping_text(c for c, kind in enumerate(types) if kind == "c")
        table = table_of(
            features,
            types,
            keep,
            label=label,
            weight=weight,
            base_margin=base_margin,
            qid=qid,
            label_lower_bound=label_lower_bound,
            label_upper_bound=label_upper_bound,
        )
        # The features are checked by a fit, which knows which of them it needs.
        for name in table.side_widths:
            table.fields[name].check_columns()
        workers = checked_workers(workers)
        self._hold(Dataset(client, table, features, storage, feature_weights, workers))
        self.feature_names, self.feature_types = feature_names, feature_types

    def _hold(self, dataset: Dataset) -> None:
        """Make this object the whole matrix that has this state."""
        features, types = dataset.source, dataset.table.feature_types
        self._view = View(dataset)
        self.missing = features.converter.missing
        self.enable_categorical = features.converter.enable_categorical
        self.feature_names = features.column_names and list(features.column_names)
        self.feature_types = types and list(types)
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
        return self._with_view(view_of(self, "The matrix").subset(mask, "mask"))

    def view(
        self,
        *,
        label: Any = None,
        weight: Any = None,
        base_margin: Any = None,
        label_lower_bound: Any = None,
        label_upper_bound: Any = None,
        columns: Sequence[Hashable] | None = None,
    ) -> Self:
        """Return a matrix of the same rows with other labels or fewer columns, computing nothing.

        The view shares this matrix's rows on the workers, its cuts and its categories, and serves
        wherever a matrix does for as long as this one is open. What is not given stays as it is.

        Parameters
        ----------
        label, weight, base_margin, label_lower_bound, label_upper_bound : collection, optional
            Values for the same rows, usually from ``kept``. They are paired with the rows as a
            mask is. Only the rows that a fit uses need to have valid values.
        columns : list, optional
            The features to have, in this order: by name, or by number if they have no names.

        Examples
        --------
        >>> import dask.dataframe as dd
        >>> df = dd.from_dict({"a": range(99), "b": 1.5, "y": 0.0, "z": 1.0}, npartitions=2)
        >>> data = dask_boost.DaskQuantileDMatrix(client, df[["a", "b"]], df.y, keep=df[["z"]])
        >>> other = data.view(label=data.kept.z, columns=["b"])
        >>> dask_boost.train(client, {}, other, 3)["booster"].feature_names
        ['b']
        """
        view = view_of(self, "The matrix")
        fields = {
            "label": label,
            "weight": weight,
            "base_margin": base_margin,
            "label_lower_bound": label_lower_bound,
            "label_upper_bound": label_upper_bound,
        }
        numbers = None if columns is None else column_numbers(view, columns)
        given = {name: values for name, values in fields.items() if values is not None}
        return self._with_view(view.select(numbers, given))

    def _with_view(self, view: View) -> Self:
        state = vars(self) | {"_view": view, "_parent": self}  # The parent must not be collected.
        if view.columns != self._view.columns:
            state |= described_columns(view, self.feature_names, self.feature_types)
        derived = object.__new__(type(self))
        derived.__setstate__(state)
        return derived

    @property
    def kept(self) -> dd.DataFrame:
        """The columns of ``keep`` for this matrix's rows, as a lazy frame in the matrix's order.

        Its index is each row's number in the whole matrix. The matrix's predictions have the same,
        so they can be assigned to it. Asking for it reads the matrix, unless an earlier call has.
        """
        if view_of(self, "The matrix").table.keep is None:
            raise DataError("The matrix has no kept columns. Give them as keep= when you make it.")
        return self._lazily(KEEP)

    def _lazily(self, field: str) -> dd.DataFrame:
        def work(client: Client) -> dd.DataFrame:
            find_rows(client, self._view, [field])
            return frame_of(LazyRows(client, self._view, [field]), field, owner=self)

        return self._on_cluster(work)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the matrix to a folder, from which ``open_matrix`` gets it without its source.

        The folder appears whole or not at all. This reads the matrix, unless an earlier call has.
        From then on, the rows of a worker that is lost come from the folder.

        Parameters
        ----------
        path : str or path
            A path or fsspec URL that the client and all workers can write to. It may be new, empty
            or a saved matrix, which is replaced. Rows that it has already are not written again.

        Raises
        ------
        DataError
            If the folder holds anything else, or this is a subset or a view.
        """
        view = self._whole("saved")
        return self._on_cluster(lambda client: save_matrix(client, view, path))

    def append(
        self,
        data: Collection,
        label: Collection | None = None,
        *,
        weight: Collection | None = None,
        base_margin: Collection | None = None,
        qid: Collection | None = None,
        label_lower_bound: Collection | None = None,
        label_upper_bound: Collection | None = None,
        keep: dd.DataFrame | dd.Series | None = None,
    ) -> Self:
        """Read some new rows, and return a new matrix of this one's rows followed by those.

        It has this matrix's options, and gives the model of one that is made from all the rows.
        This matrix stays as it is, and may be closed.

        Parameters
        ----------
        data : Dask array or DataFrame
            The same features, of which a frame may have another order and new categories.
        label, weight, base_margin, qid, label_lower_bound, label_upper_bound, keep : optional
            Those that this matrix has.

        Examples
        --------
        >>> import dask.array as da
        >>> X = da.random.default_rng(0).random((1000, 4), chunks=(250, 4))
        >>> data = dask_boost.DaskQuantileDMatrix(client, X[:900], X[:900, 0])
        >>> data.append(X[900:], X[900:, 0]).num_row()
        1000
        """
        view = self._whole("appended to")
        new_rows = table_of(
            Field.from_collection(FEATURES, data),
            None,
            keep,
            label=label,
            weight=weight,
            base_margin=base_margin,
            qid=qid,
            label_lower_bound=label_lower_bound,
            label_upper_bound=label_upper_bound,
        )

        def work(client: Client) -> DaskDMatrix:
            grown = object.__new__(type(self))
            vars(grown).update(vars(self))
            grown._hold(append_rows(client, view, new_rows))
            return grown

        return self._on_cluster(work)

    def _whole(self, done: str) -> View:
        view = view_of(self, "The matrix")
        if view.parent:
            raise DataError(
                f"A subset or view cannot be {done}. Use the whole matrix, and take the subset or "
                "view from the result, which costs no reading."
            )
        return view

    def _on_cluster(self, work: Callable[[Client], Any]) -> Any:
        client = connection.client_or_default(self._dataset.client)
        return connection.run_blocking(client, lambda: work(client))

    def num_row(self) -> int:
        """Return the number of rows. This reads the matrix, if nothing else tells the number."""
        view = view_of(self, "The matrix")

        def work(client: Client) -> int:
            if not view.known_count:
                find_rows(client, view)
            return view.known_count

        return self._on_cluster(work)

    def num_col(self) -> int:
        """Return the number of columns, without computing anything."""
        return len(self._view.columns or range(self._dataset.source.width))

    def close(self) -> None:
        """Free the memory and disk that this matrix takes on the workers.

        The matrix and its subsets and views cannot be used afterwards. Closing one of those leaves
        its parent as it is. A matrix that is garbage collected is freed as well.
        """
        self._view.close()

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {summary_of(self._view)}>"

    def _repr_html_(self) -> str:
        dataset = self._dataset
        return _views.render(
            "matrix",
            kind=type(self).__name__,
            summary=summary_of(self._view),
            names=dataset.source.names if dataset.closed else self._view.table.names,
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
        keep: dd.DataFrame | dd.Series | None = None,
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
            keep=keep,
        )
        self.max_bin = max_bin
        self._ref = ref  # Keeps it from being collected.
        self._dataset.keep_only_bins(max_bin, min_values_per_bin)
        if ref is not None:
            cuts = ref._view.reference or ref._view
            self._dataset.take_cuts_of(cuts.dataset, cuts.columns)


def matrix_of(
    client: Client, saved: Saved, storage: str = "auto", workers: tuple[str, ...] | None = None
) -> DaskDMatrix:
    """Return the matrix that a folder's manifest describes."""
    source = saved.table.features.without_lists()
    dataset = Dataset(client, saved.table, source, storage, saved.feature_weights, workers)
    matrix = object.__new__(DaskQuantileDMatrix if saved.binned else DaskDMatrix)
    if isinstance(matrix, DaskQuantileDMatrix):
        matrix.max_bin = saved.max_bin
        dataset.keep_only_bins(saved.max_bin, saved.min_values_per_bin)
        if saved.summaries:
            dataset.keep_summaries(saved.summaries)
    matrix._hold(dataset)
    return matrix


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
        raise DataError(
            f"{role} is a subset or view of a matrix that is closed. Make a new matrix."
        )
    return matrix._view
