"""The reference, test cases and benchmarks of `conv2d`."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import pantile as pt
from pantile.ops._formulas import torch
from pantile.ops._registry import Benchmark, Case, Entry, Function, Input
from pantile.ops.convolution import conv2d, is_channels_last

LAST = (0, 2, 3, 1)


def _pair(value: Any) -> tuple[int, int]:
    return (value, value) if isinstance(value, int) else tuple(value)


def conv2d_reference(
    x: Any, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> Any:
    if x.ndim == 3:
        return conv2d_reference(x[None], weight, bias, stride, padding, dilation, groups)[0]
    (down, across), (skip_rows, skip_columns) = _pair(stride), _pair(dilation)
    reach = skip_rows * (weight.shape[2] - 1) + 1, skip_columns * (weight.shape[3] - 1) + 1
    if padding == "same":
        ends = [((size - 1) // 2, size // 2) for size in reach]
    else:
        ends = [(amount, amount) for amount in _pair(0 if padding == "valid" else padding)]
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (0, 0), *ends]), reach, (2, 3))
    windows = windows[:, :, ::down, ::across, ::skip_rows, ::skip_columns]
    parts = zip(np.split(windows, groups, 1), np.split(weight, groups), strict=True)
    y = np.concatenate([np.einsum("bcpqrs,ocrs->bopq", *part, optimize=True) for part in parts], 1)
    return y if bias is None else y + bias[:, None, None]


def conv2d_baseline(x: Any, weight: Any, bias: Any = None, **options: Any) -> Any:
    """Channels first: PyTorch keeps the first algorithm that it picks for a layout, and the peer must search."""
    functional = torch.nn.functional
    if not weight.numel():  # PyTorch needs channels, so it gets one more of each
        wider = functional.pad(x, (0, 0, 0, 0, 0, 1)), functional.pad(weight, (0, 0, 0, 0, 0, 1, 0, 1))
        return functional.conv2d(*wider, None if bias is None else functional.pad(bias, (0, 1)), **options)[:, :-1]
    y = functional.conv2d(x.contiguous(), weight.contiguous(), bias, **options)
    return y.contiguous(memory_format=torch.channels_last) if is_channels_last(x) else y


def _cudnn() -> Function:
    torch.backends.cudnn.benchmark = True
    return lambda x, weight, bias=None, **options: torch.nn.functional.conv2d(x, weight, bias, **options)


def _case(
    x: tuple[int, ...],
    outputs: int,
    taps: int | tuple[int, int],
    *,
    bias: bool = False,
    last: bool = True,
    dtype: pt.DType = pt.bfloat16,
    quick: bool = False,
    **options: Any,
) -> Case:
    filters, order = (outputs, x[-3] // options.get("groups", 1), *_pair(taps)), LAST if last else None
    scale = max(math.prod(filters[1:]), 1) ** -0.5
    inputs = {"x": Input(x, order=order), "weight": Input(filters, scale=scale, order=order)}
    words = [f"{' x '.join(map(str, x))} to {outputs}", "{}x{}".format(*filters[2:])]
    words += [f"{name} {value}" for name, value in options.items()] + ["bias"] * bias + ["channels first"] * (not last)
    return Case(", ".join(words), inputs | ({"bias": Input((outputs,))} if bias else {}), options, dtype, quick)


def _timed(case: Case, group: str, backward: bool = False, quick: bool = False) -> Benchmark:
    x, weight = (spec.shape for spec in case.specs.values())
    positions = x[0] * math.prod(-(-size // case.options.get("stride", 1)) for size in x[2:])
    gemms = 3 if backward else 1
    flops = 2 * positions * math.prod(weight) * gemms
    moved = (math.prod(x) + math.prod(weight) + positions * weight[0]) * case.dtype.bytes * gemms
    return Benchmark(case, flops, moved, backward, group, "compute" if flops > 200 * moved else "memory", quick)


_DENSE = [
    _case((128, 256, 14, 14), 256, 3, padding=1),
    _case((16, 320, 64, 64), 320, 3, padding=1),
    _case((64, 64, 56, 56), 64, 3, padding=1),
    _case((64, 128, 56, 56), 128, 3, stride=2, padding=1),
    _case((64, 512, 28, 28), 128, 1),
]
_THIN = [_case((64, 3, 224, 224), 64, 7, stride=2, padding=3), _case((64, 192, 28, 28), 192, 3, padding=1, groups=192)]
_refused = Case("good", {"x": (1, 4, 5, 5), "weight": (6, 4, 3, 3)}).refused

_CONV2D = Entry(
    conv2d,
    conv2d_reference,
    conv2d_baseline,
    shaped=lambda rows, columns: _case((rows, columns, 2, 3), columns, (1, 2), bias=True, last=False, padding=(0, 1)),
    tile=(8, 16),
    cases=[
        _case((3, 72, 7, 9), 40, 3, bias=True, padding=1, quick=True),
        _case((2, 24, 9, 8), 16, (3, 2), stride=(2, 3), padding=(1, 2), dtype=pt.float16),
        _case((2, 3, 12, 14), 16, (3, 5), stride=2, padding=2, quick=True),
        _case((2, 24, 6, 7), 24, 3, bias=True, padding=1, groups=24, quick=True),
        _case((2, 32, 5, 5), 16, 2, padding="same", dilation=(1, 2), groups=2),
        _case((18, 5, 6), 10, 1, bias=True, last=False, dtype=pt.float32),
    ],
    large_cases=[
        _case((32, 256, 14, 14), 256, 3, padding=1, quick=True),
        _case((8, 320, 64, 64), 320, 3, bias=True, padding=1, dtype=pt.float16),
        _case((16, 64, 56, 56), 64, 3, padding=1),
        _case((16, 128, 57, 55), 256, 3, stride=2, padding=1, quick=True),
        _case((16, 256, 28, 28), 512, 1, stride=2),
        _case((16, 520, 28, 28), 136, 1, bias=True),
        _case((8, 3, 224, 224), 64, 7, stride=2, padding=3, last=False),
        _case((4, 3, 224, 224), 768, 16, bias=True, stride=16),
        _case((8, 96, 56, 56), 96, 7, bias=True, padding=3, groups=96),
        _case((8, 40, 57, 57), 80, 5, stride=2, padding=2, groups=40, last=False),
        _case((8, 128, 28, 28), 128, 3, padding=1, groups=32),
        _case((8, 100, 30, 30), 130, 3, padding=2, dilation=2, dtype=pt.float32),
    ],
    refusals=[
        _refused("x", "two dimensions", x=(4, 5)),
        _refused("weight", "three dimensions", weight=(6, 4, 3)),
        _refused("weight", "channels that differ", weight=(6, 3, 3, 3)),
        _refused("weight", "no taps", weight=(6, 4, 0, 3)),
        _refused("weight", "taps that reach past the image", dilation=3),
        _refused("bias", "a misshapen bias", bias=Input((4,))),
        _refused("groups", "groups that do not divide", weight=(6, 1, 3, 3), groups=4),
        _refused("groups", "no groups", groups=0),
        _refused("stride", "a stride of 0", stride=0),
        _refused("stride", "a fractional stride", stride=1.5),
        _refused("dilation", "three dilations", dilation=(1, 1, 1)),
        _refused("padding", "negative padding", padding=(1, -1)),
        _refused("padding", "an unknown padding", padding="full"),
        _refused("padding", "the same size with a stride", padding="same", stride=2),
    ],
    benchmarks=[
        *(_timed(case, "conv", quick=case is _DENSE[0]) for case in _DENSE),
        *(_timed(case, "conv with backward", backward=True) for case in _DENSE),
        *(_timed(case, "thin conv") for case in _THIN),
    ],
    peers={"cuDNN": _cudnn},
)

ENTRIES = [_CONV2D]
