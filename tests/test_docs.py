"""The manual's Python examples run, and its links lead somewhere.

The blocks of a page share one namespace and one new folder. A block that needs what a test cannot
have says so on the line before it: `<!-- not run: needs a cluster -->`.
"""

import re

import numpy as np
import pytest
import xarray as xr
import zarr

from tests.support import ROOT, arange

PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
HOW_TOS = {"climate.md", "microscopy.md", "weights.md"}  # tests/formats/test_how_tos.py runs these
BLOCK = re.compile(r"^(<!-- not run: .+? -->\n+)?```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def examples(page):
    blocks = BLOCK.findall(PAGES[page].read_text())
    return [(code, not excuse) for excuse, language, code in blocks if language == "python"]


def make_inputs(page):
    """The files that a page expects its reader to have."""
    if page == "array-api.md":
        zarr.create_array("frames.zarr", data=arange(4, 5, 6, dtype="uint8"))
    if page in ("xarray.md", "object-stores.md"):
        maps = xr.Dataset({"t": (("time", "y", "x"), arange(4, 40, 36, dtype=np.float32))})
        maps.to_zarr("maps.zarr")


@pytest.mark.parametrize("page", [page for page in PAGES if page not in HOW_TOS and examples(page)])
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_inputs(page)
    variables = {}
    for code, runs in examples(page):
        program = compile(code, page, "exec")
        if runs:
            assert not re.search(r"""["'](/|~|\w+://)""", code), "it would leave its folder"
            exec(program, variables)


def prose(path):
    return BLOCK.sub("", path.read_text())


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(PAGES[page])):
        name, _, anchor = link.partition("#")
        path = PAGES[page].parent / (name or page)
        if not path.exists() or (anchor and anchor not in anchors(path)):
            broken.append(link)
    assert not broken
