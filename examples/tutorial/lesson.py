"""Runs a lesson. With a GPU, each step is checked and timed at the real size. With none, it is checked at a small size
in the simulator, and compiled for Hopper at the real size.
"""

import argparse
import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

import pantile as pt
from pantile import host, testing

FORMAT = 1
TARGET = "sm_90a"
UNITS = {"GB/s": 1e9, "TFLOP/s": 1e12}


class Step(NamedTuple):
    title: str
    function: Callable
    traffic: float  # bytes that its loads and stores ask for at the real size, whether or not a cache serves them


@dataclass
class Lesson:
    name: str
    inputs: Callable  # from sizes to tensors
    real: tuple[int, ...]
    small: tuple[int, ...]
    reference: Callable  # the plain formula, for the accuracy rule
    peer: tuple[str, Callable]  # what PyTorch offers, and its name
    work: tuple[float, str]  # the bytes or operations that no step can avoid, and the unit of their rate
    steps: list[Step]

    def make(self, sizes, device):
        torch.manual_seed(0)
        with torch.device(device):
            return self.inputs(*sizes)

    def simulate(self, step):
        """The step's errors at the small size. Raises if one is outside the accuracy rule, or if it has a race."""
        with pt.simulate(TARGET):
            return testing.check(step.function, self.reference, *self.make(self.small, "cpu"))

    def compile(self, step):
        """The step's kernels at the real size."""
        tensors = self.make(self.real, "meta")
        return host.compile_call(step.function, *tensors, target=TARGET, backward=tensors[0].requires_grad)

    def inspect(self):
        for step in self.steps:
            print(f"\n{step.title}\n  simulated at {by(self.small)}:", "; ".join(map(str, self.simulate(step))))
            print(f"  loads and stores ask for {step.traffic / 1e6:,.0f} MB")
            for kernel in self.compile(step):
                print(f"  {kernel.name}: {describe(kernel)}")

    def measure(self):
        """The seconds that the peer takes on the GPU, and those of each step, or None for one that cannot be built."""
        tensors = self.make(self.real, "cuda")
        seconds = [timed(self.peer[1], tensors)]
        for step in self.steps:
            try:
                testing.check(step.function, self.reference, *tensors)
            except pt.CompileError as error:  # such as a schedule that needs more shared memory than this chip has
                print(f"{step.title} is left out: {error}")
                seconds.append(None)
            else:
                seconds.append(timed(step.function, tensors))
        return seconds

    def report(self, seconds, path):
        (peer, *times), (work, unit), card = seconds, self.work, torch.cuda.get_device_name()
        print(f"{self.name} at {by(self.real)} on {card}. {self.peer[0]} takes {peer * 1e6:.1f} µs.")
        rows = [
            {"title": step.title, "seconds": time, "rate": work / time / UNITS[unit], "ratio": peer / time}
            for step, time in zip(self.steps, times, strict=True)
            if time is not None
        ]
        for row in rows:
            print(f"  {row['title']:44}{row['seconds'] * 1e6:10.1f} µs{row['rate']:8.0f} {unit}{row['ratio']:8.2f} x")
        if path is not None:
            run = {"lesson": self.name, "sizes": self.real, "card": card, "torch": torch.__version__, "unit": unit}
            runs = [*read_runs(path), {**run, "peer": self.peer[0], "peer_seconds": peer, "steps": rows}]
            draft = path.with_name(f".{path.name}.{os.getpid()}")
            draft.write_text(json.dumps({"format": FORMAT, "runs": runs}, indent=1) + "\n")
            draft.replace(path)

    def can_time(self):
        return torch.cuda.is_available()

    def main(self):
        parser = argparse.ArgumentParser(description=__doc__)
        parser.add_argument("--offline", action="store_true", help="simulate and compile, even if there is a GPU")
        parser.add_argument("--json", type=Path, metavar="FILE", help="add the measured steps to this file")
        options = parser.parse_args()
        offline = options.offline or not self.can_time()
        if options.json is not None:
            try:
                read_runs(options.json)
            except (OSError, ValueError) as error:
                parser.error(f"--json: {error}")
            if offline:
                parser.error("--json records times, and this run can take none")
        if offline:
            print(f"{self.name}: compiled for {TARGET} at {by(self.real)}. Nothing is timed.")
            self.inspect()
        elif seconds := self.measure():
            self.report(seconds, options.json)


def by(sizes):
    return " x ".join(map(str, sizes))


def timed(function, tensors):
    """With the backward pass, if the tensors want gradients. The result then has the first one's shape."""

    def both(grad, *given):
        leaves = [x.detach().requires_grad_() for x in given]  # new leaves keep autograd on the capturing stream
        return torch.autograd.grad(function(*leaves), leaves, grad)

    if tensors[0].requires_grad:
        return testing.benchmark(both, torch.randn_like(tensors[0]), *(x.detach() for x in tensors)).seconds
    return testing.benchmark(function, *tensors).seconds


def read_runs(path):
    if not path.parent.is_dir():
        raise ValueError(f"there is no folder {path.parent}")
    try:
        found = json.loads(path.read_text()) if path.exists() else {"format": FORMAT, "runs": []}
    except ValueError:
        found = None
    if not (isinstance(found, dict) and found.get("format") == FORMAT and isinstance(found.get("runs"), list)):
        raise ValueError(f"{path} does not hold the tutorial's times in format {FORMAT}")
    return found["runs"]


def describe(kernel):
    """What a compiled kernel needs, how it loads from global memory, and which MMA instructions it uses."""
    used, code = kernel.resources, kernel.assembly
    facts = [f"{used.registers} registers, {used.shared_bytes:,} bytes shared, {used.spill_bytes} spilled"]
    if ".entry" in code:
        return f"{facts[0]}; install pantile[cuda] to read its machine code"
    loads = {"TMA multicast" if "MULTICAST" in found else "TMA" for found in re.findall(r"UTMALDG\S*", code)}
    for copy, suffixes in re.findall(r"\bLDG(STS)?(\.[\w.]+)", code):
        bits = re.search(r"\.[US]?(8|16|64|128)\b", suffixes)
        loads.add(f"{int(bits[1]) // 8 if bits else 4}-byte{' asynchronous' if copy else ''}")
    facts.append(f"{', '.join(sorted(loads))} loads")
    facts += sorted(set(re.findall(r"\b[HQ]G?MMA\.\w+", code)))
    return "\n    ".join(["; ".join(facts), *used.notices, *kernel.slow_paths])
