"""Derivatives that do not exist, under PyTorch. What a call makes or writes gets a node whose backward raises."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from pantile.backends import simulation
from pantile.runtime.frameworks import Underivable
from pantile.runtime.operator import Operator

_C: Any = torch._C
_LIBRARY = torch.library.Library("pantile_autograd", "FRAGMENT")  # type: ignore[no-untyped-call]


def refuse_tangents(owner: str, tensors: Sequence[Any]) -> None:
    """Raises where forward mode would lose a tangent."""
    if forward_ad._current_level < 0:
        return
    unpack: Any = forward_ad.unpack_dual
    for tensor in tensors:
        while isinstance(tensor, torch.Tensor) and _C._functorch.is_batchedtensor(tensor):
            tensor = _C._functorch.get_unwrapped(tensor)
        if isinstance(tensor, torch.Tensor) and unpack(tensor).tangent is not None:
            raise NotImplementedError(f"pantile's {owner} has no forward-mode derivative")


def is_followed(tensors: Sequence[Any]) -> bool:
    """Whether autograd must know of a call on these."""
    return torch.is_grad_enabled() and _C._any_requires_grad(*tensors)


def refusing(call: Underivable, tensors: Sequence[Any], run: Callable[[], Sequence[Any]]) -> Sequence[Any]:
    """The results of `run`, which makes the call on tensors that autograd follows."""
    owner, advice, _, written = call
    changed = [tensors[at] for at in written if tensors[at] is not None]
    _prepare_writes(call, tensors)
    sources = [x for x in tensors if isinstance(x, torch.Tensor) and x.requires_grad]
    results = run()
    made = [y for y in results if y is not None and not any(y is x or y._base is x for x in changed)]
    for y in (*changed, *made):
        # One at a time, since a function that changes a view may return nothing else.
        if y.is_floating_point():
            _NoGradient.apply(y, f"pantile's {owner} has no gradient: {advice}", *(x for x in sources if x is not y))  # type: ignore[no-untyped-call]
    return results


def check_writes(operator: Operator, tensors: Sequence[Any]) -> None:
    """Raises if autograd could not follow what a call is about to write."""
    if torch.is_grad_enabled():
        _prepare_writes(operator.underivable, tensors)
        for at in operator.written:
            if at in operator.constant and tensors[at] is not None and tensors[at].requires_grad:
                raise ValueError(
                    f"{operator.name}: {operator.tensors[at]} requires a gradient, and has none: detach it"
                )


def _prepare_writes(call: Underivable, tensors: Sequence[Any]) -> None:
    owner, _, names, written = call
    for at in written:
        if tensors[at] is not None and (_is_learned(tensors[at]) or _is_learned(tensors[at]._base)):
            raise RuntimeError(
                f"{owner}: {names[at]} is written in place, but it is a leaf tensor that requires grad, or a view of "
                "one: call it under torch.no_grad()"
            )
    for x in (tensors[at] for at in written if tensors[at] is not None):
        if x._base is not None:  # PyTorch would not let the history of a view from `unbind` or `no_grad` be rewritten
            _C._autograd._set_creation_meta(x, _C._autograd.CreationMeta.DEFAULT)


def _is_learned(x: torch.Tensor | None) -> bool:
    return x is not None and x.requires_grad and x.is_leaf


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: torch.Tensor, message: str, *sources: torch.Tensor) -> torch.Tensor:
        ctx.mark_dirty(y)
        ctx.set_materialize_grads(False)
        ctx.message, ctx.kinds = message, [(x.shape, x.dtype) for x in (y, *sources)]
        return y

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Any, ...]:
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        if not _C._len_torch_dispatch_stack():
            raise RuntimeError(ctx.message)
        # A compiler traces the backward pass along with the forward one, so the error waits in its graph.
        needs = (ctx.needs_input_grad[0], *ctx.needs_input_grad[2:])
        refuse = torch.ops.pantile_autograd.refuse
        own, *rest = [refuse(grad, *kind, ctx.message) if need else None for kind, need in zip(ctx.kinds, needs)]
        return own, None, *rest


def first_order(
    name: str, run: Callable[[], Sequence[Any]], used: Sequence[Any], simulated: simulation.Simulation | None
) -> Sequence[Any]:
    """The gradients that `run` computes from `used`. Differentiating them again raises, where it would give zeros."""
    if simulated is not None and simulation.active.get() is None:
        with simulation.entered(simulated):
            return first_order(name, run, used, None)
    if not torch.is_grad_enabled() or _C._are_functorch_transforms_active():  # where `run` sees to that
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


def _refuse(grad: torch.Tensor, shape: Sequence[int], dtype: torch.dtype, message: str) -> torch.Tensor:
    """A compiled graph is given zeros for an output that the loss does not use, and they are owed no error."""
    if grad.float().any():
        raise RuntimeError(message)
    return grad.new_zeros(shape, dtype=dtype)


_LIBRARY.define(  # type: ignore[no-untyped-call]
    "refuse(Tensor grad, SymInt[] shape, ScalarType dtype, str message) -> Tensor", tags=(torch.Tag.cudagraph_unsafe,)
)
_LIBRARY.impl("refuse", _refuse, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
torch.library.register_fake(
    "pantile_autograd::refuse", lambda grad, shape, dtype, message: grad.new_empty(shape, dtype=dtype), lib=_LIBRARY
)
