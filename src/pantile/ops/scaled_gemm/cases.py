"""References, test cases and benchmarks of `scaled_matmul`."""

from __future__ import annotations

from random import Random
from typing import Any

import pantile as pt
from pantile.ops._formulas import torch
from pantile.ops._registry import Benchmark, Case, Entry, Input, Refusal
from pantile.ops._rows import cdiv
from pantile.ops._shapes import layer, log_uniform
from pantile.ops.quantization.cases import E4M3, spread
from pantile.ops.scaled_gemm import peers, scaled_matmul
from pantile.ops.scaled_gemm.scaling import BLOCK

_SIDES = {"tensor": None, "row": (1, -1), "group": (1, BLOCK), "block": (BLOCK, BLOCK)}
"""What shares a scale: rows of a or columns of b, and positions along k."""


def _each(scale: Any, shape: tuple[int, ...]) -> Any:
    """The scale of each element."""
    sides = tuple(1 if count in (1, size) else BLOCK for count, size in zip(scale.shape, shape, strict=False))
    return spread(scale, tuple(shape), sides)


def reference(a: Any, b: Any, a_scale: Any, b_scale: Any, bias: Any = None, out_dtype: pt.DType | None = None) -> Any:
    return (a * _each(a_scale, a.shape)) @ (b * _each(b_scale, b.shape)) + (0 if bias is None else bias)


def _on_fp8_units(a: Any, b: Any) -> Any:
    """The product of one block along k, by PyTorch's FP8 GEMM."""

    def padded(x: Any) -> Any:
        return torch.nn.functional.pad(x.float(), (0, -x.shape[1] % 16, 0, -x.shape[0] % 16)).to(x.dtype).contiguous()

    one = torch.ones((), device=a.device)
    return torch._scaled_mm(padded(a), padded(b.T).T, one, one, out_dtype=torch.float32)[: a.shape[0], : b.shape[1]]


def baseline(a: Any, b: Any, a_scale: Any, b_scale: Any, bias: Any = None, out_dtype: pt.DType | None = None) -> Any:
    """FP8 tensor cores sum in fewer bits than float32, so where there are any, the plain result is made on them."""
    wide = torch.promote_types(a_scale.dtype, torch.float32)
    left, right = _each(a_scale.to(wide), a.shape).expand(a.shape), _each(b_scale.to(wide), b.shape).expand(b.shape)
    native = a.is_cuda and not torch.version.hip and torch.cuda.get_device_capability(a.device) >= (8, 9)
    if native and {a.dtype, b.dtype} - {torch.float8_e5m2} == {torch.float8_e4m3fn} and a.numel() and b.numel():
        c = a.new_zeros((a.shape[0], b.shape[1]), dtype=wide)
        for k in range(0, a.shape[1], BLOCK):
            c += _on_fp8_units(a[:, k : k + BLOCK], b[k : k + BLOCK]) * left[:, k, None] * right[k]
    else:
        c = (a.to(wide) * left) @ (b.to(wide) * right)
    c = c if bias is None else c + bias
    return c if wide == torch.float64 else c.to(getattr(torch, (out_dtype or pt.bfloat16).name))


def _positive(x: Any) -> None:
    x[...] = abs(x)


def _case(
    m: int, n: int, k: int, scales: str = "row row", layout: str = "nt", b: pt.DType | None = None, **rest: Any
) -> Case:
    """`scales` has a key of `_SIDES` for each operand. `layout` has a t for each that is a transposed view."""
    dtype, bias, mean = rest.pop("dtype", E4M3), rest.pop("bias", False), rest.pop("mean", 0.0)
    first, second = ((1, 0) if letter == "t" else None for letter in layout)
    inputs = {"a": Input((m, k), mean=mean, order=first), "b": Input((k, n), b, mean=mean, order=second)}
    size = max(k, 1) ** -0.25 / (1 if dtype.is_float else 64)
    for name, rows, kind in zip(("a_scale", "b_scale"), (m, n), scales.split(), strict=True):
        sides = zip((rows, k), _SIDES[kind] or (), strict=False)
        shape = tuple(1 if side < 0 else cdiv(count, side) for count, side in sides)[:: 1 if name == "a_scale" else -1]
        order = (1, 0) if rest.get("by_columns") and kind in ("group", "block") else None
        inputs[name] = Input(shape, pt.float32, size, size / 2, order, _positive)
    rest.pop("by_columns", None)
    if bias:
        inputs["bias"] = Input((n,), pt.bfloat16)
    name = f"{m} x {n} x {k} {layout}, scales by {' and '.join(dict.fromkeys(scales.split()))}" + ", bias" * bias
    return Case(name + ", positive" * bool(mean), inputs, dtype=dtype, gradients=False, **rest)


