"""Operators under PyTorch's autograd."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from pantile.backends import simulation
from pantile.frameworks.torch.modes import is_deterministic, is_watched
from pantile.frameworks.torch.refusal import first_order
from pantile.frameworks.torch.shortcut import PLAIN
from pantile.runtime.operator import Manner, Operator
from pantile.runtime.plans import Keep, wrapping
from pantile.runtime.replay import Replay
from pantile.runtime.spec import TensorSpec
from pantile.runtime.tables import bound_tensors, rebind

_spec = functools.lru_cache(maxsize=1024)(TensorSpec)
_manner = functools.cache(Manner)
_is_retained = torch._C._autograd._get_current_graph_task_keep_graph


def apply(operator: Operator, tensors: Sequence[Any], options: dict[str, Any], keep: Keep) -> Sequence[Any]:
    """The outputs, joined to the graph. `keep` is offered a plan whose replay does the same."""
    join, count = _function(operator).apply, len(operator.tensors)

    def joined(replay: Replay, arguments: Sequence[Any], addresses: Sequence[int], scalars: Sequence[Any]) -> Any:
        return join(lambda tensors: replay(tensors, addresses, scalars), options, *arguments[:count])

    run = functools.partial(operator.run_forward, options=options, save=True, keep=wrapping(keep, joined))
    outputs: Sequence[Any] = join(run, options, *tensors, *bound_tensors(options.items()).values())
    return outputs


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
            manner = _manner(last=last, deterministic=is_deterministic())
            return operator.run_backward(grads, residuals, ctx.wanted, options, manner)

        return None, None, *first_order(operator.name, run, [*grads, *saved], ctx.simulation)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(f"Pantile{operator.name.title().replace('_', '')}", (torch.autograd.Function,), methods)
