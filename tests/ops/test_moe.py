"""`grouped_matmul`, `route` and `moe` on the inputs that break such kernels."""

import contextlib
import math
from dataclasses import replace

import numpy as np
import pytest
import torch

import pantile as pt
from pantile import ops
from pantile.ops._registry import listed
from pantile.ops.moe import cases, sorting
from pantile.ops.moe.cases import baseline
from pantile.ops.routing.cases import baseline as plain_route
from pantile.testing import assert_close, data

NAN, INF = math.nan, math.inf


@pytest.fixture(params=["interpreter", "sm_90a"])
def machine(request):
    with contextlib.nullcontext() if request.param == "interpreter" else pt.simulate(request.param):
        yield


def ints(*values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype)


def groups_of_ones():
    """Six rows of ones, and three matrices that multiply them by 8, 16 and 24."""
    b = torch.arange(1, 4).bfloat16()[:, None, None] * torch.ones(3, 8, 8).bfloat16()
    return torch.ones(6, 8).bfloat16(), b


def test_an_empty_group_and_spare_rows_give_zeros(machine):
    a, b = groups_of_ones()
    a[5], b[1] = NAN, NAN
    c = ops.grouped_matmul(a.requires_grad_(), b.requires_grad_(), ints(2, 2, 5))
    c.backward(torch.ones_like(c).index_fill(0, torch.tensor(5), NAN))
    assert c.tolist() == a.grad.tolist() == [[value] * 8 for value in (8, 8, 24, 24, 24, 0)]
    assert b.grad.flatten(1).tolist() == [[value] * 64 for value in (2, 0, 3)]


@pytest.mark.parametrize("ends", [[1, 1700, 1703], [768, 1537, 1537]])
def test_groups_of_several_bands_are_covered_once(ends):
    """The interpreter's tiles have 64 rows, so 768 rows are one band."""
    a, b = np.arange(1703, dtype=np.float32)[:, None], np.arange(900, dtype=np.float32).reshape(3, 1, 300)
    group = np.searchsorted(ends, np.arange(1703), side="right")
    expected = a * np.concatenate([b[:, 0], np.zeros((1, 300), np.float32)])[group]
    np.testing.assert_array_equal(ops.grouped_matmul(a, b, np.int32(ends)), expected)


def test_more_groups_than_are_listed_at_once():
    offsets = np.cumsum(np.arange(300) % 7 == 0).astype(np.int32)
    b = np.arange(300, dtype=np.float32).reshape(300, 1, 1)
    with pt.simulate("gfx1100"):
        assert ops.grouped_matmul(np.ones((43, 1), np.float32), b, offsets).ravel().tolist() == list(range(0, 300, 7))


def test_expert_256_of_weights_with_a_stride_of_2_to_the_23(machine):
    far = torch.empty(257 << 23, dtype=torch.bfloat16).as_strided((257, 16, 8), (1 << 23, 8, 1))
    far[:], far[256] = 0, 0.5
    x = torch.ones(40, 8).bfloat16()
    assert (ops.grouped_matmul(x[:2], far.mT, ints(*[0] * 256, 2)) == 4).all()
    for tokens in (1, 40):  # without a sort, and with one
        ids = torch.full((tokens, 2), 256)
        assert (ops.moe(x[:tokens], far, far[:, :8], torch.ones(tokens, 2), ids, activation="relu") == 128).all()


@pytest.mark.parametrize("tokens", [1, 5])
def test_ids_that_name_no_expert_are_skipped(machine, tokens):
    x, w1, w2, weights, _ = data.make_inputs(cases._case(tokens, 16, 8, 4, 4), "cpu").values()
    ids = ints(0, -1, 4, 1 << 32, dtype=torch.int64).expand(tokens, 4)
    expected = cases.baseline(x.double(), w1.double(), w2.double(), weights[:, :1].double(), ids[:, :1])
    plain = cases.baseline(x, w1, w2, weights, ids)
    weights[:, 1:], w1[1:], w2[1:] = NAN, NAN, NAN
    assert_close(ops.moe(x, w1, w2, weights, ids), expected, baseline=plain)
    leaves = [each.requires_grad_() for each in (x, w1, w2, weights)]
    dx, dw1, dw2, dweights = torch.autograd.grad(ops.moe(*leaves, ids).sum(), leaves)
    assert dx.isfinite().all()
    for gradient in (dw1, dw2, dweights.T):
        assert gradient[0].isfinite().all()
        assert gradient[0].any()
        assert not gradient[1:].any()


