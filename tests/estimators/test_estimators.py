import asyncio
import functools
import pickle

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xgboost
from distributed import Client
from sklearn.metrics import mean_absolute_error, mean_pinball_loss, ndcg_score

import dask_boost
from dask_boost import DaskXGBClassifier, DaskXGBRanker, DaskXGBRegressor, DataError
from tests.containers import sparse_data, sparse_frame
from tests.support import Tally, assert_close, chunked, coarse_data, counted

pytestmark = pytest.mark.filterwarnings("ignore:.*is deprecated")

X, Y = coarse_data(1500)
FRAME = pd.DataFrame(X, np.random.default_rng(0).permutation(len(X)), list("abcdef"))
THREE = np.digitize(Y, [-3, 3])
QID = np.arange(len(Y)) // 10
SMALL = {"n_estimators": 4, "max_depth": 3}
ALL_ROWS = {"subsample": 1}
# The estimator, its parameters, and the labels.
CASES = {
    "regressor": ("Regressor", {}, Y),
    "multi-output": ("Regressor", {}, np.column_stack([Y, -Y])),
    "approx": ("Regressor", {"tree_method": "approx"}, Y),
    "binary": ("Classifier", {}, (Y > 0).astype(int)),
    "multiclass": ("Classifier", {}, THREE),
    "softmax": ("Classifier", {"objective": "multi:softmax"}, THREE),
    "multi-label": ("Classifier", {}, np.column_stack([Y > 0, Y > 4]).astype(int)),
    "forest": ("RFRegressor", ALL_ROWS, Y),
    "forest classifier": ("RFClassifier", ALL_ROWS, THREE),
}


def lazy_frame(values):
    return dd.from_pandas(pd.DataFrame(values).squeeze(axis=1).reset_index(drop=True), 3)


@pytest.mark.parametrize("case", CASES)
def test_equals_xgboosts_own(client, case):
    kind, params, y = CASES[case]
    frame, lazy = FRAME.reset_index(drop=True), lazy_frame(FRAME)
    ours = getattr(dask_boost, f"DaskXGB{kind}")(**SMALL, **params)
    theirs = getattr(xgboost, f"XGB{kind}")(**SMALL, **params)
    before = ours.get_params()
    assert ours.fit(lazy, lazy_frame(y), eval_set=[(frame[:99], y[:99])], verbose=False) is ours
    theirs.fit(frame, y, eval_set=[(frame[:99], y[:99])], verbose=False)
    assert ours.get_params() == before
    assert_close(*(list(m.evals_result()["validation_0"].values()) for m in (ours, theirs)))
    assert_close(ours.feature_importances_, theirs.feature_importances_)
    assert list(ours.feature_names_in_) == list("abcdef")
    assert_close(ours.score(lazy, chunked(y)), theirs.score(frame, y))
    methods = [("predict", {}), ("predict", {"output_margin": True}), ("apply", {})]
    for method, options in methods + [("predict_proba", {})] * hasattr(theirs, "predict_proba"):
        expected = getattr(theirs, method)(frame, **options)
        from_frame, from_array, here = (
            getattr(ours, method)(data, **options) for data in (lazy, chunked(X), FRAME)
        )
        is_series = expected.ndim == 1 and method == "predict"
        assert type(from_frame) is (dd.Series if is_series else da.Array)
        assert (type(from_array), type(here)) == (da.Array, np.ndarray)
        assert method != "apply" or from_frame.shape == expected.shape
        for result in dask.compute(from_frame, from_array, here):
            assert result.shape == expected.shape
            assert result.dtype == from_array.dtype
            assert_close(result, expected)


@pytest.mark.parametrize(
    "classes",
    [
        np.array(["bird", "cat", "æøå"], object),
        np.array([False, True]),
        np.array([-7, 3, 2**40 + 1]),
        pd.Categorical(["a", "b", "c"], ["unused", "c", "b", "a"]),
    ],
    ids=["text", "booleans", "integers", "categorical"],
)
def test_labels_of_any_kind_some_on_one_worker_only(client, tmp_path, classes):
    order = np.argsort(Y)
    numbers = THREE[order].clip(max=len(classes) - 1)
    labels, reads = lazy_frame(pd.Series(classes[numbers])), Tally(tmp_path)
    model = DaskXGBClassifier(**SMALL)
    model.fit(counted(X[order], reads), labels, eval_set=[(X[order][-9:], classes[numbers][-9:])])
    expected = np.asarray(classes)[xgboost.XGBClassifier(**SMALL).fit(X[order], numbers).predict(X)]
    assert len(reads.items()) == 3
    model.save_model(tmp_path / "model.json")
    (loaded := DaskXGBClassifier()).load_model(tmp_path / "model.json")
    for own in (model, loaded, pickle.loads(pickle.dumps(model))):
        assert own.classes_.tolist() == list(classes)
        assert own.n_classes_ == len(classes)
        assert own.predict(X).tolist() == expected.tolist()
    assert loaded.predict(lazy_frame(X)).compute().tolist() == expected.tolist()


