"""AdamW for all of a model's parameters in one Pantile kernel, which takes them as lists.

It checks itself against `torch.optim.AdamW`, and on a GPU is timed against `fused=True`.

    python examples/adamw.py
"""

import torch

import pantile as pt
from pantile import testing

LR, BETAS, EPS, DECAY = 1e-3, (0.9, 0.999), 1e-8, 0.01


@pt.kernel("[n]!, [n], [n]!, [n]!, (): float32 ->")
def adamw(
    param: pt.Tensor,
    grad: pt.Tensor,
    mean: pt.Tensor,
    square: pt.Tensor,
    step: pt.Tensor,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    decay: float,
) -> None:
    n = pt.tile("n")  # of one parameter, whatever its shape
    p, g, t = param[n], grad[n], step[()]
    m = beta1 * mean[n] + (1 - beta1) * g
    v = beta2 * square[n] + (1 - beta2) * g * g
    update = lr / (1 - beta1**t) * m / (pt.sqrt(v) * pt.rsqrt(1 - beta2**t) + eps)
    param[n], mean[n], square[n] = p * (1 - lr * decay) - update, m, v


class AdamW:
    """The count of steps is on the device, so that a CUDA graph can capture `step`."""

    def __init__(self, params):
        self.params = list(params)
        self.means = [torch.zeros_like(p, dtype=torch.float32) for p in self.params]
        self.squares = [torch.zeros_like(mean) for mean in self.means]
        self.count = self.means[0].new_zeros(())

    @torch.no_grad()
    def step(self):
        self.count += 1
        grads = [p.grad for p in self.params]
        adamw(self.params, grads, self.means, self.squares, self.count, LR, *BETAS, EPS, DECAY)


def optimisers(shapes, device):
    """Ours and PyTorch's, each on its own copy of the same parameters and gradients."""
    ours = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    theirs = [p.detach().clone().requires_grad_() for p in ours]
    for p, twin in zip(ours, theirs):
        p.grad = twin.grad = torch.randn_like(p)
    return AdamW(ours), torch.optim.AdamW(theirs, LR, BETAS, EPS, DECAY, fused=True, capturable=device == "cuda")


def check(device):
    ours, theirs = optimisers([(300, 70), (70,), (), (0, 4), (3, 5, 7), (4099,)], device)
    for _ in range(5):
        ours.step()
        theirs.step()
    torch.testing.assert_close(ours.params, theirs.param_groups[0]["params"], rtol=1e-6, atol=1e-7)
    print("five steps agree with torch.optim.AdamW")


def benchmark():
    layer = [(3072, 768), (3072,), (768, 3072), (768,), (2304, 768), (2304,), (768, 768), *[(768,)] * 5]
    ours, theirs = optimisers([(50257, 768), *layer * 12], "cuda")  # GPT-2's
    for name, optimiser in {"Pantile": ours, "fused=True": theirs}.items():
        print(f"{name}: {testing.benchmark(optimiser.step).seconds * 1e6:.0f} µs")


if __name__ == "__main__":
    check("cuda" if torch.cuda.is_available() else "cpu")
    if torch.cuda.is_available():
        benchmark()