def test_no_experts_and_no_choices():
    x = torch.ones(3, 8, requires_grad=True)
    for experts, k in ((0, 2), (2, 0)):
        ids = torch.zeros(3, k, dtype=torch.int32)
        y = ops.moe(x, torch.ones(experts, 8, 8), torch.ones(experts, 8, 4), torch.ones(3, k), ids)
        assert y.tolist() == torch.autograd.grad(y.sum(), x)[0].tolist() == [[0] * 8] * 3
        packed = (ops.Int4Weight.quantize(torch.ones(8 * experts, columns)) for columns in (8, 4))
        y = ops.moe(x, *packed, torch.ones(3, k), ids)
        assert y.tolist() == torch.autograd.grad(y.sum(), x)[0].tolist() == [[0] * 8] * 3
    assert ops.grouped_matmul(x, torch.ones(0, 8, 2), ints()).tolist() == [[0, 0]] * 3


def test_a_sort_of_several_steps_with_every_token_on_one_expert():
    x = np.arange(700, dtype=np.float32)[:, None]
    w1, w2 = np.ones((3, 2, 1), np.float32), np.float32([0, 1, 0]).reshape(3, 1, 1)
    with pt.simulate("sm_90a"):
        y = ops.moe(x, w1, w2, np.ones((700, 2), np.float32), np.ones((700, 2), np.int32), activation="relu")
    np.testing.assert_array_equal(y, 2 * x * x)


