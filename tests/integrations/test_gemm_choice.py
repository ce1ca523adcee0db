"""Plain linears stay with PyTorch on a chip where Pantile's GEMM has not been measured."""

import types

import pytest
import torch

import pantile
from model_sweep.building import tiny
from model_sweep.coverage import Trace
from pantile.integrations import gemms

IDS = torch.tensor([[3, 4, 5]])
CHIPS = {"H200": (9, 0, None), "A100": (8, 0, None), "B200": (10, 0, None), "MI250X": (9, 0, "6.4")}


def pretend(monkeypatch, name):
    """Only the choice of a GEMM takes the CPU for that GPU."""
    major, minor, hip = CHIPS[name]
    cuda = types.SimpleNamespace(
        get_device_properties=lambda _: types.SimpleNamespace(name=name, major=major, minor=minor)
    )
    monkeypatch.setattr(gemms, "torch", types.SimpleNamespace(cuda=cuda, version=types.SimpleNamespace(hip=hip)))
    monkeypatch.setattr(gemms, "_unmeasured", {})
    monkeypatch.setattr(gemms, "_gpu", lambda x: 0)


def operators(model):
    with Trace() as trace:
        model(IDS, labels=IDS)
    return trace.operators()


@pytest.mark.parametrize("chip", CHIPS)
def test_the_report_says_why(chip, monkeypatch):
    pretend(monkeypatch, chip)
    report = pantile.patch(tiny("gpt2", device="meta"))
    for name in ("lm_head", "transformer.h.0.attn.c_attn", "transformer.h.0.mlp"):
        assert name in report.replaced if chip == "H200" else report.left[name].endswith(f"vendor's on {chip}")
    assert report.replaced["transformer.ln_f"] == "layer_norm"


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("patched_there", [False, True])
def test_the_choice_follows_a_model_that_moves(family, patched_there, monkeypatch):
    model = tiny(family)
    expected = model(IDS).logits
    with monkeypatch.context() as there:
        if patched_there:
            pretend(there, "A100")
        pantile.patch(model)
    on_the_cpu = operators(model)
    pretend(monkeypatch, "A100")
    assert on_the_cpu - operators(model) == {"linear"}
    torch.testing.assert_close(model(IDS).logits, expected)


@pytest.mark.gpu
def test_this_gpu():
    model = torch.nn.Linear(8, 8).cuda()
    is_hopper = torch.cuda.get_device_capability() == (9, 0) and not torch.version.hip
    assert bool(pantile.patch(model).replaced) == is_hopper
    x = torch.ones(2, 8, device="cuda")
    torch.testing.assert_close(torch.compile(model, fullgraph=True, backend="eager")(x), model(x))
