"""Saving, opening and appending."""

import json
import os
import shutil

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import dask_boost
from dask_boost import DaskDMatrix, DaskQuantileDMatrix, DataError, open_matrix
from tests.containers import random_csr
from tests.support import Tally, assert_close, chunked, coarse_data
from tests.table.orders import (
    FEATURES,
    KEPT,
    TABLE,
    assert_identical,
    assert_trained_on,
    encoded,
    in_order_of,
    lazy,
    matrix,
    merged,
    orders,
    train,
)

MANIFEST = "dask-boost-matrix.json"
LATER = orders(400, seed=1, cities=("Aden", "Oslo", "Bern"))


def appended(data, table, **fields):
    return data.append(table[FEATURES[::-1]], table.y, keep=table[KEPT[::-1]], **fields)


def stamps(folder):
    return {file.name: file.stat().st_mtime_ns for file in folder.iterdir()}


def test_a_merge_is_saved_and_a_checkpoint_resumes_against_it(client, tmp_path):
    rng, tally = np.random.default_rng(0), Tally(tmp_path / "reads")
    start = pd.Timestamp("2026-03-01", tz="Europe/Oslo")
    frame = TABLE.assign(
        a=rng.lognormal(size=len(TABLE)),
        f=start + pd.to_timedelta(rng.integers(0, 5000, len(TABLE)), "s"),
    )
    table = merged(lazy(frame, tally))
    with matrix(client, table, weight=table.w, max_bin=32, missing=-1) as data:
        data.save(tmp_path / "matrix")
        expected = dask_boost.train(client, {}, data, 7)
        train(client, data, checkpoint=tmp_path / "run")
        kept = data.kept.compute()
    assert len(tally.items()) == 3
    assert {name.rpartition(".")[2] for name in os.listdir(tmp_path / "matrix")} == {
        "arrow",
        "json",
    }

    shutil.move(tmp_path / "matrix", tmp_path / "moved")
    opened = open_matrix(client, tmp_path / "moved")
    assert (type(opened), opened.num_row(), opened.num_col()) == (DaskQuantileDMatrix, 1500, 4)
    out = dask_boost.train(client, {}, opened, 7, checkpoint=tmp_path / "run")
    assert out["report"].history == {}
    assert "summarising" not in out["report"].seconds
    assert_identical(out, expected)
    pd.testing.assert_frame_equal(opened.kept.compute(), kept)
    scored = opened.kept.assign(p=dask_boost.predict(client, out, opened, as_frame=True)).compute()
    rows = lazy(in_order_of(opened, frame))[FEATURES]
    assert_close(scored.p, dask_boost.predict(client, out, rows).compute())
    view = opened.view(label=opened.kept.clicked, columns=["city"]).subset(opened.kept.month > 3)
    assert train(client, view)["booster"].feature_names == ["city"]
    with pytest.raises(DataError, match="different orders"):
        opened.subset(lazy().month > 3).num_row()


def sparse_matrix(client):
    X, _ = random_csr(900, 2000, 20)
    features = da.from_array(X, (300, -1), asarray=False)
    return DaskQuantileDMatrix(client, features, chunked(np.asarray(X[:, :50].sum(axis=1)).ravel()))


def raw_matrix(client):
    X, y = map(chunked, coarse_data(900))
    options = {"feature_names": list("uvwxyz"), "feature_weights": np.arange(6.0)}
    return DaskDMatrix(client, X, da.stack([y, -y], axis=1), base_margin=X[:, :2], **options)


def ranking_matrix(client, frame=TABLE):
    table = lazy(frame)
    return DaskQuantileDMatrix(client, table[FEATURES], table.clicked, qid=table["query"])


def grouped_matrix(client):
    return ranking_matrix(client, TABLE.sort_values("query", ignore_index=True))


