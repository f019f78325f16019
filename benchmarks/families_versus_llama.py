"""Checks each family's arithmetic, on a few random layers in a published model's shape. See docs/models.md.

transformers' logits are the measure, for llama.cpp and for Forerun on the files of the real converters.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import results
import transformers
from converters import convert, ollama

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.families import RECURRENT, error, native, reference, saved, tiny_model, to_mxfp4
from support.library import on_llama
from support.models import logits_of
from support.vocabularies import TokenizerFile, byte_tokenizer

TOKENS = np.random.default_rng(0).integers(256, size=96).tolist()
ROUNDING = 1e-3  # of the logits' norm. Forerun may be as far off as that, or as llama.cpp is with quantised experts
NOT_IN_OLLAMA = "smollm3", "granitemoehybrid"  # its library has llama.cpp's files of them


def sizes(hidden, inner, heads, kv_heads, head_dim, **others):
    own = {"hidden_size": hidden, "intermediate_size": inner, "num_attention_heads": heads, "head_dim": head_dim}
    return own | {"num_key_value_heads": kv_heads, "initializer_range": 0.02} | others


def delta(values, **others):
    heads = {"linear_num_key_heads": 16, "linear_num_value_heads": values}
    return heads | {"linear_key_head_dim": 128, "linear_value_head_dim": 128} | others


def mamba(heads, shared, experts, used):
    own = {"mamba_n_heads": heads, "mamba_d_head": 64, "mamba_d_state": 128, "shared_intermediate_size": shared}
    return own | {"num_local_experts": experts, "num_experts_per_tok": used, "position_embedding_type": "nope"}


# Of hundreds of experts a part is enough, and a stretched RoPE starts early, so that a short text reaches it.
MROPE = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]}
QWEN_EXPERTS = {"num_experts": 32, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
LFM2_EXPERTS = {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 1792, "num_dense_layers": 2}
GEMMA4 = {"global_head_dim": 512, "hidden_size_per_layer_input": 256, "sliding_window": 32}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 4, "moe_intermediate_size": 704}
GEMMA4_EXPERTS |= {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0, "attention_k_eq_v": True}
GEMMA4_EXPERTS["num_global_key_value_heads"] = 2
MODELS = {
    "SmolLM3-3B": ("smollm3", sizes(2048, 11008, 16, 4, 128)),
    "MiniCPM5-1B": ("llama", sizes(1536, 4608, 16, 2, 128)),
    "Ministral-3-3B": ("ministral3", sizes(3072, 9216, 32, 8, 128)),
    "LFM2-1.2B": ("lfm2", sizes(2048, 12288, 32, 8, 64, block_ff_dim=12288, block_multiple_of=256)),
    "LFM2-8B-A1B": ("lfm2_moe", sizes(2048, 7168, 32, 8, 64, **LFM2_EXPERTS)),
    "Granite-4.0-H-Micro": ("granitemoehybrid", sizes(2048, 8192, 32, 8, 64, **mamba(64, 8192, 0, 0))),
    "Granite-4.0-H-Tiny": ("granitemoehybrid", sizes(1536, 512, 12, 4, 128, **mamba(48, 1024, 64, 6))),
    "Qwen3-Next-80B-A3B": (
        "qwen3_next",
        sizes(2048, 5120, 16, 2, 256, **delta(32, **QWEN_EXPERTS, num_experts_per_tok=10)),
    ),
    "Qwen3.5-4B": ("qwen3_5_text", sizes(2560, 9216, 16, 4, 256, **delta(32, rope_parameters=MROPE))),
    "Gemma-4-E4B": ("gemma4_text", sizes(2560, 10240, 8, 2, 256, **GEMMA4)),
    "Gemma-4-26B-A4B": ("gemma4_text", sizes(2816, 2112, 16, 8, 256, **GEMMA4 | GEMMA4_EXPERTS)),
    # Ollama's converter needs the real vocabulary's size.
    "gpt-oss, narrowed": ("gpt_oss", sizes(320, 2880, 64, 8, 64, vocab_size=200064, num_experts_per_tok=6)),
}
_EYE = {"hidden_size": 32, "intermediate_size": 32}
EYES = {
    "qwen3_5_text": {"vision_config": _EYE | {"depth": 1, "num_heads": 2}},
    "gemma4_text": {"vision_config": _EYE | {"num_hidden_layers": 1}, "audio_config": None},
}


def as_published(family, settings, path):
    """The converters do not read all that transformers now writes."""
    config = json.loads(path.read_text())
    text = config.get("text_config", config)
    if family == "granitemoehybrid":
        text["layer_types"] = RECURRENT[family]["layer_types"]
    if family == "gpt_oss":
        text |= {"experts_per_token": text["num_experts_per_tok"], "initial_context_length": 4096}
    if family == "gemma4_text":
        text |= {"per_layer_config": None} | {key: size for key, size in settings.items() if "global" in key}
    if "rope_theta" in text["rope_parameters"] and not family.startswith(("qwen3_5", "ministral")):
        text["rope_theta"] = (rope := text.pop("rope_parameters")).pop("rope_theta")
        text["partial_rotary_factor"] = rope.pop("partial_rotary_factor", 1)
        text["rope_scaling"] = None if rope["rope_type"] == "default" else rope
    path.write_text(json.dumps(config))


def written(family, settings, folder):
    """transformers' logits. The weights are exact in 16 bits, so that no converter rounds them."""
    model = tiny_model(family, **settings)
    if family in EYES:
        config = transformers.AutoConfig.for_model(
            family.removesuffix("_text"), text_config=model.config, **EYES[family]
        )
        seeing = transformers.AutoModelForImageTextToText.from_config(config)
        seeing.model.language_model, seeing.lm_head, model = model.model, model.lm_head, seeing.eval()
    for weight in model.parameters():
        weight.data = weight.data.bfloat16().half().float()
    saved(model, folder)
    pieces = TokenizerFile([*(f"<0x{byte:02X}>" for byte in range(256)), "<s>", "</s>", "a", "b", "ab"], [["a", "b"]])
    words = byte_tokenizer(["abcd"])
    words.vocab |= {f"t{token}": token for token in range(len(words.ids), settings.get("vocab_size", 0))}
    (pieces if family == "gemma4_text" else words).save(folder / "tokenizer.json")
    if family == "gpt_oss":
        to_mxfp4(model, folder, range(118, 121))
    as_published(family, settings, folder / "config.json")
    return reference(model, TOKENS)


