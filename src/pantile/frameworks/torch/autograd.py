"""Operators under PyTorch's autograd."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from pantile.backends import simulation
from pantile.frameworks.torch.modes import is_deterministic, is_watched
from pantile.frameworks.torch.refusal import first_order
from pantile.frameworks.torch.shortcut import PLAIN
from pantile.runtime.spec import TensorSpec
from pantile.runtime.tables import bound_tensors, rebind

if TYPE_CHECKING:
    from pantile.runtime.operator import Operator
    from pantile.runtime.plans import Keep, Ready


_spec = functools.lru_cache(maxsize=1024)(TensorSpec)
_is_retained = torch._C._autograd._get_current_graph_task_keep_graph


def apply(operator: Operator, tensors: Sequence[Any], options: dict[str, Any], keep: Keep) -> Sequence[Any]:
    """The outputs, joined to the graph. `keep` is offered a plan whose replay does the same."""
    run = functools.partial(
        operator.run_forward, options=options, save=True, keep=keep and _joined(operator, options, keep)
    )
    bound = bound_tensors(options.items()).values()
    outputs: Sequence[Any] = _function(operator).apply(run, options, *tensors, *bound)
    return outputs


def _joined(operator: Operator, options: dict[str, Any], keep: Callable[[Ready], object]) -> Keep:
    join, count = _function(operator).apply, len(operator.tensors)

    def offer(ready: Ready) -> None:
        def replay(arguments: Sequence[Any], addresses: Sequence[int], scalars: Sequence[Any]) -> Any:
            return join(lambda tensors: ready.replay(tensors, addresses, scalars), options, *arguments[:count])

        keep(ready._replace(replay=replay))

    return offer


@functools.cache
def _function(operator: Operator) -> Any:
    """A class for each operator, whose name autograd shows in `grad_fn` and in its errors."""
    count = len(operator.tensors)

    def forward(
        ctx: Any, run: Callable[[Sequence[Any]], Any], options: dict[str, Any], *tensors: Any
    ) -> tuple[Any, ...]:
        outputs, residuals = run(tensors[:count])
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*residuals, *tensors[count:])
        needs = ctx.needs_input_grad[2:]
        ctx.wanted = [_spec(x.shape, x.dtype) if need else None for x, need in zip(tensors, needs, strict=True)]
        ctx.options, ctx.residuals, ctx.simulation = options, len(residuals), simulation.active.get()
        return tuple(outputs)

    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        if all(grad is None for grad in grads):
            return (None,) * (2 + len(ctx.wanted))
        saved = ctx.saved_tensors
        residuals, bound = saved[: ctx.residuals], saved[ctx.residuals :]
        options = rebind(ctx.options, iter(bound)) if bound else ctx.options
        last = operator.last_backward is not None and not (_is_retained() or torch.is_grad_enabled())

        def run() -> Sequence[Any]:
            if not all(x is None or type(x) in PLAIN for x in (*grads, *saved)) or is_watched():
                from pantile.frameworks.torch import library

                return library.call_backward(operator, grads, residuals, ctx.wanted, options)
            return operator.run_backward(
                grads, residuals, ctx.wanted, options, fresh=False, last=last, deterministic=is_deterministic()
            )

        return None, None, *first_order(operator.name, run, [*grads, *saved], ctx.simulation)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(f"Pantile{operator.name.title().replace('_', '')}", (torch.autograd.Function,), methods)
