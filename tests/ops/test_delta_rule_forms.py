"""The delta rule with a gate for each channel (KDA), with gates from `A_log`, and on a cache of states."""

import math

import numpy as np
import pytest
import torch

import pantile as pt
from pantile import host, ops
from pantile.ops._registry import entries
from pantile.ops.linear_attention import cases, formulas, sizes
from pantile.runtime.inspection import forget_plans
from pantile.testing.accuracy import evaluate, measure, output_gradients
from pantile.testing.data import make_inputs

each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
each_form = pytest.mark.parametrize("make", [cases._delta, cases._kda], ids=["by head", "by channel"])
STATES = {"initial": True, "final": True}


def assert_within_the_rule(tensors, backward=True, **options):
    found = measure(*entries(["gated_delta_rule"]), tensors, options, backward=backward)
    assert [str(each) for each in found if not each.passed] == []


@pytest.mark.parametrize("module", [ops, formulas], ids=["operator", "formula"])
@pytest.mark.parametrize("lead", [0, 63], ids=["recurrent", "across chunks"])
def test_worked_values(lead, module):
    """The state goes from (1, 0) to (0.5, 0), then by 1.75 to (2.25, 1.75), and then from (0, 0.4375) to (0, 1)."""

    def placed(rows):
        x = torch.tensor(rows, dtype=torch.float16)
        return torch.nn.functional.pad(x, (0, 8 - x.shape[1], lead, 0))[None, :, None]

    q, k, v = placed([[1, 10]] * 3), placed([[1, 0], [1, 1], [0, 1]]), placed([[2], [4], [1]])
    g, beta = (1 - placed([[0, 0], [0.5, 0], [1, 0.75]]).float()).log(), placed([[0.5], [0.5], [1]])[..., 0]
    o, state = module.gated_delta_rule(q, k, v, g, beta, scale=1.0, output_final_state=True)
    torch.testing.assert_close(o, placed([[1], [19.75], [10]]))
    torch.testing.assert_close(state[0, 0, :2, 0], torch.tensor([0.0, 1]), rtol=1e-3, atol=1e-3)


@each_device
@pytest.mark.parametrize(
    ("gate", "initial"), [*((gate, False) for gate in (-0.5, -3, -6, -12, -24, -50, -90)), (-6, True)]
)
def test_steep_channels_beside_faint_ones(gate, initial, device):
    """Each of these gates takes one more level than the last."""
    tensors = make_inputs(cases._kda((1, 70), 1, (16, 16), "faint decay", initial=initial), device)
    tensors["g"][..., ::3] = gate
    assert_within_the_rule(tensors, output_final_state=True)


@each_device
@pytest.mark.parametrize("power", [-70, 70])
def test_a_level_leaves_room_for_the_inputs(power, device):
    """Half a chunk decays by 2^-92, which alone would fit in one level."""
    tensors = make_inputs(cases._kda((1, 64), 1, (16, 16), "no decay"), device)
    tensors["g"] -= 2
    tensors["q"] *= 2.0**power
    assert_within_the_rule(tensors)


@each_device
def test_a_reset_has_no_gradient(device):
    tensors = make_inputs(cases._kda((1, 70), 1, (16, 16), "resets", **STATES), device)
    found = evaluate(ops.gated_delta_rule, tensors, {"output_final_state": True}, output_gradients)["gradient of g"]
    resets = tensors["g"].isinf()
    assert resets.any() and not found[resets].any() and found.isfinite().all()


@each_device
@each_form
@pytest.mark.parametrize("rate", [0.01, 1.95])
def test_one_key(rate, make, device):
    case = make((1, 128), 1, (32, 32), "faint decay", keys="equal", rate=rate, gate_dtype=pt.float32, **STATES)
    assert_within_the_rule(make_inputs(case, device), **case.options)


@pytest.fixture
def in_three_segments(monkeypatch):
    forget_plans()
    monkeypatch.setattr(sizes, "segments", lambda *_: 3)
    yield
    forget_plans()


@each_device
@pytest.mark.usefixtures("in_three_segments")
def test_a_state_that_moves_between_channels_is_not_forgotten(device):
    """In each chunk both channels decay totally, but only while a reflection has moved the state to the other."""
    tensors = make_inputs(cases._kda((1, 192), 1, (8, 8), "no decay", initial=True), device)
    tensors["beta"][:], tensors["k"][:], tensors["g"][..., 2:] = 0, 0, -math.inf
    tensors["k"][..., 0], tensors["k"][..., 1], tensors["v"][:] = 1, -1, 0
    tensors["g"][:, 10::64, :, 1], tensors["beta"][:, 20::64] = -math.inf, 1
    tensors["g"][:, 30::64, :, 0], tensors["beta"][:, 40::64] = -math.inf, 1
    _, state = ops.gated_delta_rule(**tensors, output_final_state=True)
    torch.testing.assert_close(state[0, 0, 0], tensors["initial_state"][0, 0, 0], rtol=0.02, atol=0.02)


