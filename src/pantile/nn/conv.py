"""`Conv2d`."""

from __future__ import annotations

from typing import Any

import torch

from pantile import ops


class Conv2d(torch.nn.Conv2d):
    """`torch.nn.Conv2d`, with the same arguments and state dict, on `ops.conv2d`."""

    def forward(self, input: torch.Tensor) -> Any:
        padding: Any = self.padding
        if self.padding_mode != "zeros":
            input, padding = torch.nn.functional.pad(input, self._reversed_padding_repeated_twice, self.padding_mode), 0
        return ops.conv2d(input, self.weight, self.bias, self.stride, padding, self.dilation, self.groups)
