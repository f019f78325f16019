"""The published drafter that a model gets with nothing to pass."""

import re

from forerun.checkpoint.companions import plain_name
from forerun.checkpoint.files import CONFIG, ModelFiles
from forerun.checkpoint.names import HubName
from forerun.checkpoint.notes import Note
from forerun.errors import ModelError
from forerun.heads.published.base import PublishedDrafter
from forerun.heads.published.kinds import read_published

# Those that lie in a repository of their own, by the name of the model that they were trained for.
KNOWN_PAIRS = {
    **{f"qwen3-{size}": f"deepseek-ai/dspark_qwen3_{size}_block7" for size in ("4b", "8b", "14b")},
    **{
        name.lower(): f"z-lab/{name}-DFlash"
        for name in ("Qwen3.5-4B", "Qwen3.5-9B", "Qwen3.6-35B-A3B", "Qwen3-Coder-30B-A3B", "gpt-oss-20b")
    },
    "qwen3-coder-30b-a3b-instruct": "z-lab/Qwen3-Coder-30B-A3B-DFlash",
    "qwen3.8-27b": "incoai/Qwen3.8-27B-DFlash2",
    "minicpm5-2b": "openbmb/MiniCPM5-2B-DSpark",
    **{
        f"gemma-4-{size.lower()}-it": f"google/gemma-4-{size}-it-assistant" for size in ("E2B", "E4B", "26B-A4B", "31B")
    },
    "qwen3-1.7b": "AngelSlim/Qwen3-1.7B_eagle3",
    "qwen3-32b": "AngelSlim/Qwen3-32B_eagle3",
}


def known_pair(files: ModelFiles, name: str = "") -> str | None:
    """A fine-tune has a name of its own, and so no pair. `name` is the model's, if not that of its files."""
    stated = files.gguf.settings.get("general.name", "") if files.gguf else ""
    # Ollama's names stand for other weights from one release to the next.
    for known_as in str(stated) if files.ollama else name or files.public_name, str(stated):
        # Some who publish GGUF files put the model's owner first.
        for plain in plain_name(known_as), plain_name(re.sub(r"^(.*/)?[^_/]*_", "", known_as)):
            if pair := KNOWN_PAIRS.get(plain):
                return pair
        if not re.fullmatch(r"(model|ggml-model)?", plain_name(known_as)):
            break
    return None


def is_downloaded(pair: str) -> bool:
    return Note.read(HubName(pair).label).has_weights


def pair_advice(files: ModelFiles, pair: str) -> str:
    return f"`forerun pull {files.name} --with-drafter` downloads {pair}, a drafter for this model"


def drafter_in(files: ModelFiles) -> PublishedDrafter:
    if drafter := read_published(files):
        return drafter
    if not (files.gguf or files.has(CONFIG)):
        raise files.missing(CONFIG)
    raise ModelError(f"{files.name} is no drafter of a kind that is supported")


def find_published(files: ModelFiles, *, mtp: bool = True) -> PublishedDrafter | None:
    """The one that comes with the model, or else its known pair, if that is on this machine."""
    if files.companion:
        drafter = drafter_in(files.beside(files.companion))
    elif (pair := known_pair(files)) and is_downloaded(pair):
        drafter = drafter_in(ModelFiles(pair, "drafter"))
    else:
        return None
    return drafter if mtp or drafter.architecture not in ("mtp", "assistant") else None  # llama.cpp calls both MTP
