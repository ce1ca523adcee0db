"""A kernel's parameters, laid out once so that a launch only patches those that change."""

from __future__ import annotations

import ctypes
import itertools
import struct
from collections.abc import Sequence

from pantile.backends.codegen.artifacts import Parameter, Table
from pantile.backends.protocol import Member, Scalars, Sizes, Tensors

_SLOT = 8
_FORMATS = {"bool": "?7x", "int32": "i4x", "uint32": "I4x", "int64": "q", "uint64": "Q", "float32": "f4x"}

MAP_BYTES = 128
"""The size of a tensor map, and its alignment."""


class Parameters:
    """Where the parameters lie in a launcher's buffer, whatever the sizes.

    It has the address of each, as drivers take them; a slot for each value of a call; the fixed ones; and the maps.

    Attributes:
        pack: `pack(buffer, first, *values)` writes a call's addresses and varying scalars.
        maps: Each tensor map's parameter, the position of its tensor among those values, and its offset.
    """

    def __init__(
        self, parameters: Sequence[Parameter], tensors: Sequence[str], varying: Sequence[str], members: int = 0
    ) -> None:
        """With so many bytes from `members_of`, the first of `tensors` are those of the table."""
        dtypes = {each.name: each.dtype.name for each in parameters if each.kind == "scalar"}
        # A scalar that the kernel never reads has no dtype here, and is packed as a truth value, which any number is.
        formats = ["Q"] * len(tensors) + [_FORMATS[dtypes.get(name, "bool")] for name in varying]
        self.pack, self._first = struct.Struct("".join(formats)).pack_into, _SLOT * len(parameters)
        self.maps: list[tuple[Parameter, int, int]] = []
        self._fixed: list[Parameter] = []
        form, self._offsets = f"{len(parameters)}Q{_SLOT * len(formats)}x", []
        for each in parameters:
            offset = struct.calcsize(form)
            if each.kind == "pointer" and each.name in tensors:
                offset = self._first + _SLOT * tensors.index(each.name)
            elif each.kind == "scalar" and each.name in varying:
                offset = self._first + _SLOT * (len(tensors) + varying.index(each.name))
            elif each.kind == "addresses":
                offset = self._first
            elif each.kind == "map":
                gap = -offset % MAP_BYTES
                form, offset = f"{form}{gap + MAP_BYTES}x", offset + gap
                self.maps.append((each, tensors.index(each.name), offset))
            else:
                wide = {"pointer": "Q", "members": f"{-(-members // _SLOT) * _SLOT}s"}
                form += wide.get(each.kind) or _FORMATS[each.dtype.name]
                self._fixed.append(each)
            self._offsets.append(offset)
        addresses = sum(each.number for each in parameters if each.kind == "addresses")  # all are copied, used or not
        self._fill = struct.Struct(form).pack_into
        self._buffer = ctypes.c_char * (struct.calcsize(form) + _SLOT * addresses + MAP_BYTES)

    def fixed(self, tensors: Tensors, sizes: Sizes, scalars: Scalars, members: bytes = b"") -> tuple[object, ...]:
        """The values that no launch changes."""
        return tuple(members if x.kind == "members" else _value(x, tensors, sizes, scalars) for x in self._fixed)

    def allocate(self, fixed: Sequence[object]) -> tuple[ctypes.Array[ctypes.c_char], int, int]:
        """A buffer with those values, the offset of the first slot that `pack` writes, and the address of its start."""
        buffer = self._buffer()
        start = ctypes.addressof(buffer)
        start += (gap := -start % MAP_BYTES)
        self._fill(buffer, gap, *[start + offset for offset in self._offsets], *fixed)
        return buffer, gap + self._first, start


def _value(parameter: Parameter, tensors: Tensors, sizes: Sizes, scalars: Scalars) -> float:
    if parameter.kind == "stride":
        return tensors[parameter.name].strides[parameter.number]
    return (sizes if parameter.kind == "size" else scalars)[parameter.name]


def members_of(table: Table, members: Sequence[Member], blocks: Sequence[int]) -> bytes:
    """The part of a table that no call changes. `blocks` are how many each member has."""
    data, unused = b"", [0] * (table.capacity - len(members))
    for column in table.columns:
        values = [_value(column, *member) for member in members]
        data += struct.pack(f"{table.capacity}{_FORMATS[column.dtype.name][0]}", *values, *unused)
    starts = [0, *itertools.accumulate(blocks)]
    return data + struct.pack(f"{table.bounds}i", *starts, *starts[-1:] * (table.bounds - len(starts)))
