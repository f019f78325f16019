"""A tokenizer.json that tokenizers 1.0 has saved. The platform check `versions` runs this with either generation."""

import json

import pytest
import tokenizers
from support.models import edit_json, write_model
from support.vocabularies import TokenizerFile, byte_tokenizer

from forerun import LLM, ModelError

SCHEMA = {"type": "object", "properties": {"a": {"enum": ["é b", "c"]}}, "required": ["a"]}
FORMAT = {"type": "json_schema", "json_schema": {"schema": SCHEMA | {"additionalProperties": False}}}


def with_pieces():
    spaces = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
    made = TokenizerFile(
        [f"<0x{byte:02X}>" for byte in range(256)] + ["<s>", "</s>", "▁", "a", "▁a"],
        [["▁", "a"]],
        pre_tokenizer={"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False},
        decoder={"type": "Sequence", "decoders": [spaces, {"type": "ByteFallback"}, {"type": "Fuse"}]},
    )
    made.settings["model"]["byte_fallback"] = True
    made.add_special_tokens(["<s>", "</s>"])
    return made


@pytest.mark.parametrize("made", [byte_tokenizer, with_pieces])
def test_it_gives_the_first_formats_answers_or_names_the_library_that_it_needs(tmp_path, made):
    def answers():
        llm, asked = LLM(folder), [{"role": "user", "content": "a </s> é"}]
        free, held = llm.generate(asked, 9, logprobs=2), llm.generate(asked, 40, response_format=FORMAT)
        assert json.loads(held.text)["a"] in ("é b", "c")
        return free.logprobs, held.token_ids

    folder = write_model(tmp_path / "model", "float16")
    made().save(path := folder / "tokenizer.json")
    expected = answers()
    if tokenizers.__version__.startswith("0."):
        edit_json(path, version="2.0")
        with pytest.raises(ModelError, match=r"needs tokenizers 1\.0"):
            LLM(folder)
    else:
        path.write_text(tokenizers.Tokenizer.from_file(str(path)).to_str(), "utf-8")
        assert (json.loads(path.read_bytes())["version"], answers()) == ("2.0", expected)
