"""The commands, as a user without a GPU meets them."""

import dataclasses
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import pantile
from pantile.backends import device
from pantile.ops import _registry
from pantile.targets import TARGETS
from pantile.tools.cli import machine, main, verify


@pytest.fixture
def cli(capsys, monkeypatch):
    monkeypatch.setattr(machine, "why_no_gpu", lambda: "no GPU was found")

    def call(*arguments, status=0):
        with pytest.raises(SystemExit) as stop:
            main(list(map(str, arguments)))
        output = capsys.readouterr()
        assert stop.value.code == status, output.out + output.err
        return json.loads(output.out) if "--json" in arguments and status != 2 else output.out + output.err

    return call


def test_help_imports_no_framework():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "pantile", "--help"], capture_output=True, text=True
    )
    assert done.returncode == 0
    assert all(name in done.stdout for name in ("demo", "info", "verify", "bench", "report", "compile", "cache"))
    assert "torch" not in done.stderr


def test_info(cli):
    facts = cli("info", "--json")
    assert cli("--version").split() == ["pantile", facts["pantile"]] == ["pantile", pantile.__version__]
    assert "matmul" in facts["operators"]
    assert facts["targets"]["sm_90a"]["toolchain"]
    assert "sm_90a" in cli("info")


def test_compile_writes_files_and_never_overwrites_silently(cli, tmp_path):
    command = "compile", "matmul", "2048x1024", "1024x2048", "-o", tmp_path / "out"
    report = cli(*command, "--json")
    (kernel,) = report["kernels"]
    assert kernel["registers"] > 0
    assert kernel["spill_bytes"] == 0
    (source,) = (Path(name) for name in report["files"] if name.endswith(".cu"))
    source.write_text("mine")
    assert "--force" in cli(*command, status=2)
    assert source.read_text() == "mine"
    assert "registers" in cli(*command, "--force")
    assert "wgmma" in source.read_text()


def test_compile_for_amd_writes_resources(cli, tmp_path):
    (kernel,) = cli("compile", "add", "--target", "gfx942", "-o", tmp_path, "--json")["kernels"]
    files = {path.name.partition(".")[2]: path.read_text() for path in tmp_path.iterdir()}
    assert set(files) == {"ir", "scheduled.ir", "lowered.ir", "hip", "s", "json"}
    assert "gfx942" in files["s"]
    assert json.loads(files["json"]) == {"format": 1, "target": "gfx942", **kernel}


def test_compile_prints_each_stage_as_it_writes_it(cli, tmp_path):
    command = "compile", "matmul", "128x128", "128x128"
    cli(*command, "-o", tmp_path)
    files = {path.name.partition(".")[2]: path.read_text() for path in tmp_path.iterdir()}
    printed = [cli(*command, "--print", stage) for stage in ("ir", "scheduled", "lowered")]
    assert printed == [files[suffix] + "\n" for suffix in ("ir", "scheduled.ir", "lowered.ir")]
    assert len(set(printed)) == 3
    assert "--print cannot go with --json" in cli(*command, "--print", "ir", "--json", "--force", status=2)


def test_compile_keeps_the_dtypes_that_an_operator_demands(cli):
    assert cli("compile", "merge_attention", "--dtype", "float16", "--json")["kernels"]


def test_compile_fills_the_cache_and_clear_empties_it(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("PANTILE_CACHE_DIR", str(tmp_path))
    (tmp_path / "notes.txt").touch()
    kernels = cli("compile", "rms_norm", "37x1234", "--dtype", "float16", "--backward", "--json")["kernels"]
    assert len(kernels) >= 2
    assert cli("cache", "--json")["kernels"] == len(cli("cache", "list", "--json")["entries"]) == len(kernels)
    assert kernels[0]["name"] in cli("cache", "list")
    assert cli("cache", "clear", "--json")["removed"] == len(kernels)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("compile matmal", 2, "got 'matmal'"),
        ("compile matmul 8x8", 2, "takes shapes for a, b, got 1"),
        ("compile matmul 8x8 8by8", 2, "got '8by8'"),
        ("compile matmul 8x8 9x8", 2, "matmul: "),
        ("compile add --dtype float99", 2, "float99"),
        ("compile add --target sm_1", 2, "got 'sm_1'"),
        ("verify nothing", 2, "got 'nothing'"),
        ("verify --target sm_1", 2, "got 'sm_1'"),
        ("verify --target sm_90a --on interpreter", 2, "--target"),
        ("verify --on gpu", 1, "no GPU was found"),
        ("bench -p nobody", 2, "got 'nobody'"),
        ("bench -k nothing", 2, "no case matches 'nothing'"),
        ("bench --no-speed", 2, "nothing to measure"),
    ],
)
def test_bad_input_gets_one_line(cli, arguments, status, message):
    (line,) = cli(*arguments.split(), status=status).splitlines()
    assert line.startswith("error: ")
    assert message in line


def test_bench_without_a_gpu_times_nothing(cli):
    assert "Nothing was timed, since no GPU was found" in cli("bench")
    assert cli("bench", "--json")["rows"] == []
    assert {case["operator"] for case in cli("bench", "--list", "--json")["cases"]} == set(_registry._all())


def test_verify_uses_the_simulator(cli):
    report = cli("verify", "add", "--quick", "-j1", "--json")
    assert (report["mode"], report["target"], report["failed"]) == ("simulator", "sm_90a", 0)
    assert report["passed"] > 0


@pytest.mark.parametrize(
    ("options", "mode"),
    [
        ("", "gpu"),
        ("--target sm_89", "gpu"),
        ("--target gfx942", "simulator"),
        ("--target sm_89 --on simulator", "simulator"),
    ],
)
def test_verify_simulates_only_a_chip_that_is_absent(cli, monkeypatch, options, mode):
    monkeypatch.setattr(machine, "why_no_gpu", lambda: None)
    monkeypatch.setattr(machine, "describe", dict)
    monkeypatch.setattr(device, "devices", lambda: [SimpleNamespace(target=TARGETS["sm_89"])])
    monkeypatch.setattr(verify, "run_checks", lambda *_: [])
    assert cli("verify", *options.split(), "--json")["mode"] == mode
    assert "the GPU's target is sm_89" in cli("verify", "--target", "sm_80", "--on", "gpu", status=1)


def test_verify_fails_on_a_wrong_operator(cli, monkeypatch):
    (add,) = _registry.entries(["add"])
    wrong = dataclasses.replace(add, function=lambda a, b: add.function(a, b) * float("nan"))
    monkeypatch.setattr(_registry, "_all", lambda: {"add": wrong})
    assert "FAILED add" in cli("verify", "--on", "interpreter", "--quick", "-j1", status=1)
    assert cli("verify", "--on", "interpreter", "--quick", "-j1", "--json", status=1)["failed"] > 0
