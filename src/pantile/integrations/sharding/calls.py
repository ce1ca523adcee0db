"""An operator's call on DTensors: they are redistributed as its plan says, and it runs on each rank's own parts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate

from pantile.frameworks.torch.refusal import is_followed, refusing
from pantile.integrations.sharding.plans import Plan
from pantile.integrations.sharding.rules import MAY_BE_PLAIN, RULES
from pantile.runtime.operator import Operator
from pantile.runtime.spec import row_major
from pantile.runtime.tables import bound_tensors, rebind


def call(operator: Operator, tensors: Sequence[Any], values: Sequence[Any]) -> list[Any]:
    """The operator's outputs, as DTensors."""
    if operator.written and not torch.compiler.is_compiling() and is_followed(tensors):
        # A DTensor has a history apart from its local tensor's, so what is written must join the graph here.
        return [*refusing(operator.underivable, tensors, torch.no_grad()(lambda: call(operator, tensors, values)))]
    options = dict(zip(operator.options, values))
    arguments, bound = dict(zip(operator.tensors, tensors)), bound_tensors(options.items())
    given, mesh = _on_one_mesh(operator.name, {**arguments, **bound}, list(bound))
    rule, written = RULES.get(operator.key, ""), [operator.tensors[position] for position in operator.written]
    plan = Plan(rule if isinstance(rule, str) else rule(**arguments, **options), given, written, mesh)
    for name in written:
        if name in given and given[name].placements != plan.placements(name):
            raise ValueError(
                f"{operator.name}: {name} is written in place, so it cannot be redistributed from "
                f"{given[name].placements} to {plan.placements(name)}, as this call needs"
            )
    local = {name: _local(plan, name, x) for name, x in given.items()}
    options = rebind(options, iter([local[name] for name in bound]))
    results = operator(*[local.get(name) for name in operator.tensors], *options.values())
    if written and not torch.compiler.is_compiling():  # a DTensor counts its changes apart from its local tensor
        torch.autograd.graph.increment_version([given[name] for name in written if name in given])
    outputs = list(results) if isinstance(results, tuple) else [results]
    if options.get("reduction") == "mean" and any(plan.split):
        outputs = [outputs[0] * _share(plan, mesh, local["target"], options["ignore_index"])]
    return [None if y is None else _whole(plan, mesh, position, y) for position, y in enumerate(outputs)]


def _on_one_mesh(owner: str, tensors: dict[str, Any], bound: list[str]) -> tuple[dict[str, Any], Any]:
    """The tensors that are there, all as DTensors, and their mesh."""
    first = next(iter([name for name, x in tensors.items() if isinstance(x, DTensor)]))
    mesh, given = tensors[first].device_mesh, {}
    for name, x in tensors.items():
        if isinstance(x, DTensor):
            if x.device_mesh != mesh:
                raise ValueError(f"{owner}: {name} is on {x.device_mesh} but {first} is on {mesh}")
            given[name] = x
        elif x is not None:
            # A plain tensor may well be one rank's own, as an activation is beside a weight that FSDP has not gathered.
            if not (isinstance(x, torch.Tensor) and (name in MAY_BE_PLAIN or name in bound)):
                raise TypeError(f"{owner}: {name} must be a DTensor, as {first} is, got {type(x).__name__}")
            # Each rank may have drawn a seed of its own, and they must agree on one.
            placement = Partial("max") if name == "seed" else Replicate()
            given[name] = DTensor.from_local(x, mesh, [placement] * mesh.ndim, run_check=False)
    return given, mesh


def _local(plan: Plan, name: str, x: Any) -> Any:
    mesh, placements = x.device_mesh, plan.placements(name)
    if x.placements != placements:
        x = x.redistribute(mesh, placements)
    local = x.to_local(grad_placements=plan.gradient_placements(name))
    if name in plan.added and "k" in plan.split:
        # The other ranks get zeros and not None, since all must take part in what the gradient sets off.
        later = any(mesh.get_local_rank(dim) > 0 for dim, axis in enumerate(plan.split) if axis == "k")
        return local.masked_fill(local.new_full((), later, dtype=torch.bool), 0)
    return local


def _share(plan: Plan, mesh: Any, target: torch.Tensor, ignore_index: int) -> Any:
    """This rank's part of all the rows that a mean counts."""
    count = (target.long() != ignore_index).sum()
    return count / _whole(plan, mesh, 0, count).to_local().clamp(min=1)


def _whole(plan: Plan, mesh: Any, position: int, y: torch.Tensor) -> Any:
    placements, shape = plan.output(position, y.shape)
    summed = tuple([Replicate() if placement.is_partial() else placement for placement in placements])
    if summed == placements:
        return _wrapped(y, mesh, placements, shape)
    whole = _Terms.apply(y, mesh, placements, summed, shape)  # type: ignore[no-untyped-call]
    return whole if shape else whole.redistribute(mesh, summed)  # `item` would read one term of a partial number


def _wrapped(y: torch.Tensor, mesh: Any, placements: Any, shape: list[int]) -> Any:
    return DTensor.from_local(y, mesh, placements, run_check=False, shape=torch.Size(shape), stride=row_major(shape))


class _Terms(torch.autograd.Function):
    """Each term of a sum gets its whole gradient. Some versions of `from_local` would hand on a partial one."""

    @staticmethod
    def forward(ctx: Any, y: torch.Tensor, mesh: Any, placements: Any, summed: Any, shape: list[int]) -> Any:
        ctx.summed = summed
        return _wrapped(y, mesh, placements, shape)

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Any, ...]:
        return grad.redistribute(grad.device_mesh, ctx.summed).to_local(), None, None, None, None
