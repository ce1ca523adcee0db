"""Kernels as a new user writes them, with no schedule: the cases of `pantile bench --kernels`."""

from __future__ import annotations

import importlib

from pantile.tools.bench.kernels.case import Case

GROUPS = ("ten", "fitted", "held_out", "backward")
"""The scheduler's cost model was designed on the first two, without `held_out`."""


def cases(*names: str) -> list[Case]:
    """The cases with these names, or in these groups. With no names, all of them."""
    groups = [group for group in GROUPS if group in names] if names and set(names) <= set(GROUPS) else GROUPS
    known: list[Case] = [case for group in groups for case in importlib.import_module(f"{__name__}.{group}").CASES]
    for name in names:
        if name not in GROUPS and all(case.name != name for case in known):
            choices = ", ".join([*GROUPS, *(case.name for case in known)])
            raise ValueError(f"there is no kernel or group {name!r}: choose from {choices}")
    return [case for case in known if not names or case.name in names or case.group in names]
