"""`pt.tune`: which schedule wins, and what it may not touch."""

import itertools
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

import pantile as pt
from pantile.backends import gpu
from pantile.runtime import cache
from pantile.runtime.compiled import Compiled
from pantile.runtime.inspection import observe
from pantile.tools.tune import builders, search
from pantile.tools.tune.trials import agree


def by(n, warps=1):
    return pt.Schedule(tile={"n": n}, warps=warps)


def doubling(candidates=(by(64), by(128))):
    @pt.kernel("n -> n", schedule=by(32), candidates=candidates)
    def double(x: pt.Tensor, y: pt.Tensor) -> None:
        n = pt.tile("n")
        y[n] = 2 * x[n]

    return double


def tile_used(kernel, *args, **kwargs):
    with observe() as launches:
        kernel(*args, **kwargs)
    return launches[-1].schedule.tile["n"]


def costs(table):
    return lambda schedule: table.get(schedule.tile["n"], 10)


X = torch.arange(128.0)


def test_later_calls_use_the_winner_though_they_were_warm(clock):
    double, clock.cost = doubling(), costs({64: 8, 128: 9})
    assert tile_used(double, X) == 32
    (result,) = pt.tune(double, X)
    assert (result.schedule, result.default, result.timed, result.rejected) == (by(64), by(32), 2, {})
    assert (result.seconds, result.default_seconds) == pytest.approx((8e-6, 10e-6))
    assert tile_used(double, X) == 64
    assert torch.equal(double(X), 2 * X)
    assert tile_used(double.using(by(32)), X) == 32


def test_a_winner_may_take_more_launches_than_the_default(clock, file):
    def parts(count, warps):
        return pt.Schedule(tile={"n": 8}, warps=warps, stages=1, split={"n": count})

    @pt.kernel("n -> ()", schedule=parts(9, 1), candidates=[parts(1, 1), parts(2, 1), parts(10, 1), parts(11, 2)])
    def total(x: pt.Tensor, y: pt.Tensor) -> None:
        acc = 0.0
        for n in pt.steps("n"):
            acc += pt.sum(x[n])
        y[()] = acc

    clock.cost = lambda schedule: 1 if schedule.warps > 1 else 10
    (result,) = pt.tune(total, X)
    assert (result.schedule, result.timed, result.rejected) == (parts(11, 2), 4, {})
    assert file.entries[0]["schedule"]["split"] == {"n": 11}
    file.forget()
    with observe() as launches:
        assert total(X) == X.sum()
    assert [each.reasons[-1] for each in launches] == [f"launch {i} of 2, with n split in 11" for i in (1, 2)]


def test_tuning_again_replaces_the_entry(clock, file):
    double = doubling()
    for best in (64, 128, 32):
        clock.cost = costs({best: 5})
        pt.tune(double, X)
        assert (len(file.entries), tile_used(double, X)) == (1, best)


@pytest.mark.parametrize(("cost", "noise"), [(9.9, [1]), (9.5, [0.9, 1, 1.1])], ids=["margin", "spread"])
def test_the_default_stays_within_the_noise(clock, file, cost, noise):
    clock.cost, clock.noise = costs({64: cost}), itertools.cycle(noise)
    (result,) = pt.tune(doubling([by(64)]), X)
    assert result.schedule == by(32)
    assert file.entries[0]["schedule"] is None


def test_one_slow_replay_does_not_hide_a_win():
    assert search.wins([9, 9, 9, 9, 9, 9, 30], [10, 10, 10, 10, 10, 10, 8])
    assert not search.wins([9, 9, 9, 9, 9, 30, 30], [10] * 7)


def test_neighbours_are_climbed(clock):
    double, clock.cost = doubling(None), costs({64: 8, 128: 6})
    (result,) = pt.tune(double, X)
    assert result.schedule.tile["n"] == tile_used(double, X) == 128


