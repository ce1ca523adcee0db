"""Nothing leaves the graph in silence: a call gives the gradient, or the backward pass raises and names it."""

import pytest
import torch
import torch.distributed as dist
from torch.autograd import forward_ad

import pantile as pt
from pantile import distributed, host, ops

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pt.kernel("n -> n")
def double(x, y):
    """It counts in the exponent's bits, which no derivative can follow."""
    n = pt.tile("n")
    y[n] = (x[n].bitcast(pt.int32) + (1 << 23)).bitcast(pt.float32)


@pt.kernel("n! ->")
def triple(x):
    n = pt.tile("n")
    x[n] = 3 * x[n]


@pt.kernel("n -> n")
def mapped(x, y, *, f):
    n = pt.tile("n")
    y[n] = f(x[n], n).bitcast(pt.int32).bitcast(pt.float32) + 1


@pt.function
def times(x, n, *, t):
    return x * t[n]


DOUBLED = host.Operator(
    "doubled", "x", {}, lambda x: ([pt.TensorSpec(x.shape, x.dtype)], []), lambda x, *, save: ([double(x)], [])
)


def _ints(x, *values):
    return torch.tensor(values, dtype=torch.int32, device=x.device)


def _cache(x):
    return x.new_ones(1, 16, 1, 16).detach()


def _in_place(x):
    y = x * 1
    triple(y)
    return y


def _in_a_view(x):
    y = x * 1
    triple(y[:2])
    return y


def _overwritten(x):
    y = 5 * x
    double(torch.ones_like(x), out=y)
    return y


def _into_a_buffer(x):
    buffer = x.new_zeros(2, 16)
    double(x, out=buffer.unbind(0)[1])
    return buffer


def _paged(x, **options):
    return ops.paged_attention(x.view(1, 1, 1, 16), _cache(x), _cache(x), _ints(x, [0]), _ints(x, 2), **options)


def _paged_into(x):
    out = x.new_zeros(1, 1, 1, 16)
    _paged(x, out=out)
    return out


def _written(x):
    k_cache, v_cache = _cache(x), _cache(x)
    ops.write_kv_cache(x.view(1, 1, 16), x.view(1, 1, 16), k_cache, v_cache, _ints(x, 3))
    return v_cache


def _rotated(x):
    heads, table, at = x.view(1, 1, 16), x.new_ones(4, 8), _ints(x, 3)
    return ops.rope_and_cache(heads, heads, heads, table, table, at, _cache(x), _cache(x), at)


KERNELS = {
    "double": lambda x: double(x),
    "mapped": lambda x: mapped(torch.ones_like(x), f=times.bind(t=x)),
    "triple": _in_place,
    "triple in a view": _in_a_view,
    "double over a result": _overwritten,
    "double into a buffer": _into_a_buffer,
}
OPERATORS = {
    "doubled": DOUBLED,
    "paged_attention": _paged,
    "paged_attention with out": _paged_into,
    "write_kv_cache": _written,
    "rope_and_cache": _rotated,
    "quantize": lambda x: ops.quantize(x.view(1, 16), torch.int8)[1],
    "add_rms_norm": lambda x: ops.add_rms_norm(x[None], x[None], quantize=torch.float8_e4m3fn)[0].float(),
}
CALLS = KERNELS | OPERATORS


def leaf(device="cpu"):
    return torch.arange(1.0, 17.0, device=device).requires_grad_()


def check(call, name, x, expected):
    y = call(x)
    assert torch.equal(y, expected)
    with pytest.raises((RuntimeError, TypeError), match=rf"{name.split()[0]}.* no (derived )?gradient"):
        torch.autograd.grad((x.sum() + y).sum(), x)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", CALLS)
def test_the_backward_pass_raises_cold_and_warm(name, device):
    x = leaf(device)
    for _ in range(3):
        expected = CALLS[name](x.detach())
        assert not expected.requires_grad
        check(CALLS[name], name, x, expected)
        with torch.no_grad():
            assert not CALLS[name](x).requires_grad


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["double", "triple", *OPERATORS])
def test_the_backward_pass_raises_under_torch_compile(name, backend):
    torch.compiler.reset()
    compiled = torch.compile(lambda x: CALLS[name](x), fullgraph=name in OPERATORS, backend=backend)
    check(compiled, name, leaf(), CALLS[name](leaf().detach()))


def test_a_compiled_graph_may_return_what_has_no_gradient_beside_its_loss():
    x = leaf()
    loss, _ = torch.compile(lambda x: ((3 * x).sum(), DOUBLED(x)), fullgraph=True, backend="aot_eager")(x)
    loss.backward()
    assert (x.grad == 3).all()


@pytest.mark.parametrize("compiled", [False, True])
def test_decoding_goes_on_without_no_grad(compiled):
    def step(x, k_cache, v_cache, at):
        ops.write_kv_cache(x.view(1, 1, 16), x.view(1, 1, 16), k_cache, v_cache, at)
        return ops.paged_attention(x.view(1, 1, 1, 16), k_cache, v_cache, _ints(x, [0]), at + 1)

    x, caches = leaf(), [torch.zeros(1, 16, 1, 16) for _ in "kv"] if compiled else torch.zeros(2, 1, 16, 1, 16).unbind()
    run = torch.compile(step, fullgraph=True, backend="aot_eager") if compiled else step
    for position in range(3):
        y = run(x, *caches, _ints(x, position))
        torch.testing.assert_close(y.flatten(), x)
    with pytest.raises(RuntimeError, match="paged_attention has no gradient"):
        y.sum().backward()


