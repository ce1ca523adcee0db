"""The base of patched modules, and the classes that are made from it.

A module is patched by giving it a subclass of its own class, so it keeps its identity and all its state. A model can
change afterwards (`.double()`, quantisation, a move to another kind of device). Each forward therefore checks that it
still knows the maths, and otherwise behaves as the module that `patch` would have left.
"""

from __future__ import annotations

import importlib
import inspect
import linecache
from typing import Any, ClassVar, NamedTuple

import torch

from pantile import ops
from pantile.frameworks.torch import rehearsal
from pantile.integrations import gemms
from pantile.integrations.redirects import (
    Redirect,
    called_functions,
    has_code,
    innermost,
    methods,
    redecorated,
    redirected,
    snapshot,
)

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_LINEAR = torch.nn.Linear.forward


def stock_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether this is an ordinary dense tensor of a dtype that the operators take."""
    ordinary = type(tensor) in (torch.nn.Parameter, torch.Tensor, torch.nn.Buffer)  # the last is Dynamo's view of one
    ordinary = ordinary or (torch.compiler.is_exporting() and type(tensor) is torch._subclasses.FakeTensor)
    return ordinary and tensor.dtype in _DTYPES and tensor.layout is torch.strided


def takes(x: torch.Tensor) -> bool:
    """Whether the operators take this activation."""
    is_served = (
        x.is_cuda or x.is_cpu or (x.is_meta and not torch.compiler.is_compiling() and bool(rehearsal.active.get()))
    )
    return x.dtype in _DTYPES and is_served and not x.is_nested


def is_ordered(x: torch.Tensor) -> bool:
    """Whether its axes lie in memory in their own order. Only then is an elementwise result of it contiguous."""
    if x.is_contiguous():
        return True
    strides = [stride for size, stride in zip(x.shape, x.stride()) if size != 1 and stride != 0]
    return all(strides[at] >= strides[at + 1] for at in range(len(strides) - 1))


def is_sharded(tensor: Any) -> bool:
    """Whether this is a DTensor. Its module is slow to import, and some builds of PyTorch lack it."""
    return type(tensor).__name__ == "DTensor"


def unwrapped(weight: Any) -> Any:
    """This rank's part of a DTensor. Anything else is itself."""
    return weight._local_tensor if is_sharded(weight) else weight


def fit(weight: torch.Tensor, x: torch.Tensor) -> bool:
    """Whether the operators take this weight with this activation."""
    return (is_plain(weight) or (is_sharded(x) and is_plain(unwrapped(weight)))) and takes(x)


def is_watched(module: torch.nn.Module) -> bool:
    """Whether calling a module does more than its class's `forward`, so that the call must not be skipped."""
    hooks = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(hooks) or "forward" in module.__dict__


def _is_stock_decorator(wrapper: Any) -> bool:
    """Whether it is one of those with which transformers itself wraps a `forward`."""
    origin = str(getattr(wrapper, "__globals__", {}).get("__name__"))
    return origin.startswith(("transformers.", "kernels.", "torch.utils._contextlib"))


def forward_is_stock(module: torch.nn.Module, cls: type[torch.nn.Module]) -> bool:
    """Whether `forward` is still one written in a class, not one put on the instance or on the class later."""
    if isinstance(module, torch.jit.ScriptModule):
        return False
    forward = inspect.unwrap(cls.forward, stop=lambda wrapper: not _is_stock_decorator(wrapper))
    code = getattr(forward, "__code__", None)  # unlike a function's name, `functools.wraps` does not copy it
    home = getattr(forward, "__globals__", {}).get("__name__", "builtins"), getattr(code, "co_qualname", None)
    written = any((base.__module__, f"{base.__qualname__}.forward") == home for base in cls.__mro__)
    return "forward" not in vars(module) and (written or cls.forward is torch.nn.Module.forward)


