"""A model carries what it needs to read its input, and gives one answer wherever it is asked."""

import io
import json

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xgboost

import dask_boost
from dask_boost import DaskQuantileDMatrix, DaskXGBClassifier, DaskXGBRegressor, DataError
from tests.support import assert_close, chunked, oracle

pytestmark = pytest.mark.in_process

ROW = np.arange(600)
EXACT = {"n_estimators": 1, "learning_rate": 1, "reg_lambda": 0, "max_cat_to_onehot": 10}
GAPS = pd.DataFrame({"x": np.where(ROW % 10 > 7, -999, ROW % 10), "y": ROW % 10 * 1.0})


def matrix(client, frame, **options):
    lazy = dd.from_pandas(frame, 2)
    return DaskQuantileDMatrix(client, lazy.drop(columns="y"), lazy.y, **options)


def predicted(client, model, data):
    return np.asarray(dask_boost.predict(client, model, data).compute())


def test_missing_goes_with_the_model(client, tmp_path):
    model = DaskXGBRegressor(missing=-999, n_estimators=5).fit(GAPS[["x"]], GAPS.y)
    expected = oracle(GAPS[["x"]], GAPS.y, missing=-999).inplace_predict(GAPS[["x"]], missing=-999)
    model.save_model(tmp_path / "model.json")
    (loaded := DaskXGBRegressor()).load_model(tmp_path / "model.json")
    stored = scipy.sparse.csr_matrix((GAPS.x, np.zeros(600), np.arange(601)), dtype=float)
    for rows in (GAPS, GAPS.astype(str), GAPS[["x"]].to_numpy(), stored):
        assert_close(loaded.predict(rows), expected)
    plain, booster = matrix(client, GAPS), loaded.get_booster()
    for asked in (model, loaded, booster):
        score = dask_boost.evaluate(client, asked, plain)["rmse"]
        assert_close(score, np.sqrt(np.mean((expected - GAPS.y) ** 2)))
    for data in (plain, dd.from_pandas(GAPS, 2)):
        assert_close(predicted(client, booster, data), expected)


def test_continuing_keeps_missing_or_learns_it(client):
    expected = oracle(GAPS[["x"]], GAPS.y, rounds=4, missing=-999)
    with_missing, plain = matrix(client, GAPS, missing=-999), matrix(client, GAPS)
    ours = dask_boost.train(client, {}, with_missing, 2)
    theirs = oracle(GAPS[["x"]], GAPS.y, rounds=2, missing=-999)
    for old, data in ((ours, plain), (theirs, with_missing)):
        new = dask_boost.train(client, {}, data, 2, xgb_model=old)
        assert_close(
            predicted(client, new, dd.from_pandas(GAPS, 2)),
            expected.inplace_predict(GAPS[["x"]], missing=-999),
        )
    with pytest.raises(DataError, match=r"missing=-1, and xgb_model .* missing=-999"):
        dask_boost.train(client, {}, matrix(client, GAPS, missing=-1), 1, xgb_model=ours)


@pytest.mark.parametrize("form", ["text", "integers", "sparse", "from XGBoost", "partitioned"])
def test_continuing_learns_new_categories_and_leaves_the_old_trees(client, form):
    def month(count, dtype):
        labels = [3, 100, None, 70_000, -5] if form == "integers" else ["D", "B", None, "A", "C"]
        shops = pd.Series(labels[:count], dtype=dtype if form == "integers" else object)
        frame = pd.DataFrame({"shop": shops.take(ROW % count).astype("category").array, "x": 1.0})
        frame = frame.astype({"x": "Sparse[float]"} if form == "sparse" else {})
        return frame.assign(y=np.array([0, 1, 4, 10, -10.0])[ROW % count])

    january, february = month(3, "Int8"), month(5, "Int32")
    params = {"eta": 0.7, "max_cat_to_onehot": 1 if form == "partitioned" else 10}
    if form == "from XGBoost":
        old = oracle(january[["shop", "x"]], january.y, params)
    else:
        old = dask_boost.train(client, params, matrix(client, january), 5)["booster"]
    data, lazy = matrix(client, february), dd.from_pandas(february, 2)
    before, saved = predicted(client, old, lazy), old.save_raw()
    out = dask_boost.train(client, params, data, 12, xgb_model=old, evals=[(data, "t")])
    new = xgboost.Booster(model_file=out["booster"].save_raw())
    assert predicted(client, new, lazy) == pytest.approx(february.y, abs=0.01)
    assert out["history"]["t"]["rmse"][-1] < 0.01
    assert_close(dask_boost.predict(client, new, lazy, iteration_range=(0, 5)).compute(), before)
    assert old.save_raw() == saved
    served = february[["shop", "x"]].astype({"x": float})
    if form == "integers":
        served["shop"] = served.shop.cat.rename_categories(np.int64)
    assert new.inplace_predict(served) == pytest.approx(february.y, abs=0.01)


