"""The process in which a first call is timed. It is run as a script, so that none of Pantile is loaded early."""

from __future__ import annotations

import importlib
import json
import sys
import time
from typing import Any

import torch


def main(request: dict[str, Any]) -> dict[str, float]:
    device = torch.device(request["device"])
    wait = torch.cuda.synchronize if device.type == "cuda" else torch.cpu.synchronize
    tensors = {
        name: torch.randn(shape, device=device).to(getattr(torch, dtype))
        for name, (shape, dtype) in request["inputs"].items()
    }
    wait()
    start = time.perf_counter()
    function = getattr(importlib.import_module("pantile.ops"), request["operator"])
    imported = time.perf_counter()
    function(**tensors, **request["options"])
    wait()
    return {"import": imported - start, "call": time.perf_counter() - imported}


if __name__ == "__main__":
    sys.stdout.write(json.dumps(main(json.loads(sys.argv[1]))) + "\n")
