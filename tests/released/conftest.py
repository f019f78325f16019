import pytest
from released.common import load
from support.models import edit_json, write_model

# It shows every field of a message, and has Hermes' form of tool calls.
TEMPLATE = (
    "{{ preamble }}{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}"
    "<s>{{ m.role }}{{ m.name }}{{ m.tool_call_id }}: {{ m.reasoning_content }}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}"
    "{{ eos_token }}{% endfor %}<s>assistant: "
)


def _letters_only(tensors):
    """The first hidden unit is a constant, which counts against every token but a letter."""
    tensors["model.embed_tokens.weight"][:, 0] = 0.2
    for name, values in tensors.items():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            values[0] = 0
    others = [token for token in range(261) if not (token < 94 and chr(token + 33).isalpha())]
    tensors["lm_head.weight"][others, 0] = -250


@pytest.fixture(scope="session")
def talker(tmp_path_factory):
    """A tiny model with a long context, which says one letter a token and never ends by itself."""
    folder = write_model(tmp_path_factory.mktemp("talker"), edit=_letters_only, max_position_embeddings=200_000)
    edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE)
    return folder


@pytest.fixture
def llm(talker):
    with load(talker, tree_nodes=6) as loaded:
        yield loaded
