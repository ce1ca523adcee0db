"""`pantile compile`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from enum import StrEnum
from json import dumps
from pathlib import Path
from typing import Annotated, Any

import typer

from pantile import targets
from pantile.ir.names import ascii_name
from pantile.runtime import versioned
from pantile.runtime.compiled import Compiled, code_of, machine_code
from pantile.targets import Target
from pantile.tools.cli.common import Force, Json, Settings, claim, console, print_json, size, table, user_input


class Stage(StrEnum):
    ir = "ir"
    scheduled = "scheduled"
    lowered = "lowered"
    source = "source"
    assembly = "assembly"


def compile_operator(
    operator: Annotated[str, typer.Argument(help="An operator, or FILE.py:NAME for a kernel or function.")],
    shapes: Annotated[
        list[str] | None,
        typer.Argument(help="Each input's, such as 8192x4096 or 64:int32. By default a typical call's."),
    ] = None,
    target: Annotated[str, typer.Option(help="The GPU or TPU to compile for.")] = "sm_90a",
    dtype: Annotated[str, typer.Option(help="Of the inputs that have a choice.")] = "bfloat16",
    backward: Annotated[bool, typer.Option("--backward", help="Compile the gradient's kernels too.")] = False,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="A folder for each kernel's IR, source, assembly and resources."),
    ] = None,
    settings: Settings = None,
    export: Annotated[
        Path | None, typer.Option(help="A folder for the device code, a C header and launcher, and a manifest.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="Of the exported files and functions.")] = None,
    stage: Annotated[
        Stage | None, typer.Option("--print", help="Print each kernel at this stage, and no table.")
    ] = None,
    force: Force = False,
    json: Json = False,
) -> None:
    """Compile an operator for a GPU or a TPU, which this machine need not have, and show what its kernels use."""
    from pantile.tools import parsing
    from pantile.tools.export import bundle, launcher

    with user_input():
        if export and backward:
            raise ValueError("--export cannot go with --backward")
        if stage and json:
            raise ValueError("--print cannot go with --json")
        if stage is Stage.assembly and target in targets.TPUS:
            raise ValueError("--print assembly needs a GPU's target, since XLA compiles for a TPU")
        asked = parsing.parse(operator, shapes or [], dtype, settings or [], backward).contiguous()
        kernels = asked.compile(target)
        files = _files(kernels, targets.find(target), output) if output else {}
        if export:
            made = bundle.Bundle(name or ascii_name(asked.name), asked, targets.find(target))
            files |= {export / file: data for file, data in launcher.files(made).items()}
    claim(files, force)
    for path, data in files.items():
        versioned.replace(path, data)
    if stage:
        typer.echo("\n".join(getattr(kernel, stage) for kernel in kernels))
        return
    inputs = {key: spec.shape for key, spec in asked.specs.items()}
    if json:
        call = {"operator": operator, "inputs": inputs, "dtype": dtype, "target": target}
        print_json({**call, "kernels": [_facts(kernel) for kernel in kernels], "files": list(map(str, files))})
        return
    out = console()
    out.print(f"{operator}({', '.join(f'{key} {list(shape)}' for key, shape in inputs.items())}), {dtype}, {target}")
    if target in targets.TPUS:
        _show_pallas(kernels, with_source=not files)
    else:
        show_kernels(kernels)
    if files:
        out.print(f"wrote {len(files)} files to {' and '.join(str(folder) for folder in (output, export) if folder)}")


def _files(kernels: Sequence[Compiled], target: Target, folder: Path) -> dict[Path, bytes]:
    files: dict[Path, bytes] = {}
    for number, kernel in enumerate(kernels, 1):
        forms = {
            "ir": kernel.ir,
            "scheduled.ir": kernel.scheduled,
            "lowered.ir": kernel.lowered,
            {"cuda": "cu", "hip": "hip", "pallas": "py"}[target.dialect]: kernel.source,
            **({} if target.dialect == "pallas" else {"s": kernel.assembly}),
            "json": dumps({"format": 1, "target": target.name, **_facts(kernel)}, indent=1) + "\n",
        }
        stem = f"{number}_{ascii_name(kernel.name)}"
        files |= {folder / f"{stem}.{suffix}": text.encode() for suffix, text in forms.items()}
    return files


def _facts(kernel: Compiled) -> dict[str, Any]:
    if not kernel._backend.makes_machine_code:
        return {"name": kernel.name, "schedule": repr(kernel.schedule), "buffer_bytes": code_of(kernel).buffer_bytes}
    launch = {"name": kernel.name, "schedule": repr(kernel.schedule), "threads": machine_code(kernel).launch.threads}
    return {**launch, **asdict(kernel.resources), "notes": kernel.slow_paths, "reasons": kernel.reasons}


def _show_pallas(kernels: Sequence[Compiled], with_source: bool) -> None:
    for kernel in kernels if with_source else ():
        typer.echo(f"\n{kernel.source}")
    rows = table("kernel", ">VMEM buffers", "schedule")
    for fact in map(_facts, kernels):
        rows.add_row(fact["name"], size(fact["buffer_bytes"]), fact["schedule"].removeprefix("Schedule(")[:-1])
    console().print(rows if kernels else "This call launches no kernel.")


def show_kernels(kernels: Sequence[Compiled]) -> None:
    """A row for each compiled kernel, then the reasons for its schedule and the slow paths that it took."""
    out, rows = console(), table("kernel", ">threads", ">registers", ">shared", ">spills", "schedule")
    facts = [_facts(kernel) for kernel in kernels]
    for fact in facts:
        numbers = str(fact["threads"]), str(fact["registers"]), size(fact["shared_bytes"]), size(fact["spill_bytes"])
        rows.add_row(fact["name"], *numbers, fact["schedule"].removeprefix("Schedule(").removesuffix(")"))
    out.print(rows if facts else "This call launches no kernel.")
    for fact in facts:
        for reason in fact["reasons"]:
            out.print(f"{fact['name']}: {reason}")
        for note in (*fact["notes"], *fact["notices"]):
            out.print(f"{fact['name']}: {note}", style="yellow")
