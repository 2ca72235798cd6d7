"""OME-Zarr's labels, plates and bioformats2raw stores."""

from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from click.testing import CliRunner

import draster as dr
from draster._cli import commands
from tests.formats.files import draster
from tests.formats.ome_stores import (
    assert_levels,
    ome,
    pyramid,
    read_image,
    validate,
    write_group,
    write_image,
    write_labels,
)
from tests.support import assert_same
from tests.test_urls import site  # noqa: F401

VALUES = np.random.default_rng(0).integers(0, 999, (2, 4, 16, 24), "u2")
CELLS = (VALUES[0] % 3 * 7).astype("i4")
YX = (1, 2, 2)
XML = """<?xml version="1.0" encoding="UTF-8"?>
<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06"><Image ID="Image:0" Name="é">
<Pixels ID="Pixels:0" Type="uint16" DimensionOrder="XYZCT" PhysicalSizeX="0.5"
 SizeX="24" SizeY="16" SizeZ="4" SizeC="2" SizeT="1">
<Channel ID="Channel:0:0" Name="DAPI" Fluor="a"/><Channel ID="Channel:0:1" Name="GFP" Fluor="b"/>
<MetadataOnly/><Plane TheZ="0" TheC="0" TheT="0" PositionX="3"/></Pixels></Image></OME>"""


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def warnings_of(*arguments):
    result = CliRunner().invoke(commands, list(arguments), catch_exceptions=False)
    assert not result.exit_code, result.output
    return result.stderr


def test_labels_are_cut_with_their_image_and_take_the_mode():
    write_image("in.zarr", VALUES, version="0.4")
    write_labels("in.zarr", CELLS, version="0.4")
    options = ["--select", "c=1:,x=3:", "--levels", "4", "--zarr-format", "3"]
    assert not warnings_of("copy", "in.zarr", "out.zarr", *options)
    image = read_image("out.zarr")
    expected = pyramid(CELLS[..., 3:], YX, YX, (2, 2, 2), method="mode")
    for ours, theirs in zip(assert_levels("out.zarr/labels/cells", expected), image, strict=True):
        assert ours.scale.items() <= theirs.scale.items()
        assert ours.offset.items() <= theirs.offset.items()
    assert ome("out.zarr/labels/cells")["image-label"]["colors"][0]["label-value"] == 1
    assert_same(dr.open("out.zarr", "labels/cells"), expected[0])

    dr.store(dr.open("in.zarr", "labels/cells")[..., 1:], "cells.ome.zarr")
    assert_levels("cells.ome.zarr", pyramid(CELLS[..., 1:], YX, YX, method="mode"))
    draster("copy", "in.zarr", "bare.zarr", "--drop", "labels")
    assert validate("bare.zarr").labels is None or not ome("bare.zarr/labels")["labels"]


def test_positions_count_in_the_image_for_coarser_labels():
    write_image("in.zarr", VALUES)
    levels = write_labels("in.zarr", CELLS[None, :, ::2, ::2], "czyx", coarse=2)
    draster("copy", "in.zarr", "out.zarr", "--select", "c=1:2,x=8:16")
    expected = [level[..., 4 >> i : 8 >> i] for i, level in enumerate(levels)]
    assert assert_levels("out.zarr/labels/cells", expected)[0].offset["x"] == 4.25


def test_a_mapping_becomes_an_image_with_labels_a_series_or_a_plate():
    image = VALUES[0]
    dr.store({"image": image, "labels/cells": CELLS}, "one.ome.zarr", levels=2)
    assert_levels("one.ome.zarr", pyramid(image, (2, 2, 2)))
    assert_levels("one.ome.zarr/labels/cells", pyramid(CELLS, (2, 2, 2), method="mode"))

    dr.store({"left": image, "right": image[0]}, "two.ome.zarr", zarr_format=2)
    assert validate("two.ome.zarr").image_paths == ["0", "1"]
    assert_levels("two.ome.zarr/1", [image[0]])

    dr.store({"B/3/0": image, "B/3/1": image, "C/10/0": image + 1}, "plate.ome.zarr")
    wells = validate("plate.ome.zarr").ome_attributes.plate.wells
    assert [well.path for well in wells] == ["B/3", "C/10"]
    assert_levels("plate.ome.zarr/C/10/0", [image + 1])
    with pytest.raises(TypeError, match="must be integers"):
        dr.store({"image": image, "labels/cells": CELLS / 2}, "bad.ome.zarr")


