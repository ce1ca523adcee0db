"""Tensors of FP4 that have two elements in each byte. A signature and a kernel count the elements."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace

from pantile.ir.dtypes import float4_e2m1fn, float4_e2m1fn_x2, uint8
from pantile.ir.program import TensorParam
from pantile.language.binding import Binding, Shaped, Spec
from pantile.language.signature import Operand

packs: ContextVar[bool] = ContextVar("pantile_packs", default=True)
"""Whether FP4 outputs are made so. NumPy's have a byte for each element."""


def packed_axes(tensors: Mapping[str, Shaped | None]) -> dict[str, int]:
    """The axis of each such tensor's pairs, from the end: the last, unless it is a transpose."""
    found = {}
    for name, tensor in tensors.items():
        if tensor is not None and tensor.dtype is float4_e2m1fn_x2:
            strides = getattr(tensor, "strides", None) or ()
            found[name] = max((axis for axis in range(-len(strides), 0) if strides[axis] == 1), default=-1)
    return found


def outputs_to_pack(binding: Binding, tensors: Mapping[str, Shaped | None]) -> dict[str, int]:
    """The same for the outputs that the call will make."""
    made = [name for name, spec in binding.specs.items() if spec.dtype is float4_e2m1fn and tensors.get(name) is None]
    return dict.fromkeys(made, -1) if made and packs.get() else {}


def as_elements(tensor: Shaped, axis: int) -> Spec:
    shape = list(tensor.shape) or [1]
    shape[axis] *= 2
    return Spec(tuple(shape), float4_e2m1fn)


def as_bytes(kernel: str, binding: Binding, operands: Sequence[Operand], axes: Mapping[str, int]) -> None:
    """Gives these tensors, which a binding has by their elements, the shapes and dimensions of their bytes."""
    for operand in (operand for operand in operands if operand.name in axes):
        name, axis = operand.name, axes[operand.name]
        shape, dims = list(binding.specs[name].shape), list(binding.dims[name])
        if len(operand.dims) < -axis or shape[axis] % 2:
            raise ValueError(
                f"{kernel}: {name} has two FP4 elements in each byte, so it needs a dimension of an even size for "
                f"them, got {shape}"
            )
        shape[axis] //= 2
        dims[axis] = str(shape[axis]) if dims[axis].isdigit() else f"{dims[axis]}/2"
        binding.sizes[dims[axis]] = shape[axis]
        binding.specs[name], binding.dims[name] = Spec(tuple(shape), float4_e2m1fn_x2), tuple(dims)


def of_bytes(param: TensorParam) -> TensorParam:
    """The parameter as a program has it."""
    return replace(param, dtype=uint8) if param.dtype is float4_e2m1fn_x2 else param


def of_elements(param: TensorParam, axis: int, dim: str) -> TensorParam:
    """And as the kernel sees it."""
    return replace(param, dtype=float4_e2m1fn, dims=(*param.dims[:axis], dim, *param.dims[axis + 1 :]))


def paired_dims(operands: Sequence[Operand], params: Mapping[str, TensorParam]) -> dict[str, tuple[int, str]]:
    """For each tensor that `as_bytes` changed, the axis of its pairs, and its dimension in the signature."""
    found = {}
    for operand in operands:
        param = params.get(operand.name)
        if param is not None and param.dtype is uint8:
            for axis, dim in enumerate(operand.dims, len(param.dims) - len(operand.dims)):
                if param.dims[axis] != dim:
                    found[operand.name] = axis, dim
    return found
