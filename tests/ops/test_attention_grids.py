"""Attention with few queries or few programs: packed heads, short tiles, splits, and the order of long grids."""

import contextlib
from dataclasses import replace

import pytest
import torch

import pantile as pt
from pantile import ops, targets
from pantile.runtime.inspection import observe

SLOWLY = pytest.mark.slow


@pytest.fixture(params=["simulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    torch.manual_seed(0)
    return "cpu" if request.param == "simulator" else "cuda"


def inputs(m, n, heads, groups, size=64, dtype=torch.bfloat16):
    shapes = (m, heads), (n, groups), (n, groups), (m, heads)
    return [torch.randn(1, length, count, size).to(dtype) for length, count in shapes]


def results(tensors, device, dtype=None, backward=True, **options):
    *qkv, grad = (x.to(device, dtype).requires_grad_(backward) for x in tensors)
    options = {name: x.to(device) if torch.is_tensor(x) else x for name, x in options.items()}
    y, lse = ops.attention(*qkv, return_lse=True, **options)
    return [x.detach().cpu().float() for x in (y, lse, *(torch.autograd.grad(y, qkv, grad) if backward else ()))]


def launched(tensors, device, multiprocessors=132, **options):
    """The schedule of each kernel, after checking the call against the interpreter's in float32."""
    target = replace(targets.find("sm_90a"), multiprocessors=multiprocessors)
    with pt.simulate(target) if device == "cpu" else contextlib.nullcontext(), observe() as kernels:
        found = results(tensors, device, **options)
    bound = 2e-6 if tensors[0].dtype is torch.float32 else 6e-3
    for ours, true in zip(found, results(tensors, "cpu", torch.float32, **options), strict=True):
        assert (ours - true).norm() <= bound * true.norm()
    return {kernel.name: kernel.schedule for kernel in kernels}


@pytest.mark.parametrize(
    ("m", "heads", "options"),
    [
        (3, 3, {"causal": True, "sinks": torch.arange(3.0)}),
        (40, 7, {"window": (300, 5), "softcap": 2.0}),
        pytest.param(1, 16, {"scale": 1e4}, marks=SLOWLY),
    ],
)
def test_heads_that_share_keys_share_a_tile_and_the_keys_are_split(device, m, heads, options):
    schedule = launched(inputs(m, 650, heads, 1), device, backward=False, **options)["attention"]
    assert schedule.tile["m"] * heads <= 64
    assert schedule.split["n"] > 1


@pytest.mark.parametrize(("m", "size"), [(70, 128), pytest.param(100, 104, marks=SLOWLY)])
def test_long_packed_heads_are_one_box(device, m, size):
    options = {
        "causal": size == 128,
        "sinks": torch.arange(4.0).repeat(1 if device == "cpu" else 40),
        "backward": size != 128,
    }
    heads = (4, 1) if device == "cpu" else (160, 40)
    assert launched(inputs(m, 200, *heads, size), device, multiprocessors=1, **options)["attention"].tile["m"] == 32


@pytest.mark.parametrize(
    "options",
    [
        {"alibi_slopes": torch.tensor([0.01, 0.02]), "dropout_p": 0.2, "seed": 3},
        pytest.param(
            {"mask": torch.arange(400.0).sin().masked_fill(torch.arange(400) < 200, -torch.inf)}, marks=SLOWLY
        ),
    ],
)
def test_options_that_tell_heads_apart_are_split_too(device, options):
    assert launched(inputs(5, 400, 2, 1), device, **options)["attention"].split["n"] > 1


@pytest.mark.parametrize(("m", "heads", "dim"), [(130, 4, "h"), pytest.param(1100, 1, "m", marks=SLOWLY)])
def test_a_small_backward_grid_is_split(device, m, heads, dim):
    assert launched(inputs(m, 130, heads, 1), device, window=(None, m))["attention_backward"].split[dim] > 1


def test_persistent_blocks_take_one_program_after_another(device):
    schedules = launched(inputs(10, 400, 2, 1), device, multiprocessors=1)
    assert schedules["attention_backward"].persistent or device == "cuda"


def test_wide_heads_sum_dq_in_a_kernel_of_its_own(device):
    assert "attention_backward_queries" in launched(inputs(70, 70, 1, 1, 160), device, causal=True)


@pytest.mark.parametrize("masked", [False, pytest.param(True, marks=SLOWLY)])
def test_float32_on_tensor_cores_gives_both_passes_the_same_scores(device, masked):
    """The backward pass makes them transposed. One ulp's difference in a huge score would lose all of its weight."""
    q, k, v, grad = inputs(40, 70, 1, 1, 32, torch.float32)
    options = {"mask": torch.rand(40, 70) < 0.8} if masked else {}
    schedules = launched([q * 2**20, k * 2**20, v, grad], device, **options)
    assert all(schedules[name].emulate for name in ("attention", "attention_refine", "attention_backward"))


def test_float32_follows_the_setting_for_tf32(device):
    q, k, _, grad = inputs(20, 1, 1, 1, 32, torch.float32)
    tensors = q, k, torch.full_like(k, 1 + 2**-11 + 2**-12), grad
    before = torch.backends.cuda.matmul.fp32_precision
    try:
        for name, expected in (("tf32", 1 + 2**-10), ("ieee", 1 + 2**-11 + 2**-12)):
            torch.backends.cuda.matmul.fp32_precision = name
            with pt.simulate("sm_90a") if device == "cpu" else contextlib.nullcontext():
                assert (results(tensors, device, backward=False)[0] - expected).abs().max() < 2**-21
    finally:
        torch.backends.cuda.matmul.fp32_precision = before
