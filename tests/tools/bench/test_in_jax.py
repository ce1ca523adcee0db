"""The benchmark under JAX, on CPU arrays."""

import json
from types import SimpleNamespace

import jax
import pytest

from pantile.bench.results import Report, Row
from pantile.ops._registry import Benchmark, Case
from pantile.runtime.inspection import observe
from pantile.tools.bench import in_jax
from pantile.tools.bench.run import Run
from pantile.tools.bench.selection import select_for_jax

CASE = Case("tiny", dict.fromkeys("qkv", (1, 8, 2, 16)), {"causal": True})


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    for name, value in {"CALLS": 2, "LAP_SECONDS": 1e-9, "REST": 0}.items():
        monkeypatch.setattr(in_jax, name, value)


def tiny(backward=False):
    usual = select_for_jax(["attention"])[0]
    return SimpleNamespace(**vars(usual), entry=usual.entry, benchmark=Benchmark(CASE, 1, 1, backward))


def plain(q, k, v, causal):
    return jax.nn.dot_product_attention(q, k, v, is_causal=causal)


def test_every_implementation_makes_every_call(monkeypatch):
    monkeypatch.setattr(in_jax, "_cudnn", plain)
    row = Row("attention", "tiny", "", "compute", 1, 1)
    laps = in_jax.prepare(tiny(backward=True), "cpu", row)
    assert (row.error, row.problems) == (None, {})
    launched = {}
    for name, lap in laps.items():
        with observe() as launches:
            lap()
        launched[name] = sorted(kernel.name for kernel in launches)
    assert launched[in_jax.OURS] == launched[in_jax.PYTORCH] != launched[in_jax.CUDNN] == []


@pytest.mark.parametrize(
    ("peer", "problem"), [(None, "failed"), (lambda *, causal, **x: plain(**x, causal=False), "dis")]
)
def test_a_peer_that_fails_or_disagrees_is_reported(peer, problem, monkeypatch):
    monkeypatch.setattr(in_jax, "_cudnn", peer or in_jax._cudnn)  # a CPU has no cuDNN
    report = Report({})
    list(Run([], device="cpu", jax=[tiny()]).steps(report, None))
    first, second = json.loads(json.dumps(report.to_json()))["rows"]
    assert (first["group"], first["fastest_peer"], first["problems"]) == ("JAX against PyTorch", in_jax.PYTORCH, {})
    assert (second["ratio"], second["problems"][in_jax.CUDNN][: len(problem)]) == (None, problem)
    assert not report.failed


def test_the_cases():
    assert len(select_for_jax()) == 17
    with pytest.raises(ValueError, match="under JAX, operator must be one of"):
        select_for_jax(["rope"])
