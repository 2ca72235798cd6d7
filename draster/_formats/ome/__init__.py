"""OME-Zarr 0.4 and 0.5: Zarr groups whose attributes describe images, labels and plates."""

import dataclasses

from draster._formats import zarr

# Any Zarr store may hold images. One of this name must.
FORMAT = dataclasses.replace(
    zarr.FORMAT,
    name="OME-Zarr",
    suffixes=(".ome.zarr",),
    recognises=lambda folder, name, head: False,
    open=lambda folder: None,
    only_images=True,
)
