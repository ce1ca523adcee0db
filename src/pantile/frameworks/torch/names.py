"""Names for the kernels and other objects that a graph refers to.

A name has a hash of the object's content, so that another process finds the same object or says that it has none.
"""

from __future__ import annotations

import functools
import hashlib
import sys
import threading
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import torch

from pantile.ir.schedule import Schedule
from pantile.language.content import Description
from pantile.runtime.kernel import Kernel
from pantile.runtime.steps import KERNELS

_OBJECTS: dict[str, Any] = {}  # for good, as a graph that names one may run after the caller has dropped it
_NAMES: dict[int, tuple[str, Callable[[], bool]]] = {}
_NAMING = threading.RLock()


class _Content(Description):
    """A kernel may read NumPy arrays, which a `pt.function` may not."""

    def _refuse_tensor(self, function: Any, value: Any) -> None:
        return

    def _opaque(self, value: Any) -> Any:
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            self.reads.array(value)
            return value.shape, str(value.dtype), hashlib.sha256(value.tobytes()).hexdigest()
        if isinstance(value, torch.Tensor):  # a kernel may read its shape
            return tuple(value.shape), str(value.dtype)
        return super()._opaque(value)


def _digest(value: Any) -> tuple[str, Callable[[], bool]]:
    """A hash that is the same in every process, and a check that it still holds. A kernel's leaves out its schedule."""
    if isinstance(value, Kernel):
        definition = value._definition
        facts = definition.signature, repr(definition.scalars), definition.threads
        value = definition.function, definition._infer, facts, dict(value._variants.fixed)
    content = _Content(value, "a compile-time value")
    return hashlib.sha256(repr(content.data).encode()).hexdigest()[:16], content.reads.checker()


def _twins(title: str, digest: str) -> Sequence[Kernel]:
    """The kernels with this name and content, in the order in which they were made."""
    found = [each for each in list(KERNELS) if isinstance(each, Kernel) and each.name == title]
    return sorted((each for each in found if _digest(each)[0] == digest), key=lambda each: each._serial)


def _schedule_of(kernel: Kernel) -> str:
    schedule = kernel.schedule
    return _digest(repr(schedule) if isinstance(schedule, Schedule) else schedule)[0][:8]


def name_of(value: Any) -> str:
    """What it is, a title, its content's hash, and a number that tells it from others that are equal for the moment."""
    with _NAMING:
        known = _NAMES.get(id(value))
        if known is not None and known[1]():
            return known[0]
        digest, holds = _digest(value)
        if isinstance(value, Kernel):
            stem = f"kernel {value.name} {digest} {_schedule_of(value)}"
        else:
            owner = value if hasattr(value, "__qualname__") else type(value)
            title = str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else owner.__qualname__
            stem = f"object {title} {digest} -"
        number = 0
        while _OBJECTS.setdefault(f"{stem} {number}", value) is not value:
            number += 1
        _NAMES[id(value)] = f"{stem} {number}", holds
        return f"{stem} {number}"


def named(name: str) -> Any:
    """The object that has this name, or its like if the name comes from another process."""
    if name not in _OBJECTS:
        kind, title, digest, schedule, _ = name.rsplit(" ", 4)
        found = _find_kernel(title, digest, schedule) if kind == "kernel" else _find_object(title, digest)
        with _NAMING:
            _OBJECTS.setdefault(name, found)
    return _OBJECTS[name]


def _find_kernel(title: str, digest: str, schedule: str) -> Kernel:
    if twins := _twins(title, digest):
        return next((each for each in twins if _schedule_of(each) == schedule), twins[0])
    problem = "which this process has not defined"
    if any(each.name == title for each in list(KERNELS)):
        problem = "but this process's has other code, signature or globals"
    raise RuntimeError(
        f"the program calls the Pantile kernel {title} (content hash {digest}), {problem}: "
        "define or import the kernel that it was exported with"
    )


def _find_object(title: str, digest: str) -> Any:
    """Looks in every module that has been imported, since one process's `__main__` has another name in the next."""
    first, *rest = title.split(".")
    for module in list(sys.modules.values()):
        found = vars(module).get(first) if type(module) is ModuleType else None
        found = functools.reduce(lambda owner, word: getattr(owner, word, None), rest, found)
        if found is not None and _digest(found)[0] == digest:
            return found
    raise RuntimeError(
        f"the program gives a Pantile kernel the compile-time value {title} (content hash {digest}), which this "
        "process does not have: import it, or export the program with plain data or a pt.function in its place"
    )
