"""A table as people have them, with few enough values that XGBoost's cuts and ours agree."""

import dask.dataframe as dd
import numpy as np
import pandas as pd

import dask_boost
from tests.support import ROUNDS, assert_close, coarse_frame, oracle

FEATURES = ["a", "b", "city", "f"]
KEPT = ["id", "customer", "month", "clicked", "w", "query"]


def orders(rows=1500, seed=0, cities=("Oslo", "Köln", "Lima")):
    rng = np.random.default_rng(seed)
    frame = coarse_frame(rows, seed)
    return frame.assign(
        city=rng.choice(cities, rows),
        b=frame.b.mask(rng.random(rows) < 0.1),
        id=2**60 + 10**6 * seed + np.arange(rows),
        customer=[f"c{number}" for number in rng.integers(0, 90, rows)],
        month=rng.integers(1, 13, rows),
        clicked=(frame.a + rng.normal(size=rows) > 0).astype(int),
        w=rng.integers(1, 4, rows) / 2,
        query=rng.integers(0, 40, rows),
    ).assign(y=lambda frame: frame.y + 3 * (frame.city == cities[-1]))


TABLE = orders()


def lazy(frame=TABLE, tally=None, npartitions=3):
    def read(partition):
        tally.add(len(partition))
        return partition

    table = dd.from_pandas(frame, npartitions=npartitions)
    return table.map_partitions(read, meta=dd.utils.make_meta(table)) if tally else table


def merged(table, method="disk"):
    """The same rows and columns, in an order that only one run of the graph has."""
    others = dd.from_pandas(pd.DataFrame({"month": range(1, 13), "season": 0}), npartitions=2)
    return table.merge(others, on="month", shuffle_method=method, broadcast=False)


def matrix(client, table, kind=dask_boost.DaskQuantileDMatrix, label="y", **options):
    return kind(client, table[FEATURES], table[label], keep=table[KEPT], **options)


def in_order_of(data, frame=TABLE):
    """The rows of a frame that a matrix has, in its order."""
    return frame.set_index("id").loc[data.kept.id.compute()].reset_index()


def encoded(frame, columns=FEATURES):
    return frame[columns].astype({"city": "category"} if "city" in columns else {})


def train(client, data, params=None, **options):
    return dask_boost.train(client, params or {}, data, ROUNDS, verbose_eval=False, **options)


def assert_trained_on(out, frame, label="y", params=None, columns=FEATURES, **fields):
    features = encoded(frame, columns)
    expected = oracle(features, frame[label], params, **fields)
    assert out["booster"].feature_names == list(columns)
    assert_close(out["booster"].inplace_predict(features), expected.inplace_predict(features))


def assert_identical(out, other):
    assert out["booster"].get_dump(with_stats=True) == other["booster"].get_dump(with_stats=True)
    assert out["booster"].attributes() == other["booster"].attributes()
