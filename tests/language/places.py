"""Runs a kernel on NumPy arrays in the interpreter, in the simulator, or on a GPU."""

import numpy as np
import pytest

import pantile as pt

EVERYWHERE = ["cpu", "sm_90a", "gfx942", pytest.param("cuda", marks=pytest.mark.gpu)]


def run(place, kernel, *arguments, **constants):
    if place == "cpu":
        return kernel(*arguments, **constants)
    if place != "cuda":
        with pt.simulate(place):
            return kernel(*arguments, **constants)
    import torch

    def to_gpu(x):
        return torch.from_numpy(x.view(f"i{x.itemsize}")).cuda().view(getattr(torch, x.dtype.name))

    def to_host(x):
        return x.view(getattr(torch, f"int{8 * x.itemsize}")).cpu().numpy().view(str(x.dtype).removeprefix("torch."))

    made = kernel(*(to_gpu(x) if isinstance(x, np.ndarray) else x for x in arguments), **constants)
    return tuple(map(to_host, made)) if isinstance(made, tuple) else to_host(made)
