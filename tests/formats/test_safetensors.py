import json
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy

import draster as dr
from draster._formats.registry import open_contents
from draster._formats.safetensors.dtypes import DTYPES
from draster._storage.reference import LibrarySource
from tests.formats.files import draster
from tests.storage.boxes import assert_reads
from tests.support import ROOT, arange, assert_same

TENSORS = {
    "embed": arange(7, 6, dtype="f4"),
    "odd/bytes": arange(3, dtype="u1"),
    "h.0.weight": arange(6, 9, dtype="f2"),
    "h.1.weight": arange(6, 9, dtype="f8"),
    "step": np.array(5),
    "none": np.zeros((0, 3), "i2"),
}


def by_library(path):
    """Each tensor's type, shape and bytes, as the safetensors library parses them."""
    found = safetensors.deserialize(path.read_bytes())
    return {name: (t["dtype"], tuple(t["shape"]), bytes(t["data"])) for name, t in found}


def metadata_of(path):
    with safetensors.safe_open(path, "numpy") as file:
        return file.metadata()


def assert_holds(paths, expected):
    found = {k: v for path in paths for k, v in safetensors.numpy.load_file(path).items()}
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        assert_same(found[name], values)


@pytest.fixture
def checkpoint(tmp_path):
    safetensors.numpy.save_file(TENSORS, tmp_path / "in.safetensors", {"format": "pt", "é": "1"})
    return tmp_path / "in.safetensors"


@pytest.fixture(scope="module")
def distilgpt2():
    import huggingface_hub

    try:
        return huggingface_hub.hf_hub_download("distilbert/distilgpt2", "model.safetensors")
    except Exception as error:
        pytest.skip(f"distilgpt2 cannot be downloaded from Hugging Face: {error!r:.200}")


def test_a_transposed_view_is_saved_as_its_values(tmp_path):
    x = arange(5, 3)
    dr.store({"w": x.T, "big-endian": x.astype(">i4")}, tmp_path / "out.safetensors", verify=True)
    assert_holds([tmp_path / "out.safetensors"], {"w": x.T, "big-endian": x})


@pytest.mark.parametrize(
    ("name", "code"),
    [("bfloat16", "BF16"), ("float8_e4m3fn", "F8_E4M3"), ("float8_e5m2", "F8_E5M2")],
)
def test_narrow_floats_move_bit_for_bit(tmp_path, name, code):
    dtype = np.dtype(getattr(ml_dtypes, name))
    x = arange(768, 2304, dtype=f"u{dtype.itemsize}").view(dtype)
    dr.store({"w": x}, tmp_path / "in.safetensors")
    dr.store({"w": dr.open(tmp_path / "in.safetensors", "w").T}, tmp_path / "out.safetensors")
    assert by_library(tmp_path / "out.safetensors") == {"w": (code, (2304, 768), x.T.tobytes())}
    assert_same(dr.open(tmp_path / "out.safetensors"), x.T)


def test_split_and_fuse_keep_the_metadata(tmp_path, checkpoint):
    model = dr.open_group(checkpoint)
    model["q"], model["k"] = model["embed"][:, :2], model["embed"][:, 2:]
    del model["embed"]
    model = model | {"fused": dr.concat([model["k"], model["q"]], axis=1)}
    dr.store(model, tmp_path / "out.safetensors")
    embed = TENSORS["embed"]
    expected = TENSORS | {"q": embed[:, :2], "k": embed[:, 2:], "fused": np.roll(embed, -2, 1)}
    del expected["embed"]
    assert_holds([tmp_path / "out.safetensors"], expected)
    assert metadata_of(tmp_path / "out.safetensors") == {"format": "pt", "é": "1"}


@pytest.mark.parametrize(("shards", "count"), [(None, 1), (2, 2), (6, 6), ("300 B", 3)])
def test_shards_and_their_index(tmp_path, checkpoint, shards, count):
    index = tmp_path / "out/model.safetensors.index.json"
    dr.store(dr.open_group(checkpoint), index, shards=shards, verify=True)
    files = [f"model-{n:05d}-of-{count:05d}.safetensors" for n in range(1, count + 1)]
    assert sorted(path.name for path in index.parent.iterdir()) == [*files, index.name]
    assert_holds([index.parent / name for name in files], TENSORS)
    listing = json.loads(index.read_text())
    assert listing["metadata"]["total_size"] == sum(x.nbytes for x in TENSORS.values())
    for name, file in listing["weight_map"].items():
        assert name in by_library(index.parent / file)

    (index.parent / "config.json").write_text('{"a": {"b": 1}}')
    for number, source in enumerate([index, index.parent, index.parent / "*.safetensors"]):
        draster("copy", source, tmp_path / f"{number}.safetensors")
        assert_holds([tmp_path / f"{number}.safetensors"], TENSORS)
        assert metadata_of(tmp_path / f"{number}.safetensors") == metadata_of(checkpoint)
        assert_same(dr.open(source, "embed"), TENSORS["embed"])
    (index.parent / files[-1]).unlink()
    with pytest.raises(FileNotFoundError, match=files[-1]):
        dr.open_group(index.parent)


