"""The reference, test cases and benchmarks of `sum`."""

from __future__ import annotations

from functools import partial
from typing import Any

import pantile as pt
from pantile.ops import reductions
from pantile.ops._registry import Case, Entry, Input, Refusal, torch_peers


def formula(x: Any, dim: int = -1) -> Any:
    return x.sum(dim)


def _case(*shape: int, dim: int = -1, **rest: Any) -> Case:
    return Case(" x ".join(map(str, shape)) + (f", dim {dim}" if dim != -1 else ""), {"x": shape}, {"dim": dim}, **rest)


_timed = partial(Case.timed, flops=1, moved=2)
ENTRIES = [
    Entry(
        reductions.sum,
        formula,
        formula,
        shaped=_case,
        tile=(8, 256),
        cases=[
            _case(4, 2048, quick=True),
            _case(3, 200, 40, dim=1, dtype=pt.float16, quick=True),
            _case(70001),
            _case(1100, 8, dim=0),
            _case(2, 33, 48, dtype=pt.float32),
            Case("permuted", {"x": Input((3, 4, 5, 6), order=(2, 0, 3, 1))}, {"dim": 2}),
            Case("a scalar", {"x": ()}),
        ],
        large_cases=[
            _case(2100, 8192, quick=True),
            _case(3, 1000003, quick=True),
            _case(20000, 1000, dim=0),
            _case(40000, 100, dtype=pt.float32),
        ],
        refusals=[Refusal("dim", _case(2, 3, dim=2))],
        benchmarks=[
            _timed(_case(4, 2048)),
            _timed(_case(16384, 8192), quick=True),
            _timed(_case(16384, 8192), backward=True),
            _timed(_case(16384, 8192, dim=0)),
            _timed(_case(1 << 26)),
        ],
        peers=torch_peers(formula),
    )
]
