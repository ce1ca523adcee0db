"""The vendors' profilers: how each is started, and what is done around a launch while it runs."""

from __future__ import annotations

import importlib.util
import os
import re
import shutil
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pantile.backends.codegen import lines
from pantile.backends.codegen.writer import identifier
from pantile.backends.cuda.nvrtc import toolkits
from pantile.backends.hip.hiprtc import installations
from pantile.profiling.timeline import is_capturing
from pantile.runtime.inspection import intercept
from pantile.runtime.replay import Launching
from pantile.testing.data import import_torch
from pantile.tools.profile import launches


class Tool(NamedTuple):
    program: str
    suite: str
    dialect: str | None  # of the targets that it serves
    suffix: str  # that it gives its file; a tool with none fills a folder


TOOLS = {
    "torch": Tool("torch.profiler", "PyTorch", None, ".json"),
    "ncu": Tool("ncu", "Nsight Compute", "cuda", ".ncu-rep"),
    "nsys": Tool("nsys", "Nsight Systems", "cuda", ".nsys-rep"),
    "rocprof": Tool("rocprofv3", "ROCm 6.3 or later", "hip", ""),
}


def find(tool: Tool) -> str | None:
    if tool.dialect is None:
        return tool.program if importlib.util.find_spec("torch") else None
    roots = toolkits() if tool.dialect == "cuda" else installations()
    return shutil.which(tool.program, path=os.pathsep.join([*os.get_exec_path(), *(f"{root}/bin" for root in roots)]))


def options(name: str, output: Path, extra: Sequence[str]) -> list[str]:
    """What stands between the tool and the command that it runs. None of it touches the clocks."""
    ours = f"^{lines.PREFIX}"
    if name == "ncu":
        chosen = ["--kernel-name", f"regex:{ours}", "--profile-from-start", "off", "--clock-control", "none"]
        detail = [] if any(re.match("--(set|section|metrics)", word) for word in extra) else ["--set", "full"]
        file = ["--force-overwrite", "--export", str(output).replace("%", "%%")]
        return [*chosen, *detail, "--import-source", "yes", *file, *extra]
    if name == "nsys":
        traced = ["--trace=cuda,nvtx", "--cuda-graph-trace=node", "--sample=none", "--cpuctxsw=none"]
        span = ["--capture-range=cudaProfilerApi", "--capture-range-end=stop"]
        return ["profile", *traced, *span, "--force-overwrite=true", f"--output={output}".replace("%", "%%"), *extra]
    counters = [] if "--pmc" in extra else ["--pmc", "SQ_WAVES", "GRBM_GUI_ACTIVE"]
    files = ["--output-format", "csv", "--output-directory", str(output), "--output-file", "pantile"]
    return ["--kernel-trace", "--stats", *counters, "--kernel-include-regex", ours, *files, *extra, "--"]


def run_under(name: str, job: Callable[[], object]) -> None:
    """The part of the process that a tool started. ncu is shown each distinct launch once, and nsys all that follows
    the first."""
    seen: set[Hashable] = set()

    def switch(launching: Launching) -> None:
        key = launches.identity(launching.step) if name == "ncu" else None
        if not launching.on_gpu or key in seen or is_capturing():
            launching.run()
            return
        seen.add(key)
        cuda.profiler.start()
        launching.run()
        if name == "ncu":
            cuda.profiler.stop()

    if name == "rocprof":
        job()
        return
    cuda = import_torch().cuda
    with intercept(switch):
        job()
    if seen:
        cuda.synchronize()
        if name == "nsys":
            cuda.profiler.stop()


def run_in_torch(job: Callable[[], object], output: Path, on_gpu: bool) -> list[Any]:
    """Writes PyTorch's trace, where a launch on the CPU is a range. Gives its averages for our kernels alone."""
    torch = import_torch()

    def label(launching: Launching) -> None:
        if launching.on_gpu:  # the kernel has a row of its own, under its entry's name
            launching.run()
            return
        with torch.profiler.record_function(f"{lines.PREFIX}{identifier(launching.step.kernel.name)}_kernel"):
            launching.run()

    kinds = torch.profiler.ProfilerActivity
    with torch.profiler.profile(activities=[kinds.CPU, *[kinds.CUDA] * on_gpu]) as profiler, intercept(label):
        job()
        if on_gpu:
            torch.cuda.synchronize()
    profiler.export_chrome_trace(str(output))
    return [each for each in profiler.key_averages() if each.key.startswith(lines.PREFIX)]