def test_a_kernel_that_opts_out_is_not_timed(clock, file):
    assert pt.tune(doubling(()), X) == pt.tune(doubling().using(by(32)), X) == []
    assert (clock.captured, file.path.exists()) == ([], False)


def test_a_faster_schedule_with_another_result_loses(clock, monkeypatch):
    kernel = pt.kernel("n -> n", schedule=by(32), candidates=[by(64), by(128)])

    def centre(x: pt.Tensor, y: pt.Tensor) -> None:
        n = pt.tile("n")
        if pt.tile_size("n") == 32:
            y[n] = x[n]
        elif pt.tile_size("n") == 64:
            y[n] = x[n] * 1.001
        else:  # the default has left the right answer in the half that this one skips
            y[n[:64]] = x[n[:64]]

    clock.cost = costs({64: 1, 128: 1})
    (result,) = pt.tune(kernel(centre), X)
    assert result.schedule == by(32) and all("fixes at 32" in result.rejected[by(size)] for size in (64, 128))
    monkeypatch.setattr("pantile.runtime.variants.suspects", lambda *_: frozenset())  # as if the compiler missed it
    (result,) = pt.tune(kernel(centre), X)
    assert (result.schedule, result.rejected) == (by(32), dict.fromkeys([by(64), by(128)], "gives another result"))


def test_rounding_is_allowed_and_no_more():
    x = torch.randn(4096, generator=torch.Generator().manual_seed(0))
    narrow = x.bfloat16()
    assert agree((narrow.view(torch.int16) + 1).view(torch.bfloat16), narrow, 2**-7)
    assert agree(x + 1e-5, x, 2**-14)
    assert not agree(x + 1e-3, x, 2**-14)
    x[:8], x[8] = -3e38, torch.nan
    assert agree(x, x, 2**-14)
    for place, value in ((9, 0.0), (9, torch.nan), (8, 0.0), (0, -torch.inf)):
        assert not agree(x.index_fill(0, torch.tensor(place), value), x, 2**-14)
    assert not agree(torch.tensor([2**40 + 1]), torch.tensor([2**40]), 2**-7)


