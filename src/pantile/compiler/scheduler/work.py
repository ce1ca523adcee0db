"""What a traced program asks of the chip: its traffic, its matrix and vector work, and the tiles that it holds."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard

from pantile.compiler.analysis.views import only_renames, rematerialisable, untransposed
from pantile.compiler.layout.blocked import contiguous_axis, is_aligned
from pantile.compiler.scheduler.sizes import Shape, Size, axes_of, squeezed
from pantile.compiler.tile.accumulation import accumulate_in_dots
from pantile.compiler.tile.atomics import is_fixed
from pantile.ir.core import Block, Op, Value
from pantile.ir.dtypes import DType
from pantile.ir.flow import closure
from pantile.ir.ops import OPS
from pantile.ir.ops.tile import is_exact
from pantile.ir.program import ALIGNMENT, Program, Stride
from pantile.ir.rewrite import clone, inputs, users

if TYPE_CHECKING:
    from pantile.language.definition import Traced

# For one element: instructions, and how many of them go to the special function units.
_COSTS = {
    **dict.fromkeys(("exp2", "rsqrt", "reciprocal", "fast_tanh"), (1, 1)),
    **dict.fromkeys(("neg", "abs", "bitcast", "not"), (0.2, 0)),
    **dict.fromkeys(("floor", "ceil", "round_even"), (1, 1)),
    **dict.fromkeys(("sin", "cos", "erf"), (24, 1)),
    **dict.fromkeys(("floordiv", "mod"), (6, 0)),
    **dict.fromkeys(("add", "sub", "mul"), (0.7, 0)),  # some become FMAs
    "block_scale": (5, 0),
    "exp": (3, 1),
    "log": (6, 1),
    "log2": (6, 1),
    "div": (4, 0.5),
    "sqrt": (6, 1),
    "tanh": (8, 2),
    "log1p": (20, 1),
    "expm1": (16, 1),
    "pow": (60, 3),
    "cast": (0.7, 0),
    "mul_high": (2, 0),
    "pad": (0.5, 0),
}
_INVERTING = 16  # for each divisor that elements share
_FREE = ("constant", "size", "argument", "program_index", "iota", "broadcast", "reshape", "transpose", "slice")
_ALSO_FREE = ("concatenate", "reinterpret")
_SHORT = ("2", "3", "4")
_MEMORY = ("load", "store", "atomic")


class Origin(NamedTuple):
    """What a value depends on: axes of the grid, loops, and loads, of which `depth` follow one another."""

    axes: frozenset[int] = frozenset()
    loops: frozenset[Op] = frozenset()
    loads: frozenset[Op] = frozenset()
    dots: frozenset[Op] = frozenset()
    depth: int = 0


class Access(NamedTuple):
    """A load, a store or an atomic.

    Attributes:
        run: Its axis that is contiguous in memory, if it has one.
        whole_rows: Whether that axis is all of its dimension.
        vector: The most elements that one instruction of a thread moves.
        even: Whether its rows are known to end after a whole vector.
        skip: How far apart its elements are along `run`.
        staged: Whether only dots read it, so that it stays in shared memory.
        boxed: Whether a producer could move it.
        fixed: Whether it is an atomic on the same places in every program.
        hinted: Whether it has a cache hint, which cp.async would drop.
        patch: The axes of its indices, if those give each element a place in several dimensions, as in an image.
    """

    kind: str
    tensor: str
    shape: Shape
    bytes: int
    run: Size | None
    whole_rows: bool
    vector: int
    even: bool
    skip: int
    origin: Origin
    gathered: bool
    staged: bool
    boxed: bool
    fixed: bool
    hinted: bool
    patch: Shape


class Dot(NamedTuple):
    """`computed` says of each operand whether it comes from registers. The result is `used` before the next step.

    One that is `crosswise` is loaded with rows that do not run along k.
    """

    m: Size
    n: Size
    k: Size
    dtypes: tuple[DType, DType]
    exact: bool
    computed: tuple[bool, bool]
    used: bool
    chained: bool
    batch: Shape  # of the right operand
    crosswise: tuple[bool, bool]


class Exchange(NamedTuple):
    """A reduction, a scan or a sort along one axis. One that a loop only accumulates is `deferred` to its end."""

    shape: Shape
    axis: Size
    is_last: bool
    kind: str
    deferred: bool


@dataclass(eq=False)
class Region:
    """The ops that lie directly in the same loops. `vector` and `special` count instructions for each element."""

    loops: tuple[Op, ...]
    vector: Counter[Shape] = field(default_factory=Counter)
    special: Counter[Shape] = field(default_factory=Counter)
    accesses: list[Access] = field(default_factory=list)
    dots: list[Dot] = field(default_factory=list)
    exchanges: list[Exchange] = field(default_factory=list)

    @property
    def pipelined(self) -> bool:
        return any(loop.attrs.get("pipelined") for loop in self.loops)


Held = tuple[tuple[Shape, float], ...]
"""Tiles that are in registers at once, with the words that one element of each shape takes."""


class Work:
    """Read from one trace, the `probe`, and good for any size of the tiles that are `free`."""

    def __init__(self, traced: Traced, free: Sequence[str], retrace: Callable[[Mapping[str, int]], Program]) -> None:
        self.probe, self.free = (probe := _simplified(traced.program)), tuple(free)
        self._wholes = traced.wholes
        self.grid_tiles = [traced.tiling.axes.get(axis) for axis in range(len(probe.grid))]
        axes = axes_of(probe, free, lambda tiles: _simplified(retrace(tiles)))
        self._axes, self._users = defaultdict(tuple, axes), users(probe.body)
        self.origins: dict[Value, Origin] = defaultdict(Origin)
        self._regions: dict[tuple[Op, ...], Region] = {}
        self._cheap, self._staged = rematerialisable(probe), set[Value]()
        self._paired = {each for op in probe.body.walk() for each in _paired(op, self._cheap)}
        self._read(probe.body, (), 1.0)
        self.regions = list(self._regions.values())
        self.accesses = [access for region in self.regions for access in region.accesses]
        self.dots = [dot for region in self.regions for dot in region.dots]
        self.shapes = {squeezed(axes) for value, axes in self._axes.items() if value not in self._cheap}
        self.shapes |= {(), *(access.shape for access in self.accesses)}
        passes = {(x.tensor, region.loops[:1]) for region in self.regions for x in region.accesses if x.kind == "load"}
        self.rereads = len(passes) > len({tensor for tensor, _ in passes})
        self.held: set[Held] = set()
        self._find_held(probe.body, set())

    def shape(self, value: Value) -> Shape:
        return squeezed(self._axes[value])

    def _read(self, block: Block, loops: tuple[Op, ...], share: float) -> None:
        region = self._regions.setdefault(loops, Region(loops))
        for op in block.ops:
            origin = _joined([self.origins[value] for value in op.operands])
            if op.name == "program_index":
                origin = Origin(frozenset([op.attrs["axis"]]))
            elif op.name in _MEMORY:
                region.accesses.append(self._access(op, loops))
                origin = origin._replace(loads=origin.loads | {op}, depth=origin.depth + 1)
            elif op.name.endswith("dot"):
                region.dots.append(self._dot(op, block))
                origin = origin._replace(dots=origin.dots | {op})
            elif op.name in ("for", "while"):
                inside = origin._replace(loops=origin.loops | {op}, depth=0)
                self.origins.update(dict.fromkeys(op.blocks[0].params, inside))
                if op.name == "for":  # its step's number does not depend on what it carries
                    self.origins[op.blocks[0].params[0]] = self.origins[op.operands[0]]._replace(
                        loops=inside.loops, depth=0
                    )
                self._read(op.blocks[0], (*loops, op), share)
            elif op.name == "if":
                for inner in op.blocks:
                    self._read(inner, loops, share / 2 if all(each.ops for each in op.blocks) else share)
            elif op.results and op.name not in (*_FREE, *_ALSO_FREE) and op.results[0] not in self._staged:
                self._compute(op, region, block, share)
            origin = _joined([origin, *(self.origins[value] for inner in op.blocks for value in inner.yields)])
            self.origins.update(dict.fromkeys(op.results, origin._replace(depth=0) if op.blocks else origin))

    def _compute(self, op: Op, region: Region, block: Block, share: float) -> None:
        value = op.results[0]
        vector, special = _COSTS.get(op.name, (1, 0))
        if op.name == "cast" and op.operands[0].dtype.is_float != value.dtype.is_float:
            vector, special = 1.5, 1
        elif op.name == "div" and op.operands[1].constant is None and op.operands[1].type.count < value.type.count:
            region.vector[self.shape(op.operands[1])] += share * _INVERTING  # type: ignore[assignment]
        elif op in self._paired:
            vector = 0.5 * (op.name == "cast" and value.dtype.bytes == 2)
        if not OPS[op.name].elementwise and "axis" in op.attrs and op.name != "block_scale":
            value = op.operands[0]
            deferred = op.name == "reduce" and bool(region.loops) and self._is_deferred(op, block)
            axes, axis = self._axes[value], op.attrs["axis"]
            region.exchanges.append(Exchange(self.shape(value), axes[axis], axis == len(axes) - 1, op.name, deferred))
        elif region.loops and value.shape and value in self._cheap:  # masks are skipped, and the rest is hoisted
            vector *= 0.25
        region.vector[self.shape(value)] += share * vector * (2 if value.dtype.bytes == 8 else 1)  # type: ignore[assignment]
        region.special[self.shape(value)] += share * special  # type: ignore[assignment]

    def _readers(self, value: Value) -> list[tuple[Op | Block, Value]]:
        """Its users, seen through transposes and the like, each with the name under which it reads the value."""
        found: list[tuple[Op | Block, Value]] = []
        for user in self._users[value]:
            found += self._readers(user.result) if _passes_on(user) else [(user, value)]
        return found

    def _is_deferred(self, reduction: Op, block: Block) -> bool:
        """Each thread keeps its own part of a sum that is only carried, and of an online softmax that feeds no dot."""
        names = {op.name for op in block.ops}
        is_softmax = reduction.attrs["kind"] == "maximum" and bool(names & {"exp", "exp2"}) and "dot" not in names
        return (is_softmax and "store" not in names) or self._is_only_carried(reduction.result, block)

    def _is_only_carried(self, value: Value, block: Block, depth: int = 3) -> bool:
        """Whether it only goes, by additions and the like, into the next step."""
        for user, name in self._readers(value):
            if user is block:
                continue
            if not isinstance(user, Op) or not depth:
                return False
            joins = user.name in ("add", "sub", "maximum", "minimum") or (
                user.name.endswith("dot") and name in user.operands[2:]
            )
            if not (joins and self._is_only_carried(user.result, block, depth - 1)):
                return False
        return True

    def _access(self, op: Op, loops: tuple[Op, ...]) -> Access:
        tensor, index = self.probe.tensors[op.attrs["tensor"]], op.attrs["index"]
        tile = op.result if op.name == "load" else op.operands[len(index)]
        axes, gathered = self._axes[tile], any(entry.kind == "gather" for entry in index)
        run, whole_rows, vector, even, skip = None, False, 1, False, 1
        for entry, stride, dim, position in zip(index, tensor.strides, tensor.dims, op.operands, strict=False):
            if stride is Stride.UNIT and entry.kind == "span" and squeezed([axes[entry.axis]]):  # type: ignore[arg-type]
                run = axes[entry.axis]
                whole_rows = not run.tiles and (
                    (run.name == dim and dim in self._wholes) or dim == str(int(run.factor))
                )
                skip = abs(entry.step)
                is_wide = entry.step in (1, 2, 4) and is_aligned(tensor)  # taps share vectors, and stores interleave
                vector = ALIGNMENT // tensor.dtype.bytes // entry.step if is_wide else 1
                if tensor.grain and skip == 1 and not loops:  # no ring takes such rows
                    vector = tensor.grain // tensor.dtype.bytes
                even = self.probe.dims[dim] % vector == 0 and skip == 1
            elif stride is Stride.UNIT and entry.kind == "point" and dim in _SHORT and len(index) > 1:
                outer = index[-2]  # as for the real part of a complex number
                if outer.kind == "span" and tensor.strides[-1] is Stride.UNIT and squeezed((axes[outer.axis],)):
                    run, skip = axes[outer.axis], int(dim)
            elif stride is Stride.UNIT and entry.kind == "gather":  # as if neighbours met, or no tile would matter
                run = next(reversed(self.shape(position)), None)
        readers = self._readers(tile) if op.name == "load" else []
        staged = bool(readers) and all(_is_factor(user, name) for user, name in readers)
        if staged:
            self._staged |= closure([tile], lambda x: [user.result for user in self._users[x] if _passes_on(user)])
        origin = _joined([self.origins[value] for value in op.operands[: len(index)]])
        boxed = (
            vector > 1
            and not tensor.grain
            and skip == 1
            and (not gathered or (staged and bool(loops)))
            and not origin.dots
            and not (op.name == "load" and tensor.writable)
        )
        shape = squeezed(axes)
        places = [self.shape(x) for entry, x in zip(index, op.operands, strict=False) if entry.kind == "gather"]
        return Access(
            op.name,
            tensor.name,
            shape,
            tensor.dtype.bytes,
            run,
            whole_rows,
            vector,
            even,
            skip,
            origin,
            gathered,
            staged,
            boxed,
            op.name == "atomic" and is_fixed(op),
            op.attrs.get("cache") is not None,
            next((each for each in places if len(each) > 1 and places.count(each) > 1), ()),
        )

    def _dot(self, op: Op, block: Block) -> Dot:
        a, b = op.operands[:2]
        *batch, m, k = self._axes[a]
        for size in batch:
            m = Size(m.factor * size.factor, (*m.tiles, *size.tiles))
        computed = not self._is_loaded(a), not self._is_loaded(b)
        chained = bool(self.origins[a].dots | self.origins[b].dots)
        used = not self._is_only_carried(op.result, block, 0 if len(op.operands) > 2 else 1)
        used = used and not all(user is block or _is_summand(user, name) for user, name in self._readers(op.result))
        n, dtypes = self._axes[op.result][-1], (a.dtype, b.dtype)
        crosswise = self._is_crosswise(a, 1), self._is_crosswise(b, 0)
        return Dot(m, n, k, dtypes, is_exact(op), computed, used, chained, self._axes[b][:-2], crosswise)

    def _is_crosswise(self, value: Value, k: int) -> bool:
        root, transposed = untransposed(value)
        if root.op is None or root.op.name != "load" or len(root.shape) != 2:
            return False
        return contiguous_axis(root.op, self.probe.tensors[root.op.attrs["tensor"]]) == 1 - (k ^ transposed)

    def _is_loaded(self, value: Value) -> bool:
        op = value.op
        if op is None or op.name == "load":
            return op is not None
        return _passes_on(op) and self._is_loaded(op.operands[0])

    def _find_held(self, block: Block, after: set[Value]) -> None:
        """The vendor's compiler fuses runs of arithmetic, so tiles pile up only at dots, exchanges and loads."""
        live = {*after, *block.yields}
        loads = [op.result for op in block.ops if op.name == "load"]
        for op in reversed(block.ops):
            live -= {*op.results}
            if op.blocks:
                made = {value for inner in op.blocks for each in inner.walk() for value in each.results}
                made |= {value for each in Block(ops=[op]).walk() for inner in each.blocks for value in inner.params}
                kept = inputs(op) - made
                for inner in op.blocks:
                    self._find_held(inner, live | (kept - {*op.operands} if op.name != "if" else set()))
                live |= kept
                continue
            if op.name.endswith("dot"):
                self._hold({*live, *op.operands[:2], op.result})
            elif op.results and "axis" in op.attrs and op.name not in (*_FREE, *_ALSO_FREE):
                self._hold(live | {*op.results})
            elif op.results and loads and op.results[0] is loads[0] and not any(self.origins[x].dots for x in live):
                # It starts them all before it waits for any, but an epilogue's are fetched to shared memory.
                self._hold({*live, *(each for each in loads if not self.origins[each].dots)})
            live |= {*op.operands}
        self._hold(live)

    def _hold(self, values: set[Value]) -> None:
        words: Counter[Shape] = Counter()
        tiles = {*map(_unnamed, values)}
        for value in tiles:
            is_part = value.op is not None and value.op.name == "slice" and _unnamed(value.op.operands[0]) in tiles
            if value.shape and not is_part and value not in self._cheap and value not in self._staged:
                words[self.shape(value)] += max(value.dtype.bytes, 1) / 4  # type: ignore[assignment]
        self.held.add(tuple(sorted(words.items(), key=repr)))


