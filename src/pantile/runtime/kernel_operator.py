"""A kernel as an operator, for a framework that differentiates or traces its call. The backward pass is derived."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from pantile.ir.dtypes import DType, bool_, float32
from pantile.ir.errors import CompileError, Location
from pantile.language import signature
from pantile.runtime.array import Array, Memory, empty
from pantile.runtime.kernel import Kernel, plain_scalars
from pantile.runtime.operator import Arrays, Operator, Specs
from pantile.runtime.ranges import Family
from pantile.runtime.recorder import Late, current
from pantile.runtime.spec import TensorSpec
from pantile.runtime.tables import freeze, rebind, remember

UNBOUND = TensorSpec((), bool_)
"""Holds the place of a function's tensor."""

_LIMIT = 512
_LARGE = 2.0**127  # a smaller float is passed as it is

Saves = tuple[tuple[tuple[str, ...], DType], ...]


class NoGradient(CompileError, NotImplementedError):
    """A kernel's backward pass cannot be derived. Both frameworks raise a `RuntimeError` for their own such calls."""


def operator_for(kernel: Kernel, tensors: Mapping[str, Any], constants: Mapping[str, Any]) -> KernelOperator:
    """The operator for calls with these compile-time values, that write as this one does."""
    operands = kernel._definition.operands
    written = tuple(x.name for x in operands if x.written and tensors[x.name] is not None)
    constants = rebind(constants, itertools.repeat(UNBOUND))
    key = (tuple(tensors), written, *[freeze(value, kernel.name, name) for name, value in constants.items()])
    found: KernelOperator | None = kernel._operators.get(key)
    return found or remember(kernel._operators, key, KernelOperator(kernel, [*tensors], written, constants), _LIMIT)


