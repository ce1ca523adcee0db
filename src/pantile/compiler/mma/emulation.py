"""Runs float32 dots on the tensor cores at float32's accuracy, for `Schedule(emulate=True)`.

A float32 is exactly the sum of three bfloat16 pieces, and six of the nine products of pieces reach the result's last
bit (Henry, Tang and Heinecke's BF16x6). Tensor cores truncate as they accumulate. So, as Ootomo and Yokota advise, each
short chunk of k is summed apart, the smallest products first, and then added to the accumulator in float32. What
that addition rounds away starts the next chunk's sum, as in `compensation`.

The operands are scaled up, so that every piece is a normal number, even of a subnormal. What is left is overflow,
infinities and NaN, and each leaves a sum that is not finite. `mend_dot` computes those sums again by FMAs.

Until it is built here, such a dot is one on FMAs whose result has the layout of the MMA that is in `emulated`.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from pantile.compiler.layout import swizzles
from pantile.compiler.layout.blocked import blocked
from pantile.compiler.mma.operands import form
from pantile.compiler.options import Options
from pantile.ir.core import Op, Value
from pantile.ir.dtypes import DType, bfloat16, float32
from pantile.ir.layout import Layout, registers
from pantile.ir.rewrite import Rewriter, like
from pantile.ir.scheduled import Mma

PIECES = 3
PRODUCTS = ((2, 0), (0, 2), (1, 1), (1, 0), (0, 1), (0, 0))
"""Which piece of each operand, from the highest."""

MENDED_AT_ONCE = 16
"""Sums in one loop of FMAs, which has only the registers that the fast path leaves."""

_SCALE = 2.0**23  # takes the least subnormal to the least normal
_FEW = 4  # additions, whose roundings are not worth keeping
_CHUNK = 2  # asynchronous instructions along k; each adds up to an ulp of truncation


class Residue(NamedTuple):
    """What an accumulator lacks: what its last addition rounded away, and the terms since then.

    That of a mended sum is in a `stash`, from `open_stash`. Terms are added when a loop's `step` ends a `period`.
    """

    tile: Value
    stash: tuple[Value, ...] = ()
    step: Value | None = None
    period: int = 1


class Emulation:
    def __init__(self, b: Rewriter, dot: Op, options: Options) -> None:
        self.b, self.dot, self.options = b, dot, options
        mma: Mma = dot.attrs["emulated"]
        self.k, self.depth, self.left = dot.operands[0].shape[1], mma.a.shape[1], mma.a
        if (instruction := mma.async_instruction) and self.k % (_CHUNK * self.depth) == 0:
            each = instruction.a.count
            rows = [
                f if f.over_threads or f.stride < each else registers(f.size, f.stride * _CHUNK) for f in mma.a.axes[0]
            ]
            self.left = Layout.of(rows, (*mma.a.axes[1], registers(_CHUNK, each)))
            self.depth *= _CHUNK
        self.mma = replace(mma, a_whole=self.left)

    def build(self, before: Residue | None) -> Residue | None:
        """While the asynchronous dots of one chunk run, the next one is split."""
        b, (left, right, *acc), result = self.b, self.dot.operands, self.dot.result
        starts = range(0, self.k, self.depth)
        (residue, stash), ahead = (before.tile, before.stash) if before else (None, ()), None
        is_long = residue is not None or len(starts) > _FEW
        for start in starts:
            estimate = self.multiply(*(ahead or self.split_chunk(start)), residue)
            is_last = start == starts[-1]
            ahead = self.split_chunk(start + self.depth) if self.mma.async_instruction and not is_last else None
            attrs = {"inner": range(start, start + self.depth), "scale": _SCALE**-2}
            total, residue = result if is_last else like(result), like(result) if acc and is_long else None
            b.define("mend_dot", [left, right, estimate, *acc, *stash], *filter(None, (total, residue)), **attrs)
            acc = [total]
        return Residue(residue, stash) if residue else None

    def multiply(self, lefts: list[Value], rights: list[Value], residue: Value | None) -> Value:
        b, result = self.b, self.dot.result
        total = [residue] if residue else []
        if self.mma.instruction and not total:
            total = b.define("broadcast", [b.constant(0.0)], like(result)).results
        rows, columns = (axis.name or "" for axis in result.type.axes)
        for i, j in (pair[::-1] if rows > columns else pair for pair in PRODUCTS):  # so (a b).T has the bits of b.T a.T
            total = b.define("dot", [lefts[i], rights[j], *total], like(result), mma=self.mma).results
        return total[0]

    def split_chunk(self, start: int) -> tuple[list[Value], list[Value]]:
        """The left operand's pieces are in registers. An asynchronous instruction's right ones are in shared memory."""
        (left, right), options = self.dot.operands[:2], self.options
        lefts = self.split(left, self.left, (0, start))
        if self.mma.b:
            return lefts, self.split(right, self.mma.b, (start, 0))
        assert right.type.storage is not None
        shape, warp = (self.depth, right.shape[1]), options.target.warp_size
        layout = blocked(shape, options.threads, warp, right.type.storage.tile.inner, vector=4)
        return lefts, [self.stored(piece) for piece in self.split(right, layout, (start, 0))]

    def split(self, view: Value, layout: Layout, start: tuple[int, int]) -> list[Value]:
        """The three pieces of part of an operand. No subtraction rounds, and nor does the last cast."""
        b = self.b
        x = b.define("read_shared", [view], like(view, layout), start=start).result

        def apply(name: str, dtype: DType, *operands: Value) -> Value:
            return b.define(name, operands, Value(replace(x.type, dtype=dtype))).result

        rest = apply("mul", float32, x, b.constant(_SCALE))
        pieces = [apply("cast", bfloat16, rest)]
        while len(pieces) < PIECES:
            rest = apply("sub", float32, rest, apply("cast", float32, pieces[-1]))
            pieces.append(apply("cast", bfloat16, rest))
        return pieces

    def stored(self, piece: Value) -> Value:
        tile = form(piece, piece.type.layout, self.mma, 1, self.options.target.warp_size)
        copy = self.b.define("write_shared", [piece], like(piece, storage=swizzles.scratch("piece", tile))).result
        return self.b.define("matrix_view", [copy], like(copy, storage=copy.type.storage)).result
