"""Kernels that leave their tiles to the schedule, some with a mistake that may make the result depend on them.

Whatever is accepted must give one result under every schedule, and a kernel with no mistake must be accepted. All
values are small whole numbers, so there is no tolerance.
"""

from __future__ import annotations

import contextlib
import random

import numpy as np

from pantile.backends.simulation import Simulation, entered
from pantile.ir.dtypes import float32, int32
from pantile.ir.errors import CompileError
from pantile.ir.schedule import Schedule
from pantile.targets import TARGETS
from pantile.tools.fuzz.cases import INDENT, Case, Placed, Tensor
from pantile.tools.fuzz.running import UNSPLIT, Outcome, Trial, classified

MISTAKE = "  # mistake"

_INPUTS = {"x": "m n", "t": "n m", "r": "m", "c": "n", "a": "m k", "b": "k n", "w": "n k"}
_REFUSALS = {
    "depends on the tile size": "a dependence on a tile",
    " meets one of ": "axes that must not meet",
    "do not broadcast": "axes that must not meet",
    "is outside axis": "an index past a tile",
    "is out of range": "an index past a tile",
}

# Each gives a new [m, n] value from the last one, `v`. {s} is a span of the grid and {i} its axis.
_RIGHT = (
    "v + x[m + {shift}, n - {shift}]",
    "v - t[n, m].T",
    "v * r[m][:, None]",
    "pt.maximum(v, c[n * 2 + {shift}])",
    "pt.where(n.index <= m.index[:, None] + {shift}, v, 1)",
    "v + (n.start + pt.arange(n.size)) % {period}",
    "v + r[m.index // {period}][:, None]",
    "v if n.start >= m.stop else pt.where(n.index < m.index[:, None], 0, v)",
    "v + pt.sum(a[m, :], 1, keepdims=True)",
    "v + pt.cumsum(a[m, :])[:, -1:]",
    "v.pad(1) + x[m, n]",
    "pt.concatenate([v.pad(0)[:1], v.pad(0)[1:]]) if m.size > 1 else v",
)
_WRONG = (
    "v * r[m]",
    "v + t[n, m]",
    "v - pt.{reduce}(v, {i}, keepdims=True)",
    "v + pt.argmax(v, {i}, keepdims=True)",
    "pt.cumsum(v, {i})",
    "v + pt.arange(n)",
    "pt.where(pt.arange(m)[:, None] < {period}, v, 0)",
    "v + {s}.{measure}",
    "v + {s}.start // {period}",
    "v + c[n.start // {period}]",
    "v if n.start <= m.start else v * 2",
    "v + v[{place}]",
    "v + pt.sum(v[:, :{period}], 1, keepdims=True)",
    "v + pt.sum(pt.full_like(v, 1).pad(1), {i}, keepdims=True)",
    "v + pt.sum(a[m, :].pad(1), 1, keepdims=True)",
    "v + (v @ t[n, m])[:, :1].pad(0)",
)

# Each is the shape of `u`, its update in a loop over k, and what is then added to `v`.
_RIGHT_LOOPS = (
    ("m, n", "pt.dot(a[m, k], b[k, n], u)", "u"),
    ("m, n", "u + a[m, k].pad(0, 1) @ w[n, k].pad(0, 1).T", "u"),
    ("m, 1", "u + pt.sum(a[m, k + {shift}], 1, keepdims=True)", "u"),
    ("m, 1", "pt.maximum(u, pt.max(a[m, k] * k.index, 1, keepdims=True))", "u"),
    ("m, 1", "(pt.cumsum(a[m, k]) + u)[:, -1:]", "u"),
    ("m, 1", "u + k.extent", "u"),
    ("m, pt.tile_size('k')", "u + a[m, k]", "pt.sum(u, 1, keepdims=True)"),
)
_WRONG_LOOPS = (
    ("m, n", "pt.dot(a[m, k], w[n, k], u)", "u"),
    ("m, n", "a[m, k] @ b[k, n]", "u"),
    ("m, n", "pt.maximum(pt.dot(a[m, k], b[k, n], u), 0)", "u"),
    ("m, n", "pt.dot(a[m, k], b[k, n], u) + c[n]", "u"),
    ("m, 1", "u + pt.max(a[m, k], 1, keepdims=True)", "u"),
    ("m, 1", "pt.maximum(u, pt.sum(a[m, k], 1, keepdims=True))", "u"),
    ("m, 1", "pt.sum(a[m, k], 1, keepdims=True) - u", "u"),
    ("m, 1", "u + pt.cumsum(a[m, k])[:, {place}, None]", "u"),
    ("m, 1", "u + k.size", "u"),
    ("m, pt.tile_size('k')", "pt.maximum(u, a[m, k])", "pt.sum(u, 1, keepdims=True)"),
)

