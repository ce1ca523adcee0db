"""Passes under `torch.func`'s transforms, and under autograd where a graph holds them. What an operator writes is
computed as a new tensor and copied back, so PyTorch's own rules for `copy_` apply to it."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from pantile.backends import simulation
from pantile.frameworks.torch import launches
from pantile.frameworks.torch.refusal import check_writes, is_followed, refuse_tangents, refusing
from pantile.runtime.kernel_operator import UNBOUND
from pantile.runtime.operator import Operator, stack
from pantile.runtime.passes import Pass
from pantile.runtime.tables import bound_tensors, rebind

_C: Any = torch._C


def _as_pass(operator: Operator, tensors: Sequence[Any], options: dict[str, Any]) -> tuple[Pass, list[Any]]:
    bound = bound_tensors(options.items()).values()
    return Pass(operator, rebind(options, itertools.repeat(UNBOUND))), [*tensors, *bound]


def call(operator: Operator, tensors: Sequence[Any], options: dict[str, Any]) -> Sequence[Any]:
    """The operator's outputs, as one op of the dispatcher."""
    forward, given = _as_pass(operator, tensors, options)
    if any(tensors[position] is not None for position in operator.written):
        return launches.run_in_place(forward, given)
    results = launches.run(forward, given)
    return results[: len(results) - len(operator.written)]


def apply(operator: Operator, tensors: Sequence[Any], options: dict[str, Any]) -> Sequence[Any]:
    """The operator's outputs, joined to every level of differentiation."""
    return _apply(*_as_pass(operator, tensors, options))


def _apply(forward: Pass, tensors: Sequence[Any]) -> Sequence[Any]:
    operator = forward.operator
    check_writes(operator, tensors)
    forward, results = _differentiable(forward, tensors)
    count = forward.layout(forward.examples(tensors)).outputs
    for position, value in zip(operator.written, results[count:], strict=False):
        if value is not None:
            tensors[position].copy_(value.detach() if position in operator.constant else value)
    return results[:count]


def _differentiable(forward: Pass, tensors: Sequence[Any]) -> tuple[Pass, Sequence[Any]]:
    """The pass as it was run, which saves what its backward pass needs, and its results."""
    operator, learning = forward.operator, [torch.is_grad_enabled() and _is_learning(x) for x in tensors]
    if any(learning) and operator.backward is not None and not forward.save:
        specs = launches.example_specs(forward.examples(tensors))
        saving = operator.saving_options(launches.example_options(forward), specs, learning)
        forward = replace(forward, options=saving | forward.options, save=True)
    results = _Forward.apply(forward, *tensors)  # type: ignore[no-untyped-call]
    return forward, results if any(learning) else [None if y is None else y.detach() for y in results]


def _is_learning(x: Any) -> bool:
    """Whether it requires a gradient at any level of the transforms, or below them."""
    while x is not None and not x.requires_grad:
        x = _C._functorch.get_unwrapped(x) if _C._functorch.is_functorch_wrapped_tensor(x) else None
    return x is not None


def differentiate(
    operator: Operator, grads: Sequence[Any], residuals: Sequence[Any], wanted: Any, options: dict[str, Any]
) -> Sequence[Any]:
    """The wanted gradients of a call that was made eagerly."""
    backward, given = _as_pass(operator, [*grads, *residuals], options)
    found: Sequence[Any] = _Backward.apply(replace(backward, wanted=wanted, grads=len(grads)), *given)  # type: ignore[no-untyped-call]
    return found


def _batched(function: Any, info: Any, dims: Sequence[Any], call: Pass, *tensors: Any) -> tuple[Any, Any]:
    """The rule for `vmap`."""
    moved = [x if dim is None else x.movedim(dim, 0) for x, dim in zip(tensors, dims[1:], strict=True)]
    mapped, count = [dim is not None for dim in dims[1:]], info.batch_size
    results = _stacked(call, moved, mapped, count) if function is _Forward and not call.depth else None
    if results is None:
        wholes = [x if x is None or own else x.expand(count, *x.shape) for x, own in zip(moved, mapped, strict=True)]
        results = function.apply(replace(call, depth=call.depth + 1), *wholes)
    return tuple(results), tuple(None if y is None else 0 for y in results)


def _stacked(call: Pass, tensors: Sequence[Any], mapped: Sequence[bool], count: int) -> list[Any] | None:
    """The results of one ordinary call on the examples joined along their first axis, if the operator allows it."""
    operator = call.operator
    specs = call.examples([x[0] if own and count else x for x, own in zip(tensors, mapped, strict=True)])
    larger = (
        operator.stacked(specs, rebind(call.options, iter(specs[len(operator.tensors) :])), count) if count else None
    )
    if larger is None or any(own and one is many for own, one, many in zip(mapped, specs, larger, strict=True)):
        return None
    results, joined = call.layout(specs).results, call.layout(larger).results
    if [y and y.ndim and stack(y, count) for y in results] != joined:
        return None
    given = [
        x if one is many else (x if own else x.expand(count, *x.shape)).flatten(0, 1)
        for x, own, one, many in zip(tensors, mapped, specs, larger, strict=True)
    ]
    found = _Forward.apply(call, *given)  # type: ignore[no-untyped-call]
    return [spec and y.unflatten(0, (count, spec.shape[0])) for y, spec in zip(found, results, strict=True)]


