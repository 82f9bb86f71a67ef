"""Kept columns: exact, in the matrix's order, and never a reason to read the source again."""

import pickle

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import dask_boost
from dask_boost import DaskQuantileDMatrix, DataError
from tests.support import Tally, assert_close, chunked, coarse_data, wait_until_clean
from tests.table.orders import (
    FEATURES,
    KEPT,
    TABLE,
    assert_trained_on,
    encoded,
    in_order_of,
    lazy,
    matrix,
    merged,
    train,
)


def test_a_study_on_a_merge_reads_it_once(client, tmp_path):
    tally = Tally(tmp_path)
    data = matrix(client, merged(lazy(tally=tally)))
    kept = data.kept
    past = data.subset(kept.month <= 9)
    out = train(client, past)
    found = dask_boost.cv(client, {}, past, 3, groups=kept.customer, return_details=True)
    scored = kept.assign(
        as_array=dask_boost.predict(client, out, data),
        as_series=dask_boost.predict(client, out, data, as_frame=True),
        held_out=found["predictions"],
    ).compute()
    of_past = past.kept.assign(held_out=found["predictions"]).compute()
    assert tally.items() == ["500"] * 3

    rows = in_order_of(data)
    assert data.num_row() == len(TABLE)
    assert past.num_row() == (TABLE.month <= 9).sum()
    pd.testing.assert_frame_equal(scored[KEPT], rows[KEPT], check_dtype=False)
    assert_trained_on(out, rows[rows.month <= 9])
    expected = out["booster"].inplace_predict(encoded(rows))
    assert_close(scored.as_array, expected)
    assert_close(scored.as_series, expected)
    assert scored.held_out.notna().equals(scored.month <= 9)
    pd.testing.assert_series_equal(of_past.held_out, scored.held_out.dropna())
    by_fold = np.array([booster.inplace_predict(encoded(rows)) for booster in found["boosters"]])
    matches = np.isclose(by_fold, scored.held_out, atol=1e-5)[:, rows.month <= 9]
    assert pd.DataFrame(matches.T).groupby(of_past.customer.to_numpy()).all().any(axis=1).all()


def test_each_fold_has_its_own_history(client):
    data = matrix(client, lazy())
    folds = [(data.kept.month < month, data.kept.month == month) for month in (11, 12)]
    found = dask_boost.cv(
        client,
        {},
        data,
        3,
        folds=folds,
        custom_metric=lambda p, _: ("top", p.max()),
        return_details=True,
    )
    for month, booster, history in zip(
        (11, 12), found["boosters"], found["histories"], strict=True
    ):
        rows = TABLE[TABLE.month == month]
        predicted = booster.inplace_predict(encoded(rows))
        assert {name: list(scores) for name, scores in history.items()} == {
            "train": ["rmse", "top"],
            "test": ["rmse", "top"],
        }
        assert len(history["test"]["rmse"]) == 3
        assert_close(history["test"]["rmse"][-1], np.sqrt(np.mean((predicted - rows.y) ** 2)))
        assert_close(history["test"]["top"][-1], predicted.max())


def test_arrays_with_other_partitions_and_empty_ones(client):
    X, y = coarse_data(1500)
    source = lazy(TABLE.set_axis(TABLE.index % 7).sort_index(), npartitions=5)
    padded = dd.concat([source[source.month < 0], source])[["id", "customer"]]
    data = DaskQuantileDMatrix(client, chunked(X, 400), chunked(y), keep=padded)
    expected = source[["id", "customer"]].compute().reset_index(drop=True)
    pd.testing.assert_frame_equal(data.kept.compute(), expected)
    chosen = data.subset(np.arange(1500) >= 1499)
    pd.testing.assert_frame_equal(chosen.kept.compute(), expected[1499:], check_index_type=False)
    out = train(client, data)
    scored = data.kept.assign(p=dask_boost.predict(client, out, data, as_frame=True)).compute()
    assert_close(scored.p, out["booster"].inplace_predict(X))


def test_without_room_on_disk_and_after_closing(client, tmp_path):
    tally = Tally(tmp_path)
    with dask.config.set({"boost.disk.limit": 0}), matrix(client, lazy(tally=tally)) as data:
        train(client, data)
        kept = data.kept
        out = train(client, data.view(label=kept.clicked))
        assert kept.id.compute().tolist() == TABLE.id.tolist()
        assert len(tally.items()) == 3
    assert_trained_on(out, TABLE, "clicked")
    assert kept.id.compute().tolist() == TABLE.id.tolist()


