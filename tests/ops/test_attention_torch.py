"""Attention with user functions under `torch.compile`, `pantile.nn.Attention`, and the manual's code."""

import contextlib
import copy
import re
import runpy
from pathlib import Path

import pytest
import torch
from torch.nn import functional

import pantile as pt
from pantile import nn, ops
from pantile.ops.attention import formulas
from pantile.testing import assert_close, check

DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@pt.function
def biased(score, b, h, i, j, *, table):
    return pt.tanh(score) + table[h, pt.abs(i - j)]


@pt.function
def same_document(b, h, i, j, *, documents):
    return documents[b, i] == documents[b, j]


def flexible(q, k, v, table, documents):
    functions = {"score_mod": biased.bind(table=table), "mask_mod": same_document.bind(documents=documents)}
    return ops.attention(q, k, v, **functions)


def plain(q, k, v, table, documents):
    i = torch.arange(q.shape[1], device=q.device)
    s = (torch.einsum("bmhd,bnhd->bhmn", q, k) / 4).tanh() + table[:, (i[:, None] - i).abs()]
    s = s.masked_fill((documents[:, :, None] != documents[:, None])[:, None], -torch.inf)
    return torch.einsum("bhmn,bnhd->bmhd", s.softmax(-1), v)


def arguments(length, device):
    torch.manual_seed(length)
    with torch.device(device):
        qkv = [torch.randn(2, length, 2, 16).bfloat16().requires_grad_() for _ in range(3)]
        return *qkv, torch.randn(2, length).bfloat16(), torch.randint(3, (2, length)).sort().values


def with_gradients(function, tensors):
    y = function(*tensors)
    return y, *torch.autograd.grad(y, tensors[:3], y.detach())


@DEVICES
def test_user_functions_read_their_tensors(device):
    assert len(check(flexible, plain, *arguments(150, device))) == 4


def test_user_functions_read_their_tensors_in_the_simulator():
    with pt.simulate():
        assert len(check(flexible, plain, *arguments(150, "cpu"))) == 4


