"""Hosts on this machine: network namespaces on a bridge of their own, with no way out."""

import contextlib
import os
import shutil
import signal
import subprocess
import uuid

import pytest

from tests.support import ROOT


class Hosts:
    def __init__(self, stack):
        self._stack, self._prefix = stack, f"draster-{uuid.uuid4().hex[:8]}"
        self._count = 0
        self._switch = self.isolated("switch")
        _ip("-n", self._switch, "link", "add", "bridge0", "up", "type", "bridge")

    def isolated(self, name):
        """A host with nothing but loopback."""
        namespace = f"{self._prefix}-{name}"
        _ip("netns", "add", namespace)
        self._stack.callback(_ip, "netns", "delete", namespace)
        _ip("-n", namespace, "link", "set", "lo", "up")
        return namespace

    def add(self):
        """A host on the bridge, and its address."""
        self._count += 1
        namespace, port = self.isolated(self._count), f"port{self._count}"
        address = f"10.77.0.{self._count}"
        peer = ("peer", "name", "eth0", "netns", namespace)
        _ip("-n", self._switch, "link", "add", port, "type", "veth", *peer)
        _ip("-n", self._switch, "link", "set", port, "master", "bridge0", "up")
        _ip("-n", namespace, "address", "add", f"{address}/24", "dev", "eth0")
        _ip("-n", namespace, "link", "set", "eth0", "up")
        return namespace, address

    def start(self, namespace, *command, environment=None, **options):
        process = subprocess.Popen(
            ["ip", "netns", "exec", namespace, *map(str, command)],
            env={**os.environ, "PYTHONPATH": str(ROOT), **(environment or {})},
            start_new_session=True,
            text=True,
            **options,
        )
        self._stack.callback(_end, process)
        return process


def _ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


def _end(process):
    if process.returncode is None:
        os.killpg(process.pid, signal.SIGKILL)
        process.communicate()


@contextlib.contextmanager
def own_hosts():
    if os.geteuid() or not shutil.which("ip"):
        pytest.skip("network namespaces need root and iproute2's `ip`")
    with contextlib.ExitStack() as stack:
        try:
            hosts = Hosts(stack)
        except subprocess.CalledProcessError as error:
            pytest.skip(f"cannot make a network namespace: {error.stderr.decode().strip()}")
        yield hosts
