"""A kernel that is lowered for a TPU, and its simulation on CPU arrays."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NoReturn

import numpy as np

from pantile.backends import pallas as tpu
from pantile.ir.program import Arguments, Program
from pantile.runtime.compiled import Compiled


class PallasKernel(Compiled):
    """What `Kernel.compile` returns for a TPU. It serves one set of sizes, and its `source` is Python."""

    def __init__(self, general: Compiled, sizes: Mapping[str, int]) -> None:
        super().__init__(general.program, general.schedule, general.target)
        self.pallas = tpu.lower(self.program, self.schedule, self._gpu, sizes)

    @property
    def lowered_program(self) -> Program:
        """The tile program with its sizes fixed, its masks explicit and its grid as a loop."""
        return self.pallas.program

    @property
    def source(self) -> str:
        """A Python module with the Pallas kernel, and a function that calls it on JAX arrays."""
        return self.pallas.source

    @property
    def assembly(self) -> NoReturn:
        raise ValueError(f"{self.name} has no machine code for {self.target} until XLA compiles its source")

    @property
    def resources(self) -> NoReturn:
        raise ValueError(f"{self.name} has no resources for {self.target} until XLA compiles its source")

    def simulate(self, arguments: Arguments) -> None:
        """Runs it in Pallas's TPU interpret mode, writing to the arrays in `arguments`."""
        pallas, tensors = self.pallas, arguments.tensors
        if not pallas.has_effect:
            return
        given = [np.array(tensors[name]) for name in (*pallas.inputs, *pallas.outputs)]
        scalars = [self.program.scalars[name].numpy.type(arguments.scalars[name]) for name in pallas.scalars]
        for name, result in zip(pallas.outputs, pallas.simulate(*given, *scalars), strict=True):
            tensors[name][...] = result
