"""Which models the sweep has, and what it records of each."""

import contextlib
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
        stock = tiny(family, kind)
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
        try:
            expected = function(stock)
        except Exception:
            continue
        if all(map(torch.all, map(torch.isfinite, expected.values()))):
            break
    else:
        return NO_CALL
    try:
        found = comparing.packed(model) if call == "packed" else function(model)
    except Exception as error:
        is_refusal = call == "packed" and isinstance(error, ValueError) and "pack" in str(error)
        return REFUSED if is_refusal else _message(error)
    difference = comparing.difference(found, expected)
    with contextlib.suppress(ValueError):  # a stock model may refuse them
        if difference and call == "packed" and not comparing.difference(found, comparing.packed(stock)):
            return MIXED
    return difference or SAME


def _message(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def versions():
    return {"transformers": transformers.__version__, "torch": torch.__version__.partition("+")[0]}
