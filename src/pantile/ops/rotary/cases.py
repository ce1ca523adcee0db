"""References, test cases and benchmarks of `rope`."""

from __future__ import annotations

import functools
import math
from typing import Any

import pantile as pt
from pantile.ops._formulas import cast_like, library_of
from pantile.ops._registry import Benchmark, Case, Entry, Function, Input, Refusal, constant, listed, torch_peers
from pantile.ops.rotary import rope


@functools.wraps(rope)
def _with_constant_tables(q: Any, k: Any, cos: Any, sin: Any, **options: Any) -> Any:
    """The harness asks for the gradient of every floating input."""
    return rope(q, k, constant(cos), constant(sin), **options)


def formula(
    q: Any, k: Any, cos: Any, sin: Any, positions: Any = None, interleaved: bool = False, per_element: bool = False
) -> Any:
    xp, pairs, tables = library_of(q), cos.shape[-1] // (1 + per_element), [constant(cos), constant(sin)]
    if positions is not None:
        tables = [table[positions] * (positions != -1)[..., None] for table in tables]
    cos, sin = (table[..., None, :] for table in tables)

    def halves(x: Any) -> Any:
        return (x[..., ::2], x[..., 1::2]) if interleaved else (x[..., :pairs], x[..., pairs:])

    def rotated(x: Any) -> Any:
        part = x[..., : 2 * pairs]
        (a, b), (c1, c2), (s1, s2) = halves(part), *(halves(t) if per_element else (t, t) for t in (cos, sin))
        part = xp.stack([a * c1 - b * s1, b * c2 + a * s2], -1 if interleaved else -2).reshape(part.shape)
        return cast_like(part if part.shape == x.shape else xp.concatenate([part, x[..., 2 * pairs :]], -1), x)

    return rotated(q), rotated(k)


def liger() -> Function:
    from liger_kernel.ops.rope import LigerRopeFunction

    def call(q: Any, k: Any, cos: Any, sin: Any) -> Any:
        """It writes over q and k, which it takes with their heads first."""
        heads, tables = (q.transpose(1, 2), k.transpose(1, 2)), (cos.detach(), sin.detach())
        rotated = LigerRopeFunction.apply(*heads, *tables, None, 1, 2 * cos.shape[-1])
        return tuple(x.transpose(1, 2) for x in rotated)

    return call


def _case(b: int, s: int, h: int, g: int, d: int, label: str = "", pairs: int | None = None, **rest: Any) -> Case:
    table = Input((s, d // 2 if pairs is None else pairs), scale=math.sqrt(0.5))
    inputs = {"q": Input((b, s, h, d)), "k": Input((b, s, g, d)), "cos": table, "sin": table}
    return Case(f"{b} x {s} x {h}/{g} x {d}{label}", inputs, **rest)


def _with_tables(case: Case, label: str, table: Input | tuple[int, ...], **inputs: Input) -> Case:
    return case.variant(label, cos=table, sin=table, **inputs)


def _timed(case: Case, backward: bool = False, **rest: Any) -> Benchmark:
    q, k, cos, sin = (math.prod(spec.shape) for spec in case.specs.values())
    passes = 1 + backward
    moved = (2 * (q + k) + cos + sin) * case.dtype.bytes
    return Benchmark(case, 3 * (q + k) * passes, moved * passes, backward, **rest)


_NEIGHBOURS: dict[str, Any] = {"label": ", interleaved", "options": {"interleaved": True}}
_POSITIONS = listed([[4, 0, 6], [-1, 6, 1]], pt.int64)
_EACH: dict[str, Any] = {"label": ", a column for each element", "options": {"per_element": True}}
_SMALL = _case(2, 3, 2, 1, 8)

ENTRIES = [
    Entry(
        _with_constant_tables,
        formula,
        formula,
        shaped=lambda rows, columns: _case(rows, 3, 2, 1, columns),
        tile=(2, 16),
        cases=[
            _case(2, 5, 4, 2, 64, quick=True),
            _case(1, 3, 37, 3, 128, dtype=pt.float16),
            _case(1, 5, 3, 3, 80, pairs=10, quick=True, **_NEIGHBOURS),
            _case(2, 3, 4, 1, 64, dtype=pt.float32, **_NEIGHBOURS),
            _with_tables(_case(2, 3, 2, 3, 96), "part of a head, by sequence", Input((2, 3, 24), pt.float32)),
            _with_tables(_case(2, 3, 2, 1, 32), "positions, one of them padding", (7, 16), positions=_POSITIONS),
            _case(1, 2, 2, 0, 16),
            _case(2, 5, 4, 2, 64, pairs=64, quick=True, **_EACH),
            _case(1, 3, 3, 1, 40, ", each element", pairs=20, options={"per_element": True, "interleaved": True}),
        ],
        large_cases=[_case(2, 2049, 32, 8, 128, quick=True), _case(3, 700, 8, 1, 256, **_NEIGHBOURS)],
        refusals=[
            Refusal("q", _SMALL.variant("no heads", q=(2, 3, 8))),
            Refusal("k", _SMALL.variant("head sizes that differ", k=(2, 3, 1, 16))),
            Refusal("k", _SMALL.variant("dtypes that differ", k=Input((2, 3, 1, 8), pt.float16))),
            Refusal("cos", _with_tables(_SMALL, "a column for each element", (3, 8))),
            Refusal("cos", _with_tables(_SMALL, "too many rows", (7, 4))),
            Refusal("cos", _with_tables(_SMALL, "positions in a table by sequence", (2, 3, 4), positions=_POSITIONS)),
            Refusal("cos", _case(2, 3, 2, 1, 8, pairs=5, **_EACH)),
            Refusal("sin", _SMALL.variant("tables that differ", sin=(3, 2))),
            Refusal("positions", _SMALL.variant("floating positions", positions=Input((2, 3)))),
            Refusal("positions", _SMALL.variant("too few positions", positions=Input((2, 2), pt.int32))),
        ],
        benchmarks=[
            _timed(_case(4, 4096, 32, 8, 128), quick=True),
            _timed(_case(4, 4096, 32, 8, 128), backward=True),
            _timed(_case(2, 4096, 64, 8, 64)),
            _timed(_case(4, 4096, 32, 8, 128, pairs=128, **_EACH), peers=("PyTorch", "torch.compile")),
            _timed(_case(64, 1, 32, 8, 128)),
            _timed(_case(4, 4096, 32, 8, 128, **_NEIGHBOURS), peers=("PyTorch", "torch.compile")),
        ],
        peers={**torch_peers(formula), "Liger": liger},
        program_per_row=True,
        constants=("cos", "sin"),
    )
]
