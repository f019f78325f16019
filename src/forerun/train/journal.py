"""What a run has been asked and how long it has worked, on disk, so that it can go on after a kill."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from time import monotonic
from typing import Any

from forerun import storage
from forerun.errors import InputError
from forerun.ownership import JOURNAL

_VERSION = 1
_SAVING_SECONDS = 5


class Journal:
    def __init__(self, path: Path, settings: Mapping[str, object], minutes: float | None, started: float) -> None:
        """`started` is when this process began, by `monotonic`. Other settings than the journal's are refused."""
        self._path, self._saved_at = path, -math.inf
        self._settings = json.loads(json.dumps({"version": _VERSION, **settings}))
        self._allowed = 60 * minutes if minutes else math.inf
        try:
            stored: dict[str, Any] = json.loads(path.read_bytes()) if path.exists() else {}
            earlier = dict(stored.get("settings", self._settings))
            self._origin = started - float(stored.get("seconds", 0))
            self.shards: list[str] | None = stored.get("shards")  # those to train on, once they are all computed
        except (ValueError, TypeError, AttributeError):
            raise InputError(f"{path} is damaged; delete it to go on") from None
        for name, value in self._settings.items():
            if earlier.get(name) != value:
                raise InputError(
                    f"{path.parent.parent} holds an unfinished run with {name} {earlier.get(name)}, not {value}; "
                    f"repeat its command to finish it, choose another --out, or delete {path.parent}"
                )

    @property
    def seconds(self) -> float:
        """Worked so far, by this process and those that it resumes."""
        return monotonic() - self._origin

    def deadline(self, share: float) -> float:
        """When this share of the allowed time will be over, by `monotonic`."""
        return self._origin + share * self._allowed

    def is_past(self, share: float) -> bool:
        return monotonic() > self.deadline(share)

    def fix_shards(self, names: list[str]) -> list[str]:
        self.shards = names
        return names

    def save(self) -> None:
        with storage.replacing(self._path, JOURNAL, durable=False) as file:
            file.write(
                json.dumps({"settings": self._settings, "seconds": self.seconds, "shards": self.shards}).encode()
            )
        self._saved_at = monotonic()

    def save_if_due(self) -> None:
        if monotonic() > self._saved_at + _SAVING_SECONDS:
            self.save()