_RIGHT_WRITES = (
    "y[m, n] = v",
    "y[m + 1, n * 2] = v",
    "pt.atomic_add(y, (m, 0), pt.sum(v, 1))",
    "pt.atomic_max(y, (0, n), pt.max(v, 0))",
    "pt.atomic_add(y, (m.index[:, None] // 3, n.index % 2), v)",
)
_WRONG_WRITES = (
    "y[m, n] = v.T",
    "y[m, 0] = pt.sum(v, 1)",
    "y[m, 0] += pt.sum(v, 1)",
    "y[m, n.start // n.size] = pt.max(v, 1)",
    "y[m, n[:{period}]] = v[:, :{period}]",
    "pt.atomic_add(y, (m, 0), pt.max(v, 1))",
    "pt.atomic_add(y, (m, 0), r[m])",
    "y[m, n] = y[m, n + 1] + v",
)


def generate(seed: int) -> Case:
    draw = random.Random(seed)
    dtype, count = draw.choice([float32, int32]), draw.randint(1, 3)
    wrong = draw.randint(0, count) if draw.random() < 0.6 else None  # the statement that has a mistake

    def fill(text: str) -> str:
        axis = draw.randrange(2)
        return text.format(
            s="mn"[axis],
            i=axis,
            shift=draw.randint(-2, 5),
            period=draw.choice([2, 3, 8, 20, 32]),
            place=draw.choice([0, -1, 1, 5]),
            reduce=draw.choice(["sum", "max", "min"]),
            measure=draw.choice(["size", "start", "stop", "extent"]),
        )

    lines = [f'm, n = pt.tile("m n", reverse={draw.random() < 0.2})', "v = x[m, n]"]
    for place in range(count):
        mark = MISTAKE * (place == wrong)
        if draw.random() < 0.4:
            shape, update, result = map(fill, draw.choice(_WRONG_LOOPS if mark else _RIGHT_LOOPS))
            lines += [f"u = pt.zeros(({shape}), x.dtype)", f'for k in pt.steps("k", reverse={draw.random() < 0.2}):']
            lines += [f"{INDENT}u = {update}{mark}", f"v = v + {result}"]
        else:
            lines.append(f"v = {fill(draw.choice(_WRONG if mark else _RIGHT))}{mark}")
        lines.append("v = (v + pt.zeros((m, n), x.dtype)).astype(x.dtype)")
    lines.append(fill(draw.choice(_WRONG_WRITES)) + MISTAKE if wrong == count else draw.choice(_RIGHT_WRITES))
    tensors = [Tensor(name, tuple(dims.split()), dtype, 3) for name, dims in _INPUTS.items()]
    tensors.append(Tensor("y", ("m", "n"), dtype, 2, "output", settled=False))
    sizes = {dim: draw.choice([1, 7, 16, 33, draw.randint(2, 48)]) for dim in "mnk"}
    return Case(seed, tuple(tensors), tuple(lines), 2, Schedule(), sizes)


class Retrial(Trial):
    """Runs a case in the interpreter, and on a target under the compiler's own schedule and three random ones."""

    def run(self, target: str, *, build: bool = False) -> Outcome:
        draw, mistaken = random.Random(self.case.seed), any(MISTAKE in line for line in self.case.body)
        tiles = [{dim: draw.choice([1, 2, 3, 8, 12, 16, 32]) for dim in "mnk"} for _ in range(2)]
        schedules = [None, Schedule(), *(Schedule(tile=each, warps=draw.choice([1, 2, 4])) for each in tiles)]
        schedules.append(Schedule(tile=tiles[0], warps=2, split={"k": draw.choice([2, 3, 9])}))
        results: dict[Schedule | None, Placed] = {}
        refusals: list[Outcome] = []
        for schedule in schedules:
            try:
                results[schedule] = self._result(schedule, target)
            except Exception as error:
                if isinstance(error, CompileError) and UNSPLIT in error.message:
                    continue
                refusals.append(classified(target, error))
                if isinstance(error, CompileError) and error.location is not None and mistaken:
                    reason = next((text for words, text in _REFUSALS.items() if words in error.message), None)
                    refusals[-1] = Outcome(target, "refused", reason, str(error)) if reason else refusals[-1]
                if refusals[-1].status == "failed":
                    return refusals[-1]
        if not results:
            return refusals[0]
        (first, expected), *others = results.items()
        for schedule, found in others:
            if not np.array_equal(found.view(), expected.view()):
                detail = f"y differs between {first or 'the interpreter'} and {schedule}"
                return Outcome(target, "failed", "the result depends on the schedule", detail)
        return Outcome(target, "agreed")

    def _result(self, schedule: Schedule | None, target: str) -> Placed:
        placed = self.case.place()
        arrays = [placed[name].view() for name in _INPUTS]
        with contextlib.nullcontext() if schedule is None else entered(Simulation(TARGETS[target], self.case.seed)):
            self._kernel.using(schedule)(*arrays, out=placed["y"].view())
        return placed["y"]