LABELS = {
    "days": pd.to_datetime(["2026-01-01", "2026-02-01", "2026-03-01"]),
    "times": pd.to_datetime(["2026-01-01 10:00", "2026-01-01 10:01", "2026-03-01 00:00"], utc=True),
    "floats": [1.0, 1.5, 2.0],
    "float32": np.float32([0.1, 0.2, 0.7]),
    "long ids": 700_000_000_000_000_001 + np.arange(3),
    "unsigned ids": np.array([17, 15 * 10**18, 15 * 10**18 + 1], np.uint64),
    "with the missing value": [-1, 5, 7],
}


@pytest.mark.parametrize("case", LABELS)
def test_categories_that_are_values_are_served_from_any_file(client, case):
    frame = pd.DataFrame({"c": pd.Categorical(pd.Index(LABELS[case])[ROW % 3])})
    model, rows = DaskXGBRegressor(**EXACT, missing=-1).fit(frame, ROW % 3 * 10.0), frame[:3]
    for served in (
        rows,
        pd.read_csv(io.StringIO(rows.to_csv(index=False))),
        pd.read_csv(io.StringIO(rows.to_csv(index=False)), dtype=str),
        pd.DataFrame(json.loads(rows.to_json(orient="records", date_format="iso"))),
        pd.read_parquet(io.BytesIO(rows.to_parquet())),
    ):
        assert_close(model.predict(served), [0, 10, 20])
        assert_close(model.predict(served[2:]), [20])


def test_long_ids_stay_exact_beside_a_missing_one_or_are_refused(client):
    ids = pd.DataFrame({"c": LABELS["long ids"][ROW % 3]})
    model = DaskXGBRegressor(**EXACT, missing=-1).fit(ids.astype("category"), ROW % 3 * 10.0)
    assert_close(model.predict(pd.DataFrame({"c": [*ids.c[:3], -1]}))[:3], [0, 10, 20])
    with pytest.raises(DataError, match=r"'c' .* lost digits"):
        model.predict(ids.astype(float))


def test_a_day_in_another_spelling_is_refused(client):
    frame = pd.DataFrame({"c": pd.Categorical(LABELS["days"][ROW % 3])})
    model = DaskXGBRegressor(**EXACT).fit(frame, ROW % 3)
    with pytest.raises(DataError, match=r"'c' has the text '01/02/2026'.*to_datetime"):
        model.predict(pd.DataFrame({"c": ["01/02/2026"]}))


@pytest.mark.parametrize(
    ("first", "dtype"), [(30_100_200, "i8"), (30_100_200, "f8"), (2**63, "u8")]
)
def test_evaluate_tells_long_class_labels_apart(client, first, dtype):
    X, y = (ROW % 2)[:, None], (ROW % 2).astype(dtype) + np.array(first, dtype)
    model = DaskXGBClassifier(n_estimators=5).fit(X, y)
    data = DaskQuantileDMatrix(client, chunked(X), chunked(y))
    for rows in (data, data.subset(ROW > 100)):
        assert dask_boost.evaluate(client, model, rows, metrics="error") == {"error": 0}
