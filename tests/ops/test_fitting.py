"""Schedules that are chosen by the compiler's footprint."""

from dataclasses import replace

import pytest

import pantile as pt
from pantile import host, targets
from pantile.ops import _fitting
from pantile.runtime.recorder import record
from pantile.runtime.variants import Variants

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


def test_a_new_length_specialises_only_the_first_candidate_and_the_chosen_one(monkeypatch):
    candidates, selected, select = [tiled(64, stages) for stages in (9, 8, 7, 2, 1)], [], Variants.select
    kernel = gemm.using(lambda call: _fitting.first_fitting(call, candidates))
    kernel.compile(X, X, target="sm_86")
    monkeypatch.setattr(Variants, "select", lambda *args: selected.append(args[5].stages) or select(*args))
    assert kernel.compile(pt.TensorSpec((512, 1024), X.dtype), X, target="sm_86").schedule.stages == 2
    assert selected == [9, 2]


def test_host_code_rehearses_a_launch_once_for_all_lengths():
    rehearsed = []

    def code(length):
        a, b = host.empty((length, 1024), X.dtype), host.empty(X.shape, X.dtype)

        def launch(stages):
            rehearsed.append(stages)
            gemm.using(tiled(64, stages))(a, b)

        assert _fitting.first_fitting_launch([9, 3, 2], launch, (gemm, a, b)) == (3, 2)
        return []

    for length in (512, 640):
        assert record(lambda _, length=length: code(length), [], targets.find("sm_86")).steps == []
    assert rehearsed == [9, 3]


@pytest.mark.parametrize("target", ["sm_86", "gfx942"])
def test_the_widest_heads_fit_where_the_host_lists_their_tiles(target):
    x, mask = pt.TensorSpec((1, 512, 2, 256), pt.bfloat16), pt.TensorSpec((512, 512), pt.bool_)
    *_, kernel = host.compile_call(pt.ops.attention, x, x, x, mask=mask, target=target)
    assert kernel.name == "attention" and kernel.lowered_program.launch.shared_bytes <= kernel.target.shared_bytes


def test_segments_are_not_chained_where_the_padded_transition_is_too_large():
    """104 keys take a tile of 128, whose float32 square is all of the shared memory."""
    x, g = pt.TensorSpec((1, 8192, 2, 104), pt.bfloat16), pt.TensorSpec((1, 8192, 2), pt.float32)
    kernels = host.compile_call(pt.ops.simple_gla, x, x, x, g, target="gfx942")
    assert [kernel.name for kernel in kernels] == ["solve_chunks", "remember", "summarise", "sweep", "sweep"]
