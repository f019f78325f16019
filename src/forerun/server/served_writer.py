"""A served model that writes text."""

import gc
import sys
import time
import weakref
from dataclasses import replace

from forerun.backends.choice import Choice, choose, weights_bytes
from forerun.backends.native.cpu import default_cache_gb
from forerun.config import ServerConfig
from forerun.models.checkpoint import Checkpoint
from forerun.runtime.model import Model
from forerun.server.about import about_files, about_model
from forerun.server.served import Served
from forerun.server.service import Service, Shared

_BYTES_FOR_A_TOKEN = 2500  # of its vocabulary: two tokenizers, and a grammar's view of them
_LARGE_VOCABULARY = 1 << 18
_TRIES = 50
_OTHER_BYTES = 8e7  # a draft table, logits and scratch


class ServedWriter(Served):
    def __init__(self, config: ServerConfig, shared: Shared, *, is_named: bool) -> None:
        """One that the user has named keeps its tokenizer while unloaded, since building one holds up every stream."""
        super().__init__(config, shared, is_named=is_named)
        self._model: Model | None = None
        self._choice: Choice | None = None
        self._text_bytes = self._weights_bytes = self._drafter_bytes = 0.0
        if shared.turns:
            self._checkpoint = checkpoint = Checkpoint(config.model, config.revision, lora=config.lora)
            vocab_size = checkpoint.config.vocab_size if checkpoint.is_native else _LARGE_VOCABULARY
            self._text_bytes, self.about = _BYTES_FOR_A_TOKEN * vocab_size, about_files(checkpoint, config)
        else:
            self.load()
            assert self._model
            checkpoint = self._model.checkpoint
        self._name_after(checkpoint.named)

    @property
    def bytes_unloaded(self) -> float:
        return self._text_bytes * self.is_named

    def bytes_loaded(self, *, busy: bool) -> float:
        """A busy one may fill its cache. An idle one holds only its prefixes."""
        kept = service.kept_bytes if (service := self.service) else 0
        cache = 0 if self._choice and self._choice.llama else 1e9 * (self._config.cache_gb or 0) if busy else kept
        return self._text_bytes + self._weights_bytes + self._drafter_bytes + _OTHER_BYTES + cache

    def prepare(self, allowance: float) -> None:
        """Its cache is what is left beside it alone, so its context never depends on what else is loaded."""
        checkpoint, given = vars(self).pop("_checkpoint"), self._config.cache_gb
        self._choice = choose(self._config, checkpoint, max(allowance - self._text_bytes - 2 * _OTHER_BYTES, 1))
        if planned := self._choice.llama:  # which takes its whole cache at the start
            self._weights_bytes, self.gpu_share = planned.placement.cpu_bytes, planned.placement.share_of_gpus
        else:
            self._weights_bytes = weights_bytes(self._config, checkpoint)
        self._fit(allowance, given)
        if self.is_named:
            self.load()
            self.unload()
            if not planned:
                self._fit(allowance, given)  # with its drafter
            if self._drafter_bytes and not (given or planned):
                self.load()  # for its context
                self.unload()

    def _load(self) -> Service:
        self._model = model = self._model or self._shared.model(self._config)
        service = Service(self._config, self._shared, model, self._choice)
        self._drafter_bytes = model.backend.drafter_bytes
        return service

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

    def read_template(self) -> None:
        if self.about.template is None:
            self.about = about_model(self._shared.model(self._config), self._config, self.about.max_context)

    def _fit(self, allowance: float, cache_gb: float | None) -> None:
        own = self.bytes_loaded(busy=False)
        if self._choice and self._choice.llama:
            return self._check_fit(own, allowance)
        self._check_fit(own + 1e9 * (cache_gb or 0), allowance)
        self._config = replace(self._config, cache_gb=cache_gb or min(default_cache_gb(), (allowance - own - 1) / 1e9))
        return None
