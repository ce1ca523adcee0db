"""The harness finds lost gradients, and the operators that have none, or only some, pass."""

import dataclasses

import pytest
import torch

from pantile import ops
from pantile.ops._registry import entries
from pantile.tools.verify import gradients, harness

PARTIAL = ("add_rms_norm", "scaled_matmul", "paged_attention", "mla_decode", "rope_and_cache", "rope", "quantize")


def failures(entry):
    machine = harness.find_machine("interpreter")
    results = [harness.run(entry, check, machine) for check in gradients.checks(entry)]
    return [result.message for result in results if result.status != "passed"]


@pytest.mark.parametrize(
    "entry", [pytest.param(x, id=x.name, marks=[pytest.mark.slow] * (x.name not in PARTIAL)) for x in entries()]
)
def test_no_gradient_is_lost(entry):
    assert failures(entry) == []


class Vague(torch.autograd.Function):
    forward = staticmethod(lambda ctx, a, b: a + b)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda a, b: ops.add(a, b.detach()), "an output is detached from b"),
        (lambda a, b: ops.add(a, b.detach() + 0 * b), "gradient of b: error"),
        (lambda a, b: ops.add(a.detach(), b.detach()) + (a - a.detach()) + (b - b.detach()), "a tangent of a"),
    ],
)
def test_a_lost_gradient_is_found(function, message):
    assert message in failures(dataclasses.replace(entries(["add"])[0], function=function))[0]


def test_a_refusal_must_name_the_call():
    (add,) = entries(["add"])
    entry = dataclasses.replace(
        add,
        function=lambda a, b: Vague.apply(a, b),
        shaped=lambda *sizes: dataclasses.replace(add.shaped(*sizes), gradients=False),
    )
    assert "does not name the call" in failures(entry)[0]
