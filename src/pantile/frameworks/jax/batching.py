"""What `jax.vmap` does to a call: one larger call where the operator allows it, and otherwise one more grid axis."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from pantile.runtime.operator import stack
from pantile.targets import Feature

if TYPE_CHECKING:
    from pantile.frameworks.jax.primitive import Job


def rule(operands: Sequence[Any], axes: Sequence[int | None], *, job: Job) -> tuple[list[Any], list[int]]:
    operands = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(operands, axes, strict=True)]
    mapped = [axis is not None for axis in axes]
    results = _at_once(job, operands, mapped) or (_in_turn if _is_for_tpu(job) else _on_the_grid)(job, operands, mapped)
    return results, [0] * len(results)


def _at_once(job: Job, operands: Sequence[Any], mapped: Sequence[bool]) -> list[Any] | None:
    """None unless the larger job has room for each mapped operand and gives each call results of its own."""
    count = operands[mapped.index(True)].shape[0]
    larger = job.stacked(count) if count > 1 else None
    if larger is None or len(larger.results) != len(job.results):
        return None
    if not all(x.ndim and stack(x, count) == y for x, y in zip(job.results, larger.results, strict=True)):
        return None
    given = []
    for x, is_mapped, one, many in zip(job.spread(operands), job.spread(mapped), job.specs, larger.specs, strict=True):
        if one == many and not is_mapped:
            given += [] if one is None else [x]
        elif one is not None and one.ndim and stack(one, count) == many:
            x = x if is_mapped else jnp.broadcast_to(x, (count, *x.shape))
            given.append(x.reshape(count * x.shape[1], *x.shape[2:]))
        else:
            return None
    return [y.reshape(count, *shape) for y, (shape, _) in zip(larger(*given), job.carriers, strict=True)]


def _is_for_tpu(job: Job) -> bool:
    """A TPU runs its grid as a loop anyway, and has little room for the scalars of many examples."""
    if job.simulated is not None:
        return job.simulated.target.has(Feature.VECTOR_CORE)
    return jax.default_backend() == "tpu"


def _on_the_grid(job: Job, operands: Sequence[Any], mapped: Sequence[bool]) -> list[Any]:
    count, given = operands[mapped.index(True)].shape[0], job.spread(operands)
    own = tuple(
        bool(x) and (flag or i in job.written) for i, (x, flag) in enumerate(zip(job.specs, job.spread(mapped)))
    )
    for position, flag in enumerate(job.spread(mapped)):
        if own[position] and not flag:
            given[position] = jnp.broadcast_to(given[position], (count, *given[position].shape))
    return job.batched(count, own)(*(x for x in given if x is not None))


def _in_turn(job: Job, operands: Sequence[Any], mapped: Sequence[bool]) -> list[Any]:
    def one(slices: list[Any]) -> list[Any]:
        return job(*(x if part is None else part for x, part in zip(operands, slices, strict=True)))

    return list(jax.lax.map(one, [x if is_mapped else None for x, is_mapped in zip(operands, mapped, strict=True)]))
