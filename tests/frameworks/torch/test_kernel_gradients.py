"""A kernel's derived gradient, as PyTorch asks for it."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import pantile as pt
from pantile.runtime.inspection import observe

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pt.kernel("m k, k n, n? -> m n, m n?")
def dense(x, w, bias, y, before, gain):
    m, n = pt.tile("m n")
    acc = pt.zeros((m, n), pt.float32)
    for k in pt.steps("k"):
        acc = pt.dot(x[m, k], w[k, n], acc)
    if before is not None:
        before[m, n] = acc
    y[m, n] = pt.tanh(acc * gain) + (0.0 if bias is None else bias[n])


@pt.kernel("n, n -> n, n")
def two(a, b, product, rounded, *, f):
    """The second output has no derivative."""
    n = pt.tile("n")
    product[n] = f(a[n] * b[n], n)
    rounded[n] = (a[n].bitcast(pt.int32) + 1).bitcast(pt.float32)


@pt.kernel("n -> n")
def running(x, y):
    state = 0.0
    for i in range(pt.size("n")):
        state = pt.tanh(state + x[i])
        y[i] = state


@pt.function
def times(x, n, *, t):
    return x * t[n]


def ours(x, w, bias, gain=0.5):
    return dense(x, w, bias, gain)[0]


def theirs(x, w, bias, gain=0.5):
    return torch.tanh(x @ w * gain) + bias


class Module(torch.nn.Module):
    def forward(self, x, w, bias):
        return ours(x, w, bias)


def inputs(m=5, k=7, n=9, device="cpu"):
    return [torch.randn(size, device=device, requires_grad=True) for size in ((m, k), (k, n), (n,))]


def check(function, given, *scalars, reference=theirs):
    learning, found = [x for x in given if x.requires_grad], []
    for each in (function, reference):
        y = each(*given, *scalars)
        found.append((y.detach().clone(), [x.clone() for x in torch.autograd.grad(y.square().sum(), learning)]))
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


def compiled(function, backend="aot_eager", **options):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=backend, **options)


@pytest.mark.parametrize("device", DEVICES)
def test_cold_and_warm_calls_with_new_scalars_and_frozen_inputs(device):
    for gain in (0.5, 0.25, 0.125, 1):
        check(ours, inputs(device=device), gain)
    for frozen in (0, 1, 0, 1):
        given = inputs(device=device)
        given[frozen].requires_grad_(False)
        check(ours, given)


def test_only_the_wanted_gradients_are_computed():
    counts = []
    for learning in (3, 1):
        x, w, bias = (each.requires_grad_(i < learning) for i, each in enumerate(inputs()))
        loss = ours(x, w, bias).sum()
        with observe() as launches:
            loss.backward()
        counts.append(sum(tensor.writable for each in launches for tensor in each.program.tensors.values()))
    assert counts[1] < counts[0] and w.grad is None


@pytest.mark.parametrize("way", [lambda f: f, pytest.param(compiled, marks=pytest.mark.slow)])
def test_outputs_that_are_passed(way):
    def passing(x, w, bias):
        before, y = torch.empty(5, 9), torch.zeros(2, 5, 9)
        dense(x, w, bias, 0.5, out=(y[1], None))
        return y[1] + dense(x, w, None, 0.5, out=(None, before))[0] * before

    check(way(passing), inputs(), reference=lambda x, w, bias: theirs(x, w, bias) + theirs(x, w, 0) * (x @ w))


def test_a_saved_tensor_must_not_change():
    x, w, bias = inputs(7, 7, 7)
    changed, shared = x * 1, x.detach().clone()
    results = [ours(changed, w, bias), dense(shared, w, bias, 1.0, out=(shared, None))[0]]
    changed.add_(1)
    for y in results:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()
    check(lambda *given: ours(*given).mul_(2) / 2, inputs())


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    given = inputs()
    checkpoint(ours, *given, use_reentrant=reentrant).square().sum().backward()
    expected = torch.autograd.grad(theirs(*given).square().sum(), given)
    torch.testing.assert_close([x.grad for x in given], [*expected], atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_one_compiled_graph_serves_all_sizes_and_scalars():
    run = compiled(
        lambda x, w, bias, gain: checkpoint(torch.sin, ours(x, w, bias, gain), use_reentrant=False), dynamic=True
    )
    for number, (sizes, gain) in enumerate([((5, 7, 9), 0.5), ((3, 600, 4), 0.01), ((6, 2, 3), 0.25)]):
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            check(run, inputs(*sizes), gain, reference=lambda *given: theirs(*given).sin())


def test_an_exported_program_has_the_gradient_and_passes_opcheck():
    program = torch.export.export(Module(), tuple(x.detach() for x in inputs()))
    check(program.module(), inputs())
    (node,) = (node for node in program.graph.nodes if str(node.target).startswith("pantile."))
    torch.library.opcheck(node.target, (node.args[0], inputs(), [], []))


@pytest.mark.parametrize("way", [lambda f: f, compiled])
def test_an_unused_output_needs_no_derivative_and_bound_tensors_have_one(way):
    run = way(lambda a, b, t: (*two(a, b, f=times.bind(t=t)), running(a)))
    given = [torch.randn(6, requires_grad=True) for _ in range(3)]
    check(lambda *given: run(*given)[0], given, reference=lambda a, b, t: a * b * t)
    with pytest.raises(pt.CompileError, match=r"(?s)host\.Operator.*test_kernel_gradients\.py:\d+") as raised:
        run(*given)[2].sum().backward()
    assert isinstance(raised.value, RuntimeError)


@pytest.mark.slow
def test_compiled_autograd_runs_an_eager_calls_backward_pass():
    given = inputs()
    loss = ours(*given).sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        loss.backward()
    torch.testing.assert_close([x.grad for x in given], [*torch.autograd.grad(theirs(*given).sum(), given)])


def test_a_second_derivative_raises():
    x, w, bias = inputs()
    (dx,) = torch.autograd.grad(ours(x, w, bias).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="dense has no second derivative"):
        dx.sum().backward()


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["reduce-overhead", None])
def test_inductor(mode):
    run = compiled(lambda x, w, bias: (ours(x * 1, w, bias), running(bias)), "inductor", mode=mode)
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        check(lambda *given: run(*given)[0], inputs(70, 40, 48, "cuda"))
