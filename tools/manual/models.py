"""The table of models, from what tools/sweep_models.py recorded."""

import json
from collections import Counter
from pathlib import Path

from manual.markdown import joined, paragraph, table

FILE = Path("docs/models.json")
SAME, REFUSED, MIXED, NO_CALL = "same", "refused", "as stock", "none"
_PARTS = {"attention": "Attention", "norms": "Norms", "mlps": "MLPs, experts", "mixers": "Mixers", "loss": "Loss"}
_COLUMNS = _PARTS | {"routers": "Routers"}


def is_covered(record):
    parts = record.get("parts", {})
    return "loss" in parts and not any(parts.get(part) for part in _PARTS)


def differences(record):
    calls = record.get("calls", {})
    return {call: outcome for call, outcome in calls.items() if outcome not in (SAME, REFUSED, MIXED, NO_CALL)}


def row(name, record):
    parts, calls = record.get("parts", {}), record.get("calls", {})
    cells = {part: "**no**" if parts[part] else "yes" for part in parts}
    if record.get("skips_logits"):
        cells["loss"] = "fused"
    compared = ", ".join(call for call, outcome in calls.items() if outcome == SAME)
    others = [f"{call} {outcome}" for call, outcome in calls.items() if outcome in (REFUSED, MIXED)]
    others += [f"**{call} differs**" for call in differences(record)]
    outcome = "all" if set(calls.values()) == {SAME} else "; ".join(filter(None, [compared, *others]))
    return [f"`{name}`", *(cells.get(part, "") for part in _COLUMNS), outcome]


def _table(records):
    return table(("Class", *_COLUMNS.values(), "Agrees"), (row(*each) for each in records.items()))


def blocks(root):
    results = json.loads((root / FILE).read_text("utf-8"))
    versions, records = results["versions"], results["models"]
    built = {name: record for name, record in records.items() if "unbuilt" not in record}
    causal = {name: record for name, record in built.items() if record["causal"]}
    unbuilt = [f"`{name}`" for name in records if name not in built]
    count = Counter(record["causal"] for record in records.values())[True]
    covered, differing = sum(map(is_covered, causal.values())), sum(bool(differences(x)) for x in built.values())
    summary = paragraph(
        f"**{covered} of the {count} causal language models** of transformers {versions['transformers']} have their",
        f"attention, norms, MLPs or experts, mixers and loss on Pantile. Of the {len(built)} models below,",
        f"{differing or 'none'} {'differ' if differing > 1 else 'differs'} from stock,",
        f"under PyTorch {versions['torch']}.",
        f"The sweep cannot build {', '.join(unbuilt)}." if unbuilt else None,
    )
    others = {name: record for name, record in built.items() if name not in causal}
    return {
        "summary of models": summary,
        "models": joined("## Causal language models", _table(causal), "## Other models", _table(others)),
    }
