"""Test cases and benchmarks of the linear attention operators."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from random import Random
from typing import Any

import numpy as np

import pantile as pt
from pantile.ops._registry import Benchmark, Case, Entry, Function, Input, Refusal, cycle, listed, without_none
from pantile.ops._shapes import log_uniform
from pantile.ops.linear_attention import formulas, gated_delta_rule, gla, peers, simple_gla

BF16, F16, F32 = pt.bfloat16, pt.float16, pt.float32
Edit = Callable[[Any], None]


def _single(x: Any) -> Any:
    return x.astype(np.float32) if isinstance(x, np.ndarray) else x.float()


def _log_sigmoid(x: Any) -> Any:
    return -np.logaddexp(0, -_single(x)) if isinstance(x, np.ndarray) else x.float().sigmoid().log()


def _decay(strength: float, resets: bool = False) -> Edit:
    """Gates of about -0.8 times `strength`. With `resets`, one in 44 is -inf, and one in six is 0."""

    def edit(x: Any) -> None:
        drawn = _single(x) * 1
        x[...] = _log_sigmoid(x) * strength
        if resets:
            x[drawn < -2] = -math.inf
            x[drawn > 1] = 0

    return edit


def _sigmoid(x: Any) -> None:
    x[...] = math.e ** _log_sigmoid(x)


def _unit(x: Any) -> None:
    wide = _single(x)
    x[...] = wide / (wide * wide).sum(-1)[..., None] ** 0.5


def _correlated(x: Any) -> None:
    """Unit keys whose cosines are about 0.9."""
    x[...] = _single(x) + 3 * _single(x[:, :1])
    _unit(x)


def _repeated(x: Any) -> None:
    """Three unit keys, in runs of five tokens."""
    _unit(x)
    x[...] = x[:, [token // 5 % 3 for token in range(x.shape[1])]]


def _single_key(x: Any) -> None:
    _unit(x)
    x[...] = x[:, :1] * 1


_GATES = {
    "slow decay": _decay(1 / 16),  # a state still matters several chunks later
    "fast decay": _decay(1),
    "steep decay": _decay(30),  # the exponential of a chunk's sum, negated, overflows
    "faint decay": cycle(-0.001),
    "no decay": cycle(0),
    "total decay": cycle(-math.inf),
    "resets": _decay(1 / 16, resets=True),
}
_KEYS = {"unit": _unit, "correlated": _correlated, "repeated": _repeated, "equal": _single_key}


def _case(
    gate_axes: int,
    tokens: tuple[int, int] | list[int],
    heads: int = 2,
    sizes: tuple[int, int] = (64, 64),
    gates: str | None = "slow decay",
    *,
    gate_dtype: pt.DType | None = None,
    group: int = 1,
    padding: tuple[int, int] = (0, 0),
    index: pt.DType = pt.int32,
    initial: bool = False,
    final: bool = False,
    **arguments: Any,
) -> Case:
    """`tokens` is a batch and a length, or a list of varlen lengths, with `padding` tokens before and after them.

    `gate_axes` is the rank of `g`.
    """
    if isinstance(tokens, list):
        count, rows, name = len(tokens), (1, sum(tokens) + sum(padding)), f"{len(tokens)} packed in {sum(tokens)}"
    else:
        count, rows, name = tokens[0], tokens, f"{tokens[0]} x {tokens[1]}"
    keys = (*rows, heads, sizes[0])
    inputs = {"q": Input(keys), "k": Input(keys), "v": Input((*rows, heads * group, sizes[1]))}
    if gates:
        inputs["g"] = Input((*rows, heads * group, sizes[0])[:gate_axes], gate_dtype, edit=_GATES[gates])
    last: dict[str, Any] = {"output_final_state": True} if final else {}
    if initial:
        last["initial_state"] = Input((count, heads * group, *sizes), F32)
    if isinstance(tokens, list):
        last["cu_seqlens"] = listed([*accumulate(tokens, initial=padding[0])], index)
    words = [
        f"{name} x {heads}{f'/{heads * group}' if group > 1 else ''} x {sizes[0]}"
        + (f"/{sizes[1]}" if sizes[0] != sizes[1] else ""),
        gates and f"{gates}{f' in {gate_dtype}' if gate_dtype else ''}",
        any(padding) and "padded",
        initial and "initial state",
        final and "final state",
    ]
    return Case.of(", ".join(word for word in words if word), inputs, **arguments).given(**last)


_gla, _simple = partial(_case, 4), partial(_case, 3)


def _delta(
    *shape: Any,
    keys: str = "unit",
    beta_dtype: pt.DType | None = None,
    rate: float | None = None,
    gate_axes: int = 3,
    raw: bool = False,
    **arguments: Any,
) -> Case:
    """Keys have length 1, unless `l2norm` sees to that. Beta is `rate`, or else near 1 where they are alike.

    With `raw`, the gates come from `A_log` and `dt_bias`, and range from faint to steep.
    """
    case = _case(gate_axes, *shape, **arguments)
    q, k, v, g, *_ = case.specs.values()
    if not arguments.get("l2norm") or keys != "unit":
        q, k = replace(q, edit=_unit), replace(k, edit=_KEYS[keys])
    beta = Input(g.shape[:3], beta_dtype, mean=0 if keys == "unit" else 5, edit=cycle(rate) if rate else _sigmoid)
    inputs = {"q": q, "k": k, "v": v, "g": g, "beta": beta}
    if raw:
        inputs["g"] = replace(g, edit=None)
        inputs |= {"A_log": Input(g.shape[2:3], F32), "dt_bias": Input(g.shape[2:], F32, mean=-2, scale=2)}
    inputs |= {name: x for name, x in case.specs.items() if name not in inputs}
    name = case.name + ("" if keys == "unit" else f", {keys} keys") + (f", beta {rate}" if rate else "")
    name = "KDA " * (gate_axes == 4) + (name.replace("slow decay", "gates from A_log") if raw else name)
    return replace(case, name=name, inputs=inputs)


_kda = partial(_delta, gate_axes=4)


_STATES: dict[str, Any] = {"initial": True, "final": True}


def _small(make: Callable[..., Case]) -> list[Case]:
    return [
        make((2, 150), 1, quick=True, **_STATES),
        make([70, 0, 1, 64, 0], 2, (32, 32), "resets", padding=(3, 5), quick=True, **_STATES),
        make((3, 1), 2, (128, 128), quick=True, **_STATES),
        make((1, 130), 1, (128, 128), "fast decay", gate_dtype=F32),
        make((1, 200), 1, (32, 32), "no decay", final=True),
        make((1, 70), 2, (32, 32), "total decay", **_STATES),
        make((1, 100), 1, (32, 64), "steep decay", gate_dtype=F32, initial=True),
        make((2, 77), 3, (72, 40), "resets", dtype=F16, gate_dtype=BF16, scale=0.3, **_STATES),
        make((1, 70), 3, (256, 256), gate_dtype=F16, **_STATES),
        make((1, 66), 1, (8, 256), final=True),
        make((1, 66), 1, (200, 8), initial=True),
        make((2, 50), 2, (24, 56), "resets", dtype=F32, scale=-0.2, **_STATES),
        make([0, 33, 40], 1, dtype=F32, gate_dtype=BF16, index=pt.int64, final=True),
        make([1, 0, 9, 2, 1], 2, (40, 24), "resets", padding=(1, 2), **_STATES),
        make((2, 4), 1, (256, 256), dtype=F32, final=True),
        make((2, 3), 2, (32, 72), "total decay", dtype=F16, initial=True),
    ]


def _large(make: Callable[..., Case]) -> list[Case]:
    return [
        make((4, 1100), 16, (128, 128), quick=True, **_STATES),
        make((1, 5000), 2, (128, 128), "resets", gate_dtype=F32, final=True),
        make([1500, 0, 1, 63, 700, 65, 0], 8, (128, 128), padding=(7, 100), quick=True, **_STATES),
        make((2, 700), 4, (256, 256), dtype=F16, **_STATES),
        make((40, 520), 8, (64, 128), "fast decay"),
        make((2, 600), 4, (128, 128), dtype=F32, **_STATES),
        make((1, 2000), 3, (96, 192), "no decay", final=True),
        make([9000, 100], 2, (96, 64), "no decay", padding=(5, 5), **_STATES),
        make((70, 2), 16, (128, 128), **_STATES),
    ]


def _refusals(make: Callable[..., Case], **own: Input) -> list[Refusal]:
    case = make((2, 20), 2, (32, 32), initial=True)
    gates, state = (2, 19, *case.specs["g"].shape[2:]), Input((3, 2, 32, 32), F32)
    return [
        *case.refusals(q=(2, 20, 64), k=(2, 20, 2, 64), v=(2, 20, 3, 32), g=gates, initial_state=state, **own),
        *make([8, 12]).refusals(cu_seqlens=listed([0, 8, 20], F32)),
        case.refused("cu_seqlens", "a varlen batch", cu_seqlens=listed([0, 8, 20])),
        make((1, 20), 2, (12, 32)).refused("q", "keys of size 12"),
        make((1, 20), 2, (32, 264)).refused("v", "values of size 264"),
    ]


_UNEVEN = [1873, 4090, 211, 1029, 2950, 640, 97, 1502, 2211, 388, 1100, 293]


def _timed(case: Case, gemms: int, backward: bool, **rest: Any) -> Benchmark:
    moved = {name: math.prod(x.shape) * (x.dtype or case.dtype).bytes for name, x in case.specs.items()}
    read, written = sum(moved.values()), moved["v"]
    flops = 2 * gemms * 128 * math.prod(case.specs["v"].shape)
    if backward:
        return Benchmark(case, 3 * flops, 3 * read + 2 * written, True, "linear attention with backward", **rest)
    return Benchmark(case, flops, read + written, group="linear attention", **rest)


def _drawn(random: Random) -> Benchmark:
    """The heads are those of Qwen3-Next, or a quarter of them as under tensor parallelism, or ungrouped."""
    length, (heads, group) = log_uniform(random, 1024, 32768), random.choice([(16, 2), (4, 2), (16, 1)])
    tokens, gates = (log_uniform(random, 1, 32768 // length), length), random.choice(["slow decay", "fast decay"])
    case = _delta(tokens, heads, (128, 128), gates, group=group, gate_dtype=F32, beta_dtype=F32)
    return _timed(case, 3, random.random() < 1 / 2, peers=("FlashQLA",))


def _benchmarks(make: Callable[..., Case], delta: bool) -> list[Benchmark]:
    """Gates have the dtypes that fla's layers give them. A token takes two K x V GEMMs, or three with delta."""
    gemms, gate_dtype = (3, F32) if delta else (2, None)

    def timed(tokens: tuple[int, int] | list[int], backward: bool) -> Benchmark:
        case = make(tokens, 16, (128, 128), "fast decay", gate_dtype=gate_dtype)
        quick, baselines = tokens == (4, 4096) and not backward, ("fla", "FlashQLA") if delta and not backward else None
        return _timed(case, gemms, backward, quick=quick, peers=baselines)

    shapes: list[tuple[int, int] | list[int]] = [(4, 4096), (1, 32768), _UNEVEN]
    decoding = _STATES | ({"l2norm": True} if delta else {})
    step, state = make((256, 1), 16, (128, 128), "fast decay", gate_dtype=gate_dtype, **decoding), 256 * 16 * 128 * 128
    return [
        *(timed(tokens, backward) for backward in (False, True) for tokens in shapes),
        Benchmark(step, 2 * gemms * state, 2 * F32.bytes * state, group="linear decode", peers=("fla",)),
    ]


