"""The engine's Backend, on llama.cpp's library."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from pathlib import Path

import numpy as np

from forerun import _native
from forerun.backends.checks import check_feeds
from forerun.backends.llama.context import Context, Row, load_model
from forerun.backends.llama.device_check import check_passes
from forerun.backends.llama.library import started
from forerun.backends.llama.placement import Placement
from forerun.backends.llama.sequences import LlamaCache, Sequences
from forerun.backends.llama.states import StateReader
from forerun.backends.llama.survey import PASS_ROWS, cache_settings
from forerun.backends.native.block import NativeBlock
from forerun.backends.native.cpu import instruction_set, thread_count
from forerun.backends.native.drafter_weights import Host
from forerun.backends.native.head import NativeHead
from forerun.backends.native.plan import plan_ends
from forerun.backends.native.weights import PackedWeights
from forerun.config import LLAMA, EngineConfig
from forerun.core.protocols import (
    MAX_ROWS,
    Backend,
    Feed,
    Logits,
    ModelIdentity,
    Pass,
    PassResult,
    StateNeeds,
    States,
    TopK,
)
from forerun.core.sampling import Floats
from forerun.errors import UnsupportedError
from forerun.heads.assistant import AssistantWeights
from forerun.heads.block import BlockWeights
from forerun.heads.published.base import Weights
from forerun.heads.published.mtp import mtp_weights
from forerun.heads.spec import HeadWeights
from forerun.models.checkpoint import Checkpoint
from forerun.models.layers import experts_read

_MOST_SEQUENCES = 256  # the library's limit. Each costs it a row of logits
_LANES, _KEPT = 96, 24  # of those, for trees and for prefixes
_WINDOW_CHAIN = 32  # nodes
_DRAWS_AHEAD = 8  # positions: a step's tokens, and the levels that the next one's drafter samples
_GPU_SPEED = 8  # about, as a multiple of the CPU's


class LlamaBackend(Backend[LlamaCache]):
    name = LLAMA
    has_steps = True

    def __init__(
        self, checkpoint: Checkpoint, paths: Sequence[Path], placement: Placement, config: EngineConfig
    ) -> None:
        self._checkpoint, self.placement, self.config = checkpoint, placement, config
        self.threads, self.on_gpu = thread_count(config.threads), placement.is_all_on_gpu
        library, survey, footprint = started(), placement.survey, placement.footprint
        # Memory is counted in tokens, so a model with no attention is charged a little for each.
        self.token_bytes = footprint.token or footprint.sequence // MAX_ROWS + 1
        self.max_context, self.prefill_rows = survey.context, PASS_ROWS
        pins = bool(survey.sliding) and not placement.chains
        if sequences := placement.chains:
            self.state_bytes = max(footprint.sequence // (1 + survey.rollback), 1)
            self.forgets, self.branches, self.shares_pages, self.pads_trees = True, False, False, survey.is_recurrent
            self.max_batch, self.max_depth = sequences, 1 + survey.rollback if survey.is_recurrent else _WINDOW_CHAIN
            self.verifies = self.max_depth > 1
        else:
            self.max_drafts, self.max_kept = _LANES, _KEPT
            self.max_batch = min(config.max_batch, (_MOST_SEQUENCES - _LANES) // (1 + pins) - _KEPT)
            sequences = _LANES + (1 + pins) * (self.max_batch + _KEPT)
        self.cache_bytes = placement.tokens * self.token_bytes + self.state_bytes

        shape = checkpoint.config if checkpoint.is_native else None
        self._states = shape and StateReader(len(shape.layers), shape.hidden)
        mapped = {"load_mode": library.LLAMA_LOAD_MODE_MMAP} if config.converted == "disk" else {}
        self._context = context = Context(
            load_model(paths, checkpoint.files.name, placement.offload, **mapped),
            checkpoint.files.name,
            checkpoint.lora.stored.paths[0] if checkpoint.lora else None,
            n_ctx=placement.tokens + MAX_ROWS,
            n_batch=MAX_ROWS,
            n_ubatch=PASS_ROWS,
            n_seq_max=sequences,
            n_rs_seq=survey.rollback,
            n_threads=self.threads,
            n_threads_batch=self.threads,
            swa_full=not placement.chains,
            **cache_settings(config.cache_type),
            **(self._states.settings if self._states else {}),
        )
        self.vocab_size = library.llama_vocab_n_tokens(library.llama_model_get_vocab(context.model))
        self._sequences = Sequences(context, sequences, copies=bool(placement.chains), pins=pins)
        # Its threads must not spin while the library's need the cores.
        self.cpu = _native.Cpu(instruction_set(), self.threads, patient=self.on_gpu)
        self._finishes_prompts = self._ignores_outputs = False
        with context.held():  # which also shows at once a device that cannot compute
            self._gives_states = self._try_a_pass()
        self._ignores_outputs = not (checkpoint.is_native or self._picks_outputs())
        if placement.offload.gpus:
            check_passes(self, placement.offload.gpus)

    @property
    def summary(self) -> str:
        gpus, layers, cpu_experts = self.placement.offload
        count = len(self.placement.survey.layers)
        parts = [" and ".join(map(str, gpus))] if gpus else ["the CPU"]
        parts += [f"{layers - 1} of {count} layers"] * (layers >= 0 and bool(gpus))
        parts += [f"the experts of {len(cpu_experts)} layers on the CPU"] * bool(cpu_experts)
        parts += [f"{self.threads} threads"] * (not self.on_gpu)
        parts += [f"cache {self.config.cache_type}"] * bool(self.config.cache_type)
        parts += ["no drafts, as its state cannot be wound back" if not self.verifies else "chains"] * (
            not self.branches
        )
        return ", ".join(parts + ["with a LoRA"] * bool(self._checkpoint.lora))

    def weights_read(self, rows: int) -> float:
        survey, (used, count) = self.placement.survey, self._checkpoint.experts_used
        shared, experts = sum(survey.layers) + survey.output, sum(survey.experts)
        if self.placement.offload.cpu_experts:
            shared //= _GPU_SPEED
        return (shared + experts * experts_read(count, used, rows) / count) / (shared + experts * used / count)

    @property
    def identity(self) -> ModelIdentity | None:
        return self._checkpoint.identity if self._gives_states else None

    @property
    def mtp(self) -> HeadWeights | None:
        return mtp_weights(self._checkpoint)

    def load_head(self, weights: Weights, progress: bool) -> NativeHead | NativeBlock:
        """It runs on the native core, beside the library."""
        if isinstance(weights, AssistantWeights):
            raise UnsupportedError("Gemma 4's assistant reads the model's KV cache, which only the native core shares")
        kind = NativeBlock if isinstance(weights, BlockWeights) else NativeHead
        return kind(weights, self._host, progress)  # type: ignore[arg-type]

    @cached_property
    def _host(self) -> Host:
        checkpoint, place = self._checkpoint, self.config.converted
        parts, label = plan_ends(checkpoint, "none"), checkpoint.weights_label
        ends = PackedWeights(label, "none-ends", parts, checkpoint.tensors, self.cpu, False, place)
        return Host(self.cpu, checkpoint.config, ends, "none", place)

    @property
    def drafter_bytes(self) -> int:
        host = vars(self).get("_host")
        return len(host.weights.bytes) + host.weights.drafter_bytes if host else 0

    def open(self) -> LlamaCache:
        return self._sequences.open()

    def fork(self, cache: LlamaCache, length: int) -> LlamaCache:
        with self._context.held():
            return self._sequences.fork(cache, length)

    def commit(self, cache: LlamaCache, path: list[int]) -> None:
        with self._context.held():
            self._sequences.commit(cache, path)

    def forward(self, work: Pass[LlamaCache]) -> PassResult:
        feeds, needs = work
        check_feeds(feeds, self.vocab_size, self.max_context)
        with self._context.held():
            try:
                return self._forward(feeds, needs)
            except BaseException:
                for feed in feeds:  # some of its rows may be in the library's cache, and others not
                    if feed.cache.tree:
                        self._sequences.lose(feed.cache)
                raise
            finally:
                if needs and self._states:
                    self._states.watch(None)

    def top_k(self, logits: Logits, k: int) -> TopK:
        top = TopK.empty(len(logits), k)
        if k and len(logits):
            self.cpu.top_k(np.asarray(logits), *top)
        return top

    def _try_a_pass(self) -> bool:
        """Whether it gave hidden states."""
        if self._states:
            self._states.watch_all()
        cache = self.open()
        self._sequences.decode(self._sequences.lay_out([Feed.chain(cache, [0, 0], 1)])[0], [cache])
        return bool(self._states and self._states.learn(2))

    def _picks_outputs(self) -> bool:
        """Some graphs, such as CogVLM's, give the logits of a pass's first rows, whichever are asked for."""
        both, last = (np.array(self.forward(Pass([Feed.chain(self.open(), [5, 9], rows)])).logits) for rows in (2, 1))
        return bool(np.linalg.norm(both - last, axis=1).argmin())

    def _forward(self, feeds: Sequence[Feed[LlamaCache]], needs: StateNeeds | None) -> PassResult:
        caches, reader = [feed.cache for feed in feeds], self._states if needs else None
        if needs and reader and reader.needs_outputs(needs) and not self._finishes_prompts:
            # Graphs of models with an MTP layer then run every row through the last layer, and still not the head.
            self._context.library.llama_set_embeddings_nextn(self._context.handle, True, False)
            self._finishes_prompts = self._try_a_pass()
        scores_all = self._ignores_outputs or bool(needs and reader and reader.needs_outputs(needs))
        given = [feed._replace(n_logits=len(feed.tokens)) for feed in feeds] if scores_all else feeds
        given = self._padded(given) if self.pads_trees else given
        rows, calls = self._sequences.lay_out(given), self._calls(given)
        logits: dict[int, Floats] = {}
        states: dict[int, Floats] = {}
        for call in calls:
            batch = [row for at in call for row in rows[at]]
            if reader:
                reader.watch(needs)
            self._sequences.decode(batch, caches)
            if self.on_gpu and len(feeds) == 1 and (sampler := feeds[0].sampler) and sampler.noise_is_known:
                sampler.draws_ahead(_DRAWS_AHEAD)  # while the GPU computes
            found = self._logits(batch, copied=len(calls) > 1)
            read = reader.read(needs, batch) if reader and needs else None
            ends = accumulate(len(given[at].tokens) for at in call), accumulate(given[at].n_logits for at in call)
            for at, end, logits_end in zip(call, *ends, strict=True):
                feed, padding = feeds[at], len(given[at].tokens) - len(feeds[at].tokens)
                logits_end -= padding * bool(given[at].n_logits)
                logits[at] = found[logits_end - feed.n_logits : logits_end]
                if needs and read is not None:
                    count = len(feed.tokens) - feed.computed if needs.every_node else feed.n_logits
                    states[at] = read[end - padding - count : end - padding]
        # Logits are megabytes, so they stay where the library has put them, if they lie there in order.
        in_order = calls == [list(range(len(feeds)))] and len(found) == sum(feed.n_logits for feed in feeds)
        joined = found if in_order else np.concatenate([logits[at] for at in range(len(feeds))])
        return PassResult(joined, needs and States(needs.taps, np.concatenate([states[at] for at in sorted(states)])))

    def _logits(self, batch: Sequence[Row], *, copied: bool) -> Floats:
        context, count = self._context, sum(row.is_output for row in batch)
        if not count:  # the step is to be timed whole
            context.library.llama_synchronize(context.handle)
            return np.empty((0, self.vocab_size), np.float32)
        logits = context.floats_at(context.library.llama_get_logits(context.handle), count, self.vocab_size)
        return logits.copy() if copied else logits

    def _padded(self, feeds: Sequence[Feed[LlamaCache]]) -> list[Feed[LlamaCache]]:
        """Recurrent layers take only chains of one length at a time. What is added here is wound back at the commit."""
        size = max((len(feed.tokens) for feed in feeds if len(feed.tokens) <= self.max_depth), default=0)
        return [
            Feed(
                feed.cache,
                feed.tokens + [0] * more,
                [*feed.parents, *range(len(feed.tokens) - 1, size - 1)],
                feed.n_logits + more * bool(feed.n_logits),
            )
            if (more := size - len(feed.tokens)) > 0
            else feed
            for feed in feeds
        ]

    def _calls(self, feeds: Sequence[Feed[LlamaCache]]) -> list[list[int]]:
        """Which feeds go to the library together, so that it neither cuts a chain of drafts nor reorders the rows."""
        if self.branches:
            return [list(range(len(feeds)))]
        calls = defaultdict[int, list[int]](list)
        for at in sorted(range(len(feeds)), key=lambda at: min(feeds[at].cache.lanes)):
            calls[-1 if len(feeds[at].tokens) <= self.max_depth else at].append(at)
        return list(calls.values())
