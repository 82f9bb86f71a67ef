"""Text that spells values, dates, lists, odd names, and columns that a model does not use."""

import datetime
import json

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
import xgboost

import dask_boost
from dask_boost import DaskQuantileDMatrix, DaskXGBRanker, DaskXGBRegressor, DataError
from dask_boost._input.columns import read_column
from tests.support import (
    Tally,
    assert_close,
    assert_same_model,
    chunked,
    documented_code,
    fit,
    oracle,
)

RNG = np.random.default_rng(0)
PRICE = pd.Series(RNG.integers(0, 240, 1200) / 8).mask(RNG.random(1200) < 0.1)
CLEAN = pd.DataFrame({"price": PRICE, "x": RNG.integers(0, 9, 1200)})
OBJECTS = CLEAN.assign(price=PRICE.astype(object).where(PRICE.notna(), None))
Y = (PRICE.fillna(50) + CLEAN.x).to_numpy()
VECTORS = RNG.integers(-20, 20, (1200, 3)) / 4
SPREAD = pd.DataFrame(VECTORS).add_prefix("v_").assign(x=CLEAN.x)
Y_OF_VECTORS = VECTORS @ [1, 2, 3] + CLEAN.x.to_numpy()
pytestmark = [pytest.mark.in_process, pytest.mark.filterwarnings("error:.*[Cc]olumn:UserWarning")]


def lazy(frame, partitions=3, *, converts=True):
    with dask.config.set({"dataframe.convert-string": converts}):
        return dd.from_pandas(frame, partitions)


