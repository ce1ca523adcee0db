"""What `rope` promises beyond the harness's checks."""

import pytest
import torch

import pantile as pt
from pantile import ops
from pantile.ops.rotary.cases import formula
from pantile.runtime.inspection import compile_call, observe
from pantile.testing import check


def tables(rows=3, pairs=8):
    angles = torch.randn(rows, pairs)
    return angles.cos(), angles.sin()


@pytest.mark.parametrize(("interleaved", "expected"), [(False, [-3, 2, 1, 4, 5]), (True, [-2, 1, 3, 4, 5])])
def test_a_quarter_turn_of_the_first_pair(interleaved, expected):
    x = torch.arange(1.0, 6.0).view(1, 1, 1, 5)
    q, k = ops.rope(x, 2 * x, torch.tensor([[0.0, 1.0]]), torch.tensor([[1.0, 0.0]]), interleaved=interleaved)
    assert q.flatten().tolist() == (k / 2).flatten().tolist() == expected


def test_views_of_a_fused_projection_take_one_launch():
    q, k, _ = torch.randn(2, 3, 8, 16).split([4, 2, 2], 2)
    with observe() as launches:
        check(ops.rope, formula, q, k, *tables())
    assert [launch.name for launch in launches] == ["rope"]


@pytest.mark.parametrize(("wanted", "used"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_one_gradient_or_one_output(wanted, used):
    heads = [torch.randn(2, 3, 2, 16, requires_grad=i in (wanted, used)) for i in range(2)]
    arguments = *heads, *tables()
    ours, plain = (
        torch.autograd.grad(f(*arguments)[used].square().sum(), heads[wanted], materialize_grads=True)
        for f in (ops.rope, formula)
    )
    torch.testing.assert_close(ours, plain)


@pytest.mark.parametrize("name", ["cos", "sin"])
def test_a_table_that_requires_a_gradient_is_refused(name):
    q, given = torch.randn(2, 3, 2, 16), dict(zip(("cos", "sin"), tables()))
    given[name].requires_grad_()
    with pytest.raises(ValueError, match=f"rope: {name} requires a gradient"):
        ops.rope(q, q, **given)[0].sum().backward()


def test_the_backward_pass_compiles_without_the_tables_gradients():
    heads, table = pt.TensorSpec((2, 3, 2, 16), pt.bfloat16), pt.TensorSpec((3, 8), pt.bfloat16)
    assert len(compile_call(ops.rope, heads, heads, table, table, target="sm_90a", backward=True)) == 2
