"""`pt.kernel`: a definition that can be called on tensors, or compiled without any."""

from __future__ import annotations

import copy
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from pantile import targets
from pantile.backends import device
from pantile.ir import symbolic
from pantile.ir.dtypes import DType, bool_
from pantile.language import lists
from pantile.language.bundles import has_bundles
from pantile.language.context import setting
from pantile.language.definition import Definition
from pantile.language.purity import is_pantiles
from pantile.runtime import frameworks, members
from pantile.runtime.array import Array, Memory
from pantile.runtime.compiled import Compiled, build
from pantile.runtime.frameworks import Entry, Form, is_compiling
from pantile.runtime.movement import clear
from pantile.runtime.plans import Keep, Plans
from pantile.runtime.recorder import Late, Plan, current, recording
from pantile.runtime.spec import TensorSpec, as_dtype, is_dtype, row_major
from pantile.runtime.steps import Candidates, Recordable, Scheduler
from pantile.runtime.tables import freeze, remember
from pantile.targets import Target

_SIMPLE = frozenset({type(None), bool, int, str, DType})
_MOST_COUNTS = 256  # lengths of its lists for which a kernel keeps plans
_FLOAT32_OVERFLOW = 2.0**128 - 2.0**103  # the least magnitude that rounds to infinity
_SERIALS = itertools.count()


def kernel(
    signature: str,
    *,
    schedule: Scheduler | None = None,
    candidates: Candidates | None = None,
    outputs: Callable[..., Any] | None = None,
    threads: int | None = None,
) -> Callable[[Callable[..., Any]], Kernel]:
    """Makes a kernel of a function.

        @pt.kernel("n, n -> n")
        def add(a: pt.Tensor, b: pt.Tensor, c: pt.Tensor) -> None:
            n = pt.tile("n")
            c[n] = a[n] + b[n]

    Args:
        signature: The dimensions of each tensor parameter, inputs before the arrow and outputs after it.
        schedule: A `Schedule`, or a function from a `Call` to one. The compiler chooses what it leaves out.
        candidates: The schedules that tuning may choose among, or a function from a `Call` to them. No other tuned
            schedule is ever used, so an empty list holds a call to `schedule`. None, given or returned, lets the
            tuner try neighbours of `schedule`.
        outputs: A function from the inputs' specs to the outputs', where the signature cannot give them.
        threads: Makes it a thread-level kernel, with this many threads in a block.
    """
    if not isinstance(signature, str):
        raise TypeError(f'a kernel needs a signature, as in @pt.kernel("m k, k n -> m n"), got {signature!r}')

    def define(function: Callable[..., Any]) -> Kernel:
        kind = _KINDS[has_bundles(function), "[" in signature]
        made = kind(function, signature, schedule, candidates, outputs=outputs, threads=threads)
        functools.update_wrapper(made, function, updated=())
        return made

    return define


class KernelCall(NamedTuple):
    """A call's arguments, as `Definition.arrange` sorts them. While a graph is traced, numbers may be symbolic."""

    kernel: Kernel
    tensors: dict[str, Any]
    scalars: dict[str, Any]
    constants: dict[str, Any]


