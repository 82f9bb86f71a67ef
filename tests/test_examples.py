import re
import subprocess
import sys
import textwrap
from pathlib import Path

import dask.dataframe as dd
import nbclient
import nbformat
import numpy as np
import pandas as pd
import pytest
import xgboost

pytestmark = pytest.mark.timeout(600)

ROOT = Path(__file__).parent.parent
EXAMPLES = ROOT / "examples"


def output_of(script, folder):
    command = [sys.executable, script]
    return subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.mark.faults
def test_the_quick_start(tmp_path):
    (script,) = re.findall("```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    (tmp_path / "start.py").write_text(script)
    output = output_of("start.py", tmp_path)
    assert float(re.findall(r"valid-rmse:([\d.]+)", output)[-1]) < 0.1
    assert xgboost.Booster(model_file=tmp_path / "model.json").num_boosted_rounds() == 50


@pytest.mark.faults
def test_flights(tmp_path):
    output = output_of(EXAMPLES / "flights.py", tmp_path)
    ours, single = map(float, re.findall(r"([\d.]+) minutes", output))
    assert ours < 1.02 * single
    assert xgboost.Booster(model_file=tmp_path / "flights.json").num_boosted_rounds() == 100


@pytest.mark.faults
def test_study(tmp_path):
    output = output_of(EXAMPLES / "study.py", tmp_path)
    by_aircraft, later = map(float, re.findall(r"^RMSE.*: ([\d.]+)$", output, re.MULTILINE))
    assert 15 < by_aircraft < 20  # The delays have a deviation of 45 minutes.
    assert 15 < later < 20
    assert "over 2,000 miles" in output


@pytest.mark.faults
def test_larger_than_memory(tmp_path):
    output = output_of(EXAMPLES / "larger_than_memory.py", tmp_path)
    data, limit, peak = map(float, re.findall(r": ([\d.]+) GB$", output, re.MULTILINE))
    assert data > 2 * limit > 2 * peak
    assert " disk " in output.splitlines()[1]


@pytest.mark.faults
def test_text(tmp_path):
    output = output_of(EXAMPLES / "text.py", tmp_path)
    accuracy, guessing = map(float, re.findall(r": (0\.\d+)$", output, re.MULTILINE))
    assert accuracy > guessing + 0.2
    assert "1,048,576 columns" in output


@pytest.mark.faults
def test_ranking(tmp_path):
    output = output_of(EXAMPLES / "ranking.py", tmp_path)
    ranked, by_price = map(float, re.findall(r": (0\.\d+)$", output, re.MULTILINE))
    assert ranked > by_price + 0.1


@pytest.mark.faults
def test_the_guide(tmp_path):
    rng = np.random.default_rng(0)
    orders = pd.DataFrame({"order_id": range(4000), "price": rng.uniform(1, 99, 4000)})
    orders["ordered"] = pd.Timestamp("2026-01-01") + pd.to_timedelta(orders.index % 365, "D")
    orders["shop"] = rng.choice(["Lima", "Oslo"], 4000)
    orders["returned"] = orders.price + 30 * (orders.shop == "Oslo") > rng.normal(60, 9, 4000)
    dd.from_pandas(orders, 3).to_parquet(tmp_path / "orders")
    page = (EXAMPLES.parent / "docs" / "guide.md").read_text()
    code = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)).replace("=20)", "=3)")
    code = code.replace("Client()", "Client(n_workers=2, dashboard_address=None)")
    code = textwrap.indent(f"{code}\nprint(*risks)", "    ")
    (tmp_path / "guide.py").write_text(f'if __name__ == "__main__":\n{code}')
    served = output_of(tmp_path / "guide.py", tmp_path).splitlines()[-1].split()
    risks = pd.read_parquet(tmp_path / "scores").risk
    assert ((risks > 0.5) == orders.returned).mean() > 0.9
    assert list(map(float, served)) == pytest.approx(risks[:5].tolist(), abs=1e-5)


@pytest.mark.faults
def test_tuning(tmp_path):
    output = output_of(EXAMPLES / "tuning.py", tmp_path)
    assert int(re.search(r"Pruned (\d+)", output)[1]) > 0


@pytest.mark.gpu
def test_gpus(tmp_path):
    output = output_of(EXAMPLES / "gpus.py", tmp_path)
    assert "cuda:0" in output
    assert float(output.split()[-1]) < 1e-3


@pytest.mark.faults
def test_the_notebook(tmp_path):
    notebook = nbformat.read(EXAMPLES / "tour.ipynb", 4)
    for cell in notebook.cells:  # Dask warns if another test's cluster has its usual port.
        cell.source = cell.source.replace("Client(", 'Client(dashboard_address="127.0.0.1:0", ')
    nbclient.execute(notebook, cwd=tmp_path)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    pages = "".join(output.get("data", {}).get("text/html", "") for output in outputs)
    assert re.findall(r"<h3>(\w+) <span", pages) == ["DaskQuantileDMatrix", "Plan", "Report"]
    assert not [output.text for output in outputs if output.get("name") == "stderr"]
