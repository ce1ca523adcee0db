"""How each tensor lies in HBM during a kernel, so that every access to it is one aligned copy.

DMA addresses an array's leading axes freely, and its last two only in whole hardware tiles: 128 lanes by
8 rows of 32 bits. So the dimensions that spans run along go last, padded with zeros, and the others lead.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pantile.compiler.tile import masks
from pantile.ir import integers
from pantile.ir.core import Op, Value
from pantile.ir.dtypes import DType, bool_, float32, int32
from pantile.ir.program import Program, Stride, TensorParam
from pantile.tpu.subset import OutsideSubset

LANES = 128
_SMEM_WORDS = 1 << 17  # half of the scalar memory


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step


@dataclass(frozen=True)
class Reach:
    """What an access takes along one dimension. A point has size 1, and no `axis` in the tile's matrix."""

    start: Value
    size: int = 1
    axis: int | None = None
    extent: Value | None = None
    flush: bool = True

    @property
    def is_tiled(self) -> bool:
        """Whether it starts on a multiple of its size."""
        return integers.is_multiple(self.start, self.size)


def reaches(op: Op) -> list[Reach]:
    shape, extents = masks.accessed(op).shape, masks.extents(op)
    return [
        Reach(start)
        if index.kind == "point"
        else Reach(start, shape[index.axis], index.axis + 2 - len(shape), extents.get(index.axis), index.flush)
        for index, start in zip(op.attrs["index"], op.operands)
    ]


@dataclass
class Side:
    """One of the last two axes in HBM.

    Attributes:
        dim: The tensor's dimension, or None for an axis that is only padding.
        step: Copies start and end on multiples of this.
        block: If set, every access is a tile of this size, and each such tile is padded to a multiple of `step`.
        front: Zeros before position 0, for spans that may start outside.
        length: With all padding.
    """

    dim: int | None
    step: int
    block: int | None = None
    front: int = 0
    length: int = 0

    def is_regular(self, reach: Reach) -> bool:
        """Whether a window holds the tile and nothing else of the tensor."""
        return self.block is not None or (reach.is_tiled and reach.size % self.step == 0)

    def is_shifted(self, reach: Reach) -> bool:
        """Whether the tile may start anywhere in its window."""
        return self.block is None and not integers.is_multiple(reach.start, self.step)

    def window(self, reach: Reach) -> int:
        return round_up(reach.size + (self.step - 1) * self.is_shifted(reach), self.step)


@dataclass
class Layout:
    """A tensor in HBM, with its `leading` dimensions and then two `sides`; or with no sides, flat in SMEM.

    Attributes:
        stored: The dtype there. Bools, and arrays of single rows, are widened to 32 bits.
        repeated: Leading dimensions with a stride of zero, of which one position is kept.
    """

    param: TensorParam
    shape: tuple[int, ...]
    stored: DType
    leading: list[int]
    repeated: list[int]
    sides: list[Side]
    sites: Sequence[Op]

    def kept(self, dim: int) -> int:
        return 1 if dim in self.repeated else max(self.shape[dim], 1)

    @property
    def padded(self) -> tuple[int, ...]:
        return (*map(self.kept, self.leading), *(side.length for side in self.sides))

    def packing(self, x: str) -> str:
        """The expression that lays out the JAX array `x`."""
        shape = [1 if dim in self.repeated else size for dim, size in enumerate(self.shape)]
        if self.repeated:
            x += f"[{', '.join(':1' if dim in self.repeated else ':' for dim in range(max(self.repeated) + 1))}]"
        if self.stored is not self.param.dtype:
            x += f".astype(jnp.{self.stored})"
        if self._order != sorted(self._order):
            x += f".transpose{tuple(self._order)}"
        if not self.sides:
            return f"{x}.reshape(-1)" if math.prod(shape) else f"jnp.zeros({math.prod(self.padded)}, jnp.{self.stored})"
        sizes = self._arranged(shape)
        if len(sizes) != len(shape):
            x += f".reshape{sizes}"
        return x if sizes == self.padded else f"pad({x}, {self.padded}{self._options})"

    def unpacking(self, x: str) -> str:
        """The inverse of `packing`, for a tensor that is written."""
        sizes = self._arranged(self.shape)
        if sizes != self.padded:
            x = f"unpad({x}, {sizes}{self._options})"
        if len(sizes) != len(self.shape):
            x += f".reshape({tuple(self.shape[dim] for dim in self._order)})"
        if self._order != sorted(self._order):
            x += f".transpose{tuple(map(self._order.index, range(len(self.shape))))}"
        return x if self.stored is self.param.dtype else f"{x}.astype({dtype_name(self.param.dtype)})"

    @property
    def _order(self) -> list[int]:
        return [*self.leading, *(side.dim for side in self.sides if side.dim is not None)]

    def _arranged(self, shape: Sequence[int]) -> tuple[int, ...]:
        return (*(shape[dim] for dim in self.leading), *(1 if s.dim is None else shape[s.dim] for s in self.sides))

    @property
    def _options(self) -> str:
        fronts = tuple(side.front for side in self.sides)
        blocks = tuple(
            (side.block, pitch) if side.block and side.length > (pitch := round_up(side.block, side.step)) else None
            for side in self.sides
        )
        return f", fronts={fronts}" * any(fronts) + f", blocks={blocks}" * any(blocks)


