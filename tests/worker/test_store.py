import errno
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from dask_boost import BudgetError, DaskBoostError
from dask_boost._blocks.block import Block, BlockKey
from dask_boost._config import Limits
from dask_boost._worker.disk import Disk, is_in_memory
from dask_boost._worker.store import BlockStore

BLOCK = Block(np.arange(250, dtype=np.float32).reshape(-1, 2), {1: ["a", "b"]})
KEYS = [BlockKey("data", i, 0) for i in range(3)]


def test_spilled_blocks_are_private_and_go_with_their_store(tmp_path):
    disk = Disk("w", str(tmp_path))
    store = BlockStore(disk)
    store.put(KEYS[0], BLOCK, Limits())
    assert (store.memory_bytes, list(tmp_path.iterdir())) == (1000, [])
    store.spill(Limits())
    store.put(KEYS[1], BLOCK, Limits())
    assert (store.memory_bytes, disk.used) == (0, 2000)
    np.testing.assert_array_equal(store.get(KEYS[0]).values, BLOCK.values)
    assert store.get(KEYS[1]).category_names == BLOCK.category_names
    modes = sorted(stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*"))
    assert modes == [0o600, 0o600, 0o700]
    del store
    assert (disk.used, list(tmp_path.iterdir())) == (0, [])


def test_the_limit_and_the_free_space_are_checked_first(tmp_path):
    disk, limits = Disk("w", str(tmp_path)), Limits(disk_limit=1500)
    claim = disk.claim(1000, limits)
    with pytest.raises(BudgetError, match=r"Worker w needs at least 1\.95 kiB .* allows 1\.46 kiB"):
        disk.claim(1000, limits)
    del claim
    disk.claim(1000, limits)
    with pytest.raises(BudgetError, match="is full"):
        disk.claim(2**62, Limits())


def test_a_failed_write_is_a_budget_error(tmp_path):
    with pytest.raises(BudgetError, match="is full"), Disk("w", str(tmp_path)).writing(Limits()):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")


def test_the_directory_is_expanded_on_the_worker(tmp_path, monkeypatch):
    disk = Disk("w", "unused")
    monkeypatch.setenv("SCRATCH", str(tmp_path))
    assert disk.directory(Limits(disk_directory="$SCRATCH/spill")) == tmp_path / "spill"
    with pytest.raises(DaskBoostError, match="variable"):
        disk.directory(Limits(disk_directory="$NO_SUCH_VARIABLE/spill"))
    (tmp_path / "file").touch()
    with pytest.raises(DaskBoostError, match="cannot use"):
        disk.directory(Limits(disk_directory="$SCRATCH/file/spill"))


def test_a_killed_workers_files_are_removed_and_a_live_ones_are_not(tmp_path):
    script = (
        "import os; from dask_boost._config import Limits;"
        "from dask_boost._worker.disk import Disk;"
        f"claim = Disk('w', {str(tmp_path)!r}).claim(1, Limits()); claim.path.touch(); os._exit(0)"
    )
    live = Disk("live", str(tmp_path)).claim(1, Limits())
    live.path.touch()
    subprocess.run([sys.executable, "-c", script], check=True)
    assert len(list(tmp_path.glob("*/*"))) == 2
    Disk("new", str(tmp_path)).claim(1, Limits())
    assert list(tmp_path.glob("*/*")) == [live.path]


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/shm")
def test_tmpfs_is_memory():
    assert is_in_memory(Path("/dev/shm/spill"))
    assert not is_in_memory(Path("/proc"))


FILLING = """
import contextlib, os, shutil, sys
import dask, dask.array as da, dask_boost
from dask_boost._worker import binning
from distributed import Client

prepare = binning._PageDirectory.prepare_for_page

def fill_after_the_check(self, headroom):
    prepare(self, headroom)
    if self.claim.files():
        with open(f"{sys.argv[1]}/other", "ab") as file, contextlib.suppress(OSError):
            os.posix_fallocate(file.fileno(), file.tell(), shutil.disk_usage(sys.argv[1]).free)

binning._PageDirectory.prepare_for_page = fill_after_the_check
dask.config.set({"boost.disk.directory": sys.argv[1]})
with Client(processes=False, n_workers=1, dashboard_address=None) as client:
    X = da.random.default_rng(0).random((50_000, 20), dtype="f4")
    matrix = dask_boost.DaskQuantileDMatrix(client, X, X[:, 0], storage="disk")
    dask_boost.train(client, {}, matrix, 1)
"""


@pytest.mark.faults
def test_a_page_is_written_although_another_program_has_just_filled_the_disk(tmp_path):
    """Without its reservation, XGBoost would abort the process."""
    image, folder = tmp_path / "image", tmp_path / "disk"
    folder.mkdir()
    mount = (
        f"truncate -s 200M {image} && mkfs.ext4 -q -m 0 {image} && mount -o loop {image} {folder}"
    )
    if subprocess.run(["unshare", "-m", "sh", "-c", mount]).returncode:
        pytest.skip("needs root and loop devices")
    run = f'mount -o loop {image} {folder} && exec "$@"'
    command = ["unshare", "-m", "sh", "-c", run, "sh", sys.executable, "-c", FILLING, folder]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
