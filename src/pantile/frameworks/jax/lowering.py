"""What a call becomes on each of JAX's platforms. On a CPU or a GPU it is one custom call, which replays a plan."""

from __future__ import annotations

import atexit
import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from pantile import targets
from pantile.backends import device as devices
from pantile.frameworks.jax import ffi, tpu
from pantile.frameworks.jax.buffers import HANDLER, Laid

if TYPE_CHECKING:
    from pantile.frameworks.jax.primitive import Job

# JAX's name for a platform, our name for its vendor, and the target to lower for where there is no such GPU.
_GPUS = {"cuda": ("cuda", "sm_90a"), "rocm": ("hip", "gfx942")}
_QUEUED_ELEMENTS = 1 << 14  # on a CPU, XLA runs a much smaller program at once, ahead of the queue


def _drain(platform: str) -> None:
    """Waits for queued programs, since one that calls the handler while Python shuts down would hang the process."""
    with contextlib.suppress(RuntimeError):  # this machine lacks the platform, or a fault has stopped it
        for device in jax.local_devices(backend=platform):
            (-jax.device_put(np.zeros(_QUEUED_ELEMENTS, np.float32), device)).block_until_ready()


@functools.cache
def _drain_at_exit(platform: str) -> None:
    atexit.register(_drain, platform)


def _custom_call(platform: str, ctx: Any, operands: Sequence[Any], laid: Laid) -> list[Any]:
    _drain_at_exit(platform)
    scratch = [jax.core.ShapedArray((laid.scratch,), np.uint8)] if laid.scratch else []
    rule = jax.ffi.ffi_lowering(ffi.TARGET, operand_output_aliases=laid.aliases)
    results = rule(ctx.replace(avals_out=[*ctx.avals_out, *scratch]), *operands, plan=laid.key)
    return list(results)[: len(ctx.avals_out)]


def _for_cpu(ctx: Any, *operands: Any, job: Job) -> list[Any]:
    if tpu.is_simulated(job):
        return list(tpu.simulation(ctx, *operands, job=job))
    laid = Laid(job.owner, job.record(job.simulated.target if job.simulated else None), job.specs, None, job.simulated)
    laid.prepare()  # so that a compile error is raised here, as itself
    return _custom_call("cpu", ctx, operands, laid)


def _local_gpus(platform: str) -> list[devices.Device]:
    try:
        local: Any = jax.local_devices(backend=platform)
    except RuntimeError:  # it is being lowered for a platform that this machine lacks
        return []
    return [devices.get(each.local_hardware_id, _GPUS[platform][0]) for each in local]


def lay_on_gpu(job: Job, platform: str) -> Laid:
    """Kernels are compiled and loaded here, since loading one while XLA runs would stall the device."""
    (vendor, usual), gpus = _GPUS[platform], _local_gpus(platform)
    laid = Laid(job.owner, job.record(gpus[0].target if gpus else targets.find(usual)), job.specs, vendor, None)
    for gpu in gpus:
        if gpu.architecture == gpus[0].architecture and gpu.target == laid.plan.target:
            laid.prepare(gpu.index)
    return laid


def _for_gpu(platform: str, ctx: Any, *operands: Any, job: Job) -> list[Any]:
    return _custom_call(platform, ctx, operands, lay_on_gpu(job, platform))


RULES: dict[str, Callable[..., Any]] = {"cpu": _for_cpu, "tpu": tpu.rule}
RULES |= {platform: functools.partial(_for_gpu, platform) for platform in _GPUS}

for _name in ("cpu", "CUDA", "ROCM"):
    jax.ffi.register_ffi_target(ffi.TARGET, jax.ffi.pycapsule(HANDLER), _name)  # type: ignore[no-untyped-call]
