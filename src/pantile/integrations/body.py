"""The model that holds a text's layers. It finds packed sequences once, for all of them, or refuses them."""

from __future__ import annotations

import ast
import functools
import itertools
import math
import sys
from typing import Any, NamedTuple

import torch

from pantile.integrations import convolutions, huggingface, interface, masks, mixing, reading, varlen
from pantile.integrations.ahead import rehearse_once
from pantile.integrations.matches import Decision, Match
from pantile.integrations.replacements import Replacement

_LAST = "_pantile_last_sequences"  # on a cache of packed sequences: `[B, S]`, true in each row's last
_CONTEXTS = ("encoder_hidden_states", "cross_attention_states")


class Form(NamedTuple):
    """What the code of a body and its layers says.

    Attributes:
        names: Its parameters, in order.
        decodes: Whether `position_ids` count along the text, so that they may mark sequences.
        attends: Whether any of its layers uses the attention interface.
        hands_on: Whether further keywords reach all that do.
        masks_positions: Whether it makes its masks from `position_ids`, which lets transformers keep sequences apart.
        counts: Whether it makes `position_ids` itself where it is given none, from 0.
        longest: From this length on, its layers count positions along the whole row.
        mixers: The patched modules that mix tokens in another way than through that interface.
        leak: Why its layers cannot take packed sequences.
    """

    names: tuple[str, ...]
    decodes: bool
    attends: bool
    hands_on: bool
    masks_positions: bool
    counts: bool
    longest: float
    mixers: tuple[Any, ...]
    leak: str | None


def _reads_text(module: Any) -> bool:
    model = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    names = reading.parameters(module).keys() if isinstance(module, model) else set()
    return "labels" not in names and ("input_ids" in names or {"inputs_embeds", "position_ids"} <= names)


def rule(module: Any) -> Decision:
    is_innermost = _reads_text(module) and not any(map(_reads_text, [*module.modules()][1:]))
    return Match(None, Body) if is_innermost else None


def survey(body: Any, generates: bool) -> Form:
    """For a body whose modules are patched. It `generates` if it is part of a model that does."""
    paths, names, own = [*mixing.paths(body)], tuple(reading.parameters(body)), reading.functions(body)
    attending = [path for path in paths if interface.is_used(path[-1][1])]
    layers = [path[-1][1] for path in attending]
    switches = [getattr(body.config, name, True) for name in ("is_decoder", "causal") if name in reading.names(body)]
    may_be_causal = not layers or any(name.endswith("causal_mask") for name in reading.names(body))
    decodes = any(getattr(each, "is_causal", False) for each in layers) or (
        generates and may_be_causal and all(switches)
    )
    calls = [call.node for each in layers for call in interface.calls(each)]
    leak = next(filter(None, map(mixing.leak, paths)), None)
    mixers = tuple(path[-1][1] for path in paths if mixing.kinds(path[-1][1]))
    if not layers and not mixers:
        leak = f"they would see each other in the layers of {type(body).__name__}"
    elif layers and "position_ids" not in names:
        leak = leak or f"{type(body).__name__} takes no position_ids, and counts positions along the whole row"
    nodes = [node for function in own for node in reading.nodes(function)]
    stored = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    counting = [each for each in layers if "get_seq_length" in reading.names(each)]
    return Form(
        names,
        decodes,
        attends=bool(layers),
        hands_on=all(map(mixing.delivers, attending or paths[:1])) and all(map(reading.hands_on, calls)),
        masks_positions=any({"config", "attention_mask", "position_ids"} <= _keys(node) for node in nodes),
        counts="position_ids" in stored and not {"arange", "cumsum"}.isdisjoint(reading.names(body)),
        longest=min((getattr(each, "floor_scale", 0) for each in counting), default=math.inf),
        mixers=tuple(each for each in mixers if isinstance(each, Replacement)),
        leak=leak,
    )


