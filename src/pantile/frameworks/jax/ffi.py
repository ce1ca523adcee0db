"""XLA's foreign function interface, through ctypes: the part of `xla/ffi/api/c_api.h` that is used, and one handler.

The handler is Python, so it takes the interpreter's lock, which JAX lets go of whenever it runs or waits for XLA. It
does not declare itself fit for command buffers, so XLA never calls it on a stream that is being captured.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import CFUNCTYPE, POINTER, Structure, byref, c_char_p, c_int, c_int32, c_int64, c_size_t, c_uint32, c_void_p

TARGET = "pantile"
"""The name of the custom call. Its one attribute is a string, the key of a plan."""

VERSION = (0, 3)

# Each constant, struct and field is spelled as in the header, which a test holds them to.
XLA_FFI_Extension_Metadata = 1
XLA_FFI_Error_Code_INTERNAL = 13
XLA_FFI_AttrType_STRING = 4

_HEAD = (("struct_size", c_size_t), ("extension_start", c_void_p))
_Function = CFUNCTYPE(c_void_p, c_void_p)


class XLA_FFI_Api_Version(Structure):
    _fields_ = (*_HEAD, ("major_version", c_int), ("minor_version", c_int))


class XLA_FFI_Metadata(Structure):
    _fields_ = (("struct_size", c_size_t), ("api_version", XLA_FFI_Api_Version), ("traits", c_uint32))


class Extension(Structure):
    """The start of every extension. The header's name for it depends on its version."""

    _fields_ = (("struct_size", c_size_t), ("type", c_int), ("next", c_void_p))


class XLA_FFI_Metadata_Extension(Structure):
    _fields_ = (("extension_base", Extension), ("metadata", POINTER(XLA_FFI_Metadata)))


class XLA_FFI_Error_Create_Args(Structure):
    _fields_ = (*_HEAD, ("message", c_char_p), ("errc", c_int))


class XLA_FFI_Stream_Get_Args(Structure):
    _fields_ = (*_HEAD, ("ctx", c_void_p), ("stream", c_void_p))


class XLA_FFI_DeviceOrdinal_Get_Args(Structure):
    _fields_ = (*_HEAD, ("ctx", c_void_p), ("device_ordinal", c_int32))


class XLA_FFI_Api(Structure):
    _fields_ = (
        *_HEAD,
        ("api_version", XLA_FFI_Api_Version),
        ("internal_api", c_void_p),
        ("XLA_FFI_Error_Create", _Function),
        ("_before_stream", c_void_p * 3),
        ("XLA_FFI_Stream_Get", _Function),
        ("_before_ordinal", c_void_p * 12),
        ("XLA_FFI_DeviceOrdinal_Get", _Function),
    )


class XLA_FFI_Buffer(Structure):
    _fields_ = (*_HEAD, ("dtype", c_int), ("data", c_void_p))


class XLA_FFI_ByteSpan(Structure):
    _fields_ = (("ptr", c_void_p), ("len", c_size_t))


class XLA_FFI_Args(Structure):
    _fields_ = (*_HEAD, ("size", c_int64), ("types", POINTER(c_int)), ("args", POINTER(POINTER(XLA_FFI_Buffer))))


class XLA_FFI_Rets(Structure):
    _fields_ = (*_HEAD, ("size", c_int64), ("types", POINTER(c_int)), ("rets", POINTER(POINTER(XLA_FFI_Buffer))))


class XLA_FFI_Attrs(Structure):
    _fields_ = (
        *_HEAD,
        ("size", c_int64),
        ("types", POINTER(c_int)),
        ("names", c_void_p),
        ("attrs", POINTER(POINTER(XLA_FFI_ByteSpan))),
    )


class XLA_FFI_CallFrame(Structure):
    _fields_ = (
        *_HEAD,
        ("api", POINTER(XLA_FFI_Api)),
        ("ctx", c_void_p),
        ("stage", c_int),
        ("args", XLA_FFI_Args),
        ("rets", XLA_FFI_Rets),
        ("attrs", XLA_FFI_Attrs),
    )


class _Refused(Exception):
    """XLA answered with an error object of its own, which the handler hands back."""


Frame = XLA_FFI_CallFrame


def key(frame: Frame) -> bytes:
    attributes = frame.attrs
    if attributes.size != 1 or attributes.types[0] != XLA_FFI_AttrType_STRING:
        raise ValueError(f"the custom call {TARGET} takes one attribute, a string")
    span = attributes.attrs[0][0]
    return ctypes.string_at(span.ptr, span.len)


def buffers(frame: Frame) -> list[int]:
    """The addresses of the operands, and then of the results."""
    args, rets = frame.args, frame.rets
    return [buffer[0].data or 0 for buffer in (*args.args[: args.size], *rets.rets[: rets.size])]


def stream(frame: Frame) -> int:
    query = XLA_FFI_Stream_Get_Args(ctypes.sizeof(XLA_FFI_Stream_Get_Args), None, frame.ctx)
    if error := frame.api[0].XLA_FFI_Stream_Get(byref(query)):
        raise _Refused(error)
    return query.stream or 0


def ordinal(frame: Frame) -> int:
    query = XLA_FFI_DeviceOrdinal_Get_Args(ctypes.sizeof(XLA_FFI_DeviceOrdinal_Get_Args), None, frame.ctx)
    if error := frame.api[0].XLA_FFI_DeviceOrdinal_Get(byref(query)):
        raise _Refused(error)
    return int(query.device_ordinal)


def _floating_point_state() -> ctypes.Array[ctypes.c_uint64]:
    state = (ctypes.c_uint64 * 16)()  # room for any platform's fenv_t
    _C.fegetenv(state)
    return state


_C = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
_USUAL_STATE = _floating_point_state()


@contextmanager
def keeping_subnormals() -> Iterator[None]:
    """XLA's threads flush subnormal numbers to zero, which would change what NumPy computes on them."""
    theirs = _floating_point_state()
    _C.fesetenv(_USUAL_STATE)
    try:
        yield
    finally:
        _C.fesetenv(theirs)


def handler(execute: Callable[[Frame], None]) -> Callable[[int], int | None]:
    """A C function for XLA to call, which the caller must keep alive. Whatever `execute` raises fails the call."""

    def handle(address: int) -> int | None:
        frame = Frame.from_address(address)
        try:
            extension = frame.extension_start
            if extension and Extension.from_address(extension).type == XLA_FFI_Extension_Metadata:
                metadata = XLA_FFI_Metadata_Extension.from_address(extension).metadata[0]
                metadata.api_version = XLA_FFI_Api_Version(ctypes.sizeof(XLA_FFI_Api_Version), None, *VERSION)
                metadata.traits = 0
            else:
                execute(frame)
        except _Refused as refusal:
            return int(refusal.args[0])
        except BaseException as error:  # ctypes would print it and return an undefined pointer
            message = f"{type(error).__name__}: {error}".encode(errors="replace")
            size = ctypes.sizeof(XLA_FFI_Error_Create_Args)
            request = XLA_FFI_Error_Create_Args(size, None, message, XLA_FFI_Error_Code_INTERNAL)
            return int(frame.api[0].XLA_FFI_Error_Create(byref(request)))
        return None

    return _Function(handle)
