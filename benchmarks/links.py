"""A cluster whose workers are in network namespaces, joined by links of some speed and delay.

The kernel's token bucket limits what each host sends. A switch in this process passes the packets
between the hosts' TUN devices, and holds each for the delay. Nothing else can be reached. It needs
root and iproute2.
"""

import collections
import contextlib
import ctypes
import fcntl
import multiprocessing
import os
import select
import struct
import subprocess
import sys
import time

from distributed import Client, LocalCluster
from harness import warm_up

PREFIX, HUB, MTU = "198.18.3", 100, 60_000
_TUNSETIFF, _TUN_WITHOUT_HEADER, _CLONE_NEWNET = 0x400454CA, 0x1001, 0x40000000
_LAST_BYTE_OF_DESTINATION = 19


def name_of(host):
    return f"dask-boost-links-{os.getpid()}-{host}"


@contextlib.contextmanager
def inside(host):
    """Threads and processes stay in the namespace that they were started from."""
    setns = ctypes.CDLL(None).setns
    with open("/proc/thread-self/ns/net") as home, open(f"/run/netns/{name_of(host)}") as there:
        assert setns(there.fileno(), _CLONE_NEWNET) == 0
        try:
            yield
        finally:
            assert setns(home.fileno(), _CLONE_NEWNET) == 0


def connect(host, megabits, stack):
    """Make a host, and return the other end of its link."""
    subprocess.run(["ip", "netns", "add", name_of(host)], check=True)
    stack.callback(subprocess.run, ["ip", "netns", "delete", name_of(host)], check=True)
    with inside(host):
        end = os.open("/dev/net/tun", os.O_RDWR)
        stack.callback(os.close, end)
        fcntl.ioctl(end, _TUNSETIFF, struct.pack("16sH", b"link", _TUN_WITHOUT_HEADER))
        for command in (
            "ip link set lo up",
            f"ip link set dev link mtu {MTU} up",
            f"ip address add {PREFIX}.{host}/24 dev link",
            f"tc qdisc add dev link root tbf rate {megabits}mbit burst 128k limit 16m",
        ):
            subprocess.run(command.split(), check=True)
    return end


def switch(ends, delay):
    under_way = collections.deque()
    while True:
        wait = max(0, under_way[0][0] - time.monotonic()) if under_way else None
        for end in select.select(ends.values(), [], [], wait)[0]:
            under_way.append((time.monotonic() + delay, os.read(end, MTU)))
        while under_way and under_way[0][0] <= time.monotonic():
            _, packet = under_way.popleft()
            is_ipv4, host = packet[0] >> 4 == 4, packet[_LAST_BYTE_OF_DESTINATION]
            if is_ipv4 and host in ends:
                os.write(ends[host], packet)


@contextlib.contextmanager
def linked_cluster(workers, megabits, delay):
    """``delay`` is in seconds, one way. The client and the scheduler share a further host."""
    hosts = range(1, workers + 1)
    with contextlib.ExitStack() as stack:
        ends = {host: connect(host, megabits, stack) for host in (HUB, *hosts)}
        passing = multiprocessing.get_context("fork").Process(target=switch, args=(ends, delay))
        passing.start()
        stack.callback(passing.kill)
        with inside(HUB):
            hub = LocalCluster(n_workers=0, host=f"{PREFIX}.{HUB}", dashboard_address="127.0.0.1:0")
            client = stack.enter_context(Client(stack.enter_context(hub)))
        for host in hosts:
            command = [sys.executable, "-m", "distributed.cli.dask_worker", hub.scheduler_address]
            command += ["--nthreads", "1", "--memory-limit", "3GiB", "--name", str(host)]
            command += ["--no-nanny", "--no-dashboard", "--interface", "link"]
            with inside(host):
                worker = subprocess.Popen(
                    command, stderr=subprocess.DEVNULL, cwd=os.path.dirname(__file__)
                )
            stack.callback(worker.wait)
            stack.callback(worker.kill)
        client.wait_for_workers(workers, timeout=120)
        client.run(warm_up)
        yield client
