"""The engine's Backend, on the C++ transformer."""

import numpy as np
from numpy.typing import NDArray

from forerun import _native
from forerun._native import Kept
from forerun.backends.native.adapter import packed_adapters
from forerun.backends.native.assistant import NativeAssistant
from forerun.backends.native.block import NativeBlock
from forerun.backends.native.cpu import instruction_set, new_cpu
from forerun.backends.native.drafter_weights import Host
from forerun.backends.native.head import NativeHead
from forerun.backends.native.output import CopiedRows, rows_in
from forerun.backends.native.packed import native_feeds
from forerun.backends.native.plan import plan_parts
from forerun.backends.native.weights import PackedWeights
from forerun.core.prefixes import PAGE_TOKENS, pages_for
from forerun.core.protocols import Backend, Logits, ModelIdentity, Pass, PassResult, StateNeeds, States, TopK
from forerun.heads.assistant import AssistantWeights
from forerun.heads.block import BlockWeights
from forerun.heads.published.base import Weights
from forerun.heads.published.mtp import mtp_weights
from forerun.heads.spec import HeadWeights
from forerun.models.checkpoint import Checkpoint

_DRAFT_QUANT = "q4"
_EXPERTS_PREFILL_ROWS = 384  # each expert gets only a share of them


class NativeBackend(Backend[_native.KvCache]):
    name = "native"

    def __init__(
        self,
        checkpoint: Checkpoint,
        quant: str,
        isa: str,
        threads: int,
        progress: bool = False,
        *,
        converted: str = "auto",
        cache_type: str | None = None,
        cpu: _native.Cpu | None = None,
        shortlist: NDArray[np.int32] | None = None,
    ) -> None:
        """A draft model is given the `cpu` of the model that it drafts for, and has logits for its `shortlist` only."""
        config = checkpoint.config
        self.vocab_size, self.max_context = config.vocab_size, config.max_context
        self.short_context = config.attention.rotary.short_context
        self.isa, self.threads, self._converted = isa, threads, converted
        self._checkpoint, self.quant, self._shortlist = checkpoint, quant, shortlist
        self.cpu = cpu or new_cpu(threads, isa)
        label, parts = checkpoint.weights_label, plan_parts(checkpoint, quant)
        self.weights = weights = PackedWeights(label, quant, parts, checkpoint.tensors, self.cpu, progress, converted)
        if checkpoint.lora:
            with weights.reading():
                weights.adapters = packed_adapters(checkpoint.lora, checkpoint, weights)
        self.cache_type, head = cache_type or weights.usual_cache_type, weights.adapted("head")
        if shortlist is not None:
            rows = CopiedRows(
                self.cpu, rows_in(self.cpu, weights, "head"), len(shortlist), config.hidden, _native.Format.q4
            )
            head = rows.hold(shortlist).matrix
        self._model = _native.Model(
            self.cpu,
            weights.layers(config, self.cache_type),
            embedding=weights.adapted("embedding", "head" if checkpoint.tied_head else "embedding"),
            embedding_scale=config.embedding_scale,
            final_norm=weights.gains("head") * np.float32(config.logit_scale),
            head=head,
            logit_cap=config.logit_cap,
        )
        if config.experts:
            self.prefill_rows = _EXPERTS_PREFILL_ROWS
        empty = self.open()
        full, sliding = empty.token_bytes(sliding=False), empty.token_bytes(sliding=True)
        # Memory is counted in tokens, so a model whose layers all slide is charged for its whole context.
        self.token_bytes, self._window_token_bytes = (full, sliding) if full else (sliding, 0)
        self._window_tokens = config.window + _native.REWIND + PAGE_TOKENS
        self.state_bytes, self.forgets = empty.state_bytes, bool(empty.state_bytes or sliding)
        self._logits = np.empty((1, self._model.logits_stride), np.float32)

    @property
    def summary(self) -> str:
        stored = f"weights as stored ({', '.join(self.weights.types)})"
        parts = [self.isa, f"{self.threads} threads", stored if self.quant == "none" else f"quant {self.quant}"]
        parts += [f"cache {self.cache_type}"] * (self.cache_type != self.weights.usual_cache_type)
        return ", ".join(parts + ["with a LoRA"] * bool(self._checkpoint.lora))

    @property
    def drafter_bytes(self) -> int:
        return self.weights.drafter_bytes

    @property
    def label(self) -> str:
        return self._checkpoint.files.label

    @property
    def cache_key(self) -> str:
        """All that decides the bits of a cache, beside its tokens."""
        lora = self._checkpoint.lora
        return f"{self.weights.key_with(self._checkpoint.config)} {self.cache_type} {lora and lora.digest}"

    def weights_read(self, rows: int) -> float:
        return self.bytes_read(rows) / self.bytes_read()

    def bytes_read(self, rows: int = 1) -> float:
        experts = self._checkpoint.config.experts
        return self.weights.bytes_read(experts.read_by(rows) / experts.count if experts else 1)

    @property
    def identity(self) -> ModelIdentity:
        return self._checkpoint.identity

    @property
    def mtp(self) -> HeadWeights | None:
        return mtp_weights(self._checkpoint)

    def load_head(self, weights: Weights, progress: bool) -> NativeHead | NativeBlock | NativeAssistant:
        host = Host(self.cpu, self._checkpoint.config, self.weights, self.quant, self._converted)
        if isinstance(weights, BlockWeights):
            return NativeBlock(weights, host, progress)
        if isinstance(weights, AssistantWeights):
            return NativeAssistant(weights, host, self.open(), progress)
        return NativeHead(weights, host, progress)

    def load_draft_model(self, checkpoint: Checkpoint, shortlist: NDArray[np.int32], progress: bool) -> "NativeBackend":
        draft = draft_backend(checkpoint, shortlist, self.cpu, self.threads, self._converted, progress)
        self.weights.drafter_bytes += len(draft.weights.bytes)
        return draft

    def open(self) -> _native.KvCache:
        return self._model.open()

    def open_long(self) -> _native.KvCache:
        (cache := self.open()).is_long = True
        return cache

    def other_bytes(self, length: int) -> int:
        return self.state_bytes + self._window_token_bytes * PAGE_TOKENS * pages_for(min(length, self._window_tokens))

    def earliest_fork(self, cache: _native.KvCache, length: int) -> int:
        return cache.earliest

    def fork(self, cache: _native.KvCache, length: int) -> _native.KvCache:
        return self.cpu.fork(cache, length)

    def forward(self, work: Pass[_native.KvCache]) -> PassResult:
        (feeds, needs), states = work, None
        rows = sum(feed.n_logits for feed in feeds)
        if rows > len(self._logits):
            # Room to spare costs nothing until it is written, and spares the page faults of growing again.
            self._logits = np.empty((max(2 * rows, 32), self._model.logits_stride), np.float32)
        taps, every_node, last = needs or StateNeeds()
        kept = (Kept.all_nodes if last else Kept.all_taps) if every_node else Kept.output_nodes
        with self.weights.reading():
            self._model.forward(native_feeds(feeds), self._logits, kept, taps)
        if needs:
            nodes = sum(len(feed.tokens) - feed.computed for feed in feeds) if every_node else rows
            states = States(taps, np.empty((nodes, 1 + len(taps), self._checkpoint.config.hidden), np.float32))
            self._model.states(states.values)
        return PassResult(
            self._logits[:rows, : self.vocab_size if self._shortlist is None else len(self._shortlist)], states
        )

    def commit(self, cache: _native.KvCache, path: list[int]) -> None:
        self._model.commit(cache, path)

    def top_k(self, logits: Logits, k: int) -> TopK:
        top = TopK.empty(len(logits), k)
        if k:
            self.cpu.top_k(np.asarray(logits), *top)
        return top if self._shortlist is None else TopK(self._shortlist[top.tokens], top.probabilities)


def draft_backend(
    checkpoint: Checkpoint, shortlist: NDArray[np.int32], cpu: _native.Cpu, threads: int, converted: str, progress: bool
) -> NativeBackend:
    quant, known = (
        "none" if checkpoint.files.gguf else _DRAFT_QUANT,
        shortlist[shortlist < checkpoint.config.vocab_size],
    )
    return NativeBackend(
        checkpoint, quant, instruction_set(), threads, progress, converted=converted, cpu=cpu, shortlist=known
    )
