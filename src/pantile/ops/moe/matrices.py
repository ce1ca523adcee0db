"""One layer's `[E, N, K]` matrices in each of their formats, and the launches that multiply by them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import pantile as pt
from pantile.ops._rows import allocate
from pantile.ops.elementwise.kernels import gated_quantized
from pantile.ops.grouped_gemm.kernels import grouped_gemm
from pantile.ops.moe import arguments, kernels, packed
from pantile.ops.moe.gates import Gate, is_joint
from pantile.ops.moe.order import Order
from pantile.ops.quantization import quantized, quantized_specs
from pantile.ops.scaled_gemm.scaling import BLOCK
from pantile.runtime import host
from pantile.runtime.host import Array

_ROW_BLOCKS = (1, BLOCK)


@dataclass(frozen=True)
class Dense:
    """Of the tokens' dtype."""

    w: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.w.shape

    def sort(self, ids: Array, dtype: pt.DType, gate: Gate) -> Order:
        """The first GEMM may read each token where it lies. That needs a producer, and saves little on a few."""
        target, experts = host.target(), self.shape[0]
        gathers = gate.is_plain and (target is None or target.has_async_mma) and ids.size >= 16 * experts
        return Order(ids, experts, dtype, gathers=gathers)

    def activated(self, order: Order, x: Array, gate: Gate, unactivated: Array | None) -> Any:
        """What the second layer's `multiply` takes. `unactivated` gets the first GEMM's result."""
        if not gate.is_plain:
            rows = grouped_gemm(order.scatter(x), self.w.mT, order.tiles, out=unactivated, height=order.height)
            return order.activate(gate, rows)
        w_gate, w_up = gate.halves(self.w)
        hidden = host.empty((order.pairs, w_gate.shape[1]), x.dtype)
        rows = (order.scatter(x), None, None) if order.tokens is None else (None, x, order.tokens)
        inputs, out = (*rows, w_gate.mT, w_up and w_up.mT, order.tiles), (hidden, *gate.halves(unactivated))
        kernels.gated_gemm(*inputs, out=out, **gate.constants, height=order.height)
        return hidden

    def multiply(self, order: Order, rows: Any, dtype: pt.DType) -> Any:
        """`rows @ w.mT`."""
        return grouped_gemm(rows, self.w.mT, order.tiles, height=order.height)

    def multiply_back(self, order: Order, rows: Array, dtype: pt.DType) -> Any:
        """`rows @ w`."""
        out = host.empty((order.pairs, self.shape[2]), dtype)
        return grouped_gemm(rows, self.w, order.tiles, out=out, height=order.height)

    def serves_vectors(self, x: Array, gate: Gate, w2_bias: Array | None) -> bool:
        """Whether it has the launches for a few tokens, which need no sort."""
        return gate.is_plain and w2_bias is None

    def activate_vectors(self, x: Array, ids: Array, gate: Gate, hidden: Array) -> None:
        kernels.gated_vectors(x, *gate.halves(self.w), ids, out=hidden, **gate.constants)

    def sum_vectors(self, hidden: Array, weights: Array, ids: Array, bias: Array | None, y: Array) -> None:
        kernels.summed_vectors(hidden, self.w, weights, ids, out=y)


