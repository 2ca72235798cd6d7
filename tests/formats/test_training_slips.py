"""Slips with token files and checkpoints that would otherwise pass unnoticed."""

import numpy as np
import pytest
import safetensors.numpy

import draster as dr
from tests.formats.files import draster
from tests.support import arange, assert_same


def test_a_header_that_is_read_as_raw_data(tmp_path):
    np.save(path := tmp_path / "tokens.npy", tokens := arange(8, 64, dtype="u2"))
    with pytest.warns(UserWarning, match="header is read as data"):
        dr.open(path, dtype="u2", shape=(-1, 64))
    assert_same(dr.open(path, dtype="u2", shape=(-1, 64), offset=128), tokens)


def test_a_folder_of_raw_files_that_holds_others(tmp_path):
    arange(8, dtype="u2").tofile(tmp_path / "tokens.bin")
    (tmp_path / "meta.json").write_text("{}")
    with pytest.warns(UserWarning, match="'.bin', '.json'; pick some"):
        dr.open(tmp_path, dtype="u2", shape=-1, concat=0)


def test_a_missing_shard_with_no_index_to_tell(tmp_path):
    paths = [tmp_path / f"model-0000{n}-of-00003.safetensors" for n in (1, 2, 3)]
    for number, path in enumerate(paths):
        safetensors.numpy.save_file({f"w{number}": arange(2)}, path)
    assert list(dr.open_group(tmp_path)) == ["w0", "w1", "w2"]
    paths.pop(1).unlink()
    for source in (tmp_path, tmp_path / "*.safetensors", paths):
        with pytest.warns(UserWarning, match="only 2 of the 3 files"):
            dr.open_group(source)
    assert list(dr.open_group(paths[0])) == ["w0"]


@pytest.mark.parametrize(
    ("typed", "dtype"), [("bf16", "bfloat16"), ("FP16", "float16"), ("torch.float32", "float32")]
)
def test_dtypes_as_pytorch_users_spell_them(tmp_path, typed, dtype):
    np.save(tmp_path / "x.npy", arange(4, dtype="f8"))
    draster("copy", tmp_path / "x.npy", tmp_path / "x.safetensors", "--astype", typed, "--no-sync")
    assert_same(dr.open(tmp_path / "x.safetensors"), arange(4).astype(dtype))
