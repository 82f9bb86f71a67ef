import numpy as np
import pytest
import scipy.sparse

from dask_boost._steps.folds import RandomFolds, deal_out


@pytest.mark.parametrize("seed", range(30))
def test_folds_are_even(seed):
    rng = np.random.default_rng(seed)
    count, total = int(rng.integers(2, 11)), int(10 ** rng.uniform(0, 4.5))
    folds = RandomFolds(count, seed, bool(seed % 3), False).assign(total)
    assert np.ptp(np.bincount(folds, minlength=count)) <= 1


def test_shuffled_folds_follow_neither_neighbours_nor_other_seeds():
    one, other = (RandomFolds(5, seed, True, False).assign(10**5) for seed in (0, 1))
    for unrelated in (other, *(np.roll(one, lag) for lag in (1, 2, 5, 512))):
        assert np.mean(one == unrelated) == pytest.approx(1 / 5, abs=0.01)


def test_a_seed_keeps_its_folds():
    """Users compare the tables of one release with those of another."""
    assert "".join(map(str, RandomFolds(3, 0, True, False).assign(12))) == "222111000012"


@pytest.mark.parametrize("seed", range(10))
def test_groups_of_any_size_give_folds_that_are_even_in_each_class(seed):
    rng, count = np.random.default_rng(seed), 2 + seed % 4
    sizes = rng.lognormal(3, 1.2, (400, 1)) * rng.dirichlet([3, 1, 0.2], 400)
    folds = deal_out(scipy.sparse.csr_array(sizes := sizes.round()), count)
    shares = [sizes[folds == fold].sum(axis=0) / sizes.sum(axis=0) for fold in range(count)]
    np.testing.assert_allclose(shares, 1 / count, atol=0.03)


def test_as_many_groups_as_folds_get_one_each():
    sizes = scipy.sparse.csr_array([[5.0, 0, 0], [0, 0, 0], [0, 900, 0], [0, 0, 1]])
    assert sorted(deal_out(sizes, 3)[[0, 2, 3]]) == [0, 1, 2]
