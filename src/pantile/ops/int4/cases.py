"""References, test cases and benchmarks of `int4_linear`. Random tensors stand for the parts of a weight."""

from __future__ import annotations

from dataclasses import replace
from random import Random
from typing import Any

import numpy as np

import pantile as pt
from pantile.ops._formulas import cast_like, library_of
from pantile.ops._registry import Benchmark, Case, Entry, Input, Prepared, constant
from pantile.ops._shapes import layer, log_uniform
from pantile.ops.gemm.cases import linear_baseline, linear_reference
from pantile.ops.int4 import Int4Weight, codes, int4_linear, peers

_E2M1 = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
_DENSE = "cuBLAS in bfloat16"


def _from_parts(
    x: Any, weight: Any, scales: Any, zeros: Any = None, order: Any = None, bias: Any = None, *, k: int, group: Any
) -> Any:
    return int4_linear(x, Int4Weight(weight, constant(scales), zeros, order, k, group), bias)


_from_parts.__wrapped__ = int4_linear  # type: ignore[attr-defined]


def dequantized(x: Any, weight: Any, scales: Any, zeros: Any, k: int, group: int | None) -> Any:
    """The weights in their stored order, in the dtype of x."""
    xp = library_of(x)
    table = xp.asarray(_E2M1, dtype=xp.promote_types(x.dtype, xp.float32), device=x.device)
    column = xp.arange(k, dtype=xp.int32, device=x.device)
    found = peers.unpacked(weight, k)
    own = column // group if group else column * 0
    if "uint8" in str(scales.dtype):
        w = table[found] * table[4] ** (scales[own].T + table[0] - 127)
    else:
        w = (found - (8 if zeros is None else zeros[own].T) + table[0]) * cast_like(scales[own].T, table)
    return cast_like(w, x) if xp is np else w.to(x.dtype).contiguous()


def formula(
    x: Any, weight: Any, scales: Any, zeros: Any = None, order: Any = None, bias: Any = None, *, k: int, group: Any
) -> Any:
    w = dequantized(x, weight, constant(scales), zeros, k, group)
    linear = linear_reference if isinstance(x, np.ndarray) else linear_baseline
    return linear(x if order is None else x[..., order], w, bias)


def _dense_inputs(x: Any, weight: Any, scales: Any, zeros: Any = None, **options: Any) -> dict[str, Any]:
    return {"x": x, "weight": dequantized(x, weight, scales, zeros, **options)}


def _dense(x: Any, weight: Any, **options: Any) -> Any:
    return linear_baseline(x, weight)


def _keep_low_bits(zeros: Any) -> None:
    zeros &= 15


def _near_one(exponents: Any) -> None:
    exponents &= 7
    exponents += 118


def _shuffle(order: Any) -> None:
    order[...] = order.argsort()


def weight_inputs(n: int, k: int, group: int | None, kind: str, scales: pt.DType | None) -> dict[str, Input]:
    table, size = (codes.group_count(k, group), n), 0.2 * max(k, 1) ** -0.5
    inputs = {"weight": Input((n, codes.word_count(k)), pt.int32)}
    inputs["scales"] = Input(table, pt.uint8, edit=_near_one) if "MXFP4" in kind else Input(table, scales, scale=size)
    if "symmetric" not in kind and "MXFP4" not in kind:
        inputs["zeros"] = Input(table, pt.uint8, edit=_keep_low_bits)
    return inputs


def _case(
    m: int, n: int, k: int, group: int | None = 128, kind: str = "", scales: pt.DType | None = None, **rest: Any
) -> Case:
    """`kind` may have the words symmetric, MXFP4, reordered and bias."""
    inputs = {"x": Input((m, k)), **weight_inputs(n, k, group, kind, scales)}
    if "reordered" in kind:
        inputs["order"] = Input((k,), pt.int32, edit=_shuffle)
    if "bias" in kind:
        inputs["bias"] = Input((n,))
    words = [f"{m} x {n} x {k}", f"group {group}" if group else "whole rows", kind, f"{scales} scales" * bool(scales)]
    return Case(", ".join(filter(None, words)), inputs, {"k": k, "group": group}, gradients=False, **rest)


def _timed(case: Case, quick: bool = False) -> Benchmark:
    (m, k), n = case.specs["x"].shape, case.specs["weight"].shape[0]
    moved = sum(int(np.prod(spec.shape)) * (spec.dtype or case.dtype).bytes for spec in case.specs.values())
    usual = m <= 16 and case.options["group"] == 128
    group, bound = "int4" if usual else "int4, other shapes", "compute" if m > 64 else "memory"
    able = (_DENSE,) if "MXFP4" in case.name else None
    return Benchmark(case, 2 * m * n * k, moved + m * n * case.dtype.bytes, False, group, bound, quick, able)


def _drawn(random: Random) -> Benchmark:
    case = _case(log_uniform(random, 1, 2048), *layer(random), kind=random.choice(["symmetric", "symmetric", ""]))
    return replace(_timed(case), peers=tuple(peers.INTEGER))


_refused = _case(2, 16, 64, 32, "bias").refused
_LARGE = [(28672, 4096), (8192, 28672), (28672, 8192), (14336, 4096)]

ENTRIES = [
    Entry(
        _from_parts,
        formula,
        formula,
        shaped=lambda rows, columns: _case(rows, columns, columns, 32, "bias"),
        tile=(16, 64),
        cases=[
            _case(5, 144, 640, kind="bias", quick=True),
            _case(16, 80, 2048, 64, "symmetric", dtype=pt.float16),
            _case(1, 48, 328, None, "bias", pt.float16),
            _case(40, 64, 256, 32, "MXFP4"),
            _case(3, 32, 96, 32, "MXFP4", dtype=pt.float16),
            _case(9, 48, 1024, 512, "reordered", pt.float32),
            _case(7, 40, 200, 64, "bias", dtype=pt.float32),
            _case(130, 32, 256),
            _case(800, 32, 64, 32, "reordered, bias", dtype=pt.float16),
        ],
        large_cases=[
            _case(16, 14336, 4096, quick=True),
            _case(1, 4096, 14336, kind="symmetric, bias", dtype=pt.float16, quick=True),
            _case(8, 28672, 1024, 32, "reordered"),
            _case(12, 5760, 2880, 32, "MXFP4, bias", quick=True),
            _case(30, 4096, 4096, None),
            _case(128, 6144, 4096, 64, quick=True),
            _case(2000, 4096, 1024, quick=True),
            _case(20, 1000, 4096, dtype=pt.float32),
        ],
        refusals=[
            _refused("x", "inner sizes that differ", x=Input((2, 32))),
            _refused("bias", "a misshapen bias", bias=Input((8,))),
            _refused("scales", "too few scales", scales=Input((1, 16))),
        ],
        benchmarks=[
            *(_timed(_case(m, n, k), quick=(m, n, k) == (16, 28672, 8192)) for n, k in _LARGE for m in (1, 16)),
            _timed(_case(16, 28672, 8192, 32, "MXFP4")),
            *(_timed(_case(m, 28672, 4096)) for m in (128, 4096)),
        ],
        peers={**peers.INTEGER, _DENSE: lambda: Prepared(_dense_inputs, _dense)},
        sweeps={"int4-weights": _drawn},
        constants=("scales",),
        opaque=("weight",),
        narrow=("order",),
    )
]
