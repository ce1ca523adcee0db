"""What this machine has."""

from __future__ import annotations

import contextlib
import hashlib
import importlib.metadata
import importlib.util
import platform
import re
import subprocess
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import pantile
from pantile.backends import codegen, device
from pantile.backends.cuda import nvrtc, toolchain
from pantile.runtime import tuned
from pantile.targets import TARGETS

_PACKAGES = (
    *("numpy", "torch", "jax", "jaxlib", "transformers", "triton", "ziglang"),
    *("liger-kernel", "flashinfer-python", "fla-core", "flash-linear-attention", "mamba-ssm", "tilelang"),
    *(
        "flash-attn-3",
        "flash-attn-4",
        "vllm",
        "deep-gemm",
        "humming-kernels",
        "flash-mla",
        "quack-kernels",
        "flash-qla",
    ),
    *("nvidia-cuda-nvrtc", "nvidia-cublas", "nvidia-cudnn-cu13", "nvidia-nccl-cu13"),
    *("nvidia-cuda-nvrtc-cu12", "nvidia-cublas-cu12", "nvidia-cudnn-cu12", "nvidia-nccl-cu12"),
)


def _why_no_card() -> str | None:
    found = device.devices()
    if not found:
        return "no GPU was found"
    try:
        _ = found[0].target
    except device.DeviceError as error:
        return str(error)
    return None


def why_no_jax_gpu() -> str | None:
    """Why JAX's arrays cannot be on a GPU that Pantile has a target for. None if they can."""
    from pantile.tools.verify import jax_bridge

    return _why_no_card() or jax_bridge.why_unusable(gpu=True)


def why_no_gpu() -> str | None:
    """Why the checks and benchmarks, which use PyTorch's tensors, cannot run on a GPU. None if they can."""
    if reason := _why_no_card():
        return reason
    if importlib.util.find_spec("torch") is None:
        return "PyTorch is not installed"
    import torch

    return None if torch.cuda.is_available() else f"PyTorch {torch.__version__} cannot use the GPU"


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _driver() -> str | None:
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout.split()[0]
    except (OSError, IndexError, subprocess.SubprocessError):
        return None


def _gpu(gpu: device.Device) -> dict[str, Any]:
    facts = {name: getattr(gpu, name) for name in ("name", "architecture", "multiprocessors", "memory_bytes")}
    try:
        return {**facts, "target": gpu.target.name}
    except device.DeviceError:
        return {**facts, "target": None}


def _toolchain(name: str) -> dict[str, str | None]:
    try:
        return {"toolchain": codegen.toolchain(TARGETS[name]), "problem": None}
    except codegen.ToolchainError as error:
        return {"toolchain": None, "problem": str(error)}


def _digest(files: Iterable[Path]) -> str | None:
    contents = [file.read_bytes() for file in sorted(files) if file.is_file()]
    return hashlib.sha256(b"\0".join(contents)).hexdigest()[:12] if contents else None


def _builds() -> dict[str, str | None]:
    """What a package's version does not tell. A framework that nothing has imported takes no part, and is not asked."""
    root, torch = Path(pantile.__file__).parent, sys.modules.get("torch")
    questions: dict[str, Callable[[], object]] = {
        "Pantile's source": lambda: _digest(x for x in root.rglob("*") if x.suffix in (".py", ".json", ".cuh", ".h")),
        "your tuned schedules": lambda: _digest([tuned.path()]),
        "NVRTC": lambda: "{}.{}".format(*nvrtc.version(toolchain.compiler_path(TARGETS["sm_90a"]))),
    }
    if torch:
        questions["PyTorch's CUDA or HIP"] = lambda: torch.version.cuda or torch.version.hip
        questions["cuDNN"] = lambda: torch.backends.cudnn.version()
    answers: dict[str, str | None] = dict.fromkeys(questions)
    for name, ask in questions.items():
        with contextlib.suppress(OSError, RuntimeError, codegen.ToolchainError):
            answers[name] = str(answer) if (answer := ask()) else None
    return answers


def _processor() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return found[1]
    return platform.machine()


def describe() -> dict[str, Any]:
    """Cards, driver and versions, as JSON data."""
    gpus = [_gpu(gpu) for gpu in device.devices()]
    return {
        "pantile": pantile.__version__,
        "python": platform.python_version(),
        "platform": platform.platform(),
        "packages": {name: _version(name) for name in _PACKAGES},
        "builds": _builds(),
        "processor": _processor(),
        "gpus": gpus,
        "driver": _driver() if gpus else None,
        "targets": {name: _toolchain(name) for name in TARGETS},
    }
