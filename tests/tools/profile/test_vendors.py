"""`pantile profile --with`, against tools that only record how they were started."""

import dataclasses
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tests.frameworks.test_operator_frameworks import gpu  # noqa: F401

from pantile.targets import TARGETS
from pantile.tools.cli import machine
from pantile.tools.profile import vendors

TOOL = """#!/bin/sh
printf '%s\\n' "$PANTILE_LINE_INFO" "$@" > arguments
[ -z "$WRITES" ] || { mkdir -p "$(dirname "$WRITES")"; echo report > "$WRITES"; }
exit ${STATUS:-0}
"""


@pytest.fixture
def tools(profile, monkeypatch, tmp_path):
    (folder := tmp_path / "bin").mkdir()
    for name in ("ncu", "nsys", "rocprofv3"):
        (folder / name).write_text(TOOL)
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(folder), prepend=":")
    monkeypatch.setattr(machine, "why_no_gpu", lambda: None)
    return profile


def started():
    """The tool's own options, and the words that follow `pantile profile` in the command that it is to run."""
    line_info, *words = Path("arguments").read_text().splitlines()
    at = words.index(sys.executable)
    assert line_info == "1" and words[at + 1 : at + 4] == ["-m", "pantile", "profile"]
    return " ".join(words[:at]), words[at + 4 :]


def test_ncu_leaves_the_clocks_and_sees_only_our_kernels(tools, monkeypatch):
    monkeypatch.setenv("WRITES", "5%.ncu-rep")
    words = "attention", "--backward", "--set", "causal=False", "--with", "ncu", "-o", "5%"
    assert tools(*words, "--json")["file"] == "5%.ncu-rep"
    options, child = started()
    for wanted in ("--clock-control none", "--kernel-name regex:^pantile_", "--set full", "--export 5%%.ncu-rep"):
        assert wanted in options
    assert child == ["--inside", "ncu", "--backward", "--set=causal=False", "--", "attention"]
    assert "pass --force" in tools(*words, status=2)
    Path("5%.ncu-rep").unlink()
    tools(*words, "--tool-option=--set=basic")
    assert started()[0].endswith("--set=basic") and "full" not in started()[0]


def test_nsys_and_rocprof(tools, monkeypatch):
    monkeypatch.setenv("WRITES", "kernels-nsys.nsys-rep")
    assert "wrote kernels-nsys.nsys-rep" in tools("kernels.py", "--with", "nsys", "--", "--flag", "a b")
    options, child = started()
    assert options.startswith("profile --trace=cuda") and "--output=kernels-nsys.nsys-rep" in options
    assert child == ["--inside", "nsys", "--", "kernels.py", "--flag", "a b"]
    assert "needs an AMD GPU" in tools("add", "--with", "rocprof", status=1)
    monkeypatch.setattr("pantile.tools.cli.profile.default_target", lambda: dataclasses.replace(TARGETS["gfx942"]))
    monkeypatch.setenv("WRITES", "add-rocprof/pantile_kernel_trace.csv")
    tools("add", "--with", "rocprof")
    options, _ = started()
    assert "--kernel-include-regex ^pantile_" in options and "--output-directory add-rocprof" in options
    assert options.endswith(" --") and "pass --force" in tools("add", "--with", "rocprof", status=2)


def test_a_tool_that_is_missing_or_fails_is_an_error(tools, monkeypatch):
    Path("add-ncu.ncu-rep").write_text("an earlier one")
    assert "ncu did not write add-ncu.ncu-rep" in tools("add", "--with", "ncu", "--force", status=1)
    monkeypatch.setenv("STATUS", "9")
    assert "ncu ended with status 9" in tools("add", "--with", "ncu", "--force", status=1)
    monkeypatch.setattr(machine, "why_no_gpu", lambda: "no GPU was found")
    assert "needs an NVIDIA GPU, and no GPU was found" in tools("add", "--with", "nsys", status=1)
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(vendors, "toolkits", list)
    assert "ncu was not found: it comes with Nsight Compute" in tools("add", "--with", "ncu", status=1)


@pytest.mark.parametrize(("tool", "expected"), [("ncu", [0, 1, 2, 3, 3, 4]), ("nsys", [0, 4])])
def test_the_tool_is_switched_on_for_what_it_should_see(tools, gpu, monkeypatch, tool, expected):  # noqa: F811
    """The script makes four launches, of which the second repeats the first."""
    switched = []
    for name in ("start", "stop"):
        monkeypatch.setattr(torch.cuda.profiler, name, lambda: switched.append(len(gpu.streams)))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    tools("--inside", tool, "--", "kernels.py")
    assert switched == expected


def test_torch_profiler_runs_on_the_cpu(profile):
    result = profile("kernels.py", "--with", "torch", "--json")
    assert sorted(tuple(each.values()) for each in result["kernels"]) == [
        ("pantile_double_kernel", 3, None),
        ("pantile_take_kernel", 1, None),
    ]
    events = json.loads(Path("kernels-torch.json").read_text())["traceEvents"]
    assert sum(event["name"] == "pantile_double_kernel" for event in events) == 3


@pytest.mark.gpu
@pytest.mark.parametrize("tool", ["torch", "ncu", "nsys"])
def test_the_real_tools(tmp_path, tool):
    if tool != "torch" and not shutil.which(tool):
        pytest.skip(f"needs {tool}")
    command = [sys.executable, "-m", "pantile", "profile", "rms_norm", "--with", tool, "--json"]
    result = json.loads(subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, check=True).stdout)
    assert (tmp_path / result["file"]).stat().st_size
    if tool == "torch":
        assert [(each["name"], each["seconds"] > 0) for each in result["kernels"]] == [("pantile_norm_kernel", True)]
