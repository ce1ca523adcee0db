"""Linear attention: worked values, carried states, varlen sequences, total decay, PyTorch's tracer, and fla."""

import contextlib
import math
from functools import partial
from itertools import pairwise

import numpy as np
import pytest
import torch
from torch.nn.functional import logsigmoid, normalize

import pantile as pt
from pantile import ops
from pantile.ops._registry import entries
from pantile.ops.linear_attention import cases, formulas, sizes, sweeps
from pantile.runtime.inspection import observe, record_call
from pantile.runtime.operator import REGISTRY
from pantile.targets import TARGETS
from pantile.testing import assert_close, check
from pantile.testing.accuracy import evaluate, measure, output_gradients
from pantile.testing.data import make_inputs

NAMES = ["gla", "simple_gla", "gated_delta_rule"]
each_operator = pytest.mark.parametrize("name", NAMES)
each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def inputs(name, batch, tokens, heads=1, size=16, dtype=torch.bfloat16, device="cpu", decay=1 / 16):
    """q, k, v, g and perhaps beta, by name."""
    q, k, v, g = torch.randn(4, batch, tokens, heads, size, device=device)
    made = {"q": q, "k": k, "v": v, "g": logsigmoid(g if name == "gla" else g[..., 0]) * decay}
    if name == "gated_delta_rule":
        made |= {"q": normalize(q, dim=-1), "k": normalize(k, dim=-1), "beta": g[..., 1].sigmoid()}
    return {key: x.to(dtype) for key, x in made.items()}


def with_gradients(function, tensors, gradients=output_gradients, **options):
    return evaluate(function, tensors, {"output_final_state": True, **options}, gradients)


def widened(tensors):
    return {key: x.double() for key, x in tensors.items()}


HALF, QUARTER = math.log(0.5), math.log(0.25)
WORKED = {
    "gla": ("gla", {"g": [[0, 0], [HALF, 0], [-math.inf, QUARTER]]}, [2, 45, 20], [0, 2]),
    "scalar gates": ("simple_gla", {"g": [0, HALF, QUARTER]}, [2, 45, 21.25], [1.25, 2]),
    "one gate": ("simple_gla", {"g_gamma": [HALF]}, [2, 45, 32.5], [2.5, 3]),
    "no gate": ("simple_gla", {}, [2, 46, 56], [6, 5]),
    "delta": ("gated_delta_rule", {"g": [0, HALF, QUARTER], "beta": [0.5, 0.5, 1]}, [1, 19.75, 10.5625], [0.5625, 1]),
}


@pytest.mark.parametrize("module", [ops, formulas], ids=["operator", "formula"])
@pytest.mark.parametrize("lead", [0, 62], ids=["recurrent", "across chunks"])
@pytest.mark.parametrize("worked", WORKED)
def test_worked_values(worked, lead, module):
    """Three tokens, after `lead` tokens of zeros. Keys have two entries that are not 0, and values have one."""
    name, gates, outputs, last = WORKED[worked]

    def placed(rows):
        x = np.array(rows, np.float32)
        return np.pad(x, [(lead, 0), *((0, 8 - size) for size in x.shape[1:])])[None, :, None]

    q, k, v = placed([[1, 10]] * 3), placed([[1, 0], [1, 1], [0, 1]]), placed([[2], [4], [1]])
    gates = {key: np.float32(x) if key == "g_gamma" else placed(x) for key, x in gates.items()}
    o, state = getattr(module, name)(q, k, v, **gates, scale=2.0, output_final_state=True)
    expected = np.zeros((1, 1, 8, 8), np.float32)
    expected[0, 0, :2, 0] = last
    np.testing.assert_allclose(o, 2 * placed([[y] for y in outputs]), rtol=1e-6, strict=True)
    np.testing.assert_allclose(state, expected, rtol=1e-6, strict=True)


