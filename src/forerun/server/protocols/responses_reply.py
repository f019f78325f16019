"""The replies of OpenAI's Responses API."""

import json
from collections.abc import Sequence
from itertools import count

from forerun.chat.events import Finished, Progress, Token
from forerun.server.call import Chunk, Json, ReplyContext, Stored
from forerun.server.protocols.blocks import Block, BlockReply
from forerun.server.protocols.figures import logprob_entries, prompt_progress, timings, timings_so_far

_PREFIXES = {"thought": "rs", "text": "msg", "call": "fc"}
_EVENTS = {"thought": "response.reasoning_text", "text": "response.output_text"}
_EVENTS |= {"call": "response.function_call_arguments"}


class ResponsesReply(BlockReply):
    def __init__(self, settings: Json, to_store: list[str] | None, timed: bool, context: ReplyContext) -> None:
        """`to_store` is the JSON of each item of the conversation so far, if the response is to be stored."""
        super().__init__(context)
        self._settings, self._to_store, self._timed, self._numbers = settings, to_store, timed, count()

    def opening(self) -> list[Chunk]:
        kinds = "response.created", "response.in_progress"
        return self._numbered([Chunk(0, {"type": kind, "response": self._response()}) for kind in kinds])

    def progress(self, event: Progress) -> list[Chunk]:
        data = {"type": "response.in_progress", "response": self._response()} | prompt_progress(event)
        return self._numbered([Chunk(0, data, incidental=True)])

    def chunks(self, events: Sequence[Token | Finished]) -> list[Chunk]:
        return self._numbered(super().chunks(events))

    def started(self, block: Block) -> list[Json]:
        item: Json = self._item(block) | {"status": "in_progress"} | ({} if block.kind == "call" else {"content": []})
        added = {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if block.kind == "call":
            return [added]
        return [added, self._event(block, "response.content_part.added", part=self._part(block))]

    def piece(self, block: Block, text: str, token: Token | None) -> Json:
        scores = self._logprobs(block, [token] if token else []) | self._timings()
        return self._event(block, f"{_EVENTS[block.kind]}.delta", delta=text, **scores)

    def ended(self, block: Block) -> list[Json]:
        kind = f"{_EVENTS[block.kind]}.done"
        done = {"type": "response.output_item.done", "output_index": block.index, "item": self._item(block)}
        if block.kind == "call":
            return [self._event(block, kind, name=block.name, arguments=block.text), done]
        text = self._event(block, kind, text=block.text, **self._logprobs(block, block.tokens))
        return [text, self._event(block, "response.content_part.done", part=self._part(block)), done]

    def closing(self, end: Finished) -> list[Json]:
        response = self.message(end)
        if self._to_store is not None:
            items = ",".join([*self._to_store, *map(json.dumps, response["output"])])
            self.stored = Stored(self.context.call_id, json.dumps(response).encode(), f"[{items}]".encode())
        return [{"type": f"response.{response['status']}", "response": response} | self._timings()]

    def message(self, end: Finished) -> Json:
        output, prompt = end.output, end.output.stats.prompt_tokens
        cut = output.finish_reason == "length"
        return self._response() | {
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": list(map(self._item, self.blocks)),
            "usage": {
                "input_tokens": prompt,
                "input_tokens_details": {"cached_tokens": output.stats.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": len(end.sources),
                "output_tokens_details": {"reasoning_tokens": output.reasoning_tokens},
                "total_tokens": prompt + len(end.sources),
            },
            "timings": timings([end]),
        }

    def _numbered(self, chunks: list[Chunk]) -> list[Chunk]:
        return [chunk._replace(data=chunk.data | {"sequence_number": next(self._numbers)}) for chunk in chunks]

    def _timings(self) -> Json:
        return {"timings": timings_so_far(self.context.stats)} if self._timed else {}

    def _response(self) -> Json:
        context = self.context
        about = {"id": f"resp_{context.call_id}", "object": "response", "created_at": context.created}
        state: Json = {"status": "in_progress", "error": None, "incomplete_details": None, "output": [], "usage": None}
        sampling = {"temperature": context.config.temperature, "top_p": context.config.top_p}
        return about | {"model": context.model} | sampling | state | self._settings

    def _id(self, block: Block) -> str:
        return f"{_PREFIXES[block.kind]}_{self.context.call_id}_{block.index}"

    def _event(self, block: Block, kind: str, **values: object) -> Json:
        place = {"item_id": self._id(block), "output_index": block.index}
        return {"type": kind} | place | ({} if block.kind == "call" else {"content_index": 0}) | values

    def _logprobs(self, block: Block, tokens: list[Token]) -> Json:
        return {"logprobs": logprob_entries(tokens, self.context)} if block.kind == "text" else {}

    def _part(self, block: Block) -> Json:
        if block.kind == "thought":
            return {"type": "reasoning_text", "text": block.text}
        return {"type": "output_text", "text": block.text, "annotations": []} | self._logprobs(block, block.tokens)

    def _item(self, block: Block) -> Json:
        item = {"id": self._id(block), "status": "incomplete" if block.cut_off else "completed"}
        if block.kind == "thought":
            return item | {"type": "reasoning", "summary": [], "content": [self._part(block)]}
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": [self._part(block)]}
        call_id = f"call_{self.context.call_id}_{block.index}"
        return item | {"type": "function_call", "call_id": call_id, "name": block.name, "arguments": block.text}