def matrix_of_lists_and_text(client):
    columns = {
        "pair": [[a, f] for a, f in zip(TABLE.a, TABLE.f, strict=True)],
        "price": [f"{number}.5" for number in range(len(TABLE))],
        "code": TABLE.month.astype("category"),
        "flag": TABLE.clicked > 0,
        "rare": TABLE.a.where(TABLE.a > 8, 0).astype(pd.SparseDtype(float, 0)),
        "y": TABLE.y,
    }
    with dask.config.set({"dataframe.convert-string": False}):
        table = lazy(pd.DataFrame(columns))
    return DaskQuantileDMatrix(client, table.drop(columns="y"), table.y)


@pytest.mark.in_process
@pytest.mark.parametrize(
    "make", [sparse_matrix, raw_matrix, ranking_matrix, grouped_matrix, matrix_of_lists_and_text]
)
def test_any_matrix_gives_the_same_model(client, tmp_path, make):
    data, params = make(client), {"colsample_bynode": 0.8}
    params |= {"objective": "rank:ndcg"} if "qid" in repr(data) else {}
    expected = train(client, data, params)
    data.save(tmp_path)
    opened = open_matrix(client, tmp_path, storage="disk")
    assert type(opened) is type(data)
    assert_close(
        *(dask_boost.predict(client, expected, m).compute() for m in (opened, make(client)))
    )
    out = train(client, opened, params)
    assert_identical(out, expected)
    assert out["booster"].feature_types == expected["booster"].feature_types
    assert_identical(train(client, data, params), expected)


def test_appending_reads_and_writes_only_what_is_new(client, tmp_path):
    old, new, folder = Tally(tmp_path / "old"), Tally(tmp_path / "new"), tmp_path / "matrix"
    data = matrix(client, lazy(tally=old))
    first = train(client, data)
    grown = appended(data, lazy(LATER, new, npartitions=2))
    assert_identical(train(client, data), first)
    data.close()
    both = pd.concat([TABLE, LATER], ignore_index=True)
    assert_trained_on(train(client, grown), both)
    assert (len(old.items()), len(new.items())) == (3, 2)

    grown.save(folder)
    before, last = stamps(folder), orders(100, seed=2, cities=("Riga",))
    appended(open_matrix(client, folder), lazy(last, npartitions=1)).save(folder)
    written = stamps(folder).items() - before.items()
    assert sorted(name.split("-")[0].split(".")[0] for name, _ in written) == [
        "arrays", "dask", "data", "keep", "kept", "label"
    ]  # fmt: skip
    assert len(stamps(folder)) == len(before) + 3
    opened, every = open_matrix(client, folder), pd.concat([both, last], ignore_index=True)
    assert_identical(train(client, opened), train(client, matrix(client, lazy(every))))
    pd.testing.assert_frame_equal(opened.kept.compute(), lazy(every)[KEPT].compute())
    assert_trained_on(train(client, grown), both)


def test_appending_to_queries(client):
    ranking, table = (
        {"objective": "rank:pairwise"},
        lazy(TABLE.sort_values("query", ignore_index=True)),
    )
    data = matrix(client, table, label="clicked", qid=table["query"])
    for frame in (LATER, orders(100, seed=2)):
        later = lazy(frame)
        data = data.append(later[FEATURES], later.clicked, keep=later[KEPT], qid=later["query"])
        out = train(client, data, ranking)
    rows = in_order_of(data, pd.concat([TABLE, LATER, frame]))
    by_query = rows.sort_values("query", kind="stable")
    assert_trained_on(out, by_query, "clicked", ranking, qid=by_query["query"])
    predicted = dask_boost.predict(client, out, data).compute()
    assert_close(predicted, out["booster"].inplace_predict(encoded(rows)))


@pytest.mark.in_process
def test_kept_categories_grow(client, tmp_path):
    tables = [lazy(frame.astype({"city": "category"})) for frame in (TABLE, LATER)]
    data = DaskQuantileDMatrix(client, tables[0][["a"]], keep=tables[0].city)
    data.append(tables[1][["a"]], keep=tables[1].city).save(tmp_path)
    cities = open_matrix(client, tmp_path).kept.city.compute()
    assert cities.dtype == "category"
    assert cities.tolist() == [*TABLE.city, *LATER.city]


