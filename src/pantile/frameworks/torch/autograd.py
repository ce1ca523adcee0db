"""Operators under PyTorch's autograd."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from pantile.backends import simulation
from pantile.frameworks.torch.modes import is_deterministic, is_transformed, is_watched
from pantile.frameworks.torch.refusal import check_writes, first_order
from pantile.frameworks.torch.shortcut import PLAIN
from pantile.runtime.frameworks import outside_compiler
from pantile.runtime.operator import Manner, Operator
from pantile.runtime.plans import Keep, wrapping
from pantile.runtime.replay import Replay
from pantile.runtime.spec import TensorSpec
from pantile.runtime.tables import bound_tensors, rebind

_spec = functools.lru_cache(maxsize=1024)(TensorSpec)
_manner = functools.cache(Manner)
_C: Any = torch._C
_is_retained = torch._C._autograd._get_current_graph_task_keep_graph


def apply(operator: Operator, tensors: Sequence[Any], options: dict[str, Any], keep: Keep) -> Sequence[Any]:
    """The outputs, joined to the graph. `keep` is offered a plan whose replay does the same."""
    join, count = _function(operator.name).apply, len(operator.tensors)
    given = [*tensors, *bound_tensors(options.items()).values()]
    if operator.written and not _can_write_in_place(operator, given):
        from pantile.frameworks.torch import transforms

        return transforms.apply(operator, tensors, options)
    specs = [None if x is None else _spec(x.shape, x.dtype) for x in given]
    options = operator.saving_options(options, specs, [x is not None and x.requires_grad for x in given])
    call = operator, options

    def joined(replay: Replay, arguments: Sequence[Any], addresses: Sequence[int], scalars: Sequence[Any]) -> Any:
        own = (operator, {**options, "scalars": scalars}) if scalars else call
        return join(lambda tensors: replay(tensors, addresses, scalars), own, *arguments[:count])

    keep = None if operator.written else wrapping(keep, joined)
    results: Sequence[Any] = join(
        functools.partial(operator.run_forward, options=options, save=True, keep=keep), call, *given
    )
    return results[: len(results) - len(operator.changing)]


def _can_write_in_place(operator: Operator, tensors: Sequence[Any]) -> bool:
    """A function that changes a view may return nothing else, and a saved tensor must not change with its alias."""
    check_writes(operator, tensors)
    present = [(position, x) for position, x in enumerate(tensors) if x is not None]
    written = [(position, x) for position, x in present if position in operator.written]
    if any(x._base is not None for position, x in written if position in operator.changing):
        return False
    return not any(_C._is_alias_of(x, y) for position, x in written for other, y in present if other != position)


def _forward(ctx: Any, run: Callable[[Sequence[Any]], Any], call: Any, *tensors: Any) -> tuple[Any, ...]:
    operator = call[0]
    count = len(operator.tensors)
    outputs, residuals = run(tensors[:count])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*residuals, *tensors[count:])
    needs = ctx.needs_input_grad[2:]
    ctx.wanted = [_spec(x.shape, x.dtype) if need else None for x, need in zip(tensors, needs, strict=True)]
    ctx.call, ctx.residuals, ctx.simulation = call, len(residuals), simulation.active.get()
    if not operator.changing:
        return tuple(outputs)
    changed = [tensors[position] for position in operator.changing]
    ctx.mark_dirty(*[x for x in changed if x is not None])
    return *outputs, *changed


def _backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
    if torch.compiler.is_dynamo_compiling():  # as under compiled autograd
        found: tuple[Any, ...] = outside_compiler(_backward)(ctx, *grads)
        return found
    if all(grad is None for grad in grads):
        return (None,) * (2 + len(ctx.wanted))
    (operator, options), saved = ctx.call, ctx.saved_tensors
    residuals, bound = saved[: ctx.residuals], saved[ctx.residuals :]
    options = rebind(options, iter(bound)) if bound else options
    last = operator.last_backward is not None and not (_is_retained() or torch.is_grad_enabled())

    def run() -> Sequence[Any]:
        if all(x is None or type(x) in PLAIN for x in (*grads, *saved)) and not is_watched():
            manner = _manner(last=last, deterministic=is_deterministic())
            gradients: Sequence[Any] = operator.run_backward(grads, residuals, ctx.wanted, options, manner)
            return gradients
        from pantile.frameworks.torch import library, transforms

        if operator.has_ops and not is_transformed():
            return library.call_backward(operator, grads, residuals, ctx.wanted, options)
        return transforms.differentiate(operator, grads, residuals, ctx.wanted, options)

    return None, None, *first_order(operator.name, run, [*grads, *saved], ctx.simulation)


@functools.cache
def _function(name: str) -> Any:
    """A class for each name, which autograd shows in `grad_fn` and in its errors."""
    methods = {"forward": staticmethod(_forward), "backward": staticmethod(_backward)}
    return type(f"Pantile{name.title().replace('_', '')}", (torch.autograd.Function,), methods)
