"""Decides on a kernel's backward pass for one call, from traces with small tiles."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

from pantile.ir.core import Value
from pantile.ir.errors import CompileError
from pantile.ir.program import Program
from pantile.language.autodiff import writes
from pantile.language.autodiff.activity import DOTS, require_sums
from pantile.language.autodiff.flattening import Flat, flatten, flattenable
from pantile.language.autodiff.passes import Passes
from pantile.language.autodiff.preparing import Prepared, active_values, prepare
from pantile.language.autodiff.recipe import Recipe
from pantile.language.autodiff.replay import Forward

T = TypeVar("T")
Tracer = Callable[[Recipe, int], Forward]
"""Gives the kernel's trace for a recipe's pinned and unstepped tiles, with this size for the others."""

_PROBES = (32, 64, 16)  # the first that the kernel takes is used
_LONGEST_ROW = 8192  # elements that one program's tile may have, where a loop over a row is left out


class Derivation:
    """`memo` keeps what does not depend on the sizes, for all the calls that share the kernel's trace.

    Attributes:
        recipe: The one that was given, completed.
    """

    def __init__(
        self,
        trace: Tracer,
        recipe: Recipe,
        sizes: Mapping[str, int],
        memo: dict[Hashable, Any],
        may_unstep: bool = True,
    ) -> None:
        self._trace, self._sizes, self._memo = trace, sizes, memo
        self._tile, self.forward = probe(trace, recipe)
        prepared = self._once("prepared", recipe, lambda: self._checked(recipe))
        recipe = writes.Overwrites(prepared, recipe, sizes).recipe
        if may_unstep and (names := self._short_rows(prepared.program, recipe)):
            recipe = self._unstepped(recipe, names)
        self.recipe, self.flat = self._once("flat", recipe, lambda: self._flattened(recipe))

    def _once(self, what: str, recipe: Recipe, make: Callable[[], T]) -> T:
        key = (what, recipe, self.forward.traced.program)
        if key not in self._memo:
            self._memo[key] = make()
        return self._memo[key]  # type: ignore[no-any-return]

    def _checked(self, recipe: Recipe) -> Prepared:
        """Whether a loop is refused must not depend on whether it is short enough to be left out."""
        prepared = prepare(self.forward, recipe)
        active = active_values(prepared.program.body, recipe.wanted)
        for op in prepared.program.body.walk():
            if op.name in ("for", "while") and not active.isdisjoint([*op.results, *op.blocks[0].params]):
                require_sums(op, active)
        return prepared

    def _short_rows(self, program: Program, recipe: Recipe) -> frozenset[str]:
        """The dimensions that loops walk with no dot, and that a program can hold whole: it then reads them once."""
        loops = [op for op in program.body.walk() if op.name == "for" and op.attrs.get("dim")]
        gridded, names = {*self.forward.traced.tiling.axes.values(), *dict(recipe.pinned)}, set[str]()
        for name in dict.fromkeys(op.attrs["dim"] for op in loops if op.attrs["dim"] not in gridded):
            own = [op for op in loops if op.attrs["dim"] == name]
            sweeps = all((sweep := op.attrs.get("sweep")) and sweep.dim == name and not sweep.partial for op in own)
            dots = any(inner.name in DOTS for op in own for inner in op.blocks[0].walk())
            rows = all(name not in tensor.dims[:-1] for tensor in program.tensors.values())
            if sweeps and rows and not dots and 0 < self._largest(program, {*names, name}) <= _LONGEST_ROW:
                names.add(name)
        return frozenset(names)

    def _largest(self, program: Program, whole: Collection[str]) -> int:
        """The elements of the largest tile, if the other free tiles were of 1."""

        def elements(value: Value) -> int:
            named = ((axis.name or "", axis.size) for axis in value.type.axes)
            return math.prod(self._sizes[x] if x in whole else 1 if x in program.tiles else size for x, size in named)

        sizes = [elements(value) for op in program.body.walk() for value in op.results]
        return max(sizes, default=1) if all(self._sizes[name] for name in whole) else 0

    def _unstepped(self, recipe: Recipe, names: frozenset[str]) -> Recipe:
        try:
            self.forward = self._trace(replace(recipe, unstepped=names), self._tile)
        except CompileError:  # it takes only small tiles
            return recipe
        return replace(recipe, unstepped=names)

    def _flattened(self, recipe: Recipe) -> tuple[Recipe, Flat]:
        prepared = prepare(self.forward, recipe)
        other = _OtherTiles(self._trace, recipe, 2 * self._tile)
        found = flattenable(prepared, active_values(prepared.program.body, recipe.wanted), lambda: other.prepared)
        recipe = replace(recipe, flattened=tuple(found))
        flat = flatten(prepared, recipe)
        return replace(recipe, merged=tuple(flat.merged.items())), flat

    def passes(self, multiprocessors: int, deterministic: bool = False) -> Passes:
        return Passes(self.flat, self.recipe, self._sizes, multiprocessors, deterministic)


class _OtherTiles:
    def __init__(self, trace: Tracer, recipe: Recipe, tile: int) -> None:
        self._trace, self._recipe, self._tile = trace, recipe, tile

    @cached_property
    def prepared(self) -> Prepared | None:
        try:
            return prepare(self._trace(self._recipe, self._tile), self._recipe)
        except CompileError:
            return None


def probe(trace: Tracer, recipe: Recipe) -> tuple[int, Forward]:
    """A tile size that the kernel takes, and its trace."""
    for tile in _PROBES[:-1]:
        try:
            return tile, trace(recipe, tile)
        except CompileError:
            continue
    return _PROBES[-1], trace(recipe, _PROBES[-1])
