"""A call's reply, whole or in chunks, with its counts."""

import json
from collections.abc import Iterator, Mapping

from forerun.core.tree import Source
from forerun.job import Job, Output
from forerun.runtime.model import Model
from forerun.server.call import Call, Event
from forerun.server.choices import ChatChoice, Choice, CompletionChoice, Json
from forerun.server.fields import ChatBody
from forerun.server.jobs import JobMaker

_PADDED_TO = 32  # bytes, so that an encrypted chunk's size does not tell its token's


class Reply:
    def __init__(self, call: Call, model: Model, maker: JobMaker) -> None:
        self.jobs, self._body = maker.jobs(call), call.body
        self._prompts = self.jobs[:: call.body.n]
        body, bytes_of = call.body, None if call.body.top_logprobs_count is None else maker.vocabulary.bytes_of
        self._open: dict[int, Choice] = {}
        for index, job in enumerate(self.jobs):
            if isinstance(body, ChatBody):
                self._open[index] = ChatChoice(job, bytes_of, f"call_{call.id}_{index}" if body.functions else None)
            else:
                prompt = body.prompt[index // body.n]
                text = prompt if isinstance(prompt, str) else model.tokenizer.core.decode(prompt)
                self._open[index] = CompletionChoice(job, bytes_of, text, echo=body.echo)
        prefix, kind = (
            ("chatcmpl", "chat.completion" + ".chunk" * body.stream)
            if isinstance(body, ChatBody)
            else ("cmpl", "text_completion")
        )
        self._envelope = {
            "id": f"{prefix}-{call.id}",
            "object": kind,
            "created": call.created,
            "model": model.public_name,
        }

    @property
    def ended(self) -> bool:
        return not self._open

    def opening(self) -> list[Event]:
        return [self._chunk(index, choice.opening()) for index, choice in self._open.items()]

    def news(self, outputs: Mapping[Job, Output]) -> Iterator[Event]:
        """The chunks that have not been given yet. `outputs` are those of the jobs that have ended."""
        for index, choice in list(self._open.items()):
            output = outputs.get(choice.job)  # first, as the engine may end the job while its chunks are taken
            yield from (self._chunk(index, chunk) for chunk in choice.chunks())
            if output:
                yield self._chunk(index, choice.closing(output))
                del self._open[index]
        if self.ended and self._body.stream_options.include_usage:
            yield Event(None, self._envelope | {"choices": []} | self._counts())

    def whole(self, outputs: Mapping[Job, Output]) -> Event:
        choices = [{"index": index} | choice.whole(outputs[choice.job]) for index, choice in self._open.items()]
        return Event(None, self._envelope | {"choices": choices} | self._counts())

    def _chunk(self, index: int, choice: Json) -> Event:
        options = self._body.stream_options
        data = self._envelope | {"choices": [{"index": index, "logprobs": None, "finish_reason": None} | choice]}
        if options.continuous_usage_stats:
            data["usage"] = _usage(self.jobs[index].request.prompt_length, self._open[index].shown)
        elif options.include_usage:
            data["usage"] = None
        if options.include_obfuscation:
            data["obfuscation"] = "." * (-len(json.dumps(data)) % _PADDED_TO)
        return Event(index, data)

    def _counts(self) -> Json:
        """`timings` has llama-server's names."""
        requests = [job.request for job in self.jobs]
        prompts = [job.request.stats for job in self._prompts]
        prompt, cached = sum(stats.prompt_tokens for stats in prompts), sum(stats.cached_tokens for stats in prompts)
        sources = [source for request in requests for source in request.sources]
        predicted = sources.count(Source.PREDICTED)
        usage = _usage(prompt, len(sources)) | {
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {
                "accepted_prediction_tokens": predicted,
                "rejected_prediction_tokens": sum(request.drafted_predictions for request in requests) - predicted,
            },
        }
        timings = {
            "cache_n": cached,
            "prompt_n": prompt - cached,
            "prompt_ms": 1000 * max(stats.prefill_seconds for stats in prompts),
            "predicted_n": len(sources),
            "predicted_ms": 1000 * max(request.stats.decode_seconds for request in requests),
            "predicted_per_second": sum(request.stats.tokens_per_second for request in requests),
            "draft_n": sum(request.stats.drafted_tokens for request in requests),
            "draft_n_accepted": len(sources) - sources.count(Source.MODEL),
            "steps": sum(request.stats.steps for request in requests),
        }
        return {"usage": usage, "timings": timings}


def _usage(prompt: int, completion: int) -> Json:
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
