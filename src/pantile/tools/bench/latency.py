"""Time spent on the host: in a warm call, in one at a new length, and in a first one."""

from __future__ import annotations

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import torch

from pantile import ops
from pantile.bench.results import FirstCall, HostCall, HostTime
from pantile.ops._registry import Case
from pantile.tools.bench.decoding import Decoding
from pantile.tools.bench.selection import Choice

RANDOM_LENGTHS = "linear", "300 random lengths to 4096 x 4096 x 4096 bfloat16"

_LENGTHS = range(513, 1025)
_WIDTH = 1024

Arguments = Callable[[int], Sequence[Any]]


def host_time(device: str, *, rounds: int = 21, calls: int = 200) -> HostTime:
    """Eager calls beside PyTorch's. The GPU outruns the host on so few rows, so nothing waits for it."""
    x, weight = _random(device, 16, 4096), _random(device, 4096)
    both = partial(ops.rms_norm, x, weight, 1e-6), partial(torch.nn.functional.rms_norm, x, (4096,), weight, 1e-6)
    ours, theirs = _in_turns(both, rounds, calls)
    others = [with_backward(device, rounds, max(calls // 4, 1))]
    for name, (function, peer, arguments) in growing(device).items() if x.is_cuda else ():
        medians = [statistics.median(at_new_lengths(each, arguments, calls)) for each in (function, peer) if each]
        others.append(HostCall(name, "at a new length", *medians))
    return HostTime(ours, theirs, others)


def _random(device: str, *shape: int) -> torch.Tensor:
    return torch.randn(*shape, dtype=torch.bfloat16, device=device)


def _wait() -> None:
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.synchronize()


def _in_turns(contenders: Sequence[Callable[[], object]], rounds: int, calls: int) -> list[float]:
    def lap(call: Callable[[], object]) -> float:
        call()
        _wait()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        return (time.perf_counter() - start) / calls

    laps = [[*map(lap, contenders)] for _ in range(rounds)]
    return [*map(statistics.median, zip(*laps, strict=True))]


def with_backward(device: str, rounds: int, calls: int) -> HostCall:
    """A small `linear`, and the gradients of both its operands."""
    inputs, dy = [_random(device, rows, 256).requires_grad_() for rows in (16, 256)], _random(device, 16, 256)

    def both(linear: Callable[..., torch.Tensor]) -> object:
        return torch.autograd.grad(linear(*inputs), inputs, dy)

    contenders = [partial(both, each) for each in (ops.linear, torch.nn.functional.linear)]
    return HostCall("linear", "16 x 256 x 256, with backward", *_in_turns(contenders, rounds, calls))


def growing(device: str) -> dict[str, tuple[Any, Any, Arguments]]:
    """Operators, PyTorch's own unless that compiles at each length, and their arguments at a length."""
    x, weight, functional = _random(device, _LENGTHS[-1], _WIDTH), _random(device, _WIDTH, _WIDTH), torch.nn.functional
    scale = weight[0]
    return {
        "linear": (ops.linear, functional.linear, lambda m: (x[:m], weight)),
        "rms_norm": (ops.rms_norm, lambda x, w: functional.rms_norm(x, (_WIDTH,), w), lambda m: (x[:m], scale)),
        "attention": (partial(ops.attention, causal=True), None, lambda m: [x[:m].view(1, m, -1, 128)] * 3),
    }


def at_new_lengths(function: Callable[..., object], arguments: Arguments, count: int) -> list[float]:
    """The seconds of calls at lengths not met before, once every seventh length has loaded the kernels."""

    def lap(lengths: Iterable[int]) -> list[float]:
        seconds = []
        for given in map(arguments, lengths):
            start = time.perf_counter()
            function(*given)
            seconds.append(time.perf_counter() - start)
        _wait()
        return seconds

    lap(met := _LENGTHS[::-7])
    return lap(random.Random(0).sample([length for length in _LENGTHS if length not in met], count))


def first_call(choice: Choice, device: str) -> FirstCall:
    """Calls an operator in a new process with an empty cache, then in another with the cache that the first left."""
    request = json.dumps({"operator": choice.operator, "position": choice.position, "device": device})
    return _cold_and_warm(choice.operator, call_name(choice.benchmark.case), request)


def random_lengths(device: str) -> FirstCall:
    """The same for all of 300 calls of `linear`, each at a random length."""
    return _cold_and_warm(*RANDOM_LENGTHS, json.dumps({"seed": 0, "device": device}))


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
