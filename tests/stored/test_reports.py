"""A report pickles as plain data, which names nothing that may move."""

import pickle
import pickletools

import pytest

import dask_boost
from dask_boost import DataError
from tests.stored.test_models import RELEASES
from tests.support import chunked, coarse_data

X, Y = coarse_data()


def modules_named_by(pickled):
    texts = (argument for _, argument, _ in pickletools.genops(pickled))
    return {text for text in texts if isinstance(text, str) and text.startswith("dask_boost.")}


def assert_round_trip(report):
    pickled = pickle.dumps(report)
    assert modules_named_by(pickled) == {"dask_boost._stored"}
    loaded = pickle.loads(pickled)
    assert loaded == report
    assert (repr(loaded), loaded.to_json()) == (repr(report), report.to_json())
    assert loaded._repr_html_() == report._repr_html_()


def test_an_estimator_names_only_itself_and_the_loader(client):
    model = dask_boost.DaskXGBRegressor(n_estimators=9, early_stopping_rounds=1, learning_rate=1)
    model.fit(chunked(X), chunked(Y), eval_set=[(chunked(X), chunked(-Y))], verbose=False)
    assert model.report_.stopped_early
    assert_round_trip(model.report_)
    expected = {"dask_boost.estimators.api", "dask_boost._stored"}
    assert modules_named_by(pickle.dumps(model)) == expected


def test_the_reports_of_a_release_can_be_pickled_again():
    reports = pickle.loads(
        next(path for release in RELEASES for path in release.glob("reports.pickle")).read_bytes()
    )
    assert len(reports) > 1
    for report in reports.values():
        assert_round_trip(report)


def test_a_report_of_a_later_release_is_refused():
    with pytest.raises(DataError, match="later dask_boost"):
        dask_boost._stored.load_report({"version": 2})
