"""Turns a sort's elements into signed integer keys, and sorted keys back into elements and positions.

A key is an element's ordinal, and then a tag: twice its position, plus its sign bit if it is a float. The position
makes the order stable, and the sign tells the zeros apart afterwards, which share an ordinal. All NaNs become one.
"""

from __future__ import annotations

import numpy as np

from pantile.compiler.layout.along import key_dtypes
from pantile.compiler.lower.threads import Threads
from pantile.ir.core import Op, Value
from pantile.ir.dtypes import BY_NAME, float32, int32, int64, limits

Keys = list[Value]
"""The registers of each word, most significant first."""

# A float32 sort that gives no positions needs a tag only for zeros. The ordinals that NaNs free make room for it.
_ZERO_TAGS = 1 << 22
_NAN32 = 0x7F800001


class KeyFormat:
    def __init__(self, b: Threads, op: Op) -> None:
        self.b, self.dtype, self.words = b, op.operands[0].dtype, key_dtypes(op)
        self.descending: bool = op.attrs["descending"]
        self.is_packed = self.dtype.bits < self.words[0].bits  # whether the tag is the low half of the one word
        self.signed = int64 if self.dtype.bits > 32 else int32
        self.greatest = limits(self.signed)[1] if self.dtype.bits > 16 else (1 << 15) - 1
        self.nan = _NAN32 if self.dtype is float32 else self.greatest
        self.bias = 1 << self.dtype.bits - 1 if self.dtype.kind == "uint" else 0
        self.sign_bit = 1 << self.dtype.bits - 1 if self.dtype.is_float else 0

    def encode(self, x: Value, positions: Value, is_live: Value) -> Keys:
        """Padding gets the greatest ordinal. Its positions put it after any live element that has that too."""
        b, tag = self.b, self.b.mul(positions, 2)
        if self.dtype.is_float:
            ordinal, is_negative = self._float_ordinal(x)
            ordinal = b.apply("neg", ordinal) if self.descending else ordinal
            tag = b.add(tag, b.cast(is_negative, int32))
            if not self.is_packed:
                ordinal = b.add(ordinal, b.apply("where", b.apply("gt", ordinal, 0), _ZERO_TAGS, 0))
                ordinal = b.apply("where", b.apply("eq", ordinal, 0), tag, ordinal)
        else:
            ordinal = self._unbiased(b.cast(x, self.signed), "sub")
            ordinal = b.apply("not", ordinal) if self.descending else ordinal
        ordinal = b.apply("where", is_live, ordinal, self.greatest)
        if not self.is_packed:
            return [ordinal, tag][: len(self.words)]
        (word,) = self.words
        return [b.apply("or", b.apply("shl", b.cast(ordinal, word), word.bits // 2), b.cast(tag, word))]

    def decode(self, keys: Keys) -> list[Value]:
        """The elements and their positions, which mean nothing if the keys have no tags."""
        b, ordinal, tag = self.b, keys[0], self.b.cast(keys[-1], int32)
        if self.is_packed:
            ordinal = b.cast(b.apply("shr", ordinal, ordinal.dtype.bits // 2), int32)
            tag = b.apply("and", tag, 0xFFFF) if self.words == (int32,) else tag
        if self.dtype.is_float:
            if not self.is_packed:
                positive = b.sub(b.apply("maximum", ordinal, _ZERO_TAGS), _ZERO_TAGS)
                ordinal = b.apply("where", b.apply("lt", ordinal, 0), ordinal, positive)
            x = self._float(b.apply("neg", ordinal) if self.descending else ordinal, b.apply("and", tag, 1))
        else:
            x = b.cast(self._unbiased(b.apply("not", ordinal) if self.descending else ordinal, "add"), self.dtype)
        return [x, b.apply("shr", tag, 1)]

    def _unbiased(self, x: Value, direction: str) -> Value:
        """Moves unsigned integers into the signed range, or back. At full width either flips the top bit."""
        return self.b.apply(direction, x, -self.bias if self.dtype.bits >= 32 else self.bias)

    def _float_ordinal(self, x: Value) -> tuple[Value, Value]:
        """A float's magnitude bits with its sign, and whether it has a sign bit."""
        b, wide = self.b, self.b.cast(x, float32)
        bits = b.cast(b.apply("bitcast", x, dtype=BY_NAME[f"int{self.dtype.bits}"]), int32)
        magnitude, is_negative = b.apply("and", bits, self.sign_bit - 1), b.apply("lt", bits, 0)
        ordinal = b.apply("where", is_negative, b.apply("neg", magnitude), magnitude)
        return b.apply("where", b.apply("ne", wide, wide), self.nan, ordinal), is_negative

    def _float(self, ordinal: Value, zero_sign: Value) -> Value:
        b, integer = self.b, BY_NAME[f"int{self.dtype.bits}"]
        sign = b.apply("where", b.apply("eq", ordinal, 0), zero_sign, b.cast(b.apply("lt", ordinal, 0), int32))
        bits = b.apply("or", b.apply("abs", ordinal), b.apply("shl", sign, self.dtype.bits - 1))
        nan = int(np.array(np.nan, self.dtype.numpy).view(integer.numpy))
        bits = b.apply("where", b.apply("eq", ordinal, self.nan), nan, bits)
        return b.apply("bitcast", b.cast(bits, integer), dtype=self.dtype)
