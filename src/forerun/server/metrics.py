"""What /metrics reports. None of it is derived from anyone's text, beyond counts and times."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from forerun.core.request import Request
from forerun.core.scheduler import Scheduler

_SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150)
_SPEEDS = (1, 2, 5, 10, 20, 35, 50, 100, 200, 500, 1000)
_STEPS = (1, 1.25, 1.5, 1.75, 2, 2.5, 3, 4, 6, 10)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._answers = Counter("forerun_answers", "Answers by how they ended", ["outcome"], registry=registry)
        self._tokens = Counter(
            "forerun_tokens", "Tokens of ended answers and their prompts", ["kind"], registry=registry
        )
        self._queue = Gauge("forerun_queue", "Answers under way", ["state"], registry=registry)
        self._cache = Gauge("forerun_cache_tokens", "Tokens in the cache, and its limit", ["state"], registry=registry)
        self.first_token = Histogram(
            "forerun_time_to_first_token_seconds", "Queueing included", buckets=_SECONDS, registry=registry
        )
        self._speed = Histogram("forerun_tokens_per_second", "Of each answer", buckets=_SPEEDS, registry=registry)
        self._step = Histogram("forerun_tokens_per_step", "Of each answer", buckets=_STEPS, registry=registry)

    def record(self, request: Request) -> None:
        stats = request.stats
        self._answers.labels("failed" if request.error else request.finish_reason).inc()
        counts = {"prompt": stats.prompt_tokens, "cached": stats.cached_tokens, "drafted": stats.drafted_tokens}
        for kind, count in (counts | {"generated": len(request.sources)}).items():
            self._tokens.labels(kind).inc(count)
        if stats.steps:
            self._speed.observe(stats.tokens_per_second)
            self._step.observe(stats.tokens_per_step)

    def watch(self, scheduler: Scheduler) -> None:
        self._queue.labels("waiting").set_function(lambda: len(scheduler.waiting))
        self._queue.labels("running").set_function(lambda: len(scheduler.slots))
        self._cache.labels("running").set_function(lambda: scheduler.held_tokens)
        self._cache.labels("kept").set_function(lambda: scheduler.prefixes.tokens)
        self._cache.labels("limit").set(scheduler.cache_tokens)
