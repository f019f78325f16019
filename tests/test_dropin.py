"""`forerun.accelerate`, held to the model's own `generate`."""

import copy
import gc
import warnings

import pytest
import torch
import transformers
from support.families import FAMILIES, saved, tiny_model, tiny_tokenizer
from support.heads import random_heads, save_heads
from support.models import REAL_MODEL

import forerun
from forerun.drafting.auto import AutoDrafter
from forerun.heads.design import Design
from forerun.models.checkpoint import Checkpoint

LOOP = "red green blue " * 8 + "red"
TEXTS = ["abcabcabcabcabcabc", "x", "a longer one than the others are"]


@pytest.fixture(autouse=True)
def no_silent_fallback():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "forerun leaves")
        yield


def inputs_of(texts):
    return tiny_tokenizer()(texts, padding=True, return_tensors="pt")


def both(model, call, **options):
    """What `call` gives without Forerun and with it, and the model's calls in the second case.

    The drafter has seen the answer once, so that steps take several tokens.
    """
    results = []
    for run in range(3):
        if run == 1:
            forerun.accelerate(model, **{"tree_nodes": 8} | options)
        calls = []
        torch.manual_seed(1)
        with model.register_forward_hook(lambda *_, calls=calls: calls.append(1)):
            results.append(call())
    forerun.restore(model)
    return results[0], results[2], len(calls)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("texts", [TEXTS[:1], TEXTS], ids=["alone", "padded batch"])
def test_greedy_tokens_are_the_models_own(family, texts):
    model = tiny_model(family)
    expected, found, calls = both(model, lambda: model.generate(**inputs_of(texts), max_new_tokens=40))
    assert torch.equal(found, expected)
    assert calls < 0.7 * (found.shape[1] - inputs_of(texts).input_ids.shape[1])


@pytest.mark.parametrize("name", ["openai-community/gpt2", REAL_MODEL])
def test_real_models(name):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    inputs = tokenizer(LOOP, return_tensors="pt")
    expected = model.generate(**inputs, max_new_tokens=20, pad_token_id=0)
    calls = []
    forerun.accelerate(model).generate(**inputs, max_new_tokens=1, pad_token_id=0)
    model.register_forward_hook(lambda *_: calls.append(1))
    assert torch.equal(model.generate(**inputs, max_new_tokens=20, pad_token_id=0), expected)
    assert len(calls) < 15


@pytest.mark.parametrize("drafter", ["recycling", "lookup", "none"])
def test_every_drafter(drafter):
    model = tiny_model()
    expected, found, _ = both(
        model, lambda: model.generate(**inputs_of(TEXTS), max_length=60), drafter=drafter, tree_nodes=None
    )
    assert torch.equal(found, expected)


@pytest.mark.parametrize("drafter", ["auto", "clover2"])
def test_heads_that_were_trained_from_the_folder(tiny, tmp_path, drafter):
    checkpoint, model = Checkpoint(tiny), transformers.AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32)
    save_heads(tmp_path / "heads", checkpoint, random_heads(checkpoint, Design("clover2")))
    call = lambda: model.generate(**inputs_of(TEXTS), max_new_tokens=20)  # noqa: E731
    expected, found, _ = both(model, call, drafter=drafter, heads=tmp_path / "heads")
    assert torch.equal(found, expected)
    with pytest.raises(forerun.ModelError, match="is another model"):
        forerun.accelerate(tiny_model(), heads=tmp_path / "heads")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_in_16_bits_every_token_is_the_best_or_nearly_tied_with_it(tiny, tmp_path, dtype):
    checkpoint, model = Checkpoint(tiny), transformers.AutoModelForCausalLM.from_pretrained(tiny, dtype=dtype)
    save_heads(tmp_path / "heads", checkpoint, random_heads(checkpoint, Design("clover2")))
    forerun.accelerate(model, tree_nodes=8, heads=tmp_path / "heads")
    ids = model.generate(**inputs_of(["x"]), max_new_tokens=60)
    logits = model(ids[:, :-1]).logits.float()
    assert (logits.amax(2) - logits.gather(2, ids[:, 1:, None])[..., 0]).max() < 0.06


