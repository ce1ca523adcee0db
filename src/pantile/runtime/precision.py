"""Whether the framework that makes a call lets float32 GEMMs round their operands to TF32."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar

from pantile.ir.dtypes import DType, float32
from pantile.runtime.recorder import current

allows_tf32: ContextVar[Callable[[], bool]] = ContextVar("pantile_allows_tf32", default=bool)
"""Reads the framework's setting, while host code is recorded."""


def precision(dtype: DType) -> str:
    """The `precision` of the dots of a GEMM with such operands. The plan lasts only as long as the setting."""
    plan, ask = current("precision()"), allows_tf32.get()
    if dtype is not float32 or not plan.target or not any(x.dtypes[0] is float32 for x in plan.target.mma):
        return "exact"
    allowed = ask()
    plan.depend_on(lambda: ask() == allowed)
    return "tf32" if allowed else "exact"
