"""Random LoRA adapters, as PEFT saves them and as llama.cpp's converter writes them."""

import re

import gguf
import numpy as np
import peft
import torch
from support.gguf_models import finished


def adapted(model, folder, size=0.05, **options):
    """The model under an adapter, which is saved in `folder`."""
    torch.manual_seed(1)
    config = peft.LoraConfig(**{"r": 16, "lora_alpha": 24, "target_modules": "all-linear"} | options)
    tuned = peft.get_peft_model(model, config).eval()
    for weight in tuned.parameters():
        if weight.requires_grad:
            weight.data += size * torch.randn_like(weight)
    tuned.save_pretrained(folder, save_embedding_layers=False)
    return tuned


def write_adapter_gguf(path, tuned, kind):
    """Of a Llama."""
    config, writer = tuned.config, gguf.GGUFWriter(path, "llama")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", tuned.peft_config["default"].lora_alpha)
    for name, weight in peft.get_peft_model_state_dict(tuned, save_embedding_layers=False).items():
        module, embedding, half = re.match(r"base_model\.model\.(.*)\.lora_(embedding_)?([AB])", name).groups()
        values = weight.numpy().T if embedding and half == "A" else weight.numpy()
        if half == "B" and module.endswith(("q_proj", "k_proj")):
            values = values.reshape(-1, 2, config.head_dim // 2, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        stored = np.ascontiguousarray(values, {"F32": "f4", "F16": "f2"}[kind])
        writer.add_tensor(f"{names.get_name(module)}.weight.lora_{half.lower()}", stored)
    return finished(writer, path)
