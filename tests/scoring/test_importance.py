import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xgboost
from sklearn import inspection, metrics

import dask_boost
from dask_boost import DaskQuantileDMatrix, DataError
from dask_boost._model.rerun import Rerun
from dask_boost._steps.scoring.importance import destinations
from dask_boost._worker.memory import WorkerMemory
from tests.scoring.shops import FEATURES, TABLE, matrix, model_of, predicted
from tests.support import Tally, assert_close, chunked, coarse_data, counted, oracle

X, Y = coarse_data()


def losses(score, rows, features, repeats=2, seed=0):
    """The rise of a score when all of the model runs on rows that have the same permutations."""
    found = {}
    for name, columns in features.items():
        rises = []
        for repeat in range(repeats):
            givers = np.argsort(destinations(range(len(rows)), len(rows), seed, repeat))
            permuted = rows.copy()
            permuted[columns] = rows[columns].iloc[givers].set_axis(rows.index)
            rises.append(score(permuted) - score(rows))
        found[name] = np.mean(rises), np.std(rises)
    return np.array(list(found.values()))


@pytest.mark.filterwarnings("ignore:.*do not sum to one")
@pytest.mark.parametrize(
    ("label", "metric", "function", "sign"),
    [
        ("y", None, metrics.root_mean_squared_error, 1),
        ("sold", "auc", metrics.roc_auc_score, -1),
        ("size", None, metrics.log_loss, 1),
    ],
)
def test_the_loss_is_that_of_running_the_whole_model_again(client, label, metric, function, sign):
    def score(rows):
        return sign * function(TABLE[label], predicted(label, rows), sample_weight=TABLE.w)

    model, data = model_of(label), matrix(client, label)
    found = dask_boost.permutation_importance(client, model, data, metric=metric, n_repeats=2)
    assert (found.index.tolist(), list(found)) == (FEATURES, ["mean", "std"])
    assert_close(found, losses(score, TABLE, {name: [name] for name in FEATURES}))


def test_it_agrees_with_scikit_learn_on_sorted_rows_and_reads_the_source_once(client, tmp_path):
    order, reads = np.argsort(X[:, -1]), Tally(tmp_path)
    model = xgboost.XGBRegressor(n_estimators=8).fit(X, Y)
    data = DaskQuantileDMatrix(client, counted(X[order], reads), chunked(Y[order]))
    found = dask_boost.permutation_importance(client, model, data, n_repeats=20)
    options = {"scoring": "neg_root_mean_squared_error", "n_repeats": 20, "random_state": 0}
    expected = inspection.permutation_importance(model, X, Y, **options)
    assert (abs(found["mean"] - expected.importances_mean) < 1.5 * expected.importances_std).all()
    assert found.index.tolist() == list(range(6))
    assert len(reads.items()) == 5


def test_the_seed_decides_and_not_the_cluster_or_its_memory(client):
    def importance(seed=3, **options):
        data, features = matrix(client, "y", **options), {"a and b": ["b", "a"], "place": "city"}
        return dask_boost.permutation_importance(
            client, model_of("y"), data, features=features, n_repeats=3, seed=seed
        )

    def take_the_room():
        WorkerMemory.real_spare_bytes = WorkerMemory.spare_bytes
        WorkerMemory.spare_bytes = lambda self: 0

    def give_it_back():
        WorkerMemory.spare_bytes = WorkerMemory.real_spare_bytes

    def score(rows):
        return metrics.root_mean_squared_error(TABLE.y, predicted("y", rows), sample_weight=TABLE.w)

    one = list(client.nthreads())[:1]
    expected = losses(score, TABLE, {"a and b": ["a", "b"], "place": ["city"]}, 3, seed=3)
    assert_close(importance(partitions=7, workers=one), expected)
    assert abs(importance(seed=4) - expected).max(axis=None) > 1e-3
    client.run(take_the_room, workers=one)
    try:
        assert_close(importance(), expected)
    finally:
        client.run(give_it_back, workers=one)


