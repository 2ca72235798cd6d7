"""PyTorch's files and folders, compared with what PyTorch saved."""

import argparse
import collections
import io
import os
import pathlib
import pickle
import signal
import subprocess
import sys
import warnings
import zipfile

import numpy as np
import pytest
import safetensors.numpy

import draster as dr
from draster._storage.source import StaleSourceError
from tests.formats import torch_files
from tests.formats.files import draster
from tests.storage.boxes import assert_reads
from tests.support import ROOT, arange, assert_same
from tests.test_urls import site  # noqa: F401

torch = pytest.importorskip("torch", reason="PyTorch writes the files that these tests read")
both_layouts = pytest.mark.parametrize("zipped", [True, False])


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(state, zipped=True, path="m.pt", **options):
    torch.save(state, path, _use_new_zipfile_serialization=zipped, **options)
    return path


def assert_holds(group, expected):
    assert list(group) == list(expected)
    for name, x in expected.items():
        found = np.asarray(group[name])
        assert (f"torch.{found.dtype}", found.shape) == (str(x.dtype), x.shape), name
        flat = x.detach().clone(memory_format=torch.contiguous_format).reshape(-1)
        assert found.tobytes() == bytes(flat.view(torch.uint8).tolist()), name


def views():
    base = torch.arange(4 * 5 * 6, dtype=torch.int32).reshape(4, 5, 6)
    return {
        "base": base,
        "tied": base,
        "offset": base[2],
        "permuted": base.permute(2, 0, 1),
        "columns": base[:, 1:4, ::2],
        "all at once": base.permute(1, 2, 0)[1:, None, ::3, 2:],
        "expanded": base[1, :, :1].expand(3, 5, 4),
        "windows": base.reshape(-1).unfold(0, 7, 3),
        "diagonal": base.diagonal(0, 0, 2),
        "scalar": base[1, 2, 3],
        "empty": base[4:, :, 1:],
        "parameter": torch.nn.Parameter(base.float().mT),
    }


@both_layouts
def test_every_dtype(zipped):
    names = "bool uint8 int8 int16 int32 int64 uint16 uint32 uint64 float16 bfloat16 float32"
    names += " float64 complex64 complex128 float8_e4m3fn float8_e5m2 float8_e4m3fnuz"
    names += " float8_e5m2fnuz float8_e8m0fnu"
    state = {n: torch.arange(12).reshape(3, 4).to(getattr(torch, n))[1:, 1:] for n in names.split()}
    assert_holds(dr.open_group(save(state, zipped)), state)


@both_layouts
@pytest.mark.parametrize("protocol", [2, 5])
def test_strided_and_shared_storage(zipped, protocol):
    assert_holds(dr.open_group(save(views(), zipped, pickle_protocol=protocol)), views())
    draster("copy", "m.pt", "out.safetensors", "--verify", "--no-sync")
    assert_holds(dr.open_group("out.safetensors"), views())
    with safetensors.safe_open("out.safetensors", "numpy") as file:
        assert file.metadata() == {"format": "pt"}


def test_random_views_in_random_boxes():
    rng, flat = np.random.default_rng(0), torch.arange(2**18, dtype=torch.int32)
    state = {}
    for number in range(60):
        shape = rng.integers(1, 9, rank := rng.integers(1, 5)).tolist()
        strides = rng.choice([0, 1, 2, 8, 64, 3000], rank).tolist()
        state[str(number)] = flat.as_strided(shape, strides, int(rng.integers(99)))
    state["far apart"] = flat.reshape(4, -1)[:, 5:9]
    from draster._formats.registry import open_contents

    for name, source in open_contents(save(state)).arrays.items():
        assert_reads(source, state[name].numpy(), boxes=3)


def test_an_archive_that_was_packed_again():
    with zipfile.ZipFile(save(views())) as old, zipfile.ZipFile("new", "w", 8) as new:
        for name in reversed(old.namelist()):
            new.writestr(name, old.read(name))
    assert_holds(dr.open_group("new"), views())


class Settings:
    def __init__(self, held=1):
        self.held = held


