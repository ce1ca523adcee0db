"""Operators as `torch.ops.pantile`, for whatever must see a call whole: `torch.compile`, modes, tensor subclasses.

`NAME(*tensors, *options, save=True)` gives two lists: the outputs, and those residuals that are tensors of their own.
`NAME_backward` gives the wanted gradients, and then those of the bound tensors at the positions in `learning`. An
operator that writes its tensors gives its one output bare, since PyTorch cannot functionalise a list. The overload
`lifted` also takes the floats that `options.lift` made into tensors. Dynamo traces `call`, so it is plain Python.
"""

from __future__ import annotations

import re
import sys
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch._library.autograd import Info, make_autograd_impl

from pantile.backends import simulation
from pantile.frameworks.torch.flops import inform_counters
from pantile.frameworks.torch.modes import autocast, is_deterministic
from pantile.frameworks.torch.options import decode, encode, lift, lowered, schema
from pantile.frameworks.torch.refusal import first_order, is_followed, refuse_tangents, refusing
from pantile.ir.names import Names
from pantile.language.functions import Function
from pantile.runtime.frameworks import WRAPPERS, outside_compiler
from pantile.runtime.operator import REGISTRY, SCHEMA_WORDS, Manner, Operator, Specs, origins
from pantile.runtime.spec import TensorSpec, as_dtype
from pantile.runtime.tables import bound_tensors, rebind

_LIBRARY = torch.library.Library("pantile", "FRAGMENT")  # type: ignore[no-untyped-call]
_REGISTERED: set[str] = set()
_REGISTERING = threading.Lock()
_ABSENT = torch.float64  # a list of tensors cannot hold None, so an empty one of a dtype that we lack stands for it


def call(operator: Operator, tensors: Sequence[Any], options: Sequence[Any]) -> list[Any]:
    """The operator's outputs, through the dispatcher."""
    bound = [*bound_tensors(zip(operator.options, options)).values()]
    for tensor in [*tensors, *bound]:
        if type(tensor).__name__ in WRAPPERS:
            return WRAPPERS[type(tensor).__name__](operator, tensors, options)
    register(operator.key)
    if operator.autocast:
        tensors = autocast(tensors, operator.autocast)
    save = False
    if operator.backward is not None and torch.is_grad_enabled():
        for tensor in [*tensors, *bound]:
            save = save or (tensor is not None and tensor.requires_grad)
    options, scalars = lift(operator, options)
    results = _call(operator.key, [*tensors, *encode(operator, options)], scalars, [save])
    outputs = [results] if operator.written else results[0]
    return [None if output.dtype == _ABSENT else output for output in outputs]


def _call(name: str, arguments: list[Any], scalars: Sequence[Any], last: list[Any]) -> Any:
    overloads = getattr(torch.ops.pantile, name)
    return overloads.lifted(*arguments, list(scalars), *last) if scalars else overloads.default(*arguments, *last)


def call_backward(
    operator: Operator,
    grads: Sequence[Any],
    residuals: Sequence[Any],
    wanted: Specs,
    options: dict[str, Any],
    scalars: Sequence[Any] = (),
) -> list[Any]:
    register(operator.key)
    own, bound = wanted[: len(operator.tensors)], wanted[len(operator.tensors) :]
    specs = [part for x in own for part in ((list(x.shape), getattr(torch, x.dtype.name)) if x else (None, None))]
    learning = [[position for position, spec in enumerate(bound) if spec]] * any(bound)
    arguments = [list(grads), list(residuals), *specs, *encode(operator, [*options.values()])]
    found = iter(_call(f"{operator.key}_backward", arguments, scalars, learning))
    return [None if spec is None else next(found) for spec in wanted]


def register(key: str) -> bool:
    """Defines an operator's ops, once. Dynamo runs this while it traces, since it is marked as a constant."""
    with _REGISTERING:
        if key not in _REGISTERED:
            _Ops(operator := REGISTRY[key]).define()
            if any(operator.options[name][0] is float for name in operator.varying):
                _Ops(operator, lifted=True).define()
            _REGISTERED.add(key)
    inform_counters(key)
    return True


# This is `torch.compiler.assume_constant_result`, which would import Dynamo.
register._dynamo_marked_constant = True  # type: ignore[attr-defined]


