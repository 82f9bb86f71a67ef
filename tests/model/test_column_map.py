"""XGBoost sees only the columns that have values, and users never notice."""

import pickle

import numpy as np
import pytest
import scipy.sparse
import xgboost
from xgboost.callback import (
    EarlyStopping,
    LearningRateScheduler,
    TrainingCallback,
    TrainingCheckPoint,
)

import dask_boost
from dask_boost import BudgetError, DataError
from dask_boost._model.column_map import split_positions
from tests.containers import collection, random_csr, sparse_data
from tests.support import ROUNDS, assert_close, assert_same_model, chunked, fit, oracle

pytestmark = pytest.mark.in_process

X, y = sparse_data()
SPACING = 50
WIDE = scipy.sparse.csr_matrix(
    scipy.sparse.kron(scipy.sparse.coo_array(X), np.eye(1, SPACING, dtype="f4"))
)
WIDE.eliminate_zeros()
NAMES = [f"word {i}" for i in range(WIDE.shape[1])]
SIGNS = tuple(-1 if i == 38 * SPACING else 0 for i in range(WIDE.shape[1]))


def parts(csr, rows=700):
    pieces = [csr[start : start + rows] for start in range(0, csr.shape[0], rows)]
    return collection(pieces, meta=csr[:0, :0])


def matrix(client, csr=WIDE, labels=y, **options):
    options = {"min_values_per_bin": 1} | options
    return dask_boost.DaskQuantileDMatrix(client, parts(csr), chunked(labels), **options)


@pytest.mark.parametrize(
    "params",
    [
        {"monotone_constraints": SIGNS},
        {"monotone_constraints": str(SIGNS)},
        {"monotone_constraints": {"word 1900": -1, "word 1": 1}},
        {"interaction_constraints": "[[200, 1050, 7], [1900, 1500], [8, 9]]"},
        {"interaction_constraints": [["word 200", "word 1900"], ["word 3"]]},
        {"booster": "dart"},
        {"num_parallel_tree": 2},
    ],
    ids=lambda params: str(params)[:40],
)
def test_the_model_and_parameters_keep_the_users_columns(client, params):
    booster = dask_boost.train(client, params, matrix(client, feature_names=NAMES), ROUNDS)[
        "booster"
    ]
    expected = oracle(WIDE, y, params, feature_names=NAMES)
    assert (booster.num_features(), booster.feature_names) == (len(NAMES), NAMES)
    assert booster.get_score().keys() == expected.get_score().keys()
    assert_same_model(booster, expected, WIDE)


def test_a_constraint_on_no_column_is_refused(client):
    with pytest.raises(ValueError, match=r"monotone_constraints.*no column 'absent'"):
        dask_boost.train(client, {"monotone_constraints": {"absent": 1}}, matrix(client))


def test_feature_weights_follow_their_columns(client):
    weights = np.where(np.isin(np.arange(WIDE.shape[1]), [200, 1900]), 1, 1e-9)
    params = {"colsample_bynode": 0.08}
    out = dask_boost.train(client, params, matrix(client, feature_weights=weights))
    assert out["booster"].get_score().keys() == {"f200", "f1900"}


@pytest.mark.parametrize("strategy", ["one_output_per_tree", "multi_output_tree"])
def test_several_targets(client, strategy):
    targets, params = np.column_stack([y, X[:, 5]]), {"multi_strategy": strategy}
    booster = dask_boost.train(client, params, matrix(client, labels=targets), ROUNDS)["booster"]
    expected = oracle(WIDE, targets, params)
    assert_same_model(booster, expected, WIDE)
    predicted = dask_boost.predict(client, booster, parts(WIDE)).compute()
    assert_close(predicted, expected.inplace_predict(WIDE))


@pytest.mark.parametrize("storage", ["memory", "disk"])
@pytest.mark.parametrize("kind", [dask_boost.DaskQuantileDMatrix, dask_boost.DaskDMatrix])
def test_both_matrices_in_both_places_with_weights_and_evals(client, kind, storage):
    weight = np.arange(len(y), dtype="f4") % 3 + 1
    options = {"min_values_per_bin": 1} if kind is dask_boost.DaskQuantileDMatrix else {}
    dtrain = kind(
        client, parts(WIDE), chunked(y), weight=chunked(weight), storage=storage, **options
    )
    unseen = WIDE[:1] + scipy.sparse.eye(1, WIDE.shape[1], 7)
    evals = [(dtrain, "train"), (kind(client, parts(unseen), chunked(y[:1]), storage=storage), "v")]
    out = dask_boost.train(client, {}, dtrain, ROUNDS, evals=evals, verbose_eval=False)
    expected = oracle(WIDE, y, weight=weight)
    assert_same_model(out["booster"], expected, WIDE)
    assert_close(out["history"]["v"]["rmse"][-1], abs(expected.inplace_predict(unseen) - y[0]))
    assert {worker.storage for worker in out["report"].plan.workers} == {storage}


