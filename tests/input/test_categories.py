import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xgboost

import dask_boost
from dask_boost import DaskQuantileDMatrix, DataError
from tests.support import assert_close, assert_same_model, chunked, fit, oracle

pytestmark = pytest.mark.in_process

LABELS = [f"city{i:02}" for i in range(12)]
RNG = np.random.default_rng(0)
# Sorted, so that no partition sees every city.
TEXT = pd.DataFrame({"city": np.sort(RNG.choice(LABELS, 3000)), "x": RNG.integers(0, 50, 3000)})
TEXT.loc[::11, "city"] = None
Y = (
    TEXT.city.map(dict(zip(LABELS, RNG.normal(size=12) * 5, strict=True))).fillna(9).to_numpy(float)
    + TEXT.x.to_numpy() / 10
)
CLEAN = TEXT.astype({"city": "category"})


def own_categories(part):
    return part.astype({"city": pd.CategoricalDtype(sorted(part.city.dropna().unique())[::-1])})


FORMS = {
    "strings": lambda: dd.from_pandas(TEXT, 5),
    "known": lambda: dd.from_pandas(CLEAN, 5),
    "unknown": lambda: dd.from_pandas(TEXT, 5).astype({"city": "category"}),
    "reversed in each partition": lambda: dd.from_pandas(TEXT, 5).map_partitions(
        own_categories, meta=CLEAN
    ),
}


@pytest.mark.parametrize("storage", ["memory", "disk"])
@pytest.mark.parametrize("form", FORMS)
def test_categories_are_unified(client, form, storage):
    booster, expected = fit(client, FORMS[form](), chunked(Y), storage=storage), oracle(CLEAN, Y)
    assert booster.feature_types == ["c", "int"]
    assert_same_model(booster, expected, CLEAN)
    assert_close(
        dask_boost.predict(client, booster, FORMS[form]()).compute(),
        expected.inplace_predict(CLEAN),
    )


@pytest.mark.parametrize("trainer", ["dask_boost", "xgboost"])
def test_prediction_recodes_and_matches_by_name(client, tmp_path, trainer):
    booster = (
        fit(client, FORMS["strings"](), chunked(Y)) if trainer == "dask_boost" else oracle(CLEAN, Y)
    )
    booster.save_model(tmp_path / "model.json")
    booster = xgboost.Booster(model_file=tmp_path / "model.json")
    expected = oracle(CLEAN, Y).inplace_predict(CLEAN)
    reordered = own_categories(TEXT)
    assert_close(booster.inplace_predict(reordered), expected)
    unseen = TEXT.fillna("Atlantis").assign(extra=pd.Timestamp(0))[["x", "extra", "city"]]
    for frame in (reordered, unseen):
        assert_close(
            dask_boost.predict(client, booster, dd.from_pandas(frame, 3)).compute(), expected
        )


@pytest.mark.parametrize(
    "labels",
    [
        [30, 10, 20],
        ["é", "è", "東京"],
        [True, False],
        [0.5, 1.0, 2.5],
        list(pd.interval_range(0, 3)),
    ],
    ids=str,
)
def test_labels_of_any_type(client, labels):
    codes = np.arange(600) % len(labels)
    frame = pd.DataFrame({"c": pd.Categorical.from_codes(codes, labels)})
    booster = fit(client, dd.from_pandas(frame, 3), chunked(codes), {"eta": 1, "lambda": 0})
    flipped = frame.assign(c=frame.c.cat.reorder_categories(labels[::-1]))
    assert_close(dask_boost.predict(client, booster, dd.from_pandas(flipped, 2)).compute(), codes)


def test_an_eval_set_is_recoded_and_matched_by_name(client):
    valid = own_categories(TEXT[2000:].fillna("Atlantis"))[["x", "city"]]
    dtrain = DaskQuantileDMatrix(client, FORMS["strings"](), chunked(Y))
    dvalid = DaskQuantileDMatrix(client, dd.from_pandas(valid, 1), chunked(Y[2000:]))
    out = dask_boost.train(client, {}, dtrain, 5, evals=[(dvalid, "valid")])
    errors = oracle(CLEAN, Y).inplace_predict(CLEAN[2000:]) - Y[2000:]
    assert_close(out["history"]["valid"]["rmse"][-1], np.sqrt(np.mean(errors**2)))


@pytest.mark.parametrize("trainer", ["dask_boost", "xgboost"])
def test_continued_training_keeps_the_models_codes(client, trainer):
    first = (
        fit(client, FORMS["known"](), chunked(Y)) if trainer == "dask_boost" else oracle(CLEAN, Y)
    )
    later = dd.from_pandas(own_categories(TEXT[1500:])[["x", "city"]], 2)
    out = dask_boost.train(
        client, {}, DaskQuantileDMatrix(client, later, chunked(Y[1500:])), 3, xgb_model=first
    )
    dtrain = xgboost.DMatrix(CLEAN[1500:], Y[1500:], enable_categorical=True)
    expected = xgboost.train({}, dtrain, 3, xgb_model=oracle(CLEAN, Y))
    assert_same_model(out["booster"], expected, CLEAN[1500:])


def test_codes_in_an_array(client):
    codes = np.column_stack([CLEAN.city.cat.codes.replace(-1, np.nan), CLEAN.x])
    booster = fit(client, chunked(codes), chunked(Y), feature_types=["c", "q"])
    expected = oracle(codes, Y, feature_types=["c", "q"])
    assert_same_model(booster, expected, codes)
    predicted = dask_boost.predict(client, booster, FORMS["known"]()).compute()
    assert_close(predicted, expected.inplace_predict(codes))
    with pytest.raises(DataError, match="unknown categories"):
        dask_boost.predict(client, booster, FORMS["unknown"]())
    numbered = CLEAN.assign(city=CLEAN.city.cat.rename_categories(range(5, 17)))
    with pytest.raises(DataError, match="their values or on their codes"):
        dask_boost.predict(client, booster, dd.from_pandas(numbered, 2))


def test_a_text_column_that_is_all_null(client):
    frame = TEXT.assign(city=pd.Series(pd.NA, TEXT.index, "string"))
    booster = fit(client, dd.from_pandas(frame, 2), chunked(Y))
    predicted = dask_boost.predict(client, booster, dd.from_pandas(TEXT, 2)).compute()
    assert_close(predicted, oracle(TEXT[["x"]], Y).inplace_predict(TEXT[["x"]]))


def test_ambiguous_columns_are_refused(client):
    parts = [TEXT[:1500], TEXT[1500:].assign(city=1.0)]
    mixed = dd.from_map(lambda i: parts[i], range(2), meta=CLEAN, enforce_metadata=False)
    with pytest.raises(DataError, match=r"'city' holds text .* and numbers in others"):
        fit(client, mixed, chunked(Y))
    with pytest.raises(DataError, match=r"'city'.*enable_categorical"):
        fit(client, FORMS["known"](), chunked(Y), enable_categorical=False)
    booster = oracle(CLEAN, Y)
    with pytest.raises(DataError, match="'city' holds numbers"):
        dask_boost.predict(client, booster, dd.from_pandas(parts[1], 1)).compute()
    with pytest.raises(DataError, match="'x' holds text"):
        dask_boost.predict(client, booster, dd.from_pandas(TEXT.assign(x="many"), 1)).compute()
