"""Measured resident memory, in a new process, against the budget."""

import subprocess
import sys

import numpy as np
import pytest
import zarr

from tests.support import ROOT, arange, assert_same

PROGRAM = """
import sys, numpy as np, draster as dr
from draster._cli.demo import peak_growth

x = dr.open(sys.argv[1] + "/in.zarr")
dr.store(x[:2].T, sys.argv[2] + "/first.zarr", verify=True)  # loads the libraries
x = {chain}
with peak_growth() as peak_bytes:
    dr.store(x, sys.argv[2] + "/{target}", memory="32MiB", sync=False, {options})
print(peak_bytes())
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    zarr.create_array(folder / "in.zarr", data=arange(128, 512, 512), chunks=(1, 512, 512))
    return folder


@pytest.mark.parametrize(
    ("chain", "target", "options"),
    [
        ("x.T", "out.zarr", "chunks=(32, 32, -1), verify=True"),
        ("dr.astype(x[:64], 'f8')", "out.zarr", "chunks=(8, 64, 64), shards=(64, 128, 64)"),
        ("dr.shuffle(dr.reshape(x[:64], (-1, 4)), seed=0)", "out.npy", ""),
        ("dr.reshape(x.T, (4096, -1)).T", "out.npy", ""),
        ("dr.reshape(x, -1)[np.random.default_rng(0).integers(2**25, size=2**15)]", "out.npy", ""),
    ],
)
def test_a_source_four_times_the_budget(folder, tmp_path, chain, target, options):
    program = PROGRAM.format(chain=chain, target=target, options=options)
    command = [sys.executable, "-c", program, folder, tmp_path]
    peak = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout
    assert 0 < int(peak) <= 32 * 2**20


HUGE_CHUNKS = """
import sys, draster as dr
from draster._cli.demo import peak_growth
from draster.scheduling.planning.route import Router
from tests.support import smallest_budget

Router._compressing_pays = lambda *_: {compressed}
x, target = dr.open(sys.argv[1] + "/in.zarr").T, sys.argv[1] + "/out.zarr"
dr.store(x[:99, :99], sys.argv[1] + "/first.zarr", compressor="blosc")  # loads the libraries
options = dict(chunks=(64, 64, -1), compressor="none", sync=False)
memory = smallest_budget(x, target, **options)
plan = dr.plan(x, target, memory=memory, **options)
assert [spill.compressed for spill in plan._schedule.routes[0].spills] == [{compressed}]
with peak_growth() as peak_bytes:
    plan.run()
print(peak_bytes() / memory)
"""


@pytest.mark.parametrize("compressed", [False, True])
def test_huge_chunks_are_spilled_within_the_budget_that_an_error_names(tmp_path, compressed):
    data = np.random.default_rng(0).integers(0, 256, (8, 2048, 4096), "u1")
    zarr.create_array(tmp_path / "in.zarr", data=data, chunks=(1, 2048, 4096))
    command = [sys.executable, "-c", HUGE_CHUNKS.format(compressed=compressed), tmp_path]
    share = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout
    assert 0 < float(share) <= 1
    assert_same(zarr.open_array(tmp_path / "out.zarr")[-64:], data.T[-64:])
