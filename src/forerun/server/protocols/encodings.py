"""Requests for embeddings and for reranking: OpenAI's, Ollama's two, and that of Jina, Cohere and llama-server."""

import base64
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import BeforeValidator, Field, StrictInt, StrictStr

from forerun.core.sampling import Floats
from forerun.server.call import Call, Json
from forerun.server.errors import ApiError
from forerun.server.protocols.fields import Fields

MAX_INPUTS = 2048  # as in OpenAI's API

_Token = Annotated[StrictInt, Field(ge=0, lt=2**31)]
_Tokens = Annotated[list[_Token], Field(min_length=1, fail_fast=True)]
_Limited = Field(max_length=MAX_INPUTS, fail_fast=True)


class Encoded(NamedTuple):
    call: Call
    model: str
    values: Floats  # [input, channel], or a score for each
    tokens: int
    cut: int  # inputs
    seconds: float

    @property
    def usage(self) -> Json:
        return {"usage": {"prompt_tokens": self.tokens, "total_tokens": self.tokens}} | self.truncated

    @property
    def truncated(self) -> Json:
        return {"truncated_inputs": self.cut} if self.cut else {}


def _as_list(given: object) -> object:
    """One text, or one list of tokens, stands for a list of that."""
    is_one = isinstance(given, str) or (isinstance(given, list) and bool(given) and isinstance(given[0], int))
    return [given] if is_one else given


def _unit(vectors: Floats, dimensions: int | None) -> Floats:
    """A model that was trained for it may be cut to its first dimensions."""
    if (dimensions or 0) > vectors.shape[1]:
        raise ApiError(400, f"dimensions must be at most the model's {vectors.shape[1]}", "dimensions")
    vectors = vectors[:, :dimensions]
    return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12), np.float32)


def _numbers(vector: Floats) -> Any:
    return vector.astype(np.float64).round(9).tolist()


def _with_list(name: str, items: Iterable[object], others: Json) -> bytes:
    """Item by item, so that other threads can run in between: the whole may be tens of megabytes."""
    return f'{json.dumps(others)[:-1]}, "{name}": [{", ".join(map(json.dumps, items))}]}}'.encode()


class EncodingBody(Fields):
    harmless = frozenset(["model", "user"])
    truncate: bool = False

    @property
    def inputs(self) -> list[str | list[int]]:
        raise NotImplementedError

    def reply(self, encoded: Encoded) -> bytes:
        raise NotImplementedError


class _OpenAiBody(EncodingBody):
    input: Annotated[list[StrictStr | _Tokens], _Limited, Field(min_length=1), BeforeValidator(_as_list)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)

    @property
    def inputs(self) -> list[str | list[int]]:
        return self.input

    def reply(self, encoded: Encoded) -> bytes:
        def spelled(vector: Floats) -> object:
            is_text = self.encoding_format == "base64"
            return base64.b64encode(vector.astype("<f4").tobytes()).decode() if is_text else _numbers(vector)

        vectors = enumerate(_unit(encoded.values, self.dimensions))
        items = ({"object": "embedding", "index": at, "embedding": spelled(vector)} for at, vector in vectors)
        return _with_list("data", items, {"object": "list", "model": encoded.model} | encoded.usage)


class _OllamaBody(EncodingBody):
    input: Annotated[
        list[StrictStr], _Limited, BeforeValidator(lambda given: [] if given == "" else _as_list(given))
    ] = []
    truncate: bool = True
    dimensions: int = Field(0, ge=0)

    @property
    def inputs(self) -> list[str | list[int]]:
        return list(self.input)

    def reply(self, encoded: Encoded) -> bytes:
        counts = {"total_duration": int(1e9 * encoded.seconds), "load_duration": 0, "prompt_eval_count": encoded.tokens}
        vectors = map(_numbers, _unit(encoded.values, self.dimensions or None))
        return _with_list("embeddings", vectors, {"model": encoded.model} | counts | encoded.truncated)


class _OldOllamaBody(EncodingBody):
    prompt: str = ""
    truncate: bool = True

    @property
    def inputs(self) -> list[str | list[int]]:
        return [self.prompt] if self.prompt else []

    def reply(self, encoded: Encoded) -> bytes:
        """As in Ollama, it is not normalised."""
        return json.dumps({"embedding": _numbers(encoded.values.ravel())} | encoded.truncated).encode()


class _Document(Fields):
    text: str


class RerankBody(EncodingBody):
    query: str
    documents: Annotated[list[StrictStr | _Document], _Limited]
    top_n: int = Field(0, ge=0)
    return_documents: bool = False

    @property
    def texts(self) -> list[str]:
        return [document if isinstance(document, str) else document.text for document in self.documents]

    @property
    def inputs(self) -> list[str | list[int]]:
        return list(self.texts)

    def reply(self, encoded: Encoded) -> bytes:
        def results() -> Iterator[Json]:
            texts = self.texts
            for at in np.argsort(-encoded.values, kind="stable")[: self.top_n or None].tolist():
                document = {"document": {"text": texts[at]}} if self.return_documents else {}
                yield {"index": at, "relevance_score": float(encoded.values[at])} | document

        others = {"id": f"rerank-{encoded.call.id}", "object": "list", "model": encoded.model}
        return _with_list("results", results(), others | encoded.usage)


EMBEDDINGS: dict[str, Callable[[bytes], EncodingBody]] = {
    "/v1/embeddings": _OpenAiBody.parse,
    "/api/embed": _OllamaBody.parse,
    "/api/embeddings": _OldOllamaBody.parse,
}
RERANKINGS = dict.fromkeys(("/v1/rerank", "/v2/rerank", "/v1/reranking"), RerankBody.parse)
