"""`vmap` of host code. The code sees one example, and each launch gains a leading dimension and a grid axis."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pantile.ir.batching import add_batch
from pantile.ir.dtypes import DType
from pantile.ir.errors import CompileError
from pantile.ir.program import ALIGNMENT, Stride, TensorParam
from pantile.ir.schedule import Schedule
from pantile.language.binding import Binding, Spec
from pantile.language.context import setting
from pantile.language.definition import Traced
from pantile.runtime.array import Array, Memory, empty
from pantile.runtime.compiled import Compiled
from pantile.runtime.movement import copy
from pantile.runtime.recorder import Plan, current, recording
from pantile.runtime.spec import Call, row_major
from pantile.runtime.steps import Recordable
from pantile.runtime.tables import rebind
from pantile.runtime.variants import Variants

Arrays = Sequence[Array | None]


def record_batched(code: Callable[[list[Array | None]], Arrays], arrays: Arrays, depth: int = 1) -> Arrays:
    """What `code` gives for each index of the first `depth` axes, which all the arrays and all the results have."""
    if not depth:
        return code([*arrays])
    batch = Batch(current(), next(x.shape[0] for x in arrays if x))
    with setting(recording, batch.inner):
        results = record_batched(code, [x and batch.example(x) for x in arrays], depth - 1)
    for check in batch.inner.checks:
        batch.outer.depend_on(check)
    return [y and batch.whole(y) for y in results]


class Batch:
    """Turns the launches that are recorded for one example, in `inner`, into those for all of them, in `outer`."""

    def __init__(self, outer: Plan, count: int) -> None:
        self.outer, self.count = outer, count
        self.inner = Plan(outer.target, batch=self)
        self._starts: dict[Memory, Array] = {}  # for an example's memory: where that of each example starts

    def example(self, array: Array, *, allocated: bool = False) -> Array:
        """Stands for any one index of the array's first axis."""
        width = array.dtype.bytes
        phase = (array.memory.phase + array.offset * width) % ALIGNMENT
        if array.strides[0] * width % ALIGNMENT:
            phase = width
        position = None if allocated else -1
        memory = Memory(array.dtype, array.shape[1:], array.strides[1:], position, array.memory.name, phase)
        self._starts[memory] = Array(array.memory, array.offset, array.shape[:1], array.strides[:1])
        return memory.whole()

    def whole(self, array: Array) -> Array:
        """An example's array, for all the examples."""
        memory = array.memory
        if memory not in self._starts:  # the host code allocated it
            shape = (self.count, *memory.shape)
            larger = Memory(memory.dtype, shape, row_major(shape), zeroed=memory.zeroed)
            self._starts[memory] = Array(larger, 0, [self.count], [math.prod(memory.shape)])
        starts = self._starts[memory]
        shape, strides = starts.shape + array.shape, starts.strides + array.strides
        return Array(starts.memory, starts.offset + array.offset, shape, strides)

    def record(
        self,
        kernel: Recordable,
        given: dict[str, Array | None],
        scalars: dict[str, Any],
        dtypes: dict[str, DType],
        constants: dict[str, Any],
    ) -> tuple[Compiled, list[Array | None]]:
        """As `Recordable._record`. It loops over a kernel on lists, and where the compiler refuses the larger one."""
        wholes, rest = {name: x and self.whole(x) for name, x in given.items()}, (scalars, dtypes, constants)
        with setting(recording, self.outer):
            compiled, outputs = self._at_once(kernel, wholes, *rest) or self._in_turn(kernel, wholes, *rest)
        self.inner.written.update(own for own, x in self._starts.items() if x.memory in self.outer.written)
        named = zip(kernel._definition.outputs, outputs, strict=True)
        results = [given[operand.name] or (y and self.example(y, allocated=True)) for operand, y in named]
        return compiled, results

    def _at_once(
        self, kernel: Recordable, wholes: Mapping[str, Array | None], scalars: Any, dtypes: Any, constants: Any
    ) -> tuple[Compiled, list[Array | None]] | None:
        operands = kernel._definition.operands
        if any(operand.listed for operand in operands) or not any(wholes.values()):
            return None
        # A tensor that all the examples read stays as it is, so that its loads are pipelined and multicast as before.
        written = {operand.name for operand in operands if operand.written}
        shared = frozenset(name for name, x in wholes.items() if x and not x.strides[0] and name not in written)
        shared = shared if any(x and name not in shared for name, x in wholes.items()) else frozenset()
        arrays = {name: _slice(x, 0) if x and name in shared else x for name, x in wholes.items()}
        if shared not in kernel._batched:
            kernel._batched[shared] = _BatchedKernel(kernel, shared)
        larger: _BatchedKernel = kernel._batched[shared]
        try:
            return larger._record(self.outer, larger.broadcast(arrays, constants), scalars, dtypes, constants)
        except CompileError:
            return None

    def _in_turn(
        self, kernel: Recordable, wholes: Mapping[str, Array | None], *rest: Any
    ) -> tuple[Compiled, list[Array | None]]:
        names, outputs = [operand.name for operand in kernel._definition.outputs], []
        for index in range(max(self.count, 1)):
            plan = self.outer if self.count else Plan(self.outer.target)  # which still tells the outputs' shapes
            given = {name: x and _slice(x, index) for name, x in wholes.items()}
            compiled, made = kernel._record(plan, given, *rest)
            if not index:
                outputs = [
                    wholes[name] or (y and empty((self.count, *y.shape), y.dtype)) for name, y in zip(names, made)
                ]
            for name, y, output in zip(names, made, outputs, strict=True):
                if y and output and self.count and not wholes[name]:
                    copy(y, output[index])
        return compiled, outputs


