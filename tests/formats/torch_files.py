"""Checkpoints as PyTorch writes them. Each function skips the test where PyTorch is absent."""

import dataclasses
import json
import pickle
import shutil
import subprocess
import sys
import warnings

import numpy as np
import pytest


def pytorch():
    return pytest.importorskip("torch", reason="PyTorch writes the files that this test reads")


def save_one(path, x, **options):
    pytorch().save({"x": pytorch().tensor(x)}, path, **options)


def save_with_gaps(path, x):
    wide = pytorch().tensor(np.concatenate([x, x], axis=-1))
    pytorch().save({"x": wide[..., x.shape[-1] :]}, path)


def save_indexed(path, x):
    save_one(shard := path.with_name("a-00001-of-00001.bin"), x)
    path.write_text(json.dumps({"metadata": {}, "weight_map": {"x": shard.name}}))


def save_distributed(path, state):
    pytorch()
    import torch.distributed.checkpoint as dcp

    shutil.rmtree(path, ignore_errors=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that there is one process
        dcp.save(state, checkpoint_id=path, no_dist=True)


def save_in_tiles(path, x, start=None):
    """Save two column ranges, and relabel them as the chunks of one tensor."""
    torch, cut = pytorch(), x.shape[-1] // 3
    save_distributed(path, {"x": torch.tensor(x[..., :cut]), "y": torch.tensor(x[..., cut:])})
    metadata = pickle.loads((path / ".metadata").read_bytes())
    whole, (chunk,) = (
        metadata.state_dict_metadata["x"],
        metadata.state_dict_metadata.pop("y").chunks,
    )
    chunk.offsets = torch.Size([0] * (x.ndim - 1) + [cut if start is None else start])
    whole.size, whole.chunks = torch.Size(x.shape), [*whole.chunks, chunk]
    metadata.storage_data = {
        dataclasses.replace(key, fqn="x", offset=chunk.offsets) if key.fqn == "y" else key: place
        for key, place in metadata.storage_data.items()
    }
    (path / ".metadata").write_bytes(pickle.dumps(metadata))


TWO_PROCESSES = """
import multiprocessing, os, sys, tempfile
import torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

def train(rank, meeting):
    dist.init_process_group("gloo", init_method=f"file://{meeting}/here", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    placed = {"rows": Shard(0), "columns": Shard(1), "whole": Replicate()}
    model = {
        name: distribute_tensor(torch.arange(35.0).reshape(5, 7) + len(name), mesh, [placement])
        for name, placement in placed.items()
    }
    model["one_row"] = distribute_tensor(torch.arange(7)[None], mesh, [Shard(0)])
    optimizer = {"lr": 0.5, "m": torch.ones(2)}
    dcp.save({"model": model, "optimizer": optimizer}, checkpoint_id=sys.argv[1])
    dist.destroy_process_group()

os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
with tempfile.TemporaryDirectory() as meeting:
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=train, args=(rank, meeting), daemon=True) for rank in range(2)]
    [rank.start() for rank in ranks], [rank.join(200) for rank in ranks]
sys.exit(any(rank.exitcode != 0 for rank in ranks))
"""


def save_by_two_processes(path):
    """Write a distributed checkpoint over gloo on loopback, and return its model's tensors."""
    pytorch()
    subprocess.run([sys.executable, "-c", TWO_PROCESSES, path], check=True)
    values = np.arange(35, dtype="f4").reshape(5, 7)
    whole = {name: values + len(name) for name in ("rows", "columns", "whole")}
    return whole | {"one_row": np.arange(7)[None]}
