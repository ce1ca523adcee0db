"""What the benchmarks' baselines share."""

import sys
from types import SimpleNamespace

import pytest

from pantile.ops import _peers
from pantile.ops._registry import entries

torch = pytest.importorskip("torch")


def test_a_captured_call_gets_its_last_read_again(monkeypatch):
    stock = torch.Tensor.item
    read = _peers.capturable(lambda x: x.item(), (torch.Tensor, "item"))
    for capturing, given, expected in ((False, 1, 1), (False, 2, 2), (True, 3, 2)):
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda capturing=capturing: capturing)
        assert read(torch.tensor(given)) == expected
    assert torch.Tensor.item is stock


def test_liger_is_imported_when_its_baseline_is_built_and_gets_its_own_arguments(monkeypatch):
    build, name = entries(["layer_norm"])[0].peers["Liger"], "liger_kernel.ops.layer_norm"
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ImportError):
        build()
    function = SimpleNamespace(apply=lambda *arguments: arguments)
    monkeypatch.setitem(sys.modules, name, SimpleNamespace(LigerLayerNormFunction=function))
    assert build()(bias="b", x="x", weight="w") == ("x", "w", "b", 1e-5)
