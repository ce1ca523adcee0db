"""The back ends. Each is the `BACKEND` of its module, implements `protocol.Backend`, and is imported on first use."""

from __future__ import annotations

import functools
import importlib
from typing import Any

from pantile.backends.protocol import Backend
from pantile.targets import Target


def find(target: Target | None, *, on_cpu: bool = False) -> Backend[Any]:
    """The target's own back end, or the one that runs its kernels on a CPU. No target means the interpreter."""
    own = _named("interpreter" if target is None else target.dialect)
    return _named(own.simulated_by) if on_cpu and own.simulated_by else own


@functools.cache
def _named(name: str) -> Backend[Any]:
    backend: Backend[Any] = importlib.import_module(f"{__name__}.{name}").BACKEND
    return backend
