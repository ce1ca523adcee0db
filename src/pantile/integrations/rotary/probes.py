"""Finds the form of a rotation by running it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any

import torch

from pantile.integrations import probing
from pantile.integrations.rotary.forms import Form, Rotation

SIZE = 24


def _forms(columns: str) -> list[Form]:
    pairings = ((False, False), (True, False), (True, True))
    return [Form(columns, *pairing, sign) for sign in (1, -1) for pairing in pairings]


def _run(function: Any, rotation: Rotation, layout: Any, size: int, **changes: Any) -> Any:
    """Its results, and the heads, cos and sin as `Form.formula` takes them. None if it raises.

    Args:
        changes: The `scale` or `dtype` of the heads, a `rest` of them past `size`, or more `rows` in the tables.
    """
    x_ndim, table_ndim, others, axis = layout
    columns, rest, rows = rotation.form.columns, changes.pop("rest", 0), changes.pop("rows", 5)
    count = len(rotation.names) - (1 if columns == "complex" else 2)
    width = size // 2 if columns in ("pair", "complex") else size
    heads = [probing.values(2, 5, 3 + at, size + rest, **{"scale": 1e4, **changes}) for at in range(count)]
    is_batched = x_ndim == 4 and table_ndim > 2
    tables = [probing.values(2 if is_batched else 1, rows, 1, width, scale=30, seed=seed) for seed in (1, 2)]
    heads, tables = ([x.transpose(1, 2) if axis == -3 else x for x in each] for each in (heads, tables))
    heads, tables = ([x if x_ndim == 4 else x[0] for x in each] for each in (heads, tables))
    given = [x if table_ndim == x_ndim else x.squeeze(axis).squeeze(0) for x in tables]
    given = [torch.complex(*given)] if columns == "complex" else given
    arguments = dict(zip(rotation.names, [*heads, *given])) | {at: x for (at, _), x in zip(rotation.defaults, others)}
    try:
        results = function(**arguments)
    except (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError):
        return None
    if any(each._version for each in (*heads, *given)):
        return None
    return [results] if count == 1 else results, heads, [x.narrow(-5 - axis, 0, 5) for x in tables]


def _agrees(run: Any, form: Form) -> bool:
    return run is not None and probing.agree(run[0], [form.formula(x, *run[2]) for x in run[1]])


def find(function: Any, candidate: Rotation, layouts: Iterable[Any], size: int = SIZE) -> Rotation | None:
    """The candidate, of which only the names and the kind of table count, with all that the function is found to do."""
    runs = {layout: _run(function, candidate, layout, size) for layout in layouts}
    for form in _forms(candidate.form.columns):
        if agreeing := tuple(layout for layout, run in runs.items() if _agrees(run, form)):
            narrow = _run(function, candidate, agreeing[0], size, dtype=torch.bfloat16)
            dtypes = set() if narrow is None else {each.dtype for each in narrow[0]}
            if len(dtypes) > 1 or not _agrees(_run(function, candidate, agreeing[0], size, scale=1e-3), form):
                return None
            partial = not form.separates and _agrees(_run(function, candidate, agreeing[0], size, rest=10), form)
            cuts = tuple(each for each in agreeing if _agrees(_run(function, candidate, each, size, rows=9), form))
            found: Any = {"layouts": agreeing, "partial": partial, "cuts": cuts, "promotes": dtypes == {torch.float32}}
            return dataclasses.replace(candidate, form=form, **found)
    return None
