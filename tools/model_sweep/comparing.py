"""Calls a patched model and its stock self alike, and compares their logits and gradients."""

import inspect

import torch

from model_sweep.inputs import LENGTH, inputs, labels, uncached

TOLERANCE = 5e-4
"""Of a tensor's largest element, in float32."""

_DOCUMENTS = (slice(0, 5), slice(5, LENGTH))
_PLACES = torch.arange(LENGTH)
_PADDING = torch.stack([_PLACES < LENGTH - 3, _PLACES >= 2]).long()
_LEFT = torch.stack([_PLACES >= 0, _PLACES >= 2]).long()
_STEPS = (8, 11, LENGTH)


class NotApplicable(Exception):
    """The model has no such call."""


def unpadded(model):
    given = inputs(model)
    return _trained(model, given, labels(model, given))


def padded(model):
    """One row on each side. The padding before a row predicts nothing."""
    given = _text(model) | {"attention_mask": _PADDING}
    live, targets = _PADDING == 1, labels(model, given)
    if "decoder_input_ids" in given:
        live = torch.ones_like(live)
    else:
        targets = targets.masked_fill(_PADDING.cumsum(1) == 1, -100)
    results = _trained(model, given, targets)
    with torch.no_grad():  # training may have skipped them
        return results | {"logits": model.eval()(**given, **uncached(model)).logits[:, -LENGTH:][live]}


@torch.no_grad()
def cached(model):
    """A padded prompt, several tokens more, and then one."""
    given, mask, state, found = _text(model.eval()), _LEFT, {}, {}
    if "decoder_input_ids" in given:
        raise NotApplicable
    ids = given.pop("input_ids")
    given = {name: x[:, : _STEPS[0]] if name.endswith("type_ids") else x for name, x in given.items()}
    for start, end in zip((0, *_STEPS), _STEPS):
        out = model(input_ids=ids[:, start:end], attention_mask=mask[:, :end], use_cache=True, **given, **state)
        state = {name: x for name, x in out.items() if name in ("cache", "past_key_values", "cache_params", "state")}
        if not state:
            raise NotApplicable
        found[f"logits to {end}"], given = out.logits[:, start - end :][mask[:, start:end] == 1], {}
    return found


def generated(model):
    """For a model whose cache only `generate` can continue."""
    given = inputs(model.eval())
    if "input_ids" in given:
        given["attention_mask"] = _LEFT
    given.pop("decoder_input_ids", None)
    options = {"max_new_tokens": 3, "do_sample": False, "num_beams": 1, "eos_token_id": 0, "pad_token_id": 1}
    out = model.generate(**given, **options, use_cache=True, output_logits=True, return_dict_in_generate=True)
    return {"logits": torch.stack(out.logits)}


def packed(model, documents=(slice(0, LENGTH),), use_cache=False):
    """Two documents in one row, marked as transformers' collator does."""
    ids, takes = _text(model)["input_ids"][:1].clamp(max=59), inspect.signature(model.forward).parameters
    marks = {"position_ids": torch.cat([_PLACES[each] - each.start for each in _DOCUMENTS])[None]}
    if "position_ids" not in takes:
        marks = {"seq_idx": (_DOCUMENTS[1].start <= _PLACES).int()[None]} if len(documents) == 1 else {}
    if model.config.is_encoder_decoder or not ("position_ids" in takes or "cache_params" in takes or "cache" in takes):
        raise NotApplicable
    model.eval().zero_grad()
    calls = [{"input_ids": ids[:, each], **{name: x[:, each] for name, x in marks.items()}} for each in documents]
    logits = torch.cat([model(**given, use_cache=use_cache).logits for given in calls], 1)
    (logits * torch.arange(logits.numel()).view_as(logits).sin()).sum().backward()
    return {"logits": logits.detach(), **_gradients(model)}


def alone(model):
    return packed(model, _DOCUMENTS)


def packed_with_a_cache(model):
    """transformers itself then lets the documents see each other."""
    return packed(model, use_cache=True)


def _text(model):
    given = inputs(model)
    if len(given.get("input_ids", ())) != 2:
        raise NotApplicable
    return given


def _trained(model, given, targets):
    model.train().zero_grad()
    torch.manual_seed(0)
    out = model(**given, labels=targets, **uncached(model))
    out.loss.backward()
    logits = {} if out.logits is None else {"logits": out.logits.detach()}
    return {"loss": out.loss.detach(), **logits, **_gradients(model)}


def _gradients(model):
    found = {name: torch.zeros_like(x) if x.grad is None else x.grad for name, x in model.named_parameters()}
    return {f"gradient of {name}": gradient for name, gradient in found.items()}


def difference(found, expected):
    """What differs, or None. A gradient that is zero but for rounding is measured against the others."""
    if found.keys() != expected.keys():
        return f"only one has {sorted(found.keys() ^ expected.keys())[0]}"
    largest = max((float(x.abs().max()) for name, x in expected.items() if name.startswith("gradient")), default=0)
    for name, theirs in expected.items():
        if (found[name].shape, found[name].dtype) != (theirs.shape, theirs.dtype):
            return f"{name}: another shape or dtype"
        scale = max(float(theirs.abs().max()), 1e-2 * largest if name.startswith("gradient") else 1e-30)
        if not (error := float((found[name] - theirs).abs().max()) / scale) <= TOLERANCE:
            return f"{name}: off by {error:.1e}"
    return None
