"""The derived gradients of weighted averages in 16 bits, as in attention."""

import math

import pytest
import torch
from tests.frameworks.torch.test_derived_gradients import count, inputs_of

import pantile as pt
from pantile import testing
from pantile.runtime.inspection import observe


@pt.kernel("h m d, h n d, h n d, h -> h m d")
def online_average(q, k, v, slopes, y):
    h, m = pt.index("h"), pt.tile("m")
    top, total, acc = pt.full((m,), -math.inf), pt.zeros((m,)), pt.zeros((m, "d"))
    for n in pt.steps("n"):
        s = (q[h, m, :] @ k[h, n, :].T) * 0.25 + slopes[h] * (n.index + 100)
        new = pt.maximum(top, pt.max(s, 1))
        p, alpha = pt.exp(s - new[:, None]), pt.exp(top - new)
        total, top = total * alpha + pt.sum(p, 1), new
        acc = pt.dot(p.astype(v.dtype), v[h, n, :], acc * alpha[:, None])
    y[h, m, :] = acc / total[:, None]


@pt.kernel("h m d, h n d, h n d, h -> h m d")
def unshifted_average(q, k, v, slopes, y):
    h, m = pt.index("h"), pt.tile("m")
    total, acc = pt.zeros((m,)), pt.zeros(("d", m))
    for n in pt.steps("n"):
        p = pt.exp((q[h, m, :] @ k[h, n, :].T) * 0.25 + slopes[h] * (n.index + 100))
        total += pt.sum(p, 1)
        acc += v[h, n, :].T @ p.astype(v.dtype).T
    y[h, m, :] = (acc * 3 / (total * 3)).T


@pt.kernel("h m d, h n d, h n d, h -> h m d")
def whole_average(q, k, v, slopes, y):
    h, m, n = pt.index("h"), pt.tile("m"), pt.span("n")
    s = (q[h, m, :] @ k[h, n, :].T) * 0.25 + slopes[h] * (n.index + 100)
    p = pt.exp(s - pt.max(s, 1, keepdims=True))
    y[h, m, :] = (p.astype(v.dtype) @ v[h, n, :]) * (1 / pt.sum(p, 1, keepdims=True))


def check_average(kernel, dtype, learns_slopes, device="cpu"):
    """The keys, the values and the positions are far from 0, so any remainder of a row's sum is multiplied."""

    def formula(q, k, v, slopes):
        scores = q @ k.mT * 0.25 + slopes[:, None, None] * (torch.arange(k.shape[1], device=device) + 100)
        return scores.softmax(-1).to(v.dtype) @ v

    shapes = [lambda: torch.randn(8, 24, 16) / 4, lambda: torch.randn(8, 150, 16) + 8]
    q, k, v = inputs_of([*shapes, lambda: torch.randn(8, 150, 16) + 8], dtype, device)
    testing.check(kernel, formula, q, k, v, (torch.rand(8) / 100).to(device).requires_grad_(learns_slopes))


AVERAGES = [online_average, unshifted_average, whole_average]


@pytest.mark.parametrize("learns_slopes", [False, True])
@pytest.mark.parametrize(
    ("kernel", "dtype"), list(zip(AVERAGES, [torch.bfloat16, torch.bfloat16, torch.float16], strict=True))
)
def test_the_gradients_of_an_averages_weights_cancel_along_a_row(kernel, dtype, learns_slopes):
    check_average(kernel, dtype, learns_slopes)


@pytest.mark.slow
def test_an_average_in_the_simulator():
    with pt.simulate("sm_90a"):
        check_average(online_average, torch.bfloat16, True)


@pytest.mark.gpu
@pytest.mark.parametrize("learns_slopes", [False, True])
@pytest.mark.parametrize("kernel", AVERAGES)
def test_an_average_on_a_gpu(kernel, learns_slopes):
    check_average(kernel, torch.bfloat16, learns_slopes, "cuda")


@pytest.mark.parametrize(("learns_slopes", "dots"), [(False, [2, 3, 0, 3, 4]), (True, [2, 3, 0, 3, 4, 2])])
def test_an_average_is_made_again_with_one_more_dot(learns_slopes, dots):
    with observe() as launches:
        check_average(online_average, torch.bfloat16, learns_slopes)
    assert [count(each.program, "dot") for each in launches] == dots


def test_an_average_of_no_weights_has_no_gradient():
    @pt.kernel("m n, n d -> m d")
    def average(w, v, y):
        m = pt.tile("m")
        total = pt.sum(w[m, :], 1, keepdims=True)
        y[m, :] = pt.where(total > 0, (w[m, :] @ v[:, :]) / total, 0)

    w, v = inputs_of([lambda: torch.tensor([[0.0, 0], [1, 3]]), lambda: torch.tensor([[8.0], [0]])], torch.bfloat16)
    average(w, v).sum().backward()
    assert w.grad.tolist() == [[0, 0], [1.5, -0.5]] and v.grad.tolist() == [[0.25], [0.75]]
