"""A table of sales that is sorted by a feature, and XGBoost's own models of it."""

import functools

import dask.dataframe as dd
import numpy as np
import pandas as pd

from dask_boost import DaskQuantileDMatrix
from tests.support import coarse_frame, oracle

ROWS = 3000
FEATURES = [*"abcdef", "city"]
PARAMS = {
    "y": {},
    "sold": {"objective": "binary:logistic"},
    "size": {"objective": "multi:softprob", "num_class": 3},
}


def _table():
    rng, table = np.random.default_rng(1), coarse_frame(ROWS)
    table["city"] = pd.Categorical(rng.choice(["Lima", "Oslo", "Pune", None], ROWS))
    table["y"] += 3 * (table.city == "Oslo")
    table["b"] = table.b.mask(rng.random(ROWS) < 0.2)
    noisy = table.y + rng.normal(0, 4, ROWS)
    # One shop has too many rows for one rank to score, and the others are all over the table.
    shops = np.where(np.arange(ROWS) % 2, "main", rng.choice([*"ABCDEFGH", None], ROWS))
    table = table.assign(sold=noisy > 0, size=np.digitize(noisy, [-3, 3]), shop=shops)
    table["w"] = rng.uniform(0.1, 3, ROWS).astype(np.float32)
    return table.sort_values("f", ignore_index=True)


TABLE = _table()


@functools.cache
def model_of(label):
    return oracle(TABLE[FEATURES], TABLE[label], PARAMS[label] | {"max_depth": 3}, 6)


def predicted(label, rows=TABLE):
    return model_of(label).inplace_predict(rows[FEATURES])


def matrix(client, label, table=TABLE, partitions=3, **options):
    lazy = dd.from_pandas(table, partitions)
    return DaskQuantileDMatrix(client, lazy[FEATURES], lazy[label], weight=lazy.w, **options)