@pytest.mark.parametrize(
    "params", [{"tree_method": "approx"}, {"booster": "gblinear", "updater": "coord_descent"}]
)
def test_methods_that_need_raw_values(client, params):
    dtrain = dask_boost.DaskDMatrix(client, parts(WIDE), chunked(y))
    out = dask_boost.train(client, params, dtrain, ROUNDS)
    expected = oracle(WIDE, y, params).predict(xgboost.DMatrix(WIDE))
    assert_close(dask_boost.predict(client, out, parts(WIDE)).compute(), expected)


def test_further_training_on_data_that_lacks_a_column_the_model_uses(client):
    model = oracle(WIDE, y)
    later = scipy.sparse.csr_matrix(WIDE.multiply(np.arange(WIDE.shape[1]) != 1900))
    later.eliminate_zeros()
    booster = dask_boost.train(client, {}, matrix(client, later), 2, xgb_model=model)["booster"]
    assert_same_model(
        booster, xgboost.train({}, xgboost.DMatrix(later, y), 2, xgb_model=model), WIDE
    )


def test_further_training_keeps_the_models_parameters(client):
    params, dtrain = {"eta": 0.05, "monotone_constraints": SIGNS}, matrix(client)
    booster = dask_boost.train(client, params, dtrain, 2)["booster"]
    for _ in range(2):
        booster = dask_boost.train(client, {}, dtrain, 2, xgb_model=booster)["booster"]
    assert_same_model(booster, oracle(WIDE, y, params, 6), WIDE)


def test_a_model_can_be_refreshed(client):
    model, params = oracle(WIDE, y), {"process_type": "update", "updater": "refresh"}
    dtrain = dask_boost.DaskDMatrix(client, parts(WIDE), chunked(2 * y))
    booster = dask_boost.train(client, params, dtrain, ROUNDS, xgb_model=model)["booster"]
    expected = xgboost.train(params, xgboost.DMatrix(WIDE, 2 * y), ROUNDS, xgb_model=model)
    assert booster.num_boosted_rounds() == ROUNDS
    assert_same_model(booster, expected, WIDE)


def test_bins_are_not_merged_where_the_model_splits(client):
    rng = np.random.default_rng(0)
    counts = scipy.sparse.random(
        4000, 100, 0.02, "csr", "f4", rng, data_rvs=lambda n: rng.integers(1, 6, n)
    )
    labels = (counts @ rng.normal(size=100)).astype("f4")
    model = oracle(counts[500:], labels[500:], rounds=100)

    def starting_error(dtrain):
        options = {"evals": [(dtrain, "train")], "xgb_model": model, "verbose_eval": False}
        return dask_boost.train(client, {"eta": 0}, dtrain, 1, **options)["history"]["train"][
            "rmse"
        ]

    def fresh_trees(dtrain):
        return dask_boost.train(client, {}, dtrain)["booster"].get_dump()

    merged, whole = (
        matrix(client, counts[:500], labels[:500], min_values_per_bin=n) for n in (None, 1)
    )
    before = fresh_trees(merged)
    assert_close(starting_error(merged), starting_error(whole))
    assert fresh_trees(merged) == before


def test_continuing_on_merged_bins_equals_training_at_once(client):
    csr, labels = random_csr(3000, 400, 8)
    labels = labels + csr[:, :40].sum(axis=1).A1
    dtrain = matrix(client, csr, labels, min_values_per_bin=None)
    first = dask_boost.train(client, {}, dtrain, 3)["booster"]
    out = dask_boost.train(client, {}, dtrain, 3, xgb_model=first)
    assert "binning" not in out["report"].seconds
    assert_same_model(out["booster"], dask_boost.train(client, {}, dtrain, 6)["booster"], csr)


class Constrain(TrainingCallback):
    def before_training(self, model):
        model.set_param("monotone_constraints", str(SIGNS))
        return model


def test_a_callback_cannot_set_constraints(client):
    with pytest.raises(NotImplementedError, match="cannot set monotone_constraints"):
        dask_boost.train(client, {}, matrix(client), 1, callbacks=[Constrain()])


class Inspect(TrainingCallback):
    def after_iteration(self, model, epoch, evals_log):
        predicted = pickle.loads(pickle.dumps(model)).inplace_predict(WIDE[:9])
        np.testing.assert_array_equal(model.predict(xgboost.DMatrix(WIDE[:9])), predicted)
        model.set_attr(seen=f"{model.num_features()} {model.num_boosted_rounds()}")
        return False


