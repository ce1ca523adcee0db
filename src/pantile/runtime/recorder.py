"""Runs host code without data, to record a plan: the kernels that it launches, and the arrays that it returns."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from pantile.language.context import setting
from pantile.runtime.array import Array, Memory, empty
from pantile.runtime.compiled import Compiled
from pantile.runtime.spec import row_major
from pantile.targets import Target

if TYPE_CHECKING:
    from pantile.compiler.scheduler import Elsewhere
    from pantile.runtime.batching import Batch
    from pantile.runtime.tuned import Choice

Result: TypeAlias = "Array | Sequence[Result] | None"
HostCode = Callable[[list[Array | None]], Sequence[Result]]


class Late(NamedTuple):
    """Stands for a run-time scalar that each call gives anew."""

    position: int


class Step(NamedTuple):
    """One launch. One that `continues` is a further member of the same lists as the last, so they may be merged."""

    kernel: Compiled
    tensors: dict[str, Array]
    sizes: dict[str, int]
    scalars: dict[str, Any]
    continues: bool = False


@dataclass(eq=False, repr=False)
class Plan:
    """What host code did. With `backward`, each operator that it calls also records its gradient's kernels.

    Attributes:
        incoming, gradients: What those kernels take as the gradients of outputs, and what they give.
        derive: With `backward`, what records a user's kernel together with its derived gradient.
        choices: Set by the tuner. Every kernel then takes its own schedule, and is listed by its step's position.
        batch: Set under `vmap`. The plan is that of one example, and its launches go to the batch.
    """

    target: Target | None
    backward: bool = False
    steps: list[Step] = field(default_factory=list)
    results: Sequence[Result] = ()
    written: set[Memory] = field(default_factory=set)
    checks: list[Callable[[], bool]] = field(default_factory=list)
    incoming: list[Array] = field(default_factory=list)
    gradients: list[Array | None] = field(default_factory=list)
    derive: Callable[..., Sequence[Array | None]] | None = None
    choices: dict[int, Choice] | None = None
    batch: Batch | None = None

    def add(self, call: Step) -> None:
        """A kernel that is split without a cluster has launches of its own, and a workspace that the plan allocates.

        The tuner swaps a call's kernel, so in the plan that it records each call stays one step.
        """
        kernel, arrays = call.kernel, dict(call.tensors)
        if self.choices is not None or kernel.launches == (kernel,):
            self.steps.append(call)
            return
        from pantile.compiler.split import PARTS, PROGRAMS

        (parts,) = kernel.schedule.split.values()
        known = {**call.sizes, PARTS: parts, PROGRAMS: kernel.program.blocks(call.sizes)}
        for launch in kernel.launches:
            tensors = launch.program.tensors
            sizes = {dim: known[dim] if dim in known else int(dim) for dim in launch.program.dims}
            for name in (name for name in tensors if name not in arrays):
                arrays[name] = empty([sizes[dim] for dim in tensors[name].dims], tensors[name].dtype)
                self.written.add(arrays[name].memory)
            self.steps.append(Step(launch, {name: arrays[name] for name in tensors}, sizes, call.scalars))

    def depend_on(self, check: Callable[[], bool]) -> None:
        if check not in self.checks:
            self.checks.append(check)

    def validity(self) -> Callable[[], bool]:
        """Whether recording again would give the same plan."""
        checks = tuple(self.checks)
        if len(checks) == 1:
            return checks[0]

        def valid() -> bool:
            for check in checks:  # noqa: SIM110 - this runs on every call, and a generator is slower
                if not check():
                    return False
            return True

        return valid


class Guessing(NamedTuple):
    """A plan is being recorded only to see what to compile, so the scheduler's first choices are taken on trust."""

    elsewhere: Elsewhere | None = None


recording: ContextVar[Plan | None] = ContextVar("pantile_recording", default=None)

guessing: ContextVar[Guessing | None] = ContextVar("pantile_guessing", default=None)


def current(asker: str = "an Array") -> Plan:
    """The plan that is being recorded."""
    plan = recording.get()
    if plan is None:
        raise RuntimeError(f"{asker} is for host code: call it from an operator's forward or backward")
    return plan


def target() -> Target | None:
    """The kind of GPU that the host code is running for, or None under the interpreter."""
    return current("target()").target


def record(code: HostCode, arguments: list[Array | None], target: Target | None, backward: bool = False) -> Plan:
    with setting(recording, Plan(target, backward)) as plan:
        results = code(arguments)
    # An allocation that is returned in another shape is made in that shape, which saves a view on every call.
    for array in reversed([*arrays_in(results)]):
        if covers_allocation(array):
            array.memory.shape, array.memory.strides = array.shape, row_major(array.shape)
    plan.results = results
    return plan


def arrays_in(result: object) -> Iterator[Array]:
    if isinstance(result, Array):
        yield result
    elif isinstance(result, tuple | list | dict):
        for each in result.values() if isinstance(result, dict) else result:
            yield from arrays_in(each)


def needs_view(array: Array) -> bool:
    """Whether a result differs from the tensor that its memory is."""
    return not array.is_whole and not (covers_allocation(array) and array.shape == array.memory.shape)


def covers_allocation(array: Array) -> bool:
    """Whether the array is the whole of something that the call allocates, in row-major order."""
    return array.memory.position is None and array.is_contiguous and array.size == array.memory.whole().size
