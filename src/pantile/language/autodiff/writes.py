"""Which of a kernel's stores have the last word, and so get the gradient of what they write."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

from pantile.ir.core import Op
from pantile.language.autodiff.activity import WRITES, NotDerivable
from pantile.language.autodiff.flattening import Dependence, free_axes
from pantile.language.autodiff.preparing import Prepared
from pantile.language.autodiff.recipe import Recipe, Site
from pantile.language.autodiff.regions import Region, Regions

Sizes = Mapping[str, int]


def _shape(prepared: Prepared, op: Op, sizes: Sizes) -> list[int]:
    return [sizes[dim] for dim in prepared.program.tensors[op.attrs["tensor"]].dims]


def _exclusive(regions: Regions, first: Op, second: Op) -> bool:
    """Whether they are on the two sides of one branch."""
    shared = [op for op in regions.around[first] if op.name == "if" and op in regions.around[second]]
    return any(sum(op in set(branch.blocks[0].walk()) for op in (first, second)) == 1 for branch in shared)


def _alike(first: Op, second: Op) -> bool:
    """Whether they have one index."""
    pairs = zip(first.attrs["index"], second.attrs["index"], first.operands, second.operands, strict=False)
    return all((a.kind, a.step, x) == (b.kind, b.step, y) for a, b, x, y in pairs)


class Overwrites:
    """Finds the stores whose elements another may overwrite. Those are run again with tags, to see which was last.

    Attributes:
        tagged: As in `Recipe`.
        tiles: The free tiles that their tags depend on.
    """

    def __init__(self, prepared: Prepared, recipe: Recipe, sizes: Sizes) -> None:
        self._prepared, self._sizes, self._free = prepared, sizes, free_axes(prepared, recipe)
        self._regions, dependence = Regions(prepared.program, sizes, self._free), Dependence()
        self._alone = Regions(prepared.program, sizes, self._free, alone=True)
        self._axes = {op: dependence.visit(op) for op in prepared.program.body.ops}
        self.tagged: dict[Site, tuple[int, ...]] = {}
        self.tiles: set[str] = set()
        writes = [op for op in self._regions.around if op.name in WRITES]
        for name in sorted(recipe.seeded):
            self._tensor(name, [op for op in writes if op.attrs["tensor"] == name])

    def _tensor(self, name: str, writes: Sequence[Op]) -> None:
        for op in writes:
            if op.name == "atomic" and op.attrs["kind"] != "add":
                raise NotDerivable(f"a gradient cannot be followed through atomic_{op.attrs['kind']}", op.location)
            if op.name != writes[0].name:
                raise NotDerivable(f"{name} is both stored to and added to", op.location)
        stores = {
            op: self._regions.of(op, _shape(self._prepared, op, self._sizes)) for op in writes if op.name == "store"
        }
        repeats = {op: self._repeats(op, region) for op, region in stores.items()}
        clashes = any(self._clash(stores, *pair) for pair in itertools.combinations(stores, 2))
        if clashes or any(repeats.values()):
            for op, variables in repeats.items():
                self._tag(op, variables)

    def _repeats(self, store: Op, region: Region) -> list[int]:
        """The variables along which it may write an element again. Programs that scatter are taken not to meet."""
        if any(outer.name == "while" for outer in self._regions.around[store]):
            raise NotDerivable("the steps of a loop with `while` or `break` may overwrite each other", store.location)
        outermost, indices = (*self._regions.around[store], store)[0], self._regions.indices(store)
        untold = self._regions.untold(store, region, self._axes[outermost])
        told = self._alone.of(store, _shape(self._prepared, store, self._sizes)).told
        apart = {x for x in region.scattered if isinstance(x, int) or x in told}
        return [x if isinstance(x, int) else -1 - indices.index(x) for x in untold if x not in apart]

    def _clash(self, stores: Mapping[Op, Region], first: Op, second: Op) -> bool:
        looped = any(op.name != "if" for op in self._regions.around[first])
        chosen = _exclusive(self._regions, first, second) and (_alike(first, second) or not looped)
        return stores[first].meets(stores[second]) and not chosen

    def _tag(self, store: Op, variables: list[int]) -> None:
        self.tagged[store.attrs["site"]] = tuple(variables)
        loops = [op for op in self._regions.around[store] if op.name == "for"]
        names = (self._free.get(x) if x >= 0 else loops[-1 - x].attrs.get("dim") for x in variables)
        self.tiles.update(filter(None, names))
