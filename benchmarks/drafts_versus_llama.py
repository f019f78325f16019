"""Checks the arithmetic of every kind of published drafter against llama-server's. See docs/drafters.md.

It builds random drafters in the published layouts, and converts them with llama.cpp's converter. The server is told
to accept drafts at random, so its answers show them. Forerun must rank each of them first, from either file.
"""

import argparse
import re
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

from converters import convert
from versus_llama import server

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import blocks, eagle
from support.assistant import Assistant, gemma4
from support.fakes import new_request
from support.families import native, saved, tiny_model
from support.heads import follow, network_of
from support.models import edit_json
from support.mtp import WithMtp
from support.vocabularies import byte_tokenizer

from forerun.drafting.network import Query
from forerun.drafting.networks.block import BlockNetwork
from forerun.heads.files import read_heads

DRAFTS, SHARED = 7, 70
TIE = 0.99  # of the best token's probability
# The other layouts are those that llama.cpp does not convert, or runs otherwise than they were trained.
BLOCKS = (
    *("DFlash", "DFlash with two-way windows", "DFlash with causal layers", "DSpark", "DSpark with neighbouring pairs"),
    *("DSpark for Gemma 4", "DSpark of speculators", "DFlash2", "DFlash2 with scaled logits"),
)
EAGLES = "authors", "speculators", "own layers"
LONG = {"max_position_embeddings": 2048}


def cases():
    """Each one's name, llama.cpp's type for it, and a function that writes the model and the drafter."""

    def pair(target, drafter):
        return lambda work: (saved(target, work / "model"), drafter.saved(work / "drafter"))

    qwen = tiny_model("qwen3", num_hidden_layers=6, hidden_size=64, **LONG)
    gemma = gemma4(
        num_hidden_layers=6, layer_types=["sliding_attention", "full_attention"] * 3, num_kv_shared_layers=2, **LONG
    )
    for name in BLOCKS:
        target = gemma if blocks.LAYOUTS[name].get("gemma") else qwen
        yield name, "draft-dflash", pair(target, blocks.Block(target, **blocks.LAYOUTS[name]))
    for name in EAGLES:
        yield f"EAGLE-3, {name}", "draft-eagle3", pair(qwen, eagle.Eagle(qwen, **eagle.LAYOUTS[name]))

    def mtp(work):
        rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
        model = WithMtp("qwen3_5_text", linear_value_head_dim=16, rope_parameters=rope, **LONG).saved(work / "model")
        edit_json(model / "config.json", architectures=["Qwen3_5ForCausalLM"])
        return model, None

    yield "Gemma 4 assistant", "draft-mtp", pair(gemma, Assistant(gemma))
    yield "MTP layer in its own file", "draft-mtp", mtp


def answers(command, log):
    """Two prompts, of which the second reuses a part of the first's cache; each with its answer and its steps."""
    prompts, found = [list(range(30, 130)), [*range(30, 30 + SHARED), *range(200, 215)]], []
    with log.open("w") as file, server(command, file) as post:
        for prompt in prompts:
            reply = post(
                "/completion", prompt=prompt, n_predict=560, temperature=0, ignore_eos=True, return_tokens=True
            )
            found.append((prompt, reply["tokens"]))
    steps = defaultdict(list)
    for task, size in re.findall(r"task +(\d+) \| add accepted.*ids.size=(\d+)", log.read_text(errors="replace")):
        steps[task].append(int(size))
    return [(*answer, sizes) for answer, sizes in zip(found, steps.values(), strict=True)]


def compare(model, drafter, found):
    backend, tally, earlier = native(model), Counter(), None
    network = network_of(backend, read_heads(drafter))
    for prompt, answer, sizes in found:
        request, cache, place = new_request([*prompt, answer[0]]), backend.open(), 1
        if earlier:
            # The engine reuses one position less. llama.cpp keeps that one, which EAGLE-3 read with the old next token.
            network.resume(request, network.snapshot(earlier), SHARED)
            follow(backend, network, new_request(prompt[: SHARED + 1]), cache)  # for the model's cache alone
        for size in sizes[:-3]:  # the last blocks may be cut to the answer's limit
            follow(backend, network, request, cache)
            for depth, draft in enumerate(answer[place : place + size - 1]):
                [tokens], [shares] = network.rank([Query(request, [depth - 1], [answer[place + depth - 1]])])
                tie = draft in tokens[shares > TIE * shares[0]]
                tally["equal" if draft == tokens[0] else "ties" if tie else "different"] += 1
                tally["at the last slot"] += depth == DRAFTS - 1
            request.tokens += answer[place : place + size]
            place += size
            tally["steps after reuse" if earlier else "steps"] += 1
        earlier = request
    return tally


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="llama.cpp's source folder")
    parser.add_argument("server", help="its llama-server")
    parser.add_argument("--only", default="", help="the cases whose name holds this")
    options, failed = parser.parse_args(), False
    BlockNetwork.slots = DRAFTS  # the server's blocks are never shortened
    for name, kind, write in (case for case in cases() if options.only in case[0]):
        with tempfile.TemporaryDirectory() as scratch:
            model, drafter = write(work := Path(scratch))
            vocabulary = byte_tokenizer()  # the converter cuts Gemma's embedding to its size
            vocabulary.add_tokens([f"t{token}" for token in range(258, 288)] * ("Gemma" in name))
            for folder in filter(None, (model, drafter)):
                vocabulary.save(folder / "tokenizer.json")
            own = ["--target-model-dir", model] if drafter else ["--mtp"]
            target = convert(options.source, model, work / "model.gguf", *[] if drafter else ["--no-mtp"])
            converted = convert(options.source, drafter or model, work / "drafter.gguf", *own)
            command = [options.server, "-m", target, "-md", converted, "--spec-type", kind, "-v", "-t", "1", "-np", "1"]
            command += ["--spec-draft-n-max", str(DRAFTS), "--spec-draft-p-min", "0", "--spec-synth-len", "5"]
            command += ["-c", "2048", "-fa", "off", "-ctk", "f32", "-ctv", "f32", "-ctkd", "f32", "-ctvd", "f32"]
            found = answers(command, work / "server.log")
            for form, files in ("safetensors", (model, drafter)), ("GGUF", (target, converted)):
                if files[1]:
                    tally = compare(*files, found)
                    failed |= bool(tally["different"]) or not tally["equal"]
                    print(
                        f"{name}, {form}: {', '.join(f'{count} {what}' for what, count in sorted(tally.items()))}",
                        flush=True,
                    )
    return failed


if __name__ == "__main__":
    sys.exit(main())
