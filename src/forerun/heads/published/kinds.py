"""Tells a published drafter's kind from its files."""

from forerun.checkpoint.files import ModelFiles
from forerun.heads.published.assistant import AssistantFiles
from forerun.heads.published.base import PublishedDrafter, settings_of
from forerun.heads.published.block import BlockFiles
from forerun.heads.published.eagle import EagleHeads
from forerun.heads.published.mtp import MtpFile


def read_published(files: ModelFiles) -> PublishedDrafter | None:
    """None if they hold something else, such as a whole model."""
    settings = settings_of(files)
    if file := files.gguf:
        kind = file.settings.text("general.architecture")
        if settings.get("nextn_predict_layers") and "blk.0.attn_norm.weight" not in file.tensors.by_name:
            return MtpFile(files, settings)
    else:
        kind = str([settings.get(key) for key in ("architectures", "model_type", "speculators_model_type")]).lower()
    if "gemma4" in kind and "assistant" in kind:
        return AssistantFiles(files, settings)
    if "dflash" in kind or "dspark" in kind or settings.get("dflash_config"):
        return BlockFiles(files, settings)
    if "eagle3" in kind or settings.get("draft_vocab_size"):
        return EagleHeads(files, settings)
    return None
