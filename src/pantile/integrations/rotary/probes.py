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


def _run(
    function: Any, rotation: Rotation, layout: Any, size: int, rest: int = 0, scale: float = 1e4, dtype: Any = None
) -> Any:
    """Its results on heads of this size, and the heads, cos and sin as `Form.formula` takes them. None if it raises."""
    x_ndim, table_ndim, others, axis = layout
    columns = rotation.form.columns
    count, width = (
        len(rotation.names) - (1 if columns == "complex" else 2),
        size // (1 + (columns in ("pair", "complex"))),
    )
    heads = [
        probing.values(2, 5, 3 + at, size + rest, scale=scale, dtype=dtype or torch.float32) for at in range(count)
    ]
    is_batched = x_ndim == 4 and table_ndim > 2
    tables = [probing.values(2 if is_batched else 1, 5, 1, width, scale=30, seed=seed) for seed in (1, 2)]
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
    return [results] if count == 1 else results, heads, tables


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
            promotes = dtypes == {torch.float32}
            return dataclasses.replace(candidate, form=form, layouts=agreeing, partial=partial, promotes=promotes)
    return None
