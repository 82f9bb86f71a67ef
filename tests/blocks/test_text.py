import numpy as np
import pandas as pd
import pytest

from dask_boost._blocks import text


@pytest.mark.parametrize(
    ("texts", "kind"),
    [
        (["1.5", "2", "-0.25", "1e-05", "nan", ""], "numbers"),
        (["31.0", "45.0"], "numbers"),
        (["0.0", "-0.0", "19.90"], "numbers"),
        (["True", "false", "None"], "numbers"),
        (["2024-02-29", "2024-03-01 10:00:00.5+01:00", "2024-03-01T10:00Z", "NaT"], "dates"),
        (["-1 days +23:00:00", "0 days 00:00:01.5", "3 days", "1 day, 2:00:00"], "durations"),
        (["10115", "80331"], None),
        (["001.1", "250.5"], None),
        (["1.1", "1.10"], None),
        (["12E3", "45E1"], None),
        (["1.5", "many"], None),
        (["1,5", "2,5"], None),
        (["1_000.5"], None),
        (["2024-13-01"], None),
        (["01/02/2024"], None),
        (["True", "maybe"], None),
        (["NA", ""], None),
        ([], None),
    ],
)
def test_what_is_plain(texts, kind):
    assert text.plain_kind(texts) == kind


@pytest.mark.parametrize(
    ("form", "texts"),
    [
        ("quantity", ["512KB", "$1.2M", "21.5°C", "850 sq ft", "85 m2", "1h 5m", "12 kg"]),
        ("quantity", ["₹500", "R$ 5.00", "5.00\u00a0€", "1\u202f234,5", "12%"]),
        ("other_date", ["01/31/2020, 14:00", "20200131T140000", "[31/Jan/2020:14:00:00 +0000]"]),
        (
            "word",
            ["N123AB", "SKU-17", "shop 12", "3rd", "12A", "221 Baker Street", "7 " + "x" * 50],
        ),
    ],
)
def test_what_looks_like_a_value(form, texts):
    assert text.by_form(texts) == {form: texts}


@pytest.mark.parametrize("seed", range(5))
def test_what_python_writes_is_read_back(seed):
    rng = np.random.default_rng(seed)
    numbers = rng.normal(size=200) * 10.0 ** rng.integers(-20, 20, 200)
    np.testing.assert_array_equal(text.parse(list(map(str, numbers.tolist())), "numbers"), numbers)
    ticks = rng.integers(-(2**41), 2**41, 200)
    dates = pd.to_datetime(ticks, unit="ms", utc=True).tz_convert("Etc/GMT+5")
    durations = pd.to_timedelta(ticks, unit="ms")
    for kind, values in (("dates", dates), ("durations", durations)):
        texts = list(map(str, values))
        assert text.plain_kind(texts) == kind
        np.testing.assert_allclose(text.parse(texts, kind), ticks / 1000, rtol=1e-15)
