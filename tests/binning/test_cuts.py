import itertools

import numpy as np
import pytest
import xgboost

from dask_boost._binning import summary
from dask_boost._binning.cuts import Cuts, summary_size
from dask_boost._binning.summary import summarise
from dask_boost._blocks.sparse import from_dense

ROWS = 60_000
DISTRIBUTIONS = {
    "normal": lambda rng: rng.normal(size=ROWS),
    "sorted": lambda rng: np.sort(rng.normal(size=ROWS)),
    "skewed": lambda rng: rng.lognormal(0, 4, ROWS),
    "heavy-tailed": lambda rng: rng.standard_cauchy(ROWS),
    "offset": lambda rng: 1000 + rng.random(ROWS),
}


def leaves(values, weights, size, window):
    return [
        summary.Node(
            number,
            1,
            summarise(
                values[start : start + window],
                None if weights is None else weights[start : start + window],
                size,
            ),
        )
        for number, start in enumerate(range(0, len(values), window))
    ]


def cuts_of(values, weights=None, max_bin=256, window=5000, least=0):
    values = np.asarray(values, np.float32).reshape(len(values), -1)
    size = summary_size(max_bin)
    shares = least / np.maximum(1, (~np.isnan(values)).sum(axis=0))
    return Cuts.from_summary(
        summary.merge_all(leaves(values, weights, size, window), size), max_bin, shares
    )


def xgboost_cuts(matrix):
    offsets, values = matrix.get_quantile_cut()
    return [values[start:stop].tolist() for start, stop in itertools.pairwise(offsets)]


@pytest.mark.parametrize("seed", range(12))
def test_few_distinct_values_give_xgboosts_own_cuts(seed):
    rng = np.random.default_rng(seed)
    max_bin = int(rng.choice([2, 16, 256, 300]))
    columns = []
    for count in (1, 2, max_bin - 1, max_bin):
        distinct = rng.normal(size=count) * 10.0 ** rng.integers(-5, 5)
        column = rng.choice(distinct, 12_000, p=rng.dirichlet(np.full(count, 0.2)))
        column[rng.choice(12_000, count, replace=False)] = distinct
        columns.append(column)
    X = np.column_stack([*columns, np.where(rng.random(12_000) < 0.5, np.nan, columns[-1])])
    expected = xgboost_cuts(xgboost.QuantileDMatrix(X.astype(np.float32), max_bin=max_bin))
    assert xgboost_cuts(cuts_of(X, max_bin=max_bin).reference(None)) == expected


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("window", [500, 7000, ROWS])
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_bins_hold_about_equal_weight(name, window, weighted):
    rng = np.random.default_rng(1)
    values = DISTRIBUTIONS[name](rng).astype(np.float32)
    weights = np.where(values > np.median(values), 9, 1).astype("f4") if weighted else None
    edges = cuts_of(values, weights, window=window).column(0)
    assert (edges[0], edges[-1]) == (values.min(), values.max())
    assert len(edges) == 257
    shares = np.histogram(values, edges, weights=weights)[0]
    # A summary has four points a bin, so either edge of a bin can be a point or so out.
    assert shares.max() < 1.6 * shares.mean()
    assert shares.min() > 0.4 * shares.mean()


@pytest.mark.parametrize("max_bin", [2, 4, 256])
def test_xgboost_adopts_the_cuts(max_bin):
    cuts = cuts_of(np.random.default_rng(0).normal(size=20_000), max_bin=max_bin)
    (adopted,) = xgboost_cuts(cuts.reference(None))
    assert adopted[1:-1] == cuts.column(0)[1:-1].tolist()
    assert adopted[-1] > cuts.column(0)[-1]
    assert len(adopted) == max_bin + 1


