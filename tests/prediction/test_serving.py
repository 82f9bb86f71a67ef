"""Rows in memory, as a service has them, and the tools that a model is served and explained by."""

import datetime
import json
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xgboost

import dask_boost
from dask_boost import DaskQuantileDMatrix, DaskXGBClassifier, DaskXGBRegressor, DataError
from dask_boost._input.records import RecordEncoder, frame_of
from dask_boost._model.schema import Schema
from dask_boost._model.unseen import Unseen
from dask_boost._prediction.request import Prediction
from tests.support import assert_close, coarse_data, documented_code, oracle, wait_until

ROWS = 1200


def orders():
    rng = np.random.default_rng(0)
    seconds, first = rng.integers(0, 5000, ROWS), pd.Timestamp("2026-03-01")
    table = pd.DataFrame(
        {
            "price": np.where(rng.random(ROWS) < 0.2, np.nan, rng.integers(1, 400, ROWS) / 4),
            "items": rng.choice([-999, 1, 2, 3], ROWS),
            "paid": rng.random(ROWS) < 0.5,
            "city": rng.choice(["JFK", "LGA", "Zürich", None], ROWS),
            "month": pd.Categorical(rng.integers(1, 13, ROWS)),
            "seller": pd.Categorical(2**60 + rng.integers(0, 4, ROWS)),
            "day": first + pd.to_timedelta(rng.integers(0, 300, ROWS), "D"),
            "moment": (first + pd.to_timedelta(seconds, "s")).where(seconds % 9 > 0),
        }
    )
    risk = table.price.fillna(90) / 30 + (table.city == "LGA") + (table["items"] < 0) + table.paid
    risk += (
        seconds / 2000 + table.day.dt.month / 6 + table.seller.cat.codes + table.month.cat.codes % 2
    )
    return table, np.where(risk > risk.median(), "returned", "kept")


TABLE, LABELS = orders()
RECORDS = json.loads(TABLE.to_json(orient="records", date_format="iso"))


@pytest.fixture(scope="module")
def trained(shared_client):
    model = DaskXGBClassifier(n_estimators=12, max_depth=4, missing=-999)
    model.client = shared_client
    lazy = dd.from_pandas(TABLE.assign(label=LABELS), 3)
    model.fit(lazy[list(TABLE)], lazy.label)
    assert len(model.get_booster().get_score()) == TABLE.shape[1]
    shap = model.predict(lazy, pred_contribs=True)
    found = shared_client.compute([model.predict_proba(lazy), shap], sync=True)
    return model.get_booster().save_raw(), *found


@pytest.fixture
def model(trained):
    loaded = DaskXGBClassifier()
    loaded.load_model(trained[0])
    return loaded


