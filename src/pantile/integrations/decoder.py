"""`pantile.PagedDecoder`: a Hugging Face model's weights, run for serving on a paged cache."""

from __future__ import annotations

import functools
from collections import Counter
from typing import Any

import torch

from pantile import ops
from pantile.frameworks.torch.rehearsal import Rehearsal, rehearse
from pantile.frameworks.torch.tensors import FRAMEWORK
from pantile.integrations.fusions.activations import of_module
from pantile.integrations.joining import Projection
from pantile.integrations.replacements import forward_is_stock, is_plain, is_watched, stock_name


def _classes(part: str) -> list[str]:
    return [f"transformers.models.{at}.modeling_{at}.{at.title()}{part}" for at in _FAMILIES]


_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
_PARTS = "ForCausalLM Model DecoderLayer Attention MLP RMSNorm RotaryEmbedding"
_KNOWN = {
    *(name for part in _PARTS.split() for name in _classes(part)),
    *map(stock_name, (torch.nn.Linear, torch.nn.Embedding)),
}
_FIXED_TABLES = ("default", "linear", "llama3", "yarn")


def _objection(model: Any) -> str | None:
    """Why the model may compute something other than what `PagedDecoder` does."""
    stock = {name: vars(type(module)).get("_stock", type(module)) for name, module in model.named_modules()}
    if stock_name(stock[""]) not in _classes("ForCausalLM"):
        return f"must be the causal language model of Llama, Mistral, Qwen2 or Qwen3, got {stock[''].__name__}"
    for name, module in model.named_modules():
        known = of_module(module) == "silu" if name.endswith(".act_fn") else stock_name(stock[name]) in _KNOWN
        if type(module) is not torch.nn.ModuleList and not (known and forward_is_stock(module, stock[name])):
            return f"has a module whose maths is not known: {name or 'itself'} ({type(module).__name__})"
        if is_watched(module):
            return f"has hooks on {name or 'itself'}, which would not run"
    first = model.lm_head.weight
    for name, weight in model.named_parameters():
        if not is_plain(weight) or (weight.dtype, weight.device) != (first.dtype, first.device):
            return f"must have dense 16- or 32-bit weights of one dtype on one device, unlike {name}"
    if model.model.rotary_emb.rope_type not in _FIXED_TABLES:
        return f"has {model.model.rotary_emb.rope_type} rotary positions, which change with a sequence's length"
    if model.model.embed_tokens.max_norm is not None:
        return "has an embedding with max_norm"
    if not getattr(model.config, "is_causal", True):
        return "is bidirectional, by its configuration's is_causal"
    return None