def test_a_continued_classifier_keeps_its_classes(client):
    labels, some = np.array(list("abc"))[THREE], THREE != 0
    first = DaskXGBClassifier(**SMALL).fit(X, labels)
    second = DaskXGBClassifier(**SMALL).fit(X[some], labels[some], xgb_model=first)
    assert list(second.classes_) == list("abc")
    assert second.get_booster().num_boosted_rounds() == 8
    assert second.score(X[some], labels[some]) > first.score(X[some], labels[some])
    with pytest.raises(DataError, match="A label is 'z'"):
        DaskXGBClassifier().fit(X, np.where(some, labels, "z"), xgb_model=first)


@pytest.mark.parametrize("objective", ["binary:hinge", "binary:logitraw", "multi:softprob"])
def test_the_users_objective_stays(client, objective):
    model = DaskXGBClassifier(**SMALL, objective=objective).fit(X, Y > 0)
    assert model.objective == objective
    assert objective in model.get_booster().save_config()
    chances = model.predict_proba(X)
    assert_close(chances.sum(axis=1), 1)
    assert 0 <= chances.min() <= chances.max() <= 1
    assert (model.predict(X) == chances.argmax(axis=1)).all()
    assert model.score(X, Y > 0) > 0.7


@pytest.mark.parametrize(
    ("labels", "params", "message"),
    [
        (Y, {}, "train a regression"),
        (np.where(Y > 0, "a", None), {}, "missing value"),
        (np.array([1, "1"] * 750, object), {}, "mixes types"),
        (np.full(len(Y), 5), {}, "only the class 5"),
        (THREE, {"objective": "binary:hinge"}, "3 classes, and the objective"),
        (THREE, {"num_class": 4}, "Leave num_class unset"),
        (THREE[1:], {}, "1,500 rows, but label has 1,499"),
    ],
)
def test_labels_that_cannot_be_used(client, labels, params, message):
    with pytest.raises(DataError, match=message):
        DaskXGBClassifier(**params).fit(X, labels)


def test_tables_in_memory(client):
    mixed = FRAME.assign(b=np.where(X[:, 1] > 0, "u", "v"), c=FRAME.c.astype(object))
    clean = mixed.astype({"b": "category", "c": float})
    wide, y = sparse_data()
    csr = scipy.sparse.csr_matrix(wide)
    for given, same, labels in [
        (X.tolist(), X, Y.tolist()),
        (mixed, clean, pd.Series(Y)),
        (csr.tocoo(), csr, y),
        (sparse_frame(wide), csr, y[:, None]),
    ]:
        expected = xgboost.XGBRegressor(**SMALL, enable_categorical=True).fit(same, labels)
        model = DaskXGBRegressor(**SMALL).fit(given, labels)
        assert_close(model.predict(given), expected.predict(same))


def test_a_fitted_estimator_predicts_with_no_cluster(shared_client):
    model = DaskXGBRegressor(**SMALL)
    model.client = shared_client
    copy = pickle.loads(pickle.dumps(model.fit(FRAME, Y)))
    with pytest.raises(ValueError, match="client"):
        copy.predict(chunked(X))
    expected = model.get_booster().inplace_predict(FRAME, base_margin=Y)
    assert_close(copy.predict(FRAME.iloc[:, ::-1], base_margin=Y), expected)
    assert copy.predict(FRAME[:1]).shape == (1,)
    assert copy.predict(FRAME[:0]).shape == (0,)


def test_labels_in_memory_beside_a_frame_that_dask_has_sorted(client):
    with pytest.raises(DataError, match="same index in different orders"):
        DaskXGBRegressor().fit(dd.from_pandas(FRAME, 3), pd.Series(Y, FRAME.index))


