"""One choice of a reply, in the shape of each route."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

from forerun.core.sampling import Logprobs
from forerun.job import Job, Output
from forerun.server.tools import CallReader

Json = dict[str, Any]
BytesOf = Callable[[int], bytes]


class Choice(ABC):
    """A stream has one chunk for each token with something to show, however many tokens a step yields."""

    def __init__(self, job: Job, bytes_of: BytesOf | None) -> None:
        """`bytes_of` is given if logprobs are wanted."""
        self.job, self._bytes_of = job, bytes_of
        self.shown = 0  # tokens

    @abstractmethod
    def opening(self) -> Json: ...

    @abstractmethod
    def closing(self, output: Output) -> Json: ...

    @abstractmethod
    def whole(self, output: Output) -> Json: ...

    @abstractmethod
    def _chunk(self, piece: str, token: range) -> Json | None: ...

    def chunks(self) -> Iterator[Json]:
        for piece in self.job.text.pieces[self.shown :]:
            self.shown += 1
            if chunk := self._chunk(piece, range(self.shown - 1, self.shown)):
                yield chunk

    def _scored(self, places: range) -> list[tuple[int, Logprobs]]:
        request = self.job.request
        return [(request.tokens[request.prompt_length + place], request.logprobs[place]) for place in places]


class ChatChoice(Choice):
    def __init__(self, job: Job, bytes_of: BytesOf | None, call_ids: str | None) -> None:
        """`call_ids` starts the ids of tool calls, if there may be any."""
        super().__init__(job, bytes_of)
        self._call_ids, self._reader = call_ids, CallReader()

    def opening(self) -> Json:
        return {"delta": {"role": "assistant", "content": ""}}

    def closing(self, output: Output) -> Json:
        rest = self._reader.finish()
        called = self._reader.count and output.finish_reason == "stop"
        return {
            "delta": {"content": rest} if rest else {},
            "finish_reason": "tool_calls" if called else output.finish_reason,
        }

    def whole(self, output: Output) -> Json:
        message = self._delta(output.text)
        content = message.get("content", "") + self._reader.finish()
        for call in message.get("tool_calls", ()):
            del call["index"]
        return {
            "message": message | {"role": "assistant", "content": content or (None if self._reader.count else "")},
            "logprobs": self._logprobs(range(len(self.job.text.pieces))),
            "finish_reason": self.closing(output)["finish_reason"],
        }

    def _chunk(self, piece: str, token: range) -> Json | None:
        delta, logprobs = self._delta(piece), self._logprobs(token)
        return {"delta": delta, "logprobs": logprobs} if delta or logprobs else None

    def _delta(self, text: str) -> Json:
        content, calls = self._reader.feed(text) if self._call_ids else (text, [])
        listed = [
            {"index": index, "id": f"{self._call_ids}_{index}", "type": "function", "function": call.model_dump()}
            for index, call in enumerate(calls, self._reader.count - len(calls))
        ]
        return {name: value for name, value in [("content", content), ("tool_calls", listed)] if value}

    def _logprobs(self, places: range) -> Json | None:
        if not (bytes_of := self._bytes_of):
            return None

        def entry(token: int, logprob: float) -> Json:
            data = bytes_of(token)
            return {"token": data.decode(errors="backslashreplace"), "logprob": logprob, "bytes": list(data)}

        content = [
            entry(token, scores.logprob) | {"top_logprobs": [entry(*other) for other in scores.top.items()]}
            for token, scores in self._scored(places)
        ]
        return {"content": content, "refusal": None}


class CompletionChoice(Choice):
    def __init__(self, job: Job, bytes_of: BytesOf | None, prompt: str, *, echo: bool) -> None:
        super().__init__(job, bytes_of)
        self._echoed, self._offset = prompt if echo else "", len(prompt)

    def opening(self) -> Json:
        return {"text": self._echoed}

    def closing(self, output: Output) -> Json:
        return {"text": "", "finish_reason": output.finish_reason}

    def whole(self, output: Output) -> Json:
        logprobs = self._logprobs(range(len(self.job.text.pieces)))
        return {"text": self._echoed + output.text, "logprobs": logprobs, "finish_reason": output.finish_reason}

    def _chunk(self, piece: str, token: range) -> Json | None:
        return {"text": piece, "logprobs": self._logprobs(token)} if piece or self._bytes_of else None

    def _logprobs(self, places: range) -> Json | None:
        if not (bytes_of := self._bytes_of):
            return None

        def name(token: int) -> str:
            return bytes_of(token).decode(errors="backslashreplace")

        offsets, scored = [], self._scored(places)
        for place in places:
            offsets.append(self._offset)
            self._offset += len(self.job.text.pieces[place])
        return {
            "tokens": [name(token) for token, _ in scored],
            "token_logprobs": [scores.logprob for _, scores in scored],
            "top_logprobs": [{name(token): logprob for token, logprob in scores.top.items()} for _, scores in scored],
            "text_offset": offsets,
        }