def _keys(node: ast.AST) -> set[Any]:
    """Those of a call or a dict that are not given None."""
    pairs: Any = [(each.arg, each.value) for each in node.keywords] if isinstance(node, ast.Call) else []
    if isinstance(node, ast.Dict):
        pairs = [(getattr(key, "value", None), value) for key, value in zip(node.keys, node.values)]
    return {key for key, value in pairs if not isinstance(value, ast.Constant)}


def guard(modules: tuple[Any, ...]) -> None:
    """Has a model refuse packed sequences, if its code drops their marks on the way down to a body."""
    names = [next(name for name, x in a.named_children() if x is b) for a, b in itertools.pairwise(modules)]
    model = modules[0]
    if not mixing.delivers(tuple(zip(["", *names], modules))) and not _guards(model):
        hook = functools.partial(_refuse_dropped, tuple(reading.parameters(model)), modules[-1]._form.decodes)
        model.register_forward_pre_hook(hook, with_kwargs=True)


def unguard(model: Any) -> None:
    for key in _guards(model):
        del model._forward_pre_hooks[key], model._forward_pre_hooks_with_kwargs[key]


def _guards(model: Any) -> list[int]:
    return [key for key, hook in model._forward_pre_hooks.items() if getattr(hook, "func", None) is _refuse_dropped]


def _refuse_dropped(names: tuple[str, ...], decodes: bool, model: Any, args: Any, kwargs: dict[str, Any]) -> None:
    given = {**dict(zip(names, args)), **kwargs}
    dropped = {
        name: given.get(name) for name in varlen.MARKS if name not in names and (decodes or name != "position_ids")
    }
    x, mask = _tokens(given), given.get("attention_mask")
    if x is None or all(each is None for each in dropped.values()):
        return
    live = mask[:, -x.shape[1] :].to(x.device, torch.bool) if torch.is_tensor(mask) and mask.ndim == 2 else None
    found = varlen.find(x, dropped, live)
    shown = varlen.find(x, {name: given.get(name) for name in names if decodes}, live)
    if found is not None and shown is not None:
        found = found._replace(first=found.first & ~shown.first)
    if found is not None and (not found.counted or found.first.any()):
        found.refuse(f"{type(model).__name__} does not hand these on to its layers")


def _tokens(given: dict[str, Any]) -> Any:
    """A call's ids or embeddings."""
    x = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
    return x if isinstance(x, torch.Tensor) and x.ndim > 1 else None


