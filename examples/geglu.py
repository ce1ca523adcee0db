"""Fused GEGLU, y = gelu(x @ Wg.T) * (x @ Wu.T), in one Pantile kernel.

On a CPU it checks small sizes in the simulator. On a GPU it checks the real size, tunes it, and times PyTorch too.

    python examples/geglu.py
    pantile profile examples/geglu.py:geglu 8192x4096 14336x4096 14336x4096 --peer formula
"""

import torch
import torch.nn.functional as F

import pantile as pt
from pantile import testing

M, N, K = 8192, 14336, 4096


def formula(x, wg, wu):
    return F.gelu(x @ wg.T) * (x @ wu.T)


def gelu(x: pt.Tile) -> pt.Tile:
    return 0.5 * x * (1 + pt.erf(x * 0.5**0.5))  # the exact form, as F.gelu


@pt.kernel("m k, n k, n k -> m n")
def geglu(x: pt.Tensor, wg: pt.Tensor, wu: pt.Tensor, y: pt.Tensor) -> None:
    m, n = pt.tile("m n")
    gate, up = pt.zeros((m, n), pt.float32), pt.zeros((m, n), pt.float32)
    for k in pt.steps("k"):
        rows = x[m, k]  # loaded once, for both GEMMs
        gate = pt.dot(rows, wg[n, k].T, gate)
        up = pt.dot(rows, wu[n, k].T, up)
    y[m, n] = gelu(gate) * up


def inputs(m, n, k, device="cpu"):
    torch.manual_seed(0)
    x, wg, wu = (torch.randn(rows, k, device=device) for rows in (m, n, n))
    return [t.bfloat16() for t in (x, wg / k**0.5, wu / k**0.5)]


def on_cpu():
    """A small call would get small tiles, so it is given the schedule of the real one."""
    real = geglu.compile(*(pt.TensorSpec((rows, K), pt.bfloat16) for rows in (M, N, N)), target="sm_90a")
    print(real.schedule, real.resources, sep="\n")
    with pt.simulate("sm_90a"):
        for size in ((264, 136, 328), (129, 77, 67)):
            print(size, *testing.check(geglu.using(real.schedule), formula, *inputs(*size)))


def on_gpu():
    tensors = inputs(M, N, K, "cuda")
    for result in pt.tune(geglu, *tensors):  # stored, and used by every later call
        print(result.schedule)
    print(*testing.check(geglu, formula, *tensors))
    ours = testing.benchmark(geglu, *tensors).seconds
    print(f"Pantile: {ours * 1e6:.0f} µs, {4 * M * N * K / ours / 1e12:.0f} TFLOP/s")
    peers = {"torch.compile": torch.compile(formula, mode="max-autotune-no-cudagraphs"), "PyTorch": formula}
    for name, peer in peers.items():
        peer(*tensors)  # compiles before it is timed
        theirs = testing.benchmark(peer, *tensors).seconds
        print(f"{name}: {theirs * 1e6:.0f} µs, a ratio of {theirs / ours:.2f}")


if __name__ == "__main__":
    on_gpu() if torch.cuda.is_available() else on_cpu()