@pytest.mark.parametrize("where", ["cpu", "simulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_table_that_is_bound_to_score_mod_learns(where):
    q, k, v, table, documents = arguments(70, "cuda" if where == "cuda" else "cpu")
    with pt.simulate() if where == "simulator" else contextlib.nullcontext():
        assert len(check(flexible, plain, q, k, v, table.requires_grad_(), documents)) == 5


@DEVICES
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_table_learns_alone_from_varlen_sequences(device, deterministic):
    *qkv, table, _ = arguments(50, device)
    starts = torch.tensor([0, 7, 7, 45], device=device)
    options = {"cu_seqlens_q": starts, "cu_seqlens_k": starts, "deterministic": deterministic}

    def in_one_call(q, k, v, table):
        return ops.attention(q[0], k[0], v[0], score_mod=biased.bind(table=table), **options)[None, :45]

    def masked(q, k, v, table):
        documents = (torch.arange(45, device=device) >= 7)[None]
        return plain(q[:1, :45], k[:1, :45], v[:1, :45], table, documents)

    assert len(check(in_one_call, masked, *(x.detach() for x in qkv), table.requires_grad_())) == 2


def test_a_table_learns_under_jax():
    jax = pytest.importorskip("jax")
    *qkv, table, documents = (x.detach() for x in arguments(20, "cpu"))
    tensors = *(x.float() for x in qkv), table.float().requires_grad_(), documents.int()
    (expected,) = torch.autograd.grad(plain(*tensors).square().sum(), tensors[3])
    arrays = [jax.numpy.asarray(x.detach().numpy()) for x in tensors]
    found = jax.jit(jax.grad(lambda *given: (flexible(*given) ** 2).sum(), 3))(*arrays)
    torch.testing.assert_close(torch.tensor(found.tolist()), expected, rtol=1e-4, atol=1e-4)


@DEVICES
def test_user_functions_compile_whole(device):
    torch.compiler.reset()
    compiled = torch.compile(flexible, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    for length in (20, 33):
        tensors = arguments(length, device)
        assert all(map(torch.equal, with_gradients(compiled, tensors), with_gradients(flexible, tensors)))


def varlen(q, k, v, table, documents):
    starts = torch.tensor([0, 7, 7, 20], device=q.device)
    options = {"cu_seqlens_q": starts, "cu_seqlens_k": starts, "sinks": table[:, 0], "window": (5, None)}
    return ops.attention(q[0], k[0], v[0], dropout_p=0.25, seed=3, softcap=5.0, return_lse=True, **options)


@DEVICES
@pytest.mark.parametrize("function", [flexible, varlen])
def test_opcheck(function, device):
    calls = []

    class Watcher(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            if str(target).startswith("pantile."):
                calls.append((target, args, kwargs))
            return super().call_function(target, args, kwargs)

    torch.compiler.reset()
    torch.compile(function, backend=lambda graph, _: Watcher(graph).run, fullgraph=True)(*arguments(20, device))
    ((operator, args, kwargs),) = calls
    args = [x.detach().requires_grad_(x.requires_grad) if isinstance(x, torch.Tensor) else x for x in args]
    assert set(torch.library.opcheck(operator, tuple(args), kwargs).values()) == {"SUCCESS"}


def test_compiled_dropout_draws_a_new_seed_for_each_call():
    torch.compiler.reset()
    compiled = torch.compile(lambda x: ops.attention(x, x, x, dropout_p=0.5), fullgraph=True, backend="aot_eager")
    x = torch.randn(1, 9, 1, 8)
    assert not torch.equal(compiled(x), compiled(x))


def test_autocast_narrows_q_k_and_v_only():
    x, sinks = torch.randn(1, 9, 1, 8), torch.tensor([1.001])
    with torch.autocast("cpu", torch.bfloat16):
        found = ops.attention(x, x, x, sinks=sinks, return_lse=True)
    assert all(map(torch.equal, found, ops.attention(*[x.bfloat16()] * 3, sinks=sinks, return_lse=True)))


def by_pytorch(module, x, context, rotary=lambda q, k: (q, k), mask=None):
    def project(linear, x):
        return functional.linear(x, linear.weight, linear.bias).unflatten(-1, (-1, module.head_dim))

    q, k = rotary(project(module.q_proj, x), project(module.k_proj, context))
    q, k, v = (t.transpose(1, 2) for t in (q, k, project(module.v_proj, context)))
    y = functional.scaled_dot_product_attention(q, k, v, mask, is_causal=module.causal, enable_gqa=True)
    return functional.linear(y.transpose(1, 2).flatten(-2), module.o_proj.weight, module.o_proj.bias)


@pytest.mark.parametrize("cross", [False, True], ids=["causal self-attention", "masked cross-attention"])
def test_the_module_agrees_with_pytorch(cross):
    torch.manual_seed(0)
    module = nn.Attention(24, 4, kv_heads=2, head_dim=16, bias=cross, causal=not cross)
    x, context = torch.randn(2, 9, 24), torch.randn(2, 13, 24)
    options = {"mask": torch.arange(13)[None] % 3 > 0} if cross else {"rotary": lambda q, k: (q.flip(-1), 2 * k)}

    def outcome(forward, module, dtype):
        y = forward(module, x.to(dtype), (context if cross else x).to(dtype), **options)
        weights = [weight for name, weight in module.named_parameters() if name != "k_proj.bias"]  # its gradient is 0
        return y, *torch.autograd.grad(y.square().sum(), weights)

    exact = outcome(by_pytorch, copy.deepcopy(module).double(), torch.float64)
    ours = outcome(nn.Attention.forward, module, torch.float32)
    assert_close(ours, exact, baseline=outcome(by_pytorch, module, torch.float32))


def test_the_module_takes_varlen_sequences():
    module, x, starts = nn.Attention(16, 2, causal=True), torch.randn(2, 6, 16), torch.tensor([0, 6, 12])
    assert_close(module(x.flatten(0, 1), cu_seqlens_q=starts, cu_seqlens_k=starts), module(x).flatten(0, 1))


def test_the_module_drops_weights_only_in_training():
    module, x = nn.Attention(16, 2, dropout=0.5), torch.randn(1, 9, 16)
    assert not torch.equal(module(x), module(x))
    assert torch.equal(module(x, dropout_p=0.0), module.eval()(x))


def test_the_module_compiles_whole():
    torch.compiler.reset()
    module, x = nn.Attention(16, 2, window=(3, 0), softcap=2.0), torch.randn(1, 9, 16)
    assert torch.equal(torch.compile(module, fullgraph=True, backend="aot_eager")(x), module(x))


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"dim": 32, "heads": 4, "kv_heads": 3}, "kv_heads"),
        ({"dim": 32, "heads": 0}, "heads"),
        ({"dim": 33, "heads": 4}, "dim must be a multiple of heads"),
        ({"dim": 513, "heads": 1}, "head_dim"),
        ({"dim": 32, "heads": 4, "dropout": 2}, "dropout"),
    ],
)
def test_the_module_refuses_bad_sizes(options, named):
    with pytest.raises(ValueError, match=named):
        nn.Attention(**options)


def test_the_examples_of_the_manual_run(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "attention.md").read_text()
    (tmp_path / "manual.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)))
    names = runpy.run_path(str(tmp_path / "manual.py"), run_name="manual")
    q, k, v = (names[name].detach() for name in "qkv")
    exact, plain = (
        formulas.baseline(*given, return_lse=True) for given in ([q.double(), k.double(), v.double()], [q, k, v])
    )
    for result in ("merged", "whole"):
        assert_close(names[result], exact, baseline=plain)
