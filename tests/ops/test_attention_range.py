"""Attention where its arithmetic is hardest: huge scores and masks, one key with all the weight, and NaN next door."""

import contextlib
import math
import runpy
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch

import pantile as pt
from pantile import ops
from pantile.ops.attention import formulas
from pantile.testing import assert_close, check

EXAMPLES = Path(__file__).parents[2] / "examples"
SLOWLY = pytest.mark.slow


@pytest.fixture(params=["interpreter", "simulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def machine(request):
    where = {"interpreter": contextlib.nullcontext, "simulator": pt.simulate, "gpu": lambda: torch.device("cuda")}
    torch.manual_seed(0)
    with where[request.param]():
        yield request.param


def inputs(m, n, factor=1.0, dtype=torch.bfloat16, heads=2):
    shapes = (m, factor), (n, factor), (n, 1.0)
    return [(scale * torch.randn(1, length, heads, 64)).to(dtype).requires_grad_() for length, scale in shapes]


def with_gradients(q, k, v, grad, **options):
    y = ops.attention(q, k, v, **options)
    return y.detach(), *torch.autograd.grad(y, (q, k, v), grad)


def of_best_keys(q, k, v, causal=False):
    """Each row's value of the key with its greatest score."""
    s = torch.einsum("bmhd,bnhd->bmhn", q.double(), k.double())
    if causal:
        s = s.masked_fill(torch.ones(q.shape[1], k.shape[1]).triu(1)[:, None] == 1, -math.inf)
    return v.gather(1, s.argmax(-1, keepdim=True).expand(*q.shape[:-1], v.shape[-1]))


def test_the_simulator_fuses_as_a_gpu_does():
    """Scaling a score and subtracting its row's scaled maximum leaves that maximum's rounding, which can overflow."""

    @pt.kernel("n -> n, n")
    def exponents(x: pt.Tensor, fused: pt.Tensor, exact: pt.Tensor, factor: float) -> None:
        s = x[:]
        fused[:] = s * factor - pt.max(s) * factor
        scaled = (s + 0.0) * factor  # a product that is also reduced is rounded once for all its uses
        exact[:] = scaled - pt.max(scaled)

    x, factor = np.full(128, 2.0**40 + 2.0**17, np.float32), np.float32(0.18)
    rounding = float(x[0]) * float(factor) - float(x[0] * factor)
    with pt.simulate():
        fused, exact = exponents(x, float(factor))
    assert abs(rounding) > 128
    assert (set(fused), set(exact)) == ({rounding}, {0})


@pytest.mark.parametrize(("length", "power"), [(200, 15), pytest.param(70, 40, marks=SLOWLY)])
def test_huge_scores_choose_their_best_key(machine, length, power):
    q, k, v = inputs(length, length, 2.0**power)
    grad = torch.randn_like(v)
    y, dq, dk, dv = with_gradients(q, k, v, grad)
    assert torch.equal(y, of_best_keys(q, k, v))
    assert not dq.any()
    assert not dk.any()
    assert_close(dv, torch.autograd.grad(of_best_keys(q, k, wide := v.double()), wide, grad.double())[0])


@pytest.mark.parametrize(
    "options",
    [
        {"dropout_p": 0.3, "seed": 1},
        pytest.param({"deterministic": True, "causal": True}, marks=SLOWLY),
        pytest.param(
            {"score_mod": formulas.portable(lambda xp: lambda s, b, h, i, j: s - 0.1 * (i - j))}, marks=SLOWLY
        ),
        pytest.param({"softcap": 1e12}, marks=SLOWLY),
        pytest.param({"scale": -0.3}, marks=SLOWLY),
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_key_with_all_the_weight_leaves_no_gradient_of_q_or_k(machine, options):
    q, k, v = inputs(40, 3, 2.0**15)
    y, dq, dk, dv = with_gradients(q, k, v, torch.randn_like(q), **options)
    assert y.isfinite().all()
    assert dv.isfinite().all()
    assert dv.any()
    assert not dq.any()
    assert not dk.any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_equal_huge_scores_share_the_weight(machine, dtype):
    q, k, v = inputs(40, 2, 2.0**20, dtype)
    k.detach()[:, 1] = k[:, 0].detach()
    y, _, _, dv = with_gradients(q, k, v, torch.ones_like(q))
    assert_close(y, v.detach().double().mean(1, keepdim=True).expand_as(y))
    assert (dv == 20).all()


@pytest.mark.parametrize(
    ("length", "dtype", "value"),
    [
        (32, torch.bfloat16, None),
        (70, torch.bfloat16, None),
        pytest.param(70, torch.bfloat16, -1e9, marks=SLOWLY),
        pytest.param(70, torch.bfloat16, -1e4, marks=SLOWLY),
        pytest.param(70, torch.float16, None, marks=SLOWLY),
        pytest.param(70, torch.float32, None, marks=SLOWLY),
    ],
    ids=str,
)
def test_rows_that_a_finite_mask_hides(machine, length, dtype, value):
    seen = torch.ones(length, length, dtype=torch.bool).tril() & (torch.arange(length) >= 4)
    mask = torch.zeros(length, length, dtype=dtype).masked_fill(~seen, value or torch.finfo(dtype).min)

    def masked(function):
        return lambda q, k, v, mask: function(q, k, v, mask=mask)

    tensors = *inputs(length, length, dtype=dtype), mask.requires_grad_()
    assert len(check(masked(ops.attention), masked(formulas.baseline), *tensors)) == 5


def test_tiny_calls_keep_the_rule():
    for seed in range(12):
        torch.manual_seed(seed)
        assert len(check(ops.attention, formulas.baseline, *inputs(1, 2, heads=1))) == 4


def test_huge_scores_in_a_paged_cache(machine):
    q, k, v = (x.detach() for x in inputs(1, 512, 2.0**15))
    table, lengths = torch.arange(32, dtype=torch.int32)[None], torch.tensor([512], dtype=torch.int32)
    y = ops.paged_attention(q, k.view(32, 16, 2, 64), v.view(32, 16, 2, 64), table, lengths)
    assert torch.equal(y, of_best_keys(q, k, v))
    shared = k[:, :, :1].expand_as(k)
    y = ops.mla_decode(q, k[0, :, 0].reshape(32, 16, 64), table, lengths, value_dim=64)
    assert torch.equal(y, of_best_keys(q, shared, shared))


def test_huge_scores_in_two_parts(machine):
    q, k, v = (x.detach() for x in inputs(8, 40, 2.0**15))
    parts = [ops.attention(q, k[:, keys], v[:, keys], return_lse=True) for keys in (slice(20), slice(20, None))]
    assert torch.equal(ops.merge_attention(*parts[0], *parts[1])[0], of_best_keys(q, k, v))


def test_huge_scores_in_the_examples(machine, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES / "tutorial")
    q, k, v = (x.detach() for x in inputs(40, 40, 2.0**15, heads=1))
    example = runpy.run_path(str(EXAMPLES / "attention.py"))["attention"]
    flash = runpy.run_path(str(EXAMPLES / "tutorial" / "07_attention.py"))["flash"]
    expected = of_best_keys(q, k, v, causal=True)
    assert torch.equal(example(q, k, v, 0.125), expected)
    assert torch.equal(flash(*(x.transpose(1, 2) for x in (q, k, v)), skip=True, base2=True).transpose(1, 2), expected)


@pytest.mark.parametrize("options", [{"causal": True}, pytest.param({"deterministic": True}, marks=SLOWLY)], ids=str)
@pytest.mark.parametrize("poison", [math.nan, pytest.param(math.inf, marks=SLOWLY)])
def test_varlen_neighbours_may_hold_anything(machine, poison, options):
    cuts = [0, 21, 50, 70]
    tensors = [x.detach()[0] for x in (*inputs(70, 70, heads=1), inputs(70, 70, heads=1)[0])]
    options = options | dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), torch.tensor(cuts, dtype=torch.int32))

    def results():
        *qkv, grad = (x.clone() for x in tensors)
        return with_gradients(*(x.requires_grad_() for x in qkv), grad, **options)

    clean = results()
    before, own, after = (slice(*ends) for ends in pairwise(cuts))
    for x in tensors:
        x[before] = x[after] = poison
    assert all(torch.equal(a[own], b[own]) for a, b in zip(results(), clean, strict=True))


def test_a_hidden_key_may_hold_nan_where_the_formula_allows_it(machine):
    """The formula replaces a hidden score. It multiplies a hidden value by 0, and a hidden key too, for dq."""
    q, k, v = inputs(70, 70, heads=1)
    grad, mask = torch.randn_like(q), torch.arange(70) != 5
    y, _, dk, dv = with_gradients(q, k, v, grad, mask=mask)
    k.detach()[:, 5] = math.nan
    found = with_gradients(q, k, v, grad, mask=mask)
    assert all(torch.equal(a, b) for a, b in zip((y, dk, dv), (found[0], *found[2:]), strict=True))