@pytest.mark.cluster
class TestAModelWithDatesTextAndGaps:
    def test_json_gives_the_clusters_results(self, model, trained):
        _, probabilities, shap = trained
        assert np.array_equal(model.predict_proba(RECORDS), probabilities)
        assert_close(model.predict(RECORDS, pred_contribs=True), shap)
        for number, record in enumerate(RECORDS[:40]):
            one = slice(number, number + 1)
            shuffled = {"id": [1], **dict(reversed(record.items()))}
            for row in (record, [shuffled], pd.DataFrame([record]), TABLE[one]):
                assert np.array_equal(model.predict_proba(row), probabilities[one])
        assert model.predict(record).tolist() == [model.classes_[probabilities[one].argmax()]]
        named = model.predict(record, pred_contribs=True, as_frame=True)
        assert list(named) == [*TABLE, "bias"]
        assert_close(named, shap[one])
        assert_close(model.predict(record, pred_contribs=True), shap[one])
        assert model.apply(record).shape == (1, 12)
        assert model.predict_proba([]).shape == (0, 2)

    def test_one_row_takes_the_shortcut(self, model, monkeypatch):
        monkeypatch.delattr(Prediction, "locally")
        unseen = RECORDS[0] | {"city": "Lima", "month": 13, "price": None, "moment": None}
        for row in (RECORDS[0], unseen, pd.DataFrame([unseen]), TABLE[:3], RECORDS[:3]):
            assert model.predict_proba(row).shape[1] == 2

    def test_from_several_threads(self, model, trained):
        def answer(record):
            return np.append(model.predict_proba(record), model.predict(record, pred_contribs=True))

        with ThreadPoolExecutor(8) as threads:
            assert_close(list(threads.map(answer, RECORDS[:300])), np.hstack(trained[1:])[:300])
        assert np.array_equal(pickle.loads(pickle.dumps(model)).predict_proba(RECORDS), trained[1])

    @pytest.mark.parametrize(
        ("rows", "message"),
        [
            ({"price": 1}, "lacks 7 of the columns"),
            ([RECORDS[0], {"town": "JFK"} | dict(list(RECORDS[1].items())[:3])], "Row 1 lacks"),
            (RECORDS[0] | {"price": "cheap"}, "Column 'price' holds text"),
            (RECORDS[0] | {"price": 1e300}, "infinite"),
            (RECORDS[0] | {"day": 1772323200000}, "Column 'day' holds numbers"),
            (RECORDS[0] | {"day": "2026-02-30"}, "Column 'day'"),
            (RECORDS[0] | {"city": 7}, "Column 'city' holds numbers"),
            (RECORDS[0] | {"seller": float(2**60)}, "lost digits"),
            (TABLE[:1].assign(month=np.int8(3)), "cat.codes"),
        ],
    )
    def test_what_is_not_plain_is_refused(self, model, rows, message):
        with pytest.raises(DataError, match=message):
            model.predict(rows)

    def test_encode(self, model, trained, tmp_path):
        model.save_model(tmp_path / "model.json")
        numbers = dask_boost.encode(tmp_path / "model.json", pd.concat([TABLE, TABLE]))[:ROWS]
        assert (numbers.dtype, numbers.shape) == (np.float32, TABLE.shape)
        assert np.array_equal(model.get_booster().inplace_predict(numbers), trained[1][:, 1])
        assert np.array_equal(dask_boost.encode(model, RECORDS), numbers, equal_nan=True)
        with pytest.raises(TypeError, match="rows in memory"):
            dask_boost.encode(model, dd.from_pandas(TABLE, 2))

    def test_drift_is_told_with_examples(self, model):
        drifted = TABLE.assign(city=TABLE.city.str.lower().replace("lga", "LGA"))
        share = drifted.city.isin(["jfk", "zürich"]).mean()
        pattern = rf"'city' has .* not seen, in {share:.0%} of 2,400 rows.*'jfk'.*model has 'JFK'"
        with pytest.warns(UserWarning, match=pattern) as caught:
            model.predict(pd.concat([drifted, drifted]))
        assert [warning.filename for warning in caught] == [__file__]
        with pytest.warns(UserWarning, match="'city' has .* of 100 rows"):
            dask_boost.encode(model, drifted[:100])

    def test_drift_is_told_over_single_rows_and_a_rare_category_is_none(self, model):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for number, record in enumerate(RECORDS):
                gaps = {"city": "", "month": -999}
                model.predict(record | (gaps if number % 20 else {"city": "Lima"}))
            assert not caught
            for record in RECORDS[:300]:
                model.predict(record | {"city": "jfk"})
            assert len(caught) == 1
            for record in RECORDS:
                model.predict(record | {"city": "lga"})
        assert "'city' has categories that the model has not seen" in str(caught[-1].message)
        assert "Examples are 'lga'" in str(caught[-1].message)
        assert len(caught) == 2

    def test_drift_on_the_cluster(self, client, model):
        lazy = dd.from_pandas(TABLE.assign(city="jfk", label=LABELS), 3)
        data = DaskQuantileDMatrix(client, lazy[list(TABLE)], lazy.label)
        with pytest.warns(UserWarning, match="in 100% of a matrix's 1,200 rows") as caught:
            dask_boost.evaluate(client, model, data)
        assert [warning.filename for warning in caught] == [__file__]
        for rows in (lazy, data):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                dask_boost.predict(client, model, rows).compute()
                wait_until(lambda: caught)
            (warning,) = caught
            assert "in 100% of a partition's 400 rows. Examples are 'jfk'" in str(warning.message)


