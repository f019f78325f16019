"""Writes the prompts for the cases that Spec-Bench lacks: make_prompts.py SPEC_BENCH.jsonl FOLDER"""

import json
import sys
from pathlib import Path

from forerun.bench.race import batches
from forerun.prompts import read_prompts

OLD_FILE = Path(__file__).parents[1] / "src/forerun/drafting/baselines/lookup.py"
# The 1.7B really makes this edit. Many others it answers with the file unchanged, which flatters a prediction.
EDIT = "Rename the class `_Index` to `_Endings`, and `_LONGEST_KEY` to `_MAX_KEY`."


def edit():
    old = "".join(OLD_FILE.read_text().splitlines(keepends=True)[:60])
    return {
        "category": "edit",
        "prompt": f"```python\n{old}```\n\n{EDIT} Reply with the whole file.",
        "prediction": old,
    }


def story(articles, characters):
    return {"prompt": "\n\n".join(articles)[:characters] + "\n\nTell a story about all this."}


def main(spec_bench, folder):
    prompts = read_prompts(Path(spec_bench))
    articles = [prompt.text for prompt in prompts if prompt.task == "summarization"]
    short = [prompt for [prompt] in batches(prompts, None, 1) if len(prompt.text) < 600]
    files = {
        "edit": [edit()],
        "long": [story(articles[start:], 18_000) for start in (0, 20)],
        "medium": [story(articles[start:], 9_000) for start in (0, 10, 20)],
        "short": [{"category": "short", "prompt": prompt.text} for prompt in short[1:33]],
        "others": [{"prompt": prompt.text} for prompt in short[-50:]],
    }
    for name, lines in files.items():
        Path(folder, f"{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


if __name__ == "__main__":
    main(*sys.argv[1:])
