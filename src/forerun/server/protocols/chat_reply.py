"""The replies of OpenAI's Chat Completions and Completions. A stream has a chunk for each token that shows."""

import json
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import ClassVar

from forerun.chat.events import Finished, Progress, Token
from forerun.chat.scanner import CallPiece
from forerun.core.sampling import Logprobs
from forerun.core.tree import Source
from forerun.server.call import Chunk, Json, Reply, ReplyContext
from forerun.server.protocols.fields import free_text
from forerun.server.protocols.figures import logprob_entries, prompt_progress, timings, timings_so_far, token_name
from forerun.server.protocols.wire import PADDED_TO
from forerun.text.core import decode_stream


@dataclass(frozen=True, kw_only=True)
class ReplyOptions:
    n: int
    logprobs: bool
    timings_per_token: bool
    verbose: bool
    token_sources: bool
    include_usage: bool
    continuous_usage_stats: bool
    include_obfuscation: bool


class _OpenAIReply(Reply, ABC):
    id_prefix: str
    whole_kind: str
    chunk_kind: str
    nothing: ClassVar[Json]  # as a chunk says it

    def __init__(self, options: ReplyOptions, context: ReplyContext) -> None:
        self._options, self._context = options, context
        self._choices = range(len(context.prompts))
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

    def progress(self, event: Progress) -> list[Chunk]:
        return [
            Chunk(event.choice, self._chunk(event.choice, self.nothing).data | prompt_progress(event), incidental=True)
        ]

    def chunks(self, events: Sequence[Token | Finished]) -> list[Chunk]:
        chunks = []
        for event in events:
            if isinstance(event, Token):
                self._shown[event.choice] += 1
            else:
                self._ends[event.choice] = event
            part = self._token(event) if isinstance(event, Token) else self._closing(event)
            if self._options.token_sources and isinstance(event, Token):
                chunks.append(self._with_source(self._chunk(event.choice, part or self.nothing), event.source))
            elif part:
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
        choices = [partial(self._whole_choice, at, tokens[at]) for at in self._choices]
        return self._envelope(self.whole_kind, []) | {"choices": choices} | self._counts()

    def _whole_choice(self, choice: int, tokens: list[Token]) -> Json:
        said = {"index": choice} | self._whole(tokens, self._ends[choice])
        sources = [token.source.name.lower() for token in tokens]
        return said | {"token_sources": sources} if self._options.token_sources else said

    @staticmethod
    def _with_source(chunk: Chunk, source: Source) -> Chunk:
        chunk.data["choices"][0]["token_sources"] = [source.name.lower()]
        if "obfuscation" in chunk.data:  # the chunk's size still tells nothing
            chunk.data["obfuscation"] += "." * (max(map(len, Source.__members__)) - len(source.name))
        return chunk

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        context = self._context
        about = {"id": f"{self.id_prefix}-{context.call_id}", "object": kind, "created": context.created}
        return about | {"model": context.model, "choices": choices}

    def _chunk(self, choice: int, part: Json) -> Chunk:
        options = self._options
        data = self._envelope(self.chunk_kind, [{"index": choice, "logprobs": None, "finish_reason": None} | part])
        if options.continuous_usage_stats:
            data["usage"] = _usage(len(self._context.prompts[choice]), self._shown[choice])
        elif options.include_usage:
            data["usage"] = None
        if options.timings_per_token and self._shown[choice]:
            data["timings"] = timings_so_far(self._context.stats, options.n)
        if options.include_obfuscation:
            data["obfuscation"] = "." * (-len(json.dumps(data)) % PADDED_TO)
        return Chunk(choice, data)

    def _counts(self) -> Json:
        ends = [self._ends[choice] for choice in self._choices]
        figures = timings(ends, self._options.n)
        accepted = sum(end.sources.count(Source.PREDICTED) for end in ends)
        usage = _usage(figures["cache_n"] + figures["prompt_n"], figures["predicted_n"]) | {
            "prompt_tokens_details": {"cached_tokens": figures["cache_n"]},
            "completion_tokens_details": {
                "reasoning_tokens": sum(end.output.reasoning_tokens for end in ends),
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": sum(end.drafted_predictions for end in ends) - accepted,
            },
        }
        shown = {"__verbose": {"prompt": self._context.prompt_text(0)}} if self._options.verbose else {}
        return {"usage": usage, "timings": figures} | shown


def _usage(prompt: int, completion: int) -> Json:
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


