"""`torch.func` on kernels and operators."""

import numpy as np
import pytest
import torch
from torch.func import grad, jacrev, vjp, vmap

import pantile as pt
from pantile import ops
from pantile.ir import batching
from pantile.runtime.inspection import observe

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pt.kernel("m k, k n -> m n")
def dense(x, w, y, gain):
    m, n = pt.tile("m n")
    acc = pt.zeros((m, n), pt.float32)
    for k in pt.steps("k"):
        acc = pt.dot(x[m, k], w[k, n], acc)
    y[m, n] = pt.tanh(acc * gain)


@pt.kernel("... n, ... n -> ... n")
def multiply(a, b, c):
    n = pt.tile("n")
    c[..., n] = a[..., n] * b[..., n]


@pt.kernel("n: int32 -> bins: int32 = 0", outputs=lambda x, bins: (bins,))
def count(x, counts, *, bins):
    pt.atomic_add(counts, x[pt.tile("n")], 1)


@pt.kernel("n!, n ->")
def accumulate(total, x):
    n = pt.tile("n")
    total[n] += x[n]


@pt.kernel("n -> n")
def mapped(x, y, *, f):
    n = pt.tile("n")
    y[n] = f(x[n], n)


@pt.function
def times(x, n, *, t):
    return x * t[n]


@pt.kernel("m 32 -> m 32", threads=32)
def mirror(x, y):
    row, i = pt.index("m"), pt.thread.id()
    y[row, i] = x[row, 31 - i]


def launched(function, *arguments):
    with observe() as launches:
        return function(*arguments), len(launches)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dims", [(0, None), (None, 2), (1, 0)])
def test_vmap_of_a_kernel_is_one_launch(dims, device):
    x, w = (torch.randn(size, device=device) for size in ((3, 5, 7), (3, 7, 9)))
    given = [each[0] if dim is None else each.movedim(0, dim) for each, dim in zip((x, w), dims, strict=True)]
    y, launches = launched(vmap(lambda x, w: dense(x, w, 0.5), dims), *given)
    torch.testing.assert_close(y, vmap(lambda x, w: torch.tanh(x @ w * 0.5), dims)(*given))
    assert launches == 1


def test_vmap_nests_and_keeps_the_signatures_batch_dimensions_apart():
    a, b = torch.randn(2, 5), torch.randn(3, 4, 1, 5)
    y, launches = launched(vmap(vmap(multiply, (None, 0)), (0, None)), a, b)
    assert torch.equal(y, a[:, None, None, None] * b) and launches == 1
    assert vmap(multiply)(a[:0], b[:0]).shape == (0, 4, 1, 5)


def test_vmap_of_zeroed_outputs_bound_tensors_and_writes():
    ids, (x, t) = torch.randint(4, (3, 20), dtype=torch.int32), torch.randn(2, 3, 6)
    assert torch.equal(vmap(count)(ids, bins=4), torch.stack([row.bincount(minlength=4) for row in ids]).int())
    assert torch.equal(vmap(lambda t: mapped(x[0], f=times.bind(t=t)))(t), x[0] * t)
    total, out = t.clone(), torch.empty(3, 6)
    vmap(lambda total, out: accumulate(total, x[0]) or multiply(total, x[1], out=out))(total, out)
    assert torch.equal(total, t + x[0]) and torch.equal(out, total * x[1])
    with pytest.raises(RuntimeError, match="vmap: inplace"):
        vmap(lambda x: accumulate(total[0], x) or x)(x)


@pytest.mark.parametrize("refused", [False, True])
def test_vmap_of_a_thread_level_kernel_and_the_loop_where_no_axis_can_be_added(refused, monkeypatch):
    kernel, x = pt.kernel(mirror.signature, threads=32)(mirror.__wrapped__), torch.randn(3, 2, 32)
    if refused:
        monkeypatch.setattr(batching, "_BY_OFFSET", frozenset())
    with pt.simulate("sm_90a"), observe() as launches:
        assert torch.equal(vmap(kernel)(x), x.flip(-1))
    assert [each.name for each in launches].count("mirror") == (3 if refused else 1)


def layers(rms_norm, linear):
    return lambda weights, x: linear(rms_norm(x, weights[0]), weights[1]).square().sum()


LOSSES = {
    "operators": (
        layers(ops.rms_norm, ops.linear),
        layers(lambda x, g: torch.rms_norm(x, (8,), g, 1e-6), torch.nn.functional.linear),
    ),
    "kernels": (
        layers(multiply, lambda x, w: dense(x, w.T, 0.5)),
        layers(torch.mul, lambda x, w: torch.tanh(x @ w.T * 0.5)),
    ),
}
TRANSFORMS = {
    "grad": lambda f: lambda weights, xs: grad(f, (0, 1))(weights, xs[0]),
    "vjp": lambda f: lambda weights, xs: vjp(f, weights, xs[0])[1](xs.sum()),
    "jacrev": lambda f: jacrev(vmap(f, (None, 0))),
    "per-sample gradients": lambda f: vmap(grad(f), (None, 0)),
    "grad of vmap": lambda f: grad(lambda weights, xs: vmap(f, (None, 0))(weights, xs).sum(), (0, 1)),
}


def example(device="cpu"):
    return [torch.randn(8, device=device), torch.randn(5, 8, device=device)], torch.randn(3, 4, 8, device=device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", LOSSES)
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_gradients(transform, kind, device):
    given = example(device)
    torch.testing.assert_close(*(TRANSFORMS[transform](f)(*given) for f in LOSSES[kind]), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("kind", LOSSES)
def test_autograd_outside_and_inside_vmap(kind):
    (weights, xs), found = example(), []
    weights = [each.requires_grad_() for each in weights]
    for f in LOSSES[kind]:
        loss = f(weights, xs[0])
        scaled = vmap(lambda dy, loss=loss: torch.autograd.grad(loss, weights, dy))(torch.arange(3.0))
        found.append((scaled, torch.autograd.grad(vmap(f, (None, 0))(weights, xs).sum(), weights)))
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", LOSSES)
def test_per_sample_gradients_compile(kind):
    torch.compiler.reset()
    (ours, theirs), given = (vmap(grad(f), (None, 0)) for f in LOSSES[kind]), example()
    ours = torch.compile(ours, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(ours(*given), theirs(*given), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("function", [ops.softmax, lambda x: multiply(x, x)])
def test_a_second_derivative_raises(function):
    with pytest.raises(RuntimeError, match="no second derivative"):
        grad(lambda x: grad(lambda x: function(x)[0])(x).sum())(torch.ones(3))


def test_a_shared_weight_makes_one_ordinary_gemm():
    x, w = torch.randn(3, 4, 8), torch.randn(5, 8)
    with observe() as launches:
        torch.testing.assert_close(vmap(ops.linear, (0, None))(x, w), x @ w.T)
    assert not any(axis.dim.startswith("...v") for each in launches for axis in each.program.grid)


def test_batched_gemms_are_right_in_the_simulator():
    x, w = torch.randn(2, 70, 64).half(), torch.randn(2, 64, 40).half()
    with pt.simulate("sm_90a"):
        y = vmap(lambda x, w: dense(x, w, 0.1))(x, w)
    np.testing.assert_allclose(y, torch.tanh(x.float() @ w.float() * 0.1), atol=1e-3)
