import numpy as np
import pytest
import scipy.sparse

from dask_boost._blocks.block import even_slices, rebatch, sparse_slices, words_in
from dask_boost._blocks.column_set import ColumnSet


@pytest.mark.parametrize("seed", range(10))
def test_rebatching_keeps_every_row_in_order(seed):
    rng = np.random.default_rng(seed)
    rows, size = np.arange(rng.integers(1, 200)), int(rng.integers(1, 50))
    batches = list(rebatch(np.split(rows, np.sort(rng.integers(0, len(rows), 9))), size))
    np.testing.assert_array_equal(np.concatenate(batches), rows)
    assert all(len(batch) == size for batch in batches[:-1])
    slices = [rows[start:stop] for start, stop in even_slices(len(rows), size)]
    np.testing.assert_array_equal(np.concatenate(slices), rows)
    assert max(map(len, slices)) <= size


def test_an_array_that_is_large_enough_is_passed_on_without_a_copy():
    arrays = np.split(np.arange(37), [7, 15, 17, 19, 24])
    batches = list(rebatch(arrays, 10, enough=5))
    assert list(map(len, batches)) == [7, 8, 9, 10, 3]
    assert all(map(np.shares_memory, batches[:2], arrays))
    np.testing.assert_array_equal(np.concatenate(batches), np.arange(37))


@pytest.mark.parametrize("seed", range(20))
def test_sparse_batches_do_not_depend_on_how_rows_arrive(seed):
    rng = np.random.default_rng(seed)
    dense = rng.random((150, 30)) * (rng.random((150, 30)) < rng.random((150, 1)) ** 4)
    csr, words, period = scipy.sparse.csr_array(dense), rng.integers(5, 200), rng.integers(1, 60)
    pieces = [csr[start:stop] for start, stop in sparse_slices(csr, rng.integers(1, 300))]
    batches = list(rebatch(pieces, words, period))
    np.testing.assert_array_equal(scipy.sparse.vstack(batches).toarray(), dense)
    lengths = [batch.shape[0] for batch in batches]
    assert lengths == [batch.shape[0] for batch in rebatch([csr], words, period)]
    assert set(range(period, 150, period)) <= set(np.cumsum(lengths))
    assert all(words_in(batch) <= words or batch.shape[0] == 1 for batch in batches)


@pytest.mark.parametrize("seed", range(10))
def test_column_sets_behave_as_sets(seed):
    rng = np.random.default_rng(seed)
    ours, theirs = (set(np.flatnonzero(rng.random(40) < rng.random()).tolist()) for _ in "ab")
    one, other = ColumnSet.from_positions(ours), ColumnSet.from_positions(theirs)
    assert one.positions.tolist() == sorted(ours)
    assert one.holds(np.arange(45)).tolist() == [column in ours for column in range(45)]
    assert one - other == ColumnSet.from_positions(ours - theirs)
    assert ColumnSet.union([one, other]) == ColumnSet.from_positions(ours | theirs)
