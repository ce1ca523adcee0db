"""`pantile tune`."""

import json
import runpy

import pytest
import torch

import pantile as pt
from pantile.runtime.inspection import observe
from pantile.tools.cli import machine, main, tune
from pantile.tools.tune import search


@pytest.fixture
def cli(capsys, file, monkeypatch):
    monkeypatch.setattr(tune, "_gpu", lambda: None)
    monkeypatch.setattr(machine, "why_no_gpu", lambda: "no GPU was found")

    def call(*arguments, status=0):
        with pytest.raises(SystemExit) as stop:
            main(["tune", *map(str, arguments)])
        output = capsys.readouterr()
        assert stop.value.code == status, output.out + output.err
        return json.loads(output.out) if "--json" in arguments else output.out + output.err

    return call


@pytest.fixture
def gpu(cli, clock, monkeypatch):
    """Every kernel has one other schedule, with half the warps, which takes half the time."""
    monkeypatch.setattr(tune, "_gpu", lambda: ("a card", "cpu", lambda: clock))
    monkeypatch.setattr(machine, "why_no_gpu", lambda: None)

    def fewer_warps(known, sizes):
        return [pt.Schedule(**{**known.schedule._given(), "warps": known.schedule.warps // 2})]

    monkeypatch.setattr(search, "first_round", fewer_warps)
    monkeypatch.setattr(search, "_CLIMBS", 1)
    clock.cost = lambda schedule: schedule.warps
    return clock


def test_without_a_gpu_it_lists_the_calls(cli, file, tmp_path):
    (tmp_path / "a.csv").write_text("m,n,k,dtype\n16,64,32,\n16,64,32,bf16\n16,64,32,fp16\n")
    report = cli(tmp_path / "a.csv", "softmax", "8x64", "--json")
    assert (report["format"], report["not_timed"]) == (1, "no GPU was found")
    expected = ["softmax 8x64 bfloat16", "linear 16x32 64x32 bfloat16", "linear 16x32 64x32 float16"]
    assert [call["call"] for call in report["calls"]] == expected
    text = cli("rms_norm")
    assert "Nothing was timed: no GPU was found" in text
    assert "rms_norm 16384x4096 4096 bfloat16" in text
    assert not file.path.exists()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["linaer"], "operator must be one of"),
        (["linear", "8x8"], "linear takes shapes for"),
        (["linear", "8x8", "8x9"], "weight must have shape"),
        (["linear", "8x8", "8y8"], "a shape is written like"),
        (["linear", "--dtype", "fp12"], "--dtype: a dtype must"),
        (["linear", "--tokens", "8"], "--tokens is for a file"),
        (["absent.csv", "--tokens", "4,096"], "--tokens takes whole numbers"),
        (["absent.csv"], "absent.csv: No such file"),
    ],
)
def test_a_wrong_command_line(cli, arguments, words):
    assert words in cli(*arguments, status=2)


def test_a_row_that_the_operator_refuses_stops_it_before_any_timing(cli, gpu, tmp_path):
    (tmp_path / "a.csv").write_text("operator,shapes\nsoftmax,4x2048\nlinear,8x8 8x9\n")
    assert "a.csv, line 3: linear: weight must have shape" in cli(tmp_path / "a.csv", status=2)
    assert gpu.captured == []


