"""Models that count, and drafters whose weights are set by hand so that they know it.

No token comes twice, so neither the table nor copying can guess one.
"""

import torch
from support.assistant import Assistant, gemma4
from support.blocks import HEAD_DIM, Block
from support.families import tiny_model

BEHIND = 8  # positions, at which a block's slot reads the text
CODES = torch.randint(2, (288, 32), generator=torch.Generator().manual_seed(0)) * 2.0 - 1


def _head(vocab_size, steps):
    """Its row for a token is the code of the tokens that lie so many steps before it."""
    return sum(CODES[:vocab_size].roll(step, 0) for step in steps)


@torch.no_grad()
def counting(family="qwen3", steps=(1,), **changes):
    """The next token is the last one plus one of the steps."""
    shape = {"hidden_size": 64, "tie_word_embeddings": False} | changes
    model = gemma4(**shape, final_logit_softcapping=None) if family == "gemma4_text" else tiny_model(family, **shape)
    for name, weight in *model.named_parameters(), *model.named_buffers():
        if any(part in name for part in ("o_proj", "out_proj", "down_proj", "per_layer_projection.")):
            weight.zero_()
        elif name.endswith("layer_scalar"):
            weight.fill_(1)
    size = model.config.vocab_size
    model.model.embed_tokens.weight[:] = torch.cat([CODES[:size], torch.ones(size, 32)], 1)
    model.model.norm.weight.fill_(0 if family.startswith("qwen3_5") else 1)
    model.lm_head.weight[:] = torch.cat([_head(size, steps), torch.zeros(size, 32)], 1)
    return model


def _blank(block):
    for name, weight in block.weights.items():
        weight.fill_("norm" in name or "base_kernel" in name)
        if "base_kernel" in name:
            weight[:, 1] = 0
    block.weights["embed_tokens.weight"] = block.target.model.embed_tokens.weight.detach().clone()
    return block.weights


def copying_block(target, kind):
    """By RoPE alone, each slot finds the state BEHIND it, and its output layer counts on from that token."""
    block = Block(target, kind, "deepspec" if kind == "dspark" else "z-lab", outputs=(0,))
    weights, within = _blank(block), "layers.0.self_attn."
    angles = BEHIND * 700.0 ** (-2 * torch.arange(HEAD_DIM // 2) / HEAD_DIM)
    weights["fc.weight"][:] = torch.eye(64)
    weights[f"{within}q_proj.weight"][:, -1] = torch.cat([angles * 0 + 1, angles * 0]).repeat(4)
    weights[f"{within}k_proj.weight"][:, -1] = torch.cat([angles.cos(), angles.sin()]).repeat(2)
    weights[f"{within}q_norm.weight"][:] = 50
    weights[f"{within}v_proj.weight"][:, :32] = torch.eye(32)
    for half in 0, 1:
        weights[f"{within}o_proj.weight"][16 * half : 16 * half + 16, 32 * half : 32 * half + 16] = 50 * torch.eye(16)
    size = target.config.vocab_size
    weights["lm_head.weight"] = torch.cat([_head(size, [BEHIND + block.root_predicts]), torch.zeros(size, 32)], 1)
    return block


def markov_block(target):
    """Its Markov head has the model's own logits."""
    block = Block(target, "dspark", "deepspec", outputs=(0,))
    weights = _blank(block)
    weights["markov_head.markov_w1.weight"][:] = CODES[: target.config.vocab_size]
    weights["markov_head.markov_w2.weight"][:] = target.lm_head.weight.detach()[:, :32]
    return block


def counting_assistant(target):
    assistant = Assistant(target)
    for weight in assistant.model.state_dict().values():
        weight.fill_(weight.dim() == 1)
    assistant.model.pre_projection.weight[:, :32] = torch.eye(32)
    assistant.model.model.embed_tokens.weight[:] = _head(288, [1])
    return assistant
