"""References, test cases and benchmarks of the norms."""

from __future__ import annotations

import operator
from functools import partial
from random import Random
from typing import Any

import numpy as np

import pantile as pt
from pantile.ops._formulas import torch
from pantile.ops._registry import Benchmark, Case, Entry, Function, Input, Refusal, liger, quack, torch_peers
from pantile.ops._shapes import long_rows
from pantile.ops.norms import add_rms_norm, layer_norm, rms_norm
from pantile.ops.quantization import cases as quantization


def _mean(x: Any) -> Any:
    return x.sum(-1, keepdims=True) / x.shape[-1]


def rms_reference(x: Any, weight: Any = None, eps: float = 1e-6, weight_offset: float = 0.0) -> Any:
    return x / np.sqrt(_mean(x * x) + eps) * (1 if weight is None else weight + weight_offset)


def add_reference(x: Any, residual: Any, weight: Any = None, eps: float = 1e-6) -> Any:
    return rms_reference(x + residual, weight, eps), x + residual


def layer_reference(x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    return rms_reference(x - _mean(x), weight, eps) + (0 if bias is None else bias)


def rms_baseline(x: Any, weight: Any = None, eps: float = 1e-6, weight_offset: float = 0.0) -> Any:
    if weight is not None and weight.dtype != x.dtype:
        return rms_baseline(x.to(weight.dtype), weight, eps, weight_offset).to(x.dtype)
    return torch.nn.functional.rms_norm(x, x.shape[-1:], weight + weight_offset if weight_offset else weight, eps)


def add_baseline(x: Any, residual: Any, weight: Any = None, eps: float = 1e-6) -> Any:
    total = x + residual
    return rms_baseline(total, weight, eps), total


def layer_baseline(x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    if weight is not None and weight.dtype != x.dtype:
        return layer_baseline(x.to(weight.dtype), weight, bias, eps).to(x.dtype)
    return torch.nn.functional.layer_norm(x, x.shape[-1:], weight, bias, eps)


# Like the other baselines, RMS norm must leave the output's gradient as it is.
_LIGER_RMS = liger("rms_norm:LigerRMSNormFunction", lambda x, weight: (x, weight, 1e-6, 0.0, "llama", False))
_LIGER_ADD = liger(
    "fused_add_rms_norm:LigerFusedAddRMSNormFunction", lambda x, residual, weight: (x, residual, weight, 1e-6)
)
_LIGER_LAYER = liger("layer_norm:LigerLayerNormFunction", lambda x, weight, bias: (x, weight, bias, 1e-5))


def _quack_add(norm: Function, x: Any, residual: Any, weight: Any, **options: Any) -> Any:
    if options:
        raise NotImplementedError("it does not quantise")
    return norm(x, weight, residual=residual, prenorm=True)


def _case(
    names: str, *shape: int, label: str = "", x: Input | None = None, parameters: pt.DType | None = None, **rest: Any
) -> Case:
    inputs = {
        "x": x or Input(shape, mean=0.25),
        "residual": Input(shape),
        "weight": Input(shape[-1:], parameters, mean=1, scale=0.5),
        "bias": Input(shape[-1:], parameters),
    }
    return Case(" x ".join(map(str, shape)) + label, {name: inputs[name] for name in names.split()}, **rest)


def _cases(names: str) -> list[Case]:
    case = partial(_case, names)
    return [
        case(5, 576, quick=True),
        case(2, 19, 100, dtype=pt.float32),
        case(40, 128, dtype=pt.float16),
        case(2, 33000),
        case(3, 8200, dtype=pt.float16),
        case(6, 200, label=", float32 parameters", parameters=pt.float32),
        case(3, 4, 5, 64, label=", permuted", x=Input((3, 4, 5, 64), order=(1, 0, 2, 3))),
        _case(names.replace("weight", "").replace("bias", ""), 9, 72, label=", no parameters"),
    ]


def _large(names: str) -> list[Case]:
    case = partial(_case, names)
    return [
        case(2100, 4096, quick=True),
        case(16, 4096),
        case(1100, 7168),
        case(40000, 128, quick=True),
        case(300, 16384, dtype=pt.float16),
        case(150, 70000),
        case(40, 201088),
        case(20, 70001),
        case(1500, 1000, dtype=pt.float32),
    ]


def _benchmarks(names: str, tensors: int, backward_tensors: int, *shapes: tuple[int, int]) -> list[Benchmark]:
    """The first shape is the headline. The counts are of whole tensors that are read or written."""

    def timed(shape: tuple[int, int], backward: bool) -> Benchmark:
        quick = shape == shapes[0] and (names == "x weight" or not backward)
        moved = 2 * (tensors + backward * backward_tensors)
        return _case(names, *shape).timed(12 if backward else 4, moved, backward, quick=quick)

    return [timed(shape, backward) for shape in shapes for backward in (False, True) if shape[0] > 16 or not backward]


def _drawn(random: Random) -> Benchmark:
    return _case(_RMS, *long_rows(random)).timed(4, 4, peers=("QuACK",))


def _refusals(names: str) -> list[Refusal]:
    good = _case(names, 2, 8)
    wrong = {"residual": (3, 8), "weight": (9,), "bias": (1, 8)}
    return [
        *(good.refused(name, f"a misshapen {name}", **{name: wrong[name]}) for name in names.split()[1:]),
        good.refused("eps", "a negative eps", eps=-1.0),
    ]


_RMS, _ADD, _LAYER = "x weight", "x residual weight", "x weight bias"
_ADD_BASELINE = quantization.then_quantized(add_baseline, quantization.baseline)


def _offset(*shape: int) -> Case:
    return _case(_LAYER, *shape, label=", mean 10,000", x=Input(shape, mean=1e4), dtype=pt.float32)


ENTRIES = [
    Entry(
        rms_norm,
        rms_reference,
        rms_baseline,
        shaped=partial(_case, _RMS),
        cases=[*_cases(_RMS), _case(_RMS, 6, 256, label=", Gemma's form", options={"weight_offset": 1.0, "eps": 0.1})],
        large_cases=_large(_RMS),
        refusals=_refusals(_RMS),
        benchmarks=_benchmarks(_RMS, 2, 3, (16384, 4096), (16, 4096), (8192, 7168), (131072, 128)),
        peers={**torch_peers(rms_baseline), "Liger": _LIGER_RMS, "QuACK": quack("rmsnorm:rmsnorm", operator.call)},
        sweeps={"long-rows": _drawn},
    ),
    Entry(
        add_rms_norm,
        quantization.then_quantized(add_reference, quantization.reference),
        _ADD_BASELINE,
        shaped=partial(_case, _ADD),
        cases=[*_cases(_ADD), *quantization.fused_cases(partial(_case, _ADD))],
        large_cases=[*_large(_ADD), *quantization.large_fused_cases(partial(_case, _ADD))],
        refusals=[*_refusals(_ADD), *quantization.fused_refusals(_case(_ADD, 2, 8))],
        benchmarks=[
            *_benchmarks(_ADD, 4, 4, (16384, 4096), (16, 4096)),
            *quantization.fused_benchmarks(_case(_ADD, 16384, 4096), 7),
        ],
        peers={**torch_peers(_ADD_BASELINE), "Liger": _LIGER_ADD, "QuACK": quack("rmsnorm:rmsnorm", _quack_add)},
        decode=quantization.decode,
    ),
    Entry(
        layer_norm,
        layer_reference,
        layer_baseline,
        shaped=partial(_case, _LAYER),
        cases=[*_cases(_LAYER), _offset(40, 200)],
        large_cases=[*_large(_LAYER), _offset(64, 40000)],
        refusals=_refusals(_LAYER),
        benchmarks=_benchmarks(_LAYER, 2, 3, (16384, 4096), (65536, 768)),
        peers={**torch_peers(layer_baseline), "Liger": _LIGER_LAYER},
    ),
]
