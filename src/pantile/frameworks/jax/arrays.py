"""JAX arrays and tracers. They have no addresses until XLA runs a program, so every call becomes part of one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from pantile.frameworks.jax import operators, values
from pantile.runtime.frameworks import Described, Description, Framework, Place
from pantile.runtime.kernel import KernelCall, plain_scalars
from pantile.runtime.kernel_operator import operator_for
from pantile.runtime.operator import Operator
from pantile.runtime.plans import Keep
from pantile.runtime.spec import row_major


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

    def follows(self, tensors: Sequence[Any]) -> bool:
        return True

    def apply_kernel(self, call: KernelCall, keep: Keep) -> Sequence[Any]:
        """The outputs, and then the new values of the inputs marked `!`."""
        kernel, tensors, scalars, constants = call
        definition, operator = kernel._definition, operator_for(kernel, tensors, constants)
        options = {"scalars": tuple(plain_scalars(definition, scalars)[0].values())}
        specs = values.read(kernel.name, operator.tensors, [*tensors.values()])[1]
        made = dict(zip((x.name for x in definition.outputs), operator.shapes(*specs)[0], strict=True))
        written = {operator.names[position]: specs[position] for position in operator.written}
        for name, spec in (made | written).items():
            if spec and values.held_as(spec.dtype) is not spec.dtype:
                raise TypeError(f"{kernel.name}: {name} is {spec.dtype}, which JAX has only with jax_enable_x64")
        found = dict(zip([*made, *written], operators.apply(operator, [*tensors.values()], options), strict=True))
        return [found.get(x.name) for x in (*definition.outputs, *definition.inputs) if x.written]

    def register_container(self, kind: type, tensors: tuple[str, ...], others: tuple[str, ...]) -> None:
        _register_dataclass(kind, tensors, others)


_register_dataclass: Callable[..., Any] = functools.cache(jax.tree_util.register_dataclass)

FRAMEWORK = _Jax()
