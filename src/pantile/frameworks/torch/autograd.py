"""Operators under PyTorch's autograd."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch

from pantile.backends import simulation
from pantile.frameworks.torch.modes import is_deterministic, is_transformed, is_watched
from pantile.frameworks.torch.refusal import check_writes, first_order
from pantile.frameworks.torch.shortcut import PLAIN, make_shortcut
from pantile.runtime.frameworks import Entry, Form, outside_compiler
from pantile.runtime.operator import Manner, Operator
from pantile.runtime.plans import Keep, wrapping
from pantile.runtime.replay import Replay
from pantile.runtime.spec import TensorSpec
from pantile.runtime.tables import bound_tensors, rebind, remember

_LIMIT = 256  # kinds of backward pass of one operator

_spec = functools.lru_cache(maxsize=1024)(TensorSpec)
_manner = functools.cache(Manner)
_C: Any = torch._C
_is_retained = torch._C._autograd._get_current_graph_task_keep_graph


class _Backward:
    """The backward pass of calls with these options, whose inputs need gradients of these dtypes or none."""

    def __init__(self, operator: Operator, options: dict[str, Any], dtypes: Sequence[Any], is_bound: bool) -> None:
        self.operator, self.options, self.dtypes, self.is_bound = operator, options, dtypes, is_bound
        self.wanted = [position for position, dtype in enumerate(dtypes) if dtype is not None]
        self.enter: Entry | None = None

    def run(
        self,
        grads: Sequence[Any],
        saved: Sequence[Any],
        scalars: Sequence[Any],
        shapes: Sequence[Any],
        simulated: simulation.Simulation | None,
        keep: Keep = None,
    ) -> tuple[Any, ...]:
        """What `backward` gives autograd. `shapes` are those of the wanted gradients."""
        operator, left = self.operator, iter(shapes)
        wanted = [None if dtype is None else _spec(next(left), dtype) for dtype in self.dtypes]
        if all(grad is None for grad in grads):
            return (None,) * (2 + len(wanted))
        count = len(saved) - len(wanted) + len(operator.tensors)
        options = rebind(self.options, iter(saved[count:])) if self.is_bound else self.options
        options, residuals = {**options, "scalars": scalars} if scalars else options, saved[:count]
        last = operator.last_backward is not None and not (_is_retained() or torch.is_grad_enabled())

        def run() -> Sequence[Any]:
            if all(x is None or type(x) in PLAIN for x in (*grads, *saved)) and not is_watched():
                manner = _manner(last=last, deterministic=is_deterministic())
                return operator.run_backward(grads, residuals, wanted, options, manner, wrapping(keep, _padded))
            from pantile.frameworks.torch import library, transforms

            if operator.has_ops and not is_transformed():
                return library.call_backward(operator, grads, residuals, wanted, options)
            return transforms.differentiate(operator, grads, residuals, wanted, options)

        return None, None, *first_order(operator.name, run, [*grads, *saved], simulated)

    def shortcut(self, tensors: int, scalars: int) -> Entry:
        """It takes the tensors, the scalars, the number of gradients, what decides the manner, and the shapes."""

        def general(arguments: tuple[Any, ...], keep: Keep) -> Any:
            *values, grads, _, _, shapes = arguments
            end = len(values) - scalars
            return self.run(values[:grads], values[grads:end], values[end:], shapes, None, keep)

        return make_shortcut(Form(self.operator.name, general, (True,) * tensors, scalars, (False,) * 3, shaped=True))


def _padded(replay: Replay, *arguments: Any) -> tuple[Any, ...]:
    return None, None, *replay(*arguments)


def apply(operator: Operator, tensors: Sequence[Any], options: dict[str, Any], keep: Keep) -> Sequence[Any]:
    """The outputs, joined to the graph. `keep` is offered a plan whose replay does the same."""
    function, count = _function(operator.name), len(operator.tensors)
    given = [*tensors, *bound_tensors(options.items()).values()]
    if operator.written and not _can_write_in_place(operator, given):
        from pantile.frameworks.torch import transforms

        return transforms.apply(operator, tensors, options)
    specs = [None if x is None else _spec(x.shape, x.dtype) for x in given]
    saving = functools.partial(
        operator.saving_options, options, learning=[x is not None and x.requires_grad for x in given]
    )
    options = saving(specs)
    late, scalars = operator.late_options(options)
    dtypes = tuple(x.dtype if x is not None and x.requires_grad else None for x in given)
    if len(given) > count:
        backward = _Backward(operator, options, dtypes, True)
    else:
        table, key = operator.differentiated, (dtypes, *operator._key(late))
        backward = table.get(key) or remember(table, key, _Backward(operator, options, dtypes, False), _LIMIT)
    join = super(torch.autograd.Function, function).apply  # a warm call is under no transform, which the rest is for

    def joined(replay: Replay, arguments: Sequence[Any], addresses: Sequence[int], scalars: Sequence[Any]) -> Any:
        return join(backward, (replay, addresses, scalars), *arguments[:count])

    def run(tensors: Sequence[Any], *_: Any) -> Any:
        return operator.run_forward(tensors[:count], options, save=True, eager=True, keep=keep)

    def saves_the_same(numbers: Sequence[int]) -> bool:
        left = iter(numbers)  # each shape, and then as many strides
        return saving([x and _spec(tuple(islice(left, 2 * x.ndim))[: x.ndim], x.dtype) for x in specs]) == options

    keep = None if operator.written else wrapping(keep, joined, saves_the_same if operator.saves_by_size else None)
    results: Sequence[Any] = function.apply(backward, (run, (), scalars), *given)
    return results[: len(results) - len(operator.changing)]


def _can_write_in_place(operator: Operator, tensors: Sequence[Any]) -> bool:
    """A function that changes a view may return nothing else, and a saved tensor must not change with its alias."""
    check_writes(operator, tensors)
    present = [(position, x) for position, x in enumerate(tensors) if x is not None]
    written = [(position, x) for position, x in present if position in operator.written]
    if any(x._base is not None for position, x in written if position in operator.changing):
        return False
    return not any(_C._is_alias_of(x, y) for position, x in written for other, y in present if other != position)


def _forward(ctx: Any, backward: _Backward, call: tuple[Replay, Any, Any], *tensors: Any) -> tuple[Any, ...]:
    (run, addresses, scalars), operator = call, backward.operator
    outputs, residuals = run(tensors, addresses, scalars)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*residuals, *tensors[len(operator.tensors) :])
    ctx.call = backward, scalars, [tensors[position].shape for position in backward.wanted], simulation.active.get()
    if not operator.changing:
        return tuple(outputs)
    changed = [tensors[position] for position in operator.changing]
    ctx.mark_dirty(*[x for x in changed if x is not None])
    return *outputs, *changed


def _backward(ctx: Any, *grads: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():  # as under compiled autograd
        return outside_compiler(_backward)(ctx, *grads)
    (backward, scalars, shapes, simulated), saved = ctx.call, ctx.saved_tensors
    if simulated or backward.is_bound or torch.is_grad_enabled():
        return backward.run(grads, saved, scalars, shapes, simulated)
    if backward.enter is None:
        backward.enter = backward.shortcut(len(grads) + len(saved), len(scalars))
    return backward.enter((*grads, *saved, *scalars, len(grads), _is_retained(), is_deterministic(), shapes))


@functools.cache
def _function(name: str) -> Any:
    """A class for each name, which autograd shows in `grad_fn` and in its errors."""
    methods = {"forward": staticmethod(_forward), "backward": staticmethod(_backward)}
    function: Any = type(f"Pantile{name.title().replace('_', '')}", (torch.autograd.Function,), methods)
    function._backward_cls.apply = _backward  # or the engine would look for it on every pass
    return function
