import numpy as np
import pytest

from dask_boost._steps.folds import Folds


@pytest.mark.parametrize("seed", range(30))
def test_folds_are_even_and_the_same_however_the_rows_are_divided(seed):
    rng = np.random.default_rng(seed)
    count, total = int(rng.integers(2, 11)), int(10 ** rng.uniform(0, 4.5))
    folds, cut = Folds(count, seed, bool(seed % 3), False), int(rng.integers(total + 1))
    whole = folds.assign(range(total), total)
    assert np.ptp(np.bincount(whole, minlength=count)) <= 1
    parts = [folds.assign(part, total) for part in (range(cut), range(cut, total))]
    np.testing.assert_array_equal(np.concatenate(parts), whole)


def test_shuffled_folds_follow_neither_neighbours_nor_other_seeds():
    one, other = (Folds(5, seed, True, False).assign(range(10**5), 10**5) for seed in (0, 1))
    for unrelated in (other, *(np.roll(one, lag) for lag in (1, 2, 5, 512))):
        assert np.mean(one == unrelated) == pytest.approx(1 / 5, abs=0.01)


def test_a_seed_keeps_its_folds():
    """Users compare the tables of one release with those of another."""
    assert Folds(3, 0, True, False).assign(range(12), 12).tolist() == [
        2,
        2,
        2,
        1,
        1,
        1,
        0,
        0,
        0,
        0,
        1,
        2,
    ]