def test_a_seed_gives_the_sample_that_transformers_gives():
    model, options = tiny_model(), {"do_sample": True, "temperature": 0.4, "top_p": 0.9, "repetition_penalty": 1.1}
    expected, found, calls = both(model, lambda: model.generate(**inputs_of(TEXTS[:1]), max_new_tokens=40, **options))
    assert torch.equal(found, expected)
    assert calls < 35


def test_a_sampled_batch_has_its_shape_and_its_constraints():
    model = forerun.accelerate(tiny_model())
    options = {"do_sample": True, "num_return_sequences": 2, "suppress_tokens": list(range(10, 261))}
    answers = model.generate(**inputs_of(TEXTS), max_new_tokens=20, **options)[:, -20:]
    assert (answers.shape, len(answers.unique(dim=0)), int(answers.max())) == ((6, 20), 6, 9)


def test_the_callers_processors_and_criteria_see_what_they_would_have():
    model = tiny_model()

    def call():
        seen = []

        def processor(ids, scores):
            seen.append(ids.tolist())
            return scores.index_fill(1, torch.tensor([len(seen)]), -1e9)

        def criterion(ids, scores, **_):
            seen.append(ids.tolist())
            return torch.tensor([ids.shape[1] == 41])

        ids = inputs_of(TEXTS[:1]).input_ids
        return model.generate(ids, None, [processor], [criterion], max_new_tokens=40).tolist(), seen

    expected, found, calls = both(model, call)
    assert found == expected
    assert (len(found[1]), calls < 15) == (46, True)


class Recorder:
    def __init__(self):
        self.seen = []

    def put(self, tokens):
        self.seen.append(tokens.tolist())

    def end(self):
        self.seen.append("end")


@pytest.mark.parametrize("texts", [TEXTS[:1], TEXTS], ids=["alone", "padded batch"])
@pytest.mark.parametrize("end", ["token", "string"])
def test_rows_end_and_stream_where_they_would_have(texts, end):
    model, tokenizer = tiny_model(), tiny_tokenizer()
    answer = model.generate(**inputs_of(texts), max_new_tokens=40)[0, -25:].tolist()
    last = next(token for token in answer if tokenizer.decode(token).isalnum() and tokenizer.decode(token).isascii())
    options = (
        {"eos_token_id": [last, 257]}
        if end == "token"
        else {"stop_strings": tokenizer.decode(last), "tokenizer": tokenizer}
    )

    def call():
        streamer = Recorder()
        ids = model.generate(
            **inputs_of(texts), max_new_tokens=40, no_repeat_ngram_size=9, streamer=streamer, **options
        )
        return ids.tolist(), streamer.seen

    expected, found, _ = both(model, call)
    assert found == expected
    assert found[0][0][-1] == (last if len(texts) == 1 else 257)


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@pytest.mark.parametrize("texts", [TEXTS[:1], TEXTS], ids=["alone", "padded batch"])
def test_a_returned_dict_has_scores_and_a_cache_to_go_on_from(family, texts):
    model, inputs = tiny_model(family), inputs_of(texts)
    options = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True, "repetition_penalty": 1.2}
    expected, found, _ = both(model, lambda: model.generate(**inputs, max_new_tokens=12, min_new_tokens=12, **options))
    assert (type(found), found.keys()) == (type(expected), expected.keys())
    for name in "sequences", "scores", "logits":
        torch.testing.assert_close(found[name], expected[name], atol=1e-4, rtol=1e-4)
    mask = torch.nn.functional.pad(inputs.attention_mask, (0, 12), value=1)
    further = [
        model.generate(one.sequences, attention_mask=mask, cache=one.cache, max_new_tokens=9)
        for one in (found, expected)
    ]
    assert torch.equal(*further)


