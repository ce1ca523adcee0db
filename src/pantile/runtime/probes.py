"""The traces, with small tiles and any layout, from which a kernel's backward pass is decided."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from pantile.ir import symbolic
from pantile.ir.dtypes import DType, float32, int32, int64
from pantile.ir.errors import CompileError
from pantile.ir.program import NARROW_LIMIT, Stride, TensorParam
from pantile.ir.schedule import Schedule
from pantile.language import source
from pantile.language.autodiff import programs
from pantile.language.autodiff.activity import NotDerivable
from pantile.language.autodiff.derivation import Derivation, probe
from pantile.language.autodiff.recipe import Flattened, Pass, Recipe, incoming, tags_of
from pantile.language.autodiff.replay import Forward
from pantile.language.context import whole_tile
from pantile.runtime.array import Array, empty
from pantile.runtime.derived import Call, trace_for
from pantile.runtime.kernel import stand_in
from pantile.runtime.recorder import recording
from pantile.runtime.steps import Recordable
from pantile.runtime.tables import freeze, rebind, remember
from pantile.runtime.variants import LIMIT


def _param(name: str, dtype: DType, dims: tuple[str, ...], writable: bool) -> TensorParam:
    return TensorParam(name, dtype, dims, (Stride.ANY,) * len(dims), False, writable)


class Probes:
    """Those of one call. A tensor in `given` is an Array or a `TensorSpec`."""

    def __init__(
        self,
        kernel: Recordable,
        given: Mapping[str, Any],
        scalars: dict[str, Any],
        dtypes: dict[str, DType],
        constants: dict[str, Any],
    ) -> None:
        definition = self._definition = kernel._definition
        self._given = {
            key: x if x is None or isinstance(x, Array) else stand_in(kernel.name, key, x) for key, x in given.items()
        }
        constants = rebind(constants, iter([*self._given.values()][len(definition.operands) :]))
        binding = self.binding = definition.bind(self._given, constants)
        written = {operand.name for operand in definition.operands if operand.written}
        outputs = {operand.name for operand in definition.outputs}
        params = {key: _param(key, x.dtype, binding.dims[key], key in written) for key, x in binding.specs.items()}
        arrays = {key: x.expand(binding.specs[key].shape) for key, x in self._given.items() if x and key not in outputs}
        self.call = Call(kernel, params, arrays, binding.sizes, scalars, dtypes, constants)
        self._index_dtype = int64 if any(size > NARROW_LIMIT for size in binding.sizes.values()) else int32
        frozen = tuple(freeze(value, kernel.name, key) for key, value in constants.items())
        self._kind = (*params.values(), *dtypes.values(), frozen, self._index_dtype)
        self._fresh: dict[Hashable, tuple[Forward, dict[Hashable, Any]]] = {}

    def _entry(self, recipe: Recipe, tile: int) -> tuple[Forward, dict[Hashable, Any]]:
        """A trace, with what has been worked out from it."""
        call, table = self.call, self.call.kernel._variants.derived
        rows = tuple(sorted((name, whole_tile(call.sizes[name], None)) for name in recipe.unstepped))
        key = ("probe", self._kind, recipe.pinned, rows, tile)
        if key not in self._fresh:
            others = [each for each in table.get(key, ()) if not each[0].traced.fits(call.sizes)]
            found = next((x for x in table.get(key, ()) if x not in others and x[0].traced.still_valid()), None)
            if found is None:
                symbolic.refuse("tracing")
                arguments = (call.sizes, call.dtypes, call.constants)
                forward = trace_for(self._definition, recipe, call.params, {}, *arguments, {}, self._index_dtype, tile)
                found = forward, {}
                remember(table, key, [*others, found], LIMIT)
            if (plan := recording.get()) is not None:
                plan.depend_on(found[0].traced.still_valid)
            self._fresh[key] = found
        return self._fresh[key]

    def _trace(self, recipe: Recipe, tile: int) -> Forward:
        return self._entry(recipe, tile)[0]

    @cached_property
    def pinned(self) -> tuple[tuple[str, int], ...]:
        """The tiles of the kernel's own schedule that its result depends on, which the interpreter takes too."""
        call, variants = self.call, self.call.kernel._variants
        if not variants.fixed:
            return ()
        specs = self.binding.specs
        arrays = {name: call.arrays.get(name) or empty(*specs[name]) for name in specs}
        taken = variants.select(arrays, self.binding, call.dtypes, call.constants, Schedule(), None)[0].schedule.tile
        return tuple((name, size) for name, size in variants.fixed.items() if taken.get(name) == size)

    @cached_property
    def _first(self) -> tuple[Forward, dict[Hashable, Any]]:
        if self._definition.threads is not None:
            raise NotDerivable("it is written at the thread level", source.locate(self._definition.function))
        recipe = Recipe(frozenset(), frozenset(), pinned=self.pinned)
        return self._entry(recipe, probe(self._trace, recipe)[0])

    def derivation(self, wanted: Collection[str], seeded: Collection[str], may_unstep: bool = True) -> Derivation:
        call, memo = self.call, self._first[1]
        floats = frozenset(name for name in wanted if name in call.arrays and call.params[name].dtype.is_float)
        broadcast = frozenset((name, axis) for name in call.arrays for axis in self._repeated(name))
        recipe = Recipe(floats, frozenset(seeded), broadcast, self.pinned)
        return Derivation(self._trace, recipe, call.sizes, memo, may_unstep)

    def _repeated(self, name: str) -> list[int]:
        """The axes of the batch that a tensor lacks."""
        given, seen = self._given[name], self.call.arrays[name].shape
        assert given is not None
        own = (1,) * (len(seen) - given.ndim) + given.shape
        return [axis for axis, sizes in enumerate(zip(own, seen, strict=True)) if sizes[0] != sizes[1]]

    def reads(self, derivation: Derivation, plan: Pass) -> frozenset[str]:
        """The tensors that a pass loads. Raises if it meets an op that has no rule."""
        recipe, memo, key = derivation.recipe, self._first[1], ("reads", derivation.flat.program, plan)
        if key not in memo:
            tensors = dict(self.call.params)
            for name, param in self.call.params.items():
                tensors[incoming(name)], tensors[tags_of(name)] = param, replace(param, dtype=int64)
            for each in recipe.flattened:
                tensors[incoming(each.name)] = _param(each.name, each.factors or float32, each.saved.dims, False)
            for target in plan.targets:
                tensors[target.tensor] = _param(target.tensor, float32, (), True)
            memo[key] = programs.loaded_by(derivation.forward, recipe, plan, tensors, derivation.flat)
        return memo[key]  # type: ignore[no-any-return]

    def worth_saving(self, wanted: Collection[str]) -> list[Flattened]:
        """The results of the kernel's own loops that some pass loads, if every output has a gradient."""
        params = self.call.params
        try:
            if not any(op.results for op in self._first[0].traced.tiling.sweeps):
                return []
            seeded = [name for name, param in params.items() if param.writable and param.dtype.is_float]
            derivation = self.derivation(wanted, seeded, may_unstep=False)
            reads = frozenset().union(*(self.reads(derivation, each.plan) for each in derivation.passes(1).launches))
        except CompileError:
            return []
        if derivation.recipe.pinned != self.pinned:  # the kernel's own launch may have other tiles
            return []
        return [each for each in derivation.recipe.flattened if each.name in reads and not each.saved.label.role]
