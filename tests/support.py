"""Helpers shared by the tests."""

import json
import math
import re
import traceback
from pathlib import Path

import numpy as np
import pytest

import draster as dr

ROOT = Path(__file__).resolve().parents[1]
CASES = ROOT.parent / "shared" / "cases"


def shared_cases(name):
    """The cases of a JSON Lines file as test parameters, or one skip where it is absent."""
    path = CASES / name
    if not path.exists():
        reason = f"../shared/cases/{name} is not beside this checkout"
        return [pytest.param(None, marks=pytest.mark.skip(reason=reason))]
    cases = map(json.loads, path.read_text().splitlines())
    return [pytest.param(case, id=case["id"]) for case in cases]


def arange(*shape, dtype="int32"):
    return np.arange(math.prod(shape)).astype(dtype).reshape(shape)


def assert_same(actual, expected):
    """Equal in shape, dtype and every bit."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    assert actual.dtype == expected.dtype
    if actual.tobytes() != expected.tobytes():
        np.testing.assert_array_equal(actual, expected)
        pytest.fail("equal in value, but not bit for bit")


def smallest_budget(*args, **kwargs):
    """The budget that a refusal names."""
    with pytest.raises(dr.MemoryBudgetError) as refusal:
        dr.plan(*args, memory=1, **kwargs)
    number, unit = re.search(r"smallest that works is (\d+)(\w+)", str(refusal.value)).groups()
    return int(number) * {"KiB": 2**10, "MiB": 2**20}[unit]


def whole_story(error):
    """Every message in the chain of errors, the suppressed ones too."""
    return "".join(traceback.format_exception_only(error)) + (
        whole_story(error.__context__) if error.__context__ else ""
    )