class ChatReply(_OpenAIReply):
    id_prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"
    nothing = {"delta": {}}

    def __init__(
        self, options: ReplyOptions, context: ReplyContext, *, functions: bool, custom: Collection[str]
    ) -> None:
        """With `functions`, a call has the form that came before tools. `custom` names the tools of free text."""
        super().__init__(options, context)
        self._functions, self._without_role = functions, set(self._choices)
        self._custom, self._gathered = custom, dict[int, CallPiece]()  # by choice

    def opening(self) -> list[Chunk]:
        """Some clients refuse an empty content and others a missing one, so the role waits for the first token."""
        return super().opening() if self._options.continuous_usage_stats else []

    def _opening(self, choice: int) -> Json:
        return self._with_role(choice, {"content": ""})

    def _with_role(self, choice: int, delta: Json) -> Json:
        role = {"role": "assistant"} if choice in self._without_role else {}
        self._without_role.discard(choice)
        return {"delta": role | delta}

    def _token(self, token: Token) -> Json | None:
        delta = self._delta(token)
        if not (delta or self._options.logprobs):
            return None
        return self._with_role(token.choice, delta) | {"logprobs": self._logprobs([token])}

    def _closing(self, end: Finished) -> Json:
        return self._with_role(end.choice, self._delta(end)) | {"finish_reason": self._finish_reason(end)}

    def _whole(self, tokens: list[Token], end: Finished) -> Json:
        """A call that was cut off is not JSON, so it comes as content."""
        calls = [self._call(end.choice, CallPiece(index, *call)) for index, call in enumerate(end.tool_calls)]
        content = end.output.text + end.cut_off
        message = {"role": "assistant", "content": content or None if calls else content}
        return {
            "message": message | self._beside_content(end.output.reasoning, calls),
            "logprobs": self._logprobs(tokens),
            "finish_reason": self._finish_reason(end),
        }

    def _delta(self, event: Token | Finished) -> Json:
        calls = [{"index": piece.call} | self._call(event.choice, piece) for piece in self._due(event)]
        return ({"content": event.text} if event.text else {}) | self._beside_content(event.thought, calls)

    def _due(self, event: Token | Finished) -> Iterator[CallPiece]:
        """A call of a custom tool is sent once it is whole."""
        for piece in event.calls:
            if earlier := self._gathered.pop(event.choice, None):
                piece = piece._replace(name=earlier.name, arguments=earlier.arguments + piece.arguments)
            if piece.name in self._custom and not piece.is_last:
                self._gathered[event.choice] = piece
            else:
                yield piece

    def _beside_content(self, thought: str, calls: list[Json]) -> Json:
        called = {"function_call": calls[0]["function"]} if calls and self._functions else {"tool_calls": calls}
        return {name: value for name, value in ({"reasoning_content": thought} | called).items() if value}

    def _finish_reason(self, end: Finished) -> str:
        if end.tool_calls and end.output.finish_reason == "stop":
            return "function_call" if self._functions else "tool_calls"
        return end.output.finish_reason

    def _call(self, choice: int, piece: CallPiece) -> Json:
        if not piece.name:
            return {"function": {"arguments": piece.arguments}}
        kind = "custom" if piece.name in self._custom else "function"
        given = {"input": free_text(piece.arguments)} if kind == "custom" else {"arguments": piece.arguments}
        return {
            "id": f"call_{self._context.call_id}_{choice}_{piece.call}",
            "type": kind,
            kind: {"name": piece.name} | given,
        }

    def _logprobs(self, tokens: list[Token]) -> Json | None:
        return {"content": logprob_entries(tokens, self._context), "refusal": None} if self._options.logprobs else None


class CompletionReply(_OpenAIReply):
    id_prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"
    nothing = {"text": ""}

    def __init__(self, options: ReplyOptions, context: ReplyContext, *, echo: bool) -> None:
        super().__init__(options, context)
        firsts = [context.prompt_text(at) if echo or options.logprobs else "" for at in self._choices[:: options.n]]
        prompts = [firsts[choice // options.n] for choice in self._choices]
        self._echoed, self._offsets = [prompt * echo for prompt in prompts], list(map(len, prompts))
        self._scores_prompt = echo and options.logprobs  # a stream then has it all in its last chunk

    def _opening(self, choice: int) -> Json:
        return {"text": "" if self._scores_prompt else self._echoed[choice]}

    def _token(self, token: Token) -> Json | None:
        shows = (token.text or self._options.logprobs) and not self._scores_prompt
        return {"text": token.text, "logprobs": self._logprobs([token])} if shows else None

    def _closing(self, end: Finished) -> Json:
        return self._whole([], end) if self._scores_prompt else {"text": "", "finish_reason": end.output.finish_reason}

    def _whole(self, tokens: list[Token], end: Finished) -> Json:
        logprobs = self._all_logprobs(end) if self._scores_prompt else self._logprobs(tokens)
        text = self._echoed[end.choice] + end.output.text
        return {"text": text, "logprobs": logprobs, "finish_reason": end.output.finish_reason}

    def _logprobs(self, tokens: list[Token]) -> Json | None:
        if not self._options.logprobs:
            return None
        offsets = []
        for token in tokens:
            offsets.append(self._offsets[token.choice])
            self._offsets[token.choice] += len(token.text)
        return self._columns([token.id for token in tokens], [token.logprobs for token in tokens], offsets)

    def _all_logprobs(self, end: Finished) -> Json:
        """With the end token too: evaluations drop the last entry, taking it for the answer's."""
        tokens = [*self._context.prompts[end.choice], *end.output.token_ids]
        step = decode_stream(self._context.tokenizer.core)
        offsets = accumulate((len(step(token) or "") for token in tokens[:-1]), initial=0)
        return self._columns(tokens, [None, *end.prompt_logprobs, *(end.output.logprobs or ())], list(offsets))

    def _columns(self, tokens: Sequence[int], scores: Sequence[Logprobs | None], offsets: list[int]) -> Json:
        def by_name(top: dict[int, float]) -> Json:
            return {token_name(token, self._context): logprob for token, logprob in top.items()}

        return {
            "tokens": [token_name(token, self._context) for token in tokens],
            "token_logprobs": [one and one.logprob for one in scores],
            "top_logprobs": [one and by_name(one.top) for one in scores],
            "text_offset": offsets,
        }
