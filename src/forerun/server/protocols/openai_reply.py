"""OpenAI's replies, whole or in chunks. A stream has a chunk for each token with something to show."""

import json
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from forerun.chat.events import Finished, Token
from forerun.core.tree import Source
from forerun.server.call import Chunk, Json, ReplyContext

_PADDED_TO = 32  # bytes, so that an encrypted chunk's size does not tell its token's


@dataclass(frozen=True, kw_only=True)
class ReplyOptions:
    n: int
    logprobs: bool
    include_usage: bool
    continuous_usage_stats: bool
    include_obfuscation: bool


class _OpenAIReply(ABC):
    id_prefix: str
    whole_kind: str
    chunk_kind: str

    def __init__(self, options: ReplyOptions, context: ReplyContext) -> None:
        self._options, self._context = options, context
        self._choices = range(len(context.prompt_tokens))
        self._shown = Counter[int]()  # tokens of each choice
        self._ends: dict[int, Finished] = {}

    @abstractmethod
    def _opening(self, choice: int) -> Json: ...

    @abstractmethod
    def _token(self, token: Token) -> Json | None: ...

    @abstractmethod
    def _closing(self, end: Finished) -> Json: ...

    @abstractmethod
    def _whole(self, tokens: list[Token], end: Finished) -> Json: ...

    def opening(self) -> list[Chunk]:
        return [self._chunk(choice, self._opening(choice)) for choice in self._choices]

    def chunks(self, events: Sequence[Token | Finished]) -> list[Chunk]:
        chunks = []
        for event in events:
            if isinstance(event, Token):
                self._shown[event.choice] += 1
            else:
                self._ends[event.choice] = event
            if part := self._token(event) if isinstance(event, Token) else self._closing(event):
                chunks.append(self._chunk(event.choice, part))
        if len(self._ends) == len(self._choices) and self._options.include_usage:
            chunks.append(Chunk(None, self._envelope(self.chunk_kind, []) | self._counts()))
        return chunks

    def whole(self, events: Sequence[Token | Finished]) -> Json:
        tokens: list[list[Token]] = [[] for _ in self._choices]
        for event in events:
            if isinstance(event, Token):
                tokens[event.choice].append(event)
            else:
                self._ends[event.choice] = event
        choices = [{"index": choice} | self._whole(tokens[choice], self._ends[choice]) for choice in self._choices]
        return self._envelope(self.whole_kind, choices) | self._counts()

    def _name(self, token: int) -> str:
        return self._context.bytes_of(token).decode(errors="backslashreplace")

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        context = self._context
        about = {"id": f"{self.id_prefix}-{context.call_id}", "object": kind, "created": context.created}
        return about | {"model": context.model, "choices": choices}

    def _chunk(self, choice: int, part: Json) -> Chunk:
        options = self._options
        data = self._envelope(self.chunk_kind, [{"index": choice, "logprobs": None, "finish_reason": None} | part])
        if options.continuous_usage_stats:
            data["usage"] = _usage(self._context.prompt_tokens[choice], self._shown[choice])
        elif options.include_usage:
            data["usage"] = None
        if options.include_obfuscation:
            data["obfuscation"] = "." * (-len(json.dumps(data)) % _PADDED_TO)
        return Chunk(choice, data)

    def _counts(self) -> Json:
        """`timings` has llama-server's names."""
        ends = [self._ends[choice] for choice in self._choices]
        answers = [end.output.stats for end in ends]
        prompts = answers[:: self._options.n]
        prompt, cached = sum(stats.prompt_tokens for stats in prompts), sum(stats.cached_tokens for stats in prompts)
        sources = Counter(source for end in ends for source in end.sources)
        usage = _usage(prompt, sources.total()) | {
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {
                "accepted_prediction_tokens": sources[Source.PREDICTED],
                "rejected_prediction_tokens": sum(end.drafted_predictions for end in ends) - sources[Source.PREDICTED],
            },
        }
        timings = {
            "cache_n": cached,
            "prompt_n": prompt - cached,
            "prompt_ms": 1000 * max(stats.prefill_seconds for stats in prompts),
            "predicted_n": sources.total(),
            "predicted_ms": 1000 * max(stats.decode_seconds for stats in answers),
            "predicted_per_second": sum(stats.tokens_per_second for stats in answers),
            "draft_n": sum(stats.drafted_tokens for stats in answers),
            "draft_n_accepted": sources.total() - sources[Source.MODEL],
            "steps": sum(stats.steps for stats in answers),
        }
        return {"usage": usage, "timings": timings}