def _kda_benchmarks() -> list[Benchmark]:
    """With the heads of Kimi Linear, or half of them. Its raw gates are steep in some channels of most heads."""
    given = partial(_kda, sizes=(128, 128), gates="fast decay", gate_dtype=F32, l2norm=True)
    shapes = (4, 4096), (1, 32768), _UNEVEN
    cases = [*(given(tokens, 16) for tokens in shapes), _kda((2, 4096), 32, (128, 128), l2norm=True, raw=True)]
    step, state, fla = given((256, 1), 16, **_STATES), 256 * 16 * 128 * 128, ("fla", "fla keeping states")
    return [
        *(_timed(case, 3, backward, peers=fla[: 1 + backward]) for backward in (False, True) for case in cases),
        Benchmark(step, 6 * state, 2 * F32.bytes * state, group="linear decode", peers=fla[:1]),
    ]


def _entry(
    function: Function, make: Callable[..., Case], small: Sequence[Case] = (), large: Sequence[Case] = (), **rest: Any
) -> Entry:
    """The cases that the three operators share, and then the operator's own."""
    name, delta = function.__name__, make is _delta
    formula, normalised = without_none(getattr(formulas, name)), {"l2norm": True} if delta else {}

    def shaped(rows: int, columns: int) -> Case:
        """A very large batch gets the smallest state, of which the formula keeps several for each token."""
        heads, sizes = (2, (32, 32)) if rows < 1000 else (1, (8, 8))
        return make((rows, columns), heads, sizes, **_STATES, **normalised)

    cases = [*_small(make), *small], [*_large(make), *large]
    entry = Entry(without_none(function), formula, formula, shaped, *cases, tile=(2, 64), rounds=True, **rest)
    benchmarks = _benchmarks(make, delta) + (_kda_benchmarks() if delta else [])
    return replace(entry, benchmarks=benchmarks, peers=peers.BASELINES[name], program_per_row=True)


