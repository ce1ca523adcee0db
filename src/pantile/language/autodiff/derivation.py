"""Decides on a kernel's backward pass for one call, from traces with small tiles."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

from pantile.ir.errors import CompileError
from pantile.ir.program import Program
from pantile.language.autodiff import pinning, writes
from pantile.language.autodiff.activity import DOTS, require_sums
from pantile.language.autodiff.flattening import Flat, flatten, flattenable
from pantile.language.autodiff.passes import Passes
from pantile.language.autodiff.preparing import Prepared, active_values, prepare, seeded_part
from pantile.language.autodiff.recipe import Recipe
from pantile.language.autodiff.regions import Regions
from pantile.language.autodiff.replay import Forward
from pantile.language.autodiff.sweeps import is_sweep

T = TypeVar("T")
Tracer = Callable[[Recipe, int], Forward]
"""Gives the kernel's trace for a recipe's pinned and unstepped tiles, with this size for the others."""

_PROBES = (32, 64, 16)  # the first that the kernel takes is used
_LONGEST_ROW = 16384  # elements that one program's tile may have, where a loop over a row is left out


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
        self._trace, self._sizes, self._memo, self._may_unstep = trace, sizes, memo, may_unstep
        while names := self._attempt(recipe):
            pinned = pinning.pinned_sizes(self.forward.traced, names, dict(recipe.pinned))
            recipe = replace(recipe, pinned=tuple(sorted(pinned.items())))

    def _attempt(self, recipe: Recipe) -> set[str]:
        """Completes the recipe, or gives the tiles that must be pinned first."""
        self._tile, self.forward = probe(self._trace, recipe)
        prepared = self._once("prepared", recipe, lambda: self._checked(recipe))
        overwrites = writes.Overwrites(prepared, recipe, self._sizes)
        if overwrites.tiles:
            return overwrites.tiles
        recipe = replace(recipe, tagged=tuple(overwrites.tagged.items()))
        if self._may_unstep and (names := self._short_rows(prepared.program, recipe)):
            recipe = self._unstepped(prepared.program, recipe, names)
        traced = self.forward.traced
        if alike := {name for name, x in traced.wholes.items() if traced.tiles.get(name) == x.tile} - recipe.fixed:
            return alike  # a tile and its whole dimension would be one load for this size only
        if bounded := pinning.bounded_steps(traced) - recipe.fixed:
            return bounded
        self.recipe, self.flat = self._once("flat", recipe, lambda: self._flattened(recipe))
        shown, grid = self._once("shown", recipe, lambda: self._shown(recipe)), self.forward.traced.tiling.axes
        if shown and self._has_overlaps():
            return shown
        return shown.intersection(grid.values()) if self.recipe.flattened else set()

    def _shown(self, recipe: Recipe) -> set[str]:
        """The free tiles whose boundaries the kernel can see."""
        program, grid = seeded_part(self.forward, recipe.seeded).program, self.forward.traced.tiling.axes
        free = program.tiles.keys() - recipe.fixed
        return {name for name in free if pinning.shows_boundaries(program, name, grid)}

    def _has_overlaps(self) -> bool:
        """Whether some element gets its gradient from two loads."""
        program = self.flat.program
        regions, found = Regions(program, self._sizes, self.flat.free), defaultdict(list)
        for op in (op for op in regions.around if op.name == "load" and op.attrs["tensor"] in self.recipe.wanted):
            shape = [self._sizes[dim] for dim in program.tensors[op.attrs["tensor"]].dims]
            found[op.attrs["tensor"]].append(regions.of(op, shape))
        return any(a.meets(b) for own in found.values() for a, b in itertools.combinations(own, 2))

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
        loops = [op for op in program.body.walk() if op.name == "for" and (op.attrs.get("dim") or is_sweep(op))]
        walked = {op: op.attrs.get("dim") or op.attrs["sweep"].dim for op in loops}
        names = set[str]()
        for name in dict.fromkeys(name for name in walked.values() if name not in recipe.fixed):
            own = [op for op in loops if walked[op] == name and (op.attrs.get("dim") or self._sizes[name] == 1)]
            if not own or not all(map(is_sweep, own)):
                continue
            partial = any(op.attrs["sweep"].partial for op in own)
            dots = any(inner.name in DOTS for op in own for inner in op.blocks[0].walk())
            rows = all(name not in tensor.dims[:-1] for tensor in program.tensors.values())
            if (rows and not dots and not partial and self._sizes[name]) or self._sizes[name] == 1:
                tiles = dict(recipe.pinned) | {each: self._sizes[each] for each in (*names, name)}
                names.update([name] if pinning.largest(program, tiles) <= _LONGEST_ROW else [])
        return frozenset(names)

    def _unstepped(self, program: Program, recipe: Recipe, names: frozenset[str]) -> Recipe:
        """A row of one element is padded to the tile that the kernel fixes for it, so that its loops read alike."""
        fixed = [op.attrs["sweep"] for op in program.body.walk() if is_sweep(op) and not op.attrs.get("dim")]
        widths = {x.dim: x.width for x in fixed if x.dim in names and self._sizes[x.dim] == 1}
        new = replace(recipe, unstepped=names, pinned=tuple(sorted((dict(recipe.pinned) | widths).items())))
        try:
            self.forward = self._trace(new, self._tile)
        except CompileError:  # it takes only small tiles
            return recipe
        return new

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
