"""Ops on whole tiles.

A tile means the array of its live elements. Where an operand's axis is live for longer than the result's, it is
cut; it is never live for less, except in `pad`. Scalars are tiles with no axes.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from pantile.ir.core import UNIT, Op, Value
from pantile.ir.dtypes import float32, int32
from pantile.ir.ops.elementwise import broadcasts
from pantile.ir.ops.registry import Effect, declare, require

ATOMICS = ("add", "max", "min", "and", "or", "xor", "exchange", "compare_exchange")
ORDERS = ("relaxed", "acquire", "release", "acq_rel")
SCOPES = ("block", "device", "system")


@dataclass(frozen=True)
class Index:
    """How a memory op addresses one dimension of its tensor, with one integer operand.

    A `point` takes a scalar. A `span` takes a scalar start and runs along the tile's `axis`. A `gather` takes a
    tile that broadcasts onto the op's tile. Outside the tensor a load reads 0 and a write is dropped.

    `inside` promises that every live position is within the tensor. `flush` promises, for a span, that every
    position that is not live lies past the tensor's end.
    """

    kind: Literal["point", "span", "gather"]
    axis: int | None = None
    inside: bool = False
    flush: bool = False


def _check_index(op: Op, tile: Value) -> None:
    for index, value in zip(op.attrs["index"], op.operands, strict=False):
        require(op, value.dtype.is_integer and not value.dtype.is_narrow, "integer indices")
        require(op, broadcasts(value, tile) if index.kind == "gather" else not value.shape, "indices that fit the tile")


@declare("tile", Effect.READ_GLOBAL)
def load(op: Op) -> None:
    """`load(*indices)` from `tensor`, with an `index` entry for each. `cache` is None, "once" or "keep"."""
    _check_index(op, op.result)


@declare("tile", Effect.WRITE_GLOBAL)
def store(op: Op) -> None:
    """`store(*indices, value)`, with the attributes of `load`. The value has the tensor's dtype and gives the axes."""
    _check_index(op, op.operands[len(op.attrs["index"])])


@declare("tile", Effect.READ_GLOBAL | Effect.WRITE_GLOBAL)
def atomic(op: Op) -> None:
    """`atomic(*indices, value[, expected])`: as `store`, with `kind`, `order` and `scope`. Gives the old values."""
    _check_index(op, op.result)
    require(op, op.attrs["kind"] in ATOMICS and op.attrs["order"] in ORDERS, "a known kind and order")


@declare("tile", Effect.NONE)
def iota(op: Op) -> None:
    """0, 1, 2 and so on along the result's one axis."""
    require(op, op.result.dtype is int32 and len(op.result.shape) == 1, "an int32 result with one axis")


@declare("tile", Effect.NONE)
def broadcast(op: Op) -> None:
    """The operand, repeated and cut to the result's axes as an elementwise op's would be."""
    require(op, broadcasts(op.operands[0], op.result), f"a shape that broadcasts to {list(op.result.shape)}")


@declare("tile", Effect.NONE)
def pad(op: Op) -> None:
    """`pad(x, other)`: x where x is live, and elsewhere `other`, which broadcasts."""
    x, other = op.operands
    require(op, x.shape == op.result.shape and broadcasts(other, op.result), "matching shapes")
    require(op, x.dtype is other.dtype is op.result.dtype, "operands of one dtype")


@declare("tile", Effect.NONE)
def reshape(op: Op) -> None:
    """The same elements in row-major order. An axis with an extent is not split or merged."""
    require(op, op.operands[0].type.count == op.result.type.count, f"as many elements as {list(op.result.shape)}")


@declare("tile", Effect.NONE)
def transpose(op: Op) -> None:
    """Axis i of the result is axis `order[i]` of the operand."""
    axes = op.operands[0].type.axes
    require(op, op.result.type.axes == tuple(axes[i] for i in op.attrs["order"]), "a permutation of its axes")


@declare("tile", Effect.NONE)
def slice_(op: Op) -> None:
    """As many elements along `axis` as the result has, from the constant `start`."""
    axis = op.attrs["axis"]
    require(op, 0 <= op.attrs["start"] <= op.operands[0].shape[axis] - op.result.shape[axis], "a range inside the tile")


@declare("tile", Effect.NONE)
def concatenate(op: Op) -> None:
    """Joins the operands along `axis`, on which only the last may have an extent."""
    axis = op.attrs["axis"]
    require(op, sum(value.shape[axis] for value in op.operands) == op.result.shape[axis], "sizes that add up")
    require(op, all(value.type.axes[axis].extent is None for value in op.operands[:-1]), "whole tiles before the last")


@declare("tile", Effect.NONE)
def reduce(op: Op) -> None:
    """The `kind` ("add", "maximum", "minimum") of the live elements along `axis`, which becomes UNIT.

    Over nothing it gives the identity: 0, or the dtype's least or greatest value, infinite for floats.
    """
    x, axis = op.operands[0], op.attrs["axis"]
    require(op, not x.dtype.is_narrow and x.dtype.kind != "bool", "a 32-bit or 64-bit operand")
    require(op, op.result.type.axes == (*x.type.axes[:axis], UNIT, *x.type.axes[axis + 1 :]), "other result axes")


@declare("tile", Effect.NONE)
def scan(op: Op) -> None:
    """The inclusive running `kind` (as for `reduce`) along `axis`, from the last live element if `reverse`."""
    require(op, op.result.type == op.operands[0].type and not op.result.dtype.is_narrow, "a 32-bit or 64-bit operand")


@declare("tile", Effect.NONE)
def dot(op: Op) -> None:
    """`dot(a, b[, acc])`: the matrix product over the inner elements that are live in both, plus `acc`.

    Floats sum in float32 and integers in int32. `precision` is "exact", or "tf32" to let float32 operands be
    rounded to 11 bits.
    """
    a, b, *acc = op.operands
    require(op, len(a.shape) == len(b.shape) == 2 and a.shape[1] == b.shape[0], "matching inner sizes")
    require(op, a.dtype is b.dtype or (a.dtype.is_float and a.dtype.bytes == b.dtype.bytes == 1), "one dtype")
    require(op, op.result.shape == (a.shape[0], b.shape[1]), "another result shape")
    require(op, op.result.dtype is (float32 if a.dtype.is_float else int32), "a float32 or int32 result")
    require(op, all(c.dtype is op.result.dtype and c.shape == op.result.shape for c in acc), "a matching accumulator")
