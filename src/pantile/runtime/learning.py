"""The gradients of the tensors that are bound to an operator's functions. Its backward pass adds them up."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from pantile.ir.dtypes import DType, float32, int32, int64
from pantile.ir.errors import CompileError
from pantile.language import grid, maths
from pantile.language.functions import Function
from pantile.language.gradients import FIXED_ONE, Learning, unit_of
from pantile.runtime.array import Array, empty, zeros
from pantile.runtime.kernel import kernel
from pantile.runtime.recorder import recording
from pantile.runtime.spec import TensorSpec
from pantile.runtime.tables import bound_tensors

Specs = Sequence[TensorSpec | None]
Arrays = Sequence[Array | None]


def is_learning(function: object) -> bool:
    """Whether a backward pass owes gradients to the tensors that are bound to this option."""
    return isinstance(function, Learning)


@kernel("n, n -> n")
def from_fixed_point(sums: Any, peaks: Any, gradient: Any) -> None:
    n = grid.tile("n")
    unit = unit_of(peaks[n])
    gradient[n] = maths.where(unit == math.inf, math.nan, sums[n].astype(float32) * (1 / FIXED_ONE) * unit)


def with_bound_gradients(
    owner: str,
    backward: Callable[[Specs, dict[str, Any]], Arrays],
    own: Specs,
    bound: Specs,
    options: Mapping[str, Any],
    *,
    learns: Collection[str],
    deterministic: bool,
) -> list[Array | None]:
    """What `backward(own, options)` gives, and then the gradient of each bound tensor that has a spec in `bound`.

    An option must be among `learns`, or else be given to `pt.accumulate_gradients` by some kernel.
    """
    plan, specs = recording.get(), dict(zip(bound_tensors(options.items()), bound, strict=True))
    assert plan is not None

    def allocate(dtype: DType) -> dict[str, Array]:
        return {name: zeros(spec.shape, dtype) for name, spec in specs.items() if spec}

    def run(wanted: Specs, sums: dict[str, Array], peaks: dict[str, Array]) -> Arrays:
        try:
            found = backward(wanted, {name: _learning(name, value, sums, peaks) for name, value in options.items()})
        except CompileError as problem:
            problem.message = f"{owner}, for the gradient of {', '.join(sums or peaks)}: {problem.message}"
            raise
        for name, array in (sums or peaks).items():
            if name.partition(".")[0] not in learns and array.memory not in plan.written:
                raise RuntimeError(
                    f"{owner}: {name} requires a gradient, and the backward pass gives it none: "
                    "call pt.accumulate_gradients in one of its kernels, or detach the tensor"
                )
        return found

    if not deterministic or plan.target is None:  # the interpreter runs programs in order
        sums = allocate(float32)
        return [*run(own, sums, {}), *map(sums.get, specs)]
    sums, peaks = allocate(int64), allocate(int32)
    run([None] * len(own), {}, peaks)
    found = run(own, sums, peaks)
    gradients = {name: empty(spec.shape, spec.dtype) for name, spec in specs.items() if spec}
    for name, gradient in gradients.items():
        from_fixed_point(sums[name].reshape(-1), peaks[name].reshape(-1), out=gradient.reshape(-1))
    return [*found, *map(gradients.get, specs)]


def _learning(name: str, value: Any, sums: Mapping[str, Array], peaks: Mapping[str, Array]) -> Any:
    if not isinstance(value, Function):
        return value
    own = [{key: each[f"{name}.{key}"] for key in value.tensors if f"{name}.{key}" in each} for each in (sums, peaks)]
    return Learning(value, *own) if any(own) else value
