"""A table with gaps trains on twin columns, of which the user sees nothing."""

import json

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xgboost
from xgboost.callback import TrainingCallback

import dask_boost
from dask_boost import DaskDMatrix, DaskQuantileDMatrix
from dask_boost._steps.context import FitContext
from tests.recovery.faults import Trap, kill
from tests.support import assert_close, assert_same_model, coarse_data, oracle

NUMBERS = [f"x{number}" for number in range(12)]
PARAMS = {"max_depth": 4}


def table(seed, rows=30_000):
    """As after a left join: gaps that tell of the label, and a column that is mostly empty."""
    X, y = coarse_data(rows, len(NUMBERS), seed)
    rng = np.random.default_rng(seed + 1000)
    gaps = rng.random(X.shape) < [0.1, 0, 0.9, 0.4, *[0] * 8]
    city = rng.choice(np.array([*"ABCDEFG", None]), rows)
    y = y + gaps[:, :4] @ [4, 0, -3, 2] + 3 * (city == "B") - 2 * pd.isna(city)
    return pd.DataFrame(np.where(gaps, np.nan, X), columns=NUMBERS).assign(city=city, y=y)


TABLE, OTHER = table(0), table(1, rows=3000)
OTHER = OTHER.assign(x0=5 * OTHER.x0, x5=OTHER.x5.where(OTHER.x6 > 0), city=OTHER.city.shift())
OTHER.loc[::7, "city"] = "unseen"


def matrix(client, frame=TABLE, columns=NUMBERS, kind=DaskQuantileDMatrix, **options):
    lazy = dd.from_pandas(frame, 3)
    return kind(client, lazy[columns], lazy.y, **options)


def train(client, data, params=PARAMS, rounds=4, *, has_twins=True, **options):
    out = dask_boost.train(client, params, data, rounds, verbose_eval=False, **options)
    assert bool(data._dataset.cache.shard_format.twins) == has_twins
    return out


def rmse(client, model, frame):
    predicted = dask_boost.predict(client, model, dd.from_pandas(frame, 1)).compute()
    return np.sqrt(np.mean((predicted - frame.y) ** 2))


@pytest.mark.parametrize("storage", ["memory", "disk"])
def test_the_model_is_that_of_one_process(client, storage):
    params = PARAMS | {
        "monotone_constraints": {"x0": 1, "x11": 1},
        "interaction_constraints": [["x0", "x1", "x11"]],
    }
    model = train(client, matrix(client, storage=storage), params)["booster"]
    alone, rows = oracle(TABLE[NUMBERS], TABLE.y, params, 4), xgboost.DMatrix(TABLE[NUMBERS][:200])
    assert_same_model(model, alone, TABLE[NUMBERS])
    assert (model.feature_names, model.feature_types) == (NUMBERS, alone.feature_types)
    assert model.get_score(importance_type="gain") == pytest.approx(
        alone.get_score(importance_type="gain"), rel=1e-3
    )
    assert_close(*(booster.predict(rows, pred_contribs=True) for booster in (model, alone)))
    assert "(1,0,0,0,0,0,0,0,0,0,0,1)" in model.save_config()


@pytest.mark.parametrize("kind", [DaskQuantileDMatrix, DaskDMatrix])
@pytest.mark.parametrize("working_set", [None, 5000])
def test_scores_are_true_of_rows_with_other_gaps_values_and_categories(client, kind, working_set):
    columns = [*NUMBERS, "city"]
    data, other = matrix(client, columns=columns), matrix(client, OTHER, columns, kind)
    evals = [(data, "train"), (other, "other")]
    out = train(client, data, evals=evals, working_set=working_set)
    assert_close(out["history"]["train"]["rmse"][-1], rmse(client, out, TABLE))
    assert_close(out["history"]["other"]["rmse"][-1], rmse(client, out, OTHER))
    rows = TABLE[columns].astype({"city": "category"})
    assert rmse(client, out, TABLE) == pytest.approx(
        np.sqrt(np.mean((oracle(rows, TABLE.y, PARAMS, 4).inplace_predict(rows) - TABLE.y) ** 2)),
        rel=0.03 if working_set else 1e-3,
    )
    assert_close(
        np.sqrt(np.mean((out["booster"].inplace_predict(rows) - TABLE.y) ** 2)),
        rmse(client, out, TABLE),
    )


def test_the_plan_counts_on_the_smaller_bins(client):
    def projected(data):
        workers = dask_boost.plan(client, PARAMS, data).workers
        return sum(worker.phases["boosting"]["bins"] for worker in workers)

    with_weights = matrix(client, feature_weights=np.ones(len(NUMBERS)))
    assert projected(matrix(client)) < projected(with_weights) / 3


