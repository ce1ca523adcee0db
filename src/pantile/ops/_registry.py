"""How an operator is checked and timed. Each family's `cases.py` lists its operators in `ENTRIES`.

Importing this module, or a `cases.py`, imports no framework.
"""

from __future__ import annotations

import importlib
import inspect
import math
import pkgutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial, wraps
from pathlib import Path
from random import Random
from typing import Any

import numpy as np

from pantile.ir.dtypes import DType, bfloat16, int32
from pantile.ops._formulas import torch

Function = Callable[..., Any]


@dataclass(frozen=True)
class Input:
    """A random tensor: normal, or uniform over the range of an integer dtype.

    Attributes:
        dtype: None takes the case's.
        order: The axes from slowest to fastest in memory. None is row-major.
        edit: Changes the values in place, to plant infinities and the like. It gets a NumPy array or a tensor.
    """

    shape: tuple[int, ...]
    dtype: DType | None = None
    mean: float = 0.0
    scale: float = 1.0
    order: tuple[int, ...] | None = None
    edit: Callable[[Any], None] | None = None


def listed(values: Any, dtype: DType = int32) -> Input:
    """An input with these very values, which may be nested lists."""

    def edit(x: Any) -> None:
        x[...] = x.new_tensor(values) if hasattr(x, "new_tensor") else values

    return Input(np.shape(values), dtype, edit=edit)


def cycle(*values: float) -> Callable[[Any], None]:
    """An edit that fills the rows with each of these values in turn."""

    def edit(x: Any) -> None:
        for number, value in enumerate(values):
            x[number :: len(values)] = value

    return edit


def filled(shape: tuple[int, ...], value: float, dtype: DType | None = None) -> Input:
    return Input(shape, dtype, edit=cycle(value))


@dataclass(frozen=True)
class Case:
    """One call: `function(**tensors, **options)`, with a tensor made from each of `inputs`.

    Attributes:
        inputs: In the order of the function's parameters. A shape stands for `Input(shape)`.
        quick: Whether the quick level runs it.
        fused: Inputs that are neighbouring slices, along the last axis, of one tensor.
        gradients: Whether the call has any.
    """

    name: str
    inputs: Mapping[str, Input | tuple[int, ...]]
    options: Mapping[str, Any] = field(default_factory=dict)
    dtype: DType = bfloat16
    quick: bool = False
    fused: tuple[str, ...] = ()
    gradients: bool = True

    @staticmethod
    def of(name: str, inputs: Mapping[str, Input], label: str | None = None, **arguments: Any) -> Case:
        """`dtype`, `quick` and `gradients` are the case's. Others are `given`, and by default make the label."""
        own = {key: arguments.pop(key) for key in ("dtype", "quick", "gradients") if key in arguments}
        case, label = Case(name, inputs, **own), ", ".join(arguments) if label is None else label
        return case.variant(label, **arguments) if label else case.given(**arguments)

    @property
    def specs(self) -> dict[str, Input]:
        return {name: spec if isinstance(spec, Input) else Input(spec) for name, spec in self.inputs.items()}

    def given(self, **arguments: Any) -> Case:
        """With these arguments too. One is a tensor if it is an Input or replaces a tensor, and else an option."""
        tensors = {name: x for name, x in arguments.items() if isinstance(x, Input) or name in self.inputs}
        options = {name: x for name, x in arguments.items() if name not in tensors}
        return replace(self, inputs={**self.inputs, **tensors}, options={**self.options, **options})

    def variant(self, label: str, **arguments: Any) -> Case:
        return replace(self.given(**arguments), name=f"{self.name}, {label}")

    def refused(self, argument: str, name: str, **arguments: Any) -> Refusal:
        return Refusal(argument, replace(self.given(**arguments), name=name))

    def refusals(self, **bad: Any) -> list[Refusal]:
        """This good case with each of these arguments in turn."""
        return [self.refused(name, f"a bad {name}", **{name: x}) for name, x in bad.items()]

    def timed(self, flops: int, moved: int, backward: bool = False, **rest: Any) -> Benchmark:
        """For a job that takes so many FLOPs and bytes for each element of its first input."""
        count = math.prod(next(iter(self.specs.values())).shape)
        return Benchmark(self, flops * count, moved * count, backward, **rest)


@dataclass(frozen=True)
class Benchmark:
    """A case to time. `flops` and `bytes` are the least that the whole job needs.

    Attributes:
        backward: Whether the job is the call followed by the gradients of every floating input.
        group: Rows with one group share a mean: "rows" (and elements), "products" or "small products".
        bound: Which roof the rate is compared with, "memory" or "compute".
        quick: Whether it is in the short table.
        peers: Those of the operator's peers that can run it. None is all.
        tf32: Whether PyTorch's setting allows TF32 while it runs.
        root: Whether its output is the loss that a backward pass starts from, and so has the gradient 1.
        seed: That of the sweep that drew it.
    """

    case: Case
    flops: int
    bytes: int
    backward: bool = False
    group: str = "rows"
    bound: str = "memory"
    quick: bool = False
    peers: tuple[str, ...] | None = None
    tf32: bool = False
    root: bool = False
    seed: int | None = None

    @property
    def name(self) -> str:
        name = f"{self.case.name} {self.case.dtype}" + " as TF32" * self.tf32 + " forward+backward" * self.backward
        return name if self.seed is None else f"{name}, seed {self.seed}"


@dataclass(frozen=True)
class Prepared:
    """A peer that takes other tensors than the operator does.

    Attributes:
        inputs: Maps the operator's arguments to the peer's tensors by name. It is not timed.
        function: Takes those, and the operator's options.
    """

    inputs: Function
    function: Function

    def __call__(self, **arguments: Any) -> Any:
        return self.function(**arguments)


