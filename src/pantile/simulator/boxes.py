"""Tensor maps as the driver encodes them, and the boxes that TMA cuts with them."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from pantile.ir.core import Op
from pantile.ir.program import TensorMap
from pantile.simulator.arrays import Array, swizzled
from pantile.simulator.errors import SimulationError
from pantile.simulator.tensors import Tensor


@dataclass
class Box:
    """The part of a box that lies inside the map: `width` elements from column `first`, in some of its rows."""

    rows: Array
    first: int
    width: int
    places: Array
    ranks: Array


class EncodedMap:
    """Follows the rules of `cuTensorMapEncodeTiled`."""

    def __init__(self, op: Op, description: TensorMap, tensor: Tensor) -> None:
        self.tensor, self._op, self._span, self.tf32 = tensor, op, description.swizzle, description.tf32
        self.sizes, self._steps, self.box = description.geometry(tensor.shape, tensor.strides, tensor.itemsize)
        inner, span, axis = self.box[0] * tensor.itemsize, self._span, description.axes[0]
        self._skips = description.element_strides(len(self.box))
        for legal, rule in (
            (1 <= len(self.sizes) == len(self.box) <= 5, "1 to 5 dimensions"),
            (tensor.address % 16 == 0, "a tensor that starts on a multiple of 16 bytes"),
            (tensor.strides[axis] == 1 or tensor.shape[axis] == 1, "a unit stride innermost"),
            (all(1 <= size <= 1 << 32 for size in self.sizes), "sizes from 1 to 2^32"),
            (
                all(0 <= step < 1 << 40 and step % 16 == 0 for step in self._steps[1:]),
                "strides of 16n bytes below 2^40",
            ),
            (all(1 <= size <= 256 for size in self.box), "box sizes from 1 to 256"),
            (self._skips[0] == 1 and max(self._skips) <= 8, "element strides up to 8, and 1 innermost"),
            (inner % 16 == 0, "a box whose rows are a multiple of 16 bytes"),
            (span in (0, 32, 64, 128), "a swizzle of 32, 64 or 128 bytes, or none"),
            (not span or inner <= span, "a box whose rows are no longer than the swizzle"),
        ):
            if not legal:
                got = f"sizes {self.sizes}, byte strides {self._steps}, box {self.box}, swizzle {span}"
                raise SimulationError(
                    "illegal", f"the tensor map of {tensor.name} needs {rule}; got {got}", op.location
                )
        if span and inner < span:
            message = f"box rows of {inner} bytes under a {span}-byte swizzle have no documented layout"
            raise SimulationError("unsupported", message, op.location)
        self.box = [-(-side // skip) for side, skip in zip(self.box, self._skips)]
        self.row_count = math.prod(self.box[1:])
        self.bytes = inner * self.row_count
        self._chunks = np.arange(0, self.bytes, 16)

    def chunks(self, address: int) -> Array:
        """Where each 16 bytes of a box lie when it starts at this shared address."""
        if address % 128:
            message = f"{self._op.name} needs a shared address that is a multiple of 128, got {address}"
            raise SimulationError("alignment", message, self._op.location)
        return swizzled(self._chunks + address, self._span)

    def cut(self, start: list[int], thread: Array) -> Box | None:
        op, itemsize = self._op, self.tensor.itemsize
        if len(start) != len(self.sizes):
            raise SimulationError("illegal", f"{op.name} needs {len(self.sizes)} coordinates", op.location)
        if start[0] * itemsize % 16:
            message = f"{op.name} starts at innermost coordinate {start[0]}, which is not a multiple of 16 bytes"
            raise SimulationError("alignment", message, op.location)
        inside = [
            range(max(-(at // skip), 0), min(box, -((at - size) // skip)))
            for at, box, size, skip in zip(start, self.box, self.sizes, self._skips)
        ]
        if not all(inside):
            return None
        corner = sum((at + i.start * skip) * step for at, i, skip, step in zip(start, inside, self._skips, self._steps))
        offsets = np.array([(corner + (1 << 63)) % (1 << 64) - (1 << 63)])
        rows = np.zeros(1, np.intp)
        for axis in reversed(range(1, len(start))):
            steps = np.arange(len(inside[axis]))
            offsets = (offsets[:, None] + steps * self._skips[axis] * self._steps[axis]).reshape(-1)
            rows = (rows[:, None] * self.box[axis] + inside[axis].start + steps).reshape(-1)
        width = len(inside[0])
        return Box(rows, inside[0].start, width, *self.tensor.locate(op, offsets // itemsize, width, thread))
