"""Whose code an object is, and the allow-list of library code that depends on nothing but its arguments.

Library code that is not listed here may read anything: the clock, a file, a generator's state.
"""

from __future__ import annotations

import sys
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from pantile.ir.dtypes import DType

_LIBRARIES = frozenset({*sys.stdlib_module_names, "numpy", "ml_dtypes", "torch", "jax", "jaxlib"})
_SCALARS = frozenset({bool, int, float, complex, str, bytes, type(None), type(...), type(NotImplemented), range, DType})
_VALUES = {
    "torch": {"dtype", "device", "finfo", "iinfo"},
    "numpy": {"finfo", "iinfo"},
    "ml_dtypes": {"finfo", "iinfo"},
    "fractions": {"Fraction"},
}

_PURE_MODULES = {
    "abc", "bisect", "cmath", "collections", "copy", "dataclasses", "enum", "fractions", "functools", "heapq",
    "itertools", "math", "ml_dtypes", "numbers", "operator", "re", "string", "struct", "types", "typing",
}  # fmt: skip
_PURE = {
    "builtins": {
        "abs", "all", "any", "ascii", "bin", "bool", "bytes", "callable", "chr", "classmethod", "complex", "dict",
        "divmod", "enumerate", "filter", "float", "format", "frozenset", "getattr", "hasattr", "hash", "hex", "id",
        "int", "isinstance", "issubclass", "iter", "len", "list", "map", "max", "min", "next", "object", "oct", "ord",
        "pow", "print", "property", "range", "repr", "reversed", "round", "set", "setattr", "slice", "sorted",
        "staticmethod", "str", "sum", "super", "tuple", "type", "vars", "zip",
    },
    "numpy": {
        "all", "any", "arange", "argmax", "argmin", "argsort", "array", "asarray", "clip", "concatenate", "cumprod",
        "cumsum", "dot", "dtype", "eye", "finfo", "full", "iinfo", "linspace", "max", "mean", "min", "ndarray", "ones",
        "outer", "prod", "round", "sort", "stack", "sum", "where", "zeros",
    },
    "torch": {"Size", "finfo", "iinfo"},
    "warnings": {"warn"},
}  # fmt: skip
_PURE_BASES = (BaseException, np.number, np.bool_)
_REFLECTIVE_MODULES = frozenset({"copy", "dataclasses", "string"})
_REFLECTIVE = frozenset({"getattr", "hasattr", "vars", "attrgetter", "methodcaller"})


def module_of(value: Any) -> str:
    """The name of the module that defines a function or a class, or of a module itself."""
    if isinstance(value, FunctionType):
        name = value.__globals__.get("__name__")
    elif isinstance(value, ModuleType):
        name = value.__name__
    else:
        name = getattr(getattr(value, "__objclass__", value), "__module__", None)
    return name if isinstance(name, str) else ""


def is_own(module: str | None) -> bool:
    """Whether a module is part of the language itself, which does not change while a program runs."""
    return module == "pantile" or (module or "").startswith(("pantile.language", "pantile.ir"))


def is_pantiles(value: Any) -> bool:
    """Whether a function, a class or a module is part of this package. Its tools write kernels as users do."""
    module = module_of(value)
    return module.partition(".")[0] == "pantile" and not module.startswith("pantile.tools.")


def is_library(value: Any) -> bool:
    """Whether a function, a class or a module is Python's or a framework's. The tracer never looks inside those."""
    return module_of(value).partition(".")[0] in _LIBRARIES


def is_immutable(value: Any) -> bool:
    """Whether a value can never change, and holds nothing that can."""
    kind = type(value)
    if kind in _SCALARS:
        return True
    if issubclass(kind, np.generic | np.dtype):
        return kind is not np.void
    return kind.__name__ in _VALUES.get(_package(kind), ())


def is_pure(value: Any) -> bool:
    """Whether a library's function, class or module is known to depend on its arguments alone."""
    if isinstance(value, np.ufunc) or (isinstance(value, type) and issubclass(value, _PURE_BASES)):
        return True
    package = _package(value)
    name = getattr(getattr(value, "__objclass__", value), "__name__", "")
    return package in _PURE_MODULES or name in _PURE.get(package, ())


def is_reflective(value: Any) -> bool:
    """Whether a pure function may read attributes whose names are not in its caller's code."""
    return getattr(value, "__name__", "") in _REFLECTIVE or _package(value) in _REFLECTIVE_MODULES


def _package(value: Any) -> str:
    """`_operator` and its like are the C halves of the public modules."""
    return module_of(value).partition(".")[0].lstrip("_")
