"""The checks that apply under JAX. Its arrays have one layout, so its transforms take the place of strides."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from pantile.ops._registry import Entry, Function
from pantile.testing import data
from pantile.testing.accuracy import Comparison
from pantile.tools.verify import faults
from pantile.tools.verify.faults import Check, Machine, Run
from pantile.tools.verify.jax_bridge import Transform, import_jax, through_jax


def _jitted(function: Function) -> Any:
    return import_jax().jit(function)


def _eager(function: Function) -> Function:
    return function


def _mapped(names: tuple[str, ...], function: Function) -> Any:
    """The call as the second of a batch, whose first has other values in the named inputs."""
    jax = import_jax()

    def pair(x: Any) -> Any:
        return jax.numpy.stack([jax.lax.stop_gradient(jax.numpy.flip(x)) if data.is_float(x) else x, x])

    def call(inputs: Mapping[str, Any]) -> Any:
        batch = {name: pair(x) for name, x in inputs.items() if name in names}
        return jax.tree.map(lambda y: y[1], jax.vmap(lambda own: function({**inputs, **own}))(batch))

    return jax.jit(call)


def _scanned(function: Function) -> Any:
    """The call as the second step of a loop, which is computed again for its gradient."""
    jax = import_jax()

    def call(inputs: Mapping[str, Any]) -> Any:
        steps = jax.tree.map(lambda x: jax.numpy.stack([jax.lax.stop_gradient(x), x]), inputs)
        return jax.tree.map(lambda y: y[1], jax.lax.map(jax.checkpoint(function), steps))

    return jax.jit(call)


def _bridged(run: Run, transform: Transform, entry: Entry, machine: Machine) -> list[Comparison] | None:
    return run(replace(entry, function=through_jax(entry, machine.mode == "gpu", transform)), machine)


def checks(entry: Entry, mode: str, full: bool) -> Iterator[Check]:
    """Every check of one operator. All but one run under `jit`."""

    def check(kind: str, name: str, run: Run, transform: Transform = _jitted) -> Check:
        return Check(kind, name, partial(_bridged, run, transform))

    for case in (*entry.cases, *(entry.large_cases if mode == "gpu" else ())):
        if full or case.quick:
            yield check("accuracy", f"{case.name} {case.dtype}", partial(faults.accurate, case))
    if mode == "simulator" and not full:
        return
    rows, columns = entry.tile
    usual = entry.shaped(rows + 1, columns + 8)
    accurate, names = partial(faults.accurate, usual), tuple(usual.inputs)
    yield check("transforms", "scan and remat", accurate, _scanned)
    for size in [(0, columns), *([(rows, 0), (1, columns), (rows + 1, columns + 1)] if full else [])]:
        yield check("empty and ragged", f"{size[0]} x {size[1]}", partial(faults.accurate, entry.shaped(*size)))
    if not full:
        return
    yield check("transforms", "eagerly, with no gradient", partial(accurate, backward=False), _eager)
    yield check("transforms", f"vmap of {names[0]}", accurate, partial(_mapped, names[:1]))
    yield check("transforms", "vmap of every input", accurate, partial(_mapped, names))
    for refusal in entry.refusals:
        yield check("arguments", refusal.case.name, partial(faults.refused, refusal))
    yield check("hidden writes", "a second call", partial(faults.repeatable, usual))