@pytest.mark.parametrize("module", [ops, formulas], ids=["operator", "formula"])
def test_value_heads_read_the_normalised_keys_of_their_group(module):
    q, k = np.zeros((2, 1, 1, 2, 8), np.float32)
    q[0, 0, :, :2], k[0, 0, :, :2] = [[3, 4], [0, -7]], [[10, 0], [5, 12]]  # cosines of 3/5 and -12/13
    v, g = np.ones((1, 1, 4, 8), np.float32), np.zeros((1, 1, 4), np.float32)
    o, state = module.gated_delta_rule(q, k, v, g, g + np.float32([1, 0.5, 1, 0.25]), l2norm=True, scale=1.0)
    np.testing.assert_allclose(o[0, 0, :, 0], [0.6, 0.3, -12 / 13, -3 / 13], rtol=1e-6)
    assert state is None


@each_operator
def test_the_chunked_baseline_is_the_recurrence(name, monkeypatch):
    monkeypatch.setattr(formulas, "_STRETCH", 128)
    tensors = inputs(name, 1, 230, 2, 8, torch.float64) | {"initial_state": torch.randn(3, 2, 8, 8).double()}
    tensors["g"][0, [20, 67, 140], 0] = -math.inf
    tensors["g"][0, 150:, 0] *= 1000
    tensors["cu_seqlens"] = torch.tensor([3, 200, 200, 225])

    def gradients(outputs):
        return output_gradients({key: y.float() for key, y in outputs.items()})

    stepped, chunked = (
        with_gradients(getattr(formulas, name), tensors, gradients, chunked=way) for way in (False, True)
    )
    assert len(stepped) == len(tensors) + 1
    torch.testing.assert_close(chunked, stepped, rtol=1e-11, atol=1e-11)


@each_device
@each_operator
def test_pieces_with_a_carried_state_equal_the_whole(name, device):
    def in_pieces(*tensors):
        outputs, state = [], None
        for start, end in pairwise([0, 2, 69, 69, 70]):
            piece = (x[:, start:end] for x in tensors)
            o, state = getattr(ops, name)(*piece, initial_state=state, output_final_state=True)
            outputs.append(o)
        return torch.cat(outputs, 1), state

    tensors = [x.requires_grad_() for x in inputs(name, 1, 70, device=device).values()]
    assert (
        len(check(in_pieces, partial(getattr(formulas, name), output_final_state=True), *tensors)) == len(tensors) + 2
    )


each_varlen_batch = pytest.mark.parametrize(
    "bounds",
    [
        pytest.param([2, 9, 9, 14, 20], id="short"),
        pytest.param([2, 69, 69, 74, 140], id="several chunks", marks=pytest.mark.slow),
        pytest.param([1, 4, 4, 6, 7], id="recurrent", marks=pytest.mark.slow),
    ],
)


def varlen(name, bounds, device):
    """Four sequences, with padding before and after them."""
    return inputs(name, 1, bounds[-1] + 2, device=device) | {"initial_state": torch.randn(4, 1, 16, 16, device=device)}


@each_device
@each_varlen_batch
@each_operator
def test_varlen_sequences_equal_each_alone(name, bounds, device):
    def alone(*tensors):
        *tokens, states = tensors
        o, finals = torch.zeros_like(tokens[2]), []
        for (start, end), state in zip(pairwise(bounds), states.split(1), strict=True):
            piece = (x[:, start:end] for x in tokens)
            o[:, start:end], final = getattr(formulas, name)(*piece, initial_state=state, output_final_state=True)
            finals.append(final)
        return o, torch.cat(finals)

    def together(*tensors):
        starts = torch.tensor(bounds, device=device)
        return getattr(ops, name)(*tensors[:-1], initial_state=tensors[-1], output_final_state=True, cu_seqlens=starts)

    check(together, alone, *(x.requires_grad_() for x in varlen(name, bounds, device).values()))


