"""Dimensions that a kernel cannot tell apart are fused, and a large GEMM's misaligned operands are copied."""

import numpy as np
import pytest
import torch

import pantile as pt
from pantile import testing
from pantile.runtime import aligning
from pantile.runtime.inspection import record_call
from pantile.targets import find

BODIES = {
    "scaled": (True, lambda x, s, b, c, h, w: x[b, c, h, w] * s[c][:, None, None]),
    "looked_up": (False, lambda x, s, b, c, h, w: s[pt.abs(x[b, c, h, w]).astype(pt.int32) % 3]),
    "centred": (True, lambda x, s, b, c, h, w: x[b, c, h, w] - pt.max(x[b, :, h, w], 0, keepdims=True)),
    "labelled": (True, lambda x, s, b, c, h, w: x[b, c, h, w] + pt.argmax(x[b, :, h, w], 0)),
    "by_row": (False, lambda x, s, b, c, h, w: x[b, c, h, w] + h.index[None, :, None]),
    "by_column": (False, lambda x, s, b, c, h, w: x[b, c, h, w] + w.index[None, None, :]),
    "measured": (False, lambda x, s, b, c, h, w: x[b, c, h, w] * pt.size("w")),
    "shifted": (False, lambda x, s, b, c, h, w: x[b, c, h, w + 1]),
    "shifted_back": (False, lambda x, s, b, c, h, w: x[b, c, h - 1, w]),
    "strided": (False, lambda x, s, b, c, h, w: x[b, c, h, w * 2]),
    "crossed": (False, lambda x, s, b, c, h, w: x[b, c, w, h].transpose(0, 2, 1)),
    "first_row": (False, lambda x, s, b, c, h, w: x[b, c, h, w] + x[b, c, 0, w][:, None, :]),
    "row_sums": (False, lambda x, s, b, c, h, w: x[b, c, h, w] + pt.sum(x[b, c, h, :], 2, keepdims=True)),
    "read_along": (False, lambda x, s, b, c, h, w: x[b, c, h, w] + s[w][None, None, :]),
}


@pt.kernel("b c h w, c -> b c h w")
def mapped(x, s, y, *, name):
    b = pt.index("b")
    c, h, w = pt.tile("c h w")
    y[b, c, h, w] = BODIES[name][1](x, s, b, c, h, w)


def steps(kernel, *arguments, **constants):
    return record_call(kernel, arguments, constants, find("sm_90a"), False).steps


def is_fused(kernel, x, name="scaled"):
    """The result must be the interpreter's either way."""
    s = np.arange(1, 4, dtype=np.float32)
    with pt.simulate("sm_90a"):
        ours = kernel(x, s, name=name)
    np.testing.assert_array_equal(ours, kernel(x, s, name=name))
    (step,) = steps(kernel, x, s, name=name)
    return step.sizes["h"] != x.shape[2]


IMAGES = np.random.default_rng(0).integers(-9, 9, (2, 3, 5, 7)).astype(np.float32)


@pytest.mark.parametrize("name", BODIES)
def test_only_a_kernel_that_is_blind_to_rows_gets_one_long_one(name):
    assert is_fused(mapped, IMAGES, name) == BODIES[name][0]


def test_rows_with_gaps_between_them_stay_apart():
    assert not is_fused(mapped, IMAGES[..., :6])
    assert not is_fused(mapped, IMAGES[:, :, ::2])
    assert is_fused(mapped, IMAGES[:, :, 1:4])


def test_dimensions_of_a_fixed_size_stay_apart():
    @pt.kernel("5 68 -> 5 68")
    def doubled(x, y):
        h, w = pt.tile("5"), pt.tile("68")
        y[h, w] = 2 * x[h, w]

    x = np.ones((5, 68), np.float16)
    with pt.simulate("sm_90a"):
        assert (doubled.using(pt.Schedule(tile={"68": 256}, warps=1))(x) == 2).all()
    assert steps(doubled, x)[0].sizes == {"5": 5, "68": 68}


def test_the_chosen_schedule_gives_the_same_kernel_and_a_tile_of_several_rows_is_kept():
    (step,) = steps(mapped, IMAGES, np.ones(3, np.float32), name="scaled")
    assert is_fused(mapped.using(step.kernel.schedule), IMAGES)
    assert not is_fused(mapped.using(pt.Schedule(tile={"h": 2})), IMAGES)


@pt.kernel("m k, k n -> m n")
def gemm(a, b, c):
    m, n = pt.tile("m n")
    acc = pt.zeros((m, n), pt.float32)
    for k in pt.steps("k"):
        acc += a[m, k] @ b[k, n]
    c[m, n] = acc


@pytest.mark.parametrize(
    ("m", "k", "n", "copies"),
    [(2048, 1433, 1024, 1), (2048, 1433, 1001, 2), (8, 1024, 50257, 0), (2048, 1024, 1024, 0)],
)
def test_only_an_operand_that_is_misaligned_and_much_used_is_copied(m, k, n, copies):
    *before, last = steps(gemm, pt.TensorSpec((m, k), pt.float16), pt.TensorSpec((k, n), pt.float16))
    assert [step.kernel.name for step in before].count("copy_elements") == copies
    assert not copies or last.kernel.schedule.loader


@pytest.mark.parametrize("order", "CF")
def test_a_copy_gives_the_same_product(monkeypatch, order):
    for name in ("_LEAST_USES", "_LEAST_PRODUCTS", "_LEAST_ELEMENTS"):
        monkeypatch.setattr(aligning, name, 1)
    rng, kernel = np.random.default_rng(0), gemm.using(pt.Schedule())
    a, b = (np.asarray(rng.integers(-3, 3, shape), np.float16, order=order) for shape in ((19, 37), (37, 21)))
    assert len(steps(kernel, a, b)) == 3
    with pt.simulate("sm_90a"):
        np.testing.assert_array_equal(kernel(a, b), a @ b)


@pytest.mark.gpu
def test_a_misaligned_gemm_and_its_gradients_on_a_gpu():
    a, b = (torch.randn(each, device="cuda").bfloat16().requires_grad_() for each in ((1025, 1433), (1433, 1001)))
    testing.check(gemm, torch.matmul, a, b)
