"""The gradients of tensors that are bound to a `pt.function`."""

import contextlib
import functools

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import pantile as pt
from pantile import host, ops
from pantile.runtime.compiled import build
from pantile.runtime.inspection import observe

M, N = 5, 20


@pt.function
def add_residual(y, rows, columns, *, residual):
    return y + residual[rows, columns]


@pt.function
def broadcasts(y, rows, columns, *, t):
    return y * t[0, columns] + pt.tanh(t[rows, 1][:, None]) * t[2, 3]


@pt.function
def gathers(y, rows, columns, *, t):
    return y * t[1, pt.abs(rows[:, None] - columns[None, :])] + t[rows.index % 2, columns]


@pt.function
def chooses(y, rows, columns, *, t):
    return pt.where(y > 0, pt.sqrt(y * t[0, columns] ** 2), pt.maximum(t[rows, columns], y))


@pt.function
def branches(y, rows, columns, *, t):
    gain = t[0, 0]
    if gain > 0:
        return y * pt.sigmoid(t[1, columns] * gain)
    return y + t[2, columns] * gain


@pt.function
def low_rank(y, rows, columns, *, t):
    return y + pt.dot(t[rows, 0:4], t[0:4, columns]) + pt.sum(t[rows, :], 1, keepdims=True)


@pt.function
def shifted(y, rows, columns, *, t):
    return y * t[rows - 1, columns + 2]


@pt.function
def swish(y, *, t):
    return y * pt.sigmoid(t[0, 0] * y)


@pt.function
def only_compares(y, rows, columns, *, t):
    return pt.where(t[rows, columns] > 0, y, 0.0)


def _distances(t):
    return (torch.arange(M, device=t.device)[:, None] - torch.arange(N, device=t.device)).abs()


FORMULAS = {
    broadcasts: lambda y, t: y * t[0] + t[:, 1:2].tanh() * t[2, 3],
    gathers: lambda y, t: y * t[1, _distances(t)] + t[[0, 1, 0, 1, 0]],
    chooses: lambda y, t: torch.where(y > 0, (y.abs() * t[0] ** 2).sqrt(), torch.maximum(t, y)),
    branches: lambda y, t: y * (t[1] * t[0, 0]).sigmoid() if t[0, 0] > 0 else y + t[2] * t[0, 0],
    low_rank: lambda y, t: y + t[:, :4] @ t[:4] + t.sum(1, keepdim=True),
    shifted: lambda y, t: y * torch.nn.functional.pad(t[:-1, 2:], (0, 2, 1, 0)),
    swish: lambda y, t: y * (t[0, 0] * y).sigmoid(),
    only_compares: lambda y, t: torch.where(t > 0, y, 0.0) + 0 * t,
}


@contextlib.contextmanager
def deterministic(on=True):
    torch.use_deterministic_algorithms(on)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def compare(function, device="cpu", sign=1):
    x, weight, t, dy = (torch.randn(shape, device=device) for shape in ((M, 8), (N, 8), (M, N), (M, N)))
    t[0, 0] = sign * 0.7
    inputs = [each.requires_grad_() for each in (x, weight, t)]
    got = torch.autograd.grad(ops.linear(x, weight, activation=function.bind(t=t)), inputs, dy)
    wide = [each.double() for each in inputs]
    expected = torch.autograd.grad(FORMULAS[function](wide[0] @ wide[1].T, wide[2]), inputs, dy.double())
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("function", FORMULAS, ids=lambda f: f.__name__)
@pytest.mark.parametrize("sign", [1, -1])
def test_every_kind_of_load(function, sign):
    compare(function, sign=sign)


@pytest.mark.parametrize("fixed_point", [False, True])
@pytest.mark.parametrize(
    "function",
    [pytest.param(f, id=f.__name__, marks=[pytest.mark.slow] * (f not in (broadcasts, gathers))) for f in FORMULAS],
)
def test_in_the_simulator(function, fixed_point):
    with pt.simulate("sm_90a"), deterministic(fixed_point):
        compare(function)


