"""`pantile.nn.functional` against PyTorch's."""

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

from pantile.nn.functional import scaled_dot_product_attention

SEEN = torch.rand(2, 1, 1, 5, 7, generator=torch.Generator().manual_seed(0)) < 0.7
CALLS = {
    "plain": ((2, 2, 5), (2, 2, 7), {"scale": 0.3}),
    "causal": ((2, 2, 5), (2, 2, 5), {"is_causal": True}),
    "causal, more keys": ((2, 2, 5), (2, 2, 7), {"is_causal": True}),
    "causal, more queries": ((2, 2, 7), (2, 2, 5), {"is_causal": True}),
    "upper left": ((2, 2, 5), (2, 2, 7), {"attn_mask": causal_upper_left(5, 7)}),
    "lower right": ((2, 2, 5), (2, 2, 7), {"attn_mask": causal_lower_right(5, 7)}),
    "grouped": ((2, 4, 5), (2, 2, 7), {"enable_gqa": True}),
    "broadcast": ((2, 1, 5), (2, 7), {}),
    "matrices": ((5,), (7,), {"attn_mask": SEEN[0, 0, 0]}),
    "five axes": ((2, 2, 2, 5), (2, 1, 1, 7), {"attn_mask": SEEN}),
    "a bias": ((2, 5), (2, 7), {"attn_mask": torch.linspace(-2, 2, 70).view(2, 5, 7).requires_grad_()}),
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("call", CALLS)
def test_attention_and_its_gradients(call, device):
    queries, keys, options = CALLS[call]
    torch.manual_seed(0)
    qkv = [torch.randn(shape, device=device, requires_grad=True) for shape in ((*queries, 8), (*keys, 8), (*keys, 16))]
    options = {name: x.to(device) if type(x) is torch.Tensor else x for name, x in options.items()}
    inputs = [*qkv, *(x for x in options.values() if type(x) is torch.Tensor and x.requires_grad)]

    def results(function):
        y = function(*qkv, **options)
        return y, torch.autograd.grad(y.square().sum(), inputs)

    expected = results(torch.nn.functional.scaled_dot_product_attention)
    torch.testing.assert_close(results(scaled_dot_product_attention), expected, atol=2e-5, rtol=1e-4)


def test_it_compiles_whole():
    torch.compiler.reset()
    q, k, v = torch.randn(3, 2, 2, 5, 8)
    compiled = torch.compile(scaled_dot_product_attention, fullgraph=True, backend="eager")
    assert torch.equal(compiled(q, k, v, is_causal=True), scaled_dot_product_attention(q, k, v, is_causal=True))


@pytest.mark.parametrize(
    ("heads", "options", "message"),
    [
        (2, {}, "need enable_gqa"),
        (3, {"enable_gqa": True}, "the 3 heads of key must divide the 4 of query"),
        (4, {"attn_mask": SEEN[0], "is_causal": True}, "attn_mask must be None"),
        (4, {"attn_mask": SEEN}, r"attn_mask must broadcast to \[1, 4, 5, 7\]"),
        (4, {"attn_mask": causal_lower_right(5, 8)}, "attn_mask must be 5 by 7"),
    ],
)
def test_bad_arguments_are_named(heads, options, message):
    with pytest.raises(ValueError, match=message):
        scaled_dot_product_attention(torch.ones(1, 4, 5, 8), *torch.ones(2, 1, heads, 7, 8), **options)
