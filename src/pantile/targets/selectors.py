"""Names for sets of targets: `sm_90a` for one, `sm_89+` for NVIDIA's from there on, `cuda` or `hip` for a vendor's."""

from __future__ import annotations

import re
from collections.abc import Collection

from pantile.targets import TARGETS, Target
from pantile.targets.nvidia import capability

_DIALECTS = ("cuda", "hip")
_ONWARDS = re.compile(r"sm_(\d+)\+")


def is_selector(name: object) -> bool:
    if not isinstance(name, str):
        return False
    return (
        name in _DIALECTS or bool(_ONWARDS.fullmatch(name)) or (name in TARGETS and TARGETS[name].dialect in _DIALECTS)
    )


def narrowest(selectors: Collection[str], target: Target) -> str | None:
    """The one that names this target most closely, if any covers it."""
    onwards = {int(match[1]): match[0] for match in map(_ONWARDS.fullmatch, selectors) if match}
    reached = [first for first in onwards if target.dialect == "cuda" and first <= capability(target.name)]
    covering = [target.name, *(onwards[first] for first in sorted(reached, reverse=True)), target.dialect]
    return next((name for name in covering if name in selectors), None)
