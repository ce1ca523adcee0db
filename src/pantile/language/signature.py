"""A kernel's signature, such as `"m k, k n -> m n"`: its grammar, and the arithmetic of derived dimensions."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from typing import NamedTuple

_NAME = r"[A-Za-z_]\w*"
_DIM = re.compile(rf"({_NAME}|\d+)([-+*/]({_NAME}|\d+))*")
_SUM, _PRODUCT = re.compile(r"(.+)([-+])(.+)"), re.compile(r"(.+)([*/])(.+)")
_LIST = re.compile(rf"(?P<counter>{_NAME})?\s*\[(?P<dims>.*)\]")
_ENTRY = re.compile(rf"(?P<dims>[^:=]*?)\s*(?::\s*(?P<dtype>{_NAME}))?\s*(?P<zeroed>=\s*0)?")


class Operand(NamedTuple):
    """One tensor of a signature. `dims` leaves out the leading `...` that `batched` stands for."""

    name: str
    dims: tuple[str, ...]
    batched: bool
    output: bool
    optional: bool
    written: bool  # an output, or an input marked `!`
    zeroed: bool
    dtype: str | None  # the name of a dtype, of another tensor or of a compile-time value
    listed: bool = False  # a list of such tensors
    counter: str | None = None  # the dimension that counts the list's members

    @property
    def pattern(self) -> str:
        return f"[{', '.join(('...',) * self.batched + self.dims)}]"


def split(signature: str) -> tuple[list[str], list[str], list[str]]:
    """The entries on each side of the arrow, and the derived dimensions after a semicolon, which no tensor has."""
    if not isinstance(signature, str):
        raise TypeError(f'a kernel needs a signature, as in @pt.kernel("m k, k n -> m n"), got {signature!r}')
    if signature.count("->") > 1:
        raise ValueError(f"signature {signature!r} has more than one ->")
    tensors, _, rest = signature.partition(";")
    inputs, _, outputs = tensors.partition("->")
    derived = _tight(rest).replace(",", " ").split()
    if not all(_DIM.fullmatch(dim) for dim in derived):
        raise ValueError(f"signature {signature!r} must have derived dimensions after its ;, such as h*w")
    return inputs.split(",") if inputs.strip() else [], outputs.split(",") if outputs.strip() else [], derived


def join(inputs: list[str], outputs: list[str], derived: list[str]) -> str:
    """The signature that `split` takes apart into these."""
    sides = " -> ".join(", ".join(map(str.strip, side)) for side in (inputs, outputs)).strip()
    return f"{sides}; {' '.join(derived)}" if derived else sides


@functools.lru_cache(maxsize=4096)
def _tight(text: str) -> str:
    return re.sub(r"\s*([-+*/])\s*", r"\1", text).strip()


@functools.lru_cache(maxsize=4096)
def parse(entry: str, name: str, *, output: bool) -> Operand:
    """Reads one entry, such as `... m n: float32 = 0` or `l[n]!`."""
    plain = _tight(entry.replace("?", " ").replace("!", " "))
    match = _ENTRY.fullmatch(plain)
    listed = _LIST.fullmatch(match["dims"]) if match else None
    words = (listed or match)["dims"].split() if match else []
    if match is None or not words:
        raise ValueError(f"cannot read {entry.strip()!r} as the dimensions of {name}; write () for none")
    batched = words[0] == "..."
    dims = () if words == ["()"] else tuple(words[batched:])
    for dim in dims:
        if not _DIM.fullmatch(dim) or re.search(r"/0+\b", dim):
            raise ValueError(
                f"{dim!r} in {entry.strip()!r} is not a dimension: expected a name, an integer, "
                "those joined by + - * /, or a leading ..."
            )
    if match["zeroed"] and not output:
        raise ValueError(f"{name} is an input, so it cannot be zeroed with = 0")
    written, zeroed = output or "!" in entry, bool(match["zeroed"])
    operand = Operand(name, dims, batched, output, "?" in entry, written, zeroed, match["dtype"])
    return operand._replace(listed=True, counter=listed["counter"]) if listed else operand


def batch_dim(position: int) -> str:
    """The name of one of the dimensions that `...` stands for."""
    return f"...{position}"


@functools.lru_cache(maxsize=4096)
def terms(dim: str) -> tuple[str, str | None, str | None]:
    """The left term, operator and right term of a dimension. The last two are None unless it is derived."""
    match = None if dim.isidentifier() else _SUM.fullmatch(dim) or _PRODUCT.fullmatch(dim)
    return (match[1], match[2], match[3]) if match else (dim, None, None)


@functools.lru_cache(maxsize=4096)
def names(dim: str) -> tuple[str, ...]:
    """The names that a dimension is made of."""
    return tuple(re.findall(_NAME, dim))


def evaluate(dim: str, sizes: Mapping[str, int]) -> int | None:
    """The size of `dim`, or None if a name in it has none yet."""
    left, operator, right = terms(dim)
    if operator is None or right is None:
        return int(dim) if dim.isdigit() else sizes.get(dim)
    a, b = evaluate(left, sizes), evaluate(right, sizes)
    if a is None or b is None:
        return None
    if operator == "/":
        return -(-a // b) if b else 0
    return a + b if operator == "+" else a - b if operator == "-" else a * b


def solve(dim: str, size: int, sizes: Mapping[str, int]) -> tuple[str, int] | None:
    """The one unknown name in `dim` and the size that comes nearest to fitting, or None if nothing settles it."""
    left, operator, right = terms(dim)
    if right is None:
        return dim, size
    a, b = evaluate(left, sizes), evaluate(right, sizes)
    name, other = (left, b) if a is None else (right, a)
    if other is None or operator == "/":
        return None
    if operator == "*":
        return solve(name, size // other if other else 0, sizes)
    if operator == "+":
        return solve(name, max(size - other, 0), sizes)
    return solve(name, size + other if a is None else max(other - size, 0), sizes)