class Body(Replacement):
    _keeps_name = True
    _form: Form
    config: Any

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        form = self._form
        given = {**dict(zip(form.names, args)), **kwargs}
        if (x := _tokens(given)) is None:
            return super().forward(*args, **kwargs)
        caches = [given[name] for name in mixing.CACHES if given.get(name) is not None]
        cache, mask, changes = caches[0] if caches else None, given.get("attention_mask"), {}
        ours = form.hands_on and (
            self.config._attn_implementation == huggingface.NAME if form.attends else not form.leak
        )
        if ours and form.decodes and not torch.compiler.is_compiling():
            rehearse_once(self, x, mask, given.get("position_ids"), cache, self._makes_cache(given))
        if getattr(cache, _LAST, None) is not None:
            mask = changes["attention_mask"] = _continued(cache, mask, x)
        packed = self._packed(x, mask, cache, given, ours)
        if packed is not None and form.attends and ours and mask is None and cache is None:
            # With no mask, transformers would make one of [T, T].
            changes["attention_mask"] = torch.ones(x.shape[:2], dtype=torch.bool, device=x.device)
        if packed is not None and form.attends and given.get("position_ids") is None:
            changes["position_ids"] = packed.positions()
        if ours or (packed is not None and form.mixers):
            changes[varlen.ARGUMENT] = packed
        if ours and any("indexer" in getattr(each, "keeps_apart", ()) for each in form.mixers):
            # An indexer's mask would be made from these alone, for one row and with no padding.
            changes |= {name: None for name in ("cu_seq_lens_q", "cu_seq_lens_k") if name in kwargs}
        args = tuple(changes.pop(name, each) for name, each in zip(form.names, args)) + args[len(form.names) :]
        result = super().forward(*args, **{**kwargs, **changes})
        if packed is not None:
            for each in [cache] if cache is not None else result.values() if isinstance(result, dict) else result:
                convolutions.forget_earlier_sequences(each, packed)
        if packed is not None and packed.counted and form.attends:
            for each in result.values() if isinstance(result, dict) else result:
                if hasattr(each, "get_seq_length"):
                    setattr(each, _LAST, packed.last())
        return result

    def _packed(
        self, x: Any, mask: Any, cache: Any, given: dict[str, Any], ours: bool
    ) -> varlen.PackedSequences | None:
        form = self._form
        marks = {name: given[name] for name in varlen.MARKS if given.get(name) is not None}
        flash = mask is None and "flash" in str(self.config._attn_implementation)
        is_served = type(cache).__name__ == "PagedAttentionCache"  # continuous batching, on transformers' own attention
        if x.shape[1] < 2 or not marks or is_served:
            return None
        past, live, ids = _past(cache, form.attends), None, None
        gaps = form.masks_positions and mask is None and cache is None and not self._makes_cache(given)
        if isinstance(mask, dict) and getattr(mask.get("indexed_attention"), "ndim", None) == 2:
            mask, live = (
                None,
                mask["indexed_attention"][:, -x.shape[1] - 1 :].to(x.device).diff() > 0,
            )  # it counts the live tokens
        elif isinstance(mask, dict):  # one for each kind of layer
            made = [each for each in mask.values() if each is not None]
            mask = ([each for each in made if len(each.shape) == 4] or made or [None])[0]
        if (request := masks.request_of(mask)) is not None:
            live, ids = request.padding("q"), request.sequence_ids
        elif mask is not None and len(mask.shape) == 2:
            start = past if form.attends else max(mask.shape[1] - x.shape[1], 0)
            live = masks.columns(mask.to(x.device), start, x.shape[1])
        if not form.decodes or (mask is not None and request is None and len(mask.shape) != 2):
            marks.pop("position_ids", None)  # the caller's own mask says what restarting positions may see
        found = varlen.find(x, marks, live, ids, gaps)
        if found is None:
            return None
        by_stock = (gaps or (flash and len(x) == 1)) and list(marks) == ["position_ids"]
        by_stock = by_stock or (flash and form.hands_on and "cu_seq_lens_q" in marks)
        if reason := form.leak:
            found.refuse(reason)
        elif not all(isinstance(each, Replacement) for each in form.mixers):
            found.refuse("they would see each other in a layer that is no longer patched")
        elif not (ours or by_stock):
            found.refuse("they would see each other in attention: pass position_ids alone, no mask, use_cache=False")
        elif (torch.is_tensor(past) and not found.counted) or past != 0:
            found.refuse("the cache may hold earlier tokens: pass no cache, or an empty one")
        elif any(given.get(name) is not None for name in _CONTEXTS):
            found.refuse("they would all attend to the same encoder's states")
        elif form.attends and not form.counts and given.get("position_ids") is None:
            found.refuse("this model needs position_ids that start again with each")
        elif x.shape[1] >= form.longest:
            found.refuse(
                f"this model's attention counts along the whole row, which must have under {form.longest} tokens"
            )
        else:
            return found
        return None

    def _makes_cache(self, given: dict[str, Any]) -> bool:
        recomputes = getattr(self, "gradient_checkpointing", False) and self.training and torch.is_grad_enabled()
        wanted = getattr(self.config, "use_cache", False) if given.get("use_cache") is None else given["use_cache"]
        return bool(wanted) and not recomputes


def _past(cache: Any, attends: bool) -> Any:
    """How many tokens a cache holds. Without attention, only whether it holds any."""
    if attends:
        return cache.get_seq_length() if hasattr(cache, "get_seq_length") else 0
    return int(cache.has_previous_state()) if hasattr(cache, "has_previous_state") else 0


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
