"""The replies of Ollama's /api/chat and /api/generate. A tool call is an object there, so it is sent once whole."""

import json
from collections.abc import Sequence
from datetime import UTC, datetime

from forerun.chat.events import Finished, Token
from forerun.server.call import Chunk, Json, Reply, ReplyContext
from forerun.server.protocols.figures import logprob_entries


def timestamp(seconds: int) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


def _part(chats: bool, model: str, created: int, text: str = "", **others: object) -> Json:
    others = {name: value for name, value in others.items() if value}
    said = {"message": {"role": "assistant", "content": text} | others} if chats else {"response": text} | others
    return {"model": model, "created_at": timestamp(created), **said, "done": False}


def without_answer(chats: bool, model: str, created: int, reason: str) -> Json:
    return _part(chats, model, created) | {"done": True, "done_reason": reason}


def loaded(chats: bool, context: ReplyContext) -> Json:
    return without_answer(chats, context.model, context.created, "load")


class OllamaReply(Reply):
    def __init__(self, chats: bool, gives_tokens: bool, context: ReplyContext) -> None:
        """If it `gives_tokens`, its end has all of the conversation's, for the next request to go on from."""
        self._chats, self._context = chats, context
        self._tokens = list(context.prompts[0]) if gives_tokens else []

    def ping(self) -> Json:
        return self._part("", [])

    def chunks(self, events: Sequence[Token | Finished]) -> list[Chunk]:
        parts = []
        self._note(events)
        for event in events:
            if isinstance(event, Token):
                if event.text or event.thought or event.logprobs:
                    parts.append(self._part(event.text, [event], thinking=event.thought))
                continue
            if event.text or event.cut_off or event.thought or event.tool_calls:
                text = event.text + event.cut_off
                parts.append(self._part(text, [], thinking=event.thought, tool_calls=self._calls(event)))
            parts.append(self._part("", []) | self._done(event))
        return [Chunk(0, part) for part in parts]

    def whole(self, events: Sequence[Token | Finished]) -> Json:
        end, tokens = events[-1], [event for event in events if isinstance(event, Token)]
        assert isinstance(end, Finished)
        text = end.output.text + end.cut_off
        self._note(events)
        return self._part(text, tokens, thinking=end.output.reasoning, tool_calls=self._calls(end)) | self._done(end)

    def _note(self, events: Sequence[Token | Finished]) -> None:
        if self._tokens:
            self._tokens += (event.id for event in events if isinstance(event, Token))

    def _done(self, end: Finished) -> Json:
        return _done(end) | self._context.truncated | ({"context": self._tokens} if self._tokens else {})

    def _part(self, text: str, tokens: list[Token], **others: object) -> Json:
        scores = logprob_entries(tokens, self._context)
        part = _part(self._chats, self._context.model, self._context.created, text, **others)
        return part | ({"logprobs": scores} if scores else {})

    def _calls(self, end: Finished) -> list[Json]:
        return [
            {
                "id": f"call_{self._context.call_id}_{index}",
                "function": {"index": index, "name": call.name, "arguments": json.loads(call.arguments)},
            }
            for index, call in enumerate(end.tool_calls)
        ]


def _done(end: Finished) -> Json:
    stats = end.output.stats
    prefill, decoding = int(1e9 * stats.prefill_seconds), int(1e9 * stats.decode_seconds)
    return {
        "done": True,
        "done_reason": end.output.finish_reason,
        "total_duration": prefill + decoding,
        "load_duration": 0,
        "prompt_eval_count": stats.prompt_tokens,
        "prompt_eval_duration": prefill,
        "eval_count": len(end.sources),
        "eval_duration": decoding,
    }
