import os
from pathlib import Path

import pytest
from support.ollama_store import add_to_ollama

from forerun import InputError, ModelError
from forerun.checkpoint.names import HubName, choose_gguf, gguf_models, parse_name

FILES = gguf_models(
    [
        *(f"M-4B-{tag}.gguf" for tag in ("Q4_K_M", "UD-Q4_K_M", "UD-Q4_K_XL", "IQ4_XS", "BF16", "Q2_K", "Q2_K_L")),
        *(f"Q8_0/M-4B-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)),
        *("mmproj-F16.gguf", "mtp-M-Q4_K_M.gguf", "imatrix.gguf", "README.md", "../M-Q6_K.gguf"),
    ]
)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gpt2", HubName("gpt2")),
        ("o/r:q4_k_m", HubName("o/r", tag="q4_k_m")),
        ("hf.co/o/r:Q8_0", HubName("o/r", tag="Q8_0")),
        ("HF.co/o/r:latest", HubName("o/r")),
        ("hf://o/r/a/m.gguf", HubName("o/r", "a/m.gguf")),
        ("o/r:m.Q8_0.gguf", HubName("o/r", "m.Q8_0.gguf")),
        ("https://huggingface.co/o/r/", HubName("o/r")),
        ("https://huggingface.co/o/r/tree/main", HubName("o/r")),
        ("https://huggingface.co/o/r/tree/refs%2Fpr%2F1", HubName("o/r", revision="refs/pr/1")),
        ("https://huggingface.co/o/r/blob/v1/a/m.gguf", HubName("o/r", "a/m.gguf", revision="v1")),
        ("https://huggingface.co/o/r/resolve/main/m%2Bx.gguf?download=true", HubName("o/r", "m+x.gguf")),
        ("https://huggingface.co/o/r?show_file_info=m.gguf", HubName("o/r", "m.gguf")),
    ],
)
def test_names_on_the_hub(name, expected):
    assert parse_name(name) == expected


@pytest.mark.parametrize(
    "name", ["https://example.com/o/r", "hf.co/", "o/r:", "o/r:a:b", "o/r/../x.gguf", "m.gguf", "", "a/b/c"]
)
def test_other_names_are_refused(name):
    with pytest.raises(ModelError):
        parse_name(name)


def test_two_revisions_are_refused():
    with pytest.raises(InputError, match=r"v1.*v2"):
        parse_name("hf.co/o/r/tree/v1", "v2")


@pytest.mark.parametrize(
    ("tag", "file"),
    [
        ("", "M-4B-Q4_K_M.gguf"),
        ("ud-q4_k_m", "M-4B-UD-Q4_K_M.gguf"),
        ("Q4_K_XL", "M-4B-UD-Q4_K_XL.gguf"),
        ("Q2_K", "M-4B-Q2_K.gguf"),
        ("Q8_0", "Q8_0/M-4B-Q8_0-00001-of-00002.gguf"),
    ],
)
def test_a_tag_is_a_whole_word(tag, file):
    assert choose_gguf(FILES, tag, "it") == file


@pytest.mark.parametrize("tag", ["F16", "Q4_K", "Q6_K", "Q4_XS"])
def test_a_miss_lists_the_models_and_nothing_else(tag):
    with pytest.raises(ModelError, match=r"M-4B-BF16\.gguf") as caught:
        choose_gguf(FILES, tag, "it")
    assert not any(word in str(caught.value) for word in ("mmproj", "00002-of", "README"))


def test_without_a_tag_nothing_is_guessed():
    assert choose_gguf(["m-F16.gguf", "m-Q8_0.gguf"], "", "it") == "m-Q8_0.gguf"
    assert choose_gguf(["m.gguf"], "", "it") == "m.gguf"
    for files in ["m-F16.gguf", "m-Q2_K.gguf"], ["m-1B-Q4_K_M.gguf", "m-13B-it-Q4_K_M.gguf"]:
        with pytest.raises(ModelError, match=", ".join(files)):
            choose_gguf(files, "", "it")


def test_ollama_s_names():
    store = Path(os.environ["OLLAMA_MODELS"])
    names = {
        "registry.ollama.ai/library/llama3.2/3b": ["llama3.2:3b", "Llama3.2:3B", "library/llama3.2:3b"],
        "registry.ollama.ai/library/mistral/latest": ["mistral:latest", "mistral"],
        "registry.ollama.ai/ann/own/latest": ["ann/own:latest"],
        "hf.co/o/R-GGUF/Q4_K_M": ["hf.co/o/R-GGUF:Q4_K_M"],
    }
    for place, spellings in names.items():
        add_to_ollama(store, place, model=place.encode())
        for name in map(parse_name, spellings):
            assert (name.path.read_text(), name.ollama.name) == (place, spellings[0])
    assert parse_name("ann/own") == HubName("ann/own")
    with pytest.raises(ModelError, match=r"Ollama has .*llama3\.2:3b, mistral:latest"):
        parse_name("llama3.2:1b")


@pytest.mark.parametrize(
    ("layers", "damage", "cause"),
    [
        ({}, None, "no GGUF file"),
        ({"model": b"a"}, lambda text: text.replace("sha256:c", "sha256:d"), "has lost"),
        ({"model": b"a"}, lambda text: text.replace("sha256:", "../../"), "damaged"),
        ({"model": b"a"}, lambda text: text[:-3], "damaged"),
    ],
)
def test_a_model_of_ollama_s_that_cannot_be_used(layers, damage, cause):
    manifest = add_to_ollama(Path(os.environ["OLLAMA_MODELS"]), "registry.ollama.ai/library/m/1b", **layers)
    manifest.write_text((damage or str)(manifest.read_text()))
    with pytest.raises(ModelError, match=cause):
        parse_name("m:1b")