def test_functions_weights_and_early_stopping(client):
    def squared(y, scores, sample_weight):
        return (scores - y) * sample_weight, sample_weight

    noisy, weights = Y + np.random.default_rng(0).normal(0, 5, len(Y)), 1.0 + THREE
    params = {"objective": squared, "early_stopping_rounds": 2, "max_depth": 3, "base_score": 0}
    data = {"sample_weight": weights[:900], "eval_set": [(X[900:], noisy[900:])], "verbose": False}
    half = functools.partial(mean_pinball_loss, alpha=0.5)
    ours = DaskXGBRegressor(**params, eval_metric=["rmse", half, mean_absolute_error])
    theirs = xgboost.XGBRegressor(**params, eval_metric=mean_absolute_error)
    for model in (ours, theirs):
        model.fit(X[:900], noisy[:900], **data)
    assert ours.best_iteration == theirs.best_iteration < 90
    assert list(ours.evals_result_["validation_0"])[1] == "mean_pinball_loss"
    assert_close(ours.best_score, theirs.best_score)
    for rounds in (None, (0, 2)):
        assert_close(*(model.predict(X, iteration_range=rounds) for model in (ours, theirs)))
    with pytest.raises(DataError, match="would ignore the weights"):
        DaskXGBRegressor(objective=lambda y, scores: None).fit(X, Y, sample_weight=weights)


def test_ranker(client):
    def ndcg(y, scores):
        return ndcg_score([y], [scores])

    rows = np.argsort(np.arange(len(Y)) % 10, kind="stable")  # Scatters every query.
    frame = FRAME.reset_index(drop=True).assign(qid=QID)
    lazy, y = lazy_frame(frame.iloc[rows]), lazy_frame(THREE[rows])
    theirs = xgboost.XGBRanker(**SMALL).fit(frame, THREE)
    ours = DaskXGBRanker(**SMALL).fit(lazy, y)
    assert_close(ours.predict(lazy).compute(), theirs.predict(frame)[rows])
    assert_close(ours.score(lazy, y), theirs.score(frame, THREE))
    assert_close(ours.score(X, THREE, qid=QID), theirs.score(frame, THREE))

    data = {"qid": QID, "eval_set": [(X, THREE)], "eval_qid": [QID], "verbose": False}
    ours, theirs = (
        kind(**SMALL, eval_metric=ndcg).fit(X, THREE, **data).evals_result()["validation_0"]
        for kind in (DaskXGBRanker, xgboost.XGBRanker)
    )
    assert list(ours) == list(theirs)
    assert_close(list(ours.values()), list(theirs.values()))
    with pytest.raises(ValueError, match="Pass qid"):
        DaskXGBRanker().fit(X, THREE)


def test_storage_checkpoint_and_max_restarts(client, tmp_path):
    labels = np.array(list("abc"))[THREE]
    model = DaskXGBClassifier(n_estimators=2, storage="disk", checkpoint=tmp_path).fit(X, labels)
    assert list(tmp_path.glob("checkpoint-*2.zip"))
    model.set_params(n_estimators=4).fit(X, labels)
    expected = xgboost.XGBClassifier(n_estimators=4).fit(X, THREE)
    assert_close(model.predict_proba(X), expected.predict_proba(X))
    for bad in ({"storage": "tape"}, {"max_restarts": -1}, {"early_stopping_rounds": 1}):
        with pytest.raises(ValueError, match=min(bad)):
            DaskXGBRegressor(**bad).fit(X, Y)
    with pytest.raises(TypeError, match="client attribute"):
        DaskXGBRegressor(client=client).fit(X, Y)


def test_awaited_and_as_tasks(client):
    expected = xgboost.XGBClassifier(**SMALL).fit(X, THREE)

    async def main():
        async with Client(client.scheduler.address, asynchronous=True, set_as_default=False) as own:
            model = await DaskXGBClassifier(**SMALL)
            model.client = own
            await model.fit(chunked(X), chunked(THREE))
            chances = await own.compute(await model.predict_proba(chunked(X)))
            return chances, await model.score(chunked(X), chunked(THREE))

    chances, score = asyncio.run(main())
    assert_close(chances, expected.predict_proba(X))
    assert_close(score, expected.score(X, THREE))
    tasks = [client.submit(DaskXGBClassifier(**SMALL).fit, X, THREE, pure=False) for _ in range(3)]
    for model in client.gather(tasks):
        assert_close(model.predict_proba(X), chances)


def test_scores_and_margins_refuse_rows_in_another_order(client):
    X, y = coarse_data(500)
    shuffled = pd.DataFrame(X, columns=list("abcdef")).assign(y=y).sample(frac=1, random_state=0)
    by_index = dd.from_pandas(shuffled, npartitions=3)
    model = DaskXGBRegressor(n_estimators=3).fit(by_index.drop(columns="y"), by_index.y)
    for data, column in [(by_index, shuffled.y), (by_index.sort_values("a"), by_index.y)]:
        with pytest.raises(DataError, match="data and y have the same index in different"):
            model.score(data, column)
        with pytest.raises(DataError, match="data and base_margin have the same index"):
            model.predict(data, base_margin=column)
    expected = model.score(shuffled, shuffled.y)
    assert model.score(by_index, shuffled.y.sort_index()) == pytest.approx(expected)
