"""Pantile: a Python language for GPU kernels, its compiler, and operators written in it."""

import importlib as _importlib
import typing as _typing

from pantile import language
from pantile.backends.checking import raise_failed_checks
from pantile.backends.simulation import simulate
from pantile.ir.schedule import Schedule
from pantile.language import *  # noqa: F403
from pantile.runtime.kernel import Kernel, kernel
from pantile.runtime.spec import Call, TensorSpec

__version__ = "0.1.0"

__all__ = [
    "Call",
    "Kernel",
    "PagedDecoder",
    "Schedule",
    "SimulationError",
    "TensorSpec",
    "kernel",
    "ops",
    "patch",
    "raise_failed_checks",
    "simulate",
    "testing",
    "tune",
    "unpatch",
]
__all__ += language.__all__

_importlib.import_module("pantile.integrations")  # which makes the operators take DTensors

# Imported on first use, which keeps `import pantile` quick and free of any framework.
_MODULES = ("distributed", "host", "nn", "nnx", "ops", "testing")
_HOMES = {
    "PagedDecoder": "pantile.integrations.decoder",
    "SimulationError": "pantile.simulator",
    "patch": "pantile.integrations.patching",
    "tune": "pantile.tools.tune.api",
    "unpatch": "pantile.integrations.patching",
}

if _typing.TYPE_CHECKING:
    from pantile import distributed as distributed
    from pantile import host as host
    from pantile import nn as nn
    from pantile import nnx as nnx
    from pantile import ops, testing
    from pantile.integrations.decoder import PagedDecoder
    from pantile.integrations.patching import patch, unpatch
    from pantile.simulator import SimulationError
    from pantile.tools.tune.api import tune
else:

    def __getattr__(name):
        if name in _MODULES:
            return _importlib.import_module(f"pantile.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'pantile' has no attribute {name!r}")
        globals()[name] = getattr(_importlib.import_module(_HOMES[name]), name)
        return globals()[name]

    def __dir__():
        return sorted({*globals(), *_MODULES, *_HOMES})
