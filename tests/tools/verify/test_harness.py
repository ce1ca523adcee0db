"""The harness must fail on planted faults."""

import dataclasses
import itertools
import subprocess
import sys
import threading

import pytest
import torch

from pantile.ops._registry import entries
from pantile.tools.verify import faults, harness

(SOFTMAX,) = entries(["softmax"])
calls = itertools.count()


def right(x, dim=-1):
    return SOFTMAX.function(x, dim)


def imprecise(x, dim=-1):
    return right(x, dim) * 1.05


def wrong_gradient(x, dim=-1):
    y = right(x, dim)
    return y.detach() + 2 * (y - y.detach())


def writes_its_input(x, dim=-1):
    y = right(x, dim)
    x.data.neg_()
    return y


def ignores_strides(x, dim=-1):
    return right(x.as_strided(x.shape, torch.empty(x.shape).stride()), dim)


def multiplies_padding_by_zero(x, dim=-1):
    return right(x, dim) + 0 * x.detach().as_strided(x.shape, x.stride(), x.storage_offset() + 1)


def leaves_a_gap(x, dim=-1):
    y = torch.empty_like(x)
    y[:, :-1] = right(x, dim)[:, :-1]
    return y


def wraps_offsets(x, dim=-1):
    return right(torch.stack([x[row * x.stride(0) % 2**31 // x.stride(0)] for row in range(len(x))]), dim)


def drifts(x, dim=-1):
    return right(x, dim) * (1 + next(calls) % 2 / 128)


def needs_the_main_thread(x, dim=-1):
    return right(x, dim) * (threading.current_thread() is threading.main_thread())


def accepts_anything(x, dim=-1):
    return right(x, -1)


def nan_over_nothing(x, dim=-1):
    return x.softmax(dim)


@pytest.mark.parametrize(
    ("planted", "check", "message"),
    [
        (imprecise, "3 x 1000 bfloat16", "output: error"),
        (wrong_gradient, "3 x 1000 bfloat16", "gradient of x: error"),
        (writes_its_input, "with no gradient", "the input x was written"),
        (ignores_strides, "transposed", "output: error"),
        (multiplies_padding_by_zero, "NaN in the padding", "differs when the padding holds NaN"),
        (leaves_a_gap, "every output is written", "output"),
        (wraps_offsets, "a stride of 2^30", "output: error"),
        (drifts, "a second call", "differs on a second call"),
        (needs_the_main_thread, "a second thread", "differs in a second thread"),
        (accepts_anything, "2 x 3, dim -3", "a bad dim was accepted"),
        (nan_over_nothing, "8 x 8, masked bfloat16", "error inf"),
    ],
)
def test_a_planted_fault_is_found(planted, check, message):
    (found,) = (c for c in faults.checks(SOFTMAX, "interpreter", full=True) if c.name == check)
    machine = harness.find_machine("interpreter")
    assert harness.run(SOFTMAX, found, machine).status == "passed"
    result = harness.run(dataclasses.replace(SOFTMAX, function=planted), found, machine)
    assert result.status == "failed"
    assert message in result.message


def run_script(tmp_path, text):
    (tmp_path / "script.py").write_text(text)
    return subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True, check=True).stdout


def test_numpy_alone_says_what_was_skipped(tmp_path):
    script = """
import sys
sys.modules["torch"] = None
from pantile.tools.verify import harness
if __name__ == "__main__":
    results = list(harness.verify(["rms_norm", "matmul"], mode="interpreter", jobs=2))
    assert len(results) == len(harness.plan(["rms_norm", "matmul"], mode="interpreter"))
    print(*sorted({f"{r.status}: {r.message}" for r in results}), sep="\\n")
"""
    assert run_script(tmp_path, script).splitlines() == [
        "passed: ",
        "passed: gradients were skipped: they need PyTorch",
        "skipped: needs PyTorch",
        "skipped: needs a GPU",
    ]


def test_unknown_names_are_refused():
    with pytest.raises(ValueError, match="operator must be one of"):
        harness.plan(["softmin"], mode="interpreter")
    with pytest.raises(ValueError, match="mode must be one of"):
        list(harness.verify(mode="tpu"))


def test_checks_go_on_in_another_process_once_this_one_is_spoilt(monkeypatch):
    made_here, run = [], harness.run
    monkeypatch.setattr(harness, "run", lambda *given: made_here.append(given) or run(*given))
    monkeypatch.setattr(harness, "_is_fit", lambda machine: len(made_here) < 2)
    results = list(harness.verify(["add"], mode="interpreter"))
    assert len(made_here) == 2
    assert len({(result.kind, result.case) for result in results}) == len(harness.plan(["add"], mode="interpreter"))
    assert all(result.status != "failed" for result in results)
