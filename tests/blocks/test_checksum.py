import numpy as np
import pytest
import scipy.sparse

from dask_boost._blocks.block import Block
from dask_boost._blocks.checksum import Checksum


def table(rng, rows=300):
    values = rng.normal(size=(rows, 7)).astype(np.float32)
    values[rng.random(values.shape) < 0.5] = 0
    return values


FORMS = {"C": np.ascontiguousarray, "F": np.asfortranarray, "sparse": scipy.sparse.csr_array}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("seed", range(3))
def test_partitioning_does_not_count_but_order_and_values_do(form, seed):
    def of(values):
        return Checksum.from_block(Block(FORMS[form](values)))

    rng = np.random.default_rng(seed)
    values = table(rng, 70_000)
    whole = of(values)
    parts = np.split(values, np.sort(rng.choice(len(values), 5, replace=False)))
    assert sum(map(of, parts), Checksum()) == whole

    shuffled = of(rng.permutation(values))
    assert shuffled != whole
    assert shuffled.has_rows_of(whole)

    nudged = values.copy()
    nudged[rng.integers(len(values)), 3] += 1e-3
    swapped = values.copy()
    swapped[:, 0] = rng.permutation(values[:, 0])
    for other in (nudged, swapped, values[:, ::-1], values * np.float32([-1, -1, 1, 1, 1, 1, 1])):
        assert not of(other).has_rows_of(whole)


@pytest.mark.parametrize("form", ["C", "sparse"])
def test_a_category_counts_by_its_label(form):
    def of(codes, labels):
        values = np.float32([codes, [5, 6, 7]]).T
        if form == "sparse":  # With the code 0 stored.
            values = scipy.sparse.csr_array((values.ravel(), [0, 1] * 3, [0, 2, 4, 6]))
        return Checksum.from_block(Block(values, {0: labels}))

    assert of([0, 1, np.nan], ["a", "b"]) == of([1, 0, np.nan], ["b", "a"])
    assert of([0, 1, np.nan], ["a", "b"]) != of([0, 1, np.nan], ["b", "a"])
    assert of([0, 1, np.nan], ["a", "b"]) != of([0, 1, 1], ["a", "b"])
