"""A dot's operands are swapped where the matrix instruction prefers that, and its result stays the same."""

import ml_dtypes
import numpy as np
import pytest

import pantile as pt
from pantile.compiler.options import Options
from pantile.compiler.tile import masks, swap_operands
from pantile.ir.rewrite import clone
from pantile.ir.verifier import verify
from pantile.runtime.inspection import observe
from pantile.targets import find

BF16 = ml_dtypes.bfloat16
TARGETS = ["sm_90a", "sm_80", "gfx942"]


@pt.kernel("m k, k n -> m n: float32")
def gemm(x, w, y, *, rows=None):
    m, n = pt.tile("m n", size=(rows, None))
    acc = pt.zeros((m, n), pt.float32 if x.dtype.is_float else pt.int32)
    for k in pt.steps("k"):
        acc = pt.dot(x[m, k], w[k, n].astype(x.dtype), acc)
    y[m, n] = acc


@pt.kernel("m k, k n -> m n: float32")
def decorated(x, w, y, *, rows):
    """Its sum passes through a branch, two loops, broadcasts, a mask and a concatenation."""
    m, n = pt.tile("m n", size=(rows, 64))
    acc, both = pt.zeros((m, n), pt.float32), pt.zeros((2 * m.size, n), pt.float32)
    for repeat in range(pt.size("k") // 64):
        for k in pt.steps("k", size=32):
            part = pt.dot(x[m, k], w[k, n].astype(x.dtype)) * x[m, repeat][:, None] + n.index
            if k.start != 32:
                acc += part
            both += pt.concatenate([(part + 1).pad(3, 0), part.pad(0, 0)], 0)
    y[m, n] = acc + pt.sum(both, 0)


@pt.kernel("m k, k n -> m n: float32")
def normalised(x, w, y):
    m, n = pt.tile("m n", size=(None, 64))
    acc = pt.zeros((m, n), pt.float32)
    for k in pt.steps("k", size=32):
        acc = pt.dot(x[m, k], w[k, n], acc)
        acc -= pt.max(acc, 1, keepdims=True)
    y[m, n] = acc


@pt.kernel("m k, k n -> m n: float32")
def doubled(x, w, y):
    m, n = pt.tile("m n")
    acc = pt.zeros((m, n), pt.float32)
    for k in pt.steps("k"):
        acc = pt.dot((2 * x[m, k]).astype(x.dtype), w[k, n], acc)
    y[m, n] = acc


def tiled(kernel, m, n, warps=4):
    return kernel.using(pt.Schedule(tile={"m": m, "n": n, "k": 32}, warps=warps, stages=2))


def operands(m, dtype=BF16, weights=BF16, order="C"):
    """Every edge is ragged, and every sum exact."""
    x, w = (np.random.default_rng(0).integers(-2, 3, shape) for shape in ((m, 144), (80, 144)))
    return np.asarray(x.astype(dtype), order=order), w.astype(weights).T


def swap(compiled, target):
    program = clone(compiled.program)
    masks.insert_masks(program)
    swap_operands.swap_operands(program, Options(compiled.schedule, find(target)))
    return program


def dot_shape(program):
    (shape,) = {op.result.shape for op in program.body.walk() if op.name == "dot"}
    return shape


@pytest.mark.parametrize("kernel", [gemm, decorated])
@pytest.mark.parametrize(
    ("target", "rows", "weights"),
    [("sm_90a", 8, BF16), ("sm_90a", 16, BF16), ("sm_80", 8, BF16), *((target, 16, np.int8) for target in TARGETS)],
)
def test_a_swapped_dot_gives_the_interpreters_result(kernel, target, rows, weights):
    kernel, (x, w) = tiled(kernel, rows, 64), operands(rows + 3, weights=weights)
    with pt.simulate(target), observe() as launches:
        got = kernel(x, w, rows=rows)
    np.testing.assert_array_equal(got, kernel(x, w, rows=rows))
    program = swap(launches[0], target)
    verify(program)
    assert dot_shape(program) == (64, rows)
    in_loops = [op for op, around in program.body.nested() if around and op.name == "transpose"]
    assert all(op.result.shape != (rows, 64) for op in in_loops)


def test_few_rows_get_wgmma_and_no_slow_path():
    compiled = tiled(gemm, 8, 64).compile(*operands(8), target="sm_90a")
    assert "m64n8k16" in compiled.source
    assert not any("no matrix instruction" in note for note in compiled.notes)


@pytest.mark.parametrize(
    ("kernel", "tile", "target", "arguments", "shape"),
    [
        (gemm, (192, 64), "sm_90a", {}, (64, 192)),
        (gemm, (128, 64), "sm_90a", {}, (128, 64)),
        (gemm, (16, 64, 2), "sm_90a", {}, (16, 64)),
        (gemm, (16, 64), "sm_80", {}, (16, 64)),
        (gemm, (8, 64), "gfx942", {}, (8, 64)),
        (gemm, (16, 64), "sm_90a", {"dtype": np.float32, "weights": np.float32}, (16, 64)),
        (gemm, (16, 64), "sm_90a", {"dtype": np.int8, "weights": np.int8}, (64, 16)),
        (gemm, (16, 64), "sm_90a", {"dtype": np.int8, "weights": np.int8, "order": "F"}, (16, 64)),
        (normalised, (16, 64), "sm_90a", {}, (16, 64)),
        (doubled, (16, 64), "sm_90a", {}, (16, 64)),
    ],
)
def test_it_swaps_only_for_a_gain_and_never_into_a_layout_conversion(kernel, tile, target, arguments, shape):
    compiled = tiled(kernel, *tile).compile(*operands(16, **arguments), target=target)
    assert dot_shape(swap(compiled, target)) == shape
