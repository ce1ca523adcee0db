"""References, test cases and benchmarks of `causal_conv1d`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import pantile as pt
from pantile.ops._formulas import activate, cast_like, library_of, torch
from pantile.ops._registry import Benchmark, Case, Entry, Function, Input, Refusal, listed, torch_peers, without_none
from pantile.ops.short_convolution import ACTIVATIONS, causal_conv1d


def _by_sequence(dense: Function, x: Any, taps: int, **options: Any) -> Any:
    """`dense(x, state)` gives the output and the final state of a batch."""
    xp, state, starts = library_of(x), options.get("initial_state"), options.get("cu_seqlens")
    shape = len(x) if starts is None else len(starts) - 1, x.shape[2], taps
    state = xp.zeros(shape, dtype=x.dtype, device=x.device) if state is None else cast_like(state, x)
    if starts is None:
        y, final = dense(x, state)
    else:
        offsets = starts.tolist()
        parts = [dense(x[:, a:b], state[n : n + 1]) for n, (a, b) in enumerate(itertools.pairwise(offsets))]
        before, after = xp.zeros_like(x[:, : offsets[0]]), xp.zeros_like(x[:, offsets[-1] :])
        y = xp.concatenate([before, *(y for y, _ in parts), after], 1)
        final = xp.concatenate([final for _, final in parts], 0)
    return (y, final) if options.get("output_final_state") else y


def reference(x: Any, weight: Any, bias: Any = None, activation: str | None = None, **options: Any) -> Any:
    taps = weight.shape[1]

    def dense(x: Any, state: Any) -> tuple[Any, Any]:
        inputs = np.concatenate([state.swapaxes(1, 2), x], 1)
        y = sum(inputs[:, tap + 1 : tap + 1 + x.shape[1]] * weight[:, tap] for tap in range(taps))
        y = y if bias is None else y + bias
        return activate(y, activation and ACTIVATIONS[activation]), inputs[:, -taps:].swapaxes(1, 2)

    return _by_sequence(dense, x, taps, **options)


def baseline(x: Any, weight: Any, bias: Any = None, activation: str | None = None, **options: Any) -> Any:
    (channels, taps), name = weight.shape, activation and ACTIVATIONS[activation]
    filters, shift = weight[:, None].to(x.dtype), None if bias is None else bias.to(x.dtype)

    def dense(x: Any, state: Any) -> tuple[Any, Any]:
        inputs = torch.cat([state, x.mT], 2)
        if not channels:  # which conv1d refuses
            return x + filters.sum() + state.sum() + (0 if shift is None else shift.sum()), state
        y = torch.nn.functional.conv1d(inputs, filters, shift, groups=channels)
        return activate(y[..., 1:], name).mT, inputs[..., -taps:]

    if x.numel() and not ("initial_state" in options or "cu_seqlens" in options or options.get("output_final_state")):
        y = torch.nn.functional.conv1d(x.mT, filters, shift, padding=taps - 1, groups=channels)
        return activate(y[..., : x.shape[1]], name).mT
    return _by_sequence(dense, x, taps, **options)


def _case(
    shape: tuple[int, int, int],
    taps: int = 4,
    activation: str | None = "silu",
    *,
    bias: bool = True,
    carried: bool = False,
    offsets: Sequence[int] | None = None,
    **rest: Any,
) -> Case:
    channels, count = shape[2], shape[0] if offsets is None else len(offsets) - 1
    inputs = {"x": Input(shape), "weight": Input((channels, taps), scale=max(taps, 1) ** -0.5)}
    inputs |= {"bias": Input((channels,))} if bias else {}
    inputs |= {"initial_state": Input((count, channels, taps))} if carried else {}
    inputs |= {} if offsets is None else {"cu_seqlens": listed(offsets, rest.pop("index", pt.int32))}
    name = f"{' x '.join(map(str, shape))}, {taps} taps" + f", {activation}" * bool(activation)
    name += ", with states" * carried + f", {count} packed" * (offsets is not None)
    return Case(name, inputs, {"activation": activation, "output_final_state": carried}, **rest)


def _timed(case: Case, backward: bool = False, **rest: Any) -> Benchmark:
    sizes = {name: math.prod(spec.shape) for name, spec in case.specs.items()}
    moved = sizes["x"] * (5 if backward else 2) + sizes["weight"] + 2 * sizes.get("initial_state", 0)
    flops = 2 * case.specs["weight"].shape[1] * sizes["x"] * (3 if backward else 1)
    return Benchmark(case, flops, moved * case.dtype.bytes, backward, **rest)


_SMALL = _case((2, 3, 8))
_VARLEN = _case((1, 9, 8), offsets=[0, 4, 9])
_WIDE: dict[str, Any] = {"weight": Input((24, 4), pt.float32, scale=0.5), "bias": Input((24,), pt.float32)}

ENTRIES = [
    Entry(
        without_none(causal_conv1d),
        reference,
        baseline,
        shaped=lambda rows, columns: _case((rows, 6, columns), carried=True),
        tile=(2, 16),
        cases=[
            _case((2, 150, 40), quick=True),
            _case((1, 180, 16), carried=True, offsets=[2, 2, 3, 6, 6, 10, 15, 146, 177, 177], quick=True),
            _case((3, 1, 1040), carried=True, bias=False, activation="swish"),
            _case((2, 0, 8), carried=True),
            _case((1, 131, 9), 3, None, carried=True, dtype=pt.float32),
            _case((1, 20, 8), 2, offsets=[0, 0, 1, 20], index=pt.int64).variant("final", output_final_state=True),
            _case((2, 19, 8), 1, "relu", carried=True, dtype=pt.float16),
            _case((1, 70, 8), 11, "tanh", carried=True, offsets=[0, 5, 70]),
            _case((2, 5, 24), activation="gelu").variant("float32 parameters", **_WIDE),
        ],
        large_cases=[
            _case((4, 2051, 4104), quick=True),
            _case((1, 9000, 8192), carried=True, offsets=[0, 1, 1, 4097, 4100, 8990], quick=True),
            _case((256, 1, 8192), carried=True),
            _case((2, 700, 520), 32, "gelu_tanh", carried=True, dtype=pt.float32),
        ],
        refusals=[
            Refusal("x", _SMALL.variant("no batch", x=(3, 8))),
            Refusal("x", _VARLEN.variant("in a batch", x=(2, 9, 8))),
            Refusal("weight", _SMALL.variant("Conv1d's weight", weight=(8, 1, 4))),
            Refusal("weight", _SMALL.variant("too few channels", weight=(4, 8))),
            Refusal("weight", _case((2, 3, 8), 0)),
            Refusal("weight", _case((2, 3, 8), 33)),
            Refusal("bias", _SMALL.variant("a short bias", bias=(4,))),
            Refusal("activation", _SMALL.variant("an unknown activation", activation="mish")),
            Refusal("initial_state", _SMALL.variant("a short state", initial_state=Input((2, 8, 3)))),
            Refusal("initial_state", _VARLEN.variant("one state", initial_state=Input((1, 8, 4)))),
            Refusal("cu_seqlens", _VARLEN.variant("floating offsets", cu_seqlens=(3,))),
            Refusal("cu_seqlens", _VARLEN.variant("no offsets", cu_seqlens=Input((0,), pt.int32))),
        ],
        benchmarks=[
            _timed(_case((4, 4096, 8192), bias=False), quick=True),
            _timed(_case((4, 4096, 8192), bias=False), backward=True),
            _timed(_case((8, 2048, 2048))),
            _timed(_case((256, 1, 8192), bias=False, carried=True)),
        ],
        peers=torch_peers(baseline),
        program_per_row=True,
    )
]
