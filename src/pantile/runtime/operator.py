"""One description of an operator, which every framework runs, differentiates and traces."""

from __future__ import annotations

import keyword
import numbers
import threading
import typing
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pantile.ir.dtypes import DType
from pantile.language.functions import Function
from pantile.runtime import frameworks
from pantile.runtime.array import Array, Memory, empty, zeros
from pantile.runtime.frameworks import Entry, Form, Underivable, is_compiling
from pantile.runtime.learning import with_bound_gradients
from pantile.runtime.movement import copy
from pantile.runtime.plans import Keep, Plans
from pantile.runtime.recorder import Plan, Result, covers_allocation, recording
from pantile.runtime.spec import TensorSpec, as_dtype
from pantile.runtime.tables import bound_tensors, freeze, rebind

Specs = Sequence[TensorSpec | None]
Arrays = Sequence[Array | None]

REGISTRY: dict[str, Operator] = {}
"""Every operator, by `key`."""

_LAUNCHING = ("launch_kernels", "launch_kernels_")  # the ops that serve bare kernels

SCHEMA_WORDS = frozenset({*keyword.kwlist, "Ellipsis", "NoneType", "name", "_dir", *_LAUNCHING})
"""Names that a `torch.library` schema or namespace cannot have."""

_NAMING = threading.Lock()
_WORDS = {
    bool: "True or False",
    int: "an integer",
    float: "a number",
    str: "a string",
    tuple: "a sequence of integers",
    DType: "a dtype",
    Function: "a name or a pt.function",
    type(None): "None",
}


class Manner(NamedTuple):
    """How a framework wants a backward pass run."""

    fresh: bool = False  # whether each gradient must be a contiguous tensor of its own
    last: bool = False  # whether `last_backward` is to give them
    deterministic: bool = False


