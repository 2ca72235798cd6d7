"""Formats from other packages, and that no format's rules stand outside it."""

import ast
import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest

import draster as dr
from draster._formats import registry
from draster.formats import file_format
from tests.support import ROOT, arange, assert_same

GREEDY = """
from draster.formats import file_format
def fail(*_): raise RuntimeError("called")
FORMAT = file_format("greedy", [".npy"], recognises=fail, open=fail, create=fail)
"""


def test_an_installed_format_works_from_the_command_line_beside_broken_ones(tmp_path):
    (info := tmp_path / "jraw-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: jraw\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[draster.formats]\njraw = tests.formats.plug_in:FORMAT\n"
        "absent = no_such_module:FORMAT\nbad = os:sep\ngreedy = greedy:FORMAT\n"
    )
    (tmp_path / "greedy.py").write_text(GREEDY)
    np.save(tmp_path / "a.npy", data := arange(3, 4, 5))

    def copy(*arguments):
        env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [ROOT, tmp_path]))}
        command = [sys.executable, "-m", "draster", "copy", *arguments, "--verify"]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stderr

    warned = copy("a.npy", "b.jraw", "--pattern", "a b c -> c a b")
    assert "plug-in 'absent'" in warned and "plug-in 'bad'" in warned
    _, header, values = (tmp_path / "b.jraw").read_bytes().split(b"\n", 2)
    assert json.loads(header)[""]["shape"] == [5, 3, 4]
    assert values == data.transpose(2, 0, 1).tobytes()
    assert "plug-in 'greedy' failed" in copy("b.jraw", "c.npy", "--select", "1:")
    assert_same(np.load(tmp_path / "c.npy"), data.transpose(2, 0, 1)[1:])


@pytest.mark.parametrize("offsets", [{"a": 2, "b": 99}, {"a": 4, "b": 8}, {"a": 4}])
def test_arrays_without_room_of_their_own_are_refused(tmp_path, monkeypatch, offsets):
    wrong = file_format(
        "X", [".x"], recognises=bool, open=dict, create=lambda _: (b"head", offsets)
    )
    monkeypatch.setattr(registry, "_plug_ins", lambda: [wrong])
    with pytest.raises(ValueError, match="no room"):
        dr.store({"a": arange(2), "b": arange(2)}, tmp_path / "out.x")
    assert not list(tmp_path.iterdir())


def test_suffixes_must_be_a_list():
    with pytest.raises(ValueError, match="a list such as"):
        file_format("X", ".abc", recognises=bool, open=dict)


def leaks(path):
    """Yield each string that is a format's name, suffix or marker, and each import from inside."""
    words = {word.lower() for one in registry.BUILT_IN for word in (one.name, *one.suffixes)}
    words |= {"zarr.json", ".zarray", ".zgroup", ".zattrs", ".zmetadata", ".index.json"}
    # These name a Python library, an extra, or the CF rule for default fill values.
    harmless = r'is_instance\([\w.]+, "\w+"|require\("\w+", "\w+"|encoding\.get\("netcdf"'
    text = re.sub(harmless, "f(0", path.read_text())
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Constant) and str(node.value).lower() in words:
            yield node.value
        if isinstance(node, ast.ImportFrom):
            inside = re.match(r"draster\._formats\.(zarr|npy|hdf5|netcdf3|tiff|safet)", node.module)
            yield from [node.module] if inside else []


def test_nothing_outside_the_formats_names_one():
    paths = [*(ROOT / "draster").rglob("*.py"), *(ROOT / "scheduling").rglob("*.py")]
    outside = [path for path in paths if "_formats" not in path.parts]
    outside.remove(ROOT / "draster/_io/icechunk_folder.py")  # a store whose only keys are Zarr's
    outside += [ROOT / "draster/_formats/registry.py", ROOT / "draster/_formats/protocol.py"]
    found = {(path.name, leak) for path in outside for leak in leaks(path)}
    assert not found
