"""`--concat` by name and `--rename`."""

import numpy as np
import pytest
import safetensors.numpy

import draster as dr
from draster._api.datasets.group import Group
from tests.formats.files import draster, month, write_netcdf
from tests.support import arange, assert_same

Q, K, V, OUT = arange(12, 4), arange(4, 4) + 100, arange(4, 4) + 200, arange(4, 12)
SAME = {"l.o_proj.bias": arange(4), "norm": arange(4) + 1, "step": np.array(7)}
JOINS = {"*qkv*": "0:6+2+2", "*o_proj*": 1}


@pytest.fixture(autouse=True)
def ranks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for rank in range(2):
        qkv = np.concatenate([np.split(x, 2)[rank] for x in (Q, K, V)])
        own = {"l.qkv.weight": qkv, "l.o_proj.weight": np.split(OUT, 2, 1)[rank]}
        np.savez(f"rank{rank}.npz", **own, **SAME)


def test_fused_sections_are_joined_each_by_itself():
    group = dr.open_group("rank*.npz", concat=JOINS)
    expected = {"l.qkv.weight": np.concatenate([Q, K, V]), "l.o_proj.weight": OUT, **SAME}
    np.testing.assert_equal({name: np.asarray(x) for name, x in group.items()}, expected)
    for name in ("l.qkv.weight", "norm"):
        assert_same(dr.open("rank*.npz", name, concat=JOINS), expected[name])


def test_one_command_picks_joins_unfuses_and_renames():
    joins = "--concat", "*qkv*=0:3+1+1:*q*+*k*+*v*", "--concat", "*o_proj*=-1"
    names = "--name", "*qkv*", "--rename", "l.*=layer.*", "--rename", "*.weight=*.w"
    draster("copy", "rank0.npz", "rank1.npz", "out.safetensors", *joins, *names, "--verify")
    expected = {"layer.q.w": Q, "layer.k.w": K, "layer.v.w": V}
    np.testing.assert_equal(safetensors.numpy.load_file("out.safetensors"), expected)
    assert "l.k.weight: int32 (4, 4)" in draster("info", "rank*.npz", *joins)


@pytest.mark.parametrize(
    ("concat", "message"),
    [
        ({"*qkv*": 0}, "values of 'l.o_proj.weight' differ"),
        (JOINS | {"*up_proj*": 0}, r"no array '\*up_proj\*'"),
        (JOINS | {"*qkv*": 2}, "has an axis 2"),
        (JOINS | {"*qkv*": "0:1+1+1"}, r"has 10 along axis 0, which cannot be cut as 1\+1\+1"),
        (JOINS | {"*qkv*": "0:1+0"}, "not of the form"),
        (JOINS | {"*qkv*": "0:1+1:*a*"}, "2 shares and 1 names"),
        (JOINS | {"*qkv*": "0:1+1:*a*+norm"}, "two arrays would be named 'norm'"),
    ],
)
def test_joins_that_do_not_fit_are_refused(concat, message):
    with pytest.raises(ValueError, match=message):
        dr.open_group("rank*.npz", concat=concat)


def test_a_rank_that_lacks_a_joined_array_is_refused():
    np.savez("rank2.npz", **SAME)
    with pytest.raises(ValueError, match=r"rank2\.npz lacks 'l\.qkv\.weight'"):
        dr.open_group("rank*.npz", concat=JOINS)


def test_names_are_swapped_and_groups_move_with_their_attributes():
    group = Group(
        {"model/w": dr.asarray(Q), "a": dr.asarray(K), "b": dr.asarray(V)}, {"model": {"n": 1}}
    )
    dr.store(group, "in.zarr")
    draster("copy", "in.zarr", "flat.zarr", *["--rename=model/*=*", "--rename=a=b", "--rename=b=a"])
    flat = dr.open_group("flat.zarr")
    np.testing.assert_equal({n: np.asarray(x) for n, x in flat.items()}, {"w": Q, "b": K, "a": V})
    assert flat._group_attrs == {"": {"n": 1}}
    draster("copy", "in.zarr", "moved.zarr", "--rename", "model=net")
    assert dr.open_group("moved.zarr")["net"].attrs == {"n": 1}


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("x*=y*", "no array matches 'x*'"),
        ("t=land", "would name both"),
        ("t=*", "has more * than"),
        ("t*=*", "which is no name"),
        ("lat=latitude", "from its coordinate 'lat'"),
        ("t", "not of the form OLD=NEW"),
    ],
)
def test_renaming_that_loses_something_is_refused(rule, message):
    write_netcdf("in.nc", month())
    assert message in draster("copy", "in.nc", "out.zarr", "--rename", rule, fails=True)
