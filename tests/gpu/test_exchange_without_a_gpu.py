"""When bundles are lent, on real workers. NumPy stands in for CuPy, and a dict for the handles."""

import contextlib
import importlib.util
import sys
import weakref
from types import SimpleNamespace

import distributed
import numpy as np
import pytest
from distributed.protocol import deserialize, serialize

import draster._kernels
from tests.support import arange, assert_same

NAME = "draster.scheduling.graphs.gpu_exchange"
X = arange(1000, 700)


class OnGpu(np.ndarray):
    device = contextlib.nullcontext()
    data = property(lambda self: Pointer(self))

    def get(self):
        return np.array(self)


class Pointer:
    def __init__(self, array):
        self.array = array

    def __add__(self, offset):
        return np.asarray(self.array)[offset:]


@pytest.fixture
def exchange(monkeypatch):
    loans = weakref.WeakValueDictionary()

    def lend(nbytes, fill):
        fill(lent := np.empty(nbytes, "uint8").view(OnGpu))
        loans[id(lent)] = lent
        return lent, id(lent)

    cuda = SimpleNamespace(
        cupy=SimpleNamespace(ndarray=OnGpu, asarray=lambda x: np.array(x).view(OnGpu)),
        lending=SimpleNamespace(lend=lend, fetch=lambda ticket: loans[ticket].copy()),
        empty=OnGpu,
        address=lambda x: x.ctypes.data,
        run_table=draster._kernels.kernels_for("cpu").run_table,
    )
    monkeypatch.setitem(sys.modules, "draster._kernels.cuda", cuda)
    monkeypatch.setattr(draster._kernels, "cuda", cuda, raising=False)
    spec = importlib.util.find_spec(NAME)
    monkeypatch.setitem(sys.modules, spec.name, module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    return module


def bundle_of(exchange):
    return exchange.GpuBundle({2: X.view(OnGpu)[:, :400], 5: X.view(OnGpu)[::-1, 400:]})


def check(bundle):
    assert_same(np.hstack([bundle.fragment(2).get(), bundle.fragment(5).get()[::-1]]), X)


def frames_sent(bundle, recipient="tcp://127.0.0.1:2"):
    context = {"sender": {"address": "tcp://127.0.0.1:1"}, "recipient": {"address": recipient}}
    header, frames = serialize(bundle, on_error="raise", context=recipient and context)
    check(deserialize(header, frames))
    return len(frames)


def test_a_bundle_is_lent_once_and_only_on_its_host(exchange):
    bundle = bundle_of(exchange)
    assert frames_sent(bundle, "tcp://elsewhere:2") == frames_sent(bundle, None) == 1
    assert [frames_sent(bundle), frames_sent(bundle)] == [0, 1]


def test_lending_stops_where_it_keeps_failing(exchange):
    firsts = []
    for _ in range(12):
        firsts.append(frames_sent(bundle := bundle_of(exchange)))
        frames_sent(bundle)
    assert firsts == [0] * 9 + [1] * 3


@pytest.mark.parametrize("reachable", [True, False])
def test_dask_asks_again_if_a_loan_cannot_be_read(exchange, reachable):
    def refuse(ticket):
        raise OSError("out of reach")

    if not reachable:
        exchange.lending.fetch = refuse
    options = {"protocol": "tcp://", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with distributed.Client(
        n_workers=2, processes=False, set_as_default=False, **options
    ) as client:
        sender, receiver = client.nthreads()
        bundle = client.submit(lambda: bundle_of(sys.modules[NAME]), workers=[sender])
        client.submit(check, bundle, workers=[receiver]).result(timeout=30)
    assert (exchange.counts["lent"], exchange.counts["repeated"]) == (1, not reachable)
