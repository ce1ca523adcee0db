"""Rows that are in order of expert, and the work on them that is the same for all kinds of weights."""

from __future__ import annotations

from typing import Any

import pantile as pt
from pantile.ops._rows import by_columns
from pantile.ops.grouped_gemm.kernels import grouped_outer
from pantile.ops.grouped_gemm.tiles import Groups
from pantile.ops.moe import biases, kernels, sorting
from pantile.ops.moe.gates import Gate
from pantile.runtime import host
from pantile.runtime.host import Array, TensorSpec


class Order(Groups):
    """The pairs of `[tokens, choices]` ids in order of expert, and the work on rows that are in that order."""

    def __init__(self, ids: Array, experts: int, dtype: pt.DType, *, gathers: bool = False) -> None:
        self.ids, self.pairs, self.at_once = ids, ids.size, min(max(ids.shape[1], 1), 8)
        self.places, ends = host.empty(ids.shape, pt.int32), host.empty((experts,), pt.int32)
        self.tokens = host.empty((self.pairs,), pt.int32) if gathers else None
        sorting.sort_pairs(ids, self.places, ends, self.tokens)
        super().__init__(ends, self.pairs, dtype, rest=False)

    def scatter(self, x: Array, weights: Array | None = None) -> Any:
        rows = host.empty((self.pairs, x.shape[1]), x.dtype)
        return sorting.scatter_rows(x, self.places, weights, out=rows, at_once=self.at_once)

    def outer(self, a: Array, b: Array, like: Array) -> Any:
        """Each expert's `a.T @ b`, laid out as the weights `like` are, so that a framework need not copy it."""
        if by_columns(like.strides):
            return self.outer(b, a, host.empty(like.mT.shape, like.dtype)).mT
        return grouped_outer(a, b, self.bounds, out=host.empty(like.shape, like.dtype))

    def sums(self, rows: Array, weights: Array | None, spec: TensorSpec) -> Any:
        return biases.group_sums(rows, weights, self.bounds, out=host.empty(spec.shape, spec.dtype))

    def gate_inputs(self, gate: Gate, unactivated: Array) -> kernels.GateInputs:
        halves = *gate.halves(unactivated), *gate.halves(gate.bias)
        return kernels.GateInputs(*halves, self.places.reshape(-1), self.ids.reshape(-1), gate.limit or 0.0, gate.alpha)

    def activate(self, gate: Gate, unactivated: Array) -> Any:
        return kernels.gate_forward(self.gate_inputs(gate, unactivated), **gate.constants)

    def combine(self, rows: Array, weights: Array | None, out: Array, bias: Array | None = None) -> None:
        sorting.combine_rows(rows, self.places, weights, bias and self.ids, bias, out=out, at_once=self.at_once)
