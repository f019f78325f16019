"""Faults that users met in other engines, on a real model. Each boundary must fall inside a step of several tokens."""

import pytest
from support.models import REAL_MODEL

from forerun import LLM, InputError

LOOP = "red green blue " * 8 + "red"
QUESTIONS = [[{"role": "user", "content": f"Name {count} rivers."}] for count in range(2, 10)]


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    home = tmp_path_factory.mktemp("real")

    def loaded(**settings):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("FORERUN_HOME", str(home))
            return LLM(REAL_MODEL, learn=False, **settings)

    return loaded


@pytest.fixture(scope="module")
def plain(load):
    return load(drafter="none", threads=1)


@pytest.fixture(scope="module", params=["lookup", "recycling", "auto"])
def llm(request, load):
    model = load(drafter=request.param, tree_nodes=12)
    model.generate(LOOP, max_tokens=12)  # fills recycling's rows
    return model


def same(llm, plain, prompt, **options):
    output, expected = llm.generate(prompt, **options), plain.generate(prompt, **options)
    assert (output.token_ids, output.text, output.logprobs) == (expected.token_ids, expected.text, expected.logprobs)
    assert output.stats.steps < expected.stats.steps
    return output


def test_greedy_tokens_are_the_same(llm, plain):
    assert same(llm, plain, LOOP, max_tokens=24).text == " green blue red" * 8
    same(llm, plain, [{"role": "user", "content": "Write a Python function that adds two numbers."}], max_tokens=48)


def test_nothing_follows_the_end_of_text(llm):
    turn = "<|im_start|>user\nSay it.<|im_end|>\n<|im_start|>assistant\n"
    prompt = (turn + "red green blue<|im_end|>\n") * 5 + turn
    for _ in range(3):
        output = llm.generate(prompt)
    assert (output.text, output.token_ids[3:], output.finish_reason) == ("red green blue", [2], "stop")
    assert output.stats.steps < 3


@pytest.mark.parametrize(
    ("stop", "text", "tokens"), [("blue", " green ", 2), ("een blu", " gr", 2), ("red gr", " green blue ", 4)]
)
def test_stop_strings(llm, stop, text, tokens):
    stream = llm.stream(LOOP, stop=stop)
    assert "".join(stream) == stream.output.text == text
    assert (len(stream.output.token_ids), stream.output.finish_reason, stream.output.stats.steps) == (tokens, "stop", 1)
    assert stream.source != "model" or stop == "een blu"  # whose last piece is the prompt's own token


def test_stop_ids(llm, plain):
    red = plain.generate(LOOP, max_tokens=3).token_ids[-1]
    output = same(llm, plain, LOOP, stop_token_ids=[red])
    assert (output.text, output.token_ids[-1], output.finish_reason) == (" green blue", red, "stop")


def test_max_tokens_is_exact(llm):
    for count in range(1, 13):
        output = llm.generate(LOOP, max_tokens=count)
        assert (len(output.token_ids), output.finish_reason) == (count, "length")
        assert output.stats.steps < count - 1 or count < 3


def test_the_context_is_filled_and_never_exceeded(llm, monkeypatch):
    monkeypatch.setattr(llm._maker, "_max_context", 29)  # LOOP has 25 tokens
    output = llm.generate(LOOP)
    assert (len(output.token_ids), output.finish_reason, output.stats.steps) == (4, "length", 1)


def test_a_prompt_longer_than_the_context_is_refused(plain):
    with pytest.raises(InputError, match=r"9000 tokens.*8192"):
        plain.generate(" red" * 9000)


@pytest.mark.parametrize(
    "options",
    [
        {"frequency_penalty": 2},
        {"frequency_penalty": 0.8, "presence_penalty": 2},
        {"frequency_penalty": 1, "repetition_penalty": 1.1},
    ],
    ids=str,
)
def test_penalties_count_tokens_of_the_same_step(llm, plain, options):
    llm.generate(LOOP, max_tokens=12)
    assert same(llm, plain, LOOP, max_tokens=30, **options).text != " green blue red" * 10


def test_logit_bias_and_min_p_hold_at_every_node(llm, plain):
    red = plain.generate(LOOP, max_tokens=3).token_ids[-1]
    llm.generate(LOOP, max_tokens=12)
    assert red not in same(llm, plain, LOOP, max_tokens=20, logit_bias={red: -100}).token_ids
    assert same(llm, plain, LOOP, max_tokens=21, temperature=3, seed=1, min_p=0.9).text == " green blue red" * 7


def test_drafted_tokens_have_plain_decodings_logprobs(llm, plain):
    output = same(llm, plain, LOOP, max_tokens=10, logprobs=3)
    assert [next(iter(entry.top.items())) for entry in output.logprobs] == [
        (token, entry.logprob) for token, entry in zip(output.token_ids, output.logprobs, strict=True)
    ]


def test_one_seed_gives_one_text(llm, plain):
    same(llm, plain, LOOP, max_tokens=30, temperature=1, seed=4)


def test_emoji_and_cjk_stream_whole(llm):
    stream = llm.stream("😀日本語🎉" * 8, max_tokens=40)
    pieces = list(stream)
    assert "".join(pieces) == stream.output.text
    assert stream.output.text.startswith("😀日")  # of three tokens, and of two
    assert "\ufffd" not in "".join(pieces[:-1])
    assert stream.output.stats.steps < 39


@pytest.mark.parametrize("options", [{}, {"temperature": 0.9, "seed": 3}], ids=["greedy", "seeded"])
def test_eight_requests_at_once_are_each_as_if_alone(llm, plain, options):
    together = llm.generate_batch(QUESTIONS, max_tokens=10, **options)
    assert [output.token_ids for output in together] == [
        plain.generate(question, max_tokens=10, **options).token_ids for question in QUESTIONS
    ]


def test_a_prediction_speeds_up_text_that_the_prompt_lacks(load, plain):
    prompt = [{"role": "user", "content": "Tell a story about a heron."}]
    expected = plain.generate(prompt, max_tokens=60)
    stream = load(tree_nodes=12).stream(prompt, max_tokens=60, prediction=expected.text.replace(" the ", " no ", 1))
    sources = [stream.source for _ in stream]
    assert stream.output.token_ids == expected.token_ids
    assert stream.output.stats.tokens_per_step > 4
    assert sources.count("predicted") > 35
