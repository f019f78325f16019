"""What the lists of models say of one."""

import math
import time

from forerun.checkpoint.files import ModelFiles
from forerun.config import ServerConfig
from forerun.models.checkpoint import Checkpoint
from forerun.models.encoders import task_of
from forerun.runtime.model import Model
from forerun.server.call import About


def about_files(checkpoint: Checkpoint, config: ServerConfig, max_context: int = 0) -> About:
    """Without a `max_context`, that is the model's own, which the server's memory may yet shorten."""
    architecture, file_format, size = checkpoint.summary
    if not max_context and checkpoint.is_native:
        max_context = checkpoint.config.max_context
    elif not max_context and (file := checkpoint.files.gguf):
        max_context = file.settings.size(f"{architecture}.context_length", most=2**31)
    return About(
        name=config.alias or checkpoint.named.public_name,
        created=int(time.time()),
        max_context=max_context,
        max_batch=config.max_batch,
        architecture=architecture,
        file_format=file_format,
        bytes=size,
        parameters=checkpoint.parameters,
        quantisation=checkpoint.quantisation,
        disk_cache=bool(config.disk_cache_gb),
    )


def about_model(model: Model, config: ServerConfig, max_context: int) -> About:
    about = about_files(model.checkpoint, config, max_context)
    return about._replace(
        quantisation=about.quantisation or getattr(vars(model).get("backend"), "quant", "").upper(),
        template=model.template.source or "",
        thinks=bool(model.renderer.thought),
        infills=bool(model.renderer.infill),
        defaults={**(model.defaults.advice or {}), "stop": model.defaults.options.get("stop")},
        system=model.defaults.system,
    )


def about_encoder(files: ModelFiles, config: ServerConfig, max_context: int) -> About:
    assert files.gguf
    tensors = files.gguf.tensors
    return About(
        name=config.alias or files.public_name,
        created=int(time.time()),
        max_context=max_context,
        max_batch=config.max_batch,
        architecture=files.gguf.settings.text("general.architecture"),
        file_format="gguf",
        bytes=sum(file.size for file in tensors.files),
        parameters=sum(math.prod(tensor.shape) for tensor in tensors.by_name.values()),
        quantisation=files.gguf.quantisation,
        disk_cache=False,
        template="",
        task=task_of(files),
    )
