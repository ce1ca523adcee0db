"""Users' operators that write their inputs."""

import numpy as np
import pytest
import torch

import pantile as pt
from pantile import host
from pantile.runtime.inspection import observe


@pt.kernel("n!, n, n!: float32 -> n, n: int32")
def advance(x, w, seen, y, sign):
    n = pt.tile("n")
    new = pt.exp(x[n])
    x[n], seen[n], y[n], sign[n] = new, seen[n] + new, new * w[n], pt.where(w[n] < 0, -1, 1)


@pt.kernel("n?, n?, n, n -> n, n")
def retreat(dy, dnew, new, w, dx, dw):
    n = pt.tile("n")
    of_y = 0.0 if dy is None else dy[n]
    dx[n], dw[n] = (of_y * w[n] + (0.0 if dnew is None else dnew[n])) * new[n], of_y * new[n]


ADVANCE = host.Operator(
    "advance",
    "x! w seen!",
    {},
    lambda x, w, seen: ([pt.TensorSpec(x.shape, x.dtype), pt.TensorSpec(x.shape, pt.int32)], [x, w]),
    lambda x, w, seen, *, save: (advance(x, w, seen), [x, w]),
    lambda grads, residuals, wanted: [*retreat(grads[0], grads[2], *residuals), None],
    constant="seen",
)


def ours(a, w, seen, part=slice(None)):
    x = a * 1
    y, sign = ADVANCE(x if part == slice(None) else x[part], w[part], seen[part])
    return (y * sign).sum() + x.square().sum()


def theirs(a, w, seen, part=slice(None)):
    x = a * 1
    x[part] = a[part].exp()
    seen[part] += x[part].detach()
    return (x[part] * w[part].abs()).sum() + x.square().sum()


class Module(torch.nn.Module):
    def forward(self, a, w, seen):
        return ours(a, w, seen)


def inputs():
    return torch.randn(5, requires_grad=True), torch.randn(5, requires_grad=True)


WAYS = {
    "eager": lambda: ours,
    "compiled": lambda: torch.compile(ours, fullgraph=True, backend="aot_eager"),
    "exported": lambda: torch.export.export(Module(), tuple(torch.zeros(5) for _ in range(3))).module(),
}


@pytest.mark.parametrize(("way", "part"), [*((way, ()) for way in WAYS), ("eager", (slice(1, 4),))])
def test_values_and_gradients(way, part):
    run, seen = WAYS[way](), [torch.zeros(5), torch.zeros(5)]
    for _ in range(2):
        given = inputs()
        losses = [f(*given, state, *part) for f, state in zip((run, theirs), seen, strict=True)]
        torch.testing.assert_close(*((loss, torch.autograd.grad(loss, given)) for loss in losses))
        torch.testing.assert_close(*seen)
        assert not seen[0].requires_grad


def test_a_traced_call_with_no_gradient_makes_no_copy():
    run, (a, w), seen = WAYS["exported"](), torch.randn(2, 5), torch.zeros(5)
    with observe() as launches:
        torch.testing.assert_close(run(a, w, seen), theirs(a, w, torch.zeros(5)))
    assert [each.name for each in launches] == ["advance"] and seen._version > 0


def test_autograd_notices_what_is_written():
    a, w = inputs()
    x, seen = a * 1, torch.zeros(5)
    earlier, (y, _) = x.sin(), ADVANCE(x, w, seen)
    x.add_(1)
    for result in (earlier, y):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            result.sum().backward()
    with pytest.raises(RuntimeError, match="advance: x is written in place, but it is a leaf"):
        ADVANCE(a, w, seen)
    with pytest.raises(ValueError, match="seen requires a gradient, and has none"):
        ADVANCE(a * 1, w, w * 1)


def test_a_saved_input_that_is_also_written_is_noticed():
    x = torch.randn(5, requires_grad=True) * 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        ADVANCE(x, x, torch.zeros(5))[0].sum().backward()


def test_per_sample_gradients():
    given = torch.randn(3, 5), torch.randn(5)
    found = [
        torch.func.vmap(torch.func.grad(lambda a, w, f=f: f(a, w, torch.zeros_like(a)), (0, 1)), (0, None))(*given)
        for f in (ours, theirs)
    ]
    torch.testing.assert_close(*found)


def test_numpy_and_an_undeclared_write():
    x, seen = np.zeros(3, np.float32), np.ones(3, np.float32)
    assert ADVANCE(x, seen * 3, seen)[0].tolist() == [3] * 3 and (x == 1).all() and (seen == 2).all()
    sly = host.Operator("sly", "x! w seen", {}, ADVANCE.shapes, ADVANCE.forward)
    with pytest.raises(RuntimeError, match="must not write its input seen"):
        sly(x, x * 1, seen)


def test_jax_returns_the_new_values():
    jax = pytest.importorskip("jax")

    def loss(a, w, seen):
        y, sign, x, seen = ADVANCE(a, w, seen)
        return (y * sign).sum() + (x**2).sum(), seen

    (a, w), seen = inputs(), torch.ones(5)
    expected = torch.autograd.grad(theirs(a, w, seen), (a, w))
    given = [jax.numpy.asarray(each.detach().numpy()) for each in (a, w, torch.ones(5))]
    gradients, new = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(*given)
    np.testing.assert_allclose([*gradients, new], [*expected, seen], rtol=1e-5)
    many = jax.vmap(loss, (0, None, None))(jax.numpy.stack([given[0]] * 2), *given[1:])[1]
    np.testing.assert_allclose(many, [seen] * 2, rtol=1e-5)
