"""Attention's meaning: values worked out by hand, awkward lengths, skipped tiles, dropout and FP8."""

import contextlib
import math
from itertools import pairwise

import numpy as np
import pytest
import torch

import pantile as pt
from pantile import ops
from pantile.ops.attention import formulas
from pantile.runtime.inspection import compile_call
from pantile.testing import assert_close, check

INF = math.inf


@pytest.fixture(params=["interpreter", "simulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def machine(request):
    """The test's tensors are made, and its kernels run, there."""
    where = {"interpreter": contextlib.nullcontext, "simulator": pt.simulate, "gpu": lambda: torch.device("cuda")}
    torch.manual_seed(0)
    with where[request.param]():
        yield request.param


def inputs(m, n, *, batch=1, heads=1, size=64):
    return [torch.randn(batch, length, heads, size).bfloat16().requires_grad_() for length in (m, n, n)]


def counting(n):
    """Values in which every column of key j is j + 1."""
    return torch.arange(1.0, n + 1)[None, :, None, None].repeat(1, 1, 1, 64).bfloat16()


def with_gradients(q, k, v, grad=None, **options):
    y = ops.attention(q, k, v, **options)
    return y.detach(), *torch.autograd.grad(y, (q, k, v), torch.ones_like(y) if grad is None else grad)


def column(x):
    return x[0, :, 0, 0].tolist()


@pytest.mark.parametrize("kind", ["boolean", "additive", "mask_mod"])
def test_softmax_over_nothing(machine, kind):
    """With q = 0 a row is the mean of the values that it sees."""
    seen = (torch.arange(8)[:, None] < 4) & (torch.arange(8) < 4)
    options = {
        "boolean": {"mask": seen},
        "additive": {"mask": torch.zeros(8, 8).masked_fill(~seen, -INF)},
        "mask_mod": {"mask_mod": pt.function(lambda b, h, i, j: (i < 4) & (j < 4))},
    }[kind]
    v = counting(8).requires_grad_()
    q, k = torch.zeros_like(v).requires_grad_(), (counting(8) / 64).requires_grad_()
    y, lse = ops.attention(q, k, v, scale=1.0, return_lse=True, **options)
    dq, dk, dv = torch.autograd.grad(y, (q, k, v), torch.ones_like(y))
    assert column(y) == [2.5] * 4 + [0] * 4
    assert lse[0, 0].tolist() == pytest.approx([math.log(4)] * 4 + [-INF] * 4)
    assert column(dq) == [1.25] * 4 + [0] * 4  # the variance of 1, 2, 3, 4
    assert not dk.any()
    assert column(dv) == [1] * 4 + [0] * 4


@pytest.mark.parametrize(
    ("m", "n", "options", "expected"),
    [
        (2, 4, {"causal": True}, [2, 2.5]),
        (4, 2, {"causal": True}, [0, 0, 1, 1.5]),
        (4, 4, {"window": (1, 0)}, [1, 1.5, 2.5, 3.5]),
        (4, 4, {"window": (0, None)}, [2.5, 3, 3.5, 4]),
        (4, 4, {"window": (-1, 1)}, [1.5, 2, 2.5, 2.5]),
        (2, 5, {"window": (1, 3), "causal": True}, [3.5, 4.5]),
    ],
    ids=str,
)
def test_the_diagonal_ends_bottom_right_and_a_window_has_both_ends(m, n, options, expected):
    q, k, _ = inputs(m, n)
    assert column(ops.attention(q * 0, k, counting(n), **options)) == expected


def test_a_sink_takes_weight_and_has_a_gradient():
    q, k, _ = inputs(1, 3)
    sinks = torch.zeros(1, requires_grad=True)
    y, lse = ops.attention(q * 0, k, counting(3), sinks=sinks, return_lse=True)
    assert (column(y), lse.item()) == ([6 / 4], pytest.approx(math.log(4)))
    assert torch.autograd.grad(y[0, 0, 0, 0], sinks)[0].item() == pytest.approx(-6 / 16)  # of 6 / (3 + e^s)


def test_merging_empty_results(machine):
    """The rows: both empty, each empty in turn, and weights of 1 to 3. What an empty part holds is never used."""
    a = torch.tensor([math.nan, math.nan, 2, 2])[None, :, None, None].repeat(1, 1, 1, 8).requires_grad_()
    b = torch.tensor([math.nan, 6, math.nan, 6])[None, :, None, None].repeat(1, 1, 1, 8).requires_grad_()
    lse_a = torch.tensor([[[-INF, -INF, 5, 0]]], requires_grad=True)
    lse_b = torch.tensor([[[-INF, 7, -INF, math.log(3)]]], requires_grad=True)
    y, lse = ops.merge_attention(a, lse_a, b, lse_b)
    assert column(y) == pytest.approx([0, 6, 2, 5])
    assert lse[0, 0].tolist() == pytest.approx([-INF, 7, 5, math.log(4)])
    da, dlse_a, db, dlse_b = torch.autograd.grad(y.sum(), (a, lse_a, b, lse_b))
    assert (column(da), column(db)) == (pytest.approx([0, 0, 1, 0.25]), pytest.approx([0, 1, 0, 0.75]))
    assert dlse_b[0, 0].tolist() == (-dlse_a)[0, 0].tolist() == pytest.approx([0, 0, 0, 8 * 4 * 0.25 * 0.75])


@pytest.mark.parametrize("cut", [0, 13])
def test_attention_in_two_parts_merges_into_the_whole(cut):
    def in_parts(q, k, v):
        first = ops.attention(q, k[:, :cut], v[:, :cut], return_lse=True)
        return ops.merge_attention(*first, *ops.attention(q, k[:, cut:], v[:, cut:], return_lse=True))

    tensors = [x.detach().float().requires_grad_() for x in inputs(9, 30, heads=2)]
    check(in_parts, lambda *qkv: formulas.baseline(*qkv, return_lse=True), *tensors)


def test_every_pair_of_awkward_lengths(machine):
    lengths = (0, 1, 63, 129) if machine == "simulator" else (0, 1, 2, 63, 127, 128, 129, 513)
    for m in lengths:
        for n in lengths:
            found = check(ops.attention, formulas.baseline, *inputs(m, n), causal=True)
            assert len(found) == 4, (m, n)


@pytest.mark.parametrize(("n", "options"), [(1, {}), (5, {"window": (0, 0)})])
def test_the_score_of_an_only_key_has_no_gradient(n, options):
    _, dq, dk, dv = with_gradients(*inputs(5, n), **options)
    assert not dq.any()
    assert not dk.any()
    assert column(dv) == [5 / n] * n


def test_float32_gradients_of_short_rows_keep_the_rule():
    """Most of a short row's `dp - delta` cancels, which shows any rounding that the two do not share."""
    for seed in range(6):
        torch.manual_seed(seed)
        tensors = [torch.randn(2, 2, 2, 64, requires_grad=True) for _ in range(3)]
        with pt.simulate():
            assert len(check(ops.attention, formulas.baseline, *tensors, causal=True)) == 4


@pytest.mark.parametrize("size", range(8, 257, 8))
@pytest.mark.slow
def test_every_head_size(machine, size):
    assert len(check(ops.attention, formulas.baseline, *inputs(70, 140, size=size), causal=True)) == 4


HALVES = {
    "causal": lambda half: {"causal": True},
    "window": lambda half: {"window": (None, 0)},
    "mask": lambda half: {"mask": torch.ones(2 * half, 2 * half, dtype=torch.bool).tril()},
    "mask_mod": lambda half: {"mask_mod": pt.function(lambda b, h, i, j: j <= i)},
}


@pytest.mark.parametrize("kind", HALVES)
def test_hidden_tiles_are_never_multiplied(machine, kind):
    """A tile that is masked and not skipped multiplies its weights of 0 by NaN, as the additive mask's result shows."""
    half = 512 if machine == "interpreter" else 128  # a multiple of every tile
    q, k, v = inputs(2 * half, 2 * half)
    options, early, late = HALVES[kind](half) | {"deterministic": True}, slice(half), slice(half, None)
    y, dq, dk, dv = with_gradients(q, k, v, **options)

    grad = torch.ones_like(y)
    grad[:, early] = math.nan
    *_, late_dk, late_dv = with_gradients(q, k, v, grad, **options)
    assert torch.equal(late_dk[:, late], dk[:, late])
    assert torch.equal(late_dv[:, late], dv[:, late])

    v.detach()[:, late] = math.nan
    early_y, early_dq, *_ = with_gradients(q, k, v, **options)
    assert torch.equal(early_y[:, early], y[:, early])
    assert torch.equal(early_dq[:, early], dq[:, early])
    if kind == "mask":
        additive = torch.zeros(2 * half, 2 * half).masked_fill(~options["mask"], -INF)
        assert ops.attention(q, k, v, mask=additive)[:, early].isnan().all()


def test_tiles_behind_a_window_are_never_multiplied(machine):
    tile = 512 if machine == "interpreter" else 128
    q, k, v = (x.detach() for x in inputs(tile, 3 * tile))
    y = ops.attention(q, k, v, window=(5, 0))
    v[:, :tile] = math.nan
    assert torch.equal(ops.attention(q, k, v, window=(5, 0)), y)


def weights_after_dropout(**options):
    """With q = 0 and v the identity, the output is the matrix of weights."""
    v = torch.eye(64)[None, :, None].repeat(2, 1, 2, 1).bfloat16().requires_grad_()
    return ops.attention(torch.zeros_like(v), v.detach(), v, **options), v


def test_dropout_drops_its_share_and_scales_the_rest(machine):
    y, v = weights_after_dropout(dropout_p=0.75, seed=3)
    assert set(y.unique().tolist()) == {0, 4 / 64}
    kept = (y != 0).transpose(1, 2).flatten(0, 1).float()
    assert (kept.mean((1, 2)) - 0.25).abs().max() < 4 * math.sqrt(0.25 * 0.75 / 64**2)
    assert len(kept.unique(dim=0)) == 4  # each sequence and head has its own
    (dv,) = torch.autograd.grad(y, v, torch.ones_like(y))
    assert torch.equal(dv[..., 0], y.sum(1).mT)  # the backward pass dropped the same ones


def test_dropout_follows_its_seed_or_else_the_generator():
    def draw(**seed):
        return weights_after_dropout(dropout_p=0.5, **seed)[0]

    assert torch.equal(draw(seed=1), draw(seed=torch.tensor([1])))
    assert torch.equal(draw(seed=1), draw(seed=torch.tensor(1, dtype=torch.int32)))
    assert not torch.equal(draw(seed=1), draw(seed=2))
    assert not torch.equal(draw(seed=1), draw(seed=1 + (1 << 32)))
    torch.manual_seed(0)
    first, second = draw(), draw()
    torch.manual_seed(0)
    assert torch.equal(draw(), first)
    assert not torch.equal(first, second)


def test_dropout_of_nothing_and_of_everything():
    q, k, v = inputs(5, 7)
    assert torch.equal(ops.attention(q, k, v, dropout_p=0.0, seed=1), ops.attention(q, k, v))
    assert not any(x.any() for x in with_gradients(q, k, v, dropout_p=1.0))


def test_a_deterministic_backward_gives_the_same_bits_in_every_order():
    torch.manual_seed(0)
    q, k, v = (x.detach().float().requires_grad_() for x in inputs(16, 390, size=16))

    def orders(**options):
        found = set()
        for seed in range(3):
            with pt.simulate(seed=seed):
                found.add(b"".join(x.numpy().tobytes() for x in with_gradients(q, k, v, **options)))
        return len(found)

    assert orders(deterministic=True) == 1 < orders()
    torch.use_deterministic_algorithms(True)
    try:
        assert orders() == 1
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.gpu
def test_a_deterministic_backward_gives_the_same_bits_on_a_gpu():
    with torch.device("cuda"):
        tensors = inputs(4096, 4096, heads=4, size=128)
    first, *others = (with_gradients(*tensors, causal=True, deterministic=True) for _ in range(4))
    assert all(torch.equal(a, b) for other in others for a, b in zip(first, other))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_fp8_inputs_are_multiplied_by_their_scales(machine, dtype):
    q, k, v = ((8 * x.detach()).to(dtype) for x in inputs(20, 140, heads=2))
    scales = torch.tensor([0.125, 0.25]), torch.tensor(0.0625), torch.tensor([[2.0, 0.5]])
    y = ops.attention(q, k, v, causal=True, **dict(zip(("q_scale", "k_scale", "v_scale"), scales)))
    real = [x.double() * scale.reshape(-1, 1) for x, scale in zip((q, k, v), scales)]
    exact, plain = (formulas.baseline(*(x.to(to) for x in real), causal=True) for to in (torch.float64, y.dtype))
    assert y.dtype == torch.bfloat16
    assert_close(y, exact, baseline=plain)


def test_fp8_has_no_gradients():
    q = torch.ones(1, 2, 1, 16).to(torch.float8_e4m3fn).requires_grad_()
    with pytest.raises(TypeError, match="FP8 inputs have no gradients"):
        ops.attention(q, q, q).sum().backward()


def test_varlen_sequences_are_each_attended_alone(machine):
    """One plan serves every cut of the tokens, so the host has not read where they start."""
    q, k, v = (x.detach() for x in inputs(140, 140))
    starts = torch.zeros(4, dtype=torch.int32)
    for cuts in ([0, 1, 1, 140], [0, 130, 135, 138]):
        starts.copy_(torch.tensor(cuts))
        y = ops.attention(q[0], k[0], v[0], causal=True, cu_seqlens_q=starts, cu_seqlens_k=starts)
        alone = [ops.attention(*(x[:, a:b] for x in (q, k, v)), causal=True)[0] for a, b in pairwise(cuts)]
        assert_close(y[: cuts[-1]], torch.cat(alone))
        assert not y[cuts[-1] :].any()


@pytest.mark.parametrize("name", ["cu_seqlens_q", "cu_seqlens_k"])
@pytest.mark.parametrize("cuts", [[0, 5, 3, 8], [0, 3, 5, 9], [-1, 3, 5, 8]], ids=str)
def test_offsets_that_fall_or_leave_the_tokens_are_refused(name, cuts):
    q, k, v = (x.detach()[0] for x in inputs(8, 8))
    starts = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), torch.tensor([0, 3, 5, 8])) | {name: torch.tensor(cuts)}
    with pytest.raises(ValueError, match=f"attention: {name} must never fall"):
        ops.attention(q, k, v, **starts)


