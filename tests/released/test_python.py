"""Everything that release 0.1.0 exports, used as a program of that time would use it."""

import math
import pickle
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from ray import serve
from released.common import DEFAULT_MODEL, END, HEADS, SAMPLING, SEEDED, load, tables, user, weights
from support.models import write_model

import forerun
from forerun import LLM, ForerunError, InputError, Logprobs, ModelError, Output, Stats, Stream, accelerate, restore
from forerun.cluster import build

STATS = ["prompt_tokens", "cached_tokens", "decoded_tokens", "drafted_tokens", "steps"]
STATS += ["prefill_seconds", "decode_seconds", "model_seconds"]


@pytest.fixture(params=["generate", "stream", "generate_batch"])
def ask(request, llm):
    """One answer through each method, with the arguments by position or by name as they were given."""

    def answer(*positional, **named):
        if request.param == "generate":
            return llm.generate(*positional, **named)
        if request.param == "stream":
            stream = llm.stream(*positional, **named)
            assert "".join(stream) == stream.output.text
            return stream.output
        if positional:
            positional = [positional[0]], *positional[1:]
        else:
            named["prompts"] = [named.pop("prompt")]
        if "prediction" in named:
            named["prediction"] = [named["prediction"]]
        [output] = llm.generate_batch(*positional, **named)
        return output

    return answer


def sources(llm, prompt, **options):
    stream = llm.stream(prompt, **options)
    return {stream.source for _ in stream}


def test_the_names_are_exported():
    names = {"LLM", "Output", "Stats", "Logprobs", "Stream", "accelerate", "restore"}
    assert names | {"ForerunError", "InputError", "ModelError"} <= set(forerun.__all__) & set(dir(forerun))


def test_the_errors_and_their_bases(llm, tmp_path):
    assert issubclass(ForerunError, Exception)
    with pytest.raises(InputError) as bad_input:
        llm.generate("")
    assert isinstance(bad_input.value, ForerunError)
    assert isinstance(bad_input.value, ValueError)
    with pytest.raises(ModelError) as bad_model:
        LLM(tmp_path)
    assert isinstance(bad_model.value, ForerunError)


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        (Output, ["text", "token_ids", "finish_reason", "stats", "logprobs"]),
        (Logprobs, ["logprob", "top"]),
        (Stats, STATS),
    ],
)
def test_results_can_be_made_by_position_and_by_name(kind, fields):
    values = dict(zip(fields, range(1, 9), strict=False))
    made = kind(*values.values())
    assert made == kind(**values)
    assert {name: getattr(made, name) for name in fields} == values


def test_the_defaults_of_llm(talker, tmp_path, monkeypatch, home, capsys):
    shutil.copytree(talker, tmp_path / DEFAULT_MODEL)  # a folder goes before the hub
    monkeypatch.chdir(tmp_path)
    llm = LLM()
    assert llm.backend == "native"
    assert "native" in capsys.readouterr().err
    answers = {quant: load(talker, quant=quant).generate("one", logprobs=0).logprobs for quant in ("none", "q8", "q4")}
    assert [quant for quant in answers if answers[quant] == llm.generate("one", logprobs=0).logprobs] == ["q8"]
    assert capsys.readouterr().err == ""  # progress=False
    llm.close()
    assert not tables(home)


def test_llm_takes_its_arguments_by_position_and_by_name(talker, home):
    named = {"model": str(talker), "quant": "q4", "drafter": "recycling", "tree_nodes": 3, "threads": 2}
    others = {"heads": None, "backend": "native", "device": "cpu", "learn": False, "progress": False}
    first, second = (llm.generate("one") for llm in (LLM(*named.values(), **others), LLM(**named, **others)))
    assert first.token_ids == second.token_ids
    assert first.stats.steps == second.stats.steps < first.stats.drafted_tokens <= 2 * first.stats.steps
    assert ["q4" in name for name in weights(home)] == [True]
    with pytest.raises(InputError):
        LLM(talker, None, "auto", None, 10**9)


def test_backend_and_device(talker):
    on_torch = load(talker, backend="torch", device="cpu", threads=None)
    assert (on_torch.backend, load(talker, backend="auto", device=None).backend) == ("torch", "native")
    assert on_torch.generate("one", 8).token_ids == load(talker, quant="none").generate("one", 8).token_ids
    with pytest.raises(ForerunError):
        load(talker, device="abacus")


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"drafter": "none", "tree_nodes": None}, set()),
        ({"drafter": "lookup"}, {"copied"}),
        ({"drafter": "recycling"}, {"recycled"}),
    ],
)
def test_each_drafter_is_the_source_that_it_was(tiny, settings, expected):
    llm = load(tiny, **{"tree_nodes": 6} | settings)
    assert sources(llm, user("one")) == {"model"} | expected
    assert llm.generate(user("one")).token_ids == load(tiny).generate(user("one")).token_ids