def test_the_command_line_rearranges_some_tensors_and_copies_the_rest(tmp_path, checkpoint):
    target = tmp_path / "out.safetensors"
    draster("copy", checkpoint, target, "--pattern", "i o -> o i", "--apply-to", "h.*.weight")
    assert_holds([target], {k: v.T if k.startswith("h.") else v for k, v in TENSORS.items()})


def test_one_tensor_keeps_its_name_and_the_metadata(tmp_path, checkpoint):
    target = tmp_path / "out.safetensors"
    draster("copy", checkpoint, target, "--name", "embed", "--pattern", "i o -> o i")
    assert_holds([target], {"embed": TENSORS["embed"].T})
    assert metadata_of(target) == metadata_of(checkpoint)


def tensor(**changes):
    return {"x": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]} | changes}


@pytest.mark.parametrize(
    ("header", "length", "message"),
    [
        (tensor(), 2**60, "the limit is 100 MiB"),
        (tensor(), 10**6, "truncated"),
        (tensor(), 20, "JSON does not parse"),
        (tensor(shape=[3], data_offsets=[0, 12]), None, "truncated"),
        (tensor(shape=[10**12]), None, "corrupt at 'x'"),
        (tensor(data_offsets=[-8, 0]), None, "corrupt at 'x'"),
        # These follow a good tensor of the same kind.
        ({"w": tensor()["x"], **tensor(data_offsets=[0, 4])}, None, "corrupt at 'x'"),
        ({"w": tensor()["x"], **tensor(data_offsets=[8, 16])}, None, "truncated"),
        ({"w": tensor()["x"], **tensor(shape=[2.0])}, None, "not a shape"),
    ],
)
def test_a_bad_header_is_refused(tmp_path, header, length, message):
    text = json.dumps(header).encode()
    path = tmp_path / "a.safetensors"
    path.write_bytes((length or len(text)).to_bytes(8, "little") + text + bytes(8))
    with pytest.raises(ValueError, match=rf"a\.safetensors.*{message}"):
        dr.open(path)


def test_a_tensor_of_less_than_a_byte_does_not_block_the_others(tmp_path):
    header = {
        "small": {"dtype": "F4", "shape": [8], "data_offsets": [0, 4]},
        "good": {"dtype": "I32", "shape": [2], "data_offsets": [4, 12]},
    }
    text = json.dumps(header).encode()
    path, index = tmp_path / "a.safetensors", tmp_path / "a.safetensors.index.json"
    path.write_bytes(len(text).to_bytes(8, "little") + text + arange(3).tobytes())
    index.write_text(json.dumps({"weight_map": dict.fromkeys(header, path.name)}))
    for opened in (path, index):
        assert_same(dr.open(opened, "good"), arange(3)[1:])
        assert "type F4" in open_contents(opened).unreadable["small"]


def test_the_reference_is_the_library(checkpoint, monkeypatch):
    arrays = open_contents(checkpoint).arrays
    for name, values in TENSORS.items():
        reference = arrays[name].reference()
        assert isinstance(reference, LibrarySource) or not values.size
        assert_reads(reference, values)
    monkeypatch.setitem(sys.modules, "safetensors", None)
    assert_reads(arrays["embed"].reference(), TENSORS["embed"])


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
def test_the_reference_reads_every_type(tmp_path, dtype):
    values = arange(5, 6).astype(dtype)
    dr.store({"w": values}, tmp_path / "a.safetensors")
    assert_reads(open_contents(tmp_path / "a.safetensors").arrays["w"].reference(), values)


def test_an_index_saved_by_a_windows_editor(tmp_path, checkpoint):
    text = json.dumps({"weight_map": dict.fromkeys(TENSORS, checkpoint.name)}, indent=1)
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert list(dr.open_group(index)) == list(TENSORS)


