"""The forward methods of a decoder's rotary tables, attention and layers."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from pantile import ops
from pantile.integrations import huggingface
from pantile.integrations.replacements import Replacement, RMSNorm, WideRMSNorm, fit, is_exactly, is_watched, takes


class Angles(NamedTuple):
    """Tables as a known rotary module made them: a column for each pair, or those columns twice over.

    Tables from anywhere else, a hook included, may give the two elements of a pair different angles.
    """

    cos: torch.Tensor
    sin: torch.Tensor


class Rotary(Replacement):
    def forward(self, *args: Any, **kwargs: Any) -> Angles:
        return Angles(*super().forward(*args, **kwargs))


class RotaryAttention(Replacement):
    """Llama's. With tables that it does not know it runs its stock code, which still ends in `huggingface.attend`."""

    config: Any
    head_dim: int
    layer_idx: int
    num_key_value_groups: int
    scaling: float
    attention_dropout: float
    q_proj: torch.nn.Module
    k_proj: torch.nn.Module
    v_proj: torch.nn.Module
    o_proj: torch.nn.Module

    def __setstate__(self, state: dict[str, Any]) -> None:
        huggingface.register()  # the configuration names the implementation, which a new process must be given
        super().__setstate__(state)  # type: ignore[no-untyped-call]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        angles = args[1] if len(args) > 1 else kwargs.get("position_embeddings")
        known = isinstance(angles, Angles) and all(takes(table) and not table.requires_grad for table in angles)
        if not known or self.config._attn_implementation != huggingface.NAME:
            return super().forward(*args, **kwargs)
        return self._attend(*args, **kwargs)

    def _attend(
        self,
        hidden_states: torch.Tensor,
        position_embeddings: Angles,
        attention_mask: torch.Tensor | None = None,
        cache: Any = None,
        past_key_values: Any = None,
        **kwargs: Any,
    ) -> tuple[torch.Tensor, None]:
        q, gate = self._queries(self.q_proj(hidden_states))
        k, v = (project(hidden_states).unflatten(-1, (-1, self.head_dim)) for project in (self.k_proj, self.v_proj))
        if q.shape[-2] != k.shape[-2] * self.num_key_value_groups:  # under tensor parallelism a rank has only some
            raise ValueError(
                f"{type(self).__name__}: q_proj must give {self.num_key_value_groups} heads for each of k_proj's, "
                f"got {q.shape[-2]} and {k.shape[-2]}: split both, or gather both"
            )
        q, k = self._positioned(q, k, position_embeddings)
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        if cache is not None:
            k, v = cache.update(k, v, self.layer_idx, kwargs=kwargs)
        elif past_key_values is not None:  # its name in earlier versions of transformers
            k, v = past_key_values.update(k, v, self.layer_idx)
        options = {"dropout": self.attention_dropout if self.training else 0.0, "scaling": self.scaling}
        y, _ = huggingface.attend(self, q, k, v, attention_mask, **{**kwargs, **options, **self._score_options()})
        return self.o_proj((y if gate is None else y * gate).flatten(-2)), None

    def _queries(self, projected: Any) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The heads, and what their results are multiplied by."""
        return projected.unflatten(-1, (-1, self.head_dim)), None

    def _positioned(self, q: torch.Tensor, k: torch.Tensor, angles: Angles) -> Any:
        if q.dtype != k.dtype:
            q, k = q.float(), k.float()
        return ops.rope(q, k, *(table[..., : self.head_dim // 2] for table in angles))

    def _score_options(self) -> dict[str, Any]:
        return {}


class SometimesRotaryAttention(RotaryAttention):
    """SmolLM3's, of which some layers have no positions."""

    use_rope: bool

    def _positioned(self, q: torch.Tensor, k: torch.Tensor, angles: Angles) -> Any:
        return super()._positioned(q, k, angles) if self.use_rope else (q, k)


class NormedAttention(RotaryAttention):
    """Qwen3's."""

    q_norm: torch.nn.Module
    k_norm: torch.nn.Module

    def _positioned(self, q: torch.Tensor, k: torch.Tensor, angles: Angles) -> Any:
        return super()._positioned(self._normed(self.q_norm, q), self._normed(self.k_norm, k), angles)

    def _normed(self, norm: torch.nn.Module, x: torch.Tensor) -> Any:
        return norm(x)


class GatedAttention(NormedAttention):
    """Qwen3-Next's, whose tables cover part of a head."""

    def _queries(self, projected: Any) -> tuple[torch.Tensor, torch.Tensor | None]:
        q, gate = projected.unflatten(-1, (-1, 2, self.head_dim)).unbind(-2)
        return q, gate.sigmoid()

    def _positioned(self, q: torch.Tensor, k: torch.Tensor, angles: Angles) -> Any:
        return super()._positioned(q, k, Angles(*(table[..., : table.shape[-1] // 2] for table in angles)))


class HeadsFirstNormedAttention(NormedAttention):
    """Gemma 3's, where a hook on a norm expects `[B, H, S, D]`."""

    def _normed(self, norm: torch.nn.Module, x: torch.Tensor) -> Any:
        return norm(x.transpose(1, 2)).transpose(1, 2) if is_watched(norm) else norm(x)


class CappedAttention(RotaryAttention):
    """Gemma 2's."""

    def _score_options(self) -> dict[str, Any]:
        return {"softcap": self.attn_logit_softcapping}


class SinkAttention(RotaryAttention):
    """gpt-oss's."""

    def _score_options(self) -> dict[str, Any]:
        return {"s_aux": self.sinks}


class DecoderLayer(Replacement):
    """Llama's, with the first residual sum made by the norm that follows it."""

    _keeps_name = True
    input_layernorm: torch.nn.Module
    self_attn: torch.nn.Module
    post_attention_layernorm: Any
    mlp: torch.nn.Module

    def forward(self, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        norm = self.post_attention_layernorm
        known = is_exactly(norm, RMSNorm) or is_exactly(norm, WideRMSNorm)
        # The families order their other arguments differently, and the models name them.
        if args or not (known and fit(norm.weight, hidden_states)):
            return super().forward(hidden_states, *args, **kwargs)
        kwargs = {"attention_mask": None, "position_embeddings": None, **kwargs}
        update, _ = self.self_attn(hidden_states=self.input_layernorm(hidden_states), **kwargs)
        alike = update.dtype == hidden_states.dtype == norm.weight.dtype and update.shape == hidden_states.shape
        if alike and takes(update):
            normed, total = ops.add_rms_norm(update, hidden_states, norm.weight, norm.variance_epsilon)
        else:
            total = hidden_states + update
            normed = norm(total)
        update = self.mlp(normed)
        return total + (update[0] if isinstance(update, tuple) else update)  # gpt-oss's also gives its router's scores
