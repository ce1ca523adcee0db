"""What the runtime needs of a GPU, whoever made it. Addresses and streams are the driver's own, as integers."""

from __future__ import annotations

import functools
import importlib
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from pantile.ir import limits, symbolic
from pantile.targets import RELATIVES, TARGETS, Target

if TYPE_CHECKING:
    from pantile.backends.codegen.artifacts import MachineCode
    from pantile.backends.protocol import Function
    from pantile.ir.program import Program

VENDORS = ("cuda", "hip")


class DeviceError(RuntimeError):
    """There is no such GPU, or its driver refused a request."""


def count_programs(kernel: MachineCode | Program, sizes: Mapping[str, int]) -> int:
    """Raises DeviceError if there are more than a kernel can number."""
    programs = symbolic.apply(int, math.prod(axis.count(sizes) for axis in kernel.grid))
    if programs > limits.PROGRAMS:
        raise DeviceError(
            f"{kernel.name} has {programs} programs, and the limit is {limits.PROGRAMS}: "
            "use larger tiles, or several calls"
        )
    return programs


class Device(ABC):
    """One GPU."""

    index: int
    name: str
    architecture: str
    multiprocessors: int
    memory_bytes: int

    @abstractmethod
    def own_target(self) -> Target | None:
        """The target that suits this kind of chip, if one does."""

    @functools.cached_property
    def target(self) -> Target:
        """What kernels are compiled for here, with this chip's own multiprocessor count.

        `PANTILE_TARGET` names another target whose lowering is to be built for this chip. It is read once.
        Raises DeviceError when the chip has no target, or cannot execute the one named.
        """
        target = self.own_target()
        if target is None:
            known = ", ".join(TARGETS | RELATIVES)
            raise DeviceError(f"{self} is {self.architecture}, but Pantile only has targets for {known}")
        if name := os.environ.get("PANTILE_TARGET"):
            target = self._borrowed(name, target)
        return replace(target, multiprocessors=self.multiprocessors)

    def _borrowed(self, name: str, own: Target) -> Target:
        known = TARGETS | RELATIVES
        if name not in known:
            raise DeviceError(f"PANTILE_TARGET must be one of {', '.join(known)}, got {name!r}")
        other = known[name]
        if other.name == own.name:
            return own
        lacking = [str(feature.name).lower().replace("_", " ") for feature in other.features & ~own.features]
        mmas = [each.name for each in other.async_mma] + [each.name for each in other.mma]
        absent = [name for name in other.instructions if name not in own.instructions]
        lacking += [name for name in absent if name in mmas][:1] + [name for name in absent if name not in mmas]
        if other.shared_bytes > own.shared_bytes:
            lacking.append(f"{other.shared_bytes} bytes of shared memory")
        if lacking:
            raise DeviceError(
                f"PANTILE_TARGET is {name}, but {self} is {self.architecture} and lacks {', '.join(lacking)}"
            )
        return replace(
            other, architecture=own.architecture, peak_flops=own.peak_flops, peak_bandwidth=own.peak_bandwidth
        )

    @abstractmethod
    def load(self, code: MachineCode) -> Function:
        """Loads machine code, once however often it is asked for. This is legal while a graph is being captured."""

    @abstractmethod
    def zero(self, stream: int, address: int, count: int) -> None:
        """Queues the zeroing of `count` bytes."""

    @abstractmethod
    def copy(self, stream: int, to: int, source: int, count: int) -> None:
        """Queues a copy of `count` bytes on this device."""

    def allocate_mapped(self, count: int) -> tuple[int, int]:
        """Pinned host memory that is never freed: its address here and in kernels. This is legal during a capture."""
        raise DeviceError(f"{self} cannot map host memory")

    def __repr__(self) -> str:
        return f"{self.name} (device {self.index})"


def _made_by(vendor: str) -> Sequence[Device]:
    found: Sequence[Device] = importlib.import_module(f"pantile.backends.{vendor}.device").devices()
    return found


def get(index: int = 0, vendor: str = "cuda") -> Device:
    """The device that the vendor's driver numbers `index`, which is always the same object."""
    if vendor not in VENDORS:
        raise DeviceError(f"vendor must be one of {', '.join(VENDORS)}, got {vendor!r}")
    found = _made_by(vendor)
    if not 0 <= index < len(found):
        raise DeviceError(f"there is no {vendor} device {index}: the driver reports {len(found)}")
    return found[index]


def devices() -> list[Device]:
    """Every GPU that a working driver reports."""
    found: list[Device] = []
    for vendor in VENDORS:
        try:
            found += _made_by(vendor)
        except DeviceError:
            continue
    return found
