"""Fits checks and benchmarks into the GPU memory that is free, which other programs may be sharing."""

from __future__ import annotations

import importlib.util
import re

from pantile.testing import data

DOES_NOT_FIT = "it does not fit in the GPU's free memory"

_SHARE = 6 << 30  # for one process: all but the largest checks fit
_CONTEXT = 1 << 30  # what a process takes beside PyTorch's tensors
_EXHAUSTED = re.compile(r"out.of.memory|ALLOC(ATION)?_FAILED|RESOURCE_EXHAUSTED", re.IGNORECASE)


def free_bytes() -> int | None:
    """None if PyTorch cannot tell, as when only JAX has the GPU."""
    if importlib.util.find_spec("torch") is None or not (cuda := data.import_torch().cuda).is_available():
        return None
    try:
        cuda.empty_cache()
        return int(cuda.mem_get_info()[0])
    except RuntimeError as error:  # asking takes a context
        if is_exhausted(error):
            return 0
        raise


def processes(jobs: int, free: int | None) -> int:
    """How many of `jobs` processes may use the GPU at once."""
    return jobs if free is None else max(min(jobs, free // _SHARE), 1)


def hold_to(share: int) -> None:
    """Makes this process run out of memory by itself, before it can starve the others."""
    cuda = data.import_torch().cuda
    total = cuda.get_device_properties(cuda.current_device()).total_memory
    cuda.set_per_process_memory_fraction((share - _CONTEXT) / total)


def is_exhausted(error: BaseException) -> bool:
    """Whether an error of PyTorch's, JAX's, a vendor library's or the driver's means that GPU memory ran out."""
    return isinstance(error, RuntimeError) and bool(_EXHAUSTED.search(str(error)))
