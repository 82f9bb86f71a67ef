import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn import metrics

import dask_boost
from dask_boost import DaskQuantileDMatrix, DataError
from dask_boost._input.groups import group_column, group_index, number_groups
from dask_boost._steps.scoring.groups import deal_out
from tests.scoring.shops import FEATURES, ROWS, TABLE, matrix, model_of, predicted
from tests.support import Tally, assert_close, chunked, coarse_data, counted, oracle

FUNCTIONS = {
    "y": {"rmse": metrics.root_mean_squared_error, "mae": metrics.mean_absolute_error},
    "sold": {"auc": metrics.roc_auc_score, "logloss": metrics.log_loss},
    "size": {"mlogloss": metrics.log_loss},
}


def expected_scores(label, by, table=TABLE):
    def scores(rows):
        arguments = rows[label], predicted(label, rows)
        found = {name: f(*arguments, sample_weight=rows.w) for name, f in FUNCTIONS[label].items()}
        return pd.Series(found | {"rows": len(rows), "weight": rows.w.sum()})

    keys = [table[name].rename(f"by {name}") for name in by]
    return table.groupby(keys, dropna=False, observed=True).apply(scores)


@pytest.mark.filterwarnings("ignore:.*do not sum to one")
@pytest.mark.parametrize("label", FUNCTIONS)
def test_each_group_has_the_scores_of_scikit_learn(client, label):
    data = matrix(client, label, keep=dd.from_pandas(TABLE, 3).shop)
    names = list(FUNCTIONS[label])
    found = dask_boost.evaluate(client, model_of(label), data, metrics=names, by="shop")
    assert found.index[:-1].tolist() == [*"ABCDEFGH", "main"]
    assert (found.index.name, pd.isna(found.index[-1])) == ("shop", True)
    assert list(found) == [*names, "rows", "weight"]
    assert_close(found, expected_scores(label, ["shop"]))


def test_several_columns_on_a_subset_of_a_merge(client):
    regions = pd.DataFrame({"shop": [*"ABCDEFGH", "main"], "region": [*"NNNSSSWW", "N"]})
    lazy = dd.from_pandas(TABLE, 3).merge(dd.from_pandas(regions, 2), how="left")
    keep = lazy[["region", "sold", "a"]]
    data = DaskQuantileDMatrix(client, lazy[FEATURES], lazy.y, weight=lazy.w, keep=keep)
    kept, whole = data.kept, TABLE.merge(regions, how="left")
    subset = data.subset(kept.a > 0)
    expected = expected_scores("y", ["region", "sold"], whole[whole.a > 0])
    names = ["region", "sold"]
    for by in (kept[names], subset.kept[names], names):
        found = dask_boost.evaluate(client, model_of("y"), subset, metrics=["rmse", "mae"], by=by)
        assert found.index[:2].tolist() == [("N", False), ("N", True)]
        assert_close(found, expected)
    with pytest.raises(DataError, match="rows may be in different orders"):
        dask_boost.evaluate(client, model_of("y"), data, by=TABLE.shop)


def test_a_function_gets_each_groups_rows_whole_and_in_order_from_one_reading(client, tmp_path):
    def steps(predictions, rows):
        errors = predictions - rows.get_label() - rows.get_base_margin()
        return "steps", abs(np.diff(errors)).sum()

    (X, y), by = coarse_data(), np.minimum(np.arange(ROWS) % 10, 5)
    model, reads = oracle(X, y), Tally(tmp_path)
    data = DaskQuantileDMatrix(client, counted(X, reads), chunked(y), base_margin=chunked(X[:, 3]))
    errors = model.inplace_predict(X, base_margin=X[:, 3]) - y - X[:, 3]
    for column in (by, chunked(by, 450)):
        found = dask_boost.evaluate(client, model, data, custom_metric=steps, by=column)
        assert_close(found.steps, [abs(np.diff(errors[by == group])).sum() for group in range(6)])
    assert len(reads.items()) == 5