class Kernel(Recordable):
    """What `pt.kernel` makes. Call it as `kernel(*inputs, *scalars, out=None, **constants)`.

    It takes PyTorch tensors, JAX arrays or NumPy arrays, runs where they live, and returns its outputs as the same
    kind: one alone, or several in a tuple. An input that shares memory with an output is read as it was before the
    call. JAX arrays never change, so there the new values of the inputs marked `!` follow the outputs.

    It works under `torch.compile`, `torch.export`, `torch.func` and JAX's transforms, and its gradient is derived.
    """

    _listed: tuple[Kernel, int] | None = None  # the kernel on lists that it stands for, and their length

    def _forget(self) -> None:
        self._plans = Plans(self.name, may_write=True)
        self._enter: Entry | None = None
        for operator in list(self._operators.values()):
            operator.forget()

    def _adopt(self, schedule: Scheduler | None, candidates: Candidates | None) -> None:
        self._serial = next(_SERIALS)
        self._operators: dict[Any, Any] = {}  # itself as an operator, for each kind of call
        self._flats: dict[int, Kernel] = {}  # if it takes lists, what stands for it at each length
        super()._adopt(schedule, candidates)

    @property
    def signature(self) -> str:
        return self._definition.signature

    @property
    def schedule(self) -> Scheduler:
        return self._schedule

    def __repr__(self) -> str:
        return f"<kernel {self.name}: {self.signature}>"

    def using(self, schedule: Scheduler | None) -> Kernel:
        """The same kernel with another schedule, which tuning never replaces."""
        if is_compiling():
            made: Kernel = frameworks.while_compiling().using(self, schedule)
            return made
        other = copy.copy(self)
        other._adopt(schedule, ())
        return other

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return frameworks.while_compiling().call_kernel(self, args, kwargs)
        if (enter := self._enter) is None:
            return self._call(args, kwargs)
        (inputs, positional, absent), out = self._counts, kwargs.get("out")
        outs = absent if out is None else out if isinstance(out, (tuple, list)) else (out,)
        if len(args) != positional or len(outs) != len(absent):
            return self._call(args, kwargs)
        constants: tuple[Any, ...] = ()
        for name in kwargs:
            if name != "out":
                kind = type(value := kwargs[name])
                if kind not in _SIMPLE and not (kind is float and value):  # a key cannot tell the two zeros apart
                    return self._call(args, kwargs)
                constants += ((name, kind, value),)
        return enter((*args[:inputs], *outs, *args[inputs:], constants))

    _unbundled = __call__  # takes a call whose bundles have been flattened

    def _missed(self, arguments: tuple[Any, ...], keep: Keep) -> Any:
        """A call for which the shortcut had no plan."""
        inputs, operands = len(self._definition.inputs), len(self._definition.operands)
        kwargs = {"out": arguments[inputs:operands], **{name: value for name, _, value in arguments[-1]}}
        return self._call((*arguments[:inputs], *arguments[operands:-1]), kwargs, keep)

    def _call(self, args: Sequence[Any], kwargs: Mapping[str, Any], keep: Keep = None) -> Any:
        call, name = self._arrange(args, kwargs), self.name
        plan, labels, tensors = recording.get(), [*map(self._definition.label, call.tensors)], [*call.tensors.values()]
        results: Sequence[Any]
        if plan is not None:
            for key, tensor in zip(labels, tensors, strict=True):
                if tensor is not None and not isinstance(tensor, Array):
                    raise TypeError(f"{name}: in host code {key} must be an Array, got {type(tensor).__name__}")
            results = self._inline(plan, call)
        else:
            framework, keep = frameworks.common(name, labels, tensors), keep if _is_simple(call.constants) else None
            results = framework.apply_kernel(call, keep) if framework.follows(tensors) else self._run(call, keep)
            if self._enter is None:
                self._make_shortcut(framework)
        return results[0] if len(results) == 1 else tuple(results) or None

    def _inline(self, plan: Plan, call: KernelCall) -> Sequence[Array | None]:
        """The outputs of a call from host code."""
        arguments = call.tensors, *plain_scalars(self._definition, call.scalars), call.constants
        if plan.backward and plan.derive and not is_pantiles(self._definition.function):
            return plan.derive(self, *arguments)
        return self._record(plan, *arguments)[1]

    def _run(self, call: KernelCall, keep: Keep) -> Sequence[Any]:
        """The outputs of a call that no framework follows."""
        _, tensors, given, constants = call
        scalars, dtypes = plain_scalars(self._definition, given)

        def code(arrays: list[Array | None]) -> list[Array | None]:
            late = {key: Late(position) for position, key in enumerate(scalars)}
            return self._record(current(), dict(zip(tensors, arrays, strict=True)), late, dtypes, constants)[1]

        options = (*dtypes.values(), *[freeze(value, self.name, key) for key, value in constants.items()])
        return self._plans.run([*tensors], [*tensors.values()], options, code, [*scalars.values()], keep)

    def _make_shortcut(self, framework: frameworks.Framework) -> None:
        definition = self._definition
        inputs, scalars = len(definition.inputs), len(definition.scalars)
        self._counts = inputs, inputs + scalars, (None,) * len(definition.outputs)
        form = Form(self.name, self._missed, (True,) * len(definition.operands), scalars, (False,))
        self._enter = framework.shortcut(form)

    def compile(self, /, *args: Any, target: str | Target | None = None, **kwargs: Any) -> Compiled:
        """Compiles the kernel as for a call with these arguments, in which `TensorSpec`s may stand for tensors.

        It needs no GPU. The target is by default that of this machine's first GPU, or else sm_90a.
        """
        chosen = default_target() if target is None else targets.find(target)
        _, tensors, scalars, constants = self._arrange(args, kwargs)
        arrays = {name: None if x is None else stand_in(self.name, name, x) for name, x in tensors.items()}
        with setting(recording, Plan(chosen)) as plan:
            compiled = self._record(plan, arrays, *plain_scalars(self._definition, scalars), constants)[0]
        if compiled._backend.can_compile(chosen):
            build([compiled])
        else:
            _ = compiled.source  # all but the machine code can be had without the vendor's compiler
        return compiled

    def _clear(self, plan: Plan, array: Array) -> None:
        memory = array.memory
        if memory.position is None and memory not in plan.written and array.size == memory.whole().size:
            memory.zeroed = True
        elif memory in plan.written or not memory.zeroed:
            clear(array)

    def _arrange(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> KernelCall:
        tensors, scalars, constants = self._definition.arrange(args, kwargs)
        for name, value in constants.items():
            if is_dtype(value):
                constants[name] = as_dtype(value, f"{self.name}: {name}")
        return KernelCall(self, tensors, scalars, constants)


class _BundledKernel(Kernel):
    """Flattens its arguments first. It is a class of its own so that other kernels' warm calls test nothing more."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        bundles = self._definition.bundles
        assert bundles is not None
        flat, rest = bundles.flatten(args, kwargs)
        return bundles.results(super().__call__(*flat, **rest))

    def compile(self, /, *args: Any, target: str | Target | None = None, **kwargs: Any) -> Compiled:
        assert self._definition.bundles is not None
        flat, rest = self._definition.bundles.flatten(args, kwargs)
        return super().compile(*flat, target=target, **rest)


class _ListKernel(Kernel):
    """Hands each call to an ordinary kernel, which has an operand for each member of the lists."""

    def _forget(self) -> None:
        for flat in list(self._flats.values()):
            flat._forget()

    def _flat(self, count: int) -> Kernel:
        return self._flats.get(count) or remember(self._flats, count, _FlatKernel(self, count), _MOST_COUNTS)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return frameworks.while_compiling().call_kernel(self, args, kwargs)
        count, flat, rest = lists.flatten(self._definition, args, kwargs)
        return lists.regroup(self._definition, count, self._flat(count)(*flat, **rest))

    _unbundled = __call__

    def compile(self, /, *args: Any, target: str | Target | None = None, **kwargs: Any) -> Compiled:
        count, flat, rest = lists.flatten(self._definition, args, kwargs)
        if not count:
            raise ValueError(f"{self.name}: its lists need a member to be compiled for")
        return self._flat(count).compile(*flat, target=target, **rest)


class _FlatKernel(Kernel):
    _definition: lists.Flattened

    def __init__(self, kernel: Kernel, count: int) -> None:
        self.__dict__.update(vars(kernel))
        self._definition = lists.Flattened(kernel._definition, count)
        self._listed, self._operators = (kernel, count), {}
        self._forget()

    def _record(self, plan: Plan, *call: Any) -> tuple[Any, list[Array | None]]:
        if plan.batch is not None:
            return plan.batch.record(self, *call)
        return members.record(self, self._definition, plan, *call)


class _BundledListKernel(_BundledKernel, _ListKernel):
    pass


_KINDS: dict[tuple[bool, bool], type[Kernel]] = {
    (False, False): Kernel,
    (True, False): _BundledKernel,
    (False, True): _ListKernel,
    (True, True): _BundledListKernel,
}
"""By whether a kernel has bundles, and whether it has lists."""


def _is_simple(constants: Mapping[str, Any]) -> bool:
    """Whether none can change in place or bring tensors. Defaults are not in the shortcut's key, so they must not."""
    return all(type(value) in _SIMPLE or type(value) is float for value in constants.values())


def plain_scalars(definition: Definition, scalars: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, DType]]:
    """A call's run-time scalars as Python numbers, and the dtypes in which they are passed."""
    dtypes = definition.scalar_dtypes(scalars)
    return {name: _number(value, dtypes[name]) for name, value in scalars.items()}, dtypes


def _number(value: Any, dtype: DType) -> float:
    """A plain Python number that fits the dtype."""
    if type(value) is symbolic.Symbol:
        return symbolic.apply(_number, value, dtype)
    if not dtype.is_float:
        return bool(value) if dtype is bool_ else int(value)
    number = float(value)
    return math.copysign(math.inf, number) if abs(number) >= _FLOAT32_OVERFLOW else number


def stand_in(owner: str, name: str, value: Any) -> Array:
    """An Array like a `TensorSpec` or a real tensor, for recording without data."""
    if isinstance(value, TensorSpec):
        strides = row_major(value.shape) if value.strides is None else value.strides
        dtype, shape, phase = value.dtype, value.shape, 0 if value.aligned else value.dtype.bytes
    else:
        (found,) = frameworks.common(owner, [name], [value]).describe(owner, [name], [value])[1]
        assert found is not None
        dtype = as_dtype(found.dtype, f"{owner}: the dtype of {name}")
        shape, strides, phase = tuple(found.shape), found.strides, found.phase
    return Memory(dtype, shape, strides, 0, name, phase).whole()


def default_target() -> Target:
    for found in device.devices():
        try:
            return found.target
        except device.DeviceError:
            continue
    return targets.find("sm_90a")