class PagedDecoder:
    """Runs a Llama, Mistral, Qwen2 or Qwen3 for serving. It holds the paged caches, and the caller deals out pages.

    A call reads nothing on the host, so it can be captured in a CUDA graph. It uses the model's own weights, as they
    are at that call. To join each layer's q, k and v weights, and its gate and up, it makes them views of one tensor.

    Args:
        model: A Hugging Face causal language model, patched or not.
        pages: How many pages the caches have.
        page_size: The tokens in a page.

    Attributes:
        caches: `[layers, 2, pages, page_size, Hkv, D]`: the keys and the values.
        max_length: The most tokens that a sequence may have.
    """

    @torch.no_grad()
    def __init__(self, model: Any, pages: int, page_size: int = 16) -> None:
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"PagedDecoder: model must be a torch.nn.Module, got {type(model).__name__}")
        for name, count in (("pages", pages), ("page_size", page_size)):
            if not isinstance(count, int) or count < 1:
                raise ValueError(f"PagedDecoder: {name} must be a positive integer, got {count!r}")
        self._model: Any = model
        self._pages, self.page_size = pages, page_size
        self.caches = torch.empty(0)
        self._follow()

    def _state(self) -> list[Any]:
        """What `_follow` depends on. Writing to a weight changes none of it."""
        config, rotary = self._model.config, self._model.model.rotary_emb
        state = [config.max_position_embeddings, config.num_hidden_layers, vars(config).get("is_causal")]
        state += rotary.attention_scaling, id(rotary.inv_freq), rotary.inv_freq.data_ptr()
        state.append(rotary.inv_freq.is_inference() or rotary.inv_freq._version)
        for module in self._modules:
            state += type(module), is_watched(module), *module._modules.values()
            state += [x if x is None else (id(x), x.data_ptr(), x.dtype) for x in module._parameters.values()]
        return state

    def _follow(self) -> None:
        """Joins the weights, and makes the tables and the caches, for the model as it is now."""
        model = self._model
        if reason := _objection(model):
            raise ValueError(f"PagedDecoder: model {reason}")
        uses = Counter(id(x) for _, x in model.named_parameters(remove_duplicate=False))
        tied = {each for each, count in uses.items() if count > 1}
        self._layers: list[Any] = []  # these two first, so that they no longer hold the weights' memory
        self._held: Any = None
        for layer in model.model.layers[: model.config.num_hidden_layers]:
            attention, mlp = layer.self_attn, layer.mlp
            qkv = Projection([attention.q_proj, attention.k_proj, attention.v_proj], tied)
            self._layers.append((layer, qkv, Projection([mlp.gate_proj, mlp.up_proj], tied)))
        like, rotary, size = model.lm_head.weight, model.model.rotary_emb, attention.head_dim
        shape = len(self._layers), 2, self._pages, self.page_size, len(attention.k_proj.weight) // size, size
        self.caches = self.caches.to(like) if self.caches.shape == shape else like.new_zeros(shape)
        self.max_length: int = model.config.max_position_embeddings
        positions = torch.arange(self.max_length, dtype=torch.float32, device=like.device)
        angles = positions[:, None] * rotary.inv_freq.to(positions)
        tables = torch.stack([angles.cos(), angles.sin()]) * rotary.attention_scaling
        old: Any = getattr(self, "_tables", None)  # a captured graph goes on reading it
        fits = old is not None and (old.shape, old.device) == (tables.shape, tables.device) and not old.is_inference()
        self._tables: torch.Tensor = old.copy_(tables) if fits else tables
        self._modules = list(model.modules())
        self._held = rotary.inv_freq, list(model.parameters())  # so that no other object takes their ids
        self._followed = self._state()
        self._rehearsed: set[object] = set()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _check(self, tokens: torch.Tensor, positions: torch.Tensor, *rest: Any) -> None:
        if self._state() != self._followed:
            self._follow()
        if isinstance(positions, torch.Tensor) and positions.is_cpu and (positions >= self.max_length).any():
            raise ValueError(
                f"PagedDecoder: positions must be below max_length, {self.max_length}, got {int(positions.max())}. "
                "The model's max_position_embeddings sets it"
            )
        if not self.caches.is_meta and isinstance(tokens, torch.Tensor) and isinstance(rest[2], torch.Tensor):
            kind = tokens.numel().bit_length(), rest[2].numel().bit_length(), rest[3] is None
            if kind not in self._rehearsed:
                self._rehearsed.add(kind)
                place = FRAMEWORK.place(self.caches.device, "PagedDecoder: model")
                rehearse(place, functools.partial(self._rehearse, positions, *rest))

    def _rehearse(
        self, positions: Any, slots: Any, table: Any, lengths: Any, starts: Any, rehearsal: Rehearsal
    ) -> None:
        """Has this call's kernels compiled side by side. If any is missing, so are those that will soon follow."""
        weight, batch = self._model.lm_head.weight, len(lengths)

        def step(positions: Any, slots: Any, lengths: Any, starts: Any) -> Any:
            residual = weight.new_empty(len(positions), weight.shape[1], device="meta")
            x = self._hidden(residual, positions, slots, table, lengths, starts)
            return ops.linear(x[:batch], weight, self._model.lm_head.bias)

        logits = step(positions, slots, lengths, starts)
        if rehearsal.is_cold:
            ops.sample(logits, temperature=0.0, seed=logits.new_empty(batch, dtype=torch.int64))
            positions, slots, lengths = (x.new_empty(batch, device="meta") for x in (positions, slots, lengths))
            step(positions, slots, lengths, None)
            ops.sample(logits, temperature=1.0, seed=logits.new_empty(batch, dtype=torch.int64))

    @torch.no_grad()
    def __call__(
        self,
        tokens: torch.Tensor,
        positions: torch.Tensor,
        slots: torch.Tensor,
        block_table: torch.Tensor,
        seq_lens: torch.Tensor,
        cu_seqlens_q: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Adds tokens to the caches, and gives the logits after each sequence's last, `[B, V]`.

        Args:
            tokens, positions, slots: `[T]`: the new tokens, their positions below `max_length`, and their places in the
                caches, as for `write_kv_cache`.
            block_table, seq_lens, cu_seqlens_q: As for `paged_attention`. Without the last, a sequence has one token.
        """
        self._check(tokens, positions, slots, block_table, seq_lens, cu_seqlens_q)
        head, residual = (
            self._model.lm_head,
            torch.nn.functional.embedding(tokens, self._model.model.embed_tokens.weight),
        )
        x = self._hidden(residual, positions, slots, block_table, seq_lens, cu_seqlens_q)
        logits: torch.Tensor = ops.linear(
            x if cu_seqlens_q is None else x[cu_seqlens_q[1:] - 1], head.weight, head.bias
        )
        return logits

    def _hidden(
        self, residual: torch.Tensor, positions: Any, slots: Any, block_table: Any, seq_lens: Any, cu_seqlens_q: Any
    ) -> Any:
        """From the embeddings to the last norm's result."""
        body = self._model.model
        norms = [*(layer.input_layernorm for layer, _, _ in self._layers), body.norm]
        x, (cos, sin) = ops.rms_norm(residual, norms[0].weight, norms[0].variance_epsilon), self._tables.unbind()
        for index, ((layer, qkv, gate_up), (keys, values)) in enumerate(zip(self._layers, self.caches, strict=True)):
            attention = layer.self_attn
            window = _window(body.config, index)
            q, k, v = (each.unflatten(1, (-1, attention.head_dim)) for each in qkv(x))
            q = ops.rope_and_cache(q, k, v, cos, sin, positions, keys, values, slots, **_head_norms(attention))
            q = q[:, None] if cu_seqlens_q is None else q
            options: Any = {"scale": attention.scaling, "window": window}
            y = ops.paged_attention(q, keys, values, block_table, seq_lens, cu_seqlens_q=cu_seqlens_q, **options)
            x, residual = _add(attention.o_proj, y.flatten(1), residual, layer.post_attention_layernorm)
            x, residual = _add(layer.mlp.down_proj, ops.silu_mul(*gate_up(x)), residual, norms[index + 1])
        return x


def _window(config: Any, layer: int) -> tuple[int, int] | None:
    """That of the layer's mask. Llama has none, whatever its configuration says."""
    family = type(config).model_type
    slides = family == "mistral" or (family != "llama" and config.layer_types[layer] == "sliding_attention")
    return (config.sliding_window - 1, 0) if slides and config.sliding_window is not None else None


def _head_norms(attention: Any) -> dict[str, Any]:
    if "q_norm" not in attention._modules:
        return {}
    q_norm = attention.q_norm
    return {"q_weight": q_norm.weight, "k_weight": attention.k_norm.weight, "eps": q_norm.variance_epsilon}


def _add(linear: Any, x: torch.Tensor, residual: torch.Tensor, norm: Any) -> Any:
    """Adds a projection to the residual stream. Gives the norm of the sum, and the sum."""
    return ops.add_rms_norm(ops.linear(x, linear.weight, linear.bias), residual, norm.weight, norm.variance_epsilon)