def test_gradients_are_tuned_and_autograd_uses_the_winners(cli, gpu):
    def warps():
        x = torch.randn(4, 2048, dtype=torch.bfloat16, requires_grad=True)
        with observe() as launches:
            pt.ops.softmax(x).backward(torch.ones_like(x))
        return [launch.schedule.warps for launch in launches]

    before = warps()
    (call,) = cli("softmax", "4x2048", "--backward", "--json")["calls"]
    assert [kernel["kernel"] for kernel in call["kernels"]] == ["softmax", "softmax_backward"]
    assert warps() == [kernel["schedule"]["warps"] for kernel in call["kernels"]] == [count // 2 for count in before]


def test_an_interrupted_run_keeps_what_it_has_and_goes_on(cli, gpu, file):
    def cost(schedule):
        if file.path.exists():
            raise KeyboardInterrupt
        return schedule.warps

    command, gpu.cost = ("softmax", "4x2048", "softmax", "8x2048"), cost
    text = cli(*command, status=130)
    assert all(words in text for words in ("warps=2", "not timed", "interrupted"))
    assert [entry["sizes"]["m"] for entry in file.entries] == [4]
    gpu.cost = lambda schedule: schedule.warps
    assert [call["status"] for call in cli(*command, "--json")["calls"]] == ["already tuned", "tuned"]
    assert [call["status"] for call in cli(*command, "--again", "--json")["calls"]] == ["tuned", "tuned"]
    assert len(file.entries) == 2


def test_a_damaged_file_stops_it(cli, gpu, file):
    file.write("{")
    assert "tuned.json is damaged" in cli("softmax", "4x2048", status=1)
    assert (file.path.read_text(), gpu.captured) == ("{", [])


MINE = """
import pantile as pt
from pantile import host

@pt.kernel("n -> n", schedule=pt.Schedule(tile={"n": 256}, warps=4))
def scale(x, y, factor: float):
    n = pt.tile("n")
    y[n] = x[n] * factor

def forward(x, *, save, factor):
    return [scale(x, factor)], []

def shapes(x, *, factor):
    return [pt.TensorSpec(x.shape, x.dtype)], []

scaled = host.Operator("scaled", "x", {"factor": float}, shapes, forward)
"""


@pytest.mark.parametrize("name", ["scale", "scaled"])
def test_a_users_kernel_is_tuned_for_its_script_and_its_module(cli, gpu, file, tmp_path, name):
    (path := tmp_path / "mine.py").write_text(MINE)
    (call,) = cli(f"{path}:{name}", "512", "--set", "factor=2.0", "--json")["calls"]
    assert (call["call"], call["status"]) == (f"{name} 512 bfloat16 factor=2.0", "tuned")
    assert [entry["kernel"] for entry in file.entries] == ["mine.scale"]
    for module in ("__main__", "mine"):
        kernel = runpy.run_path(str(path), run_name=module)["scale"]
        with observe() as launches:
            assert (kernel(torch.ones(512, dtype=torch.bfloat16), 2.0) == 2).all()
        assert [each.schedule.warps for each in launches] == [2]


def test_a_users_kernel_asked_for_wrongly(cli, tmp_path):
    (path := tmp_path / "mine.py").write_text(MINE)
    assert "mine.py:NAME" in cli(path, status=2)
    assert "comes first and alone" in cli("softmax", f"{path}:scale", status=2)
    assert "takes shapes for x, factor" in cli(f"{path}:scale", "512", status=2)
    assert "x may hold indices" in cli(f"{path}:scale", "512:int32", "--set", "factor=2", status=2)
    assert "--set is for FILE.py:NAME" in cli("softmax", "--set", "dim=0", status=2)


def test_entries_that_do_not_apply_are_reported_and_kept(cli, gpu, file):
    cli("softmax", "4x2048")
    (entry,) = file.entries
    changes = {
        "own schedule for this call has changed": {"default": {"warps": 31}},
        "something that it reads, has changed": {"program": "0123456789abcdef"},
        "does not compile": {"schedule": {"unheard_of": 1}},
        "no such kernel": {"kernel": "pantile.ops.softmaxes.kernels.softmin"},
        "no parameter z": {"tensors": {**entry["tensors"], "z": "int32[unit]"}},
        "a new parameter, x": {"tensors": {"y": entry["tensors"]["y"]}},
    }
    kept = [{**entry, **change} for change in changes.values()]
    file.write(kept := [*kept, {**entry, "sizes": {"m": 999, "n": 64}}, {**entry, "kernel": "someones.kernel"}])
    assert "tuned.json, entry 1 (pantile.softmax): kept but not used, since the kernel's own" in cli(
        "softmax", "4x2048"
    )
    assert file.entries == [*kept, entry]
    found = cli("softmax", "4x2048", "--json")["stale"]
    assert [each["entry"] for each in found] == [1, 2, 3, 4, 5, 6]
    assert all(why in each["why"] for why, each in zip(changes, found))
