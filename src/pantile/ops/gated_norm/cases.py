"""The formula, test cases and benchmarks of `gated_rms_norm`."""

from __future__ import annotations

import pkgutil
from functools import partial
from typing import Any

import pantile as pt
from pantile.ops._registry import Case, Entry, Function, Input, torch_peers
from pantile.ops.gated_norm import gated_rms_norm
from pantile.ops.gated_norm.formulas import gated_rms_norm as formula


def _mamba() -> Function:
    norm = pkgutil.resolve_name("mamba_ssm.ops.triton.layernorm_gated:rmsnorm_fn")
    return lambda x, gate, weight, **options: norm(x, weight, None, gate, **{"norm_before_gate": False, **options})


def _case(*shape: int, weight: pt.DType | None = None, gate: pt.DType | None = None, **arguments: Any) -> Case:
    inputs = {"x": Input(shape, mean=0.25), "gate": Input(shape, gate), "weight": Input(shape[-1:], weight, 1, 0.5)}
    return Case.of(" x ".join(map(str, shape)), inputs, **arguments)


_after = partial(_case, norm_before_gate=True)
_TIMED = [_case(16384, 8192, group_size=1024), _case(16384, 5120), _case(16384, 8192), _after(16384 * 32, 128)]

ENTRIES = [
    Entry(
        gated_rms_norm,
        formula,
        formula,
        _case,
        [
            _case(5, 576, group_size=192, quick=True),
            _after(2, 19, 128, weight=pt.float32, quick=True),
            _case(2, 19, 100, dtype=pt.float32, gate=pt.bfloat16, eps=1e-3),
            _after(7, 60, dtype=pt.float16, group_size=20, activation="sigmoid"),
            _case(3, 8192),
            Case("9 x 72, no weight", {"x": (9, 72), "gate": (9, 72)}),
        ],
        [_case(2100, 8192, group_size=1024, quick=True), _case(1100, 5120), _case(300, 16384), _after(40000, 128)],
        [
            *_case(4, 64).refusals(gate=(4, 32), weight=(32,), eps=-1.0, group_size=24, activation="swiglu"),
            _case(1, 16392).refused("group_size", "too long a row"),
        ],
        [case.timed(*work) for case in _TIMED for work in ((8, 6, False), (28, 16, True))],
        torch_peers(formula) | {"mamba-ssm": _mamba},
    )
]
