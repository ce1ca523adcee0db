"""Refuses a kernel whose result would depend on its schedule. docs/language.md states the rules."""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import cached_property

from pantile.ir import ownership
from pantile.ir.core import Op
from pantile.ir.errors import CompileError, Location
from pantile.language.definition import Traced
from pantile.language.origins import PADDING, Blame, Use

_LIBRARY = os.path.dirname(os.path.dirname(__file__)) + os.sep
_MOST_SHOWN = 3  # lines beside the likeliest


class Findings:
    """The tiles that change the result. `races` has a tensor that programs along the tile's dimension overwrite."""

    def __init__(self) -> None:
        self.tiles: set[str] = set()
        self.races: dict[str, str] = {}


def suspects(traced: Traced, own: Mapping[str, int]) -> frozenset[str]:
    """The tiles that are not as the kernel's `own` schedule has them, and that a user's line could tell the size of.

    The library's lines are not suspected: its host code passes tables that agree with its schedules.
    """
    if traced.program.level == "thread":
        return frozenset()
    sizes = {**{dim: whole.tile for dim, whole in traced.wholes.items() if not whole.exact}, **traced.tiles}
    free = {name for name, size in sizes.items() if own.get(name) != size}
    least = Blame.CARRIED if _is_users(traced.program.location) else Blame.STARTED  # a function given to the library
    uses = (use for use in traced.tiling.uses if use.tile in free and use.blame >= least)
    return frozenset(use.tile for use in uses if _is_users(use.location))


def _is_users(location: Location | None) -> bool:
    return location is not None and (not location.file.startswith(_LIBRARY) or _is_users(location.caller))


class Judge:
    """Holds one trace of a kernel, which came with the tiles `own`, to the sizes of each call."""

    def __init__(self, traced: Traced, own: Mapping[str, int]) -> None:
        self.traced, self.own = traced, own

    @cached_property
    def _contested(self) -> list[tuple[Op, int]]:
        return ownership.contested(self.traced.program) if self.traced.program.level == "tile" else []

    def needed(self, findings: Findings) -> dict[str, int]:
        """The kernel's own tiles that its result depends on. Raises if it depends on one that it left free."""
        axes, threads = self.traced.tiling.axes, self.traced.program.threads
        if threads is not None:  # it knows where a tile starts and not where it ends, so it assumes the size
            blind = [name for name in self.traced.tiles if self._blames(name) - {Blame.CARRIED} == {Blame.STARTED}]
            return {name: self.own.get(name, threads) for name in blind}
        names = {*findings.tiles, *findings.races, *(axes[axis] for _, axis in self._contested if axis in axes)}
        if free := sorted(names - self.own.keys()):
            raise self._dependence(max(free, key=lambda name: max(self._blames(name), default=0)))
        return {name: self.own[name] for name in sorted(names)}

    def changed(self, name: str, needed: int, size: int) -> CompileError:
        """For a schedule that gives another size to a tile that is needed."""
        message = (
            f"the result of {self.traced.program.name} depends on the tile size of {name}, which it "
            f"fixes at {needed}, so another schedule cannot make it {size}"
        )
        uses = self._uses(name)
        if not uses:
            return CompileError(message, self.traced.program.location)
        return CompileError(f"{message}: {uses[0].what}", uses[0].location)

    def check(self, findings: Findings, sizes: Mapping[str, int]) -> None:
        """Raises if, at these sizes, programs overwrite each other or a constant index is past the live elements."""
        program, tiling = self.traced.program, self.traced.tiling
        raced = [(findings.races[name], axis) for axis, name in tiling.axes.items() if name in findings.races]
        stores = [op for op in program.body.walk() if op.name == "store"] if raced else []
        found = [(op, axis) for tensor, axis in raced for op in stores if op.attrs["tensor"] == tensor]
        for op, number in (*self._contested, *found):
            axis = program.grid[number]
            if sizes[axis.dim] > axis.tile:
                dim = "the batch" if axis.dim.startswith("...") else axis.dim
                raise CompileError(
                    f"every program along {dim} writes a value of its own to these elements of {op.attrs['tensor']}, "
                    f"in no fixed order: index it by {dim} too, loop over {dim}, or combine with an atomic",
                    op.location,
                )
        for origin, size, position, location in tiling.picks:
            length, whole = sizes[origin.dim], origin.kind == "whole"
            live = length if whole else length % size or size
            if length and not -live <= position < live:
                problem = f"{'' if whole else 'the last tile of '}{origin.dim} has {live} live elements in this call"
                raise CompileError(f"index {position} is out of range, as {problem}: {PADDING}", location)

    def _blames(self, name: str) -> set[Blame]:
        return {use.blame for use in self.traced.tiling.uses if use.tile == name}

    def _uses(self, name: str) -> list[Use]:
        """One for each line, the likeliest mistake first."""
        uses = sorted((x for x in self.traced.tiling.uses if x.tile == name), key=lambda x: -x.blame)
        uses = [use for use in uses if _is_users(use.location)] or uses
        lines: dict[object, Use] = {}
        for use in uses:
            lines.setdefault(use.location and (use.location.file, use.location.line), use)
        return list(lines.values())

    def _dependence(self, name: str) -> CompileError:
        traced, uses = self.traced, self._uses(name)
        dim = min(traced.tiling.dims.get(name, [name]))
        if name not in traced.tiles:
            cure = f'A whole dimension is held in a tile that may be longer than it; its length is pt.size("{dim}")'
        elif name in traced.tiling.axes.values():
            cure = (
                f'To work along all of {dim}, load it whole with `:`, loop with pt.steps("{dim}"), or combine the '
                f'programs\' parts with an atomic. If blocks are meant, fix their size: pt.tile("{dim}", size=...)'
            )
        else:
            cure = (
                "Combine the steps so that it does not matter where one ends. "
                f'If blocks are meant, fix their size: pt.steps("{dim}", size=...)'
            )
        message = f"the result of {traced.program.name} depends on the tile size of {name}"
        message += ", which it leaves to the schedule"
        if not uses:
            return CompileError(f"{message}. {cure}", traced.program.location)
        others = [f"{x.what} ({x.location})" for x in uses[1:] if x.blame > Blame.ARRANGED][:_MOST_SHOWN]
        also = f"\nOther lines that may be the cause: {'; '.join(others)}" * bool(others)
        return CompileError(f"{message}: {uses[0].what}. {cure}{also}", uses[0].location)
