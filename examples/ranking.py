"""Learns to rank the hotels that made-up searches found. A search's rows need not be together."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
from distributed import Client

import dask_boost


def searches(seed, rows=20_000):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "qid": [f"search {number}" for number in rng.integers(0, 4000, rows)],
            "price": rng.lognormal(4.5, 0.4, rows),
            "stars": rng.integers(1, 6, rows),
            "distance": rng.exponential(3, rows),
        }
    )
    appeal = table.stars - table.price / 60 - table.distance / 3 + rng.normal(size=rows)
    return table.assign(relevance=np.digitize(appeal, [1, 2, 3]))


def main():
    train, test = dd.from_map(searches, range(4)), dd.from_map(searches, range(4, 8))
    with Client(n_workers=2, dashboard_address=None):
        for name, columns in [("all", ["price", "stars", "distance"]), ("price alone", ["price"])]:
            ranker = dask_boost.DaskXGBRanker(n_estimators=30, max_depth=3, eval_metric="ndcg@5")
            ranker.fit(train[columns], train.relevance, qid=train.qid)
            score = ranker.score(test[columns], test.relevance, qid=test.qid)
            print(f"NDCG@5 from {name}: {score:.3f}")


if __name__ == "__main__":
    main()
