"""What `jax.checkpoint` does to a call. A policy that saves an output by name also saves what the backward pass needs.

Otherwise the forward pass would run again for its residuals, such as attention's LSE, which the user cannot name.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jax.ad_checkpoint import Saveable
from jax.extend.core import Var

_SAME_VALUES = {"name", "reshape", "transpose", "squeeze", "broadcast_in_dim", "convert_element_type"}
_SAME_VALUES |= {"sharding_constraint", "reshard"}
_CALLS = {"jit", "closed_call", "shard_map"}


def rule(policy: Callable[..., Any], unknown: Sequence[bool], present: Sequence[bool], eqn: Any) -> tuple[Any, ...]:
    """The equation in each pass, which results are unknown, which the backward pass makes, and what it is handed."""

    def saves(eqn: Any) -> bool:
        return policy(eqn.primitive, *(x.aval for x in eqn.invars), **eqn.params) in (True, Saveable)

    count, later = len(eqn.outvars), any(unknown)
    if not later and (eqn.effects or saves(eqn) or _has_saved_name(eqn, saves)):
        return eqn, None, [False] * count, [False] * count, []
    handed = [x for x, is_present in zip(eqn.invars, present, strict=True) if isinstance(x, Var) and not is_present]
    return None if later else eqn, eqn, [later] * count, [True] * count, handed


def _enclosing() -> Iterator[tuple[Any, Any]]:
    """Each jaxpr that is being split and its present equation, innermost first. JAX hands a rule the equation alone."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name.startswith("_partial_eval_jaxpr_custom") and {"jaxpr", "eqn"} <= set(frame.f_locals):
            yield frame.f_locals["jaxpr"], frame.f_locals["eqn"]
        frame = frame.f_back


def _has_saved_name(call: Any, saves: Callable[[Any], bool]) -> bool:
    leaving: Sequence[int] = range(len(call.outvars))
    for jaxpr, source in _enclosing():
        if source is not call and source.primitive.name not in _CALLS:
            break
        same = {id(source.outvars[position]) for position in leaving}
        for eqn in jaxpr.eqns:
            if eqn.primitive.name in _SAME_VALUES and id(eqn.invars[0]) in same:
                if eqn.primitive.name == "name" and saves(eqn):
                    return True
                same.add(id(eqn.outvars[0]))
        leaving = [position for position, x in enumerate(jaxpr.outvars) if id(x) in same]
    return False
