"""tools/sanitize.py, with a fake in the place of compute-sanitizer."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

TOOL = Path(__file__).parents[2] / "tools" / "sanitize.py"

# It runs the program, in the simulator, and reports what that finds in the vendor's words.
HONEST = """
import os, re, subprocess, sys
tool, pattern = (sys.argv[sys.argv.index(flag) + 1] for flag in ("--tool", "--kernel-name"))
assert os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] == "1"
done = subprocess.run(sys.argv[sys.argv.index("--print-limit") + 2 :], stderr=subprocess.PIPE, text=True)
fault = re.search(r"SimulationError: %s: (\\w+)" % {"memcheck": "bounds", "racecheck": "race"}[tool], done.stderr)
found = int(bool(fault and re.search(pattern.removeprefix("regex="), fault[1] + "_kernel")))
if found:
    print(f"=========     at {fault[1]}_kernel+0x70")
if tool == "memcheck":
    print(f"========= ERROR SUMMARY: {found} errors")
else:
    print(f"========= RACECHECK SUMMARY: {found} hazards displayed ({found} errors, 0 warnings)")
sys.exit(done.returncode)
"""
SCRIPTED = """
case "$*" in
*planted_memcheck*) echo '%s'; echo '========= ERROR SUMMARY: %d errors' ;;
*planted_racecheck*) echo '========= Error: Race reported between Write access at planted_racecheck_kernel+0x90'
    echo '========= RACECHECK SUMMARY: 1 hazard displayed (1 error, 0 warnings)' ;;
*memcheck*" add "*) echo '========= ERROR SUMMARY: 3 errors'; echo '========= ERROR SUMMARY: 1 error was not printed' ;;
*racecheck*" add "*) echo 'made 9 launches'
    echo '========= RACECHECK SUMMARY: 2 hazards displayed (0 errors, 2 warnings)' ;;
*memcheck*" sum "*) sleep 100 ;;
*racecheck*" sum "*) echo '========= RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)' ;;
*memcheck*" rope "*) echo 'made 4 launches'; echo '========= ERROR SUMMARY: 0 errors' ;;
*) echo 'made 4 launches' ;;
esac
"""
FOUND = "=========     at planted_memcheck_kernel+0x70"


@pytest.fixture
def sanitize(monkeypatch):
    spec = importlib.util.spec_from_file_location("sanitize", TOOL)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    monkeypatch.setattr(module, "warm", lambda *_: None)
    return module


def with_fake(folder, interpreter, text):
    (folder / "fake").write_text(f"#!{interpreter}\n{text}")
    (folder / "fake").chmod(0o755)
    return ["--sanitizer", str(folder / "fake"), "--logs", str(folder / "logs"), "--on", "simulator", "-j2"]


def rows(text):
    return [" ".join(line.split()) for line in text.splitlines()]


@pytest.mark.slow
def test_the_planted_faults_are_real_and_an_operator_is_clean(tmp_path):
    command = [sys.executable, TOOL, "silu_mul", *with_fake(tmp_path, sys.executable, HONEST)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "silu_mul clean 7 clean 7" in rows(done.stdout)


def test_faults_hangs_crashes_and_silence_are_not_clean(sanitize, tmp_path, capsys):
    fake = with_fake(tmp_path, "/bin/sh", SCRIPTED % (FOUND, 1))
    assert sanitize.main(["add", "sum", "rope", "--timeout", "3", *fake]) == 1
    out = capsys.readouterr().out
    assert rows(out)[2:5] == [
        "add 3 found 0 2 found 9",
        "sum timed out 0 did not finish 0",
        "rope clean 4 did not finish 4",
    ]
    assert "1 of 6 runs were clean" in out
    assert str(tmp_path / "logs" / "add.racecheck.tiny.log") in out


@pytest.mark.parametrize("report", [("", 0), ("========= Error: Device not supported", 2)])
def test_a_tool_that_misses_the_planted_fault_is_not_believed(sanitize, tmp_path, capsys, report):
    assert sanitize.main(["rope", "--tool", "memcheck", *with_fake(tmp_path, "/bin/sh", SCRIPTED % report)]) == 1
    assert "memcheck missed a planted fault" in capsys.readouterr().err
    assert os.listdir(tmp_path / "logs") == ["planted_memcheck.memcheck.small.log"]


def test_a_clean_run_succeeds(sanitize, tmp_path):
    assert sanitize.main(["rope", "--tool", "memcheck", *with_fake(tmp_path, "/bin/sh", SCRIPTED % (FOUND, 1))]) == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["softmin"], "operator must be one of"),
        (["-j0"], "--jobs"),
        (["--sanitizer", "no-such-program"], "was not found"),
        (["--logs", str(TOOL.parent)], "new or empty"),
    ],
)
def test_a_wrong_command_line(sanitize, capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        sanitize.main(arguments)
    assert message in capsys.readouterr().err
