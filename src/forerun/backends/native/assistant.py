"""Gemma 4's assistant on the native core."""

from collections.abc import Sequence

import numpy as np

from forerun import _native
from forerun._native import PANEL
from forerun.backends.native.drafter_weights import Host, assistant_weights
from forerun.backends.native.output import OutputLayer, Rows, common_tokens, product, rms_normed
from forerun.backends.native.packed import native_feeds
from forerun.backends.native.parts import unpacked
from forerun.core.protocols import Feed, TopK
from forerun.core.sampling import Floats
from forerun.heads.assistant import AssistantWeights, Clusters
from forerun.heads.vocabulary import RECENT_TOKENS, Shortlist


class NativeAssistant:
    def __init__(self, assistant: AssistantWeights, host: Host, model_cache: _native.KvCache, progress: bool) -> None:
        self._cpu, self._host, self._config, self._clusters = host.cpu, host, assistant.block, assistant.clusters
        self._weights = weights = assistant_weights(host, assistant, progress)
        with weights.reading():
            layers = weights.layers(assistant.block)
        layers.borrow_caches(model_cache)
        self._core, self._embedding = _native.DraftLayers(host.cpu, layers), host.weights.matrix(host.embedding)
        self._vocab_size = min(assistant.block.vocab_size, host.config.vocab_size)
        if self._clusters:
            self._output = OutputLayer(
                host.cpu, Rows(host.cpu, weights.matrix("lm_head"), self._clusters.tokens.ravel())
            )
        else:
            common = common_tokens(self._vocab_size, assistant.block.hidden)
            self._output = OutputLayer.of(host.cpu, weights, "lm_head", common, four_bits=True)

    def shortlist(self) -> Shortlist:
        return self._output.shortlist(self._vocab_size, RECENT_TOKENS)

    def first_states(self, states: Floats) -> Floats:
        with self._host.weights.reading():
            return rms_normed(states, self._host.weights.gains("head"), self._host.config.epsilon)

    def forward(
        self, feeds: Sequence[Feed[_native.KvCache]], states: Floats, shortlists: Sequence[Shortlist]
    ) -> tuple[TopK, Floats]:
        cpu, model, config, weights = self._cpu, self._host.config, self._config, self._weights
        outputs = np.empty((len(states), config.hidden), np.float32)
        with self._host.weights.reading(), weights.reading():
            embedded = unpacked(cpu, self._embedding, [token for feed in feeds for token in feed.tokens], model.hidden)
            joined = np.concatenate([embedded * np.float32(model.embedding_scale), states], 1)
            self._core.forward(
                native_feeds(feeds), product(cpu, weights.matrix("entry"), config.hidden, joined), outputs
            )
            outputs = rms_normed(outputs, weights.vector("out_norm"), config.epsilon)
            if self._clusters:
                top = self._in_best_clusters(outputs, self._clusters)
            else:
                top = self._output.top(self._output.logits(outputs, shortlists), shortlists)
            return top, product(cpu, weights.matrix("exit"), model.hidden, outputs)

    def _in_best_clusters(self, outputs: Floats, clusters: Clusters) -> TopK:
        cpu, (count, size), top = self._cpu, clusters.tokens.shape, TopK.empty(len(outputs), _native.RANKS)
        scores = product(cpu, self._weights.matrix("centroids"), count, outputs)
        best = np.argpartition(scores, -clusters.used)[:, -clusters.used :].astype(np.int32)
        logits, head = np.empty((len(outputs), clusters.used * size), np.float32), self._weights.matrix("lm_head")
        for row, chosen in enumerate(best):
            panels = chosen[:, None] * (size // PANEL) + np.arange(size // PANEL, dtype=np.int32)
            cpu.linear(head, panels.ravel(), outputs[row : row + 1], logits[row : row + 1])
        cpu.top_k(logits, *top)
        return TopK(
            clusters.tokens[np.take_along_axis(best, top.tokens // size, 1), top.tokens % size], top.probabilities
        )
