"""Writes a program as a Python module: a Pallas `kernel`, and a `call` that runs it on JAX arrays."""

from __future__ import annotations

import functools
import linecache
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pantile.backends.pallas import computing, layouts
from pantile.backends.pallas.copies import Copies
from pantile.backends.pallas.prefetch import early_loads
from pantile.backends.pallas.writer import HELPERS, Writer, as_tuple, is_vector
from pantile.ir.core import Block, Op
from pantile.ir.dtypes import bool_
from pantile.ir.errors import CompileError, Location
from pantile.ir.messages import Field
from pantile.ir.names import ascii_name, printable
from pantile.ir.program import Arguments, Program
from pantile.ir.schedule import Schedule
from pantile.targets import Target

_IMPORTS = """\
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
"""


@dataclass(frozen=True)
class Pallas:
    """A kernel for one set of sizes.

    Attributes:
        program: What the source was written from.
        source: Defines `call(*inputs, *outputs, *scalars, interpret)`, which gives the outputs. An output is passed
            as its former contents, or as None if those do not matter.
        inputs, outputs, scalars: The names of those arguments. What the kernel never touches is left out.
        buffer_bytes: Of VMEM, for copies. Mosaic adds room for tiles that do not fit in registers.
    """

    program: Program
    source: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    scalars: tuple[str, ...]
    buffer_bytes: int

    @property
    def has_effect(self) -> bool:
        return bool(self.outputs) or any(op.name in ("print", "check") for op in self.program.body.walk())

    @property
    def call(self) -> Callable[..., Any]:
        return _load(self.program.name, self.source)

    def simulate(self, arguments: Arguments) -> None:
        """Runs it in Pallas's TPU interpret mode, writing to the arrays in `arguments`."""
        if not self.has_effect:
            return
        from pantile.tpu.launching import interpreted

        given = [np.array(arguments.tensors[name]) for name in (*self.inputs, *self.outputs)]
        given += [self.program.scalars[name].numpy.type(arguments.scalars[name]) for name in self.scalars]
        for name, result in zip(self.outputs, interpreted(self.call, given), strict=True):
            arguments.tensors[name][...] = result


@functools.lru_cache(maxsize=512)
def _load(name: str, source: str) -> Callable[..., Any]:
    import jax

    file = f"<pantile {ascii_name(name)} {hash(source) & 0xFFFFFFFF:08x}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file  # for JAX's tracebacks
    scope: dict[str, Any] = {}
    exec(compile(source, file, "exec"), scope)
    call: Callable[..., Any] = jax.jit(scope["call"], static_argnames="interpret")
    return call


def emit(program: Program, schedule: Schedule, target: Target, sizes: Mapping[str, int]) -> Pallas:
    emitter = _Emitter(program, layouts.choose(program, sizes), schedule.stages != 1)
    emitter.ops(program.body.ops)
    if emitter.copies.bytes > target.shared_bytes:
        raise CompileError(
            f"{program.name} needs {emitter.copies.bytes} bytes of VMEM and {target} has {target.shared_bytes}: "
            "use smaller tiles",
            program.location,
        )
    return emitter.module(target, f"{program.name} for {target}, with {dict(sizes)} and {schedule}.")


