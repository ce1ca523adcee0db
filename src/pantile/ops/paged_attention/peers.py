"""The baselines of the benchmarks on paged caches. Each plans on its first call, which is not timed."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

from pantile.ops._peers import first_of
from pantile.ops._registry import Function
from pantile.ops.paged_attention import formulas

_WORKSPACE = 512 << 20


def _libraries() -> tuple[Any, Any, Any]:
    torch, flashinfer = importlib.import_module("torch"), importlib.import_module("flashinfer")
    return torch, flashinfer, torch.zeros(_WORKSPACE, dtype=torch.uint8, device="cuda")


def _compressed(torch: Any, table: Any, lengths: Any, page: int) -> tuple[Any, Any]:
    """Where each sequence's pages start in a list of all that are used, and that list."""
    counts = (lengths + page - 1) // page
    used = torch.arange(table.shape[1], device=table.device) < counts[:, None]
    return torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int(), table[used].int()


def _planned(tensor_cores: bool) -> Function:
    torch, flashinfer, workspace = _libraries()
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace, "NHD", use_tensor_cores=tensor_cores)
    planned: list[bool] = []

    def attend(q: Any, k_cache: Any, v_cache: Any, block_table: Any, seq_lens: Any) -> Any:
        if not planned:
            _, page, groups, size = k_cache.shape
            pages = *_compressed(torch, block_table, seq_lens, page), (seq_lens - 1) % page + 1
            wrapper.plan(*pages, q.shape[2], groups, size, page, q_data_type=q.dtype, kv_data_type=k_cache.dtype)
            planned.append(True)
        return wrapper.run(q[:, 0], (k_cache, v_cache))[:, None]

    return attend


def _xqa() -> Function:
    _, flashinfer, workspace = _libraries()

    def attend(q: Any, k_cache: Any, v_cache: Any, block_table: Any, seq_lens: Any) -> Any:
        longest, scale = block_table.shape[1] * k_cache.shape[1], q.shape[-1] ** -0.5
        arguments = q[:, 0], (k_cache, v_cache), workspace, block_table, seq_lens, longest, scale
        return flashinfer.decode.trtllm_batch_decode_with_kv_cache(*arguments, kv_layout="NHD")[:, None]

    return attend


def _latent() -> Function:
    torch, flashinfer, workspace = _libraries()
    wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(workspace)
    planned: list[bool] = []

    def attend(q: Any, cache: Any, block_table: Any, seq_lens: Any) -> Any:
        if not planned:
            (batch, _, heads, size), page = q.shape, cache.shape[1]
            pages = torch.arange(batch + 1, device=q.device).int(), *_compressed(torch, block_table, seq_lens, page)
            wrapper.plan(*pages, seq_lens, heads, 512, size - 512, page, False, size**-0.5, q.dtype, cache.dtype)
            planned.append(True)
        return wrapper.run(q[:, 0, :, :512], q[:, 0, :, 512:], cache[..., :512], cache[..., 512:])[:, None]

    return attend


def _flash_3() -> Function:
    """vLLM's build, with the schedule that vLLM makes once a step for all layers."""
    torch, library = importlib.import_module("torch"), importlib.import_module("vllm.vllm_flash_attn")
    plan: dict[str, Any] = {}

    def attend(q: Any, k_cache: Any, v_cache: Any, block_table: Any, seq_lens: Any) -> Any:
        if not plan:
            (batch, _, heads, size), (_, page, groups, _) = q.shape, k_cache.shape
            starts = torch.arange(batch + 1, dtype=torch.int32, device=q.device)
            plan.update(max_seqlen_q=1, max_seqlen_k=int(seq_lens.max()), cu_seqlens_q=starts, causal=True)
            sizes = {"num_heads_q": heads, "num_heads_kv": groups, "headdim": size, "page_size": page}
            schedule = library.get_scheduler_metadata(batch, **plan, **sizes, cache_seqlens=seq_lens, qkv_dtype=q.dtype)
            plan.update(scheduler_metadata=schedule, fa_version=3)
        pages = {"seqused_k": seq_lens, "block_table": block_table}
        return library.flash_attn_varlen_func(q[:, 0], k_cache, v_cache, **pages, **plan)[:, None]

    return attend


def _flash_mla() -> Function:
    library = first_of("flash_mla", "vllm.third_party.flashmla.flash_mla_interface")
    plan, _ = library.get_mla_metadata()

    def attend(q: Any, cache: Any, block_table: Any, seq_lens: Any) -> Any:
        return library.flash_mla_with_kvcache(q, cache[:, :, None], block_table, seq_lens, 512, plan, causal=True)[0]

    return attend


DECODE: dict[str, Callable[[], Function]] = {
    "FlashInfer": partial(_planned, True),
    "FlashInfer without tensor cores": partial(_planned, False),
    "FlashInfer XQA": _xqa,
    "FlashAttention-3": _flash_3,
}
LATENT = {"FlashInfer": _latent, "FlashMLA": _flash_mla}


def scatter(k: Any, v: Any, k_cache: Any, v_cache: Any, slots: Any) -> Any:
    """For slots that are all in the cache, which PyTorch can write with no host read."""
    k_cache.flatten(0, 1)[slots], v_cache.flatten(0, 1)[slots] = k, v
    return k_cache, v_cache


def rope_scatter(q: Any, k: Any, cos: Any, sin: Any, positions: Any, q_weight: Any, k_weight: Any, **rest: Any) -> Any:
    tables = cos[positions][:, None], sin[positions][:, None]
    q, k = (formulas.rotated(x, *tables, weight) for x, weight in ((q, q_weight), (k, k_weight)))
    return q, *scatter(k, **rest)
