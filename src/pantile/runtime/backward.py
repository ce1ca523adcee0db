"""The backward pass of a kernel."""

from __future__ import annotations

from typing import Any

from pantile.ir.errors import CompileError


def saved_specs(kernel: Any, *arguments: Any) -> list[Any]:
    return []


def record_backward(kernel: Any, *arguments: Any) -> Any:
    raise CompileError(f"{kernel.name} has no gradient: give it one with pantile.host.Operator")
