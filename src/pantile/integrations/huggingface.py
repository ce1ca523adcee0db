"""`ops.attention` as an attention implementation of transformers.

A model makes its mask once, with `_mask`, and hands it to `_attention` in each layer. The mask has one of three forms:
None, when the layer's causality says all; `[B, Sk]`, which hides padding as well; or four dimensions, which say all.
"""

from __future__ import annotations

from typing import Any

import torch

from pantile import ops

__all__ = ["register"]

NAME = "pantile"
_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def register() -> str:
    """Makes `attn_implementation="pantile"` available in transformers, and returns that name."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(NAME, _attention)
    AttentionMaskInterface.register(NAME, _mask)  # without it a model makes no mask, and padding is attended to
    return NAME


def _may_read(mask: torch.Tensor) -> bool:
    capturing = torch.cuda.is_current_stream_capturing
    return not (torch.compiler.is_compiling() or mask.is_meta or (mask.is_cuda and capturing()))


def _mask(*, allow_is_causal_skip: bool = True, **given: Any) -> Any:
    from transformers.masking_utils import sdpa_mask

    padding, length, local = given.get("attention_mask"), given["kv_length"], given.get("local_size")
    first_query, first_key = given.get("q_offset", 0), given.get("kv_offset", 0)
    # A static cache keeps its offset on the device, and has unused slots after the last query's.
    on_host = not isinstance(first_query, torch.Tensor) and not isinstance(first_key, torch.Tensor)
    aligned = on_host and first_key == 0 and "q_length" in given and first_query + given["q_length"] == length
    if allow_is_causal_skip and aligned and (local is None or length < local):
        if padding is None:
            return None
        if padding.shape[-1] == length:
            return None if _may_read(padding) and padding.all() else padding
    return sdpa_mask(allow_is_causal_skip=False, **given)


def _attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    position_bias: torch.Tensor | None = None,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    if kwargs.get("output_attentions"):
        raise ValueError('output_attentions needs the weights: call model.set_attn_implementation("eager") first')
    mask, causal = attention_mask, getattr(module, "is_causal", True) if is_causal is None else is_causal
    if mask is not None and mask.ndim == 2:
        mask, causal = mask[:, None, None, :], True
    elif mask is not None:
        mask, causal = mask[..., : key.shape[2]], False
    if position_bias is not None and mask is not None and mask.dtype is torch.bool:
        mask = position_bias.masked_fill(~mask, -torch.inf)
    elif position_bias is not None:
        mask = position_bias if mask is None else position_bias + mask
    if (value.dtype not in _DTYPES or not (value.is_cuda or value.is_cpu)) and softcap is None and s_aux is None:
        return _stock(module, query, key, value, mask, causal, dropout, scaling), None
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    options = {"scale": scaling, "softcap": softcap, "sinks": s_aux, "mask": mask, "dropout_p": dropout}
    return ops.attention(q, k, v, causal=bool(causal), **options), None  # type: ignore[arg-type]


def _stock(module: Any, q: Any, k: Any, v: Any, mask: Any, causal: bool, dropout: float, scale: float | None) -> Any:
    """For a patched model that has since gone to float64, or to another kind of device."""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    m, n = q.shape[2], k.shape[2]
    if causal and (mask is not None or m not in (1, n)):
        seen = q.new_ones(1, 1, m, n, dtype=torch.bool).tril(n - m)
        mask = seen if mask is None else mask & seen if mask.dtype is torch.bool else mask.where(seen, -torch.inf)
    return sdpa_attention_forward(module, q, k, v, mask, dropout=dropout, scaling=scale, is_causal=causal)[0]
