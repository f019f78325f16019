"""A served model that makes embeddings or ranks documents."""

import sys

from forerun.backends.llama import library
from forerun.backends.llama.device_check import without_the_gpu
from forerun.checkpoint.files import ModelFiles
from forerun.config import ServerConfig
from forerun.errors import DeviceError, InputError, ModelError
from forerun.models.encoders import task_of
from forerun.server.about import about_encoder
from forerun.server.served import Loaded, Served
from forerun.server.service import Shared


class ServedEncoder(Served):
    def __init__(self, config: ServerConfig, shared: Shared, files: ModelFiles, *, is_named: bool) -> None:
        super().__init__(config, shared, is_named=is_named)
        if missing := library.lack():
            raise ModelError(f"{files.name} is for {task_of(files)}, which needs {missing}")
        for option in "lora", "heads", "draft_model", "chat_template":
            if getattr(config, option):
                raise InputError(f"{option} goes with the first model, and {files.name} writes no text")
        from forerun.backends.llama.encoder import context_of, encoder_bytes  # slow to import

        self._bytes = encoder_bytes(files)
        self.about = about_encoder(files, config, context_of(files))
        self._name_after(files)
        if not shared.turns:
            self.load()

    def bytes_loaded(self, *, busy: bool) -> float:
        return self._bytes

    def prepare(self, allowance: float) -> None:
        self._check_fit(self._bytes, allowance)
        if self.is_named:
            self.load()
            self.unload()

    def _load(self) -> Loaded:
        from forerun.backends.llama.encoder import Encoder
        from forerun.server.encoding import EncoderService

        files = ModelFiles(self._config.model, revision=self._config.revision)  # anew, as it may have been replaced
        try:
            encoder = Encoder(files, self._config)
        except DeviceError as error:
            encoder = Encoder(files, without_the_gpu(self._config, error))
        files.remember()
        if self._config.progress:
            print(f"llama back end, for {encoder.task}: {encoder.summary}", file=sys.stderr, flush=True)
        return EncoderService(self._config, self._shared, encoder, self.about)

    def unload(self) -> None:
        if self.service:
            self.service.close()
        self.service = None
