"""``docker-compose.yml``, without Docker: its settings, and its commands as plain processes."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import pytest
import yaml
from distributed import Client

from tests.support import (
    assert_same_model,
    chunked,
    coarse_data,
    fit,
    free_port,
    oracle,
    running,
    wait_until,
)

pytestmark = pytest.mark.faults

FILE = Path(__file__).parents[2] / "docker-compose.yml"


def test_compose_accepts_it_and_nothing_is_published_beyond_loopback():
    if not shutil.which("docker-compose"):
        pytest.skip("needs docker-compose")
    command = ["docker-compose", "--file", FILE, "--profile", "gpu", "config", "--format", "json"]
    output = subprocess.check_output(command, env=os.environ | {"WORKER_MEMORY": "3GiB"})
    services = json.loads(output)["services"]
    assert services.keys() == {"scheduler", "worker", "gpu-worker", "jupyter"}
    ports = [port for service in services.values() for port in service.get("ports", ())]
    assert [port["host_ip"] for port in ports] == ["127.0.0.1"] * 3
    assert int(services["worker"]["mem_limit"]) == 3 * 2**30
    assert "3GiB" in services["worker"]["command"]


def status_of(url):
    try:
        return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url).status
    except urllib.error.HTTPError as error:
        return error.code
    except OSError:
        return None


def test_the_services_commands(tmp_path):
    ports = {port: free_port() for port in ("8786", "8787", "8888")}
    places = ports | {"0.0.0.0": "127.0.0.1", "//scheduler": "//127.0.0.1"}
    places |= {"/spill": tmp_path / "spill", "/work": tmp_path}
    text = re.sub(r"\$\{\w+:-(.*?)\}", r"\1", FILE.read_text())
    text = re.sub("|".join(map(re.escape, places)), lambda match: str(places[match[0]]), text)
    services = yaml.safe_load(text)["services"]
    shared = os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "HOME": str(tmp_path),
    }
    # The image has a user of its own.
    as_root = {"jupyter": ["--allow-root"] if os.geteuid() == 0 else []}
    X, y = coarse_data()

    with contextlib.ExitStack() as stack:
        for name in ("scheduler", *["worker"] * services["worker"]["scale"], "jupyter"):
            command = services[name]["command"].split() + as_root.get(name, [])
            environment = shared | services[name].get("environment", {})
            stack.enter_context(running(command, env=environment, cwd=tmp_path))

        address = services["jupyter"]["environment"]["DASK_SCHEDULER_ADDRESS"]
        with Client(address, set_as_default=False, timeout=60) as client:
            client.wait_for_workers(2, timeout=60)
            booster = fit(client, chunked(X), chunked(y), storage="disk")
            for worker in client.scheduler_info()["workers"].values():
                assert worker["memory_limit"] == 4 * 2**30
                assert Path(worker["local_directory"]).is_relative_to(tmp_path / "spill")
        assert_same_model(booster, oracle(X, y), X)
        assert status_of(f"http://127.0.0.1:{ports['8787']}/individual-plots.json") == 200

        jupyter = f"http://127.0.0.1:{ports['8888']}"
        wait_until(lambda: status_of(f"{jupyter}/api"), seconds=60)
        (server,) = tmp_path.rglob("jpserver-*.json")
        token = json.loads(server.read_text())["token"]
        assert status_of(f"{jupyter}/api/contents") == 403
        assert status_of(f"{jupyter}/dask/clusters?token={token}") == 200
