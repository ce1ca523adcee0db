"""A kernel's derived gradient, as JAX asks for it."""

import numpy as np
import pytest

import pantile as pt
from pantile.runtime.inspection import observe

jax = pytest.importorskip("jax")
jnp = jax.numpy


@pt.kernel("m k, k n -> m n, m n?")
def dense(x, w, y, before, gain, *, f):
    m, n = pt.tile("m n")
    acc = pt.zeros((m, n), pt.float32)
    for k in pt.steps("k"):
        acc = pt.dot(x[m, k], w[k, n], acc)
    if before is not None:
        before[m, n] = acc
    y[m, n] = f(pt.tanh(acc * gain), n)


@pt.function
def times(x, n, *, t):
    return x * t[n]


def ours(x, w, t):
    y, before = dense(x, w, 0.5, f=times.bind(t=t), out=(None, jnp.zeros((5, 9))))
    return (y * before + dense(x, w, 0.25, f=times.bind(t=t))[0]).sum()


def theirs(x, w, t):
    before = jnp.dot(x, w, precision="highest")
    return (jnp.tanh(before * 0.5) * t * before + jnp.tanh(before * 0.25) * t).sum()


TRANSFORMS = {
    "grad": lambda f: lambda xs, w, t: jax.grad(f, 1)(xs[0], w, t),
    "checkpoint": lambda f: jax.jit(lambda xs, w, t: jax.grad(jax.checkpoint(f), (0, 1, 2))(xs[0], w, t)),
    "per-sample gradients": lambda f: jax.jit(jax.vmap(jax.grad(f, (1, 2)), (0, None, None))),
    "grad of vmap": lambda f: jax.jit(jax.grad(lambda *given: jax.vmap(f, (0, None, None))(*given).sum(), (0, 1))),
}


def example():
    random = np.random.default_rng(0)
    return [jnp.asarray(random.standard_normal(shape, np.float32)) for shape in ((3, 5, 7), (7, 9), (9,))]


@pytest.mark.parametrize("name", [x if "sample" in x else pytest.param(x, marks=pytest.mark.slow) for x in TRANSFORMS])
def test_gradients(name):
    found, expected = (jax.tree.leaves(TRANSFORMS[name](f)(*example())) for f in (ours, theirs))
    for got, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-4)


def test_vmap_is_one_launch_for_each_call():
    with observe() as launches:
        found = jax.block_until_ready(jax.vmap(ours, (0, None, None))(*example()))
    np.testing.assert_allclose(found, jax.vmap(theirs, (0, None, None))(*example()), rtol=1e-4)
    assert [each.name for each in launches] == ["dense", "dense"]
