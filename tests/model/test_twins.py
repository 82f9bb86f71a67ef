"""Twin columns make XGBoost try the splits that it would try on a column with gaps."""

import numpy as np
import pytest
import xgboost

from dask_boost._binning.cuts import Cuts, summary_size
from dask_boost._binning.summary import summarise
from dask_boost._blocks.block import column_counts
from dask_boost._client.params import renumber_constraints
from dask_boost._model.categories import Categories
from dask_boost._model.column_map import ColumnMap, thresholds
from dask_boost._model.model_json import model_document, right_categories, tree_model
from dask_boost._model.schema import Schema
from dask_boost._model.twins import Twins
from dask_boost._planning.twins import choose_twins
from tests.support import assert_close

WIDTH = 7
PLAIN = Schema(WIDTH)
WITH_CATEGORIES = Schema(
    WIDTH,
    tuple("abcdefg"),
    ("float",) * 5 + ("c", "c"),
    {5: Categories(tuple("xy")), 6: Categories(tuple("klmnopqr"))},
)


def table(seed, rows=2000, values=40):
    """Gaps that tell of the label, in columns of every sign, and in an empty one."""
    rng = np.random.default_rng(seed)
    X = rng.integers(0, values, (rows, WIDTH)) + values * rng.integers(-2, 2, WIDTH) / 2
    X[:, 5:] = rng.integers(0, [2, 8], (rows, 2))
    y = np.sin(X / 3) @ rng.normal(size=WIDTH) + rng.normal(size=rows)
    gaps = rng.random(X.shape) < rng.permutation([0, 0, 0.01, 0.2, 0.5, 0.9, 1])
    X[gaps] = np.nan
    return X.astype(np.float32), y + gaps @ rng.normal(size=WIDTH)


def summary_of(X, max_bin=256):
    return summarise(X, None, summary_size(max_bin), 1)


def with_twins(X, schema=PLAIN, max_bin=256):
    """Chosen as if there were a thousand times the rows."""
    counts, rows = 1000 * column_counts(X), 1000 * len(X)
    twins = choose_twins(ColumnMap(schema), summary_of(X, max_bin), counts, rows, max_bin)
    return twins and ColumnMap(schema, np.arange(WIDTH), twins)


def cuts_of(X, column_map, max_bin=256):
    summary = summary_of(X, max_bin)
    return Cuts.from_summary(summary, max_bin, np.zeros(WIDTH), twins=column_map.twins)


def shard_of(X, y, column_map):
    reference = cuts_of(X, column_map).reference(column_map.of_shards.types)
    arguments = column_map.for_xgboost(X) | {"label": y, "enable_categorical": True}
    return xgboost.QuantileDMatrix(**arguments, ref=reference, nthread=1)


def as_matrix(X, column_map, y=None):
    return xgboost.DMatrix(X, y, feature_types=column_map.types, enable_categorical=True)


def train(X, y, column_map, params):
    """Return a model of the rows, and what it has predicted from the shard."""
    shard = shard_of(X, y, column_map)
    assert shard.num_nonmissing() == shard.num_row() * shard.num_col()
    booster = xgboost.train(renumber_constraints(params, column_map) | {"nthread": 1}, shard, 5)
    return column_map.twins.for_rows(booster), booster.predict(shard)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    "params",
    [
        {},
        {"max_depth": 9},
        {"max_leaves": 11},
        {"grow_policy": "lossguide", "max_leaves": 20, "max_depth": 0},
        {"monotone_constraints": "(1,-1,1,-1,0,1,-1)"},
        {"interaction_constraints": "[[0,1],[1,2,3]]"},
        {"objective": "reg:quantileerror", "quantile_alpha": [0.2, 0.7], "max_depth": 3},
    ],
    ids=str,
)
def test_the_training_rows_get_the_predictions_of_xgboost_alone(seed, params):
    X, y = table(seed)
    model, from_shard = train(X, y, with_twins(X), params)
    alone = xgboost.train(params | {"nthread": 1}, xgboost.QuantileDMatrix(X, y, nthread=1), 5)
    assert_close(model.inplace_predict(X), from_shard)
    assert_close(from_shard, alone.inplace_predict(X))


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("values", [40, 10**6])
@pytest.mark.parametrize("params", [{"max_cat_to_onehot": 1}, {"max_cat_to_onehot": 99}], ids=str)
def test_a_model_predicts_any_rows_alike_in_both_forms(seed, values, params):
    X, y = table(seed, values=values)
    column_map = with_twins(X, WITH_CATEGORIES)
    model, from_shard = train(X, y, column_map, params)
    assert_close(model.inplace_predict(X), from_shard)

    trees = tree_model(model_document(model))["trees"]
    for tree, node, codes in ((t, *item) for t in trees for item in right_categories(t).items()):
        assert max(codes) < len(WITH_CATEGORIES.categories[tree["split_indices"][node]].names)
    contributions = model.predict(as_matrix(X, column_map), pred_contribs=True)
    assert_close(contributions.sum(axis=1), from_shard)

    others = table(seed + 100, values=3 * values)[0]
    matrix = as_matrix(X, column_map, y)
    for booster in (model, xgboost.train(params | {"nthread": 1}, matrix, 5)):
        on_twins = column_map.for_shards(booster)
        back = column_map.twins.for_rows(on_twins)
        np.testing.assert_array_equal(back.inplace_predict(others), booster.inplace_predict(others))
    np.testing.assert_array_equal(
        column_map.for_shards(model).inplace_predict(column_map.twins.filled(others)),
        model.inplace_predict(others),
    )


