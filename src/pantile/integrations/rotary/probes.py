"""Finds the form of a rotation by running it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any

import torch

from pantile.integrations import probing
from pantile.integrations.rotary.forms import Form, Rotation

SIZE = 24
# Sequences, tokens and heads. Code may treat a small number in its own way, or cut at one.
_COUNTS = ((1, 1, 1), (2, 2, 2), (3, 3, 3), (4, 4, 4), (6, 7, 9))


def _forms(columns: str) -> list[Form]:
    pairings = ((False, False), (True, False), (True, True))
    return [Form(columns, *pairing, sign) for sign in (1, -1) for pairing in pairings]


def _run(function: Any, rotation: Rotation, layout: Any, size: int, **changes: Any) -> Any:
    """Its results, and the heads, cos and sin as `Form.formula` takes them. None if it raises.

    Args:
        changes: The `scale` or `dtype` of the heads, a `rest` of them past `size`, their `counts`, whether they are
            `turned` in memory, the `table_dtype`, or more `rows` in the tables.
    """
    x_ndim, table_ndim, others, axis = layout
    step, (batch, tokens, first) = "counts" not in changes, changes.pop("counts", (2, 5, 3))
    columns, rest, rows = rotation.form.columns, changes.pop("rest", 0), changes.pop("rows", tokens)
    turned, table_dtype = changes.pop("turned", axis == -3), changes.pop("table_dtype", torch.float32)
    count = len(rotation.names) - (1 if columns == "complex" else 2)
    width = size // 2 if columns in ("pair", "complex") else size
    heads = [
        probing.values(batch, tokens, first + at * step, size + rest, **{"scale": 1e4, **changes})
        for at in range(count)
    ]
    is_batched = x_ndim == 4 and table_ndim > 2
    shape = batch if is_batched else 1, rows, 1, width
    tables = [probing.values(*shape, scale=30, seed=seed, dtype=table_dtype) for seed in (1, 2)]
    heads, tables = ([x.transpose(1, 2) if axis == -3 else x for x in each] for each in (heads, tables))
    heads = [x.transpose(1, 2).contiguous().transpose(1, 2) if turned else x.contiguous() for x in heads]
    heads, tables = ([x if x_ndim == 4 else x[0] for x in each] for each in (heads, tables))
    given = [x if table_ndim == x_ndim else x.squeeze(axis) for x in tables]
    given = [x if table_ndim == x.ndim else x[0] for x in given]
    given = [torch.complex(*given)] if columns == "complex" else given
    arguments = dict(zip(rotation.names, [*heads, *given])) | {at: x for (at, _), x in zip(rotation.defaults, others)}
    try:
        results = function(**arguments)
    except probing.ERRORS:
        return None
    if any(each._version for each in (*heads, *given)):
        return None
    return [results] if count == 1 else results, heads, [x.narrow(-5 - axis, 0, tokens) for x in tables]


def _agrees(run: Any, form: Form) -> bool:
    return run is not None and probing.agree(run[0], [form.formula(x, *run[2]) for x in run[1]])


def _dtypes(run: Any) -> set[torch.dtype]:
    return set() if run is None else {each.dtype for each in run[0]}


def find(function: Any, candidate: Rotation, layouts: Iterable[Any], size: int = SIZE) -> Rotation | None:
    """The candidate, of which only the names and the kind of table count, with all that the function is found to do."""

    def run(layout: Any, **changes: Any) -> Any:
        return _run(function, candidate, layout, size, **changes)

    runs = {layout: run(layout) for layout in layouts}
    form = next((each for each in _forms(candidate.form.columns) if any(_agrees(x, each) for x in runs.values())), None)
    if form is None:
        return None
    agreeing = [layout for layout, each in runs.items() if _agrees(each, form)]
    for counts in _COUNTS:
        agreeing = [each for each in agreeing if (x := run(each, counts=counts)) is None or _agrees(x, form)]
    if not agreeing or not _agrees(run(first := agreeing[0], scale=1e-3), form):
        return None
    dtypes = _dtypes(run(first, dtype=torch.bfloat16))
    narrow = () if form.columns == "complex" else (torch.bfloat16, torch.float32)
    if len(dtypes) > 1 or any(_dtypes(run(first, dtype=x, table_dtype=torch.bfloat16)) - {x} for x in narrow):
        return None
    turned = run(first, turned=True)
    found: Any = {
        "layouts": tuple(agreeing),
        "partial": not form.separates and _agrees(run(first, rest=10), form),
        "cuts": tuple(each for each in agreeing if _agrees(run(each, rows=9), form)),
        "promotes": dtypes == {torch.float32},
        "order": "contiguous" if turned is None or turned[0][0].is_contiguous() else "input",
    }
    return dataclasses.replace(candidate, form=form, **found)
