import pytest
from support.models import edit_json, load, write_model
from support.vocabularies import byte_tokenizer

from forerun import InputError, ModelError
from forerun.chat.request import ChatRequest, as_prompt
from forerun.chat.template import ChatTemplate
from forerun.text.tokenizer import MAX_CHARACTERS

HI = [{"role": "user", "content": "hi"}]


def rendered_by(model, messages):
    return load(model).renderer.prompt(ChatRequest(messages)).text


def test_users_text_is_never_a_template(tiny):
    rendered = rendered_by(tiny, [{"role": "user", "content": "{{ 6 * 7 }}"}])
    assert rendered == "<s>user: {{ 6 * 7 }}</s><s>assistant: "


def test_content_may_be_a_list_of_text_parts(tiny):
    parts = [{"type": "text", "text": text} for text in ("h", "", "i ", "j")]
    assert rendered_by(tiny, [{"role": "user", "content": parts}]) == "<s>user: h\ni j</s><s>assistant: "


@pytest.mark.parametrize("source", ["{{ ''.__class__.__mro__ }}", "{{ messages.clear() }}", "{% if %}", "{{ 1 / 0 }}"])
def test_a_template_is_held_in_its_sandbox(source):
    with pytest.raises(ModelError, match="chat template"):
        ChatTemplate(source, {}).render(HI)


def test_marks_for_training_change_no_text():
    source = "<{%- generation -%} {{ messages[0].content }} {%- endgeneration -%}>"
    assert ChatTemplate(source, {}).render(HI) == "<hi>"


@pytest.mark.parametrize("source", ["", " \n"])
def test_a_blank_template_is_none(source):
    with pytest.raises(InputError, match="no chat template"):
        ChatTemplate(source, {}).render(HI)


def test_a_template_may_refuse_messages():
    with pytest.raises(InputError, match="must alternate"):
        ChatTemplate("{{ raise_exception('must alternate') }}", {}).render(HI)


def test_where_templates_are_found(tmp_path):
    folder = write_model(tmp_path / "model")
    edit_json(folder / "tokenizer_config.json", chat_template=[{"name": "default", "template": "named"}])
    assert rendered_by(folder, HI) == "named"
    (folder / "tokenizer_config.json").unlink()
    with pytest.raises(InputError, match="--raw"):
        rendered_by(folder, HI)
    (folder / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfown\r\nfile")
    assert rendered_by(folder, HI) == "own\nfile"


def test_a_saved_truncation_never_cuts_a_prompt(tmp_path):
    folder, core = write_model(tmp_path / "model"), byte_tokenizer()
    core.settings["truncation"] = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    core.save(str(folder / "tokenizer.json"))
    assert len(load(folder).encode("x" * 50)) == 50


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ([], "no messages"),
        (None, "string or a list"),
        (HI[0], "string or a list"),
        (["hi"], "role"),
        ([{"role": "user"}], "content"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "text parts"),
        ("\ud800", "Unicode"),
        ("x" * (MAX_CHARACTERS + 1), "limit"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_bad_prompts(tiny, prompt, cause):
    with pytest.raises(InputError, match=cause):
        load(tiny).encode(as_prompt(prompt))
