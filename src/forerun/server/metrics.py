"""What /metrics and the log report. None of it is derived from anyone's text, beyond counts and times."""

import logging
from collections.abc import Iterable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric

from forerun.chat.events import Aborted, Finished
from forerun.core.request import named_drafters
from forerun.core.scheduler import Scheduler

_SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150)
_SPEEDS = (1, 2, 5, 10, 20, 35, 50, 100, 200, 500, 1000)
_STEPS = (1, 1.25, 1.5, 1.75, 2, 2.5, 3, 4, 6, 10)


def merged(label: str, parts: Iterable[tuple[str, Iterable[Metric]]]) -> list[Metric]:
    """Each part has its value of the label."""
    families: dict[str, Metric] = {}
    for value, metrics in parts:
        for metric in metrics:
            family = families.setdefault(metric.name, Metric(metric.name, metric.documentation, metric.type))
            family.samples += [one._replace(labels=one.labels | {label: value}) for one in metric.samples]
    return list(families.values())


class Metrics:
    """Of one tenant's requests."""

    def __init__(self, scheduler: Scheduler, label: str, tenant: str | None) -> None:
        """`label` begins its lines in the log."""
        self._label = label
        self.registry = registry = CollectorRegistry()
        self._answers = Counter("forerun_answers", "Answers by how they ended", ["outcome"], registry=registry)
        self._tokens = Counter(
            "forerun_tokens", "Tokens of ended answers and their prompts", ["kind"], registry=registry
        )
        self.first_token = Histogram(
            "forerun_time_to_first_token_seconds", "Queueing included", buckets=_SECONDS, registry=registry
        )
        self._speed = Histogram("forerun_tokens_per_second", "Of each answer", buckets=_SPEEDS, registry=registry)
        self._step = Histogram("forerun_tokens_per_step", "Of each answer", buckets=_STEPS, registry=registry)
        queue = Gauge("forerun_queue", "Answers under way", ["state"], registry=registry)
        queue.labels("waiting").set_function(lambda: scheduler.usage_of(tenant).waiting)
        queue.labels("running").set_function(lambda: scheduler.usage_of(tenant).running)
        cache = Gauge("forerun_cache_tokens", "Tokens in the cache, and its limit", ["state"], registry=registry)
        cache.labels("running").set_function(lambda: scheduler.usage_of(tenant).running_tokens)
        cache.labels("kept").set_function(lambda: scheduler.usage_of(tenant).kept_tokens)
        cache.labels("limit").set(scheduler.limits.cache_tokens)

    def record(self, end: Finished | Aborted, seconds: float) -> None:
        """`seconds` have passed since the request came."""
        outcome: str
        if isinstance(end, Finished):
            outcome, stats, tokens = end.output.finish_reason, end.output.stats, len(end.sources)
        else:
            outcome, stats, tokens = "failed" if end.error else "cancelled", end.stats, end.tokens
        self._answers.labels(outcome).inc()
        counts = {"prompt": stats.prompt_tokens, "cached": stats.cached_tokens, "drafted": stats.drafted_tokens}
        for kind, count in (counts | {"generated": tokens}).items():
            self._tokens.labels(kind).inc(count)
        if stats.steps:
            self._speed.observe(stats.tokens_per_second)
            self._step.observe(stats.tokens_per_step)
        waited = max(seconds - stats.prefill_seconds - stats.decode_seconds, 0)
        logging.getLogger("forerun").info(
            f"{self._label}{outcome}: {stats.prompt_tokens} + {tokens} tokens, {stats.cached_tokens} cached; "
            f"{seconds:.1f} s, of which {stats.prefill_seconds:.1f} for the prompt and {waited:.1f} waiting; "
            f"{stats.tokens_per_second:.1f} tokens/s, {stats.tokens_per_step:.2f} tokens/step{named_drafters(stats)}"
        )
