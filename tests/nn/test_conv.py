"""`Conv2d` in place of PyTorch's, alone and in ResNet-18."""

import copy
from collections import OrderedDict

import pytest
import torch

from pantile import nn
from pantile.testing import assert_close

DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def results(module, x, loss=None):
    """The output, and then the gradients of the input and of every parameter."""
    x = x.detach().requires_grad_()
    y = module(x)
    total = loss(y) if loss else (y * torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(y))
    return y.detach(), *torch.autograd.grad(total.sum(), [x, *module.parameters()])


def exactly(module, x, loss=None):
    return results(copy.deepcopy(module).double(), x.double(), loss)


@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 3, "stride": (2, 1), "padding": 1, "bias": False},
        {"kernel_size": (2, 3), "padding": "same", "dilation": (1, 2), "padding_mode": "reflect"},
        {"kernel_size": 3, "padding": (2, 1), "groups": 2, "padding_mode": "circular"},
        {"kernel_size": 2, "padding": 1, "groups": 4, "padding_mode": "replicate"},
    ],
    ids=lambda options: options.get("padding_mode", "zeros"),
)
def test_it_takes_the_place_of_pytorchs(options):
    torch.manual_seed(0)
    stock, ours = torch.nn.Conv2d(4, 8, **options), nn.Conv2d(4, 8, **options)
    ours.load_state_dict(stock.state_dict())
    for x in (torch.randn(2, 4, 6, 7), torch.randn(4, 6, 7)):
        assert_close(results(ours, x), exactly(stock, x), baseline=results(stock, x))


@DEVICES
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=["first", "last"])
def test_autocast(device, layout):
    torch.manual_seed(0)
    stock, ours = (kind(16, 8, 3, padding=1).to(device, memory_format=layout) for kind in (torch.nn.Conv2d, nn.Conv2d))
    ours.load_state_dict(stock.state_dict())
    x = torch.randn(2, 16, 5, 6, device=device)
    with torch.autocast(device, torch.bfloat16):
        found, plain = results(ours, x), results(stock, x)
    assert [each.dtype for each in found] == [torch.bfloat16] + [torch.float32] * 3
    assert found[0].stride() == plain[0].stride()
    assert_close(found, exactly(stock, x), baseline=plain)


class Block(torch.nn.Module):
    def __init__(self, layers, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.bn1 = layers.Conv2d(inputs, outputs, 3, stride, 1, bias=False), torch.nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = layers.Conv2d(outputs, outputs, 3, 1, 1, bias=False), torch.nn.BatchNorm2d(outputs)
        self.downsample = torch.nn.Sequential()
        if stride > 1:
            self.downsample.extend([layers.Conv2d(inputs, outputs, 1, 2, bias=False), torch.nn.BatchNorm2d(outputs)])

    def forward(self, x):
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_())) + self.downsample(x)).relu_()


def resnet18(layers):
    """With timm's names. `layers` is the package that its convolutions and classifier come from."""
    parts = OrderedDict(conv1=layers.Conv2d(3, 64, 7, 2, 3, bias=False), bn1=torch.nn.BatchNorm2d(64))
    parts.update(act=torch.nn.ReLU(inplace=True), maxpool=torch.nn.MaxPool2d(3, 2, 1))
    for number, width in enumerate((64, 128, 256, 512), 1):
        blocks = Block(layers, max(width // 2, 64), width), Block(layers, width, width)
        parts[f"layer{number}"] = torch.nn.Sequential(*blocks)
    parts.update(pool=torch.nn.AdaptiveAvgPool2d(1), flatten=torch.nn.Flatten(), fc=layers.Linear(512, 1000))
    return torch.nn.Sequential(parts)


def compare_networks(state, x):
    """Gives our results and the stock model's, after holding the logits and each gradient to the accuracy rule."""
    stock, ours = resnet18(torch.nn), resnet18(nn)
    for model in (stock, ours):
        model.load_state_dict(state, strict=True)
        model.eval().to(x.device, x.dtype, memory_format=torch.channels_last)

    def loss(logits):
        return torch.nn.functional.cross_entropy(logits.double(), torch.arange(len(x), device=x.device))

    found, plain = results(ours, x, loss), results(stock, x, loss)
    assert len(found) == 64
    assert_close(found, exactly(stock, x, loss), baseline=plain)
    return found, plain


@pytest.mark.slow
def test_pretrained_resnet18_gives_the_stock_logits_and_gradients():
    hub, safetensors = pytest.importorskip("huggingface_hub"), pytest.importorskip("safetensors.torch")
    state = safetensors.load_file(hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    torch.manual_seed(0)
    found, plain = compare_networks(state, torch.randn(2, 3, 224, 224))
    assert found[0].topk(5).indices.tolist() == plain[0].topk(5).indices.tolist()


@pytest.mark.gpu
def test_resnet18_in_bfloat16():
    torch.manual_seed(0)
    x = torch.randn(8, 3, 128, 128).to("cuda", torch.bfloat16, memory_format=torch.channels_last)
    compare_networks(resnet18(torch.nn).state_dict(), x)