@both_layouts
def test_a_training_checkpoint(zipped):
    net = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))
    state = {
        "model": net.state_dict(),
        "optimizer": {"state": {0: {"m": torch.ones(2)}}, "param_groups": [{"betas": (0.9, 0.5)}]},
        "history": [torch.zeros(1), "text"],
        "step": 7,
        "loss": np.float64(0.25),
        "args": argparse.Namespace(out=pathlib.Path("a/b"), dtype=torch.bfloat16, tags={"x"}),
        "seen": collections.Counter(a=2),
        "settings": Settings(),
        "rng": np.random.RandomState(0).get_state(),
    }
    with pytest.warns(UserWarning, match="left out 'settings', 'rng'"):
        group = dr.open_group(save(state, zipped))
    assert_holds(group["model"], net.state_dict())
    assert list(group)[-2:] == ["optimizer/state/0/m", "history/0"]
    args = {"out": "a/b", "dtype": "torch.bfloat16", "tags": ["x"]}
    assert group.attrs == {"step": 7, "loss": 0.25, "args": args, "seen": {"a": 2}}
    assert group["optimizer"].attrs == {"param_groups": [{"betas": [0.9, 0.5]}]}
    with pytest.warns(UserWarning, match="attributes of 'optimizer' and 1 more are left out"):
        dr.store(group, "out.safetensors", sync=False)


@pytest.mark.parametrize("protocol", [2, 5])
def test_harmless_objects_block_neither_tensors_nor_settings(protocol):
    state = {
        "args": argparse.Namespace(layers=2, exit_signal=signal.SIGTERM),
        "mode": signal.SIGINT,
        "model": {"w": torch.ones(2), "_extra_state": io.BytesIO(b"x")},
        "generator": np.random.default_rng(0),
        "order": np.arange(3),
    }
    left_out = "'args/exit_signal', 'mode', 'model/_extra_state', 'generator', 'order'"
    with pytest.warns(UserWarning, match=left_out):
        group = dr.open_group(save(state, pickle_protocol=protocol))
    assert_holds(group, {"model/w": torch.ones(2)})
    assert group.attrs == {"args": {"layers": 2}}


def test_a_lone_tensor_and_a_list():
    assert_same(dr.open(save(torch.tensor(arange(2, 3)).T)), arange(2, 3).T)
    assert list(dr.open_group(save([torch.ones(1), torch.ones(2)]))) == ["0", "1"]


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


@both_layouts
def test_no_code_is_run(zipped):
    save({"w": torch.ones(2), "odd": MakesAFolder()}, zipped)
    with pytest.raises(ValueError, match=r"'odd'.*mkdir.*runs no code"):
        dr.open_group("m.pt")
    assert list(dr.open_group("m.pt", drop="odd")) == ["w"]
    torch_files.save_distributed("dcp", {"w": torch.ones(2)})
    pathlib.Path("dcp/.metadata").write_bytes(pickle.dumps(["torch.distributed", MakesAFolder()]))
    with pytest.raises(ValueError, match="corrupt"):
        dr.open_group("dcp")
    assert not os.path.exists("made")


@both_layouts
def test_what_cannot_be_read_does_not_block_the_rest(zipped):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        odd = {
            "sparse": torch.eye(2).to_sparse(),
            "meta": torch.ones(2, device="meta"),
            "conjugate": torch.ones(2, dtype=torch.cfloat).conj(),
            "complex32": torch.ones(2, dtype=torch.complex32),
            "quantized": torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8),
            "object": Settings(torch.ones(3)),
        }
    save({**odd, "w": torch.arange(3)}, zipped)
    assert_same(dr.open("m.pt", "w"), np.arange(3))
    for name in odd:
        with pytest.raises(ValueError, match=f"'{name}' in .* cannot be read"):
            dr.open("m.pt", name)
    with pytest.raises(ValueError, match=r"Linear.*state_dict"):
        dr.open_group(save(torch.nn.Linear(2, 2), zipped))


def test_entries_that_collide_or_hold_themselves_are_refused():
    with pytest.raises(ValueError, match="would be named 'a/b'"):
        dr.open_group(save({"a/b": torch.ones(1), "a": {"b": torch.ones(1)}}))
    endless = [torch.ones(1)]
    endless += [endless, endless]
    with pytest.raises(ValueError, match=r"nested more than|without end"):
        dr.open_group(save(endless))


@both_layouts
def test_a_cut_or_damaged_file_is_an_error_that_names_it(zipped):
    state = {"a": torch.arange(6).reshape(2, 3)[:, 1:], "b": torch.ones(3)}
    data = pathlib.Path(save(state, zipped)).read_bytes()
    for length in range(1, len(data), 23):
        pathlib.Path("cut.pt").write_bytes(data[:length])
        with pytest.raises(ValueError, match=r"cut\.pt"):
            dr.open_group("cut.pt")
    values = [data.index(x.tobytes()) for x in (np.arange(6), np.ones(3, "f4"))]
    for at in set(range(0, len(data), 5)) - {n for v in values for n in range(v, v + 48)}:
        pathlib.Path("bad.pt").write_bytes(data[:at] + bytes([data[at] ^ 0x41]) + data[at + 1 :])
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                group = dr.open_group("bad.pt")
            dr.compute(group)
        except ValueError as error:
            assert "bad.pt" in str(error)
        else:
            if zipped:  # the older layout has no checksum
                assert_holds(group, state)


