"""What is installed must work with no checkout in sight."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import xgboost

from tests.support import coarse_frame

ROOT = Path(__file__).parent.parent
PIP = [sys.executable, "-m", "pip", "--quiet"]
SCRIPT = """
import os, sys, dask.cli, dask_boost, dask_boost_cli, dask_boost._views

for module in (dask_boost, dask_boost_cli):
    assert module.__file__.startswith(os.getcwd())
assert "No fit" in dask_boost._views.render("dashboard", cards=[], source="")
sys.argv[1:] = "boost train t.parquet --target y --model m.json --rounds 3".split()
dask.cli.run_cli()
"""


@pytest.mark.faults
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_trains(source, tmp_path):
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run([*PIP, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT], check=True)
        (requirement,) = tmp_path.glob("*.whl")
    elif not (ROOT / ".git").exists():
        pytest.skip("needs a clone")
    site = tmp_path / "site"
    subprocess.run([*PIP, "install", "--no-deps", "--target", site, requirement], check=True)
    coarse_frame().to_parquet(tmp_path / "t.parquet")
    variables = os.environ | {"PYTHONPATH": str(site)}
    subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, env=variables, check=True)
    assert xgboost.Booster(model_file=tmp_path / "m.json").num_boosted_rounds() == 3
