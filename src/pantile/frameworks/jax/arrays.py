"""JAX arrays and tracers. They have no addresses until XLA runs a program, so every call becomes part of one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax

from pantile.backends import simulation
from pantile.frameworks.jax import operators, values
from pantile.frameworks.jax.primitive import Job, find_job
from pantile.runtime.array import Array
from pantile.runtime.frameworks import Deferred, Described, Description, Framework, Place
from pantile.runtime.operator import Operator
from pantile.runtime.plans import Keep
from pantile.runtime.spec import TensorSpec, row_major

_JOBS: dict[Hashable, Job] = {}
_NO_GRADIENT = "is a kernel, and has no gradient: give it one with jax.custom_vjp, or use jax.lax.stop_gradient"


class _Jax(Framework):
    kind = "a JAX array"
    functional = True

    def describe(self, owner: str, names: Sequence[str], tensors: Sequence[Any]) -> Described:
        specs = values.read(owner, names, tensors)[1]
        descriptions = tuple(Description(x.shape, row_major(x.shape), x.dtype, None, 0) if x else None for x in specs)
        return list(tensors), descriptions, [0] * len(tensors)

    def place(self, device: Any, subject: str) -> Place:
        raise TypeError(f"{subject} is a JAX array, which only XLA can hand to a kernel: use PyTorch or NumPy here")

    def apply(self, operator: Operator, tensors: Sequence[Any], options: dict[str, Any], keep: Keep) -> Sequence[Any]:
        return operators.apply(operator, tensors, options)

    def defer(self, call: Deferred, tensors: Sequence[Any]) -> Sequence[Any]:
        operands, specs = values.read(call.owner, call.names, tensors)
        simulated, results = simulation.active.get(), call.results(specs)
        for name, spec in results.items():
            if spec and values.held_as(spec.dtype) is not spec.dtype:
                raise TypeError(f"{call.owner}: {name} is {spec.dtype}, which JAX has only with jax_enable_x64")

        def code(arrays: list[Array | None]) -> list[Array]:
            return [array for array in call.code(arrays) if array is not None]

        def make() -> Job:
            present: list[TensorSpec] = [spec for spec in results.values() if spec]
            return Job(call.owner, call.names, specs, present, code, simulated, _NO_GRADIENT, range(len(specs)))

        found = iter(find_job(_JOBS, (call.key, specs, values.setting(simulated)), make)(*operands))
        return [spec and next(found) for spec in results.values()]

    def register_container(self, kind: type, tensors: tuple[str, ...], others: tuple[str, ...]) -> None:
        _register_dataclass(kind, tensors, others)


_register_dataclass: Callable[..., Any] = functools.cache(jax.tree_util.register_dataclass)

FRAMEWORK = _Jax()
