"""Functions that are handed to kernels and operators as compile-time values."""

from __future__ import annotations

import hashlib
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping
from types import FunctionType, MappingProxyType
from typing import Any

from pantile.language import source
from pantile.language.content import Description
from pantile.language.context import tracing
from pantile.language.reach import Wrapper


class Function(Wrapper):
    """A function of tiles that is identified by its content: its code, and the globals and closure that it reads.

    Two with the same content share their compiled kernels. Make one with `pt.function`.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise TypeError(f"pt.function needs a function, got {function!r}")
        if isinstance(function, FunctionType):
            source.remember(function)
        self.__wrapped__ = function
        self.__name__: str = getattr(function, "__name__", type(function).__name__)
        self.__doc__ = function.__doc__
        self._content = _enrol(_Content(function, self.__name__))
        self._tensors: dict[str, Any] = {}

    @property
    def tensors(self) -> Mapping[str, Any]:
        """The tensors that `bind` gave it."""
        return MappingProxyType(self._tensors)

    @property
    def digest(self) -> str:
        """A hash of its content and the names of its tensors. It follows changes to what the function reads."""
        return "-".join([self._content.key()[0], *self._tensors])

    def bind(self, **tensors: Any) -> Function:
        """The function with tensors for these keyword arguments. A kernel that is given it may read them."""
        for name, tensor in tensors.items():
            if not hasattr(type(tensor), "shape") and not hasattr(tensor, "shape"):
                raise TypeError(f"{self.__name__}.bind: {name} must be a tensor, got {type(tensor).__name__}")
        bound = object.__new__(Function)
        # Spelled out, because `torch.compile` traces this method.
        bound.__wrapped__, bound.__name__, bound.__doc__ = self.__wrapped__, self.__name__, self.__doc__
        merged = {**self._tensors, **tensors}
        bound._content, bound._tensors = self._content, {name: merged[name] for name in sorted(merged)}
        return bound

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        context = tracing.get()
        if context is None:
            return self.__wrapped__(*args, **self._tensors, **kwargs)
        return context.call(context.reads.watch(self.__wrapped__), *args, **self._tensors, **kwargs)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Function) and key_of(self) == key_of(other)

    def __hash__(self) -> int:
        return hash(self._content.key()[0])

    def __repr__(self) -> str:
        return f"pt.function({self.__name__}, {self.digest})"


def function(f: Callable[..., Any]) -> Function:
    """Wraps a function of tiles, such as an activation, to be passed to a kernel or an operator.

    It may not capture tensors: give it those with `bind`.
    """
    return f if isinstance(f, Function) else Function(f)


class _Content:
    """The hash of a function, worked out again whenever something that it read has changed."""

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._function, self._name = function, name
        self.token = ""
        self._refresh()

    def _refresh(self) -> None:
        found = Description(self._function, self._name)
        digest = hashlib.sha256(repr(found.data).encode()).hexdigest()[:32]
        self._state = (digest, found.objects), found.reads.checker()

    def key(self) -> tuple[str, Hashable]:
        if not self._state[1]():
            self._refresh()
        return self._state[0]


_ENROLLED: weakref.WeakValueDictionary[str, _Content] = weakref.WeakValueDictionary()
_ENROLLING = threading.Lock()


def _enrol(content: _Content) -> _Content:
    """Names it by its hash and a number, which tells apart functions that are equal now but may change separately."""
    with _ENROLLING:
        digest, number = content.key()[0], 0
        while (found := _ENROLLED.setdefault(f"{digest}.{number}", content))._function is not content._function:
            number += 1
        found.token = f"{digest}.{number}"
        return found


def key_of(function: Function) -> Hashable:
    """What two functions must have in common to share a trace: the digest, and any objects that it cannot cover."""
    return function._content.key(), *function._tensors


def token_of(function: Function) -> tuple[str, dict[str, Any]]:
    """A string that stands for the function where only plain data can go, and its tensors."""
    return function._content.token, function._tensors


def from_token(token: str) -> Function:
    """The function that a token stands for, without tensors."""
    if token not in _ENROLLED:
        raise ValueError(f"no pt.function in this process has the content hash {token}")
    content = _ENROLLED[token]
    found = Function(content._function)
    found._content = content
    return found
