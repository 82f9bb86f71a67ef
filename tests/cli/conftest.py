import logging
import signal
import warnings

import numpy as np
import pytest
from click.testing import CliRunner

from dask_boost_cli import boost
from tests.support import coarse_frame

TABLE = coarse_frame(900)


@pytest.fixture
def command(client, tmp_path, monkeypatch):
    """Runs on the shared cluster, in a folder that has the table in three files."""

    def run(line, *more, fails=False):
        arguments = [*line.split(), *more]
        if "--scheduler" not in line:
            arguments += ["--scheduler", client.scheduler.address]
        with warnings.catch_warnings():
            result = CliRunner().invoke(boost, arguments, catch_exceptions=False)
        assert result.exit_code == fails, result.output
        assert not list(tmp_path.glob(".*"))
        return result.stderr[result.stderr.index("Error: ") :] if fails else result.output

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    write(TABLE.assign(id=[f"row {i}" for i in TABLE.index]), tmp_path / "table")
    level = logging.getLogger("distributed").level
    yield run
    logging.getLogger("distributed").setLevel(level)


def write(table, folder, files=3):
    folder.mkdir()
    for i, rows in enumerate(np.array_split(np.arange(len(table)), files)):
        table.iloc[rows].to_parquet(folder / f"{i}.parquet")
