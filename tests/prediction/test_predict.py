import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xgboost

import dask_boost
from dask_boost import DaskQuantileDMatrix, DataError
from tests.support import Tally, assert_close, chunked, coarse_frame, oracle

pytestmark = pytest.mark.in_process

FRAME = coarse_frame(600).set_axis(pd.Index(np.arange(600)[::-1] // 2, name="id"))
FEATURES, Y = FRAME.drop(columns="y"), FRAME.y.to_numpy()
X = FEATURES.to_numpy()
MODELS = {
    "regression": oracle(FEATURES, Y),
    "multiclass": oracle(
        FEATURES, np.digitize(Y, [-3, 3]), {"objective": "multi:softprob", "num_class": 3}
    ),
}
MODEL = MODELS["regression"]
MODES = [
    {},
    {"output_margin": True, "iteration_range": (1, 3)},
    {"strict_shape": True},
    {"pred_leaf": True},
    {"pred_leaf": True, "strict_shape": True},
    {"pred_contribs": True},
    {"pred_contribs": True, "approx_contribs": True},
    {"pred_interactions": True},
]


def frame(rows=FRAME):
    return dd.from_pandas(rows, 4, sort=False)


@pytest.mark.parametrize("mode", MODES, ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_modes(client, name, mode):
    expected = MODELS[name].predict(xgboost.DMatrix(FEATURES), **mode)
    array = dask_boost.predict(client, MODELS[name], da.from_array(X, ((0, 1, 599), 4)), **mode)
    assert array.shape == expected.shape
    assert_close(array.compute(), expected)
    result = dask_boost.predict(client, MODELS[name], frame(), **mode).compute()
    assert type(result) is {1: pd.Series, 2: pd.DataFrame}.get(expected.ndim, np.ndarray)
    assert_close(result, expected)
    if expected.ndim <= 2:
        pd.testing.assert_index_equal(result.index, FRAME.index)


def test_the_result_can_be_assigned_to_its_frame(client, tmp_path):
    frame(FRAME.assign(**{f"other{i}": "text" for i in range(20)})).to_parquet(tmp_path)
    table = dd.read_parquet(tmp_path)
    table = table[table.a > 0]
    result = table.assign(p=dask_boost.predict(client, MODEL, table))[["p", "y"]].compute()
    assert_close(result.p, MODEL.inplace_predict(FEATURES[FEATURES.a > 0]))


def test_wide_results_and_margins_stay_aligned_with_their_frame(client):
    table, booster = frame(), oracle(FEATURES, Y, rounds=40)
    result = table.assign(
        leaf=dask_boost.predict(client, booster, table, pred_leaf=True)[39],
        shifted=dask_boost.inplace_predict(client, booster, table, base_margin=table.y + 1),
    ).compute()
    assert_close(result.leaf, booster.predict(xgboost.DMatrix(FEATURES), pred_leaf=True)[:, 39])
    assert_close(result.shifted, booster.inplace_predict(X, base_margin=Y + 1))


@pytest.mark.in_process(False)
def test_is_lazy_and_loads_the_model_once_a_worker(client, tmp_path):
    reads, loads = (Tally(tmp_path / name) for name in ("reads", "loads"))

    def count_loads(dask_worker, on):
        from dask_boost._prediction.predictor import Model

        def counted(self, serialised):
            loads.add(dask_worker.name)
            Model.uncounted(self, serialised)

        if on:
            Model.uncounted = Model.__init__
        Model.__init__ = counted if on else Model.uncounted

    def read(block):
        reads.add(len(block))
        return block

    booster = oracle(X, -Y)
    client.run(count_loads, on=True)
    try:
        lazy = dask_boost.predict(client, booster, chunked(X, 10).map_blocks(read, meta=X[:0]))
        assert reads.items() == []
        assert_close(lazy.compute(), booster.inplace_predict(X))
    finally:
        client.run(count_loads, on=False)
    assert len(reads.items()) == 60
    assert loads.items() in (["0"], ["1"], ["0", "1"])


MARGINS = {
    "same frame": lambda: (frame(), frame().y),
    "two frames": lambda: (frame(), dd.from_pandas(pd.Series(Y), 4)),
    "arrays": lambda: (chunked(X, 170), chunked(Y, 110)),
    "frame and array": lambda: (frame(), da.from_array(Y, ((0, 400, 100, 100),))),
    "array and series": lambda: (da.from_array(X, ((250, 0, 350, 0), 6)), frame().y),
}


@pytest.mark.parametrize("name", MARGINS)
def test_base_margin(client, name):
    data, margin = MARGINS[name]()
    result = dask_boost.inplace_predict(
        client, MODEL, data, base_margin=margin, predict_type="margin"
    )
    assert_close(result.compute(), MODEL.inplace_predict(X, base_margin=Y))


def test_missing_and_unknown_chunks(client):
    lazy = chunked(X, 100)
    result = dask_boost.inplace_predict(client, MODEL, lazy[lazy[:, 0] > 9], missing=0)
    assert_close(result.compute(), MODEL.inplace_predict(X[X[:, 0] > 9], missing=0))


def test_a_matrix_as_input_and_a_future_as_model(client):
    model = client.submit(dict, booster=MODEL)
    result = dask_boost.predict(None, model, DaskQuantileDMatrix(client, frame(FEATURES)))
    assert isinstance(result, da.Array)
    assert_close(result.compute(), MODEL.inplace_predict(X))


def test_columns_that_do_not_match(client):
    renamed = frame(FEATURES.rename(columns={"c": "C"}))
    with pytest.raises(DataError, match=r"lacks 1 .*'c'"):
        dask_boost.predict(client, MODEL, renamed)
    unchecked = dask_boost.predict(client, MODEL, renamed, validate_features=False)
    assert_close(unchecked.compute(), MODEL.inplace_predict(X))
    with pytest.raises(DataError, match="5 columns, but the model has 6"):
        dask_boost.predict(client, MODEL, chunked(X[:, 1:]))
    with pytest.raises(DataError, match="base_margin has 599"):
        dask_boost.inplace_predict(client, MODEL, chunked(X), base_margin=chunked(Y[1:]))