@each_device
@pytest.mark.usefixtures("in_three_segments")
@pytest.mark.slow
def test_segments(device):
    """The first head forgets, and the second has one ill-conditioned chunk."""
    case = cases._kda([330, 20], 2, (16, 16), padding=(3, 2), final=True)
    tensors = make_inputs(case, device)
    tensors["g"][:, 100::120, 0], tensors["k"][:, 70:130, 1] = -math.inf, tensors["k"][:, 70:71, 1].clone()
    assert_within_the_rule(tensors, **case.options)


@each_device
@each_form
@pytest.mark.slow
def test_padding_does_not_reach_the_gradients_of_the_gates_parameters(make, device):
    case = make([9, 11], 2, (8, 8), raw=True, padding=(2, 3))
    tensors = make_inputs(case, device)
    clean = evaluate(entries(["gated_delta_rule"])[0].function, tensors, {}, output_gradients)
    tensors["g"][:, :2] = tensors["g"][:, -3:] = math.nan
    dirty = evaluate(entries(["gated_delta_rule"])[0].function, tensors, {}, output_gradients)
    assert clean["gradient of A_log"].all()
    torch.testing.assert_close(dirty, clean, rtol=0, atol=0)


@each_device
@each_form
@pytest.mark.parametrize("lengths", [[1, 1, 1], [20, 0, 7]], ids=["decoding", "prefill"])
def test_states_by_slot(lengths, make, device):
    tensors = make_inputs(make(lengths, 1, (16, 8), group=2, raw=True), device)
    cache, slots = torch.randn(5, 2, 8, 16, device=device).bfloat16().mT, torch.tensor([3, 0, -1], device=device)
    expected, first = cache.clone(), cache[slots] * (slots >= 0)[:, None, None, None]
    o, last = ops.gated_delta_rule(**tensors, initial_state=first, output_final_state=True)
    expected[slots[:2]] = last[:2].bfloat16()
    found, same = ops.gated_delta_rule(**tensors, state_cache=cache, slots=slots)
    assert same is cache and torch.equal(cache, expected) and torch.equal(found, o)


@pytest.mark.slow
def test_a_compiled_call_writes_the_cache():
    tensors, cache = make_inputs(cases._kda((2, 1), 1, (8, 8)), "cpu"), torch.randn(2, 1, 8, 8)
    o, last = ops.gated_delta_rule(**tensors, initial_state=cache, output_final_state=True)
    found, _ = torch.compile(ops.gated_delta_rule, fullgraph=True, backend="aot_eager")(**tensors, state_cache=cache)
    assert torch.equal(found, o) and torch.equal(cache, last)


@pytest.mark.slow
def test_jax_gets_a_new_cache():
    jax = pytest.importorskip("jax")
    tensors = make_inputs(cases._kda((2, 1), 1, (8, 8), dtype=pt.float32), None)
    cache = np.ones((2, 1, 8, 8), np.float32)
    expected = ops.gated_delta_rule(**tensors, initial_state=cache, output_final_state=True)
    with jax.default_device(jax.devices("cpu")[0]):
        found = jax.jit(ops.gated_delta_rule)(**tensors, state_cache=cache)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("argument", "bad"),
    [
        ("slots", {"slots": torch.tensor([0, 3])}),
        ("slots", {"slots": torch.tensor([0, -2])}),
        ("slots", {"slots": torch.tensor([0])}),
        ("slots", {"slots": torch.zeros(2)}),
        ("slots", {"state_cache": None}),
        ("state_cache", {"slots": None}),
        ("state_cache", {"state_cache": torch.zeros(3, 1, 8, 16)}),
        ("state_cache", {"output_final_state": True}),
        ("state_cache", {"initial_state": torch.zeros(2, 1, 8, 8)}),
    ],
)
def test_bad_caches_are_refused(argument, bad):
    given = {"state_cache": torch.zeros(3, 1, 8, 8), "slots": torch.tensor([2, 0])} | bad
    with pytest.raises((TypeError, ValueError), match=f"gated_delta_rule: .*{argument}"):
        ops.gated_delta_rule(**make_inputs(cases._kda((2, 1), 1, (8, 8)), "cpu"), **given)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_80", "sm_86", "sm_90a", "gfx942", "gfx1100"])
def test_the_widest_heads_compile(target):
    tensors = make_inputs(cases._kda((1, 130), 1, (256, 256), raw=True, initial=True), "cpu")
    assert host.compile_call(ops.gated_delta_rule, **tensors, output_final_state=True, target=target, backward=True)


def test_the_widest_heads_fit_in_64_kib():
    """With a final state, correlated keys take the sweep that holds the state in two halves."""
    tensors = make_inputs(cases._delta((1, 40), 1, (256, 40), final=True), "cpu")
    tensors["k"][:] = tensors["k"][:, :1]
    with pt.simulate("gfx942"):
        assert_within_the_rule(tensors, backward=False, output_final_state=True)
