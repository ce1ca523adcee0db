"""One launch over the members of lists. Their addresses and sizes are a table among the kernel's parameters.

So a call copies nothing to the GPU, and a graph captures it whole. A block finds its member by a binary search, and
from there on runs as if that member had a launch of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from pantile.backends.codegen.artifacts import Parameter, Table
from pantile.ir.dtypes import DType, int32, uint64
from pantile.ir.errors import CompileError
from pantile.ir.program import MEMBER, Program

IDS = {"block_id": "member_block", "block_count": "member_blocks"}
"""The variables that stand for these ops."""

_ROOM = 4096 - 256  # bytes of parameters that every driver takes, less those that HIP adds
_SLOT, _MAP_BYTES = 8, 128 + 64  # a tensor map is aligned to 64 bytes
_MOST_MEMBERS = 255


def table(program: Program, parameters: Sequence[Parameter]) -> Table:
    """As many members as there is room for beside the other parameters."""
    tensors = tuple(name for name, tensor in program.tensors.items() if tensor.listed)
    columns = [each for each in parameters if each.kind != "pointer" and _varies(each, tensors)]
    columns.sort(key=lambda column: -column.dtype.bytes)
    shared = sum(_MAP_BYTES if each.kind == "map" else _SLOT for each in parameters if not _varies(each, tensors))
    each_member = _SLOT * len(tensors) + sum(column.dtype.bytes for column in columns)
    for capacity in range(_MOST_MEMBERS, 0, -1):
        found = Table(capacity, tensors, tuple(columns))
        if capacity * each_member + int32.bytes * found.bounds + shared <= _ROOM:
            return found
    raise CompileError(f"the parameters of {program.name} take more than {_ROOM} bytes", program.location)


def _varies(parameter: Parameter, tensors: Sequence[str]) -> bool:
    if parameter.kind in ("pointer", "stride"):
        return parameter.name in tensors
    return parameter.kind == "size" or (parameter.kind, parameter.name) == ("scalar", MEMBER)


def types(table: Table, ctype: Callable[[DType], str]) -> str:
    columns = "".join(f"  {ctype(each.dtype)} column{at}[{table.capacity}];\n" for at, each in enumerate(table.columns))
    return (
        f"struct Addresses {{ u64 of[{table.capacity}][{max(len(table.tensors), 1)}]; }};\n"
        f"struct Members {{\n{columns}  int start[{table.bounds}];\n}};"
    )


def entry(
    table: Table, declarations: Mapping[Parameter, str], block_id: str, qualifier: str
) -> tuple[str, dict[Parameter, str]]:
    """The entry function's first statements, which define what differs among members, and its parameters."""
    lines = [
        "int member = 0;",
        "#pragma unroll",
        f"for (int half = {table.bounds // 2}; half; half /= 2)",
        f"  member += members.start[member + half] <= (int){block_id} ? half : 0;",
        f"int member_block = {block_id} - members.start[member];",
        "int member_blocks = members.start[member + 1] - members.start[member];",
    ]
    parameters = {}
    for parameter, declaration in declarations.items():
        if parameter in table.columns:
            lines.append(f"{declaration} = members.column{table.columns.index(parameter)}[member];")
        elif _varies(parameter, table.tensors):
            pointer = declaration.rpartition(" ")[0]
            lines.append(f"{declaration} = ({pointer})addresses.of[member][{table.tensors.index(parameter.name)}];")
        else:
            parameters[parameter] = declaration
    slots = table.capacity * max(len(table.tensors), 1)
    parameters[Parameter("addresses", "", uint64, slots)] = f"{qualifier} Addresses addresses"
    parameters[Parameter("members", "", int32)] = f"{qualifier} Members members"
    return "".join(f"\n  {line}" for line in lines), parameters
