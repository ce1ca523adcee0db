"""The baselines of `ssd`'s benchmarks: the Triton kernels of mamba-ssm and of flash-linear-attention (fla)."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

from pantile.ops import _peers
from pantile.ops._formulas import torch
from pantile.ops._registry import Function, Prepared
from pantile.ops.linear_attention.peers import BASELINES as LINEAR_ATTENTION


def _mamba_scan(chunk_size: int) -> Function:
    """It takes each token's sequence, in place of `cu_seqlens`."""
    scan = importlib.import_module("mamba_ssm.ops.triton.ssd_combined").mamba_chunk_scan_combined
    for kernel in _peers.tuners("mamba_ssm"):
        _peers.hasten(kernel, 10)

    def inputs(dt_softplus: bool, cu_seqlens: Any = None, **tensors: Any) -> dict[str, Any]:
        if cu_seqlens is None:
            return tensors
        return tensors | {"seq_idx": torch.repeat_interleave(cu_seqlens.diff().long()).int()[None]}

    return Prepared(inputs, partial(scan, chunk_size=chunk_size))


def _mamba_update() -> Function:
    """It updates the states in place, and holds each one transposed."""
    update = importlib.import_module("mamba_ssm.ops.triton.selective_state_update").selective_state_update

    def inputs(dt_softplus: bool, initial_state: Any, output_final_state: bool, **tensors: Any) -> dict[str, Any]:
        return tensors | {"state": initial_state.mT.contiguous()}

    def step(state: Any, x: Any, dt: Any, A: Any, B: Any, C: Any, D: Any, dt_bias: Any, **options: Any) -> Any:
        heads, columns, keys = state.shape[1:]
        dt, D, dt_bias = (each[..., None].expand(*each.shape, columns) for each in (dt[:, 0], D, dt_bias))
        A = A[:, None, None].expand(heads, columns, keys)
        y = update(state, x[:, 0], dt, A, B[:, 0], C[:, 0], D, dt_bias=dt_bias, dt_softplus=options["dt_softplus"])
        return y[:, None], state.mT

    return Prepared(inputs, step)


def _fla(name: str) -> Function:
    """Its `simple_gla` has no groups and no time steps. PyTorch makes its inputs, with one compiled function."""
    attend = LINEAR_ATTENTION["simple_gla"][name]()

    def before(x: Any, dt: Any, A: Any, B: Any, C: Any, dt_bias: Any) -> Any:
        dt = torch.nn.functional.softplus(dt.float() + dt_bias)
        q, k = (each.repeat_interleave(x.shape[2] // B.shape[2], 2) for each in (C, B))
        return q, k, (x * dt[..., None]).to(x.dtype), dt * A

    def after(o: Any, x: Any, D: Any) -> Any:
        return (o + x * D[:, None]).to(x.dtype)

    torch.compiler.reset()
    before, after = (torch.compile(each, dynamic=False) for each in (before, after))

    def scan(x: Any, dt: Any, A: Any, B: Any, C: Any, D: Any, dt_bias: Any, dt_softplus: bool, **options: Any) -> Any:
        q, k, v, g = before(x, dt, A, B, C, dt_bias)
        found = attend(q=q, k=k, v=v, g=g, scale=1.0, **options)
        return (after(found[0], x, D), found[1]) if isinstance(found, tuple) else after(found, x, D)

    return scan


CHUNKED: dict[str, Callable[[], Function]] = {
    "mamba-ssm": partial(_mamba_scan, 256),
    "mamba-ssm in chunks of 128": partial(_mamba_scan, 128),
    "fla": partial(_fla, "fla"),
    "fla fused": partial(_fla, "fla fused"),
}
BASELINES = {**CHUNKED, "mamba-ssm's update": _mamba_update}
