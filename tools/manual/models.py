"""The table of models, from what tools/sweep_models.py recorded."""

import json

from manual.markdown import table

FILE = "docs/models.json"
_PARTS = {"attention": "Attention", "norms": "Norms", "mlps": "MLPs, experts", "mixers": "Mixers", "loss": "Loss"}
_AGREEING = ("same", "refused", "mixed, as in stock", "none")


def is_covered(record):
    parts = record.get("parts", {})
    return "loss" in parts and not any(parts.get(part) for part in _PARTS)


def differences(record):
    return {call: outcome for call, outcome in record.get("calls", {}).items() if outcome not in _AGREEING}
