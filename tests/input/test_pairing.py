"""A row stays whole: its label, mask and prediction are its own, or the call is refused."""

import random

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import dask_boost
from dask_boost import DaskQuantileDMatrix, DataError
from tests.support import Tally, documented_code

pytestmark = pytest.mark.in_process

ROWS, FILES = 400, 4
PARAMS = {"eta": 1, "max_depth": 2, "lambda": 0}
RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "id": RNG.permutation(ROWS),
        "k": RNG.integers(0, 20, ROWS),
        "x": RNG.integers(0, 4, ROWS),
        **{f"other{i}": RNG.random(ROWS) for i in range(4)},
    }
).assign(y=lambda table: 10.0 * table.x)
LOOKUP = pd.DataFrame({"k": np.arange(20)[::-1], "z": np.arange(20.0)})


def in_any_order(partition):
    return partition.sample(frac=1).reset_index(drop=True)


def query(number):
    return in_any_order(TABLE[number::FILES])


def query_columns(number, columns=None):
    return query(number)[columns or list(TABLE)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("pairing")
    dd.from_pandas(TABLE, FILES).to_parquet(path, write_index=False)
    return path


@pytest.fixture(autouse=True)
def default_client(client):
    with client.as_current(), dask.config.set(scheduler=client):
        yield


def merged(frame, partitions=2, how="left"):
    return frame.merge(dd.from_pandas(LOOKUP, partitions), on="k", how=how).drop(columns="z")


def error_of(client, X, y, **options):
    with DaskQuantileDMatrix(client, X, y, **options) as matrix:
        out = dask_boost.train(client, PARAMS, matrix, 1, evals=[(matrix, "t")], verbose_eval=False)
    return out["history"]["t"]["rmse"][-1]


STEPS = {
    "filter": lambda frame: frame[frame.k != 3],
    "merge": merged,
    "lookup": lambda frame: merged(frame, 1),
    "right merge": lambda frame: merged(frame, 1, "right").dropna(),
    "outer merge": lambda frame: merged(frame, 1, "outer").dropna(),
    "sort": lambda frame: frame.sort_values("k"),
    "shuffle": lambda frame: frame.shuffle("k", ignore_index=True),
    "sample": lambda frame: frame.sample(frac=1, random_state=1),
    "repartition": lambda frame: frame.repartition(npartitions=3),
    "one partition": lambda frame: frame.repartition(npartitions=1),
    "set_index": lambda frame: frame.assign(key=frame.k).set_index("key"),
    "reset_index": lambda frame: frame.reset_index(drop=True),
    "persist": lambda frame: frame.persist(),
}


@pytest.mark.parametrize("seed", range(30))
def test_a_random_pipeline_is_learnt_or_refused(client, folder, seed):
    rng = random.Random(seed)
    meta = TABLE[:0]
    frame = rng.choice(
        [
            dd.read_parquet(folder),
            dd.from_pandas(TABLE, FILES),
            dd.from_map(query, range(FILES), meta=meta),
            dd.from_map(query_columns, range(FILES), meta=meta),
        ]
    )
    stages = [frame]
    names = rng.sample(sorted(STEPS), 3)
    if names == ["outer merge", "set_index", "shuffle"] and dask.__version__.startswith("2026.7."):
        pytest.skip("That version of Dask cannot compute this at all.")
    for name in names:
        stages.append(STEPS[name](stages[-1]))
    X, y = stages[-1][["x"]], rng.choice([*stages, stages[-1]]).y
    is_one_frame = y.expr.frame._name == stages[-1].expr._name
    as_arrays = [rng.random() < 0.3 for _ in "Xy"]
    X, y = (side.values if chosen else side for side, chosen in zip((X, y), as_arrays, strict=True))
    try:
        assert error_of(client, X, y) < 1e-3
    except DataError:
        assert any(as_arrays) or not is_one_frame


def test_a_label_or_a_weight_from_before_a_merge_is_refused(client, folder):
    table = dd.read_parquet(folder)
    after = merged(table)
    for X in (after[["x"]], after[["x"]].values, after[["x"]].persist()):
        with pytest.raises(DataError, match=r"and label does not.*from one frame"):
            error_of(client, X, table.y)
    with pytest.raises(DataError, match="and weight does not"):
        error_of(client, after[["x"]], after.y, weight=table.k)


def test_what_chooses_rows_from_before_a_merge_is_refused(client, folder):
    table = dd.read_parquet(folder)
    after, rows = merged(table), np.arange(ROWS)
    with DaskQuantileDMatrix(client, after[["x"]], after.y) as matrix:
        for mask in (table.x > 1, TABLE.x.to_numpy() > 1):
            with pytest.raises(DataError, match="and mask does not"):
                dask_boost.train(client, PARAMS, matrix.subset(mask), 1)
        for options in ({"groups": table.k}, {"folds": table.x}, {"folds": [(rows[9:], rows[:9])]}):
            with pytest.raises(DataError, match=f"and {min(options)} does not"):
                dask_boost.cv(client, PARAMS, matrix, 1, **options)


def test_margins_and_the_labels_of_a_score_from_before_a_merge_are_refused(client, folder):
    table = dd.read_parquet(folder)
    after = merged(table)
    model = dask_boost.DaskXGBRegressor(n_estimators=1, learning_rate=1, reg_lambda=0)
    model.fit(after[["x"]], after.y)
    assert model.score(after[["x"]], after.y) == pytest.approx(1)
    with pytest.raises(DataError, match="and y does not"):
        model.score(after[["x"]], table.y)
    with pytest.raises(DataError, match="and base_margin does not"):
        model.predict(after[["x"]], base_margin=table.y)


def one_frame(table):
    after = merged(table)
    return after[["x"]], after.y


def lookup_and_statistic(table):
    X = merged(table, 1)[["x", "k"]]
    return X.assign(k=X.k / table.k.nunique()), table.y


def indexed_apart(table):
    return table[["id", "x"]].set_index("id"), table[["id", "y"]].set_index("id").y


def persisted_together(table):
    return dask.persist(*one_frame(dd.from_pandas(TABLE, FILES)))


def persisted_apart(table):
    return [side.persist() for side in one_frame(dd.from_pandas(TABLE, FILES))]


def arrays_of_a_persisted_frame(table):
    after = merged(table).persist()
    return after[["x"]].values, after.y.values


def arrays_of_files(table):
    return table[["x", "k"]].values, table.y.values


def arrays_of_an_unstable_source(table):
    frame = dd.from_map(query, range(FILES), meta=TABLE[:0])
    return frame[["x"]].values, frame.y.values


def frame_and_array_of_an_unstable_source(table):
    frame = table.map_partitions(in_any_order, meta=TABLE[:0])
    return frame[["x"]], frame.y.values


def frame_and_array_of_delayed_queries(table):
    frame = dd.from_delayed([dask.delayed(query)(i) for i in range(FILES)], meta=TABLE[:0])
    return frame[["x"]], frame.y.values


def frame_and_array_through_lambdas_of_their_own(table):
    X = table[["x"]].map_partitions(lambda rows: rows + 1)
    return X, table.y.map_partitions(lambda rows: rows * 2).values


def one_partition_of_a_shuffle(table):
    after = merged(table, FILES).repartition(npartitions=1)
    return after[["x"]], after.y


@pytest.mark.parametrize(
    "pair",
    [
        one_frame,
        lookup_and_statistic,
        indexed_apart,
        persisted_together,
        persisted_apart,
        arrays_of_a_persisted_frame,
        arrays_of_files,
        arrays_of_an_unstable_source,
        frame_and_array_of_an_unstable_source,
        frame_and_array_of_delayed_queries,
        frame_and_array_through_lambdas_of_their_own,
        one_partition_of_a_shuffle,
    ],
)
def test_what_is_paired_rightly_is_not_refused(client, folder, pair):
    assert error_of(client, *pair(dd.read_parquet(folder))) < 1e-3


def test_constant_weights_go_with_any_order(client, folder):
    assert error_of(client, *one_frame(dd.read_parquet(folder)), weight=da.ones(ROWS)) < 1e-3


def test_the_largest_rows_do_not_go_with_the_labels_of_all(client, folder):
    table = dd.read_parquet(folder)
    with pytest.raises(DataError, match="and label does not"):
        error_of(client, table[["x", "id"]].nlargest(ROWS, "id").values, table.y.values)


def test_a_matrixs_predictions_assign_to_an_unstable_source(client):
    frame = dd.from_map(query, range(FILES), meta=TABLE[:0])
    with DaskQuantileDMatrix(client, frame[["x"]], frame.y) as matrix:
        out = dask_boost.train(client, PARAMS, matrix, 1)
        both = frame.assign(p=dask_boost.predict(client, out, matrix, as_frame=True)).compute()
    assert both.p.to_numpy() == pytest.approx(both.y, abs=1e-3)


def test_without_tuning_a_merges_folds_are_predicted_after_the_matrix_has_gone(client, folder):
    with dask.config.set({"optimization.tune.active": False}):
        after = merged(dd.read_parquet(folder), FILES)
        with DaskQuantileDMatrix(client, after[["x"]], after.y) as matrix:
            found = dask_boost.cv(client, PARAMS, matrix, 1, return_details=True)
        assert found["predictions"].compute().to_numpy() == pytest.approx(
            after.y.compute(), abs=1e-3
        )


def test_a_source_that_is_asked_twice_for_columns_is_refused(client):
    frame = dd.from_map(query_columns, range(FILES), meta=TABLE[:0])
    with pytest.raises(DataError, match="calls query_columns once for data and once for label"):
        error_of(client, frame[["x"]].values, frame.y.values)


def test_a_mask_in_memory_goes_with_a_persisted_merge(client, folder):
    after = merged(dd.read_parquet(folder)).persist()
    high = after.x.compute() > 1
    with DaskQuantileDMatrix(client, after[["x"]], after.y) as matrix:
        out = dask_boost.train(client, PARAMS, matrix, 1)
        for mask in (high, high.to_numpy()):
            assert dask_boost.predict(client, out, matrix.subset(mask)).compute().min() > 19
        with pytest.raises(DataError, match="and mask does not"):
            dask_boost.predict(client, out, matrix.subset(TABLE.x > 1))


def test_a_later_mask_of_an_unstable_source_chooses_its_own_rows_in_one_more_run(client, tmp_path):
    def counted_query(number):
        tally.add(number)
        return query(number)

    tally = Tally(tmp_path)
    frame = dd.from_map(counted_query, range(FILES), meta=TABLE[:0])
    with DaskQuantileDMatrix(client, frame[["x"]], frame.y) as matrix:
        out = dask_boost.train(client, PARAMS, matrix, 1)
        found = dask_boost.predict(client, out, matrix.subset(frame.x == 3)).compute()
    assert found == pytest.approx(np.full((TABLE.x == 3).sum(), 30))
    assert len(tally.items()) == 2 * FILES


def test_predictions_of_a_merge_are_refused_unless_they_can_be_placed(client, folder):
    after = merged(dd.read_parquet(folder))
    with DaskQuantileDMatrix(client, after.drop(columns="y"), after.y) as matrix:
        high = matrix.subset(after.x > 1)
        found = dask_boost.cv(client, PARAMS, matrix, 1, return_details=True)
        model = found["boosters"][0]
        for positional in (
            lambda: found["predictions"],
            lambda: dask_boost.predict(client, model, matrix),
            lambda: dask_boost.predict(client, model, high, as_frame=True),
            lambda: dask_boost.predict(client, model, after, pred_interactions=True),
        ):
            with pytest.raises(DataError, match="could not be put beside their rows"):
                positional()
        for data in (after, matrix):
            predicted = dask_boost.predict(client, model, data, as_frame=True)
            both = after.assign(predicted=predicted)[["y", "predicted"]].compute()
            assert both.predicted.to_numpy() == pytest.approx(both.y, abs=1e-3)


@pytest.mark.parametrize("step", ["filter", "merge", "repartition", "set_index"])
def test_the_manuals_recipe_for_out_of_fold_predictions(client, folder, step):
    df = STEPS[step](dd.read_parquet(folder)).rename(columns={"k": "customer"})
    data = DaskQuantileDMatrix(client, df[["x"]], df.y, keep=df[["y", "customer"]])
    names = {"dask_boost": dask_boost, "client": client, "params": PARAMS}
    names |= {"data": data, "kept": data.kept}
    exec(documented_code("validation.md", "return_details").replace("500", "1"), names)
    both = names["scored"].compute()
    assert both.predicted.to_numpy() == pytest.approx(both.y, abs=1e-3)

    df = df.persist()
    data = DaskQuantileDMatrix(client, df[["x"]], df.y)
    found = dask_boost.cv(client, PARAMS, data, 1, groups=df.customer, return_details=True)
    both = df.assign(predicted=found["predictions"].values)[["y", "predicted"]].compute()
    assert both.predicted.to_numpy() == pytest.approx(both.y, abs=1e-3)


def test_a_block_that_comes_out_in_another_order_is_not_predicted(client):
    frame = dd.from_map(query, range(FILES), meta=TABLE[:0])
    with DaskQuantileDMatrix(client, frame[["x"]], frame.y) as matrix:
        lazy = dask_boost.predict(client, dask_boost.train(client, PARAMS, matrix, 1), matrix)
    with pytest.raises(DataError, match="came out differently"):
        lazy.compute()
