"""Pauses of the garbage collector leave it as it was."""

import gc

import pytest

from draster._collector import collector_paused


def test_it_stays_off_until_the_last_of_overlapping_pauses_ends():
    first, second = collector_paused(), collector_paused()
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert not gc.isenabled()
    assert gc.isenabled()


@pytest.mark.parametrize("enabled", [False, True])
def test_an_error_leaves_it_as_it_was(enabled):
    (gc.enable if enabled else gc.disable)()
    try:
        with pytest.raises(ZeroDivisionError), collector_paused():
            divmod(1, 0)
        assert gc.isenabled() == enabled
    finally:
        gc.enable()
