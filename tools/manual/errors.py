"""Each operator's errors against float64, beside those of plain PyTorch on the same inputs."""

import math
from dataclasses import replace

import ml_dtypes
import numpy as np

import pantile as pt
from pantile.ir import dtypes
from pantile.testing import accuracy, data

_ROWS = ("add", "sum", "softmax", "rms_norm", "add_rms_norm", "layer_norm", "silu_mul", "gelu_mul", "quantize")
_SIZES = {
    **dict.fromkeys((*_ROWS, "cross_entropy"), (32, 4096)),
    **dict.fromkeys(("matmul", "linear"), (128, 256)),
    **dict.fromkeys(("grouped_matmul", "moe"), (64, 128)),
    **dict.fromkeys(("rope", "route"), (32, 128)),
    "int4_linear": (16, 512),
    "scaled_matmul": (64, 512),
}
"""Arguments of `Entry.shaped`, for the operators whose first quick case has too few elements to speak for them."""
_FROZEN = {"int4_linear": ("scales",)}
"""Floating inputs that must require no gradient. Their cases ask for none at all, though the other inputs have one."""


def cases(entry):
    """One call in bfloat16 and in float32, or as it is if its operands have 8 bits. Draws and ids have no error."""
    if entry.draws or entry.name == "index_top_k":
        return []
    case = entry.shaped(*_SIZES[entry.name]) if entry.name in _SIZES else next(x for x in entry.cases if x.quick)
    return [case] if case.dtype.bytes == 1 else [replace(case, dtype=dtype) for dtype in (pt.bfloat16, pt.float32)]


def distances(actual, exact, unit):
    """The largest absolute error, the relative error in norm, and the largest error in ULPs of the dtype `unit`.

    An element's ULP is the unit's spacing at the true value, or at the root mean square of all of them if that is
    greater. Where the true value is not finite the two must agree, which the accuracy rule sees to.
    """
    finite = np.isfinite(exact)
    truth, gap = exact[finite], abs(actual[finite] - exact[finite])
    if not gap.any():
        return {"absolute": 0.0, "relative": 0.0, "ulps": 0.0}
    info, norm = ml_dtypes.finfo(unit.numpy), float(np.linalg.norm(truth))
    size = np.maximum(abs(truth), max(norm / math.sqrt(truth.size), float(info.smallest_normal)))
    spacing = np.ldexp(float(info.eps), np.frexp(size)[1] - 1)
    return {
        "absolute": float(gap.max()),
        "relative": float(np.linalg.norm(gap)) / norm if norm else math.inf,
        "ulps": float((gap / spacing).max()),
    }


def _unit(result, case):
    """A float32 result of a 16-bit call, such as a loss, counts in the call's dtype, and `q * scale` in that of q."""
    own = dtypes.BY_NAME[data.dtype_name(result)]
    return case.options.get("dtype") or (case.dtype if case.dtype.bytes == 2 and own.bytes > 2 else own)


def measure(entry, case, machine):
    """A record for each floating output and gradient. A result outside the accuracy rule raises ArithmeticError."""
    tensors, given, frozen = data.make_inputs(case, machine.device), [], _FROZEN.get(entry.name, ())

    def incoming(outputs):
        given[:] = given or accuracy.output_gradients(outputs)
        return given

    def run(function, convert):
        inputs = {name: convert(x) for name, x in tensors.items()}
        options = {**case.options, **{name: inputs.pop(name) for name in frozen}}
        results = accuracy.evaluate(function, inputs, options, incoming if case.gradients or frozen else None)
        return entry.decode(results, case.options)

    with machine.running():
        ours = run(entry.function, data.clone)
    plain = run(entry.baseline, data.clone)
    exact = run(entry.baseline, lambda x: x.double() if data.is_float(x) else x.clone())
    for name, result in ours.items():
        if not (held := accuracy.compare(name, result, exact[name], plain[name])).passed:
            raise ArithmeticError(f"{entry.name} {case.name} {case.dtype} is outside the accuracy rule: {held}")
        if data.is_float(result):
            unit, (truth, *both) = _unit(result, case), (x[name].double().cpu().numpy() for x in (exact, ours, plain))
            found = [{key: float(f"{x:.4g}") for key, x in distances(y, truth, unit).items()} for y in both]
            call = {"operator": entry.name, "case": case.name, "dtype": case.dtype.name}
            yield {**call, "result": name, "unit": unit.name, "pantile": found[0], "pytorch": found[1]}
