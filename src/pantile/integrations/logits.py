"""The tensor that a model's head gives, so that the model's own code takes its loss from Pantile.

Its values may be deferred. It then notes each step that `deferred` knows, and any other use has them written out, by
those very steps. Dynamo traces this module. There the values are always computed, and dropped if nothing needs them.
"""

from __future__ import annotations

import threading
from typing import Any, NoReturn

import torch

from pantile import ops
from pantile.integrations import deferred
from pantile.integrations.deferred import Deferred
from pantile.integrations.replacements import takes
from pantile.runtime.frameworks import outside_compiler

_KNOWN = frozenset(
    "shape dtype ndim size dim numel __len__ is_floating_point device is_cuda is_cpu is_meta is_nested".split()  # noqa: SIM905
)


class Call:
    """One call of a model, and the logits that its head has given.

    Attributes:
        defers: Whether those that come next are deferred. It ends when any have to be written out.
        thread: The one that made the call, or None if Dynamo traces all of it.
        is_fused: Whether a loss has been taken from deferred logits.
    """

    def __init__(self, defers: bool, thread: int | None, device: str) -> None:
        self.defers, self.thread, self.device = defers, thread, device
        self.learns, self.packs, self.casting = torch.is_grad_enabled(), _packing_hook(), _casting(device)
        self.is_fused = self.is_over = False
        self.notes: list[_Note] = []

    def is_traced_in_part(self) -> bool:
        """After a graph break. The logits then stay out of the graphs, which would have to give their values."""
        return torch.compiler.is_dynamo_compiling() and self.thread is not None

    def is_of_this_thread(self) -> bool:
        return self.thread is None or self.thread == threading.get_ident()

    def is_current(self) -> bool:
        """Not within an `autograd.Function`, nor a checkpoint, whose second run comes after the call."""
        packs = self.packs if torch.compiler.is_dynamo_compiling() else _packing_hook()
        return not self.is_over and torch.is_grad_enabled() == self.learns and packs is self.packs

    def may_defer(self) -> bool:
        return self.defers and self.is_current() and _casting(self.device) == self.casting

    def write(self) -> None:
        """All at once, so that a later change in place reaches just the tensors that it would have."""
        if self.defers:
            self.defers = False
            with torch.set_grad_enabled(self.learns), torch.autocast(self.device, *self.casting):
                while self.notes:
                    self.notes.pop(0).write()

    def finish(self) -> None:
        """Logits that no loss has taken are a result. Others cannot be made later: an optimiser may change the head."""
        if not self.is_fused:
            self.write()
        for note in self.notes:
            note.value = note.step = note.formula = None
        self.is_over, self.defers, self.notes = True, False, []


def _casting(device: str) -> tuple[torch.dtype, bool]:
    return torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)


def _packing_hook() -> Any:
    hooks = None if torch.compiler.is_dynamo_compiling() else torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks and hooks[0]


class _Note:
    """What is known of one tensor. Its `step` is a function and its arguments, which give its `value`."""

    def __init__(self, call: Call, value: Any, step: Any, formula: Deferred | None) -> None:
        self.call, self.value, self.step, self.formula = call, value, step, formula

    def write(self) -> None:
        if self.value is None:
            self.value = self.step[0](*_values(self.step[1]))
        self.step = self.formula = None


class Logits(torch.Tensor):
    _note: _Note

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        traced = _among((args, kwargs)) if torch.compiler.is_dynamo_compiling() else []
        if traced and traced[0]._note.call.is_traced_in_part():
            return outside_compiler(cls.__torch_function__)(function, types, args, kwargs)
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        if function is torch.nn.functional.cross_entropy and (loss := _loss(*args, **kwargs)) is not None:
            return loss
        if name in ("mul", "__mul__") and len(args) == 2 and not isinstance(args[0], Logits):
            args = args[1], args[0]
        note = args[0]._note if args and isinstance(args[0], Logits) else None
        if note is not None and note.formula is not None:
            if name in _KNOWN:
                with torch._C.DisableTorchFunctionSubclass():
                    return function(*args, **kwargs)
            formula = None if kwargs or not note.call.may_defer() else deferred.after(note.formula, name, args[1:])
            if formula is not None:
                return defer(note.call, formula, function, args)
        calls: list[Call] = []
        result = function(*_values(args, calls), **{key: _values(value, calls) for key, value in kwargs.items()})
        return follow(calls[0], result) if calls and name not in ("data", "grad", "_base") else result


class _Blank(Logits):
    """Has no memory. Its `__torch_dispatch__` keeps it out of Dynamo's graphs, and stops whatever would read it."""

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> NoReturn:
        _refuse()


def follow(call: Call, logits: Any) -> Any:
    """Logits that have their values. Whatever is made from them is followed too, until the call is over."""
    if not (type(logits) is torch.Tensor and logits.ndim > 1 and logits.is_floating_point() and call.is_current()):
        return logits
    return _noted(logits, _Note(call, logits, None, None))