@pytest.mark.parametrize(
    ("shape", "count", "view"),
    [((70, 90), 2, torch.t), ((700, 900), 2, torch.clone), ((4, 5), 80, torch.clone)],
)
def test_a_flipped_bit_stops_a_copy(shape, count, view):
    values = torch.from_numpy(arange(count, *shape, dtype="i4"))
    state = {f"w{n}": view(x.clone()) for n, x in enumerate(values)}
    options = {"memory": "8MiB", "sync": False}
    dr.store(dr.open_group(save(state)), "good.safetensors", **options)
    assert_holds(dr.open_group("good.safetensors"), state)
    data = bytearray(pathlib.Path("m.pt").read_bytes())
    data[data.index(values[-1].numpy().tobytes()) + 9] ^= 1
    pathlib.Path("m.pt").write_bytes(data)
    for _ in range(2):  # the second must not resume behind the damage
        with pytest.raises(ValueError, match=r"m\.pt is corrupt.*CRC-32"):
            dr.store(dr.open_group("m.pt"), "bad.safetensors", **options)
    assert sorted(os.listdir()) == ["good.safetensors", "m.pt"]


def test_a_file_saved_without_checksums():
    torch.serialization.set_crc32_options(False)
    try:
        save(state := views())
    finally:
        torch.serialization.set_crc32_options(True)
    dr.store(dr.open_group("m.pt"), "m.safetensors", verify=True, sync=False)
    assert_holds(dr.open_group("m.safetensors"), state)


def test_a_models_folder_stands_for_its_weights():
    os.mkdir("model")
    save({"lr": torch.ones(1)}, path="model/optimizer.pt")
    save(Settings(), path="model/training_args.bin")
    save({"whole": torch.ones(1)}, path="model/pytorch_model.bin")
    assert list(dr.open_group("model")) == ["whole"]
    os.remove("model/pytorch_model.bin")
    torch_files.save_indexed(pathlib.Path("model/pytorch_model.bin.index.json"), arange(2))
    assert list(dr.open_group("model")) == ["x"]
    safetensors.numpy.save_file({"safe": arange(2)}, "model/model.safetensors")
    assert list(dr.open_group("model")) == ["safe"]


def test_a_distributed_checkpoint():
    state = {name: x for name, x in views().items() if name != "parameter"}
    torch_files.save_distributed("dcp", {"model": state, "step": 7, "betas": (0.9, 0.5)})
    group = dr.open_group("dcp")
    assert_holds(group, {f"model.{name}": x for name, x in state.items()})
    assert group.attrs == {"step": 7, "betas": [0.9, 0.5]}
    with pytest.raises(ValueError, match="lies inside"):
        dr.store(group, "dcp/out.safetensors")
    with pytest.raises(ValueError, match="open the folder"):
        dr.open("dcp/__0_0.distcp")
    torch_files.save_distributed("dcp", {"other": torch.ones(9999)})
    with pytest.raises(StaleSourceError):
        np.asarray(group["model.base"])
    os.remove("dcp/.metadata")
    with pytest.raises(ValueError, match="unfinished"):
        dr.open_group("dcp")


@pytest.mark.parametrize("start", [1, 3])
def test_chunks_that_overlap_or_leave_a_gap_are_refused(tmp_path, start):
    torch_files.save_in_tiles(tmp_path / "dcp", arange(2, 6), start)
    with pytest.raises(ValueError, match=r"'x'.*exactly once"):
        dr.open_group("dcp")


@pytest.mark.usefixtures("no_cloud")
def test_checkpoints_by_url(site, tmp_path):  # noqa: F811
    for zipped in (True, False):
        assert_holds(dr.open_group(f"{site}/{save(views(), zipped, f'{zipped}.pt')}"), views())
    torch_files.save_in_tiles(tmp_path / "step-1", data := arange(5, 9))
    torch_files.save_indexed(tmp_path / "m.bin.index.json", data)
    np.savez_compressed("m.npz", x=data)
    for name in ("step-1", "m.bin.index.json", "m.npz"):
        assert_same(dr.open(f"{site}/{name}", "x")[1:, 2:], data[1:, 2:])


def test_pytorch_is_not_imported():
    code = f"import sys, draster; draster.open_group({os.path.abspath(save(views()))!r})"
    code += "; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
