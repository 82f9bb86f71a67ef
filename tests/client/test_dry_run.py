"""Mistakes are found with no cluster and no data, and the plan knows what XGBoost would do."""

import dask.array as da
import numpy as np
import pytest
import xgboost
from distributed import Client
from xgboost.callback import EarlyStopping
from xgboost.core import XGBoostError

import dask_boost
from dask_boost import DaskDMatrix, DaskQuantileDMatrix, DataError
from dask_boost._client.request import Request
from tests.support import assert_same_model, chunked, coarse_data, oracle

X, Y = coarse_data()
NO_CLUSTER = Client.__new__(Client)
"""Any use of it fails."""


def request(params, model=None, kind=DaskQuantileDMatrix, rounds=1, **fields):
    dtrain = kind(NO_CLUSTER, chunked(X), **{"label": chunked(Y)} | fields)
    found = Request.from_arguments(
        NO_CLUSTER, params, dtrain, rounds, [(dtrain, "train")], None, model
    )
    found.check_early()
    return found


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"objective": "binary:logistc"}, "binary:logistc"),
        ({"eval_metric": ["rmse", "rsme"]}, "rsme"),
        ({"objective": "reg:gamma", "eval_metric": "rsme"}, "rsme"),
        ({"eta": -1}, "learning_rate"),
        ({"subsample": "half"}, "half"),
        ({"grow_policy": "leafwise"}, "leafwise"),
        ({"booster": "gbtrees"}, "gbtrees"),
        ({"objective": "multi:softprob"}, "num_class"),
        ({"objective": "reg:quantileerror"}, "quantile_alpha"),
        ({"objective": "binary:logistic", "base_score": 2}, "base_score"),
        ({"objective": "multi:softprob", "num_class": 3, "eval_metric": "logloss"}, "size"),
        ({"monotone_constraints": {"typo": 1}}, "no column 'typo'"),
        ({"monotone_constraints": (1,) * 99}, "99 entries"),
        ({"interaction_constraints": "[[0, 1"}, "interaction_constraints cannot be used"),
    ],
    ids=str,
)
def test_a_bad_parameter(params, message):
    with pytest.raises(ValueError, match=message) as caught:
        request(params)
    assert "Stack trace" not in str(caught.value)


def test_unusual_fits_that_xgboost_accepts():
    request({"objective": "multi:softprob", "num_class": 1})
    request({"interaction_constraints": "[[0, 99]]"})
    unlabelled = DaskQuantileDMatrix(NO_CLUSTER, chunked(X))
    evals = [(DaskQuantileDMatrix(NO_CLUSTER, chunked(X), chunked(X[:, :3])), "valid")]
    found = Request.from_arguments(NO_CLUSTER, {"num_target": 3}, unlabelled, 1, evals, max, None)
    found.check_early()
    assert found.model_spec.outputs == 3


def test_a_huge_round_is_not_tried_on_the_client():
    assert request({"num_parallel_tree": 10**7}).model_spec.parallel_trees == 10**7
    assert request({"objective": "multi:softprob", "num_class": 10**6}).model_spec.outputs == 10**6


def test_an_unusable_model(tmp_path):
    (path := tmp_path / "model.json").write_text("{}")
    for source in (path, tmp_path / "absent.json", bytearray(b"text")):
        with pytest.raises(XGBoostError, match="cannot load xgb_model"):
            request({}, source)
    with pytest.raises(XGBoostError):
        request({"objective": "multi:softprob", "num_class": 3}, oracle(X, Y))
    with pytest.raises(DataError, match="tree_method='approx' needs raw values"):
        request({}, oracle(X, Y, {"tree_method": "approx"}))
    with pytest.raises(ValueError, match="which has 5, and num_boost_round is 6"):
        request({"process_type": "update", "updater": "refresh"}, oracle(X, Y), DaskDMatrix, 6)


def test_the_trial_leaves_xgboosts_settings_and_says_nothing(capfd, recwarn):
    before = xgboost.get_config()
    request({"verbosity": 3, "misspelt": 1})
    assert xgboost.get_config() == before
    assert (capfd.readouterr(), list(recwarn)) == (("", ""), [])


