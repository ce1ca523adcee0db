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


class Parameters:
    """`buffer` holds a slot for each value of a call, and then the fixed parameters.

    Attributes:
        pack: `pack(buffer, 0, *values)` writes a call's addresses and varying scalars.
        pointers: The address of each parameter, as drivers take them. A tensor map's is left to the caller.
    """

    def __init__(
        self,
        parameters: Sequence[Parameter],
        tensors: Tensors,
        sizes: Sizes,
        scalars: Scalars,
        varying: Sequence[str],
        members: bytes = b"",
    ) -> None:
        """With `members`, from `members_of`, the first of `tensors` are those of the table."""
        dtypes = {each.name: each.dtype.name for each in parameters if each.kind == "scalar"}
        # A scalar that the kernel never reads has no dtype here, and is packed as a truth value, which any number is.
        formats = ["Q"] * len(tensors) + [_FORMATS[dtypes.get(name, "bool")] for name in varying]
        free = _SLOT * len(formats)
        self.pack = struct.Struct("".join(formats)).pack_into
        addresses = sum(each.number for each in parameters if each.kind == "addresses")  # all are copied, used or not
        self.buffer = ctypes.create_string_buffer(free + _SLOT * (len(parameters) + addresses) + len(members))
        self.pointers = (ctypes.c_void_p * len(parameters))()
        start = ctypes.addressof(self.buffer)
        for position, each in enumerate(parameters):
            if each.kind == "pointer" and each.name in tensors:
                self.pointers[position] = start + _SLOT * list(tensors).index(each.name)
            elif each.kind == "scalar" and each.name in varying:
                self.pointers[position] = start + _SLOT * (len(tensors) + varying.index(each.name))
            elif each.kind == "addresses":
                self.pointers[position] = start
            elif each.kind == "members":
                self.pointers[position] = ctypes.memmove(start + free, members, len(members))
                free += -(-len(members) // _SLOT) * _SLOT
            elif each.kind != "map":
                form = "Q" if each.kind == "pointer" else _FORMATS[each.dtype.name]
                struct.pack_into(form, self.buffer, free, _value(each, tensors, sizes, scalars))
                self.pointers[position] = start + free
                free += _SLOT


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