def test_a_pipeline():
    model = tiny_model()
    pipeline = transformers.pipeline("text-generation", model, tokenizer=tiny_tokenizer(), device="cpu")
    expected, found, calls = both(model, lambda: pipeline(TEXTS, batch_size=3, max_new_tokens=30, do_sample=False))
    assert (found, calls < 25) == (expected, True)


def t5():
    config = transformers.T5Config(vocab_size=261, d_model=16, d_ff=16, num_layers=1, decoder_start_token_id=0)
    return transformers.T5ForConditionalGeneration(config).eval()


@pytest.mark.parametrize(
    ("make", "options", "reason"),
    [
        (tiny_model, {"num_beams": 2}, "beam search"),
        (tiny_model, {"cache_implementation": "static"}, "not an empty DynamicCache"),
        (tiny_model, {"return_dict_in_generate": True, "output_hidden_states": True}, "hidden states"),
        (tiny_model, {"prefix_allowed_tokens_fn": lambda row, _: [row + 1]}, "PrefixConstrainedLogitsProcessor"),
        (tiny_model, {"attention_mask": torch.tensor([[1, 0, 1], [1, 1, 1]])}, "padding is not all on the left"),
        (tiny_model, {"position_ids": torch.tensor([[4, 5, 6]] * 2)}, "position_ids"),
        (lambda: tiny_model(max_position_embeddings=7), {}, "context of 7"),
        (lambda: tiny_model("gpt2").train(), {}, "training mode"),
        (lambda: tiny_model("mamba"), {}, "recurrent"),
        (lambda: tiny_model("bloom"), {}, "tree"),
        (t5, {}, "encoder-decoder"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_served_goes_to_the_original_with_one_warning(make, options, reason):
    model = make()

    def call():
        result = model.generate(**{**inputs_of(["abc", "def"]), **options}, max_new_tokens=5)
        return result if torch.is_tensor(result) else result.sequences

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        expected, found, _ = both(model, call)
    assert torch.equal(found, expected)
    assert [reason in str(one.message) for one in caught if "forerun" in str(one.message)] == [True]


def test_a_failing_processor_leaves_the_model_usable():
    model, inputs = tiny_model(), inputs_of(TEXTS[:1])
    expected = model.generate(**inputs, max_new_tokens=9)
    with pytest.raises(ZeroDivisionError):
        forerun.accelerate(model).generate(**inputs, max_new_tokens=9, logits_processor=[lambda ids, scores: 1 / 0])
    with torch.inference_mode():
        assert torch.equal(model.generate(**inputs, max_new_tokens=9), expected)
    assert torch.equal(model.double().generate(**inputs, max_new_tokens=9), expected)


def test_it_can_be_undone_and_a_copy_is_plain():
    model = forerun.accelerate(forerun.accelerate(tiny_model()), "lookup")
    expected, twin = model.generate(**inputs_of(TEXTS), max_new_tokens=5), copy.deepcopy(model)
    assert twin.generate.args == (twin,)
    assert torch.equal(twin.generate(**inputs_of(TEXTS), max_new_tokens=5), expected)
    assert "generate" not in vars(forerun.restore(model))
    with pytest.raises(forerun.InputError, match="not a str"):
        forerun.accelerate("gpt2")


def test_restore_frees_the_table_and_so_does_a_model_that_is_cast(tmp_path):
    def tables():
        return sum(issubclass(type(one), AutoDrafter) and one.has_table for one in gc.get_objects())

    gc.collect()
    before, ids = tables(), torch.tensor([[1, 2, 3]])
    model = transformers.AutoModelForCausalLM.from_pretrained(saved(tiny_model(), tmp_path / "model"))
    generate = forerun.accelerate(model).generate  # a reference that the caller may keep
    for dtype in torch.float32, torch.float64:
        model.to(dtype).generate(ids, max_new_tokens=9)
        assert tables() == before + 1
    forerun.restore(model)
    assert (tables(), generate is model.generate) == (before, False)
