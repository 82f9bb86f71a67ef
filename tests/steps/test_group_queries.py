import itertools

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from dask_boost._blocks.block import Block
from dask_boost._blocks.queries import QID, Queries, hash_query_ids, hashes_in
from dask_boost._steps import group_queries

WORDS = 500


class SpillArea(dict):
    numbers = itertools.count()

    def put(self, batch):
        self[number := next(self.numbers)] = batch
        return number

    take = dict.pop


def batch(rng, numbers, qid):
    """A row holds its number, and a category that is coded otherwise in each block."""
    order = rng.permutation(3)
    values = np.column_stack([numbers + 1, order.argsort()[numbers % 3]]).astype(np.float32)
    values = group_queries._all_stored(values) if rng.random() < 0.3 else values
    data = Block(values, {1: list(map(str, order))})
    return {"data": data, QID: Block(hash_query_ids(pd.Series(qid[numbers]), QID))}


@pytest.mark.parametrize("seed", range(20))
def test_queries_come_together_in_bounded_blocks_with_their_rows_in_order(monkeypatch, seed):
    monkeypatch.setattr(group_queries, "BLOCK_WORDS", WORDS)
    rng, area = np.random.default_rng(seed), SpillArea()
    qid = rng.zipf(rng.uniform(1.1, 3), rng.integers(50, 3000))
    batches = [batch(rng, n, qid) for n in np.array_split(np.arange(len(qid)), len(qid) // 40)]
    buckets = group_queries.partition_by_hash(area, batches, [2**63])
    numbers = []
    for own in (b for bucket in buckets for b in group_queries.in_order(area, bucket)):
        values = own["data"].values
        values = values.toarray() if scipy.sparse.issparse(values) else values
        labels = np.array(own["data"].category_names[1], int)[values[:, 1].astype(int)]
        np.testing.assert_array_equal(labels, (values[:, 0] - 1) % 3)
        assert len(values) <= WORDS / 4
        numbers.extend(values[:, 0] - 1)
    hashes = hashes_in(hash_query_ids(pd.Series(qid), QID))
    np.testing.assert_array_equal(numbers, np.argsort(hashes, kind="stable"))
    assert not area


def test_one_id_in_several_dtypes_is_one_query():
    columns = [pd.Series([3, 3, 5], dtype=dtype) for dtype in ("i1", "u8", "f4", "Int64", object)]
    parts = [Queries.from_values(hash_query_ids(column, QID)) for column in columns]
    assert len({part.hashes.tobytes() for part in parts}) == 1
    assert parts[0].sizes.tolist() == [2, 1]
    assert Queries.join(parts[:2]).is_scattered
