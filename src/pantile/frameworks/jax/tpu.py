"""What a call becomes on a TPU, and in the simulation of one: its plan's kernels as `pallas_call`s.

Pallas's interpreter runs a kernel as ordered callbacks on global state. So a simulated call has an ordered effect,
whose token it lends to those callbacks. JAX has no public way to declare one.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
from jax._src import callback, effects
from jax.interpreters import mlir

from pantile.frameworks.jax.tpu_replay import Memories
from pantile.targets import TPUS, Feature, Target

if TYPE_CHECKING:
    from pantile.frameworks.jax.primitive import Job

_KINDS = {"TPU v5 lite": "tpu_v5e", "TPU v5e": "tpu_v5e", "TPU v6 lite": "tpu_v6e", "TPU v6e": "tpu_v6e"}


class _Interpreted(effects.Effect):
    """Its results are a pure function of its operands, so it may be differentiated and computed again."""


_INTERPRETED = _Interpreted()
for _allowed in (
    effects.ordered_effects,
    effects.shardable_ordered_effects,
    effects.lowerable_effects,
    effects.control_flow_allowed_effects,
    effects.custom_derivatives_allowed_effects,
    effects.remat_allowed_effects,
):
    _allowed.add_type(_Interpreted)


def is_simulated(job: Job) -> bool:
    return job.simulated is not None and job.simulated.target.has(Feature.VECTOR_CORE)


def effects_of(job: Job) -> frozenset[Any]:
    return frozenset([_INTERPRETED] if is_simulated(job) else [])


def target_of(device: Any) -> Target:
    if device.device_kind not in _KINDS:
        raise RuntimeError(f"this is a {device.device_kind}, but Pantile only has targets for {', '.join(TPUS)}")
    return TPUS[_KINDS[device.device_kind]]


def _local_target() -> Target:
    try:
        device = jax.local_devices(backend="tpu")[0]
    except RuntimeError:  # it is being lowered for a platform that this machine lacks
        return TPUS["tpu_v5e"]
    return target_of(device)


def _lowered(ctx: Any, operands: Sequence[Any], job: Job, target: Target, interpret: bool) -> Any:
    plan = job.record(target)
    return mlir.lower_fun(lambda *given: Memories(job.spread(given)).carry_out(plan, interpret))(ctx, *operands)


def simulation(ctx: Any, *operands: Any, job: Job) -> Any:
    assert job.simulated is not None
    lent = callback._OrderedIOEffect
    inner = ctx.replace(tokens_in=mlir.TokenSet({lent: ctx.tokens_in.get(_INTERPRETED)}), tokens_out=None)
    results = _lowered(inner, operands, job, job.simulated.target, interpret=True)
    ctx.set_tokens_out(ctx.tokens_in.update_tokens(mlir.TokenSet({_INTERPRETED: inner.tokens_out.get(lent)})))
    return results


def rule(ctx: Any, *operands: Any, job: Job) -> Any:
    if is_simulated(job):
        return simulation(ctx, *operands, job=job)
    return _lowered(ctx, operands, job, _local_target(), interpret=False)