class Operator:
    """An operator. Call it with its tensors and then its options, all by position.

    It returns one output alone, or several in a tuple. They are fresh and contiguous. JAX arrays never
    change, so there the new values of the tensors that it writes follow the outputs.

    Args:
        name: Its name in messages, and in a framework's own registry.
        tensors: The names of its tensors, with `?` after those that may be None. The first may not. Only those
            with `!` are written. A residual that is such a tensor has its new values.
        options: Each option's type: bool, int, float, str, tuple (of integers), DType or Function, and `| None` if it
            may be None. The three functions get them by keyword. A Function's tensors arrive as Arrays. In
            `backward`, an option named `deterministic` is also True if the framework asks for determinism.
        shapes: `shapes(*specs) -> (outputs, residuals)`, two lists of `TensorSpec` or None. It makes every check. A
            residual that is one of the input or output specs, the very object, saves that tensor.
        forward: `forward(*arrays, save) -> (outputs, residuals)`, as `shapes` said. Residuals only count if `save`.
        backward: `backward(grads, residuals, wanted) -> gradients`. `grads` has an entry for each output, and then
            for each written tensor that is not `constant`: None if it was not used, else an Array of any strides.
            `wanted` has the spec of each input whose gradient is needed, else None. A gradient may be a view of one of
            `grads`, and None stands for zeros.
        autocast: Whether its inputs follow `torch.autocast`, as a GEMM's do, or the names of those that do.
        eager_forward: Stands in for `forward`, with `save`, where PyTorch's autograd records an eager call. No graph
            holds its residuals, so they may be others than `shapes` said, if `backward` can tell.
        last_backward: Stands in for `backward` when the framework says that no other pass will need the residuals. It
            may write those that are neither inputs nor outputs, and give them as gradients.
        constant: The names of floating tensors that have no gradient. Asking for one raises. Writing one is not
            differentiated.
        learns: The names of the Function options whose tensors get their gradients from `backward`, through
            `pt.accumulate_gradients`, or have the gradient zero if it calls no such kernel. For others that raises.
        varying: The names of the float and tuple options that kernels take at run time, and that may therefore stay
            symbolic under `torch.compile`. `shapes` may see a stand-in for such a float, unless it is None or 0.
            That call is left out of CUDA graphs, so do not list a float that is a constant of the model.
        batched: The names of the tensors whose first axis, like each output's and residual's, holds problems that
            do not depend on each other or on their place. It may be a function of what `shapes` takes. `jax.vmap`
            then makes one call where it would loop. It only applies if they have two axes or more.
        key: Its name in a framework's registry, and so in saved programs, if another operator has the same `name`.
            With None it is in no registry.

    Attributes:
        written, changing: The positions of the tensors that it writes, and of those of them that have gradients.
        has_ops: Whether it has ops of its own in PyTorch. If it writes, it must then have one output and no backward.
    """

    obstacle = ""  # why it has no backward pass, to precede what a framework's user can do

    is_told_determinism = False  # whether `backward` takes `deterministic`, though that is no option
    saves_by_size = False  # whether `saving_options` depends on the sizes

    def __init__(
        self,
        name: str,
        tensors: str,
        options: Mapping[str, Any],
        shapes: Callable[..., tuple[Specs, Specs]],
        forward: Callable[..., tuple[Arrays, Arrays]],
        backward: Callable[..., Arrays] | None = None,
        *,
        autocast: bool | str = False,
        eager_forward: Callable[..., tuple[Arrays, Arrays]] | None = None,
        last_backward: Callable[..., Arrays] | None = None,
        constant: str = "",
        learns: str = "",
        varying: str = "",
        batched: str | Callable[..., str] = "",
        key: str | None = "",
    ) -> None:
        self.name, self.shapes, self.forward, self.backward = name, shapes, forward, backward
        words = tensors.split()
        self.tensors = tuple(word.rstrip("?!") for word in words)
        self.written = tuple(position for position, word in enumerate(words) if "!" in word)
        following = autocast.split() if isinstance(autocast, str) else self.tensors if autocast else ()
        self.autocast = tuple(i for i in map(self.tensors.index, following) if i not in self.written)
        self.constant = tuple(self.tensors.index(each) for each in constant.split())
        self.changing = tuple(position for position in self.written if position not in self.constant)
        self.has_ops = key is not None
        self.learns, self.varying = frozenset(learns.split()), tuple(varying.split())
        self.optional = frozenset(word.rstrip("?!") for word in words if "?" in word)
        self.options = {key: typing.get_args(kind) or (kind,) for key, kind in options.items()}
        if key is not None and (not self.tensors or self.tensors[0] in self.optional):
            raise ValueError(f"{name}: an operator's first tensor must not be optional, got {tensors!r}")
        for option, kinds in self.options.items():
            if kinds[0] not in _WORDS or kinds[1:] not in ((), (type(None),)):
                raise TypeError(f"{name}: the option {option} cannot have the type {options[option]}")
        self.eager_forward, self.last_backward = eager_forward, last_backward
        advice = f"{self.obstacle}detach its inputs, or call it under torch.no_grad()"
        self.underivable = Underivable(name, advice, self.tensors, self.written)
        self.batched: Callable[..., str] = batched if callable(batched) else lambda *specs, **options: batched
        self.key = "" if key is None else self._register(key or name)
        self.forget()

    def _register(self, key: str) -> str:
        with _NAMING:  # a framework's registry keeps a name for ever, and a notebook may define it again
            while key in REGISTRY or key in SCHEMA_WORDS or key.endswith("__"):
                key += f"_{len(REGISTRY)}"
            REGISTRY[key] = self
        return key

    def __repr__(self) -> str:
        return f"<operator {self.name}>"

    def forget(self) -> None:
        """Drops the recorded plans, so that the host code runs again."""
        self._forwards = Plans(self.name, may_write=self.written)
        self._backwards = Plans(f"{self.name} backward", may_write=False)
        self._last_backwards = Plans(f"{self.name} backward", may_write=True)
        self._passes: dict[tuple[int, ...], Plans] = {}  # by what they write
        self._enter: Entry = self.dispatch
        self.differentiated: dict[Hashable, Any] = {}  # what a framework keeps for each kind of backward pass

    def __call__(self, /, *arguments: Any) -> Any:
        if is_compiling() and arguments and hasattr(arguments[0], "is_cuda"):
            count = len(self.tensors)
            return frameworks.while_compiling().call_operator(self, arguments[:count], arguments[count:])
        return self._enter(arguments)

    def dispatch(self, arguments: tuple[Any, ...], keep: Keep = None) -> Any:
        """A call in full generality. `keep` is offered the plan, if the call is no more than its replay."""
        count = len(self.tensors)
        if len(arguments) != count + len(self.options):
            raise TypeError(
                f"{self.name} takes {', '.join([*self.tensors, *self.options])}, got {len(arguments)} values"
            )
        tensors, options = arguments[:count], self.read_options(arguments[count:])
        for name, tensor in zip(self.tensors, tensors, strict=True):
            if tensor is None and name not in self.optional:
                raise TypeError(f"{self.name}: {name} must be a tensor, got None")
        plan = recording.get()
        if plan is not None:
            return _returned(self._inline(plan, tensors, options))
        framework = frameworks.common(self.name, self.tensors, tensors)
        if self._enter == self.dispatch:
            self._enter = framework.shortcut(self._form()) or self.dispatch
        return _returned(framework.apply(self, tensors, options, keep))

    def _form(self) -> Form:
        optional = tuple(name in self.optional for name in self.tensors)
        typed = tuple(float not in kinds for kinds in self.options.values())
        return Form(self.name, self.dispatch, optional, 0, typed, bool(self.autocast))

    def read_options(self, values: Sequence[Any]) -> dict[str, Any]:
        """The options by name, each checked and in its one form."""
        return {name: self._option(name, value) for name, value in zip(self.options, values, strict=True)}

    def _option(self, name: str, value: Any) -> Any:
        kinds = self.options[name]
        kind, truth = kinds[0], isinstance(value, bool | np.bool_)
        if value is None:
            if type(None) in kinds:
                return None
        elif kind is DType:
            return as_dtype(value, f"{self.name}: {name}")
        elif kind is float and (type(value) is float or isinstance(value, numbers.Real)):
            return float(value) + 0.0  # the two zeros are one key, so they must be one option
        elif kind is int and isinstance(value, numbers.Integral) and not truth:
            return int(value)
        elif kind is bool and truth:
            return bool(value)
        elif kind is tuple and isinstance(value, tuple | list) and all(isinstance(x, numbers.Integral) for x in value):
            return tuple(map(int, value))
        elif (kind in (str, Function) and isinstance(value, str)) or (kind is Function and isinstance(value, Function)):
            return value
        got = type(value).__name__ if frameworks.owning(value) else repr(value)
        raise TypeError(f"{self.name}: {name} must be {' or '.join(_WORDS[each] for each in kinds)}, got {got}")

    def late_options(self, options: dict[str, Any]) -> tuple[dict[str, Any], Sequence[Any]]:
        """The options that a plan is recorded with, and the values of the `Late` scalars among them."""
        return options, ()

    def saving_options(self, options: dict[str, Any], specs: Specs | None, learning: Sequence[bool]) -> dict[str, Any]:
        """The options for a call in which these tensors need gradients. `specs` is None if the sizes are unknown."""
        return options

    def stacked(self, specs: Specs, options: dict[str, Any], count: int) -> Specs | None:
        """The specs of one call that does `count` such calls, if there is one. Only the `batched` are new."""
        names = self.batched(*specs[: len(self.tensors)], **options).split()
        rows = {i: spec for i, spec in enumerate(specs[: len(self.tensors)]) if self.tensors[i] in names and spec}
        if not rows or any(x.ndim < 2 or x.shape[0] != rows[min(rows)].shape[0] for x in rows.values()):
            return None
        return tuple(stack(rows[i], count) if i in rows else spec for i, spec in enumerate(specs))

    def run_forward(
        self, tensors: Sequence[Any], options: dict[str, Any], *, save: bool, eager: bool = False, keep: Keep = None
    ) -> tuple[Sequence[Any], Sequence[Any]]:
        """The outputs of a call on real tensors, and its residuals if `save`."""
        bound, count = bound_tensors(options.items()), len(tensors)
        options, scalars = self.late_options(options)

        def code(arrays: list[Array | None]) -> Sequence[Result]:
            given = rebind(options, iter(arrays[count:]))
            outputs, residuals = self._record_forward(arrays[:count], given, save, eager)
            return [outputs, residuals] if save else outputs

        key = (save, eager, *self._key(options))
        results = self._forwards.run([*self.tensors, *bound], [*tensors, *bound.values()], key, code, scalars, keep)
        return (results[0], results[1]) if save else (results, ())

    def run_backward(
        self,
        grads: Sequence[Any],
        residuals: Sequence[Any],
        wanted: Specs,
        options: dict[str, Any],
        manner: Manner,
        keep: Keep = None,
    ) -> Sequence[Any]:
        """The wanted gradients, on real tensors. `wanted` covers the operator's tensors, and then its functions'."""
        bound = bound_tensors(options.items())
        first, second = len(grads), len(grads) + len(residuals)
        options, scalars = self.late_options(options)

        def code(arrays: list[Array | None]) -> Arrays:
            given = rebind(options, iter(arrays[second:]))
            specs = [TensorSpec(x.shape, x.dtype) if x else None for x in arrays[second + len(bound) :]]
            return self._record_backward(arrays[:first], arrays[first:second], specs, given, manner)

        names = ["an output's gradient"] * len(grads) + ["a saved tensor"] * len(residuals) + [*bound]
        key = (manner, first, len(wanted), *self._key(options))
        plans = self._last_backwards if manner.last else self._backwards
        return plans.run(names, [*grads, *residuals, *bound.values()], key, code, scalars, keep, wanted)

    def _key(self, options: dict[str, Any]) -> list[Hashable]:
        return [freeze(value, self.name, name) for name, value in options.items()]

    def _inline(self, plan: Plan, arrays: Arrays, options: dict[str, Any]) -> Arrays:
        """A call from other host code."""
        for name, array in zip(self.tensors, arrays, strict=True):
            if array is not None and not isinstance(array, Array):
                raise TypeError(f"{self.name}: in host code {name} must be an Array, got {type(array).__name__}")
        asked, plan.backward = plan.backward, False
        save = asked and self.backward is not None
        outputs, residuals = self._record_forward(arrays, options, save, eager=save)
        wanted = [TensorSpec(x.shape, x.dtype) if x is not None and x.dtype.is_float else None for x in arrays]
        wanted = [None if position in self.constant else spec for position, spec in enumerate(wanted)]
        if save and any(wanted):
            results = [*outputs, *(arrays[position] for position in self.changing)]
            grads = [empty(y.shape, y.dtype) if y is not None and y.dtype.is_float else None for y in results]
            plan.incoming += [grad for grad in grads if grad is not None]
            manner = Manner(last=self.eager_forward is not None and self.last_backward is not None)
            plan.gradients += self._record_backward(grads, residuals, wanted, options, manner)
        plan.backward = asked
        return outputs

    def _record_forward(
        self, arrays: Arrays, options: dict[str, Any], save: bool, eager: bool = False
    ) -> tuple[Arrays, Arrays]:
        specs = [None if array is None else TensorSpec(array.shape, array.dtype) for array in arrays]
        output_specs, residual_specs = self.shapes(*specs, **options)
        forward = (self.eager_forward if eager else None) or self.forward
        outputs, residuals = forward(*arrays, save=save, **options)
        taken = {array.memory for array in arrays if array is not None}
        self._compare("outputs", outputs, output_specs)
        if self.written and self.has_ops and len(outputs) != 1:
            raise RuntimeError(f"{self.name}: an operator that writes its tensors has one output, got {len(outputs)}")
        outputs = [None if array is None else _own(array, taken) for array in outputs]
        if not save:
            return outputs, []
        known = [*arrays, *outputs]
        if forward is not self.forward:
            return outputs, [x if x is None or any(x is y for y in known) else _own(x, taken) for x in residuals]
        self._compare("residuals", residuals, residual_specs)
        return outputs, [
            None if array is None else _own(array, taken) if origin is None else known[origin]
            for array, origin in zip(residuals, origins(residual_specs, [*specs, *output_specs]), strict=True)
        ]

    def _record_backward(
        self, grads: Arrays, residuals: Arrays, wanted: Specs, options: dict[str, Any], manner: Manner = Manner()
    ) -> Arrays:
        fresh, last, deterministic = manner
        for name in (self.tensors[position] for position in self.constant if wanted[position] is not None):
            raise ValueError(f"{self.name}: {name} requires a gradient, and has none: detach it")
        own, bound = wanted[: len(self.tensors)], wanted[len(self.tensors) :]
        backward = self.last_backward if last and not any(bound) else self.backward  # it may have to run twice
        if self.options.get("deterministic") == (bool,):
            deterministic = deterministic or options["deterministic"]
        if self.options.get("deterministic") == (bool,) or self.is_told_determinism:
            options = {**options, "deterministic": deterministic}

        def run(specs: Specs, options: dict[str, Any]) -> Arrays:
            assert backward is not None
            found = backward(list(grads), list(residuals), list(specs), **options)
            if len(found) != len(specs):
                raise RuntimeError(f"{self.name}: backward must give {len(specs)} gradients, got {len(found)}")
            return found

        if any(bound):
            found = with_bound_gradients(
                self.name, run, own, bound, options, learns=self.learns, deterministic=deterministic
            )
        else:
            found = [*run(own, options), *[None] * len(bound)]
        gradients: list[Array | None] = []
        taken: set[Memory] = set()
        for name, array, spec in zip([*self.tensors, *bound_tensors(options.items())], found, wanted):
            if spec is None or array is None:
                gradients.append(None if spec is None else zeros(spec.shape, spec.dtype))
                continue
            if array.shape != spec.shape:
                raise RuntimeError(f"{self.name}: the gradient of {name} must have shape {list(spec.shape)}: {array}")
            array = array if array.dtype is spec.dtype else copy(array, dtype=spec.dtype)
            gradients.append(_own(array, taken) if fresh else array)
        return gradients

    def _compare(self, what: str, arrays: Arrays, specs: Specs) -> None:
        """A compiled graph is built on what `shapes` said, so `forward` is held to it."""
        got, promised = ([x and (x.shape, x.dtype) for x in each] for each in (arrays, specs))
        if got != promised:
            raise RuntimeError(f"{self.name}: forward gave the {what} {got}, but shapes said {promised}")


def stack(spec: TensorSpec, count: int) -> TensorSpec:
    """So many such tensors, joined along their first axis."""
    return TensorSpec((count * spec.shape[0], *spec.shape[1:]), spec.dtype)


def origins(residuals: Specs, known: Specs) -> list[int | None]:
    """For each residual, the position in `known` of the very same spec, if it is there."""
    return [next((i for i, each in enumerate(known) if each is spec and spec is not None), None) for spec in residuals]


def _own(array: Array, taken: set[Memory]) -> Array:
    """The array as a contiguous allocation that no other result shares."""
    if not covers_allocation(array) or array.memory in taken:
        array = copy(array)
    taken.add(array.memory)
    return array


def _returned(outputs: Sequence[Any]) -> Any:
    return outputs[0] if len(outputs) == 1 else tuple(outputs) or None