def test_what_is_paired_with_a_merge_and_what_is_not(client):
    table = merged(lazy())
    data = matrix(client, table)
    kept, rows = data.kept, in_order_of(data)
    is_early = (rows.month < 5).to_numpy()
    copy = pickle.loads(pickle.dumps(data))
    for mask in (kept.persist().month < 5, (kept.month < 5).values, copy.kept.month < 5):
        assert data.subset(mask).kept.id.compute().tolist() == rows.id[is_early].tolist()
    another_order = matrix(client, merged(lazy(TABLE[::-1].reset_index(drop=True)))).kept
    refused = [
        kept.sort_values("id").month < 5,
        kept.sort_values("id").persist().month < 5,
        another_order.month < 5,
        lazy().month < 5,
    ]
    for mask in refused:
        with pytest.raises(DataError, match="order"):
            data.subset(mask).num_row()
    with pytest.raises(DataError, match="different orders"):
        train(client, DaskQuantileDMatrix(client, lazy()[FEATURES], kept.clicked))
    with pytest.raises(DataError, match="different orders"):
        train(client, DaskQuantileDMatrix(client, table[FEATURES], table.y, keep=lazy()[KEPT]))


def test_a_kept_column_that_was_computed_and_sorted_is_refused(client):
    data = matrix(client, lazy(TABLE.set_axis(TABLE.index + 5000)))
    computed = data.kept.compute()
    assert data.subset(computed.month < 5).num_row() == (TABLE.month < 5).sum()
    with pytest.raises(DataError, match="does not have the index of the matrix's `kept`"):
        data.subset(computed.sort_values("month").month < 5).num_row()


@pytest.mark.in_process
def test_kept_columns_of_other_rows_or_in_another_order_are_refused(client):
    data = matrix(client, lazy())
    kept = data.kept
    even, odd = (data.subset(kept.id % 2 == remainder) for remainder in (0, 1))
    by_month = kept.map_partitions(lambda partition: partition.sort_values("month"))
    cases = [
        (data, by_month),
        (data, dd.concat([kept[kept.month > 6], kept[kept.month <= 6]])),
        (even, even.kept.compute().sort_values("month")),
        (even, odd.kept),
    ]
    for rows, frame in cases:
        with pytest.raises(DataError, match="does not have the index"):
            train(client, rows.view(label=frame.clicked))
    with pytest.raises(DataError, match="does not have the index"):
        dask_boost.cv(client, {}, even, 1, groups=odd.kept.customer)
    restored = by_month.map_partitions(lambda partition: partition.sort_index())
    assert_trained_on(train(client, even.view(label=restored.clicked)), TABLE[::2], "clicked")


@pytest.mark.in_process
def test_an_estimator_scores_a_matrix_against_its_kept_column(client):
    data = matrix(client, merged(lazy()))
    model = dask_boost.DaskXGBClassifier(n_estimators=3).fit(TABLE[FEATURES], TABLE.clicked)
    assert model.score(data, data.kept.clicked) == model.score(TABLE[FEATURES], TABLE.clicked)


@pytest.mark.in_process
def test_the_frame_keeps_its_matrix_alive_and_no_longer(client):
    kept = matrix(client, merged(lazy())).kept
    assert sorted(kept.id.compute()) == TABLE.id.tolist()
    del kept
    wait_until_clean(client)


@pytest.mark.in_process
def test_bad_arguments(client):
    table = lazy()
    with pytest.raises(DataError, match="no kept columns"):
        _ = DaskQuantileDMatrix(client, table[FEATURES], table.y).kept
    with pytest.raises(TypeError, match="keep must be a Dask DataFrame"):
        DaskQuantileDMatrix(client, table[FEATURES], table.y, keep=["id"])
    with pytest.raises(DataError, match="a name of its own"):
        DaskQuantileDMatrix(client, table[FEATURES], table.y, keep=table[["id", "id"]])
    with pytest.raises(DataError, match="1,500 rows, but keep has 1,000"):
        DaskQuantileDMatrix(client, table[FEATURES], keep=lazy(TABLE[:1000]).id).num_row()
