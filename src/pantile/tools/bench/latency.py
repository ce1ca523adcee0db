"""Time spent on the host: in a warm call, and in a first one."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict

import torch

from pantile import ops
from pantile.bench.results import FirstCall, HostTime
from pantile.ops._registry import Case
from pantile.tools.bench.decoding import Decoding
from pantile.tools.bench.selection import Choice


def host_time(device: str, *, rounds: int = 21, calls: int = 200) -> HostTime:
    """A warm eager `rms_norm` beside PyTorch's. The GPU outruns the host on so few rows, so nothing waits for it."""
    x = torch.randn(16, 4096, dtype=torch.bfloat16, device=device)
    weight = torch.randn(4096, dtype=torch.bfloat16, device=device)
    ours, theirs = ops.rms_norm, torch.nn.functional.rms_norm

    def lap(call: Callable[[], object]) -> float:
        call()
        if x.is_cuda:
            torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        return (time.perf_counter() - start) / calls

    laps = [(lap(lambda: ours(x, weight, 1e-6)), lap(lambda: theirs(x, (4096,), weight, 1e-6))) for _ in range(rounds)]
    return HostTime(*map(statistics.median, zip(*laps, strict=True)))


def first_call(choice: Choice, device: str) -> FirstCall:
    """Calls an operator in a new process with an empty cache, then in another with the cache that the first left."""
    request = json.dumps({"operator": choice.operator, "position": choice.position, "device": device})
    return _cold_and_warm(choice.operator, call_name(choice.benchmark.case), request)


def call_name(case: Case) -> str:
    return f"{case.name} {case.dtype}"


def token_name(setting: Decoding) -> str:
    return f"{setting.layers} layers, first token after {setting.context}"


def first_token(way: str, setting: Decoding) -> FirstCall:
    """The same for a model's first token, by one of our ways to decode."""
    request = json.dumps({"way": way, "decoding": asdict(setting), "device": setting.device})
    return _cold_and_warm(way, token_name(setting), request)


def _cold_and_warm(name: str, case: str, request: str) -> FirstCall:
    with tempfile.TemporaryDirectory(prefix="pantile-first-call-") as folder:
        cold, warm = [_in_new_process(request, folder) for _ in range(2)]
    return FirstCall(name, case, cold["call"], warm["call"], warm["import"])


def _in_new_process(request: str, cache: str) -> dict[str, float]:
    environment = {**os.environ, "PANTILE_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"}  # NVRTC has a cache too
    command = [sys.executable, "-P", os.path.join(os.path.dirname(__file__), "first_call.py"), request]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120, check=False)
    if done.returncode:
        raise RuntimeError("\n".join(done.stderr.strip().splitlines()[-3:]) or f"exit status {done.returncode}")
    times: dict[str, float] = json.loads(done.stdout.splitlines()[-1])
    return times