def _usage(prompt: int, completion: int) -> Json:
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


class ChatReply(_OpenAIReply):
    id_prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, options: ReplyOptions, context: ReplyContext) -> None:
        super().__init__(options, context)
        self._called = Counter[int]()  # tools, by each choice

    def _opening(self, choice: int) -> Json:
        return {"delta": {"role": "assistant", "content": ""}}

    def _token(self, token: Token) -> Json | None:
        calls = [{"index": index} | call for index, call in self._calls(token)]
        delta = {name: value for name, value in [("content", token.text), ("tool_calls", calls)] if value}
        return {"delta": delta, "logprobs": self._logprobs([token])} if delta or self._options.logprobs else None

    def _closing(self, end: Finished) -> Json:
        return {"delta": {"content": end.text} if end.text else {}, "finish_reason": self._finish_reason(end)}

    def _whole(self, tokens: list[Token], end: Finished) -> Json:
        content = "".join(token.text for token in tokens) + end.text
        calls = [call for token in tokens for _, call in self._calls(token)]
        message = {"content": content or None, "tool_calls": calls} if calls else {"content": content}
        return {
            "message": {"role": "assistant"} | message,
            "logprobs": self._logprobs(tokens),
            "finish_reason": self._finish_reason(end),
        }

    def _finish_reason(self, end: Finished) -> str:
        reason = end.output.finish_reason
        return "tool_calls" if self._called[end.choice] and reason == "stop" else reason

    def _calls(self, token: Token) -> list[tuple[int, Json]]:
        first, prefix = self._called[token.choice], f"call_{self._context.call_id}_{token.choice}"
        self._called[token.choice] += len(token.tool_calls)
        return [
            (index, {"id": f"{prefix}_{index}", "type": "function", "function": call._asdict()})
            for index, call in enumerate(token.tool_calls, first)
        ]

    def _logprobs(self, tokens: list[Token]) -> Json | None:
        def entry(token: int, logprob: float) -> Json:
            return {"token": self._name(token), "logprob": logprob, "bytes": list(self._context.bytes_of(token))}

        content = [
            entry(token.id, scores.logprob) | {"top_logprobs": [entry(*other) for other in scores.top.items()]}
            for token in tokens
            if (scores := token.logprobs)
        ]
        return {"content": content, "refusal": None} if self._options.logprobs else None


class CompletionReply(_OpenAIReply):
    id_prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, options: ReplyOptions, context: ReplyContext, *, echo: bool) -> None:
        super().__init__(options, context)
        prompts = [context.prompt_text(choice) if echo or options.logprobs else "" for choice in self._choices]
        self._echoed, self._offsets = [prompt * echo for prompt in prompts], list(map(len, prompts))

    def _opening(self, choice: int) -> Json:
        return {"text": self._echoed[choice]}

    def _token(self, token: Token) -> Json | None:
        shows = token.text or self._options.logprobs
        return {"text": token.text, "logprobs": self._logprobs([token])} if shows else None

    def _closing(self, end: Finished) -> Json:
        return {"text": "", "finish_reason": end.output.finish_reason}

    def _whole(self, tokens: list[Token], end: Finished) -> Json:
        text = self._echoed[end.choice] + end.output.text
        return {"text": text, "logprobs": self._logprobs(tokens), "finish_reason": end.output.finish_reason}

    def _logprobs(self, tokens: list[Token]) -> Json | None:
        if not self._options.logprobs:
            return None
        offsets, scores = [], [token.logprobs for token in tokens if token.logprobs]
        for token in tokens:
            offsets.append(self._offsets[token.choice])
            self._offsets[token.choice] += len(token.text)
        return {
            "tokens": [self._name(token.id) for token in tokens],
            "token_logprobs": [one.logprob for one in scores],
            "top_logprobs": [{self._name(token): logprob for token, logprob in one.top.items()} for one in scores],
            "text_offset": offsets,
        }