@pytest.mark.in_process
def test_rows_that_cannot_be_appended(client):
    data, new = matrix(client, lazy()), lazy(LATER)
    features, keep = new[FEATURES], new[KEPT]
    cases = {
        "has keep. Give that": (features, {}),
        "has no weight. Leave out": (features, {"keep": keep, "weight": new.w}),
        "'f' in the matrix, and not in the new rows": (new[FEATURES[:-1]], {"keep": keep}),
        "'c' in the new rows": (new[[*FEATURES, "c"]], {"keep": keep}),
        "another kind of collection": (new[["a", "b", "c", "f"]].values, {"keep": keep}),
        "'id' of keep has the dtype": (features, {"keep": keep.astype({"id": float})}),
        "'a' holds text or categories in some": (features.assign(a=new.city), {"keep": keep}),
    }
    for message, (given, options) in cases.items():
        with pytest.raises(DataError, match=message):
            data.append(given, new.y, **options)
    with pytest.raises(DataError, match="A subset or view cannot be appended to"):
        appended(data.view(columns=["a"]), new)
    assert_trained_on(train(client, data), TABLE)


@pytest.mark.in_process
def test_only_a_saved_matrix_is_replaced_and_only_by_a_whole_one(client, tmp_path):
    data, folder = matrix(client, lazy()), tmp_path / "matrix"
    TABLE.to_parquet(tmp_path / "table.parquet")
    for taken in (tmp_path, tmp_path / "table.parquet"):
        with pytest.raises(DataError, match=r"table\.parquet.*(would be lost|not a saved matrix)"):
            data.save(taken)
    with pytest.raises(DataError, match="is not a saved matrix"):
        open_matrix(client, tmp_path)
    with dask.config.set({"dataframe.convert-string": False}):
        mixed = lazy(TABLE.assign(id=[*range(1499), "x"]))
    for is_there in (False, True):
        before = stamps(folder) if is_there else None
        with pytest.raises(DataError, match="'id' of keep cannot be saved"):
            matrix(client, mixed).save(folder)
        assert (stamps(folder) if folder.exists() else None) == before
        assert len(os.listdir(tmp_path)) == 1 + is_there
        data.save(folder)
    (folder / "README").write_text("ours")
    matrix(client, lazy(LATER, npartitions=1)).save(folder)
    assert len(stamps(folder)) == 7
    assert_trained_on(train(client, open_matrix(client, folder)), LATER)


@pytest.mark.in_process
def test_damage_is_reported_by_file(client, tmp_path):
    data = matrix(client, lazy())
    data.save(tmp_path)
    for file in [
        next(tmp_path.glob(pattern)) for pattern in ("data*", "keep*", "arrays*", "*.json")
    ]:
        content = file.read_bytes()
        middle = content.index(b'"rows": 500') + 8 if file.name == MANIFEST else len(content) // 2
        flipped = content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]
        for damaged in (flipped, content[:-9], None):
            file.unlink() if damaged is None else file.write_bytes(damaged)
            with pytest.raises(DataError, match=file.name):
                use(client, open_matrix(client, tmp_path))
        file.write_bytes(content)
    whole = json.loads(content)
    file.write_text(json.dumps(whole | {"version": 2}))
    for call in (lambda: open_matrix(client, tmp_path), lambda: data.save(tmp_path)):
        with pytest.raises(DataError, match="newer dask_boost"):
            call()


@pytest.mark.parametrize("keeps_blocks", [True, False])
@pytest.mark.in_process
def test_saving_again_mends_a_damaged_file(client, tmp_path, keeps_blocks):
    data = matrix(client, lazy())
    with dask.config.set({} if keeps_blocks else {"boost.disk.limit": 0}):
        data.save(tmp_path)
        train(client, data)
        file = next(tmp_path.glob("data*"))
        file.write_bytes(file.read_bytes()[::-1])
        data.save(tmp_path)
        assert_trained_on(train(client, open_matrix(client, tmp_path)), TABLE)
        train(client, data)
        shutil.rmtree(tmp_path)
        data.save(tmp_path)
    assert_trained_on(train(client, open_matrix(client, tmp_path)), TABLE)


