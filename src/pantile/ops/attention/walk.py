"""Where a program stands in the matrix of scores, and which tiles of it the program visits.

A program owns one tile of queries and walks along the keys, or owns one of keys and walks along the queries. Its own
positions are the rows of every tile here, so the second kind sees the scores transposed.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import pantile as pt
from pantile.ops._rows import power_of_two

HIDDEN, CUT, WHOLE = 0, 1, 2
"""How much of a tile a mask lets through."""

_UNBOUNDED = 1 << 30
_LEAST_UNIT = 1e-20  # a sink that is divided by less could overflow


class Options(NamedTuple):
    """What the kernels know when they are compiled. The options' values are run-time scalars, in `Numbers`.

    Attributes:
        left, right: Whether the window has a bound on that side.
        causal: Whether the right bound is 0.
        natural: Whether scores are scaled as soon as they are made. Otherwise the scale is folded into the exponent.
        rows, columns: The tile's size, where the schedule is not free to choose it.
    """

    left: bool = False
    right: bool = False
    causal: bool = False
    softcap: bool = False
    dropout: bool = False
    natural: bool = False
    rows: int | None = None
    columns: int | None = None

    def window(self, left: Any, right: Any) -> tuple[Any, Any]:
        """The bounds, with None for each that does not apply."""
        return left if self.left else None, 0 if self.causal else right if self.right else None

    def unit(self, scale: Any, softcap: Any) -> Any:
        """What turns the scores, as the kernels hold them, into natural exponents."""
        return 1.0 if self.natural else softcap if self.softcap else scale

    def scaled(self, s: pt.Tile, scale: Any, softcap: Any, dtype: pt.DType) -> tuple[pt.Tile, Any]:
        """`q @ k.T`, scaled and capped. Also its derivative by the scaled value, or None where that is 1."""
        slope = None
        if self.softcap:
            s, scale = pt.tanh(s * (scale / softcap), fast=dtype is not pt.float32), softcap
            slope = 1 - s * s
        return s * scale if self.natural else s, slope


class Numbers(NamedTuple):
    """The kernels' run-time scalars. `boost` is what the weights that dropout spares are multiplied by."""

    scale: float
    softcap: float
    dropout: float
    boost: float
    left: int
    right: int


def divide_options(scoring: Mapping[str, Any], head_size: int, natural: bool) -> tuple[Options, Numbers]:
    """What of an operator's options is compiled in, and what is passed."""
    scale = head_size**-0.5 if scoring["scale"] is None else scoring["scale"]
    window, softcap, dropout = scoring.get("window"), scoring.get("softcap"), scoring.get("dropout_p", 0.0)
    left, right = (side if side < _UNBOUNDED else -1 for side in window or (-1, -1))
    right = 0 if scoring["causal"] else right
    natural = natural or min(scale, softcap or 1) < _LEAST_UNIT
    options = Options(left >= 0, right >= 0, right == 0, softcap is not None, dropout > 0, natural)
    return options, Numbers(scale, softcap or 0.0, dropout, 1 / (1 - dropout) if dropout < 1 else 0.0, left, right)


