"""A generated program with all that a call of it needs, as plain data."""

from __future__ import annotations

import hashlib
import linecache
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from pantile.ir.dtypes import DType, bool_, convert, limits
from pantile.ir.program import ALIGNMENT
from pantile.ir.schedule import Schedule
from pantile.language.signature import batch_dim
from pantile.runtime.kernel import Kernel
from pantile.testing import data

Layout = Literal["dense", "padded", "transposed", "misaligned", "spaced", "broadcast"]

INDENT = "    "
_MARGIN = 64  # bytes on each side of a tensor, which must come back as they were
_EDGES = (0.0, -0.0, 0.5, -0.5, 1.5, 2.5, 449.0, 65520.0, 2.0**31, -(2.0**63), math.inf, -math.inf, math.nan)


@dataclass(frozen=True)
class Tensor:
    """A parameter and its contents.

    Attributes:
        dims: Those after the batch dimensions.
        bound: Its elements are whole numbers up to this magnitude. With no bound they are any bits.
        batch: For each batch dimension, whether it has it or broadcasts.
        settled: Whether the language fixes every bit that is written to it, even of a NaN or of a zero's sign.
        values: Its elements, where they cannot be random.
    """

    name: str
    dims: tuple[str, ...]
    dtype: DType
    bound: float
    role: Literal["input", "optional", "absent", "in place", "output"] = "input"
    layout: Layout = "dense"
    batch: tuple[bool, ...] = ()
    settled: bool = True
    values: tuple[int, ...] | None = None

    @property
    def is_written(self) -> bool:
        return self.role in ("in place", "output")

    def entry(self, listed: bool) -> str:
        """Its part of the signature."""
        dims = " ".join(("...",) * bool(self.batch) + self.dims) or "()"
        dims = f"[{dims}]" if listed else dims
        return dims + {"optional": "?", "absent": "?", "in place": "!", "output": f": {self.dtype}"}.get(self.role, "")


@dataclass(frozen=True)
class Placed:
    """A tensor's elements somewhere in a buffer."""

    buffer: NDArray[Any]
    shape: tuple[int, ...]
    strides: list[int]
    offset: int

    def view(self, buffer: Any = None) -> Any:
        """The tensor, in its own buffer or in a copy of that."""
        return data.view(self.buffer if buffer is None else buffer, self.shape, self.strides, self.offset)


@dataclass(frozen=True)
class Case:
    """`body` has the kernel's lines, of which the first `fixed` declare its grid.

    If it is `listed`, each tensor is the second member of a list.
    """

    seed: int
    tensors: tuple[Tensor, ...]
    body: tuple[str, ...]
    fixed: int
    schedule: Schedule
    sizes: Mapping[str, int]
    scalars: Mapping[str, Any] = field(default_factory=dict)
    listed: bool = False

    def mentions(self, name: str) -> bool:
        return any(re.search(rf"\b{name}\b", line) for line in self.body)

    @property
    def source(self) -> str:
        inputs, outputs = ([x for x in self.tensors if (x.role == "output") == side] for side in (False, True))
        signature = " -> ".join(", ".join(x.entry(self.listed) for x in side) for side in (inputs, outputs))
        parameters = ", ".join([*(x.name for x in (*inputs, *outputs)), *self.scalars])
        heading = f'import pantile as pt\n\n\n@pt.kernel("{signature.strip()}", schedule=SCHEDULE)\n'
        heading += f"def fuzzed({parameters}):\n"
        return heading + "".join(f"{INDENT}{line}\n" for line in self.body)

    def without_spare_tiles(self) -> Case:
        """A dimension's tile goes when no tensor or statement names it."""
        named = set(re.findall(r"\w+", self.source))
        tile = {dim: size for dim, size in self.schedule.tile.items() if dim in named or not dim.isidentifier()}
        return replace(self, schedule=replace(self.schedule, tile=tile))

    def kernel(self) -> Kernel:
        source = self.source
        file = f"<fuzzed-{hashlib.sha256(source.encode()).hexdigest()[:8]}>"
        linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
        names: dict[str, Any] = {"__name__": "fuzzed", "SCHEDULE": self.schedule}
        exec(compile(source, file, "exec", dont_inherit=True), names)
        made: Kernel = names["fuzzed"]
        return made

    def shape(self, tensor: Tensor) -> tuple[int, ...]:
        batch = [self.sizes[batch_dim(i)] if own else 1 for i, own in enumerate(tensor.batch)]
        return (*batch, *(self.sizes[dim] for dim in tensor.dims))

    def place(self) -> dict[str, Placed]:
        """Fresh memory for each tensor that is given. It is the same every time, whatever else the case holds."""
        return {x.name: _placed(x, self.shape(x), self.seed) for x in self.tensors if x.role != "absent"}

    def __str__(self) -> str:
        tensors = [
            f"{x.name}: None" if x.role == "absent" else f"{x.name}: {x.dtype}{list(self.shape(x))}, {x.layout}"
            for x in self.tensors
        ]
        scalars = [f"{name} = {value}" for name, value in self.scalars.items()]
        return "\n".join([self.source, f"SCHEDULE = {self.schedule}", *tensors, *scalars])


