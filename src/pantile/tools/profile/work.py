"""The FLOPs and bytes of a launch, from its traced program and its sizes.

Only the scalars that decide the amount of work are computed, for many programs of the grid and many steps of a loop
at once. What would take too long is scaled from a sample.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from pantile.ir.core import Axis, Block, Op, Value
from pantile.ir.ops import OPS, Effect
from pantile.ir.ops.elementwise import COMPARISONS
from pantile.targets.nvidia import MMA_SYNC_FP8
from pantile.tools.profile import steering
from pantile.tools.profile.findings import Work
from pantile.tools.profile.launches import Launch

_LANES = 1 << 15  # programs, or at the thread level threads, that are followed at once
_EFFORT, _STEP = 1 << 28, 2000  # lanes times ops after which the rest is scaled from a sample; what an op costs alone
_SCATTER = 2**31 - 1  # a prime, whose multiples take the programs in an order that favours no part of the grid
_MOST_LANES = 1 << 22  # times the steps of loops that are followed at once
_FEWEST_STEPS = 2  # of a loop, that are followed however many lanes there are
_SAMPLE = 64  # programs whose loops stand for those of all
_FREE = {"cast", "bitcast", "where", *COMPARISONS}
_ACCESSES = ("load", "store", "atomic", *steering.THREAD_ACCESSES)
_INSTRUCTIONS = {each.name: each for each in MMA_SYNC_FP8}


def count(launch: Launch) -> Work:
    walk, done = _Walk(launch), 0
    programs = math.prod(walk.grid)
    while done < programs and walk.effort < _EFFORT:
        done += walk.run(done, max(_LANES // (launch.kernel.program.threads or 1), 1))
    totals = {key: round(total * programs / done) for key, total in walk.totals.items()}
    moved = {(name, kind): total for (kind, name), total in totals.items() if kind in ("read", "written")}
    mma = {name: total for (kind, name), total in totals.items() if kind == "mma"}
    doubts = [f"scaled from {done:,} of {programs:,} programs"] * (done < programs)
    doubts += [f"scaled from some steps of the loop at {place}" for place in walk.sampled]
    doubts += [f"the data decides how much {place} does, and it counts once" for place in walk.guessed]
    return Work(
        product_flops=sum(mma.values()),
        other_flops=totals.get(("other", ""), 0),
        bytes=sum(min(total, launch.distinct_bytes(name)) for (name, _), total in moved.items()),
        requested_bytes=sum(moved.values()),
        product_dtype=max(mma, key=mma.__getitem__, default=None),
        doubts=doubts,
    )


def cuts(launch: Launch, most: int) -> dict[Op, float]:
    """For each loop that is known to take over `most` steps, by what factor cutting it there would shorten it."""
    walk = _Walk(launch, most)
    walk.run(0, _SAMPLE)
    return {loop: steps / walk.kept_steps[loop] for loop, steps in walk.steps.items() if steps > walk.kept_steps[loop]}


def _is_arithmetic(op: Op) -> bool:
    computes = op.name in ("reduce", "scan") or (OPS[op.name].elementwise and op.name not in _FREE)
    return computes and op.result.dtype.is_float


def _is_work(op: Op) -> bool:
    return op.name in ("dot", "batched_dot", "mma", *_ACCESSES) or _is_arithmetic(op)


class _Walk:
    """A value is an array over the lanes, one number for all, or None where it cannot be known.

    Inside a loop whose steps are followed at once, it may have one more leading axis for those.
    """

    def __init__(self, launch: Launch, cut: int = 0) -> None:
        self.launch, self.program, self._cut = launch, launch.kernel.program, cut
        self.grid = [axis.count(launch.step.sizes) for axis in self.program.grid]
        self.steps: Counter[Op] = Counter()
        self.kept_steps: Counter[Op] = Counter()  # of those, the ones among a loop's first `cut`
        self.sampled: dict[str, None] = {}
        self.totals: Counter[tuple[str, str]] = Counter()
        self.guessed: dict[str, None] = {}
        self.effort = 0
        self._wanted = steering.amounts(self.program)
        self._values: dict[Value, Any] = {}
        self._ops: dict[Block, list[Op]] = {}

    def run(self, first: int, most: int) -> int:
        """Follows some programs, and says how many there were."""
        programs, threads = math.prod(self.grid), self.program.threads or 1
        numbers = np.arange(first, min(first + most, programs)) * _SCATTER % max(programs, 1)
        if len(numbers):
            self._position = np.unravel_index(numbers.repeat(threads), self.grid or [1])
            self._thread = np.tile(np.arange(threads), len(numbers))
            with np.errstate(all="ignore"):
                self._block(self.program.body, np.ones(len(self._thread), np.int64))
        return len(numbers)

    def _matters(self, op: Op) -> bool:
        inside = any(_is_work(each) for block in op.blocks for each in block.walk())
        return inside or _is_work(op) or any(result in self._wanted for result in op.results)

    def _block(self, block: Block, times: Any) -> list[Any]:
        """`times` says how often each lane runs it."""
        if block not in self._ops:
            self._ops[block] = [op for op in block.ops if self._matters(op)]
        self.effort += len(self._ops[block]) * (times.size + _STEP)
        for op in self._ops[block]:
            if op.blocks:
                self._values.update(zip(op.results, getattr(self, f"_{op.name}")(op, times), strict=True))
                continue
            if _is_work(op):
                self._count(op, times)
            if len(op.results) == 1 and op.result in self._wanted and not op.result.shape:
                value = self._scalar(op)
                self._values[op.result] = None if value is None else np.asarray(value).astype(op.result.dtype.numpy)
        return self._get(block.yields)

    def _get(self, values: Sequence[Value]) -> list[Any]:
        return [self._values.get(value) for value in values]

    def _scalar(self, op: Op) -> Any:
        operands, declared, attrs = self._get(op.operands), OPS[op.name], op.attrs
        if any(operand is None for operand in operands):
            return None
        match op.name:
            case "constant":
                return np.array(attrs["value"], op.result.dtype.numpy)
            case "argument":
                return self.launch.scalars[attrs["name"]]
            case "size":
                return self.launch.step.sizes[attrs["dim"]]
            case "stride":
                return self.launch.step.tensors[attrs["tensor"]].strides[attrs["axis"]]
            case "program_index":
                return self._position[attrs["axis"]]
            case "thread_id":
                return self._thread
            case "load" | "load_global":
                return self._load(op, operands)
        return declared.numpy(op, *operands) if declared.elementwise and declared.numpy else None

    def _load(self, op: Op, operands: list[Any]) -> Any:
        name = op.attrs["tensor"]
        tensor = self.launch.values.get(name)
        if tensor is None or self.program.tensors[name].writable or not tensor.size:
            return None
        inside, indices = np.True_, operands
        if op.name == "load_global":
            if not self.launch.step.tensors[name].is_contiguous:
                return None
            tensor, inside, indices = tensor.reshape(-1), operands[2], [operands[0] + operands[1]]
        for index, size in zip(indices, tensor.shape, strict=True):
            inside = inside & (index >= 0) & (index < size)
        return np.where(inside, tensor[tuple(np.where(inside, index, 0) for index in indices)], tensor.dtype.type(0))

    def _place(self, op: Op) -> str:
        return str(op.location or self.program.name)

    def _guess(self, op: Op) -> None:
        self.guessed[self._place(op)] = None

    def _live(self, op: Op, *axes: Axis) -> Any:
        elements: Any = 1
        for axis in axes:
            extent = self._values.get(axis.extent) if axis.extent else axis.size
            if extent is None:
                self._guess(op)
            elements = elements * np.asarray(axis.size if extent is None else extent, np.int64)
        return elements

    def _count(self, op: Op, times: Any) -> None:
        def add(kind: str, name: str, amount: Any) -> None:
            self.totals[kind, name] += int((times * amount).sum())

        if op.name in ("dot", "batched_dot"):
            a, b = op.operands[:2]
            inner = np.minimum(self._live(op, a.type.axes[-1]), self._live(op, b.type.axes[-2]))
            add("mma", a.dtype.name, 2 * inner * self._live(op, *op.result.type.axes))
        elif op.name == "mma":
            flops = 2 * math.prod(_INSTRUCTIONS[op.attrs["instruction"]].shape) * len(op.attrs["steps"])
            add("mma", op.operands[0].dtype.name, flops // 32)
        elif op.name in _ACCESSES:
            name, effects = op.attrs["tensor"], OPS[op.name].effects
            if op.name in steering.THREAD_ACCESSES:
                mask = self._values.get(op.operands[2])
                elements = op.operands[1].type.count * op.attrs["width"] * (1 if mask is None else mask)
            else:
                elements = self._live(op, *(op.results or op.operands)[-1].type.axes)
            for kind, effect in (("read", Effect.READ_GLOBAL), ("written", Effect.WRITE_GLOBAL)):
                if effect in effects:
                    add(kind, name, elements * self.program.tensors[name].dtype.bytes)
        else:
            add("other", "", self._live(op, *(op.operands[0] if op.name == "reduce" else op.result).type.axes))

    def _if(self, op: Op, times: Any) -> list[Any]:
        condition = self._values.get(op.operands[0])
        if condition is None:
            longer = max(op.blocks, key=lambda block: sum(map(_is_work, block.walk())))
            if any(map(_is_work, longer.walk())):
                self._guess(op)
            self._block(longer, times)
            return [None] * len(op.results)
        sides = zip(op.blocks, (times * condition, times * ~condition), strict=True)
        taken = [self._block(block, share) for block, share in sides if share.any()] or [[None] * len(op.results)]
        return taken[0] if len(taken) == 1 else _choose(condition, *taken)

    def _unknown_loop(self, op: Op, times: Any) -> list[Any]:
        self._guess(op)
        self._values.update(zip(reversed(op.blocks[0].params), reversed(self._get(op.operands[1:]))))
        self._block(op.blocks[0], times)
        return [None] * len(op.results)

    def _for(self, op: Op, times: Any) -> list[Any]:
        (count, *carried), (body,) = self._get(op.operands), op.blocks
        if count is None:
            self._values[body.params[0]] = np.array(0, body.params[0].dtype.numpy)
            return self._unknown_loop(op, times)
        count = np.where(times, np.maximum(count, 0), 0).astype(np.int64)
        self.steps[op] += int((times * count).sum())
        self.kept_steps[op] += int((times * np.minimum(count, self._cut)).sum())
        if not self._wanted.isdisjoint((*body.params[1:], *op.results)):
            return self._step_by_step(op, times, count, carried)
        if body.params[0] in self._wanted:
            self._steps_at_once(op, times, count)
        else:  # every step does the same work
            self._block(body, times * count)
        return [None] * len(op.results)

    def _steps_at_once(self, op: Op, times: Any, count: Any) -> None:
        """If there are too many, one step stands for several, and the last, which may be short, for itself."""
        (body,), longest = op.blocks, int(count.max())
        index, room = body.params[0], max(_MOST_LANES // times.size, _FEWEST_STEPS)
        stride = max(-(-longest // room), 1)
        steps = np.arange(0, longest, stride).reshape(-1, *[1] * times.ndim)
        if stride == 1:
            shares = steps < count
        else:
            self.sampled[self._place(op)] = None
            self._values[index] = (count - 1).astype(index.dtype.numpy)
            self._block(body, times * (count > 0))
            shares = np.clip(count - 1 - steps, 0, stride)
            steps = steps + shares // 2
        if longest:
            self._values[index] = steps.astype(index.dtype.numpy)
            self._block(body, times * shares)

    def _step_by_step(self, op: Op, times: Any, count: Any, carried: list[Any]) -> list[Any]:
        """If that takes too long, one step stands for the rest."""
        (body,) = op.blocks
        for step in range(int(count.max())):
            self._values.update(zip(body.params, [np.array(step, body.params[0].dtype.numpy), *carried], strict=True))
            if self.effort >= 2 * _EFFORT:
                self.sampled[self._place(op)] = None
                self._block(body, times * np.maximum(count - step, 0))
                return [None] * len(op.results)
            carried = _choose(step < count, self._block(body, times * (step < count)), carried)
        return carried

    def _while(self, op: Op, times: Any) -> list[Any]:
        (going, *carried), (body,) = self._get(op.operands), op.blocks
        if going is None:
            return self._unknown_loop(op, times)
        while (times * going).any():
            self._values.update(zip(body.params, carried, strict=True))
            again, *new = self._block(body, times * going)
            if again is None or self.effort >= 2 * _EFFORT:
                self._guess(op)
                return [None] * len(op.results)
            carried, going = _choose(going, new, carried), going & again
        return carried


def _choose(condition: Any, these: Sequence[Any], those: Sequence[Any]) -> list[Any]:
    return [None if a is None or b is None else np.where(condition, a, b) for a, b in zip(these, those, strict=True)]
