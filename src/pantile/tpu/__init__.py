"""The part of the language that runs on a TPU, and what generated Pallas kernels import."""

from pantile.tpu.subset import OutsideSubset

__all__ = ["OutsideSubset"]
