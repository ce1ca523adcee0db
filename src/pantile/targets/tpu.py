"""Google's TPUs. Each has one core, whose vector memory stands in the place of shared memory."""

from __future__ import annotations

from pantile.targets.target import Feature, Target

_VMEM = 96 << 20  # of 128 MiB: XLA keeps the rest


def _tpu(architecture: str, peak_flops: float, peak_bandwidth: float) -> Target:
    return Target(
        name=f"tpu_{architecture}",
        dialect="pallas",
        architecture=architecture,
        warp_size=128,
        shared_bytes=_VMEM,
        registers=0,
        multiprocessors=1,
        features=Feature.VECTOR_CORE,
        mma=(),
        peak_flops=peak_flops,
        peak_bandwidth=peak_bandwidth,
    )


TPUS = (_tpu("v5e", 197e12, 820e9), _tpu("v6e", 920e12, 1640e9))
