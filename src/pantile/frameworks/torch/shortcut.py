"""The warm eager call on a GPU: one flat key, one look-up, and the plan's replay.

It is generated for each operator and kernel, because a loop over two tensors already costs a tenth of the whole call.
A plan is only ever filed here by the general path, so every check that depends on the key alone has been made. With it
comes what gives the plan for other shapes and strides, which are the key's first part.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Any

import torch
from torch.autograd import forward_ad

from pantile.frameworks.torch.many import Recogniser
from pantile.ir.program import ALIGNMENT
from pantile.runtime import plans
from pantile.runtime.frameworks import Entry, Form
from pantile.runtime.plans import Ready, Resize, meeting
from pantile.runtime.tables import remember

PLAIN = frozenset({torch.Tensor, torch.nn.Parameter})
"""Tensor types that intercept nothing."""

_LIMIT = 2048
_MOST_UNROLLED = 32  # tensors

_SOURCE = """
def enter(arguments):
    key = ready = None
    try:
        {names}= arguments
        if {usual}:
            {addresses}
            key = ({geometry}), {key}
            ready = find(key)
    except (RuntimeError, TypeError, ValueError):  # no storage, an unhashable option, too few: the general path says
        key = None
    if ready is not None or (key and (ready := resized(key))):
        valid, replay, hazards, _ = ready
        addresses = ({pointers})
        if valid() and not (hazards and meeting(hazards, addresses)):
            results = replay(arguments, addresses, ({scalars}))
            return results[0] if len(results) == 1 else results or None
    return general(arguments, key and partial(keep, key))
"""

_compiled = functools.lru_cache(maxsize=256)(compile)


def _kind(key: tuple[Any, ...]) -> Hashable:
    return key[1:], *[each and len(each) for each in key[0]]


def make_shortcut(form: Form) -> Entry:
    """An entry point with a table of its own."""
    usual, gradients, addresses, geometry, key = [], [], [], list[str](), []
    count, is_many = len(form.optional), len(form.optional) > _MOST_UNROLLED
    if is_many:
        usual, gradients = [f"(seen := recognise(arguments[:{count}]))"], ["True"]
        addresses, key = ["kind, pointers = seen"], ["kind"]
    for i, optional in enumerate(() if is_many else form.optional):
        present = f"t{i} is not None and " if optional else ""
        usual.append(f"(t{i} is None or type(t{i}) in plain)" if optional else f"type(t{i}) in plain")
        gradients.append(f"{present}t{i}.requires_grad")
        addresses.append(f"a{i} = {present}t{i}.data_ptr()")
        geometry += f"{present}t{i}.shape, ", f"{present}t{i}.stride(), "
        facts = [f"t{i}.{fact}" for fact in ("dtype", "get_device()", "is_neg()")]
        # A null address is its own case: meta tensors and freed ones have it, and must not meet a plan.
        facts.append(f"a{i} & {ALIGNMENT - 1} if a{i} else None")
        key += [f"{present}({', '.join(facts)})"] if optional else facts
    for i in range(form.scalars):  # within this range a scalar needs no conversion, and its type gives its dtype
        usual.append(f"type(s{i}) in numbers and {-(2**31)} <= s{i} < {2**31}")
        key += [f"type(s{i})", f"s{i} < 0"]
    for i, typed in enumerate(form.options):
        key += [f"o{i}", f"type(o{i})"] if typed else [f"o{i}"]
    usual.append("not (modes() or tracing() or transforms())")
    usual.append("forward_ad._current_level < 0")
    if form.autocast:
        usual.append("not autocast()")
    key.append(f"differentiating() and ({' or '.join(gradients) or False}) and ({', '.join(gradients)})")

    def listed(letter: str, count: int) -> str:
        return "".join(f"{letter}{i}, " for i in range(count))

    names = ("*_, " if is_many else listed("t", count)) + listed("s", form.scalars) + listed("o", len(form.options))
    source = _SOURCE.format(
        names=names + "shapes " * form.shaped,
        geometry="".join(geometry) + "*shapes, " * form.shaped,
        usual=" and ".join(usual),
        addresses="; ".join(addresses),
        key=", ".join(key),
        pointers="pointers" if is_many else listed("a", count),
        scalars=listed("s", form.scalars),
    )
    table: dict[Hashable, Ready] = {}
    families: dict[Hashable, Resize] = {}

    def keep(key: tuple[Any, ...], ready: Ready, resize: Resize) -> None:
        remember(table, key, ready, _LIMIT)
        if not is_many:
            remember(families, _kind(key), resize, _LIMIT)

    def resized(key: tuple[Any, ...]) -> Ready | None:
        if not families or (resize := families.get(_kind(key))) is None or plans.interceptor:
            return None
        ready = resize([number for each in key[0] if each for number in each])
        return ready and remember(table, key, ready, _LIMIT)

    native: Any = torch._C
    scope: dict[str, Any] = {
        "plain": PLAIN,
        "recognise": Recogniser(PLAIN),
        "numbers": frozenset({bool, int, float}),
        "modes": native._len_torch_dispatch_stack,
        "tracing": native._is_tracing,
        "transforms": native._are_functorch_transforms_active,
        "autocast": native._is_any_autocast_enabled,
        "differentiating": torch.is_grad_enabled,
        "forward_ad": forward_ad,
        "find": table.get,
        "keep": keep,
        "resized": resized,
        "meeting": meeting,
        "partial": functools.partial,
        "general": form.general,
    }
    exec(_compiled(source, f"<pantile {form.name}>", "exec"), scope)
    entry: Entry = scope["enter"]
    return entry