_KINDS = {"tensor": "tensor tensor", "row": "row row", "block": "group block"}
_FLOAT32 = {"out_dtype": pt.float32}


def _timed(m: int, n: int, k: int, kind: str, dtype: pt.DType = E4M3, quick: bool = False) -> Benchmark:
    group = "scaled int8" if dtype is pt.int8 else f"FP8 {kind} scales" if m >= 1024 else "small FP8"
    case, bound = _case(m, n, k, _KINDS[kind], dtype=dtype, by_columns=True), "compute" if m > 256 else "memory"
    able = ("torch._scaled_mm" if dtype.is_float else "torch._int_mm", *(peers.BLOCKS if kind == "block" else ()))
    return Benchmark(case, 2 * m * n * k, m * k + n * k + 2 * m * n, False, group, bound, quick, able)


def _drawn(random: Random) -> Benchmark:
    """The peers read a's scales in place only if M is a multiple of 4."""
    return _timed(4 * log_uniform(random, 1, 2048), *layer(random), "block")


_refusal = Case("good", _case(4, 8, 256).inputs, dtype=E4M3).refused
_LARGE = [(4096, 4096, 4096), (8192, 8192, 8192), (4096, 7168, 16384)]

ENTRIES = [
    Entry(
        scaled_matmul,
        reference,
        baseline,
        shaped=lambda rows, columns: _case(rows, columns, columns, "group block", bias=True),
        tile=(64, 128),
        cases=[
            _case(136, 264, 272, "group block", options=_FLOAT32, quick=True),
            _case(72, 40, 144, "tensor row", b=pt.float8_e5m2, bias=True, options={"out_dtype": pt.float16}),
            _case(130, 136, 150, "block group", "tn", dtype=pt.float8_e4m3fnuz),
            _case(5, 72, 400, dtype=pt.int8, options=_FLOAT32, quick=True),
            _case(20, 24, 0, "tensor tensor", bias=True),
        ],
        large_cases=[
            *(_case(2100, 3080, 1040, kind, bias=True, quick=True) for kind in _KINDS.values()),
            *(_case(2048, 2048, 8192, kind, mean=3.0, options=_FLOAT32) for kind in _KINDS.values()),
            _case(2048, 4096, 8192, mean=3.0, quick=True),
            _case(2048, 2304, 1024, dtype=pt.int8, bias=True, quick=True),
            _case(1400, 2500, 1000, "group block", "nn", dtype=pt.int8),
            _case(1001, 1003, 1005, "group group", "tn", b=pt.float8_e5m2),
            _case(16, 4096, 14336, "group block", quick=True),
            _case(1, 28672, 4096, "tensor row"),
            _case(200, 6144, 4096),
        ],
        refusals=[
            _refusal("a", "a wide operand", a=Input((4, 256), pt.bfloat16)),
            _refusal("a", "a batch", a=Input((2, 4, 256))),
            _refusal("b", "a float and an integer", b=Input((256, 8), pt.int8)),
            _refusal("b", "inner sizes that differ", b=Input((255, 8))),
            _refusal("a_scale", "a vector of scales", a_scale=Input((4,), pt.float32)),
            _refusal("b_scale", "scales the wrong way round", b_scale=Input((8, 1), pt.float32)),
            _refusal("b_scale", "integer scales", b_scale=Input((1, 8), pt.int32)),
            _refusal("bias", "a misshapen bias", bias=Input((4,), pt.float32)),
            Refusal("out_dtype", _case(4, 8, 16, options={"out_dtype": pt.int32})),
        ],
        benchmarks=[
            *(_timed(*size, kind, quick=size == _LARGE[0]) for kind in _KINDS for size in _LARGE),
            _timed(16, 6144, 4096, "row"),
            _timed(16, 4096, 14336, "block"),
            _timed(128, 6144, 4096, "tensor"),
            _timed(4096, 4096, 4096, "row", pt.int8),
        ],
        peers={**peers.PYTORCH, **peers.BLOCKS},
        sweeps={"fp8-blocks": _drawn},
        ranged="a_scale",
    )
]
