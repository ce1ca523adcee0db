"""`FlopCounterMode` gives an operator the count of the same maths in PyTorch. Meta tensors launch nothing."""

import functools
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from pantile import ops


def make(*shape, learns=True, device="meta"):
    return torch.ones(shape, device=device, requires_grad=learns)


def counts(function, *tensors):
    """Forward, and backward."""
    with FlopCounterMode(display=False) as counter:
        y = function(*tensors)
        forward = counter.get_total_flops()
        (y[0] if isinstance(y, tuple) else y).sum().backward()
    return forward, counter.get_total_flops() - forward


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(
    ("ours", "theirs", "shapes"),
    [
        (ops.linear, F.linear, [(2, 5, 16), (24, 16)]),
        (ops.matmul, torch.matmul, [(3, 5, 16), (3, 16, 7)]),
        (ops.matmul, torch.matmul, [(3, 5, 16), (16, 7)]),
        (ops.conv2d, F.conv2d, [(2, 8, 9, 9), (16, 8, 3, 3)]),
    ],
)
def test_products(ours, theirs, shapes, frozen):
    tensors = make(*shapes[0]), make(*shapes[1], learns=not frozen)
    assert counts(ours, *tensors) == counts(theirs, *tensors)


def test_a_packed_weight_has_no_gradient():
    weight, product = ops.Int4Weight.quantize(make(24, 128, learns=False)), 2 * 5 * 128 * 24
    assert counts(ops.int4_linear, make(5, 128), weight) == (product, product)


def test_attention_counts_as_sdpa_does():
    product = 2 * 2 * 4 * 5 * 7 * 16
    assert counts(ops.attention, make(2, 5, 4, 16), *[make(2, 7, 2, 16)] * 2) == (2 * product, 5 * product)


def test_packed_sequences_count_alone():
    x, starts = make(7, 2, 16, device="cpu"), torch.tensor([0, 3, 7], dtype=torch.int32)
    product = 2 * 2 * (9 + 16) * 16
    attend = functools.partial(ops.attention, cu_seqlens_q=starts, cu_seqlens_k=starts)
    assert counts(attend, x, x, x) == (2 * product, 5 * product)


def test_paged_attention_counts_the_keys_that_there_are():
    cache, table = torch.ones(4, 16, 1, 16), torch.arange(4, dtype=torch.int32).view(2, 2)
    with FlopCounterMode(display=False) as counter, torch.inference_mode():
        ops.paged_attention(torch.ones(2, 1, 2, 16), cache, cache, table, torch.tensor([3, 20], dtype=torch.int32))
    assert counter.get_total_flops() == 4 * 2 * 23 * 16


@pytest.mark.parametrize(("reduction", "products"), [("mean", (3, 0)), ("none", (1, 3))])
def test_the_fused_loss_counts_each_gemm_where_it_runs(reduction, products):
    def loss(x, weight):
        return ops.linear_cross_entropy(x, weight, torch.ones(5, dtype=torch.int64, device="meta"), reduction=reduction)

    assert counts(loss, make(5, 16), make(40, 16)) == tuple(2 * 5 * 16 * 40 * each for each in products)


def test_experts_count_only_the_chosen():
    ids, forward = torch.ones(5, 2, dtype=torch.int32, device="meta"), 2 * 10 * 3 * 16 * 24
    assert counts(ops.moe, make(5, 16), make(8, 48, 16), make(8, 16, 24), make(5, 2), ids) == (forward, 2 * forward)


def test_recurrences():
    q, v, gate, product = make(1, 5, 2, 16), make(1, 5, 2, 8), make(1, 5, 2), 2 * 5 * 2 * 16 * 8
    assert counts(ops.gla, q, q, v, q) == (2 * product, 4 * product)
    assert counts(ops.gated_delta_rule, q, q, v, gate, gate) == (3 * product, 6 * product)
    assert counts(ops.ssd, v, gate, make(2), q, q) == (2 * product, 4 * product)
    assert counts(ops.causal_conv1d, make(1, 5, 16), make(16, 4)) == (2 * 80 * 4, 4 * 80 * 4)


def test_a_backward_pass_counts_after_a_warm_forward_pass():
    x, weight = make(5, 16, device="cpu"), make(24, 16, device="cpu")
    for _ in range(2):
        ops.linear(x, weight).sum().backward()
    y = ops.linear(x, weight).sum()
    with FlopCounterMode(display=False) as counter:
        y.backward()
    assert counter.get_total_flops() == 4 * 5 * 16 * 24


@pytest.mark.slow
def test_a_counter_that_is_older_than_the_op():
    code = (
        "import torch; from torch.utils.flop_counter import FlopCounterMode; from pantile import ops\n"
        "with FlopCounterMode(display=False) as counter: ops.linear(torch.ones(2, 8), torch.ones(4, 8))\n"
        "assert counter.get_total_flops() == 128"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_sparse_attention_counts_the_listed_keys_and_its_indexer_all():
    q, k, indices = make(3, 2, 16), make(9, 1, 16), torch.zeros(3, 1, 5, dtype=torch.int32, device="meta")
    found = counts(lambda q, k: ops.sparse_attention(q, k, None, indices, value_dim=8), q, k)
    assert list(found) == [2 * 30 * (16 + 8), 2 * 30 * (3 * 16 + 2 * 8)]
    with FlopCounterMode(display=False) as counter:
        ops.index_top_k(torch.ones(3, 2, 16), torch.ones(9, 16), torch.ones(3, 2), 5)
    assert counter.get_total_flops() == 2 * 3 * 2 * 9 * 17