def test_an_index_cannot_lead_out_of_its_folder(tmp_path, checkpoint):
    index = tmp_path / "sub/model.safetensors.index.json"
    index.parent.mkdir()
    index.write_text(json.dumps({"weight_map": {"embed": "../in.safetensors"}}))
    with pytest.raises(ValueError, match=r"\.\./in\.safetensors"):
        dr.open_group(index)


@pytest.mark.parametrize(
    ("values", "target", "options", "error", "message"),
    [
        (arange(2, dtype="c16"), "a.safetensors", {}, TypeError, "no type for complex128"),
        (arange(2), "a.safetensors", {"chunks": (1,)}, ValueError, "has no chunks"),
        (arange(2), "a.safetensors", {"shards": 2}, ValueError, r"\.safetensors\.index\.json"),
        (arange(2), "a.safetensors.index.json", {"shards": 2}, ValueError, "2 shards of 1"),
    ],
)
def test_what_safetensors_cannot_hold_is_refused(tmp_path, values, target, options, error, message):
    with pytest.raises(error, match=message):
        dr.store({"x": values}, tmp_path / target, **options)
    assert not list(tmp_path.iterdir())


MEASURED_COPY = """
import sys
import psutil
from draster._cli import commands
before = psutil.Process().memory_info().rss
options = "--memory", "128MiB", "--no-sync", "--quiet"
commands(["copy", *sys.argv[1:], *options], standalone_mode=False)
with open("/proc/self/status") as status:
    peak = next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
print(peak * 1024 - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_distilgpt2_is_transposed_sharded_and_joined_inside_128_mib(tmp_path, distilgpt2):
    index, whole = tmp_path / "model.safetensors.index.json", tmp_path / "whole.safetensors"
    transposing = ["--pattern", "i o -> o i", "--apply-to", "*.c_*.weight", "--shards", "2"]
    for arguments in ([distilgpt2, index, *transposing], [index, whole]):
        command = [sys.executable, "-c", MEASURED_COPY, *map(str, arguments)]
        growth = subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout
        assert int(growth) <= 128 * 2**20
    assert len(list(tmp_path.glob("model-0000?-of-00002.safetensors"))) == 2

    with (
        safetensors.safe_open(distilgpt2, "numpy") as source,
        safetensors.safe_open(whole, "numpy") as result,
    ):
        names = source.keys()
        assert (result.keys(), result.metadata()) == (names, source.metadata())
        projections = [name for name in names if ".c_" in name and name.endswith("weight")]
        assert len(projections) == 24
        for name in names:
            values = source.get_tensor(name)
            assert_same(result.get_tensor(name), values.T if name in projections else values)


def test_the_embedding_of_distilgpt2_is_transposed_as_npy(tmp_path, distilgpt2):
    with safetensors.safe_open(distilgpt2, "numpy") as source:
        embedding = source.get_tensor("transformer.wte.weight")
    np.save(tmp_path / "in.npy", embedding)
    options = "--pattern", "token feature -> feature token", "--memory", "128mb", "--no-sync"
    draster("copy", tmp_path / "in.npy", tmp_path / "out.npy", *options)
    assert np.array_equal(np.load(tmp_path / "out.npy"), embedding.T)


def test_overwriting_with_fewer_shards_removes_the_old_ones(tmp_path, monkeypatch):
    index = tmp_path / "m.safetensors.index.json"
    dr.store(TENSORS, index, shards=3)
    source = tmp_path / "m-00001-of-00003.safetensors"
    unlisted, foreign = tmp_path / "m-00001-of-00009.safetensors", tmp_path / "base.safetensors"
    for path in (unlisted, foreign):
        safetensors.numpy.save_file({"other": arange(2)}, path)
    old = json.loads(index.read_text())
    index.write_text(json.dumps({"weight_map": old["weight_map"] | {"other": foreign.name}}))
    expected = safetensors.numpy.load_file(source) | {"new": arange(4)}
    plan = dr.plan(dr.open_group(source) | {"new": arange(4)}, index, shards=2, overwrite=True)

    def stop(*args):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("draster._io.publishing.local.LocalStaging._remove_old_shards", stop)
        plan.run()
    new = sorted(tmp_path.glob("*-of-00002.safetensors"))
    assert_holds(new, expected)
    assert len(list(tmp_path.glob("*-of-00003.safetensors"))) == 3
    plan.run()
    assert set(tmp_path.iterdir()) == {index, source, unlisted, foreign, *new}
