"""One small GEMM at each stage of the compiler, for the architecture page."""

import inspect
import re
from functools import cache

import pantile as pt
from pantile.runtime.inspection import record_call
from pantile.targets import find


@pt.kernel("m k, k n -> m n", schedule=pt.Schedule(tile={"m": 64, "n": 64, "k": 64}, stages=2, persistent=False))
def gemm(a, b, c):
    m, n = pt.tile("m n")
    acc = pt.zeros((m, n), pt.float32)
    for k in pt.steps("k"):
        acc = pt.dot(a[m, k], b[k, n], acc)
    c[m, n] = acc


_SCALAR = re.compile(r"^ *%[\w.]+: \w+ = \w+\(|^ *(tensor|dims|grid|kernel|Launch)\b")
_DETAIL = re.compile(r"  # .*|, (cache|precision)=\S+(?=[,)])|, (cut|index)=\(.*?\)")


def _fenced(lines, language=""):
    return "\n".join([f"```{language}", *lines, "```"])


def _tiles(text):
    """Without scalar arithmetic, what is known of integers, and the details of indices."""
    return _fenced(_DETAIL.sub("", line)[2:] for line in text.splitlines() if line and not _SCALAR.match(line))


def _main_loop(text, wanted):
    """The consumers' lines that match, from their first wait for a slot to their first release of one."""
    lines = text.splitlines()
    first = next(i for i, line in enumerate(lines) if re.match(r" +mbarrier_wait\(", line))
    last = next(i for i, line in enumerate(lines) if re.match(r" +mbarrier_arrive\(", line))
    return [line.strip() for line in lines[first : last + 1] if re.search(wanted, line)]


@cache
def blocks():
    square = pt.TensorSpec((256, 256), pt.bfloat16)
    (step,) = record_call(gemm, (square, square), {}, find("sm_90a"), False).steps
    compiled = step.kernel
    return {
        "GEMM in Python": _fenced(inspect.getsource(gemm._definition.function).splitlines(), "python"),
        "GEMM at the tile level": _tiles(compiled.ir),
        "GEMM at the scheduled level": _tiles(compiled.scheduled),
        "GEMM footprint": _fenced([repr(compiled.footprint)]),
        "GEMM at the thread level": _fenced(_main_loop(compiled.lowered, "mbarrier_|wgmma")),
        "GEMM in CUDA": _fenced(_main_loop(compiled.source, "mbarrier_|wgmma"), "cpp"),
    }