@pytest.mark.parametrize(
    "params",
    [
        {"num_parallel_tree": 2, "subsample": 0.5, "gamma": 30},
        {"booster": "dart", "rate_drop": 0.5},
        {"booster": "gblinear"},
        {"multi_strategy": "multi_output_tree"},
    ],
    ids=lambda params: str(next(iter(params.items()))),
)
@pytest.mark.filterwarnings("ignore:.*dart")
def test_any_kind_of_model_with_offsets_on_a_subset(client, params):
    labels = np.column_stack([Y, X[:, 2]])
    model, offsets, chosen = oracle(X, labels, params), X[:, 3:5] / 9, X[:, 4] > -5
    rounds = (0, 0) if "booster" in params else (1, 4)

    def score(rows):
        given = xgboost.DMatrix(rows.to_numpy(), base_margin=offsets[chosen])
        return abs(model.predict(given, iteration_range=rounds) - labels[chosen]).mean()

    data = DaskQuantileDMatrix(client, chunked(X), chunked(labels), base_margin=chunked(offsets))
    found = dask_boost.permutation_importance(
        client, model, data.subset(chosen), metric="mae", n_repeats=2, iteration_range=rounds
    )
    assert_close(found, losses(score, pd.DataFrame(X[chosen]), {i: [i] for i in range(6)}))


def test_sparse_rows_with_empty_and_unused_columns(client):
    dense = np.zeros((len(X), 2000), np.float32)
    dense[:, ::400] = X[:, 1:] * (abs(X[:, 1:]) > 6)
    model = oracle(scipy.sparse.csr_matrix(dense), Y, {"max_depth": 2})

    def score(rows):
        found = model.inplace_predict(scipy.sparse.csr_matrix(rows.to_numpy()))
        return metrics.root_mean_squared_error(Y, found)

    rows = chunked(dense).map_blocks(scipy.sparse.csr_matrix)
    data = DaskQuantileDMatrix(client, rows, chunked(Y))
    found = dask_boost.permutation_importance(client, model, data, n_repeats=2)
    used = [int(name[1:]) for name in model.get_score()]
    assert_close(found.loc[used], losses(score, pd.DataFrame(dense), {i: [i] for i in used}))
    assert not found.drop(used).any(axis=None)
    unused = dask_boost.permutation_importance(client, model, data, features=[7])
    assert unused.to_dict("index") == {7: {"mean": 0, "std": 0}}


def test_rows_that_end_in_the_same_leaves_tie_whatever_they_were_before():
    flags = (X > 0).astype(np.float32)
    model = oracle(flags, Y + flags @ np.arange(6), {"max_depth": 1}, 60)
    rerun = Rerun.of(model, None, 1)
    part = rerun.part_on(np.array([4]))
    assert 0 < len(part) < 30
    whole, (rest,) = rerun.margins(None, flags, [part])
    assert_close(whole[:, 0], model.inplace_predict(flags))
    flags[:, 4] = flags[::-1, 4]
    again = rerun.trees(part).added_to(rest, flags)
    assert_close(again[:, 0], model.inplace_predict(flags))
    assert len(np.unique(again)) == len(np.unique(model.inplace_predict(flags)))


@pytest.mark.parametrize("total", [1, 2, 5, 1000, 70_001])
def test_every_row_gives_to_exactly_one(total):
    whole = destinations(range(total), total, 0, 0)
    assert np.array_equal(np.sort(whole), np.arange(total))
    assert np.array_equal(destinations(range(total // 2, total), total, 0, 0), whole[total // 2 :])


@pytest.mark.in_process
def test_a_function_must_say_which_way_is_better(client):
    def r2(predictions, rows):
        return "r2", metrics.r2_score(rows.get_label(), predictions)

    def importance(**options):
        return dask_boost.permutation_importance(client, model_of("y"), data, **options)

    data = matrix(client, "y")
    found = importance(custom_metric=r2, maximize=True, features="f", n_repeats=2)
    expected = losses(
        lambda rows: -metrics.r2_score(TABLE.y, predicted("y", rows)), TABLE, {"f": ["f"]}
    )
    assert_close(found, expected)
    with pytest.raises(ValueError, match="give maximize"):
        importance(custom_metric=r2)
    with pytest.raises(TypeError, match="Give one metric"):
        importance(metric=["rmse", "mae"])
    with pytest.raises(ValueError, match="n_repeats is 0"):
        importance(n_repeats=0)
    for features in (["A"], [["a", "b"]], {"none": []}, []):
        with pytest.raises(DataError, match="features"):
            importance(features=features)
