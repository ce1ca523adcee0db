"""What the benchmarks' baselines share."""

import pytest

from pantile.ops import _peers

torch = pytest.importorskip("torch")


def test_a_captured_call_gets_its_last_read_again(monkeypatch):
    stock = torch.Tensor.item
    read = _peers.capturable(lambda x: x.item(), (torch.Tensor, "item"))
    for capturing, given, expected in ((False, 1, 1), (False, 2, 2), (True, 3, 2)):
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda capturing=capturing: capturing)
        assert read(torch.tensor(given)) == expected
    assert torch.Tensor.item is stock
