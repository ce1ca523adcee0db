"""Checking and timing kernels."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from pantile.testing.accuracy import assert_close, check

if TYPE_CHECKING:
    from pantile.testing.timing import benchmark

__all__ = ["assert_close", "benchmark", "check"]


def __getattr__(name: str) -> Any:
    if name != "benchmark":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from pantile.testing.timing import benchmark

    return benchmark