@pytest.mark.gpu
@pytest.mark.parametrize("fixed_point", [False, True])
@pytest.mark.parametrize("function", FORMULAS, ids=lambda f: f.__name__)
def test_on_a_gpu(function, fixed_point, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    with deterministic(fixed_point):
        compare(function, "cuda")


@pytest.mark.slow
@pytest.mark.parametrize("fixed_point", [False, True])
@pytest.mark.parametrize("target", ["sm_80", "sm_90a", "gfx942"])
def test_aligned_tiles(target, fixed_point):
    x, weight, dy = (torch.randn(shape).bfloat16() for shape in ((130, 64), (256, 64), (130, 256)))
    gain, shift = torch.ones(256, requires_grad=True), torch.zeros(130, 256, dtype=torch.bfloat16, requires_grad=True)
    with pt.simulate(target), deterministic(fixed_point), observe() as launches:
        ops.linear(x, weight, activation=add_residual.bind(residual=shift)).backward(dy)
        torch.testing.assert_close(shift.grad, dy, rtol=0, atol=0)
        ids = torch.zeros(130, dtype=torch.int32)
        ops.linear(x, weight, activation=affine.bind(gain=gain, shift=shift, ids=ids)).backward(dy)
    y = (x.float() @ weight.float().T).bfloat16()
    torch.testing.assert_close(gain.grad, (y.float() * dy).sum(0), rtol=1e-2, atol=0.1)
    build(launches)


@pytest.mark.gpu
def test_the_switch_gives_the_same_bits_on_a_gpu():
    x, weight, dy = (torch.randn(shape, device="cuda") for shape in ((4096, 64), (512, 64), (4096, 512)))
    t = torch.randn(4096, 4096, device="cuda", requires_grad=True)
    y = ops.linear(x, weight, activation=gathers.bind(t=t))
    (usual,) = torch.autograd.grad(y, t, dy, retain_graph=True)
    with deterministic():
        runs = [torch.autograd.grad(y, t, dy, retain_graph=True)[0] for _ in range(5)]
    assert all(torch.equal(each, runs[0]) for each in runs)
    torch.testing.assert_close(runs[0], usual, rtol=1e-4, atol=1e-2)


@pytest.mark.parametrize("size", [1e-36, 1e36, float("inf")])
def test_fixed_point_sums_have_the_range_of_float32(size):
    x, t = torch.ones(M, N), torch.ones(M, N, requires_grad=True)
    with pt.simulate("sm_90a"), deterministic():
        ops.linear(x, torch.eye(N), activation=add_residual.bind(residual=t)).backward(torch.full((M, N), size))
    assert (t.grad == size).all() if size < float("inf") else not t.grad.isfinite().any()


class Residual(torch.nn.Module):
    def forward(self, x):
        return ops.linear(x, torch.eye(4), activation=add_residual.bind(residual=x))


@pytest.mark.parametrize("how", ["eager", "compile", "export", "checkpoint"])
def test_a_residual_counts_twice(how):
    x, model = torch.ones(2, 4, requires_grad=True), Residual()
    if how == "compile":
        model = torch.compile(model, fullgraph=True, backend="aot_eager")
    elif how == "export":
        model = torch.export.export(model, (x,)).module()
    elif how == "checkpoint":
        model = functools.partial(checkpoint, model, use_reentrant=False)
    model(x).sum().backward()
    assert (x.grad == 2).all()


@pt.function
def affine(y, rows, columns, *, gain, shift, ids):
    return y * gain[columns] + shift[ids[rows], columns]


@pytest.mark.parametrize("compiled", [False, True])
def test_only_a_bound_tensor_learns(compiled):
    def run(shift):
        bound = affine.bind(gain=torch.ones(4), shift=shift, ids=torch.tensor([1, 1, 0]))
        return ops.linear(torch.ones(3, 4), torch.eye(4), activation=bound)

    shift = torch.zeros(4, 2, dtype=torch.bfloat16).T.requires_grad_()
    (torch.compile(run, fullgraph=True, backend="aot_eager") if compiled else run)(shift).sum().backward()
    assert shift.grad.tolist() == [[1] * 4, [2] * 4]


def test_under_jax():
    jax = pytest.importorskip("jax")

    def loss(x):
        return ops.linear(x, jax.numpy.eye(4), activation=add_residual.bind(residual=x)).sum()

    x = jax.numpy.ones((3, 2, 4))
    assert (jax.grad(loss)(x[0]) == 2).all()
    assert (jax.jit(jax.vmap(jax.grad(jax.checkpoint(loss))))(x) == 2).all()


@pt.function
def relative(score, b, h, i, j, *, table, gain):
    return score * gain[h] + table[h, i - j + 10]


@pytest.mark.parametrize("simulated", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_attentions_table_in_deterministic_mode(simulated):
    (q, k, v), i = torch.randn(3, 1, 11, 2, 16), torch.arange(11)
    learned = table, gain = torch.randn(2, 21, requires_grad=True), torch.rand(2, requires_grad=True)
    scores = torch.einsum("bihd,bjhd->bhij", q, k) / 4 * gain[:, None, None] + table[:, i[:, None] - i + 10]
    expected = torch.autograd.grad(torch.einsum("bhij,bjhd->bihd", scores.softmax(-1), v).sin().sum(), learned)
    with pt.simulate("sm_90a") if simulated else contextlib.nullcontext(), deterministic():
        y = ops.attention(q, k, v, score_mod=relative.bind(table=table, gain=gain))
        torch.testing.assert_close(torch.autograd.grad(y.sin().sum(), learned), expected, rtol=1e-4, atol=1e-4)


def test_moe():
    x, w1, w2, weights = torch.randn(3, 8), torch.randn(2, 8, 8), torch.randn(2, 8, 4), torch.rand(3, 2)
    ids, t = torch.tensor([[0, 1], [1, -1], [1, 0]]), torch.full((1, 1), 0.8, requires_grad=True)
    (got,) = torch.autograd.grad(ops.moe(x, w1, w2, weights, ids, activation=swish.bind(t=t)).sum(), t)
    gate, up = torch.einsum("th,tknh->tkn", x, w1[ids]).chunk(2, -1)
    y = torch.einsum("tki,tkhi,tk->th", FORMULAS[swish](gate, t) * up, w2[ids], weights * (ids >= 0))
    torch.testing.assert_close(got, torch.autograd.grad(y.sum(), t)[0], rtol=1e-4, atol=1e-4)


@pt.kernel("n -> n")
def apply(x, y, *, f):
    n = pt.tile("n")
    y[n] = f(x[n], n)


@pt.kernel("n, n -> n")
def apply_backward(x, dy, dx, *, f, complete):
    n = pt.tile("n")
    dx[n] = dy[n] * pt.with_derivative(f, x[n], n)[1]
    if complete:
        pt.accumulate_gradients(f, dy[n], x[n], n)


MAPPED = host.Operator(
    "mapped",
    "x",
    {"f": pt.Function, "complete": bool},
    lambda x, **_: ([pt.TensorSpec(x.shape, x.dtype)], [x]),
    lambda x, *, save, f, complete: ([apply(x, f=f)], [x]),
    lambda grads, residuals, wanted, **options: [apply_backward(*residuals, *grads, **options)],
)


@pt.function
def times(x, n, *, t):
    return x * t[n]


@pt.function
def looped(x, n, *, t):
    total = 0.0
    for i in range(3):
        total = total * 0.5 + t[i]
    return x + total


def test_a_users_operator_gives_the_gradient_or_raises():
    x, t = torch.arange(3.0), torch.ones(3, requires_grad=True)
    MAPPED(x, times.bind(t=t), True).sum().backward()
    assert torch.equal(t.grad, x)
    y = MAPPED(x, times.bind(t=t), False)
    with pytest.raises(RuntimeError, match=r"mapped: f\.t requires a gradient, and the backward pass gives it none"):
        y.sum().backward()


def test_what_cannot_be_followed_raises_and_names_the_call():
    y = MAPPED(torch.arange(3.0), looped.bind(t=torch.ones(3, requires_grad=True)), True)
    with pytest.raises(pt.CompileError, match=r"mapped, for the gradient of f\.t: .* run-time loop"):
        y.sum().backward()


def test_a_tensor_that_needs_no_gradient_costs_no_code():
    x, t = pt.TensorSpec((64, 64), pt.float16), np.ones((64, 64), np.float16)
    kernels = host.compile_call(ops.linear, x, x, activation=add_residual.bind(residual=t), backward=True)
    assert not any("atomic" in each.ir for each in kernels)
