"""Views with other labels, weights, margins, bounds and columns."""

import dask
import dask.array as da
import numpy as np
import pytest
import xgboost

import dask_boost
from dask_boost import DaskDMatrix, DaskQuantileDMatrix, DataError
from tests.containers import random_csr
from tests.support import (
    Tally,
    assert_close,
    assert_same_model,
    chunked,
    coarse_data,
    on_workers,
    oracle,
    spill_files,
    wait_until,
)
from tests.table.orders import (
    FEATURES,
    TABLE,
    assert_identical,
    assert_trained_on,
    encoded,
    in_order_of,
    lazy,
    matrix,
    merged,
    train,
)

LOGISTIC = {"objective": "binary:logistic"}


def shards(client):
    return {worker: state["shards"] for worker, state in on_workers(client).items()}


@pytest.mark.parametrize("storage", ["memory", "disk"])
def test_other_fields_bin_nothing_and_leave_nothing_behind(client, tmp_path, storage):
    tally = Tally(tmp_path)
    data = matrix(client, lazy(tally=tally), storage=storage)
    first, kept = train(client, data), data.kept
    before, files = shards(client), sorted(spill_files(client))

    out = train(client, data.view(label=kept.clicked, weight=kept.w), LOGISTIC)
    assert_trained_on(out, TABLE, "clicked", LOGISTIC, weight=TABLE.w)
    assert "binning" not in out["report"].seconds
    out = train(client, data.view(base_margin=kept.w))
    assert_trained_on(out, TABLE, base_margin=TABLE.w)
    out = train(client, data.view(label=kept[["clicked", "w"]]))
    assert_trained_on(out, TABLE, ["clicked", "w"])
    bounds = {"label_lower_bound": "w", "label_upper_bound": "month"}
    survival = {"objective": "survival:aft"}
    out = train(client, data.view(**{f: kept[c] + len(c) for f, c in bounds.items()}), survival)
    assert_trained_on(
        out, TABLE, "y", survival, **{f: TABLE[c] + len(c) for f, c in bounds.items()}
    )

    assert_identical(train(client, data), first)
    assert (shards(client), len(tally.items())) == (before, 3)
    wait_until(lambda: sorted(spill_files(client)) == files)


def test_views_and_subsets_in_either_order(client):
    data = matrix(client, merged(lazy()))
    kept, rows, columns = data.kept, in_order_of(data), ["city", "a"]
    past = data.subset(kept.month <= 9)
    gappy = kept.clicked.where(kept.month <= 9)
    ways = [
        data.view(label=gappy, columns=columns).subset(kept.month <= 9),
        past.view(label=kept.clicked).view(columns=columns),
        past.view(label=past.kept.clicked, columns=columns),
    ]
    for view in ways:
        assert_trained_on(train(client, view), rows[rows.month <= 9], "clicked", columns=columns)
        assert (view.num_col(), view.num_row()) == (2, (rows.month <= 9).sum())
    early = ways[2].subset(past.kept.month > 3)
    out = train(client, early)
    assert_trained_on(out, rows[rows.month.between(4, 9)], "clicked", columns=columns)
    with pytest.raises(DataError, match=r"label \(of the view\) has a NaN"):
        train(client, data.view(label=gappy))
    assert_trained_on(train(client, data), rows)


def test_a_view_serves_wherever_a_matrix_does(client, tmp_path):
    data, columns = matrix(client, lazy()), ["f", "a"]
    kept = data.kept
    clicks = data.view(label=kept.clicked, columns=columns)
    others = {"weighted": {"weight": kept.w}, "shifted": {"base_margin": kept.w}}
    evals = [(clicks.view(**fields), name) for name, fields in others.items()]
    options = {"evals": [(clicks, "plain"), *evals], "checkpoint": tmp_path}
    assert dask_boost.plan(client, LOGISTIC, clicks).fits
    out = train(client, clicks, LOGISTIC, **options)
    references = {"plain": {}, "weighted": {"weight": TABLE.w}, "shifted": {"base_margin": TABLE.w}}
    for (view, name), fields in zip(options["evals"], references.values(), strict=True):
        whole = xgboost.DMatrix(TABLE[columns], TABLE.clicked, **fields)
        score = float(out["booster"].eval(whole).rpartition(":")[2])
        assert_close(out["history"][name]["logloss"][-1], score)
        assert_close(dask_boost.evaluate(client, out, view)["logloss"], score)
        assert_close(dask_boost.predict(client, out, view).compute(), out["booster"].predict(whole))
    assert_close(
        dask_boost.predict(client, out, data).compute(),
        out["booster"].inplace_predict(TABLE[columns]),
    )
    with pytest.raises(DataError, match="the label of dtrain differs"):
        train(client, clicks.view(label=1 - kept.clicked), LOGISTIC, **options)
    with pytest.raises(DataError, match="lacks 1 of the columns"):
        dask_boost.predict(client, out, clicks.view(columns=["a"]))

    more = train(client, clicks, LOGISTIC, xgb_model=out)
    expected = oracle(TABLE[columns], TABLE.clicked, LOGISTIC, rounds=10)
    assert_same_model(more["booster"], expected, TABLE[columns])
    alone = DaskQuantileDMatrix(client, lazy()[columns], lazy().clicked)
    tables = [dask_boost.cv(client, LOGISTIC, m, 2, stratified=True) for m in (clicks, alone)]
    assert_close(*tables)
    sampled = [train(client, m, LOGISTIC, working_set=0.5)["booster"] for m in (clicks, alone)]
    assert_same_model(*sampled, TABLE[columns])


