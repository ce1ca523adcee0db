"""What the runtime asks of every back end: to compile a kernel, to load the result, and to launch it.

code = backend.compile(kernel)
function = backend.load(code, device)
launch = function.prepare(tensors, sizes, scalars)
launch(stream, *values)
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from pantile.ir import symbolic
from pantile.ir.program import Arguments, Program
from pantile.ir.schedule import Schedule
from pantile.targets import Target

if TYPE_CHECKING:
    from pantile.backends.device import Device
    from pantile.compiler.scheduler import Scheduler, Trace
    from pantile.language.definition import Traced

Code = TypeVar("Code")
Sizes = Mapping[str, int]
Scalars = Mapping[str, float]


class Specialised(Protocol):
    """A traced kernel with its complete schedule. `_sizes` is empty unless the back end `fixes_sizes`."""

    program: Program
    schedule: Schedule
    _sizes: Sizes

    @property
    def _gpu(self) -> Target: ...

    @property
    def scheduled_program(self) -> Program: ...

    @property
    def lowered_program(self) -> Program: ...


class Backend(ABC, Generic[Code]):
    """One way to run kernels. `Code` is what it compiles them to.

    Attributes:
        specialises: Whether it compiles for a call's strides, alignment and schedule.
        fixes_sizes: Whether it compiles for a call's sizes too.
        makes_machine_code: Whether `Code` is `MachineCode`, which the runtime keeps in the disk cache.
        simulated_by: The back end that runs its kernels on a CPU, unless it does so itself.
    """

    specialises = True
    fixes_sizes = False
    makes_machine_code = False
    simulated_by: str | None = None

    def default_tile(self, trace: Callable[[int], Traced]) -> int | None:
        """One size for all tiles, if that is all the scheduling it needs. `trace` traces with such a size."""
        return None

    def scheduler(self, given: Schedule, trace: Trace, target: Target) -> Scheduler:
        """What fills in all that a schedule leaves out."""
        from pantile.compiler.scheduler import scheduler

        return scheduler(given, trace, target)

    def schedule(self, kernel: Specialised) -> Program:
        """The kernel with all that its schedule decides made explicit."""
        from pantile.compiler import driver

        return driver.schedule(kernel.program, kernel.schedule, kernel._gpu)

    def lower(self, kernel: Specialised) -> Program:
        """The last form that the kernel takes in the IR."""
        from pantile.compiler import driver

        return driver.lower(kernel.scheduled_program, kernel._gpu)

    def source(self, kernel: Specialised) -> str:
        """The text that another compiler is given."""
        raise ValueError(f"{kernel.program.name} is interpreted, so it has no source")

    def can_compile(self, target: Target) -> bool:
        """Whether this machine has the tools that `compile` needs."""
        return True

    @abstractmethod
    def compile(self, kernel: Specialised) -> Code:
        """Needs no device. Several threads may call it at once."""

    @abstractmethod
    def load(self, code: Code, device: Device | None) -> Function:
        """Readies the code on a GPU, or on the CPU if there is no device."""


class Strided(Protocol):
    """A tensor's geometry, with one entry for each of its parameter's dimensions. Strides count elements."""

    @property
    def shape(self) -> Sequence[int]: ...

    @property
    def strides(self) -> Sequence[int]: ...


Tensors = Mapping[str, Strided]
Member = tuple[Tensors, Sizes, Scalars]


class Launcher(Protocol):
    def __call__(self, stream: int, /, *values: Any) -> None:
        """Queues the kernel. `values` are the tensors and then the varying scalars, in `prepare`'s order.

        A tensor is an address on a GPU, and a NumPy array on the CPU, where the kernel runs at once. Any thread may
        call it, whichever device is current there. An empty grid queues nothing.
        """


class Function(ABC):
    """A kernel that is loaded on one GPU, or on the CPU. One launch serves up to `capacity` members of its lists."""

    capacity = 1

    def prepare_members(self, members: Sequence[Member], varying: Sequence[str] = ()) -> Launcher:
        """As `prepare`. The launcher of several takes each one's listed tensors in turn, and then the others."""
        (only,) = members
        return symbolic.later(self.prepare, *only, varying)

    @abstractmethod
    def prepare(self, tensors: Tensors, sizes: Sizes, scalars: Scalars, varying: Sequence[str] = ()) -> Launcher:
        """Does all the work of a launch that depends on neither addresses nor the stream.

        Each of the kernel's scalars is either fixed in `scalars`, or named in `varying` and given with each launch.
        An address that never changes is in `scalars` too.
        """


class CpuFunction(Function):
    """`run` runs the kernel, and writes to the arrays in its arguments."""

    def __init__(self, run: Callable[[Arguments], object]) -> None:
        self.run = run

    def prepare(self, tensors: Tensors, sizes: Sizes, scalars: Scalars, varying: Sequence[str] = ()) -> Launcher:
        def launch(stream: int, /, *values: Any) -> None:
            given = {**scalars, **dict(zip(varying, values[len(tensors) :], strict=True))}
            self.run(Arguments(dict(zip(tensors, values)), dict(sizes), given))

        return launch
