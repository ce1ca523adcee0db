"""Other libraries' GEMMs with scales. The benchmarks lay their scales out as these read them."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

from pantile.ops._formulas import torch
from pantile.ops._peers import first_of
from pantile.ops._registry import Function


def _scaled_mm(a: Any, b: Any, a_scale: Any, b_scale: Any) -> Any:
    """Without fast accumulation, which is less accurate."""
    return torch._scaled_mm(a, b, a_scale, b_scale, out_dtype=torch.bfloat16)


def _int_mm(a: Any, b: Any, a_scale: Any, b_scale: Any) -> Any:
    """The GEMM alone, which is less work."""
    return torch._int_mm(a, b)


def _deep_gemm(pdl: bool) -> Function:
    library = first_of("deep_gemm", "vllm.third_party.deep_gemm")

    def product(a: Any, b: Any, a_scale: Any, b_scale: Any) -> Any:
        out = a.new_empty((len(a), b.shape[1]), dtype=torch.bfloat16)
        library.set_pdl(pdl)
        library.fp8_gemm_nt((a, a_scale), (b.T, b_scale.T), out, disable_ue8m0_cast=True)
        return out

    return product


def _cutlass() -> Function:
    product = importlib.import_module("vllm._custom_ops").cutlass_scaled_mm
    return lambda a, b, a_scale, b_scale: product(a, b, a_scale, b_scale, torch.bfloat16)


PYTORCH: dict[str, Callable[[], Function]] = {"torch._scaled_mm": lambda: _scaled_mm, "torch._int_mm": lambda: _int_mm}
BLOCKS: dict[str, Callable[[], Function]] = {
    "DeepGEMM": partial(_deep_gemm, False),
    "DeepGEMM with PDL": partial(_deep_gemm, True),
    "vLLM's CUTLASS": _cutlass,
}
