"""A batch's requests, answered as a server would answer them."""

import asyncio
import json
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from dataclasses import replace
from itertools import islice

from forerun.batch.lines import CHAT, COMPLETION
from forerun.batch.plan import Task
from forerun.batch.results import result_of
from forerun.config import ServerConfig
from forerun.errors import ForerunError
from forerun.server.call import Call, Unused
from forerun.server.errors import ApiError, failure
from forerun.server.protocols import anthropic_request, chat_request, responses_request
from forerun.server.protocols.wire import OPENAI
from forerun.server.router import Router

_PARSERS = {
    CHAT: chat_request.parse_chat,
    COMPLETION: chat_request.parse_completion,
    "/v1/responses": responses_request.parse_response,
    "/v1/messages": anthropic_request.parse_messages,
}


class Answerer:
    def __init__(self, config: ServerConfig) -> None:
        self._router = Router(replace(config, max_queue=100_000), offline=True)
        self._at_once = config.max_batch + 4  # so that one is always ready for a place that frees

    async def results(self, tasks: Iterable[Task]) -> AsyncGenerator[bytes, None]:
        """As they finish. A fault that is not a line's own ends them, so that the line is tried again next time."""
        waiting, running = iter(tasks), set[asyncio.Task[bytes]]()
        try:
            while running := running | {
                asyncio.create_task(self._result(one)) for one in islice(waiting, self._at_once - len(running))
            }:
                ended, running = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
                for one in sorted(ended, key=lambda one: bool(one.exception())):
                    yield one.result()
        finally:
            for one in running:
                one.cancel()
            await asyncio.gather(*running, return_exceptions=True)

    def close(self) -> None:
        self._router.close()

    async def _result(self, task: Task) -> bytes:
        line, unused, body = task.line, list[str](), b""
        try:
            if line.problem:
                raise ApiError(400, f"line {line.number}: {line.problem}", code="invalid_line")
            # Its id and its seed come from the line alone, so any run on any machine gives the same answer.
            seed = int.from_bytes(line.digest[:7])
            call = Call(_PARSERS[line.url], line.body.encode(), None, id=line.digest[7:19].hex(), spare_seed=seed)
            async with aclosing(self._router.answer(call)) as parts:
                async for part in parts:
                    unused, body = list(part.names) if isinstance(part, Unused) else unused, part  # type: ignore[assignment]
        except Exception as error:
            if (refusal := failure(error)).status >= 429:
                raise ForerunError(f"at line {line.number}, {refusal.message}") from None
            return result_of(task, refusal.status, OPENAI.error(refusal), unused)
        return result_of(task, 200, json.loads(body), unused)
