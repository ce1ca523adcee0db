"""Checks the tensors of one call against a signature, and finds the sizes and the outputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from pantile.ir.dtypes import BY_NAME, DType, float4_e2m1fn, float4_e2m1fn_x2, float32
from pantile.language import signature
from pantile.language.signature import Operand


class Shaped(Protocol):
    @property
    def shape(self) -> Sequence[int]: ...
    @property
    def dtype(self) -> DType: ...


class Spec(NamedTuple):
    shape: tuple[int, ...]
    dtype: DType


@dataclass(frozen=True)
class Binding:
    """A call's sizes. `dims` and `specs` have every tensor that exists, in order, outputs to allocate included.

    A shape in `specs` is the one that the kernel sees: a tensor with `...` has the whole batch shape, and is
    expanded to it with zero strides.
    """

    sizes: dict[str, int]
    dims: dict[str, tuple[str, ...]]
    specs: dict[str, Spec]


class WrongDType(TypeError):
    """A tensor does not have the dtype that a signature declares for it."""

    def __init__(self, message: str, tensor: Shaped | None = None, declared: DType | None = None) -> None:
        super().__init__(message)
        self.tensor, self.declared = tensor, declared


class Binder:
    """The state of one `Definition.bind`."""

    def __init__(
        self,
        kernel: str,
        operands: Sequence[Operand],
        tensors: Mapping[str, Shaped | None],
        constants: Mapping[str, Any],
        known: Mapping[str, int],
    ) -> None:
        """`known` has the dimensions that count the members of lists."""
        self.kernel = kernel
        self.operands = operands
        self.tensors = tensors
        self.constants = constants
        self.given = {name: Spec(tuple(x.shape), x.dtype) for name, x in tensors.items() if x is not None}
        self.sizes = dict(known)
        self.source: dict[str, str] = {}  # the tensor that each size was read from

    def bind(self, infer: Callable[[], list[Any]] | None) -> Binding:
        for operand in self.operands:
            if operand.name not in self.given and not operand.optional and not operand.output:
                raise TypeError(f"{self.kernel}: {operand.name} must be a tensor of shape {operand.pattern}, got None")
        present = [x for x in self.operands if x.name in self.given or not x.optional]
        self._match([x for x in present if not x.output])
        inferred = self._infer(infer) if infer else {}
        self._match([x for x in present if x.name in self.given])
        batch = self._batch([x for x in present if x.batched and x.name in self.given])
        names = tuple(signature.batch_dim(i) for i in range(len(batch)))
        self.sizes.update(zip(names, batch, strict=True))
        dims, specs = {}, {}
        for operand in present:
            dims[operand.name] = (names if operand.batched else ()) + operand.dims
            shape = tuple(self._size(operand, dim) for dim in dims[operand.name])
            specs[operand.name] = Spec(shape, self._dtype(operand, inferred.get(operand.name)))
        return Binding(self.sizes, dims, specs)

    def _error(self, message: str, *names: str) -> ValueError:
        shapes = ", ".join(f"{name}: {list(self.given[name].shape)}" for name in dict.fromkeys(names))
        return ValueError(f"{self.kernel}: {message} ({shapes})")

    def _infer(self, infer: Callable[[], list[Any]]) -> dict[str, DType]:
        """Takes the outputs that were not passed from the kernel's own shape function, and gives their dtypes."""
        outputs, results, dtypes = [x for x in self.operands if x.output], infer(), {}
        if len(results) != len(outputs):
            raise ValueError(f"{self.kernel}: outputs= must give {len(outputs)} specs, got {len(results)}")
        for operand, result in zip(outputs, results, strict=True):
            if result is None or (operand.optional and operand.name not in self.given):
                continue
            shape = tuple(getattr(result, "shape", result))
            if hasattr(result, "dtype"):
                dtypes[operand.name] = result.dtype
            if operand.name not in self.given:
                self.given[operand.name] = Spec(shape, self._dtype(operand, dtypes.get(operand.name)))
            elif self.given[operand.name].shape != shape:
                raise self._error(f"{operand.name} must have shape {list(shape)}", operand.name)
        return dtypes

    def _match(self, operands: Sequence[Operand]) -> None:
        found = []
        for operand in operands:
            shape, rank = self.given[operand.name].shape, len(operand.dims)
            if len(shape) < rank or (len(shape) > rank and not operand.batched):
                count = f"{'at least ' * operand.batched}{rank} dimension{'s' * (rank != 1)}"
                raise self._error(f"{operand.name} must have {count} {operand.pattern}", operand.name)
            found += [(operand.name, *pair) for pair in zip(operand.dims, shape[len(shape) - rank :], strict=True)]
        # Plain names come first, so that a mismatch is blamed on the dimension that is derived from them.
        for name, dim, size in sorted(found, key=lambda entry: not entry[1].isidentifier()):
            if signature.evaluate(dim, self.sizes) is None and (solved := signature.solve(dim, size, self.sizes)):
                self.sizes[solved[0]], self.source[solved[0]] = solved[1], name
        for name, dim, size in found:
            expected = signature.evaluate(dim, self.sizes)
            if expected is None:
                expected, self.source[dim] = self.sizes.setdefault(dim, size), self.source.get(dim, name)
            if expected == size:
                self.sizes[dim] = size
                continue
            others = [self.source[term] for term in (dim, *signature.terms(dim)) if term in self.source]
            if dim.isdigit():
                raise self._error(f"{name} has size {size} where the signature has {dim}", name)
            if dim.isidentifier() and not others:
                raise self._error(f"{name} has {dim} = {size} but the lists have {expected} members", name)
            if dim.isidentifier():
                raise self._error(f"{name} has {dim} = {size} but {others[0]} has {expected}", *others, name)
            reason = f"which does not fit {dim}" if set(others) == {name} else f"but {dim} is {expected}"
            raise self._error(f"{name} has size {size}, {reason}", *others, name)

    def _batch(self, operands: Sequence[Operand]) -> tuple[int, ...]:
        leading = {x.name: self.given[x.name].shape[: len(self.given[x.name].shape) - len(x.dims)] for x in operands}
        inputs = [x.name for x in operands if not x.output] or list(leading)
        batch = [1] * max((len(leading[name]) for name in inputs), default=0)
        for name in inputs:
            for position, size in enumerate(leading[name], len(batch) - len(leading[name])):
                if size != 1 and batch[position] not in (1, size):
                    raise self._error(f"the batch dimensions of {name} do not broadcast with the others", *inputs)
                batch[position] = batch[position] if size == 1 else size
        for x in operands:
            if x.written and leading[x.name] != tuple(batch):
                raise self._error(f"{x.name} is written, so it must have the batch shape {batch}", *inputs, x.name)
        return tuple(batch)

    def _size(self, operand: Operand, dim: str) -> int:
        size = self.sizes[dim] if dim in self.sizes else signature.evaluate(dim, self.sizes)
        if size is None:
            raise ValueError(f"{self.kernel}: no input gives the size of {dim} in {operand.name}, so pass out=")
        if size < 0:
            raise self._error(f"{dim} in {operand.name} would be {size}", *self.given)
        self.sizes[dim] = size
        return size

    def _dtype(self, operand: Operand, inferred: DType | None) -> DType:
        """A passed tensor keeps its dtype unless the signature asks for another."""
        wanted = inferred or self._named(operand.dtype)
        if operand.name not in self.given:
            first = next((self.given[x.name].dtype for x in self.operands if x.name in self.given), float32)
            return wanted or first
        dtype = self.given[operand.name].dtype
        if wanted not in (None, dtype):
            like = f", as {operand.dtype} is" if operand.dtype and operand.dtype not in BY_NAME else ""
            message = f"{self.kernel}: {operand.name} must be {wanted}{like}, got {dtype}"
            raise WrongDType(message, self.tensors.get(operand.name), wanted)
        return dtype

    def _named(self, name: str | None) -> DType | None:
        if name is None:
            return None
        if name in self.given:
            return self.given[name].dtype
        value = self.constants.get(name, BY_NAME.get(name))
        if value is not None and not isinstance(value, DType):
            raise TypeError(f"{self.kernel}: {name} must be a pantile dtype such as pt.float32, got {value!r}")
        return float4_e2m1fn if value is float4_e2m1fn_x2 else value
