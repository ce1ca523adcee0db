"""The baselines of attention's benchmarks."""

from __future__ import annotations

import importlib
from functools import partial
from typing import Any

from pantile.ops._registry import Function
from pantile.ops.attention.formulas import MAKERS


def _sdpa(backend: str) -> Function:
    torch, choices = importlib.import_module("torch"), importlib.import_module("torch.nn.attention")

    def attend(q: Any, k: Any, v: Any, causal: bool = False) -> Any:
        with choices.sdpa_kernel(getattr(choices.SDPBackend, backend)):
            y = torch.nn.functional.scaled_dot_product_attention(
                *(x.transpose(1, 2) for x in (q, k, v)), is_causal=causal, enable_gqa=q.shape[2] != k.shape[2]
            )
        return y.transpose(1, 2)

    return attend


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


FUSED = {"cuDNN": partial(_sdpa, "CUDNN_ATTENTION"), "FlashAttention-2": partial(_sdpa, "FLASH_ATTENTION")}
FLEXIBLE = {"FlexAttention": _flex}
