"""Rewrites the table of AMD kernels in docs/targets.md: `python tools/amd_kernels.py [TARGET...]`.

With targets named, it only prints their rows. It needs PyTorch and clang, and no GPU.
"""

import os
import re
import sys
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

import torch

import pantile as pt
from pantile.backends.hip import clang
from pantile.backends.simulation import Simulation, entered
from pantile.runtime.inspection import observe
from pantile.targets import TARGETS, amd

PAGE = Path(__file__).parent.parent / "docs" / "targets.md"
KINDS = {
    "matrix": "v_mfma|v_wmma",
    "LDS reads": "ds_read|ds_load",
    "LDS writes": "ds_write|ds_store",
    "global": "global_",
    "other vector": "v_|ds_",
    "scalar": "s_(?!wait|nop|delay|clause)",
}
HEADINGS = ["Target", "Kernel", "Tile", "Registers", "LDS KiB", "Waves a SIMD", "Conflicts", *KINDS]


def random(*shape):
    return torch.randn(shape, dtype=torch.bfloat16)


def attention():
    q, k, v = (random(1, 128, 1, 128).requires_grad_() for _ in range(3))
    pt.ops.attention(q, k, v).backward(random(1, 128, 1, 128))


CALLS = (
    (lambda: pt.ops.linear(random(256, 128), random(256, 128)), {"product": "`linear`"}),
    (lambda: pt.ops.matmul(random(256, 128), random(128, 256)), {"product": "`matmul`"}),
    (attention, {"attention": "`attention`", "attention_backward": "its backward"}),
)


def inner_loop(assembly):
    """The instructions of the loop with the most matrix instructions, from clang's comments. Every branch counts."""
    loops = defaultdict(list)
    for block in re.split(r"^(?=\.LBB|; %bb)", assembly, flags=re.MULTILINE):
        if found := re.search(r"in Loop: Header=(\w+)", block) or re.match(r"(?s)\.L(\w+):.*Loop Header", block):
            loops[found[1]] += [line.strip() for line in block.splitlines()]
    return max(loops.values(), key=lambda loop: sum(bool(re.match(KINDS["matrix"], line)) for line in loop))


def rows(name):
    target = replace(TARGETS[name], multiprocessors=1)  # so that a small call gets the schedule of a large one
    for call, labels in CALLS:
        conflicts = defaultdict(Counter)
        with entered(Simulation(target, 0, conflicts)), observe() as launches:
            call()
        for kernel in (kernel for kernel in launches if kernel.name in labels):
            used, loop = kernel.resources, inner_loop(kernel.assembly)
            mix = Counter(next((kind for kind in KINDS if re.match(KINDS[kind], line)), None) for line in loop)
            tile = f"{kernel.schedule.tile['m']} x {kernel.schedule.tile['n']}"
            registers = f"{used.registers}" + (f", {used.spill_bytes} B spilled" if used.spill_bytes else "")
            figures = used.shared_bytes / 1024, used.resident_warps / 4, conflicts[kernel.name].total()
            yield [
                name,
                labels[kernel.name],
                tile,
                registers,
                *(f"{x:g}" for x in (*figures, *map(mix.__getitem__, KINDS))),
            ]


def main(names):
    os.environ["PANTILE_HIP_COMPILER"] = clang.find() or sys.exit("this needs clang: pip install 'pantile[amd]'")
    table = [HEADINGS, ["---"] * len(HEADINGS)]
    table += [row for name in names or [target.name for target in amd.TARGETS] for row in rows(name)]
    text = "".join(f"| {' | '.join(row)} |\n" for row in table)
    sys.stdout.write(text)
    if not names:
        PAGE.write_text(re.sub(r"\| Target \| Kernel \|.*\n(\|.*\n)*", text, PAGE.read_text()))


if __name__ == "__main__":
    main(sys.argv[1:])