def test_queries_whose_rows_are_apart(client):
    (X, y), queries = coarse_data(), np.arange(ROWS) % 100
    grades, by = np.digitize(y, [-3, 3]), queries // 40
    order = np.argsort(queries, kind="stable")
    model = oracle(X[order], grades[order], {"objective": "rank:ndcg"}, 1, qid=queries[order])
    data = DaskQuantileDMatrix(client, chunked(X), chunked(grades), qid=chunked(queries))
    found = dask_boost.evaluate(client, model, data, by=by)
    for group, scores in found.iterrows():
        alone = dask_boost.evaluate(client, model, data.subset(by == group))
        assert scores.drop(["rows", "weight"]).to_dict() == pytest.approx(alone)
    with pytest.raises(DataError, match="by differs within a query"):
        dask_boost.evaluate(client, model, data, by=np.arange(ROWS) // 1500)


@pytest.mark.in_process
def test_labels_of_text_and_groups_in_a_list(client):
    table = TABLE.assign(sold=np.where(TABLE.sold, "yes", "no"))
    model = dask_boost.DaskXGBClassifier(n_estimators=2).fit(table[FEATURES], table.sold)
    data = matrix(client, "sold", table, keep=dd.from_pandas(table, 3).shop)
    found = dask_boost.evaluate(client, model, data, by="shop")
    assert_close(dask_boost.evaluate(client, model, data, by=table.shop.tolist()), found)
    with pytest.raises(ValueError, match="Rename the metric"):
        dask_boost.evaluate(client, model, data, by="shop", custom_metric=lambda *_: ("weight", 1))


@pytest.mark.in_process
def test_a_score_that_is_not_defined_is_nan(client):
    table = TABLE.assign(w=TABLE.w * (TABLE.a > 0))
    by = np.select([table.w == 0, table.sold], ["weightless", "sold"], "unsold")
    data, names = matrix(client, "sold", table), ["auc", "error"]
    found = dask_boost.evaluate(client, model_of("sold"), data, metrics=names, by=by)
    assert found.auc.isna().all()
    assert found.error.isna().tolist() == [False, False, True]


@pytest.mark.in_process
@pytest.mark.parametrize(
    ("by", "message"),
    [
        ("shop", "has not kept such a column"),
        (np.arange(5), "by has 5 rows"),
        (np.zeros((ROWS, 2)), "by has 2 columns"),
        (pd.Series([[1]] * ROWS), "by holds lists"),
        (np.arange(ROWS), "by has over 100 distinct values"),
    ],
)
def test_a_column_that_will_not_do_leaves_the_matrix_as_it_is(client, monkeypatch, by, message):
    if "over" in message and not client.cluster.processes:
        monkeypatch.setattr("dask_boost._input.groups.MOST_GROUPS", 100)
    elif "over" in message:
        pytest.skip("The limit is lowered only in this process.")
    data = matrix(client, "y")
    with pytest.raises(DataError, match=message):
        dask_boost.evaluate(client, model_of("y"), data, by=by)
    assert dask_boost.evaluate(client, model_of("y"), data)["rmse"] > 0


LEVELS = pd.CategoricalDtype(["low", "high", "unused"], ordered=True)
DAYS = pd.to_datetime(["2026-02-01", None, "2026-01-01", "2026-02-01"], utc=True)


@pytest.mark.parametrize(
    "column",
    [
        pd.Series([2**60 + 1, None, 2**60, 2**60 + 1], dtype="Int64"),
        pd.Series([2**60 + 1, None, 2**60, 2**60 + 1], dtype="int64[pyarrow]"),
        pd.Series([0.5, np.nan, -0.0, 0.5]),
        pd.Series(pd.arrays.ArrowExtensionArray(pa.array([0.5, np.nan, 0.25, 0.5]))),
        pd.Series([True, None, False, True], dtype="boolean"),
        pd.Series(["1", None, "01", "1"]),
        pd.Series(["high", None, "low", "high"], dtype=LEVELS),
        pd.Series(
            pd.arrays.ArrowExtensionArray(pa.array(["b", None, "a", "b"]).dictionary_encode())
        ),
        pd.Series(DAYS),
        pd.Series(DAYS.tz_localize(None).to_period("M")),
        pd.cut(pd.Series([11, np.nan, 3, 12]), [2, 10, 20]),
    ],
    ids=lambda column: str(column.dtype),
)
def test_groups_keep_their_values_and_order_whatever_the_partitions(column):
    source = group_column(column).source
    tables = (source.converter.table(part, "") for part in (column[:1], column[1:2], column[2:]))
    groups, places = number_groups(source.converter.convert(table, "") for table in tables)
    assert places.tolist() == [0, 1, 2, 0]
    index = group_index(source, groups).sort_values()
    assert index[:2].tolist() == column[[2, 0]].tolist()
    assert pd.isna(index[2])


@pytest.mark.parametrize("seed", range(20))
def test_no_rank_is_dealt_much_more_than_its_rows(seed):
    rng = np.random.default_rng(seed)
    sizes = np.sort(np.ceil(rng.pareto(1, rng.integers(1, 300))).astype(int) + 5)[::-1]
    inner = rng.choice(np.arange(1, sizes.sum()), rng.integers(0, 5), replace=False)
    starts = [0, *sorted(inner), sizes.sum()]
    firsts = deal_out(sizes, starts)
    assert firsts[-1] == len(sizes)
    dealt = np.diff(np.append(0, sizes.cumsum())[firsts])
    assert (dealt >= 0).all()
    assert (dealt <= 1.5 * np.diff(starts)).all()