class _Forward(torch.autograd.Function):
    """Its residuals are results too, through which a second derivative would pass, so that asking for one raises."""

    @staticmethod
    def forward(call: Pass, *tensors: Any) -> tuple[Any, ...]:
        return tuple(launches.run(call, tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Any]) -> None:
        call, *tensors = inputs
        ctx.call, ctx.specs, ctx.simulation = call, call.examples(tensors), simulation.active.get()
        layout, known = call.layout(ctx.specs), [*tensors, *output]
        ctx.outputs = layout.outputs
        ctx.set_materialize_grads(False)
        residuals = [None if position is None else known[position] for position in layout.saved]
        ctx.save_for_backward(*residuals, *tensors[len(call.operator.tensors) :])

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        call, operator = ctx.call, ctx.call.operator
        changed = dict(zip(operator.written, grads[ctx.outputs :], strict=False))
        given = [*grads[: ctx.outputs], *(changed[position] for position in operator.changing)]
        wanted = [spec if need else None for spec, need in zip(ctx.specs, ctx.needs_input_grad[1:], strict=True)]
        if all(grad is None for grad in given) or not any(wanted):
            return (None,) * (1 + len(wanted))
        backward = replace(call, save=False, wanted=wanted, grads=len(given))
        simulating = ctx.simulation is not None and simulation.active.get() is None
        with simulation.entered(ctx.simulation) if simulating else contextlib.nullcontext():
            return None, *_Backward.apply(backward, *given, *ctx.saved_tensors)  # type: ignore[no-untyped-call]

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise NotImplementedError(f"pantile's {ctx.call.operator.name} has no forward-mode derivative")

    @staticmethod
    def vmap(info: Any, dims: Sequence[Any], *arguments: Any) -> tuple[Any, Any]:
        return _batched(_Forward, info, dims, *arguments)


class _Backward(torch.autograd.Function):
    @staticmethod
    def forward(call: Pass, *tensors: Any) -> tuple[Any, ...]:
        return tuple(launches.run(call, tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Any]) -> None:
        ctx.owner = inputs[0].operator.name

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> None:
        raise RuntimeError(f"pantile's {ctx.owner} has no second derivative, so double backward is not supported")

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise NotImplementedError(f"pantile's {ctx.owner} has no forward-mode derivative")

    @staticmethod
    def vmap(info: Any, dims: Sequence[Any], *arguments: Any) -> tuple[Any, Any]:
        return _batched(_Backward, info, dims, *arguments)


def _autograd(op: Any, keys: Any, text: str, *arguments: Any) -> Any:
    """The Autograd kernel of the ops in `launches`."""
    *lists, integers, numbers = arguments
    present = [x for each in lists for x in each]

    def below() -> Any:
        if len(lists) > 1:  # or a traced backward pass would read the new values of a tensor that it saved
            torch.autograd.graph.increment_version(lists[1])
        with _C._AutoDispatchBelowAutograd():
            return op.redispatch(keys & _C._after_autograd_keyset, text, *arguments)

    refuse_tangents("call", present)
    if not is_followed(present):
        return below()
    launch = launches.read(text, integers, numbers)
    call, operator, (tensors, buffers) = launch.call, launch.call.operator, launch.tensors(*lists)
    if _C._are_functorch_transforms_active():
        raise RuntimeError(
            f"pantile's {operator.name} is in an exported program, which torch.func cannot differentiate"
        )
    if len(lists) == 1:
        is_forward = call.wanted is None
        results = _differentiable(call, tensors)[1] if is_forward else _Backward.apply(call, *tensors)  # type: ignore[no-untyped-call]
        return [y for y in results[: len(launch.results)] if y is not None]
    if operator.backward is None:
        refusing(operator.underivable, tensors, lambda: below() or buffers)
    else:
        for buffer, y in zip(buffers, [y for y in _apply(call, tensors) if y is not None], strict=True):
            buffer.copy_(y)
    return None


for _name, _overload in itertools.product(launches.SCHEMAS, ("default", "uncaptured")):
    _op = getattr(getattr(torch.ops.pantile, _name), _overload)
    launches.LIBRARY.impl(_op, functools.partial(_autograd, _op), "Autograd", with_keyset=True)  # type: ignore[no-untyped-call]