class Walk:
    """A program's place. Positions count from the start of the sequence; spans, from the start of the tensor.

    Attributes:
        b, batch: The sequence, and the leading index of a tensor whose signature has `@`.
        own, number: The program's tile, and its number among all, in the lists of tiles.
        rows: Those of a tile of scores. With packed heads, `head` is the KV head and a position has a row for each.
        is_box: Whether those rows go head by head, as one box for TMA, and are not gathered.
        first, height: The position at which `own` starts, and the sequence's length along it.
        others, origin, width: What is walked (a dimension, or the sequence's span of it), its start and its length.
        before, after: A row sees so many columns on each side of its diagonal, or all if None.
    """

    def __init__(
        self,
        starts: tuple[Any, Any],
        left: Any,
        right: Any,
        options: Options,
        heads: str = "h",
        by_keys: bool = False,
        packed: int = 1,
    ) -> None:
        """Declares the grid. Under a causal mask the programs with the most to do come first."""
        own_dim, other_dim = ("n", "m") if by_keys else ("m", "n")
        left, right = options.window(left, right)
        self.before, self.after = (right, left) if by_keys else (left, right)
        self.size, self.by_keys, self.packed = options.columns, by_keys, packed
        if starts[0] is None:
            self.b, self.head = pt.index("b"), pt.index("g" if self.packed > 1 else heads)
            self.own = own = pt.tile(own_dim, size=options.rows, reverse=not by_keys)
            self.number, self.first, self.height = own.start // own.size, own.start, pt.size(own_dim)
            walked: tuple[Any, Any, Any] = other_dim, 0, pt.size(other_dim)
        else:
            own_starts, other_starts = starts[::-1] if by_keys else starts
            self.head = pt.index(heads)
            self.b, self.own = b, own = pt.ragged(own_starts, own_dim, size=options.rows, reverse=not by_keys)
            mine, others = sequence(own_starts, b, own_dim), sequence(other_starts, b, other_dim)
            others = others.narrow(stop=pt.where(own.extent > 0, others.stop, 0))  # the grid has programs to spare
            self.number, self.first, self.height = own.start // own.size + b, own.start - mine.start, mine.extent
            walked = others, others.start, others.extent
        self.others, self.origin, self.width = walked
        self.batch = (self.b,) if starts[0] is None else ()
        rows = own.size * packed
        self.rows = rows if packed == 1 else power_of_two(rows)
        self.is_box = packed > 1 and own.size % 16 == 0 and rows == self.rows >= 128

    def places(self) -> tuple[pt.Tile, pt.Tile]:
        """With packed heads, each row's head, and its position within `own`. Those left over come after the last."""
        rows = pt.arange(self.rows)
        member, position = divmod(rows, self.own.size) if self.is_box else divmod(rows, self.packed)[::-1]
        return self.head * self.packed + member, position

    def queries(self) -> tuple[Any, ...]:
        """The index of the program's queries, from which `as_rows` and `as_indexed` change a tile's shape."""
        if self.packed == 1:
            return *self.batch, self.head, self.own
        if self.is_box:
            return self.b, pt.span("h", self.head * self.packed, size=self.packed).pad(), self.own.pad()
        heads, position = self.places()
        return self.b, heads, pt.where(position < self.own.size, self.first + position, -1)

    def as_rows(self, x: pt.Tile) -> pt.Tile:
        return x.reshape(self.rows, pt.span("d")) if self.is_box else x

    def as_indexed(self, x: pt.Tile) -> pt.Tile:
        return x.reshape(self.packed, self.own.size, *[pt.span("e")] * (x.ndim - 1)) if self.is_box else x

    def positions(self, step: pt.Span) -> tuple[pt.Tile, pt.Tile]:
        """Those of the rows, as a column, and those of the columns, as a row."""
        rows = self.first + (self.places()[1] if self.packed > 1 else pt.arange(self.rows))
        columns = step.start - self.origin + pt.arange(step.size)
        return rows[:, None], columns[None, :]

    def coordinates(self, step: pt.Span) -> tuple[pt.Tile, pt.Tile]:
        """The positions of the queries and of the keys."""
        rows, columns = self.positions(step)
        return (columns, rows) if self.by_keys else (rows, columns)

    def read(self, mask: pt.Tensor, h: Any, step: pt.Span) -> pt.Tile:
        """This step's tile of a `[B, H, Sq, Sk]` tensor."""
        return mask[self.b, h, step, self.own].pad(0).T if self.by_keys else mask[self.b, h, self.own, step].pad(0)

    def reach(self) -> tuple[Any, Any]:
        """The range of columns that the window lets any of the rows see."""
        diagonal = self.first + (self.width - self.height)
        low = 0 if self.before is None else diagonal - self.before
        high = self.width if self.after is None else diagonal + self.own.extent + self.after
        return self.origin + low, self.origin + high

    def steps(self, tiles: pt.Tensor | None, h: Any) -> Any:
        """The tiles that are not hidden altogether. A row of `tiles` has their count, and then their numbers."""
        if tiles is not None:
            row = (*self.batch, h, self.number)
            return pt.steps(self.others, size=self.size, only=(tiles[*row, 0], lambda step: tiles[*row, step + 1]))
        if self.before is None and self.after is None:
            return pt.steps(self.others, size=self.size)
        return pt.steps(self.others, size=self.size, within=self.reach())

    def is_cut(self, step: pt.Span, kinds: pt.Tensor | None, h: Any) -> Any:
        """Whether the tile holds a score that must not count."""
        start, diagonal = step.start - self.origin, self.first + (self.width - self.height)
        cut = step.extent < step.size
        if self.by_keys:
            cut = cut | (self.own.extent < self.own.size)
        if self.after is not None:
            cut = cut | (start + (step.size - 1) > diagonal + self.after)
        if self.before is not None:
            cut = cut | (start < diagonal + (self.own.size - 1) - self.before)
        if kinds is not None:
            cut = cut | (kinds[*self.batch, h, self.number, start // step.size] == CUT)
        return cut

    def in_window(self, step: pt.Span) -> pt.Tile:
        """Bounds are worked out for each row, which leaves one comparison a bound for each element."""
        rows, _ = self.positions(step)
        start, columns = step.start - self.origin, pt.arange(step.size)[None, :]
        diagonal = rows + (self.width - self.height - start)
        stop = step.extent if self.after is None else pt.minimum(diagonal + (self.after + 1), step.extent)
        if self.by_keys:
            stop = pt.where(rows < self.height, stop, 0)
        return columns < stop if self.before is None else (columns < stop) & (columns >= diagonal - self.before)


def sequence(starts: pt.Tensor, b: Any, dim: str) -> pt.Span:
    """Sequence b's span of a varlen dimension."""
    return pt.span(dim).narrow(starts[b], starts[b + 1])


def key_head(h: Any) -> Any:
    """The head of k and v that head h reads."""
    return h // (pt.size("h") // pt.size("g"))
