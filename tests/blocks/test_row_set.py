import numpy as np
import pytest

from dask_boost._blocks.row_set import RowSet


@pytest.mark.parametrize("seed", range(40))
def test_a_row_set_agrees_with_its_mask(seed):
    rng = np.random.default_rng(seed)
    mask = rng.random(total := int(rng.integers(1, 70))) < rng.choice([0.05, 0.5, 1])
    rows, (start, stop) = RowSet.from_mask(mask), sorted(rng.integers(total + 1, size=2).tolist())
    assert rows.count == mask.sum()
    np.testing.assert_array_equal(rows.within(range(start, stop)).mask(), mask[start:stop])
    np.testing.assert_array_equal(rows.ranks(np.arange(total + 1)), np.cumsum([0, *mask]))
    assert rows.rows_at(list(range(rows.count + 1))) == [*np.flatnonzero(mask), total]


def test_masks_that_pack_alike_have_other_digests():
    assert len({RowSet.from_mask(np.arange(total) == 0).digest for total in (1, 2, 8)}) == 3
