"""Checkpoints as PyTorch writes them. Each function skips the test where PyTorch is absent."""

import dataclasses
import json
import pickle
import shutil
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
