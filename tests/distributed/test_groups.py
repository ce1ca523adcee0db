"""Collectives in real process groups, with Gloo on the loopback interface."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import pantile
from pantile import distributed
from pantile.tools.cli import app


def torchrun(ranks, *command):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        place = ["--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"]
    source = os.pathsep.join([str(Path(pantile.__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    done = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *place, *command],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": source},
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def check(ranks, device, *checks):
    said = torchrun(ranks, str(Path(__file__).with_name("ranks.py")), device, *checks)
    assert [line.split()[1] for line in said.splitlines() if line.startswith("passed")] == list(checks)


def test_cpu_tensors_go_to_the_back_end():
    check(2, "cpu", "values", "paths", "bad_input", "benchmark")


@pytest.mark.gpu
def test_four_processes_on_one_card():
    check(4, "cuda:0", "values", "same_bits", "paths", "bad_input", "disagreement", "absence", "thousand_calls")


@pytest.mark.skipif(torch.cuda.device_count() > 3, reason="each rank would have a GPU")
def test_without_a_gpu_each_bench_gives_only_the_traffic():
    said = CliRunner(env={"WORLD_SIZE": "4"}).invoke(app, ["bench", "all_reduce", "--json"])
    report = json.loads(said.stdout)
    assert (report["skipped"], report["rows"]) == ("each rank needs a GPU of its own", [])
    first, *_, last = [[*line.values()] for line in report["traffic"]]
    assert (first, last) == ([4, 8192, "one-shot", 3 * 8192, 2], [4, 8 << 20, "two-shot", 12 << 20, 3])


def test_a_group_is_needed():
    with pytest.raises(RuntimeError, match="init_process_group first"):
        distributed.all_reduce(torch.ones(4))
