import pytest

from forerun import InputError
from forerun.prompts import built_in, read_prompts


def read(tmp_path, data, name="prompts.jsonl"):
    (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return [(prompt.task, prompt.text) for prompt in read_prompts(tmp_path / name)]


@pytest.mark.parametrize("number", ["81", "81.0", '"81"'])
def test_spec_benchs_chats_are_one_task(tmp_path, number):
    lines = f'{{"question_id": {number}, "category": "math", "turns": ["a", "b"]}}\n'
    lines += '{"question_id": 161, "category": "qa", "turns": ["c"]}'
    assert read(tmp_path, lines) == [("chat", "a"), ("qa", "c")]


@pytest.mark.parametrize("name", ["prompts.JSONL", "prompts.txt"])
def test_a_file_as_people_save_it(tmp_path, name):
    saved = '\ufeff\r\n{ "Prompt": "é\u2028b", "CATEGORY": "QA"}\r\n  \r\n {"prompt": "c"} \r\n'
    assert read(tmp_path, saved, name) == [("qa", "é\u2028b"), ("prompts", "c")]


def test_plain_text_has_a_prompt_on_each_line(tmp_path):
    assert read(tmp_path, "\ufeff{x} is what?\r\n\r\ntwo\rthree", "p.txt") == [
        ("prompts", text) for text in ("{x} is what?", "two", "three")
    ]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("\n", "no prompts"),
        ('{"prompt": "a"}\n\n{"prompt": ', "line 3"),
        ('{"text": "a"}', 'line 1.*"prompt"'),
        ('{"turns": [5]}', "line 1"),
        ('{"prompt": "a", "prediction": 5}', "prediction"),
        ("[" * 100_000, "line 1"),
        ('{"prompt": "é"}'.encode("latin-1"), "UTF-8"),
        ('{"prompt": "a"}'.encode("utf-16"), "UTF-8"),
        ('{"prompt": "a"}'.encode("utf-16-le"), "UTF-8"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_bad_file_says_why(tmp_path, data, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, data)


def test_warming_never_sees_the_benchmarks_prompts():
    warm, bench = ({prompt.text for prompt in read_prompts(built_in(name))} for name in ("warm", "bench"))
    assert len(warm) > 50
    assert not warm & bench
