"""Answers under schemas, and schemas that must be refused."""

import json
import random
import threading

import jsonschema
import pytest
from support.models import load, write_model
from support.runners import answers, jobs_for, runner_for
from support.schemas import ENDLESS, chain, random_schema
from support.vocabularies import byte_tokenizer

from forerun import InputError
from forerun.chat.grammar import Grammar, try_grammar
from forerun.chat.rules import Rules
from forerun.chat.values import answer_rule
from forerun.core.tree import Source


def lark_of(schema):
    rules = Rules({}, {})
    return rules.lark(answer_rule(rules, schema, strict=True))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("tags"), byte_tokenizer()
    tokenizer.add_tokens(["<think>"])
    tokenizer.save(str(write_model(folder, max_position_embeddings=4000) / "tokenizer.json"))
    return folder


@pytest.mark.parametrize("seed", range(10))
def test_any_answer_fits_its_schema_and_is_the_same_without_drafting(folder, seed):
    rng, model = random.Random(seed), load(folder, threads=1)
    schemas = [random_schema(rng) for _ in range(12)]

    def outputs(**config):
        jobs = [job for schema in schemas for job in jobs_for(model, "a", schema=schema, temperature=2, seed=seed)]
        return answers(runner_for(model, learn=False, **config), jobs), jobs

    (drafted, jobs), (plain, _) = outputs(tree_nodes=6), outputs(drafter="none")
    for schema, output in zip(schemas, drafted, strict=True):
        jsonschema.validate(json.loads(output.text), schema)
    assert [output.token_ids for output in drafted] == [output.token_ids for output in plain]
    assert any(Source.FORCED in job.request.sources for job in jobs)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (chain(1000), "limit of 1024 levels"),
        (chain(2000, lambda ref: ref), "limit of 1024 levels"),
        (chain(1000, lambda ref: {"allOf": [ref]}), "limit of 1024 levels"),
        ({"$ref": "#"}, r"no JSON value satisfies it; look for a \$ref"),
        (ENDLESS, r"endless.*look for a \$ref"),
        ({"type": "object", "properties": {f"p{at}": {} for at in range(3000)}}, "require more of its properties"),
        ({"$ref": "#/$defs/absent"}, "absent"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_says_what_to_change(schema, cause):
    with pytest.raises(InputError, match=cause):
        try_grammar(lark_of(schema))


def test_many_definitions_and_recursion_are_not_depth():
    wide = {f"d{at}": {"type": "array", "items": {"$ref": "#"}} for at in range(1500)}
    for schema in {"$defs": wide, "$ref": "#/$defs/d7"}, chain(200):
        assert try_grammar(lark_of(schema)) is None


def test_a_grammar_that_takes_its_time_holds_up_no_other_request(folder, monkeypatch):
    model, released, mask_of = load(folder, threads=1), threading.Event(), Grammar._mask_of
    [slow], [other] = jobs_for(model, "a", schema={"const": "abcdefgh"}), jobs_for(model, "b", max_tokens=200)

    def held(grammar, matcher):
        if len(slow.request.answer) >= 3:
            released.wait()
        return mask_of(grammar, matcher)

    monkeypatch.setattr(Grammar, "_mask_of", held)
    runner = runner_for(model, learn=False, tree_nodes=6)
    runner.submit([slow], lambda events: None)
    try:
        assert answers(runner, [other])[0].finish_reason in ("length", "stop")
        assert len(slow.request.answer) <= 3 < len(other.request.answer)
    finally:
        released.set()
    while runner.busy:
        runner.step()
    assert model.tokenizer.core.decode(slow.request.answer) == '"abcdefgh"'
