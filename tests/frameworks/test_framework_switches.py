"""Settings of PyTorch and JAX that change what an operator must do, and options that change between compiled calls."""

import re

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from pantile import ops
from pantile.runtime.inspection import observe

jax = pytest.importorskip("jax")
from jax.ad_checkpoint import checkpoint_name  # noqa: E402

SHAPE = (1, 8, 1, 16)


def has_atomics(launches):
    return any("atomic" in each.ir for each in launches)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_pytorchs_determinism_is_read_by_each_backward_pass(compiled, device):
    q = torch.randn(SHAPE, dtype=torch.bfloat16, device=device, requires_grad=True)
    call = torch.compile(ops.attention, fullgraph=True, backend="aot_eager") if compiled else ops.attention
    try:
        for early, late in ((False, False), (True, True), (False, False), *[(False, True)] * (not compiled)):
            torch.use_deterministic_algorithms(early)
            y = call(q, q, q)
            torch.use_deterministic_algorithms(late)
            with observe() as launches:
                y.sum().backward()
            assert has_atomics(launches) != late
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    ("flags", "deterministic"),
    [
        ("", False),
        ("--xla_gpu_deterministic_ops=true", True),
        ("--xla_gpu_exclude_nondeterministic_ops", True),
        ("--xla_gpu_deterministic_ops --xla_gpu_deterministic_ops=false", False),
    ],
)
def test_xlas_determinism(flags, deterministic, monkeypatch):
    q = jax.device_put(np.ones(SHAPE, np.float16), jax.devices("cpu")[0])
    monkeypatch.setenv("XLA_FLAGS", flags)
    with observe() as launches:
        jax.grad(lambda q: ops.attention(q, q, q).sum())(q).block_until_ready()
    assert launches
    assert has_atomics(launches) != deterministic


def attend(x):
    return ops.attention(x, x, x, causal=True)


def forward_calls(function, x):
    return len(re.findall(r"job=(attention|rms_norm)\]", str(jax.make_jaxpr(jax.value_and_grad(function))(x))))


@pytest.mark.parametrize(
    "layer",
    [
        lambda x: checkpoint_name(attend(x), "kept"),
        lambda x: checkpoint_name(attend(x).reshape(8, 16).astype("float32"), "kept").reshape(SHAPE),
        lambda x: checkpoint_name(jax.jit(attend)(x), "kept"),
        lambda x: checkpoint_name(ops.rms_norm(x), "kept"),
    ],
)
@pytest.mark.parametrize("scanned", [False, True])
def test_a_checkpoint_that_saves_an_output_by_name_runs_the_forward_pass_once(layer, scanned):
    def loss(*names):
        block = jax.checkpoint(
            lambda x: jax.numpy.sin(layer(2 * x)), policy=jax.checkpoint_policies.save_only_these_names(*names)
        )
        return lambda x: (jax.lax.scan(lambda x, _: (block(x), None), x, length=2)[0] if scanned else block(x)).sum()

    x = jax.random.normal(jax.random.key(0), SHAPE)
    assert forward_calls(loss("kept"), x) == 1
    assert forward_calls(loss("other"), x) == 2
    np.testing.assert_allclose(jax.grad(loss("kept"))(x), jax.grad(loss())(x), rtol=1e-5, atol=1e-5)


def test_a_symbolic_window_compiles_once():
    q = torch.randn(SHAPE, requires_grad=True)

    def windowed(q, left):
        return ops.attention(q, q, q, window=(left, 0))

    compiled = torch.compile(windowed, fullgraph=True, dynamic=True, backend="aot_eager")
    for left in (2, 3, 5, 100):
        with torch._dynamo.config.patch(error_on_recompile=True):
            got, expected = compiled(q, left), windowed(q, left)
        assert torch.equal(got, expected)
        assert torch.equal(*(torch.autograd.grad(y.sum(), q)[0] for y in (got, expected)))


def test_a_call_that_writes_takes_symbolic_options():
    def attend_into(q, cache, out, left, softcap):
        table, lengths = torch.zeros(1, 1, dtype=torch.int32), torch.full((1,), 12, dtype=torch.int32)
        return ops.paged_attention(q, cache, cache, table, lengths, window=(left, 0), softcap=softcap, out=out)

    q, cache, out = torch.randn(1, 1, 1, 16), torch.randn(1, 16, 1, 16), torch.empty(1, 1, 1, 16)
    compiled = torch.compile(attend_into, fullgraph=True, dynamic=True, backend="aot_eager")
    for options in ((2, 1.5), (3, 2.5), (7, 0.25)):
        with torch._dynamo.config.patch(error_on_recompile=True):
            compiled(q, cache, out, *options)
        assert torch.equal(out, attend_into(q, cache, torch.empty_like(out), *options))


CHANGING = {
    "dropout_p": lambda q, value: ops.attention(q, q, q, dropout_p=value, seed=1, softcap=5.0),
    "softcap": lambda q, value: ops.attention(q, q, q, softcap=value),
    "label_smoothing": lambda q, value: ops.cross_entropy(q, torch.ones(SHAPE[:-1], dtype=int), label_smoothing=value),
}


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", CHANGING)
def test_a_changing_float_stops_compiling(name, backend):
    torch.compiler.reset()
    counter, q = CompileCounterWithBackend(backend), torch.randn(SHAPE, requires_grad=True)
    compiled = torch.compile(CHANGING[name], fullgraph=True, backend=counter)
    for value in (0.1, 0.2, 0.3, 0.5, 0.7):
        got, expected = compiled(q, value), CHANGING[name](q, value)
        assert torch.equal(got, expected)
        assert torch.equal(*(torch.autograd.grad(y.sum(), q)[0] for y in (got, expected)))
    assert counter.frame_count == 2
    with pytest.raises(ValueError, match=name):
        compiled(q, -0.5)


@pytest.mark.gpu
def test_a_cuda_graph_does_not_keep_a_changing_float():
    q = torch.randn(1, 64, 2, 64, dtype=torch.bfloat16, device="cuda")
    compiled = torch.compile(lambda q, value: 2 * CHANGING["softcap"](2 * q, value), mode="reduce-overhead")
    for value in (0.5, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0):
        assert torch.equal(compiled(q, value), 2 * CHANGING["softcap"](2 * q, value))
