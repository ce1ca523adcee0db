"""The process in which a first call is timed. It is run as a script, so that none of Pantile is loaded early."""

from __future__ import annotations

import importlib
import json
import random
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch


def _prepared(request: dict[str, Any]) -> Callable[[], object]:
    """The call, made as it is for a benchmark, with its layouts, indices and options."""
    from pantile.ops._registry import entries
    from pantile.testing.data import make_inputs

    (entry,) = entries([request["operator"]])
    case = entry.benchmarks[request["position"]].case
    return partial(entry.function, **make_inputs(case, request["device"]), **case.options)


def at_random_lengths(device: str, seed: int, longest: int = 4096, width: int = 4096) -> Callable[[], object]:
    from pantile import ops

    x, weight = (torch.randn(rows, width, dtype=torch.bfloat16, device=device) for rows in (longest, width))
    inputs = [x[:length] for length in random.Random(seed).choices(range(1, longest + 1), k=300)]

    def calls() -> None:
        for each in inputs:
            ops.linear(each, weight)

    return calls


def main(request: dict[str, Any]) -> dict[str, float]:
    device = torch.device(request["device"])
    wait = torch.cuda.synchronize if device.type == "cuda" else torch.cpu.synchronize
    wait()
    start = time.perf_counter()
    importlib.import_module("pantile.ops")
    importing = time.perf_counter() - start
    if "decoding" in request:
        setting = importlib.import_module("pantile.tools.bench.decoding").Decoding(**request["decoding"])
        return {"import": importing, "call": setting.first_token(request["way"])}
    call = at_random_lengths(request["device"], request["seed"]) if "seed" in request else _prepared(request)
    wait()
    start = time.perf_counter()
    call()
    wait()
    return {"import": importing, "call": time.perf_counter() - start}


if __name__ == "__main__":
    sys.stdout.write(json.dumps(main(json.loads(sys.argv[1]))) + "\n")