def test_a_view_has_its_parents_cuts_whichever_comes_first(client):
    rng = np.random.default_rng(0)
    X = rng.lognormal(size=(4000, 3)).astype(np.float32)
    y, weights = X[:, 0] + X[:, 2], X[:, 0] ** 2
    models = []
    for is_parent_first in (True, False):
        data = DaskQuantileDMatrix(client, chunked(X), chunked(y), max_bin=16)
        if is_parent_first:
            train(client, data)
        train(client, data.view(columns=[1, 0]))
        models.append(train(client, data.view(weight=chunked(weights), columns=[2, 0])))
    assert_identical(*models)
    train(client, data)
    cuts = data._dataset.cache.shard_format.cuts
    splits = models[0]["booster"].trees_to_dataframe().dropna(subset="Split")
    for feature, column in (("f0", 2), ("f1", 0)):
        values = splits.Split[splits.Feature == feature].astype(np.float32)
        assert len(values)
        assert np.isin(values, cuts.column(column)).all()


def test_sparse_data(client):
    X, _ = random_csr(900, 40, 8)
    X.data[:] = np.ceil(3 * X.data)
    y, columns = X[:, [7]].toarray()[:, 0] - X[:, [30]].toarray()[:, 0], [30, 2, 7]
    features = da.from_array(X, (300, -1), asarray=False)
    view = DaskQuantileDMatrix(client, features, chunked(y * 0)).view(label=y, columns=columns)
    out = train(client, view)
    chosen = X[:, columns].sorted_indices()
    assert_same_model(out["booster"], oracle(chosen, y), chosen)
    assert_close(
        dask_boost.predict(client, out, view).compute(), out["booster"].inplace_predict(chosen)
    )


def test_a_raw_matrix_is_sketched_again_only_for_other_weights(client):
    data = matrix(client, lazy(), DaskDMatrix)
    train(client, data)
    out = train(client, data.view(label=data.kept.clicked))
    assert "binning" not in out["report"].seconds
    assert_trained_on(out, TABLE, "clicked")
    out = train(client, data.view(weight=data.kept.w))
    assert "binning" in out["report"].seconds
    assert_trained_on(out, TABLE, weight=TABLE.w)


def test_queries_whose_rows_are_apart(client, tmp_path):
    tally, ranking = Tally(tmp_path), {"objective": "rank:pairwise"}
    table = merged(lazy(tally=tally))
    data = matrix(client, table, label="month", qid=table["query"])
    train(client, data, ranking)
    kept, rows = data.kept, in_order_of(data)
    some = data.subset(kept["query"] < 30)
    for view in (some.view(label=kept.clicked), some.view(label=some.kept.clicked)):
        out = train(client, view, ranking)
        chosen = rows[rows["query"] < 30].sort_values("query", kind="stable")
        assert_trained_on(out, chosen, "clicked", ranking, qid=chosen["query"])
    scored = kept.assign(p=dask_boost.predict(client, out, data, as_frame=True)).compute()
    assert_close(scored.p, out["booster"].inplace_predict(encoded(rows)))
    assert len(tally.items()) == 3


@pytest.mark.in_process
def test_lists_feature_weights_and_columns_that_no_model_could_use(client):
    frame = TABLE.assign(pair=[[a, 1.0] for a in TABLE.a], zip=[f"0{m}" for m in TABLE.month])
    with dask.config.set({"dataframe.convert-string": False}):
        table = lazy(frame)
    data = DaskQuantileDMatrix(
        client, table[["zip", "pair", "f"]], table.y, feature_weights=[1, 0, 1]
    )
    params = {"colsample_bytree": 0.34}
    booster = train(client, data.view(columns=["f", "pair"]), params)["booster"]
    assert booster.feature_names == ["f", "pair_0", "pair_1"]
    assert list(booster.get_score()) == ["f"]
    with pytest.raises(DataError, match="'zip' holds text that looks like numbers"):
        train(client, data)


@pytest.mark.in_process
def test_the_columns_of_a_ref(client):
    reference = matrix(client, lazy())
    table, columns = lazy(TABLE[:700]), ["f", "city"]
    own = DaskQuantileDMatrix(client, table[FEATURES[::-1]], table.y, ref=reference)
    taken = DaskQuantileDMatrix(
        client, table[columns], table.y, ref=reference.view(columns=columns)
    )
    for data in (own.view(columns=columns), taken):
        assert_trained_on(train(client, data), TABLE[:700], columns=columns)


@pytest.mark.in_process
def test_bad_arguments(client):
    data, (X, y) = matrix(client, lazy()), map(chunked, coarse_data(100))
    for columns in (["id"], [0], ["a", "a"], []):
        with pytest.raises(DataError, match="columns"):
            data.view(columns=columns)
    with pytest.raises(DataError, match="none of the matrix's 1 features"):
        data.view(columns=["a"]).view(columns=["b"])
    with pytest.raises(DataError, match="numbers from 0"):
        DaskQuantileDMatrix(client, X, y).view(columns=[6])
    with pytest.raises(TypeError, match="Give a list"):
        data.view(columns="a")
    text = data.view(label=lazy().city)
    assert_trained_on(train(client, data), TABLE)  # That has loaded the view's label too.
    with pytest.raises(DataError, match="holds text"):
        train(client, text)
    with pytest.raises(DataError, match="label has 100 rows, and the matrix has 1,500"):
        train(client, data.view(label=lazy(TABLE[:100]).y))
    text.close()
    with pytest.raises(DataError, match="is closed"):
        train(client, text)
