"""Turns the extents in types into explicit masks.

Afterwards every tile is full size, and its padding may hold anything. Padding is replaced only where it could reach
a live element (`dot`, `reduce`, `scan`, `pad`), and not when it is known to be zero already, as a load's is, or that of
`exp(x - max(x))`.
"""

from __future__ import annotations

import math

from pantile.compiler.analysis.softmax import exponential, is_row_max, made_by
from pantile.compiler.analysis.views import merges_rows, only_renames
from pantile.ir.core import Axis, Block, Op, Type, Value
from pantile.ir.dead_code import remove_dead
from pantile.ir.dtypes import float8_e8m0fnu
from pantile.ir.ops import along
from pantile.ir.ops.tile import DOTS, identity
from pantile.ir.program import Program
from pantile.ir.rewrite import Rewriter, blocks, substitute

Cuts = frozenset[tuple[int, Value]]
_KEEP_ZERO = ("cast", "bitcast", "neg", "abs", "broadcast", "add", "sub", "mul", "minimum", "maximum")


def extents(op: Op) -> dict[int, Value]:
    """The extent of each cut axis of a memory op or a mask."""
    cut = op.attrs["cut"]
    return dict(zip(cut, op.operands[len(op.operands) - len(cut) :], strict=True))


def accessed(op: Op) -> Value:
    """The tile that a memory op reads or writes."""
    return op.result if op.name == "load" else op.operands[len(op.attrs["index"])]


def insert_masks(program: Program, _: object = None) -> bool:
    masker = _Masker(Rewriter(program))
    masker.block(program.body)
    substitute(program.body, masker.same)
    for block in blocks(program.body):
        for value in [*block.params, *(result for op in block.ops for result in op.results)]:
            if value.shape:
                value.type = Type(value.dtype, tuple(Axis(axis.size, name=axis.name) for axis in value.type.axes))
    remove_dead(program.body)
    return True


def unless_empty(row: Value, x: Value) -> Value | None:
    """The row max of x that this is, if it was replaced only where x has no live element."""
    choice, mask = made_by(row, "where"), made_by(x, "mask")
    test = choice and made_by(choice.operands[0], "gt")
    if choice and mask and test and test.operands[0] in mask.operands[2:] and test.operands[1].constant == 0:
        return choice.operands[1] if choice.operands[2].constant == 0 else None
    return None


def _cuts(value: Value, only: int | None = None) -> Cuts:
    axes = enumerate(value.type.axes)
    return frozenset((i, axis.extent) for i, axis in axes if axis.extent is not None and only in (None, i))


def _is_negative(value: Value) -> bool:
    return value.constant is not None and math.copysign(1, value.constant) < 0


def _attach(op: Op, cuts: Cuts) -> None:
    ordered = sorted(cuts, key=lambda cut: cut[0])
    op.attrs["cut"] = tuple(axis for axis, _ in ordered)
    op.operands += [extent for _, extent in ordered]