@pytest.mark.parametrize(("drafter", "heads"), [("clover2", HEADS), ("auto", str(HEADS))], ids=["alone", "in auto"])
def test_heads_are_a_source(tiny, drafter, heads):
    assert "heads" in sources(load(tiny, drafter=drafter, heads=heads, tree_nodes=6), user("one"))


@pytest.mark.parametrize("learn", [True, False])
def test_leaving_a_with_block_stores_the_table_if_it_may(talker, home, learn):
    llm = load(talker, tree_nodes=6, learn=learn)
    with llm as entered:
        assert entered is llm
        cold = llm.generate("one", **SEEDED).stats.steps
        before = tables(home)
        llm.generate("two")
    assert bool(tables(home)) == (tables(home) != before) == learn
    assert (load(talker, tree_nodes=6).generate("one", **SEEDED).stats.steps < cold) == learn
    llm.close()


def test_an_llm_still_answers_after_close(llm):
    before = llm.generate("one", 8).text
    llm.close()
    assert llm.generate("one", 8).text == before


def test_the_defaults_of_an_answer(ask):
    output = ask("one")
    assert isinstance(output, Output)
    assert (len(output.token_ids), output.finish_reason, output.logprobs) == (128, "length", None)
    assert output.text == "".join(chr(token + 33) for token in output.token_ids)
    assert output.token_ids == [next(iter(scores.top)) for scores in ask("one", logprobs=1).logprobs]
    assert ask("one", temperature=1).text != ask("one", temperature=1, seed=None).text
    neutral = {"top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1, "presence_penalty": 0}
    neutral |= {"frequency_penalty": 0} | dict.fromkeys(["logit_bias", "logprobs", "stop_token_ids", "stop"])
    assert ask("one", **SEEDED).text == ask("one", **SEEDED, **neutral, prediction=None).text


def test_an_answer_takes_its_arguments_by_position_and_by_name(ask):
    text = ask("one", 40, 0.9, 5).text
    assert len(text) == 40
    stop = text[20:23]
    for output in (
        ask("one", 40, 0.9, 5, stop),
        ask(prompt="one", max_tokens=40, temperature=0.9, seed=5, stop=["?", stop]),
    ):
        assert (output.text, output.finish_reason) == (text[: text.index(stop)], "stop")


def test_each_sampling_option_changes_the_answer_in_its_own_way(ask):
    changes = [{}, *({name: value} for name, value in SAMPLING.items())]
    assert len({ask("one", 60, **SEEDED | change).text for change in changes}) == len(changes)


def test_logit_bias_and_the_tokens_that_end_an_answer(ask):
    assert ask("one", 3, logit_bias={64: 100}).text == "aaa"
    for options in {"logit_bias": {END: 100}}, {"logit_bias": {64: 100}, "stop_token_ids": [64]}:
        output = ask("one", **options)
        assert (output.text, output.token_ids, output.finish_reason) == ("", [*options["logit_bias"]], "stop")


def test_logprobs_are_the_model_s_own(ask):
    [greedy], [forced] = (ask("one", 1, logprobs=20, **more).logprobs for more in ({}, {"logit_bias": {0: 100}}))
    assert isinstance(greedy, Logprobs)
    assert greedy.top == forced.top
    assert list(greedy.top.values()) == sorted(greedy.top.values(), reverse=True)
    assert (len(greedy.top), greedy.logprob) == (20, max(greedy.top.values()))
    assert forced.logprob < min(greedy.top.values())
    assert 0.5 < sum(map(math.exp, greedy.top.values())) <= 1


def test_messages_go_through_the_template(ask):
    parts = [{"type": "text", "text": "o"}, {"type": "text", "text": "ne"}]
    assert ask(user("o\nne")).text == ask(user(parts)).text == ask("<s>user: o\nne</s><s>assistant: ").text


def test_a_prediction_saves_steps(ask, talker):
    plain = load(talker, tree_nodes=6).generate("one", **SEEDED)
    predicted = ask("one", **SEEDED, prediction=plain.text)
    assert predicted.text == plain.text
    assert predicted.stats.steps < plain.stats.steps / 2


def test_stats(ask):
    prompt = "a long prompt " * 10
    stats, again = ask(prompt).stats, ask(prompt).stats
    assert isinstance(stats, Stats)
    assert (stats.prompt_tokens, stats.cached_tokens, stats.decoded_tokens) == (140, 0, 127)
    assert 0 < again.cached_tokens <= 140
    assert 0 < stats.decoded_tokens - stats.steps <= stats.drafted_tokens
    assert stats.prefill_seconds > 0
    assert 0 < stats.model_seconds <= stats.decode_seconds
    assert stats.tokens_per_step == pytest.approx(127 / stats.steps)
    assert stats.tokens_per_second == pytest.approx(127 / stats.decode_seconds)
    assert [getattr(Stats(), name) for name in [*STATS, "tokens_per_step", "tokens_per_second"]] == [0] * 10


def test_no_limit_means_the_end_of_the_context(tiny):
    output = load(tiny).generate("one", None, logit_bias={END: -100})
    assert (len(output.token_ids), output.finish_reason) == (320 - 3, "length")


def test_batches_and_threads_give_the_answers_of_single_calls(llm):
    prompts = ["one", user("two"), "three"]
    alone = [llm.generate(prompt, **SEEDED).text for prompt in prompts]
    batch = llm.generate_batch(prompts, **SEEDED, prediction=[None, "guess", None])
    assert [output.text for output in batch] == alone
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda prompt: llm.generate(prompt, **SEEDED).text, prompts)) == alone


