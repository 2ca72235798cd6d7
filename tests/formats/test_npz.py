"""`.npz` sources, other zip archives, and raw `.bin` targets."""

import os
import pathlib
import zipfile

import numpy as np
import psutil
import pytest

import draster as dr
from draster._formats.registry import open_contents
from draster._storage import deflated
from tests.formats.files import draster
from tests.storage.boxes import assert_reads
from tests.support import arange, assert_same

both_kinds = pytest.mark.parametrize("save", [np.savez, np.savez_compressed])


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@both_kinds
def test_arrays_of_every_kind(save):
    arrays = {
        "fortran": np.asfortranarray(arange(3, 4, 5)),
        "big-endian": arange(7, dtype=">f8"),
        "nested/text": np.array(["a", "bcd"]),
        "records": np.array([(1, 2.5)], "i2,f4"),
        "scalar": np.array(3),
        "empty": arange(0, 3),
        "é": np.array(["2020-01-01"], "M8[D]"),
    }
    save("a.npz", objects=np.array([{}]), **arrays)
    with pytest.raises(ValueError, match="Python objects"):
        dr.open_group("a.npz")
    group = dr.open_group("a.npz", drop="objects")
    assert list(group) == list(arrays)
    for name, x in arrays.items():
        assert_same(group[name], x)
    save("nothing.npz")
    assert not dr.open_group("nothing.npz")


@pytest.mark.parametrize("repeats", [1, 5000])
def test_a_deflated_array_is_read_in_any_order(monkeypatch, repeats):
    monkeypatch.setattr(deflated, "_CHUNK_BYTES", 3000)
    monkeypatch.setattr(deflated, "_STATES", 20)
    values = np.random.default_rng(0).integers(0, 99, 120_000 // repeats, "i2")
    np.savez_compressed("a.npz", x=(data := values.repeat(repeats).reshape(3, 200, 200)))
    assert_same(dr.open("a.npz")[1, 5], data[1, 5])
    assert_reads(open_contents("a.npz").arrays["x"], data, boxes=40)
    assert len(deflated._states) <= 20


@pytest.mark.skipif(not hasattr(psutil.Process, "io_counters"), reason="needs Linux's counters")
def test_a_deflated_array_larger_than_the_budget_is_read_about_twice():
    data = arange(6144, 1024)
    with zipfile.ZipFile("a.npz", "w", 8, compresslevel=1) as file, file.open("x.npy", "w") as x:
        np.save(x, data)
    plan = dr.plan(dr.open("a.npz"), "a.npy", memory="16MiB", sync=False, scheduler="synchronous")
    dr.store(data[:1], "warm.npy", sync=False, scheduler="synchronous")
    before = psutil.Process().io_counters().read_chars
    assert plan.run().tasks_run > 2
    assert psutil.Process().io_counters().read_chars - before < 2.5 * os.path.getsize("a.npz")
    assert_same(np.load("a.npy"), data)


def test_damage_anywhere_in_a_deflated_array_is_found():
    np.savez_compressed("a.npz", x=np.random.default_rng(0).integers(0, 256, 2**21, "u1"))
    data = bytearray(pathlib.Path("a.npz").read_bytes())
    data[9000] ^= 1
    pathlib.Path("a.npz").write_bytes(data)
    with pytest.raises(ValueError, match=r"a\.npz is truncated or corrupt"):
        np.asarray(dr.open("a.npz")[:10_000])


def test_verify_checks_the_crc_of_a_stored_array():
    np.savez("a.npz", x=arange(5000))
    data = pathlib.Path("a.npz").read_bytes()
    pathlib.Path("a.npz").write_bytes(data[:9000] + b"!" + data[9001:])
    with pytest.raises(ValueError, match="CRC-32"):
        dr.store(dr.open("a.npz"), "a.npy", verify=True, sync=False)
    assert not os.path.exists("a.npy")


@pytest.mark.parametrize("change", [lambda x: x, np.ravel, lambda x: dr.shuffle(x, seed=0)])
def test_a_flipped_bit_stops_every_attempt_to_copy_a_stored_array(change):
    np.savez("a.npz", x=(values := arange(100_003, 15)))
    options = {"memory": "4MiB", "sync": False}
    assert dr.store(change(dr.open("a.npz")), "good.npy", **options).tasks_run > 2
    assert_same(np.load("good.npy"), change(values))
    data = bytearray(pathlib.Path("a.npz").read_bytes())
    data[9000] ^= 1
    pathlib.Path("a.npz").write_bytes(data)
    for _ in range(2):  # the second must not resume behind the damage
        x = dr.open("a.npz")
        assert_same(x[:5], values[:5])
        with pytest.raises(ValueError, match=r"a\.npz is corrupt.*CRC-32"):
            dr.store(change(x), "a.npy", **options)
    with pytest.raises(ValueError, match="CRC-32"):
        np.asarray(x)
    assert sorted(os.listdir()) == ["a.npz", "good.npy"]


def test_a_member_that_is_too_short_is_refused():
    np.save("x.npy", arange(100))
    with zipfile.ZipFile("a.npz", "w") as file:
        file.writestr("x.npy", pathlib.Path("x.npy").read_bytes()[:-4])
        file.write("x.npy", "y.npy")
    with pytest.raises(ValueError, match=r"'x\.npy' is too short"):
        dr.open("a.npz", "x")


@pytest.mark.parametrize("prefix", [b"", b"anything"])
def test_another_zip_archive_is_called_one(prefix):
    with zipfile.ZipFile("a.zip", "w") as file:
        file.writestr("notes.txt", "hello" * 20)
    data = pathlib.Path("a.zip").read_bytes()
    pathlib.Path("a.zip").write_bytes(prefix + data)
    with pytest.raises(ValueError, match=r"a zip archive \('notes\.txt'\)"):
        dr.open("a.zip")
    pathlib.Path("a.zip").write_bytes(data[:80])
    with pytest.raises(ValueError, match="zip archive that is truncated"):
        dr.open("a.zip")


def test_a_folder_of_arrays_ignores_archives_beside_them():
    np.save("0.npy", arange(3))
    np.savez("labels.npz", y=arange(2))
    pathlib.Path("notes.bin").write_bytes(b"text")
    assert_same(dr.open("."), arange(1, 3))


def test_a_token_file_is_written_and_read_as_bare_items():
    tokens = arange(50, 8, dtype="u2")
    np.savez("a.npz", tokens=tokens)
    draster("copy", "a.npz", "tokens.bin", "--pattern", "n t -> t n", "--verify")
    assert pathlib.Path("tokens.bin").read_bytes() == tokens.T.tobytes()
    assert_same(dr.open("tokens.bin", dtype="u2", shape=(8, -1)), tokens.T)
    with pytest.raises(ValueError, match="give its dtype and shape"):
        dr.open("tokens.bin")
    with pytest.raises(FileExistsError):
        dr.store(tokens, "tokens.bin")
    dr.store(tokens[:0], "tokens.bin", overwrite=True)
    assert os.path.getsize("tokens.bin") == 0
    with pytest.raises(ValueError, match="holds one array"):
        dr.store({"a": tokens, "b": tokens}, "both.bin")
