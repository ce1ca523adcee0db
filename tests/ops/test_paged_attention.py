"""Operators on paged caches: worked values, dead and bad data, the sharing of work, and PyTorch's tracers."""

import math

import numpy as np
import pytest
import torch

import pantile as pt
from pantile import ops
from pantile.ops.attention.walk import Options
from pantile.ops.paged_attention.layout import Layout
from pantile.ops.paged_attention.plan import Item, Stretch, plan_splits
from pantile.testing import assert_close

PLACES = [None, "sm_90a", "sm_80", pytest.param("cuda", marks=pytest.mark.gpu)]


def at(place, function, *tensors, **options):
    """Runs in the interpreter, a simulator or the GPU."""
    if place == "cuda":
        options = {name: x.cuda() if torch.is_tensor(x) else x for name, x in options.items()}
        return function(*(x.cuda() for x in tensors), **options).cpu()
    if place is None:
        return function(*tensors, **options)
    with pt.simulate(place):
        return function(*tensors, **options)


def filled(lengths, page, heads=2, size=64, spare=2):
    """Caches that hold NaN wherever no sequence has a token, with a table that is rubbish past each one's end."""
    width = -(-max(lengths) // page) + 1
    order = torch.randperm(len(lengths) * width + spare)
    table = order[: len(lengths) * width].view(-1, width).clone()
    caches = torch.full((2, len(order), page, heads, size), math.nan, dtype=torch.bfloat16)
    values = [torch.randn(2, length, heads, size).bfloat16() for length in lengths]
    for pages, length, x in zip(table, lengths, values, strict=True):
        positions = torch.arange(length)
        ops.write_kv_cache(*x, *caches, pages[positions // page] * page + positions % page)
        pages[-(-length // page) :] = 1 << 40
    return caches, table, torch.tensor(lengths), values


def expected(q, k, v, dtype):
    q, k, v = (x.to(dtype).transpose(0, 1) for x in (q, k, v))
    seen = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool).tril(k.shape[1] - q.shape[1])
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, seen, enable_gqa=True).transpose(0, 1)


def test_worked_values():
    k_cache, v_cache = np.zeros((2, 3, 2, 1, 8), np.float32)
    v = np.float32([1, 2, 6])[:, None, None].repeat(8, 2)
    written = ops.write_kv_cache(0 * v, v, k_cache, v_cache, np.int32([4, 5, 0]))
    assert written[0] is k_cache and written[1] is v_cache
    assert v_cache[..., 0, 0].tolist() == [[6, 0], [0, 0], [1, 2]]
    q = np.ones((1, 2, 1, 8), np.float32)
    y, lse = ops.paged_attention(q, k_cache, v_cache, np.int32([[2, 0]]), np.int32([3]), return_lse=True)
    assert y[0, :, 0, 0].tolist() == [1.5, 3]
    np.testing.assert_allclose(lse[0, 0], np.log([2, 3]), rtol=1e-6)


@pytest.mark.parametrize("page", [3, 16, 128])
@pytest.mark.parametrize("place", PLACES)
def test_unused_slots_and_table_entries_are_never_read(place, page):
    caches, table, lengths, values = filled([141, 2, 16], page)
    q = torch.randn(3, 2, 4, 64).bfloat16()
    y = at(place, ops.paged_attention, q, *caches, table, lengths)
    for found, query, x in zip(y, q, values, strict=True):
        assert_close(found, expected(query, *x, torch.float64), baseline=expected(query, *x, torch.bfloat16))


@pytest.mark.parametrize("place", PLACES)
def test_pages_that_a_window_has_left_may_be_freed(place):
    caches, table, lengths, (x,) = filled([150], 16)
    caches[:, table[0, :6]] = math.nan
    q = torch.randn(1, 1, 4, 64).bfloat16()
    y = at(place, ops.paged_attention, q, *caches, table, lengths, window=(49, 0))
    seen = q[0], *x[:, 100:]
    assert_close(y[0], expected(*seen, torch.float64), baseline=expected(*seen, torch.bfloat16))


@pytest.mark.parametrize("place", PLACES[1:])
def test_an_invariant_token_has_the_same_bits_alone_and_in_a_prompt(place):
    caches, table, lengths, _ = filled([70, 200, 9], 16)
    q = torch.randn(45, 4, 64).bfloat16()
    options = {"cu_seqlens_q": torch.tensor([0, 1, 41, 45]), "batch_invariant": True}
    together = at(place, ops.paged_attention, q, *caches, table, lengths, **options)
    alone = at(place, ops.paged_attention, q[None, 30:31], *caches, table[1:2], lengths[1:2] - 10, batch_invariant=True)
    assert torch.equal(alone[0, 0], together[30])


@pytest.mark.parametrize("seed", range(12))
def test_workers_take_each_tile_once_and_in_equal_stretches(seed):
    random = np.random.default_rng(seed)
    batch, workers = int(random.choice([1, 7, 300])), int(random.choice([1, 5, 66]))
    lengths = (random.pareto(1, batch) * 200).clip(0, 50_000).astype(np.int32)
    starts = np.cumsum([2, *random.choice([0, 1, 1, 9], batch)], dtype=np.int32)
    tokens, layout = int(starts[-1]) + 1, Layout(16, 64, 4, 16, 16, False, 4, 3, True, True, 1, 4)
    out = np.empty((tokens // 4 + batch + 3, 8), np.int32), np.empty((workers, 8), np.int32)
    plan_splits(
        lengths, starts, tokens, 1 << 20, -1, 0, out=out, layout=layout, options=Options(causal=True), dtype=pt.int32
    )
    items, stretches = [Item(*row) for row in out[0]], [Stretch(*row[:6]) for row in out[1]]
    assert [row for item in items for row in range(item.row, item.row + item.rows)] == [*range(4 * tokens)]
    taken = [
        [
            (number, tile)
            for number in range(each.first, each.stop)
            if items[number].rows
            for tile in range(
                each.skipped * (number == each.first),
                max(items[number].tiles, 1) - each.left * (number == each.stop - 1),
            )
        ]
        for each in stretches
    ]
    everything = [
        (number, tile) for number, item in enumerate(items) if item.rows for tile in range(max(item.tiles, 1))
    ]
    assert [each for stretch in taken for each in stretch] == everything
    cost = sum(item.tiles + 1 for item in items if item.rows)
    assert max(map(len, taken)) <= -(-cost // workers) + layout.slack


def test_an_fp8_cache_saturates():
    caches, x = torch.zeros(2, 1, 1, 1, 3).to(torch.float8_e4m3fn), torch.tensor([[[1.0, 250.0, -1e9]]])
    ops.write_kv_cache(x, x, *caches, torch.tensor([0]), k_scale=torch.tensor(0.5))
    assert caches.float().flatten().tolist() == [2, 448, -448, 1, 256, -448]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("place", PLACES)
def test_scores_that_keep_rising(place, dtype):
    """Some tiles stay within the headroom of the running maximum, and others leave it."""
    k, v = torch.randn(2, 640, 1, 64).to(dtype)
    k[:, 0, 0], q = torch.arange(640) / 16, torch.randn(1, 1, 4, 64).to(dtype)
    q[..., 0] = torch.tensor([1.0, 8, 11, 400])
    y = at(place, ops.paged_attention, q, k[None], v[None], torch.tensor([[0]]), torch.tensor([640]))
    assert_close(y[0], expected(q[0], k, v, torch.float64), baseline=expected(q[0], k, v, dtype))


def test_halves_of_a_latent_cache_are_written_in_place():
    cache, x = torch.zeros(2, 4, 96), torch.randn(3, 1, 96)
    ops.write_kv_cache(*x.split([64, 32], 2), *cache[:, :, None].split([64, 32], 3), torch.tensor([5, 0, 2]))
    assert torch.equal(cache.flatten(0, 1)[[5, 0, 2]], x[:, 0])


def test_caches_that_share_memory_or_are_read_only_are_refused():
    cache, x, slots = np.zeros((2, 4, 1, 8), np.float32), np.ones((1, 1, 8), np.float32), np.int32([0])
    with pytest.raises(ValueError, match="k_cache and v_cache are both written"):
        ops.write_kv_cache(x, x, cache, cache, slots)
    frozen = cache.copy()
    frozen.flags.writeable = False
    with pytest.raises(ValueError, match="v_cache is written, but it is read-only"):
        ops.write_kv_cache(x, x, cache, frozen, slots)
    assert not cache.any()


def test_out_may_be_strided_or_q_itself():
    caches, table, lengths, _ = filled([40, 9], 8)
    q = torch.randn(2, 3, 4, 64).bfloat16()
    y, lse = ops.paged_attention(q, *caches, table, lengths, return_lse=True)
    out = torch.empty(64, 4, 3, 2, dtype=q.dtype).permute(3, 2, 1, 0)
    both = ops.paged_attention(q, *caches, table, lengths, return_lse=True, out=out)
    assert both[0] is out and torch.equal(out, y) and torch.equal(both[1], lse)
    assert ops.paged_attention(q, *caches, table, lengths, out=q) is q and torch.equal(q, y)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_compiled_step_writes_before_it_reads(backend):
    def step(q, k, v, k_cache, v_cache, tables, out):
        first, second = torch.tensor([0]), torch.tensor([1])
        ops.write_kv_cache(k, v, k_cache, v_cache, first)
        q = ops.rope_and_cache(q, 2 * k, 2 * v, *tables, second, k_cache, v_cache, second)
        ops.paged_attention(q[None], k_cache, v_cache, first[None], second + 1, out=out)
        return out + 1

    inputs = [*torch.randn(3, 1, 2, 16), *torch.zeros(2, 1, 4, 2, 16), torch.randn(2, 2, 8), torch.zeros(1, 1, 2, 16)]
    eager, compiled = ([x.clone() for x in inputs] for _ in range(2))
    assert torch.equal(torch.compile(step, fullgraph=True, backend=backend)(*compiled), step(*eager))
    assert all(map(torch.equal, compiled, eager)) and eager[4][0, :2].all() and eager[6].all()


def test_autograd_notices_a_write():
    cache, x = torch.ones(2, 1, 4, 1, 8), torch.ones(1, 1, 8, requires_grad=True)
    product = (cache[0] * x).sum()
    ops.write_kv_cache(x, x, *cache, torch.tensor([0]))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()
