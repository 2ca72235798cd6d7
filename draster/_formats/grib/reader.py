"""Open a GRIB file as the variables that cfgrib makes of its messages."""

from __future__ import annotations

import warnings
from typing import Any

from draster._extras import require
from draster._formats.foreign import ForeignSource
from draster._storage.metadata import Metadata
from draster._storage.source import Contents, Source, digest
from draster._storage.stored_file import StoredFile


class _Field(ForeignSource):
    def __init__(self, file: StoredFile, name: str, variable: Any) -> None:
        # A message holds one map, and is decoded whole.
        rank = 1 if "values" in variable.dims else 2
        is_data = "GRIB_paramId" in variable.attrs
        chunks = (1,) * (variable.ndim - rank) + variable.shape[-rank:] if is_data else None
        attrs = dict(variable.attrs)
        if coordinates := variable.encoding.get("coordinates"):
            attrs["coordinates"] = coordinates
        metadata = Metadata(dims=variable.dims, chunks=chunks, attrs=attrs)
        super().__init__(variable, f"{file.location}:{name}", variable.dtype, metadata)
        self.file, self.locations = file, (file.location,)

    def reached(self) -> tuple[str, ...]:
        return ()

    def check_current(self) -> None:
        self.file.check_unchanged()

    def fingerprint(self) -> str:
        self.check_current()
        return digest(self.label, self.file[2:])


def open_grib(file: StoredFile) -> Contents:
    purpose = f"reading the GRIB file {file.location}"
    xarray, cfgrib = require("xarray", "grib", purpose), require("cfgrib", "grib", purpose)
    if file.folder.remote:
        raise ValueError(f"{file.location} is a GRIB file, which ecCodes reads only from a disk")
    # With no `indexpath`, cfgrib writes nothing beside the file. By default it skips bad messages.
    backend = {"indexpath": "", "errors": "raise"}
    options = dict.fromkeys(["mask_and_scale", "decode_times", "decode_timedelta", "cache"], False)
    with file.naming_errors(Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        try:
            groups = {"": xarray.open_dataset(file.location, engine="cfgrib", **backend, **options)}
        except cfgrib.DatasetBuildError:  # its fields lie on different levels or steps
            groups = _by_level(cfgrib.open_datasets(file.location, backend, **options))
    arrays: dict[str, Source] = {}
    for path, dataset in groups.items():
        dataset.attrs.pop("history", None)  # it holds the time of this call
        for name, variable in dataset.variables.items():
            name = f"{path}/{name}".lstrip("/")
            arrays[name] = _Field(file, name, variable)
    return Contents("GRIB", arrays, {"": {}} | {path: ds.attrs for path, ds in groups.items()})


def _by_level(datasets: list[Any]) -> dict[str, Any]:
    """Name each dataset by its type of level, with a number from the second of that type on."""
    groups: dict[str, Any] = {}
    seen = []
    for dataset in datasets:
        levels = (v.attrs.get("GRIB_typeOfLevel") for v in dataset.variables.values())
        seen.append(level := next(filter(None, levels), "level"))
        groups[level + f"_{seen.count(level)}" * (seen.count(level) > 1)] = dataset
    return groups
