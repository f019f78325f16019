"""Tiny random checkpoints, written as transformers would save them."""

import json
import subprocess
import sys

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file
from support.vocabularies import byte_tokenizer

from forerun.config import LoadConfig
from forerun.core.protocols import Feed, Pass
from forerun.runtime.model import Model

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}<s>assistant: "
# No size is a multiple of a panel or a block.
CONFIG = {
    "model_type": "llama",
    "vocab_size": 261,
    "hidden_size": 72,
    "intermediate_size": 104,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 320,
    "rms_norm_eps": 1e-5,
    "rope_theta": 5000.0,
    "tie_word_embeddings": False,
    "eos_token_id": 257,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def random_tensors(config, seed=0):
    hidden, inner, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    size = config.get("head_dim", hidden // heads)
    keys = config["num_key_value_heads"] * size
    shapes = {"model.embed_tokens": (config["vocab_size"], hidden), "model.norm": (hidden,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head"] = shapes["model.embed_tokens"]
    per_layer = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        "self_attn.q_proj": (heads * size, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, heads * size),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    for layer in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in per_layer.items()}
    random = np.random.default_rng(seed)
    return {
        f"{name}.weight": random.uniform(0.5, 1.5, shape)
        if len(shape) == 1
        else random.normal(0, shape[1] ** -0.5, shape)
        for name, shape in shapes.items()
    }


def write_model(folder, dtype=ml_dtypes.bfloat16, shards=1, edit=None, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    config = CONFIG | changes
    tensors = {name: values.astype(dtype) for name, values in random_tensors(config).items()}
    if edit:
        edit(tensors)
    places = {
        name: f"model-{at % shards}.safetensors" if shards > 1 else "model.safetensors"
        for at, name in enumerate(tensors)
    }
    for file in set(places.values()):
        save_file({name: tensors[name] for name in places if places[name] == file}, folder / file, {"format": "pt"})
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE, "eos_token": "</s>"}))
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    return folder


def load(model, quant=None, threads=None, progress=False, **options):
    return Model(LoadConfig(model=model, quant=quant, threads=threads, progress=progress, **options))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def chain(cache, tokens):
    return Feed.chain(cache, list(tokens), len(tokens))


def logits_of(backend, tokens):
    return np.array(backend.forward(Pass([chain(backend.open(), tokens)])).logits)


def command(*arguments):
    return [sys.executable, "-m", "forerun", *map(str, arguments)]


def forerun(*arguments, stdin=b""):
    """The real command, in a process of its own."""
    done = subprocess.run(command(*arguments), input=stdin, capture_output=True, check=False)
    return done.returncode, done.stdout.decode(), done.stderr.decode()
