"""`forerun.accelerate` beside transformers' own `generate`, with and without prompt lookup. Whole calls are timed.

Where an answer differs from plain `generate`'s, the gap between the model's two best logits there is reported.
"""

import argparse
import os
import tempfile
from collections import defaultdict
from pathlib import Path
from time import perf_counter

import cpuinfo
import torch
import transformers

import forerun
from forerun.bench.race import batches
from forerun.core.prefixes import shared_length
from forerun.prompts import read_prompts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--prompts", type=Path, required=True)
    parser.add_argument("--per-task", type=int, default=1)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--lookup", type=int, nargs="*", default=[2, 4, 10], help="prompt_lookup_num_tokens to try")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tree-nodes", type=int)
    options = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype).to(options.device)
    plain = model.generate
    home = tempfile.TemporaryDirectory()
    os.environ["FORERUN_HOME"] = home.name  # so that no stored table is read: it may have seen the prompts
    forerun.accelerate(model, tree_nodes=options.tree_nodes, learn=False)
    modes = {
        "generate": (plain, {"return_dict_in_generate": True, "output_logits": True}),
        "forerun": (model.generate, {}),
    }
    modes |= {f"lookup {size}": (plain, {"prompt_lookup_num_tokens": size}) for size in options.lookup}
    for generate, _ in modes.values():
        generate(torch.tensor([[1, 2, 3]], device=options.device), max_new_tokens=2, do_sample=False)

    tokens, seconds, equal, gaps, compared = *(defaultdict(float) for _ in range(3)), [], 0
    for turn, (prompt,) in enumerate(batches(read_prompts(options.prompts), options.per_task, 1)):
        inputs = tokenizer.apply_chat_template(prompt.messages(), add_generation_prompt=True, return_tensors="pt")
        inputs, results = inputs.to(options.device), {}
        for mode in [*modes, *modes][turn % len(modes) :][: len(modes)]:  # each takes its turn to go first
            generate, extra = modes[mode]
            start = perf_counter()
            results[mode] = generate(**inputs, max_new_tokens=options.max_tokens, do_sample=False, **extra)
            seconds[mode] += perf_counter() - start
        logits, results["generate"] = results["generate"].logits, results["generate"].sequences
        answers = {mode: ids[0, inputs.input_ids.shape[1] :].tolist() for mode, ids in results.items()}
        for mode, answer in answers.items():
            tokens[mode] += len(answer)
            equal[mode] += answer == answers["generate"]
        same = shared_length(answers["forerun"], answers["generate"])
        compared += min(same + 1, len(logits))
        if answers["forerun"] != answers["generate"]:
            gaps.append(float(logits[same][0].max() - logits[same][0, answers["forerun"][same]]))
        print(prompt.task, {mode: round(total, 1) for mode, total in seconds.items()}, flush=True)

    print(f"{options.model}; {cpuinfo.get_cpu_info()['brand_raw']}; {model.generate.engine.backend.summary}")
    for mode in modes:
        rate = tokens[mode] / seconds[mode]
        ratio = tokens["forerun"] / seconds["forerun"] / rate
        print(f"{mode:10} {rate:6.2f} tokens/s; forerun is {ratio:.2f}x; {equal[mode]:.0f}/{turn + 1} answers equal")
    print(f"{len(gaps)} of {compared} tokens differed first; the logits' gaps there: {gaps}")


if __name__ == "__main__":
    main()
