"""References, test cases and benchmarks of `quantize`, and of the operators that end with it.

In float64 the formulas leave q unrounded, so the rule compares `q * scale` with the values that it stands for.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

import pantile as pt
from pantile.ops._formulas import torch
from pantile.ops._registry import Benchmark, Case, Entry, Function, Input, Refusal, torch_peers
from pantile.ops.quantization import quantize
from pantile.ops.quantization.kernels import LARGEST, LEAST_SCALE, Block

E4M3, ROW, GROUP, SQUARE = pt.float8_e4m3fn, (1, -1), (1, 128), (128, 128)
_LARGEST_BY_NAME = {dtype.name: top for dtype, top in LARGEST.items()}  # torch.compile cannot hash a DType


def _blocked(shape: tuple[int, ...], block: Block) -> list[tuple[int, int]]:
    """The number of blocks and their size, along the last two axes or the only one."""
    sides = zip(shape[-2:], block[-len(shape) :], strict=True)
    return [(1, max(size, 1)) if side < 0 else (-(-size // side), side) for size, side in sides]


def spread(scale: Any, shape: tuple[int, ...], block: Block | None) -> Any:
    """The scale of each element of a tensor with this shape, or what broadcasts to that. For PyTorch or NumPy."""
    for axis, (size, side) in enumerate(zip(shape[::-1], (block or ())[::-1], strict=False)):
        if side > 1:
            scale = scale[(..., np.arange(size) // side, *[slice(None)] * axis)]
    return scale


def reference(x: Any, dtype: pt.DType, block: Block | None = None) -> Any:
    top, size = LARGEST[dtype], np.where(np.isfinite(x), abs(x), 0)
    if block is None:
        peaks = size.max(initial=0)
    else:
        parts = _blocked(x.shape, block)
        batch, ends = x.shape[:-2], zip(parts, x.shape[-2:], strict=True)
        size = np.pad(size, [(0, 0)] * len(batch) + [(0, math.prod(part) - end) for part, end in ends])
        peaks = size.reshape(*batch, *sum(parts, ())).max((-1, -3)[: len(parts)])
    scale = np.asarray(np.maximum(peaks / top, LEAST_SCALE), x.dtype)
    q = np.clip(x * (1 / spread(scale, x.shape, block)), -top, top)
    if x.dtype != np.float64:
        q = (q if dtype.is_float else np.rint(np.nan_to_num(q))).astype(dtype.numpy)
    return q, scale


def baseline(x: Any, dtype: pt.DType, block: Block | None = None) -> Any:
    """For finite values."""
    top, exact = _LARGEST_BY_NAME[dtype.name], x.dtype == torch.float64
    x = x if exact else x.float()
    if block is None:
        scale = ((x.abs().amax() if x.numel() else x.sum()) / top).clamp(min=LEAST_SCALE)
        q = x / scale
    else:
        parts = _blocked(tuple(x.shape), block)
        padding = [each for part, end in zip(parts, x.shape[-2:], strict=True) for each in (math.prod(part) - end, 0)]
        padded = torch.nn.functional.pad(x, padding[::-1]) if any(padding) else x
        blocks = padded.reshape(*x.shape[:-2], *[each for part in parts for each in part])
        within = (-1, -3)[: len(parts)]
        scale = (blocks.abs().amax(within, keepdim=True) / top).clamp(min=LEAST_SCALE)
        q, scale = (blocks / scale).reshape(padded.shape), scale.squeeze(within)
        q = q[..., : x.shape[-2], : x.shape[-1]] if x.ndim > 1 else q[: x.shape[-1]]
    if not exact:
        q = (q if dtype.is_float else q.round()).clamp(-top, top).to(getattr(torch, dtype.name))
    return q, scale


def then_quantized(formula: Function, finish: Function) -> Function:
    """The formula of an operator that takes `quantize` and `block`, from that of one without them."""

    def extended(*tensors: Any, quantize: pt.DType | None = None, block: Block | None = None, **rest: Any) -> Any:
        result = formula(*tensors, **rest)
        if quantize is None:
            return result
        first, *others = result if isinstance(result, tuple) else (result,)
        return (*finish(first, quantize, block), *others)

    return extended


def decode(outputs: Mapping[str, Any], options: Mapping[str, Any]) -> Mapping[str, Any]:
    """Puts `q * scale` in the place of the two."""
    if not (options.get("quantize") or options.get("dtype")):
        return outputs
    (_, q), (_, scale), *others = outputs.items()
    q = q.astype(scale.dtype) if isinstance(q, np.ndarray | np.generic) else q.to(scale.dtype)
    return {"q * scale": q * spread(scale, tuple(q.shape), options.get("block")), **dict(others)}


def _with(case: Case, to: pt.DType, block: Block | None, option: str = "quantize", **rest: Any) -> Case:
    name = f"{case.name}, to {to} by {block or 'tensor'}"
    return replace(case, name=name, options={option: to, "block": block}, gradients=False, **rest)


def fused_cases(shaped: Callable[..., Case]) -> list[Case]:
    return [_with(shaped(5, 576), E4M3, GROUP, quick=True), _with(shaped(2, 3, 200), pt.int8, ROW)]


def large_fused_cases(shaped: Callable[..., Case]) -> list[Case]:
    return [
        _with(shaped(1100, 7168), E4M3, GROUP, quick=True),
        _with(shaped(600, 14336), E4M3, ROW, quick=True),
        _with(shaped(16, 4096), pt.int8, ROW),
        _with(shaped(300, 28672), E4M3, ROW),
        _with(shaped(300, 1000), pt.float8_e5m2, None),
    ]


def fused_refusals(good: Case) -> list[Refusal]:
    return [
        Refusal("quantize", _with(good, pt.float16, ROW)),
        good.refused("quantize", "a block and no dtype", block=ROW),
    ]


def _timed(case: Case, element_bytes: int, quick: bool = False) -> Benchmark:
    return case.timed(2, element_bytes, group="quantize", quick=quick, peers=("PyTorch", "torch.compile"))


def fused_benchmarks(case: Case, element_bytes: int) -> list[Benchmark]:
    return [_timed(_with(case, E4M3, block), element_bytes) for block in (ROW, GROUP)]


def _case(*shape: int, to: pt.DType = E4M3, block: Block | None = GROUP, x: Input | None = None, **rest: Any) -> Case:
    return _with(Case(" x ".join(map(str, shape)) or "a scalar", {"x": x or shape}), to, block, "dtype", **rest)


ENTRIES = [
    Entry(
        quantize,
        reference,
        baseline,
        shaped=_case,
        cases=[
            _case(9, 576, block=ROW, quick=True),
            _case(130, 264, block=SQUARE, to=pt.int8, quick=True),
            _case(70, 500, block=None, to=pt.float8_e5m2, quick=True),
            _case(2, 3, 40, block=None, to=pt.float8_e4m3fnuz, dtype=pt.float32),
            _case(2, 40, 72, block=(-1, 1), to=pt.float8_e5m2fnuz, dtype=pt.float16),
            _case(300, block=(1, 32)),
        ],
        large_cases=[
            *(_case(2100, 7168, block=block, quick=True) for block in (None, ROW, GROUP, SQUARE)),
            _case(150, 70001, block=ROW, to=pt.int8),
            _case(3, 1000, 2048, block=(-1, -1), dtype=pt.float32),
            _case(4096, 1100, block=(128, 1), to=pt.float8_e5m2),
            _case(4096, 1104, block=ROW, to=pt.int8, x=Input((4096, 1104), order=(1, 0))),
        ],
        refusals=[
            Refusal("dtype", _case(2, 8, to=pt.bfloat16)),
            Refusal("block", _case(2, 8, block=(1, 0))),
            Refusal("block", _case(2, 8, block=(128,))),
            Refusal("block", _case(block=ROW)),
        ],
        benchmarks=[
            *(_timed(_case(16384, 4096, block=block), 3, quick=block == GROUP) for block in (ROW, GROUP, SQUARE)),
            _timed(_case(16384, 4096, block=None), 5),
            _timed(_case(8192, 7168, block=ROW, to=pt.int8), 3),
            _timed(_case(16, 7168), 3),
        ],
        peers=torch_peers(baseline),
        decode=decode,
    )
]
