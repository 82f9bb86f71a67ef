"""Hosts in network namespaces, which reach nothing but each other.

The hub has the client, and a scheduler that listens only on loopback, behind a proxy. It accepts
nothing else. Each other host has one worker. They share two networks, and Dask is told to use
``fast``; on ``front`` they can reach only the proxy.
"""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
from pathlib import Path

from distributed import Client

from tests.support import running, wait_until

NETWORKS = {"front": "198.18.1", "fast": "198.18.2"}
HUB = 100
DASK_PORTS = range(7000, 7100)
PROXY = f"{NETWORKS['front']}.{HUB}:8000"
_CLONE_NEWNET = 0x40000000


def ip_of(host):
    return f"{NETWORKS['fast']}.{host}"


class Hosts(contextlib.ExitStack):
    def __init__(self, count, directory):
        super().__init__()
        self.numbers, self._directory, self._workers = range(1, count + 1), directory, {}
        self._ports = iter(DASK_PORTS)

    def connect(self):
        for host in (HUB, *self.numbers):
            subprocess.run(["ip", "netns", "add", self._name(host)], check=True)
            self.callback(subprocess.run, ["ip", "netns", "delete", self._name(host)], check=True)
            self.run(host, "ip link set lo up")
        for network, prefix in NETWORKS.items():
            self.run(HUB, f"ip link add {network} up type bridge")
            self.run(HUB, f"ip address add {prefix}.{HUB}/24 dev {network}")
            for host in self.numbers:
                peer = f"peer name {network} netns {self._name(host)}"
                self.run(HUB, f"ip link add {network}{host} master {network} up type veth {peer}")
                self.run(host, f"ip address add {prefix}.{host}/24 dev {network}")
                self.run(host, f"ip link set {network} up")
        self._drop(HUB, "firewall", "iif != lo tcp flags == syn tcp dport != 8000")
        for host in self.numbers:
            self._drop(host, "firewall", "iif front tcp flags == syn")

    def start(self):
        """Returns a client whose thread lives on the hub."""
        options = "--host 127.0.0.1 --port 8786 --no-dashboard"
        file = self._directory / "scheduler.json"
        self._start(HUB, f"-m distributed.cli.dask_scheduler {options} --scheduler-file {file}")
        wait_until(file.exists, seconds=60)
        self._start(HUB, f"-m tests.deployment.proxy {PROXY} 127.0.0.1:8786")
        with self._on_the_hub():
            self.client = Client(PROXY, set_as_default=False, timeout=60)
        self.callback(self.client.close)
        return self.client

    def revive(self):
        for host in self.numbers:
            self.mend(host)
            self.run(host, "ip link set front up")
            self.run(host, "ip link set fast up")
        for host in set(self.numbers) - self.in_cluster():
            if host in self._workers:
                self._workers[host].kill()
            options = "--nthreads 1 --memory-limit 1GiB --no-nanny --no-dashboard --interface fast"
            self._workers[host] = self._start(
                host,
                f"-m distributed.cli.dask_worker {PROXY} --name {host} {options} "
                f"--worker-port {next(self._ports)} --local-directory {self._directory}",
            )
        wait_until(lambda: self.in_cluster() == set(self.numbers), seconds=60)

    def in_cluster(self):
        return set(map(self.host_of, self.client.nthreads()))

    def host_of(self, address):
        return int(address.rpartition(":")[0].rpartition(".")[2])

    def isolate(self, host):
        for network in NETWORKS:
            self.run(host, f"ip link set {network} down")

    def kill(self, host):
        """With no farewell on the wire, as when the power fails."""
        self.isolate(host)
        os.kill(self._workers[host].pid, signal.SIGKILL)

    def cut_from_peers(self, host):
        self._drop(host, "cut", f"iif fast ip saddr != {ip_of(HUB)}")

    def open_only(self, host, *ports):
        """Leaves Dask's port open too, until the host is mended."""
        listed = ", ".join(map(str, (f"{DASK_PORTS[0]}-{DASK_PORTS[-1]}", *ports)))
        self._drop(host, "cut", f"iif fast tcp flags == syn tcp dport != {{ {listed} }}")

    def retire(self, host):
        self.client.retire_workers(names=[host])
        self._workers[host].wait()

    def mend(self, host):
        self.run(host, "nft add table inet cut ; delete table inet cut")

    def run(self, host, command):
        subprocess.run(["ip", "netns", "exec", self._name(host), *command.split()], check=True)

    def _drop(self, host, table, match):
        self.run(
            host,
            f"nft add table inet {table} ; "
            f"add chain inet {table} in {{ type filter hook input priority 0 ; }} ; "
            f"add rule inet {table} in {match} drop",
        )

    def _start(self, host, arguments):
        command = ["ip", "netns", "exec", self._name(host), sys.executable, *arguments.split()]
        return self.enter_context(running(command, cwd=Path(__file__).parents[2]))

    def _name(self, host):
        return f"dask-boost-{os.getpid()}-{host}"

    @contextlib.contextmanager
    def _on_the_hub(self):
        """A thread stays in the namespace that it was started from."""
        setns = ctypes.CDLL(None).setns
        with open("/proc/thread-self/ns/net") as home, open(f"/run/netns/{self._name(HUB)}") as hub:
            assert setns(hub.fileno(), _CLONE_NEWNET) == 0
            try:
                yield
            finally:
                assert setns(home.fileno(), _CLONE_NEWNET) == 0
