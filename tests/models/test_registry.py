"""A family lives in its own file: no other source knows it by name."""

import ast
import re
from pathlib import Path

import pytest
from support.families import tiny_model
from support.gguf_models import write_gguf

import forerun
from forerun.models import registry
from forerun.models.checkpoint import Checkpoint

SOURCE = Path(forerun.__file__).parent
NAMES = {*registry.MODULES, *registry.BY_MODEL_TYPE, *registry.BY_GGUF_ARCHITECTURE}
NAMES |= {re.sub(r"\d.*", "", name) for name in NAMES}  # as in startswith("qwen")
NAME = re.compile(rf"(forerun\.models\.)?({'|'.join(NAMES)})(For\w+|Config|\.[\w.]*)?", re.IGNORECASE)
# GGUF names kinds of tokenizer after the models that brought them.
FORMAT_VALUES = {"text/gguf_vocabulary.py": ["gemma4", "llama"]}
FORMAT_VALUES["text/pre_tokenizers.py"] = ["qwen35"]
FORMAT_VALUES["config.py"] = ["llama"]  # a back end's name
# A published drafter's own layers are those of one family, whichever model it drafts for.
FORMAT_VALUES |= {
    "heads/published/assistant.py": ["forerun.models.gemma4"],
    "heads/published/block.py": [
        "Gemma4",
        "forerun.models.gemma3",
        "forerun.models.gemma4",
        "forerun.models.qwen3",
        "qwen3",
    ],
    "heads/published/eagle.py": ["forerun.models.llama"],
    "heads/published/kinds.py": ["gemma4"],
}


def families_named_in(source):
    """Strings that are a family's name, and imports of a family's module."""
    texts = []
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Constant(value=str(text)):
                texts.append(text)
            case ast.Import(names=names):
                texts += [alias.name for alias in names]
            case ast.ImportFrom(module=module, names=names):
                texts += [f"{module}.{alias.name}" for alias in names]
    return sorted(filter(NAME.fullmatch, texts))


@pytest.mark.parametrize(
    "source",
    [
        'a == "gemma3"',
        'a in ("gpt2", "mistral")',
        'a.startswith("qwen")',
        'a == "Phi3ForCausalLM"',
        'header["llama.block_count"]',
        "from forerun.models.llama import FAMILY",
        "from forerun.models import llama",
        "import forerun.models.qwen3",
    ],
)
def test_the_search_finds_each_way_to_name_a_family(source):
    assert families_named_in(source)


def test_no_family_is_named_outside_its_file():
    own = {SOURCE / "models" / f"{name}.py" for name in (*registry.MODULES, "registry")}
    own |= {SOURCE / "checkpoint/ollama_layout.py", SOURCE / "models/templates/__init__.py"}  # tables, by family
    found = {
        path.relative_to(SOURCE).as_posix(): names
        for path in {*SOURCE.rglob("*.py")} - own
        if (names := families_named_in(path.read_text()))
    }
    assert found == FORMAT_VALUES


@pytest.mark.parametrize(("layers", "divisor"), [(2, 16), (62, 48 / 4)])
def test_only_the_largest_gemma_scales_scores_by_its_width(tmp_path, layers, divisor):
    path = write_gguf(tmp_path / "model.gguf", tiny_model("gemma3_text"), header={"gemma3.block_count": layers})
    assert Checkpoint(path).config.attention.scale == divisor**-0.5
