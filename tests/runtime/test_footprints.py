"""A footprint is measured once, and kept in the disk cache."""

import os

import pytest

import pantile as pt
from pantile import targets
from pantile.backends import codegen
from pantile.runtime import cache
from pantile.runtime.compiled import Compiled
from pantile.runtime.inspection import record_call
from pantile.targets.occupancy import Footprint
from pantile.tools.cli import main

HOPPER = targets.find("sm_90a")
SMALL = Footprint(128, 4096, 1024, 0, 32, 8)


@pt.kernel("m k, k n -> m n")
def gemm(a, b, c):
    m, n = pt.tile("m n")
    acc = pt.zeros((m, n), pt.float32)
    for k in pt.steps("k"):
        acc = pt.dot(a[m, k], b[k, n], acc)
    c[m, n] = acc


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PANTILE_CACHE_DIR", str(tmp_path))
    return tmp_path


def fresh(stages):
    """The kernel as a new process would have it."""
    x = pt.TensorSpec((512, 512), pt.bfloat16)
    kernel = gemm.using(pt.Schedule(tile={"m": 64, "n": 64, "k": 64}, warps=4, stages=stages))
    (step,) = record_call(kernel, [x, x], {}, HOPPER, False).steps
    return Compiled(step.kernel.program, step.kernel.schedule, HOPPER)


def fetch(text, measure=lambda: SMALL):
    return cache.footprint(text, pt.Schedule(), HOPPER, measure)


def test_it_is_measured_once_for_each_schedule_and_needs_no_vendors_compiler(folder, monkeypatch):
    monkeypatch.setattr(codegen, "toolchain", pytest.fail)
    two, three = fresh(2).footprint, fresh(3).footprint
    assert three.shared_bytes > two.shared_bytes >= 2 * 2 * 64 * 64 * 2
    assert [path.suffix for path in folder.iterdir()] == [".footprint"] * 2
    monkeypatch.setattr(cache, "_save", lambda *_: pytest.fail("it was measured again"))
    assert (fresh(2).footprint, fresh(3).footprint) == (two, three)


def test_another_compiler_measures_again(monkeypatch):
    fetch("text")
    monkeypatch.setattr(cache, "_source_hash", lambda *parts: "edited")
    other = Footprint(256, 0, 0, 0, 16, 4)
    assert fetch("text", lambda: other) == other


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-1], lambda data: data.replace(b": 4096", b": 4097")],
    ids=["empty", "cut short", "a changed digit"],
)
def test_a_damaged_record_is_measured_again(folder, damage):
    fetch("text")
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert fetch("text") is SMALL
    assert fetch("text", pytest.fail) == SMALL


def test_they_take_room_and_are_cleared_but_are_not_kernels(folder, capsys):
    fetch("text")
    assert cache.entries() == [] and cache.size() > 0
    with pytest.raises(SystemExit) as stop:
        main(["cache", "clear"])
    assert stop.value.code == 0 and "removed 0 kernels" in capsys.readouterr().out
    assert not list(folder.iterdir())


def test_the_least_recently_used_go_past_the_limit(folder, monkeypatch):
    for number in range(4):
        before = set(folder.iterdir())
        fetch(str(number))
        os.utime(*set(folder.iterdir()) - before, (number, number))
    monkeypatch.setenv("PANTILE_CACHE_SIZE", str(cache.size() * 6 // 5))  # four records and most of a fifth
    fetch("0", pytest.fail)
    fetch("4")
    assert len(list(folder.iterdir())) == 4
    assert all(fetch(text, pytest.fail) == SMALL for text in "0234")