@pytest.mark.in_process
def test_rows_that_another_has_appended_are_not_lost(client, tmp_path):
    matrix(client, lazy()).save(tmp_path)
    ours, theirs = (open_matrix(client, tmp_path) for _ in range(2))
    appended(theirs, lazy(LATER)).save(tmp_path)
    for stale in (ours, appended(ours, lazy(LATER[:50]))):
        with pytest.raises(DataError, match="appended since this matrix was opened"):
            stale.save(tmp_path)
    assert open_matrix(client, tmp_path).num_row() == len(TABLE) + len(LATER)


@pytest.mark.in_process
def test_the_old_files_stay_by_whatever_way_the_matrix_comes_back(client, tmp_path):
    folder, data = tmp_path / "matrix", matrix(client, lazy())
    grown_early = appended(data, lazy(LATER))
    data.save(folder)
    reader, old_blocks = open_matrix(client, folder), set(folder.glob("*-*-*-*.arrow"))
    grown_early.save(folder)
    (tmp_path / "link").symlink_to(folder)
    grown = appended(open_matrix(client, folder), lazy(LATER))
    grown.save(tmp_path / "backup")
    grown.save(tmp_path / "link")
    assert old_blocks < set(folder.iterdir())
    assert_trained_on(train(client, reader), TABLE)


@pytest.mark.in_process
def test_kept_columns_are_appended_however_they_are_stored(client):
    in_arrow = LATER.astype({"id": "int64[pyarrow]", "customer": pd.ArrowDtype(pa.string())})
    data = matrix(client, lazy())
    kept = appended(data, lazy(in_arrow)).kept.compute()
    assert kept.id.tolist() == [*TABLE.id, *LATER.id]
    assert kept.dtypes.tolist() == data.kept.dtypes.tolist()


@pytest.mark.in_process
def test_a_saved_merge_is_still_not_paired_with_its_source(client, tmp_path):
    matrix(client, merged(lazy())).save(tmp_path)
    with pytest.raises(DataError, match="different orders"):
        train(client, open_matrix(client, tmp_path).view(label=TABLE.clicked))


@pytest.mark.in_process
def test_a_checkpoint_of_more_columns_is_refused(client, tmp_path):
    data = matrix(client, lazy())
    train(client, data, checkpoint=tmp_path)
    with pytest.raises(DataError, match="from a fit with other data"):
        train(client, data.view(columns=["a"]), checkpoint=tmp_path)


def use(client, data):
    train(client, data)
    data.kept.compute()


@pytest.mark.in_process
def test_a_matrix_with_a_source_outlives_its_folder(client, tmp_path, caplog):
    with dask.config.set({"boost.disk.limit": 0}):
        data = matrix(client, lazy())
        data.save(tmp_path / "matrix")
        shutil.rmtree(tmp_path / "matrix")
        data.save(tmp_path / "matrix")
        shutil.rmtree(tmp_path / "matrix")
        assert_trained_on(train(client, data), TABLE)
    assert "the source is read in place of the files" in caplog.text


@pytest.mark.in_process
def test_a_model_that_needs_a_column_read_otherwise(client, tmp_path):
    table = lazy()
    as_categories = DaskQuantileDMatrix(client, table[["month"]].astype("category"), table.y)
    out, data = train(client, as_categories), DaskQuantileDMatrix(client, table[["month"]], table.y)
    data.save(tmp_path)
    assert dask_boost.evaluate(client, out, data) == dask_boost.evaluate(client, out, as_categories)
    with pytest.raises(DataError, match="no source to read again"):
        dask_boost.evaluate(client, out, open_matrix(client, tmp_path))


def test_a_folder_that_the_workers_do_not_share(client):
    with pytest.raises(DataError, match="that the client and all workers share"):
        matrix(client, dd.from_pandas(TABLE, npartitions=1)).save("memory://unshared")
