"""`top_k` and `sample`, beyond what the harness checks."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

import pantile as pt
from pantile import ops
from pantile.backends.protocol import CpuFunction
from pantile.ops._registry import entries
from pantile.ops.sampling import _SAMPLE, cases
from pantile.runtime import plans, replay
from pantile.runtime.inspection import compile_call, observe
from pantile.testing import accuracy, data, draws

DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def peaked():
    """Likely tokens in each group, the last of which is partly filled. Three of them tie."""
    row = np.full(300, -4, np.float32)
    row[[299, 3, 130, 4, 260, 140, 17]] = 2.5, 2, 1.5, 1, 1, 1, 0.5
    return row


@DEVICES
@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"temperature": 0.7}, range(300)),
        ({"top_k": 5}, [299, 3, 130, 4, 140]),
        ({"top_p": 0.7}, [299, 3, 130, 4, 140]),
        ({"temperature": 2.0, "top_k": 7, "top_p": 0.8, "min_p": 0.5}, [299, 3, 130]),
    ],
    ids=str,
)
def test_counts_of_each_token(options, kept, device):
    count = 1_000_000 if device == "cuda" else 60 if "top_k" in options else 400
    expected = count * cases.sample_reference(peaked().astype(np.float64), **options)
    assert set(np.flatnonzero(expected)) == set(kept)
    ids = ops.sample(torch.tensor(peaked(), device=device).expand(count, -1), **options, seed=7)
    found = np.bincount(ids.cpu().numpy(), minlength=300)
    assert not found[expected == 0].any()
    common = expected >= 5
    found, expected = (np.append(x[common], x[~common].sum()) for x in (found, expected))
    found, expected = found[expected > 0], expected[expected > 0]
    assert ((found - expected) ** 2 / expected).sum() < draws.chi_squared_bound(len(found) - 1)


def test_the_reference_is_that_of_transformers():
    generation = pytest.importorskip("transformers.generation")
    logits = 3 * torch.randn(20, 500, dtype=torch.float64)
    for temperature, k, top_p, min_p in [(0.7, 40, 0.9, 0.01), (1.5, 500, 0.5, 0.0), (1.0, 9, 1.0, 0.3)]:
        warpers = generation.LogitsProcessorList(
            [
                generation.TemperatureLogitsWarper(temperature),
                generation.TopKLogitsWarper(k),
                generation.TopPLogitsWarper(top_p),
                generation.MinPLogitsWarper(min_p),
            ]
        )
        ours = cases.sample_baseline(logits, temperature=temperature, top_k=k, top_p=top_p, min_p=min_p)
        torch.testing.assert_close(ours, warpers(None, logits).softmax(-1))


@pytest.mark.parametrize(
    ("wrong", "failing"),
    [({}, []), ({"min_p": 0}, ["ids that cannot be drawn"]), ({"temperature": 0.4}, ["chi-squared by probability"])],
)
def test_the_harness_sees_wrong_draws(wrong, failing):
    (entry,) = entries(["sample"])
    faulty = replace(entry, function=lambda logits, **options: ops.sample(logits, **(options | wrong)))
    tensors = data.make_inputs(entry.shaped(200, 12), None)
    assert [each.name for each in accuracy.measure(faulty, tensors, {"min_p": 0.02}) if not each.passed] == failing


@DEVICES
@pytest.mark.parametrize("options", [{}, {"temperature": 0}, {"top_k": 2, "top_p": 0.99, "min_p": 0.001}], ids=str)
def test_certain_and_hopeless_rows(options, device):
    assert not ops.sample(torch.tensor([0.0, -1000], device=device).expand(50, 2), **options, seed=3).any()
    rows = [[math.nan] * 3, [-math.inf] * 3, [1, math.inf, math.inf], [9, 1, math.nan], [-math.inf, -3e38, -math.inf]]
    assert ops.sample(torch.tensor(rows, device=device), **options, seed=3).tolist() == [0, 0, 1, 2, 1]


def test_options_at_and_beyond_their_ends():
    logits = np.tile(np.float32([-math.inf, 1, 3, 2]), (30, 1))
    argmax = {"temperature": [1e-45, -1, math.nan], "top_p": [0, -1], "min_p": [1, 2]}
    for name, values in argmax.items():
        assert set(ops.sample(logits, **{name: np.resize(np.float32(values), 30)}, seed=0)) == {2}, name
    assert set(ops.sample(logits, temperature=math.inf, top_k=2**40, seed=0)) == {1, 2, 3}


@DEVICES
def test_seeds(device):
    logits, seeds = torch.randn(8, 700, device=device), torch.arange(8, device=device) << 32
    options = {"top_k": 300, "top_p": 0.8}
    first = ops.sample(logits, **options, seed=5)
    assert torch.equal(first, ops.sample(logits, **options, seed=torch.tensor([5], device=device).int()))
    assert (first != ops.sample(logits, **options, seed=6)).sum() > 5
    together = ops.sample(logits, **options, seed=seeds)
    assert ops.sample(logits[5], **options, seed=5 << 32) == together[5]
    assert torch.equal(ops.sample(logits[2:].flip(0), **options, seed=seeds[2:].flip(0)), together[2:].flip(0))


def test_new_numbers_compile_nothing(monkeypatch):
    monkeypatch.setattr(plans, "LIMIT", 4)
    _SAMPLE.forget()
    logits = np.zeros((1, 128), np.float32)
    with pt.simulate("sm_90a"), observe() as launches:
        for seed in (0, -1, 2**62):
            ops.sample(logits, seed=seed)
        assert len(_SAMPLE._forwards._table) == 1
        for i in range(8):
            ops.sample(logits, temperature=i / 4, top_k=i - 1, top_p=i / 7, min_p=i / 9, seed=i)
    assert len(set(launches)) == 2
    assert len(_SAMPLE._forwards._table) <= 4


def test_a_row_is_treated_alike_in_any_batch():
    first, second = (
        [k.source for k in compile_call(ops.sample, pt.TensorSpec((rows, 1024), pt.bfloat16), seed=0, target="sm_90a")]
        for rows in (2, 999)
    )
    assert first == second


def test_compiled_with_numbers_and_tensors():
    def step(logits, top_p, seed):
        return ops.sample(logits, temperature=0.8, top_k=30, top_p=top_p, seed=seed)

    torch.compiler.reset()
    compiled, logits, top_p = (
        torch.compile(step, fullgraph=True, backend="aot_eager"),
        torch.randn(4, 99),
        torch.rand(4),
    )
    for seed in (1, 2):
        assert torch.equal(compiled(logits, top_p, seed), step(logits, top_p, seed))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(compiled(logits, top_p, 3), step(logits, top_p, 3))


@pytest.mark.parametrize("seed", [None, 1.5, True, 2**63, "1"])
def test_bad_seeds(seed):
    with pytest.raises((TypeError, ValueError), match="sample: seed must"):
        ops.sample(np.zeros(3, np.float32), seed=seed)


@DEVICES
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_top_k_orders_every_kind_of_value(dtype, device):
    codes = torch.cat([torch.arange(-(2**15), 2**15, 257), torch.arange(-3, 4), torch.arange(4) - 2**15])
    x = codes.to(torch.int16).view(dtype)[torch.randperm(len(codes))]
    expected = torch.tensor(cases.top_k_reference(x.double().numpy(), len(x))[1])
    for k in (1, 2, 3, 140, len(x)):
        values, indices = (y.cpu() for y in ops.top_k(x.to(device), k))
        assert torch.equal(indices, expected[:k])
        assert data.same_bits(values, x[indices])


def test_rows_with_wider_groups():
    x = np.random.default_rng(0).standard_normal(300_001).astype(np.float16)
    x[-1] = 9
    np.testing.assert_array_equal(ops.top_k(x, 70)[1], np.argsort(-x, kind="stable")[:70])
    assert ops.sample(x, top_p=0.001, seed=0) == len(x) - 1


@DEVICES
@pytest.mark.parametrize(
    ("dtype", "length"), [(torch.bfloat16, 140_001), (torch.float16, 16_500), (torch.float32, 16_500)], ids=str
)
def test_a_large_k_cuts_ties_across_programs(dtype, length, device):
    x = torch.randn(5, length, generator=torch.Generator().manual_seed(0)).to(dtype)
    x[0], x[1], x[2, ::50], x[3] = -math.inf, -0.0, math.nan, -1 - x[3].abs()
    x[0, -3:], x[1, ::3], x[1, ::999], x[4, : 2 * 2048] = -5, 0.0, 1, math.inf
    expected = torch.tensor(cases.top_k_reference(x.double().numpy(), 200)[1])
    values, indices = (y.cpu() for y in ops.top_k(x.to(device), 200))
    assert torch.equal(indices, expected)
    assert data.same_bits(values, x[torch.arange(5)[:, None], indices])


@pytest.mark.parametrize(("rows", "k", "counts"), [(1, 50, False), (32, 1024, True), (4096, 200, False)])
def test_only_a_long_search_becomes_a_radix_select(rows, k, counts, monkeypatch):
    monkeypatch.setattr(replay, "load", lambda kernels, *_: [CpuFunction(lambda arguments: None)] * len(kernels))
    with pt.simulate("sm_90a"), observe() as launches:
        ops.top_k(torch.empty(128256, dtype=torch.bfloat16).expand(rows, -1), k)
    assert ("count_in_bins" in {kernel.name for kernel in launches}) == counts