@pytest.mark.parametrize("is_ours", [False, True])
def test_a_model_is_continued(client, is_ours):
    data, X = matrix(client), TABLE[NUMBERS]
    first = oracle(OTHER[NUMBERS] + 0.1, OTHER.y, PARAMS, 2)
    first = train(client, data, rounds=2)["booster"] if is_ours else first
    model = train(client, data, rounds=2, xgb_model=first)["booster"]
    assert_same_model(
        model, xgboost.train(PARAMS, xgboost.DMatrix(X, TABLE.y), 2, xgb_model=first), X
    )
    assert model[:2].get_dump() == first.get_dump()


@pytest.mark.parametrize("twins_in_turn", [(True, True), (False, True), (True, False)])
def test_a_checkpoint_resumes_whether_or_not_it_was_written_on_twins(
    client, tmp_path, monkeypatch, twins_in_turn
):
    """Earlier releases had none, nor has a GPU. Without twins, a column has one more bin."""
    frame = TABLE.assign(x0=TABLE.x0 + np.random.default_rng(0).random(len(TABLE)))
    frame = frame.assign(y=frame.y + 3 * frame.x0.fillna(0))
    params = PARAMS | {"monotone_constraints": {"x11": -1}}
    for rounds, has_twins in zip((3, 6), twins_in_turn, strict=True):
        monkeypatch.setattr(FitContext, "may_have_twins", has_twins)
        data = matrix(client, frame, [*NUMBERS, "city"])
        options = {"checkpoint": tmp_path, "evals": [(data, "train")], "has_twins": has_twins}
        out = train(client, data, params, rounds, **options)
    assert out["booster"].feature_names == [*NUMBERS, "city"]
    assert out["history"]["train"]["rmse"][-1] == pytest.approx(rmse(client, out, frame), 1e-6)
    assert "x11" not in out["booster"].get_score()


class SavesAndReplaces(TrainingCallback):
    def __init__(self, folder):
        self.folder = folder

    def after_iteration(self, model, epoch, evals_log):
        if xgboost.collective.get_rank() == 0:
            (self.folder / "names").write_text(json.dumps(model.feature_names))
            model.save_model(self.folder / f"{epoch}.ubj")
        return False

    def after_training(self, model):
        return model[:3].copy()


def test_callbacks_see_the_users_columns(client, tmp_path):
    out = train(client, matrix(client), callbacks=[SavesAndReplaces(tmp_path)])
    X = TABLE[NUMBERS]
    assert json.loads((tmp_path / "names").read_text()) == NUMBERS
    assert_same_model(
        xgboost.Booster(model_file=tmp_path / "1.ubj"), oracle(X, TABLE.y, PARAMS, 2), X
    )
    assert_same_model(out["booster"], oracle(X, TABLE.y, PARAMS, 3), X)


class Shortens(TrainingCallback):
    def before_training(self, model):
        return model[:1]


def test_a_slice_that_a_callback_returns_is_trained_on_and_returned(client):
    data, X = matrix(client), TABLE[NUMBERS]
    stopping = xgboost.callback.EarlyStopping(rounds=1, maximize=True, save_best=True)
    best = train(client, data, evals=[(data, "train")], callbacks=[stopping])["booster"]
    assert_same_model(best, oracle(X, TABLE.y, PARAMS, 1), X)
    first = train(client, data)["booster"]
    model = train(client, data, rounds=2, xgb_model=first, callbacks=[Shortens()])["booster"]
    assert_same_model(model, oracle(X, TABLE.y, PARAMS, 3), X)


def test_folds_of_a_view(client):
    columns, is_test = NUMBERS[::-1], np.arange(len(TABLE)) % 3 == 0
    view = matrix(client, columns=[*NUMBERS, "city"]).view(columns=columns)
    found = dask_boost.cv(client, PARAMS, view, 3, folds=[(~is_test, is_test)], return_details=True)
    assert view._dataset.cache.shard_format.twins
    rows, (model,) = TABLE[~is_test], found["boosters"]
    assert_same_model(model, oracle(rows[columns], rows.y, PARAMS, 3), rows[columns])
    assert_close(found["table"]["test-rmse-mean"].iloc[-1], rmse(client, model, TABLE[is_test]))


@pytest.mark.filterwarnings("ignore:.*dart:UserWarning")
def test_dart_and_feature_weights_keep_the_gaps(client):
    weights = [1.0] * 2 + [0] * 4 + [1] * 6
    data, params = matrix(client, feature_weights=weights), {"colsample_bynode": 8 / 12}
    model = train(client, data, params, has_twins=False)["booster"]
    assert not model.get_score().keys() & {"x2", "x3", "x4", "x5"}
    train(client, matrix(client), {"booster": "dart"}, has_twins=False)


def test_a_lost_worker_changes_nothing(mortal, tmp_path):
    data = matrix(mortal, columns=[*NUMBERS, "city"])
    out = Trap(mortal, tmp_path, "boosting").train(kill, PARAMS, data, 8)
    assert out["report"].recoveries
    assert_close(
        *(
            dask_boost.predict(mortal, o, data).compute()
            for o in (out, train(mortal, data, rounds=8))
        )
    )
