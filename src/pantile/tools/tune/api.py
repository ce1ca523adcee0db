"""`pt.tune`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from pantile.runtime import tuned
from pantile.runtime.inspection import map_tensors
from pantile.runtime.tuned import TuningError
from pantile.targets import Target
from pantile.testing.data import device_of
from pantile.tools.tune import recording, search, store
from pantile.tools.tune.builders import Builders
from pantile.tools.tune.search import Tuned

if TYPE_CHECKING:
    from pantile.testing.timing import Clock


def tune(kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Tuned]:
    """Times `kernel(*args, **kwargs)` under other schedules. Calls like it then use the winner, in any process.

    A schedule wins if it gives the default's result within rounding, and is faster by more than the noise.

    Args:
        kernel: A kernel, or an operator.
        *args: Its arguments. Tensors must be PyTorch's, on one GPU. They are never written, not even `out`.
        **kwargs: The same.

    Returns:
        For each kernel of the call that has other schedules to try: its `schedule` and `seconds`, its `default` and
        `default_seconds`, how many others were `timed`, and why the rest were `rejected`.

    Raises:
        RuntimeError: The tensors are not on a GPU, or the file of tuned schedules is damaged or cannot be written.
    """
    if not callable(kernel):
        raise TypeError(f"tune: kernel must be a kernel or an operator, got {type(kernel).__name__}")
    tensors: list[tuple[str, Any]] = []

    def note(name: str, tensor: Any) -> Any:
        tensors.append((name, tensor))
        return tensor

    map_tensors(kernel, args, kwargs, note)
    if not tensors:
        raise TypeError(f"tune: pass the tensors of a call, as in pt.tune({recording.name_of(kernel)}, a, b)")
    with _gpu(tensors) as (target, card, clock), contextlib.closing(Builders()) as builders:
        recorded = recording.record(kernel, args, kwargs, target)
        store.check(tuned.path())
        searches = search.prepare(recorded, recorded.sites, builders)
        return list(search.search(recorded, searches, builders, recorded.given, clock, card))


@contextlib.contextmanager
def _gpu(tensors: list[tuple[str, Any]]) -> Iterator[tuple[Target, str, Clock]]:
    """Makes the tensors' GPU the current one, and gives its target, its name and its clock."""
    first, where = tensors[0][0], device_of(tensors[0][1])
    for name, tensor in tensors:
        device = device_of(tensor)
        if device is None or not device.startswith("cuda"):
            got = f"one on {device}" if device else f"a {type(tensor).__name__}"
            raise TuningError(f"tune: timing needs a GPU, so {name} must be a PyTorch tensor on one, got {got}")
        if device != where:
            raise ValueError(f"tune: {name} is on {device} but {first} is on {where}")
    import torch

    from pantile.frameworks.torch.tensors import gpu_at
    from pantile.testing.timing import CudaClock

    gpu = gpu_at(tensors[0][1].device)
    assert gpu is not None
    with torch.cuda.device(gpu.index):
        yield gpu.target, gpu.name, CudaClock()
