"""The choice among measured tilings of the quantised GEMMs."""

import pytest

from pantile.ops import _tilings
from pantile.ops.int4.schedules import _GEMMS, _SHORT_GROUPS
from pantile.ops.scaled_gemm.schedules import _NARROW, _PROMOTED

FAMILIES = pytest.mark.parametrize("family", [_GEMMS, _SHORT_GROUPS, _NARROW, _PROMOTED])


@FAMILIES
@pytest.mark.parametrize("sizes", [(0, 0, 0), (1, 8, 32), (40, 64, 1 << 20), (1 << 20, 1 << 16, 128)])
def test_the_cheapest_is_chosen_at_any_size(family, sizes):
    m, n, k = max(-(-sizes[0] // 8) * 8, 8), *sizes[1:]
    prices = {each: _tilings.nanoseconds(family, each, m, n, k, 132) for each in _tilings.choices(family, m, n, k, 132)}
    assert prices[_tilings.choose(family, *sizes, 132)] == min(prices.values())


@FAMILIES
def test_only_a_small_grid_is_split(family):
    assert _tilings.choose(family, 64, 1024, 16384, 132).parts > 1
    assert _tilings.choose(family, 8192, 8192, 8192, 132).parts == 1
