"""Jobs across network namespaces, started as a user starts them."""

import collections
import json
import os
import re
import signal
import subprocess
import sys

import pytest
import zarr

from tests.cluster.hosts import own_hosts
from tests.cluster.watch import logged, wait_until
from tests.support import arange, assert_same

VALUES = arange(96, 64, 64)
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}


@pytest.fixture
def hosts():
    with own_hosts() as hosts:
        yield hosts


@pytest.fixture
def copy(tmp_path):
    zarr.create_array(tmp_path / "in.zarr", data=VALUES, chunks=(1, 64, 64))
    (tmp_path / "to").mkdir()
    paths = (tmp_path / "in.zarr", tmp_path / "to/out.zarr")
    layout = ("--chunks", "96,8,8", "--memory", "400KiB", "--no-sync", "--json")
    return (sys.executable, "-m", "draster", "copy", *paths, *layout)


class Cluster:
    """A scheduler on one host, and each worker on another."""

    def __init__(self, hosts, folder):
        self.hosts, self.folder, self.log = hosts, folder, folder / "log"
        self.head, address = hosts.add()
        self.address = f"tcp://{address}:8786"
        hosts.start(self.head, *self._program("scheduler", address), "--port", 8786)

    def _program(self, name, address):
        listening = ("--host", address, "--no-dashboard", "--dashboard-address", f"{address}:0")
        return sys.executable, "-m", f"distributed.cli.dask_{name}", *listening

    def start_worker(self, seconds, prefix=()):
        host, address = self.hosts.add()
        return self.hosts.start(
            host,
            *(*prefix, *self._program("worker", address), self.address, "--no-nanny"),
            *("--nthreads", 1, "--local-directory", self.folder / address),
            *("--preload", "tests.cluster.watch"),
            environment={"WATCH_LOG": str(self.log), "WATCH_SECONDS": str(seconds)},
        )

    def start_job(self, command):
        return self.hosts.start(self.head, *command, "--scheduler", self.address, **PIPES)


def test_a_worker_without_the_targets_mount_is_named(hosts, copy, tmp_path):
    cluster = Cluster(hosts, tmp_path)
    # `ip netns exec` gives the process mounts of its own.
    cluster.start_worker(0, ("sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', tmp_path / "to"))
    job = cluster.start_job(copy)
    _, errors = job.communicate(timeout=120)
    assert job.returncode == 1
    assert re.search(r"Error: worker tcp://10.77.0.2:\d+ cannot use the target", errors), errors
    assert not os.listdir(tmp_path / "to")


def test_a_worker_is_killed_and_another_joins(hosts, copy, tmp_path):
    cluster = Cluster(hosts, tmp_path)
    log, start_worker = cluster.log, cluster.start_worker

    def writers():
        return collections.Counter(pid for pid, _ in logged(log))

    doomed, survivor = start_worker(0.2), start_worker(0.2)
    client = cluster.start_job(copy)
    wait_until(lambda: writers()[doomed.pid] >= 2 and writers()[survivor.pid])
    hold = tmp_path / f"log.hold-{survivor.pid}"
    hold.touch()  # or it might finish before the new worker is up
    doomed.kill()
    doomed.wait()
    lost = [slab for pid, slab in logged(log) if pid == doomed.pid][-1]
    joiner = start_worker(0.01)
    wait_until(lambda: writers()[joiner.pid])
    hold.unlink()
    out, errors = client.communicate(timeout=120)

    assert client.returncode == 0, errors
    report = json.loads(out)
    assert report["passes"] == 2 and report["tasks_run"] == report["tasks"]
    assert_same(zarr.open_array(tmp_path / "to/out.zarr")[...], VALUES)
    writes = collections.Counter(slab for _, slab in logged(log))
    assert len(writes) == report["tasks"]
    assert {slab for slab, count in writes.items() if count > 1} <= {lost}


# Put in each process of the cluster, this logs every address that it uses.
AUDIT = """
import os, sys

def audit(event, args):
    if event in ("socket.bind", "socket.connect", "socket.sendto"):
        address = args[1][0] if isinstance(args[1], tuple) else None
    elif event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"):
        address = args[0]
    else:
        return
    with open(os.environ["AUDIT_LOG"], "a") as file:
        print(os.getpid(), event, repr(address), file=file)

sys.addaudithook(audit)
"""


def test_a_cluster_of_our_own_keeps_to_loopback(hosts, copy, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(AUDIT)
    path = os.pathsep.join([str(tmp_path), *sys.path])
    environment = {"PYTHONPATH": path, "AUDIT_LOG": str(tmp_path / "log")}
    job = hosts.start(
        hosts.isolated("alone"), *copy, "--workers", 2, environment=environment, **PIPES
    )
    _, errors = job.communicate(timeout=120)
    assert (job.returncode, errors) == (0, "")
    assert_same(zarr.open_array(tmp_path / "to/out.zarr")[...], VALUES)
    uses = logged(tmp_path / "log")
    assert len({pid for pid, (event, _) in uses if event == "socket.bind"}) == 3
    assert {address for _, (_, address) in uses} <= {"'127.0.0.1'", "'::1'", "None"}


def test_ctrl_c_ends_a_cluster_of_our_own_quietly(hosts, copy, tmp_path):
    log = tmp_path / "log"
    environment = {
        "DASK_DISTRIBUTED__WORKER__PRELOAD": "['tests.cluster.watch']",
        "WATCH_LOG": str(log),
        "WATCH_SECONDS": "0.3",
    }
    job = hosts.start(
        hosts.isolated("alone"), *copy, "--workers", 2, environment=environment, **PIPES
    )
    wait_until(lambda: len(logged(log)) > 2)
    os.killpg(job.pid, signal.SIGINT)  # as a terminal does: the workers get it too
    _, errors = job.communicate(timeout=120)
    assert job.returncode == 130 and "Run it again" in errors
    assert len(errors.splitlines()) == 2, errors
    assert not (tmp_path / "to/out.zarr").exists()