def dtype_name(dtype: DType) -> str:
    return "jnp.bool_" if dtype is bool_ else f"jnp.{dtype}"


def choose(program: Program, sizes: Mapping[str, int]) -> dict[str, Layout]:
    """A layout for each tensor that the program touches."""
    sites: dict[str, list[Op]] = defaultdict(list)
    for op in program.body.walk():
        if op.name in ("load", "store"):
            sites[op.attrs["tensor"]].append(op)
    layouts, room = {}, _SMEM_WORDS
    for name, param in program.tensors.items():
        if name not in sites:
            continue
        shape = tuple(sizes[dim] for dim in param.dims)
        layout = _layout(param, shape, sites[name], [])
        words = round_up(math.prod(layout.padded), 1024)
        if param.writable or words > room or any(masks.accessed(op).shape for op in sites[name]):
            layout = _layout(param, shape, sites[name], _sides(param, shape, sites[name]))
        else:
            room -= words
        layouts[name] = layout
    return layouts


def _layout(param: TensorParam, shape: tuple[int, ...], sites: Sequence[Op], sides: list[Side]) -> Layout:
    leading = [dim for dim in range(len(shape)) if all(side.dim != dim for side in sides)]
    repeated = [dim for dim in leading if param.strides[dim] is Stride.ZERO and not param.writable]
    widened = param.dtype is bool_ or (param.dtype.is_narrow and not (sides and sides[0].dim is not None))
    stored = (float32 if param.dtype.is_float else int32) if widened else param.dtype
    return Layout(param, shape, stored, leading, repeated, sides, sites)


def _sides(param: TensorParam, shape: tuple[int, ...], sites: Sequence[Op]) -> list[Side]:
    along = list(zip(*map(reaches, sites), strict=True))
    dims = [dim for dim, each in enumerate(along) if any(reach.size > 1 for reach in each)]
    if len(dims) > 2:
        names = ", ".join(param.dims[dim] for dim in dims)
        message = f"on a TPU, spans may run along two dimensions of a tensor, but {param.name} has them along {names}"
        raise OutsideSubset(message, sites[-1].location)
    rows = 8 if param.dtype is bool_ else 32 // param.dtype.bytes
    if len(dims) == 2 and param.strides[dims[0]] is Stride.UNIT:  # a transposed view stays as it is, if it can
        swapped = Side(dims[1], rows), Side(dims[0], LANES)
        if all(side.is_regular(reach) for side, dim in zip(swapped, dims[::-1]) for reach in along[dim]):
            dims.reverse()
    sides = [Side(None, 1, length=1), Side(None, LANES, length=LANES)]
    for place, dim in zip((1, 0), reversed(dims)):
        sides[place] = _fitted(Side(dim, LANES if place else rows), along[dim], max(shape[dim], 1))
    return sides


def _fitted(side: Side, along: Sequence[Reach], size: int) -> Side:
    """Pads a side until every window lies inside it."""
    tile = along[0].size
    if tile % side.step and all(reach.size == tile and reach.is_tiled for reach in along):
        side.block, side.length = tile, -(-size // tile) * round_up(tile, side.step)
        return side
    end = round_up(size, side.step)
    for reach in along:
        start = integers.facts(reach.start)
        if side.is_regular(reach):
            end = max(end, round_up(size, reach.size))
            continue
        last = min(max(start.high, 0), round_up(size, side.step))
        end = max(end, last // side.step * side.step + side.window(reach))
        if start.low < 0:
            side.front = max(side.front, round_up(reach.size, side.step))
    side.length = side.front + end
    return side