def _unnamed(value: Value) -> Value:
    while value.op is not None and only_renames(value.op):
        value = value.op.operands[0]
    return value


def _simplified(program: Program) -> Program:
    """`acc += a @ b` holds no second accumulator."""
    if any(op.name == "dot" and len(op.operands) == 2 for op in program.body.walk()):
        accumulate_in_dots(program := clone(program))
    return program


def _joined(origins: list[Origin]) -> Origin:
    origins = [origin for origin in origins if any(origin)]
    if len(origins) < 2:
        return origins[0] if origins else Origin()
    axes, loops, loads, dots, depths = zip(*origins, strict=True)
    union = frozenset[Any]().union
    return Origin(union(*axes), union(*loops), union(*loads), union(*dots), max(depths))


def _paired(op: Op, cheap: Container[Value]) -> list[Op]:
    """The ops that `lower.pairing` should make half an instruction of, if they end in this one."""
    if op.name != "cast" or not (op.result.dtype.is_float and op.result.dtype.bytes == 2):
        return []
    if not (wide := op.operands[0].op) or wide.name not in ("add", "sub", "mul"):
        return []
    first = wide.operands[0].op
    fused = [first] if wide.name == "add" and first and first.name == "mul" and first.operands[1] in cheap else []
    leaves = [x for each in (wide, *fused) for x in each.operands if x.op not in fused and x not in cheap]
    casts = [x.op for x in leaves if x.op and x.op.name == "cast" and x.op.operands[0].dtype is op.result.dtype]
    return [op, wide, *fused, *casts] if len(casts) == len(leaves) else []


def _passes_on(user: Op | Block) -> TypeGuard[Op]:
    return isinstance(user, Op) and (only_renames(user) or user.name in ("pad", "concatenate"))


def _is_factor(user: Op | Block, value: Value) -> bool:
    return isinstance(user, Op) and user.name.endswith("dot") and value in user.operands[:2]


def _is_summand(user: Op | Block, value: Value) -> bool:
    return isinstance(user, Op) and user.name.endswith("dot") and value in user.operands[2:]