def test_an_exported_program_raises_too():
    class Writes(torch.nn.Module):
        def forward(self, x):
            return _written(x)

    check(
        torch.export.export(Writes(), (leaf().detach(),)).module(), "write_kv_cache", leaf(), _written(leaf().detach())
    )


@pytest.mark.parametrize("name", [*CALLS, "softmax"])
@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_tangents_are_never_dropped(name):
    call, x, message = CALLS.get(name, ops.softmax), leaf().detach(), rf"{name.split()[0]}.* no forward-mode"
    with forward_ad.dual_level():
        call(x)
        with pytest.raises(NotImplementedError, match=message):
            call(forward_ad.make_dual(x, x))
    with pytest.raises(NotImplementedError, match=message):
        torch.func.jvp(call, (x,), (x,))
    with pytest.raises(NotImplementedError, match=message):
        torch.func.jacfwd(call)(x)


@pytest.mark.parametrize("name", CALLS)
def test_the_backward_pass_raises_under_torch_func(name):
    with pytest.raises((RuntimeError, TypeError), match=rf"{name.split()[0]}.* no (derived )?gradient"):
        torch.func.grad(lambda x: CALLS[name](x).sum())(leaf().detach())


def test_tangents_are_not_dropped_by_a_registered_op():
    import pantile.torch_ops  # noqa: F401

    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="softmax has no forward-mode"):
        torch.ops.pantile.softmax(forward_ad.make_dual(torch.ones(3), torch.ones(3)), -1)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("write", [triple, lambda x: triple(x[:4]), lambda x: double(torch.ones_like(x), out=x)])
def test_a_leaf_is_written_only_under_no_grad(write, device):
    x = leaf(device)
    for _ in range(2):
        before = x.detach().clone()
        with pytest.raises(RuntimeError, match="is written in place, but it is a leaf"):
            write(x)
        assert torch.equal(x, before)
        with torch.no_grad():
            write(x)
    assert not torch.equal(x, leaf(device))


def test_a_leaf_may_itself_be_a_view():
    x = torch.ones(4, 4).view(16).requires_grad_()
    with pytest.raises(RuntimeError, match="triple: x is written in place, but it is a leaf"):
        triple(x)
    assert (x == 1).all()


def test_a_write_to_a_saved_tensor_is_noticed():
    x, factor = leaf(), torch.ones(16)
    y = x * factor
    triple(factor)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize(
    "write",
    [
        triple,
        lambda t: ops.write_kv_cache(
            *torch.zeros(2, 1, 1, 16), t.view(1, 1, 1, 16), t.new_ones(1, 1, 1, 16), _ints(t, 0)
        ),
    ],
)
def test_a_write_to_a_saved_tensor_is_noticed_under_torch_compile(write):
    def function(x):
        factor = torch.ones(16)
        y = x * factor
        write(factor)
        return y

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.compile(function, fullgraph=True, backend="aot_eager")(leaf()).sum().backward()


def test_a_kernel_serves_inside_a_users_function():
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: double(x))
        backward = staticmethod(lambda ctx, dy: double(dy))

    x = leaf()
    (x + Double.apply(x)).sum().backward()
    assert (x.grad == 3).all()


def test_the_bias_of_scaled_matmul_and_the_residual_sum_have_gradients():
    a, one, bias = torch.ones(3, 16, dtype=torch.int8), torch.ones(()), leaf()
    ops.scaled_matmul(a, torch.ones(16, 16, dtype=torch.int8), one, one, bias=bias).sum().backward()
    assert (bias.grad == 3).all()
    x, residual = leaf(), leaf()
    (2 * ops.add_rms_norm(x[None], residual[None], quantize=torch.int8)[2]).sum().backward()
    assert (x.grad == 2).all()
    assert (residual.grad == 2).all()


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_a_dtensor_that_is_written(one_rank):
    from torch.distributed.tensor import DTensor, init_device_mesh

    def call(x):
        given = x.view(1, 1, 16), x.view(1, 1, 16), _cache(x), _cache(x), _ints(x, 3)
        return ops.write_kv_cache(*(DTensor.from_local(each, mesh) for each in given))[1].to_local()

    mesh = init_device_mesh("cpu", (1,))
    check(call, "write_kv_cache", leaf(), _written(leaf().detach()))


@pytest.mark.parametrize("name", ["all_reduce", "all_gather", "reduce_scatter", "all_reduce_rms_norm"])
def test_collectives(name, one_rank):
    def call(x):
        function = getattr(distributed, name)
        return function(x, residual=x)[0] if name.endswith("norm") else function(x * 1)

    check(call, name, leaf(), call(leaf().detach()))


def test_under_jax():
    jax = pytest.importorskip("jax")
    x = jax.numpy.ones(16)
    for name, call in (("double", double), ("mapped", lambda t: mapped(x, f=times.bind(t=t))), ("doubled", DOUBLED)):
        with pytest.raises(NotImplementedError, match=rf"{name} .*no (derived )?gradient"):
            jax.grad(lambda x, call=call: (x + call(x)).sum())(x)
    total = jax.grad(lambda x: ops.add_rms_norm(x[None], x[None], quantize=pt.int8)[2].sum())(x)
    assert (total == 2).all()
    with pytest.raises(TypeError, match="q and scale have no gradient"):
        jax.grad(lambda x: ops.add_rms_norm(x[None], x[None], quantize=pt.int8)[1].sum())(x)
