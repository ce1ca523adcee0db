"""`GatedLinearAttention` against its recurrence in plain PyTorch."""

import pytest
import torch
import torch.nn.functional as F

from pantile.nn import GatedLinearAttention
from pantile.testing import assert_close


def plain(weights, x):
    q, k, v, g, low = (x @ weights[f"{name}_proj.weight"].T for name in ("q", "k", "v", "g", "gate"))
    if "filters.0" in weights:
        filters = (weights[f"filters.{i}"][:, None] for i in range(3))
        q, k, v = (F.silu(F.conv1d(F.pad(t.mT, (3, 0)), w, groups=len(w))).mT for t, w in zip((q, k, v), filters))
    decay = torch.sigmoid(low @ weights["gate_weight"].T + weights["gate_bias"]) ** (1 / 4)
    q, k, v, decay = (t.unflatten(-1, (2, -1)) for t in (q, k, v, decay))
    state, rows = 0, []
    for t in range(x.shape[1]):
        state = state * decay[:, t, :, :, None] + k[:, t, :, :, None] * v[:, t, :, None]
        rows.append(torch.einsum("bhk,bhkv->bhv", q[:, t], state) / 8**0.5)
    o = F.rms_norm(torch.stack(rows, 1), (16,), weights["norm.weight"], 1e-5)
    return (o.flatten(2) * F.silu(g)) @ weights["o_proj.weight"].T


def build(conv_size):
    torch.manual_seed(0)
    layer = GatedLinearAttention(32, 2, gate_normalizer=4, conv_size=conv_size)
    for weight in (layer.gate_bias, layer.norm.weight):
        torch.nn.init.normal_(weight)
    return layer, torch.randn(2, 9, 32)


def in_both_precisions(function, layer, x):
    for dtype in (torch.float64, torch.float32):
        yield function({name: weight.to(dtype) for name, weight in layer.named_parameters()}, x.to(dtype))


@pytest.mark.parametrize("conv_size", [None, 4])
def test_output_and_gradients(conv_size):
    layer, x = build(conv_size)
    grad = torch.randn_like(x.requires_grad_())

    def results(weights, x, y=None):
        y = plain(weights, x) if y is None else y
        return y, *torch.autograd.grad(y, [x, *weights.values()], grad.to(y))

    y, state = layer(x)
    assert state is None
    ours = results(dict(layer.named_parameters()), x, y)
    for found, exact, baseline in zip(ours, *in_both_precisions(results, layer, x), strict=True):
        assert_close(found, exact, baseline=baseline)


@torch.no_grad()
def test_a_varlen_prompt_and_then_decoding():
    layer, x = build(4)
    exact, baseline = in_both_precisions(plain, layer, x)
    prompts = torch.cat([x[:1, :8], x[1:, :2]], 1)
    y, state = layer(prompts, output_final_state=True, cu_seqlens=torch.tensor([0, 8, 10]))
    step, _ = layer(torch.stack([x[0, 8:], x[1, 2:3]]), initial_state=state)
    ours = torch.cat([y[0, :8], step[0], y[0, 8:], step[1]])
    assert_close(ours, exact.flatten(0, 1)[:12], baseline=baseline.flatten(0, 1)[:12])


@pytest.mark.parametrize(
    "options", [{"heads": 0}, {"key_dim": 12}, {"value_dim": 264}, {"conv_size": 0}, {"gate_normalizer": 0}]
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        GatedLinearAttention(**{"dim": 32, "heads": 2, **options})


def test_bad_inputs_are_named():
    layer, x = build(4)
    with pytest.raises(ValueError, match="x must be"):
        layer(x[0])
    with pytest.raises(ValueError, match="initial_state must be a tuple of 4"):
        layer(x, initial_state=torch.zeros(2, 2, 8, 16))