@each_device
@each_varlen_batch
@each_operator
def test_nan_stays_in_its_own_sequence(name, bounds, device):
    """It fills the padding and the third sequence, in the inputs and in the outputs' gradients."""
    tensors = varlen(name, bounds, device)
    inside = torch.zeros(bounds[-1] + 2, dtype=torch.bool, device=device)
    inside[bounds[0] : bounds[-1]] = True
    third = torch.zeros_like(inside)
    third[bounds[2] : bounds[3]] = True

    def filled(x, value, tokens):
        x = x.clone()
        x[2 if len(x) == 4 else (0, tokens)] = value
        return x

    def run(fill):
        spoil = partial(filled, value=fill, tokens=third | ~inside)
        return with_gradients(
            getattr(ops, name),
            {key: spoil(x) for key, x in tensors.items()},
            lambda outputs: [spoil(g) for g in output_gradients(outputs)],
            cu_seqlens=torch.tensor(bounds, device=device),
        )

    clean, dirty = run(0.0), run(math.nan)
    assert dirty["output 0"][0, third].isnan().all()
    for key, x in dirty.items():
        assert torch.equal(filled(x, 0, third), filled(clean[key], 0, third)), key
        assert len(x) == 4 or not x[0, ~inside].any(), key


@each_device
@pytest.mark.parametrize("tokens", [pytest.param(3, marks=pytest.mark.slow), 70], ids=["recurrent", "chunked"])
@each_operator
def test_total_decay_leaves_each_token_alone(name, tokens, device):
    tensors = inputs(name, 1, tokens, device=device) | {"initial_state": torch.randn(1, 1, 16, 16, device=device)}
    tensors["g"].fill_(-math.inf)
    found = with_gradients(getattr(ops, name), tensors)

    def own(q, k, v, beta=None, **rest):
        return (q * k).sum(-1, keepdim=True) * (v if beta is None else beta[..., None] * v) / 4

    assert_close(found["output 0"], own(**widened(tensors)), baseline=own(**tensors))
    assert all(x.isfinite().all() for x in found.values())
    assert not found["gradient of g"].any() and not found["gradient of initial_state"].any()


def one_key(tokens, beta, decay, dtype, device="cpu", size=32):
    tensors = inputs("gated_delta_rule", 1, tokens, size=size, dtype=dtype, device=device)
    tensors["k"][:], tensors["beta"][:], tensors["g"][:] = tensors["k"][:, :1].clone(), beta, decay
    return tensors


def assert_within_the_rule(name, tensors, **options):
    found = measure(*entries([name]), tensors, {"output_final_state": True, **options}, backward=True)
    assert [str(each) for each in found if not each.passed] == []


@each_device
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(("beta", "decay"), [(0.2, -0.001), (0.99, -0.001), (1.95, -0.001), (2, 0)])
def test_the_delta_rule_on_one_key(beta, decay, dtype, device):
    assert_within_the_rule("gated_delta_rule", one_key(192, beta, decay, dtype, device))


@each_device
def test_an_ill_conditioned_chunk_among_others(device):
    """Only one chunk of one head of one sequence has equal keys, so both variants of each kernel have work."""
    tensors = inputs("gated_delta_rule", 1, 270, heads=2, size=64, device=device)
    for name, x in one_key(64, 1.95, 0, torch.bfloat16, device, size=64).items():
        tensors[name][:, 134:198, 1:] = x
    assert_within_the_rule("gated_delta_rule", tensors, cu_seqlens=torch.tensor([0, 70, 70, 270], device=device))


@each_device
def test_a_large_state_is_still_erased_across_a_steep_gate(device):
    tensors = inputs("gated_delta_rule", 1, 64, size=32, device=device, decay=0)
    tensors["g"][0, 30] = -28
    assert_within_the_rule(
        "gated_delta_rule", tensors, initial_state=2.0**44 * torch.randn(1, 1, 32, 32, device=device)
    )


