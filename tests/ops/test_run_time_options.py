"""A new value of a numeric option compiles nothing: every operator's are swept, and its kernels counted."""

import inspect

import pytest

import pantile as pt
from pantile.ops._registry import entries
from pantile.runtime.inspection import record_call
from pantile.targets import TARGETS
from pantile.testing.data import dense_strides

COUNT = 50
FRACTIONS = [(i + 1) / (COUNT + 1) for i in range(COUNT)]
VALUES = {
    "window": [(i + 1, COUNT - i) for i in range(COUNT)],
    "ignore_index": [-i for i in range(COUNT)],
    "top_k": [i + 1 for i in range(COUNT)],
    "dt_limit": [(low, 1 + low) for low in FRACTIONS],
    "seed": list(range(COUNT)),
    **dict.fromkeys(["temperature", "top_p", "min_p"], FRACTIONS),
}
"""Options whose annotation does not say `float`."""

SHAPES = {"dim", "k", "count", "groups", "top_groups", "value_dim", "block", "stride", "padding", "dilation"}
SHAPES |= {"group_size"}
"""These are sizes, or say how tensors are laid out."""

BESIDE = {"alpha": {"limit": 7.0}, "seed": {"dropout_p": 0.5}}


def options():
    for entry in entries():
        for name, parameter in inspect.signature(entry.function).parameters.items():
            numeric = any(word in str(parameter.annotation) for word in ("int", "float", "Pair"))
            if name in VALUES or (numeric and name not in SHAPES):
                yield pytest.param(entry, name, id=f"{entry.name}-{name}")


@pytest.mark.parametrize("step", [COUNT - 1, pytest.param(1, marks=pytest.mark.slow)], ids=["two", "fifty"])
@pytest.mark.parametrize(("entry", "name"), list(options()))
def test_values_share_their_kernels(entry, name, step):
    case = next((case for case in entry.cases if name in case.options), entry.shaped(*entry.tile))
    specs = {
        key: pt.TensorSpec(x.shape, x.dtype or case.dtype, dense_strides(x.shape, x.order))
        for key, x in case.specs.items()
    }
    beside = {key: x for key, x in BESIDE.get(name, {}).items() if key in inspect.signature(entry.function).parameters}

    def kernels(value):
        arguments = {**specs, **beside, **case.options, name: value}
        plan = record_call(entry.function, (), arguments, TARGETS["sm_90a"], case.gradients)
        return {(step.kernel.ir, str(step.kernel.schedule)) for step in plan.steps}

    first, *others = map(kernels, VALUES.get(name, FRACTIONS)[::step])
    assert first
    assert all(each == first for each in others)
