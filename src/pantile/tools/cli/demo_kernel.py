"""The demo's first part: a GEMM in a few lines, compiled for Hopper and then run."""

from __future__ import annotations

import contextlib
import inspect
import re
import time

from rich.console import Console
from rich.syntax import Syntax

import pantile as pt
from pantile.backends.codegen import ToolchainError
from pantile.ops._registry import Case
from pantile.testing import check
from pantile.testing.data import make_inputs
from pantile.tools.cli.common import table
from pantile.tools.cli.compile import show_kernels

HOPPER = pt.Schedule(tile={"m": 128, "n": 256, "k": 64}, stages=4, cluster={"m": 2})


@pt.kernel("m k, k n -> m n")
def matmul(a: pt.Tensor, b: pt.Tensor, c: pt.Tensor) -> None:
    m, n = pt.tile("m n")
    acc = pt.zeros((m, n), pt.float32)
    for k in pt.steps("k"):
        acc = pt.dot(a[m, k], b[k, n], acc)
    c[m, n] = acc


# Each as it is spelt in machine code, and in the portable assembly that stands in when there is no disassembler.
_INSTRUCTIONS = {
    "tensor-core MMAs (wgmma)": r"HGMMA|wgmma\.mma_async",
    "TMA loads": r"UTMALDG|cp\.async\.bulk\.tensor\.\dd\.shared",
    "TMA stores": r"UTMASTG|cp\.async\.bulk\.tensor\.\dd\.global",
    "pipeline barriers": r"SYNCS|mbarrier\.",
}


def show(out: Console, *, on_gpu: bool) -> bool:
    """Returns whether the kernel's result met the accuracy rule."""
    source = inspect.getsource(inspect.unwrap(matmul)).rstrip()
    source += f"\n\nhopper = matmul.using(pt.{HOPPER!r})\n"
    out.print(Syntax(source, "python", theme="ansi_dark", background_color="default", word_wrap=True))
    try:
        _show_machine_code(out)
    except ToolchainError as error:
        out.print(f"Machine code is not shown: {error}", style="yellow")
    tensors = make_inputs(Case("", {"a": (200, 328), "b": (328, 264)}), "cuda" if on_gpu else None)
    where = "on the GPU" if on_gpu else "in the simulator, which also looks for races, deadlocks and overruns"
    out.print(f"\nRunning it on [200, 328] @ [328, 264] {where}.")
    try:
        with contextlib.nullcontext() if on_gpu else pt.simulate("sm_90a"):
            (comparison,) = check(matmul if on_gpu else matmul.using(HOPPER), lambda a, b: a @ b, *tensors.values())
    except AssertionError as error:
        out.print(f"FAILED: {error}", style="bold red")
        return False
    out.print(f"Largest error {comparison.error:.3g}, where the accuracy rule allows {comparison.bound:.3g}.")
    return True


def _show_machine_code(out: Console) -> None:
    start, square = time.perf_counter(), pt.TensorSpec((4096, 4096), pt.bfloat16)
    built = matmul.using(HOPPER).compile(square, square, target="sm_90a")
    lines, assembly = built.source.count("\n"), built.assembly
    out.print(f"For sm_90a that is {lines} lines of CUDA C++, compiled in {time.perf_counter() - start:.1f} s:\n")
    show_kernels([built])
    rows = table("instructions", ">count", "the first")
    for name, pattern in _INSTRUCTIONS.items():
        found = re.findall(rf"(?:{pattern})[^;\n]*", assembly)
        rows.add_row(name, str(len(found)), found[0].strip()[:72] if found else "")
    out.print()
    out.print(rows)