@dataclass(frozen=True)
class Refusal:
    """A bad call, which must raise ValueError or TypeError with `argument` in its message."""

    argument: str
    case: Case


@dataclass(frozen=True)
class Worked:
    """A call whose outputs were worked out by hand: each has one value everywhere. Its gradients are 0."""

    case: Case
    outputs: tuple[float, ...]


@dataclass(frozen=True)
class Entry:
    """An operator, with all that `verify` and `bench` need. Every function takes the operator's arguments.

    Attributes:
        function: The public operator, or what makes its arguments from tensors and has it as `__wrapped__`.
        reference: The formula in NumPy, computed in the dtype of its inputs.
        baseline: The formula in plain PyTorch. In float64 it also gives the true gradients.
        shaped: Makes a case with so many rows and columns, from which the harness derives its faults.
        cases: Small enough for the simulator.
        large_cases: Run as well on a GPU, to reach every schedule.
        peers: For each baseline to time, a function that imports and returns it, or raises ImportError. Each
            is built afresh for each benchmark. One that cannot take a call raises NotImplementedError.
        sweeps: For each group of `bench --sweep` that it is in, what draws one benchmark.
        tile: A number of rows and of columns next to which the operator's tiles end.
        program_per_row: Whether each row is a program or more, so that only a GPU runs 65,539 of them in good time.
        decode: For outputs that stand for others, as quantised values and their scales do. It maps the outputs by
            name and the options to what the accuracy rule compares, by name.
        draws: Whether the output is a random id for each row. The two formulas then give every id's probability.
        rounds: Whether the reference takes narrow arrays and rounds as the baseline does. Else it gets float32.
        writes: The inputs that it writes and returns. The formulas write them too, and checks pass copies.
        constants: The floating inputs that have no gradient.
        nothing: For an operator with a softmax, calls in which no row has anything to weigh.
        chooses: Whether it gives ids along the last axis of its first input.
        opaque: The int32 and int64 inputs that are no ids, positions or lengths.
        narrow: The inputs of ids that cannot be int64.
        unordered: The results whose last bits may change from one call to the next.
        ranged: The input that is scaled up and down to try the numeric range. By default the first.
        name: By default the operator's own.
    """

    function: Function
    reference: Function
    baseline: Function
    shaped: Callable[[int, int], Case]
    cases: Sequence[Case]
    large_cases: Sequence[Case] = ()
    refusals: Sequence[Refusal] = ()
    benchmarks: Sequence[Benchmark] = ()
    peers: Mapping[str, Callable[[], Function]] = field(default_factory=dict)
    sweeps: Mapping[str, Callable[[Random], Benchmark]] = field(default_factory=dict)
    tile: tuple[int, int] = (4, 256)
    program_per_row: bool = False
    decode: Function = lambda outputs, options: outputs
    draws: bool = False
    rounds: bool = False
    writes: tuple[str, ...] = ()
    constants: tuple[str, ...] = ()
    nothing: Sequence[Worked] = ()
    chooses: bool = False
    opaque: tuple[str, ...] = ()
    narrow: tuple[str, ...] = ()
    unordered: tuple[str, ...] = ()
    ranged: str | None = None
    name: str = ""

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", self.name or inspect.unwrap(self.function).__name__)


def constant(x: Any) -> Any:
    """A tensor that asks for no gradient, for the inputs in an entry's `constants`."""
    return x.detach() if hasattr(x, "detach") else x


def without_none(function: Function) -> Function:
    """A function that gives `(output, state or None)`, made to give the output alone when there is no state."""

    @wraps(function)
    def call(*tensors: Any, **arguments: Any) -> Any:
        output, state = function(*tensors, **arguments)
        return output if state is None else (output, state)

    return call


def torch_peers(baseline: Function) -> dict[str, Callable[[], Function]]:
    """The baseline run eagerly, and compiled for the shapes at hand."""

    def compiled() -> Function:
        torch.compiler.reset()  # or the limit on recompiling one function would send later shapes to eager mode
        function: Function = torch.compile(baseline, fullgraph=True, dynamic=False)
        return function

    return {"PyTorch": lambda: baseline, "torch.compile": compiled}


def liger(function: str, arguments: Function) -> Callable[[], Function]:
    """Liger's autograd function, as "module:Class". `arguments` maps the operator's arguments to its own."""

    def build() -> Function:
        apply = pkgutil.resolve_name(f"liger_kernel.ops.{function}").apply
        return lambda *tensors, **options: apply(*arguments(*tensors, **options))

    return build


def quack(function: str, call: Function) -> Callable[[], Function]:
    """QuACK's function, as "module:name". `call` takes it, and then the operator's arguments."""
    return lambda: partial(call, pkgutil.resolve_name(f"quack.{function}"))


@cache
def _all() -> dict[str, Entry]:
    root = Path(__file__).parent
    families = [module.name for module in pkgutil.iter_modules([str(root)]) if module.ispkg]
    modules = [importlib.import_module(f"pantile.ops.{family}.cases") for family in families]
    return {entry.name: entry for module in modules for entry in module.ENTRIES}


def entries(names: Iterable[str] | None = None) -> list[Entry]:
    """The named operators, or all of them."""
    known = _all()
    chosen = list(names or known)
    for name in chosen:
        if name not in known:
            raise ValueError(f"operator must be one of {', '.join(known)}, got {name!r}")
    return [known[name] for name in chosen]
