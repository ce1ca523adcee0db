"""Runs every operator, and its gradients, under compute-sanitizer's memcheck and racecheck.

    python tools/sanitize.py                        # every operator, with both tools
    python tools/sanitize.py attention --full       # every large case too, and both sizes of GPU for each tool

memcheck runs each operator's cases and its quick large ones. racecheck is too slow for large cases, so it runs the
small ones as if the GPU had two multiprocessors, which gives them the schedules of large ones. A tool is only believed
once it has found a planted fault, since on some machines it finds nothing. It exits with 0 only if all is clean.
"""

import argparse
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pantile as pt
from pantile import targets
from pantile.backends import device
from pantile.ops._registry import Case, Input, entries
from pantile.runtime.inspection import observe
from pantile.testing import data
from pantile.tools.cli.common import console, table
from pantile.tools.pool import cores, share
from pantile.tools.verify import faults, harness

OURS = "^[a-z][a-z0-9_]*_kernel$"  # the frameworks' kernels have mangled names, which start with _Z
TOOLS = {
    "memcheck": ["--padding", "256", "--report-api-errors", "no"],  # without padding, an overrun lands in a neighbour
    "racecheck": ["--racecheck-report", "analysis", "--racecheck-num-workers", "2"],
}
SUMMARY = re.compile(r"^=+ (?:ERROR SUMMARY: (\d+) error|RACECHECK SUMMARY: (\d+) hazard)", re.MULTILINE)
DONE = re.compile(r"^made (\d+) launches$", re.MULTILINE)


@pt.kernel("64 -> 64", threads=64)
def planted_memcheck(x: pt.Tensor, y: pt.Tensor) -> None:
    """Writes one element past the end, which a caching allocator would hide."""
    y[pt.thread.id() + 1] = x[pt.thread.id()]


@pt.kernel("64 -> 64", threads=64)
def planted_racecheck(x: pt.Tensor, y: pt.Tensor) -> None:
    """Lacks the barrier before it refills what the other warp reads."""
    i, staged = pt.thread.id(), pt.thread.shared(64, x.dtype)
    staged[i] = x[i]
    pt.thread.barrier()
    other = staged[63 - i]
    staged[i] = other + 1
    pt.thread.barrier()
    y[i] = staged[63 - i]


PLANTED = {"planted_memcheck": planted_memcheck, "planted_racecheck": planted_racecheck}


class Shard(NamedTuple):
    """One process under a tool. `calls` is "small", "quick" or "all", by the large cases that it adds, or "tiny"."""

    tool: str
    operator: str
    calls: str


class Outcome(NamedTuple):
    """`problem` says why the process did not run to its end, if it did not."""

    faults: int
    launches: int
    problem: str
    log: Path

    def __str__(self) -> str:
        return f"{self.faults} found" if self.faults else self.problem or "clean"


def cases(operator: str, calls: str) -> list[Case]:
    (entry,) = entries([operator])
    large = [case for case in entry.large_cases if calls == "all" or (calls == "quick" and case.quick)]
    return [*entry.cases, entry.shaped(entry.tile[0] + 1, entry.tile[1] + 1), *large]


def machine_for(mode: str, tiny: bool) -> faults.Machine:
    """The simulator stands in for a GPU in this tool's own tests."""
    if mode == "simulator":
        return faults.Machine(mode, "sm_90a", None)
    machine = harness.find_machine(mode)
    if tiny:
        device.devices()[0].multiprocessors = 2  # before its target is first read
    return machine


def call(operator: str, case: Case, machine: faults.Machine, tiny: bool) -> int:
    """Runs the call and its gradients with no reference, and gives the number of launches."""
    tensors, target = data.make_inputs(case, machine.device), targets.find(machine.target)
    running = pt.simulate(replace(target, multiprocessors=2)) if tiny and not machine.device else machine.running()
    with running, observe() as launches:
        if operator in PLANTED:
            PLANTED[operator](tensors["x"])
        else:
            faults.results(entries([operator])[0], case, tensors)
    if machine.device:
        machine.torch().cuda.synchronize()
    if missed := {kernel.name for kernel in launches if not re.search(OURS, f"{kernel.name}_kernel")}:
        raise RuntimeError(f"the filter {OURS} would leave out {', '.join(missed)}")
    return len(launches)


def child(operator: str, calls: str, mode: str) -> None:
    machine = machine_for(mode, calls == "tiny")
    chosen = [Case("", {"x": Input((64,), pt.float32)})] if operator in PLANTED else cases(operator, calls)
    launches = 0
    for case in chosen:
        sys.stdout.write(f"calling {operator}: {case.name} {case.dtype}\n")
        sys.stdout.flush()
        launches += call(operator, case, machine, calls == "tiny")
    sys.stdout.write(f"made {launches} launches\n")


def warm_one(work: list[tuple[str, str, int]], mode: str, number: int) -> tuple[int, bool]:
    operator, calls, place = work[number]
    machine = machine_for(mode, calls == "tiny")
    launches = call(operator, cases(operator, calls)[place], machine, calls == "tiny")
    if machine.device:
        machine.torch().cuda.empty_cache()
    return launches, True


def warm(shards: list[Shard], mode: str, jobs: int, timeout: float) -> None:
    """Fills the kernel cache a call at a time, so that no shard spends its time compiling."""
    wanted = dict.fromkeys((shard.operator, shard.calls) for shard in shards)
    for tiny in (False, True):  # a process has one size of GPU
        own = [(operator, calls) for operator, calls in wanted if (calls == "tiny") == tiny]
        work = [(operator, calls, place) for operator, calls in own for place in range(len(cases(operator, calls)))]
        for number, outcome in share(partial(warm_one, work, mode), len(work), jobs, timeout):
            if isinstance(outcome, str):
                console(stderr=True).print(f"A call of {work[number][0]} failed with no tool attached: {outcome}")


