"""A call to make: what `compile`, `tune`, `profile` and `verify` all work on."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from pantile import targets
from pantile.ops._registry import Benchmark, Case, Entry
from pantile.runtime.compiled import Compiled, build
from pantile.runtime.inspection import record_call
from pantile.runtime.spec import TensorSpec
from pantile.testing.data import dense_strides


def clear(tensor: Any) -> None:
    """The `edit` of an input of indices or lengths of which only the shape is known."""
    tensor[...] = 0


@dataclass(frozen=True)
class Call:
    """`function` takes the case's inputs and options by name.

    Attributes:
        backward: Whether the gradient of every floating input follows.
        entry: The library's operator, unless the function is a user's.
        where: The place that asked for it, which starts a message about it.
        scope: The globals of a user's file.
        peers: What to time it against, by name: some of the entry's peers, or a user's functions.
    """

    name: str
    function: Callable[..., Any]
    case: Case
    backward: bool = False
    entry: Entry | None = None
    where: str = ""
    scope: Mapping[str, Any] = field(default_factory=dict)
    peers: Mapping[str, Callable[..., Any]] = field(default_factory=dict)

    @classmethod
    def of(cls, entry: Entry, case: Case, backward: bool = False) -> Call:
        return cls(entry.name, entry.function, case, backward, entry)

    @property
    def specs(self) -> dict[str, TensorSpec]:
        """The inputs, laid out as `make_inputs` would make them."""
        case, specs = self.case, {}
        for name, x in case.specs.items():
            row = sum(case.specs[part].shape[-1] for part in case.fused) if name in case.fused else None
            strides = dense_strides(x.shape, x.order) if row is None else dense_strides((*x.shape[:-1], row))
            specs[name] = TensorSpec(x.shape, x.dtype or case.dtype, strides)
        return specs

    @property
    def arguments(self) -> dict[str, Any]:
        """For recording it with no data."""
        return {**self.specs, **self.case.options}

    @property
    def zeros(self) -> list[str]:
        """The inputs whose values steer the work, and are not known."""
        return [name for name, x in self.case.specs.items() if x.edit is clear]

    @property
    def benchmark(self) -> Benchmark:
        """Its FLOPs and bytes are 0 unless it is one of the operator's benchmarks."""
        listed = self.entry.benchmarks if self.entry else ()
        same = (each for each in listed if (each.case, each.backward) == (self.case, self.backward))
        return next(same, Benchmark(self.case, 0, 0, self.backward))

    @property
    def label(self) -> str:
        case = self.case
        shapes = [f"{name} {list(x.shape)}" + (f" {x.dtype}" if x.dtype else "") for name, x in case.specs.items()]
        options = [f"{key}={getattr(value, '__name__', value)}" for key, value in case.options.items()]
        return f"{self.name}({', '.join(shapes + options)}), {case.dtype}" + ", with backward" * self.backward

    @property
    def brief(self) -> str:
        """A label for a row of a table."""
        specs = self.case.specs.values()
        shapes = [("x".join(map(str, x.shape)) or "()") + "(permuted)" * (x.order is not None) for x in specs]
        options = [f"{name}={value}" for name, value in self.case.options.items()]
        return " ".join([self.name, *shapes, self.case.dtype.name, *options, *["backward"] * self.backward])

    def contiguous(self) -> Call:
        inputs = {name: replace(x, order=None) for name, x in self.case.specs.items()}
        return replace(self, case=replace(self.case, inputs=inputs, fused=()))

    def compile(self, target: str | targets.Target) -> list[Compiled]:
        """The kernels that it launches, in order."""
        plan = record_call(self.function, (), self.arguments, targets.find(target), self.backward)
        build(kernels := [step.kernel for step in plan.steps])
        return kernels
