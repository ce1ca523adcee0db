"""`ops.attention` as an attention implementation of transformers.

A model makes its mask once, with `masks.make`, and hands it to `attend` in each layer.
"""

from __future__ import annotations

import sys
from typing import Any

import torch

from pantile import ops
from pantile.integrations import masks, varlen
from pantile.integrations.registration import NAME as NAME
from pantile.integrations.registration import register
from pantile.integrations.replacements import takes

__all__ = ["register"]

# Arguments that reach attention and change nothing in it. Any other that `attend` does not use is refused.
_HARMLESS = frozenset(
    (
        *("sliding_window", "max_length_q", "max_length_k", "deterministic"),  # hints to FlashAttention
        *("use_cache", "cache_position", "return_dict", "logits_to_keep", "interpolate_pos_encoding"),
        *("output_attentions", "output_hidden_states", "output_router_logits", "return_loss"),
        *("labels", "shift_labels", "ignore_index", "num_items_in_batch"),
        *("input_ids", "token_type_ids", "mm_token_type_ids", "special_tokens_mask", "length"),  # a tokenizer's
        *("encoder_hidden_states", "encoder_attention_mask", "position_embeddings"),  # the layer has used them
    )
)
_ATTENTION_LAYERS = ("full_attention", "sliding_attention", "chunked_attention", "attention")


def attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    position_bias: torch.Tensor | None = None,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    """Takes `[B, H, S, D]` and gives `[B, S, H, D]`, as transformers' implementations do."""
    _check_arguments(module, kwargs)
    if varlen.ARGUMENT in kwargs:
        packed = kwargs[varlen.ARGUMENT]
    else:
        packed = _find_packed(module, query, key, attention_mask, is_causal, kwargs)
    length = query.shape[2]
    if packed is not None:  # a static cache, which was empty, has further slots
        key, value = key[:, :, :length], value[:, :, :length]
    visible = masks.read(module, attention_mask, length, key.shape[2], is_causal, packed is not None)
    stock = not takes(value)
    if packed is not None and (stock or visible.dense is not None or position_bias is not None):
        visible, packed = visible._replace(dense=masks.hide(visible.dense, packed.together())), None
    mask = visible.mask if packed is None else None
    if position_bias is not None:
        boolean = mask is not None and mask.dtype is torch.bool
        mask = position_bias if mask is None else masks.hide(position_bias, mask) if boolean else position_bias + mask
    if stock:
        visible = visible._replace(padding=None, dense=mask)
        return _stock(module, (query, key, value), visible, softcap, s_aux, dropout=dropout, scaling=scaling), None
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    options: Any = {"causal": visible.causal, "window": visible.window, "scale": scaling, "softcap": softcap}
    options = {**options, "sinks": s_aux, "dropout_p": dropout}
    if packed is not None:
        return packed.attention(q, k, v, **options), None
    return ops.attention(q, k, v, mask=mask, **options), None


def _check_arguments(module: torch.nn.Module, kwargs: dict[str, Any]) -> None:
    if kwargs.get("output_attentions"):
        raise ValueError('output_attentions needs the weights: call model.set_attn_implementation("eager") first')
    for name, value in kwargs.items():
        if value is not None and name not in _HARMLESS and name not in varlen.MARKS and name != varlen.ARGUMENT:
            raise ValueError(
                f"{type(module).__name__} gives attention the argument {name}, which Pantile does not know: "
                'leave it out, or call model.set_attn_implementation("eager")'
            )


def _find_packed(module: Any, query: Any, key: Any, mask: Any, is_causal: Any, marks: dict[str, Any]) -> Any:
    """For a model that has not looked for them. Only a causal mask's positions are sure to count along the text."""
    request, config, length = masks.request_of(mask), getattr(module, "config", None), query.shape[2]
    if length < 2:
        return None
    if request is not None:
        causal, live, ids = request.is_causal or masks.is_known(config), request.padding("q"), request.sequence_ids
        if marks.get("position_ids") is None:  # some families give their attention none
            marks = {**marks, "position_ids": request.positions}
    else:
        visible = masks.read(module, mask, length, key.shape[2], is_causal, False)
        causal, live, ids = visible.causal, None if visible.padding is None else visible.padding[:, -length:], None
    found = varlen.find(query[:, 0], marks if causal else {**marks, "position_ids": None}, live, ids)
    if found is None:
        return None
    kinds = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or ()
    if others := [kind for kind in kinds if kind not in _ATTENTION_LAYERS]:
        found.refuse(f"they would see each other in this model's {others[0]} layers")
    elif key.shape[2] != length:
        found.refuse(f"{type(module).__name__} has other keys than theirs, from a cache or an encoder")
    else:
        return found
    return None


def _stock(module: Any, qkv: Any, visible: masks.Visibility, softcap: float | None, sinks: Any, **options: Any) -> Any:
    """For a patched model that has since gone to float64, or to another kind of device."""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    q, k, _ = qkv
    fused = softcap is None and sinks is None
    if fused and visible.mask is None and visible.window is None and q.shape[2] in (1, k.shape[2]):
        return sdpa_attention_forward(module, *qkv, None, is_causal=visible.causal, **options)[0]
    mask = visible.written_out(q, k)
    if fused:
        return sdpa_attention_forward(module, *qkv, mask, is_causal=False, **options)[0]
    # Only the family's own eager function has these, and it adds its mask.
    mask = masks.additive(mask, q.dtype) if mask.dtype is torch.bool else mask
    family = sys.modules[getattr(module, "_stock", type(module)).__module__]
    return family.eager_attention_forward(module, *qkv, mask, softcap=softcap, **options)[0]
