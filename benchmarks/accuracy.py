"""How far each format's predictions lie from transformers' in float32 (KL), beside llama.cpp on the same files."""

import argparse
import subprocess
from pathlib import Path

import numpy as np
import torch
import transformers

from forerun.config import DEFAULT_MODEL, LoadConfig
from forerun.core.prefixes import shared_length
from forerun.core.protocols import Feed, Pass
from forerun.prompts import read_prompts
from forerun.runtime.model import Model

LENGTH = 160


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_logits", help="llama_logits.cpp, built")
    parser.add_argument("prompts", type=Path)
    parser.add_argument("gguf", nargs="+", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--quants", nargs="*", default=["none", "q8", "q4"])
    parser.add_argument("--texts", type=int, default=6)
    options = parser.parse_args()

    model = Model(LoadConfig(model=options.model))
    encoded = [model.encode(prompt.prompt()) for prompt in read_prompts(options.prompts)]
    long = [tokens[:LENGTH] for tokens in encoded if len(tokens) >= LENGTH]
    texts = long[:: len(long) // options.texts][: options.texts]
    shared = min(shared_length(texts[0], text) for text in texts)  # the system message would count once for each text
    with torch.no_grad():
        expected = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)(
            torch.tensor(texts)
        ).logits

    def report(name, logits):
        logits = torch.tensor(logits).view_as(expected)
        wanted, found = (values.double().log_softmax(-1) for values in (expected, logits))
        every = (wanted.exp() * (wanted - found)).sum(-1)
        divergence, opening = every[:, shared:], every[0, :shared]
        largest = (logits - expected).abs().max()
        error = divergence.mean(1).std() / len(texts) ** 0.5
        print(
            f"{name}: KL mean {divergence.mean():.4g} (standard error {error:.2g}), median {divergence.median():.3g};"
            f" logits off by {largest:.2g}; the {shared} shared positions add up to {opening.sum():.3g},"
            f" of which the worst has {opening.max():.3g}",
            flush=True,
        )

    def report_own(name, config):
        backend = Model(config).backend
        report(
            name,
            np.stack(
                [backend.forward(Pass([Feed.chain(backend.open(), text, LENGTH)])).logits.copy() for text in texts]
            ),
        )

    for quant in options.quants:
        report_own(quant, LoadConfig(model=options.model, quant=quant))
    for path in options.gguf:
        report_own(f"{path.name}, Forerun", LoadConfig(model=path))
        tokens = np.array(texts, np.int32).tobytes()
        done = subprocess.run([options.llama_logits, path, str(LENGTH)], input=tokens, capture_output=True, check=True)
        report(f"{path.name}, llama.cpp", np.frombuffer(done.stdout, np.float32))


if __name__ == "__main__":
    main()