@pytest.mark.parametrize("common", [0.3, 0.9, 0.99])
def test_a_common_value_takes_one_bin_and_leaves_the_rest(common):
    rng = np.random.default_rng(0)
    values = np.where(rng.random(ROWS) < common, 0, rng.normal(size=ROWS)).astype(np.float32)
    edges = cuts_of(values, window=ROWS // 2).column(0)
    assert len(edges) >= 250
    assert ((values > 0) & (values < edges[edges > 0][0])).mean() < 0.001
    assert 0 in edges


def test_empty_columns_zero_weights_and_signed_zeros():
    X = np.array([[np.nan, 0.0, 1], [np.nan, -0.0, 2], [np.nan, 0.0, 3]])
    cuts = cuts_of(X, np.zeros(3, np.float32), window=2)
    assert [cuts.column(i).tolist() for i in range(3)] == [[], [0], [1, 2, 3]]
    assert cuts_of(X[:, :1]).reference(None).num_col() == 1
    many = cuts_of(np.arange(9000), np.zeros(9000, np.float32)).column(0)
    assert (len(many), many[0], many[-1]) == (257, 0, 8999)


def test_a_column_does_not_depend_on_its_neighbours():
    X = np.random.default_rng(0).normal(size=(6000, 150))
    together = cuts_of(X, window=1500)
    for position in (0, 77, 149):
        alone = cuts_of(X[:, position], window=1500).column(0)
        # Sums run across columns, so rounding may move an edge to the next point.
        assert np.abs(np.searchsorted(alone, together.column(position)) - np.arange(257)).max() <= 1


@pytest.mark.parametrize("seed", range(8))
def test_who_summarises_which_windows_makes_no_difference(seed):
    rng = np.random.default_rng(seed)
    nodes = leaves(rng.normal(size=(rng.integers(1, 9000), 2)).astype("f4"), None, 64, 300)
    edges = [0, *sorted(rng.integers(0, len(nodes) + 1, 3)), len(nodes)]
    forests = [
        summary.merge_siblings(nodes[start:stop], 64) for start, stop in itertools.pairwise(edges)
    ]
    shared, alone = summary.merge_all(itertools.chain(*forests), 64), summary.merge_all(nodes, 64)
    np.testing.assert_array_equal(shared.values, alone.values)
    np.testing.assert_array_equal(shared.weights, alone.weights)


@pytest.mark.parametrize("weighted", [False, True])
def test_sparse_rows_have_the_summary_of_dense_ones(weighted):
    rng = np.random.default_rng(0)
    X = rng.integers(-300, 300, (4000, 90)).astype(np.float32)
    X[rng.random(X.shape) > np.linspace(0, 1, 90) ** 2] = np.nan
    weights = rng.integers(0, 4, 4000).astype(np.float32) if weighted else None
    dense, ours = summarise(X, weights, 2048), summarise(from_dense(X), weights, 2048)
    for name in ("offsets", "values", "weights"):
        np.testing.assert_array_equal(getattr(ours, name), getattr(dense, name))


@pytest.mark.parametrize("seed", range(6))
def test_bins_hold_the_least_number_of_values_and_cover_them_all(seed):
    rng = np.random.default_rng(seed)
    X = (rng.normal(rng.normal(0, 2, 60), 1, (900, 60)) ** 3).round(seed % 3).astype(np.float32)
    X[np.arange(900)[:, None] >= np.geomspace(1, 900, 60)] = np.nan
    adopted = xgboost_cuts(cuts_of(X, window=400, least=16).reference(None))
    for column, edges in zip(X.T, adopted, strict=True):
        values = column[~np.isnan(column)]
        assert edges[0] < values.min() <= values.max() < edges[-1]
        counts = np.histogram(values, edges)[0]
        # The greatest value may have taken a bin for itself.
        if len(counts) > 1 and edges[-2] == values.max():
            counts = [*counts[:-2], sum(counts[-2:])]
        assert min(counts) >= min(16, len(values))
        assert len(counts) >= min(len(values) // 64, len(set(values)) // 32)


def test_a_sample_gives_equal_bins_and_loses_no_rare_value():
    rng, rows = np.random.default_rng(0), 600_000
    few = rng.integers(0, 5, rows).astype(float)
    few[rng.choice(rows, 20)] = np.arange(10, 30)
    X = np.column_stack(
        [
            few,
            rng.standard_cauchy(rows),
            np.arange(rows) % 4 * 10 + rng.random(rows),  # Four sensors take turns.
            np.where(rng.random(rows) < np.linspace(0, 0.9, rows), np.nan, np.arange(rows)),
        ]
    ).astype(np.float32)
    size, windows = summary_size(256), np.split(X, 6)
    nodes = [summary.Node(i, 1, summarise(own, None, size, 4)) for i, own in enumerate(windows)]
    cuts = Cuts.from_summary(summary.merge_all(nodes, size), 256, np.zeros(4))
    assert cuts.column(0).tolist() == np.unique(few).tolist()
    for position in (1, 2, 3):
        values, edges = X[:, position][~np.isnan(X[:, position])], cuts.column(position)
        assert (edges[0], edges[-1]) == (values.min(), values.max())
        shares = np.histogram(values, edges)[0] * 256 / len(values)
        assert 0.4 < shares.min() <= shares.max() < 1.6