def defer(call: Call, formula: Deferred, function: Any, args: tuple[Any, ...]) -> Logits:
    """The logits that `function(*args)` would give."""
    if torch.compiler.is_dynamo_compiling():
        value = function(*[each._note.value if isinstance(each, Logits) else each for each in args])
        logits = _noted(value, _Note(call, value, None, formula))
    else:
        with torch._C.DisableTorchFunction():
            like: Any = {"dtype": formula.dtype, "device": formula.x.device, "requires_grad": True}
            logits = torch.Tensor._make_wrapper_subclass(_Blank, deferred.shape_of(formula), **like)
            logits.register_hook(_refuse)  # type: ignore[no-untyped-call]
        logits._note = _Note(call, None, (function, args), formula)
    call.notes.append(logits._note)
    return logits


def _noted(tensor: torch.Tensor, note: _Note) -> Logits:
    logits = tensor.as_subclass(Logits)
    logits._note = note
    return logits


def _refuse(_: object = None) -> NoReturn:
    raise RuntimeError(
        "the logits are needed by an autograd.Function, or after the model's call, and skip_logits=True has not kept "
        "them: patch the model without it"
    )


def _values(value: Any, calls: list[Call] | None = None) -> Any:
    """With plain tensors for logits. `calls` gains those that they belong to, which must write them out."""
    if type(value) in (tuple, list):
        return type(value)([_values(each, calls) for each in value])
    if not isinstance(value, Logits):
        return value
    if calls is not None:
        calls.append(value._note.call)
        value._note.call.write()
    return _refuse() if value._note.value is None else value._note.value


def cross_entropy(logits: Any, target: torch.Tensor, axis: int = -1, **options: Any) -> Any:
    """`ops.cross_entropy` with the classes along `axis`, or for deferred logits `ops.linear_cross_entropy`."""
    note = logits._note if isinstance(logits, Logits) else None
    if note is not None and note.formula is not None and note.formula.axis == axis and note.call.may_defer():
        x, weight, softcap = deferred.operands(note.formula)
        note.call.is_fused = True
        return ops.linear_cross_entropy(x, weight, target, softcap=softcap, **options)
    logits = _values(logits, [])
    logits = logits if axis == -1 else logits.movedim(axis, -1)
    if options.get("reduction") == "sum" and type(logits) is torch.Tensor:
        # A sum is divided later, so a gradient that the forward pass wrote would take another pass to scale.
        return ops.cross_entropy(logits, target, **{**options, "reduction": "none"}).sum()
    return ops.cross_entropy(logits, target, **options)


def _loss(
    input: Any,
    target: Any,
    weight: Any = None,
    size_average: Any = None,
    ignore_index: int = -100,
    reduce: Any = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Any:
    """PyTorch's `cross_entropy`, or None where the operators lack it."""
    plain = weight is None and size_average is None and reduce is None and not isinstance(target, Logits)
    if not (plain and isinstance(input, Logits) and input._note.call.is_current() and takes(input)):
        return None
    if input.ndim < 2 or target.dtype is not torch.int64 or tuple(target.shape) != (input.shape[0], *input.shape[2:]):
        return None
    options = {"ignore_index": ignore_index, "reduction": reduction, "label_smoothing": label_smoothing}
    loss = cross_entropy(input, target, 1 - input.ndim, **options)
    return loss if not input.is_meta and torch.is_autocast_enabled(input.device.type) else loss.to(input.dtype)


def settled(result: Any, drops: bool) -> Any:
    """A model's result, with plain tensors for its logits, and None for skipped ones. Its tuples may `drop` those."""
    if isinstance(result, Logits):
        return result._note.value
    if not _among(result):
        return result
    values = {key: settled(each, drops) for key, each in _fields(result).items()}
    if isinstance(result, dict) and hasattr(result, "__dataclass_fields__"):  # transformers' leave None out when made
        return type(result)(**values)
    if isinstance(result, dict):
        result.update(values)
        return result
    if hasattr(result, "_fields"):
        return type(result)(*values.values())
    if isinstance(result, (tuple, list)):
        skipped = [at for at, each in values.items() if drops and each is None and result[at] is not None]
        return type(result)([each for at, each in values.items() if at not in skipped])
    for key, each in values.items():
        object.__setattr__(result, key, each)
    return result


def _fields(result: Any) -> Any:
    if isinstance(result, (tuple, list)):
        return dict(enumerate(result))
    if isinstance(result, dict):
        return result
    return {key: getattr(result, key, None) for key in getattr(type(result), "__dataclass_fields__", ())}


def _among(result: Any) -> list[Logits]:
    return [result] if isinstance(result, Logits) else [x for each in _fields(result).values() for x in _among(each)]
