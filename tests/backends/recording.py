"""What the mock drivers share: switches to set, and a log of the calls that they were asked for."""

import ctypes
import json
from types import SimpleNamespace


class Recording:
    def __init__(self, path, **switches):
        self.library = ctypes.CDLL(str(path))
        self.set(**switches)
        self.library.mock_forget()

    def set(self, **values):
        for name, value in values.items():
            ctypes.c_int.in_dll(self.library, f"mock_{name}").value = value

    def calls(self):
        """What has been asked since the last look."""
        lines = ctypes.string_at(ctypes.addressof(ctypes.c_char.in_dll(self.library, "mock_log"))).splitlines()
        self.library.mock_forget()
        return [SimpleNamespace(**json.loads(line, strict=False)) for line in lines]
