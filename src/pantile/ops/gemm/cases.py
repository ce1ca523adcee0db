"""References, test cases and benchmarks of `matmul` and `linear`."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from random import Random
from typing import Any

import numpy as np

import pantile as pt
from pantile.ops._activations import NAMED
from pantile.ops._formulas import activate, torch
from pantile.ops._registry import Benchmark, Case, Entry, Input, Refusal
from pantile.ops._shapes import layer, log_uniform
from pantile.ops.gemm import linear, matmul


def matmul_reference(a: Any, b: Any, out_dtype: pt.DType | None = None) -> Any:
    return a.astype(np.int32) @ b.astype(np.int32) if a.dtype == np.int8 else a @ b


def linear_reference(x: Any, weight: Any, bias: Any = None, activation: str | None = None) -> Any:
    return activate(x @ weight.T + (0 if bias is None else bias), activation)


def matmul_baseline(a: Any, b: Any, out_dtype: pt.DType | None = None) -> Any:
    if a.dtype == torch.int8:
        return (a.double() @ b.double()).int()
    if out_dtype is not None and a.dtype != torch.float64:
        return (a.float() @ b.float()).to(getattr(torch, out_dtype.name))
    return a @ b


def linear_baseline(x: Any, weight: Any, bias: Any = None, activation: str | None = None) -> Any:
    return activate(torch.nn.functional.linear(x, weight, bias), activation)


def _int_mm(a: Any, b: Any) -> Any:
    return torch._int_mm(a, b)


def _matmul(m: int, n: int, k: int, layout: str = "nn", **rest: Any) -> Case:
    """`layout` has a letter for each operand: t if it is a transposed view."""
    a, b = ((1, 0) if letter == "t" else None for letter in layout)
    inputs = {"a": Input((m, k), order=a), "b": Input((k, n), scale=max(k, 1) ** -0.5, order=b)}
    return Case(f"{m} x {n} x {k} {layout}", inputs, **rest)


def _linear(m: int, n: int, k: int, bias: bool = False, activation: str | None = None, **rest: Any) -> Case:
    inputs = {"x": Input((m, k)), "weight": Input((n, k), scale=max(k, 1) ** -0.5)}
    inputs |= {"bias": Input((n,))} if bias else {}
    name = f"{m} x {n} x {k}" + ", bias" * bias + (f", {activation}" if activation else "")
    return Case(name, inputs, {"activation": activation} if activation else {}, **rest)


def _timed(case: Case, backward: bool = False, quick: bool = False) -> Benchmark:
    (m, k), (rows, columns) = (spec.shape for spec in list(case.specs.values())[:2])
    n, gemms = rows if "weight" in case.inputs else columns, 3 if backward else 1
    flops, moved = 2 * m * n * k * gemms, (m * k + n * k + m * n) * case.dtype.bytes * gemms
    group, bound = "products" if m >= 1024 else "small products", "compute" if m > 256 else "memory"
    if case.dtype is pt.int8:
        return Benchmark(case, flops, moved + 3 * m * n, backward, "int8", bound, quick, ("torch._int_mm",))
    return Benchmark(case, flops, moved, backward, group, bound, quick, ("cuBLAS",))


def _of_training(random: Random, m: int, n: int, k: int, **rest: Any) -> Benchmark:
    """A layer's forward GEMM for m tokens, or that of its input's gradient, or that of its weight's."""
    return _timed(_matmul(*random.choice([(m, n, k, "nt"), (m, k, n, "nn"), (n, k, m, "tn")]), **rest))


def _drawn(random: Random) -> Benchmark:
    return _of_training(random, log_uniform(random, 1, 16384), *layer(random))


