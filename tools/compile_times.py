"""Measures how compile time grows with a kernel's size, and prints the table in docs/language.md. Needs no GPU.

python tools/compile_times.py [KIND...] [--times 1 3 10]
"""

from __future__ import annotations

import argparse
import os
import tempfile
import time
from typing import Any
from unittest import mock

import pantile as pt
from pantile.backends import codegen
from pantile.backends.codegen.artifacts import Binary

ROWS = pt.Schedule(tile={"m": 4, "n": 1024}, warps=4)
GEMM = pt.Schedule(tile={"m": 128, "n": 128, "k": 64}, warps=8, stages=2)
HEADS = pt.Schedule(tile={"m": 128, "k": 64}, warps=8, stages=2)
X = pt.TensorSpec((4096, 4096), pt.bfloat16)
HEAD = pt.TensorSpec((4096, 128), pt.bfloat16)


@pt.kernel("m n -> m n", schedule=ROWS)
def arithmetic(x: pt.Tensor, y: pt.Tensor, *, times: int) -> None:
    m, n = pt.tile("m n")
    value = x[m, n]
    for i in pt.unroll(range(8 * times)):
        value = pt.sigmoid(value * (i + 1.5)) * value
    y[m, n] = value


@pt.kernel("m n -> m n", schedule=ROWS)
def loads(x: pt.Tensor, y: pt.Tensor, *, times: int) -> None:
    m, n = pt.tile("m n")
    y[m, n] = sum(x[m + i, n] * (i + 1.5) for i in range(4 * times))


@pt.kernel("m n -> m n", schedule=ROWS)
def reductions(x: pt.Tensor, y: pt.Tensor, *, times: int) -> None:
    m, n = pt.tile("m n")
    value = x[m, n]
    for _ in pt.unroll(range(2 * times)):
        value = value - pt.sum(value, 1)[:, None] * 0.001
    y[m, n] = value


@pt.kernel("m n -> m n", schedule=ROWS)
def branches(x: pt.Tensor, y: pt.Tensor, *, times: int) -> None:
    m, n = pt.tile("m n")
    value = x[m, n] * 2
    for i in pt.unroll(range(4 * times)):
        if m.start > i:
            value = pt.exp(value) - i
    y[m, n] = value


@pt.kernel("m k, k n -> m n", schedule=GEMM)
def gemms(a: pt.Tensor, b: pt.Tensor, c: pt.Tensor, *, times: int) -> None:
    m, n = pt.tile("m n")
    acc = pt.zeros((m, n), pt.float32)
    for i in pt.unroll(range(times)):
        for k in pt.steps("k"):
            acc = pt.dot(a[m, k], b[k, n], acc)
        acc *= i + 1.5
    c[m, n] = acc


@pt.kernel("m 128, k 128, k 128 -> m 128", schedule=HEADS)
def attention(q: pt.Tensor, keys: pt.Tensor, values: pt.Tensor, out: pt.Tensor, *, times: int) -> None:
    m = pt.tile("m")
    query, acc = q[m, :], pt.zeros((m, 128), pt.float32)
    most, total = pt.full((m,), -1e30, pt.float32), pt.zeros((m,), pt.float32)
    for i in pt.unroll(range(times)):
        for k in pt.steps("k"):
            scores = pt.dot(query, keys[k, :].T) * (i + 1.5)
            new = pt.maximum(most, pt.max(scores, 1))
            weights, scale = pt.exp2(scores - new[:, None]), pt.exp2(most - new)
            most, total = new, total * scale + pt.sum(weights, 1)
            acc = pt.dot(weights.astype(values.dtype), values[k, :], acc * scale[:, None])
    out[m, :] = acc / total[:, None]


KINDS: dict[str, tuple[pt.Kernel, tuple[pt.TensorSpec, ...], str]] = {
    "arithmetic": (arithmetic, (X,), "8 activations in a row"),
    "loads": (loads, (X,), "4 shifted loads, summed"),
    "reductions": (reductions, (X,), "2 sums across warps"),
    "branches": (branches, (X,), "4 run-time branches"),
    "gemms": (gemms, (X, X), "A pipelined GEMM"),
    "attention": (attention, (HEAD, HEAD, HEAD), "Attention's loop"),
}


def measure(kind: str, times: int) -> tuple[float, float]:
    """CPU seconds of a first compile for Hopper: all of them, and those in NVRTC."""
    (kernel, specs, _), build, vendor = KINDS[kind], codegen.build, []

    def timed_build(*args: Any) -> Binary:
        start = time.process_time()
        binary = build(*args)
        vendor.append(time.process_time() - start)
        return binary

    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, PANTILE_CACHE_DIR=folder):
        start = time.process_time()
        with mock.patch.object(codegen, "build", timed_build):
            kernel.compile(*specs, target="sm_90a", times=times)
        return time.process_time() - start, sum(vendor)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="KIND", help=", ".join(KINDS))
    parser.add_argument("--times", type=int, nargs="+", default=[1, 3, 10])
    options = parser.parse_args()
    if unknown := set(options.kinds) - set(KINDS):
        parser.error(f"KIND must be one of {', '.join(KINDS)}, got {', '.join(sorted(unknown))}")
    measure("attention", 2)  # loads the compiler's modules and NVRTC
    print("| Repeated | " + " | ".join(f"x {times}" for times in options.times) + " | Growth |")
    print("|---" * (len(options.times) + 2) + "|")
    for kind in options.kinds or KINDS:
        found = [measure(kind, times) for times in options.times]
        cells = " | ".join(f"{seconds:.2f} ({vendor:.2f})" for seconds, vendor in found)
        print(f"| {KINDS[kind][2]} | {cells} | {found[-1][0] / found[0][0]:.1f} |", flush=True)


if __name__ == "__main__":
    main()
