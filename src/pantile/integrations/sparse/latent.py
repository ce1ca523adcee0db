"""Latent attention over listed keys, with the expansion of its latents absorbed. Dynamo traces this module."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from pantile import ops
from pantile.integrations import attention, gemms, huggingface, masks, varlen
from pantile.integrations.replacements import is_watched, takes
from pantile.integrations.sparse import candidates, indexers
from pantile.ops.attention.arguments import WIDEST
from pantile.ops.sparse_attention.arguments import WIDEST_KEYS

_LONG = 256  # tokens, from which the products and not the launches take the time
_LINEAR = ("torch.nn.", "pantile.", "transformers.integrations.", "peft.tuners.lora.", "bitsandbytes.")


class Form(NamedTuple):
    """The names of its children, and of the mask's parameter if the module writes the indices into that itself."""

    projection: str
    indexers: tuple[str, ...]
    mask: str | None


def _is_linear(projection: torch.nn.Module) -> bool:
    """Whether a layer is known to be a matrix. It may be quantised, or have adapters."""
    for each in projection.modules():
        is_idle = isinstance(each, torch.nn.Dropout) and not (each.training and each.p)
        computes = not (is_idle or isinstance(each, torch.nn.Identity | torch.nn.ModuleDict | torch.nn.ParameterDict))
        is_known = hasattr(each, "in_features") and type(each).__module__.startswith(_LINEAR)
        if is_watched(each) or (computes and not (is_known and getattr(each, "bias", None) is None)):
            return False
    return True


def selection(indices: torch.Tensor, keys: int) -> torch.Tensor:
    """`[B, 1, S, N]`, true where a query lists a key."""
    listed = indices.new_zeros(*indices.shape[:2], keys + 1, dtype=torch.bool)
    return listed.scatter(2, indices.long() + 1, True)[:, None, :, 1:]


def _by_heads(x: torch.Tensor, matrices: torch.Tensor) -> torch.Tensor:
    """`[T, H, K]` times each head's `[K, N]`."""
    product = ops.matmul if gemms.is_ours(x) else torch.matmul
    y: torch.Tensor = product(x.transpose(0, 1), matrices.to(x.dtype)).transpose(0, 1)
    return y


class LatentAttention(attention.Attention):
    """The stock code runs on latents where it had keys and values, and hands them to `attend_listed`."""

    keeps_apart = ("indexer",)
    has_known_branches = True
    _keeps_name = True
    _form: Form
    config: Any

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        name, packed = self._form.mask, kwargs.get(varlen.ARGUMENT)
        is_ours = all(indexers.is_patched(self.get_submodule(each)) for each in self._form.indexers)
        if is_ours and name is not None and self.config._attn_implementation == huggingface.NAME:
            found = candidates.of_mask(kwargs.get(name), varlen.ARGUMENT in kwargs)
            is_ours = found is not None
            if found is not None:
                kwargs[name] = candidates.StandIn(found.within(packed))
        if packed is not None and not is_ours:
            packed.refuse(f"they would see each other in the indexer of {type(self).__name__}")
        return super().forward(*args, **kwargs)

    def expand_kv(self, *args: Any, **kwargs: Any) -> Any:
        if self.config._attn_implementation == huggingface.NAME:
            return args
        return super().expand_kv(*args, **kwargs)  # type: ignore[misc]

    def _absorbs(self, q: Any, latent: Any, rest: Any, count: int, options: dict[str, Any]) -> bool:
        """A prompt that lists all its keys is better off expanded, which takes a third of the products."""
        if any(options[name] is not None for name in ("softcap", "position_bias", "sinks")):
            return False
        if options.get("output_attentions") or (self.training and options["dropout"]):
            return False
        if not torch.compiler.is_exporting() and _LONG <= q.shape[2] == latent.shape[2] <= count:
            return False
        fits = takes(q) and latent.shape[-1] <= WIDEST and latent.shape[-1] + rest.shape[-1] <= WIDEST_KEYS
        return fits and _is_linear(self.get_submodule(self._form.projection))

    def attend_listed(
        self, q: torch.Tensor, latent: torch.Tensor, rest: torch.Tensor, mask: Any, indices: Any, **options: Any
    ) -> Any:
        """As `huggingface.attend`. The keys are made from `latent` and `rest`, and the values from `latent` alone."""
        if isinstance(mask, candidates.StandIn):
            mask = None if indices is not None else mask.candidates.mask
        if indices is None or mask is not None or not self._absorbs(q, latent, rest, indices.shape[2], options):
            k, v = super().expand_kv(latent, rest)  # type: ignore[misc]
            if indices is not None:
                seen = None if mask is None else masks.read(mask, q.shape[2], k.shape[2], False).written_out(q, k)
                mask, options = masks.hide(seen, selection(indices, k.shape[2])), {**options, varlen.ARGUMENT: None}
            return huggingface.attend(self, q, k, v, mask, **options)

        # What the unit vectors expand to are the matrices of the heads, however the projection stores them.
        width = latent.shape[-1]
        units = torch.eye(width + rest.shape[-1], dtype=latent.dtype, device=latent.device)[None, None]
        (keys,), (values,) = super().expand_kv(units[..., :width], units[..., width:])  # type: ignore[misc]
        batch, heads, length, size = q.shape
        queries = _by_heads(q.transpose(1, 2).flatten(0, 1), keys.mT)
        latents = torch.cat([latent, rest], -1).flatten(0, 2)[:, None].to(queries.dtype)
        if batch > 1:
            firsts = torch.arange(batch, dtype=indices.dtype, device=indices.device) * latent.shape[2]
            indices = (indices + firsts[:, None, None]).where(indices >= 0, -1)
        scale = size**-0.5 if options["scaling"] is None else options["scaling"]
        lists = indices.flatten(0, 1)[:, None]
        y = ops.sparse_attention(queries, latents, None, lists, value_dim=width, scale=scale, sinks=options["s_aux"])
        return _by_heads(y, values[:, :width]).reshape(batch, length, heads, values.shape[-1]), None
