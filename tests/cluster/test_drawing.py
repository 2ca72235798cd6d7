"""A plan in a notebook."""

from xml.etree import ElementTree

import numpy as np
import pytest
import zarr

import draster as dr


def parsed(plan):
    page = ElementTree.fromstring(plan._repr_html_())
    return page, [text for text in page.itertext() if text]


def test_each_pass_is_drawn_and_the_page_stays_small(tmp_path):
    shape = (350640, 721, 1440)
    zarr.create_array(tmp_path / "a.zarr", shape=shape, chunks=(1, 721, 1440), dtype="f4")
    plan = dr.plan(
        dr.open(tmp_path / "a.zarr"), tmp_path / "b.zarr", chunks=(-1, 7, 8), memory="4GB"
    )
    _, texts = parsed(plan)
    titles = [text for text in texts if text.endswith(("chunks", "slabs", "files"))]
    assert titles[:6] == [
        *["source chunks", "slabs", "scratch files"],
        *["scratch files", "slabs", "target chunks"],
    ]
    plain = [text.replace("\N{MULTIPLICATION SIGN}", "x") for text in texts]
    assert {"pass 2 of 2", "350,640, each 1x721x1440", "18,540, each 350640x7x8", "passes"} <= set(
        plain
    )
    assert len(plan._repr_html_()) < 20_000


def test_a_large_group_shows_its_largest_arrays(tmp_path):
    arrays = {f"v{number}": np.zeros((number, 3)) for number in range(60)}
    plan = dr.plan(arrays, tmp_path / "b.zarr")
    _, texts = parsed(plan)
    assert texts[0] == "v59: pass 1 of 1" and "and 53 more" in texts
    assert len(plan._repr_html_()) < 40_000


@pytest.mark.parametrize("shape", [(), (0, 3), (5,), (4, 5), (2, 3, 1, 5, 2)])
def test_any_rank(tmp_path, shape):
    page, texts = parsed(dr.plan(np.zeros(shape), tmp_path / "b.npy"))
    assert ("slabs" in page[0].itertext()) == (0 not in shape) and "written" in texts


def test_names_stay_text(tmp_path):
    np.save(tmp_path / "<i>&\x1b.npy", np.zeros((4, 4)))
    x = dr.open(tmp_path / "<i>&\x1b.npy")
    page, texts = parsed(dr.plan({'<b onclick="x">': x}, tmp_path / "b.zarr"))
    tags = {element.tag.rpartition("}")[2] for element in page.iter()}
    assert tags == {"div", "svg", "g", "path", "text", "table", "tr", "th", "td"}
    assert '<b onclick="x">: pass 1 of 1' in texts and any("<i>&" in text for text in texts)
