"""References, test cases and benchmarks of the operators that work element by element."""

from __future__ import annotations

from functools import partial
from typing import Any

import pantile as pt
from pantile.ops._formulas import activate
from pantile.ops._registry import Benchmark, Case, Entry, Input, Refusal, liger, torch_peers
from pantile.ops.elementwise import add, gelu_mul, silu_mul
from pantile.ops.quantization import cases as quantization


def plus(a: Any, b: Any) -> Any:
    return a + b


def silu_formula(gate: Any, up: Any) -> Any:
    return activate(gate, "silu") * up


def gelu_formula(gate: Any, up: Any, approximate: str = "none") -> Any:
    return activate(gate, "gelu" if approximate == "none" else "gelu_tanh") * up


def _tanh_form(gate: Any, up: Any, approximate: str = "none") -> tuple[Any, Any]:
    if approximate != "tanh":
        raise NotImplementedError("Liger has only the tanh form")
    return gate, up


def _pair(names: str, *shape: int, label: str = "", **rest: Any) -> Case:
    return Case(" x ".join(map(str, shape)) + label, dict.fromkeys(names.split(), shape), **rest)


def _timed(case: Case, tensors: int, backward_tensors: int, quick: bool = False) -> list[Benchmark]:
    forward, both = tensors * case.dtype.bytes, (tensors + backward_tensors) * case.dtype.bytes
    return [case.timed(1, forward, quick=quick), case.timed(3, both, backward=True)]


_added, _gated = partial(_pair, "a b"), partial(_pair, "gate up")
_halves = partial(_gated, label=", halves", fused=("gate", "up"))

_ADD = Entry(
    add,
    plus,
    plus,
    shaped=_added,
    cases=[
        _added(5000, dtype=pt.float32, quick=True),
        Case("broadcast both ways", {"a": (3, 1, 40), "b": (5, 1)}, dtype=pt.float16, quick=True),
        Case("broadcast on two axes", {"a": (4, 3, 5, 8), "b": (3, 1, 8)}),
        Case("mixed dtypes", {"a": (7, 33), "b": Input((33,), pt.float32)}),
        Case("a scalar", {"a": (7, 33), "b": Input((), pt.float32)}),
        Case("two scalars", {"a": (), "b": ()}),
        Case("one operand permuted", {"a": Input((3, 70, 66), order=(0, 2, 1)), "b": (3, 70, 66)}),
    ],
    large_cases=[_added(10**7 + 1, dtype=pt.float32, quick=True), Case("a bias", {"a": (9000, 520), "b": (520,)})],
    refusals=[Refusal("b", Case("shapes that do not broadcast", {"a": (2, 3), "b": (2, 4)}))],
    benchmarks=[*_timed(_added(10**7, dtype=pt.float32), 3, 0, quick=True), *_timed(_added(16384, 4096), 3, 0)],
    peers=torch_peers(plus),
)

_GATED_CASES = [
    _halves(5, 1096, quick=True),
    _gated(2, 3, 171, dtype=pt.float32),
    _gated(3000, dtype=pt.float16),
    Case("far from zero", {"gate": Input((9, 256), scale=100), "up": (9, 256)}),
]
_GATED_LARGE = [_halves(600, 14336, quick=True), _gated(1031, 2048, dtype=pt.float32)]
_GATED_REFUSALS = [
    Refusal("up", Case("shapes that differ", {"gate": (2, 8), "up": (2, 9)})),
    Refusal("up", Case("dtypes that differ", {"gate": (2, 8), "up": Input((2, 8), pt.float16)})),
]
_TANH: dict[str, Any] = {"label": ", tanh", "options": {"approximate": "tanh"}}

_SILU_BASELINE = quantization.then_quantized(silu_formula, quantization.baseline)
_SILU_MUL = Entry(
    silu_mul,
    quantization.then_quantized(silu_formula, quantization.reference),
    _SILU_BASELINE,
    shaped=_gated,
    cases=[*_GATED_CASES, *quantization.fused_cases(partial(_gated, fused=("gate", "up")))],
    large_cases=[*_GATED_LARGE, *quantization.large_fused_cases(_gated)],
    refusals=[*_GATED_REFUSALS, *quantization.fused_refusals(_gated(2, 8))],
    benchmarks=[
        *_timed(_gated(8192, 14336), 3, 5, quick=True),
        *_timed(_halves(4096, 11008), 3, 5),
        _timed(_gated(16, 14336), 3, 5)[0],
        *quantization.fused_benchmarks(_gated(8192, 14336), 5),
    ],
    peers={**torch_peers(_SILU_BASELINE), "Liger": liger("swiglu:LigerSiLUMulFunction", lambda gate, up: (gate, up))},
    decode=quantization.decode,
)

_GELU_MUL = Entry(
    gelu_mul,
    gelu_formula,
    gelu_formula,
    shaped=_gated,
    cases=[
        *_GATED_CASES,
        _gated(7, 300, **_TANH, quick=True),
        _gated(7, 300, **_TANH, dtype=pt.float32),
        Case("far from zero, tanh", {"gate": Input((9, 256), scale=100), "up": (9, 256)}, {"approximate": "tanh"}),
    ],
    large_cases=_GATED_LARGE,
    refusals=[
        *_GATED_REFUSALS,
        Refusal("approximate", _gated(2, 8, label=", unknown form", options={"approximate": "x"})),
    ],
    benchmarks=[*_timed(_gated(8192, 14336), 3, 5, quick=True), *_timed(_gated(8192, 14336, **_TANH), 3, 5)],
    peers={**torch_peers(gelu_formula), "Liger": liger("geglu:LigerGELUMulFunction", _tanh_form)},
)

ENTRIES = [_ADD, _SILU_MUL, _GELU_MUL]
