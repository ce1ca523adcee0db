"""Quantised `[N, K]` matrices in the kernels' layouts. Their tensors come first, and then plain data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from pantile import ops
from pantile.ops.int4.codes import MIDDLE
from pantile.ops.scaled_gemm import linear as fp8
from pantile.ops.scaled_gemm.scaling import BLOCK


class Int4Matrix(NamedTuple):
    """The fields of an `Int4Weight`."""

    words: Any
    scales: Any
    zeros: Any
    order: Any
    columns: int
    group: int | None

    @classmethod
    def of(cls, weight: ops.Int4Weight) -> Int4Matrix:
        return cls(weight._words, weight._scales, weight._zeros, weight._order, weight._columns, weight.group)

    @classmethod
    def joined(cls, parts: Sequence[Any]) -> Int4Matrix:
        """The rows of each in turn."""
        _require_same([part.order for part in parts], "orders of their columns (act-order)")
        zeros = None
        if any(part.zeros is not None for part in parts):
            middle = torch.full_like(parts[0].scales, MIDDLE, dtype=torch.uint8)
            zeros = torch.cat([middle if part.zeros is None else part.zeros for part in parts], 1)
        words, scales = torch.cat([part.words for part in parts]), torch.cat([part.scales for part in parts], 1)
        return cls(words, scales, zeros, *parts[0][3:])

    def tensors(self) -> dict[str, Any]:
        return dict(zip(self._fields[:4], self))

    def rows(self, start: int, stop: int) -> Int4Matrix:
        parts = self.words[start:stop], *(x if x is None else x[:, start:stop] for x in (self.scales, self.zeros))
        words, scales, zeros, order = _copies(*parts, self.order)
        return self._replace(words=words, scales=scales, zeros=zeros, order=order)

    def linear(self, x: torch.Tensor, bias: torch.Tensor | None) -> Any:
        return ops.int4_linear(x, ops.Int4Weight(*self), bias)

    def dequantize(self, dtype: torch.dtype) -> Any:
        return ops.Int4Weight(*self).dequantize(dtype)

    def experts(self, count: int) -> tuple[Any, Any]:
        """The weight and scale that `ops.moe` takes, if the rows are those of so many experts."""
        return ops.Int4Weight(*self), None


class Fp8Matrix(NamedTuple):
    """The arguments of the operator `fp8_linear`. `scales` are float32, `[N or N/128, 1 or K/128]`."""

    codes: Any
    scales: Any
    input_scale: Any
    inputs: str
    limit: float | None

    @classmethod
    def joined(cls, parts: Sequence[Any]) -> Fp8Matrix:
        """The rows of each in turn, which has as many as the others."""
        _require_same([part.input_scale for part in parts], "scales for their input")
        scales = [part._row_scales() if len(part.codes) % BLOCK else part.scales for part in parts]
        return cls(torch.cat([part.codes for part in parts]), torch.cat(scales), *parts[0][2:])

    def _row_scales(self) -> Any:
        """For where a block would be cut."""
        rows = len(self.codes)
        return self.scales if len(self.scales) == rows else self.scales.repeat_interleave(BLOCK, 0)[:rows]

    def tensors(self) -> dict[str, Any]:
        return dict(zip(self._fields[:3], self))

    def rows(self, start: int, stop: int) -> Fp8Matrix:
        if len(self.scales) == len(self.codes) or start % BLOCK:
            scales = self._row_scales()[start:stop]
        else:
            scales = self.scales[start // BLOCK : -(-stop // BLOCK)]
        codes, scales, input_scale = _copies(self.codes[start:stop], scales, self.input_scale)
        return self._replace(codes=codes, scales=scales, input_scale=input_scale)

    def linear(self, x: torch.Tensor, bias: torch.Tensor | None) -> Any:
        return fp8.LINEAR(x, bias, *self)

    def dequantize(self, dtype: torch.dtype) -> Any:
        return fp8.DEQUANTIZE(self.codes, self.scales, dtype)

    def experts(self, count: int) -> tuple[Any, Any]:
        return self.codes.unflatten(0, (count, -1)), self.scales.unflatten(0, (count, -1))


Matrix = Int4Matrix | Fp8Matrix


def _copies(*tensors: Any) -> list[Any]:
    return [x if x is None else x.clone(memory_format=torch.contiguous_format) for x in tensors]


def _require_same(tensors: Sequence[Any], what: str) -> None:
    first = tensors[0]
    if not all(x is first or (x is not None and first is not None and torch.equal(x, first)) for x in tensors):
        raise ValueError(f"the model joins matrices that have different {what}, which Pantile does not support")
