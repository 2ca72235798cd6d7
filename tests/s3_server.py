"""A real S3 server on loopback, and a relay in front of it that counts traffic and can fail."""

import contextlib
import json
import random
import re
import socket
import socketserver
import subprocess
import threading
import time
import urllib.request
import uuid

import zarr
from obstore.exceptions import BaseError
from obstore.store import S3Store

import draster as dr

HOST = "127.0.0.1"
BUCKET, KEY, SECRET, REGION = "bucket", "test-key-4821", "test-secret-9177", "us-east-1"
_PORTS = [
    f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
]


def storage_options(port):
    return {"endpoint_url": f"http://{HOST}:{port}", "region": REGION, "key": KEY, "secret": SECRET}


def reference_store(port, prefix=None):
    """The bucket, by a route that draster has no part in."""
    return S3Store(
        BUCKET,
        prefix=prefix,
        endpoint=f"http://{HOST}:{port}",
        region=REGION,
        access_key_id=KEY,
        secret_access_key=SECRET,
        client_options={"allow_http": True},
    )


class Place:
    """A prefix of its own for one test."""

    def __init__(self, port):
        self.port, self.prefix = port, uuid.uuid4().hex
        self.options = storage_options(port)
        self.files = reference_store(port, self.prefix)

    def url(self, name):
        return f"s3://{BUCKET}/{self.prefix}/{name}"

    def store(self, name):
        return zarr.storage.ObjectStore(reference_store(self.port, f"{self.prefix}/{name}"))

    def values(self, name):
        try:
            return zarr.open_array(self.store(name), mode="r")[...]
        except FileNotFoundError:
            return None

    def listing(self):
        return [file["path"] for file in self.files.list().collect()]

    def names(self):
        return {key.partition("/")[0] for key in self.listing()}

    def turn(self, reach=None, **options):
        reach = reach or self.options
        x = dr.permute_dims(dr.open(self.url("maps.zarr"), storage_options=reach), (1, 2, 0))
        options = {"chunks": (8, 8, -1), "memory": "256KiB", **options}
        return dr.plan(x, self.url("out.zarr"), storage_options=reach, **options)


def _free_ports(count):
    """Pick below the ports that systems give to clients, which could take one before `weed`."""
    found = []
    for port in random.SystemRandom().sample(range(20000, 32000), 1000):
        with contextlib.suppress(OSError), socket.create_server((HOST, port)):
            found.append(port)
        if len(found) == count:
            break
    return found


@contextlib.contextmanager
def s3_server(folder):
    """Runs SeaweedFS's `weed` with its data in `folder`, and gives its S3 port."""
    with contextlib.ExitStack() as stack:
        try:
            port = stack.enter_context(_started(folder))
        except RuntimeError:  # another server may have picked the same port
            (folder / "again").mkdir()
            port = stack.enter_context(_started(folder / "again"))
        yield port


@contextlib.contextmanager
def _started(folder):
    ports = dict(zip(_PORTS, _free_ports(len(_PORTS)), strict=True))
    user = {
        "name": "tests",
        "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (folder / "users.json").write_text(json.dumps({"identities": [user]}))
    flags = {
        **ports,
        "dir": ".",
        "ip": HOST,
        "ip.bind": HOST,
        "master.telemetry": "false",
        "master.peers": "none",
        "master.volumeSizeLimitMB": 1024,
        "volume.max": 64,
        "volume.minFreeSpace": 0,
        "filer.localSocket": "filer.sock",
        "s3": "true",
        "s3.config": "users.json",
        "s3.localSocket": "s3.sock",
        "s3.port.iceberg": 0,
    }
    command = ["weed", "server", *(f"-{name}={value}" for name, value in flags.items())]
    with open(folder / "log", "wb") as log:
        server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    try:
        _wait_for_bucket(server, ports, folder / "log")
        yield ports["s3.port"]
    finally:
        server.kill()
        server.wait()


def _wait_for_bucket(server, ports, log):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    make = f"http://{HOST}:{ports['filer.port']}/buckets/{BUCKET}/"
    deadline, made = time.monotonic() + 90, False
    while server.poll() is None and time.monotonic() < deadline:
        try:
            socket.create_connection((HOST, ports["s3.port"])).close()
            made = made or direct.open(urllib.request.Request(make, method="POST")).status
            reference_store(ports["s3.port"]).put("ready", b"yes")
            return
        except (OSError, BaseError):
            time.sleep(0.1)
    raise RuntimeError(f"SeaweedFS did not start:\n{log.read_text()[-2000:]}")


class Relay(socketserver.ThreadingTCPServer):
    """Passes connections on to `port`. After `allowed` requests it drops them all: an outage."""

    daemon_threads = True
    request_queue_size = 256

    def __init__(self, port):
        super().__init__((HOST, 0), _Relayed)
        self.upstream, self.port = port, self.server_address[1]
        self.counting = threading.Lock()
        self.reset()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def reset(self, allowed=float("inf")):
        self.allowed, self.requests, self.sent_bytes, self.received_bytes = allowed, 0, 0, 0

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class _Relayed(socketserver.BaseRequestHandler):
    def handle(self):
        relay = self.server
        with socket.create_connection((HOST, relay.upstream)) as upstream:
            for end in (upstream, self.request):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self.answer, args=(upstream,), daemon=True).start()
            with contextlib.suppress(OSError):
                while data := self.request.recv(2**18):
                    with relay.counting:
                        relay.requests += bool(re.match(rb"(GET|HEAD|PUT|POST|DELETE) /", data))
                        relay.sent_bytes += len(data)
                    if relay.requests > relay.allowed:
                        break
                    upstream.sendall(data)
                upstream.shutdown(socket.SHUT_RDWR)

    def answer(self, upstream):
        with contextlib.suppress(OSError):
            while data := upstream.recv(2**18):
                with self.server.counting:
                    self.server.received_bytes += len(data)
                self.request.sendall(data)
            self.request.shutdown(socket.SHUT_RDWR)
