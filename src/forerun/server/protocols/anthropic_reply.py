"""The replies of Anthropic's Messages API."""

import json

from forerun.chat.events import Finished, Token
from forerun.server.call import Chunk, Json
from forerun.server.protocols.blocks import Block, BlockReply

_SIGNATURE = "unsigned"  # some clients do not send back a thought that has none
_DELTAS = {"thought": ("thinking_delta", "thinking"), "text": ("text_delta", "text")}
_DELTAS |= {"call": ("input_json_delta", "partial_json")}


class MessagesReply(BlockReply):
    def opening(self) -> list[Chunk]:
        usage = {"input_tokens": len(self.context.prompts[0]), "output_tokens": 0}
        message = self._envelope([]) | {"stop_reason": None, "stop_sequence": None, "usage": usage}
        return [Chunk(0, {"type": "message_start", "message": message})]

    def started(self, block: Block) -> list[Json]:
        content = self._content(block) | ({"signature": ""} if block.kind == "thought" else {})
        return [{"type": "content_block_start", "index": block.index, "content_block": content}]

    def piece(self, block: Block, text: str, token: Token | None) -> Json:
        kind, name = _DELTAS[block.kind]
        return self._delta(block, {"type": kind, name: text})

    def ended(self, block: Block) -> list[Json]:
        signature = [self._delta(block, {"type": "signature_delta", "signature": _SIGNATURE})]
        return [*signature * (block.kind == "thought"), {"type": "content_block_stop", "index": block.index}]

    def closing(self, end: Finished) -> list[Json]:
        return [{"type": "message_delta", "delta": _stop(end), "usage": _usage(end)}, {"type": "message_stop"}]

    def message(self, end: Finished) -> Json:
        """A call that was cut off has no object to give, so it comes as text."""
        content = [self._content(block) for block in self.blocks[: len(self.blocks) - bool(end.cut_off)]]
        content += [{"type": "text", "text": end.cut_off}] * bool(end.cut_off)
        return self._envelope(content) | _stop(end) | {"usage": _usage(end)}

    def _envelope(self, content: list[Json]) -> Json:
        about = {"id": f"msg_{self.context.call_id}", "type": "message", "role": "assistant"}
        return about | {"model": self.context.model, "content": content}

    def _delta(self, block: Block, delta: Json) -> Json:
        return {"type": "content_block_delta", "index": block.index, "delta": delta}

    def _content(self, block: Block) -> Json:
        if block.kind == "thought":
            return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE}
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        call_id = f"toolu_{self.context.call_id}_{block.index}"
        return {"type": "tool_use", "id": call_id, "name": block.name, "input": json.loads(block.text or "{}")}


def _stop(end: Finished) -> Json:
    reason = "stop_sequence" if end.stop_string else "tool_use" if end.tool_calls else "end_turn"
    reason = "max_tokens" if end.output.finish_reason == "length" else reason
    return {"stop_reason": reason, "stop_sequence": end.stop_string}


def _usage(end: Finished) -> Json:
    stats = end.output.stats
    return {
        "input_tokens": stats.prompt_tokens - stats.cached_tokens,
        "cache_read_input_tokens": stats.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": len(end.sources),
        "output_tokens_details": {"thinking_tokens": end.output.reasoning_tokens},
    }
