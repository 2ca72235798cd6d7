"""Write OME-Zarr with zarr-python, and read it with ome-zarr-models and ngff-zarr."""

import functools
import json
from pathlib import Path
from typing import NamedTuple

import ngff_zarr
import numpy as np
import ome_zarr_models
import tensorstore
import zarr

from tests.support import assert_same

SCALES = {"t": 10.0, "c": 1.0, "z": 2.0, "y": 0.5, "x": 0.5}
KINDS = {"t": {"type": "time", "unit": "second"}, "c": {"type": "channel"}}
WINDOW = {"min": 0, "max": 99, "start": 1, "end": 9}


class Level(NamedTuple):
    values: np.ndarray
    scale: dict
    offset: dict
    chunks: tuple


def halved(values, factors, method="mean"):
    return tensorstore.downsample(tensorstore.array(values), factors, method).read().result()


def write_group(path, version, ome):
    attrs = {"ome": {"version": "0.5", **ome}}
    if version == "0.4":
        attrs = {
            key: [v | {"version": "0.4"} for v in value] if key == "multiscales" else value
            for key, value in ome.items()
        }
    return zarr.create_group(path, zarr_format=2 if version == "0.4" else 3, attributes=attrs)


def write_image(path, values, dims="czyx", version="0.5", *, method="max", coarse=1, **ome):
    """Three levels, halved in y and x. "max" tells a level that was copied from one rebuilt."""
    factors, datasets, levels = [1 + (dim in "yx") for dim in dims], [], [values]
    for number in range(3):
        steps = [(coarse * 2**number if dim in "yx" else 1, SCALES[dim]) for dim in dims]
        transforms = [
            {"type": "scale", "scale": [f * s for f, s in steps]},
            {"type": "translation", "translation": [(f - 1) / 2 * s for f, s in steps]},
        ]
        datasets.append({"path": str(number), "coordinateTransformations": transforms})
        levels.append(halved(levels[-1], factors, method))
    space = {"type": "space", "unit": "micrometer"}
    axes = [{"name": dim, **KINDS.get(dim, space)} for dim in dims]
    if "c" in dims and "image-label" not in ome:
        names = ["DAPI", "GFP", "RFP"][: values.shape[dims.index("c")]]
        channels = [{"label": n, "color": f"00000{len(n)}", "window": WINDOW} for n in names]
        ome["omero"] = {"channels": channels, "rdefs": {"defaultZ": 3}}
    group = write_group(
        path, version, {"multiscales": [{"axes": axes, "datasets": datasets}], **ome}
    )
    how = {"dimension_names": list(dims)} if version == "0.5" else {}
    for number, level in enumerate(levels[:3]):
        group.create_array(str(number), data=level, chunks=[min(n, 16) for n in level.shape], **how)
    return levels[:3]


def write_labels(image, values, dims="zyx", version="0.5", **how):
    write_group(f"{image}/labels", version, {"labels": ["cells"]})
    label = {"image-label": {"colors": [{"label-value": 1, "rgba": [1, 2, 3, 4]}]}}
    return write_image(
        f"{image}/labels/cells", values, dims, version, method="mode", **label, **how
    )


def ome(path):
    attrs = dict(zarr.open_group(path, mode="r").attrs)
    return attrs.get("ome", attrs)


@functools.cache
def _validated(path, _text):
    return ome_zarr_models.open_ome_zarr(zarr.open_group(path, mode="r"))


def validate(path):
    path = Path(path).resolve()
    return _validated(path, json.dumps(ome(path)))


def read_image(path):
    """Validate an image, and return its levels as ngff-zarr reads them."""
    validate(path)
    (entry,) = ome(path)["multiscales"]
    names = [axis["name"] for axis in entry["axes"]]
    (whole,) = entry.get("coordinateTransformations", [{"scale": [1] * len(names)}])
    signs, levels = dict(zip(names, whole["scale"], strict=True)), []
    images = ngff_zarr.from_ngff_zarr(str(path)).images
    for image, dataset in zip(images, entry["datasets"], strict=True):
        array = zarr.open_array(f"{path}/{dataset['path']}", mode="r")
        assert_same(image.data.compute(scheduler="synchronous"), values := array[...])
        scale, offset = ({n: signs[n] * v[n] for n in v} for v in (image.scale, image.translation))
        levels.append(Level(values, scale, offset, array.chunks))
    return levels


def assert_levels(path, expected):
    levels = read_image(path)
    for level, values in zip(levels, expected, strict=True):
        assert_same(level.values, values)
    return levels


def pyramid(values, *factors, method="mean"):
    levels = [values]
    for step in factors:
        levels.append(halved(levels[-1], step, method))
    return levels