def counting_reads(frame, tally, partitions=3):
    def read(i):
        tally.add(i)
        return frame[i * len(frame) // partitions : (i + 1) * len(frame) // partitions]

    with dask.config.set({"dataframe.convert-string": False}):
        return dd.from_map(read, range(partitions), meta=frame[:0])


def predicted(client, model, data):
    return np.asarray(dask_boost.predict(client, model, data).compute())


@pytest.mark.parametrize("partitions", [2, 40])
def test_numbers_that_dask_has_turned_into_text(client, partitions):
    table = lazy(OBJECTS.assign(y=Y.astype(object)), partitions)
    assert table.price.dtype == table.y.dtype == "string"
    booster, expected = fit(client, table[["price", "x"]], table.y), oracle(CLEAN, Y)
    assert_same_model(booster, expected, CLEAN)
    assert_close(predicted(client, booster, table), expected.inplace_predict(CLEAN))


def test_missing_applies_to_numbers_in_text(client):
    for partitions in (2, 40):
        booster = fit(
            client,
            lazy(CLEAN.fillna(-1).astype(str)[["price"]], partitions),
            chunked(Y),
            missing=-1,
        )
        assert_same_model(booster, oracle(CLEAN[["price"]], Y), CLEAN[["price"]])


def test_many_numbers_in_text_leave_few_names_behind(client):
    numbers = RNG.normal(size=20_000)
    dtrain = DaskQuantileDMatrix(
        client, lazy(pd.DataFrame({"x": numbers}, dtype=str)), chunked(numbers)
    )
    dask_boost.plan(client, {}, dtrain)
    assert len(dtrain._dataset.table.catalog.kinds.contents[0].names) < 500


def test_queries_that_lie_apart_with_text_that_only_some_blocks_keep(client):
    frame = CLEAN.assign(price=PRICE.where(CLEAN.index < 600, PRICE // 10))
    y, qid = CLEAN.x % 2 + (frame.price > 1), CLEAN.index % 50
    models = [
        DaskXGBRanker(n_estimators=3).fit(lazy(own), y, qid=qid)
        for own in (frame, frame.astype({"price": str}))
    ]
    assert_close(models[1].predict(frame), models[0].predict(frame))


def test_text_that_looks_like_values_is_refused_until_it_is_called_categories(client):
    frame = pd.DataFrame({"c": PRICE.fillna(0).astype(str).where(CLEAN.index < 1199, "#DIV/0!")})
    dtrain = DaskQuantileDMatrix(client, lazy(frame), chunked(Y))
    for _ in range(2):
        with pytest.raises(DataError, match=r"'c' .* like numbers.*'#DIV/0!'.*to_numeric"):
            dask_boost.train(client, {}, dtrain, 5)
    categories = frame.astype("category")
    expected = oracle(categories, Y)
    assert_same_model(fit(client, lazy(frame).astype("category"), chunked(Y)), expected, categories)
    assert_close(predicted(client, expected, dtrain), expected.inplace_predict(categories))


def test_text_that_never_repeats_gets_one_warning(client):
    frame = pd.DataFrame({"c": CLEAN.index.map("row {}".format)})
    dtrain = DaskQuantileDMatrix(client, lazy(frame), chunked(Y))
    with pytest.warns(UserWarning, match="'c' has another value in nearly every row") as caught:
        dask_boost.train(client, {}, dtrain, 1)
    assert [own.filename for own in caught] == [__file__]
    dask_boost.train(client, {}, dtrain, 1)


def test_empty_text_is_missing_as_other_readers_have_it(client):
    frame = pd.DataFrame({"c": np.array(["", "Lima", "Oslo"])[CLEAN.x % 3]})
    gaps = frame.mask(frame == "").astype("category")
    booster, expected = fit(client, lazy(frame), chunked(Y)), oracle(gaps, Y)
    assert_same_model(booster, expected, gaps)
    assert_close(predicted(client, booster, lazy(frame)), expected.inplace_predict(gaps))


def test_what_another_model_took_for_categories_is_not_so_for_a_new_one(client):
    frame = pd.DataFrame({"v": [str([x, 0.5]) for x in CLEAN.x], "x": CLEAN.x})
    matrix = DaskQuantileDMatrix(client, lazy(frame), chunked(Y))
    dask_boost.evaluate(client, oracle(frame.astype("category"), Y), matrix)
    booster = dask_boost.train(client, {}, matrix, 1)["booster"]
    assert booster.feature_names == ["v_0", "v_1", "x"]
    assert "c" not in booster.feature_types


def test_integers_that_are_named_as_ids_get_a_warning(client):
    frame = CLEAN.assign(order_id=CLEAN.index, paid=CLEAN.index, shop_id=CLEAN.x)
    with pytest.warns(UserWarning, match="nearly every row") as caught:
        fit(client, lazy(frame), chunked(Y))
    assert ["'order_id'" in str(own.message) for own in caught] == [True]


def test_what_the_user_calls_categories_is_believed(client):
    text = OBJECTS[["price"]].astype("string")
    expected = oracle(categories := text.astype(object).astype("category"), Y)
    assert_same_model(fit(client, lazy(text).astype("category"), chunked(Y)), expected, categories)
    assert_same_model(
        fit(client, lazy(text), chunked(Y), feature_types=["c"]), expected, categories
    )


def test_a_model_that_has_such_text_as_categories_goes_on_reading_it_so(client):
    text = OBJECTS.astype({"price": "string"})
    categories = text.astype({"price": object}).astype({"price": "category"})
    model, matrix = oracle(categories, Y), DaskQuantileDMatrix(client, lazy(text), chunked(Y))
    expected, numeric = model.inplace_predict(categories), oracle(CLEAN, Y)
    assert_close(predicted(client, model, lazy(text)), expected)
    for _ in range(2):
        assert_same_model(dask_boost.train(client, {}, matrix, 5)["booster"], numeric, CLEAN)
        assert_close(predicted(client, model, matrix), expected)
        assert_close(predicted(client, model, matrix.subset(chunked(Y) > 9)), expected[Y > 9])
        score = dask_boost.evaluate(client, model, matrix)["rmse"]
        assert_close(score, np.sqrt(np.mean((expected - Y) ** 2)))
    continued = dask_boost.train(client, {}, matrix, 2, xgb_model=model)["booster"]
    assert_same_model(continued, oracle(categories, Y, rounds=7), categories)


def test_numbers_are_labels_of_a_models_categories_unless_they_may_be_codes(client):
    months = pd.DataFrame({"month": pd.Categorical(CLEAN.x + 1)})
    model = oracle(months, Y)
    assert_close(
        predicted(client, model, lazy(months.astype(float))), model.inplace_predict(months)
    )
    spelt = months.astype(float).astype(str)
    assert_close(predicted(client, model, lazy(spelt)), model.inplace_predict(months))
    codes = months.month.cat.codes
    for values, reason in [
        (codes * 1.0, "0 is none"),
        (codes.clip(1), "int8"),
        (codes + 1.5, "\\.5 is"),
    ]:
        with pytest.raises(DataError, match=f"'month' .* may not be labels, as .*{reason}"):
            predicted(client, model, lazy(months.assign(month=values)))
    flags = pd.DataFrame({"flag": pd.Categorical((CLEAN.x > 4).astype(str))})
    model = oracle(flags, Y)
    assert_close(predicted(client, model, lazy(flags == "True")), model.inplace_predict(flags))
    lower = flags.astype(str).map(str.lower)
    assert_close(predicted(client, model, lazy(lower)), model.inplace_predict(flags))
    days = pd.DataFrame({"day": pd.Categorical((CLEAN.x + 1).map("2026-01-0{}".format))})
    model, dates = oracle(days, Y), days.astype(str).apply(pd.to_datetime)
    assert_close(predicted(client, model, lazy(dates)), model.inplace_predict(days))


MOMENT = pd.Series(pd.to_datetime(["2024-03-01 12:00", None, "1960-01-01 00:00"]))
SECONDS = np.float32([1_709_294_400, np.nan, -315_619_200])


@pytest.mark.parametrize(
    "column",
    [
        *(MOMENT.dt.as_unit(unit) for unit in ("s", "ms", "us", "ns")),
        MOMENT.dt.tz_localize("UTC").dt.tz_convert("America/Lima"),
        MOMENT.astype("timestamp[ns][pyarrow]"),
        MOMENT.astype(object),
        MOMENT.dt.to_period("h"),
        *((MOMENT - pd.Timestamp(0)).dt.as_unit(unit) for unit in ("s", "ns")),
        (MOMENT - pd.Timestamp(0)).astype("duration[ms][pyarrow]"),
        (MOMENT - pd.Timestamp(0)).astype(object),
    ],
    ids=lambda column: str(column.dtype),
)
def test_times_are_seconds_whatever_their_unit_or_zone(column):
    np.testing.assert_array_equal(read_column(column, "x").values, SECONDS)


def test_days_and_times_of_day():
    for values, seconds in [(datetime.date(1970, 1, 3), 172_800), (datetime.time(1, 1), 3660)]:
        for column in (
            pd.Series([values]),
            pa.array([values]).to_pandas(types_mapper=pd.ArrowDtype),
        ):
            assert read_column(column, "x").values.tolist() == [seconds]


def test_dates_and_numbers_are_not_taken_for_each_other(client):
    dates = CLEAN.assign(x=pd.to_datetime(CLEAN.x, unit="D"))
    booster = fit(client, lazy(dates), chunked(Y))
    assert json.loads(booster.attr("dask_boost"))["dates"] == [1]
    with pytest.raises(DataError, match=r"'x' holds numbers, but .* on dates"):
        predicted(client, booster, lazy(CLEAN))
    with pytest.raises(DataError, match=r"'x' holds durations, but .* on dates"):
        predicted(client, booster, lazy(dates.assign(x=dates.x - dates.x.min())))
    with pytest.raises(DataError, match=r"'x' holds dates, but .* on numbers"):
        predicted(client, oracle(CLEAN, Y), lazy(dates))


@pytest.mark.parametrize("form", ["timestamps", "text", "sparse", "queries"])
def test_timestamps_of_a_few_hours_are_as_good_as_seconds(client, form):
    seconds = pd.DataFrame({"t": CLEAN.index % 200 * 7, "x": CLEAN.x + 1.0})
    frame = seconds.assign(t=MOMENT[0] + pd.to_timedelta(seconds.t, "s"))
    y = (seconds.t // 35 % 2).to_numpy()
    frame = frame.astype({"text": {"t": str}, "sparse": {"x": "Sparse[float]"}}.get(form, {}))
    kind, options = (DaskXGBRegressor, {})
    if form == "queries":
        kind, options = DaskXGBRanker, {"qid": CLEAN.index % 7}
    model, expected = (kind(n_estimators=3).fit(lazy(X), y, **options) for X in (frame, seconds))
    assert_close(model.predict(frame), expected.predict(seconds))
    assert_close(model.predict(lazy(frame)).compute(), expected.predict(seconds))
    with pytest.raises(DataError, match=r"'t' holds numbers, but .* on dates"):
        model.predict(seconds.to_numpy())


LISTS = {
    "lists": lambda: pd.Series(VECTORS.tolist()),
    "arrays": lambda: pd.Series(list(VECTORS.astype("f4"))),
    "arrow": lambda: pd.Series(VECTORS.tolist(), dtype=pd.ArrowDtype(pa.list_(pa.float32()))),
    "fixed": lambda: pd.Series(VECTORS.tolist(), dtype=pd.ArrowDtype(pa.list_(pa.float64(), 3))),
    "lists as text": lambda: pd.Series(map(str, VECTORS.tolist())),
    "arrays as text": lambda: pd.Series(map(str, VECTORS)),
}


@pytest.mark.parametrize("form", LISTS)
def test_lists_become_features_and_are_read_once(client, tmp_path, form):
    frame, reads = pd.DataFrame({"v": LISTS[form](), "x": CLEAN.x}), Tally(tmp_path)
    dtrain = DaskQuantileDMatrix(client, counting_reads(frame, reads), chunked(Y_OF_VECTORS))
    dvalid = DaskQuantileDMatrix(client, lazy(frame[["x", "v"]]), chunked(Y_OF_VECTORS))
    params = {"monotone_constraints": {"v_2": 1}}
    out = dask_boost.train(client, params, dtrain, 5, evals=[(dtrain, "t"), (dvalid, "v")])
    expected = oracle(SPREAD, Y_OF_VECTORS, params)
    assert_same_model(out["booster"], expected, SPREAD)
    assert_close(*(own["rmse"] for own in out["history"].values()))
    for data in (dtrain, lazy(frame, converts=False), lazy(SPREAD)):
        assert_close(predicted(client, out, data), expected.inplace_predict(SPREAD))
    assert reads.items() == list("012")


@pytest.mark.parametrize("reader", [{}, {"dtype_backend": "pyarrow"}], ids=str)
def test_lists_from_parquet_with_a_partition_that_has_none(client, tmp_path, reader):
    vectors = pa.array([None] * 400 + VECTORS[400:].tolist())
    for i in range(3):
        part = pa.table({"v": vectors, "x": CLEAN.x})[400 * i : 400 * i + 400]
        pa.parquet.write_table(part, tmp_path / f"{i}.parquet")
    clean = SPREAD.copy()
    clean.iloc[:400, :3] = np.nan
    options = {"feature_weights": [1, 2]}
    booster = fit(client, dd.read_parquet(tmp_path, **reader), chunked(Y_OF_VECTORS), **options)
    assert_same_model(booster, oracle(clean, Y_OF_VECTORS), clean)


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ([[1, 2]] * 1199 + [[1]], "'v' .* lists of 1 and of 2 numbers"),
        ([[1, 2]] * 800 + [[1, 2, 3]] * 400, "'v' .* lists of 2 and of 3 numbers"),
        ([["a"]] * 1200, "'v' .* must hold a list of numbers"),
        ([[1, np.inf]] * 1200, "'v' .* infinite"),
    ],
)
def test_other_lists_are_refused(client, column, message):
    with pytest.raises(DataError, match=message):
        fit(client, lazy(CLEAN.assign(v=column), converts=False), chunked(Y))


def test_names_that_a_dmatrix_refuses(client):
    frame = CLEAN.set_axis(["price[€]", "x<3"], axis=1)
    dtrain = DaskQuantileDMatrix(client, lazy(frame), chunked(Y))
    first = dask_boost.train(client, {"monotone_constraints": {"x<3": -1}}, dtrain, 3)
    booster = dask_boost.train(client, {}, dtrain, 2, xgb_model=first)["booster"]
    expected = oracle(CLEAN, Y, {"monotone_constraints": {"x": -1}})
    assert booster.feature_names == ["price(€)", "x_lt_3"]
    assert_close(
        predicted(client, booster, lazy(frame.iloc[:, ::-1])), expected.inplace_predict(CLEAN)
    )
    shap = dask_boost.predict(client, booster, lazy(frame), pred_contribs=True, as_frame=True)
    assert list(shap.compute()) == [*frame, "bias"]


def test_columns_that_the_model_does_not_use_are_never_looked_at(client):
    def explode(column):
        raise AssertionError("It was computed.")

    odd = lazy(CLEAN.assign(z=1j, far=np.inf, mixed=[{}, 1] * 600), converts=False)
    odd = odd.assign(bomb=odd.x.map_partitions(explode, meta=("x", float)))
    model = DaskXGBRegressor(n_estimators=2).fit(lazy(CLEAN), Y, eval_set=[(odd, Y)])
    model.fit(odd, Y, xgb_model=model)
    matrix, expected = DaskQuantileDMatrix(client, odd, chunked(Y)), oracle(CLEAN, Y, rounds=4)
    expected = expected.inplace_predict(CLEAN)
    assert_close(model.predict(odd).compute(), expected)
    assert_close(model.predict(matrix.subset(odd.x > 3)).compute(), expected[CLEAN.x > 3])
    score = dask_boost.evaluate(client, model, matrix)["rmse"]
    assert_close(score, np.sqrt(np.mean((expected - Y) ** 2)))
    with pytest.raises(DataError, match="'z' of data has the unsupported dtype"):
        dask_boost.train(client, {}, matrix, 1)


def test_an_eval_set_can_be_trained_on_with_all_its_columns(client):
    narrow = DaskQuantileDMatrix(client, lazy(CLEAN[["x"]]), chunked(Y))
    wide = DaskQuantileDMatrix(client, lazy(CLEAN), chunked(Y))
    part = wide.subset(chunked(Y) > 0)
    dask_boost.train(client, {}, narrow, 1, evals=[(part, "v")])
    expected = oracle(CLEAN[Y > 0], Y[Y > 0])
    assert_same_model(dask_boost.train(client, {}, part, 5)["booster"], expected, CLEAN[Y > 0])


@pytest.mark.parametrize("dtype", ["int8", "int16", "int32", "int64", "uint8", "uint32", "Int16"])
def test_plain_xgboost_predicts_on_integer_categories(client, dtype):
    frame = CLEAN.assign(x=(CLEAN.x * 3 + 5).astype(dtype).astype("category"))
    booster = xgboost.Booster(model_file=fit(client, lazy(frame), chunked(Y)).save_raw())
    if dtype in ("uint32", "Int16") and xgboost.__version__.startswith(("3.2", "3.3")):
        served = frame.x.astype("int16" if dtype == "Int16" else "int64")  # Its own limits.
        served = frame.assign(x=served.astype("category"))
    else:
        served = frame
    assert_close(booster.inplace_predict(served), predicted(client, booster, lazy(frame)))
    continued = dask_boost.train(
        client, {}, DaskQuantileDMatrix(client, lazy(frame), chunked(Y)), 1, xgb_model=booster
    )
    assert_close(
        continued["booster"].inplace_predict(served), predicted(client, continued, lazy(frame))
    )


def test_the_documented_lines_serve_a_model_without_us(client):
    frame = pd.DataFrame(
        {
            "ordered": pd.to_datetime(17 * 10**8 + CLEAN.x, unit="s").dt.tz_localize("Asia/Tokyo"),
            "wait": pd.to_timedelta(CLEAN.index % 11, unit="h"),
            "price": OBJECTS.price.astype("string"),
            "paid": np.array([True, False, None])[CLEAN.index % 3],
            "city": np.array(["Lima", "Oslo", "Pune"])[CLEAN.index // 7 % 3],
            "embedding": list(VECTORS),
            "band": pd.cut(CLEAN.index % 13, 3),
            "age<30": CLEAN.index % 2,
        }
    )
    y = Y + Y_OF_VECTORS + CLEAN.index % 11 + 5 * (CLEAN.index % 3) + 9 * (frame.city == "Oslo")
    y += 7 * frame["age<30"] + 9 * frame.band.cat.codes
    model = DaskXGBRegressor(n_estimators=20).fit(frame, y)
    assert model.feature_importances_.all()
    assert model.feature_names_in_[-1] == "age<30"
    assert json.loads(model.get_booster().attr("dask_boost"))["origins"]
    scope = {"frame": frame.copy(), "json": json, "pd": pd, "booster": model.get_booster()}
    exec(documented_code("prediction.md", "epoch"), scope)
    assert_close(scope["predictions"], model.predict(frame))
