"""Kernels whose programs are made from another kernel's trace. The scheduler and the caches take them as any other."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from pantile.ir.dtypes import DType, int32
from pantile.ir.program import TensorParam
from pantile.ir.schedule import Schedule
from pantile.language.autodiff.recipe import Recipe
from pantile.language.autodiff.replay import Forward
from pantile.language.binding import Binding, Shaped, Spec
from pantile.language.context import whole_tile
from pantile.language.definition import Definition, Traced
from pantile.language.packing import of_bytes
from pantile.language.signature import Operand
from pantile.runtime.array import Array
from pantile.runtime.recorder import current
from pantile.runtime.steps import Recordable
from pantile.runtime.tables import remember
from pantile.runtime.variants import LIMIT, Variants

Build = Callable[[Forward, Mapping[str, TensorParam]], Traced]

_SIZES = "sizes__"  # never read: its shape has the sizes that no other tensor's has


class Argument(NamedTuple):
    array: Array
    dims: tuple[str, ...]
    written: bool = False


class Call(NamedTuple):
    """A call of the kernel that others are derived from.

    Attributes:
        params: Its tensors, in any layout.
        arrays: Those that it reads, as it sees them, with the ones that are bound to functions last.
    """

    kernel: Recordable
    params: dict[str, TensorParam]
    arrays: dict[str, Array]
    sizes: dict[str, int]
    scalars: dict[str, Any]
    dtypes: dict[str, DType]
    constants: dict[str, Any]


def trace_for(
    definition: Definition,
    recipe: Recipe,
    tensors: Mapping[str, TensorParam | None],
    dims: Mapping[str, int],
    sizes: Mapping[str, int],
    scalars: Mapping[str, DType],
    constants: Mapping[str, Any],
    tiles: Mapping[str, int],
    index_dtype: DType = int32,
    default_tile: int | None = None,
) -> Forward:
    """`Definition.trace`, with the tiles that the recipe fixes."""
    given = {**tiles, **dict(recipe.pinned)}
    rows = {name: whole_tile(sizes[name], given.get(name)).tile for name in recipe.unstepped}
    traced = definition.trace(tensors, dims, sizes, scalars, constants, given | rows, index_dtype, default_tile)
    return Forward(traced, sizes, given, recipe.unstepped)


class _Definition:
    """Stands for a `Definition`. `dims` has each tensor's dimensions, and `params` the kernel's own tensors."""

    threads, bundles, _infer, outputs = None, None, None, ()

    def __init__(self, call: Call, name: str, recipe: Recipe, build: Build, arguments: Mapping[str, Argument]) -> None:
        self._base, self._params, self._recipe, self._build = call.kernel._definition, call.params, recipe, build
        self._dims = {key: each.dims for key, each in arguments.items()}
        self.name = name
        bound = call.params.keys() - {operand.name for operand in self._base.operands}
        self.operands = self.inputs = tuple(
            Operand(key, each.dims, False, False, False, each.written, False, None)
            for key, each in arguments.items()
            if key not in bound
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(self._base, name)

    def bind(self, tensors: Mapping[str, Shaped], constants: Mapping[str, Any]) -> Binding:
        sizes = {dim: size for name, x in tensors.items() for dim, size in zip(self._dims[name], x.shape, strict=True)}
        return Binding(sizes, self._dims, {name: Spec(tuple(x.shape), x.dtype) for name, x in tensors.items()})

    def trace(self, tensors: Mapping[str, TensorParam], *arguments: Any) -> Traced:
        forward = trace_for(self._base, self._recipe, self._params, *arguments[:7])
        traced = self._build(forward, {name: of_bytes(param) for name, param in tensors.items()})
        traced.program.name = self.name
        return traced


class _Derived(Recordable):
    def __init__(self, definition: Any) -> None:
        self._variants, self.name = Variants(lambda: definition, None), definition.name
        self._adopt(None, ())


def launch(
    call: Call,
    role: str,
    key: Hashable,
    recipe: Recipe,
    build: Build,
    arguments: Mapping[str, Argument],
    schedule: Schedule | None = None,
) -> Schedule:
    """Records a kernel that takes these tensors beside those that the call reads, and gives its schedule.

    `key` stands for `build`.
    """
    own = {name: Argument(array, call.params[name].dims) for name, array in call.arrays.items()}
    operands = {operand.name for operand in call.kernel._definition.operands}
    given = {name: each for name, each in own.items() if name in operands} | dict(arguments)
    bound = {name: each for name, each in own.items() if name not in operands}
    known = {dim for each in (*given.values(), *bound.values()) for dim in each.dims}
    if lacking := tuple(dim for dim in call.sizes if dim not in known):
        given[_SIZES] = Argument(_shaped(next(iter(given.values())).array, [call.sizes[x] for x in lacking]), lacking)
    given |= bound
    form = tuple((name, each.dims, each.written) for name, each in given.items())
    table, key = call.kernel._variants.derived, (role, key, recipe, form, *call.params.values())
    if key not in table:
        remember(table, key, _Derived(_Definition(call, f"{call.kernel.name}_{role}", recipe, build, given)), LIMIT)
    kernel: _Derived = table[key]
    if schedule is not None:
        kernel = _scheduled(table, key, schedule)
    arrays: dict[str, Array | None] = {name: each.array for name, each in given.items()}
    return kernel._record(current(), arrays, call.scalars, call.dtypes, call.constants)[0].schedule


def _scheduled(table: dict[Hashable, Any], key: Hashable, schedule: Schedule) -> _Derived:
    """The kernel under this key, with a schedule. They share their traces."""
    if (key, schedule) not in table:
        other = object.__new__(_Derived)
        other._variants, other.name = table[key]._variants, table[key].name
        other._adopt(schedule, ())
        remember(table, (key, schedule), other, LIMIT)
    return table[key, schedule]  # type: ignore[no-any-return]


def _shaped(array: Array, shape: Sequence[int]) -> Array:
    return Array(array.memory, array.offset, shape, [0] * len(shape))