@pytest.mark.parametrize("experts", [3, 64])
def test_a_sort_by_chunks_is_stable_and_skips_ids_that_name_no_expert(machine, experts):
    ids = np.random.default_rng(0).integers(-1, experts + 1, 2500)
    ids[7], bins = 1 << 32, max(experts, 32)
    counts = sorting.count_chunks(ids, experts, out=np.empty((3, bins), np.int32), bins=bins)
    places, ends, tokens = out = tuple(np.full(size, -2, np.int32) for size in (2500, experts, 2500))
    sorting.place_chunks(ids, counts, out=out, choices=4, bins=bins)
    real = (ids >= 0) & (ids < experts)
    order = np.flatnonzero(real)[np.argsort(ids[real], kind="stable")]
    assert places[order].tolist() == [*range(len(order))] and (places[~real] == -1).all()
    assert tokens[: len(order)].tolist() == (order // 4).tolist()
    assert ends.tolist() == np.bincount(ids[real], minlength=experts).cumsum().tolist()


@pytest.mark.parametrize("kinds", [("expert", "block"), ("block", "row")])
def test_fp8_experts_are_exact_on_their_quantised_inputs(kinds):
    """The registry's bound has room for quantisation's own error, which would hide a small one of ours."""
    tensors = data.make_inputs(cases._fp8(cases._case(3, 136, 136, 2, 2, dtype=pt.float32), *kinds), "cpu")
    torch.testing.assert_close(ops.moe(**tensors), cases.baseline(**tensors), rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", ["w1", "w2", "w2_scale"])
def test_fp8_weights_and_their_scales_have_no_gradient(name):
    tensors = data.make_inputs(cases._fp8(cases._case(2, 8, 8, 2, 1), "expert", "row"), "cpu")
    y = ops.moe(**tensors | {name: tensors[name].requires_grad_()})
    with pytest.raises(ValueError, match=f"{name} requires a gradient"):
        y.sum().backward()


def results(function, case, convert=torch.clone):
    """The output, and the gradients of all that has one beside quantised weights."""
    tensors = data.make_inputs(case, "cpu")
    names = [name for name in ("x", "weights", "w1_bias", "w2_bias") if name in tensors]
    tensors |= {name: convert(x) for name, x in tensors.items() if x.is_floating_point() and x.itemsize > 1}
    leaves = [tensors[name].requires_grad_() for name in names]
    y = function(**tensors, **case.options)
    return y, *torch.autograd.grad(y, leaves, torch.linspace(-9, 9, y.numel()).sin().bfloat16().view_as(y).to(y))


_ODD = cases._case(4, 64, 32, 3, 2).variant("odd ids", ids=cases._SKIPPED)
QUANTISED = [
    cases._packed(cases._case(6, 136, 72, 2, 2)),
    cases._packed(cases._biased(_ODD, **cases._GPT_OSS), 32, "MXFP4"),
    cases._packed(cases._ungated(cases._case(3, 40, 8, 2, 2, dtype=pt.float16)), None, "symmetric"),
    cases._fp8(cases._case(3, 144, 136, 2, 2), "block", "row"),
    cases._fp8(cases._ungated(cases._case(3, 16, 144, 2, 2)), "expert", "block"),
]


@pytest.mark.parametrize("case", QUANTISED, ids=lambda case: case.name)
@pytest.mark.parametrize("machine", ["interpreter", pytest.param("sm_90a", marks=pytest.mark.slow)], indirect=True)
def test_gradients_pass_through_quantised_experts(machine, case):
    true, plain = results(baseline, case, torch.Tensor.double), results(baseline, case)
    assert_close(results(cases._from_parts, case), true, baseline=plain)


def test_4_bit_experts_skip_ids_with_no_sort(machine):
    ids = listed([[0, -1, 40], [17, 3, 1 << 32]], pt.int64)
    case = cases._packed(cases._case(2, 40, 8, 24, 3).variant("odd ids", ids=ids))
    tensors = data.make_inputs(case, "cpu")
    wide = {name: x.double() if x.is_floating_point() else x for name, x in tensors.items()}
    true, plain = (baseline(**each, **case.options) for each in (wide, tensors))
    tensors["weights"][(tensors["ids"] < 0) | (tensors["ids"] >= 24)] = NAN
    assert_close(cases._from_parts(**tensors, **case.options), true, baseline=plain)


def test_mxfp4_experts_have_every_code_and_scale_exactly(machine):
    """Expert 0 has scale 8 * n + 7 in row n, and expert 1 has 8 * n. Token j reads column j, whose code is j % 16."""
    codes = (torch.arange(16) % 8 * 0x22 + 0x10).to(torch.uint8).expand(64, 1, 16)
    scales = torch.cat([8 * torch.arange(32) + 7, 8 * torch.arange(32)]).to(torch.uint8)[:, None]
    w2 = ops.Int4Weight.from_mxfp4(codes, scales)
    identity = ops.Int4Weight.quantize(7 * torch.eye(32).bfloat16().repeat(2, 1), 32, symmetric=True)
    x, ids = torch.eye(32).bfloat16(), torch.arange(32)[:, None] // 16
    y = ops.moe(x, identity, w2, torch.ones(32, 1), ids, activation=pt.function(lambda x: x / 7))
    matrices = w2.dequantize().view(2, 32, 32)
    torch.testing.assert_close(y, torch.cat([matrices[0].T[:16], matrices[1].T[16:]]), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("tokens", [1, 4])
def test_an_activation_of_two_tiles_is_the_whole_gate(tokens):
    @pt.function
    def gate(gate, up, *, gain):
        return pt.tanh(gate * up) * gain[0] + pt.minimum(0.5, up)

    def plain(x, w1, w2, weights, gain):
        gates, ups = torch.einsum("th,tjnh->tjn", x, w1[ids]).chunk(2, -1)
        return torch.einsum("tji,tjhi,tj->th", (gates * ups).tanh() * gain + ups.clamp(max=0.5), w2[ids], weights)

    def ours(*leaves):
        return ops.moe(*leaves[:4], ids, activation=gate.bind(gain=leaves[4]))

    *leaves, ids = data.make_inputs(cases._case(tokens, 16, 8, 3, 2, dtype=pt.float32), "cpu").values()
    leaves.append(torch.tensor([1.5]))
    torch.testing.assert_close(ours(*leaves), plain(*leaves))
    leaves = [each.requires_grad_() for each in leaves]
    torch.testing.assert_close(*(torch.autograd.grad(f(*leaves).square().sum(), leaves) for f in (ours, plain)))


def test_4_bit_weights_that_cannot_be_experts_are_refused():
    x, w1, w2, *rest = data.make_inputs(cases._case(2, 64, 32, 2, 2), "cpu").values()
    first, second = (ops.Int4Weight.quantize(w.flatten(0, 1), 32) for w in (w1, w2))
    with pytest.raises(TypeError, match="both be Int4Weights"):
        ops.moe(x, first, w2, *rest)
    with pytest.raises(ValueError, match="w1 must have 48 columns"):
        ops.moe(x[:, :48], first, second, *rest)
    with pytest.raises(ValueError, match="w2_scale"):
        ops.moe(x, first, second, *rest, w2_scale=torch.ones(2))
    with pytest.raises(ValueError, match="act-order"):
        ops.moe(x, replace(first, _order=torch.arange(64).int()), second, *rest)


def test_ties_nan_and_infinities_give_different_ids_in_range(machine):
    logits = torch.tensor(
        [[1, 3, 3, 0, 3], [-0.0, 0, -1, 0, -0.0], [NAN] * 5, [-INF] * 5, [-INF, -INF, -INF, 0, -INF], [0, 9, NAN, 1, 2]]
    )
    weights, ids = ops.route(logits, 2)
    assert ids.tolist() == [[1, 2], [0, 1], [0, 1], [0, 1], [3, 0], [2, 1]]
    np.testing.assert_array_equal(weights, [[0.5, 0.5], [0.5, 0.5], [NAN, NAN], [0, 0], [1, 0], [NAN, NAN]])


def test_scores_that_round_to_the_same_value_keep_their_order():
    assert ops.route(torch.tensor([0.0, -900, -800]), 2)[1].tolist() == [0, 2]
    assert ops.route(torch.tensor([40.0, 60, 50]), 2, scoring="sigmoid")[1].tolist() == [1, 2]


def test_groups_and_bias_steer_only_the_choice(machine):
    logits, bias = torch.zeros(1, 6), torch.tensor([9.0, -9, 1, 2, 0, 0])
    weights, ids = ops.route(logits, 2, scoring="sigmoid", renormalize=False, bias=bias, groups=3, top_groups=1)
    assert (weights.tolist(), ids.tolist()) == ([[0.5, 0.5]], [[3, 2]])


def test_route_chooses_as_deepseek_v3_does():
    model = pytest.importorskip("transformers.models.deepseek_v3.modeling_deepseek_v3")
    config = model.DeepseekV3Config(hidden_size=32, n_routed_experts=32, routed_scaling_factor=1.0)
    router, generator = model.DeepseekV3TopkRouter(config), torch.Generator().manual_seed(0)
    router.load_state_dict(
        {"weight": torch.eye(32), "e_score_correction_bias": 0.2 * torch.randn(32, generator=generator)}
    )
    logits, *expected = router(torch.randn(20, 32, generator=generator))
    how = {"bias": router.e_score_correction_bias, "groups": config.n_group, "top_groups": config.topk_group}
    found = ops.route(logits, config.num_experts_per_tok, scoring="sigmoid", **how)
    torch.testing.assert_close(*(torch.zeros(20, 32).scatter(1, ids.long(), w) for w, ids in (found, expected)))


def test_routing_and_experts_compile_into_one_graph():
    def layer(route, moe, x, w1, w2):
        return moe(x, w1, w2, *route(x[:, :3], 2))

    leaves = [each.requires_grad_() for each in data.make_inputs(cases._SMALL, "cpu").values() if each.ndim == 3]
    leaves = [each.float() for each in (torch.linspace(-1, 2, 40).sin().view(5, 8).requires_grad_(), *leaves)]
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager", dynamic=True)
    results = compiled(ops.route, ops.moe, *leaves), layer(plain_route, cases.baseline, *leaves)
    torch.testing.assert_close(*((y, *torch.autograd.grad(y.square().sum(), leaves)) for y in results))


@pytest.mark.parametrize(
    ("x", "w2", "weight", "dy"), [(0.25, 4, 2**-5, 2**13), (2**6, 2**-8, 8.0, 2**-8), (2**-4, 1, 2**-9, 2**10)]
)
def test_float16_gradients_have_the_range_of_plain_code(machine, x, w2, weight, dy):
    """Under a loss scale, and with routing weights far from 1."""
    scales = {(9, 24): x, (3, 48, 24): 0.2, (3, 24, 24): 0.2 * w2}
    inputs = [(torch.randn(shape) * scale).half() for shape, scale in scales.items()] + [torch.full((9, 2), weight)]
    ids, dy = torch.arange(18).reshape(9, 2) % 3, (torch.randn(9, 24) * dy).half()

    def gradients(function, convert=torch.clone):
        leaves = [convert(each).requires_grad_() for each in inputs]
        return torch.autograd.grad(function(*leaves, ids), leaves, convert(dy))[:3]

    plain = gradients(baseline)
    assert all(each.isfinite().all() for each in plain)
    pt.testing.assert_close(gradients(ops.moe), gradients(baseline, torch.Tensor.double), baseline=plain)
