"""The baselines of the linear attention benchmarks: flash-linear-attention (fla), and FlashQLA."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from pantile.ops import _peers
from pantile.ops._registry import Function, Prepared

_LONGEST_RECURRENT = 4


def _baseline(operator: str, form: str = "chunk", **settings: Any) -> Function:
    """Calls fla's `<form>_<operator>` with these settings, or its recurrent form for a few tokens.

    fla reads `cu_seqlens` on the host, and remembers what it found by the tensor's identity. A baseline is built for
    one benchmark, so it goes on passing the first tensor that it saw, and later calls can be captured in a graph.
    """
    module = importlib.import_module(f"fla.ops.{operator}")
    long, short = (getattr(module, f"{prefix}_{operator}") for prefix in (form, "fused_recurrent"))
    for kernel in _peers.tuners("fla"):
        _peers.hasten(kernel, 10)
    first: dict[str, Any] = {}

    def attend(q: Any, k: Any, v: Any, g: Any, cu_seqlens: Any = None, l2norm: bool = False, **options: Any) -> Any:
        if cu_seqlens is not None:
            options["cu_seqlens"] = first.setdefault("cu_seqlens", cu_seqlens)
        if "A_log" in options:
            options |= {"use_gate_in_kernel": True, "dt_bias": options["dt_bias"].flatten()}
        if l2norm:
            options["use_qk_l2norm_in_kernel"] = True
        o, state = (short if q.shape[1] <= _LONGEST_RECURRENT else partial(long, **settings))(q, k, v, g, **options)
        return o if state is None else (o, state)

    return attend


def _simple_gla() -> Function:
    """fla refuses some backward passes from inside autograd, after minutes of tuning. This refuses them at once."""
    attend, flags = _baseline("simple_gla"), importlib.import_module("fla.utils")
    faulty = flags.IS_NVIDIA_HOPPER and flags.TRITON_ABOVE_3_4_0 and not flags.TRITON_ABOVE_3_7_1
    refused = faulty and importlib.util.find_spec("tilelang") is None

    def checked(q: Any, **arguments: Any) -> Any:
        if refused and q.requires_grad:
            raise NotImplementedError("fla refuses this backward pass on Hopper, which Triton 3.4 to 3.7.0 gets wrong")
        return attend(q, **arguments)

    return checked


def _delta_rule(**settings: Any) -> Function:
    """With a gate for each channel, fla calls it KDA."""
    build = cache(partial(_baseline, **settings))
    build("gated_delta_rule")
    return lambda g, **rest: build("kda" if g.ndim == 4 else "gated_delta_rule")(g=g, **rest)


def _flash_qla() -> Function:
    """It too reads `cu_seqlens` on the host. It gets beta in float32."""
    rule = importlib.import_module("flash_qla").chunk_gated_delta_rule
    first: dict[str, Any] = {}

    def attend(cu_seqlens: Any = None, **tensors: Any) -> Any:
        return rule(**tensors, cu_seqlens=first.setdefault("cu_seqlens", cu_seqlens))[0]

    return Prepared(lambda **tensors: tensors | {"beta": tensors["beta"].float()}, attend)


BASELINES: dict[str, dict[str, Callable[[], Function]]] = {
    "gla": {"fla": partial(_baseline, "gla")},
    "simple_gla": {"fla": _simple_gla, "fla fused": partial(_baseline, "simple_gla", "fused_chunk")},
    "gated_delta_rule": {
        "fla": _delta_rule,
        "fla keeping states": partial(_delta_rule, disable_recompute=True),
        "FlashQLA": _flash_qla,
    },
}
