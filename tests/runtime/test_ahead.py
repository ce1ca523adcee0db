"""Compiling ahead of need changes when a kernel is compiled, and never which one runs."""

import os
import signal
import sys
from concurrent.futures import Future
from functools import partial

import pytest
import torch
from tests.frameworks.test_operator_frameworks import gpu  # noqa: F401
from tests.integrations.test_decoder import prefill, tiny

import pantile as pt
from model_sweep import building
from pantile import ops
from pantile.backends import codegen
from pantile.compiler.scheduler import Pending
from pantile.compiler.scheduler.ranking import Ranker
from pantile.frameworks.torch.rehearsal import Rehearsal
from pantile.language.context import setting
from pantile.runtime import ahead, cache, compiled, variants, workers
from pantile.runtime.inspection import forget_plans, observe, record_call
from pantile.runtime.lengths import Lengths
from pantile.runtime.recorder import Guessing, guessing
from pantile.targets import find

TARGET = find("sm_90a")


def product(**schedule):
    @pt.kernel("m k, k n -> m n", schedule=pt.Schedule(**schedule))
    def gemm(a, b, c):
        m, n = pt.tile("m n")
        acc = pt.zeros((m, n), pt.float32)
        for k in pt.steps("k"):
            acc = pt.dot(a[m, k], b[k, n], acc)
        c[m, n] = acc

    return gemm


def kernel_of(function, rows):
    specs = pt.TensorSpec((rows, 512), pt.bfloat16), pt.TensorSpec((512, 1024), pt.bfloat16)
    first = record_call(function, specs, {}, TARGET, False).steps[0].kernel
    return first._whole or first


@pytest.fixture
def pool(monkeypatch, tmp_path):
    monkeypatch.setenv("PANTILE_COMPILE_JOBS", "1")
    monkeypatch.setenv("PANTILE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(workers, "_own", {})
    started, spawn = [], workers._spawn
    monkeypatch.setattr(workers, "_spawn", lambda *arguments: started.append(spawn(*arguments)) or started[-1])
    yield started
    for process in (each for each in started if each.poll() is None):
        os.killpg(process.pid, signal.SIGKILL)


SMALL = {"tile": {"m": 64, "n": 16, "k": 64}, "warps": 4, "stages": 2}


def check_rankings(monkeypatch):
    here, there, lengths = product(), product(), (5, 70, 700)
    with setting(guessing, Guessing()):
        expected = [(kernel.schedule, kernel.reasons) for kernel in map(partial(kernel_of, here), lengths)]
        kernel_of(there, 4000)
    monkeypatch.setattr(Ranker, "rankings", lambda *arguments: pytest.fail("ranked here"))
    with setting(guessing, Guessing(partial(workers.workers().submit, TARGET))):
        for rows, each in zip(lengths, expected, strict=True):
            with pytest.raises(Pending) as pending:
                kernel_of(there, rows)
            pending.value.job.result(60)
            assert ((kernel := kernel_of(there, rows)).schedule, kernel.reasons) == each


def test_a_worker_makes_the_code_and_the_choices_that_this_process_would(pool, monkeypatch):
    kernel = kernel_of(product(**SMALL, split={"k": 16}), 64)
    assert ahead.is_missing(kernel) and len(kernel.launches) == 2
    ahead.hand_over([kernel])
    kernel._job.result(60)
    expected = [codegen.build(codegen.emit(each.lowered_program, TARGET), TARGET).image for each in kernel.launches]
    monkeypatch.setattr(codegen, "build", lambda *arguments: pytest.fail("compiled again"))
    assert [compiled.machine_code(each).binary.image for each in kernel.launches] == expected
    check_rankings(monkeypatch)
    workers.workers()._parent.shutdown(2)  # as when this process ends
    assert pool[0].wait(10) == 0


@pytest.mark.parametrize("executable", ["", "/bin/false"])
def test_without_workers_the_caller_compiles(pool, monkeypatch, executable):
    monkeypatch.setattr(sys, "executable", executable)
    ahead.hand_over([kernel := kernel_of(product(**SMALL), 64)])
    assert kernel.resources.registers and len(cache.entries()) == 1


def test_no_worker_starts_for_a_cache_that_stores_nothing(pool, monkeypatch):
    monkeypatch.setenv("PANTILE_CACHE_SIZE", "0")
    ahead.hand_over([kernel_of(product(**SMALL), 64)])
    assert not pool


def test_what_this_process_is_building_is_not_handed_over(pool):
    kernel = kernel_of(product(**SMALL), 64)
    assert kernel.lowered
    ahead.hand_over([kernel])
    assert kernel._job is None and not pool


def test_the_number_of_workers(monkeypatch):
    monkeypatch.setenv("PANTILE_COMPILE_JOBS", "many")
    with pytest.raises(ValueError, match="PANTILE_COMPILE_JOBS must be a number"):
        workers.count()
    monkeypatch.delenv("PANTILE_COMPILE_JOBS")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(32))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    monkeypatch.setattr(workers, "_quota", lambda: 64)
    assert workers.count() == 3
    monkeypatch.setattr(workers, "_quota", lambda: 16)
    assert workers.count() == 1