def odd_tensor(weight: Any) -> str | None:
    """Why the operators do not take this weight, if they do not."""
    weight = unwrapped(weight)
    if type(weight) not in (torch.nn.Parameter, torch.Tensor):
        return f"weights of type {type(weight).__name__}"
    if not is_plain(weight):
        kind = weight.dtype if weight.layout is torch.strided else weight.layout
        return f"{str(kind).removeprefix('torch.')} weights"
    return None if weight.device.type in ("cpu", "cuda", "meta") else f"weights on {weight.device.type}"


def odd_weights(module: torch.nn.Module) -> str | None:
    return next(filter(None, map(odd_tensor, module.parameters())), None)


class Rewrite(NamedTuple):
    """The source of a `forward`. Its globals start with `prefix`: a constant's goes on with "c" and its index."""

    source: str
    prefix: str
    constants: tuple[Any, ...]

    def build(self, stock: Any, unfused: Any) -> Any:
        written = innermost(stock.forward)
        unfused = written if unfused is stock.forward else _until_changed(lambda: written, innermost(unfused))
        given = {"stock": stock, "traced": stock.forward, "unfused": unfused}
        given |= {f"c{at}": x for at, x in enumerate(self.constants)}
        namespace = {self.prefix + name: value for name, value in given.items()}
        file = f"<{stock.__name__}.forward on Pantile, {len(_classes)}>"
        linecache.cache[file] = len(self.source), None, self.source.splitlines(keepends=True), file  # for tracebacks
        exec(compile(self.source, file, "exec"), namespace)
        return redecorated(stock.forward, namespace["forward"])


