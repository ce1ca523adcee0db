"""`pantile bench all_reduce`, in each process that `torchrun` starts."""

from __future__ import annotations

import os
from pathlib import Path

import torch
import torch.distributed as dist

from pantile.bench.results import Report
from pantile.distributed.peers import traffic
from pantile.testing import timing
from pantile.tools.bench import collectives
from pantile.tools.cli import machine
from pantile.tools.cli.bench_results import show_report
from pantile.tools.cli.common import claim, console, print_json, table


def _why_untimed(ranks: int) -> str | None:
    if ranks == 1:
        return "it takes `torchrun --nproc-per-node N -m pantile bench all_reduce`, with N of 2 or more"
    if torch.cuda.device_count() < int(os.environ.get("LOCAL_WORLD_SIZE", ranks)):
        return "each rank needs a GPU of its own"
    return None


def _show_traffic(counts: list[int], reason: str, json: bool) -> None:
    lines = [{"ranks": n, "bytes": size, **traffic(size, n)} for n in counts for size in collectives.SIZES]
    console(stderr=json).print(f"Nothing was timed, since {reason}. One call is one launch, and costs each rank:")
    if json:
        print_json({"machine": machine.describe(), "skipped": reason, "rows": [], "traffic": lines})
        return
    rows = [[*map(str, line.values())] for line in lines]
    console().print(table(">ranks", ">bytes", "algorithm", ">bytes read from peers", ">flag round trips", rows=rows))


def bench_all_reduce(output: Path | None, force: bool, json: bool) -> int:
    """Gives the exit code. Only rank 0 prints and writes."""
    ranks, leads = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0)) == 0
    if reason := _why_untimed(ranks):
        if leads:
            _show_traffic([ranks] if 2 <= ranks <= 8 else [2, 4, 8], reason, json)
        return 0
    claim([output] if output and leads else [], force)
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    clock = timing.CudaClock()
    rows = [collectives.measure(size, clock, "cuda") for size in collectives.SIZES]
    dist.destroy_process_group()
    report = Report(machine.describe(), rows=rows, complete=True)
    if leads and output:
        report.save(output)
    if leads and json:
        print_json(report.to_json())
    elif leads:
        show_report(report)
    return int(report.failed)
