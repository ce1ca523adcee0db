"""Tiles of more than two axes as the operands and results of dots, and spans with a stride."""

import numpy as np
import pytest

import pantile as pt
from pantile import Schedule
from pantile.runtime.inspection import observe


@pt.kernel("b h w c, c o -> b p q o")
def window_dot(x, weight, y, shift, *, stride):
    b, p, q, o = pt.tile("b p q o")
    acc = pt.zeros((b.size * p.size * q.size, o))
    for c in pt.steps("c"):
        window = x[b.pad(), p.pad() * stride + shift, q.pad() * stride - shift, c]
        acc = pt.dot(window.reshape(-1, c), weight[c, o], acc)
    y[b, p, q, o] = acc.reshape(b.size, p.size, q.size, o)


@pt.kernel("b h w c, b h w o -> c o: float32")
def over_positions(x, y, total):
    c, o = pt.tile("c o")
    acc = pt.zeros((c, o))
    for b in pt.steps("b"):
        box = b.pad(), pt.span("h", size=4).pad(), pt.span("w", size=8).pad()
        acc = pt.dot(x[*box, c].reshape(-1, c).T, y[*box, o].reshape(-1, o), acc)
    total[c, o] = acc


def integers(*shape):
    """Sums of these are exact, so any difference is a fault."""
    return np.random.default_rng(sum(shape)).integers(-2, 3, shape).astype(np.float16)


def box(b, p, q, o=64, **rest):
    return Schedule(tile={"b": b, "p": p, "q": q, "o": o, "c": 32}, stages=2, **rest)


def run(schedule, stride=1, target="sm_90a", x=None):
    """Checks the result, with the window one row above the image and one column to its right."""
    x, weight = integers(3, 11, 9, 40) if x is None else x, integers(40, 72)
    moved = np.pad(x, [(0, 0), (1, 0), (0, 2), (0, 0)])[:, ::stride, 1::stride]
    expected = moved.astype(np.float32) @ weight.astype(np.float32)
    y = np.full(expected.shape, np.nan, np.float16)
    with pt.simulate(target), observe() as launches:
        window_dot.using(schedule)(x, weight, -1, out=y, stride=stride)
    np.testing.assert_array_equal(y, expected)
    return launches[0]


@pytest.mark.parametrize(
    ("schedule", "stride"),
    [
        (box(2, 8, 8, warps=8), 1),
        (box(8, 2, 4, warps=4, persistent=False), 3),
        (box(1, 8, 16, warps=8, cluster={"o": 2}), 2),
        (box(2, 4, 8, 128, warps=8, cluster={"p": 2}), 1),
    ],
)
def test_a_box_is_copied_in_and_out_and_never_read_by_threads(schedule, stride):
    kernel = run(schedule, stride)
    assert kernel.slow_paths == []
    assert "tma_store" in kernel.lowered and "store_matrix" in kernel.lowered
    assert not any(word in kernel.lowered for word in ("load_shared", "load_matrix", "load_global", "store_global"))


@pytest.mark.parametrize(("target", "copy"), [("sm_80", "copy_async"), ("sm_120", "tma_load"), ("gfx942", "mma")])
def test_other_targets(target, copy):
    assert copy in run(box(2, 4, 8, warps=4), 2, target).lowered


def test_sides_that_no_layout_splits_into():
    run(box(3, 7, 3, warps=2))
    run(box(4, 3, 16, warps=4))


def test_a_stride_that_tma_cannot_take():
    assert "stride that TMA cannot take" in run(box(4, 4, 4, warps=4), 9).slow_paths[0]


def test_a_box_whose_rows_are_not_the_last_axis():
    x = np.moveaxis(integers(3, 40, 11, 16), 1, -1)
    y, weight = np.empty((3, 11, 16, 72), np.float16), integers(40, 72)

    @pt.kernel("b h w c, c o -> b h w o")
    def pointwise(x, weight, y):
        b, h, w, o = pt.tile("b h w o", size=(1, 4, 16, 64))
        acc = pt.zeros((64, o))
        for c in pt.steps("c", size=32):
            acc = pt.dot(x[b.pad(), h.pad(), w.pad(), c].reshape(64, c), weight[c, o], acc)
        y[b, h, w, o] = acc.reshape(1, 4, 16, o)

    with pt.simulate("sm_90a"), observe() as launches:
        pointwise.using(Schedule(warps=4))(x, weight, out=y)
    np.testing.assert_array_equal(y, x.astype(np.float32) @ weight.astype(np.float32))
    assert launches[0].lowered.count("tma_load") > 1


@pytest.mark.parametrize("target", ["sm_90a", "sm_80"])
def test_merged_rows_as_the_inner_dimension(target):
    x, y = integers(5, 3, 7, 72), integers(5, 3, 7, 40)
    with pt.simulate(target), observe() as launches:
        total = over_positions.using(Schedule(tile={"b": 2, "c": 64, "o": 64}, warps=4, stages=2))(x, y)
    np.testing.assert_array_equal(total, np.einsum("bhwc,bhwo->co", x.astype(np.float32), y.astype(np.float32)))
    assert launches[0].slow_paths == []


@pt.kernel("m n -> i j")
def every_other(x, y, shift):
    i, j = pt.tile("i j", size=(4, 8))
    y[i, j] = x[i * 2 + shift, j * 3 + shift]


@pytest.mark.parametrize("shift", [-30, -3, 0, 1, 30])
def test_strided_spans_read_zero_outside(shift):
    x, padded = integers(9, 16), np.pad(integers(9, 16), 70)
    expected = padded[70 + shift :: 2, 70 + shift :: 3][:6, :9]
    np.testing.assert_array_equal(every_other(x, shift, out=np.empty((6, 9), np.float16)), expected)
    with pt.simulate("sm_90a"):
        np.testing.assert_array_equal(every_other(x, shift, out=np.empty((6, 9), np.float16)), expected)


@pt.kernel("p 8 d, c, d n -> c*8 n")
def paged_dot(pages: pt.Tensor, table: pt.Tensor, b: pt.Tensor, y: pt.Tensor) -> None:
    n = pt.tile("n", size=16)
    for m in pt.steps("c*8", size=64):
        rows = pt.concatenate([pages[table[m.start // 8 + i], :, :] for i in pt.unroll(range(8))])
        y[m, n] = pt.dot(rows, b[:, n])


@pytest.mark.parametrize("size", [128, 72])
def test_joined_loads_fill_one_slot(size):
    random = np.random.default_rng(0)
    pages, b = (random.integers(-3, 4, shape).astype(np.float16) for shape in ((30, 8, size), (size, 16)))
    table = random.permutation(30)[:21].astype(np.int32)
    kernel = paged_dot.using(pt.Schedule(stages=2, warps=4))
    built = kernel.compile(pages, table, b, target="sm_90a")
    assert not any("concatenation" in note or "pages" in note for note in built.slow_paths)
    assert built.lowered.count("mbarrier_expect") == 2  # one for the pages, and one for b
    with pt.simulate("sm_90a"):
        np.testing.assert_array_equal(kernel(pages, table, b), pages[table].reshape(-1, size) @ b)