def test_an_inverse_that_overflows_without_its_decays():
    """Keys grow by 2^20 where the gates take 2^-40."""
    tensors = inputs("gated_delta_rule", 1, 64, size=32)
    tensors["g"][0, 30] = -28
    tensors["k"][0, 30:] *= 2.0**20
    tensors["beta"][0, 30:] *= 2.0**-40
    assert_within_the_rule("gated_delta_rule", tensors)


def test_a_growing_state_may_leave_the_range_of_float16():
    assert_within_the_rule("gated_delta_rule", one_key(70, 2.5, 0, torch.bfloat16))


@each_device
@each_operator
@pytest.mark.parametrize("power", [-14, 10])
def test_the_range_of_float16(name, power, device):
    tensors = inputs(name, 3, 72, heads=2, size=32, dtype=torch.float16, device=device)
    delta = name == "gated_delta_rule"
    tensors["q"] *= 2.0**power * (6 if delta else 1)
    tensors["initial_state"] = torch.randn(3, 2, 32, 32, device=device)
    assert_within_the_rule(name, tensors, **({"l2norm": True} if delta else {}))


@each_operator
@pytest.mark.parametrize("bounds", [[0, 9, 5], [0, 5, 13], [-1, 5, 12]], ids=str)
def test_bad_offsets_are_refused(name, bounds):
    with pytest.raises(ValueError, match=f"{name}: cu_seqlens"):
        getattr(ops, name)(**inputs(name, 1, 12), cu_seqlens=torch.tensor(bounds))


@each_operator
def test_a_compiled_call_has_the_same_results_and_gradients(name):
    def call(**arguments):
        o, state = getattr(ops, name)(**arguments)
        return o + 1, state

    torch.compiler.reset()
    tensors = inputs(name, 1, 20) | {"initial_state": torch.randn(1, 1, 16, 16)}
    compiled = with_gradients(torch.compile(call, fullgraph=True, backend="aot_eager"), tensors)
    assert len(compiled) == len(tensors) + 2
    torch.testing.assert_close(compiled, with_gradients(call, tensors), rtol=0, atol=0)


@pytest.fixture
def untuned_fla(monkeypatch):
    """fla with the first configuration of each kernel, since tuning them takes minutes."""
    pytest.importorskip("fla.ops")
    tuner = pytest.importorskip("triton.runtime.autotuner").Autotuner
    monkeypatch.setattr(tuner, "_bench", lambda *args, **kwargs: [0.0])
    monkeypatch.setattr(tuner, "check_disk_cache", lambda self, key, configs, choose: choose())


@pytest.mark.gpu
@pytest.mark.usefixtures("untuned_fla")
@pytest.mark.parametrize("decay", [1, 1 / 16], ids=["fast decay", "slow decay"])
@each_operator
def test_errors_are_at_most_half_as_large_again_as_those_of_fla(name, decay):
    (entry,) = entries([name])
    tensors = inputs(name, 4, 1024, 16, 128, device="cuda", decay=decay)
    if name == "gated_delta_rule":
        tensors["g"] = tensors["g"].float()
    incoming = [torch.randn_like(tensors["v"])]

    def results(function, tensors):
        found = {"final state": function(**tensors, output_final_state=True)[1]}
        return found | evaluate(function, tensors, {}, lambda outputs: incoming)

    def errors(function):
        return {key: (x - exact[key]).square().mean().sqrt().item() for key, x in results(function, tensors).items()}

    def errors_of_fla():
        """Those of its first function that has a backward pass on this machine."""
        for build in entry.peers.values():
            with contextlib.suppress(NotImplementedError):
                return errors(build())
        pytest.fail("fla refuses every backward pass")

    exact = results(entry.baseline, widened(tensors))
    ours, theirs = errors(entry.function), errors_of_fla()
    assert list(ours) == list(theirs) == list(exact)
    ratios = {key: ours[key] / theirs[key] for key in exact}
    print(name, decay, *(f"{key}: {ratios[key]:.2f} ({ours[key]:.2g} / {theirs[key]:.2g});" for key in exact))
    assert all(ratio <= 1.5 for ratio in ratios.values()), ratios


