"""Which cases and peers a run covers."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from pantile.ops._registry import Benchmark, Entry, entries
from pantile.tools.bench import sweep


@dataclass(frozen=True)
class Choice:
    """One case to time. It holds names only, so it can be sent to another process.

    Attributes:
        drawn: For a case of the sweep, its group and the seed. `position` is then its place in the group.
        ruled: Whether Pantile is held to the accuracy rule even if a peer agrees with it.
    """

    operator: str
    position: int
    peers: tuple[str, ...]
    drawn: tuple[str, int] | None = None
    ruled: bool = True

    @property
    def entry(self) -> Entry:
        return entries([self.operator])[0]

    @property
    def benchmark(self) -> Benchmark:
        return sweep.draw(*self.drawn, self.position) if self.drawn else self.entry.benchmarks[self.position]

    @property
    def key(self) -> tuple[str, str]:
        """That of its row."""
        return self.operator, self.benchmark.name

    def __str__(self) -> str:
        return f"{self.operator} {self.benchmark.name}"


def _narrowed(choices: Iterable[Choice], cases: Sequence[str], peers: Sequence[str], command: str) -> list[Choice]:
    """Those whose name or group contains one of `cases`, with those of `peers` that can run them."""
    known = list(dict.fromkeys(name for entry in entries() for name in entry.peers))
    wanted = {peer.lower() for peer in peers}
    for peer in sorted(wanted - {"none", *map(str.lower, known)}):
        raise ValueError(f"peer must be one of {', '.join(known)} or none, got {peer!r}")
    chosen = []
    for choice in choices:
        benchmark = choice.benchmark
        if not cases or any(text in benchmark.name or text == benchmark.group for text in cases):
            able = choice.entry.peers if benchmark.peers is None else benchmark.peers
            chosen.append(replace(choice, peers=tuple(peer for peer in able if not wanted or peer.lower() in wanted)))
    if not chosen:
        raise ValueError(f"no case matches {' or '.join(map(repr, cases))}: `{command} --list` shows them")
    return chosen


def select(
    operators: Sequence[str] = (), cases: Sequence[str] = (), peers: Sequence[str] = (), *, quick: bool = False
) -> list[Choice]:
    """The cases whose name or group contains one of `cases`. An empty filter passes all, and the peer "none" none."""
    choices = [
        Choice(entry.name, position, ())
        for entry in entries(operators)
        for position, benchmark in enumerate(entry.benchmarks)
        if benchmark.quick or not quick
    ]
    return _narrowed(choices, cases, peers, "pantile bench")


def select_drawn(
    seed: int,
    count: int | None = None,
    operators: Sequence[str] = (),
    cases: Sequence[str] = (),
    peers: Sequence[str] = (),
) -> list[Choice]:
    """The same for the sweep, with `count` cases in each group, or its own number."""
    swept = [entry.name for entry in entries() if entry.sweeps]
    for name in (name for name in operators if name not in swept):
        raise ValueError(f"in a sweep, operator must be one of {', '.join(swept)}, got {name!r}")
    choices = [
        Choice(operator, position, (), (name, seed), group.ruled)
        for name, group in sweep.GROUPS.items()
        if name in cases or not set(cases) <= set(sweep.GROUPS) or not cases
        for position in range(count or group.count)
        if (operator := sweep.operator_of(name, position)) in (operators or swept)
    ]
    return _narrowed(choices, cases, peers, "pantile bench --sweep")


PYTORCH, CUDNN = "Pantile under PyTorch", "cuDNN under JAX"
_UNDER_JAX = {
    "linear": r"4096 x 4096 x 4096 bfloat16",
    "rms_norm": r"16384 x 4096 bfloat16",
    "softmax": r"16384 x 4096 bfloat16",
    "attention": r"[\d x/]+(, causal)? bfloat16( forward\+backward)?",
    "gated_delta_rule": r"4 x 4096 x .*",
}
"""The names of the cases that are timed under JAX. Each keeps the GPU busy for longer than the host takes over it."""


def select_for_jax(operators: Sequence[str] = (), cases: Sequence[str] = (), *, quick: bool = False) -> list[Choice]:
    """Those of `select`'s choices that are timed under JAX, with the peers that they have there."""
    if others := [name for name in operators if name not in _UNDER_JAX]:
        raise ValueError(f"under JAX, operator must be one of {', '.join(_UNDER_JAX)}, got {others[0]!r}")
    choices = select(list(operators or _UNDER_JAX), cases, (), quick=quick)
    if chosen := [each for each in choices if re.fullmatch(_UNDER_JAX[each.operator], each.benchmark.name)]:
        return [replace(x, peers=(PYTORCH, CUDNN) if x.operator == "attention" else (PYTORCH,)) for x in chosen]
    raise ValueError("none of those cases is timed under JAX: `pantile bench --jax --list` shows those that are")
