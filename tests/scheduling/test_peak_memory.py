"""Measured resident memory, in a new process, against the budget."""

import subprocess
import sys

import pytest
import zarr

from tests.support import ROOT, arange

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
        ("dr.reshape(x.T, (4096, -1)).T", "out.npy", ""),
        ("dr.reshape(x, -1)[np.random.default_rng(0).integers(2**25, size=2**15)]", "out.npy", ""),
    ],
)
def test_a_source_four_times_the_budget(folder, tmp_path, chain, target, options):
    program = PROGRAM.format(chain=chain, target=target, options=options)
    command = [sys.executable, "-c", program, folder, tmp_path]
    peak = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout
    assert 0 < int(peak) <= 32 * 2**20
