"""`ops.attention` as an attention implementation of transformers.

A model makes its mask once, with `masks.make`, and hands it to `attend` in each layer.
"""

from __future__ import annotations

import inspect
import re
import sys
from typing import Any, NamedTuple

import torch

from pantile import ops
from pantile.integrations import masks, varlen
from pantile.integrations.registration import NAME as NAME
from pantile.integrations.registration import register
from pantile.integrations.replacements import takes
from pantile.ops.attention.arguments import WIDEST

__all__ = ["register"]

SELECTION = "_pantile_attention"
"""The attribute in which a patched attention module keeps its `Selection`."""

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


class Selection(NamedTuple):
    """What `patch` learnt of an attention module.

    Attributes:
        earlier: The implementation that it had.
        eager: Its family's own attention function.
        groups: How many heads of the queries that function gives each of the keys', if it repeats them.
        passing: Keywords that the model's code gives its own layers, and that only pass by attention.
        is_tower: Whether it reads images or sound beside a text, whose marks of packed sequences may reach it.
        packs: Whether it gives attention offsets of its own.
    """

    earlier: str | None = NAME
    eager: Any = None
    groups: int | None = None
    passing: frozenset[str] = frozenset()
    is_tower: bool = False
    packs: bool = False


_UNPATCHED = Selection()


def takes_heads(size: int) -> bool:
    return 0 < size <= WIDEST


