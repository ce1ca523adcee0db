"""Shares the loads of a flat program among kernels, and says how each tensor's gradient is put together."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from pantile.ir.core import Op, Value
from pantile.ir.rewrite import users
from pantile.language.autodiff.activity import DOTS, THROUGH, WRITES, Paths, written
from pantile.language.autodiff.flattening import Axes, Flat
from pantile.language.autodiff.recipe import Pass, Recipe, Target, gradient_of
from pantile.language.autodiff.regions import Region, Regions, covers

_MOST_LAYERS = 9  # launches for the overlapping loads of one tensor; more are summed in fixed point
_NARROW_LAYERS = 2  # that are added up in the tensor's own dtype
_RESIDENT_SUMS = 16384  # elements that the programs on one multiprocessor keep sums of, in a split loop
_MOST_RESIDENT = 8
_TILED_SUMS, _LEAST_TILED = 4096, 256  # the same where the schedule cuts those sums, and in one program
_FEW = 4  # elements of a gradient that may leave a partial for each program
_LEAST_ROWS, _LEAST_COLUMNS = 8, 512  # in a part


@dataclass
class Sum:
    """How the gradient of one tensor is put together.

    Attributes:
        same_as: The written tensor whose gradient it is, if it is no more than that.
        zeroed: Whether it starts as zeros, since the first stores do not cover it.
        wide: Whether it is summed in float32 and then converted.
        fixed: Whether it is summed in fixed point.
        rows: How many partials it has, if it has any.
    """

    dims: tuple[str, ...]
    same_as: str | None = None
    zeroed: bool = True
    wide: bool = False
    fixed: bool = False
    rows: int = 0


class Launch(NamedTuple):
    """A pass, and the number of parts of its split loop."""

    plan: Pass
    parts: int


@dataclass(eq=False)
class _Source:
    """A load that gets a gradient.

    Attributes:
        owners: The axes along which it reads other elements.
        writers: The axes of each write that it reaches.
        needs: The saved tensors among those, whose gradients come first.
        layer: Loads of one layer never touch the same element. Each layer adds to those before it.
    """

    load: Op
    region: Region
    owners: Axes
    writers: set[Axes]
    needs: set[str]
    method: Literal["store", "update", "add", "fixed"] = "store"
    layer: int = 0
    may_ride: bool = False
    summed: Axes = field(init=False)

    def __post_init__(self) -> None:
        self.summed = frozenset().union(*self.writers) - self.owners

    @property
    def tensor(self) -> str:
        return str(self.load.attrs["tensor"])


class Passes:
    """The launches in order, and the sum of each tensor that a gradient reaches.

    Each gradient is computed by the programs that own its elements, which loop over the other axes. A small one that
    is summed over the axes of a larger one rides in that one's pass, which then splits its loop and leaves partials.
    """

    def __init__(
        self, flat: Flat, recipe: Recipe, sizes: Mapping[str, int], multiprocessors: int, deterministic: bool
    ) -> None:
        self._flat, self._recipe, self._sizes, self._multiprocessors = flat, recipe, sizes, multiprocessors
        self._regions = Regions(flat.program, sizes, flat.free)
        self._saved = {each.name: each.saved for each in recipe.flattened}
        self._users = users(flat.program.body)
        self.launches: list[Launch] = []
        self.sums: dict[str, Sum] = {}
        by_tensor = defaultdict(list)
        for source in self._sources():
            by_tensor[source.tensor].append(source)
        for name, sources in by_tensor.items():
            self.sums[name] = self._sum(name, sources, deterministic)
        self._order([x for name, sources in by_tensor.items() for x in sources if not self.sums[name].same_as])

    def _dims(self, name: str) -> tuple[str, ...]:
        if name in self._saved:
            return self._saved[name].dims
        own = self._flat.program.tensors[name].dims
        return tuple("1" if (name, axis) in self._recipe.broadcast else dim for axis, dim in enumerate(own))

    def _shape(self, name: str) -> list[int]:
        return [int(dim) if dim.isdigit() else self._sizes[dim] for dim in self._dims(name)]

    def _outermost(self, op: Op) -> Op:
        return (*self._regions.around[op], op)[0]

    def _sources(self) -> list[_Source]:
        """The loads of wanted and saved tensors that some write changes with."""
        paths, ops, axes = Paths(self._flat.program.body.ops), self._regions.around, self._flat.axes
        learning = {*self._recipe.wanted, *(each.name for each in self._recipe.flattened if each.is_active)}
        found = []
        for load in (op for op in ops if op.name == "load" and op.attrs["tensor"] in learning):
            name, after = load.attrs["tensor"], paths.varying([load.result])
            if writes := [op for op in ops if op.name in WRITES and written(op) in after]:
                region = self._regions.of(load, self._shape(name))
                needs = {op.attrs["tensor"] for op in writes} & self._saved.keys()
                owners = self._saved[name].axes if name in self._saved else axes[self._outermost(load)]
                found.append(_Source(load, region, owners, {axes[self._outermost(op)] for op in writes}, needs))
        return found

    def _sum(self, name: str, sources: Sequence[_Source], deterministic: bool) -> Sum:
        total = Sum(self._dims(name))
        once = [x for x in sources if name in self._saved or self._regions.is_once(x.load, x.region, x.owners)]
        others = [x for x in sources if x not in once]
        layers = _layers(once)
        irregular = any(deterministic or not (x.region.gathers or x.region.scattered) for x in others)
        if irregular or len(layers) > _MOST_LAYERS:
            for source in sources:
                source.method = "fixed"
            total.fixed = True
            return total
        for number, layer in enumerate([*layers, others]):
            for source in layer:
                source.method = "add" if layer is others else "update" if number else "store"
                source.layer, source.may_ride = number, len(layers) == 1 and not others
        covered = name in self._saved or (layers and covers((x.region for x in layers[0]), self._shape(name)))
        total.zeroed = not covered or 0 in self._sizes.values()
        total.wide = bool(others) or len(layers) > _NARROW_LAYERS
        if len(sources) == 1 and not total.zeroed and not sources[0].summed:
            total.same_as = self._passed_on(sources[0].load)
        return total

    def _passed_on(self, load: Op) -> str | None:
        """The tensor that a load is only added to, at its own index."""
        value = load.result
        while len(steps := self._followers(value)) == 1:
            op = steps[0]
            if not isinstance(op, Op) or op not in self._flat.axes or self._flat.axes[op] != self._flat.axes.get(load):
                return None
            if op.name in WRITES:
                return self._same_place(load, op)
            if not _adds(op, value) or op.result.type.axes != value.type.axes:
                return None
            value = op.result
        return None

    def _followers(self, value: Value) -> list[object]:
        """The users that its gradient comes from. The first operand of a `through` has none."""
        found = list[object](self._users[value])
        for op in {op for op in found if isinstance(op, Op) and op.name == THROUGH and op.operands[0] is value}:
            found.remove(op)
        return found

    def _same_place(self, load: Op, write: Op) -> str | None:
        name, count = write.attrs["tensor"], len(write.attrs["index"])
        entries = [[(each.kind, each.axis, each.step) for each in op.attrs["index"]] for op in (load, write)]
        alike = entries[0] == entries[1] and write.operands[:-1] == load.operands and len(write.operands) == count + 1
        return (
            name if alike and name not in self._saved and self._dims(name) == self._dims(load.attrs["tensor"]) else None
        )

    def _order(self, sources: list[_Source]) -> None:
        """Saved tensors first, from the last. A real one waits, in case a later pass can take it along."""
        while sources:
            waiting = {x.tensor for x in sources if x.tensor in self._saved}
            ready = [x for x in sources if not x.needs & waiting]
            due = [x for x in ready if x.tensor in waiting] or ready
            layer = min(x.layer for x in due)
            ready = [x for x in ready if x.layer == layer and x.method != "fixed"]
            due = [x for x in due if x in ready]
            if not due:
                sources = self._fixed(sources)
                continue
            first = min(due, key=lambda x: (bool(x.summed), -len(x.owners)))
            together = [x for x in ready if (x.owners, x.summed) == (first.owners, first.summed)]
            riders = [] if first.summed else self._riders(first, [x for x in ready if x not in together])
            self._launch(together, riders)
            sources = [x for x in sources if x not in together and x not in riders]

    def _fixed(self, sources: list[_Source]) -> list[_Source]:
        """Each pass runs twice, and all the peaks are found before any sum."""
        groups = defaultdict(list)
        for source in (x for x in sources if x.method == "fixed"):
            groups[source.owners, source.summed].append(source)
        for method in ("peak", "fixed"):
            for group in groups.values():
                targets = tuple(Target(x.load.attrs["site"], gradient_of(x.tensor), method) for x in group)
                self.launches.append(Launch(Pass(self._grid(group[0]), self._loops(group[0].summed), None, targets), 0))
        return [x for x in sources if x.method != "fixed"]

    def _riders(self, leader: _Source, others: Sequence[_Source]) -> list[_Source]:
        """The first gives the grid. Those with fewer owners leave a partial for each of its programs."""
        able = [x for x in others if x.may_ride and x.writers == {leader.owners} and x.load in self._flat.axes]
        able = [x for x in able if x.owners < leader.owners]
        if not able:
            return []
        fastest = self._grid(leader)[-1]
        first = max(able, key=lambda x: (fastest in x.owners, len(x.owners), self._elements([x])))
        few = [x for x in able if x.owners < first.owners and self._elements([x]) <= _FEW]
        return [first, *(x for x in able if x.owners == first.owners and x is not first), *few]

    def _launch(self, owners: Sequence[_Source], riders: Sequence[_Source]) -> None:
        targets = [Target(x.load.attrs["site"], gradient_of(x.tensor), x.method) for x in owners]
        if not riders:
            plan = Pass(self._grid(owners[0]), self._loops(owners[0].summed), None, tuple(targets))
            self.launches.append(Launch(plan, 0))
            return
        grid, loops = self._grid(riders[0]), self._loops(riders[0].summed)
        split = max(reversed(loops), key=self._length)
        parts = self._parts(riders, split, split == self._grid(owners[0])[-1])
        for source in riders:
            extra = tuple(number for number in grid if number not in source.owners)
            targets.append(
                Target(source.load.attrs["site"], gradient_of(source.tensor, len(targets)), "store", True, extra)
            )
            total, rows = self.sums[source.tensor], parts * math.prod(map(self._length, extra))
            total.zeroed |= bool(extra) or not self._all_ride(source.tensor, riders)
            total.rows = max(total.rows, rows)
        self.launches.append(Launch(Pass(grid, loops, split, tuple(targets)), parts))

    def _all_ride(self, name: str, riders: Sequence[_Source]) -> bool:
        loads = [op for op in self._regions.around if op.name == "load" and op.attrs["tensor"] == name]
        return set(loads) <= {x.load for x in riders}

    def _parts(self, riders: Sequence[_Source], split: int, contiguous: bool) -> int:
        """As many as keep the chip full, since more would only add partials."""
        owners, grid = riders[0].owners, self._flat.program.grid
        if owners & self._flat.free.keys():
            parts = self._multiprocessors * _TILED_SUMS // max(self._elements(riders[:1]), _LEAST_TILED)
        else:
            programs = math.prod(max(grid[number].count(self._sizes), 1) for number in owners)
            resident = min(max(_RESIDENT_SUMS * programs // max(self._elements(riders), 1), 1), _MOST_RESIDENT)
            parts = (self._multiprocessors << resident.bit_length() - 1) // programs
        most = self._length(split) // (_LEAST_COLUMNS if contiguous and owners else _LEAST_ROWS)
        parts = max(min(parts, most), 1)
        return parts - parts % max(1 << parts.bit_length() >> 5, 1)  # the scheduler rounds a size up to five bits

    def _elements(self, sources: Iterable[_Source]) -> int:
        return sum(source.region.elements for source in sources)

    def _length(self, number: int) -> int:
        return self._sizes[self._flat.program.grid[number].dim]

    def _grid(self, source: _Source) -> tuple[int, ...]:
        """Its owners, in the order of the tensor's dimensions."""
        dims, grid = self._dims(source.tensor), self._flat.program.grid

        def place(number: int) -> tuple[bool, int, int]:
            return (
                grid[number].tile > 1,
                dims.index(grid[number].dim) if grid[number].dim in dims else len(dims),
                number,
            )

        return tuple(sorted(source.owners, key=place))

    def _loops(self, summed: Axes) -> tuple[int, ...]:
        """Those that take a tile at a time are innermost."""
        return tuple(sorted(summed, key=lambda number: (self._flat.program.grid[number].tile > 1, number)))


def _layers(sources: Sequence[_Source]) -> list[list[_Source]]:
    """The largest loads that are sure to be made go first."""
    layers: list[list[_Source]] = []
    for source in sorted(sources, key=lambda x: (not x.region.exact, -x.region.elements)):
        apart = (layer for layer in layers if not any(source.region.meets(other.region) for other in layer))
        if (layer := next(apart, None)) is None:
            layers.append([source])
        else:
            layer.append(source)
    return layers


def _adds(op: Op, value: Value) -> bool:
    """Whether the op's result has slope 1 in the value."""
    if op.name in DOTS:
        return op.operands[2:] == [value]
    return op.name in ("add", "cast", THROUGH) or (op.name == "sub" and op.operands[0] is value)
