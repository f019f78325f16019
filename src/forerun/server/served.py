"""One of a server's models, whether or not it is loaded."""

import gc
import logging
import sys
import time
import weakref
from contextlib import suppress
from dataclasses import replace

from forerun.backends.choice import weights_bytes
from forerun.backends.native.backend import NativeBackend
from forerun.backends.native.cpu import default_cache_gb
from forerun.checkpoint.files import known_as
from forerun.checkpoint.names import HubName
from forerun.config import ServerConfig
from forerun.errors import ModelError
from forerun.models.checkpoint import Checkpoint
from forerun.runtime.model import Model
from forerun.server.about import about_files, about_model
from forerun.server.names import spellings
from forerun.server.service import Service, Shared
from forerun.storage import gb

_BYTES_FOR_A_TOKEN = 2500  # of its vocabulary: two tokenizers, and a grammar's view of them
_TRIES = 50
_OTHER_BYTES = 8e7  # a draft table, logits and scratch


class Served:
    """Its methods take long, and belong on the one thread that loads."""

    def __init__(self, config: ServerConfig, shared: Shared, *, is_named: bool) -> None:
        """One that the user has named keeps its tokenizer while unloaded, since building one holds up every stream."""
        self.is_named, self._config, self._shared = is_named, config, shared
        self.service: Service | None = None
        self._model: Model | None = None
        self._text_bytes = self._weights_bytes = self._drafter_bytes = 0.0
        if shared.turns:
            checkpoint, vocab_size = Checkpoint(config.model, config.revision, lora=config.lora), 1 << 18
            with suppress(ModelError):  # only PyTorch runs it
                vocab_size = checkpoint.config.vocab_size
            self._text_bytes, self._weights_bytes = _BYTES_FOR_A_TOKEN * vocab_size, weights_bytes(config, checkpoint)
            self.about = about_files(checkpoint, config)
        else:
            self.about = self.load().about
            assert self._model
            checkpoint = self._model.checkpoint
        on_hub = [str(name)] if isinstance(name := known_as(config.model), HubName) else []
        own = self.about.name, checkpoint.named.public_name, str(config.model), *on_hub
        self.names = {spelled for one in own for spelled in spellings(one)}

    @property
    def bytes_unloaded(self) -> float:
        return self._text_bytes * self.is_named

    def bytes_loaded(self, *, busy: bool) -> float:
        """A busy one may fill its cache. An idle one holds only its prefixes."""
        kept = service.kept_bytes if (service := self.service) else 0
        cache = 1e9 * (self._config.cache_gb or 0) if busy else kept
        return self._text_bytes + self._weights_bytes + self._drafter_bytes + _OTHER_BYTES + cache

    def prepare(self, allowance: float) -> None:
        """Its cache is what so many bytes leave beside it alone, so its context never depends on what else is loaded.

        A named one is also tried: it is downloaded and converted now, and an error shows at once.
        """
        given = self._config.cache_gb
        self._fit(allowance, given)
        if self.is_named:
            self.load()
            self.unload()
            self._fit(allowance, given)  # with its drafter
            if self._drafter_bytes and not given:
                self.load()  # for its context
                self.unload()

    def load(self) -> Service:
        start = time.monotonic()
        try:
            self._model = model = self._model or self._shared.model(self._config)
            self.service = Service(self._config, self._shared, model)
        except BaseException:
            self.unload()
            raise
        if isinstance(model.backend, NativeBackend):
            self._drafter_bytes = model.backend.weights.drafter_bytes
        self.about = self.service.about
        if self._shared.turns and not self._config.progress:
            logging.getLogger("forerun").info("%s is loaded, after %.1f s", self.about.name, time.monotonic() - start)
        return self.service

    def unload(self) -> None:
        backend = weakref.ref(self._model.backend) if self._model and self.service else lambda: None
        if self.service:
            self.service.close()
        if self._model:
            self._model.unload()
        self.service, self._model = None, self._model if self.is_named else None
        for _ in range(_TRIES):  # the last request may still be letting go of it
            gc.collect()  # an engine's parts refer to each other
            if not backend():
                break
            time.sleep(0.02)
        if torch := sys.modules.get("torch"):
            torch.cuda.empty_cache()

    def go_quiet(self) -> None:
        """From here on, the log tells of its loads."""
        self._config = replace(self._config, progress=False)

    def read_template(self) -> None:
        """Completes its description, without its weights."""
        if self.about.template is None:
            self.about = about_model(self._shared.model(self._config), self._config, self.about.max_context)

    def _fit(self, allowance: float, cache_gb: float | None) -> None:
        own = self.bytes_loaded(busy=False)
        if own + 1e9 * (cache_gb or 0) >= allowance:
            needed = gb(own + 1e9 * (cache_gb or 0))
            raise ModelError(f"{self.about.name} needs over {needed}, and --memory-gb leaves it {gb(allowance)}")
        self._config = replace(self._config, cache_gb=cache_gb or min(default_cache_gb(), (allowance - own - 1) / 1e9))
