"""The benchmark of decoding, on a tiny model on the CPU."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from pantile.tools.bench import decoding, latency

SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
TINY = decoding.Decoding(1, (2,), 20, 3, SIZES | {"initializer_range": 0.2}, "cpu")


class Clock:
    """Each decoder takes a second longer than the one before. A replay must give what the first run gave."""

    seconds = 0

    def capture(self, jobs):
        assert torch.equal(jobs[0](), jobs[0]())
        self.seconds += 1
        return partial(float, self.seconds)

    def rest(self):
        pass


@pytest.fixture(autouse=True)
def no_inductor(monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))


def test_each_way_has_a_row_against_the_one_peer():
    rows = TINY.measure(2, Clock())
    assert [(row.operator, row.error, row.problems) for row in rows] == [
        ("PagedDecoder", None, {}),
        ("patch", None, {}),
    ]
    assert [(row.seconds, row.peers) for row in rows] == [(n / 3, {"transformers": 1.0}) for n in (1, 2)]
    weights = 4 * 32 * 32 + 3 * 32 * 48 + 64 * 32 + 3 * 32
    assert rows[0].bytes == 2 * (weights + 2 * 2 * 20 * 32)


def test_wrong_logits_are_a_failure_and_are_not_timed(monkeypatch):
    monkeypatch.setattr(decoding.ops, "paged_attention", lambda q, *_, **__: q)
    paged, patched = TINY.measure(2, Clock())
    assert "wrong result" in paged.error and paged.seconds is None and patched.error is None


def test_a_graph_that_keeps_to_its_first_tokens_is_refused(tape_clock, monkeypatch):
    def stuck(model, ids, context):
        steps = decoding._static(model, ids, context, compiled=False)
        return partial(lambda tokens: steps(), steps.args[0].clone())

    honest = partial(decoding._static, compiled=False)
    monkeypatch.setattr(decoding, "_DECODERS", {"PagedDecoder": stuck, "patch": honest, "transformers": stuck})
    refused, passed = replace(TINY, steps=1).measure(2, tape_clock)
    assert refused.error.startswith("refused (in a replay from other tokens") and refused.seconds is None
    assert (passed.error, passed.audits, list(passed.refused)) == (None, {"patch": "passed"}, ["transformers"])


@pytest.mark.slow
def test_every_implementation_passes_the_audit(tape_clock, monkeypatch):
    record = decoding.record
    monkeypatch.setattr(decoding, "record", lambda clock, steps, *rest: record(clock, clock.whole(steps, False), *rest))
    for row in TINY.measure(2, tape_clock):
        assert (row.problems, row.audits) == ({}, {row.operator: "passed", "transformers": "passed"})


@pytest.mark.slow
def test_first_token_in_new_processes():
    call = latency.first_token("PagedDecoder", TINY)
    assert call.case == "1 layers, first token after 20" and min(call.empty_cache, call.warm_cache) > 0
