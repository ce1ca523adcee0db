"""A kernel's parameters, laid out once so that a launch only patches those that change."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Sequence

from pantile.backends.codegen.artifacts import Parameter
from pantile.backends.protocol import Scalars, Sizes, Tensors

_SLOT = 8
_FORMATS = {"bool": "?7x", "int32": "i4x", "uint32": "I4x", "int64": "q", "uint64": "Q", "float32": "f4x"}


class Parameters:
    """`buffer` holds a slot for each value of a call, and then the fixed parameters.

    Attributes:
        pack: `pack(buffer, 0, *values)` writes a call's addresses and varying scalars.
        pointers: The address of each parameter, as drivers take them. A tensor map's is left to the caller.
    """

    def __init__(
        self, parameters: Sequence[Parameter], tensors: Tensors, sizes: Sizes, scalars: Scalars, varying: Sequence[str]
    ) -> None:
        dtypes = {each.name: each.dtype.name for each in parameters if each.kind == "scalar"}
        # A scalar that the kernel never reads has no dtype here, and is packed as a truth value, which any number is.
        formats = ["Q"] * len(tensors) + [_FORMATS[dtypes.get(name, "bool")] for name in varying]
        free = _SLOT * len(formats)
        self.pack = struct.Struct("".join(formats)).pack_into
        self.buffer = ctypes.create_string_buffer(free + _SLOT * len(parameters))
        self.pointers = (ctypes.c_void_p * len(parameters))()
        start = ctypes.addressof(self.buffer)
        for position, each in enumerate(parameters):
            if each.kind == "pointer" and each.name in tensors:
                self.pointers[position] = start + _SLOT * list(tensors).index(each.name)
            elif each.kind == "scalar" and each.name in varying:
                self.pointers[position] = start + _SLOT * (len(tensors) + varying.index(each.name))
            elif each.kind != "map":
                known = sizes if each.kind == "size" else scalars
                value = tensors[each.name].strides[each.number] if each.kind == "stride" else known[each.name]
                form = "Q" if each.kind == "pointer" else _FORMATS[each.dtype.name]
                struct.pack_into(form, self.buffer, free, value)
                self.pointers[position] = start + free
                free += _SLOT