class _Emitter:
    def __init__(self, program: Program, chosen: dict[str, layouts.Layout], doubled: bool) -> None:
        self.program, self.doubled, self.out = program, doubled, Writer()
        self.copies = Copies(self.out, chosen)
        self.scalars: dict[str, str] = {}
        self.location: Location | None = None

    def ops(self, ops: Iterable[Op], quiet: bool = False) -> None:
        out = self.out
        for op in ops:
            if op.name == "constant":
                continue
            if not quiet:
                self._quote(op.location)
            if op.blocks:
                self._control(op)
            elif op.name == "load":
                out.define(op.result, self.copies.load(op))
            elif op.name == "store":
                self.copies.store(op)
            elif op.name == "print":
                self._print(op)
            elif op.name == "check":
                out.line(f"check({out.typed(op.operands[0])}, {op.attrs['message']!r})")
            elif op.name == "argument":
                name = op.attrs["name"]
                ref = self.scalars.get(name) or self.scalars.setdefault(name, out.fresh(f"{name}_ref"))
                out.define(op.result, f"{ref}[0]" + " != 0" * (op.result.dtype is bool_))
            else:
                out.define(op.result, computing.expression(out, op))

    def _print(self, op: Op) -> None:
        out, message, operands = self.out, op.attrs["message"], iter(op.operands)

        def item(part: str | Field) -> str:
            if isinstance(part, str):
                return repr(part)
            value = next(operands)
            extents = [out.literal(next(operands)) if i in part.cut else str(n) for i, n in enumerate(part.shape)]
            return as_tuple([out.typed(value), *extents]) if is_vector(value) else out.typed(value)

        out.line(f"show([{', '.join(map(item, message.heading))}], [{', '.join(map(item, message.parts))}])")

    def _quote(self, location: Location | None) -> None:
        """Heads the code of each of the user's lines with that line."""
        if location is not None and str(location) != str(self.location):
            self.location = location
            text = linecache.getline(location.file, location.line).strip()
            self.out.line(printable(f"# {location}  {text}".rstrip()))

    def _function(self, hint: str, block: Block) -> str:
        out = self.out
        name, params = out.fresh(hint), {param: out.fresh(param.name or "i") for param in block.params}
        with out.function(name, *params.values()):
            out.names |= params
            self.ops(block.ops)
            out.line(f"return {as_tuple([*map(out.typed, block.yields)])}")
        return name

    def _control(self, op: Op) -> None:
        out, (first, *initial) = self.out, op.operands
        carried = as_tuple([*map(out.typed, initial)])
        if op.name == "if":
            sides = self._function("then", op.blocks[0]), self._function("otherwise", op.blocks[1])
            text = f"branch({out.typed(first)}, {', '.join(sides)})"
        elif op.name == "while":
            text = f"repeat({out.typed(first)}, {self._function('again', op.blocks[0])}, {carried})"
        else:
            dim = op.attrs.get("dim") or "loop"
            fetch = self._fetch(op, dim)
            text = f"loop({out.literal(first)}, {self._function(f'step_{dim}', op.blocks[0])}, {carried}{fetch})"
        out.line(f"{as_tuple([*map(out.declare, op.results)])} = {text}" if op.results else text)

    def _fetch(self, loop: Op, dim: str) -> str:
        """Writes the function that gives a step's copies, if the loop has any to make early."""
        loads, addressing = early_loads(self.program, loop, self.copies.is_scalar_load)
        if not (loads and self.doubled):
            return ""
        out, step = self.out, loop.blocks[0].params[0]
        name, number = out.fresh(f"copies_{dim}"), out.fresh("step")
        with out.function(name, number):
            out.names[step] = number
            self.ops(addressing, quiet=True)
            out.line("return [")
            for load in loads:
                out.line(f"    {self.copies.ahead(load, step)},")
            out.line("]")
        return f", {name}"

    def module(self, target: Target, title: str) -> Pallas:
        copies, chosen = self.copies, self.copies.layouts
        inputs = [name for name in chosen if not chosen[name].param.writable]
        outputs = [name for name in chosen if chosen[name].param.writable]
        refs = [[copies.refs[name] for name in names] for names in (inputs, outputs)]
        listed: dict[str, list[str]] = defaultdict(list)
        for name, ref in zip(inputs, refs[0], strict=True):
            listed["inputs"].append(f"(pl{'.ANY' if chosen[name].sides else 'tpu.SMEM'}, {chosen[name].packing(ref)})")
        for name, ref in self.scalars.items():
            dtype = self.program.scalars[name]
            listed["inputs"].append(f"(pltpu.SMEM, jnp.full(1, {ref}, jnp.{'int32' if dtype is bool_ else dtype}))")
        for name, ref in zip(outputs, refs[1], strict=True):
            layout = chosen[name]
            former = ref if layout.packing(ref) == ref else f"None if {ref} is None else {layout.packing(ref)}"
            listed["outputs"].append(f"({layout.padded}, jnp.{layout.stored}, {former})")
        listed["scratch"] = [f"{kind},  # {name}" for name, kind in copies.scratch.items()]
        lines = [
            f"def kernel({', '.join([*refs[0], *self.scalars.values(), *refs[1], *copies.scratch])}):",
            *(f"    {name} = {made}" for name, made in copies.outboxes.items()),
            *(self.out.tidied() or ["    pass"]),
            *(f"    {name}.drain()" for name in copies.outboxes),
            "\n",
            f"def call({', '.join([*refs[0], *refs[1], *self.scalars.values(), 'interpret=False'])}):",
            f"    {as_tuple(refs[1])} = launch(",
            f"        kernel,\n        name={ascii_name(self.program.name)!r},",
        ]
        for key in ("inputs", "outputs", "scratch"):
            items = [f"            {item}{',' * (key != 'scratch')}" for item in listed[key]]
            lines += [f"        {key}=[", *items, "        ],"]
        results = [chosen[name].unpacking(ref) for name, ref in zip(outputs, refs[1], strict=True)]
        lines += [f"        vmem_bytes={target.shared_bytes},", "        interpret=interpret,", "    )"]
        body = "\n".join([*lines, f"    return {as_tuple(results)}", ""])
        used = sorted(set(re.findall(r"(?<![\w.])(\w+)\(", re.sub("#.*", "", body))).intersection(HELPERS))
        title = printable(title).replace("\\", "\\\\").replace('"', '\\"')
        source = f'"""{title}"""\n\n{_IMPORTS}\nfrom pantile.tpu.prelude import {", ".join(used)}\n\n\n{body}'
        return Pallas(self.program, source, tuple(inputs), tuple(outputs), tuple(self.scalars), copies.bytes)
