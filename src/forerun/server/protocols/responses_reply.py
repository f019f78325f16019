"""The replies of OpenAI's Responses API."""

import json
from collections.abc import Mapping

from forerun.chat.events import Finished, Progress, Token
from forerun.server.call import Chunk, Json, ReplyContext, Stored
from forerun.server.protocols.blocks import Block, BlockReply
from forerun.server.protocols.fields import free_text
from forerun.server.protocols.figures import logprob_entries, prompt_progress, timings, timings_so_far
from forerun.server.protocols.responses_items import Callee

_PREFIXES = {
    "thought": "rs",
    "text": "msg",
    "function_call": "fc",
    "custom_tool_call": "ctc",
    "tool_search_call": "tsc",
}
_EVENTS = {"thought": "response.reasoning_text", "text": "response.output_text"}
_EVENTS |= {"call": "response.function_call_arguments"}


class ResponsesReply(BlockReply):
    def __init__(
        self,
        settings: Json,
        callees: Mapping[str, Callee],
        to_store: list[str] | None,
        timed: bool,
        context: ReplyContext,
    ) -> None:
        """`to_store` is the JSON of each item of the conversation so far, if the response is to be stored."""
        super().__init__(context)
        self._settings, self._to_store, self._timed, self._callees = settings, to_store, timed, callees

    def opening(self) -> list[Chunk]:
        kinds = "response.created", "response.in_progress"
        return [Chunk(0, {"type": kind, "response": self._response()}) for kind in kinds]

    def ping(self) -> Json:
        """Codex does not count a comment as a sign of life."""
        return {"type": "response.in_progress", "response": self._response()}

    def progress(self, event: Progress) -> list[Chunk]:
        return [Chunk(0, self.ping() | prompt_progress(event), incidental=True)]

    def started(self, block: Block) -> list[Json]:
        item: Json = self._item(block) | {"status": "in_progress"} | ({} if block.kind == "call" else {"content": []})
        added = {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if block.kind == "call":
            return [added]
        return [added, self._event(block, "response.content_part.added", part=self._part(block))]

    def piece(self, block: Block, text: str, token: Token | None) -> Json | None:
        if block.kind == "call" and self._item_type(block) != "function_call":  # it is sent once it is whole
            return None
        scores = self._logprobs(block, [token] if token else []) | self._timings()
        return self._event(block, f"{_EVENTS[block.kind]}.delta", delta=text, **scores)

    def ended(self, block: Block) -> list[Json]:
        kind = f"{_EVENTS[block.kind]}.done"
        done = {"type": "response.output_item.done", "output_index": block.index, "item": self._item(block)}
        if self._item_type(block) == "custom_tool_call":
            kind, text = "response.custom_tool_call_input", self._item(block)["input"]
            return [
                self._event(block, f"{kind}.delta", delta=text),
                self._event(block, f"{kind}.done", input=text),
                done,
            ]
        if block.kind == "call":
            arguments = self._event(block, kind, name=self._callees[block.name].name, arguments=block.text)
            return [arguments, done] if self._item_type(block) == "function_call" else [done]
        whole = self._event(block, kind, text=block.text, **self._logprobs(block, block.tokens))
        return [whole, self._event(block, "response.content_part.done", part=self._part(block)), done]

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

    def _item_type(self, block: Block) -> str:
        return self._callees[block.name].kind if block.kind == "call" else block.kind

    def _timings(self) -> Json:
        return {"timings": timings_so_far(self.context.stats)} if self._timed else {}

    def _response(self) -> Json:
        context = self.context
        about = {"id": f"resp_{context.call_id}", "object": "response", "created_at": context.created}
        state: Json = {"status": "in_progress", "error": None, "incomplete_details": None, "output": [], "usage": None}
        sampling = {"temperature": context.config.temperature, "top_p": context.config.top_p}
        return about | {"model": context.model} | sampling | state | self._settings | context.truncated

    def _id(self, block: Block) -> str:
        return f"{_PREFIXES[self._item_type(block)]}_{self.context.call_id}_{block.index}"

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
        return item | self._call(block)

    def _call(self, block: Block) -> Json:
        kind, name, namespace = self._callees[block.name]
        call, whole = {"type": kind, "call_id": f"call_{self.context.call_id}_{block.index}"}, block.text
        whole = whole if whole and not block.cut_off else "{}"
        if kind == "tool_search_call":
            return call | {"execution": "client", "arguments": json.loads(whole)}
        call |= {"name": name} | ({"namespace": namespace} if namespace else {})
        return call | ({"arguments": block.text} if kind == "function_call" else {"input": free_text(whole)})
