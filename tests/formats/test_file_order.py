"""Files named by signed, decimal and ordinary numbers."""

import random
import uuid
import warnings

import natsort
import numpy as np
import pytest

import draster as dr
from draster._api.datasets.order import natural_order
from draster._cli.sources import typed_sources

SETTLED = [
    "z_-1.0 z_-0.5 z_0.0 z_0.5 z_1.0",
    "z_-2.5 z_-1.25 z_-1.0",
    "z_0.25 z_0.5 z_0.75 z_1.0 z_1.25",
    "z_0.05 z_0.1 z_0.15 z_0.7",
    "z1 z1.5 z2 z10",
    "z-10 z-5 z0 z5 z10",
    "z-5 z-2 z+3 z+10",
    "-2 -1 0 +3 4",
    "z_\u22122 z_\u22121 z_1",
    "c_1e-05 c_1e-3 c_0.5 c_2 c_1e+2",
    "x-1_y-1 x-1_y1 x1_y-1 x1_y1",
    "img--2 img--1 img-0 img-1",
    "img-0.25 img-0.5 img-0.75",
]
ORDINARY = [
    "img-1 img-2 img-10",
    "img-001 img-002 img-010",
    "z-0 z-1 z-2",
    "2019-12-31 2020-01-05 2020-01-06",
    "2020.1.5 2020.1.10 2020.2.1",
    "t1.z2 t1.z10 t2.z1",
    "s1e2 s1e10 s2e1",
    "a_1.09 a_1.10 a_2.00",
]
AMBIGUOUS = [
    "v1.2 v1.9 v1.10",
    "a_1.2 a_1.9 a_1.11",
    "z-1 z-2 z-5",
    "z_-3 z_-2 z_-1",
    "0.12 0.3 0.7",
]


def save(folder, names):
    paths = [str(folder / f"{name}.npy") for name in names.split()]
    for number, path in enumerate(paths):
        np.save(path, number)
    return paths


@pytest.mark.parametrize("names", SETTLED + ORDINARY)
def test_names_that_settle_their_order_give_no_warning(tmp_path, names):
    paths = save(tmp_path, names)
    with warnings.catch_warnings(action="error"):
        for source in (tmp_path, tmp_path / "*.npy"):
            assert np.asarray(dr.open(source)).tolist() == list(range(len(paths)))
    assert typed_sources(sorted(paths)) == paths


@pytest.mark.parametrize("names", AMBIGUOUS)
def test_the_order_taken_is_said_if_there_are_two(tmp_path, capsys, names):
    paths = save(tmp_path, names)
    with pytest.warns(UserWarning, match="two ways.*in the order"):
        assert np.asarray(dr.open(tmp_path)).tolist() == list(range(len(paths)))
    assert typed_sources(sorted(paths)) == paths
    assert "two ways" in capsys.readouterr().err


def test_a_list_typed_by_hand_stays(capsys):
    typed = ["z_1.npy", "z_-1.npy", "z_0.npy"]
    assert typed_sources(typed) == typed
    assert not capsys.readouterr().err
    assert typed_sources(["10.npy", "2.npy"]) == ["10.npy", "2.npy"]
    assert "as given" in capsys.readouterr().err


def test_random_names_are_not_taken_for_numbers():
    rng = random.Random(0)
    names = [f"{uuid.UUID(int=rng.getrandbits(128))}.tif" for _ in range(2000)]
    expected = natsort.natsorted(sorted(names), alg=natsort.ns.PATH | natsort.ns.IGNORECASE)
    assert natural_order(names) == (expected, None)
