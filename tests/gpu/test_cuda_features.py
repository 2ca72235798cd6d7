"""Pyramids, shuffles, appends and checkpoints with `device="cuda"`, against other libraries."""

import ml_dtypes  # noqa: F401  (names bfloat16)
import numpy as np
import pytest
import zarr

import draster as dr
from tests.downsampling import by_tensorstore, sample
from tests.support import arange, assert_same

pytestmark = pytest.mark.gpu

ON_GPU = {"device": "cuda", "sync": False}


@pytest.fixture(params=["file", "gpu", "cupy chunks"])
def held(request, cupy, tmp_path):
    """Return a function that makes a lazy array, whose values lie in one kind of place."""

    def held(x):
        if request.param == "file":
            np.save(path := tmp_path / f"{len(list(tmp_path.iterdir()))}.npy", x)
            return dr.open(path)
        lazy = dr.asarray(cupy.asarray(x))
        return (
            lazy
            if request.param == "gpu"
            else dr.asarray(lazy.to_dask([n // 2 + 1 for n in x.shape]))
        )

    return held


def test_a_pyramid(held, tmp_path):
    x, path = sample((21, 70, 99), "u2"), tmp_path / "x.ome.zarr"
    dr.store(
        held(x),
        path,
        dims=["z", "y", "x"],
        levels=3,
        chunks=(8, 32, 32),
        memory="8MiB",
        verify=True,
        **ON_GPU,
    )
    for level in "012":
        stored = zarr.open_array(path / level)[...]
        x = by_tensorstore(x, [round(a / b) for a, b in zip(x.shape, stored.shape, strict=True)])
        assert_same(stored, x)


def test_a_shuffle_is_split_in_two_targets(held, tmp_path):
    x, paths = arange(20_000, 24), [tmp_path / "train.npy", tmp_path / "valid.npy"]
    order, shuffled = dr.shuffle(np.arange(len(x)), seed=3), dr.shuffle(held(x), seed=3)
    dr.store(
        [shuffled[:15_000], shuffled[15_000:]], paths, device_memory="1MiB", verify=True, **ON_GPU
    )
    assert_same(np.concatenate([*map(np.load, paths)]), x[order])
    assert_same(shuffled[:99].compute(device="cuda").get(), x[order[:99]])


def test_an_append_and_a_region(held, tmp_path):
    x, path = arange(11, 30, 40, dtype="f4"), tmp_path / "x.zarr"
    zarr.create_array(path, data=x[:5], chunks=(4, 16, 16), dimension_names=["t", "y", "x"])
    dr.store(held(x[5:]), path, append="t", **ON_GPU)
    dr.store(held(-x[2:9]), path, region={"t": slice(2, 9)}, **ON_GPU)
    x[2:9] *= -1
    assert_same(zarr.open_array(path)[...], x)


def test_a_checkpoint_is_cut_into_ranks_and_loaded(tmp_path):
    torch = pytest.importorskip("torch")
    from safetensors.torch import load_file

    torch.manual_seed(0)
    model = {f"w{n}": torch.randn(64 + n, 96).bfloat16() for n in range(20)}
    torch.save(model, tmp_path / "model.pt")
    group, paths = (
        dr.open_group(tmp_path / "model.pt"),
        [tmp_path / f"{n}.safetensors" for n in (0, 1)],
    )
    ranks = [{k: w.T[n::2].astype("float8_e5m2") for k, w in group.items()} for n in (0, 1)]
    dr.store(ranks, paths, **ON_GPU)
    for n, path in enumerate(paths):
        stored, loaded = load_file(path), dr.compute(dr.open_group(path), device="cuda")
        for name, w in model.items():
            expected = w.T[n::2].to(torch.float8_e5m2).view(torch.uint8).numpy()
            assert_same(stored[name].view(torch.uint8).numpy(), expected)
            assert_same(loaded[name].view("u1").get(), expected)


def test_an_xarray_dataset_of_cupy_arrays(cupy, tmp_path):
    xr, x = pytest.importorskip("xarray"), arange(6, 5, dtype="f4")
    dr.store(xr.Dataset({"v": (("y", "x"), cupy.asarray(x))}), tmp_path / "x.zarr", sync=False)
    assert_same(zarr.open_array(tmp_path / "x.zarr/v")[...], x)
