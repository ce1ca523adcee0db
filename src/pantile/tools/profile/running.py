"""Makes a call that is being profiled: on PyTorch's tensors, or with no data."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pantile.runtime.inspection import record_call
from pantile.targets import Target
from pantile.testing import data
from pantile.tools.calls import Call
from pantile.tools.profile import launches
from pantile.tools.profile.launches import Launch


def recorded(call: Call, target: Target) -> list[Launch]:
    """Its launches, from its host code alone."""
    try:
        plan = record_call(call.function, (), call.arguments, target, call.backward)
    except (AttributeError, TypeError) as error:
        if call.entry is not None or "Array" not in str(error):
            raise
        advice = "so it may only call kernels and operators: profile a script that calls it"
        raise ValueError(f"with no GPU, {call.name} gets arrays that have no data ({error}), {advice}") from error
    if call.backward and not plan.incoming:
        raise ValueError(f"{call.name} has no gradient, so --backward does not apply")
    specs = call.specs

    def given(name: str) -> Any:
        if name not in specs:
            return None
        return data.random(call.case.specs[name], specs[name].dtype, None, [*specs].index(name))

    return launches.of_plan(plan, given)


def tensors(call: Call, device: str) -> tuple[list[Any], dict[str, Any]]:
    """PyTorch's tensors for the outputs' gradients, and for the inputs."""
    inputs = data.make_inputs(call.case, device)
    if not call.backward:
        return [], inputs
    leaves = {name: x.detach().requires_grad_(x.is_floating_point()) for name, x in inputs.items()}
    result = call.function(**leaves, **call.case.options)
    outputs = result if isinstance(result, tuple | list) else [result]
    if not all(getattr(output, "requires_grad", False) for output in outputs):
        raise ValueError(f"an output of {call.name} has no gradient, so --backward does not apply")
    return [data.import_torch().randn_like(output) for output in outputs], inputs


def ready(call: Call, device: str) -> Callable[[], object]:
    """The whole job, on PyTorch's tensors."""
    from pantile.tools.bench.cases import as_job

    gradients, inputs = tensors(call, device)
    job = as_job(call.function, call.benchmark)
    return lambda: job(*gradients, **inputs)
