"""PDL: a kernel lets the next one start only once the one before it has ended."""

import re

import pytest

import pantile as pt
from pantile.runtime.inspection import compile_call

X = pt.TensorSpec((256, 64), pt.bfloat16)


@pt.kernel("m 64 -> m 64", threads=64)
def by_threads(x, y):
    row, i = pt.index("m"), pt.thread.id()
    y[row, i] = x[row, i]


@pytest.mark.parametrize("target", ["sm_90a", pytest.param("sm_120", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("function", "count"), [(pt.ops.linear, 2), (pt.ops.add, 2), (by_threads, 1)])
def test_the_wait_comes_before_launch_dependents(function, count, target):
    (kernel,) = compile_call(function, *[X] * count, target=target)
    at_top = [op.name for op in kernel.lowered_program.body.ops if op.name in ("pdl_wait", "pdl_launch_dependents")]
    assert at_top == ["pdl_wait", "pdl_launch_dependents"]
    assert re.findall(r"\b(ACQBULK|PREEXIT)\b", kernel.assembly) == ["ACQBULK", "PREEXIT"]  # as ptxas spells them


def test_the_first_addresses_are_made_before_the_wait():
    (kernel,) = compile_call(pt.ops.add, X, X, target="sm_90a")
    before, after = kernel.assembly.partition("LDG")[0].split("ACQBULK")
    assert "SR_TID" in before and "SR_CTAID" in before and before.count(";") > after.count(";")
