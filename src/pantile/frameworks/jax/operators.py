"""Operators under JAX: the jobs for a call's forward and backward passes, and the `custom_vjp` that joins them."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Hashable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from pantile.backends import simulation
from pantile.backends.simulation import Simulation
from pantile.frameworks.jax import values
from pantile.frameworks.jax.primitive import Job, find_job
from pantile.language.context import setting
from pantile.language.functions import Function, key_of
from pantile.language.reach import watch_call
from pantile.runtime.array import Array
from pantile.runtime.frameworks import common
from pantile.runtime.movement import copy
from pantile.runtime.operator import Manner, Operator, Specs, origins
from pantile.runtime.precision import allows_tf32
from pantile.runtime.spec import TensorSpec
from pantile.runtime.tables import bound_tensors, rebind, remember

_LIMIT = 2048
_SITES: dict[Hashable, _Site] = {}
_STOP = "pass its inputs through jax.lax.stop_gradient"
_NO_SECOND = "has no second derivative"
_AT_MOST_TF32 = ("default", "bfloat16", "high", "tensorfloat32", "TF32_TF32_F32")
_DETERMINISM = re.compile(r"--xla_gpu_(deterministic_ops|exclude_nondeterministic_ops)\b=?(\w*)")


def apply(operator: Operator, tensors: Sequence[Any], options: dict[str, Any]) -> Sequence[Any]:
    """The outputs, and then the new values of the tensors that the operator writes."""
    bound = bound_tensors(options.items())
    names = [*operator.tensors, *bound]
    common(operator.name, names, [*tensors, *bound.values()])
    operands, specs = values.read(operator.name, names, [*tensors, *bound.values()])
    site = _find_site(operator, specs, options, simulation.active.get(), _allows_tf32())
    if values.is_traced(operands) and operator.backward is not None:
        found = iter(site.differentiable()(*values.varying_together(operands)))
    else:
        found = iter(site.forward(False)(*operands))
    return [
        spec and values.unpacked(next(found), spec) for spec in (*site.outputs, *(specs[i] for i in operator.written))
    ]


def _find_site(
    operator: Operator, specs: Specs, options: dict[str, Any], simulated: Simulation | None, tf32: bool
) -> _Site:
    key = (operator._forwards, specs, *operator._key(options), values.setting(simulated), tf32)
    site = _SITES.get(key)
    if site is not None and site.is_current():
        return site
    return remember(_SITES, key, _Site(operator, specs, options, simulated, tf32), _LIMIT)


class _Site:
    """One kind of call to an operator. It holds no array. `specs` ends with those of its functions' tensors."""

    def __init__(
        self, operator: Operator, specs: Specs, options: dict[str, Any], simulated: Simulation | None, tf32: bool
    ) -> None:
        self.operator, self.specs, self.simulated, self.tf32 = operator, specs, simulated, tf32
        self.names = [*operator.tensors, *bound_tensors(options.items())]
        self.count = count = len(operator.tensors)
        self.options = rebind(options, iter(specs[count:]))
        outputs, self.residuals = operator.shapes(*specs[:count], **self.options)
        self.origins = origins(self.residuals, [*specs[:count], *outputs])
        self.outputs = [x and TensorSpec(x.shape, values.held_as(x.dtype)) for x in outputs]
        self.changed = [specs[position] for position in operator.changing]
        self._jobs: dict[Hashable, Job] = {}
        self._functions = [(each, key_of(each)) for each in self.options.values() if isinstance(each, Function)]
        self._unchanged = watch_call(getattr(operator.shapes, "__wrapped__", operator.shapes))

    def is_current(self) -> bool:
        """Whether `shapes` would say the same, and its functions, which stand for all equal ones, are as they were."""
        return all(key_of(each) == key for each, key in self._functions) and (not self._unchanged or self._unchanged())

    def _stacked(self, count: int) -> _Site | None:
        specs = self.operator.stacked(self.specs, self.options, count)
        return (specs and _find_site(self.operator, specs, self.options, self.simulated, self.tf32)) or None

    def _saving(self, learning: Sequence[bool]) -> _Site:
        """The site whose forward pass saves what the gradients of these tensors need."""
        options = self.operator.saving_options(self.options, self.specs, learning)
        if options is self.options:
            return self
        return _find_site(self.operator, self.specs, options, self.simulated, self.tf32)

    def forward(self, save: bool) -> Job:
        """Its results are the outputs, the written tensors, and with `save` the residuals that are neither."""
        operator, count = self.operator, self.count

        def own(residuals: Sequence[Any]) -> list[Any]:
            return [x for x, origin in zip(residuals, self.origins) if save and origin is None]

        def code(arrays: list[Array | None]) -> list[Array]:
            options = rebind(self.options, iter(arrays[count:]))
            with setting(allows_tf32, lambda: self.tf32):
                outputs, residuals = operator._record_forward(arrays[:count], options, save)
            found = [*_converted(outputs, self.outputs), *(arrays[i] for i in operator.written), *own(residuals)]
            return [array for array in found if array is not None]

        def make() -> Job:
            specs = [*self.outputs, *(self.specs[i] for i in operator.written), *own(self.residuals)]
            return Job(
                *(operator.name, self.names, self.specs, [spec for spec in specs if spec], code, self.simulated),
                underivable=_NO_SECOND if save else f"has no gradient: {operator.obstacle}{_STOP}",
                written=operator.written,
                stacked=lambda times: site.forward(save) if (site := self._stacked(times)) else None,
            )

        return find_job(self._jobs, save, make)

    def backward(self, used: tuple[bool, ...], learning: tuple[bool, ...]) -> Job:
        """It takes the gradients of the outputs that were used, the residuals, and its functions' tensors."""
        operator, first, second = self.operator, len(used), len(used) + len(self.residuals)
        wanted = [spec if learns else None for spec, learns in zip(self.specs, learning, strict=True)]
        manner = Manner(fresh=True, deterministic=_is_deterministic())

        def code(arrays: list[Array | None]) -> list[Array]:
            options, residuals = rebind(self.options, iter(arrays[second:])), arrays[first:second]
            saved = arrays[:first], _converted(residuals, self.residuals)
            with setting(allows_tf32, lambda: self.tf32):
                found = operator._record_backward(*saved, wanted, options, manner)
            return [array for array in found if array is not None]

        def make() -> Job:
            known = [*self.specs[: self.count], *self.outputs]
            grads = [
                spec if is_used else None for spec, is_used in zip([*self.outputs, *self.changed], used, strict=True)
            ]
            saved = [x if at is None else known[at] for x, at in zip(self.residuals, self.origins, strict=True)]
            names = ["an output's gradient"] * first + ["a saved tensor"] * len(saved) + [*self.names[self.count :]]
            specs, results = [*grads, *saved, *self.specs[self.count :]], [spec for spec in wanted if spec]
            return Job(
                *(f"{operator.name} backward", names, specs, results, code, self.simulated, _NO_SECOND),
                stacked=lambda times: site.backward(used, learning) if (site := self._stacked(times)) else None,
            )

        return find_job(self._jobs, (used, learning, manner), make)

    def differentiable(self) -> Any:
        """A function from the operands to the outputs and the written tensors that are present."""
        operator, count = self.operator, self.count

        def forward(*primals: Any) -> tuple[list[Any], Any]:
            # Which inputs learn is static, so it goes in the tree's structure.
            marks = [() if x and x.perturbed else None for x in self.forward(False).spread(primals)]
            site, operands = self._saving([mark is not None for mark in marks]), [primal.value for primal in primals]
            found, given = iter(site.forward(True)(*operands)), site.forward(True).spread(operands)
            outputs = [spec and next(found) for spec in self.outputs]
            for position in operator.written:
                given[position] = self.specs[position] and next(found)
            known = [*given[:count], *outputs]
            saved = [x and (next(found) if at is None else known[at]) for x, at in zip(site.residuals, site.origins)]
            results = [*outputs, *(given[position] for position in operator.written)]
            return [y for y in results if y is not None], ([*saved, *given[count:]], marks)

        def backward(kept: Any, cotangents: Sequence[Any]) -> tuple[Any, ...]:
            (saved, marks), incoming = kept, iter(cotangents)
            site, grads = (
                self._saving([mark is not None for mark in marks]),
                [x and next(incoming) for x in self.outputs],
            )
            written = {position: self.specs[position] and next(incoming) for position in operator.written}
            grads += [written[position] for position in operator.changing]
            specs = [*self.outputs, *self.changed]
            used = tuple(_is_float(x) and not isinstance(g, SymbolicZero) for x, g in zip(specs, grads, strict=True))
            learning = tuple(any(used) and _is_float(x) and mark is not None for x, mark in zip(self.specs, marks))
            for name in (operator.tensors[position] for position in operator.constant if learning[position]):
                raise ValueError(f"{operator.name}: {name} has no gradient, so pass it through jax.lax.stop_gradient")
            given = [*itertools.compress(grads, used), *(x for x in saved if x is not None)]
            found = iter(site.backward(used, learning)(*given))
            return tuple(next(found) if learns else None for x, learns in zip(self.specs, learning, strict=True) if x)

        def call(*operands: Any) -> list[Any]:
            return self.forward(False)(*operands)

        call.__name__ = operator.name
        function = jax.custom_vjp(call)
        function.defvjp(forward, backward, symbolic_zeros=True)
        # An eager `shard_map` cannot take symbolic zeros, but it can take a `jit` that has them.
        return jax.jit(function) if jax.sharding.get_abstract_mesh().manual_axes else function


def _allows_tf32() -> bool:
    """Whether `jax.default_matmul_precision` is set, where the call is traced, to no more than TF32's."""
    return jax.default_matmul_precision.value in _AT_MOST_TF32


def _is_deterministic() -> bool:
    """Whether `XLA_FLAGS` asks for the same bits from every run. The last setting of a flag counts."""
    flags = dict(_DETERMINISM.findall(os.environ.get("XLA_FLAGS", "")))
    return any(value.lower() not in ("false", "0") for value in flags.values())


def _is_float(spec: TensorSpec | None) -> bool:
    return spec is not None and spec.dtype.is_float


def _converted(arrays: Sequence[Array | None], specs: Specs) -> list[Array | None]:
    """Indices are int64 in host code, whatever they are in JAX."""
    return [copy(x, dtype=y.dtype) if x and y and x.dtype is not y.dtype else x for x, y in zip(arrays, specs)]
