"""OpenAI's cl100k_base without its download: SmolLM3's vocabulary begins with it."""

import base64
import hashlib
import json
from pathlib import Path

from huggingface_hub import hf_hub_download
from support.vocabularies import SPELLING

_SOURCE = "https://openaipublic.blob.core.windows.net/encodings/cl100k_base.tiktoken"  # only the key of its cache
_SHA256, _TOKENS = "223921b76ee99bde995b7ff738513eef100fb51d18c93597a113bcffe865b2a7", 100_256


def seeded_tiktoken(folder, monkeypatch):
    """Fills tiktoken's cache, for this process and those that it starts, and returns the tokenizer."""
    import tiktoken

    vocabulary = json.loads(Path(hf_hub_download("HuggingFaceTB/SmolLM3-3B", "tokenizer.json")).read_bytes())["model"][
        "vocab"
    ]
    byte_of = {letter: byte for byte, letter in SPELLING.items()}
    tokens = sorted(vocabulary, key=vocabulary.get)[:_TOKENS]
    data = b"".join(
        b"%s %d\n" % (base64.b64encode(bytes(map(byte_of.get, token))), at) for at, token in enumerate(tokens)
    )
    assert hashlib.sha256(data).hexdigest() == _SHA256  # or tiktoken would go to the network
    folder.mkdir(exist_ok=True)
    (folder / hashlib.sha1(_SOURCE.encode()).hexdigest()).write_bytes(data)
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", str(folder))
    return tiktoken.get_encoding("cl100k_base")