def errors_of(family, settings, options, work):
    os.environ |= {"FORERUN_HOME": str(work / "home"), "OLLAMA_MODELS": str(work / "models")}
    expected, flags = written(family, settings, work / "model"), ["--no-mtp"] * family.startswith("qwen")
    paths = {"Safetensors": work / "model", "GGUF": convert(options.source, work / "model", work / "m.gguf", *flags)}
    if options.ollama and family not in NOT_IN_OLLAMA:
        with ollama(options.ollama, work) as create:
            paths["Ollama's file"] = create(work / "model", "random")
    command = [options.llama_logits, paths["GGUF"], str(len(TOKENS)), str(len(TOKENS)), "f16"]
    done = subprocess.run(command, input=np.int32(TOKENS).tobytes(), capture_output=True, check=True)
    found = {"llama.cpp": np.frombuffer(done.stdout, np.float32).reshape(expected.shape)}
    found |= {kind: logits_of(native(path, converted="memory"), TOKENS) for kind, path in paths.items()}
    if options.library:
        backend = on_llama(paths.get("Ollama's file", paths["GGUF"]), cache_gb=0.05, threads=None, cache_type=None)
        found["The llama back end"] = logits_of(backend, TOKENS)
    return {kind: error(logits, expected) for kind, logits in found.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="llama.cpp's")
    parser.add_argument("llama_logits", help="llama_logits.cpp, built")
    parser.add_argument("--ollama", help="its program, of a version that has a converter of its own")
    parser.add_argument("--library", action="store_true", help="the llama back end too")
    parser.add_argument("--only", nargs="+", choices=MODELS, default=MODELS)
    results.add_option(parser)
    options, rows, status = parser.parse_args(), [], 0
    warnings.filterwarnings("ignore", ".*no chat template")
    for name in options.only:
        with tempfile.TemporaryDirectory() as work:
            errors = errors_of(*MODELS[name], options, Path(work))
        status |= not all(one <= max(ROUNDING, 1.2 * errors["llama.cpp"]) for one in errors.values())
        rows.append({"Shape": name} | {kind: f"{one:.0e}" for kind, one in errors.items()})
        print(rows[-1], flush=True)
    results.report(options.save, rows)
    return status


if __name__ == "__main__":
    sys.exit(main())