def _placed(tensor: Tensor, shape: tuple[int, ...], seed: int) -> Placed:
    generator = np.random.default_rng([seed, *tensor.name.encode()])
    dtype, layout, rank = tensor.dtype, tensor.layout, len(shape)
    unit, order, room, stored = ALIGNMENT // dtype.bytes, list(range(rank)), list(shape), list(shape)
    if layout == "transposed" and rank > 1:
        order.append(order.pop(int(generator.integers(max(rank - 3, 0), rank - 1))))
    if layout in ("padded", "transposed") and rank:
        room[order[-1]] += -room[order[-1]] % unit + unit * int(generator.integers(2))
    strides = [stride * (2 if layout == "spaced" else 1) for stride in data.dense_strides(room, order)]
    if layout == "broadcast" and rank:
        axis = int(generator.integers(rank))
        strides[axis], stored[axis] = 0, min(shape[axis], 1)
    margin = _MARGIN // dtype.bytes
    offset = margin + (layout == "misaligned")
    size = (offset + data.extent(shape, strides) + margin) * dtype.bytes
    memory = np.empty(size + ALIGNMENT, np.uint8)
    buffer = memory[-memory.ctypes.data % ALIGNMENT :][:size].view(dtype.numpy)
    buffer[...] = math.nan if dtype.is_float else limits(dtype)[1]
    Placed(buffer, tuple(stored), strides, offset).view()[...] = _contents(tensor, tuple(stored), generator)
    return Placed(buffer, shape, strides, offset)


def _contents(tensor: Tensor, shape: tuple[int, ...], generator: np.random.Generator) -> NDArray[Any]:
    dtype, count = tensor.dtype, math.prod(shape)
    if tensor.values is not None:
        return np.array(tensor.values, dtype.numpy)
    if dtype is bool_:
        return np.asarray(generator.random(shape) < 0.5)
    if math.isfinite(tensor.bound):
        high = int(tensor.bound)
        return convert(generator.integers(0 if dtype.kind == "uint" else -high, high, shape, endpoint=True), dtype)
    if dtype.is_float:
        edges, usual = convert(np.array(_EDGES), dtype), convert(generator.standard_normal(count) * 20, dtype)
    else:
        edges, usual = np.array([*limits(dtype), 0, 1], dtype.numpy), convert(generator.integers(-9, 9, count), dtype)
    bits = generator.integers(256, size=count * dtype.bytes, dtype=np.uint8).view(dtype.numpy)
    kinds = generator.random(count)
    return np.where(kinds < 0.05, generator.choice(edges, count), np.where(kinds < 0.5, usual, bits)).reshape(shape)
