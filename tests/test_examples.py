import re
import subprocess
import sys
from pathlib import Path

import pytest
import xgboost

EXAMPLES = Path(__file__).parent.parent / "examples"


def test_flights(tmp_path):
    command = [sys.executable, EXAMPLES / "flights.py"]
    output = subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True)
    ours, single = map(float, re.findall(r"([\d.]+) minutes", output.stdout))
    assert ours < 1.02 * single
    assert xgboost.Booster(model_file=tmp_path / "flights.json").num_boosted_rounds() == 100


@pytest.mark.slow
def test_text(tmp_path):
    command = [sys.executable, EXAMPLES / "text.py"]
    output = subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True)
    accuracy, guessing = map(float, re.findall(r": (0\.\d+)$", output.stdout, re.MULTILINE))
    assert accuracy > guessing + 0.2
    assert "1,048,576 columns" in output.stdout


@pytest.mark.slow
def test_tuning(tmp_path):
    command = [sys.executable, EXAMPLES / "tuning.py"]
    output = subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True)
    pruned, binned = map(int, re.findall(r"(?:Pruned|Binned) (\d+)", output.stdout))
    assert pruned > 0
    assert binned == 1
