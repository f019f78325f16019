"""Writes the prompts for the cases that Spec-Bench lacks: make_prompts.py SPEC_BENCH.jsonl FOLDER"""

import json
import sys
from pathlib import Path

from forerun.bench.race import batches
from forerun.prompts import read_prompts

SOURCE = Path(__file__).parents[1] / "src/forerun"
EDITS = {
    "backends/native/cpu.py": "Rename the variable `limit` to `tightest`.",
    "drafters/lookup.py": "Change _LONGEST_KEY from 3 to 4.",
}


def edit(name, instruction):
    old = "".join((SOURCE / name).read_text().splitlines(keepends=True)[:60])
    prompt = f"```python\n{old}```\n\n{instruction} Reply with the whole file."
    return {"category": "edit", "prompt": prompt, "prediction": old}


def main(spec_bench, folder):
    prompts = read_prompts(Path(spec_bench))
    articles = [prompt.text for prompt in prompts if prompt.task == "summarization"]
    short = [prompt for [prompt] in batches(prompts, None, 1) if len(prompt.text) < 600]
    files = {
        "edit": [edit(*item) for item in EDITS.items()],
        "long": [
            {"prompt": "\n\n".join(articles[start:])[:18_000] + "\n\nTell a story about all this."} for start in (0, 20)
        ],
        "short": [{"category": "short", "prompt": prompt.text} for prompt in short[1:33]],
        "others": [{"prompt": prompt.text} for prompt in short[-50:]],
    }
    for name, lines in files.items():
        Path(folder, f"{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


if __name__ == "__main__":
    main(*sys.argv[1:])
