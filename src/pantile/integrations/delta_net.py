"""The forward methods of Qwen3-Next's gated delta net and its norm."""

from __future__ import annotations

from typing import Any

import torch

from pantile import ops
from pantile.integrations import varlen
from pantile.integrations.replacements import Replacement, fit, is_watched
from pantile.ops.short_convolution import MOST_TAPS

_ACTIVATIONS = ("silu", "swish", "relu", "gelu")  # which mean the same to transformers and to `causal_conv1d`


def odd_delta_net(module: Any) -> str | None:
    """Why this layer may compute something that the operators do not, if it may."""
    if type(module.conv1d) is not torch.nn.Conv1d or is_watched(module.conv1d):
        return "its convolution is unknown or has hooks"
    if module.activation not in _ACTIVATIONS:
        return f"its activation, {module.activation}, is unknown"
    if module.conv_kernel_size > MOST_TAPS:
        return f"a filter of {module.conv_kernel_size} taps"
    for size in (module.head_k_dim, module.head_v_dim):
        if size not in range(8, 257, 8):
            return f"a head size of {size}"
    return None


class GatedDeltaNet(Replacement):
    """It keeps transformers' cache as the stock code does, so that either can go on from the other."""

    keeps_apart = ("convolution", "recurrence")
    layer_idx: int
    activation: str
    key_dim: int
    value_dim: int
    head_k_dim: int
    head_v_dim: int
    conv1d: torch.nn.Conv1d
    A_log: torch.Tensor
    dt_bias: torch.Tensor
    in_proj_qkvz: torch.nn.Module
    in_proj_ba: torch.nn.Module
    norm: torch.nn.Module
    out_proj: torch.nn.Module
    fix_query_key_value_ordering: Any

    def forward(self, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        given = {**dict(zip(("cache", "attention_mask"), args)), **kwargs}
        cache = given.get("cache", given.get("cache_params"))  # its name in earlier versions of transformers
        rolls_back = cache is not None and cache.layers[self.layer_idx].record_past
        mask = given.get("attention_mask")
        packed = given[varlen.ARGUMENT] if varlen.ARGUMENT in given else varlen.find(hidden_states, given, None)
        if rolls_back or odd_delta_net(self) or not fit(self.conv1d.weight, hidden_states):
            if packed is not None:
                packed.refuse("they would see each other in a gated delta net that runs its stock code")
            return super().forward(hidden_states, *args, **kwargs)
        x = hidden_states if mask is None else (hidden_states * mask[..., None]).to(hidden_states)
        if packed is not None and cache is not None and cache.has_previous_state(self.layer_idx):
            packed.refuse("the cache holds earlier tokens")
            packed = None
        return self._mix(x, cache, packed)

    def _mix(self, x: torch.Tensor, cache: Any, packed: varlen.PackedSequences | None) -> Any:
        *qkv, z, b, a = self.fix_query_key_value_ordering(self.in_proj_qkvz(x), self.in_proj_ba(x))
        window, state = self._states(cache)
        mixed = self._convolved(torch.cat([each.flatten(2) for each in qkv], -1), window, cache, packed)
        q, k, v = mixed.split([self.key_dim, self.key_dim, self.value_dim], -1)
        q, k, v = (t.unflatten(-1, (-1, n)) for t, n in zip((q, k, v), (*[self.head_k_dim] * 2, self.head_v_dim)))
        g = -self.A_log.float().exp() * torch.nn.functional.softplus(a.float() + self.dt_bias)
        options: Any = {"l2norm": True, "initial_state": state, "output_final_state": cache is not None}
        if packed is not None and packed.counted:
            rows = (each.flatten(0, 1)[None] for each in (q, k, v, g, b.sigmoid()))
            o, state = ops.gated_delta_rule(*rows, cu_seqlens=packed.starts, **options)
            state = None if cache is None else state[packed.first.sum(1).cumsum(0) - 1]  # each row's last
        else:  # varlen would take a state for each possible sequence, so total decay starts one instead
            g = g if packed is None else g.masked_fill(packed.first[..., None], -torch.inf)
            o, state = ops.gated_delta_rule(q, k, v, g, b.sigmoid(), **options)
        if cache is not None:
            cache.update_recurrent_state(state, self.layer_idx)
        return self.out_proj(self.norm(o.flatten(0, 2), z.flatten(0, 2)).view(*x.shape[:2], self.value_dim))

    def _states(self, cache: Any) -> tuple[Any, ...]:
        """The convolution's and the recurrence's. The cache is written in place, so a backward pass needs copies."""
        if cache is None or not cache.has_previous_state(self.layer_idx):
            return None, None
        layer = cache.layers[self.layer_idx]
        states = layer.conv_states[0], layer.recurrent_states[0]
        return tuple(state.clone() for state in states) if torch.is_grad_enabled() else states

    def _convolved(self, x: torch.Tensor, window: Any, cache: Any, packed: varlen.PackedSequences | None) -> Any:
        weight, decoding = self.conv1d.weight[:, 0], window is not None and x.shape[1] == 1
        options: Any = {"activation": self.activation, "initial_state": window, "output_final_state": decoding}
        if packed is None:
            y, window = ops.causal_conv1d(x, weight, self.conv1d.bias, **options)
        else:
            y, _ = ops.causal_conv1d(
                x.flatten(0, 1)[None], weight, self.conv1d.bias, cu_seqlens=packed.starts, **options
            )
            y, x = y.view(x.shape), x if cache is None else x.where(packed.last()[..., None], 0)
        if decoding:
            cache.layers[self.layer_idx].conv_states[0].copy_(window)
            if hasattr(cache, "increase_count"):  # earlier versions do not count this layer's tokens
                cache.increase_count(self.layer_idx, 0)
        elif cache is not None:
            cache.update_conv_state(x.mT, self.layer_idx, conv_kernel_size=weight.shape[1])
        return y
