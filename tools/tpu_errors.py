"""Prints each TPU operator's error against float64 beside the GPU lowering's, on the same inputs.

    python tools/tpu_errors.py            # also rewrites the table in docs/jax.md
    python tools/tpu_errors.py matmul gla

Both run on the CPU: one in Pallas's TPU interpret mode, and the other in the simulator of sm_90a. It needs JAX and
PyTorch.
"""

import re
import sys
from dataclasses import replace
from pathlib import Path

import pantile as pt
from pantile.ops._registry import entries
from pantile.testing import accuracy, data

PAGE = Path(__file__).parent.parent / "docs" / "jax.md"
HEADINGS = ["Operator", "Case", "Output, TPU", "Output, GPU", "Gradients, TPU", "Gradients, GPU"]
TARGETS = ("tpu_v5e", "sm_90a")
SIZES = {
    **dict.fromkeys(("add", "sum", "softmax", "rms_norm", "add_rms_norm", "layer_norm"), (40, 1000)),
    **dict.fromkeys(("silu_mul", "gelu_mul"), (40, 1000)),
    **dict.fromkeys(("matmul", "linear"), (136, 264)),
    "attention": (1, 200),
    **dict.fromkeys(("gla", "simple_gla"), (1, 100)),
}


def errors(entry, case):
    """For each target, the largest relative error among the outputs, and among the gradients."""
    tensors, given = data.make_inputs(case, "cpu"), []

    def gradients(outputs):
        given[:] = given or accuracy.output_gradients(outputs)
        return given

    found = []
    for target in TARGETS:
        with pt.simulate(target):
            found.append(accuracy.evaluate(entry.function, tensors, case.options, gradients))
    wide = {name: x.double() if data.is_float(x) else x for name, x in tensors.items()}
    exact = accuracy.evaluate(entry.baseline, wide, case.options, gradients)
    for kind in ("output", "gradient"):
        for results in found:
            pairs = [(results[name].double(), y) for name, y in exact.items() if name.startswith(kind)]
            yield max(float((got - y).norm() / y.norm()) for got, y in pairs)


def main(names):
    lines = [f"| {' | '.join(row)} |\n" for row in (HEADINGS, ["---"] * len(HEADINGS))]
    sys.stdout.writelines(lines)
    for entry in entries(names or SIZES):
        for dtype in (pt.bfloat16, pt.float32):
            case = replace(entry.shaped(*SIZES[entry.name]), dtype=dtype)
            figures = list(errors(entry, case))
            cells = [f"{x:.2e}" if x else "0" for x in figures]
            for place in (0, 2):
                if float(cells[place]) > float(cells[place + 1]):
                    cells[place] = f"**{cells[place]}**"
            lines.append(f"| `{entry.name}` | {case.name.split(',')[0]}, {dtype} | {' | '.join(cells)} |\n")
            sys.stdout.write(lines[-1])
            sys.stdout.flush()
    if not names:
        PAGE.write_text(re.sub(r"\| Operator \| Case \|.*\n(\|.*\n)*", "".join(lines), PAGE.read_text()))


if __name__ == "__main__":
    main(sys.argv[1:])
