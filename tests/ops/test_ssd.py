"""Mamba-2's scan: worked values, states by slot, segments, shared heads, and what reaches memory."""

import contextlib
import math
from dataclasses import replace

import numpy as np
import pytest
import torch

import pantile as pt
from pantile import host, ops
from pantile.ops._registry import entries
from pantile.ops.ssd import cases, formulas, schedules
from pantile.runtime.inspection import observe
from pantile.runtime.operator import REGISTRY
from pantile.targets import TARGETS
from pantile.testing.accuracy import measure
from pantile.testing.data import make_inputs

each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def arguments(case, device="cpu"):
    return make_inputs(case, device) | case.options


@pytest.fixture
def force(monkeypatch):
    """Only long sequences on a large GPU are cut up, so the counts are forced."""

    def forget():
        for key in ("ssd", "ssd_in_place"):
            REGISTRY[key].forget()

    forget()
    yield lambda name, count: monkeypatch.setattr(schedules, name, lambda *_: count)
    forget()


@pytest.mark.parametrize("module", [ops, formulas], ids=["operator", "formula"])
@pytest.mark.parametrize("lead", [0, 62], ids=["recurrent", "across chunks"])
def test_worked_values(lead, module):
    """Three tokens after `lead` tokens of zeros, with steps of 1, 2 and 1 once biased and clamped. 1 halves."""

    def placed(rows):
        x = np.array(rows, np.float32)
        return np.pad(x, [(lead, 0), *[(0, 0)] * (x.ndim - 1)])[None, :, None]

    x, dt, A = placed([[4], [1], [2]]), placed([0.5, 7, -3]), np.float32([math.log(0.5)])
    B, C = placed([[1, 0], [1, 1], [0, 3]]), placed([[1, 10]] * 3)
    options = {"D": np.float32([100]), "dt_bias": np.float32([0.5]), "dt_limit": (1, 2), "output_final_state": True}
    y, state = module.ssd(x, dt, A, B, C, **options)
    np.testing.assert_allclose(y[0, lead:, 0, 0], [404, 123, 271.5], rtol=1e-6)
    np.testing.assert_allclose(state[0, 0], [[1.5], [7]], rtol=1e-6)


@each_device
@pytest.mark.parametrize(("lengths", "segments"), [([1, 2, 0, 1], 1), ([70, 3, 0, 130], 1), ([70, 3, 0, 130], 3)])
def test_states_by_slot_are_updated_in_place(lengths, segments, device, force):
    force("segments", segments)
    given = arguments(cases._case(lengths, (4, 2), (8, 16), dtype=pt.float32), device)
    cache, slots = torch.randn(6, 4, 8, 16, device=device).mT, torch.tensor([4, -1, 2, 0], device=device)
    first = cache[slots] * (slots >= 0)[:, None, None, None]
    expected, last = formulas.ssd(**given, initial_state=first, output_final_state=True)
    after = cache.index_copy(0, slots[slots >= 0], last[slots >= 0])
    y, returned = ops.ssd(**given, state_cache=cache, slots=slots)
    assert returned is cache
    torch.testing.assert_close([y, cache], [expected, after])


def test_without_slots_each_sequence_has_its_own_under_jax_too():
    jax = pytest.importorskip("jax")
    given, cache = arguments(cases._case((2, 1), (2, 1), (8, 1), dtype=pt.float32)), torch.randn(2, 2, 1, 8)
    expected = formulas.ssd(**given, initial_state=cache, output_final_state=True)
    arrays = {name: jax.numpy.asarray(x) if torch.is_tensor(x) else x for name, x in given.items()}
    found = ops.ssd(**arrays, state_cache=jax.numpy.asarray(cache))
    torch.testing.assert_close([torch.tensor(np.asarray(x)) for x in found], list(expected))
    torch.testing.assert_close(ops.ssd(**given, state_cache=cache), expected)


@pytest.mark.parametrize("slot", [3, -2, 2**32])
@pytest.mark.parametrize("place", [contextlib.nullcontext, lambda: pt.simulate("sm_90a")], ids=["cpu", "simulated"])
def test_a_slot_out_of_range_raises_and_writes_nothing(slot, place):
    given, cache = arguments(cases._case((1, 1), (1, 1), (8, 8))), torch.zeros(3, 1, 8, 8)
    with pytest.raises(pt.CheckError, match="ssd: slots"), place():
        ops.ssd(**given, state_cache=cache, slots=torch.tensor([slot]))
    assert not cache.any()


@pytest.mark.parametrize(
    ("name", "bad"),
    [
        ("state_cache", {"state_cache": torch.zeros(3, 2, 16, 8)}),
        ("state_cache", {"state_cache": torch.zeros(3, 2, 8, 16), "slots": torch.tensor([0, 1])}),
        ("slots", {"state_cache": torch.zeros(3, 2, 16, 8), "slots": torch.tensor([0])}),
        ("slots", {"state_cache": torch.zeros(3, 2, 16, 8), "slots": torch.zeros(2)}),
        ("dt_limit", {"dt_limit": 0.5}),
        ("dt_limit", {"dt_limit": (0.0, math.nan)}),
    ],
)
def test_bad_arguments_are_named(name, bad):
    with pytest.raises((TypeError, ValueError), match=name):
        ops.ssd(**arguments(cases._case((2, 1), (2, 1), (8, 16))), **bad)


@each_device
@pytest.mark.parametrize("tokens", [(2, 130), [200, 0, 70]], ids=str)
def test_segments_and_shared_heads(tokens, device, force):
    force("segments", 3)
    force("shares", 2)
    case = cases._case(tokens, (10, 2), (8, 16), initial=True, final=True)
    with observe() as launches:
        comparisons = measure(*entries(["ssd"]), make_inputs(case, device), case.options, backward=True)
    assert [str(each) for each in comparisons if not each.passed] == []
    assert [kernel.name for kernel in launches].count("summarise") == 3


@pytest.mark.slow
def test_segments_and_shared_heads_in_the_simulator(force):
    force("segments", 3)
    force("shares", 2)
    case = cases._case([200, 0, 70], (5, 1), initial=True, final=True)
    with pt.simulate(replace(TARGETS["sm_90a"], multiprocessors=2)):
        comparisons = measure(*entries(["ssd"]), make_inputs(case, "cpu"), case.options, backward=True)
    assert [str(each) for each in comparisons if not each.passed] == []


@pytest.mark.slow
def test_a_models_layer_takes_few_launches_and_spills_nothing():
    case = cases._case((4, 4096), (128, 8))
    specs = {name: pt.TensorSpec(x.shape, x.dtype or case.dtype) for name, x in case.specs.items()}
    kernels = host.compile_call(ops.ssd, **specs, **case.options, target="sm_90a", backward=True)
    backward = ["make_factors", "sweep", "sweep", "chunk_gradients", "step_gradients", "sum_rows"]
    assert [kernel.name for kernel in kernels] == ["make_factors", "sweep", *backward]
    assert [(kernel.resources.spill_bytes, kernel.resources.notices) for kernel in kernels] == [(0, ())] * 8
    assert all(2 * (kernel.resources.shared_bytes + 1024) <= 228 << 10 for kernel in kernels if kernel.name == "sweep")


@each_device
def test_a_float32_state_under_a_sum(device):
    """With gradients of 1, plain PyTorch rounds nothing on its way to the state's gradient."""
    case = cases._case((1, 72), (2, 1), (16, 16), initial=True, final=True)
    found = measure(*entries(["ssd"]), make_inputs(case, device), case.options, True, torch.ones_like)
    assert [str(each) for each in found if not each.passed] == []