def _slice(array: Array, index: int) -> Array:
    """`array[index]`, which may be past the end."""
    return Array(array.memory, array.offset + index * array.strides[0], array.shape[1:], array.strides[1:])


class _BatchedKernel(Recordable):
    """A kernel whose tensors, but those in `shared`, have one more leading dimension."""

    def __init__(self, kernel: Recordable, shared: frozenset[str]) -> None:
        self._kernel, self._shared, self.name = kernel, shared, kernel.name
        definition: Any = _BatchedDefinition(kernel._definition, shared)
        self._variants = Variants(lambda: definition, Schedule(tile=kernel._variants.fixed))
        self._schedule, self._candidates, self._batched = kernel._schedule, (), {}

    def broadcast(self, arrays: dict[str, Array | None], constants: Mapping[str, Any]) -> dict[str, Array | None]:
        """The arrays with their `...` expanded, which lines up from the right and so must precede the new axis."""
        specs = self._definition.bind(arrays, constants).specs
        expanded = dict(arrays)
        for name, x in arrays.items():
            if x and name not in self._shared and (lacking := len(specs[name].shape) - x.ndim):
                expanded[name] = x[(slice(None), *[None] * lacking)]
        return expanded

    def _clear(self, plan: Plan, array: Array) -> None:
        self._kernel._clear(plan, array)

    def _own_schedule(self, plan: Plan, call: Call) -> Schedule:
        strides = {name: each if name in self._shared else each[1:] for name, each in call.strides.items()}
        return self._kernel._own_schedule(plan, replace(call, strides=strides))


class _BatchedDefinition:
    """Stands for a `Definition`, whose `bind` and `trace` see one example."""

    def __init__(self, definition: Any, shared: frozenset[str]) -> None:
        self._base, self._shared = definition, shared
        self.nesting: int = getattr(definition, "nesting", 0) + 1
        self._dim = f"...v{self.nesting}"

    def __getattr__(self, name: str) -> Any:
        return getattr(self._base, name)

    def bind(self, tensors: Mapping[str, Array | None], constants: Mapping[str, Any]) -> Binding:
        count = next(x.shape[0] for name, x in tensors.items() if x and name not in self._shared)
        examples = {name: x if x is None or name in self._shared else _slice(x, 0) for name, x in tensors.items()}
        bound = iter([*examples.values()][len(self._base.operands) :])
        one = self._base.bind(examples, rebind(constants, bound))
        own = [name for name in one.specs if name not in self._shared]
        dims = {name: (self._dim, *one.dims[name]) for name in own}
        specs = {name: Spec((count, *one.specs[name].shape), one.specs[name].dtype) for name in own}
        return Binding({self._dim: count, **one.sizes}, one.dims | dims, one.specs | specs)

    def trace(self, tensors: Mapping[str, TensorParam | None], *args: Any, **kwargs: Any) -> Traced:
        own = {name: x for name, x in tensors.items() if x and name not in self._shared}
        examples = {name: _example(x) for name, x in own.items()}
        traced: Traced = self._base.trace({**tensors, **examples}, *args, **kwargs)
        add_batch(traced.program, self._dim, own)
        traced.tiling.axes = {axis + 1: name for axis, name in traced.tiling.axes.items()}
        return traced


def _example(param: TensorParam) -> TensorParam:
    aligned = param.aligned and param.strides[0] in (Stride.ALIGNED, Stride.ZERO)
    return replace(param, dims=param.dims[1:], strides=param.strides[1:], aligned=aligned)
