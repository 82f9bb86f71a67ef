"""Matrices that releases have saved must go on opening. Never write them again.

To add those of a new format, run this module as a script with the oldest supported libraries, and
give it a new folder.
"""

import shutil
import sys
from pathlib import Path

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from distributed import Client

import dask_boost
from tests.support import assert_close

FORMATS = sorted((Path(__file__).parent / "matrices").glob("*/"))

pytestmark = [
    pytest.mark.in_process,
    pytest.mark.parametrize("stored", FORMATS, ids=lambda path: path.name),
]


def orders(start, stop):
    """By arithmetic, as NumPy may change its random numbers."""
    n = pd.Series(np.arange(start, stop))
    return pd.DataFrame(
        {
            "price": (n * 37 % 101 / 8).mask(n % 13 == 0, -999),
            "city": np.array(["Köln", "Lima", "Oslo", "Pune"])[n % (3 if start == 0 else 4)],
            "seen": pd.to_datetime(1_700_000_000 + n * 53 % 101 * 47, unit="s"),
            "y": n * 37 % 101 // 9 + n % 3 + n * 53 % 101 / 50,
            "w": 1 + n % 2,
            "id": 2**60 + n,
            "tier": pd.Categorical.from_codes(n % 2, ["gold", "basic"], ordered=True),
            "visits": n.astype("Int32").mask(n % 5 == 0),
            "due": pd.to_datetime(n, unit="D", utc=True).astype("datetime64[us, Europe/Oslo]"),
        }
    )


def columns_of(frame):
    table = dd.from_pandas(frame, 2)
    return {
        "data": table[["price", "city", "seen"]],
        "label": table.y,
        "weight": table.w,
        "keep": table[["id", "tier", "visits", "due"]],
    }


def table(client, frame=None):
    columns = columns_of(orders(0, 300) if frame is None else frame)
    return dask_boost.DaskQuantileDMatrix(client, **columns, missing=-999)


def sparse_queries(client):
    n = np.arange(300)
    X = scipy.sparse.csr_matrix((n % 7 + 1.0, (n, n % 5 * 7)), (300, 40))
    X, y, qid = (da.from_array(part, 150, asarray=False) for part in (X, n % 7 // 2, n // 10))
    return dask_boost.DaskDMatrix(client, X, y, qid=qid)


def predictions(client, matrix, **params):
    return dask_boost.predict(client, dask_boost.train(client, params, matrix, 3), matrix).compute()


@pytest.mark.parametrize(
    ("make", "objective"), [(table, "reg:squarederror"), (sparse_queries, "rank:ndcg")]
)
def test_it_gives_the_model_of_its_source(client, stored, make, objective):
    opened, fresh = dask_boost.open_matrix(client, stored / make.__name__), make(client)
    assert type(opened) is type(fresh)
    assert_close(*(predictions(client, matrix, objective=objective) for matrix in (opened, fresh)))


def test_its_kept_columns_are_whole(client, stored):
    kept = dask_boost.open_matrix(client, stored / "table").kept.compute()
    # pandas 2 held the names of categories as objects.
    pd.testing.assert_frame_equal(kept, table(client).kept.compute(), check_categorical=False)
    assert (kept.tier.cat.ordered, list(kept.tier.cat.categories)) == (True, ["gold", "basic"])


def test_rows_can_be_appended_to_its_folder(client, stored, tmp_path):
    folder, new = shutil.copytree(stored / "table", tmp_path / "table"), orders(300, 400)
    dask_boost.open_matrix(client, folder).append(**columns_of(new)).save(folder)
    fresh = table(client, pd.concat([orders(0, 300), new], ignore_index=True))
    opened = dask_boost.open_matrix(client, folder)
    assert_close(predictions(client, opened), predictions(client, fresh))


if __name__ == "__main__":
    with Client(n_workers=2, host="127.0.0.1", dashboard_address="127.0.0.1:0") as client:
        for make in (table, sparse_queries):
            make(client).save(Path(sys.argv[1]) / make.__name__)