def test_callbacks_see_the_users_columns(client, tmp_path):
    def callbacks():
        rates = LearningRateScheduler([0.5, 0.2, 0.9, 2.5, 2.5, 2.5, 2.5])
        return [rates, Inspect(), EarlyStopping(rounds=2, save_best=True)]

    dtrain, local = matrix(client), xgboost.DMatrix(WIDE, y)
    saving = TrainingCheckPoint(tmp_path, interval=2)
    options = {"evals": [(dtrain, "train")], "verbose_eval": False}
    booster = dask_boost.train(client, {}, dtrain, 7, callbacks=[*callbacks(), saving], **options)[
        "booster"
    ]
    options["evals"] = [(local, "train")]
    expected = xgboost.train({}, local, 7, callbacks=callbacks(), **options)
    assert_same_model(booster, expected, WIDE)
    assert booster.best_iteration == expected.best_iteration < 6
    assert booster.attr("seen") == expected.attr("seen")
    assert_same_model(xgboost.Booster(model_file=next(tmp_path.glob("*_2.*"))), expected[:3], WIDE)


class Swap(TrainingCallback):
    def __init__(self, model):
        self.model = model

    def after_training(self, model):
        return self.model


def test_a_callback_may_return_a_model_of_its_own(client):
    own = oracle(WIDE, -y)
    out = dask_boost.train(client, {}, matrix(client), 1, callbacks=[Swap(own)])
    assert_same_model(out["booster"], own, WIDE)
    with pytest.raises(DataError, match="columns which are empty"):
        dask_boost.train(client, {}, matrix(client, WIDE[:, ::-1]), 1, callbacks=[Swap(own)])


@pytest.mark.parametrize("width", [10**6, 2**31 - 1])
def test_any_width_fits_and_predicts_in_little_memory(client, width):
    csr, labels = random_csr(2000, width, 10)
    booster = fit(client, parts(csr), chunked(labels), {"eta": 1})
    assert booster.num_features() == width
    assert set(split_positions(booster)) <= {width - 1, width - 2}
    assert_close(dask_boost.predict(client, booster, parts(csr)).compute(), labels)
    with pytest.raises(BudgetError, match="pred_contribs"):
        dask_boost.predict(client, booster, parts(csr), pred_interactions=True)


def test_a_column_with_three_values_can_be_split_on(client):
    csr, _ = random_csr(300_000, 1000, 8)
    rare = scipy.sparse.coo_matrix(([1, 2, 3], ([5, 140_000, 299_999], [0, 0, 0])))
    data = scipy.sparse.hstack([csr, rare], "csr", dtype="f4")
    labels = 100 * (rare.toarray()[:, 0] > 0).astype("f4")
    booster = fit(client, parts(data, 70_000), chunked(labels, 10**5), {"max_depth": 1}, 1)
    assert booster.get_score().keys() == {"f1000"}


@pytest.mark.faults
def test_partitions_and_storage_do_not_change_the_trees(client):
    csr, _ = random_csr(260_000, 500, 20)
    csr = csr[np.argsort(np.diff(csr.indptr), kind="stable")]
    labels, params = csr @ np.sin(np.arange(500, dtype="f4")), {"max_depth": 3}
    one = fit(client, parts(csr, 260_000), chunked(labels, 10**5), params, 2)
    other = fit(client, parts(csr, 9000), chunked(labels, 10**5), params, 2, storage="disk")
    assert one.get_dump() == other.get_dump()


def test_min_values_per_bin_shrinks_the_histograms(client):
    csr, labels = random_csr(20_000, 2000, 10)

    def histograms(least):
        plan = dask_boost.plan(client, {}, matrix(client, csr, labels, min_values_per_bin=least))
        return plan.workers[0].phases["boosting"]["histograms"]

    assert histograms(None) == histograms(16) < histograms(1) / 10
    with pytest.raises(ValueError, match="min_values_per_bin is 0"):
        histograms(0)
    with pytest.raises(ValueError, match="those of ref"):
        matrix(client, ref=matrix(client), min_values_per_bin=4)


@pytest.mark.faults
@pytest.mark.in_process(False)
def test_too_many_bins_are_refused_with_a_remedy(client):
    csr, labels = random_csr(100_000, 100_000, 30)
    with pytest.raises(BudgetError, match=r"largest term is histograms.*max_depth="):
        fit(client, parts(csr, 20_000), chunked(labels, 10**5), {"max_depth": 12})
