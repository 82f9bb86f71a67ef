import re
import subprocess
import sys
import textwrap
from pathlib import Path

import nbclient
import nbformat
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
    page = (ROOT / "docs" / "guide.md").read_text()
    code = textwrap.indent("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), "    ")
    (tmp_path / "guide.py").write_text(f'if __name__ == "__main__":\n{code}')
    output = output_of(tmp_path / "guide.py", tmp_path)
    assert 0.62 < float(re.search(r"'auc': ([\d.]+)", output)[1]) < 0.8
    assert re.search(r"Risk: 0\.[5-9]\d\. Warn: True", output)
    assert len(pd.read_parquet(tmp_path / "risks")) == 300_326
    assert sorted(path.name for path in tmp_path.glob("*.png")) == ["curves.png", "importances.png"]

    (commands,) = re.findall(r"```sh\n(.*?)```", page, re.DOTALL)
    (tmp_path / "job.sh").write_text(f'PATH="{Path(sys.executable).parent}:$PATH"\n{commands}')
    in_shell = subprocess.check_output(["sh", "-e", "job.sh"], cwd=tmp_path, text=True)
    by_origin = re.compile(r"^([A-Z]{3}) +(0\.\d{4})", re.MULTILINE)
    assert len(by_origin.findall(output)) == 3
    assert by_origin.findall(in_shell) == by_origin.findall(output)
    names = "later.json", "from-the-shell.json"
    ours, theirs = (xgboost.Booster(model_file=tmp_path / name).get_score() for name in names)
    assert ours == theirs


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