def run(shard: Shard, options: argparse.Namespace) -> Outcome:
    command = [options.sanitizer, "--tool", shard.tool, *TOOLS[shard.tool], "--kernel-name", f"regex={OURS}"]
    command += ["--max-connections", str(4 * options.jobs + 10), "--show-backtrace", "device", "--print-limit", "20"]
    command += [sys.executable, __file__, shard.operator, "--child", shard.calls, "--on", options.on]
    environment = {**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "OMP_NUM_THREADS": "1"}
    for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"):  # these can choose another pool
        environment.pop(name, None)
    log, problem = options.logs / f"{shard.operator}.{shard.tool}.{shard.calls}.log", ""
    with log.open("w") as out:
        process = subprocess.Popen(command, stdout=out, stderr=out, env=environment, start_new_session=True)
        try:
            process.wait(options.timeout)
        except subprocess.TimeoutExpired:
            problem = "timed out"
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    text = log.read_text(errors="replace")
    counts, done = [int(a or b) for a, b in SUMMARY.findall(text)], DONE.search(text)
    launches = int(done[1]) if done else 0
    if not problem and not (counts and launches and process.returncode == 0):
        problem = "did not finish"
    return Outcome(max(counts, default=0), launches, problem, log)


def works(tool: str, options: argparse.Namespace) -> bool:
    """A tool that refuses the device counts errors too, so its report must name the planted kernel."""
    outcome = run(Shard(tool, f"planted_{tool}", "small"), options)
    named = re.search(rf"^=.*\bplanted_{tool}_kernel\b", outcome.log.read_text(errors="replace"), re.MULTILINE)
    if not (outcome.faults and named):
        console(stderr=True).print(f"{tool} missed a planted fault, so it proves nothing here: see {outcome.log}")
    return bool(outcome.faults and named)


def report(outcomes: dict[Shard, Outcome], tools: list[str], seconds: float) -> bool:
    rows, out = table("operator", *(name for tool in tools for name in (tool, ">launches"))), console()
    for operator in dict.fromkeys(shard.operator for shard in outcomes):
        cells = []
        for tool in tools:
            own = [outcome for shard, outcome in outcomes.items() if shard[:2] == (tool, operator)]
            cells += [", ".join(dict.fromkeys(map(str, own))), str(sum(outcome.launches for outcome in own))]
        rows.add_row(operator, *cells)
    out.print(rows)
    bad = [outcome for outcome in outcomes.values() if outcome.faults or outcome.problem]
    for outcome in bad:
        out.print(f"{outcome}: {outcome.log}", soft_wrap=True)
    out.print(f"{len(outcomes) - len(bad)} of {len(outcomes)} runs were clean, in {seconds:.0f} s")
    return not bad


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("operators", nargs="*", help="all of them if none is named")
    parser.add_argument("--tool", choices=TOOLS, action="append", help="both by default")
    parser.add_argument("--full", action="store_true", help="every large case, and both sizes of GPU for each tool")
    parser.add_argument("--jobs", "-j", type=int, default=cores(), help="processes at once")
    parser.add_argument("--timeout", type=float, default=120, help="seconds for each process")
    parser.add_argument("--sanitizer", default="compute-sanitizer", help="the executable")
    parser.add_argument("--logs", type=Path, help="a new or empty folder for each process's output")
    parser.add_argument("--on", choices=("gpu", "simulator"), default="gpu", help=argparse.SUPPRESS)
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    if options.child:
        return options
    try:
        options.operators = [entry.name for entry in entries(dict.fromkeys(options.operators))]
    except ValueError as error:
        parser.error(str(error))
    if options.jobs < 1 or not options.timeout > 0:
        parser.error("--jobs and --timeout must be above 0")
    if options.logs and options.logs.exists() and (not options.logs.is_dir() or any(options.logs.iterdir())):
        parser.error(f"--logs must be a new or empty folder, got {options.logs}")
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")) / "bin"
    found = shutil.which(options.sanitizer) or shutil.which(options.sanitizer, path=toolkit)
    if not found:
        parser.error(f"--sanitizer: {options.sanitizer} was not found. It comes with the CUDA toolkit")
    options.sanitizer = found
    return options


def main(arguments: list[str] | None = None) -> int:
    options, start = parse(arguments), time.monotonic()
    if options.child:
        child(options.operators[0], options.child, options.on)
        return 0
    try:
        machine_for(options.on, tiny=False)
    except RuntimeError as error:
        console(stderr=True).print(str(error))
        return 1
    options.logs = options.logs or Path(tempfile.mkdtemp(prefix="pantile-sanitize-"))
    options.logs.mkdir(parents=True, exist_ok=True)
    tools = list(dict.fromkeys(options.tool or TOOLS))
    calls = {"memcheck": ["all", "tiny"], "racecheck": ["tiny", "small"]}
    if not options.full:
        calls = {"memcheck": ["quick" if options.on == "gpu" else "small"], "racecheck": ["tiny"]}
    shards = [Shard(tool, name, each) for name in options.operators for tool in tools for each in calls[tool]]
    with ThreadPoolExecutor(options.jobs) as pool:
        proofs = list(pool.map(partial(works, options=options), tools))
        if not all(proofs):
            return 1
        warm(shards, options.on, options.jobs, options.timeout)
        longest_first = sorted(shards, key=lambda shard: -len(cases(shard.operator, shard.calls)))
        outcomes = dict(zip(longest_first, pool.map(partial(run, options=options), longest_first), strict=True))
    return 0 if report({shard: outcomes[shard] for shard in shards}, tools, time.monotonic() - start) else 1


if __name__ == "__main__":
    sys.exit(main())
