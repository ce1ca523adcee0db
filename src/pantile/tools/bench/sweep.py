"""Benchmarks at seeded random shapes. Each operator's entry says how one is drawn."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache
from random import Random

from pantile.ops._registry import Benchmark, entries

_REDRAWS = 100


@dataclass(frozen=True)
class Group:
    """One kind of work.

    Attributes:
        operators: Its cases are of these in turn.
        count: How many cases it has by default.
        ruled: Whether Pantile is held to the accuracy rule even where a peer agrees with it. It is not where the
            formula in float64 would take far longer than the timing, or says nothing of TF32's rounding.
    """

    operators: tuple[str, ...]
    count: int
    ruled: bool = True


GROUPS = {
    "gemm": Group(("matmul",), 200),
    "float32": Group(("matmul", "matmul", "attention"), 24),
    "tf32": Group(("matmul", "matmul", "attention"), 24, ruled=False),
    "fp8-blocks": Group(("scaled_matmul",), 24),
    "int4-weights": Group(("int4_linear",), 32),
    "attention-forward": Group(("attention",), 12, ruled=False),
    "attention-backward": Group(("attention",), 12, ruled=False),
    "attention-calls": Group(("attention",), 60),
    "long-rows": Group(("softmax", "rms_norm", "cross_entropy"), 24),
    "delta-rule": Group(("gated_delta_rule",), 12, ruled=False),
    "experts": Group(("moe",), 10, ruled=False),
    "mla": Group(("mla_decode",), 10, ruled=False),
}


def operator_of(group: str, position: int) -> str:
    operators = GROUPS[group].operators
    return operators[position % len(operators)]


@cache
def _drawn(group: str, seed: int) -> tuple[Random, dict[tuple[str, str], Benchmark]]:
    return Random(f"{group} {seed}"), {}


def draw(group: str, seed: int, position: int) -> Benchmark:
    """A group's cases all differ, and the first ones are the same however many are asked for."""
    random, found = _drawn(group, seed)
    while len(found) <= position:
        (entry,) = entries([operator_of(group, len(found))])
        for _ in range(_REDRAWS):
            benchmark = replace(entry.sweeps[group](random), group=group, seed=seed)
            if (entry.name, benchmark.name) not in found:
                break
        else:
            raise ValueError(f"count must be at most {len(found)} for {group}, which has few shapes left after that")
        found[entry.name, benchmark.name] = benchmark
    return [*found.values()][position]
