"""Ctrl-C ends a compile at once, and leaves the process and the cache usable. Each case has a process of its own."""

import json
import os
import subprocess
import sys

import pytest

from pantile import targets
from pantile.backends import codegen

SCRIPT = """
import dataclasses, json, os, signal, sys, threading, time
import pantile as pt
from pantile import targets
from pantile.backends import codegen
from pantile.backends.codegen import interrupts
from pantile.runtime import cache, compiled
from pantile.runtime.inspection import record_call
from pantile.tools.tune.builders import Builders

target, way = sys.argv[1:]
signal.signal(signal.SIGINT, signal.default_int_handler)

# The scheduler would compile its own choice as soon as the call is recorded.
@pt.kernel("n -> n", schedule=pt.Schedule(tile={"n": 128}, warps=4, stages=1))
def shift(x, y, *, by):
    n = pt.tile("n")
    y[n] = x[n] + by

def kernels():
    x = pt.TensorSpec((64,), pt.float32)
    return [record_call(shift, [x], {"by": by}, targets.find(target), False).steps[0].kernel for by in (1, 2, 3)]

def endless(source, target):
    '''Minutes of work for any compiler. Ctrl-C comes soon after the first has started.'''
    loop = "\\n#pragma unroll\\nfor (int i = 0; i < 512; ++i) "
    rounds = "".join(f"{loop}a[i] = a[i] * a[(7 * i + {r}) % 512] + p[{r}];" for r in range(400))
    body = f"float a[512];{loop}a[i] = p[i];{rounds}{loop}p[i] = a[i];"
    build(source, target)  # the compiler's start-up
    if first.acquire(blocking=False):
        threading.Timer(0.5, lambda: (pressed.append(time.monotonic()), os.kill(os.getpid(), signal.SIGINT))).start()
    text = f'extern "C" __attribute__((global)) void k(float* p) {{ {body} }}'
    return build(source._replace(text=text), target)

build, codegen.build, first, pressed = codegen.build, endless, threading.Lock(), []
try:
    if way == "tuning":
        builders = Builders(1)
        try:
            interrupts.result(builders.submit(kernels()[0]))
        finally:
            builders.close()
    else:
        compiled.build(kernels()[: int(way)])
except KeyboardInterrupt:
    waited, stored = time.monotonic() - pressed[0], len(cache.entries())
codegen.build = build
registers = kernels()[0].resources.registers
print(json.dumps([waited, stored, registers, len(cache.entries())]))
sys.exit(7)
"""


def other_compilers():
    for path in filter(None, os.environ.get("PANTILE_OTHER_COMPILERS", "").split(os.pathsep)):
        target, variable = ("gfx942", "PANTILE_HIP_COMPILER") if "libhiprtc" in path else ("sm_90a", "PANTILE_NVRTC")
        yield pytest.param(target, "3", {variable: path}, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("target", "way", "chosen"),
    [
        ("sm_90a", "1", {}),
        ("sm_90a", "3", {}),
        pytest.param("sm_90a", "tuning", {}, marks=pytest.mark.slow),
        ("gfx942", "3", {}),
        *other_compilers(),
    ],
)
def test_ctrl_c(target, way, chosen, tmp_path):
    try:
        codegen.toolchain(targets.find(target))
    except codegen.ToolchainError as error:
        pytest.skip(str(error))
    (tmp_path / "script.py").write_text(SCRIPT)
    settings = {"PANTILE_CACHE_DIR": str(tmp_path / "cache"), **chosen}
    command = [sys.executable, tmp_path / "script.py", target, way]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, timeout=90)
    assert (done.returncode, done.stderr) == (7, "")
    waited, stored, registers, then = json.loads(done.stdout)
    assert waited < 3 and (stored, then) == (0, 1) and registers > 0
