"""The budget that a job takes when it is given none."""

import subprocess
import sys

import psutil
import pytest

from draster._kernels import cgroups
from draster.scheduling.planning import budget
from tests.support import ROOT


@pytest.mark.parametrize(
    ("files", "limits"),
    [
        ({"self": "0::/job/step", "job/step/memory.max": "max\n", "job/memory.max": "7\n"}, [7]),
        ({"self": "0::/", "memory.max": "9\n", "memory.high": "8\n", "memory.low": "1\n"}, [9, 8]),
        ({"self": "2:cpu:/\n1:memory:/hidden", "memory/memory.limit_in_bytes": "5\n"}, [5]),
        ({}, []),
    ],
)
def test_the_limits_of_a_cgroup_and_of_those_above_it(tmp_path, files, limits):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(cgroups.memory_limits(tmp_path / "self", tmp_path)) == limits


def test_it_is_half_of_what_the_cgroup_has_left(monkeypatch):
    limit = psutil.Process().memory_info().rss + 2**27
    monkeypatch.setattr(budget, "memory_limits", lambda: [2**60, limit])
    assert budget.default_memory() == pytest.approx(2**26, rel=0.2)


def test_asking_does_not_load_distributed():
    program = (
        "import sys; from draster.scheduling.planning.budget import default_memory;"
        "print(default_memory() > 0, 'distributed' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT) == b"True False\n"
