"""The forward method of the model that holds a decoder's layers. It finds packed sequences once, for all of them."""

from __future__ import annotations

from typing import Any

import torch

from pantile.integrations import huggingface, masks, varlen
from pantile.integrations.ahead import rehearse_once
from pantile.integrations.delta_net import GatedDeltaNet
from pantile.integrations.replacements import Replacement

_ARGUMENTS = ("input_ids", "attention_mask", "position_ids", "cache", "inputs_embeds", "use_cache")
_LAST = "_pantile_last_sequences"  # on a cache of packed sequences: `[B, S]`, true in each row's last


class Body(Replacement):
    _keeps_name = True
    config: Any
    layers: Any
    gradient_checkpointing: bool

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        given = {**dict(zip(_ARGUMENTS, args)), **kwargs}
        x = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
        ours = self.config._attn_implementation == huggingface.NAME
        if x is None or x.ndim < 2 or not (ours or self.config.model_type == "qwen3_next"):
            return super().forward(*args, **kwargs)
        cache = given.get("past_key_values") if given.get("cache") is None else given["cache"]  # its earlier name
        mask = given.get("attention_mask")
        if ours and not torch.compiler.is_compiling():
            rehearse_once(self, x, mask, given.get("position_ids"), cache, self._makes_cache(given.get("use_cache")))
        if getattr(cache, _LAST, None) is not None:
            mask = _continued(cache, mask, x)
        packed = self._packed(x, mask, cache, given)
        if packed is not None and ours and mask is None and cache is None:  # or transformers makes a [T, T] mask
            mask = torch.ones(x.shape[:2], dtype=torch.bool, device=x.device)
        if len(args) > 1:
            args = args[0], mask, *args[2:]
        else:
            kwargs["attention_mask"] = mask
        if ours or packed is not None:
            kwargs[varlen.ARGUMENT] = packed
        result = super().forward(*args, **kwargs)
        if packed is not None and packed.counted:
            for each in result.values() if isinstance(result, dict) else result:
                if hasattr(each, "get_seq_length"):
                    setattr(each, _LAST, packed.last())
        return result

    def _packed(self, x: torch.Tensor, mask: Any, cache: Any, given: dict[str, Any]) -> varlen.PackedSequences | None:
        if x.shape[1] < 2 or all(given.get(name) is None for name in varlen.MARKS):
            return None
        past, live, ids = 0 if cache is None else cache.get_seq_length(), None, None
        gaps = mask is None and cache is None and not self._makes_cache(given.get("use_cache"))
        if isinstance(mask, dict):
            mask = mask.get("full_attention", mask.get("sliding_attention"))
        if (request := masks.request_of(mask)) is not None:
            live, ids = request.padding("q"), request.sequence_ids
        elif mask is not None and len(mask.shape) == 2:
            live = masks.columns(mask.to(x.device), past, x.shape[1])
        elif mask is not None:  # the caller's own, which says what restarting positions may see
            given = {**given, "position_ids": None}
        found = varlen.find(x, given, live, ids, gaps)
        if found is None:
            return None
        if (torch.is_tensor(past) and not found.counted) or past != 0:
            found.refuse("the cache may hold earlier tokens: pass no cache, or an empty one")
        elif not all(
            isinstance(each.linear_attn, GatedDeltaNet) for each in self.layers if hasattr(each, "linear_attn")
        ):
            found.refuse("they would see each other in a gated delta net that is not patched")
        else:
            return found
        return None

    def _makes_cache(self, use_cache: bool | None) -> bool:
        recomputes = self.gradient_checkpointing and self.training and torch.is_grad_enabled()
        return bool(self.config.use_cache if use_cache is None else use_cache) and not recomputes


def _continued(cache: Any, mask: Any, x: torch.Tensor) -> Any:
    """Tokens that follow packed sequences in a cache continue each row's last, so the mask must hide the others."""
    past = int(cache.get_seq_length())
    last = getattr(cache, _LAST)[:, :past]
    setattr(cache, _LAST, last if past else None)
    if not past:
        return mask
    if len(last) != len(x) or not (mask is None or (torch.is_tensor(mask) and mask.ndim == 2)):
        raise ValueError(
            "a cache of packed sequences can be continued only with its own rows, and a [B, S] mask or none"
        )
    width = past + x.shape[1] if mask is None else mask.shape[1]
    seen = torch.nn.functional.pad(last.to(x.device), (0, width - last.shape[1]), value=True)
    return seen if mask is None else seen & mask.to(x.device, torch.bool)
