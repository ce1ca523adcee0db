"""A kernel as its author wrote it: what it takes, and how it becomes a program. The runtime starts here."""

from __future__ import annotations

import inspect
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pantile.ir.dtypes import BY_NAME, DType, bool_, float32, int32, int64, limits
from pantile.ir.program import MEMBER, Program, TensorParam
from pantile.language import packing, source
from pantile.language import signature as grammar
from pantile.language.binding import Binder, Binding, Shaped, Spec
from pantile.language.bundles import Bundles, has_bundles
from pantile.language.context import Context, Tiling, Whole, setting, tracing, whole_tile
from pantile.language.functions import Function
from pantile.language.tensors import Tensor
from pantile.language.tiles import Tile
from pantile.language.tracer import Tracer

_DEFAULT_TILE = 16
_SCALAR_TYPES = {"int": int32, "float": float32, **BY_NAME, "bool_": bool_}


@dataclass(frozen=True)
class Scalar:
    """A run-time scalar parameter. `dtype` is its annotation's, if it has one."""

    name: str
    dtype: DType | None
    widens: bool  # annotated `int`: int64 when a value needs it


@dataclass(frozen=True)
class Traced:
    """A kernel's program, and the conditions under which it can be used again.

    Attributes:
        program: The program.
        tiles: The tile size that was used for each entry of `Schedule.tile` that the kernel asked for.
        wholes: What was assumed of each dimension that is loaded whole; see `fits`.
        outputs: Whether each output starts as zeros.
        tiling: How the kernel uses its `tiles`.
        still_valid: Whether every global, closure cell, attribute and helper that was read is as it was.
    """

    program: Program
    tiles: dict[str, int]
    wholes: dict[str, Whole]
    outputs: dict[str, bool]
    tiling: Tiling
    still_valid: Callable[[], bool]

    def fits(self, sizes: Mapping[str, int]) -> bool:
        """Whether tracing with these sizes, and all else the same, would give the same program."""
        return all(whole_tile(sizes[dim], whole.scheduled) == whole for dim, whole in self.wholes.items())


