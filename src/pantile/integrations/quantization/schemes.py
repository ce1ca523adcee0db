"""How each format stores an `[N, K]` matrix: the tensors that it has, and the `Matrix` that they make."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from pantile import cdiv
from pantile.integrations.quantization.matrices import Fp8Matrix, Int4Matrix
from pantile.ops import Int4Weight
from pantile.ops.int4 import codes
from pantile.ops.scaled_gemm.scaling import BLOCK

ROLES = frozenset(
    "qweight qzeros scales g_idx weight weight_packed weight_scale weight_scale_inv weight_zero_point "  # noqa: SIM905
    "weight_g_idx weight_shape weight_blocks weight_scales input_scale activation_scale".split()
)
"""The last part of the name of each tensor of a quantised matrix, in any format."""

FLOATS = ("F32", "F16", "BF16")
_WORDS, _INDICES = ("I32",), ("I32", "I64")
_SCALAR: list[tuple[int, ...]] = [(), (1,), (1, 1)]


class Stored(NamedTuple):
    """The shapes that a tensor may have, and its dtypes as safetensors names them."""

    shapes: list[tuple[int, ...]]
    dtypes: tuple[str, ...]
    optional: bool = False


def _blank(dtype: torch.dtype, *shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


@dataclass(frozen=True)
class Int4Scheme:
    """4-bit weights.

    Attributes:
        packing: "gptq", "gptq_v2", "awq", "pack-quantized" or "mxfp4".
        group: None for whole rows.
        symmetric: None where the configuration does not say.
        ordered: Whether each column may be in any group (act-order). None where the configuration does not say.
    """

    packing: str
    group: int | None
    symmetric: bool | None = None
    ordered: bool | None = False

    def stored(self, n: int, k: int, present: Collection[str]) -> dict[str, Stored]:
        groups, index = codes.group_count(k, self.group), Stored([(k,)], _INDICES, not self.ordered)
        if self.packing == "mxfp4":
            shape = n, k // codes.BLOCK
            return {"weight_blocks": Stored([(*shape, 16)], ("U8",)), "weight_scales": Stored([shape], ("U8",))}
        if self.packing == "pack-quantized":
            zeros = Stored([(cdiv(n, 8), groups), (n, groups)], ("I32", "I8"))
            return {
                "weight_packed": Stored([(n, cdiv(k, 8))], _WORDS),
                "weight_scale": Stored([(n, groups)], FLOATS),
                "weight_shape": Stored([(2,)], _INDICES),
                "weight_g_idx": index,
            } | ({} if self.symmetric else {"weight_zero_point": zeros})
        groupwise = {"qzeros": Stored([(groups, cdiv(n, 8))], _WORDS), "scales": Stored([(groups, n)], FLOATS)}
        if self.packing == "awq":
            return {"qweight": Stored([(k, cdiv(n, 8))], _WORDS), **groupwise}
        return {"qweight": Stored([(cdiv(k, 8), n)], _WORDS), **groupwise, "g_idx": index}

    def blank(self, n: int, k: int) -> Int4Matrix:
        """A matrix on the meta device, of about the size that `read` will give."""
        table = codes.group_count(k, self.group), n
        scales = _blank(torch.uint8 if self.packing == "mxfp4" else torch.float16, *table)
        zeros = None if self.symmetric else _blank(torch.uint8, *table)
        return Int4Matrix(_blank(torch.int32, n, codes.word_count(k)), scales, zeros, None, k, self.group)

    def read(self, tensors: Mapping[str, Any], n: int, k: int) -> Int4Matrix:
        group = self.group or -1
        if self.packing == "mxfp4":
            weight = Int4Weight.from_mxfp4(tensors["weight_blocks"], tensors["weight_scales"])
        elif self.packing == "pack-quantized":
            weight = Int4Weight.from_compressed_tensors(**tensors, group=group)
        elif self.packing == "awq":
            weight = Int4Weight.from_awq(**tensors, group=group)
        else:
            weight = Int4Weight.from_gptq(**tensors, version=2 if self.packing == "gptq_v2" else 1, group=group)
        matrix = Int4Matrix.of(weight)
        if weight.shape != (n, k):
            raise ValueError(f"its tensors hold a matrix {list(weight.shape)}, and the model's is {[n, k]}")
        if self.symmetric and matrix.zeros is not None:
            raise ValueError(f'quantization_config.sym is true, but read as "{self.packing}" its qzeros are not all 8')
        if self.ordered is False and matrix.order is not None:
            raise ValueError("its g_idx reorders the columns, but quantization_config has no act-order")
        return matrix

    def why_not_experts(self, n: int) -> str | None:
        """An order shows only in the tensors."""
        return None


@dataclass(frozen=True)
class Fp8Scheme:
    """E4M3 weights.

    Attributes:
        block: The rows and columns that share a scale, with -1 for all.
        inputs, limit: As for the operator `fp8_linear`.
        exponents: Whether the scales may be stored as E8M0.
    """

    block: tuple[int, int]
    inputs: str
    limit: float | None = None
    exponents: bool = False

    def _table(self, n: int, k: int) -> tuple[int, int]:
        rows, columns = (1 if side < 0 else cdiv(size, side) for size, side in zip((n, k), self.block))
        return rows, columns

    def stored(self, n: int, k: int, present: Collection[str]) -> dict[str, Stored]:
        """Tools differ in what they call the scales."""
        shapes = {(-1, -1): _SCALAR, (1, -1): [(n, 1), (n,)]}.get(self.block, [self._table(n, k)])
        scale = "weight_scale_inv" if "weight_scale_inv" in present else "weight_scale"
        scale = scale if scale in present else "weight_scale_inv or weight_scale"
        tensors = {
            "weight": Stored([(n, k)], ("F8_E4M3",)),
            scale: Stored(shapes, FLOATS + ("F8_E8M0", "U8") * self.exponents),
        }
        if self.inputs == "static":
            tensors["activation_scale" if "activation_scale" in present else "input_scale"] = Stored(_SCALAR, FLOATS)
        return tensors

    def blank(self, n: int, k: int) -> Fp8Matrix:
        tensors = {
            "weight": _blank(torch.float8_e4m3fn, n, k),
            "weight_scale": _blank(torch.float32, *self._table(n, k)),
        }
        return self.read(tensors | ({"input_scale": _blank(torch.float32, 1)} if self.inputs == "static" else {}), n, k)

    def read(self, tensors: Mapping[str, Any], n: int, k: int) -> Fp8Matrix:
        scales = tensors.get("weight_scale_inv", tensors.get("weight_scale"))
        scales = scales.view(torch.float8_e8m0fnu) if scales.dtype is torch.uint8 else scales
        scales = scales.float().reshape(self._table(n, k))
        scales = scales.expand(n, 1) if self.block == (-1, -1) else scales
        input_scale = tensors.get("activation_scale", tensors.get("input_scale"))
        input_scale = None if input_scale is None else input_scale.float().reshape(1)
        return Fp8Matrix(tensors["weight"].contiguous(), scales.contiguous(), input_scale, self.inputs, self.limit)

    def why_not_experts(self, n: int) -> str | None:
        """`n` is the number of rows in each stored matrix."""
        if self.inputs in ("static", "unquantized"):
            return f"FP8 experts with {self.inputs} activations"
        if self.limit is not None:
            return "FP8 experts with activation_scale_ub"
        if self.block == (1, BLOCK):
            return "FP8 experts with scales by group"
        return f"FP8 experts whose {n} rows end inside a block" if self.block[0] == BLOCK and n % BLOCK else None


Scheme = Int4Scheme | Fp8Scheme