def test_what_does_not_fit_never_reaches_the_gpu(clock, tmp_path, monkeypatch):
    def shaped(side, stages=1, k=16):
        return pt.Schedule(tile={"m": side, "n": 16, "k": k}, warps=1, stages=stages, loader=False)

    refusals = {shaped(16, 32, 128): "shared memory", shaped(32): "spills", shaped(48): "not 48", shaped(64): "C7510"}

    @pt.kernel("m k, k n -> m n", schedule=shaped(16), candidates=list(refusals))
    def product(a: pt.Tensor, b: pt.Tensor, c: pt.Tensor) -> None:
        m, n = pt.tile("m n")
        assert pt.tile_size("m") != 48, "not 48"
        acc = pt.zeros((m, n), pt.float32)
        for k in pt.steps("k"):
            acc = pt.dot(a[m, k], b[k, n], acc)
        c[m, n] = acc

    def build(*args, real=gpu.build):  # kernels that really spill take seconds to compile
        entry, lowered = real(*args), args[0]
        flaws = {32: {"spill_bytes": 8}, 64: {"notices": ("C7510",)}}.get(lowered.grid[0].tile, {})
        return entry._replace(binary=entry.binary._replace(resources=replace(entry.binary.resources, **flaws)))

    monkeypatch.setenv("PANTILE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(gpu, "build", build)
    a = torch.ones(16, 16, dtype=torch.bfloat16)
    (result,) = pt.tune(product, a, a)
    assert all(why in result.rejected[schedule] for schedule, why in refusals.items())
    assert {(schedule.tile["m"], schedule.stages) for schedule in clock.captured} == {(16, 1)}


def test_the_callers_tensors_are_never_written(clock):
    @pt.kernel("n, ()! -> n", schedule=by(32), candidates=[by(64)])
    def total(x: pt.Tensor, running: pt.Tensor, y: pt.Tensor) -> None:
        n = pt.tile("n")
        pt.atomic_add(running, (), pt.sum(x[n]))
        y[n] = x[n]

    clock.cost, running, out = costs({64: 5}), torch.tensor(1.0), torch.zeros(128)
    (result,) = pt.tune(total, X, running, out=out)
    assert (result.schedule, running.item(), out.count_nonzero().item()) == (by(64), 1, 0)
    for calls in (1, 2):
        total(X, running)
        assert running.item() == 1 + calls * 8128


def test_a_program_that_cannot_be_sent_is_compiled_here(tmp_path, monkeypatch):
    monkeypatch.setenv("PANTILE_CACHE_DIR", str(tmp_path))
    known = doubling().compile(pt.TensorSpec((128,), pt.float32))
    cache.clear()
    sent, kept, refused = (Compiled(known.program, known.schedule, known.target) for _ in range(3))
    pool = builders.Builders(2)
    try:
        assert pool.submit(sent).result() is None
        assert "lowered_program" not in vars(sent)
        cache.clear()
        refused.schedule = pt.Schedule(**{**known.schedule._given(), "cluster": {"no such dimension": 2}})
        assert "no such dimension" in pool.submit(refused).result()
        monkeypatch.setattr(known.program, "notes", [lambda: None])
        monkeypatch.setattr(builders, "_attempt", lambda compiled: known._entry)
        assert pool.submit(kept).result() is None
        assert "lowered_program" in vars(kept)
        (worker,) = pool._processes._workers
    finally:
        pool.close()
    assert sent.source == known.source
    assert worker._process.returncode is not None


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ((doubling(), X), RuntimeError, "timing needs a GPU, so x must be a PyTorch tensor on one, got one on cpu"),
        ((doubling(), np.ones(4, np.float32)), RuntimeError, "timing needs a GPU, so x must"),
        ((doubling(),), TypeError, "pass the tensors"),
        (("double", X), TypeError, "kernel must be"),
    ],
)
def test_refusals(file, arguments, error, words):
    with pytest.raises(error, match=words):
        pt.tune(*arguments)
    assert not file.path.exists()


def test_candidates_must_be_schedules(clock):
    with pytest.raises(TypeError, match="candidates must be a list of Schedules"):
        doubling(by(64))
    with pytest.raises(TypeError, match="each candidate must be a Schedule"):
        pt.tune(doubling(lambda call: [{"n": 64}]), X)


_SCRIPT = """
import sys, torch, pantile as pt
from pantile.runtime.inspection import observe

@pt.kernel("m k, k n -> m n", schedule=pt.Schedule(tile={"m": 64, "n": 32, "k": 32}, stages=2))
def matmul(a: pt.Tensor, b: pt.Tensor, c: pt.Tensor) -> None:
    m, n = pt.tile("m n")
    acc = pt.zeros((m, n), pt.float32)
    for k in pt.steps("k"):
        acc = pt.dot(a[m, k], b[k, n], acc)
    c[m, n] = acc

a = torch.randn(2048, 2048, dtype=torch.bfloat16, device="cuda")
if sys.argv[1:]:
    (result,) = pt.tune(matmul, a, a)
    assert result.seconds < 0.8 * result.default_seconds, result
with observe() as launches:
    torch.testing.assert_close(matmul(a, a), a @ a, rtol=0.02, atol=0.5)
print(launches[0].schedule)
"""


@pytest.mark.gpu
def test_a_script_tunes_and_the_next_process_gains(file, tmp_path):
    (tmp_path / "script.py").write_text(_SCRIPT)
    command = [sys.executable, os.fspath(tmp_path / "script.py")]
    first, second = (subprocess.run(command + more, capture_output=True, text=True) for more in (["tune"], []))
    assert first.returncode == 0, first.stderr
    assert second.stdout == first.stdout
