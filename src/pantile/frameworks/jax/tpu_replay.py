"""Replays a TPU's plan on JAX arrays. Each memory is a value, which a kernel that writes it replaces."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from pantile.frameworks.jax.views import View
from pantile.runtime.array import Array, Memory
from pantile.runtime.compiled import code_of
from pantile.runtime.recorder import Plan, Result


class Memories:
    """The arrays of one call. An argument's memory is row-major."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        self.arguments = arguments
        self.values: dict[Memory, jax.Array] = {}

    def carry_out(self, plan: Plan, interpret: bool) -> tuple[Any, ...]:
        """The results. With `interpret`, the kernels run in Pallas's TPU interpret mode, and a race raises."""
        for step in plan.steps:
            pallas, tensors = code_of(step.kernel), step.tensors
            inputs = [self.read(tensors[name]) for name in pallas.inputs]
            former = [None if self._is_blank(tensors[n].memory) else self.read(tensors[n]) for n in pallas.outputs]
            given = [step.scalars[name] for name in pallas.scalars]
            results = pallas.call(*inputs, *former, *given, interpret=interpret) if pallas.has_effect else ()
            for name, value in zip(pallas.outputs, results, strict=True):
                self._write(tensors[name], value)
        return tuple(map(self._result, plan.results))

    def read(self, array: Array) -> jax.Array:
        if not array.size:
            return jnp.zeros(array.shape, array.dtype.numpy)
        memory = self._whole(array.memory)
        return View(array, memory.size).read(memory)

    def _is_blank(self, memory: Memory) -> bool:
        return memory.position is None and not memory.zeroed and memory not in self.values

    def _whole(self, memory: Memory) -> jax.Array:
        if memory in self.values:
            return self.values[memory]
        if memory.position is not None:
            return jnp.asarray(self.arguments[memory.position])
        return jnp.zeros(math.prod(memory.shape), memory.dtype.numpy)

    def _write(self, array: Array, value: jax.Array) -> None:
        if array.size:
            memory = self._whole(array.memory)
            self.values[array.memory] = View(array, memory.size).write(memory, value)

    def _result(self, result: Result) -> Any:
        if isinstance(result, Sequence):
            return tuple(map(self._result, result))
        return None if result is None else self.read(result)