class Replacement(torch.nn.Module):
    """The base of every patched module's class. `_stock` is the class that it had before."""

    _stock: type[torch.nn.Module]
    _recipe: ClassVar[tuple[Any, ...]]
    _form: Any
    _keeps_name: ClassVar[bool] = False
    """For classes that other code knows by name and signature: checkpoints, device maps, `generate`, `Trainer`."""

    def __init_subclass__(cls, **options: Any) -> None:
        # A registry must not take a patched class for a new one. transformers wraps each subclass's `forward`.
        hook = super().__init_subclass__
        if "_stock" not in vars(cls) or str(getattr(hook, "__module__", None)).startswith("transformers."):
            hook(**options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if "_stock" not in vars(type(self)):
            return super().__reduce_ex__(protocol)
        return _blank, (_Class(type(self)),), self.__getstate__()  # type: ignore[no-untyped-call]


class _Class:
    """A class that was made at run time, which a pickle cannot name. A copy keeps it."""

    def __init__(self, cls: type[Replacement]) -> None:
        self.cls = cls

    def __deepcopy__(self, memo: Any) -> _Class:
        return self

    def __reduce__(self) -> Any:
        forward, stock, _ = self.cls._recipe
        is_derived = forward is Replacement or isinstance(forward, Rewrite)
        return replacement_class, (Unpickled, stock) if is_derived else self.cls._recipe


class Unpickled(Replacement):
    """What was derived from a module's code is not stored, since the code may have changed when it is loaded."""

    def __setstate__(self, state: Any) -> None:
        self.__class__ = self._stock  # type: ignore[assignment]
        self.__setstate__(state)
        importlib.import_module("pantile.integrations.patching").recognise_again(self)


_classes: dict[Any, type[Replacement]] = {}


def replacement_class(forward: Any, stock: Any, redirects: tuple[Redirect, ...] = ()) -> type[Replacement]:
    """`forward` is a subclass of `Replacement`, a `Rewrite` or a function."""
    recipe = forward, stock, redirects
    copied = [(each, innermost(each).__code__, snapshot(each)) for each in methods(stock).values()] if redirects else []
    key = recipe, stock.forward, *copied, *(called_functions(stock)[each.name] for each in redirects)
    if key not in _classes:
        mixin: Any = forward if inspect.isclass(forward) else Replacement
        members = redirected(stock, redirects)
        home = __name__ if stock.__module__.startswith("torch.") else stock.__module__  # where transformers looks
        likeness = {"__module__": home, "__doc__": stock.__doc__}
        base = stock
        if mixin is not forward:
            own = members.get("forward", stock.forward)
            members["forward"] = forward.build(stock, own) if isinstance(forward, Rewrite) else _like(own, forward)
        for name in members.keys() - {"forward"} if mixin is not forward else members:
            members[name] = _until_changed(lambda name=name: getattr(stock, name), members[name])
        if members and mixin is forward and mixin is not Replacement:  # the mixin's methods come first
            base, members = type(stock.__name__, (stock,), likeness | members), {}
        if mixin._keeps_name and "forward" in vars(mixin):
            members["forward"] = _like(stock.forward, lambda *args, **kwargs: mixin.forward(*args, **kwargs))
        name = stock.__name__  # device maps and FSDP find layers by it
        _classes[key] = type(name, (mixin, base), {"_stock": stock, "_recipe": recipe, **likeness, **members})
    return _classes[key]


def _like(stock: Any, function: Any) -> Any:
    def forward(self: Replacement, *args: Any, **kwargs: Any) -> Any:
        return function(self, *args, **kwargs)

    # With `functools.wraps`, code that takes decorators off would reach the stock method.
    forward.__signature__ = inspect.signature(stock)  # type: ignore[attr-defined]
    return forward


def _until_changed(read: Any, copy: Any) -> Any:
    """A method that runs a copy of the stock one, for as long as `read` gives that."""
    original = read()
    inner, code = innermost(original), innermost(original).__code__

    def method(*args: Any, **kwargs: Any) -> Any:
        current = read()
        return (copy if current is original and has_code(inner, code) else current)(*args, **kwargs)

    method.__signature__ = inspect.signature(original)  # type: ignore[attr-defined]
    return method


def _own_members(cls: Any) -> dict[str, Any]:
    """A class's members, but for the wrapper of its inherited `forward` that transformers gives a layer's subclass."""
    forward, inherited = vars(cls).get("forward"), getattr(cls.__bases__[-1], "forward", None)
    theirs = str(getattr(forward, "__globals__", {}).get("__name__")).startswith("transformers.")
    wraps = theirs and getattr(forward, "__wrapped__", ()) is inherited
    return {name: member for name, member in vars(cls).items() if not (wraps and name == "forward")}


def rebased(cls: type, bases: tuple[type, ...]) -> Any:
    """The same class on other bases."""
    return type(cls.__name__, bases, _own_members(cls))


def _is_fully_sharded(cls: type) -> bool:
    """Whether `fully_shard` made this class, from a mixin that computes nothing and the class that a module had."""
    mixed = len(cls.__bases__) == 2 and cls.__bases__[0].__module__.startswith("torch.distributed.")
    return mixed and cls.__module__.startswith("torch.distributed.") and "forward" not in _own_members(cls)


def stock_class(module: Any) -> Any:
    """The class that a module had before `patch` and `fully_shard`."""
    cls = type(module).__bases__[1] if _is_fully_sharded(type(module)) else type(module)
    return vars(cls).get("_stock", cls)


def replace(module: torch.nn.Module, forward: Any, redirects: tuple[Redirect, ...] = ()) -> None:
    """Gives a module a patched class. FSDP's mixin stays first, where FSDP looks for it."""
    old, new = type(module), replacement_class(forward, stock_class(module), redirects)
    if not _is_fully_sharded(old):
        module.__class__ = new
    elif old.__bases__[1] is not new:
        module.__class__ = rebased(old, (old.__bases__[0], new))


def _blank(given: Any) -> Any:
    return object.__new__(given.cls if isinstance(given, _Class) else given)


class Linear(Replacement):
    weight: torch.Tensor
    bias: torch.Tensor | None

    def forward(self, input: torch.Tensor) -> Any:
        if self._stock.forward is not _LINEAR:
            return super().forward(input)
        weight, bias = self.weight, self.bias  # once, since a parametrization may compute them
        is_ours = fit(weight, input) and gemms.is_ours(input)
        return ops.linear(input, weight, bias) if is_ours else torch.nn.functional.linear(input, weight, bias)