@dataclass(frozen=True)
class Scaled:
    """In FP8. The rows that they multiply are FP8 values and their scales, except in the backward pass."""

    w: Array
    scale: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.w.shape

    def _scales(self) -> tuple[Array, bool]:
        """Those of each block or else of each row, and which."""
        if arguments.has_blocks(self.scale, self.w):
            return self.scale, True
        return self.scale[(..., *[None] * (3 - self.scale.ndim))].expand(*self.shape[:2], 1), False

    def sort(self, ids: Array, dtype: pt.DType, gate: Gate) -> Order:
        return Order(ids, self.shape[0], self.w.dtype)

    def activated(self, order: Order, x: Array, gate: Gate, unactivated: Array | None) -> Any:
        narrow = self.w.dtype
        rows = [order.scatter(each) for each in quantized(x, narrow, _ROW_BLOCKS)]
        unactivated = self.multiply(order, rows, x.dtype, unactivated)
        if not gate.is_plain or not gate.has_up or is_joint(gate.activation):
            return quantized(order.activate(gate, unactivated), narrow, _ROW_BLOCKS)
        gates, ups = gate.halves(unactivated)
        hidden = allocate(quantized_specs("moe", gates, narrow, _ROW_BLOCKS))
        gated_quantized(gates, ups, out=hidden, activation=gate.activation, block=_ROW_BLOCKS)
        return hidden

    def multiply(self, order: Order, rows: Any, dtype: pt.DType, out: Array | None = None) -> Array:
        (scale, blocks), out = self._scales(), out or host.empty((order.pairs, self.shape[1]), dtype)
        inputs = rows[0], self.w.mT, rows[1], scale, order.tiles
        kernels.scaled_experts(*inputs, out=out, blocks=blocks, height=order.height)
        return out

    def multiply_back(self, order: Order, rows: Array, dtype: pt.DType) -> Any:
        (scale, blocks), out = self._scales(), host.empty((order.pairs, self.shape[2]), dtype)
        return kernels.unscaled_experts(rows, self.w, scale, order.tiles, out=out, blocks=blocks, height=order.height)

    def serves_vectors(self, x: Array, gate: Gate, w2_bias: Array | None) -> bool:
        return False


@dataclass(frozen=True)
class FourBit:
    """In int4 or MXFP4. Each launch unpacks a tile at a time, in registers."""

    stack: packed.Stack
    group: int | None
    shape: tuple[int, ...]

    @classmethod
    def of(cls, words: Array, scales: Array, zeros: Array | None, group: int | None, shape: tuple[int, ...]) -> FourBit:
        """From the tensors of an `Int4Weight`."""

        def split(x: Array) -> Array:
            return x[: shape[0] * shape[1]].reshape(*shape[:2], x.shape[1])

        return cls(packed.Stack(split(words), split(scales.mT).mT, zeros and split(zeros.mT).mT), group, shape)

    def sort(self, ids: Array, dtype: pt.DType, gate: Gate) -> Order:
        return Order(ids, self.shape[0], dtype)

    def activated(self, order: Order, x: Array, gate: Gate, unactivated: Array | None) -> Any:
        return order.activate(gate, self.multiply(order, order.scatter(x), x.dtype, unactivated))

    def multiply(self, order: Order, rows: Any, dtype: pt.DType, out: Array | None = None) -> Any:
        return packed.packed_experts(rows, self.stack, order.tiles, out=out, group=self.group, height=order.height)

    def multiply_back(self, order: Order, rows: Array, dtype: pt.DType) -> Any:
        out = host.empty((order.pairs, self.shape[2]), dtype)
        return packed.unpacked_experts(rows, self.stack, order.tiles, out=out, group=self.group, height=order.height)

    def serves_vectors(self, x: Array, gate: Gate, w2_bias: Array | None) -> bool:
        return True

    def activate_vectors(self, x: Array, ids: Array, gate: Gate, hidden: Array) -> None:
        layer: Any = self.stack, None, gate.bias, None
        if gate.has_up and not gate.interleaved:
            words, scales, zeros = self.stack
            tables = (gate.halves(x and x.mT) for x in (scales, zeros))
            halves = zip(gate.halves(words), *([x and x.mT for x in pair] for pair in tables), strict=True)
            layer = (*(packed.Stack(*half) for half in halves), *gate.halves(gate.bias))
        form = {"group": self.group, "interleaved": gate.interleaved, **gate.constants}
        packed.packed_vectors(x, *layer, ids, gate.limit or 0.0, gate.alpha, out=hidden, **form)

    def sum_vectors(self, hidden: Array, weights: Array, ids: Array, bias: Array | None, y: Array) -> None:
        packed.packed_sums(hidden, self.stack, bias, weights, ids, out=y, group=self.group)


Matrices = Dense | Scaled | FourBit