@pytest.mark.parametrize("working_set", [None, 0.5])
def test_an_eval_set_that_has_drifted(client, working_set):
    lazy = dd.from_pandas(TABLE.assign(y=LABELS == "kept"), 2)
    dtrain = DaskQuantileDMatrix(client, lazy[["price", "city"]], lazy.y)
    dvalid = DaskQuantileDMatrix(client, lazy[["price"]].assign(city="jfk"), lazy.y)
    options = {"evals": [(dvalid, "valid")], "working_set": working_set, "verbose_eval": False}
    with pytest.warns(UserWarning, match="in 100% of a matrix's 1,200 rows") as caught:
        dask_boost.train(client, {}, dtrain, 3, **options)
    assert len(caught) == 1


@pytest.mark.faults
def test_shap_onnx_and_mlflow_agree_with_predict(model, trained, tmp_path, monkeypatch):
    pytest.importorskip("shap")
    monkeypatch.chdir(tmp_path)
    _, probabilities, shap_values = trained
    scope = {"dask_boost": dask_boost, "model": model, "rows": RECORDS}
    exec(documented_code("serving.md", "best_iteration"), scope)
    exec(documented_code("serving.md", "TreeExplainer"), scope)
    assert_close(scope["explanation"].values, shap_values[:, :-1])
    assert scope["explanation"].feature_names == list(TABLE)
    exec(documented_code("serving.md", "onnxruntime"), scope)
    assert_close(scope["probabilities"], probabilities)
    exec(documented_code("serving.md", "mlflow"), scope)
    for rows in (TABLE, pd.DataFrame(RECORDS), RECORDS):
        assert np.array_equal(scope["served"].predict(rows), probabilities)


@pytest.mark.in_process
def test_predict_takes_an_estimator_or_a_path(client, tmp_path):
    X, y = coarse_data(500)
    X[::3, -1], lazy = 7, dd.from_pandas(pd.DataFrame(X).add_prefix("x"), 2)
    frame = lazy.compute()
    model = xgboost.XGBClassifier(n_estimators=40, early_stopping_rounds=2, missing=7)
    model.fit(frame[:250], y[:250] > 0, eval_set=[(frame[250:], y[250:] > 0)], verbose=False)
    assert model.best_iteration < 37
    for function in (dask_boost.predict, dask_boost.inplace_predict):
        assert_close(function(client, model, lazy).compute(), model.predict_proba(frame)[:, 1])
    model.save_model(path := tmp_path / "model.ubj")
    for saved in (path, str(path), f"file://{path}"):
        found = dask_boost.predict(client, saved, lazy).compute()
        assert_close(found, model.get_booster().inplace_predict(frame))
    with pytest.raises(DataError, match="The estimator has missing=7"):
        dask_boost.predict(client, model, DaskQuantileDMatrix(client, lazy))


def test_another_model_in_the_same_estimator_or_booster():
    X, y = coarse_data(300, 2)
    tables = pd.DataFrame(X, columns=["a", "b"]), pd.DataFrame(X, columns=["b", "a"])
    first, second = (oracle(table, y) for table in tables)
    model, row = DaskXGBRegressor(), {"a": 5.0, "b": -5.0}
    model.load_model(first)
    assert model.predict(row) == first.inplace_predict([[5.0, -5.0]])
    assert model.predict(row, iteration_range=[0, 1]) == first[:1].inplace_predict([[5.0, -5.0]])
    model.get_booster().load_model(second.save_raw())
    assert model.predict(row) == second.inplace_predict([[-5.0, 5.0]])
    model.set_params(missing=5)
    assert model.predict(row) == second.inplace_predict([[-5.0, np.nan]])
    model.load_model(oracle(X, y))
    with pytest.raises(DataError, match="no names to look up"):
        model.predict(row)


