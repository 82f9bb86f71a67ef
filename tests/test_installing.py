"""What is installed must work with no checkout in sight."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import xgboost

from tests.support import coarse_frame, documented_code

ROOT = Path(__file__).parent.parent
PIP = [sys.executable, "-m", "pip", "--quiet"]
SCRIPT = """
import os, sys, dask.cli, dask_boost, dask_boost_cli, dask_boost._views

for module in (dask_boost, dask_boost_cli):
    assert module.__file__.startswith(os.getcwd())
assert "No fit" in dask_boost._views.render("dashboard", cards=[], idle=None, source="")
sys.argv[1:] = "boost train t.parquet --target y --model m.json --rounds 3".split()
dask.cli.run_cli()
"""


def installed(requirement, folder):
    """Returns the environment for a process that has the package from this requirement."""
    site = folder / "site"
    subprocess.run([*PIP, "install", "--no-deps", "--target", site, requirement], check=True)
    return os.environ | {"PYTHONPATH": str(site)}


@pytest.mark.faults
def test_the_distributions_pass_twine_and_run_the_readmes_example(tmp_path):
    """The wheel is built from the sdist, so that shows both to be complete."""
    subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, ROOT], check=True)
    (wheel,), (sdist,) = tmp_path.glob("*.whl"), tmp_path.glob("*.tar.gz")
    subprocess.run([sys.executable, "-m", "twine", "check", "--strict", wheel, sdist], check=True)
    example = documented_code("../README.md", "__main__")
    example = example.replace("Client()", "Client(n_workers=2, dashboard_address=None)")
    check = "import dask_boost, os\nassert dask_boost.__file__.startswith(os.getcwd())\n"
    (tmp_path / "example.py").write_text(check + example)
    variables = installed(wheel, tmp_path)
    subprocess.run([sys.executable, "example.py"], cwd=tmp_path, env=variables, check=True)
    assert xgboost.Booster(model_file=tmp_path / "model.json").num_boosted_rounds() == 50


@pytest.mark.faults
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a clone")
def test_a_copy_from_git_has_the_command_and_the_pages(tmp_path):
    variables = installed(f"git+{ROOT.as_uri()}", tmp_path)
    coarse_frame().to_parquet(tmp_path / "t.parquet")
    subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, env=variables, check=True)
    assert xgboost.Booster(model_file=tmp_path / "m.json").num_boosted_rounds() == 3
