"""One kernel of the benchmark, with its inputs, its PyTorch formula and its check."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import pantile as pt
from pantile.bench.results import OURS, Row
from pantile.tools.bench.kernels.attention_peers import BACKENDS, with_backend
from pantile.tools.bench.kernels.inputs import Input

if TYPE_CHECKING:
    from torch import Tensor

    from pantile.runtime.compiled import Compiled

Function = Callable[..., Any]
F = TypeVar("F", bound=Function)


@dataclass(frozen=True, eq=False)
class Case:
    """A call of a kernel that has no schedule.

    Attributes:
        formula: The same in PyTorch. It takes the kernel's arguments, and writes the inputs that the kernel writes.
        full: The sizes that are timed, which `draw`, `count` and `traffic` take.
        tiny: Sizes for a CPU.
        draw: The kernel's tensors. In the group "backward", its result's gradient follows them.
        against: The peers: "eager", "compile", "cudnn" and "flash" run the formula, and the rest are in `others`.
        others: For each further peer, what makes it from the inputs.
        reference: What to check against on widened inputs, if not the formula.
        ties: The share of integer results and FP8 codes that may round the other way.
        count: Its FLOPs, if they bound it.
        traffic: The bytes that it must move, if not each input and result once.
    """

    name: str
    group: str
    kernel: pt.Kernel
    formula: Function
    full: tuple[int, ...]
    tiny: tuple[int, ...]
    draw: Callable[..., list[Input]]
    scalars: tuple[float, ...] = ()
    constants: Mapping[str, Any] = field(default_factory=dict)
    against: tuple[str, ...] = ("eager", "compile")
    others: Mapping[str, Callable[..., Function]] = field(default_factory=dict)
    reference: Function | None = None
    ties: float = 0.0
    count: Callable[..., int] | None = None
    traffic: Callable[..., int] | None = None

    @property
    def backward(self) -> bool:
        return self.group == "backward"

    @property
    def key(self) -> tuple[str, str]:
        """That of its row."""
        return self.name, f"{'x'.join(map(str, self.full))} {self.specs()[0].dtype}"

    def row(self) -> Row:
        """With no times yet."""
        return Row(*self.key, self.group, "compute" if self.count else "memory", self.flops(), self.bytes())

    def specs(self, tiny: bool = False) -> list[pt.TensorSpec]:
        return [each.spec for each in self.draw(*self.tiny if tiny else self.full)]

    def inputs(self, device: str, tiny: bool = False) -> list[Tensor]:
        return [each.make(device) for each in self.draw(*self.tiny if tiny else self.full)]

    def forward(self, function: Function, *tensors: Any) -> Any:
        """Calls the kernel, or whatever takes its arguments."""
        return function(*tensors[: -1 if self.backward else None], *self.scalars, **self.constants)

    def call(self, function: Function, *tensors: Any) -> Any:
        """As `forward`, but in the group "backward" it goes on, and gives the gradients."""
        if not self.backward:
            return self.forward(function, *tensors)
        import torch

        return torch.autograd.grad(*self.differentiable(function, *tensors), tensors[-1])

    def differentiable(self, function: Function, *tensors: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The result of a forward pass that autograd records, and its inputs."""
        import torch

        leaves = [x.detach().requires_grad_() for x in tensors[:-1]]
        with torch.enable_grad():
            return self.forward(function, *leaves, tensors[-1]), leaves

    def compile(self, target: str | None = None, kernel: pt.Kernel | None = None) -> Compiled:
        """The kernel, or one that stands in for it, at full size. It needs no GPU."""
        compiled: Compiled = self.forward(partial((kernel or self.kernel).compile, target=target), *self.specs())
        return compiled

    def implementation(self, peer: str, tensors: Sequence[Tensor]) -> Function:
        """A peer or the kernel itself, as a function of the kernel's arguments."""
        import torch

        if peer == OURS:
            return self.kernel
        if peer in BACKENDS:
            return with_backend(self.formula, peer)
        if peer in self.others:
            return self.others[peer](*tensors)
        return torch.compile(self.formula, dynamic=False) if peer == "compile" else self.formula

    def peers(self, tensors: Sequence[Tensor]) -> dict[str, Function]:
        """Each peer, as a function of the tensors."""
        return {peer: partial(self.call, self.implementation(peer, tensors)) for peer in self.against}

    def check(self, tensors: Sequence[Tensor], function: Function | None = None) -> str | None:
        """What is wrong with the result of the kernel or of `function`, if anything. The tensors are not written."""
        from pantile.tools.bench.kernels.checking import mismatch, widened

        results = self._results(function or self.kernel, [x.clone() for x in tensors])
        expected = self._results(self.reference or self.formula, [widened(x) for x in tensors])
        return mismatch(results, expected, self.ties)

    def _results(self, function: Function, tensors: list[Tensor]) -> list[Tensor]:
        returned = self.call(function, *tensors)
        outputs = [] if returned is None else [*returned] if isinstance(returned, tuple) else [returned]
        return outputs + [x for x, operand in zip(tensors, self.kernel._definition.inputs) if operand.written]

    def flops(self) -> int:
        return self.count(*self.full) if self.count else 0

    def bytes(self) -> int:
        if self.traffic:
            return self.traffic(*self.full)
        definition, specs = self.kernel._definition, self.specs()
        given = dict.fromkeys(operand.name for operand in definition.operands)
        given |= {operand.name: spec for operand, spec in zip(definition.inputs, specs)}
        tensors = definition.bind(given, self.constants).specs.values()
        return sum(math.prod(shape) * dtype.bytes for shape, dtype in tensors)


class Group(list[Case]):
    """The cases of one module."""

    def __init__(self, name: str) -> None:
        self.name = name

    def add(self, kernel: pt.Kernel, name: str | None = None, **fields: Any) -> Callable[[F], F]:
        """Decorates the kernel's formula."""

        def register(formula: F) -> F:
            self.append(Case(name or kernel.name, self.name, kernel, formula, **fields))
            return formula

        return register