def test_a_stream(llm, talker):
    stream = llm.stream("one", None)
    assert isinstance(stream, Stream)
    assert isinstance(stream, Iterator)
    assert isinstance(next(stream), str)
    assert (stream.source, stream.output) == ("model", None)
    stream.close()
    assert list(stream) == []
    text = load(talker).generate("two", **SEEDED).text
    assert "predicted" in sources(llm, "two", **SEEDED, prediction=text)


def generated(model):
    """The tokens, and how many passes they took."""
    passes, prompt = [], torch.tensor([[256, *b"user"]])
    with model.get_input_embeddings().register_forward_hook(lambda *_: passes.append(1)):
        tokens = model.generate(prompt, max_new_tokens=100, do_sample=False, eos_token_id=None, pad_token_id=END)
    return tokens.tolist(), len(passes)


@pytest.mark.parametrize(
    ("call", "drafts", "stores"),
    [
        (lambda model: accelerate(model), None, False),
        (lambda model: accelerate(model, "auto", 6, learn=True), True, True),
        (lambda model: accelerate(model, "none"), False, False),
        (lambda model: accelerate(model=model, drafter="auto", tree_nodes=6, heads=None, learn=False), True, False),
        (lambda model: accelerate(model, "clover2", 6, heads=HEADS, learn=True), True, False),
    ],
)
def test_accelerate_and_restore(tiny, home, call, drafts, stores):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32)
    plain = generated(model)
    assert call(model) is model
    tokens, passes = generated(model)
    assert tokens == plain[0]
    assert drafts in (None, passes < plain[1])  # a tree that sizes itself may stay empty
    assert restore(model) is restore(model=model) is model
    assert generated(model) == plain
    assert bool(tables(home)) == stores


def test_heads_for_another_model_are_a_model_error(tmp_path):
    with pytest.raises(ModelError):
        load(write_model(tmp_path / "other", num_hidden_layers=1), heads=HEADS)


def replica_of(arguments):
    """The deployment that the application scales. Building it starts nothing."""
    application = build(arguments)
    front = application._bound_deployment
    [inner] = [part for part in (*front.init_args, *front.init_kwargs.values()) if isinstance(part, serve.Application)]
    return inner._bound_deployment


@pytest.mark.parametrize("spelled", [lambda value: value, str], ids=["as in YAML", "as on a command line"])
def test_a_cluster_is_sized_by_its_arguments(spelled):
    def sizes(**arguments):
        replica = replica_of({name: spelled(value) for name, value in arguments.items()})
        actor, scaling = replica.ray_actor_options, replica._deployment_config.autoscaling_config
        replicas = scaling.min_replicas, scaling.max_replicas, scaling.target_ongoing_requests
        return (
            actor["num_cpus"],
            actor["num_gpus"],
            *replicas,
            replica.max_ongoing_requests,
            replica.max_queued_requests,
        )

    given = {"cpus": 8, "gpus": 0.5, "min_replicas": 2, "max_replicas": 5, "target_requests": 1.5}
    given |= {"max_batch": 7, "max_queue": 9}
    assert sizes(**given) == tuple(given.values())
    assert sizes() == (4, 0, 1, 1, 4, 32, 256)
    assert sizes(min_replicas=3)[2:4] == (3, 3)
    assert isinstance(build(arguments={}), serve.Application)


@pytest.mark.parametrize(
    ("name", "usual", "other"),
    [
        ("model", DEFAULT_MODEL, "owner/name"),
        ("backend", "auto", "native"),
        ("device", None, "cpu"),
        ("quant", None, "q4"),
        ("threads", None, 2),
        ("drafter", "auto", "lookup"),
        ("heads", None, str(HEADS)),
        ("tree_nodes", None, 6),
        ("learn", None, False),
        ("learn", None, True),
        ("cache_gb", None, 0.5),
    ],
)
def test_a_cluster_s_replicas_are_given_the_options_of_serve(name, usual, other):
    def given(**arguments):
        replica = replica_of(arguments)
        return pickle.loads(pickle.dumps((replica.init_args, replica.init_kwargs)))  # as Ray sends them

    assert given() == given(**{name: usual}) != given(**{name: other}) == given(**{name: str(other)})