_GAMMA = listed([-0.02, 0.0, -math.inf, -1.5], F32)

_BY_CHANNEL = [
    _kda((2, 100), 1, quick=True, final=True),
    _kda([70, 0, 1, 64, 0], 2, (32, 32), "resets", padding=(3, 5), **_STATES),
    _kda((3, 1), 2, (128, 128), group=2, l2norm=True, raw=True, **_STATES),
    _kda((1, 130), 1, (128, 128), "fast decay", gate_dtype=F32),
    _kda((1, 100), 1, (32, 64), "steep decay", final=True),
    _kda((1, 100), 1, (32, 64), "steep decay", gate_dtype=F32, initial=True),
    _kda((1, 100), 1, (32, 64), "steep decay", gate_dtype=F32),
    _kda((1, 70), 2, (32, 32), "total decay", **_STATES),
    _kda((1, 77), 3, (72, 40), "resets", dtype=F16, gate_dtype=BF16, l2norm=True, scale=0.3, **_STATES),
    _kda((1, 66), 1, (256, 256), gate_dtype=F16, final=True),
    _kda([66, 0, 20], 2, (40, 24), group=3, l2norm=True, raw=True, padding=(2, 3), final=True),
    _kda([20, 13], 2, (24, 56), group=2, l2norm=True, raw=True, dtype=F32, padding=(1, 2), **_STATES),
    _kda((1, 150), 1, keys="correlated", gate_dtype=F32, **_STATES),
    _kda((1, 130), 1, (32, 32), "faint decay", keys="equal", rate=1.95, **_STATES),
    _kda((1, 100), 1, (32, 32), "faint decay", keys="equal", rate=0.99, dtype=F16),
]

