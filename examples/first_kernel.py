"""Write a kernel, run it on the CPU, simulate its GPU code, and compile it. No GPU is needed."""

import numpy as np

import pantile as pt
from pantile.testing import check


@pt.kernel("m k, k n, n -> m n")
def linear_relu(x: pt.Tensor, weight: pt.Tensor, bias: pt.Tensor, y: pt.Tensor) -> None:
    m, n = pt.tile("m n")  # this program's rows and columns; edges need no masks
    acc = pt.zeros((m, n), pt.float32)
    for k in pt.steps("k"):  # the compiler pipelines this loop's loads
        acc = pt.dot(x[m, k], weight[k, n], acc)
    y[m, n] = pt.maximum(acc + bias[n], 0)


def reference(x, weight, bias):
    return np.maximum(x @ weight + bias, 0)


rng = np.random.default_rng(0)
inputs = [rng.standard_normal(shape).astype(np.float16) for shape in [(100, 200), (200, 136), (136,)]]

# NumPy arrays and CPU tensors run in the interpreter. Tensors on a GPU run there.
print("interpreter:", *check(linear_relu, reference, *inputs))

# A schedule changes how the kernel meets the hardware, and never its result beyond rounding.
tuned = linear_relu.using(pt.Schedule(tile={"m": 128, "n": 128, "k": 64}, stages=3))
with pt.simulate("sm_90a"):
    print("simulator:  ", *check(tuned, reference, *inputs))

square, row = pt.TensorSpec((4096, 4096), pt.float16), pt.TensorSpec((4096,), pt.float16)
built = tuned.compile(square, square, row, target="sm_90a")
print("compiled:   ", built.resources)
