"""What the tests of release 0.1.0's public surface share. They import nothing internal."""

from pathlib import Path

from forerun import LLM

HEADS = Path(__file__).with_name("heads-1")  # for the tiny model
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
END = 257
SEEDED = {"temperature": 1.0, "seed": 1}
# Each of these changes the talker's answer from what it is with SEEDED alone.
SAMPLING = {
    "temperature": 0.5,
    "seed": 2,
    "top_k": 3,
    "top_p": 0.5,
    "min_p": 0.5,
    "repetition_penalty": 3.0,
    "presence_penalty": 1.5,
    "frequency_penalty": 1.5,
}


def user(text):
    return [{"role": "user", "content": text}]


def load(model, **settings):
    return LLM(model, **{"threads": 1, "learn": False, "progress": False} | settings)


def tables(home):
    return {path.name: path.read_bytes() for path in home.glob("tables/*.npz")}


def weights(home):
    return sorted(path.name for path in home.glob("weights/*.bin"))
