"""What the harness does not reach in `sparse_attention` and `index_top_k`: views, chunks, splits and machine code."""

import contextlib
import math
import re

import numpy as np
import pytest
import torch

import pantile as pt
from pantile import host, ops, testing
from pantile.ops import indexer
from pantile.ops.indexer.formulas import choose
from pantile.ops.sparse_attention import formulas, launches
from pantile.runtime.inspection import forget_plans, observe


def operands(tokens=5, heads=4, size=48, keys=30, count=12, dtype=torch.bfloat16):
    torch.manual_seed(0)
    q, k = (torch.randn(*shape, size, dtype=dtype, requires_grad=True) for shape in ((tokens, heads), (keys, 1)))
    return q, k, torch.randint(-1, keys, (tokens, 1, count))


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(launches, "_SCORES", 100)
    monkeypatch.setattr(indexer, "_SCORES", 100)
    monkeypatch.setattr(indexer, "_FEWEST_TOKENS", 4)
    yield
    forget_plans()


def test_a_view_of_the_keys_is_read_once_and_keeps_a_gradient_of_its_own():
    q, k, indices = operands()
    found = []
    for v in (k[..., :32], k[..., :32].clone(), k[..., 16:]):
        with observe() as kernels:
            y = ops.sparse_attention(q, k, v, indices)
        found.append((kernels[-1].program.tensors.keys() & {"v"}, *torch.autograd.grad(y.sum(), (k, v))))
        testing.assert_close(y, formulas.baseline(q.double(), k.double(), v.double(), indices))
    assert [each[0] for each in found] == [set(), {"v"}, {"v"}]
    torch.testing.assert_close(found[0][1:], found[1][1:], rtol=0, atol=0)


def test_the_backward_pass_goes_in_chunks(small_chunks):
    q, k, indices = operands()
    sinks = torch.randn(4, requires_grad=True)

    def call(function):
        return lambda q, k, sinks: function(q, k, None, indices, value_dim=32, sinks=sinks, return_lse=True)

    with observe() as kernels:
        testing.check(call(ops.sparse_attention), call(formulas.baseline), q, k, sinks)
    assert [kernel.name for kernel in kernels].count("sparse_scores") == 3


@pytest.mark.slow
def test_a_long_list_of_few_tokens_is_split():
    q, k, indices = operands(tokens=1, heads=32, keys=600, count=520)
    with torch.no_grad(), pt.simulate("sm_90a"), observe() as kernels:
        testing.check(ops.sparse_attention, formulas.baseline, q.detach(), k.detach(), None, indices, value_dim=32)
    assert "cluster" in str(kernels[-1].scheduled)


def test_deepseeks_forward_pass_is_wgmma_on_gathered_rows_with_one_fence_for_them():
    shapes = (4096, 128, 576), (8192, 1, 576)
    q, k = (pt.TensorSpec(shape, pt.bfloat16) for shape in shapes)
    indices = pt.TensorSpec((4096, 1, 2048), pt.int32)
    _, kernel = host.compile_call(ops.sparse_attention, q, k, None, indices, value_dim=512, target="sm_90a")
    assert len(re.findall(r"HGMMA\.64x32x16", kernel.assembly)) == 576 // 16
    assert len(re.findall(r"HGMMA\.64x256x16", kernel.assembly)) == 64 // 16
    assert len(re.findall(r"LDGSTS\.E\.BYPASS\.128", kernel.assembly)) == 64 * 576 // 8 // 128
    assert str(kernel.scheduled).count("fence=True") == 1


def indexed(*tokens, keys):
    torch.manual_seed(0)
    return torch.randn(*tokens, 3, 8), torch.randn(*keys, 8), torch.randn(*tokens, 3)


@pytest.mark.parametrize(("batch", "length"), [(2, 11), (5, 2)])
def test_the_indexer_goes_in_chunks(small_chunks, batch, length):
    tensors = indexed(batch, length, keys=(batch, 20))
    with observe() as kernels:
        assert torch.equal(ops.index_top_k(*tensors, 6), choose(*tensors, 6))
    assert [kernel.name for kernel in kernels].count("index_scores") == (6 if batch == 2 else 3)


@pytest.mark.parametrize("simulated", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_indexer_orders_nan_infinities_and_neighbouring_floats(simulated):
    close = np.nextafter(np.float32(3), np.float32(4))
    scores = torch.tensor([3, math.inf, 0, close, math.nan, 3, 1e-40, 3, 2])
    q, k = torch.ones(2, 16, 1), scores[:, None]
    weights = torch.tensor([[1 / 16], [-1 / 16]]).expand(2, 16)
    with pt.simulate("sm_90a") if simulated else contextlib.nullcontext():
        found = ops.index_top_k(q, k, weights, 4, causal=False)
    assert found.tolist() == [[0, 1, 3, 4], [2, 4, 6, 8]]


def test_slots_of_a_paged_cache_decode_as_the_dense_keys_do():
    q, k, weights = indexed(2, 1, keys=(2, 12))
    table, cache, latent = torch.tensor([[4, 0, 3], [1, 5, 2]]), torch.empty(6, 4, 8), torch.randn(2, 12, 16)
    latent_cache, queries = torch.empty(6, 4, 16), torch.randn(2, 4, 16)
    cache[table], latent_cache[table] = k.view(2, 3, 4, 8), latent.view(2, 3, 4, 16)
    rows = ops.index_top_k(q, k, weights, 5)
    slots = ops.index_top_k(q, cache, weights, 5, block_table=table, seq_lens=torch.tensor([12, 12]))
    dense, paged = (
        ops.sparse_attention(queries, keys.flatten(0, 1)[:, None], None, chosen, value_dim=8)
        for keys, chosen in ((latent, rows), (latent_cache, slots))
    )
    assert torch.equal(dense, paged)
