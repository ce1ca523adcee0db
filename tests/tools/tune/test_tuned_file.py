"""The file of tuned schedules: its format, which calls an entry serves, and how it is written."""

import json
import os
import subprocess
import sys
import warnings

import pytest
import torch

import pantile as pt
from pantile.runtime import cache, tuned
from pantile.runtime.inspection import compile_call, observe
from pantile.tools.tune import store

FORMAT_1 = """\
{"format": 1, "entries": [
{"kernel": "shop.scale", "target": "sm_90a", "multiprocessors": 132, "sizes": {"n": 128}, \
"tensors": {"x": "float32[unit]", "y": "float32[unit]"}, "constants": {"power": "2"}, \
"schedule": {"tile": {"n": 64}, "warps": 1}, "microseconds": 8.0, \
"default": {"tile": {"n": 32}, "warps": 1}, "default_microseconds": 10.0, "card": "a card", "program": null}
]}
"""
(ENTRY,) = json.loads(FORMAT_1)["entries"]
FACTOR = 2
X = torch.arange(128.0)


def by(n):
    return pt.Schedule(tile={"n": n}, warps=1)


def make(schedule=by(32), candidates=None, module="shop"):
    def scale(x: pt.Tensor, y: pt.Tensor, *, power: int = 1) -> None:
        n = pt.tile("n")
        assert pt.tile_size("n") != 48
        y[n] = FACTOR**power * x[n]

    scale.__module__ = module
    return pt.kernel("n -> n", schedule=schedule, candidates=candidates)(scale)


def tile_used(kernel, x=X, power=2, target="sm_90a"):
    with pt.simulate(target), observe() as launches:
        assert torch.equal(kernel(x, power=power), FACTOR**power * x)
    return launches[0].schedule.tile["n"]


def test_format_1_is_read(file):
    file.write(FORMAT_1)
    assert tile_used(make()) == 64
    assert make().compile(X, power=2).schedule.tile["n"] == 64


def test_format_1_is_written(clock, file):
    clock.cost = lambda schedule: {32: 10, 64: 8}[schedule.tile["n"]]
    pt.tune(make(candidates=[by(64)]), X, power=2)
    assert file.path.read_text() == FORMAT_1.replace("null", json.dumps(file.entries[0]["program"]))


def test_an_entry_serves_its_bucket_and_its_kind_of_call(file):
    file.write([ENTRY, {**ENTRY, "sizes": {"n": 100}, "schedule": by(16)._given()}])
    kernel = make()
    assert [tile_used(kernel, torch.ones(n)) for n in (96, 97, 120, 128, 129)] == [32, 16, 64, 64, 32]
    others = [
        {"x": X.half()},
        {"x": torch.ones(256)[::2]},
        {"x": torch.ones(129)[1:]},
        {"power": 1},
        {"target": "sm_80"},
    ]
    assert [tile_used(kernel, **other) for other in others] == [32] * 5
    assert tile_used(make(module="other")) == 32
    sizes = (0, 1, 2, 3, 17, 64, 65, 97, 512, 513, 4000, 4097)
    assert [*map(tuned.bucket, sizes)] == [0, 1, 2, 4, 32, 64, 96, 128, 512, 576, 4096, 4608]


@pytest.mark.parametrize(
    "change",
    [
        {"schedule": {"tile": {"n": 48}}},
        {"schedule": {"tile": {"n": 64}, "cluster": {"q": 2}}},
        {"schedule": {"tile": {"n": 64}, "unheard_of": 2}},
        {"schedule": {"tile": {"n": "64"}}},
        {"sizes": {"n": "128"}},
        {"sizes": {}},
        {"default": {"tile": {"n": 16}}},
        {"program": "0123456789abcdef"},
    ],
    ids=str,
)
def test_a_stale_entry_is_ignored(file, change):
    file.write([{**ENTRY, **change}])
    assert tile_used(make()) == 32


def test_an_entry_must_be_among_the_candidates(file):
    file.write([ENTRY])
    lists = [(), [by(128)], lambda call: [], lambda call: iter([by(128), by(64)]), lambda call: None]
    assert [tile_used(make(candidates=each)) for each in lists] == [32, 32, 32, 64, 64]


def test_editing_the_kernel_retires_its_entry(clock, file, monkeypatch):
    kernel, clock.cost = make(candidates=[by(64)]), lambda schedule: 100 / schedule.tile["n"]
    pt.tune(kernel, X, power=2)
    assert tile_used(kernel) == 64
    monkeypatch.setitem(globals(), "FACTOR", 3)
    assert tile_used(kernel) == 32
    pt.tune(kernel, X, power=2)  # another script's kernel of the same name looks just like this
    assert (len(file.entries), tile_used(kernel)) == (2, 64)


