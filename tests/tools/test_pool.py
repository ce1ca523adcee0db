"""The pool of processes."""

import math
import os
import subprocess
import sys
import time

import pytest

from pantile.tools import pool


def run_script(tmp_path, text):
    (tmp_path / "script.py").write_text(text)
    return subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True, check=True).stdout


def test_workers_outlive_a_crash_and_a_hang(tmp_path):
    script = """
import os, time
def task(number):
    if number == 1:
        os._exit(1)
    time.sleep(100 * (number == 2))
    return 10 * number, number != 3
if __name__ == "__main__":
    from pantile.tools.pool import share
    print(sorted(share(task, 5, 2, patience=2)))
else:
    time.sleep(2.5)  # a slow start is not the task's fault
"""
    expected = [(0, 0), (1, "its process crashed"), (2, "it did not finish in 2 s"), (3, 30), (4, 40)]
    assert run_script(tmp_path, script).strip() == str(expected)


def test_workers_leave_no_semaphore_behind(tmp_path):
    (tmp_path / "locks.py").write_text("""
import multiprocessing, os
locks = []
def task(number):
    locks.append(multiprocessing.RLock())
    if number == 0:
        os._exit(1)
    return number, True
if __name__ == "__main__":
    from pantile.tools.pool import share
    print(list(share(task, 2, 1, patience=60)))
""")
    done = subprocess.run([sys.executable, tmp_path / "locks.py"], capture_output=True, text=True, check=True)
    assert (done.stdout.strip(), done.stderr) == ("[(0, 'its process crashed'), (1, 1)]", "")


def test_forked_workers_take_a_closure_and_are_gone_when_the_caller_stops():
    def task(number):
        time.sleep(100 * (number > 0))
        return os.getpid(), True

    outcomes = pool.share(task, 3, 2, math.inf, start="fork")
    number, process = next(outcomes)
    assert number == 0 and process != os.getpid()
    outcomes.close()
    with pytest.raises(ProcessLookupError):
        os.kill(process, 0)


def test_a_bare_worker_does_not_run_the_users_script_again(tmp_path):
    script = """
from pantile.tools.pool import Pool
open(__file__ + ".runs", "a").write("x")
print(Pool(tuple, 60, "bare").run([7, True]))
"""
    assert (run_script(tmp_path, script), (tmp_path / "script.py.runs").read_text()) == ("7\n", "x")


@pytest.mark.parametrize("python", ["", "false"])
def test_a_worker_that_does_not_start_is_told_from_a_task_that_crashes(monkeypatch, python):
    monkeypatch.setattr(sys, "executable", python)
    with pytest.raises(pool.NotStarted):
        pool.Pool(tuple, 60, "bare").run([7, True])
