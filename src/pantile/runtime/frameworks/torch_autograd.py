"""Operators under PyTorch's autograd."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from pantile.runtime import simulation
from pantile.runtime.frameworks.torch_shortcut import PLAIN
from pantile.runtime.frameworks.torch_tensors import is_watched
from pantile.runtime.spec import TensorSpec
from pantile.runtime.tables import bound_tensors

if TYPE_CHECKING:
    from pantile.runtime.operator import Operator


def apply(operator: Operator, tensors: Sequence[Any], options: dict[str, Any]) -> Sequence[Any]:
    outputs: Sequence[Any] = _function(operator).apply(options, *tensors)
    return outputs


@functools.cache
def _function(operator: Operator) -> Any:
    """A class for each operator, whose name autograd shows in `grad_fn` and in its errors."""

    def forward(ctx: Any, options: dict[str, Any], *tensors: Any) -> tuple[Any, ...]:
        outputs, residuals = operator.run_forward(tensors, options, save=True)
        ctx.set_materialize_grads(False)
        # A function's tensors are saved only so that autograd notices if they change.
        ctx.save_for_backward(*residuals, *bound_tensors(options.items()).values())
        needs = ctx.needs_input_grad[1:]
        ctx.wanted = [TensorSpec(x.shape, x.dtype) if need else None for x, need in zip(tensors, needs, strict=True)]
        ctx.options, ctx.residuals, ctx.simulation = options, len(residuals), simulation.active.get()
        return tuple(outputs)

    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        if all(grad is None for grad in grads):
            return (None,) * (1 + len(ctx.wanted))
        residuals = ctx.saved_tensors[: ctx.residuals]

        def run() -> Sequence[Any]:
            if not all(x is None or type(x) in PLAIN for x in (*grads, *residuals)) or is_watched():
                from pantile.runtime.frameworks import torch_library

                return torch_library.call_backward(operator, grads, residuals, ctx.wanted, ctx.options)
            return operator.run_backward(grads, residuals, ctx.wanted, ctx.options, fresh=False)

        return None, *first_order(operator.name, run, [*grads, *residuals], ctx.simulation)

    def jvp(ctx: Any, *tangents: Any) -> None:
        raise NotImplementedError(f"pantile's {operator.name} has no forward-mode derivative")

    methods = {each.__name__: staticmethod(each) for each in (forward, backward, jvp)}
    return type(f"Pantile{operator.name.title().replace('_', '')}", (torch.autograd.Function,), methods)


def first_order(
    name: str, run: Callable[[], Sequence[Any]], used: Sequence[Any], simulated: simulation.Simulation | None
) -> Sequence[Any]:
    """The gradients that `run` computes from `used`. Differentiating them again raises, where it would give zeros."""
    if simulated is not None and simulation.active.get() is None:
        with simulation.entered(simulated):
            return first_order(name, run, used, None)
    if not torch.is_grad_enabled():
        return run()
    # The leaf keeps the gradients in the graph even if nothing that was saved is in it.
    leaf = torch.empty(0, requires_grad=True)
    gradients: Sequence[Any] = _FirstOrder.apply(name, run, leaf, *used)  # type: ignore[no-untyped-call]
    return gradients


class _FirstOrder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, run: Callable[[], Sequence[Any]], *used: Any) -> tuple[Any, ...]:
        ctx.operator = name
        return tuple(run())

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> None:
        raise RuntimeError(f"pantile's {ctx.operator} has no second derivative, so double backward is not supported")