def objectives():
    """XGBoost lists them all when it is given one that it does not know."""
    with pytest.raises(XGBoostError) as caught:
        oracle(X, Y, {"objective": "?"})
    return [line.split()[-1] for line in str(caught.value).splitlines() if "candidate" in line]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_every_objective_passes_and_is_planned_with_its_outputs():
    assert len(objectives()) > 15
    for name in objectives():
        params = {
            "objective": name,
            "quantile_alpha": [0.1, 0.9],
            "expectile_alpha": [0.1, 0.5, 0.9],
        }
        params |= {"num_class": 4} if name.startswith("multi:") else {}
        labels = 1 + (Y > 0) * 1.0 if name in ("reg:gamma", "survival:aft") else (Y > 0) * 1.0
        fields = {"label_lower_bound": labels, "label_upper_bound": labels, "label": labels}
        expected = xgboost.train(params, xgboost.DMatrix(X, **fields), 1)
        planned = request(params, **{n: chunked(own) for n, own in fields.items()}).model_spec
        assert planned.outputs == expected.inplace_predict(X[:2], predict_type="margin").size // 2


@pytest.mark.parametrize(
    "params",
    [
        {"max_depth": 12, "min_child_weight": 20, "num_parallel_tree": 2},
        {"max_bin": 64, "grow_policy": "lossguide", "max_leaves": 9, "max_cached_hist_node": 7},
        {"multi_strategy": "multi_output_tree", "objective": "reg:logistic", "scale_pos_weight": 3},
    ],
    ids=str,
)
def test_a_models_parameters_are_planned_as_if_repeated(params):
    labels = (X[:, :2] > 0) * 1.0
    model = oracle(X, labels, params, 2)
    left_out, repeated = (request(p, model, label=chunked(labels)).model_spec for p in ({}, params))
    assert left_out == repeated
    assert request({"max_depth": 3}, model, label=chunked(labels)).model_spec.max_depth == 3


def test_a_model_with_fewer_bins_is_continued(client):
    first = oracle(X, Y, {"max_bin": 100}, 2)
    dtrain = DaskQuantileDMatrix(client, chunked(X), chunked(Y))
    out = dask_boost.train(client, {}, dtrain, 3, xgb_model=first)
    assert_same_model(out["booster"], oracle(X, Y, {"max_bin": 100}), X)


def test_every_kind_of_fit_refuses_before_it_reads(client):
    def fail(block):
        raise AssertionError("The source was read.")

    features, labels = chunked(X).map_blocks(fail, meta=X[:0]), da.ones(len(X))
    dtrain, params = DaskQuantileDMatrix(client, features, labels), {"eval_metric": "rsme"}
    for function in (dask_boost.train, dask_boost.cv, dask_boost.plan):
        with pytest.raises(XGBoostError, match="rsme"):
            function(client, params, dtrain)
    for kind in (dask_boost.DaskXGBRegressor, dask_boost.DaskXGBClassifier):
        with pytest.raises(XGBoostError, match="rsme"):
            kind(**params).fit(features, labels)
    stopper = EarlyStopping(rounds=1, data_name="typo")
    with pytest.raises(ValueError, match=r"data_name='typo'. Choose from \['valid'\]"):
        dask_boost.train(client, {}, dtrain, evals=[(dtrain, "valid")], callbacks=[stopper])
    stopper = EarlyStopping(rounds=1, metric_name="rmes")
    with pytest.raises(ValueError, match=r"metric_name='rmes'. Choose from \['rmse'\]"):
        dask_boost.train(client, {}, dtrain, evals=[(dtrain, "valid")], callbacks=[stopper])
    with pytest.raises(XGBoostError, match="ndcg"):
        dask_boost.train(client, {"eval_metric": "ndcg@x"}, dtrain)
    margins = da.from_array(np.zeros((len(X), 3)))
    with pytest.raises(XGBoostError, match="base_margin"):
        dask_boost.train(client, {}, DaskDMatrix(client, features, labels, base_margin=margins))
