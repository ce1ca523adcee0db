"""Strict reading of the objects in a quantization_config: each field is used, known not to matter, or refused."""

from __future__ import annotations

import json
import re
from typing import Any

REQUIRED: Any = object()


def _shown(value: Any) -> str:
    return json.dumps(value, default=str)


class Fields:
    """A JSON object at `path`. Used as a context manager, it refuses the fields that the block did not ask for."""

    def __init__(self, path: str, values: Any) -> None:
        if not isinstance(values, dict):
            raise ValueError(f"{path} must be an object, got {_shown(values)}")
        self.path, self.values, self._asked = path, values, set[str]()

    def __enter__(self) -> Fields:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        unknown = [key for key, value in self.values.items() if key not in self._asked and value is not None]
        if unknown and error is None:
            names = ", ".join(f"{self.path}.{key}" for key in unknown)
            raise ValueError(f"Pantile does not know {names}. Remove what does not change the model's results")

    def refusal(self, key: str, supported: str) -> ValueError:
        found = f"is {_shown(self.values[key])}" if key in self.values else "is missing"
        return ValueError(f"{self.path}.{key} {found}, and Pantile supports {supported}")

    def get(self, key: str, default: Any = None) -> Any:
        self._asked.add(key)
        return default if self.values.get(key) is None else self.values[key]

    def skip(self, keys: str) -> None:
        self._asked.update(keys.split())

    def choice(self, key: str, *choices: Any, default: Any = REQUIRED) -> Any:
        """The one of `choices` that the field is. Names may be in either case, and true is not 1."""
        found = _shown(None if (value := self.get(key, default)) is REQUIRED else value).lower()
        for choice in choices:
            if found == _shown(choice):
                return choice
        raise self.refusal(key, " or ".join(_shown(choice) for choice in choices if choice is not None) or "only null")

    def flag(self, key: str, default: bool | None = None) -> Any:
        return self.choice(key, True, False, None, default=default)

    def absent(self, key: str, what: str) -> None:
        """Refuses a field that is not null, false or empty."""
        if self.get(key):
            raise ValueError(f"{self.path}.{key} is set, and Pantile does not support {what}")

    def names(self, key: str) -> list[str]:
        found = self.get(key, [])
        if not isinstance(found, list) or not all(isinstance(name, str) for name in found):
            raise self.refusal(key, "a list of names")
        return found

    def pattern(self, key: str, source: str) -> re.Pattern[str]:
        try:
            return re.compile(source)
        except re.error as error:
            raise ValueError(f"{self.path}.{key} has {source!r}, which is no regular expression: {error}") from None