def test_encode_keeps_sparse_rows_sparse():
    X, y = coarse_data(300)
    rows = scipy.sparse.csr_matrix(X * (X > 5))
    encoded = dask_boost.encode(oracle(rows, y), rows)
    assert (encoded.format, encoded.nnz, (encoded != rows).nnz) == ("csr", rows.nnz, 0)


VALUES = [
    *(None, np.nan, pd.NA, pd.NaT, "", "null", True, False, 0, 1, 2, 13, -999, 2.0, 0.1, 1e39),
    *(2**60, 2**24 + 1, np.inf, np.float32(0.1), np.int8(1), Decimal("2.5"), b"a", {}, [1]),
    *("a", "A", "2", "02", "2.0", " 3.5", "1e3", "inf", "true", "-999", "1,5", "2026-02-30"),
    *("2026-03-01", "2026-03-01T10:00:00.123456Z", "2026-03-01 00:00:00.1234567 UTC", "1.3.2026"),
    *(
        "2026-03-01T10:00+02",
        "2026-03-01T10:00:07-0330",
        "1970-01-01",
        "1 days 02:00:00",
        "P-1DT2H0M1.5S",
        "2:00:00",
    ),
    *(pd.Timestamp("2026-03-01 00:00:01.5", tz="Asia/Tokyo"), datetime.date(2026, 3, 1)),
    *(datetime.datetime(2026, 3, 1, 5), datetime.timedelta(hours=2), pd.Timedelta(1500, "ms")),
    *([1, 2.5], [None, 0], [1, 2, 3], ["1", "2"], (1, 2), "[1, 2]"),
]
CATEGORIES = {
    "words": ["a", "2"],
    "months": ["1", "2"],
    "fractions": ["0.1", "2"],
    "flags": ["False", "True"],
    "days": ["2026-03-01 00:00:00"],
    "ids": [str(2**60)],
}
COLUMNS = {
    "numbers": {},
    "lists": {},
    "dates": {"dates": [0]},
    "close dates": {"dates": [0], "origins": [[0, 1772323200]]},
    "durations": {"durations": [0]},
    **{
        name: {"categories": [{"column": 0, "labels": labels, "integer": False}]}
        for name, labels in CATEGORIES.items()
    },
}


@pytest.mark.parametrize("column", COLUMNS)
def test_the_shortcut_gives_what_the_general_way_does_or_gives_up(column):
    names = ["x_0", "x_1"] if column == "lists" else ["x"]
    booster = oracle(pd.DataFrame(0, [0], names), [0], rounds=1)
    record = {"version": 3, "missing": -999, "missing_zeros": [[0, 1]]} | COLUMNS[column]
    booster.set_attr(dask_boost=json.dumps(record))
    schema, taken = Schema.from_booster(booster), 0
    shortcut = RecordEncoder(schema, -999)
    general = Prediction(booster, {}, None, validate_features=True, device=None)
    pairs = np.random.default_rng(0).integers(0, len(VALUES), (300, 2))
    for values in [*([value] for value in VALUES), *([VALUES[i], VALUES[j]] for i, j in pairs)]:
        for rows in ([{"x": value} for value in values], pd.DataFrame({"x": values})):
            quick_tally, tally = Unseen(), Unseen()
            found = shortcut.encode(rows, quick_tally)
            if found is not None:
                table = frame_of(rows, schema) if isinstance(rows, list) else rows
                np.testing.assert_array_equal(found, general.encoded(table, tally), repr(rows))
                assert quick_tally == tally, repr(rows)
                taken += 1
    assert taken >= 6
