"""Embeddings and reranking."""

from collections.abc import Iterator, Sequence

import numpy as np

from forerun.backends.llama.context import Context, Offload, Row, load_model
from forerun.backends.llama.device_check import check_alike
from forerun.backends.llama.encoder_inputs import Input, InputMaker
from forerun.backends.llama.files import library_paths
from forerun.backends.llama.library import gpus, started
from forerun.backends.llama.placement import usable_bytes
from forerun.backends.llama.rehearsal import check_survivable
from forerun.backends.native.cpu import thread_count
from forerun.checkpoint.files import ModelFiles
from forerun.config import LoadConfig
from forerun.core.sampling import Floats
from forerun.errors import ModelError
from forerun.models.encoders import lacks_pooler, restored_classifier, task_of

MAX_CONTEXT = 8192  # a text is computed in one piece, in memory that grows with the square
_BATCH_TOKENS, _BATCH_TEXTS = 512, 32  # each token of a batch looks at all the others, masked or not
_SCRATCH_BYTES_A_TOKEN = 2e5
_TRIAL_TEXTS = "sky", "the sky is blue " * 20, "blue"


def context_of(files: ModelFiles) -> int:
    assert files.gguf
    settings = files.gguf.settings
    return min(settings.size(f"{settings.text('general.architecture')}.context_length", most=2**24), MAX_CONTEXT)


def encoder_bytes(files: ModelFiles) -> float:
    assert files.gguf
    return sum(file.size for file in files.gguf.tensors.files) + _SCRATCH_BYTES_A_TOKEN * context_of(files)


def batches(inputs: Sequence[Input]) -> Iterator[Sequence[Input]]:
    start = tokens = 0
    for at, one in enumerate(inputs):
        if at > start and (tokens + len(one.tokens) > _BATCH_TOKENS or at - start == _BATCH_TEXTS):
            yield inputs[start:at]
            start, tokens = at, 0
        tokens += len(one.tokens)
    if inputs:
        yield inputs[start:]


class Encoder:
    """Any thread may use it."""

    def __init__(self, files: ModelFiles, config: LoadConfig) -> None:
        assert files.gguf
        library, settings, tensors = started(), files.gguf.settings, files.gguf.tensors
        self.task, self.max_context, threads = task_of(files), context_of(files), thread_count(config.threads)
        self._classifier = restored_classifier(files) if lacks_pooler(files) else None
        devices = gpus(config.device)[:1]
        devices = devices if config.device or usable_bytes(devices) > encoder_bytes(files) else []
        self.summary = str(devices[0]) if devices else f"the CPU, {threads} threads"
        ranking = library.LLAMA_POOLING_TYPE_CLS if self._classifier else library.LLAMA_POOLING_TYPE_RANK
        pooling = ranking if self.task == "reranking" else library.LLAMA_POOLING_TYPE_UNSPECIFIED
        paths, size = library_paths(files, config.converted, config.progress), max(self.max_context, _BATCH_TOKENS)
        check_survivable(paths, files.name, embeddings=True, pooling_type=pooling)
        try:
            self._context = Context(
                load_model(paths, files.name, Offload(devices)),
                files.name,
                None,
                embeddings=True,
                pooling_type=pooling,
                n_seq_max=_BATCH_TEXTS,
                **dict.fromkeys(("n_ctx", "n_batch", "n_ubatch"), size),
                **dict.fromkeys(("n_threads", "n_threads_batch"), threads),
            )
        except MemoryError as error:
            raise ModelError(str(error)) from None
        self.width = library.llama_model_n_embd_out(self._context.model)
        self.inputs = InputMaker(self._context, self.max_context, settings.text("tokenizer.chat_template.rerank", ""))
        # The library gives every token the first of BERT's two types, and so cannot tell a document from its query.
        self._typed: tuple[Floats, Floats] | None = None  # the embedding, and what the second type adds
        types = tensors.by_name.get("token_types.weight")
        if self.task == "reranking" and types and types.shape[:-1] == (2,):
            self._typed = tensors.floats("token_embd.weight"), np.diff(types.floats(0, 2), axis=0)
        if devices:
            inputs = [self.inputs.text(text, cuts=True) for text in _TRIAL_TEXTS]
            for one, together in zip(inputs, self._outputs(inputs), strict=True):
                check_alike(together[None], self._outputs([one]), devices)

    def close(self) -> None:
        self._context.close()

    def run(self, inputs: Sequence[Input]) -> Floats:
        """[input, channel], or a score for each. They are one of `batches`."""
        values = self._outputs(inputs)
        if not np.isfinite(values).all():
            raise ModelError("the model's output is not finite: its weights are damaged or overflow")
        if self.task == "embedding":
            return values
        return self._classifier.scores(values) if self._classifier else values[:, 0]

    def _outputs(self, inputs: Sequence[Input]) -> Floats:
        context, library = self._context, self._context.library
        rows = [Row(token, at, [lane], True) for lane, one in enumerate(inputs) for at, token in enumerate(one.tokens)]
        embeddings = None
        if self._typed:
            is_second = np.array([row.position >= inputs[row.sequences[0]].second for row in rows], np.float32)
            embeddings = self._typed[0][[row.token for row in rows]] + is_second[:, None] * self._typed[1]
        width = 1 if self.task == "reranking" and not self._classifier else self.width
        with context.held():
            if context.memory:
                library.llama_memory_clear(context.memory, False)
            if not context.decode(rows, embeddings):
                raise ModelError("llama.cpp's library has no room for this text")
            found = (library.llama_get_embeddings_seq(context.handle, lane) for lane in range(len(inputs)))
            return np.array([context.floats_at(pointer, 1, width)[0] for pointer in found])