def test_the_users_entries_go_before_shipped_ones(file, tmp_path, monkeypatch):
    entry = {**ENTRY, "kernel": "pantile.scale"}
    monkeypatch.setattr(tuned, "SHIPPED", tmp_path / "shipped.json")
    tuned.SHIPPED.write_text(json.dumps({"format": 1, "entries": [entry]}))
    for schedule, expected in ((by(16)._given(), 16), (None, 32), (by(48)._given(), 64)):
        file.write([{**entry, "schedule": schedule}])
        assert tile_used(make(module="pantile.shop")) == expected


@pytest.mark.parametrize("entry", tuned.read(tuned.SHIPPED)["entries"], ids=lambda entry: str(entry["sizes"]))
def test_each_shipped_schedule_is_used(file, entry):
    m, n, k = (entry["sizes"][dim] for dim in "mnk")
    x, weight = pt.TensorSpec((m, k), pt.bfloat16), pt.TensorSpec((n, k), pt.bfloat16)
    used = [kernel.schedule for kernel in compile_call(pt.ops.linear, x, weight, target=entry["target"])]
    assert any(entry["schedule"].items() <= schedule._given().items() for schedule in used), used


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (FORMAT_1[:200], "is damaged, or is not JSON.*line 2"),
        (FORMAT_1.replace('"sizes"', '"size"'), 'entry 1 has no valid "sizes"'),
        ('{"format": 1, "entries": [3]}', "entry 1 has no valid"),
        ('{"format": 2, "tables": {}}', "has format 2.*upgrade"),
        ('[{"m": 1, "n": 2, "k": 3}]', "holds no tuned schedules"),
    ],
    ids=["cut", "field", "entry", "newer", "foreign"],
)
def test_an_unreadable_file_is_reported_and_kept(clock, file, text, words):
    file.write(text)
    with pytest.warns(RuntimeWarning, match=f"tuned.json .*{words}"):
        assert tile_used(make()) == 32
    with warnings.catch_warnings(action="error"):
        assert tile_used(make()) == 32
    for attempt in (lambda: pt.tune(make(), X), lambda: store.save(file.path, ENTRY, lambda old: False)):
        with pytest.raises(RuntimeError, match=words):
            attempt()
    assert (file.path.read_text(), clock.captured) == (text, [])


def test_saving_keeps_links_modes_and_fields_that_it_does_not_know(file, tmp_path):
    file.write(json.dumps({"format": 1, "owner": "me", "entries": [{**ENTRY, "note": "é"}]}))
    file.path.chmod(0o640)
    (link := tmp_path / "link.json").symlink_to(file.path)
    store.save(link, ENTRY, lambda old: False)
    assert json.loads(file.path.read_text()) == {"format": 1, "owner": "me", "entries": [{**ENTRY, "note": "é"}, ENTRY]}
    assert (link.is_symlink(), file.path.stat().st_mode & 0o777) == (True, 0o640)
    for place in (tmp_path, file.path / "below"):
        with pytest.raises(RuntimeError, match="cannot write tuned schedules"):
            store.check(place)


def test_a_failed_write_leaves_the_file_as_it_was(file, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    file.write(FORMAT_1)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(RuntimeError, match="No space left"):
        store.save(file.path, ENTRY, lambda old: True)
    assert file.path.read_text() == FORMAT_1


_SAVER = """
import json, os, sys
from pantile.runtime import tuned
from pantile.tools.tune import store

entry = json.loads(sys.argv[1])
print(flush=True)
input()
for n in range(40):
    store.save(tuned.path(), {**entry, "sizes": {"n": n, "p": os.getpid()}}, lambda old: False)
os.fsync = lambda _: os.kill(os.getpid(), 9)
store.save(tuned.path(), entry, lambda old: True)
"""


def test_two_tuners_lose_nothing_even_when_killed_while_writing(file):
    command, pipes = [sys.executable, "-c", _SAVER, json.dumps(ENTRY)], dict.fromkeys(["stdin", "stdout"], -1)
    with subprocess.Popen(command, **pipes) as first, subprocess.Popen(command, **pipes) as second:
        for process in (first, second):
            process.stdout.readline()
        for process in (first, second):
            process.stdin.write(b"\n")
            process.stdin.flush()
    assert (first.returncode, second.returncode) == (-9, -9)
    store.save(file.path, ENTRY, lambda old: False)
    assert len(file.entries) == 81


def test_the_file_lies_apart_from_the_cache(monkeypatch, tmp_path):
    for name in ("PANTILE_TUNING_FILE", "PANTILE_CACHE_DIR", "XDG_DATA_HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert tuned.path() == tmp_path / ".local/share/pantile/tuned.json"
    assert cache.directory() not in tuned.path().parents
