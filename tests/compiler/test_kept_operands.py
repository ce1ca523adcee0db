"""A persistent block loads once an operand that is the same in every program."""

import re
from dataclasses import replace

import numpy as np
import pytest

import pantile as pt
from pantile.targets import find


@pt.kernel("t i j, p i, j q -> t p q: float32")
def sandwich(x, left, right, y):
    t = pt.index("t")
    y[t, :, :] = left[:, :] @ (x[t, :, :] @ right[:, :]).astype(x.dtype)


def case(count):
    random = np.random.default_rng(0)
    x, left, right = (
        random.integers(-2, 3, shape).astype(np.float16) for shape in ((count, 64, 32), (64, 64), (32, 48))
    )
    return (x, left, right), left.astype(np.float32) @ (x.astype(np.float32) @ right)


@pytest.mark.parametrize("fields", [{"warps": 4}, {"warps": 2}, {"warps": 4, "lockstep": True}])
def test_only_the_first_program_of_a_block_copies_it(fields):
    (inputs, expected), schedule = case(7), pt.Schedule(stages=1, loader=True, persistent=True, **fields)
    scheduled = sandwich.using(schedule).compile(*inputs, target="sm_90a").scheduled
    assert sorted(re.findall(r"ring (\w+)\.\d+: .*, kept", scheduled)) == ["left", "right"]
    with pt.simulate(replace(find("sm_90a"), multiprocessors=1)):
        np.testing.assert_array_equal(sandwich.using(schedule)(*inputs), expected)


@pytest.mark.gpu
def test_on_a_gpu():
    torch, (inputs, expected) = pytest.importorskip("torch"), case(5000)
    kernel = sandwich.using(pt.Schedule(warps=4, stages=1, loader=True, persistent=True))
    np.testing.assert_array_equal(kernel(*(torch.tensor(x, device="cuda") for x in inputs)).cpu(), expected)
