"""`causal_conv1d`, beyond what the harness checks."""

import pytest
import torch

from pantile import ops

DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@DEVICES
def test_a_varlen_call_worked_by_hand(device):
    """Sequences of 1, 0 and 3 tokens, between tokens that belong to none."""
    with torch.device(device):
        x = torch.tensor([torch.nan, 1, 2, 3, 4, torch.nan]).view(1, 6, 1).requires_grad_()
        weight, bias = torch.tensor([[10.0, 1]], requires_grad=True), torch.tensor([0.5], requires_grad=True)
        state = torch.tensor([[[5.0, 6]], [[7, 8]], [[9, -1]]], requires_grad=True)
        offsets = torch.tensor([1, 2, 2, 5])
    y, final = ops.causal_conv1d(x, weight, bias, initial_state=state, output_final_state=True, cu_seqlens=offsets)
    assert y.flatten().tolist() == [0, 61.5, -7.5, 23.5, 34.5, 0]
    assert final[:, 0].tolist() == [[6, 1], [7, 8], [3, 4]]
    inputs = x, weight, bias, state
    both = torch.autograd.grad(y.sum() + 100 * final.sum(), inputs, retain_graph=True)
    expected = [[0, 101, 11, 111, 101, 0], [10, 10], [4], [0, 110, 100, 100, 0, 10]]
    assert [grad.flatten().tolist() for grad in both] == expected
    alone = torch.autograd.grad(final.sum(), inputs)
    assert [grad.flatten().tolist() for grad in alone] == [[0, 1, 0, 1, 1, 0], [0, 0], [0], [0, 1, 1, 1, 0, 0]]


@DEVICES
def test_pieces_with_a_carried_state_equal_the_whole(device):
    x, weight = (torch.randn(shape, dtype=torch.bfloat16, device=device) for shape in ((2, 70, 8), (8, 4)))
    whole, last = ops.causal_conv1d(x, weight, activation="silu", output_final_state=True)
    state, pieces = None, []
    for piece in x.split([2, 0, 1, 66, 1], 1):
        y, state = ops.causal_conv1d(piece, weight, activation="swish", initial_state=state, output_final_state=True)
        pieces.append(y)
    assert torch.equal(torch.cat(pieces, 1), whole)
    assert torch.equal(state, last)
    assert torch.equal(last, x[:, -4:].mT)


def test_with_no_sequences_every_token_is_outside():
    y, state = ops.causal_conv1d(torch.ones(1, 2, 1), torch.ones(1, 4), cu_seqlens=torch.tensor([0]))
    assert (y.flatten().tolist(), state) == ([0, 0], None)