def odd_attention(module: torch.nn.Module) -> str | None:
    """Why the operator would not take this module's heads, as far as its attributes say."""
    if any(weight.dtype is torch.float64 for weight in module.parameters()):
        return "float64 weights"
    sizes = [size for name, size in vars(module).items() if re.fullmatch(r"(attention_|qk_|v_)?head_(dim|size)", name)]
    return next((f"a head size of {size}" for size in sizes if type(size) is int and not takes_heads(size)), None)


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
    sinks: torch.Tensor | None = None,
    **kwargs: Any,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Takes `[B, H, S, D]` and gives `[B, S, H, D]`, as transformers' implementations do.

    `s_aux` has a sink for each head, and `sinks`, `[B, H, S, 1]`, one for each query.
    """
    selection: Selection = getattr(module, SELECTION, _UNPATCHED)
    if "indices" in kwargs and (listed := getattr(module, "attend_listed", None)) is not None:
        _check_arguments(module, selection, {**kwargs, "indices": None})
        kwargs |= {"dropout": dropout, "scaling": scaling, "is_causal": is_causal, "softcap": softcap, "s_aux": s_aux}
        return listed(query, key, value, attention_mask, position_bias=position_bias, sinks=sinks, **kwargs)  # type: ignore[no-any-return]
    _check_arguments(module, selection, kwargs)
    if selection.groups is not None and query.shape[1] != key.shape[1] * selection.groups:
        raise ValueError(  # under tensor parallelism a rank has only some
            f"{type(module).__name__}: q_proj must give {selection.groups} heads for each of k_proj's, "
            f"got {query.shape[1]} and {key.shape[1]}: split both, or gather both"
        )
    length, dropout = query.shape[-2], dropout if module.training else 0.0
    causal = attention_mask is None and _is_causal(module, selection, is_causal)
    packed = _packed(module, selection, query, key, attention_mask, kwargs)
    # A static cache, which was empty, has further slots. Without a mask, SDPA's diagonal starts at the top left.
    if packed is not None or (causal and length > 1 and "flash" not in str(selection.earlier)):
        key, value = key[..., :length, :], value[..., :length, :]
    visible = masks.Visibility(causal)
    if attention_mask is not None:
        visible = masks.read(attention_mask, length, key.shape[-2], packed is not None)
        if visible.causal and _overrules(module, selection, is_causal, attention_mask):
            visible = visible._replace(causal=False, window=visible.window and (visible.window[0],) * 2)
    weighs = bool(kwargs.get("output_attentions"))
    stock = weighs or not takes(value) or (selection is not _UNPATCHED and not _fits(query, value))
    chunk = None if packed is None else getattr(masks.request_of(attention_mask), "chunk", None)
    if packed is not None and (stock or chunk or any(x is not None for x in (visible.dense, position_bias, sinks))):
        visible, packed = visible._replace(dense=masks.hide(visible.dense, packed.together(chunk))), None
    mask = visible.mask if packed is None else None
    if position_bias is not None:
        boolean = mask is not None and mask.dtype is torch.bool
        mask = position_bias if mask is None else masks.hide(position_bias, mask) if boolean else position_bias + mask
    if stock:
        visible, scores = (
            visible._replace(padding=None, dense=mask),
            {"softcap": softcap, "s_aux": s_aux, "sinks": sinks},
        )
        return _stock(module, (query, key, value), visible, weighs, scores, dropout=dropout, scaling=scaling)
    q, k, v = _operands(query, key, value)
    options: Any = {"causal": visible.causal, "window": visible.window, "scale": scaling, "softcap": softcap}
    options = {**options, "sinks": s_aux, "dropout_p": dropout}
    if mask is not None and mask.dtype is not torch.bool and not takes(mask):
        mask = mask.float()
    if packed is not None:
        y = packed.attention(q, k, v, **options)
    elif sinks is None:
        y = ops.attention(q, k, v, mask=mask, **options)
    else:
        y, lse = ops.attention(q, k, v, mask=mask, return_lse=True, **options)
        y = (y * (lse[..., None] - sinks).sigmoid().transpose(1, 2)).to(y.dtype)
    return y if v.dtype == value.dtype else y.to(value.dtype), None


_PARAMETERS = frozenset(inspect.signature(attend).parameters) - {"kwargs"}


def knows(name: str) -> bool:
    """Whether `attend` uses this argument, or is sure that it changes nothing."""
    return name in _PARAMETERS or name in _HARMLESS or name in varlen.MARKS or name == varlen.ARGUMENT


def _check_arguments(module: torch.nn.Module, selection: Selection, kwargs: dict[str, Any]) -> None:
    if kwargs.get("output_attentions") and selection.earlier not in ("eager", None):
        raise ValueError('output_attentions needs the weights: call model.set_attn_implementation("eager") first')
    for name, value in kwargs.items():
        if value is not None and not knows(name) and name not in selection.passing:
            raise ValueError(
                f"{type(module).__name__} gives attention the argument {name}, which Pantile does not know: "
                'leave it out, or call model.set_attn_implementation("eager")'
            )


def _fits(query: torch.Tensor, value: torch.Tensor) -> bool:
    return query.ndim == 4 and takes_heads(query.shape[-1]) and takes_heads(value.shape[-1])


def _operands(*qkv: torch.Tensor) -> list[torch.Tensor]:
    """As `ops.attention` takes them. Eager attention broadcasts over the batch, and may have wider scores."""
    q, k, v = qkv
    if not (q.dtype == k.dtype == v.dtype or torch.is_autocast_enabled(q.device.type)):
        qkv = q.float(), k.float(), v.float()
    if len(q) != len(k):
        qkv = tuple(x.expand(max(len(q), len(k)), -1, -1, -1) for x in qkv)
    return [x.transpose(1, 2) for x in qkv]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_eager_only(family: str) -> bool:
    """Whether a module of transformers has models, and none that runs on SDPA."""
    classes = [each for each in getattr(sys.modules.get(family), "__dict__", {}).values() if isinstance(each, type)]
    flags = [each._supports_sdpa for each in classes if each.__module__ == family and hasattr(each, "_supports_sdpa")]
    return bool(flags) and not any(flags)


def _is_causal(module: Any, selection: Selection, said: bool | None) -> bool:
    """To eager attention a missing mask hides nothing. To SDPA it is causal, if the layer says so."""
    if selection.earlier in ("eager", None):
        return False
    causal = getattr(module, "is_causal", selection.earlier == "sdpa") if said is None else said
    return bool(causal) and not _is_eager_only(type(module).__module__)


def _overrules(module: Any, selection: Selection, said: bool | None, mask: Any) -> bool:
    """Whether a layer is bidirectional in spite of a causal mask, which its earlier implementation never got."""
    if getattr(module, "is_causal", True) if said is None else said:
        return False
    return "flash" in str(selection.earlier) or (selection.earlier == "sdpa" and mask.request.is_optional)


def _packed(module: Any, selection: Selection, query: Any, key: Any, mask: Any, marks: dict[str, Any]) -> Any:
    if selection.packs and marks.get("cu_seq_lens_q") is not None:
        return varlen.trusted(query[:, 0], marks["cu_seq_lens_q"])
    if selection.is_tower or query.ndim != 4:
        return None
    if varlen.ARGUMENT not in marks:
        return _find_packed(module, query, key, mask, marks)
    packed = marks[varlen.ARGUMENT]
    if packed is not None and packed.first.shape != (len(query), query.shape[2]):
        packed.refuse(f"{type(module).__name__} has other queries than their tokens")
        return None
    return packed


def _find_packed(module: Any, query: Any, key: Any, mask: Any, marks: dict[str, Any]) -> Any:
    """For a model that has not looked for them. Only a decoder's positions are sure to count along the text."""
    request, config, length = masks.request_of(mask), getattr(module, "config", None), query.shape[2]
    if length < 2:
        return None
    decodes, live, ids = mask is None and getattr(module, "is_causal", False), None, None
    if request is not None:
        decodes = request.is_causal or getattr(module, "is_causal", False)
        if marks.get("position_ids") is None:  # some families give their attention none
            marks = {**marks, "position_ids": request.positions}
    marks = marks if decodes else {**marks, "position_ids": None}
    if all(marks.get(name) is None for name in varlen.MARKS) and getattr(request, "sequence_ids", None) is None:
        return None
    if request is not None:
        live, ids = request.padding("q"), request.sequence_ids
    found = varlen.find(query[:, 0], marks, live, ids)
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


def _stock(
    module: Any, qkv: Any, visible: masks.Visibility, weighs: bool, scores: Any, **options: Any
) -> tuple[Any, Any]:
    """For the weights, and for a patched model that has since gone to float64, or to another kind of device."""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    q, k, _ = qkv
    scores = {name: x for name, x in scores.items() if x is not None}
    fused = not (weighs or scores)
    if (
        fused
        and visible.mask is None
        and visible.window is None
        and (not visible.causal or q.shape[2] in (1, k.shape[2]))
    ):
        return sdpa_attention_forward(module, *qkv, None, is_causal=visible.causal, **options)[0], None
    mask = visible.written_out(q, k)
    if fused:
        return sdpa_attention_forward(module, *qkv, mask, is_causal=False, **options)[0], None
    # Only the family's own eager function has these, and it adds its mask.
    mask = masks.additive(mask, q.dtype) if mask.dtype is torch.bool else mask
    eager = getattr(module, SELECTION, _UNPATCHED).eager or sys.modules[type(module).__module__].eager_attention_forward
    y, weights = eager(module, *qkv, mask, **scores, **options)
    return y, weights
