"""A GEMM's computed operands, and those of its epilogue, are made while the tensor cores work."""

import numpy as np
import pytest
from tests.compiler.kernels import finished_gemm, gemm, integers, named, on_gpu, order, shifted_gemm, spec, specialised

import pantile as pt
from pantile.compiler.pipeline import overlap

TILE = {"m": 128, "n": 32, "k": 32}


@pt.kernel("m k, k, n k, n k -> m n: float32")
def scaled_twice(x, gain, first, second, y):
    m, n = pt.tile("m n")
    a, b, squares = pt.zeros((m, n), pt.float32), pt.zeros((m, n), pt.float32), pt.zeros((m,), pt.float32)
    for k in pt.steps("k"):
        rows = x[m, k]
        squares += pt.sum(rows * rows, 1)
        scaled = (rows * gain[k]).astype(x.dtype)
        a, b = pt.dot(scaled, first[n, k].T, a), pt.dot(scaled, second[n, k].T, b)
    y[m, n] = a - 3 * b + squares[:, None]


def operands(kernel, m, n, k):
    x, w = integers(m, k), integers(n, k, seed=1)
    if kernel is finished_gemm:
        return x, w, integers(m, seed=2).astype(np.float32), integers(m, n, seed=3), np.ones((m, n), np.float32)
    return (x, w) if kernel is shifted_gemm else (x, integers(k, seed=2), w, integers(n, k, seed=3))


def overlapped(kernel, **fields):
    return kernel.using(pt.Schedule(**{"tile": TILE, "warps": 8, "stages": 2, "overlap": True, **fields}))


@pytest.mark.parametrize("k", [0, 24, 104])
@pytest.mark.parametrize("kernel", [scaled_twice, shifted_gemm])
def test_operands_made_a_step_early_give_the_same_sums(kernel, k):
    arguments = operands(kernel, 140, 40, k)
    expected = kernel(*arguments)
    with pt.simulate("sm_90a"):
        np.testing.assert_array_equal(overlapped(kernel, persistent=True)(*arguments), expected)


@pytest.mark.parametrize("kernel", [scaled_twice, shifted_gemm])
def test_the_next_operand_is_read_between_the_dots_and_their_wait(kernel):
    arguments = operands(kernel, 256, 64, 256)
    compiled = overlapped(kernel).compile(*arguments, target="sm_90a")
    assert overlap.can_overlap_operands(compiled.program)
    assert not compiled.resources.notices
    bodies = (loop.blocks[0] for loop in named(compiled.lowered_program, "for"))
    steps = max((order(body, "wgmma", "load_matrix", "wgmma_wait") for body in bodies), key=len)
    assert list(dict.fromkeys(steps)) == ["wgmma", "load_matrix", "wgmma_wait"]


def test_a_slot_whose_reads_a_dot_has_taken_is_released_without_a_fence():
    arguments = operands(scaled_twice, 140, 40, 104)
    kernel = overlapped(scaled_twice, overlap=False, persistent=False)
    steps = named(kernel.compile(*arguments, target="sm_90a").lowered_program, "for")[0].blocks[0]
    assert named(steps, "wgmma") and not named(steps, "proxy_fence")
    expected = scaled_twice(*arguments)
    with pt.simulate("sm_90a"):
        np.testing.assert_array_equal(kernel(*arguments), expected)


def test_a_plain_gemm_has_no_operand_to_overlap():
    assert not overlap.can_overlap_operands(specialised(gemm, [spec(256, 256)] * 2).program)


@pytest.mark.parametrize(("target", "k"), [("sm_90a", 0), ("sm_90a", 72), ("sm_80", 72), ("gfx942", 72)])
def test_epilogues_match_the_interpreter(target, k):
    expected, found = operands(finished_gemm, 130, 264, k), operands(finished_gemm, 130, 264, k)
    finished_gemm(*expected)
    with pt.simulate(target):
        overlapped(finished_gemm, tile={**TILE, "n": 256}, persistent=True)(*found)
    np.testing.assert_array_equal(found[-1], expected[-1])


@pytest.mark.gpu
@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("kernel", [scaled_twice, shifted_gemm, finished_gemm])
def test_on_a_gpu(kernel, overlaps):
    arguments = operands(kernel, 2200, 2056, 520)
    on_device = [on_gpu(x) for x in arguments]
    tile = {**TILE, "n": 256 if kernel is finished_gemm else 128}
    found = overlapped(kernel, tile=tile, overlap=overlaps, persistent=True)(*on_device)
    expected = kernel(*arguments)
    found, expected = (on_device[-1], arguments[-1]) if kernel is finished_gemm else (found, expected)
    np.testing.assert_array_equal(found.cpu().numpy(), expected)