@pytest.mark.parametrize("seed", range(4))
def test_vector_leaves(seed):
    X, y = table(seed)
    labels = np.column_stack([y, 9 * np.isnan(X[:, 5:]).sum(axis=1)])
    params = {"multi_strategy": "multi_output_tree", "max_cat_to_onehot": 99}
    has_categories = not xgboost.__version__.startswith("3.2.")
    column_map = with_twins(X, WITH_CATEGORIES if has_categories else PLAIN)
    model, from_shard = train(X, labels, column_map, params)
    assert_close(model.inplace_predict(X), from_shard)


def test_a_split_of_only_the_gaps_among_categories_can_be_saved():
    X = np.zeros((300, WIDTH), np.float32)
    X[:, 5] = np.tile([0, 1, np.nan], 100)
    y = np.isnan(X[:, 5])
    column_map = ColumnMap(WITH_CATEGORIES, np.arange(WIDTH), Twins(WIDTH, (), {5: 2}))
    model, _ = train(X, y, column_map, {"eta": 1, "max_depth": 1, "max_cat_to_onehot": 9})
    assert tree_model(model_document(model))["trees"][0]["categories"] == [0, 1]
    assert_close(xgboost.Booster(model_file=model.save_raw()).inplace_predict(X), y)


@pytest.mark.parametrize("max_bin", [16, 256])
@pytest.mark.parametrize("seed", range(4))
def test_a_twin_has_no_more_than_max_bin_bins(seed, max_bin):
    X, _ = table(seed, rows=20_000, values=10**6)
    cuts = cuts_of(X, with_twins(X, max_bin=max_bin), max_bin)
    offsets, _ = cuts.reference(None).get_quantile_cut()
    assert (np.diff(offsets) - 1).max() == max_bin


@pytest.mark.parametrize("seed", range(8))
def test_a_model_is_read_from_the_bins_only_if_that_is_right(seed):
    X, y = table(seed)
    column_map = with_twins(X)
    cuts = cuts_of(X, column_map)
    ours, _ = train(X, y, column_map, {})
    assert cuts.has_edges_at(thresholds(column_map.for_shards(ours)), column_map)
    params = {"monotone_constraints": "(1,1,1,1,1,1,1)", "max_depth": 2, "nthread": 1}
    foreign = xgboost.train(params, xgboost.DMatrix(X, y), 3)
    on_twins = column_map.for_shards(foreign)
    from_bins = on_twins.predict(shard_of(X, y, column_map))
    is_right = np.allclose(from_bins, foreign.inplace_predict(X), atol=1e-5)
    assert is_right or not cuts.has_edges_at(thresholds(on_twins), column_map)


def test_gaps_stay_where_hiding_them_gains_nothing_or_would_lose_a_split():
    X = np.tile(np.arange(1000, dtype=np.float32)[:, None] % 2, WIDTH)
    assert with_twins(X) is None
    X[0, 0] = X[0, 5] = np.nan
    assert with_twins(X, WITH_CATEGORIES).twins == Twins(WIDTH, (0,), {5: 2})
    assert choose_twins(ColumnMap(PLAIN), summary_of(X), column_counts(X), len(X), 256) is None
    assert with_twins(X, max_bin=8) is None
    assert with_twins(np.vstack([X, np.full(WIDTH, np.nan, np.float32)])) is None
    assert with_twins(X, Schema(WIDTH, types=WITH_CATEGORIES.types)) is None
    X[1, 0] = np.finfo(np.float32).max
    assert with_twins(X) is None
    for values, has_twins in [(255, True), (256, False), (257, True)]:
        X[1:, 0] = np.arange(999) % values
        assert bool(with_twins(X)) == has_twins
