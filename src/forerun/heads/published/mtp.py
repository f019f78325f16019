"""A model's own multi-token prediction (MTP) layer as a head, from the model's files or from one of its own."""

from dataclasses import replace

import numpy as np

from forerun.checkpoint.tensors import Tensors
from forerun.core.protocols import ModelIdentity
from forerun.core.tree import Source
from forerun.heads.published.base import PublishedDrafter
from forerun.heads.spec import HeadWeights, Intake, Spec
from forerun.heads.vocabulary import COMMON_TOKENS
from forerun.models.checkpoint import Checkpoint
from forerun.models.naming import MTP

_NAMES = {
    f"model.layers.0.{MTP}.enorm.weight": "tokens.scale",
    f"model.layers.0.{MTP}.hnorm.": "entry.norm.",
    f"model.layers.0.{MTP}.eh_proj.": "entry.mix.",
    f"model.layers.0.{MTP}.shared_head_norm.": "out_norm.",
    f"model.layers.0.{MTP}.": None,  # copies of the model's embedding and head
    "model.layers.": "block.",
}


def mtp_weights(checkpoint: Checkpoint) -> HeadWeights | None:
    if not (own := checkpoint.mtp_tensors.renamed(_NAMES)).by_name:
        return None
    config, final_norm = checkpoint.config, checkpoint.tensors.by_name["model.norm.weight"]
    spec = Spec(
        name="MTP layer",
        source=Source.DRAFT_MODEL,
        block=config.mtp(),
        model_width=config.hidden,
        state_part=config.hidden,
        scaled=("states", "tokens"),
        input_epsilon=config.epsilon,
        embeds=True,
        entry=Intake.JOIN,
        carries_output=True,
        starts_from_zeros=True,  # as in llama.cpp
    )
    tensors = Tensors(own.files, {"states.scale": final_norm, "out_norm.weight": final_norm, **own.by_name})
    vocabulary = np.arange(min(COMMON_TOKENS, config.vocab_size), dtype=np.int32)
    return HeadWeights(spec, tensors, vocabulary, None, (checkpoint.files.label, "mtp"))


class MtpFile(PublishedDrafter):
    """A GGUF file with a model's header, and of its layers only this one."""

    architecture = "mtp"

    def weights_for(self, model: ModelIdentity) -> HeadWeights:
        checkpoint, target = Checkpoint(self.files), model.config
        own, weights = checkpoint.config, mtp_weights(checkpoint)
        if not weights:
            raise self.refusal("holds no MTP layer of a family that is supported")
        self.check_sizes(model, own.hidden, own.vocab_size)
        if (own.family, len(own.layers)) != (target.family, len(target.layers)):
            kinds = [f"{one.family.gguf_architecture} of {len(one.layers)} layers" for one in (own, target)]
            raise self.refusal(f"is for a {kinds[0]}, and {model.name} is a {kinds[1]}")
        spec = replace(weights.spec, block=replace(own, max_context=target.max_context).mtp())
        return weights._replace(spec=spec, vocabulary=weights.vocabulary[: target.vocab_size], quant="q4")
