"""Made-up arguments for a traced kernel, and which of its results can be held to them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from pantile.ir.core import Op, Value
from pantile.ir.dtypes import DType, bool_, convert
from pantile.ir.flow import closure, controls
from pantile.ir.ops.elementwise import COMPARISONS
from pantile.ir.program import Arguments, TensorParam
from pantile.language.definition import Traced
from pantile.language.gradients import is_fixed_point

_FINEST = 2.0**-15  # counts as float32's rounding, over a whole kernel
_MOST_DRAWN = 16381  # floats of one tensor, which repeats them; a prime, so that its rows differ
_MOST_THRESHOLDS = 4
_LARGEST_THRESHOLD = 1e9  # anything larger stands for infinity
_SMALLEST_THRESHOLD = 2.0**-7  # anything smaller stands for zero
_BEYOND = 4  # times a bound, to be well past it


class Style(NamedTuple):
    """Numbers are positive and large, or `small` and signed.

    In each `tested` tensor, the central number lies at a `threshold` that the kernel tests for, or `nearly_all` do.
    A small tile then has none of them, or nothing else, where a large one has both kinds.
    """

    small: bool
    threshold: float | None = None
    tested: frozenset[str] = frozenset()
    nearly_all: bool = False


class Probe:
    """Integers are what indices or offsets could be: below `reach`, distinct in a row, rising if read one by one.

    Attributes:
        compared: The written tensors, but for those that depend on the order of programs by design.
        stored: Those of them that no atomic touches.
        shared: Whether programs may see each other's writes.
        rounding: The relative error of the coarsest rounding on the way to a result, but for that of its store.
    """

    def __init__(self, traced: Traced, sizes: Mapping[str, int], reach: int) -> None:
        self._traced, self._sizes, self._reach = traced, dict(sizes), reach
        self._ops = ops = list(traced.program.body.walk())
        self._loops = {x: [y for block in op.blocks for y in block.yields] for op in ops for x in op.results}
        self._loops |= {x: [*op.operands, *block.yields] for op in ops for block in op.blocks for x in block.params}
        self._tiled = {op.attrs["tensor"] for op in ops if op.name == "load" and op.result.shape}
        self._indices = {name for op in ops if op.name == "store" for name in self._tables(op)}
        loaded, stored, updated = map(self._tensors, ("load", "store", "atomic"))
        self._blank = {name for name, zeroed in traced.outputs.items() if zeroed or name not in updated}
        self._tiled |= updated
        unordered = self._unordered()
        self.compared = set() if unordered & loaded else (stored | updated) - unordered
        self.compared -= {name for name, tensor in traced.program.tensors.items() if is_fixed_point(tensor)}
        self.stored = self.compared - updated
        self.shared = bool(loaded & (stored | updated) or stored & updated)
        final = [op for op in ops if op.name == "store" and op.attrs["tensor"] not in loaded]
        used = [x for op in ops if op not in final and op.name != "broadcast" for x in op.operands]
        narrowed = {cast.result.dtype for cast in self._made_by("cast", used) if cast.result.dtype.is_float}
        self.rounding = max([_FINEST, *(float(precision(dtype).eps) / 2 for dtype in narrowed)])
        self.styles = [Style(False), Style(True), *self._rare_styles()]

    def _tensors(self, name: str) -> set[str]:
        return {op.attrs["tensor"] for op in self._ops if op.name == name}

    def _made_by(self, name: str, values: list[Value]) -> list[Op]:
        """The ops of one name that these values are computed from."""
        seen = closure(values, lambda x: (*self._loops.get(x, ()), *(x.op.operands if x.op else ())))
        return [value.op for value in seen if value.op and value.op.name == name]

    def _tables(self, store: Op) -> set[str]:
        """The tensors that a store takes its place from."""
        return {op.attrs["tensor"] for op in self._made_by("load", store.operands[:-1]) if op.result.dtype.is_integer}

    def _unordered(self) -> set[str]:
        """What is exchanged, comes from an atomic's old values, or is scattered by a table whose rows may overlap."""
        tensors, found = self._traced.program.tensors, set()
        steered = self._made_by("atomic", controls(*(op for op in self._ops if op.blocks)))
        for op in (op for op in self._ops if op.name in ("store", "atomic")):
            repeats = op.name == "store" and any(len(tensors[name].dims) > 1 for name in self._tables(op))
            if steered or repeats or "exchange" in op.attrs.get("kind", "") or self._made_by("atomic", op.operands):
                found.add(op.attrs["tensor"])
        return found

    def _rare_styles(self) -> list[Style]:
        """For the values that the kernel tests for, and that the other styles would not reach."""
        tested: dict[float, frozenset[str]] = {}
        for op in (op for op in self._ops if op.name in (*COMPARISONS, "minimum", "maximum")):
            for threshold in self._thresholds(op):
                loads = {load.attrs["tensor"] for load in self._made_by("load", op.operands)}
                if loads or _tests_a_mode(op):
                    tested[threshold] = tested.get(threshold, frozenset()) | loads
        special = [each for each in tested if isinstance(each, float) and not 0 < abs(each) < math.inf]
        ordinary = sorted((each for each in tested if each not in special), key=abs)[-_MOST_THRESHOLDS:]
        exact = [*special, *(each for each in ordinary if isinstance(each, int))]  # large equal floats would cancel
        return [
            *(Style(True, each, tested[each]) for each in (*ordinary, *special)),
            *(Style(True, each, tested[each], nearly_all=True) for each in exact),
        ]

    def _thresholds(self, op: Op) -> list[float]:
        """Of a comparison or a clamp: NaN, an infinity, zero, its constant, or the factors that stand in for one."""
        a, b = op.operands
        if a is b:  # `argmax` asks too, in kernels that never expect NaN
            is_argmax = any(x.name == "eq" and x is not op and x.location == op.location for x in self._ops)
            return [math.nan] * (a.dtype.is_float and not is_argmax)
        constant, other = (b.constant, a) if a.constant is None else (a.constant, b)
        if constant is None or isinstance(constant, bool):
            return []
        size, compares, exact = abs(constant), op.name in COMPARISONS, op.name in ("eq", "ne")
        bounds = [constant]
        if _tests_a_mode(op) or not (compares or other.dtype.is_float):
            return bounds * compares
        if other.dtype.is_float:
            if size > _LARGEST_THRESHOLD:
                return [math.copysign(math.inf, constant)] * compares
            if size < _SMALLEST_THRESHOLD:
                return [0.0] * (exact or (compares and size > 0))
            scalings = [*self._made_by("mul", [other]), *self._made_by("div", [other])]
            factors = [abs(x.constant) for each in scalings for x in each.operands if x.constant and x.dtype.is_float]
            bounds += [max(factor, 1 / factor) for factor in factors]
        return [bound * (1 if exact else _BEYOND) for bound in bounds if 2 < abs(bound) <= _LARGEST_THRESHOLD]

    def arguments(self, style: Style, seed: int, shake: int = 0) -> Arguments:
        """With `shake`, each float is moved by as much as `rounding` could move it."""
        program = self._traced.program
        random, noise = np.random.default_rng([seed, style.small]), np.random.default_rng([seed, shake, 2])
        tensors = {}
        for name, tensor in program.tensors.items():
            shape = tuple(self._sizes[dim] for dim in tensor.dims)
            values = self._drawn(tensor, shape, style, random)
            if shake and tensor.dtype.is_float:
                values = values * (1 + self.rounding * noise.choice([-1, 1], values.shape))
            tensors[name] = np.resize(convert(values, tensor.dtype), shape)
        whole = style.threshold if isinstance(style.threshold, int) else 2 if style.small else self._reach - 2
        scalars = {
            name: not style.small if dtype is bool_ else 0.75 if dtype.is_float else convert(np.array(whole), dtype)
            for name, dtype in program.scalars.items()
        }
        return Arguments(tensors, self._sizes, scalars)

    def _drawn(self, tensor: TensorParam, shape: tuple[int, ...], style: Style, random: np.random.Generator) -> Any:
        name, dtype, count = tensor.name, tensor.dtype, min(math.prod(shape), _MOST_DRAWN)
        if name in self._blank or not count:
            return np.zeros(count)
        if dtype is bool_:
            return random.random(count) < 0.5
        values: NDArray[Any]
        if dtype.is_float:
            values = random.uniform(-2, 2, count) if style.small else random.uniform(0.25, 1.25, count)
            values = np.round(values * 1024) / 1024
        elif style.small and name in self._tiled and name not in self._indices:
            values = random.integers(-3 * (dtype.kind == "int"), 4, count)
        else:
            return self._places(shape, name not in self._tiled, style, random)
        if style.threshold is not None and name in style.tested and (dtype.is_float or math.isfinite(style.threshold)):
            centre = np.ravel_multi_index([side // 2 for side in shape or (1,)], shape or (1,)) % count
            return np.where((np.arange(count) == centre) != style.nearly_all, style.threshold, values)
        return values

    def _places(self, shape: tuple[int, ...], singly: bool, style: Style, random: np.random.Generator) -> Any:
        count = shape[-1] if shape else 1
        rows = np.argsort(random.random((*shape[:-1], max(count, self._reach))), -1)[..., :count]
        if singly and len(shape) < 2:
            rows = np.sort(rows)
            rows[-1] = rows[-1] if style.small else max(count, self._reach)
        return rows


def _tests_a_mode(op: Op) -> bool:
    """Whether it tests a run-time integer argument."""
    return any(x.dtype.is_integer and x.op is not None and x.op.name == "argument" for x in op.operands)


def precision(dtype: DType) -> Any:
    return ml_dtypes.finfo(dtype.numpy)  # type: ignore[no-untyped-call, unused-ignore]
