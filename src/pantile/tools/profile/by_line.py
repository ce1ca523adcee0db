"""What each line of a kernel's Python became: compiler notes, simulated accesses and machine instructions."""

from __future__ import annotations

import ast
import linecache
from collections import defaultdict
from collections.abc import Iterable

from pantile import simulator
from pantile.backends import codegen, gpu
from pantile.ir.errors import Location
from pantile.ir.program import Program
from pantile.ir.rewrite import clone
from pantile.runtime import cache
from pantile.simulator.costs import Costs
from pantile.targets import Target
from pantile.tools.profile.findings import Kernel, Line
from pantile.tools.profile.launches import Launch
from pantile.tools.profile.shortening import shortened

PATIENCE = 3.0  # CPU seconds of the simulator, after which a launch's blocks are left unfinished
_CONVERSION = "through shared memory"
_LISTING = "/listing.py"

Lines = dict[tuple[str, int], Line]


def fill(kernel: Kernel, launch: Launch, target: Target) -> None:
    """Gives the kernel its lines."""
    lowered = launch.kernel.lowered_program
    start = lowered.location or Location("<unknown>", 1)
    ops = [*launch.kernel.program.body.walk(), *lowered.body.walk()]
    lines = _listing([start, *(op.location for op in ops if op.location), *(at for _, at in lowered.notes if at)])

    def line(place: Location | None) -> Line:
        return lines[(place or start).file, (place or start).line]

    for text, place in lowered.notes:
        if text not in (notes := line(place).conversions if _CONVERSION in text else line(place).notes):
            notes.append(text)
    for op in ops:
        line(op.location).copy_engine |= op.name in ("tma_load", "tma_store")
    program, scales = shortened(launch)
    for place, costs in _simulate(kernel, launch, program, target).items():
        total = line(place).costs
        for name, count in vars(costs).items():
            setattr(total, name, getattr(total, name) + round(count * scales.get(place, 1)))
    _place_instructions(kernel, launch, target, lines)
    kernel.lines = list(lines.values())


def _listing(places: Iterable[Location]) -> Lines:
    """The lines of the innermost function around each place, with each file's in order but for the first function."""
    wanted: dict[str, dict[int, None]] = defaultdict(dict)
    for place in places:
        wanted[place.file][place.line] = None
    lines: Lines = {}
    for file, numbers in wanted.items():
        text = linecache.getlines(file)
        functions = _functions(text)
        first, *others = (min((f for f in functions if n in f), key=len, default=range(n, n + 1)) for n in numbers)
        for number in (*first, *sorted({number for function in others for number in function})):
            lines.setdefault((file, number), Line(file, number, "".join(text[number - 1 : number]).rstrip()))
    return lines


def _functions(text: list[str]) -> list[range]:
    try:
        nodes = [node for node in ast.walk(ast.parse("".join(text))) if isinstance(node, ast.FunctionDef)]
    except (SyntaxError, ValueError):
        return []
    starts = [min([node.lineno, *(each.lineno for each in node.decorator_list)]) for node in nodes]
    return [range(start, (node.end_lineno or start) + 1) for start, node in zip(starts, nodes, strict=True)]


def _simulate(kernel: Kernel, launch: Launch, program: Program, target: Target) -> dict[Location | None, Costs]:
    costs: defaultdict[Location | None, Costs] = defaultdict(Costs)
    try:
        kernel.simulated_blocks, finished = simulator.sample(program, target, launch.arguments(), costs, PATIENCE)
    except (simulator.SimulationError, MemoryError, OSError) as error:
        place = getattr(error, "location", None)
        where = f" at {place}" if place else ""
        kernel.gaps.append(f"The simulator stopped{where}, so later accesses are missing: {str(error).splitlines()[0]}")
        return costs
    if not finished:
        kernel.gaps.append("The blocks are too long to simulate to their end, so later accesses are missing.")
    if launch.unknown:
        kernel.gaps.append(f"The values of {', '.join(launch.unknown)} are not known, so zeros stood for them.")
    return costs


def _place_instructions(kernel: Kernel, launch: Launch, target: Target, lines: Lines) -> None:
    """Line tables name one file, so this compiles a copy whose lines are numbered as if they all stood in one."""
    numbers = {place: number for number, place in enumerate(lines, 1)}
    program = clone(launch.kernel.lowered_program)

    def renumbered(place: Location | None) -> Location | None:
        return place and Location(_LISTING, numbers[place.file, place.line])

    program.location = renumbered(program.location)
    for op in program.body.walk():
        op.location = renumbered(op.location)
    try:
        source = codegen.emit(program, target, line_info=True)
        key = cache.key(source.text, launch.kernel.schedule, target)
        entry = cache.fetch(key, lambda: gpu.build(program, target, source))
        instructions = codegen.instructions(entry.source, entry.binary, target)
    except codegen.ToolchainError as error:
        kernel.gaps.append(f"Instructions are not shown: {error}")
        return
    named = {(_LISTING, number): line for number, line in enumerate(lines.values(), 1)}
    for text, file, number in instructions:
        if (line := named.get((file or "", number))) is None:
            kernel.unplaced += 1
        else:
            line.instructions.append(text)
