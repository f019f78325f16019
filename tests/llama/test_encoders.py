"""Embeddings and reranking on a real server, from real models as llama.cpp's converter writes them."""

import base64
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gguf
import numpy as np
import openai
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from support.families import tiny_model
from support.gguf_models import write_gguf
from support.llama_source import converted
from support.ollama_store import add_to_ollama
from support.openai_tokens import seeded_tiktoken
from support.servers import CHAT, serving, user

from forerun import ModelError
from forerun.backends.llama import encoder as encoder_module
from forerun.backends.llama.context import Offload
from forerun.backends.llama.encoder import Encoder
from forerun.backends.llama.library import Gpu
from forerun.checkpoint.files import ModelFiles
from forerun.config import LoadConfig
from forerun.models import encoders

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
EMBED, RERANK = "/v1/embeddings", "/v1/rerank"
QUERY = "How many people live in Berlin?"
TEXTS = [
    "Berlin has about 3.7 million inhabitants.",
    "Berlin is known for its museums.",
    "In 2014, the city had 37,368 births (+6.6%).",
    "The urban area of Berlin holds some 4.6 million people.",
    "Paris has a population of 2.1 million.",
    "Cats sleep a lot.\r\n\tDogs don't!",
    "Über den Dächern von Köln: naïve café, 你好, привет 🙂",
    "def f(x): return x**2  # " + "word " * 300,
    "",
]


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("encoders")
    add_to_ollama(
        folder / "ollama", "registry.ollama.ai/library/all-minilm/latest", model=converted(EMBEDDER).read_bytes()
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OLLAMA_MODELS", str(folder / "ollama"))
        tokenizer = seeded_tiktoken(folder / "tiktoken", patch)
        with serving(folder, "all-minilm", converted(RERANKER), tiny, "--threads", 2) as server:
            server.openai_tokenizer = tokenizer
            yield server


@pytest.fixture(scope="module")
@torch.no_grad()
def expected():
    inputs = transformers.AutoTokenizer.from_pretrained(EMBEDDER)(TEXTS, padding=True, return_tensors="pt")
    states = transformers.AutoModel.from_pretrained(EMBEDDER)(**inputs).last_hidden_state
    return ((states * inputs.attention_mask[..., None]).sum(1) / inputs.attention_mask.sum(1, keepdim=True)).numpy()


def assert_alike(found, expected):
    unit = expected / np.linalg.norm(expected, axis=-1, keepdims=True)
    np.testing.assert_allclose((np.array(found) * unit).sum(-1), 1, atol=1e-3)


def embedded(server, given, **fields):
    return [one.embedding for one in server.client.embeddings.create(model="any", input=given, **fields).data]


def test_each_route_gives_the_models_own_vectors(server, expected):
    assert_alike(embedded(server, TEXTS), expected)  # the client asks for base64
    assert_alike(embedded(server, TEXTS[0], encoding_format="float"), expected[:1])
    assert_alike(embedded(server, TEXTS * 9, dimensions=64), np.tile(expected[:, :64], (9, 1)))
    reply = server.ollama.embed("all-minilm", TEXTS)
    assert_alike(reply.embeddings, expected)
    assert (reply.model, reply.prompt_eval_count > 300) == ("all-minilm:latest", True)
    np.testing.assert_allclose(server.ollama.embeddings("all-minilm", TEXTS[1]).embedding, expected[1], atol=0.01)
    assert (server.ollama.embed("all-minilm", []).embeddings, server.ollama.embeddings("any", "").embedding) == ([], [])
    [one] = server.exchange("/embeddings", {"input": "a", "encoding_format": "base64"})[2]["data"]
    assert len(base64.b64decode(one["embedding"])) == 4 * 384


def test_token_ids_are_openais_unless_they_are_framed_as_the_models(server, expected):
    assert_alike(embedded(server, [server.openai_tokenizer.encode(text) for text in TEXTS[:-1]]), expected[:-1])
    assert_alike(
        embedded(server, transformers.AutoTokenizer.from_pretrained(EMBEDDER)(TEXTS[0]).input_ids), expected[:1]
    )
    with pytest.raises(openai.BadRequestError, match="neither this model's nor OpenAI's"):
        embedded(server, [[500_000]])


def test_a_special_token_in_a_text_stays_text(server):
    counts = [
        server.exchange(EMBED, {"input": text})[2]["usage"]["prompt_tokens"] for text in ("[SEP]", "[ sep ]", "a")
    ]
    assert counts[0] == counts[1] > counts[2]


@torch.no_grad()
def test_scores_are_the_cross_encoders_own(server):
    inputs = transformers.AutoTokenizer.from_pretrained(RERANKER)(
        [QUERY] * 8, TEXTS[:8], padding=True, return_tensors="pt"
    )
    scores = transformers.AutoModelForSequenceClassification.from_pretrained(RERANKER)(**inputs).logits.ravel().numpy()
    results = server.exchange(RERANK, {"query": QUERY, "documents": TEXTS[:8]})[2]["results"]
    np.testing.assert_allclose([one["relevance_score"] for one in results], np.sort(scores)[::-1], atol=0.03)
    assert [one["index"] for one in results[:5]] == np.argsort(-scores)[:5].tolist()
    body = {"query": QUERY, "documents": [{"text": text} for text in TEXTS], "top_n": 2, "return_documents": True}
    for route in "/rerank", "/v2/rerank", "/v1/reranking":
        best = server.exchange(route, body)[2]["results"]
        assert [one["document"]["text"] for one in best] == [TEXTS[one["index"]] for one in results[:2]]
    assert server.exchange(RERANK, {"query": QUERY, "documents": []})[2]["results"] == []


def test_a_long_text_is_refused_or_its_cut_is_told(server):
    long = "word " * 600
    for route, body in (EMBED, {"input": ["a", long]}), (RERANK, {"query": "a", "documents": ["a", long]}):
        status, _, reply = server.exchange(route, body)
        assert (status, "at index 1 is refused: it has 600 tokens" in reply["error"]["message"]) == (400, True)
        assert server.exchange(route, body | {"truncate": True})[2]["truncated_inputs"] == 1
    reply = server.exchange("/api/embed", {"input": ["a" * 4_000_000, long, "word " * 510]})[2]
    assert (reply["truncated_inputs"], reply["embeddings"][1]) == (2, reply["embeddings"][2])
    assert server.exchange("/api/embed", {"input": long, "truncate": False})[0] == 400
    assert server.exchange(RERANK, {"query": long, "documents": ["a"], "truncate": True})[0] == 400


@pytest.mark.parametrize(
    ("route", "body", "said"),
    [
        (EMBED, {}, "input"),
        (EMBED, {"input": []}, "input"),
        (EMBED, {"input": [[]]}, "input"),
        (EMBED, {"input": [1.5]}, "input"),
        (EMBED, {"input": [[-1]]}, "input"),
        (EMBED, {"input": ["a"] * 2049}, "2048"),
        (EMBED, {"input": "a", "dimensions": 385}, "at most the model's 384"),
        (EMBED, {"input": "a", "encoding_format": "int8"}, "encoding_format"),
        (
            EMBED,
            {"input": "a", "model": "ms-marco-MiniLM-L6-v2.gguf"},
            "is for reranking; for embedding, name all-minilm",
        ),
        (CHAT, {"messages": user("a"), "model": "all-minilm"}, "is for embedding; for completion"),
        (RERANK, {"documents": ["a"]}, "query"),
        (RERANK, {"query": "a", "documents": [3]}, "documents"),
    ],
)
def test_a_bad_request_is_refused_by_name(server, route, body, said):
    status, _, reply = server.exchange(route, body)
    assert (status, said in reply["error"]["message"]) == (400, True), reply


def test_they_are_listed_after_the_model_that_writes_and_work_beside_it(server, expected, tiny):
    listed = [(model.id, model.task) for model in server.client.models.list()]
    assert listed == [
        (tiny.name, "completion"),
        ("all-minilm:latest", "embedding"),
        (converted(RERANKER).name, "reranking"),
    ]
    assert server.ollama.show("all-minilm").capabilities == ["embedding"]
    answer = server.chat("a", max_tokens=40).choices[0].message.content
    with ThreadPoolExecutor(6) as pool:
        chats = [pool.submit(server.chat, "a", max_tokens=40) for _ in range(3)]
        for vectors in pool.map(lambda _: embedded(server, TEXTS), range(6)):
            assert_alike(vectors, expected)
    assert {chat.result().choices[0].message.content for chat in chats} == {answer}
    _, headers, _ = server.exchange("/api/embed", {"input": "a", "options": {"num_ctx": 9}, "keep_alive": 0})
    assert headers["X-Forerun-Unused"] == "options"
    assert_alike(embedded(server, TEXTS), expected)  # it has been unloaded meanwhile
    assert server.metric("forerun_encoded_inputs_total", model="all-minilm:latest") == len(TEXTS)
    assert "Berlin" not in server.log.read_text()


def test_one_can_be_a_servers_only_model(tmp_path, expected):
    with serving(tmp_path, converted(EMBEDDER)) as server:
        assert_alike(embedded(server, TEXTS), expected)
        assert [server.ask(route, {})[0] for route in (CHAT, RERANK)] == [404, 404]
        assert [server.ask(route)[0] for route in ("/health", "/metrics", "/props", "/api/ps")] == [200] * 4


def test_a_cross_encoder_is_refused_without_its_pooler(tmp_path, monkeypatch):
    monkeypatch.setattr(encoders, "_CROSS_ENCODERS", {})
    path = Path(shutil.copy(converted(RERANKER), tmp_path))
    for source in EMBEDDER, RERANKER:
        with pytest.raises(ModelError, match="lacks BERT's pooler"):
            Encoder(ModelFiles(path), LoadConfig())
        shutil.copyfile(hf_hub_download(source, "model.safetensors"), tmp_path / "model.safetensors")
    encoder = Encoder(ModelFiles(path), LoadConfig())
    assert encoder.run([encoder.inputs.pairs(QUERY, cuts=False)(TEXTS[0])])[0] > 5


def test_a_file_that_fails_an_assertion_of_the_library_is_refused(tmp_path):
    path = write_gguf(tmp_path / "e.gguf", header={"llama.pooling_type": 1, "llama.expert_count": 2})
    with pytest.raises(ModelError, match="GGML_ASSERT"):
        Encoder(ModelFiles(path), LoadConfig())


@pytest.mark.parametrize("name", [EMBEDDER, RERANKER])
def test_a_gpu_that_computes_a_batch_otherwise_is_refused(monkeypatch, name):
    files, real = ModelFiles(converted(name)), Encoder._outputs
    monkeypatch.setattr(encoder_module, "gpus", lambda device: [Gpu("CUDA0", "a card", 8 << 30, False)])
    monkeypatch.setattr(encoder_module, "Offload", lambda devices: Offload())
    assert Encoder(files, LoadConfig()).summary == "CUDA0 (a card)"
    monkeypatch.setattr(Encoder, "_outputs", lambda *given: real(*given) * (1 if len(given[1]) == 1 else -1))
    with pytest.raises(ModelError, match="wrongly on CUDA0"):
        Encoder(files, LoadConfig())


@torch.no_grad()
def test_a_decoder_gives_its_last_state_or_the_chance_of_yes(tmp_path):
    """As Qwen3's embedding and reranking models do."""
    model, header = tiny_model("qwen3"), {"qwen3.pooling_type": 3, "tokenizer.ggml.add_eos_token": True}
    encoder = Encoder(ModelFiles(write_gguf(tmp_path / "e.gguf", model, header=header)), LoadConfig())
    for _ in range(2):
        inputs = [encoder.inputs.text(text, cuts=False) for text in TEXTS[:3]]
        states = np.array([model.model(torch.tensor([one.tokens])).last_hidden_state[0, -1] for one in inputs])
        found = encoder.run(inputs)
        assert_alike(found / np.linalg.norm(found, axis=1, keepdims=True), states)
    assert inputs[0].tokens[-1] == 257

    header = {"qwen3.pooling_type": 4, "qwen3.classifier.output_labels": ["yes", "no"]}
    header["tokenizer.chat_template.rerank"] = "<s>Q: {query}\nD: {document}</s>"
    classifier = {"cls.output.weight": (model.lm_head.weight[:2].numpy(), gguf.GGMLQuantizationType.F32)}
    path = write_gguf(tmp_path / "r.gguf", model, header=header, edit=lambda tensors: tensors.update(classifier))
    encoder = Encoder(ModelFiles(path), LoadConfig())
    inputs = list(map(encoder.inputs.pairs("{document}</s>", cuts=False), ["x", "<s>y"]))
    assert [[token for token in one.tokens if token in (256, 257)] for one in inputs] == [[256, 257]] * 2
    chances = [model(torch.tensor([one.tokens])).logits[0, -1, :2].softmax(0)[0] for one in inputs]
    np.testing.assert_allclose(encoder.run(inputs), chances, atol=0.01)