class Definition:
    """A Python function with its signature.

    Attributes:
        inputs, outputs, operands: The signature's tensors; `operands` is both, in order.
        scalars: The run-time scalars, in order.
        constants: The names of the compile-time values.
        defaults: The default of each scalar and compile-time value that has one.
        bundles: Present if it takes any. All the rest of this class, `signature` too, has them flattened.
        lists: The names of the operands that are lists. All the rest of this class is about one member of each.
        counters: The dimensions that count those members. `known` has their sizes, once there is a call.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        signature: str,
        *,
        outputs: Callable[..., Any] | None = None,
        threads: int | None = None,
    ) -> None:
        inputs, results, self._derived = grammar.split(signature)
        if not inspect.isfunction(function):
            raise TypeError(f"a kernel must be a Python function, got {function!r}")
        self.function, self.signature, self.name = function, signature, function.__name__
        if threads is not None and (type(threads) is not int or not 1 <= threads <= 1024):
            raise ValueError(f"{self.name}: threads must be an integer from 1 to 1024, got {threads!r}")
        self.threads = threads
        source.remember(function)
        self._infer = outputs
        parameters = list(inspect.signature(function, follow_wrapped=False).parameters.values())
        if any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters):
            raise TypeError(f"{self.name}: a kernel cannot take *args or **kwargs")
        positional = [p for p in parameters if p.kind != p.KEYWORD_ONLY]
        entries = inputs + results
        if len(positional) < len(entries):
            raise TypeError(f"{self.name}: {signature!r} has {len(entries)} tensors, but it takes {len(positional)}")
        self.bundles = Bundles(function, parameters, inputs, results) if has_bundles(function) else None
        self._labels = self.bundles.labels if self.bundles else {}
        if self.bundles:
            parameters, inputs, results = self.bundles.parameters, self.bundles.inputs, self.bundles.outputs
            positional, entries = [p for p in parameters if p.kind != p.KEYWORD_ONLY], inputs + results
            self.signature = grammar.join(inputs, results, self._derived)
        try:
            parsed = [
                grammar.parse(entry, self.label(positional[i].name), output=i >= len(inputs))
                for i, entry in enumerate(entries)
            ]
        except ValueError as error:
            raise ValueError(f"{self.name}: {error}") from None
        self.operands = tuple(x._replace(name=p.name) for x, p in zip(parsed, positional))
        self._labelled = [x._replace(dtype=x.dtype and self.label(x.dtype)) for x in parsed]
        self.inputs, self.outputs = self.operands[: len(inputs)], self.operands[len(inputs) :]
        given = {dim for operand in self.inputs for dim in operand.dims}
        given |= {name for dim in given for name in grammar.names(dim)}
        derived = (dim for x in self.outputs for dim in x.dims if given.issuperset(grammar.names(dim)))
        self.lists = frozenset(operand.name for operand in self.operands if operand.listed)
        self.counters = frozenset(operand.counter for operand in self.operands if operand.counter)
        self.known: dict[str, int] = {}
        self._named = {*given, *derived, *self._derived, *self.counters}
        self.scalars = tuple(self._scalar(p) for p in positional[len(entries) :])
        self.constants = tuple(p.name for p in parameters if p.kind == p.KEYWORD_ONLY)
        self.defaults = {p.name: p.default for p in parameters[len(entries) :] if p.default is not p.empty}
        if "out" in (*self.constants, *(scalar.name for scalar in self.scalars)):
            raise TypeError(f"{self.name}: only a tensor can be named out, as a call uses out= for the outputs")
        known = {*BY_NAME, *self.constants, *(operand.name for operand in self.operands), None}
        for operand in self.operands:
            if operand.dtype not in known:
                raise ValueError(f"{self.name}: {operand.dtype} is not a dtype, a tensor or a compile-time value")

    def label(self, name: str) -> str:
        """What messages call a tensor or a scalar: `cache.k` for a bundle's field."""
        return self._labels.get(name, name)

    def _scalar(self, parameter: inspect.Parameter) -> Scalar:
        annotation = parameter.annotation
        text = annotation if isinstance(annotation, str) else getattr(annotation, "__name__", repr(annotation))
        name, label = text.rpartition(".")[2], self.label(parameter.name)
        if name == "Tensor":
            raise TypeError(f"{self.name}: {label} is a tensor, but {self.signature!r} has no entry for it")
        dtype = _SCALAR_TYPES.get(name)
        if dtype is not None and dtype.is_narrow:
            raise TypeError(f"{self.name}: the scalar {label} must have 32 or 64 bits, got {dtype}")
        return Scalar(parameter.name, dtype, name == "int")

    def arrange(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        """Sorts a call's arguments into tensors, scalars and compile-time values, each by name and in order.

        The tensors are the inputs, the outputs (None unless passed in `out`), and those bound to `pt.function`s.
        """
        order = [*(operand.name for operand in self.inputs), *(scalar.name for scalar in self.scalars)]
        if len(args) > len(order):
            raise TypeError(
                f"{self.name} takes {len(order)} positional arguments ({', '.join(order)}), got {len(args)}"
            )
        given = dict(zip(order, args, strict=False))
        for name, value in kwargs.items():
            if name in given:
                raise TypeError(f"{self.name} got two values for {name}")
            if name != "out" and name not in order and name not in self.constants:
                hint = ": outputs are passed in out=" * any(operand.name == name for operand in self.outputs)
                raise TypeError(f"{self.name} has no argument named {name}{hint}")
            if name != "out":
                given[name] = value
        given = {**{x.name: None for x in self.inputs if x.optional}, **self.defaults, **given}
        if missing := [name for name in (*order, *self.constants) if name not in given]:
            raise TypeError(f"{self.name} is missing {', '.join(missing)}")
        out = kwargs.get("out")
        out = [None] * len(self.outputs) if out is None else out if isinstance(out, tuple | list) else [out]
        if len(out) != len(self.outputs):
            names = ", ".join(operand.name for operand in self.outputs)
            raise TypeError(f"{self.name}: out must have {len(self.outputs)} entries ({names}), got {len(out)}")
        tensors = {operand.name: given[operand.name] for operand in self.inputs}
        tensors.update(zip((operand.name for operand in self.outputs), out, strict=True))
        constants = {name: given[name] for name in self.constants}
        for name, value in constants.items():
            if isinstance(value, Function):
                for key, tensor in value.tensors.items():
                    if (bound := _bound_name(name, key)) in tensors:
                        raise TypeError(
                            f"{self.name}: {key}, which is bound to {name}, clashes with {bound}: rename one"
                        )
                    tensors[bound] = tensor
        return tensors, {scalar.name: given[scalar.name] for scalar in self.scalars}, constants

    def scalar_dtypes(self, scalars: Mapping[str, Any]) -> dict[str, DType]:
        """The dtype in which each run-time scalar is passed."""
        dtypes = {}
        for scalar in self.scalars:
            value, dtype, label = scalars[scalar.name], scalar.dtype, self.label(scalar.name)
            kind = (
                "bool" if isinstance(value, bool | np.bool_) else "int" if isinstance(value, numbers.Integral) else ""
            )
            if not kind and not isinstance(value, numbers.Real):
                raise TypeError(f"{self.name}: {label} must be a number, got {type(value).__name__}")
            dtype = dtype or {"bool": bool_, "int": int32, "": float32}[kind]
            if (dtype is bool_ and kind != "bool") or (dtype.is_integer and not kind):
                wanted = "True or False" if dtype is bool_ else "an integer"
                raise TypeError(f"{self.name}: {label} must be {wanted}, got {value!r}")
            if dtype.is_integer:
                choices = (int32, int64) if scalar.widens or scalar.dtype is None else (dtype,)
                number = value if isinstance(value, int) else int(value)  # a symbolic size stays one
                dtype = next((d for d in choices if limits(d)[0] <= number <= limits(d)[1]), None)
                if dtype is None:
                    raise ValueError(f"{self.name}: {label} must fit in {choices[-1]}, got {value}")
            dtypes[scalar.name] = dtype
        return dtypes

    def bind(self, tensors: Mapping[str, Shaped | None], constants: Mapping[str, Any]) -> Binding:
        """Checks the shapes and dtypes of a call's tensors, named as by `arrange`, and describes its outputs."""

        own = {operand.name for operand in self.operands}
        packed = {name: axis for name, axis in packing.packed_axes(tensors).items() if name in own}
        if packed:
            tensors = {
                key: packing.as_elements(x, packed[key]) if x and key in packed else x for key, x in tensors.items()
            }

        def infer() -> list[Any]:
            assert self._infer is not None
            wanted = inspect.signature(self._infer).parameters
            everything = any(p.kind == p.VAR_KEYWORD for p in wanted.values())
            options = {name: value for name, value in constants.items() if everything or name in wanted}
            if self.bundles:
                result = self._infer(*self.bundles.arguments(tensors, inputs_only=True), **options)
                shape = type(result) in (tuple, list) and all(map(_is_size, result))
                return self.bundles.flatten_outputs([result] if shape else result, "what outputs= gives")
            result = self._infer(*(tensors.get(operand.name) for operand in self.inputs), **options)
            single = hasattr(result, "shape") or all(map(_is_size, result))
            return [result] if single else list(result)

        labelled = {self.label(name): tensor for name, tensor in tensors.items()}
        binding = Binder(self.name, self._labelled, labelled, constants, self.known).bind(
            infer if self._infer else None
        )
        if self.bundles:
            names = {self.label(x.name): x.name for x in self.operands if self.label(x.name) in binding.specs}
            dims = {name: binding.dims[label] for label, name in names.items()}
            binding = Binding(binding.sizes, dims, {name: binding.specs[label] for label, name in names.items()})
        for dim in self._derived:
            if (size := grammar.evaluate(dim, binding.sizes)) is None or size < 0:
                raise ValueError(f"{self.name}: the sizes of this call do not give {dim} a size ({binding.sizes})")
            binding.sizes[dim] = size
        packing.as_bytes(self.name, binding, self.operands, packed | packing.outputs_to_pack(binding, tensors))
        for name, tensor in tensors.items():
            if name not in own and tensor is not None:
                binding.specs[name] = Spec(tuple(tensor.shape), tensor.dtype)
                binding.dims[name] = tuple(f"{name}_{axis}" for axis in range(len(tensor.shape)))
                for dim in binding.sizes.keys() & set(binding.dims[name]):
                    raise TypeError(f"{self.name}: the dimension {dim} clashes with one of a bound tensor: rename it")
                binding.sizes.update(zip(binding.dims[name], tensor.shape, strict=True))
        return binding

    def trace(
        self,
        tensors: Mapping[str, TensorParam | None],
        dims: Mapping[str, int],
        sizes: Mapping[str, int],
        scalars: Mapping[str, DType],
        constants: Mapping[str, Any],
        tiles: Mapping[str, int],
        index_dtype: DType = int32,
        default_tile: int | None = None,
        splits: Mapping[str, int] | None = None,
    ) -> Traced:
        """Runs the kernel's Python to build its program.

        Args:
            tensors: The tensors that exist, by name. The others are left out or None.
            dims: For any dimension, a number that its size is a multiple of.
            sizes: `Binding.sizes`. Only the buckets of dimensions that are loaded whole reach the program.
            scalars: From `scalar_dtypes`.
            constants: From `arrange`.
            tiles: `Schedule.tile`.
            index_dtype: int64 if a size is above `NARROW_LIMIT`.
            default_tile: The tile size for a name that `tiles` leaves out, else 16.
            splits: As for `Context`.
        """
        present = {name: tensor for name, tensor in tensors.items() if tensor is not None}
        if self.lists:
            present = {name: replace(tensor, listed=name in self.lists) for name, tensor in present.items()}
            scalars = {**scalars, MEMBER: int32}
        divisors = {dim: max(int(dim), 1) if dim.isdigit() else dims.get(dim, 1) for dim in sizes}
        present = {name: packing.of_bytes(tensor) for name, tensor in present.items()}
        paired = packing.paired_dims(self.operands, present) if self.threads is None else {}
        for name, (axis, dim) in paired.items():
            divisors[dim] = math.lcm(divisors[dim], 2 * divisors[present[name].dims[axis]])
        level = "tile" if self.threads is None else "thread"
        program = Program(self.name, level, present, dict(scalars), divisors, index_dtype=index_dtype)  # type: ignore[arg-type]
        program.threads, program.location = self.threads, source.locate(self.function)
        context = Context(program, sizes, tiles, default_tile or _DEFAULT_TILE, splits)
        context.unnamed, context.counters = set(sizes) - self._named, self.counters
        batched = {operand.name for operand in self.operands if operand.batched}
        handles = {name: Tensor(tensor, self.label(name), name in batched) for name, tensor in present.items()}
        context.paired = {dim for _, dim in paired.values()}
        for name, (axis, dim) in paired.items():
            handles[name]._param, handles[name]._paired = packing.of_elements(present[name], axis, dim), axis
        options = {**{name: self.defaults[name] for name in self.constants if name in self.defaults}, **constants}
        for name, value in options.items():
            if isinstance(value, Function) and value.tensors:
                own = {key: Tensor(present[_bound_name(name, key)], key, bound_to=name) for key in value.tensors}
                options[name] = value.bind(**own)
        with setting(tracing, context):
            flat: dict[str, Any] = {x.name: handles.get(x.name) for x in self.operands}
            flat.update((scalar.name, Tile(context.argument(scalar.name))) for scalar in self.scalars)
            arguments = self.bundles.arguments(flat) if self.bundles else [*flat.values()]
            Tracer(context).run(self.function, arguments, options)
        outputs = {operand.name: operand.zeroed for operand in self.outputs}
        return Traced(context.finish(), program.tiles, context.wholes, outputs, context.tiling, context.reads.checker())


def _is_size(value: Any) -> bool:
    """Whether it is an integer, which may be symbolic."""
    return hasattr(type(value), "__index__")


def _bound_name(constant: str, key: str) -> str:
    return f"{constant}__{key}"
