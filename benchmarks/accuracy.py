"""How far each format's predictions lie from transformers' in float32 (KL), beside llama.cpp on the same files."""

import argparse
import itertools
import subprocess
from pathlib import Path

import numpy as np
import results
import torch
import transformers

from forerun.config import DEFAULT_MODEL, LoadConfig
from forerun.core.prefixes import shared_length
from forerun.core.protocols import Feed, Pass
from forerun.prompts import read_prompts
from forerun.runtime.model import Model

SCORED = 160  # positions at the end of each text


def own_logits(backend, text):
    cache, last = backend.open(), len(text) - SCORED
    for start in range(0, last, backend.prefill_rows):
        chunk = text[start : min(start + backend.prefill_rows, last)]
        backend.forward(Pass([Feed.chain(cache, chunk, 0)]))
        backend.commit(cache, list(range(len(chunk))))
    return backend.forward(Pass([Feed.chain(cache, text[last:], SCORED)])).logits.copy()


def texts_of(model, options):
    prompts = read_prompts(options.prompts)
    if options.context:
        articles = [prompt.text for prompt in prompts if prompt.task == "summarization"]
        encoded = [model.tokenizer.encode("\n\n".join(articles[start:])) for start in range(0, len(articles), 10)]
    else:
        encoded = [model.encode(prompt.prompt()) for prompt in prompts]
    long = [tokens[: options.context + SCORED] for tokens in encoded if len(tokens) >= options.context + SCORED]
    return long[:: len(long) // options.texts][: options.texts]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_logits", help="llama_logits.cpp, built")
    parser.add_argument("prompts", type=Path)
    parser.add_argument("gguf", nargs="+", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--quants", nargs="*", default=["none", "q8", "q4"])
    parser.add_argument("--caches", nargs="+", choices=["f16", "q8"], default=["f16"], help="for the GGUF files")
    parser.add_argument("--context", type=int, default=0, help="tokens before those that are scored")
    parser.add_argument("--texts", type=int, default=6)
    results.add_option(parser)
    options = parser.parse_args()

    texts, rows = texts_of(Model(LoadConfig(model=options.model)), options), []
    # A system message would count once for each text.
    shared = 0 if options.context else min(shared_length(texts[0], text) for text in texts)
    with torch.no_grad():
        exact = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
        expected = torch.cat([exact(torch.tensor([text]), logits_to_keep=SCORED).logits for text in texts])
        del exact

    def divergence(logits):
        wanted, found = (
            values.double().log_softmax(-1) for values in (expected, torch.tensor(logits).view_as(expected))
        )
        every = (wanted.exp() * (wanted - found)).sum(-1)[:, shared:]
        print(f"KL mean {every.mean():.4g} ± {every.std() / every.numel() ** 0.5:.2g}, median {every.median():.3g}")
        return f"{every.mean():.3g}"

    def own(**settings):
        backend = Model(LoadConfig(**settings)).backend
        return divergence(np.stack([own_logits(backend, text) for text in texts]))

    about = {"Context": f"{options.context:,}"}
    for quant in options.quants:
        row = {"Weights": f"`{quant}`", "Cache": "`f32`" if quant == "none" else "`f16`"} | about
        rows.append(row | {"Forerun": own(model=options.model, quant=quant)})
    for path, cache in itertools.product(options.gguf, options.caches):
        command = [options.llama_logits, path, str(len(texts[0])), str(SCORED), cache]
        done = subprocess.run(command, input=np.array(texts, np.int32).tobytes(), capture_output=True, check=True)
        row = {"Weights": path.stem, "Cache": f"`{cache}`"} | about | {"Forerun": own(model=path, cache_type=cache)}
        rows.append(row | {"llama.cpp": divergence(np.frombuffer(done.stdout, np.float32))})
    results.report(options.save, rows)


if __name__ == "__main__":
    main()