class _Ops:
    """The kernels behind one operator's ops."""

    def __init__(self, operator: Operator, *, lifted: bool = False) -> None:
        self.operator, self.lifted = operator, lifted
        self.count, self.options = len(operator.tensors), schema(operator)
        self.lists = [self.count + at for at, option in enumerate(self.options) if option.startswith("Tensor[]")]
        self.options += ["Tensor[] scalars"] * lifted

    def define(self) -> None:
        operator, key = self.operator, self.operator.key
        tensors = [
            f"Tensor{f'(a{i}!)' * (i in operator.written)}{'?' * (name in operator.optional)} {name}"
            for i, name in enumerate(operator.tensors)
        ]
        arguments = [*tensors, *self.options, "bool save=True"]
        if operator.written:
            self._define(
                key, arguments, "Tensor", lambda *x: self.forward(*x)[0][0], lambda *x: self.fake_forward(*x)[0][0]
            )
        else:
            self._define(key, arguments, "(Tensor[], Tensor[])", self.forward, self.fake_forward)
        self.op = getattr(torch.ops.pantile, key).lifted if self.lifted else getattr(torch.ops.pantile, key).default
        if operator.backward is not None:
            wanted = [f"SymInt[]? {name}_shape, ScalarType? {name}_dtype" for name in operator.tensors]
            arguments = ["Tensor?[] grads", "Tensor?[] residuals", *wanted, *self.options]
            arguments += ["int[] learning=[]"] * any(kinds[0] is Function for kinds in operator.options.values())
            self._define(f"{key}_backward", arguments, "Tensor[]", self.backward, self.fake_backward)
            self.differentiable = make_autograd_impl(self.op, Info(self.differentiate, self.save))
        _LIBRARY.impl(self.op, self.autograd, "Autograd", with_keyset=True)  # type: ignore[no-untyped-call]

    def autograd(self, keys: Any, *arguments: Any) -> Any:
        """What `register_autograd` would make drops tangents, and cannot serve an op that writes."""
        operator = self.operator
        tensors = [*arguments[: self.count], *(x for at in self.lists for x in arguments[at])]
        refuse_tangents(operator.name, tensors)
        inform_counters(operator.key)  # an exported program calls the op itself
        if not is_followed(tensors):
            return self._below_autograd(keys, arguments)
        if torch._C._are_functorch_transforms_active():
            raise RuntimeError(
                f"pantile's {operator.name} is in a graph that torch.func cannot differentiate: use torch.autograd"
            )
        if operator.backward is not None:
            return self.differentiable(keys, *arguments)
        if operator.written:
            return refusing(operator.underivable, tensors, lambda: [self._below_autograd(keys, arguments)])[0]
        return refusing(operator.underivable, tensors, lambda: self._below_autograd(keys, arguments)[0]), []

    def _below_autograd(self, keys: Any, arguments: Sequence[Any]) -> Any:
        if self.operator.written:  # or a traced backward pass would read the new values of a tensor that it saved
            written = [arguments[position] for position in self.operator.written]
            torch.autograd.graph.increment_version([x for x in written if x is not None])
        with torch._C._AutoDispatchBelowAutograd():
            return self.op.redispatch(keys & torch._C._after_autograd_keyset, *arguments)

    def _define(self, name: str, arguments: list[str], results: str, real: Any, fake: Any) -> None:
        # Any strides serve, so Inductor need not copy an input to give it the strides that it was traced with.
        tags = [torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout]
        if self.lifted:  # a CUDA graph would keep the values that it was captured with
            name, tags = f"{name}.lifted", [*tags, torch.Tag.cudagraph_unsafe]
        names = Names(SCHEMA_WORDS)  # a user's may be keywords, or the same as those that are made from others
        listed = re.sub(r"(?<= )\w+(?=[,=]|$)", lambda found: names.fresh(found[0]), ", ".join(arguments))
        _LIBRARY.define(f"{name}({listed}) -> {results}", tags=tags)  # type: ignore[no-untyped-call]
        real = outside_compiler(real) if "torch._dynamo" in sys.modules else real
        _LIBRARY.impl(name, real, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
        torch.library.register_fake(f"pantile::{name}", fake, lib=_LIBRARY)

    def _split(self, arguments: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any], bool]:
        """The tensors, the options and `save`, which the dispatcher leaves out when it has its default."""
        end = self.count + len(self.options)
        save = all(arguments[end:]) and self.operator.backward is not None
        return arguments[: self.count], decode(self.operator, arguments[self.count : end]), save

    def _scalars(self, encoded: Sequence[Any]) -> Sequence[Any]:
        return encoded[len(self.options) - 1] if self.lifted else ()

    def _shapes(self, tensors: Sequence[Any], options: dict[str, Any]) -> tuple[Specs, Specs, list[int | None]]:
        """The outputs, the residuals, and each residual's place among the inputs and outputs if it is one."""
        name, bound = self.operator.name, bound_tensors(options.items())
        specs: list[TensorSpec | None] = []
        for key, x in [*zip(self.operator.tensors, tensors, strict=True), *bound.items()]:
            if x is not None and x.device != tensors[0].device:
                first = f"{self.operator.tensors[0]} is on {tensors[0].device}"
                raise ValueError(f"{name}: {key} is on {x.device} but {first}")
            specs.append(None if x is None else TensorSpec(x.shape, as_dtype(x.dtype, f"{name}: the dtype of {key}")))
        inputs = specs[: self.count]
        outputs, residuals = self.operator.shapes(*inputs, **rebind(options, iter(specs[self.count :])))
        return outputs, residuals, origins(residuals, [*inputs, *outputs])

    def forward(self, *arguments: Any) -> tuple[list[Any], list[Any]]:
        tensors, options, save = self._split(arguments)
        if self.lifted:
            options = lowered(self.operator, options, self._scalars(arguments[self.count :]))
        outputs, residuals = self.operator.run_forward(tensors, options, save=save)
        seen = {id(x) for x in (None, *tensors, *outputs)}
        own = [residual for residual in residuals if id(residual) not in seen]
        return [_allocate(tensors[0], None) if output is None else output for output in outputs], own

    def fake_forward(self, *arguments: Any) -> tuple[list[Any], list[Any]]:
        tensors, options, save = self._split(arguments)
        outputs, residuals, places = self._shapes(tensors, options)
        own = [spec for spec, place in zip(residuals, places, strict=True) if save and spec and place is None]
        return [_allocate(tensors[0], spec) for spec in outputs], [_allocate(tensors[0], spec) for spec in own]

    def _split_backward(self, arguments: Sequence[Any]) -> tuple[Specs, dict[str, Any]]:
        """The specs of the wanted gradients, bound tensors' included, and the options."""
        specs, rest = arguments[: 2 * self.count], arguments[2 * self.count :]
        options, (learning,) = decode(self.operator, rest), rest[len(self.options) :] or [()]
        wanted = [None if dtype is None else TensorSpec(shape, dtype) for shape, dtype in zip(specs[::2], specs[1::2])]
        bound = enumerate(bound_tensors(options.items()).values())
        return [*wanted, *(TensorSpec(x.shape, x.dtype) if i in learning else None for i, x in bound)], options

    def backward(self, grads: list[Any], residuals: list[Any], *arguments: Any) -> list[Any]:
        wanted, options = self._split_backward(arguments)
        if self.lifted:
            options = lowered(self.operator, options, self._scalars(arguments[2 * self.count :]))
        manner = Manner(fresh=True, deterministic=is_deterministic())
        gradients = self.operator.run_backward(grads, residuals, wanted, options, manner)
        return [gradient for gradient in gradients if gradient is not None]

    def fake_backward(self, grads: list[Any], residuals: list[Any], *arguments: Any) -> list[Any]:
        like = next(grad for grad in grads if grad is not None)
        return [_allocate(like, spec) for spec in self._split_backward(arguments)[0] if spec is not None]

    def save(self, ctx: Any, inputs: Sequence[Any], output: tuple[list[Any], list[Any]]) -> None:
        tensors, options, ctx.saved = self._split(inputs)
        outputs, own = output
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*own, *(x for x in outputs if x.dtype == _ABSENT))
        if ctx.saved:
            _, specs, places = self._shapes(tensors, options)
            known, fresh = [*tensors, *outputs], iter(own)
            residuals = [x and (next(fresh) if at is None else known[at]) for x, at in zip(specs, places, strict=True)]
            bound = bound_tensors(options.items()).values()
            ctx.save_for_backward(*residuals, *bound)
            ctx.residuals, ctx.simulation = len(residuals), simulation.active.get()
            ctx.specs = [None if x is None else TensorSpec(x.shape, x.dtype) for x in (*tensors, *bound)]
            ctx.options, ctx.scalars = options, self._scalars(inputs[self.count :])

    def differentiate(self, ctx: Any, grads: list[Any], _: list[Any]) -> tuple[Any, ...]:
        if not ctx.saved:
            raise RuntimeError(f"{self.operator.name} was traced without gradients, so it saved nothing for backward")
        needs, saved = ctx.needs_input_grad, ctx.saved_tensors
        lists = [needs[at] for at in self.lists]
        flat = [*needs[: self.count], *(need for each in lists if isinstance(each, list) for need in each)]
        wanted = [spec if need else None for spec, need in zip(ctx.specs, flat, strict=True)]
        residuals, options = saved[: ctx.residuals], rebind(ctx.options, iter(saved[ctx.residuals :]))

        def run() -> list[Any]:
            return call_backward(self.operator, grads, residuals, wanted, options, ctx.scalars)

        idle = all(grad is None for grad in grads) or not any(wanted)
        found = iter(() if idle else first_order(self.operator.name, run, [*grads, *saved], ctx.simulation))

        def gradient(at: int, need: Any) -> Any:
            if isinstance(need, list):
                return [next(found, None) if at in self.lists else None for _ in need]
            return next(found, None) if at < self.count else None

        return tuple(gradient(at, need) for at, need in enumerate(needs))


def _allocate(like: torch.Tensor, spec: TensorSpec | None) -> torch.Tensor:
    shape, dtype = ((0,), _ABSENT) if spec is None else (spec.shape, getattr(torch, spec.dtype.name))
    return torch.empty(shape, dtype=dtype, device=like.device)


def record_call(name: str, arguments: Sequence[Any]) -> None:
    """Runs the host code of an eager call, given the name and arguments of its op with Arrays for the tensors."""
    if name in REGISTRY:
        REGISTRY[name]._record_forward(*_Ops(REGISTRY[name])._split(arguments))
        return
    ops, (grads, residuals, *rest) = _Ops(REGISTRY[name.removesuffix("_backward")]), arguments
    ops.operator._record_backward(grads, residuals, *ops._split_backward(rest))
