"""What an exported call consists of: its arguments, its workspace, its launches and its manifest."""

from __future__ import annotations

import hashlib
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pantile
from pantile.backends import codegen
from pantile.backends.codegen.artifacts import MachineCode
from pantile.ir.names import Names, ascii_name
from pantile.runtime.array import Array, Memory
from pantile.runtime.compiled import build, machine_code
from pantile.runtime.movement import copy
from pantile.runtime.recorder import Plan, arrays_in, covers_allocation, record
from pantile.runtime.spec import row_major
from pantile.runtime.versioned import Format
from pantile.targets import Target
from pantile.tools.calls import Call

MANIFEST = Format("export manifest", 1, ("name", "arguments", "kernels"))

_SCRATCH_ALIGNMENT = 256
_INCLUDED = ("cuda", "features", "math", "stdarg", "stddef", "stdint", "stdio", "stdlib", "string", "strings", "time")


@dataclass(frozen=True)
class Argument:
    """A contiguous tensor that the launcher takes. `role` is "input", "output" or "in place"."""

    name: str
    memory: Memory
    role: str


def size_of(memory: Memory) -> int:
    return math.prod(memory.shape) * memory.dtype.bytes


class Bundle:
    """The call's inputs are taken to be contiguous."""

    def __init__(self, name: str, call: Call, target: Target) -> None:
        if target.dialect != "cuda":
            raise ValueError(f"only NVIDIA's targets can be exported, got {target}")
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise ValueError(f"the name of an export must be one that C takes, got {name!r}")
        if name.lower() in _INCLUDED:
            raise ValueError(f"an export named {name} would hide the header <{name.lower()}.h>: choose another --name")
        self.name, self.target = name, target
        given = {
            key: Memory(x.dtype, x.shape, row_major(x.shape), at, key) for at, (key, x) in enumerate(call.specs.items())
        }
        arrays = {key: x.whole() for key, x in given.items()}
        self.plan: Plan = record(lambda _: _outputs(call.function(**arrays, **call.case.options)), [], target)
        build(step.kernel for step in self.plan.steps)
        outputs = [x.memory for x in arrays_in(self.plan.results)]
        self.arguments = [
            Argument(key, x, "in place" if x in self.plan.written else "input") for key, x in given.items()
        ]
        names = Names(given)
        for at, x in enumerate(outputs):
            self.arguments.append(Argument(names.fresh(f"output{at if outputs[1:] else ''}"), x, "output"))
        self.scratch: dict[Memory, int] = {}  # offsets in the workspace
        self.workspace_bytes = 0
        for memory in dict.fromkeys(x.memory for step in self.plan.steps for x in step.tensors.values()):
            if memory.position is None and memory not in outputs:
                self.scratch[memory] = self.workspace_bytes
                self.workspace_bytes += -(-size_of(memory) // _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
        self.steps = [step for step in self.plan.steps if step.kernel.lowered_program.blocks(step.sizes)]
        self.entries: list[MachineCode] = [machine_code(step.kernel) for step in self.steps]
        for entry in (entry for entry in self.entries if entry.messages):
            raise ValueError(f"{entry.name} calls pt.print, which needs Python, so it cannot be exported")
        for entry in (entry for entry in self.entries if entry.source.table):
            raise ValueError(f"{entry.name} takes lists of tensors, which an export cannot pass")
        self.images = [f"{name}_{number}_{ascii_name(entry.name)}.cubin" for number, entry in enumerate(self.entries)]

    def manifest(self) -> dict[str, Any]:
        arguments = [
            {"name": x.name, "role": x.role, "dtype": x.memory.dtype.name, "shape": list(x.memory.shape)}
            for x in self.arguments
        ]
        kernels = [
            {"file": file, "sha256": hashlib.sha256(entry.binary.image).hexdigest(), "entry": entry.source.entry}
            for file, entry in zip(self.images, self.entries, strict=True)
        ]
        return {
            "format": MANIFEST.version,
            "name": self.name,
            "pantile": pantile.__version__,
            "toolchain": codegen.toolchain(self.target),
            "architecture": self.target.architecture,
            "multiprocessors": self.target.multiprocessors,
            "arguments": arguments,
            "workspace_bytes": self.workspace_bytes,
            "kernels": kernels,
        }


def _outputs(returned: Any) -> Sequence[Array]:
    """Each result as an allocation of its own. An input that is returned whole is already the caller's."""
    parts = returned if isinstance(returned, tuple | list) else [returned]
    if not all(part is None or isinstance(part, Array) for part in parts):
        raise TypeError(f"an exported function must return tensors, got {type(returned).__name__}")
    found: list[Array] = []
    for x in arrays_in(parts):
        if x.memory.position is None or not x.is_whole:
            found.append(x if covers_allocation(x) and all(x.memory is not y.memory for y in found) else copy(x))
    return found