class KernelOperator(Operator):
    """Its tensors are those of `Definition.arrange`. An output that is passed in `out` is written, and not returned.

    Its options are the run-time `scalars`, and for a call that is differentiated the names of the tensors that are
    `learning` and what the forward pass `saves` for them.
    """

    is_told_determinism = saves_by_size = True

    def __init__(
        self, kernel: Kernel, names: Sequence[str], written: Sequence[str], constants: Mapping[str, Any]
    ) -> None:
        self.kernel, self.names, self.constants = kernel, names, constants
        self._definition = definition = kernel._definition
        self._outputs = [operand.name for operand in definition.outputs]
        self._read = [name for name in names if name not in self._outputs]
        self.passed = [name for name in written if name in self._outputs]
        self._late = tuple(map(Late, range(len(definition.scalars))))
        takes_floats = all(scalar.dtype in (None, float32) for scalar in definition.scalars)
        self._float_dtypes = (float32,) * len(definition.scalars) if takes_floats else None
        self._saves: dict[Hashable, Saves] = {}
        self._savers: dict[Hashable, Family[list[Saves]]] = {}
        words = " ".join(f"{definition.label(name)}?{'!' * (name in written)}" for name in names)
        changed = [definition.label(name) for name in written if name not in self._outputs]
        reason = f"writes {changed[0]} in place" if changed else "takes lists of tensors" if kernel._listed else ""
        if reason:
            self.obstacle = f"it {reason} ({self._location()}). Give it one with pantile.host.Operator, or "
        backward = None if reason else self._backward
        super().__init__(kernel.name, words, {}, self._shapes, self._forward, backward, key=None)

    def __repr__(self) -> str:
        return repr(self.kernel)

    def _location(self) -> Location:
        code = self._definition.function.__code__
        return Location(code.co_filename, code.co_firstlineno)

    def returned(self, outputs: Sequence[Any], tensors: Mapping[str, Any]) -> list[Any]:
        """What the kernel returns: the operator's outputs, and in their places the tensors that were passed."""
        return [tensors[name] if y is None else y for name, y in zip(self._outputs, outputs, strict=True)]

    def late_options(self, options: dict[str, Any]) -> tuple[dict[str, Any], Sequence[Any]]:
        scalars = options["scalars"]
        if all(type(x) is float and abs(x) < _LARGE for x in scalars) and self._float_dtypes is not None:
            dtypes = self._float_dtypes
        else:
            values, types = self._scalars(scalars)
            scalars, dtypes = [*values.values()], tuple(types.values())
        return {**options, "scalars": self._late, "dtypes": dtypes}, scalars

    def _key(self, options: dict[str, Any]) -> list[Hashable]:
        """Late options are hashable as they are, and every backward pass makes this key."""
        return [*options.items()] if "dtypes" in options else super()._key(options)

    def saving_options(self, options: dict[str, Any], specs: Specs | None, learning: Sequence[bool]) -> dict[str, Any]:
        names = tuple(name for name in itertools.compress(self.names, learning) if name in self._read)
        if specs is None or not names:
            return options
        dtypes = self._scalars(options["scalars"])[1]
        key = (tuple(specs), names, *dtypes.values())
        if key not in self._saves:
            remember(self._saves, key, self._find_saves(specs, dtypes, names), _LIMIT)
        return {**options, "learning": names, "saves": self._saves[key]} if self._saves[key] else options

    def _find_saves(self, specs: Specs, dtypes: dict[str, DType], learning: tuple[str, ...]) -> Saves:
        """Working them out takes milliseconds, so each answer is kept for a range of sizes."""

        def run(numbers: Sequence[int]) -> tuple[Saves, list[Saves]]:
            left = iter(numbers)
            resized = [x and TensorSpec([next(left) for _ in x.shape], x.dtype) for x in specs]
            saves = self._saved_by(dict(zip(self.names, resized, strict=True)), dtypes, learning)
            return saves, [saves]

        numbers = [size for x in specs if x for size in x.shape]
        key = *[x and (x.ndim, x.dtype) for x in specs], learning, *dtypes.values()
        family = self._savers.get(key) or remember(self._savers, key, Family(numbers), _LIMIT)
        if found := family.find(numbers):
            return found[0]
        family.learn(numbers, saves := run(numbers)[0], run)
        return saves

    def _saved_by(self, given: Mapping[str, Any], dtypes: dict[str, DType], learning: Sequence[str]) -> Saves:
        from pantile.runtime.backward import saved_specs

        return tuple(saved_specs(self.kernel, dict(given), dtypes, dict(self.constants), learning))

    def _scalars(self, scalars: Sequence[Any], dtypes: Sequence[DType] = ()) -> tuple[dict[str, Any], dict[str, DType]]:
        names = [scalar.name for scalar in self._definition.scalars]
        values = dict(zip(names, scalars, strict=True))
        return (values, dict(zip(names, dtypes, strict=True))) if dtypes else plain_scalars(self._definition, values)

    def _shapes(self, *specs: TensorSpec | None, saves: Saves = (), **_: Any) -> tuple[Specs, Specs]:
        given = dict(zip(self.names, specs, strict=True))
        arrays = {name: spec and _dense(name, spec) for name, spec in given.items()}
        bound = iter([*arrays.values()][len(self._definition.operands) :])
        binding = self._definition.bind(arrays, rebind(self.constants, bound))
        made = [None if given[name] else binding.specs.get(name) for name in self._outputs]
        outputs = [spec and TensorSpec(*spec) for spec in made]
        # A passed output is not saved, but its spec must be, and a tensor with no elements holds one.
        passed = [TensorSpec((*x.shape, 0), x.dtype) for x in map(given.get, self._outputs) if x]
        saved = [TensorSpec([_size(dim, binding.sizes) for dim in dims], dtype) for dims, dtype in saves]
        return outputs, [*(given[name] for name in self._read), *passed, *saved]

    def _forward(
        self,
        *arrays: Array | None,
        save: bool,
        scalars: Sequence[Any],
        dtypes: Sequence[DType] = (),
        learning: Sequence[str] = (),
        saves: Saves = (),
    ) -> tuple[Arrays, Arrays]:
        given = dict(zip(self.names, arrays, strict=True))
        values, types = self._scalars(scalars, dtypes)
        inputs = [TensorSpec(x.shape, x.dtype) if x else None for x in arrays]
        specs = self._shapes(*inputs, saves=saves)[1] if save else []
        residuals = [given[name] for name in self._read]
        residuals += [empty(spec.shape, spec.dtype) for spec in specs[len(residuals) :] if spec]
        if save and self._fits(saves, given, types, learning):
            from pantile.runtime.backward import record_forward

            outputs, saved = record_forward(self.kernel, given, values, types, dict(self.constants), learning)
            residuals[-len(saves) :] = saved
        else:
            outputs = self.kernel._record(current(), given, values, types, dict(self.constants))[1]
        return [None if given[name] else y for name, y in zip(self._outputs, outputs, strict=True)], residuals

    def _fits(self, saves: Saves, given: Mapping[str, Any], dtypes: dict[str, DType], learning: Sequence[str]) -> bool:
        """A graph saves what suited the sizes that it was traced with. At others, the backward pass may recompute."""
        specs = {name: x and TensorSpec(x.shape, x.dtype) for name, x in given.items()}
        return bool(saves) and self._saved_by(specs, dtypes, learning) == saves

    def _backward(
        self,
        grads: Arrays,
        residuals: Arrays,
        wanted: Specs,
        *,
        scalars: Sequence[Any],
        dtypes: Sequence[DType] = (),
        learning: Sequence[str] = (),
        saves: Saves = (),
        deterministic: bool = False,
    ) -> Arrays:
        from pantile.runtime.backward import record_backward

        rest = iter(residuals)
        given: dict[str, Any] = dict.fromkeys(self.names) | dict(zip(self._read, rest, strict=False))
        given |= {name: TensorSpec(x.shape[:-1], x.dtype) for name, x in zip(self.passed, rest, strict=False) if x}
        names = [name for name, spec in zip(self.names, wanted, strict=True) if spec]
        for output in self._definition.outputs:
            if output.name in names and not output.zeroed:
                raise NoGradient(
                    f"{self.name} has no gradient for what {output.name} held before it was written: pass a tensor "
                    "that does not require one in out=, or give the kernel a gradient with pantile.host.Operator",
                    self._location(),
                )
        names = [name for name in names if name in self._read]
        values, types = self._scalars(scalars, dtypes)
        saved = [x for x in rest if x] if names == [*learning] and self._fits(saves, given, types, learning) else []
        gradients = dict(zip([*self._outputs, *self.passed], grads, strict=True))
        try:
            found = record_backward(
                self.kernel, given, gradients, values, types, dict(self.constants), names, saved, deterministic
            )
        except CompileError as problem:
            raise NoGradient(problem.message, problem.location) from None
        return [found.get(name) if name in names else None for name in self.names]


def _dense(name: str, spec: TensorSpec) -> Array:
    """What `outputs=` is given. Sizes may be symbolic, so none is compared."""
    strides = [*itertools.accumulate(reversed(spec.shape), operator.mul, initial=1)][-2::-1]
    return Memory(spec.dtype, spec.shape, tuple(strides), 0, name).whole()


def _size(dim: str, sizes: Mapping[str, int]) -> Any:
    return sizes[dim] if dim in sizes else signature.evaluate(dim, sizes)