@pytest.mark.parametrize(("version", "zarr_format"), [("0.4", "3"), ("0.5", "2")])
def test_a_plate(version, zarr_format):
    wells = [{"path": f"A/{i + 1}", "rowIndex": 0, "columnIndex": i} for i in range(2)]
    plate = {"rows": [{"name": "A"}], "columns": [{"name": "1"}, {"name": "2"}], "wells": wells}
    write_group("in.zarr", version, {"plate": plate})
    write_group("in.zarr/A", version, {})
    for well in ("A/1", "A/2"):
        write_group(f"in.zarr/{well}", version, {"well": {"images": [{"path": "0"}]}})
        levels = write_image(f"in.zarr/{well}/0", VALUES, version=version)
    draster("copy", "in.zarr", "out.zarr", "--select", "x=4:", "--zarr-format", zarr_format)
    assert type(validate("out.zarr")).__name__ == "HCS"
    assert_levels("out.zarr/A/2/0", [x[..., 4 >> i :] for i, x in enumerate(levels)])

    draster("copy", "in.zarr", "well.ome.zarr", "--name", "A/2")
    validate("well.ome.zarr")
    assert ome("well.ome.zarr")["plate"]["wells"] == wells[1:]
    assert_same(dr.open("in.zarr", "A/1/0"), VALUES)
    with pytest.raises(ValueError, match="pick one"):
        dr.open("in.zarr")


@pytest.mark.usefixtures("no_cloud")
def test_a_web_server_need_not_list_the_store(site):  # noqa: F811
    write_group("in.zarr", "0.4", {"bioformats2raw.layout": 3})
    for series in "01":
        levels = write_image(f"in.zarr/{series}", VALUES, version="0.4")
    write_labels("in.zarr/1", CELLS, version="0.4")
    group = dr.open_group(f"{site}/in.zarr")
    assert set(group) == set(dr.open_group("in.zarr"))
    assert_same(group["1/2"], levels[2])


def test_the_xml_of_bioformats2raw_stays_true():
    write_group("in.zarr", "0.4", {"bioformats2raw.layout": 3})
    write_group("in.zarr/OME", "0.4", {"series": ["0"]})
    levels = write_image("in.zarr/0", VALUES, version="0.4")
    Path("in.zarr/OME/METADATA.ome.xml").write_text(XML, "utf-8")
    assert_same(dr.open("in.zarr"), VALUES)
    xml = Path("out.zarr/OME/METADATA.ome.xml")

    assert not warnings_of("copy", "in.zarr", "out.zarr", "--zarr-format", "3")
    assert xml.read_text("utf-8") == XML
    assert ome("out.zarr") == {"version": "0.5", "bioformats2raw.layout": 3}
    assert ome("out.zarr/OME") == {"version": "0.5", "series": ["0"]}
    assert_levels("out.zarr/0", levels)

    options = ["--overwrite", "--select", "c=1:,x=::2", "--channels", "<G>"]
    assert "Plane elements" in warnings_of("copy", "in.zarr", "out.zarr", *options)
    validate("out.zarr")
    (pixels,) = ElementTree.parse(xml).findall("{*}Image/{*}Pixels")
    assert [pixels.get(key) for key in ("SizeX", "SizeC", "PhysicalSizeX")] == ["12", "1", "1.0"]
    channel, _ = pixels
    assert (channel.get("Name"), channel.get("Fluor")) == ("<G>", "b")

    options = ["--overwrite", "--pattern", "c z y x -> c x y z"]
    assert "leaving out METADATA.ome.xml" in warnings_of("copy", "in.zarr", "out.zarr", *options)
    assert not xml.exists()
