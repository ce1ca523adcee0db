"""Operators and kernels on JAX arrays, under each of JAX's transforms."""

import os
import re
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import pantile as pt
from pantile import ops
from pantile.runtime.inspection import observe


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def devices(request):
    found = jax.local_devices(backend=request.param)[:2]
    with jax.default_device(found[0]), jax.default_matmul_precision("highest"):
        yield found


@pytest.fixture
def cpu():
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        yield


def normal(*shape, seed=0):
    return jnp.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32))


def assert_same(ours, theirs, tolerance=1e-5):
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs)):
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)


def plain_norm(x, weight):
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weight


def gradients(function):
    return jax.grad(lambda x, weight: (function(x, weight) * jnp.cos(x)).sum(), (0, 1))


def sharded(function, devices):
    mesh = jax.sharding.Mesh(devices, ("rows",))
    return jax.shard_map(function, mesh=mesh, in_specs=(P("rows"), P()), out_specs=P("rows"))


def scanned(function):
    return lambda x, weight: jax.lax.scan(lambda y, _: (function(y, weight), None), x, None, 2)[0]


TRANSFORMS = {
    "eager": lambda f, _: f,
    "grad": lambda f, _: gradients(f),
    "grad of jit": lambda f, _: gradients(jax.jit(f)),
    "grad of vmap": lambda f, _: jax.jit(gradients(jax.vmap(f, (1, None), 1))),
    "vmap of grad": lambda f, _: jax.jit(jax.vmap(gradients(f), (0, None))),
    "scan and remat": lambda f, _: jax.jit(gradients(scanned(jax.checkpoint(f)))),
    "grad of shard_map": lambda f, devices: jax.jit(gradients(sharded(f, devices))),
    "eager shard_map": lambda f, devices: sharded(f, devices),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(name, devices):
    assert len(devices) == 2 or devices[0].platform == "gpu"
    arguments = normal(4, 3, 32), normal(32)
    assert_same(*(TRANSFORMS[name](function, devices)(*arguments) for function in (ops.rms_norm, plain_norm)))


@pytest.mark.parametrize(
    ("function", "stacked"),
    [
        (ops.softmax, True),
        (partial(ops.softmax, dim=0), False),
        (lambda x: ops.attention(x, x, x, causal=True), True),
        (lambda x: ops.attention(x, x, x, dropout_p=0.5, seed=1), False),
    ],
)
def test_vmap_stacks_independent_problems_and_adds_a_grid_axis_for_others(function, stacked, devices):
    x = normal(3, 2, 5, 1, 16)
    with observe() as single:
        expected = np.stack([function(each) for each in x])
    with observe() as launches:
        assert_same(jax.vmap(function)(x), expected)
    assert len(launches) == len(single) // 3
    assert all(("...v1" in each.program.dims) != stacked for each in launches)


@pt.kernel("n, n! -> n")
def step(x, total, doubled, factor):
    n = pt.tile("n")
    total[n] = total[n] + x[n] * factor
    doubled[n] = 2 * x[n]


def test_a_kernel_returns_what_it_writes(devices):
    x, total = normal(40), normal(40, seed=1)
    before = np.array(total)
    assert_same(step(x, total, 3.0), (2 * x, before + 3 * x))
    assert_same(step(x, total, 4.0, out=total), (2 * x, before + 4 * x))
    assert_same(jax.jit(lambda y: step(y, y, 3.0), donate_argnums=0)(x + 0), (2 * x, 4 * x))
    np.testing.assert_array_equal(total, before)


def test_caches_and_out_come_back_new(devices):
    k, v, empty, slots = normal(3, 1, 16), normal(3, 1, 16, seed=1), jnp.zeros((2, 4, 1, 16)), jnp.array([5, -1, 0])
    caches = jax.jit(ops.write_kv_cache)(k, v, empty, empty, slots)
    assert_same(caches, tuple(empty.at[1, 1].set(x[0]).at[0, 0].set(x[2]) for x in (k, v)), 0)
    tables = jnp.ones((1, 8)), jnp.zeros((1, 8)), jnp.zeros(3, int)
    assert_same(ops.rope_and_cache(v, k, v, *tables, empty, empty, slots), (v, *caches), 0)
    q, table = normal(1, 1, 1, 16).astype(jnp.bfloat16), (jnp.array([[0, 1]]), jnp.array([6]))
    attend = partial(ops.paged_attention, q, *(x.astype(q.dtype) for x in caches), *table)
    assert (attend(out=jnp.zeros_like(q)) == attend()).all()
    assert not empty.any()


@pytest.mark.parametrize("wide", [False, True])
def test_indices_have_jaxs_own_width(wide, devices):
    x = normal(3, 50)
    with jax.enable_x64(wide):
        values, indices = ops.top_k(x, 4)
        slopes = [jax.grad(lambda x, f=f: (f(x, 4)[0] ** 2).sum())(x) for f in (ops.top_k, jax.lax.top_k)]
    assert indices.dtype == (np.int64 if wide else np.int32)
    assert_same([values, indices], list(jax.lax.top_k(x, 4)), 0)
    assert_same(*slopes)


def test_seeds_keep_all_their_bits(devices):
    logits = jnp.zeros((8, 64))
    draw = jax.jit(lambda key: ops.sample(logits, seed=key))
    for seed, found in [(7, draw(jax.random.key(7))), (2**40 + 7, ops.sample(logits, seed=2**40 + 7))]:
        np.testing.assert_array_equal(found, ops.sample(np.asarray(logits), seed=seed))
    assert (found != draw(jax.random.key(7))).any()


def test_int4_weights_are_pytrees(devices):
    """Their kernel reads codes as subnormal numbers, which XLA's own threads would flush."""
    x, weight = normal(2, 64).astype(jnp.bfloat16), ops.Int4Weight.quantize(normal(16, 64).astype(jnp.bfloat16), 32)
    loaded = ops.Int4Weight.from_state_dict(weight.state_dict())
    expected = ops.int4_linear(np.asarray(x), jax.tree.map(np.asarray, weight))
    pt.testing.assert_close(np.asarray(jax.jit(ops.int4_linear)(x, loaded)), expected)


@pt.function
def add_residual(y, rows, columns, *, residual):
    return y + residual[rows, columns]


def test_a_functions_tensors_are_traced_and_have_gradients(devices):
    def ours(x, weight, residual):
        return ops.linear(x, weight, activation=add_residual.bind(residual=residual))

    def theirs(x, weight, residual):
        return x @ weight.T + residual

    losses = [jax.jit(jax.grad(lambda *x, f=f: jnp.sin(f(*x)).sum(), (0, 1, 2))) for f in (ours, theirs)]
    with jax.checking_leaks():
        for seed in (0, 1):
            assert_same(*(loss(normal(5, 16), normal(8, 16), normal(5, 8, seed=seed)) for loss in losses))


FACTOR = 2


@pt.kernel("n -> n")
def scaled(x, y):
    n = pt.tile("n")
    y[n] = x[n] * FACTOR


def test_an_eager_call_follows_a_global(cpu, monkeypatch):
    assert scaled(jnp.ones(3)).tolist() == [2] * 3
    monkeypatch.setitem(globals(), "FACTOR", 5)
    assert scaled(jnp.ones(3)).tolist() == [5] * 3


def test_export(devices):
    allowed = [jax.export.DisabledSafetyCheck.custom_call("pantile")]
    platform = "cpu" if devices[0].platform == "cpu" else "cuda"
    arguments = normal(4, 32), normal(32)
    exported = jax.export.export(jax.jit(ops.rms_norm), platforms=[platform], disabled_checks=allowed)(*arguments)
    assert_same(exported.call(*arguments), plain_norm(*arguments))


@pt.kernel("-> n: float32", threads=32)
def past_the_end(y):
    pt.thread.store(y, pt.thread.id() + 1, 1.0)


def test_the_simulator_runs_and_its_faults_are_raised(cpu):
    x, weight = normal(4, 32), normal(32)
    with pt.simulate("sm_80"), observe() as launches:
        assert_same(gradients(ops.rms_norm)(x, weight), gradients(plain_norm)(x, weight))
        with pytest.raises(Exception, match=r"(?s)SimulationError: .*test_calls\.py"):
            past_the_end(out=jnp.zeros(32)).block_until_ready()
    assert {kernel.target.name for kernel in launches} == {"sm_80"}


@pt.kernel("n -> n: int64")
def widened(x, y):
    n = pt.tile("n")
    y[n] = x[n]


def explicitly_sharded(x):
    mesh = jax.sharding.Mesh(jax.local_devices(backend="cpu")[:2], ("rows",), (AxisType.Explicit,))
    return jax.device_put(x, NamedSharding(mesh, P("rows")))


def learnt_table(x):
    return jax.grad(lambda cos: ops.rope(x[None, :, None], x[None, :, None], cos, cos)[0].sum())(x[:, :4])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: jax.eval_shape(ops.rms_norm, x, x[0, :3]), ValueError, "rms_norm: weight must have shape"),
        (lambda x: jax.eval_shape(ops.rms_norm, x, x[0], 1e-6), TypeError, "eps must be a number"),
        (lambda x: jax.eval_shape(partial(step, factor=1.0), x[0], x[:, 0]), ValueError, "total"),
        (lambda x: ops.rms_norm(x, [1.0]), TypeError, "weight must be a PyTorch tensor, a JAX array or"),
        (lambda x: ops.rms_norm(x, np.ones(8)), TypeError, "the dtype of weight must be one of"),
        (lambda x: ops.attention(*[x[None, None]] * 3, dropout_p=0.1), ValueError, "dropout_p needs a seed"),
        (lambda x: widened(x[0]), TypeError, "y is int64, which JAX has only with jax_enable_x64"),
        (lambda x: ops.softmax(explicitly_sharded(x)), ValueError, "x is sharded .* jax.shard_map"),
        (learnt_table, ValueError, "rope: cos has no gradient"),
        (lambda x: jax.jvp(scaled, (x[0],), (x[0],)), TypeError, "forward-mode"),
        (lambda x: jax.hessian(lambda y: ops.softmax(y)[0])(x[0]), NotImplementedError, "no second derivative"),
    ],
)
def test_errors_name_their_cause(call, error, message, cpu):
    with pytest.raises(error, match=message):
        call(normal(2, 8))


SCRIPT = """
import re, sys
sys.modules["torch"] = None
import pantile
assert "jax" not in sys.modules
import jax, jax.numpy as jnp

function = jax.jit(jax.grad(lambda x: pantile.ops.sum(pantile.ops.sum(x @ x))))
print(*re.findall('plan = "(\\\\w+)"', function.lower(jnp.ones((8, 8))).as_text()))
large = jnp.ones((512, 512))
assert (function(large) == 1024).all()
for _ in range(20):
    function(large)  # these are still queued when the interpreter ends
"""


def test_a_process_without_pytorch_names_plans_alike_and_ends_cleanly(cpu):
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    run = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, timeout=120, env=environment)
    assert (run.returncode, run.stderr) == (0, "")
    here = jax.jit(jax.grad(lambda x: ops.sum(ops.sum(x @ x)))).lower(jnp.ones((8, 8))).as_text()
    assert run.stdout.split() == re.findall(r'plan = "(\w+)"', here) != []
