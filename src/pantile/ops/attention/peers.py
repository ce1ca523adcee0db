"""The baselines of attention's benchmarks."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

from pantile.ops._peers import first_of
from pantile.ops._registry import Function
from pantile.ops.attention.formulas import MAKERS


def _sdpa(*backends: str) -> Function:
    torch, choices = importlib.import_module("torch"), importlib.import_module("torch.nn.attention")

    def attend(q: Any, k: Any, v: Any, causal: bool = False) -> Any:
        with choices.sdpa_kernel([getattr(choices.SDPBackend, backend) for backend in backends]):
            y = torch.nn.functional.scaled_dot_product_attention(
                *(x.transpose(1, 2) for x in (q, k, v)), is_causal=causal, enable_gqa=q.shape[2] != k.shape[2]
            )
        return y.transpose(1, 2)

    return attend


def _flash_3() -> Function:
    """Its own package, or else vLLM's build of it, which takes packed sequences and has no backward pass."""
    torch, library = importlib.import_module("torch"), first_of("flash_attn_interface", "vllm.vllm_flash_attn")
    if not library.__name__.startswith("vllm"):
        return lambda q, k, v, causal=False: library.flash_attn_func(q, k, v, causal=causal, num_splits=0)
    packing: dict[str, Any] = {}

    def attend(q: Any, k: Any, v: Any, causal: bool = False) -> Any:
        if q.requires_grad:
            raise NotImplementedError("vLLM's build of it has no backward pass")
        for name, x in () if packing else (("q", q), ("k", k)):
            starts = torch.arange(len(x) + 1, dtype=torch.int32, device=x.device) * x.shape[1]
            packing.update({f"cu_seqlens_{name}": starts, f"max_seqlen_{name}": x.shape[1]})
        packed = (x.flatten(0, 1) for x in (q, k, v))
        return library.flash_attn_varlen_func(*packed, **packing, causal=causal, fa_version=3).unflatten(0, q.shape[:2])

    return attend


def _flash_4() -> Function:
    attend = importlib.import_module("flash_attn.cute").flash_attn_func
    return lambda q, k, v, causal=False: attend(q, k, v, causal=causal)[0]


def _flex() -> Function:
    """Its block mask is built on the first call, and so is not timed. Ours is made in every call."""
    torch, flex = importlib.import_module("torch"), importlib.import_module("torch.nn.attention.flex_attention")
    torch.compiler.reset()
    compiled = torch.compile(flex.flex_attention, fullgraph=True, dynamic=False)
    prepared: dict[str, Any] = {}

    def attend(q: Any, k: Any, v: Any, score_mod: Any = None, mask_mod: Any = None) -> Any:
        if not prepared:
            prepared["enable_gqa"] = q.shape[2] != k.shape[2]
            prepared["score_mod"] = score_mod and MAKERS[score_mod](torch)
            if mask_mod is not None:
                sizes = None, None, q.shape[1], k.shape[1]
                prepared["block_mask"] = flex.create_block_mask(MAKERS[mask_mod](torch), *sizes, device=q.device)
        return compiled(*(x.transpose(1, 2) for x in (q, k, v)), **prepared).transpose(1, 2)

    return attend


FUSED: dict[str, Callable[[], Function]] = {
    "cuDNN": partial(_sdpa, "CUDNN_ATTENTION"),
    "FlashAttention-2": partial(_sdpa, "FLASH_ATTENTION"),
    "FlashAttention-3": _flash_3,
    "FlashAttention-4": _flash_4,
}
FLOAT32 = {"SDPA": partial(_sdpa, "EFFICIENT_ATTENTION", "MATH")}
FLEXIBLE = {"FlexAttention": _flex}
