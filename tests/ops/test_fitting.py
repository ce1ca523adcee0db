"""Schedules that are chosen by the compiler's footprint."""

from dataclasses import replace

import pytest

import pantile as pt
from pantile.ops import _fitting

X = pt.TensorSpec((1024, 1024), pt.bfloat16)


@pt.kernel("m k, k n -> m n")
def gemm(a, b, c):
    m, n = pt.tile("m n")
    acc = pt.zeros((m, n), pt.float32)
    for k in pt.steps("k"):
        acc = pt.dot(a[m, k], b[k, n], acc)
    c[m, n] = acc


def tiled(depth, stages):
    """A stage takes `depth / 4` KiB."""
    return pt.Schedule(tile={"m": 64, "n": 64, "k": depth}, warps=4, stages=stages, persistent=False)


def chosen(choose, target):
    found = []
    gemm.using(lambda call: found.append(choose(call)) or tiled(64, 2)).compile(X, X, target=target)
    return found[0]


@pytest.mark.parametrize(("target", "depth"), [("sm_90a", 256), ("sm_86", 128)])
def test_the_first_candidate_that_fits_is_taken(target, depth):
    candidates = [tiled(each, 3) for each in (256, 128, 64)]
    assert chosen(lambda call: _fitting.first_fitting(call, candidates), target) == tiled(depth, 3)


def test_the_last_candidate_is_taken_if_none_fits():
    assert chosen(lambda call: _fitting.first_fitting(call, [tiled(64, 9), tiled(64, 8)]), "sm_86") == tiled(64, 8)


@pytest.mark.parametrize("room", [{}, {"blocks": 3}, {"blocks": 4, "staging": True}])
def test_one_more_than_the_most_stages_does_not_fit(room):
    def choose(call):
        most = _fitting.most_stages(call, tiled(64, 20), **room)
        return [_fitting.fits(call, each, **room) for each in (most, replace(most, stages=most.stages + 1))]

    assert chosen(choose, "sm_90a") == [True, False]


def test_the_most_stages_stay_within_their_bounds():
    assert chosen(lambda call: _fitting.most_stages(call, tiled(64, 3)), "sm_90a").stages == 3
    assert chosen(lambda call: _fitting.most_stages(call, tiled(64, 9), least=8), "sm_86").stages == 8
