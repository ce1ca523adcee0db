"""What every test gets: one thread, a kernel cache of its own, and a skip where it needs a GPU and has none."""

import os
import sys
from pathlib import Path

import pytest

# Set before NumPy or PyTorch load: test processes run side by side, and more threads only fight for the cores.
for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
    os.environ.setdefault(name, "1")

# Set before JAX starts: `shard_map` needs two devices, and PyTorch shares the card.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

# No worker compiles beside the tests, except in its own.
os.environ.setdefault("PANTILE_COMPILE_JOBS", "0")

# What commands print does not depend on the terminal that runs the tests.
os.environ["COLUMNS"] = "160"

# Processes that tests start use this checkout too, installed or not.
SOURCE = str(Path(__file__).parent.parent / "src")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [SOURCE, os.environ.get("PYTHONPATH")]))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps tests out of the user's cache. The workers of one run share the folder, so each kernel is built once."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "kernels"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PANTILE_CACHE_DIR", str(folder))
        yield folder


@pytest.fixture(scope="session", autouse=True)
def private_tuning_file(tmp_path_factory):
    """Keeps the user's tuned schedules out of the tests, and the tests' out of the user's file."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PANTILE_TUNING_FILE", str(tmp_path_factory.mktemp("tuning") / "tuned.json"))
        yield


@pytest.fixture(autouse=True)
def same_random_numbers():
    """A test's data does not depend on which tests ran before it."""
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
