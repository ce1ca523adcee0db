"""An operator's warm eager call: one flat key, one look-up, and the plan's replay.

It is generated for each operator, because a loop over two tensors already costs a tenth of the whole call. A plan is
only ever filed here by the general path, so every check that depends on the key alone has been made.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import torch
from torch.autograd import forward_ad

from pantile.ir.program import ALIGNMENT
from pantile.runtime.tables import remember

if TYPE_CHECKING:
    from pantile.runtime.operator import Entry, Operator
    from pantile.runtime.plans import Ready

PLAIN = frozenset({torch.Tensor, torch.nn.Parameter})
"""Tensor types that intercept nothing."""

_LIMIT = 2048

_SOURCE = """
def enter(arguments):
    key = ready = None
    try:
        {tensors}{options}= arguments
        if {plain} and not (modes() or tracing() or transforms() or forward_ad._current_level >= 0{unusual}):
            {addresses}
            key = ({key})
            ready = find(key)
    except (RuntimeError, TypeError, ValueError):  # no storage, an unhashable option, or too few: say why below
        key = None
    if ready is None or not ready[0]():
        return dispatch(arguments, key and partial(keep, key))
    results = ready[1](arguments, ({pointers}), ())
    return results[0] if len(results) == 1 else results
"""


def make(operator: Operator) -> Entry:
    """The operator's entry point, with a table of its own."""
    plain, gradients, addresses, key = [], [], [], []
    for i, name in enumerate(operator.tensors):
        present = f"t{i} is not None and " if name in operator.optional else ""
        plain.append(f"(t{i} is None or type(t{i}) in plain)" if present else f"type(t{i}) in plain")
        gradients.append(f"{present}t{i}.requires_grad")
        addresses.append(f"a{i} = {present}t{i}.data_ptr()")
        # A null address is its own case: meta tensors and freed ones have it, and must not meet a plan.
        facts = ["shape", "stride()", "dtype", "get_device()", "is_neg()"]
        key += [f"{present}t{i}.{fact}" for fact in facts] + [f"a{i} & {ALIGNMENT - 1} if a{i} else None"]
    for i, kinds in enumerate(operator.options.values()):
        key += [f"o{i}"] if float in kinds else [f"o{i}", f"type(o{i})"]
    unusual = " or autocast()" if operator.autocast else ""
    if operator.backward is not None:
        unusual += f" or differentiating() and ({' or '.join(gradients)})"
    source = _SOURCE.format(
        tensors="".join(f"t{i}, " for i in range(len(operator.tensors))),
        options="".join(f"o{i}, " for i in range(len(operator.options))),
        plain=" and ".join(plain),
        unusual=unusual,
        addresses="; ".join(addresses),
        key=", ".join(key),
        pointers="".join(f"a{i}, " for i in range(len(operator.tensors))),
    )
    table: dict[Hashable, Ready] = {}
    native: Any = torch._C
    scope: dict[str, Any] = {
        "plain": PLAIN,
        "modes": native._len_torch_dispatch_stack,
        "tracing": native._is_tracing,
        "transforms": native._are_functorch_transforms_active,
        "autocast": native._is_any_autocast_enabled,
        "differentiating": torch.is_grad_enabled,
        "forward_ad": forward_ad,
        "find": table.get,
        "keep": functools.partial(remember, table, limit=_LIMIT),
        "partial": functools.partial,
        "dispatch": operator.dispatch,
    }
    exec(compile(source, f"<pantile {operator.name}>", "exec"), scope)
    entry: Entry = scope["enter"]
    return entry
