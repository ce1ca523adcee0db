"""What the benchmarks' baselines from other libraries have in common."""

from __future__ import annotations

import importlib
import random
import sys
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any
from unittest import mock

from pantile.ops._registry import Function


def first_of(module: str, bundled: str) -> Any:
    """A library's module, or else the copy that another library bundles."""
    with suppress(ImportError):
        return importlib.import_module(module)
    try:
        return importlib.import_module(bundled)
    except ImportError as error:
        raise ImportError(f"No module named {module!r} or {bundled!r}") from error


def tuners(package: str) -> list[Any]:
    """The kernels that tune themselves, in the imported modules of a package."""
    runtime, found = importlib.import_module("triton.runtime"), {}
    modules = [module for name, module in list(sys.modules.items()) if f"{name}.".startswith(f"{package}.")]
    for kernel in (each for module in modules for each in vars(module).values()):
        while isinstance(kernel, runtime.Heuristics):
            kernel = kernel.fn
        if isinstance(kernel, runtime.Autotuner):
            found[id(kernel)] = kernel
    return list(found.values())


def hasten(kernel: Any, milliseconds: int) -> None:
    """Has a kernel time each candidate for so long, and not for Triton's tenth of a second.

    It compiles its candidates one by one. In a random order, processes that share Triton's cache share that work.
    """
    kernel.do_bench = partial(importlib.import_module("triton.testing").do_bench, warmup=1, rep=milliseconds)
    random.shuffle(kernel.configs)


def capturable(function: Function, *reads: tuple[Any, str]) -> Function:
    """The function, less the reads on the host that a CUDA graph cannot hold. Each is an object and its method's name.

    While a graph is captured, they give what they last gave, at no cost.
    """
    cuda, known = importlib.import_module("torch").cuda, {}

    def remembered(name: str, read: Function) -> Function:
        def call(*arguments: Any, **keywords: Any) -> Any:
            if not cuda.is_current_stream_capturing():
                known[name] = read(*arguments, **keywords)
            return known[name]

        return call

    def call(*arguments: Any) -> Any:
        with ExitStack() as stack:
            for owner, name in reads:
                stack.enter_context(mock.patch.object(owner, name, remembered(name, getattr(owner, name))))
            return function(*arguments)

    return call