def _drawn_float32(random: Random, tf32: bool = False) -> Benchmark:
    """One layer in four is as narrow as a router or a LoRA adapter. None takes more than 4096 cubed."""
    n, k = layer(random)
    n = random.choice([8, 16, 32, 64]) if random.random() < 1 / 4 else n
    m = log_uniform(random, 1, min(16384, 4096**3 // (n * k)))
    return replace(_of_training(random, m, n, k, dtype=pt.float32), tf32=tf32)


_MATMUL = Entry(
    matmul,
    matmul_reference,
    matmul_baseline,
    shaped=lambda rows, columns: _matmul(rows, columns, columns),
    tile=(64, 64),
    cases=[
        _matmul(136, 72, 200, quick=True),
        _matmul(264, 520, 72, "nt", dtype=pt.float16),
        _matmul(72, 136, 600, "tn"),
        _matmul(40, 24, 0),
        _matmul(24, 40, 2048, "tt"),
        _matmul(70, 50, 90, dtype=pt.float32),
        _matmul(40, 48, 144, "nt", dtype=pt.int8),
        Case("batches on the left", {"a": (2, 3, 10, 32), "b": (32, 24)}),
        Case("batches on the right", {"a": (24, 32), "b": (3, 32, 16)}),
        Case("batches that broadcast", {"a": (2, 1, 24, 32), "b": (3, 32, 16)}),
        Case("vector by matrices", {"a": (40,), "b": (2, 40, 24)}),
        Case("matrix by vector", {"a": (24, 40), "b": (40,)}),
        Case("two vectors", {"a": (100,), "b": (100,)}),
        Case("float32 out", {"a": (40, 32), "b": (32, 48)}, {"out_dtype": pt.float32}),
    ],
    large_cases=[
        _matmul(4000, 5000, 3000, quick=True),
        _matmul(2048, 2048, 2048, "nt", dtype=pt.float16),
        _matmul(1024, 1024, 1024, "tn", quick=True),
        _matmul(1400, 1500, 136, "tt"),
        _matmul(1001, 1003, 1005),
        _matmul(128, 128, 16384),
        _matmul(1600, 1500, 1000, dtype=pt.float32),
        _matmul(2048, 2304, 1024, "nt", dtype=pt.int8),
        Case("many batches", {"a": (4, 40, 300, 64), "b": (4, 1, 64, 264)}),
    ],
    refusals=[
        Refusal("b", Case("inner sizes that differ", {"a": (2, 8), "b": (9, 4)})),
        Refusal("b", Case("batches that do not broadcast", {"a": (2, 4, 8), "b": (3, 8, 4)})),
        Refusal("b", Case("dtypes that differ", {"a": (2, 8), "b": Input((8, 4), pt.float16)})),
        Refusal("out_dtype", Case("an integer result", {"a": (2, 8), "b": (8, 4)}, {"out_dtype": pt.int32})),
    ],
    benchmarks=[
        *(_timed(_matmul(4096, 4096, 4096, layout), quick=layout == "nn") for layout in ("nn", "tn")),
        _timed(_matmul(4096, 4096, 4096, dtype=pt.float16)),
        *(_timed(_matmul(size, size, size, "nt", dtype=pt.int8)) for size in (4096, 8192)),
    ],
    peers={"cuBLAS": lambda: matmul_baseline, "torch._int_mm": lambda: _int_mm},
    sweeps={"gemm": _drawn, "float32": _drawn_float32, "tf32": partial(_drawn_float32, tf32=True)},
)

_SQUARE = [(size,) * 3 for size in (1024, 2048, 4096, 8192)]
_LARGE = [*_SQUARE, (8192, 28672, 4096), (8192, 4096, 14336), (4000, 5000, 3000)]
_SMALL = [(512, 6144, 4096), (128, 6144, 4096), (16, 6144, 4096), (16, 4096, 14336), (1, 28672, 4096)]

_LINEAR = Entry(
    linear,
    linear_reference,
    linear_baseline,
    shaped=lambda rows, columns: _linear(rows, columns, columns, bias=True),
    tile=(64, 64),
    cases=[
        _linear(72, 136, 80, bias=True, activation="silu", quick=True),
        *(_linear(24, 40, 32, bias=True, activation=name, dtype=pt.float16) for name in NAMED if name != "silu"),
        _linear(33, 47, 50, bias=True, activation="gelu", dtype=pt.float32),
        _linear(9, 24, 0, bias=True),
        Case("batches", {"x": Input((2, 5, 32), order=(1, 0, 2)), "weight": (24, 32)}),
        Case("a vector", {"x": (32,), "weight": (24, 32), "bias": (24,)}),
    ],
    large_cases=[
        _linear(4096, 6144, 4096, quick=True),
        _linear(2100, 3080, 1000, bias=True, activation="gelu", quick=True),
        _linear(512, 6144, 4096, dtype=pt.float16),
        _linear(16, 4096, 14336, quick=True),
        _linear(1, 28672, 4096),
    ],
    refusals=[
        Refusal("weight", Case("inner sizes that differ", {"x": (2, 8), "weight": (4, 9)})),
        Refusal("bias", Case("a misshapen bias", {"x": (2, 8), "weight": (4, 8), "bias": (8,)})),
        Refusal("activation", _linear(2, 4, 8, activation="swish")),
    ],
    benchmarks=[
        *(_timed(_linear(m, n, k), quick=m in (2048, 4096)) for m, n, k in _LARGE + _SMALL),
        *(_timed(_linear(m, n, k, dtype=pt.float16)) for m, n, k in _SQUARE[1:]),
        _timed(_linear(4096, 4096, 4096, bias=True), backward=True),
    ],
    peers={"cuBLAS": lambda: linear_baseline},
)

ENTRIES = [_MATMUL, _LINEAR]
