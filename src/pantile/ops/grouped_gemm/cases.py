"""References, test cases and benchmarks of `grouped_matmul`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

import pantile as pt
from pantile.ops._formulas import torch
from pantile.ops._registry import Benchmark, Case, Entry, Input, Refusal, listed
from pantile.ops.grouped_gemm import grouped_matmul


def _groups(offsets: Any) -> Iterator[slice]:
    ends = offsets.tolist()
    return map(slice, [0, *ends], ends)


def reference(a: Any, b: Any, offsets: Any) -> Any:
    c = np.zeros((len(a), b.shape[2]), a.dtype)
    for matrix, rows in zip(b, _groups(offsets), strict=True):
        c[rows] = a[rows] @ matrix
    return c


def baseline(a: Any, b: Any, offsets: Any) -> Any:
    parts = [a[rows] @ matrix for matrix, rows in zip(b, _groups(offsets), strict=True)]
    return torch.cat([*parts, a.new_zeros(len(a) - sum(map(len, parts)), b.shape[2])])


def _pytorch(a: Any, b: Any, offsets: Any) -> Any:
    return torch._grouped_mm(a, b, offsets)


def _case(name: str, ends: Sequence[int], m: int, n: int, k: int, transposed: bool = False, **rest: Any) -> Case:
    b = Input((len(ends), k, n), scale=max(k, 1) ** -0.5, order=(0, 2, 1) if transposed else None)
    offsets = listed(ends, rest.pop("index", pt.int32))
    return Case(f"{m} x {n} x {k}, {name}", {"a": (m, k), "b": b, "offsets": offsets}, **rest)


def _even(groups: int, m: int, n: int, k: int, **rest: Any) -> Case:
    return _case(f"{groups} even groups", [m * (e + 1) // groups for e in range(groups)], m, n, k, **rest)


def _uneven(groups: int, m: int, n: int, k: int, **rest: Any) -> Case:
    """Sizes fall as 1 / rank, in a scattered order, and the first group is empty."""
    ends = np.cumsum([0.0, *(1 / (1 + 37 * e % groups) for e in range(1, groups))])
    return _case(f"{groups} uneven groups", np.rint(ends * m / ends[-1]).astype(int).tolist(), m, n, k, **rest)


def _timed(case: Case, backward: bool = False, quick: bool = False) -> Benchmark:
    (m, k), (e, _, n), gemms = case.specs["a"].shape, case.specs["b"].shape, 3 if backward else 1
    moved = (m * k + e * k * n + m * n) * case.dtype.bytes
    return Benchmark(case, 2 * m * n * k * gemms, moved * gemms, backward, "grouped", "compute", quick)


_OFFSETS = listed([1, 2])

ENTRIES = [
    Entry(
        grouped_matmul,
        reference,
        baseline,
        shaped=lambda rows, columns: _case("3 groups", [rows // 3, rows // 3, rows], rows, columns, columns),
        tile=(16, 64),
        cases=[
            _case("an empty group and spare rows", [2, 2, 37], 40, 72, 80, transposed=True, quick=True),
            _case("long groups", [3, 400], 400, 40, 24, dtype=pt.float16),
            _case("empty groups at both ends", [0, 9, 20, 20], 20, 24, 18, dtype=pt.float32, index=pt.int64),
        ],
        large_cases=[
            _uneven(64, 32768, 1536, 2048, transposed=True, quick=True),
            _uneven(300, 3000, 520, 1000, quick=True),
            _even(8, 1000, 4096, 1024, dtype=pt.float16),
            _uneven(5, 2001, 1003, 1005),
            _uneven(7, 1500, 600, 1000, dtype=pt.float32),
        ],
        refusals=[
            Refusal("a", Case("batches", {"a": (3, 2, 8), "b": (2, 8, 4), "offsets": _OFFSETS})),
            Refusal("b", Case("inner sizes that differ", {"a": (2, 8), "b": (2, 9, 4), "offsets": _OFFSETS})),
            Refusal("offsets", Case("too few offsets", {"a": (2, 8), "b": (3, 8, 4), "offsets": _OFFSETS})),
        ],
        benchmarks=[
            _timed(_even(64, 32768, 1536, 2048, transposed=True), quick=True),
            _timed(_uneven(64, 32768, 1536, 2048, transposed=True)),
            _timed(_uneven(64, 32768, 1536, 2048), backward=True),
        ],
        peers={"PyTorch": lambda: _pytorch},
    )
]
