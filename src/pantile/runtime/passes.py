"""An operator's forward or backward pass as a function from tensors to new tensors, over any number of batch axes.

In that form `torch.func` transforms a call, and a traced graph holds one that has no op of its own.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from pantile.runtime.array import Array
from pantile.runtime.batching import record_batched
from pantile.runtime.movement import copy
from pantile.runtime.operator import Arrays, Manner, Operator, Specs, origins
from pantile.runtime.plans import Plans
from pantile.runtime.recorder import record
from pantile.runtime.spec import TensorSpec
from pantile.runtime.tables import bound_tensors, rebind


class Layout(NamedTuple):
    """A forward pass's results, with no batch axes.

    Attributes:
        outputs: How many of the results are outputs.
        saved: The position of each residual in the pass's tensors followed by its results, or None.
    """

    results: Specs
    outputs: int
    saved: list[int | None]


@dataclass(frozen=True, eq=False)
class Pass:
    """A pass holds no tensor: those of its options' functions come last among its own.

    A forward pass takes the operator's tensors. It gives the outputs, the new values of what the operator writes, and
    with `save` the residuals that are neither. A backward pass takes `grads` gradients and then the residuals, and
    gives the gradients that are `wanted`.

    Attributes:
        depth: How many batch axes each tensor and result has before its own. `wanted` has none.
    """

    operator: Operator
    options: dict[str, Any]
    depth: int = 0
    save: bool = False
    wanted: Specs | None = None
    grads: int = 0

    def examples(self, tensors: Sequence[Any]) -> list[TensorSpec | None]:
        return [None if x is None else TensorSpec(x.shape[self.depth :], x.dtype) for x in tensors]

    def layout(self, specs: Specs) -> Layout:
        operator, count = self.operator, len(self.operator.tensors)
        outputs, residuals = operator.shapes(*specs[:count], **rebind(self.options, iter(specs[count:])))
        results = [*outputs, *(specs[position] for position in operator.written)]
        moved = {position: len(specs) + len(outputs) + i for i, position in enumerate(operator.written)}
        moved |= {count + i: len(specs) + i for i in range(len(outputs))}
        saved: list[int | None] = []
        for spec, origin in zip(residuals, origins(residuals, [*specs[:count], *outputs])) if self.save else ():
            if origin is not None:
                saved.append(moved.get(origin, origin))
            else:
                saved.append(None if spec is None else len(specs) + len(results))
                results += [] if spec is None else [spec]
        return Layout(results, len(outputs), saved)

    def results(self, tensors: Sequence[Any]) -> Specs:
        """The specs of what `run` would give. Sizes may be symbolic."""
        specs = self.layout(self.examples(tensors)).results if self.wanted is None else self.wanted
        batch = next((x.shape[: self.depth] for x in tensors if x is not None), ())
        return [spec and TensorSpec((*batch, *spec.shape), spec.dtype) for spec in specs]

    def run(self, tensors: Sequence[Any], *, deterministic: bool = False) -> Sequence[Any]:
        """The results, on real tensors."""
        options, scalars = self.operator.late_options(self.options)
        manner = Manner(fresh=True, deterministic=deterministic and self.wanted is not None)
        wanted = self.wanted and tuple(self.wanted)
        key = (self.depth, self.save, wanted, self.grads, manner, *self.operator._key(options))
        code = functools.partial(self._record, options, manner)
        return self._plans(()).run(self._names(len(tensors)), tensors, key, code, scalars)

    def rehearse(self, arrays: Arrays) -> None:
        """Raises what `run` would in the interpreter before it launches anything."""
        record(functools.partial(self._record, self.options, Manner()), [*arrays], None)

    def run_in_place(self, tensors: Sequence[Any], outputs: Sequence[Any]) -> None:
        """A forward pass that writes the operator's tensors where they are, and its outputs into those given."""
        operator, count, total = self.operator, len(self.operator.tensors), len(tensors)
        options, scalars = operator.late_options(self.options)

        def code(arrays: list[Array | None]) -> Arrays:
            found = operator._record_forward(arrays[:count], rebind(options, iter(arrays[count:total])), False)[0]
            made, promised = ([y for y in each if y is not None] for each in (found, arrays[total:]))
            check_results(operator.name, *([(y.shape, y.dtype) for y in each] for each in (made, promised)))
            for y, buffer in zip(made, promised, strict=True):
                _deliver(y, buffer)
            return []

        written = (*operator.written, *range(total, total + len(outputs)))
        names = [*self._names(total), *["an output"] * len(outputs)]
        self._plans(written).run(names, [*tensors, *outputs], tuple(operator._key(options)), code, scalars)

    def _plans(self, written: tuple[int, ...]) -> Plans:
        table = self.operator._passes
        return table.get(written) or table.setdefault(written, Plans(self.operator.name, may_write=written))

    def _names(self, total: int) -> list[str]:
        bound = [*bound_tensors(self.options.items())]
        if self.wanted is None:
            return [*self.operator.tensors, *bound]
        return ["an output's gradient"] * self.grads + ["a saved tensor"] * (total - self.grads - len(bound)) + bound

    def _record(self, options: dict[str, Any], manner: Manner, arrays: list[Array | None]) -> Arrays:
        operator, own = self.operator, len(arrays) - len(bound_tensors(options.items()))

        def forward(arrays: list[Array | None]) -> Arrays:
            given = [x and copy(x) if i in operator.written else x for i, x in enumerate(arrays[:own])]
            outputs, residuals = operator._record_forward(given, rebind(options, iter(arrays[own:])), self.save)
            fresh = [x for x in residuals if not any(x is known for known in (None, *given, *outputs))]
            return [*outputs, *(given[position] for position in operator.written), *fresh]

        def backward(arrays: list[Array | None]) -> Arrays:
            if operator.backward is None:
                raise RuntimeError(f"pantile's {operator.name} has no gradient: {operator.underivable.advice}")
            grads, residuals, bound = arrays[: self.grads], arrays[self.grads : own], iter(arrays[own:])
            return operator._record_backward(grads, residuals, self.wanted or (), rebind(options, bound), manner)

        return record_batched(forward if self.wanted is None else backward, arrays, self.depth)


def check_results(owner: str, got: list[Any], traced: list[Any]) -> None:
    """A graph is built on the shapes and dtypes that a call's results had when it was traced."""
    if got != traced:
        raise RuntimeError(f"{owner} gives {got}, but gave {traced} when it was traced: compile or export it again")


def _deliver(result: Array, buffer: Array) -> None:
    """Has the launches that made an allocation write the buffer in its place, or else copies it."""
    if buffer.is_contiguous and buffer.aligned and not result.memory.zeroed:
        result.memory.position = buffer.memory.position
    else:
        copy(result, buffer)
