"""The operators under autograd, autocast and tracing."""

import itertools

import pytest
import torch

import pantile as pt
from pantile import ops
from pantile.ops._registry import entries
from pantile.runtime.inspection import observe
from pantile.testing import accuracy, check, data

EVERY = pytest.mark.parametrize("entry", entries(), ids=lambda entry: entry.name)
DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def results(function, case, tensors):
    return accuracy.evaluate(function, tensors, case.options, accuracy.output_gradients if case.gradients else None)


@DEVICES
@EVERY
def test_opcheck(entry, device, monkeypatch):
    close = torch.allclose  # opcheck finds changed inputs with it, and it takes no FP8
    monkeypatch.setattr(torch, "allclose", lambda a, b, **how: close(a.double(), b.double(), **how))
    case = entry.shaped(5, 24)
    tensors = data.make_inputs(case, device)
    calls = []

    def backend(graph, inputs):
        class Watcher(torch.fx.Interpreter):
            def call_function(self, target, args, kwargs):
                if str(target).startswith("pantile."):
                    calls.append((target, args, kwargs))
                return super().call_function(target, args, kwargs)

        return lambda *arguments: Watcher(graph).run(*arguments)

    torch.compiler.reset()
    leaves = {name: x.requires_grad_(case.gradients and x.is_floating_point()) for name, x in tensors.items()}
    torch.compile(entry.function, backend=backend, fullgraph=True)(**leaves, **case.options)
    ((operator, args, kwargs),) = calls
    assert set(torch.library.opcheck(operator, args, kwargs).values()) == {"SUCCESS"}


@DEVICES
@EVERY
def test_compiled_calls_give_the_same_bits_at_every_size(entry, device):
    torch.compiler.reset()
    compiled = torch.compile(entry.function, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    for case in (entry.shaped(5, 24), entry.shaped(7, 40)):
        tensors = data.make_inputs(case, device)
        expected, found = results(entry.function, case, tensors), results(compiled, case, tensors)
        assert [name for name in expected if not data.same_bits(expected[name], found[name])] == []


@pytest.mark.parametrize("columns", [24, 8200])
@pytest.mark.parametrize("entry", entries(["silu_mul", "add_rms_norm", "layer_norm"]), ids=lambda entry: entry.name)
def test_any_subset_of_gradients(entry, columns):
    tensors = list(data.make_inputs(entry.shaped(3, columns), "cpu").values())
    for wanted in itertools.product([False, True], repeat=len(tensors)):
        if any(wanted) and (entry.name != "add_rms_norm" or any(wanted[:2])):
            arguments = [x.detach().requires_grad_(flag) for x, flag in zip(tensors, wanted)]
            assert len(check(entry.function, entry.baseline, *arguments)) > sum(wanted)


@pytest.mark.parametrize("used", [0, 1])
def test_add_rms_norm_with_one_output_unused(used):
    (entry,) = entries(["add_rms_norm"])
    x, residual, weight = data.make_inputs(entry.shaped(5, 24), "cpu").values()
    arguments = x.requires_grad_(), residual.requires_grad_(), weight.requires_grad_(used == 0)
    check(lambda *a: ops.add_rms_norm(*a)[used], lambda *a: entry.baseline(*a)[used], *arguments)


def test_inputs_that_share_a_gradient_accumulate_apart():
    x, residual = (torch.randn(3, 8, requires_grad=True) for _ in range(2))
    for function in (ops.add, lambda a, b: ops.add_rms_norm(a, b)[0]):
        x.grad = residual.grad = None
        function(x, residual).backward(torch.randn(3, 8))
        before = residual.grad.clone()
        x.sum().backward()
        assert torch.equal(residual.grad, before)


@pt.function
def squared_relu(x):
    return pt.where(x > 0, x * x, 0.0)


def test_linear_derives_the_gradient_of_a_custom_activation():
    x, weight = (torch.randn(rows, 16).bfloat16().requires_grad_() for rows in (20, 24))
    check(lambda x, w: ops.linear(x, w, activation=squared_relu), lambda x, w: (x @ w.T).relu() ** 2, x, weight)


def test_linear_follows_autocast():
    x, weight = torch.randn(4, 16), torch.randn(8, 16, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        y = ops.linear(x, weight)
    assert torch.equal(y, ops.linear(x.bfloat16(), weight.bfloat16()))
    y.sum().backward()
    assert weight.grad.dtype == torch.float32


def test_views_cost_no_copy():
    fused, heads = torch.randn(6, 64).bfloat16(), torch.randn(2, 5, 12, 16).bfloat16()
    calls = [
        lambda: ops.silu_mul(*fused.chunk(2, -1)),
        lambda: ops.matmul(fused.T, fused),
        lambda: ops.add(heads, heads[:, :1]),
        lambda: ops.rms_norm(heads[:, :, :4]),
        lambda: ops.softmax(heads, 1),
        lambda: ops.sum(heads.transpose(0, 2), 1),
    ]
    for call in calls:
        with observe() as launches:
            call()
        assert len(launches) == 1
