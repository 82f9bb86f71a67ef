import re
import subprocess
import sys
from pathlib import Path

import xgboost

EXAMPLES = Path(__file__).parent.parent / "examples"


def test_flights(tmp_path):
    command = [sys.executable, EXAMPLES / "flights.py"]
    output = subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True)
    ours, single = map(float, re.findall(r"([\d.]+) minutes", output.stdout))
    assert ours < 1.02 * single
    assert xgboost.Booster(model_file=tmp_path / "flights.json").num_boosted_rounds() == 100
