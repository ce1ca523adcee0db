import numpy as np
import pytest
from tests.language.hard_kernels import CASES, top_p

import pantile as pt


@pytest.mark.parametrize("name", CASES)
def test_matches_its_reference(name):
    CASES[name].check()


@pytest.mark.parametrize("name", CASES)
def test_the_schedule_does_not_change_the_result(name):
    CASES[name].check(pt.Schedule(tile={dim: size // 3 + 2 for dim, size in CASES[name].tiles.items()}))
    CASES[name].check(pt.Schedule())


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.slow] * (n == "conv2d")) for n in CASES])
def test_in_the_simulator(name):
    with pt.simulate("sm_90a"):
        CASES[name].check()


def test_top_p_draws_in_proportion_from_the_tokens_it_keeps():
    rows = np.tile(np.float32([0.05, 0.5, 0.15, 0.3]), (300, 1))
    tokens, kept = top_p(rows, 0.7, 7)
    assert set(kept) == {2}
    assert set(tokens) == {1, 3}
    assert abs((tokens == 1).mean() - 0.625) < 0.085  # three standard deviations
