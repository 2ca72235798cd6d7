import gc

import pytest


@pytest.fixture(autouse=True, scope="module")
def no_garbage_collection():
    """Tracers make so many objects that searching them for cycles slows these tests markedly."""
    gc.disable()
    yield
    gc.enable()
