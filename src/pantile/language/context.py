"""The state of one trace, which the language's functions find through `current`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeVar

from pantile.ir import integers
from pantile.ir.builder import Builder
from pantile.ir.core import Op, Type, Value
from pantile.ir.dead_code import remove_dead
from pantile.ir.dtypes import int32
from pantile.ir.errors import CompileError
from pantile.ir.ops import OPS, Effect
from pantile.ir.program import NARROW_LIMIT, GridAxis, Program
from pantile.ir.rewrite import substitute
from pantile.ir.verifier import verify
from pantile.language.origins import Blame, Origin, Pick, Use
from pantile.language.reads import Reads
from pantile.language.signature import batch_dim

T = TypeVar("T")
_OVERRUN = 8  # a cluster runs fewer than this many programs past the last tile


class Whole(NamedTuple):
    """The tile of a dimension that is loaded whole, whether the size fills it, and the schedule's entry for it."""

    tile: int
    exact: bool
    scheduled: int | None


def whole_tile(size: int, scheduled: int | None) -> Whole:
    """The schedule's tile if it covers `size`. Otherwise a bucket that wastes at most a fifth of a long row."""
    if scheduled is not None and scheduled >= size:
        tile = scheduled
    elif size <= 16:
        tile = 1 << max(size - 1, 0).bit_length()
    else:
        step = max(16, 1 << (size - 1).bit_length() - 3)
        tile = -(-size // step) * step
    return Whole(tile, tile == size, scheduled)


class Sweep(NamedTuple):
    """A loop over the tiles of a dimension. A `partial` one visits a run of them, which may start `late`."""

    dim: str
    width: int
    partial: bool = False
    late: bool = False
    falls: bool = False  # it starts with the last


@dataclass
class Tiling:
    """How a kernel uses the tile sizes that it leaves to the schedule, each by its name in `Schedule.tile`."""

    multiples: dict[str, int] = field(default_factory=dict)  # what each is rounded up to
    dims: dict[str, set[str]] = field(default_factory=dict)  # the dimensions that each cuts
    axes: dict[int, str] = field(default_factory=dict)  # the name that sizes an axis of the grid
    bounds: set[int] = field(default_factory=set)  # the constant ends of slices of them
    uses: list[Use] = field(default_factory=list)
    picks: list[Pick] = field(default_factory=list)
    sweeps: dict[Op, Sweep] = field(default_factory=dict)

    @property
    def arranged(self) -> set[str]:
        """Those whose elements the kernel moves about within a tile."""
        return {use.tile for use in self.uses if use.blame is Blame.ARRANGED}


class Context:
    """`splits` is given only to the traces that try other tiles, and holds `pt.split` to parts of those grains."""

    def __init__(
        self,
        program: Program,
        sizes: Mapping[str, int],
        schedule: Mapping[str, int],
        default: int,
        splits: Mapping[str, int] | None = None,
    ) -> None:
        self.program = program
        self.tiling, self.splits = Tiling(), splits
        self.spans: list[Origin] = []  # the free tiles of this program, and of the steps around the present line
        self.unnamed: set[str] = set()  # dimensions that no input of the signature has
        self.counters: frozenset[str] = frozenset()  # dimensions that count the members of lists
        self.paired: Collection[str] = ()  # dimensions along which a tensor has two elements in each byte
        self.builder = Builder(program)
        self.reads = Reads()
        self.tiles = program.tiles
        self.wholes: dict[str, Whole] = {}
        self.depth = 0  # run-time loops and branches around the present line
        self.call: Callable[..., Any] = lambda function, *args, **kwargs: function(*args, **kwargs)
        self.aliases: dict[Value, Value] = {}  # copies that `with_derivative` made to tell a variable apart
        self.stops: dict[tuple[Value, str], int] = {}  # each is a multiple of this, or reaches its dimension's end
        self.buffers = 0
        self._actual, self._schedule, self._default = sizes, schedule, default
        # Sizes are made first, so that a whole dimension has the same extent in every scope.
        self._sizes = {dim: self._make_size(dim) for dim in program.dims}
        self._extents = {dim: self.builder.cast(size, int32) for dim, size in self._sizes.items()}
        self.batch: list[Value] = []
        while (dim := batch_dim(len(self.batch))) in program.dims:
            self.batch.append(self.grid_axis(GridAxis(dim, 1)))

    @property
    def threaded(self) -> bool:
        return self.program.level == "thread"

    @property
    def limit(self) -> int:
        """No size is greater."""
        return NARROW_LIMIT if self.program.index_dtype is int32 else 1 << 60

    def _make_size(self, dim: str) -> Value:
        return self.builder.constant(int(dim), self.program.index_dtype) if dim.isdigit() else self.builder.size(dim)

    def argument(self, name: str) -> Value:
        value = self.builder.value("argument", (), Type(self.program.scalars[name]), name=name)
        value.name = name
        return value

    def size(self, dim: str) -> Value:
        if dim not in self._sizes:
            known = ", ".join(name for name in self._sizes if not name.startswith("...")) or "none"
            raise error(f"{dim!r} is not a dimension of this call, which has {known}")
        return self._sizes[dim]

    def is_empty(self, dim: str) -> bool:
        """In the call that is being traced. The program must not depend on it."""
        return not self._actual[dim]

    def whole(self, dim: str) -> tuple[int, Value]:
        """The tile that holds all of `dim`, and its extent. From here on the program is specific to that bucket."""
        size = self.size(dim)
        if dim.isdigit():
            return max(int(dim), 1), self._extents[dim]
        whole = self.wholes[dim] = whole_tile(self._actual[dim], self._schedule.get(dim))
        for value in (size, self._extents[dim]):
            integers.assume(value, whole.tile if whole.exact else 0, whole.tile, self.program.dims[dim])
        return whole.tile, self._extents[dim]

    def tile(self, name: str, multiple_of: int) -> int:
        """The schedule's tile size under `name`, rounded up to what the kernel needs."""
        multiple_of = math.lcm(multiple_of, 2) if name in self.paired else multiple_of
        if name not in self.tiles:
            given = self._schedule.get(name) or self._default
            self.tiles[name] = -(-given // multiple_of) * multiple_of
        self.tiling.multiples[name] = math.lcm(self.tiling.multiples.get(name, 1), multiple_of)
        if self.tiles[name] % multiple_of:
            raise error(f"the tile of {name} is already {self.tiles[name]}; give multiple_of where it is first used")
        return self.tiles[name]

    def cut(self, dim: str, kind: Literal["grid", "step"], tile: str | None, regular: bool = True) -> Origin:
        """The origin of a new tile of `dim`. One of the grid is made just after its axis."""
        origin = Origin(dim, kind, tile, self.depth, regular=regular)
        if tile is not None:
            self.spans.append(origin)
            self.tiling.dims.setdefault(tile, set()).add(dim)
            if kind == "grid":
                self.tiling.axes[len(self.program.grid) - 1] = tile
        return origin

    def note(self, origin: Origin | None, blame: Blame, what: str, *, wholes: bool = False) -> None:
        """Records that this line could tell how large a tile is. `what` has a field for the dimension."""
        if origin is not None and origin.tile is not None and (wholes or origin.is_free):
            blame = Blame.STEP_REDUCED if blame is Blame.REDUCED and origin.kind == "step" else blame
            self.tiling.uses.append(Use(origin.tile, blame, what.format(origin.dim), self.builder.location))

    def note_slice(self, origin: Origin | None, *ends: object) -> None:
        self.note(origin, Blame.PICKED, "this slice counts within one tile of {}")
        if origin is not None and origin.is_free:
            self.tiling.bounds.update(abs(end) for end in ends if isinstance(end, int))

    def grid_axis(self, axis: GridAxis) -> Value:
        """Adds the fastest axis so far to the grid, and gives this program's position on it."""
        if self.depth:
            raise error("the grid cannot be declared inside a run-time loop or branch")
        self.program.grid.append(axis)
        type_ = Type(self.program.index_dtype)
        position = self.builder.value("program_index", (), type_, axis=len(self.program.grid) - 1)
        return integers.assume(position, 0, None if axis.extra else self.limit // axis.tile + _OVERRUN)

    def finish(self) -> Program:
        substitute(self.program.body, self.aliases)
        remove_dead(self.program.body, _stays)
        verify(self.program)
        return self.program


@functools.cache
def _stays(name: str) -> bool:
    """A thread's reads and shuffles stay as written, even where nothing uses their results."""
    return name != "load" and OPS[name].effects not in (Effect.NONE, Effect.NESTED)


tracing: ContextVar[Context | None] = ContextVar("pantile_trace", default=None)


@contextmanager
def setting(variable: ContextVar[Any], value: T) -> Iterator[T]:
    """Gives a context variable this value during the block."""
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


def current() -> Context:
    context = tracing.get()
    if context is None:
        raise RuntimeError("this is part of the kernel language, and only works inside a function under @pt.kernel")
    return context


def error(message: str) -> CompileError:
    """An error at the expression that is being traced."""
    return CompileError(message, current().builder.location)


def tile_level(what: str) -> None:
    if current().threaded:
        raise error(f"{what} works on whole tiles, so a kernel with threads= cannot use it")
