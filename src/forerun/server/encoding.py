"""A model that makes embeddings or ranks documents, answering calls."""

import logging
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import nullcontext
from functools import cache, partial
from typing import Any

import numpy as np
from prometheus_client import CollectorRegistry, Counter, Metric

from forerun.backends.llama.encoder import Encoder, batches
from forerun.backends.llama.encoder_inputs import Input
from forerun.config import ServerConfig
from forerun.core.sampling import Floats
from forerun.errors import InputError
from forerun.server.call import About, Call, Part, Unused
from forerun.server.errors import ApiError, check_unused
from forerun.server.protocols.encodings import Encoded, EncodingBody, RerankBody
from forerun.server.service import Shared

_OPENAI_TOKENS = "cl100k_base"
_AS_TEXT = "send texts; in LangChain, that is check_embedding_ctx_length=False"


@cache
def _openai_tokenizer() -> Any:
    try:
        import tiktoken

        return tiktoken.get_encoding(_OPENAI_TOKENS)  # which downloads it, if its cache lacks it
    except (ImportError, OSError, ValueError) as error:
        cause = f"its token ids are taken for OpenAI's, whose vocabulary cannot be had ({type(error).__name__})"
        raise InputError(f"{cause}: {_AS_TEXT}") from None


def _spelled(tokens: list[int]) -> str:
    """OpenAI's clients, LangChain's for one, cut a text into OpenAI's tokens whatever the model."""
    try:
        return str(_openai_tokenizer().decode(tokens))
    except KeyError:
        raise InputError(f"its token ids are neither this model's nor OpenAI's: {_AS_TEXT}") from None


class _Counts:
    """Of one tenant's requests."""

    def __init__(self, tenant: str | None) -> None:
        self.registry = CollectorRegistry()
        self.inputs = Counter("forerun_encoded_inputs", "Texts that were embedded or ranked", registry=self.registry)
        self.tokens = Counter("forerun_encoded_tokens", "Their tokens", registry=self.registry)


class EncoderService:
    """Its coroutines belong on one event loop."""

    is_alive, kept_bytes = True, 0

    def __init__(self, config: ServerConfig, shared: Shared, encoder: Encoder, about: About) -> None:
        self.about, self._config, self._shared, self._encoder = about, config, shared, encoder
        self._counts_of = cache(_Counts)

    def check_alive(self) -> None:
        """It has no thread that could stop."""

    def metrics(self, tenant: str | None) -> list[Metric]:
        return list(self._counts_of(tenant).registry.collect())

    def close(self) -> None:
        self._encoder.close()

    async def answer(self, call: Call) -> AsyncGenerator[Part, None]:
        """Batch by batch, so that other work gets its turns, and a client that has left costs no more."""
        assert call.parse_inputs
        start, on_thread = time.monotonic(), partial(self._shared.threads.run, call.tenant)
        body: EncodingBody = await self._shared.read(call, call.parse_inputs)
        check_unused(unused := call.all_unused(body.unused()), self._config.strict)
        inputs = await on_thread(partial(self._inputs, body))
        yield Unused(unused)
        parts = [await on_thread(partial(self._run, batch)) for batch in batches(inputs)]
        empty = np.empty((0, self._encoder.width) if self._encoder.task == "embedding" else 0, np.float32)
        tokens, cut = sum(len(one.tokens) for one in inputs), sum(one.is_cut for one in inputs)
        encoded = Encoded(call, self.about.name, np.concatenate([empty, *parts]), tokens, cut, time.monotonic() - start)
        (counts := self._counts_of(call.tenant)).inputs.inc(len(inputs))
        counts.tokens.inc(tokens)
        told = f"{len(inputs)} inputs of {tokens} tokens in {encoded.seconds:.2f} s"
        logging.getLogger("forerun").info("%s: %s%s", self.about.name, told, f"; {cut} were cut to fit" * bool(cut))
        yield await on_thread(partial(body.reply, encoded))

    def _inputs(self, body: EncodingBody) -> list[Input]:
        maker, cuts, inputs, what = self._encoder.inputs, body.truncate, [], "the query"
        try:
            pairs = maker.pairs(body.query, cuts=cuts) if isinstance(body, RerankBody) else None
            for at, given in enumerate(body.inputs):
                what = f"the {'document' if pairs else 'input'} at index {at}"
                if not isinstance(given, str) and maker.is_own(given):
                    inputs.append(maker.tokens(given, cuts=cuts))
                else:
                    text = given if isinstance(given, str) else _spelled(given)
                    inputs.append(pairs(text) if pairs else maker.text(text, cuts=cuts))
        except InputError as error:
            way = "; `truncate: true` cuts it" * ("room for" in str(error) and what != "the query")
            raise ApiError(400, f"{what} is refused: {error}{way}") from None
        return inputs

    def _run(self, batch: Sequence[Input]) -> Floats:
        turns, turn = self._shared.turns, object()
        try:
            with turns.taken_by(turn) if turns else nullcontext():
                return self._encoder.run(batch)
        finally:
            if turns:
                turns.leave(turn)