def test_a_backward_pass_for_another_chip_is_refused():
    """Its chunks have another size than those that were saved."""
    tensors = {key: x.requires_grad_() for key, x in inputs("gated_delta_rule", 1, 20).items()}
    o, _ = ops.gated_delta_rule(**tensors)
    with pt.simulate("sm_80"), pytest.raises(ValueError, match="the same chip"):
        o.sum().backward()


@pytest.fixture
def cut_into(monkeypatch):
    """Only long sequences on a large GPU are cut, so the count is forced."""

    def forget():
        for name in NAMES:
            REGISTRY[name].forget()

    forget()
    yield lambda count: monkeypatch.setattr(sizes, "segments", lambda *_: count)
    forget()


@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("gated_delta_rule", cases._delta([200, 0, 70], 1, (32, 24), padding=(3, 2), initial=True, final=True)),
        ("simple_gla", cases._simple((2, 130), 1, (32, 24), initial=True, final=True)),
        ("gla", cases._gla((1, 200), 1, (32, 24))),
    ],
)
def test_sequences_cut_into_segments(name, case, cut_into):
    cut_into(3)
    with observe() as launches:
        comparisons = measure(*entries([name]), make_inputs(case, "cpu"), case.options, backward=True)
    assert [str(each) for each in comparisons if not each.passed] == []
    sweeps = 4 if name == "simple_gla" else 3  # the gradient of its float32 initial state takes one more
    assert [kernel.name for kernel in launches].count("chain") == sweeps


@each_device
@pytest.mark.parametrize(("name", "count"), [("gated_delta_rule", 4), ("gated_delta_rule", 2), ("gla", 4)])
def test_segments_that_forget_among_others(name, count, device, cut_into):
    """Nothing decays, but for one token of each head. Segments have two chunks, or four."""
    cut_into(count)
    tensors = inputs(name, 1, 500, heads=2, device=device, decay=0)
    tensors["g"][0, 230, 0], tensors["g"][0, 270, 1] = -30, -math.inf
    if name == "gla":
        tensors["g"][0, 230, 0, 3] = 0
    else:
        tensors["beta"] *= 0.1
    assert_within_the_rule(name, tensors, initial_state=torch.randn(1, 2, 16, 16, device=device))


@each_device
def test_a_state_that_grows_as_it_decays_is_not_forgotten(device, cut_into):
    """Each token halves the state, and multiplies what lies along its key by -2."""
    cut_into(2)
    tensors = one_key(256, 3, HALF, torch.bfloat16, device)
    tensors["k"][:], tensors["v"][:, 1:], tensors["g"] = (
        torch.eye(32)[0],
        0,
        torch.full_like(tensors["g"].float(), HALF),
    )
    _, state = ops.gated_delta_rule(**tensors, output_final_state=True)
    torch.testing.assert_close(state[0, 0, 0], -3 * tensors["v"][0, 0, 0].float(), rtol=0.02, atol=0)


@each_device
@each_operator
@pytest.mark.parametrize("value", [math.nan, pytest.param(math.inf, marks=pytest.mark.slow), 2.0**100], ids=str)
def test_segments_keep_what_the_recurrence_keeps(name, value, device, cut_into):
    """Each of three segments decays by 2^-41 in its first chunk, or in its last. One element is far out of scale."""
    cut_into(3)
    tensors = inputs(name, 1, 384, heads=2, size=8, device=device, decay=0)
    tensors["g"][0, [60, 188, 316], 0] = tensors["g"][0, [70, 198, 326], 1] = -28.5
    tensors["initial_state"] = torch.randn(1, 2, 8, 8, device=device)
    tensors["initial_state"][0, :, 2, 3] = value
    if name == "gated_delta_rule":
        tensors["beta"] *= 0.1

    def gradients(outputs):
        do, dfinal = output_gradients({key: y.float().nan_to_num(0, 0, 0) for key, y in outputs.items()})
        dfinal[0, :, 4, 5] = value
        return [do.to(outputs["output 0"].dtype), dfinal]

    ours, plain = (with_gradients(getattr(module, name), tensors, gradients) for module in (ops, formulas))
    exact = with_gradients(getattr(formulas, name), widened(tensors), gradients)
    for start in range(0, 384, 128):
        for key, column in ("output 0", 3), ("gradient of v", 5):
            found, true, baseline = (x[key][0, start : start + 128, :, column] for x in (ours, exact, plain))
            if math.isfinite(value):
                assert_close(found, true, baseline=baseline)
            else:
                assert not found.isfinite().any() and not true.isfinite().any()
    for key in ("output 1", "gradient of initial_state"):
        assert torch.equal(ours[key].isfinite(), exact[key].isfinite()), key