class _Masker:
    def __init__(self, b: Rewriter) -> None:
        self.b = b
        self.zero: dict[Value, Cuts] = {}  # past each of these extents, the value is zero
        self.signed: set[Value] = set()  # whose zeros may be -0.0 or a weight's NaN, fit for a sum but not a `pad`
        self.same: dict[Value, Value] = {}
        self.masked: dict[Value, Value] = {}  # used from then on, so that both need not stay in registers
        powers = (op for op in b.program.body.walk() if op.name in ("exp", "exp2"))
        self.powers = {found.ops[0]: op for op in powers if (found := exponential(op.result))}
        self.weights: dict[Op, Cuts] = {}
        self.outermost = set(b.program.body.ops)

    def block(self, block: Block) -> None:
        outer, self.masked = self.masked, dict(self.masked)
        with self.b.rewriting(block) as ops:
            for op in ops:
                if op.name != "pad":
                    op.operands = [self.masked.get(value, value) for value in op.operands]
                for inner in op.blocks:
                    self.block(inner)
                self.b.location = op.location
                self.op(op)
        self.masked = outer

    def op(self, op: Op) -> None:
        if op.name == "pad":
            x, other = op.operands
            known = frozenset() if x in self.signed else self.zero.get(x, frozenset())
            self.alias(op.result, self.mask(x, other, _cuts(x) - _cuts(op.result), known))
            return
        if op.name == "broadcast" and op.operands[0].shape == op.result.shape:
            self.alias(op.result, op.operands[0])
            return
        if op.name in ("load", "store", "atomic"):
            _attach(op, _cuts(op.result if op.results else accessed(op)))
        elif op.name == "reduce" and self.peak_of_magnitudes(op):
            return
        elif op.name in ("reduce", "scan"):
            (x,) = op.operands
            op.operands[0] = self.fill(x, identity(op.attrs["kind"], x.dtype), _cuts(x, op.attrs["axis"]))
            if x.op is None or x.op.name != "broadcast":
                self.masked[x] = op.operands[0]
        elif op in self.powers:
            self.weigh(op)
        elif op.name == "scatter_add":
            op.operands[1] = self.fill(op.operands[1], -1, _cuts(op.operands[1], op.attrs["axis"]))
        elif op.name in along.NAMES:  # they have no identity to fill with, and take the extent instead
            _attach(op, _cuts(op.operands[0], op.attrs["axis"]))
        elif op.name in DOTS:
            (a, b), last = op.operands[:2], len(op.result.shape) - 1
            for _, extent in sorted(_cuts(a, last) | _cuts(b, last - 1), key=lambda cut: cut[0]):
                for side in (0, 1):
                    op.operands[side] = self.fill(op.operands[side], 0, frozenset({(last - side, extent)}))
        self.b.keep(op)
        if len(op.results) == 1:
            self.zero[op.result] = self.zeros_of(op)
            negates = op.name == "neg" or (op.name == "mul" and any(map(_is_negative, op.operands)))
            if op.result.dtype.is_float and (negates or op in self.weights or self.signed.intersection(op.operands)):
                self.signed.add(op.result)

    def peak_of_magnitudes(self, op: Op) -> bool:
        """Makes `max(abs(x))` with no mask, if x is padded with zeros. A masked copy would double x's registers.

        In a loop the mask stays, since the reduction may yet be taken out of it.
        """
        (x,), b, cuts = op.operands, self.b, _cuts(op.operands[0], op.attrs["axis"])
        is_peak = op.attrs["kind"] == "maximum" and x.dtype.is_float and made_by(x, "abs")
        if not (is_peak and cuts and cuts <= self.zero.get(x, frozenset()) and op in self.outermost):
            return False
        ((_, extent),), peak = cuts, b.define("reduce", [x], Value(op.result.type), **op.attrs).result
        b.define("where", [b.apply("gt", extent, 0), peak, b.constant(-math.inf)], op.result)
        return True

    def weigh(self, difference: Op) -> None:
        """Padding that was set to -inf for a max has the weight 0, or NaN if every live weight of its row is NaN."""
        (x, row), b = difference.operands, self.b
        mask = made_by(x, "mask")
        if not mask or mask.operands[1].constant != -math.inf or len(cuts := extents(mask)) > 1:
            return
        ((axis, extent),) = cuts.items()
        if difference.result.type == x.type and is_row_max(row, x, axis):
            difference.operands[1] = b.apply("where", b.apply("gt", extent, 0), row, 0.0)
            self.weights[self.powers[difference]] = frozenset(cuts.items())

    def alias(self, value: Value, equal: Value) -> None:
        self.same[value] = self.same.get(equal, equal)
        self.zero[value] = self.zero.get(equal, frozenset())
        self.signed.update([value] if equal in self.signed else ())

    def zeros_of(self, op: Op) -> Cuts:
        if op.name == "load":
            return _cuts(op.result)
        if op in self.weights:
            return self.weights[op]
        known = [self.zero.get(value, frozenset()) for value in op.operands]
        if op.name == "cast" and op.operands[0].dtype is float8_e8m0fnu:  # its zero bits are not zero
            return frozenset()
        if op.operands and op.operands[0] in self.signed and (op.name == "bitcast" or op.result.dtype.kind == "bool"):
            return frozenset()
        if op.name == "transpose":
            return frozenset((op.attrs["order"].index(axis), extent) for axis, extent in known[0])
        if op.name == "concatenate":
            return frozenset(cut for cut in known[0].intersection(*known) if cut[0] != op.attrs["axis"])
        if merges_rows(op):
            return frozenset((1, extent) for axis, extent in known[0] if axis == len(op.operands[0].shape) - 1)
        if op.name == "reshape" and only_renames(op):
            before, after = ([i for i, size in enumerate(x.shape) if size > 1] for x in (op.operands[0], op.result))
            return frozenset((after[before.index(axis)], extent) for axis, extent in known[0] if axis in before)
        if op.name == "mul":
            for side in (0, 1):
                scale = op.operands[1 - side].constant
                if scale is not None and math.isfinite(scale):
                    return known[side]
        if op.name in _KEEP_ZERO:
            shapes = [value.shape for value in (op.result, *op.operands)]
            return frozenset(cut for cut in known[0].intersection(*known) if len({x[cut[0]] for x in shapes}) == 1)
        return frozenset()

    def fill(self, x: Value, number: float, cuts: Cuts) -> Value:
        return self.mask(x, self.b.constant(number, x.dtype), cuts, self.zero.get(x, frozenset()))

    def mask(self, x: Value, other: Value, cuts: Cuts, zeros: Cuts) -> Value:
        """x with `other` past the cuts. Past `zeros`, what x holds will do for 0."""
        source = other.op.operands[0] if other.op is not None and other.op.name == "broadcast" else other
        is_zero = source.constant == 0 and not _is_negative(source)
        known = zeros if is_zero else frozenset()
        if not cuts - known:
            return x
        op = self.b.define("mask", [x, other], Value(x.type, name=x.name))
        _attach(op, cuts - known)
        self.zero[op.result] = known | cuts if is_zero else frozenset()
        self.signed.update(op.results if known and x in self.signed else ())
        return op.result
