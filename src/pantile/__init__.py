"""Pantile: a Python language for GPU kernels, its compiler, and operators written in it."""

import importlib as _importlib
import inspect as _inspect
import typing as _typing

from pantile.backends.checking import raise_failed_checks as raise_failed_checks
from pantile.backends.simulation import simulate as simulate
from pantile.ir.dtypes import DType as DType
from pantile.ir.dtypes import bfloat16 as bfloat16
from pantile.ir.dtypes import bool_ as bool_
from pantile.ir.dtypes import float4_e2m1fn as float4_e2m1fn
from pantile.ir.dtypes import float8_e4m3fn as float8_e4m3fn
from pantile.ir.dtypes import float8_e4m3fnuz as float8_e4m3fnuz
from pantile.ir.dtypes import float8_e5m2 as float8_e5m2
from pantile.ir.dtypes import float8_e5m2fnuz as float8_e5m2fnuz
from pantile.ir.dtypes import float8_e8m0fnu as float8_e8m0fnu
from pantile.ir.dtypes import float16 as float16
from pantile.ir.dtypes import float32 as float32
from pantile.ir.dtypes import int8 as int8
from pantile.ir.dtypes import int16 as int16
from pantile.ir.dtypes import int32 as int32
from pantile.ir.dtypes import int64 as int64
from pantile.ir.dtypes import uint8 as uint8
from pantile.ir.dtypes import uint16 as uint16
from pantile.ir.dtypes import uint32 as uint32
from pantile.ir.dtypes import uint64 as uint64
from pantile.ir.errors import CheckError as CheckError
from pantile.ir.errors import CompileError as CompileError
from pantile.ir.schedule import Schedule as Schedule
from pantile.language import thread as thread
from pantile.language.arrays import all as all
from pantile.language.arrays import any as any
from pantile.language.arrays import arange as arange
from pantile.language.arrays import argmax as argmax
from pantile.language.arrays import argmin as argmin
from pantile.language.arrays import concatenate as concatenate
from pantile.language.arrays import cumprod as cumprod
from pantile.language.arrays import cumsum as cumsum
from pantile.language.arrays import dot as dot
from pantile.language.arrays import full as full
from pantile.language.arrays import full_like as full_like
from pantile.language.arrays import max as max
from pantile.language.arrays import min as min
from pantile.language.arrays import sum as sum
from pantile.language.arrays import zeros as zeros
from pantile.language.assembly import asm as asm
from pantile.language.bundles import bundle as bundle
from pantile.language.checking import check as check
from pantile.language.combining import reduce as reduce
from pantile.language.combining import scan as scan
from pantile.language.derivatives import with_derivative as with_derivative
from pantile.language.functions import Function as Function
from pantile.language.functions import function as function
from pantile.language.gathering import histogram as histogram
from pantile.language.gathering import take_along_axis as take_along_axis
from pantile.language.gradients import accumulate_gradients as accumulate_gradients
from pantile.language.grid import index as index
from pantile.language.grid import ragged as ragged
from pantile.language.grid import split as split
from pantile.language.grid import steps as steps
from pantile.language.grid import tile as tile
from pantile.language.grid import tile_size as tile_size
from pantile.language.grid import unroll as unroll
from pantile.language.maths import abs as abs
from pantile.language.maths import cdiv as cdiv
from pantile.language.maths import ceil as ceil
from pantile.language.maths import clamp as clamp
from pantile.language.maths import cos as cos
from pantile.language.maths import erf as erf
from pantile.language.maths import exp as exp
from pantile.language.maths import exp2 as exp2
from pantile.language.maths import expm1 as expm1
from pantile.language.maths import floor as floor
from pantile.language.maths import isnan as isnan
from pantile.language.maths import log as log
from pantile.language.maths import log1p as log1p
from pantile.language.maths import log2 as log2
from pantile.language.maths import maximum as maximum
from pantile.language.maths import minimum as minimum
from pantile.language.maths import mul_high as mul_high
from pantile.language.maths import pow as pow
from pantile.language.maths import reciprocal as reciprocal
from pantile.language.maths import round_even as round_even
from pantile.language.maths import rsqrt as rsqrt
from pantile.language.maths import sigmoid as sigmoid
from pantile.language.maths import sin as sin
from pantile.language.maths import sqrt as sqrt
from pantile.language.maths import tanh as tanh
from pantile.language.maths import where as where
from pantile.language.ordering import argsort as argsort
from pantile.language.ordering import sort as sort
from pantile.language.printing import print as print
from pantile.language.random import random_bits as random_bits
from pantile.language.random import random_bits4 as random_bits4
from pantile.language.random import uniform as uniform
from pantile.language.random import uniform4 as uniform4
from pantile.language.spans import Span as Span
from pantile.language.spans import size as size
from pantile.language.spans import span as span
from pantile.language.spans import unravel as unravel
from pantile.language.tensors import Tensor as Tensor
from pantile.language.tensors import atomic_add as atomic_add
from pantile.language.tensors import atomic_and as atomic_and
from pantile.language.tensors import atomic_compare_exchange as atomic_compare_exchange
from pantile.language.tensors import atomic_exchange as atomic_exchange
from pantile.language.tensors import atomic_max as atomic_max
from pantile.language.tensors import atomic_min as atomic_min
from pantile.language.tensors import atomic_or as atomic_or
from pantile.language.tensors import atomic_xor as atomic_xor
from pantile.language.tensors import load as load
from pantile.language.tensors import store as store
from pantile.language.tiles import Tile as Tile
from pantile.runtime.kernel import Kernel as Kernel
from pantile.runtime.kernel import kernel as kernel
from pantile.runtime.spec import Call as Call
from pantile.runtime.spec import TensorSpec as TensorSpec

__version__ = "0.1.0"

_importlib.import_module("pantile.integrations")  # which hooks into DTensor and transformers

# Imported on first use, which keeps `import pantile` quick and free of any framework.
_MODULES = ("distributed", "host", "nn", "nnx", "ops", "testing")
_HOMES = {
    "Match": "pantile.integrations.matches",
    "PagedDecoder": "pantile.integrations.decoder",
    "QuantizationConfig": "pantile.integrations.quantization.quantizer",
    "SimulationError": "pantile.simulator",
    "patch": "pantile.integrations.patching",
    "tune": "pantile.tools.tune.api",
    "unpatch": "pantile.integrations.patching",
}

if _typing.TYPE_CHECKING:
    from pantile import distributed as distributed
    from pantile import host as host
    from pantile import nn as nn
    from pantile import nnx as nnx
    from pantile import ops as ops
    from pantile import testing as testing
    from pantile.integrations.decoder import PagedDecoder as PagedDecoder
    from pantile.integrations.matches import Match as Match
    from pantile.integrations.patching import patch as patch
    from pantile.integrations.patching import unpatch as unpatch
    from pantile.integrations.quantization.quantizer import QuantizationConfig as QuantizationConfig
    from pantile.simulator import SimulationError as SimulationError
    from pantile.tools.tune.api import tune as tune
else:
    __all__ = [name for name, x in globals().items() if name[0] != "_" and not _inspect.ismodule(x)]
    __all__ += ["ops", "testing", "thread", *_HOMES]
    __all__.remove("QuantizationConfig")  # it needs transformers

    def __getattr__(name):
        if name in _MODULES:
            return _importlib.import_module(f"pantile.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'pantile' has no attribute {name!r}")
        globals()[name] = getattr(_importlib.import_module(_HOMES[name]), name)
        return globals()[name]

    def __dir__():
        return sorted({*globals(), *_MODULES, *_HOMES})
