"""What the lists of models say of one."""

import time
from contextlib import suppress

from forerun.config import ServerConfig
from forerun.errors import ModelError
from forerun.models.checkpoint import Checkpoint
from forerun.runtime.model import Model
from forerun.server.call import About


def about_files(checkpoint: Checkpoint, config: ServerConfig, max_context: int = 0) -> About:
    """Without a `max_context`, that is the model's own, which the server's memory may yet shorten."""
    with suppress(ModelError):  # only PyTorch runs it
        max_context = max_context or checkpoint.config.max_context
    architecture, file_format, size = checkpoint.summary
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
