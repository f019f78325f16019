"""How far each format's predictions lie from transformers' in float32 (KL), beside llama.cpp on the same files."""

import argparse
import subprocess
from pathlib import Path

import numpy as np
import torch
import transformers

from forerun.chat.request import ChatRequest
from forerun.config import DEFAULT_MODEL, LoadConfig
from forerun.core.protocols import Feed
from forerun.prompts import read_prompts
from forerun.runtime.model import Model

TEXTS, LENGTH = 6, 160
SHARED_START = 24  # the system message, which every text has


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_logits", help="llama_logits.cpp, built")
    parser.add_argument("prompts", type=Path)
    parser.add_argument("gguf", nargs="+", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--quants", nargs="*", default=["none", "q8", "q4"])
    options = parser.parse_args()

    model = Model(LoadConfig(model=options.model))
    encoded = [model.encode(ChatRequest(prompt.prompt())) for prompt in read_prompts(options.prompts)]
    long = [tokens[:LENGTH] for tokens in encoded if len(tokens) >= LENGTH]
    texts = long[:: len(long) // TEXTS][:TEXTS]
    with torch.no_grad():
        expected = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)(
            torch.tensor(texts)
        ).logits

    def report(name, logits):
        logits = torch.tensor(logits).view_as(expected)
        wanted, found = (values[:, SHARED_START:].double().log_softmax(-1) for values in (expected, logits))
        divergence = (wanted.exp() * (wanted - found)).sum(-1)
        largest = (logits - expected).abs().max()
        print(f"{name}: KL mean {divergence.mean():.4g}, median {divergence.median():.3g}; logits off by {largest:.2g}")

    def report_own(name, config):
        backend = Model(config).backend
        report(name, np.stack([backend.forward([Feed.chain(backend.open(), text, LENGTH)]).copy() for text in texts]))

    for quant in options.quants:
        report_own(quant, LoadConfig(model=options.model, quant=quant))
    for path in options.gguf:
        report_own(f"{path.name}, Forerun", LoadConfig(model=path))
        tokens = np.array(texts, np.int32).tobytes()
        done = subprocess.run([options.llama_logits, path, str(LENGTH)], input=tokens, capture_output=True, check=True)
        report(f"{path.name}, llama.cpp", np.frombuffer(done.stdout, np.float32))


if __name__ == "__main__":
    main()
