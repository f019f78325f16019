"""What takes the place of a model's `generate`: it serves what it can, and passes the rest on."""

import contextlib
import inspect
import threading
import warnings
import weakref
from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

import torch
from transformers import GenerationMixin, StoppingCriteriaList, StopStringCriteria
from transformers.generation import GenerationMode

from forerun.backends.pytorch.base import TorchBackend
from forerun.backends.pytorch.paths import backend_for
from forerun.checkpoint.files import ModelFiles
from forerun.drafting.tables.store import TableName
from forerun.dropin.call import GenerateCall
from forerun.errors import ForerunError, UnsupportedError
from forerun.runtime.build import Builder
from forerun.runtime.runner import Runner
from forerun.text.tokenizer import Tokenizer


class Generate:
    """The caller's thread steps the runner: its processors, and PyTorch's modes such as autocast, belong to it."""

    def __init__(self, model: Any, builder: Builder) -> None:
        self._model, self._original = model, model.generate
        update_wrapper(self, self._original, updated=())
        self.replaced: Callable[..., Any] | None = vars(model).get("generate")
        self._builder = builder
        self._runner: Runner | None = None
        self._close_runner: Callable[[], object] | None = None
        self._built_for: object = None
        self._obstacle = ""  # why the model as it is cannot be served
        self._busy = threading.Lock()
        self._warned: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of the model is a plain one."""
        return partial, (type(self._model).generate, self._model)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if not self._busy.acquire(blocking=False):
            self._warn("another call of it is under way")
            return self._original(*arguments, **options)
        try:
            try:
                rerouted = self._rerouted(arguments, options)
            except UnsupportedError as error:
                self._warn(str(error))
                rerouted = None
            return self._original(*arguments, **options) if rerouted is None else self._original(**rerouted)
        finally:
            self._busy.release()

    def prepare(self) -> None:
        """Builds the engine, and builds it again once the model has been moved, cast or resized."""
        model = self._model
        if self._built_for == self._signature():
            return
        self.close()
        training = [module for module in model.modules() if module.training]
        try:
            model.eval()
            with torch.inference_mode(False):
                backend = backend_for(model)
        except UnsupportedError as error:
            self._obstacle = str(error)
        else:
            self._runner = self._builder.build(backend, self._table_name())
            self._runner.preload()
            self._close_runner = weakref.finalize(self, self._runner.close)
        finally:
            for module in training:
                module.training = True
        self._built_for = self._signature()

    def close(self) -> None:
        """Frees the engine and its table, which is stored first if that was asked for."""
        if self._close_runner:
            self._close_runner()
        self._runner = self._built_for = None

    def _signature(self) -> object:
        weights = list(self._model.parameters())
        return self._model.config._attn_implementation, len(weights), [(w.data_ptr(), w.dtype) for w in weights[:4]]

    def _table_name(self) -> TableName:
        with contextlib.suppress(ForerunError, OSError):  # a model that was made in memory has no tokenizer to go by
            files = ModelFiles(self._model.name_or_path, "tokenizer")
            tokenizer = Tokenizer(files)
            files.remember()
            return TableName(files.label, tokenizer.digest, tokenizer.core)
        return TableName(None, "")

    def _rerouted(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> dict[str, Any]:
        """The call's arguments by name, changed so that transformers prepares it and `_decode` runs it."""
        model = self._model
        if self.replaced or type(model).generate is not GenerationMixin.generate:
            raise UnsupportedError("it has a generate of its own")
        named = dict(inspect.signature(self._original).bind(*arguments, **options).arguments)
        settings = named.pop("kwargs", {})
        tokenizer = settings.pop("tokenizer", None)
        config, _ = model._prepare_generation_config(named.get("generation_config"), **settings)
        mode = config.get_generation_mode(named.get("assistant_model"))
        if mode not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE):
            raise UnsupportedError(f"{mode.value.replace('_', ' ')} is asked for")
        for name in "custom_generate", "synced_gpus":
            if named.get(name):
                raise UnsupportedError(f"it was given {name}")
        if config.token_healing or config.cache_implementation == "paged" or (config.stop_strings and not tokenizer):
            raise UnsupportedError("token healing, a paged cache, or stop_strings without a tokenizer is asked for")
        if torch.distributed.is_available() and torch.distributed.is_initialized() and named.get("synced_gpus") is None:
            raise UnsupportedError("processes may have to step together; pass synced_gpus=False if they need not")
        if model.training and any(isinstance(module, torch.nn.Dropout) and module.p for module in model.modules()):
            raise UnsupportedError("it is in training mode, with dropout")
        self.prepare()
        if not self._runner:
            raise UnsupportedError(self._obstacle)

        # transformers hands a custom decoder neither the streamer nor the tokenizer that stop strings need.
        stops = [StopStringCriteria(tokenizer, config.stop_strings)] if config.stop_strings else []
        if stops:
            settings["stop_strings"] = None
            named["stopping_criteria"] = StoppingCriteriaList([*stops, *(named.get("stopping_criteria") or ())])
        return named | settings | {"custom_generate": partial(self._decode, named.get("streamer"))}

    def _decode(
        self,
        streamer: Any,
        model: Any,
        input_ids: Any,
        /,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **inputs: Any,
    ) -> Any:
        runner = self._runner
        assert runner
        assert isinstance(runner.engine.backend, TorchBackend)
        prepared = input_ids, logits_processor, stopping_criteria, generation_config
        try:
            call = GenerateCall(runner.engine.backend, *prepared, streamer, inputs)
        except UnsupportedError as error:
            self._warn(str(error))
            return model._sample(*prepared, streamer=streamer, **inputs)
        with torch.inference_mode(False), torch.no_grad():  # what the engine keeps must outlast the caller's mode
            return call.run(runner)

    def _warn(self, reason: str) -> None:
        if reason not in self._warned:
            self._warned.add(reason)
            warnings.warn(f"forerun leaves this call to the model's own generate: {reason}", stacklevel=3)