@each_device
@pytest.mark.parametrize(("dtype", "power"), [(torch.bfloat16, 36), (torch.float32, 22)], ids=str)
def test_a_large_value_outlasts_the_decay_of_its_segment(dtype, power, device, cut_into):
    cut_into(2)
    tensors = inputs("simple_gla", 1, 256, size=8, dtype=dtype, device=device, decay=0)
    tensors["v"][0, 5] *= 2.0 ** (power + 4)
    tensors["g"][0, 70] = -28
    assert_within_the_rule("simple_gla", tensors)


@pt.kernel("n")
def refuse_doubts(doubts):
    pt.check(doubts[pt.tile("n")] == 0, "a segment is doubted")


@pytest.mark.parametrize(("name", "decay"), [("gated_delta_rule", 1 / 4), ("gla", 1), ("simple_gla", 0)])
def test_ordinary_segments_are_swept_once(name, decay, cut_into, monkeypatch):
    """Doubts would cost no accuracy, but all the speed."""

    def watched(*inputs, **rest):
        if inputs[-1] is not None:
            refuse_doubts(inputs[-1].flatten())
        sweep(*inputs, **rest)

    sweep = sweeps.sweep
    monkeypatch.setattr(sweeps, "sweep", watched)
    cut_into(3)
    with observe() as launches:
        with_gradients(getattr(ops, name), inputs(name, 1, 576, decay=decay))
    assert [kernel.name for kernel in launches].count("refuse_doubts") == 3


@pytest.mark.parametrize("l2norm", [False, True])
@pytest.mark.parametrize("group", [4, 6])
def test_value_heads_that_share_a_program(group, l2norm):
    """Only the second has an ill-conditioned chunk."""
    case = cases._delta((1, 70), 1, (16, 16), "faint decay", keys="correlated", group=group, l2norm=l2norm)
    tensors = make_inputs(case, "cpu")
    tensors["beta"][..., [0, *range(2, group)]] *= 0.05
    assert_within_the_rule("gated_delta_rule", tensors, l2norm=l2norm)


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
@each_operator
def test_the_widest_heads_fit_in_shared_memory(name, target):
    tensors = inputs(name, 1, 130, size=256) | {"initial_state": torch.randn(1, 1, 256, 256)}
    specs = {key: pt.TensorSpec(x.shape, pt.float32 if "state" in key else pt.bfloat16) for key, x in tensors.items()}
    plan = record_call(getattr(ops, name), (), specs | {"output_final_state": True}, TARGETS[target], True)
    assert 0 < max(step.kernel.lowered_program.launch.shared_bytes for step in plan.steps) <= plan.target.shared_bytes


@each_device
@each_operator
def test_a_float32_state_under_a_sum(name, device):
    """With a scale of 1 and gradients of 1, plain PyTorch rounds nothing on its way to the state's gradient."""
    (entry,) = entries([name])
    case = entry.shaped(1, 72)
    found = measure(entry, make_inputs(case, device), case.options | {"scale": 1.0}, True, torch.ones_like)
    assert [str(each) for each in found if not each.passed] == []
