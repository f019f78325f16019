import json

import pytest
from support.models import load

from forerun import InputError
from forerun.train.examples import read_examples

ASKED, ANSWERED = "<s>user: Hi</s><s>assistant: ", "<s>user: Hi</s><s>assistant: Yes</s><s>assistant: "


@pytest.fixture
def read(tiny, tmp_path):
    def read(*records, raw=False):
        model, path = load(tiny, "q8", 1), tmp_path / "data.jsonl"
        path.write_text("\n".join(map(json.dumps, [{"prompt": "other"}, *records])))
        decode = model.tokenizer.core.decode
        texts = [
            (decode(e.tokens, False), decode(e.tokens[: e.answer_start], False))
            for e in read_examples(path, model, raw)
        ]
        return [pair for pair in texts if "other" not in pair[0]]

    return read


@pytest.mark.parametrize(
    "record",
    [
        {
            "messages": [
                {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
                {"role": "assistant", "content": "Yes"},
            ]
        },
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yes"}]},
        {"Conversations": [{"From": "Human", "Value": "Hi"}, {"from": "GPT", "value": "Yes"}], "id": 7},
    ],
)
def test_a_finished_conversation_keeps_its_answer(read, record):
    assert read(record) == [(ANSWERED, ASKED)]


def test_prompts_and_open_conversations_are_left_for_the_model_and_taken_once(read):
    assert read({"prompt": "Hi"}, {"turns": ["Hi"]}, {"messages": [{"role": "user", "content": "Hi"}]}) == [
        (ASKED, ASKED)
    ]
    assert read({"prompt": "Hi"}, raw=True) == [("Hi", "Hi")]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ([], 'expected an object with a "prompt" string, or'),
        ({"prompt": 3}, "expected an object"),
        ({"messages": []}, "a conversation must be a list"),
        ({"conversations": [{"from": "human", "value": "a"}, {"value": "b"}]}, "message 2 needs a role"),
        ({"messages": [{"role": "user", "content": None}]}, "a message's content must be a string"),
        ({"prompt": "x" * 400}, "the prompt has 420 tokens, which leaves no room in the model's context of 320"),
    ],
)
def test_a_bad_line_is_reported_with_its_number(read, record, message):
    with pytest.raises(InputError, match=f"data.jsonl, line 3: {message}"):
        read({"prompt": "fine"}, record)


def test_one_prompt_is_too_few(read):
    with pytest.raises(InputError, match="at least two"):
        read({"prompt": "other"})
