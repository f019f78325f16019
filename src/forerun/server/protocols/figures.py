"""The parts of a reply that several protocols share."""

from collections import Counter
from collections.abc import Sequence

from forerun.chat.events import Finished, Progress, Token
from forerun.core.request import Stats
from forerun.core.tree import Source
from forerun.server.call import Json, ReplyContext


def token_name(token: int, context: ReplyContext) -> str:
    return context.bytes_of(token).decode(errors="backslashreplace")


def logprob_entries(tokens: Sequence[Token], context: ReplyContext, *, with_ids: bool = False) -> list[Json]:
    def entry(token: int, logprob: float) -> Json:
        about = {"token": token_name(token, context), "logprob": logprob, "bytes": list(context.bytes_of(token))}
        return about | {"id": token} if with_ids else about

    return [
        entry(token.id, scores.logprob) | {"top_logprobs": [entry(*other) for other in scores.top.items()]}
        for token in tokens
        if (scores := token.logprobs)
    ]


def prompt_progress(event: Progress) -> Json:
    counts = {"total": event.total, "cache": event.cached, "processed": event.processed}
    return {"prompt_progress": counts | {"time_ms": 1000 * event.seconds}}


def timings_so_far(answers: Sequence[Stats], n: int = 1) -> Json:
    """Under llama-server's names. Each `n` choices share a prompt."""
    prompts = answers[::n]
    cached, seconds = sum(stats.cached_tokens for stats in prompts), max(stats.prefill_seconds for stats in prompts)
    computed = sum(stats.prompt_tokens for stats in prompts) - cached
    return {
        "cache_n": cached,
        "prompt_n": computed,
        "prompt_ms": 1000 * seconds,
        "prompt_per_second": computed / seconds if seconds else 0.0,
        "predicted_n": sum(stats.decoded_tokens + 1 for stats in answers),
        "predicted_ms": 1000 * max(stats.decode_seconds for stats in answers),
        "predicted_per_second": sum(stats.tokens_per_second for stats in answers),
        "draft_n": sum(stats.drafted_tokens for stats in answers),
        "steps": sum(stats.steps for stats in answers),
    }


def timings(ends: Sequence[Finished], n: int = 1) -> Json:
    sources = Counter(source for end in ends for source in end.sources)
    counts = {"predicted_n": sources.total(), "draft_n_accepted": sources.total() - sources[Source.MODEL]}
    return timings_so_far([end.output.stats for end in ends], n) | counts