@pytest.mark.parametrize("refused", [False, True])
def test_a_guess_never_changes_a_choice(monkeypatch, refused):
    plain, guessed = product(), product()
    with setting(guessing, Guessing()):
        first = kernel_of(guessed, 700).schedule
    monkeypatch.setattr(variants._Trials, "flaw", lambda _, x: (8, "spills") if refused and x == first else None)
    expected = kernel_of(plain, 700).schedule
    if not refused:
        monkeypatch.setattr(Ranker, "rankings", lambda *arguments: pytest.fail("ranked again"))
    assert kernel_of(guessed, 700).schedule == expected and (expected != first) == refused


def test_the_lengths_to_come():
    def call(rows, width=4096):
        return 2, rows, 64, 64 * rows, 64, 1, width, 64, 64, 1

    lengths = Lengths(2)
    assert all(lengths.around(each) is None for each in (call(100), call(1), call(100, 1024)))
    assert lengths.suspected(call(128)) is None and next(lengths.suspected(call(100))) == call(128)
    first = [*lengths.around(call(300))]
    assert first[0] == call(512) and all(call(rows) in first for rows in (8, 72, 304, 496))
    lengths.tried.update(first)
    assert sorted(each[1] for each in lengths.around(call(600))) == [*range(544, 1025, 32)]


def test_other_lengths_are_handed_over_while_a_call_waits(monkeypatch):
    submitted, kernel, lengths = [], product(), Lengths(1)

    def submit(_, target, function, *arguments):
        if function is ahead._build:
            submitted.append(arguments[1])
        return Future()  # never started

    def record(numbers):
        specs = pt.TensorSpec((numbers[0], 512), pt.bfloat16), pt.TensorSpec((512, 1024), pt.bfloat16)
        return record_call(kernel, specs, {}, TARGET, False)

    monkeypatch.setattr(workers.Workers, "submit", submit)
    monkeypatch.setattr(workers.workers(), "is_ready", True)
    monkeypatch.setattr(ahead, "is_missing", lambda kernel: True)
    monkeypatch.setattr(variants._Trials, "flaw", lambda *arguments: None)
    ahead.while_waiting(record, [16], lengths)
    assert not submitted
    ahead.while_waiting(record, [100], lengths)
    assert len(set(submitted)) == len(submitted) > 1
    assert {kernel_of(kernel, rows).schedule for rows in (8, 40, 104, 128)} <= set(submitted)


@pytest.fixture
def handed(gpu, monkeypatch):  # noqa: F811
    """The kernels that go to the workers before anything is launched."""
    monkeypatch.setenv("PANTILE_COMPILE_JOBS", "1")
    monkeypatch.setattr("pantile.backends.interpreter.run", lambda *arguments: None)
    monkeypatch.setattr(workers.Workers, "wake", lambda *arguments: None)
    monkeypatch.setattr(ahead, "is_missing", lambda kernel: not gpu.streams)
    monkeypatch.setattr(ahead, "while_waiting", lambda *arguments: None)
    monkeypatch.setattr(ahead, "hand_over", (kernels := set()).update)
    yield kernels
    forget_plans()


def test_a_decoder_hands_over_every_kernel_before_its_first_launch(handed):
    decoder, at = pt.PagedDecoder(tiny().bfloat16(), 4), torch.arange(4)
    with observe() as launches:
        token = ops.sample(prefill(decoder, torch.arange(20)), temperature=0.0, seed=at[:1])
        decoder(token, at[:1] + 20, at[:1] + 20, at[None, :3], at[:1] + 21)
    assert len(launches) > 30 and {each._whole or each for each in launches} <= handed


def test_so_does_a_patched_model_unless_a_hook_would_see_it(handed):
    body, hooked, ids, seen = tiny().model.bfloat16(), tiny().model.bfloat16(), torch.arange(20)[None], []
    pt.patch(body), pt.patch(hooked)
    hooked.layers[1].register_forward_hook(lambda *arguments: seen.append(1))
    with torch.no_grad():
        with observe() as launches:
            cache = body(ids, torch.ones_like(ids)).past_key_values
            body(ids[:, :1], None, None, cache)
        hooked(ids)
    assert len(launches) > 40 and {each._whole or each for each in launches} <= handed
    assert seen == [1] and cache.get_seq_length() == 21


@torch.no_grad()
@pytest.mark.parametrize(("family", "is_rehearsed"), [("gpt2", True), ("recurrent_gemma", False)])
def test_any_family_is_rehearsed_unless_it_keeps_state_in_its_modules(family, is_rehearsed, handed, monkeypatch):
    body, called, call = building.tiny(family).base_model, set(), Rehearsal.call
    monkeypatch.setattr(Rehearsal, "call", lambda *given: called.add(given[1].name) or call(*given))
    pt.patch(body)
    body(torch.arange(20)[None])
    assert ("attention" in called) == is_rehearsed


@pytest.mark.gpu
def test_workers_leave_the_bits_as_they_are(pool, monkeypatch):
    x, weight = (torch.randn(rows, 320, dtype=torch.float16, device="cuda") for rows in (500, 1280))
    kernel, lengths = product(), (500, 77, 301, 20, 150)
    monkeypatch.setenv("PANTILE_COMPILE_JOBS", "4")
    found = [kernel(x[:rows], weight.T) for rows in lengths]
    assert pool
    monkeypatch.setenv("PANTILE_COMPILE_JOBS", "0")
    monkeypatch.setenv("PANTILE_CACHE_DIR", str(cache.directory() / "another"))
    kernel = product()
    assert all(torch.equal(kernel(x[:rows], weight.T), y) for rows, y in zip(lengths, found, strict=True))