ENTRIES = [
    _entry(gla, _gla, refusals=_refusals(_gla)),
    _entry(
        simple_gla,
        _simple,
        small=[
            _simple((2, 100), 4, (32, 32), None, g_gamma=_GAMMA, **_STATES),
            _simple([70, 0, 9], 2, (32, 32), None, g_gamma=Input((2,), edit=_decay(1 / 16)), padding=(2, 3)),
            _simple((2, 2), 4, (32, 32), None, g_gamma=_GAMMA, **_STATES),
            _simple((1, 140), 2, (64, 32), None, final=True),
            _simple((2, 1), 2, (32, 32), None, **_STATES),
        ],
        large=[
            _simple((2, 3000), 4, (128, 128), None, g_gamma=_GAMMA, **_STATES),
            _simple((2, 1000), 4, (128, 128), None),
        ],
        refusals=[
            *_refusals(_simple, g_gamma=Input((2,), F32)),
            _simple((1, 20), gates=None, g_gamma=_GAMMA).refused("g_gamma", "too many decays"),
        ],
    ),
    _entry(
        gated_delta_rule,
        _delta,
        small=[
            _delta((2, 80), 2, (32, 64), group=2, l2norm=True, gate_dtype=F32, **_STATES),
            _delta([66, 0, 20], 1, (72, 40), group=3, l2norm=True, beta_dtype=F32, padding=(2, 3), final=True),
            _delta((1, 40), 1, (32, 32), group=2, l2norm=True, dtype=F32, beta_dtype=BF16),
            _delta((3, 1), 2, (128, 128), group=2, l2norm=True, **_STATES),
            _delta((1, 150), 1, gates="no decay", keys="correlated", **_STATES),
            _delta((1, 150), 1, gates="no decay", keys="repeated", final=True),
            _delta((1, 100), 1, (32, 32), keys="repeated", dtype=F16, beta_dtype=F32, initial=True),
            _delta((1, 70), 6, (32, 32), keys="correlated", dtype=F32, final=True),
            _delta((1, 192), 1, gates="faint decay", keys="equal", rate=0.99),
            _delta((1, 192), 1, gates="faint decay", keys="equal", rate=1.95, **_STATES),
            _delta([70, 3, 66], 1, (32, 32), "faint decay", keys="equal", rate=1.95, l2norm=True, dtype=F16),
            _delta((1, 100), 1, (32, 32), "faint decay", keys="equal", rate=1.95, dtype=F32, final=True),
            _delta((1, 128), 2, (32, 32), "faint decay", keys="equal", rate=0.01, **_STATES),
            _delta([66, 0, 20], 4, (32, 32), group=2, l2norm=True, raw=True, padding=(2, 3), final=True),
            _delta((3, 1), 8, (32, 32), l2norm=True, raw=True, **_STATES),
            *_BY_CHANNEL,
        ],
        large=[
            *_large(_kda),
            _kda((4, 1100), 16, (128, 128), "fast decay", gate_dtype=F32, l2norm=True, quick=True),
            _kda((1, 5000), 2, (128, 128), "faint decay", keys="equal", rate=1.95, final=True),
            _kda((2, 2000), 16, (128, 128), group=2, l2norm=True, raw=True, **_STATES),
            _kda((2, 2000), 4, (128, 128), "steep decay", gate_dtype=F32, l2norm=True),
            _delta((2, 2000), 16, (128, 128), group=2, l2norm=True, raw=True, **_STATES),
            _delta((9, 500), 16, (128, 128), "faint decay", keys="equal", rate=1.95, **_STATES),
            _delta((1, 500), 2, (256, 256), "faint decay", keys="equal", rate=0.99, l2norm=True, final=True),
            _delta((1, 5000), 2, (128, 128), "faint decay", keys="equal", rate=1.95, final=True),
            _delta((2, 2000), 4, (128, 128), group=2, l2norm=True, gate_dtype=F32, **_STATES),
            _delta((1, 2000), 4, (128, 128), "no decay", keys="correlated", final=True),
            _delta((1, 2000), 4, (128, 128), keys="repeated", final=True),
        ],
        refusals=[
            *_refusals(_delta, beta=Input((2, 20, 3)), A_log=Input((3,)), dt_bias=Input((2,))),
            *_kda((2, 20), 2, (32, 32), raw=True).refusals(g=(2, 20, 2, 16), dt_bias=(2,)),
        ],
        sweeps={"delta-rule": _drawn},
    ),
]
