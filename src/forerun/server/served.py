"""One of a server's models, whether or not it is loaded."""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from dataclasses import replace
from typing import Protocol

from prometheus_client import Metric

from forerun.checkpoint.files import ModelFiles, known_as
from forerun.checkpoint.names import HubName
from forerun.config import ServerConfig
from forerun.errors import ModelError
from forerun.server.call import About, Call, Part
from forerun.server.names import spellings
from forerun.server.service import Shared
from forerun.storage import gb


class Loaded(Protocol):
    about: About

    @property
    def is_alive(self) -> bool: ...
    @property
    def kept_bytes(self) -> float: ...
    def check_alive(self) -> None: ...
    def metrics(self, tenant: str | None) -> list[Metric]: ...
    def answer(self, call: Call) -> AsyncGenerator[Part, None]: ...
    def close(self) -> None: ...


class Served(ABC):
    """Its methods take long, and belong on the one thread that loads."""

    about: About
    names: set[str]
    service: Loaded | None = None
    gpu_share: float = 0  # of the GPUs' free memory, while it is loaded

    def __init__(self, config: ServerConfig, shared: Shared, *, is_named: bool) -> None:
        self.is_named, self._config, self._shared = is_named, config, shared

    @property
    def bytes_unloaded(self) -> float:
        return 0

    @abstractmethod
    def bytes_loaded(self, *, busy: bool) -> float: ...

    @abstractmethod
    def prepare(self, allowance: float) -> None:
        """Fits it into so many bytes. A named one is also tried: it is downloaded now, and an error shows at once."""

    @abstractmethod
    def _load(self) -> Loaded: ...

    @abstractmethod
    def unload(self) -> None: ...

    def load(self) -> Loaded:
        start = time.monotonic()
        try:
            self.service = self._load()
        except BaseException:
            self.unload()
            raise
        self.about = self.service.about
        if self._shared.turns and not self._config.progress:
            logging.getLogger("forerun").info("%s is loaded, after %.1f s", self.about.name, time.monotonic() - start)
        return self.service

    def go_quiet(self) -> None:
        """From here on, the log tells of its loads."""
        self._config = replace(self._config, progress=False)

    def read_template(self) -> None:  # noqa: B027 (only a model that writes has one)
        """Completes its description, without its weights."""

    def _name_after(self, files: ModelFiles) -> None:
        given = self._config.model
        on_hub = [str(name)] if isinstance(name := known_as(given), HubName) else []
        own = self.about.name, files.public_name, str(given), *on_hub
        self.names = {spelled for one in own for spelled in spellings(one)}

    def _check_fit(self, needed: float, allowance: float) -> None:
        if needed >= allowance:
            raise ModelError(f"{self.about.name} needs over {gb(needed)}, and --memory-gb leaves it {gb(allowance)}")
