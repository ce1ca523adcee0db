"""Which models the sweep has, and what it records of each."""

import copy

import torch
import transformers

import pantile
from manual.models import MIXED, NO_CALL, REFUSED, SAME
from model_sweep import comparing, coverage
from model_sweep.building import CAUSAL, KINDS, VISION_LANGUAGE, tiny
from model_sweep.inputs import inputs, labels, uncached

_OTHERS = {
    VISION_LANGUAGE: "qwen3_vl qwen3_vl_moe qwen3_5 qwen3_5_moe llama4",
    "AutoModelForMaskedLM": "bert modernbert roberta",
    "AutoModelForImageClassification": "vit",
    "AutoModelForSeq2SeqLM": "bart t5",
    "AutoModelForSpeechSeq2Seq": "whisper",
}
MODELS = {name: (family, CAUSAL) for family, name in KINDS[CAUSAL].items()}
MODELS |= {KINDS[kind][family]: (family, kind) for kind, families in _OTHERS.items() for family in families.split()}
"""Each class's family, and the auto class that makes it."""

_CALLS = {
    "unpadded": [comparing.unpadded],
    "padded": [comparing.padded],
    "cached": [comparing.cached, comparing.generated],
    "packed": [comparing.alone],
}


def record(name, numbers=True):
    """Under "parts" is what `coverage.gaps` gives, and under "calls" how each kind of call came out."""
    family, kind = MODELS[name]
    found = {"family": family, "causal": kind == CAUSAL}
    try:
        stock = tiny(family, kind, implementation=None)
        model, given = copy.deepcopy(stock).train(), inputs(stock)
        given |= {"labels": labels(stock, given), **uncached(stock)}
        stock.train()(**given)
    except Exception as error:
        return found | {"unbuilt": _message(error)}
    try:
        report = pantile.patch(model)
        with coverage.Trace() as trace:
            model(**given)
        found["parts"] = coverage.gaps(model, report, trace)
        pantile.patch(model, skip_logits=True)
        with coverage.Trace() as trace:
            found["skips_logits"] = model(**given).logits is None and "linear_cross_entropy" in trace.operators()
    except Exception as error:
        return found | {"calls": {"unpadded": _message(error)}}
    if numbers:
        pantile.patch(model)
        found["calls"] = {"unpadded": _compared("unpadded", stock, model)}
        pantile.patch(model, skip_logits=True)
        found["calls"] |= {call: _compared(call, stock, model) for call in list(_CALLS)[1:]}
    return found


def _compared(call, stock, model):
    for function in _CALLS[call]:
        if (expected := _of_stock(function, stock)) is not None:
            break
    else:
        return NO_CALL
    if call != "packed":
        return _outcome(function, model, expected)
    outcome = _outcome(comparing.packed, model, expected, stock)
    if outcome == SAME and _of_stock(comparing.packed_with_a_cache, stock) is not None:
        cached = _outcome(comparing.packed_with_a_cache, model, expected, stock)
        return SAME if cached == REFUSED else cached
    return outcome


def _of_stock(function, stock):
    """None if the stock model has no such call, or fails in it."""
    try:
        results = function(stock)
    except Exception:
        return None
    return results if all(each.isfinite().all() for each in results.values()) else None


def _outcome(function, model, expected, stock=None):
    """`stock` comes with packed documents, which a patched model may refuse, and a stock one may mix."""
    try:
        found = function(model)
    except Exception as error:
        return REFUSED if stock and isinstance(error, ValueError) and "pack" in str(error) else _message(error)
    difference = comparing.difference(found, expected)
    mixed = _of_stock(function, stock) if stock and difference else None
    return MIXED if mixed and not comparing.difference(found, mixed) else difference or SAME


def _message(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def versions():
    return {"transformers": transformers.__version__, "torch": torch.__version__.partition("+")[0]}
