"""Occupancy, against NVIDIA's own calculator."""

import itertools
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from pantile.targets import TARGETS, nvidia
from pantile.targets.occupancy import occupancy

HEADER = next((path for root in sys.path for path in Path(root).glob("nvidia/*/include/cuda_occupancy.h")), None)
CALCULATOR = """
#include <stdio.h>
#include "cuda_occupancy.h"
int main() {
  cudaOccDeviceProp chip; cudaOccFuncAttributes kernel; cudaOccDeviceState state; cudaOccResult result;
  int threads; size_t shared;
  chip.maxThreadsPerBlock = kernel.maxThreadsPerBlock = 1024;
  chip.regsPerBlock = chip.regsPerMultiprocessor = 65536;
  chip.warpSize = 32; chip.numSms = 1; chip.sharedMemPerBlock = 48 << 10; chip.reservedSharedMemPerBlock = 1024;
  kernel.shmemLimitConfig = FUNC_SHMEM_LIMIT_OPTIN;
  while (scanf("%d %d %d %zu %d %d %zu", &chip.computeMajor, &chip.computeMinor, &chip.maxThreadsPerMultiprocessor,
               &chip.sharedMemPerBlockOptin, &threads, &kernel.numRegs, &shared) == 7) {
    chip.sharedMemPerMultiprocessor = chip.sharedMemPerBlockOptin + 1024;
    kernel.maxDynamicSharedSizeBytes = chip.sharedMemPerBlockOptin;
    if (cudaOccMaxActiveBlocksPerMultiprocessor(&result, &chip, &kernel, &state, threads, shared)) return 1;
    printf("%d\\n", result.activeBlocksPerMultiprocessor);
  }
}
"""


@pytest.mark.skipif(not (HEADER and shutil.which("g++")), reason="needs g++ and cuda_occupancy.h")
def test_blocks_are_those_of_nvidias_calculator(tmp_path):
    command = ["g++", f"-I{HEADER.parent}", "-xc++", "-", "-o", tmp_path / "calculator"]
    subprocess.run(command, input=CALCULATOR, text=True, check=True)
    questions, ours = [], []
    shapes = (32, 96, 160, 384, 1024), (14, 33, 64, 168, 255), (0, 100, 8192, 32769, 99 << 10)
    for target, *use in itertools.product(nvidia.TARGETS, *shapes):
        chip = nvidia.capability(target.name)
        questions.append((*divmod(chip, 10), 1536 if chip in (86, 89, 120) else 2048, target.shared_bytes, *use))
        ours.append(occupancy(target, *use).blocks)
    text = "\n".join(" ".join(map(str, each)) for each in questions)
    answers = subprocess.run([tmp_path / "calculator"], input=text, text=True, capture_output=True, check=True)
    assert ours == [*map(int, answers.stdout.split())]


@pytest.mark.parametrize(
    ("target", "use", "warps", "limits"),
    [
        ("sm_90a", (32, 16, 0), 32, ["block slots"]),
        ("sm_90a", (256, 128, 0), 16, ["registers"]),
        ("sm_90a", (128, 32, 100 << 10), 8, ["shared memory"]),
        ("gfx942", (256, 129, 1024), 12, ["registers"]),
        ("gfx1100", (128, 24, 0), 64, ["warp slots"]),
    ],
)
def test_the_limit_is_named(target, use, warps, limits):
    found = occupancy(TARGETS[target], *use)
    assert (found.warps, found.limits) == (warps, limits)