def test_varlen_sequences_are_planned_with_no_data():
    x, starts = pt.TensorSpec((300, 2, 64), pt.bfloat16), pt.TensorSpec((5,), pt.int32)
    options = {"causal": True, "cu_seqlens_q": starts, "cu_seqlens_k": starts}
    kernels = compile_call(ops.attention, x, x, x, target="sm_90a", backward=True, **options)
    assert {"attention", "attention_backward"} <= {kernel.name for kernel in kernels}


@pytest.mark.gpu
def test_a_graph_of_varlen_sequences_follows_new_starts():
    with torch.device("cuda"):
        q, k, v = (x.detach()[0] for x in inputs(700, 700, heads=2))
        starts = torch.tensor([0, 300, 301, 700], dtype=torch.int32)

    def call():
        return ops.attention(q, k, v, causal=True, cu_seqlens_q=starts, cu_seqlens_k=starts)

    before, graph = call(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = call()
    starts.copy_(torch.tensor([0, 0, 555, 690]))
    graph.replay()
    assert torch.equal(y, call())
    assert not torch.equal(y, before)


def test_numpy_arrays_give_numpy_arrays():
    q, k, v = (x.detach().float() for x in inputs(5, 7))
    options = {"causal": True, "dropout_p": 0.5, "seed": 1}
    y = ops.attention(q.numpy(), k.numpy(), v.numpy(), **options)
    assert isinstance(y, np.ndarray)
    np.testing.assert_array_equal(y, ops.attention(q, k, v, **options))


@pytest.mark.gpu
def test_memory_grows_linearly_up_to_128k_tokens(capsys):
    def beyond(run):
        """The results, and the most bytes held beside them and what there was before."""
        torch.cuda.reset_peak_memory_stats()
        before, results = torch.cuda.memory_allocated(), run()
        return results, torch.cuda.max_memory_allocated() - before - sum(x.nbytes for x in results)

    def measure(tokens):
        q, k, v, grad = torch.randn(4, 1, tokens, heads, size, dtype=torch.bfloat16, device="cuda")
        leaves = [x.requires_grad_() for x in (q, k, v)]
        (y,), forward = beyond(lambda: [ops.attention(*leaves, causal=True)])
        gradients, backward = beyond(lambda: torch.autograd.grad(y, leaves, grad))
        assert all(x.isfinite().all() for x in gradients)
        last = q.detach()[:, -2:], k.detach(), v.detach()
        exact = formulas.baseline(*(x.double() for x in last), causal=True)
        assert_close(y.detach()[:, -2:], exact, baseline=formulas.baseline(*last, causal=True))
        return forward, backward

    heads, size = 4, 128
    found = {tokens: measure(tokens) for tokens in (1 << 14, 1 << 15, 1 << 16, 1 << 17)}
    with capsys.disabled():
        print(f"\nCausal attention, {heads} heads of {size}: MiB beyond inputs and outputs")
        for tokens, (forward, backward) in found.items():
            print(f"{tokens:7} tokens: forward {forward / 2**20:6.2f}, backward {backward / 2**20:7.2f}")
    for tokens, (forward, backward) in found.items():
        rows, rounding = tokens * heads, 4 << 20  # PyTorch's allocator hands out up to 1 MiB more than a tensor needs
        assert forward <= 8 * rows + rounding  # each row's maximum and sum
        assert backward <= 4 * rows * (size + 3) + 2 * rounding  # the sum for dq, and three numbers a row


@pytest.mark.parametrize("seed", [None, 3])
def test_dropout_compiles_without_data(seed):
    x = pt.TensorSpec((1, 128, 1, 64), pt.bfloat16)
    (kernel,) = compile_call(ops.attention, x, x, x, dropout_p=0.1, seed=seed, target="sm_90a")
    assert "seed" in kernel.program.tensors


@pytest.mark.slow
@pytest.mark.parametrize("masked", [False, True])
def test_the_widest_heads_have_deterministic_gradients_on_an_a100(masked):
    options = {"deterministic": True, "mask": torch.randn(70, 140).bfloat16() if masked else None}
    with pt.simulate("sm_80"):
        assert len(check(ops.attention, formulas.baseline, *inputs(70, 140, size=256), **options)) == 4
