import einops
import einops.array_api
import numpy as np
import pytest

import draster as dr
from tests.array_api.tiny_chunks import stored
from tests.support import arange, assert_same


@pytest.mark.parametrize(
    "call",
    [
        lambda e, x: e.rearrange(x, "b (h p) (w q) -> (b h w) q p", p=2, q=3),
        lambda e, x: e.rearrange([x, x[::-1]], "two b ... -> b ... two"),
        lambda e, x: e.repeat(x, "b h w -> b (h 2) r w", r=3),
        lambda e, x: e.reduce(x, "b (h 2) w -> w h", "max"),
        lambda e, x: e.reduce(x, "b h w -> b () w", "mean"),
        lambda e, x: e.reduce(x, "b ... -> ...", "sum"),
        lambda e, x: e.pack([x, x[:, 0], x[:, :2]], "b * w")[0],
        lambda e, x: e.unpack(x, [[], [-1], [1, 2]], "b * w")[2],
    ],
)
def test_einops_is_lazy_and_right(call):
    array = arange(3, 4, 6, dtype="float64")
    x = stored(array)
    result = call(einops.array_api, x)
    assert isinstance(result, dr.Array)
    assert x._expr.source.boxes_read == []
    assert_same(result, call(einops, array))
    assert_same(einops.array_api.asnumpy(result), np.asarray(result))
